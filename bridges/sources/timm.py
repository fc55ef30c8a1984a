"""timm's optimizers, and its `Lookahead`."""

import dataclasses
import pkgutil
from collections.abc import Sequence
from typing import Any

import torch

from bridges.description.notes import Note, Question
from bridges.description.runs import SavedOptimizer, Settings, Slots
from bridges.description.tensors import plain
from bridges.sources.imported import CountsInGroup, Imported
from bridges.sources.slot_forms import Count
from bridges.sources.source import LookAlike, Source, Unwrapped, Wrapper, steps_as
from bridges.sources.timm_averages import model_ema
from bridges.sources.timm_schedulers import SCHEDULERS
from jaxoptim.core.errors import ConfigError, MigrationError
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.recipe.recipe import Recipe
from jaxoptim.transforms.lookahead import Lookahead

_PEAK, _SLOW, _CALLS = "max_lr_snapshot", "lookahead_slow_buff", "lookahead_step"
_LOOKAHEAD = "lookahead_alpha", "lookahead_k", _CALLS


class _Timm(Imported):
    """Each group holds the peak rate for corrected decay, which is no constructor's argument."""

    def read_arguments(self, group: Settings) -> dict[str, Any]:
        if group.get("corrected_weight_decay") and _PEAK not in group:
            raise ConfigError(
                "Its corrected weight decay needs the peak rate, which this release of timm did "
                "not keep in its groups. Load the state into a current timm's optimizer, built "
                "with that rate, and take it from there."
            )
        return super().read_arguments(group)

    def keeps_state(self, group: Settings) -> bool:
        return self.slots != {"momentum_buffer"} or bool(plain(group["momentum"]))

    def agrees_with_none(self, key: str, value: Any, arguments: Settings) -> bool:
        return key == _PEAK and self._peak(arguments) in (None, value)

    def construct(self, params: Any, group: Settings) -> torch.optim.Optimizer:
        # Corrected decay refuses a rate of 0, where a schedule may stand.
        return super().construct(params, {**group, "lr": group.get(_PEAK) or group["lr"]})

    def group_arguments(self, arguments: Settings, group: Settings) -> Settings:
        peak = self._peak(arguments)
        others = {key: arguments[key] for key in arguments if key != _PEAK}
        return others if peak is None else {**others, _PEAK: peak}

    def _peak(self, arguments: Settings) -> Any:
        if arguments.get(_PEAK) is None and arguments.get("corrected_weight_decay"):
            return arguments.get("lr", self.entry.default("lr"))
        return arguments.get(_PEAK)


class _Adan(_Timm, CountsInGroup):
    pass


class _Lamb(_Timm, CountsInGroup):
    """It clips by the constructor's `max_grad_norm`, whatever its groups hold."""

    def could_have_saved(self, saved: SavedOptimizer) -> bool:
        if len({repr(group["max_grad_norm"]) for group in saved.groups}) > 1:
            raise Question(
                "The groups of timm's Lamb differ in max_grad_norm. Lamb ignores those values and "
                "uses its constructor's, which is not saved.",
                "Load the run in torch and use from_torch.",
            )
        return True

    def read_outside(self, optimizer: Any) -> dict[str, Any]:
        return {"max_grad_norm": optimizer.defaults["max_grad_norm"]}

    def group_arguments(self, arguments: Settings, group: Settings) -> Settings:
        if arguments["max_grad_norm"] != group["max_grad_norm"]:
            raise MigrationError(
                f"This Lamb has max_grad_norm={group['max_grad_norm']}, where the run has "
                f"{arguments['max_grad_norm']}. Build the optimizer with the run's settings."
            )
        return super().group_arguments(arguments, group)

    def group_state(self, group: Settings, slots: Sequence[Slots]) -> Settings:
        return {key: torch.tensor(float(n)) for key, n in super().group_state(group, slots).items()}


class _Lookahead(Wrapper):
    """It keeps its settings in the groups of the optimizer inside, and its weights in the state."""

    def matches(self, optimizer: Any) -> bool:
        return steps_as(optimizer, "Lookahead") and hasattr(optimizer, "_base_optimizer")

    def inner(self, wrapper: Any) -> Any:
        return wrapper._base_optimizer

    def unwrap(self, wrapper: Any, parts: Unwrapped) -> Unwrapped:
        slow = {param: state[_SLOW] for param, state in parts.state.items() if _SLOW in state}
        return dataclasses.replace(parts, slow=slow, **_lookahead(parts.groups))

    def rewrap(self, wrapper: Any, parts: Unwrapped) -> None:
        for group in parts.groups:
            group[_CALLS] = parts.calls
        for param, slow in parts.slow.items():
            parts.state[param][_SLOW] = slow

    def complete(
        self,
        saved: SavedOptimizer,
        given: Unwrapped | None,
        recipe: Recipe | None,
        notes: list[Note],
    ) -> SavedOptimizer:
        if _CALLS not in saved.groups[0]:
            return saved
        names = [name for group in saved.names or () for name in group]
        states = zip(names, saved.all_states, strict=True)
        slow = {name: state[_SLOW] for name, state in states if _SLOW in state}
        return dataclasses.replace(saved, slow=slow, **_lookahead(saved.groups))

    def can_surround(self, saved: SavedOptimizer) -> bool:
        return _CALLS not in saved.groups[0] or _OPTIMIZERS[0].is_installed

    def surround(self, optimizer: torch.optim.Optimizer, saved: SavedOptimizer) -> Any:
        if _CALLS not in saved.groups[0]:
            return optimizer
        return pkgutil.resolve_name("timm.optim.Lookahead")(optimizer)  # The groups' settings stay.


def _lookahead(groups: Sequence[Settings]) -> dict[str, Any]:
    first, *others = [[plain(group.get(key)) for key in _LOOKAHEAD] for group in groups]
    if None in first or any(other != first for other in others):
        raise Question(
            f"The groups of timm's Lookahead do not all have the same {', '.join(_LOOKAHEAD)}.",
            "Give them the same in torch.",
        )
    alpha, k, calls = first
    return {"lookahead": Lookahead(alpha, k, starts_at_sync=True), "calls": int(calls)}


def _record(kind: Any, name: str, slots: set[str], *later: str, **more: Any) -> Imported:
    """`later` lists the arguments that earlier releases lack, beside the two switches."""
    entry = OPTIMIZERS.find(name, "timm")
    optional = {"caution", "corrected_weight_decay", _PEAK, *later} & {*entry.spelling}
    return kind(entry, slots, optional=optional, **more)


_MOMENTS, _MOMENTUM = {"exp_avg", "exp_avg_sq"}, {"momentum_buffer"}
_COUNTED = {"counts": Count.NUMBER | Count.SCALAR}
_CAUTION = {"caution", "maximize"}  # Before these two, some saved just what torch's classes do.
_ADAMW = "maximize", "clipping_threshold"
_ADAN = {*_MOMENTS, "exp_avg_diff", "neg_pre_grad"}
_RMSPROP = {"square_avg", "grad_avg", *_MOMENTUM}
_OPTIMIZERS = [
    _record(
        _Timm,
        "AdamWLegacy",
        {*_MOMENTS, "max_exp_avg_sq"},
        *_ADAMW,
        signs={"caution", "amsgrad"},
        **_COUNTED,
    ),
    _record(_Adan, "Adan", _ADAN, signs={"caution", "no_prox"}, marks_start=True),
    _record(_Timm, "Adopt", _MOMENTS, signs={"clip_exp", "decoupled"}, **_COUNTED),
    _record(_Lamb, "Lamb", _MOMENTS, "decoupled_decay", signs={"trust_clip", "always_adapt"}),
    _record(_Timm, "Lars", _MOMENTUM, signs={"trust_coeff", "always_adapt"}, counts=Count.NONE),
    _record(_Timm, "Lion", {"exp_avg"}, signs=_CAUTION, counts=Count.NONE),
    _record(_Timm, "NAdamW", _MOMENTS, "clipping_threshold", signs=_CAUTION, **_COUNTED),
    _record(_Timm, "RMSpropTF", _RMSPROP, signs={"lr_in_momentum"}, **_COUNTED),
    _record(_Timm, "SGDW", _MOMENTUM, signs=_CAUTION, counts=Count.NONE),
]
_UNSUPPORTED = {
    "AdaBelief": {"degenerated_to_sgd", "decoupled_decay"},
    "Adafactor": {"eps_scale"},
    "AdafactorBigVision": {"beta2_cap"},
    "Adahessian": {"hessian_power"},
    "AdamP": {"wd_ratio", "caution", "betas"},
    "Kron": {"precond_lr", "decoupled_decay"},
    "LaProp": {"exp_avg_lr_1", "caution"},
    "MADGRAD": {"grad_sum_sq", "decoupled_decay"},
    "Mars": {"mars_type", "caution"},
    "Muon": {"conv_mode", "normalize_spatial"},
    "NAdamLegacy": {"schedule_decay", "m_schedule"},
    "NvNovoGrad": {"grad_averaging", "amsgrad", "decoupled_decay"},
    "SGDP": {"wd_ratio", "caution", "dampening"},
}
RADAM_LEGACY = LookAlike("timm.RAdamLegacy", {"lr", "betas", "eps", "weight_decay"}, _MOMENTS)
SOURCE = Source(
    "timm",
    _OPTIMIZERS,
    [_Lookahead()],
    look_alikes=[RADAM_LEGACY],
    unsupported=_UNSUPPORTED,
    schedulers=SCHEDULERS,
    averager=model_ema,
    bookkeeping=["lr_scale", *_LOOKAHEAD, _SLOW],
)
