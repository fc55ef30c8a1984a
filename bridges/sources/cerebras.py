"""Cerebras' optimizers."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from bridges.description.runs import SavedOptimizer, Settings, Slots
from bridges.description.tensors import Shape, is_tensor, plain, to_numpy
from bridges.sources.cerebras_schedulers import SCHEDULERS
from bridges.sources.referenced import Referenced
from bridges.sources.slot_forms import Count
from bridges.sources.source import Source
from bridges.sources.torch_optimizer import TorchOptimizer
from bridges.sources.torchrec import ROW_WISE_ADAGRAD
from jaxoptim.core.errors import MigrationError
from jaxoptim.core.registry import OPTIMIZERS

_MOMENTS = {"exp_avg", "exp_avg_sq"}
_POWERS = ("beta1_power", "beta2_power")
_LONG_UNDERFLOWED = 2**24
_L2 = "l2_regularization_rate"
# The axis that each factored statistic does not have. jaxoptim keeps it, with length 1.
_REDUCED_AXES = {"row_var": -1, "col_var": -2}


@dataclasses.dataclass(frozen=True, eq=False)
class _Cerebras(Referenced):
    counts: Count = Count.NONE
    packages: Sequence[str] = ("cerebras.pytorch", "cerebras_pytorch")
    original_bound: float | None = 1e-4  # They compute their scalars in float32.


class _LikeTorchs(_Cerebras):
    """After the first step, it computes the same as the torch class of the same name."""

    def computes_same(self, other: TorchOptimizer, saved: SavedOptimizer) -> bool:
        return other.entry.name == self.entry.name


class _Adagrad(_LikeTorchs):
    def could_have_saved(self, saved: SavedOptimizer) -> bool:
        # TorchRec's Adagrad has the same keys. If both fit, each weight is one column, and then
        # both compute the same.
        return not ROW_WISE_ADAGRAD.can_read(saved)


class _ASGD(_LikeTorchs):
    def implied_arguments(self, group: Settings, states: Sequence[Slots], dtype: Any) -> Settings:
        waiting = [state for state in states if self.count(group, state) == 0]
        return {"initial_lr": plain(waiting[0]["eta"])} if waiting else {}


class _SGD(_LikeTorchs):
    def keeps_state(self, group: Settings) -> bool:
        return bool(plain(group.get("momentum")))


class _WithPowers(_Cerebras):
    """It keeps no count. Instead it keeps βⁿ⁺¹ after n updates."""

    def count(self, group: Settings, state: Slots) -> int | None:
        # The largest β is the last to underflow.
        beta, power = max(_powers(group, state), key=lambda pair: pair[0], default=(0.0, None))
        if power is None or not beta or not power >= np.finfo(power.dtype).tiny:
            return None
        return max(round(math.log(min(power, 1)) / math.log(beta)) - 1, 0)

    def assumed_count(self, group: Settings, state: Slots, updates: int) -> int:
        # If the powers have underflowed, the count must be so large that no bias correction
        # remains.
        lasts = [
            math.ceil(math.log(np.finfo(power.dtype).tiny) / math.log(beta))
            for beta, power in _powers(group, state)
            if beta
        ]
        return max(updates, 1, *lasts)

    def renamed(self, state: Slots) -> dict[str, Any]:
        return {key: value for key, value in super().renamed(state).items() if key not in _POWERS}

    def write_slots(self, group: Settings, param: torch.Tensor, slots: Slots) -> dict[str, Any]:
        dtype = np.float64 if param.dtype == torch.float64 else np.float32
        powers = {
            key: _running_power(float(beta), int(slots["step"]) + 1, dtype)
            for key, beta in zip(_POWERS, group["betas"], strict=True)
        }
        return super().write_slots(group, param, {**slots, **powers})


class _Adam(_WithPowers):
    def could_have_saved(self, saved: SavedOptimizer) -> bool:
        return all(g["correct_bias"] and not plain(g["weight_decay"]) for g in saved.groups)

    def read_arguments(self, group: Settings) -> dict[str, Any]:
        if plain(group["weight_decay"]):
            raise MigrationError(
                f"Cerebras' Adam stores its own weight decay as {_L2}. It treats a weight_decay "
                "that is set on its groups as a second, decoupled decay. jaxoptim supports "
                "either one, but not both. For the decoupled one, load the state into Cerebras' "
                "AdamW and pass that."
            )
        return super().read_arguments({_L2: 0.0, **group})


class _AdamW(_WithPowers):
    def could_have_saved(self, saved: SavedOptimizer) -> bool:
        return not any(plain(group.get(_L2)) for group in saved.groups)


class Adafactor(_Cerebras):
    """Its statistics do not have the axis that they average over."""

    def shape_of(self, state: Slots) -> Shape | None:
        rows, columns = state.get("exp_avg_sq_row"), state.get("exp_avg_sq_col")
        if rows is None or columns is None or not (is_tensor(rows) and is_tensor(columns)):
            return super().shape_of(state)
        return (*rows.shape, *columns.shape[-1:])

    def renamed(self, state: Slots) -> dict[str, Any]:
        slots = super().renamed(state)
        for slot, axis in _REDUCED_AXES.items():
            if is_tensor(slots.get(slot)):
                shape = list(slots[slot].shape)
                shape.insert(len(shape) + 1 + axis, 1)
                slots[slot] = slots[slot].reshape(tuple(shape))
        return slots


def _powers(group: Settings, state: Slots) -> list[tuple[float, Any]]:
    """Returns each β, rounded to the dtype of its running power, with that power."""
    powers = [to_numpy(state[key]).reshape(-1)[0] for key in _POWERS if key in state]
    powers = [p if p.dtype == np.float64 else np.float32(p) for p in powers]
    pairs = zip(plain(group["betas"]), powers, strict=False)
    return [(float(power.dtype.type(beta)), power) for beta, power in pairs]


@functools.lru_cache(maxsize=64)
def _running_power(beta: float, exponent: int, dtype: Any) -> float:
    """Computes the power bit for bit as Cerebras does, with rounding after each multiplication."""
    return float(np.full(min(exponent, _LONG_UNDERFLOWED), beta, dtype).cumprod()[-1])


def _record(kind: type[_Cerebras], name: str, *fields: Any, **more: Any) -> _Cerebras:
    return kind(OPTIMIZERS.find(name, "cerebras"), *fields, **more)


_FACTORS = {"row_var": "exp_avg_sq_row", "col_var": "exp_avg_sq_col", "variance": "exp_avg_sq"}
_ADAM_SLOTS = {*_MOMENTS, "max_exp_avg_sq", *_POWERS}
ADAFACTOR = _record(
    Adafactor, "Adafactor", {*_FACTORS.values(), "exp_avg"}, Count.SCALAR, slot_names=_FACTORS
)
_OPTIMIZERS = [
    _record(_LikeTorchs, "Adadelta", {"square_avg", "acc_delta"}, optional=["maximize"]),
    ADAFACTOR,
    _record(_Adagrad, "Adagrad", {"sum"}, Count.SCALAR),
    _record(
        _Adam,
        "Adam",
        _ADAM_SLOTS,
        stores=["correct_bias"],
        optional=[_L2],
        stored_as={"weight_decay": _L2},
    ),
    _record(_AdamW, "AdamW", _ADAM_SLOTS, optional=[_L2]),
    _record(_WithPowers, "Adamax", {"exp_avg", "exp_inf", "beta1_power"}),
    _record(_ASGD, "ASGD", {"eta", "mu", "ax"}, Count.SCALAR),
    _record(_Cerebras, "Lamb", _MOMENTS),
    _record(_Cerebras, "Lion", {"exp_avg"}),
    _record(_Cerebras, "NAdam", {*_MOMENTS, "mu_product"}, Count.SCALAR),
    _record(_Cerebras, "RAdam", _MOMENTS, Count.SCALAR),
    _record(_LikeTorchs, "RMSprop", {"square_avg", "momentum_buffer", "grad_avg"}),
    _record(_LikeTorchs, "Rprop", {"prev", "step_size"}),
    _record(_SGD, "SGD", {"momentum_buffer"}),
]
SOURCE = Source(
    "cerebras",
    _OPTIMIZERS,
    schedulers=SCHEDULERS,
    bookkeeping=("adjust_learning_rate", "initial_weight_decay"),
)
