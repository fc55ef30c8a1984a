"""The optimizers of `torch.optim`, in each release since 1.0."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch

from bridges.description.runs import SavedOptimizer, Settings, Slots
from bridges.description.tensors import Shape, is_tensor, plain
from bridges.sources.slot_forms import Count
from bridges.sources.source import Source
from bridges.sources.torch_optimizer import TorchOptimizer
from jaxoptim.core.registry import OPTIMIZERS


@dataclasses.dataclass(frozen=True, eq=False)
class TorchOptim(TorchOptimizer):
    """A class of `torch.optim`.

    `optional` lists its settings in the order that torch added them.
    """

    counts: Count = Count.NUMBER | Count.SCALAR  # It became a tensor in 1.12.
    packages: Sequence[str] = ("torch.optim",)

    def __str__(self) -> str:
        return self.entry.name

    def could_have_saved(self, saved: SavedOptimizer) -> bool:
        foreign = _ALL_SETTINGS - self.settings
        for group in saved.groups:
            present = [key in group for key in self.optional]
            if present != sorted(present, reverse=True) or not foreign.isdisjoint(group):
                return False
        return True

    def assumed_count(self, group: Settings, state: Slots, updates: int) -> int:
        return int(any(value is not None for value in state.values()))  # 1 if it has had an update.

    def write_slots(self, group: Settings, param: torch.Tensor, slots: Slots) -> dict[str, Any]:
        return self._state(group, param, slots) if slots["step"] else {}

    def _state(self, group: Settings, param: torch.Tensor, slots: Slots) -> dict[str, Any]:
        state = {key: value.to(param) for key, value in slots.items() if is_tensor(value)}
        if Count.SCALAR not in self.counts:
            return ({"step": slots["step"]} if self.counts is Count.NUMBER else {}) | state
        is_wide = torch.get_default_dtype() == torch.float64 and not group.get("fused")
        dtype = torch.float64 if is_wide else torch.float32
        device = param.device if self._counts_on_device(group) else "cpu"
        numbers = (key for key in slots if key not in state)
        return {
            key: torch.tensor(slots[key], dtype=dtype, device=device) for key in numbers
        } | state

    def _counts_on_device(self, group: Settings) -> bool:
        return bool(group.get("fused") or group.get("capturable"))


class _Adam(TorchOptim):
    """Adam and AdamW, whose files were identical until they saved `decoupled_weight_decay`."""

    def could_have_saved(self, saved: SavedOptimizer) -> bool:
        is_adamw = self.entry.name == "AdamW"
        if "decoupled_weight_decay" in saved.groups[0]:
            fits = is_adamw == all(group.get("decoupled_weight_decay") for group in saved.groups)
        else:
            fits = "amsgrad" in saved.groups[0] or not is_adamw
        return fits and super().could_have_saved(saved)

    def computes_same(self, other: TorchOptimizer, saved: SavedOptimizer) -> bool:
        decays = any(plain(group["weight_decay"]) for group in saved.groups)
        return other is self or (isinstance(other, _Adam) and not decays)


class _Adafactor(TorchOptim):
    """Its first ε defaults to the precision of the parameter."""

    def implied_arguments(self, group: Settings, states: Sequence[Slots], dtype: Any) -> Settings:
        first, second = plain(group["eps"])
        return {"eps": (float(jnp.finfo(dtype).eps), second)} if first is None else {}

    def group_arguments(self, arguments: Settings, group: Settings) -> Settings:
        first, second = arguments["eps"]
        is_default = group["eps"][0] is None and first == torch.finfo(group["params"][0].dtype).eps
        return {**arguments, "eps": (None, second)} if is_default else arguments

    def shape_of(self, state: Slots) -> Shape | None:
        if is_tensor(state.get("row_var")) and is_tensor(state.get("col_var")):
            return (*state["row_var"].shape[:-1], *state["col_var"].shape[-1:])
        return super().shape_of(state)


class LikeAdagrad(TorchOptimizer):
    """Its constructor makes the state, from its own argument and not from the group's value."""

    def read_outside(self, optimizer: Any) -> dict[str, Any]:
        return {"initial_accumulator_value": optimizer.defaults["initial_accumulator_value"]}

    def group_arguments(self, arguments: Settings, group: Settings) -> Settings:
        return {key: arguments[key] for key in arguments if key != "initial_accumulator_value"}


class _Adagrad(LikeAdagrad, TorchOptim):
    def write_slots(self, group: Settings, param: torch.Tensor, slots: Slots) -> dict[str, Any]:
        return self._state(group, param, slots)


class _ASGD(TorchOptim):
    def _counts_on_device(self, group: Settings) -> bool:
        return True


class _NAdam(TorchOptim):
    def could_have_saved(self, saved: SavedOptimizer) -> bool:
        # Its count became a tensor in the release that added `foreach`.
        is_early = all(Count.of(state) is Count.NUMBER for state in saved.all_states if state)
        return ("foreach" in saved.groups[0] or is_early) and super().could_have_saved(saved)


class _SGD(TorchOptim):
    def keeps_state(self, group: Settings) -> bool:
        return bool(plain(group.get("momentum")))


def _record(kind: type[TorchOptim], name: str, slots: set[str], *later: str, **more: Any) -> Any:
    return kind(OPTIMIZERS.find(name, "torch"), slots, optional=later, **more)


_MOMENTS = {"exp_avg", "exp_avg_sq"}
_ADAM = "amsgrad", "maximize", "foreach", "capturable", "differentiable", "fused"
_DECOUPLED = "decoupled_weight_decay"
_USUAL = "foreach", "maximize", "differentiable", "capturable"
_ADAGRAD = "initial_accumulator_value", "eps", "foreach", "maximize", "differentiable", "fused"
_NADAM = "foreach", "differentiable", _DECOUPLED, "capturable", "maximize"
_SGD_LATER = "nesterov", "maximize", "foreach", "differentiable", "fused"
_GAIN = {("adjust_lr_fn", "spectral_unclamped"): "2.14"}

_OPTIMIZERS = [
    _record(TorchOptim, "Adadelta", {"square_avg", "acc_delta"}, *_USUAL),
    _record(_Adafactor, "Adafactor", {"row_var", "col_var", "variance"}, "foreach"),
    _record(_Adagrad, "Adagrad", {"sum"}, *_ADAGRAD),
    _record(_Adam, "Adam", {*_MOMENTS, "max_exp_avg_sq"}, *_ADAM, _DECOUPLED),
    _record(_Adam, "AdamW", {*_MOMENTS, "max_exp_avg_sq"}, *_ADAM, _DECOUPLED),
    _record(TorchOptim, "Adamax", {"exp_avg", "exp_inf"}, *_USUAL),
    _record(_ASGD, "ASGD", {"eta", "mu", "ax"}, *_USUAL),
    # It rounds to bfloat16 inside.
    _record(TorchOptim, "Muon", {"momentum_buffer"}, counts=Count.NONE, bound=1e-3, since=_GAIN),
    _record(_NAdam, "NAdam", {*_MOMENTS, "mu_product"}, *_NADAM),
    _record(TorchOptim, "RAdam", _MOMENTS, *_NADAM),
    _record(TorchOptim, "RMSprop", {"square_avg", "momentum_buffer", "grad_avg"}, *_USUAL),
    _record(TorchOptim, "Rprop", {"prev", "step_size"}, *_USUAL),
    _record(_SGD, "SGD", {"momentum_buffer"}, *_SGD_LATER, counts=Count.NONE),
    _record(TorchOptim, "SparseAdam", _MOMENTS, "maximize", counts=Count.NUMBER, sparse=True),
]
# A loop may add a key such as "momentum" or "d" to any group, but not a switch of another class.
_ALL_SETTINGS = {key for kind in _OPTIMIZERS for key in kind.optional} | {"weight_decay"}

_SET_BY_SCHEDULERS = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr")
SOURCE = Source("torch", _OPTIMIZERS, bookkeeping=_SET_BY_SCHEDULERS)
