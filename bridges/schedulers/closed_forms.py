"""Translates torch's schedulers into closed forms that follow from torch's recursions.

A scheduler either computes the rate from its position, or multiplies the current rate by a factor.
In the second case, a closed form that is correct now stays correct. The caller checks that it is
correct now.
"""

import bisect
import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.optim import lr_scheduler as lrs

from bridges.description.notes import Question
from bridges.description.tensors import plain
from bridges.schedulers.family import NoClosedFormError, SchedulerFamily
from bridges.schedulers.members import children, groups_driven, groups_known, position_of
from jaxoptim import schedules
from jaxoptim.core.registry import SCHEDULES
from jaxoptim.schedules import Schedule
from jaxoptim.schedules.base import LAST_STEP
from jaxoptim.schedules.compose import FACTORS, is_factor
from jaxoptim.schedules.formula import Formula, capture

# These only multiply the current rate, so they also work for a group that is added later.
_MULTIPLYING = (
    *(lrs.StepLR, lrs.MultiStepLR, lrs.ExponentialLR),
    *(lrs.ConstantLR, lrs.LinearLR, lrs.PolynomialLR),
)
# SequentialLR restarts these from their own base rate. The others continue from the last rate, or
# share keys of the group with their neighbours.
_RESTARTING = (*_MULTIPLYING, lrs.CosineAnnealingLR, lrs.CosineAnnealingWarmRestarts, lrs.LambdaLR)


@dataclasses.dataclass
class GivenSchedule:
    """A `Schedule` for each group, with the interface of a scheduler."""

    optimizer: Any
    rates: Sequence[Schedule]
    last_epoch: int = 0

    def step(self) -> None:
        """Sets the next rates."""
        self.last_epoch += 1
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = float(rate(self.last_epoch))


def active_part(sequence: Any) -> tuple[Any, int]:
    """Returns the active part of a `SequentialLR`, and the step at which that part started."""
    number = bisect.bisect_right(sequence._milestones, sequence.last_epoch)
    return children(sequence)[number], [0, *sequence._milestones][number]


def _unchained(schedulers: Sequence[Any]) -> Iterator[Any]:
    for each in schedulers:
        yield from _unchained(children(each)) if type(each) is lrs.ChainedScheduler else [each]


@dataclasses.dataclass(frozen=True)
class Translator:
    """Translates schedulers for one group, up to the scheduler step `horizon` if that is known.

    `shared` lists objects, such as the model, that must not be copied with a user's function.
    """

    index: int
    group: Mapping[str, Any]
    horizon: int | None
    shared: Sequence[Any] = ()
    families: Sequence[SchedulerFamily] = ()

    def rate(self, schedulers: Sequence[Any]) -> Schedule:
        """Returns the rate for schedulers that are all stepped together."""
        try:
            return self._chain(list(_unchained(schedulers)))
        except Question:
            raise
        except (ValueError, LookupError, ArithmeticError, AttributeError, TypeError) as error:
            raise NoClosedFormError(f"its settings are unusual ({error})") from None

    def _chain(self, schedulers: Sequence[Any]) -> Schedule:
        first, *rest = parts = [self._single(scheduler) for scheduler in schedulers]
        if not rest:
            return first
        position, *others = {position_of(scheduler) or 0 for scheduler in schedulers}
        if others or len(set(map(id, schedulers))) < len(schedulers):
            raise NoClosedFormError("its parts have not been stepped equally often")
        if any(type(scheduler) is lrs.SequentialLR for scheduler in schedulers):
            raise NoClosedFormError("a SequentialLR in a chain resets what the others did")
        if not all(map(is_factor, rest)) or isinstance(first, schedules.cosine_annealing):
            if not all(map(is_factor, parts)):
                raise NoClosedFormError("the chain is not a product of its parts")
        elif not is_factor(first):
            if not all(self._is_idle(part, position) for part in rest):
                raise NoClosedFormError("its first part overwrites what the others did")
            return first
        for cosine in parts:
            if isinstance(cosine, schedules.cosine_annealing):
                self._check_rebound(cosine, [part for part in parts if part is not cosine])
        return schedules.chained(parts)

    def _is_idle(self, part: Schedule, start: int) -> bool:
        """Whether a part is constant from `start` on. These kinds of schedule are monotonic."""
        end = LAST_STEP if self.horizon is None else self.horizon
        return isinstance(part, FACTORS) and part(start) == part(end)

    def _check_rebound(self, cosine: schedules.cosine_annealing, others: list[Any]) -> None:
        """After T_max, a cosine rises to its own base rate again and ignores the other factors."""
        if self.horizon is not None and self.horizon <= cosine.T_max:
            return
        turn = int(cosine.T_max)
        if not all(self._is_idle(part, turn) and part(turn) == cosine.lr for part in others):
            raise NoClosedFormError("past T_max, a chain with a cosine is not a product")

    def _single(self, scheduler: Any) -> Schedule:
        kind = type(scheduler)
        if kind is GivenSchedule:
            return scheduler.rates[self.index]
        if kind is lrs.SequentialLR:
            return self._sequential(scheduler)
        if kind is lrs.OneCycleLR:
            return self._one_cycle(scheduler)
        if kind not in (*_RESTARTING, lrs.MultiplicativeLR, lrs.CyclicLR):
            raise NoClosedFormError(f"{kind.__name__} is not one of torch's standard schedulers")
        late = self._is_late(scheduler)
        if late and groups_driven(scheduler) is not None:
            return Formula(plain(self.group["lr"]))
        if late and kind not in _MULTIPLYING:
            raise NoClosedFormError(f"group {self.index} was added after it was built")
        if kind is lrs.CyclicLR:
            return self._cyclic(scheduler)
        lr = plain(self.group["lr"] if late else scheduler.base_lrs[self.index])
        if kind is lrs.MultiStepLR:
            milestones = sorted(scheduler.milestones.elements())
            return schedules.multi_step(lr, milestones, scheduler.gamma)
        if kind is lrs.LambdaLR:
            return schedules.lambda_lr(lr, self._formula(scheduler.lr_lambdas[self.index]))
        if kind is lrs.MultiplicativeLR:
            factor = self._formula(scheduler.lr_lambdas[self.index])
            if not isinstance(gamma := getattr(factor, "expression", None), int | float):
                raise NoClosedFormError("it is a running product of factors that change")
            return schedules.exponential(lr, gamma)
        # The others keep their arguments as attributes of the same names.
        entry = SCHEDULES.find(kind.__name__, "torch")
        return entry.build({k: lr if k == "lr" else getattr(scheduler, k) for k in entry.spelling})

    def _is_late(self, scheduler: Any) -> bool:
        return (known := groups_known(scheduler)) is not None and self.index >= known

    def _sequential(self, scheduler: Any) -> Schedule:
        if self._is_late(scheduler):
            raise NoClosedFormError(f"group {self.index} was added after it was built")
        parts, (active, start) = children(scheduler), active_part(scheduler)
        for part, begins in zip(parts, [0, *scheduler._milestones], strict=True):
            if type(part) not in _RESTARTING:
                raise NoClosedFormError(f"a {type(part).__name__} in it depends on its neighbours")
            # A milestone does not reset T_cur.
            waits = begins > start and type(part) is lrs.CosineAnnealingWarmRestarts
            if waits and (part.T_cur or part.T_i != part.T_0 or parts.count(part) > 1):
                raise NoClosedFormError("a part of it will not start from its own step 0")
        if position_of(active) != scheduler.last_epoch - start:
            raise NoClosedFormError("its current part did not start at its milestone")
        return schedules.sequential([self._single(part) for part in parts], scheduler._milestones)

    def _one_cycle(self, scheduler: Any) -> Schedule:
        first, *rest = scheduler._schedule_phases
        if rest[-1]["end_step"] != scheduler.total_steps - 1:
            raise NoClosedFormError("its total_steps was changed after it was built")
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

    def _formula(self, function: Any) -> Schedule:
        for known in (function, *(family.factor_of(function) for family in self.families)):
            if isinstance(known, Schedule):
                return known
        try:  # A callable object may count its calls.
            function = copy.deepcopy(function, {id(item): item for item in self.shared})
        except Exception as error:
            raise NoClosedFormError(f"its function cannot be copied ({error!r})") from None
        if (formula := capture(function)) is None:
            raise NoClosedFormError("its function branches on the step, or needs a Python number")
        return formula
