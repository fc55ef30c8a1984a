"""Finds the weights, optimizers, schedulers and loss scale in what was read, by their structure."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from bridges.loading.keys import bare, bare_names
from bridges.loading.saved_optimizers import is_optimizer
from bridges.loading.saved_schedulers import check_state
from bridges.loading.saved_values import check_values, require_keys
from bridges.readers.placeholders import Placeholder, fields
from jaxoptim.core.errors import MigrationError, listing, suggestion

Keys = tuple[str, ...]

_USUAL = frozenset(
    {"model", "state_dict", "model_state_dict", "model_state", "model_dict", "model_weights"}
    | {"net", "network", "net_state_dict", "module", "weights", "params", "pytorch_model"}
)
_STEP_KEYS = ("global_step", "step", "steps", "iteration", "iter", "iter_num", "num_updates")
_SCALER = dict.fromkeys(
    ("scale", "growth_factor", "backoff_factor", "growth_interval", "_growth_tracker"), 0
)
_DEPTH = 5


@dataclasses.dataclass
class Contents:
    """The parts of a checkpoint, each under its path of keys."""

    tensors: dict[Keys, dict[str, Any]] = dataclasses.field(default_factory=dict)
    loose: dict[Keys, dict[str, Any]] = dataclasses.field(default_factory=dict)
    optimizers: dict[Keys, Any] = dataclasses.field(default_factory=dict)
    schedulers: dict[Keys, dict[str, Any]] = dataclasses.field(default_factory=dict)
    scalers: dict[Keys, dict[str, Any]] = dataclasses.field(default_factory=dict)
    steps: dict[Keys, int] = dataclasses.field(default_factory=dict)
    # For the `id` of each weight, the state dict that it stands in.
    homes: dict[int, Keys] = dataclasses.field(default_factory=dict)

    def add(self, node: Any, keys: Keys) -> None:
        """Sorts a file's content into the parts. `keys` starts with the file's name."""
        if is_optimizer(node, keys[-1]):
            self.optimizers[keys] = node
        elif is_scheduler(node):
            name = {"class_name": node.class_name} if isinstance(node, Placeholder) else {}
            check_state(fields(node))
            self.schedulers[keys] = fields(node) | name
        elif _is_scaler(node):
            require_keys(fields(node), _SCALER, "The GradScaler")
            check_values(fields(node), _SCALER, "The GradScaler")
            self.scalers[keys] = fields(node)
        elif not _is_container(node, len(keys)):
            if any(map(_could_train, (tensors := dict(_tensors(node, ""))).values())):
                self.tensors[keys] = tensors
                self.homes |= dict.fromkeys(map(id, tensors.values()), keys)
                for key, child in () if _is_module(node) else _children(node):
                    if not torch.is_tensor(child):
                        self.homes |= {id(t): (*keys, key) for _, t in _tensors(child, "")}
        else:
            # A state dict may have the other parts put right into it: dict(**weights, opt=...).
            dotted = {k: c for k, c in _children(node) if "." in k and torch.is_tensor(c)}
            if any(map(_could_train, dotted.values())):
                self.add(
                    {
                        k: c
                        for k, c in _children(node)
                        if torch.is_tensor(c) and k not in _STEP_KEYS
                    },
                    keys,
                )
            for key, child in _children(node):
                if key in _STEP_KEYS and _is_count(child):
                    self.steps[*keys, key] = int(child)
                elif isinstance(child, torch.Tensor):
                    self.loose[*keys, key] = {"": child}
                    self.homes.setdefault(id(child), (*keys, key))
                else:
                    self.add(child, (*keys, key))

    def weights(self, wanted: str | Sequence[str] | None, notes: list[str]) -> dict[str, Any]:
        """The model's tensors by name. Several models are joined, each under its key."""
        chosen = self._usual() if wanted is None else self._wanted(wanted)
        parts = self.tensors | self.loose
        if others := [label(keys) for keys in self.tensors if keys not in chosen]:
            notes.append(
                f"Left behind: the tensors under {listing(others)}. weights= picks others."
            )
        if len(chosen) > 1:
            notes.append(
                f"{listing(map(label, chosen))} are joined into one model, each under its key. "
                "weights= picks among them."
            )
        prefixes = {k: k[-1].removesuffix("_state_dict") if len(chosen) > 1 else "" for k in chosen}
        if len(set(prefixes.values())) < len(prefixes):
            prefixes = {keys: label(keys) for keys in chosen}
        tensors = {
            f"{prefixes[keys]}.{name}".strip("."): tensor
            for keys in chosen
            for name, tensor in parts[keys].items()
        }
        for name, tensor in tensors.items():
            if isinstance(tensor, Placeholder):
                raise MigrationError(
                    f"{name!r} is a sharded, quantized or otherwise special tensor. Save a full "
                    "state dict, or use torch.distributed.checkpoint."
                )
        return {new: tensors[name] for name, new in bare_names(tensors).items()}

    def choices(self) -> list[str]:
        """The keys that `weights=` may name."""
        loose = [keys for keys, part in self.loose.items() if _could_train(part[""])]
        return [label(keys) for keys in [*self.tensors, *loose]]

    def _usual(self) -> list[Keys]:
        usual = [keys for keys in self.tensors if keys[-1].lower() in _USUAL]
        # An average or a best copy may sit under a usual key too, further from the optimizer.
        rivals = {keys: self._nearer_copies(keys) for keys in usual}
        usual = [keys for keys in usual if not any(rival in rivals for rival in rivals[keys])]
        doubtful = [each for keys in usual if rivals[keys] for each in (*rivals[keys], keys)]
        if len(usual) > 1 and len({keys[:-1] for keys in usual}) == 1:
            doubtful = usual
        if doubtful:
            raise MigrationError(
                f"Each of {listing(map(label, doubtful))} could be the model. Pass the key of the "
                "one that was trained as weights=."
            )
        # Saved metrics are tensors too, but single numbers.
        large = [
            k
            for k, part in self.tensors.items()
            if any(getattr(t, "ndim", 1) for t in part.values())
        ]
        return usual or large or list(self.tensors)

    def _nearer_copies(self, keys: Keys) -> list[Keys]:
        """The weights of the same names that are in the optimizer's file, or less deeply nested."""
        files, names = {each[0] for each in self.optimizers}, set(map(bare, self.tensors[keys]))
        return [
            other
            for other, tensors in self.tensors.items()
            if (other[0] not in files, len(other)) < (keys[0] not in files, len(keys))
            and set(map(bare, tensors)) == names
        ]

    def _wanted(self, wanted: str | Sequence[str]) -> list[Keys]:
        known = {label(keys): keys for keys in self.tensors | self.loose}
        names = list(wanted) if isinstance(wanted, list | tuple) else [str(wanted)]
        for name in names:
            if name not in known:
                raise MigrationError(f"weights= has {name!r}. {suggestion(str(name), known)}")
        return [known[name] for name in names]


def label(keys: Keys) -> str:
    """A path of keys as users see it. A lone file's own name is empty."""
    return ".".join(filter(None, keys)) or "the whole file"


def is_scheduler(node: Any) -> bool:
    """Whether `node` is a scheduler or its state dict."""
    keys = set(fields(node))
    # A training loop may well save a `last_epoch` of its own.
    marks = {"base_lrs", "_last_lr", "_last_value", "_step_count", "num_bad_epochs"}
    return "_schedulers" in keys or len((marks | {"last_epoch"}) & keys) > 1


def _is_scaler(node: Any) -> bool:
    # A config may have its settings too, but neither its scale nor its count.
    keys = _SCALER.keys() & fields(node).keys()
    return len(keys) > 2 and bool({"scale", "_growth_tracker"} & keys)


def _is_module(node: Any) -> bool:
    return isinstance(node, Placeholder) and "_parameters" in fields(node)


def _is_count(value: Any) -> bool:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    return type(value) is int and value >= 0


def _is_special_tensor(node: Any) -> bool:
    is_object = isinstance(node, Placeholder) and node.arguments is not None
    return is_object and (
        node.name.startswith("torch._utils._rebuild")
        or node.class_name in ("Tensor", "ShardedTensor")
    )


def _could_train(tensor: Any) -> bool:
    return isinstance(tensor, Placeholder) or tensor.is_floating_point() or tensor.is_complex()


def _children(node: Any) -> list[tuple[str, Any]]:
    if isinstance(node, list | tuple):
        # A list of numbers, such as a history of losses, may be long and holds no part.
        return [(str(i), c) for i, c in enumerate(node) if not isinstance(c, int | float | str)]
    items = node.entries if isinstance(node, Placeholder) else fields(node)
    return [(str(key), child) for key, child in items.items()]


def _holds_state(node: Any, depth: int) -> bool:
    if is_optimizer(node) or is_scheduler(node) or _is_scaler(node):
        return True
    return depth < _DEPTH and any(_holds_state(child, depth + 1) for _, child in _children(node))


def _is_container(node: Any, depth: int) -> bool:
    """Whether `node` holds the parts of a checkpoint, rather than being a model's weights."""
    if depth >= _DEPTH or _is_module(node):
        return False
    children = _children(node)
    if _holds_state(node, depth) or any(
        key.lower() in _USUAL and any(_tensors(child, "")) and not torch.is_tensor(child)
        for key, child in children
    ):
        return True
    return depth == 1 and not any(
        torch.is_tensor(child) or _is_special_tensor(child) for _, child in children
    )


def _tensors(node: Any, name: str, above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The tensors of a state dict, of nested ones, or of a module that was pickled whole."""
    if isinstance(node, torch.Tensor) or _is_special_tensor(node):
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
            yield from _tensors(child, f"{name}.{key}" if name else key, (*above, id(node)))
