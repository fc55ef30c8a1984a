"""An optimizer's state dict, in one form whatever wrote it."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch

from bridges.loading.saved_values import as_setting, misfit
from bridges.readers.placeholders import Placeholder, fields
from jaxoptim.core.errors import MigrationError

Shape = tuple[int, ...]

SET_BY_SCHEDULERS = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr")
_SCALARS = ("step", "mu_product", "beta1_power", "beta2_power", "RMS")
_FLAT = {
    "fp32_groups_flat": [torch.zeros(2)],
    "dynamic_loss_scale": True,
    "cur_scale": 0,
    "cur_iter": 0,
}
_FLAT_SCALING = {"last_overflow_iter": 0, "scale_factor": 0, "scale_window": 0}


@dataclasses.dataclass
class SavedOptimizer:
    """An optimizer as a file has it.

    Attributes:
        key: Where the checkpoint holds it.
        groups: Each group's hyper-parameters.
        states: For each group, the slots of each of its parameters.
        names: For each group, the names of its parameters, if they were stored.
        class_name: The optimizer's class, if the file or the folder tells.
        flat: What apex's FP16_Optimizer adds, whose groups are one flat vector each.
        has_settings: False for torchrec, which saves only slots.
    """

    key: str
    groups: list[dict[str, Any]]
    states: list[list[dict[str, Any]]]
    names: list[list[str]] | None = None
    class_name: str | None = None
    flat: dict[str, Any] | None = None
    has_settings: bool = True

    @property
    def all_states(self) -> list[dict[str, Any]]:
        return list(itertools.chain.from_iterable(self.states))

    @property
    def counted(self) -> int | None:
        """The highest step count of any parameter, if the optimizer keeps one."""
        return max((int(s["step"]) for s in self.all_states if "step" in s), default=None)


def is_optimizer(node: Any, key: str = "") -> bool:
    """Whether `node`, which stands under `key`, is an optimizer or its state dict."""
    node = fields(node)
    if "fp32_groups_flat" in node or _is_flattened(node):
        return True
    if "param_groups" in node:  # A config may have such a key too.
        groups = node["param_groups"] if isinstance(node["param_groups"], list) else []
        return "state" in node or any({"params", "foreach"} <= set(fields(g)) for g in groups)
    state = node.get("state")
    if set(node) != {"state"} or not isinstance(state, dict):
        return False
    # torchrec saves slots alone, and plain SGD has none. Then only its key tells it from a config.
    return all(map(_is_slots, state.values())) and (
        "optim" in key.lower() or any(map(_has_usual_slot, state.values()))
    )


def _has_usual_slot(slots: Mapping[str, Any]) -> bool:
    return bool({"step", "momentum_buffer"} & slots.keys()) and any(
        map(torch.is_tensor, slots.values())
    )


def _is_slots(node: Any) -> bool:
    return isinstance(node, dict) and not any(
        key in ("weight", "bias", "param_groups") or "." in str(key) for key in node
    )


def _is_flattened(node: Mapping[Any, Any]) -> bool:
    has_groups = any(str(key).startswith("param_groups.") for key in node)
    return has_groups and all(str(key).startswith(("state.", "param_groups.")) for key in node)


def read_optimizer(key: str, node: Any, weights: Mapping[str, torch.Tensor]) -> SavedOptimizer:
    """The optimizer at `key`. One that was pickled whole refers to `weights` themselves."""
    try:
        saved = _read(key, fields(node), weights)
        if not saved.groups:
            raise ValueError("it has no groups")
        for counted in (*saved.groups, *saved.all_states):
            if complaint := misfit(counted, {"step": 0, "step_counter": 0}):
                raise ValueError(complaint)
    except (TypeError, KeyError, ValueError, AttributeError, OverflowError, RuntimeError) as error:
        raise MigrationError(
            f"{key!r} is not laid out as an optimizer's state_dict() is ({error!r:.200}). Save it "
            "again with optimizer.state_dict()."
        ) from None
    if isinstance(node, Placeholder):
        saved.class_name = node.name
    return saved


def _read(key: str, node: dict[Any, Any], weights: Mapping[str, torch.Tensor]) -> SavedOptimizer:
    if "fp32_groups_flat" in node:
        like = _FLAT | (_FLAT_SCALING if node["dynamic_loss_scale"] is True else {})
        if complaint := misfit({name: node[name] for name in like}, like):
            raise ValueError(complaint)
        saved = _read(key, node["optimizer_state_dict"], weights)
        if (
            list(map(len, saved.states)) != [1] * len(node["fp32_groups_flat"])
            or node.get("scale_window") == 0
            or node.get("scale_factor") == 0
        ):
            raise ValueError("its masters are not one a group, or its scale's settings are 0")
        return dataclasses.replace(saved, flat=node)
    if _is_flattened(node):
        node = _unflattened(node)
    if "param_groups" not in node:
        states = [[dict(slots) for slots in node["state"].values()]]
        return SavedOptimizer(
            key, [{}], states, [list(map(str, node["state"]))], has_settings=False
        )
    # A distributed checkpoint turns the keys of `state` into text, and drops it if it is empty.
    if "state" not in node and len(node) > 1:
        raise KeyError("state")
    state = {_label(param): slots for param, slots in node.get("state", {}).items()}
    members = [list(group.get("params", ())) for group in node["param_groups"]]
    if strays := set(state) - {_label(param) for group in members for param in group}:
        raise ValueError(f"no group holds the parameter {min(strays)}")
    by_identity = {id(tensor): name for name, tensor in reversed(list(weights.items()))}
    names = [
        group.get("param_names")
        or [p if isinstance(p, str) else by_identity.get(id(p)) for p in ps]
        for group, ps in zip(node["param_groups"], members, strict=True)
    ]
    if [len(group) for group in names] != [len(group) for group in members]:
        raise ValueError("a group has another number of names than of parameters")
    is_named = all(isinstance(name, str) for group in names for name in group)
    return SavedOptimizer(
        key,
        [
            {k: as_setting(v) for k, v in group.items() if k not in ("params", "param_names")}
            for group in node["param_groups"]
        ],
        [[{**state.get(_label(param), {})} for param in group] for group in members],
        names if is_named else None,
    )


def _label(param: Any) -> str:
    return f"at {id(param)}" if isinstance(param, torch.Tensor) else str(param)


def _unflattened(node: Mapping[str, Any]) -> dict[str, Any]:
    """Undoes `flatten_optimizer_state_dict`. Parameters with equal settings form a group."""
    parts: dict[str, dict[str, dict[str, Any]]] = {"state": {}, "param_groups": {}}
    for key, value in node.items():
        part, _, rest = key.partition(".")
        name, _, field = rest.rpartition(".")
        parts[part].setdefault(name, {})[field] = value
    groups: dict[str, dict[str, Any]] = {}
    for name, settings in parts["param_groups"].items():
        groups.setdefault(repr(settings), settings | {"params": []})["params"].append(name)
    return {"state": parts["state"], "param_groups": list(groups.values())}


def scalar_slots(state: Mapping[str, Any]) -> tuple[str, ...]:
    """The slots that hold one number. Outside ASGD, a `mu` is often a whole momentum."""
    return (*_SCALARS, "eta", "mu") if "ax" in state else _SCALARS


def shape_of(slots: Mapping[str, Any]) -> Shape | None:
    """The shape of the parameter that has these slots, or None if they do not tell."""
    shapes = {
        slot: tuple(value.shape)
        for slot, value in slots.items()
        if isinstance(value, torch.Tensor) and slot not in scalar_slots(slots)
    }
    if "func_evals" in slots:  # L-BFGS keeps the vectors of all parameters with the first.
        return None
    if "row_var" in shapes and "col_var" in shapes:
        return (*shapes["row_var"][:-1], *shapes["col_var"][-1:])
    if "exp_avg_sq_row" in shapes and "exp_avg_sq_col" in shapes:
        return (*shapes["exp_avg_sq_row"], *shapes["exp_avg_sq_col"][-1:])
    return max(shapes.values(), key=lambda shape: (math.prod(shape), len(shape)), default=None)
