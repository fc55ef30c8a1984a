"""One parameter's state, from the layout of its source to jaxoptim's slots, and back."""

import functools
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

from bridges.optimizers.classes import entry_of
from bridges.optimizers.extensions import slots_of, specimen
from bridges.optimizers.groups import read_arguments
from bridges.references import reference
from jaxoptim.core.errors import MigrationError, listing
from jaxoptim.core.registry import Entry

State: TypeAlias = Mapping[str, Any]

# The source's key for each slot that it names otherwise.
_KEYS = {
    ("pretrained_bert", "BertAdam"): {"exp_avg": "next_m", "exp_avg_sq": "next_v"},
    ("cerebras", "Adafactor"): {
        "row_var": "exp_avg_sq_row",
        "col_var": "exp_avg_sq_col",
        "variance": "exp_avg_sq",
    },
}
# The axis that a factored statistic has lost, where jaxoptim keeps it with length 1.
_REDUCED_AXES = {"exp_avg_sq_row": -1, "exp_avg_sq_col": -2}
# In place of a count, Cerebras' Adams keep βⁿ⁺¹ after n updates.
_POWERS = ("beta1_power", "beta2_power")
_LONG_UNDERFLOWED = 2**24


def renamed(entry: Entry, state: State) -> dict[str, Any]:
    """The entries of `state` that jaxoptim has too, under its names and in its shapes."""
    if entry.torch_class is not None:  # A user's rule has its torch class's names.
        return {key: value for key, value in state.items() if value is not None}
    slots = {theirs: ours for ours, theirs in _KEYS.get((entry.source, entry.name), {}).items()}
    found = {
        slots.get(key, key): value.unsqueeze(_REDUCED_AXES[key]) if key in _REDUCED_AXES else value
        for key, value in state.items()
        if value is not None and key not in _POWERS
    }
    return found | {"step": int(found["step"])} if "step" in found else found


def from_source(entry: Entry, group: State, state: State, updates: int = 0) -> dict[str, Any]:
    """`state` under the names of jaxoptim's slots. Tensors are shared, not copied.

    `updates`, the number that the run has made, stands in for a count that the source lacks.
    """
    found = renamed(entry, state)
    if entry.torch_class is not None:
        return _with_count(entry, group, found, updates)
    if found and entry.source == "torch":
        found.setdefault("step", 1)  # SGD and Muon keep no count, only whether they have begun.
    elif found:
        count = count_of(group, state)
        # Where the powers have run out, the count must at least leave no bias to correct.
        least = max((_underflow(*pair) for pair in _powers(group, state)), default=1)
        found["step"] = max(updates, least) if count is None else count
    return found


def _with_count(entry: Entry, group: State, slots: State, updates: int) -> dict[str, Any]:
    """The slots of a user's optimizer, which may count in them, in its groups or not at all."""
    if "step" in slots:
        return {**slots, "step": int(slots["step"])}
    if not slots and slots_of(entry, read_arguments(entry, group)):
        return {}
    if "step" in group:
        return {**slots, "step": int(group["step"])}
    if not updates and (counts := [key for key, value in slots.items() if type(value) is int]):
        raise MigrationError(
            f"{entry.name} seems to count its updates in {listing(counts)}, where the bridge reads "
            "only 'step'. Rename that, or pass the updates so far as step=."
        )
    return {**slots, "step": max(updates, 1 if slots else 0)}


def to_source(
    optimizer: torch.optim.Optimizer, group: State, param: torch.Tensor, slots: State
) -> dict[str, Any]:
    """What an optimizer from outside torch.optim keeps in `optimizer.state[param]`.

    Args:
        optimizer: An original, one of `bridges.references`, or a user's.
        group: The parameter's group.
        param: The parameter.
        slots: jaxoptim's slots: tensors in torch's layout, and numbers, "step" among them.
    """
    entry = entry_of(optimizer)
    if entry.torch_class is not None:
        return _to_own(entry, group, param, slots)
    # The reference knows which keys the source keeps, and their shapes and types.
    kind: Any = reference(entry.source, entry.name)
    blank = object.__new__(kind).start(torch.empty_like(param, device="meta"), group)
    keys = _KEYS.get((entry.source, entry.name), {})
    values = {keys.get(slot, slot): value for slot, value in slots.items()}
    for key, beta in zip(_POWERS, group.get("betas", ()), strict=False):
        if key in blank:
            values[key] = _running_power(float(beta), int(slots["step"]) + 1, param.dtype)
    return {key: _shaped(values[key], like, param) for key, like in blank.items()}


def _to_own(entry: Entry, group: State, param: torch.Tensor, slots: State) -> dict[str, Any]:
    _, blank = specimen(entry, group, param, stepped=bool(slots["step"]))
    kept = {key: like for key, like in blank.items() if like is not None}
    if odd := [key for key in kept if key not in slots]:
        raise MigrationError(
            f"{entry.name} keeps {listing(odd)} in torch, but its rule has only {listing(slots)}. "
            "Give the rule a slot of each name."
        )
    return {**blank, **{key: _shaped(slots[key], like, param) for key, like in kept.items()}}


def count_of(group: State, state: State) -> int | None:
    """How many updates a parameter has had, if its state tells."""
    if "step" in state:
        return int(state["step"])
    # The largest β is the last to underflow.
    beta, power = max(_powers(group, state), key=lambda pair: pair[0], default=(0.0, None))
    if power is None or not beta or float(power) < torch.finfo(power.dtype).tiny:
        return None
    return max(round(math.log(float(power)) / math.log(beta)) - 1, 0)


def _powers(group: State, state: State) -> list[tuple[float, torch.Tensor]]:
    """Each β, as it was multiplied in, with its running power."""
    powers = [torch.as_tensor(state[key]) for key in _POWERS if key in state]
    pairs = zip(group.get("betas", ()), powers, strict=False)
    return [(_running_power(float(beta), 1, power.dtype), power) for beta, power in pairs]


@functools.lru_cache(maxsize=64)
def _running_power(beta: float, exponent: int, dtype: torch.dtype) -> float:
    """The power as the source gets it, to the bit: by one rounded product after another."""
    kind = np.float64 if dtype == torch.float64 else np.float32
    return float(np.full(min(exponent, _LONG_UNDERFLOWED), beta, kind).cumprod()[-1])


def _underflow(beta: float, power: torch.Tensor) -> int:
    return math.ceil(math.log(torch.finfo(power.dtype).tiny) / math.log(beta)) if beta else 1


def _shaped(value: Any, like: Any, param: torch.Tensor) -> Any:
    if not isinstance(like, torch.Tensor):
        return float(value) if isinstance(like, float) else int(value)
    return torch.as_tensor(value, dtype=like.dtype, device=param.device).reshape(like.shape)
