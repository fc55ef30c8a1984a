"""Reads the state dicts of optimizers and of a `GradScaler` into one common form."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

from bridges.description.runs import SavedOptimizer, Scaling
from bridges.description.tensors import as_tensor, is_tensor, plain
from bridges.readers.placeholders import Placeholder, fields
from bridges.readers.saved_values import check_values
from bridges.sources import SOURCES
from bridges.sources.source import StateStructure
from jaxoptim.core.errors import MigrationError
from jaxoptim.transforms.loss_scale import LossScale

_SCALER = {"growth_interval": int, "growth_factor": float, "backoff_factor": float}
_SCALER |= {"scale": float, "_growth_tracker": int}
_MOST_ENTRIES = 1000


def is_scaler(node: Any) -> bool:
    """Whether `node` is the state dict of a `GradScaler`."""
    # A config may have its settings too, but neither its scale nor its count.
    keys = _SCALER.keys() & fields(node).keys()
    return len(keys) > 2 and bool({"scale", "_growth_tracker"} & keys)


def read_scaler(state: Mapping[str, Any]) -> Scaling:
    """Reads the state dict of a `GradScaler`."""
    check_values(state, _SCALER, "The GradScaler", required=_SCALER)
    interval, growth, backoff, scale, clean_steps = (plain(state[key]) for key in _SCALER)
    return Scaling(LossScale(scale, int(interval), growth, backoff), scale, int(clean_steps))


def is_optimizer(node: Any, key: str = "") -> bool:
    """Whether `node`, which is saved under `key`, is an optimizer or its state dict."""
    return any(structure.matches(fields(node), key) for structure in _STRUCTURES)


def read_optimizer(key: str, node: Any, names: Mapping[int, str]) -> SavedOptimizer:
    """Reads the optimizer at `key`. `names` names the tensors of a pickled optimizer by `id`."""
    structure = next(structure for structure in _STRUCTURES if structure.matches(fields(node), key))
    try:
        saved = structure.read(key, fields(node), functools.partial(_read_plain, key, names))
    except MigrationError:
        raise
    except (TypeError, KeyError, ValueError, AttributeError, OverflowError, RuntimeError) as error:
        raise MigrationError(
            f"{key!r} does not have the structure of an optimizer's state_dict() "
            f"({error!r:.200}). Save it again with optimizer.state_dict()."
        ) from None
    if isinstance(node, Placeholder):
        return dataclasses.replace(saved, class_path=node.name, unknown={})
    return saved


def lazy_slots(state: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a parameter's state with each torch tensor wrapped in a `Tensor`."""

    def lazy(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(lazy, value))
        return as_tensor(value) if is_tensor(value) else value

    for source in SOURCES:
        state = source.decode_slots(state)
    return {key: lazy(value) for key, value in state.items()}


def _is_plain(node: Mapping[Any, Any], key: str) -> bool:
    if "param_groups" not in node:
        return False
    # A config may have such a key too.
    groups = node["param_groups"] if isinstance(node["param_groups"], list) else []
    return "state" in node or any({"params", "foreach"} <= set(fields(g)) for g in groups)


def _read_plain(key: str, weights: Mapping[int, str], node: Mapping[Any, Any]) -> SavedOptimizer:
    # A distributed checkpoint turns the keys of `state` into text, and drops it if it is empty.
    if "state" not in node and len(node) > 1:
        raise KeyError("state")
    if not (groups := node["param_groups"]):
        raise ValueError("it has no groups")
    state = {_label(param): lazy_slots(slots) for param, slots in node.get("state", {}).items()}
    members = [list(group.get("params", ())) for group in groups]
    if strays := set(state) - {_label(param) for group in members for param in group}:
        raise ValueError(f"no group holds the parameter {min(strays)}")
    names = [
        group.get("param_names") or [p if isinstance(p, str) else weights.get(id(p)) for p in ps]
        for group, ps in zip(groups, members, strict=True)
    ]
    if [len(group) for group in names] != [len(group) for group in members]:
        raise ValueError("a group has different numbers of names and parameters")
    owner = f"{key!r} does not have the structure of an optimizer's state_dict()"
    for counted in (*groups, *state.values()):
        check_values(counted, {"step": int}, owner)
    return SavedOptimizer(
        key,
        [{k: _setting(g[k]) for k in g if k not in ("params", "param_names")} for g in groups],
        [[state.get(_label(param), {}) for param in group] for group in members],
        names if all(isinstance(name, str) for group in names for name in group) else None,
        unknown={str(k): node[k] for k in node if k not in ("state", "param_groups")},
    )


def _label(param: Any) -> str:
    return f"at {id(param)}" if is_tensor(param) else str(param)


def _setting(value: Any) -> Any:
    """Converts each tensor with several entries to a tuple, or to a placeholder if it is large."""
    if isinstance(value, list | tuple):
        return type(value)(map(_setting, value))
    if not is_tensor(value) or math.prod(value.shape) == 1:
        return value
    is_small = math.prod(value.shape) <= _MOST_ENTRIES
    return plain(value) if is_small else Placeholder("torch.Tensor", ())


def _is_flattened(node: Mapping[Any, Any], key: str) -> bool:
    has_groups = any(str(each).startswith("param_groups.") for each in node)
    return has_groups and all(str(each).startswith(("state.", "param_groups.")) for each in node)


def _read_flattened(key: str, node: Mapping[str, Any], read: Any) -> SavedOptimizer:
    """Undoes `flatten_optimizer_state_dict`. Parameters with equal settings form a group."""
    parts: dict[str, dict[str, dict[str, Any]]] = {"state": {}, "param_groups": {}}
    for path, value in node.items():
        part, _, rest = path.partition(".")
        name, _, field = rest.rpartition(".")
        parts[part].setdefault(name, {})[field] = value
    groups: dict[str, dict[str, Any]] = {}
    for name, settings in parts["param_groups"].items():
        groups.setdefault(repr(settings), settings | {"params": []})["params"].append(name)
    return read({"state": parts["state"], "param_groups": list(groups.values())})


_STRUCTURES = (
    *(structure for source in SOURCES for structure in source.structures),
    StateStructure(_is_flattened, _read_flattened),
    StateStructure(_is_plain, lambda key, node, read: read(node)),
)
