"""Translates torch's schedulers into closed forms."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import lr_scheduler as lrs

from bridges.optimizers.groups import plain
from bridges.schedulers.warmups import recognize
from jaxoptim import schedules
from jaxoptim.core.errors import ConfigError
from jaxoptim.core.registry import SCHEDULES
from jaxoptim.schedules import Schedule
from jaxoptim.schedules.base import LAST_STEP
from jaxoptim.schedules.formula import Formula, capture

# These keep their arguments as attributes of the same names.
_PLAIN = (
    lrs.StepLR,
    lrs.ExponentialLR,
    lrs.ConstantLR,
    lrs.LinearLR,
    lrs.PolynomialLR,
    lrs.CosineAnnealingLR,
    lrs.CosineAnnealingWarmRestarts,
)
# SequentialLR starts these afresh from their own base rate. The others go on from the last rate,
# or share keys of the group with their neighbours.
_RESTARTING = (*_PLAIN, lrs.MultiStepLR, lrs.LambdaLR)

# These only multiply the rate that they find, so they also drive a group that is added later.
_MULTIPLYING = (lrs.StepLR, lrs.MultiStepLR, lrs.ExponentialLR, lrs.PolynomialLR)


class NoClosedFormError(Exception):
    """Its message says why the scheduler has to be listed step by step."""


@dataclasses.dataclass(frozen=True)
class Translator:
    """Translates for one group, and for scheduler steps up to `horizon` if that is known.

    `shared` lists objects, such as the model, that are not to be copied with a user's function.
    """

    index: int
    group: Mapping[str, Any]
    horizon: int | None
    shared: Sequence[Any] = ()

    def rate(self, schedulers: Sequence[Any]) -> Schedule:
        """The rate under schedulers that are all stepped together."""
        try:
            return self._chain(schedulers)
        except ConfigError as error:
            raise NoClosedFormError(f"its settings are unusual ({error})") from None

    def _chain(self, schedulers: Sequence[Any]) -> Schedule:
        parts = [self._single(scheduler) for scheduler in schedulers]
        if len(parts) == 1:
            return parts[0]
        if any(type(scheduler) is lrs.SequentialLR for scheduler in schedulers):
            raise NoClosedFormError("a SequentialLR in a chain resets what the others did")
        try:
            chain = schedules.chained(parts)
        except ConfigError:
            raise NoClosedFormError("the chain is not a product of its parts") from None
        for cosine in parts:
            if isinstance(cosine, schedules.cosine_annealing):
                self._check_rebound(cosine, [part for part in parts if part is not cosine])
        return chain

    def _check_rebound(self, cosine: schedules.cosine_annealing, others: list[Any]) -> None:
        """Past T_max a cosine climbs back to its own base rate, forgetting the other factors."""
        ends_first = self.horizon is not None and self.horizon <= cosine.T_max
        steps = (int(cosine.T_max), int(cosine.T_max) + 1, LAST_STEP)
        if not ends_first and any(part(step) != part.lr for part in others for step in steps):
            raise NoClosedFormError("past T_max, a chain with a cosine is not a product")

    def _single(self, scheduler: Any) -> Schedule:
        kind = type(scheduler)
        if kind is lrs.ChainedScheduler:
            return self._chain(scheduler._schedulers)
        if kind is lrs.SequentialLR:
            return self._sequential(scheduler)
        late = self._is_late(scheduler)
        if late and kind not in _MULTIPLYING:
            raise NoClosedFormError(f"group {self.index} was added after it was built")
        if kind is lrs.OneCycleLR:
            return self._one_cycle(scheduler)
        if kind is lrs.CyclicLR:
            return self._cyclic(scheduler)
        if kind not in (*_RESTARTING, lrs.MultiplicativeLR):
            raise NoClosedFormError(f"{kind.__name__} is not one of torch's own schedulers")
        lr = plain(self.group["lr"] if late else scheduler.base_lrs[self.index])
        if kind is lrs.MultiStepLR:
            return schedules.multi_step(
                lr, sorted(scheduler.milestones.elements()), scheduler.gamma
            )
        if kind is lrs.LambdaLR:
            function = scheduler.lr_lambdas[self.index]
            factor = function if isinstance(function, Schedule) else recognize(function)
            return schedules.lambda_lr(lr, factor or self._formula(function))
        if kind is lrs.MultiplicativeLR:
            gamma = self._formula(scheduler.lr_lambdas[self.index]).expression
            if not isinstance(gamma, int | float):
                raise NoClosedFormError("it is a running product of factors that change")
            return schedules.exponential(lr, gamma)
        entry = SCHEDULES.find(kind.__name__, "torch")
        return entry.build({k: lr if k == "lr" else getattr(scheduler, k) for k in entry.spelling})

    def _is_late(self, scheduler: Any) -> bool:
        return hasattr(scheduler, "base_lrs") and self.index >= len(scheduler.base_lrs)

    def _sequential(self, scheduler: Any) -> Schedule:
        for child in scheduler._schedulers:
            if self._is_late(child):
                raise NoClosedFormError(f"group {self.index} was added after it was built")
            if type(child) not in _RESTARTING:
                raise NoClosedFormError(f"a {type(child).__name__} in it depends on its neighbours")
        parts = [self._single(child) for child in scheduler._schedulers]
        return schedules.sequential(parts, scheduler._milestones)

    def _one_cycle(self, scheduler: Any) -> Schedule:
        first, *rest = scheduler._schedule_phases
        start, peak, end = (plain(self.group[key]) for key in ("initial_lr", "max_lr", "min_lr"))
        momenta = ("base_momentum", "max_momentum") if scheduler.cycle_momentum else ()
        return schedules.one_cycle(
            peak,
            scheduler.total_steps,
            pct_start=(first["end_step"] + 1) / scheduler.total_steps,
            anneal_strategy=scheduler._anneal_func_type,
            cycle_momentum=scheduler.cycle_momentum,
            div_factor=peak / start if start else 1.0,
            final_div_factor=start / end if end else float("inf"),
            three_phase=len(rest) == 2,
            **{key: self.group[key] for key in momenta},
        )

    def _cyclic(self, scheduler: Any) -> Schedule:
        up = round(scheduler.total_size * scheduler.step_ratio, 6)
        custom = scheduler._scale_fn_custom
        momenta = ("base_momentum", "max_momentum") if scheduler.cycle_momentum else ()
        return schedules.cyclic(
            scheduler.base_lrs[self.index],
            scheduler.max_lrs[self.index],
            step_size_up=up,
            step_size_down=scheduler.total_size - up,
            mode=scheduler.mode,
            gamma=scheduler.gamma,
            scale_fn=None if custom is None else self._formula(custom),
            scale_mode="cycle" if scheduler.scale_mode == "cycle" else "iterations",
            cycle_momentum=scheduler.cycle_momentum,
            **{key: getattr(scheduler, f"{key}s")[self.index] for key in momenta},
        )

    def _formula(self, function: Any) -> Formula:
        try:  # A callable object may count its calls.
            function = copy.deepcopy(function, {id(item): item for item in self.shared})
        except Exception as error:
            raise NoClosedFormError(f"its function cannot be copied ({error!r})") from None
        if (formula := capture(function)) is None:
            raise NoClosedFormError("its function branches on the step, or needs a Python number")
        return formula
