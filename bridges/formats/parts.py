"""Finds the weights, optimizers, schedulers and counts in a file by their structure."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

from bridges.description.tensors import as_tensor, is_tensor, plain
from bridges.formats.state_dicts import is_optimizer, is_scaler
from bridges.readers.placeholders import Placeholder, fields
from bridges.schedulers import is_scheduler_state, scheduler_state

Keys = tuple[str, ...]

USUAL_KEYS = frozenset(
    {"model", "state_dict", "model_state_dict", "model_state", "model_dict", "model_weights"}
    | {"net", "network", "net_state_dict", "module", "weights", "params", "pytorch_model"}
)
_STEP_KEYS = ("global_step", "step", "steps", "iteration", "iter", "iter_num", "num_updates")
_SWITCH = re.compile(r"(decay|anneal)_(lr|learning_rate)")
_SETS_RATE = re.compile(rf"{_SWITCH.pattern}|lr_decay.*|warm_?up_(iters|steps|epochs)")
_RATE_TABLE = re.compile(r"(lr|learning_rate)_schedule(_values)?")
_DEPTH = 5


@dataclasses.dataclass
class Parts:
    """The parts of a checkpoint, each under its path of keys, which starts with the file's name.

    Attributes:
        tensors: The state dicts of models.
        loose: Tensors that are not in a state dict.
        others: Each dict or object that holds no known part.
        rate_settings: The keys of settings that describe a schedule.
        homes: For the `id` of each weight, the state dict that it is in.
    """

    tensors: dict[Keys, dict[str, Any]] = dataclasses.field(default_factory=dict)
    loose: dict[Keys, dict[str, Any]] = dataclasses.field(default_factory=dict)
    optimizers: dict[Keys, Any] = dataclasses.field(default_factory=dict)
    schedulers: dict[Keys, dict[str, Any]] = dataclasses.field(default_factory=dict)
    scalers: dict[Keys, dict[str, Any]] = dataclasses.field(default_factory=dict)
    steps: dict[Keys, int] = dataclasses.field(default_factory=dict)
    epochs: dict[Keys, int] = dataclasses.field(default_factory=dict)
    others: dict[Keys, Any] = dataclasses.field(default_factory=dict)
    rate_settings: list[Keys] = dataclasses.field(default_factory=list)
    homes: dict[int, Keys] = dataclasses.field(default_factory=dict)

    def add(self, node: Any, keys: Keys) -> None:
        """Adds the parts in `node`, whose path is `keys`."""
        if is_optimizer(node, keys[-1]):
            self.optimizers[keys] = node
        elif is_scheduler_state(fields(node)):
            self.schedulers[keys] = scheduler_state(node)
        elif is_scaler(node):
            self.scalers[keys] = fields(node)
        else:
            if not _holds_state(node, len(keys)):
                self.others[keys] = node
                self.rate_settings += [(*keys, key) for key in _rate_settings(fields(node))]
            if _is_container(node, len(keys)):
                self._add_children(node, keys)
            else:
                self._add_weights(node, keys)

    def _add_weights(self, node: Any, keys: Keys) -> None:
        if any(map(could_train, (tensors := dict(tensors_in(node))).values())):
            self.tensors[keys] = tensors
            self.homes |= dict.fromkeys(map(id, tensors.values()), keys)
            for key, child in () if _is_module(node) else _children(node):
                if not is_tensor(child):
                    self.homes |= {id(tensor): (*keys, key) for _, tensor in tensors_in(child)}

    def _add_children(self, node: Any, keys: Keys) -> None:
        # The other parts may be directly inside the model's state dict: dict(**weights, opt=...).
        own = {key: c for key, c in _children(node) if is_tensor(c) and key not in _STEP_KEYS}
        if any("." in key and could_train(child) for key, child in own.items()):
            self._add_weights(own, keys)
        for key, child in _children(node):
            if _RATE_TABLE.fullmatch(key) and _is_table(child):
                self.rate_settings.append((*keys, key))
            if key in (*_STEP_KEYS, "epoch") and _is_count(child):
                (self.epochs if key == "epoch" else self.steps)[*keys, key] = plain(child)
            elif is_tensor(child):
                self.loose[*keys, key] = {"": child}
                self.homes.setdefault(id(child), (*keys, key))
            else:
                self.add(child, (*keys, key))


def label(keys: Keys) -> str:
    """Formats a path of keys for users. If there is only one file, its name is empty."""
    return ".".join(filter(None, keys)) or "the whole file"


def could_train(tensor: Any) -> bool:
    return isinstance(tensor, Placeholder) or as_tensor(tensor).is_inexact


def is_special_tensor(node: Any) -> bool:
    """Whether the node is a placeholder for a tensor that the readers cannot decode."""
    is_object = isinstance(node, Placeholder) and node.arguments is not None
    return is_object and (
        node.name.startswith("torch._utils._rebuild")  # A kind that a later torch has added.
        or node.class_name in ("Tensor", "ShardedTensor")
    )


def tensors_in(node: Any, name: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yields the tensors of a state dict, of nested state dicts, or of a pickled module."""
    if is_tensor(node) or is_special_tensor(node):
        yield name, node
        return
    if id(node) in above:
        return
    children = _children(node)
    if _is_module(node):
        module = fields(node)
        passing = module.get("_non_persistent_buffers_set", ())
        parts = (_children(module.get(key)) for key in ("_parameters", "_buffers", "_modules"))
        children = [(key, child) for part in parts for key, child in part if key not in passing]
    for key, child in children:
        if not key.endswith("_extra_state"):
            yield from tensors_in(child, f"{name}.{key}" if name else key, (*above, id(node)))


def _is_module(node: Any) -> bool:
    return isinstance(node, Placeholder) and "_parameters" in fields(node)


def _rate_settings(config: Mapping[Any, Any]) -> list[str]:
    """Returns the keys that describe a schedule, unless a switch in the config turns it off."""
    numbers = {str(key): value for key, value in config.items() if isinstance(value, int | float)}
    if any(value is False and _SWITCH.fullmatch(key) for key, value in numbers.items()):
        return []
    return [key for key, value in numbers.items() if value > 0 and _SETS_RATE.fullmatch(key)]


def _is_table(value: Any) -> bool:
    """Whether the value is a list of several different numbers."""
    rates = plain(value)
    return isinstance(rates, tuple) and len({r for r in rates if isinstance(r, float)}) > 1


def _is_count(value: Any) -> bool:
    if is_tensor(value) and as_tensor(value).size == 1:
        value = plain(value)
    return type(value) is int and value >= 0


def _children(node: Any) -> list[tuple[str, Any]]:
    if isinstance(node, list | tuple):
        # A list of numbers, such as a history of losses, may be long and holds no part.
        return [(str(i), c) for i, c in enumerate(node) if not isinstance(c, int | float | str)]
    items = node.entries if isinstance(node, Placeholder) else fields(node)
    return [(str(key), child) for key, child in items.items()]


def _holds_state(node: Any, depth: int) -> bool:
    if is_optimizer(node) or is_scheduler_state(fields(node)) or is_scaler(node):
        return True
    return depth < _DEPTH and any(_holds_state(child, depth + 1) for _, child in _children(node))


def _is_container(node: Any, depth: int) -> bool:
    """Whether `node` contains the parts of a checkpoint, and is not itself a model's weights."""
    if depth >= _DEPTH or _is_module(node):
        return False
    children = _children(node)
    if _holds_state(node, depth) or any(
        key.lower() in USUAL_KEYS and any(tensors_in(child)) and not is_tensor(child)
        for key, child in children
    ):
        return True
    return depth == 1 and not any(is_tensor(c) or is_special_tensor(c) for _, c in children)
