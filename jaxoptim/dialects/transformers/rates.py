"""The length of a run, its warm-up and its schedule."""

import dataclasses
import math

from jaxoptim.core.errors import suggestion
from jaxoptim.core.registry import SCHEDULES
from jaxoptim.dialects.facts import require_fact
from jaxoptim.dialects.messages import error_at, located, warn_unused
from jaxoptim.dialects.transformers import quirks as quirk
from jaxoptim.dialects.transformers.arguments import Arguments, AxolotlArguments
from jaxoptim.schedules.base import Schedule
from jaxoptim.transforms.greedy import Greedy
from jaxoptim.transforms.plateau import Plateau

_BY_METRIC = {"reduce_lr_on_plateau": Plateau, "greedy": Greedy}
_BY_METRIC["reduce_on_plateau"] = Plateau  # Some versions of Python pickle the enum member's name.
_UNSUPPORTED = ("one_cycle", "rex", "log_sweep")
_KWARGS = "lr_scheduler_kwargs"


@dataclasses.dataclass(frozen=True)
class Length:
    """How long a run is. The Trainer counts updates, where the facts count micro-batches."""

    arguments: Arguments
    steps_per_epoch: int | None
    total_steps: int | None

    @property
    def updates(self) -> int | None:
        if self.arguments.max_steps > 0:
            return self.arguments.max_steps
        if self.total_steps is not None:
            epochs, rest = divmod(self.total_steps, self.steps_per_epoch or self.total_steps)
            whole = epochs * self._windows(self.steps_per_epoch or self.total_steps)
            return whole + self._windows(rest)
        if self.steps_per_epoch is None:
            return None
        return math.ceil(self.arguments.num_train_epochs * self._windows(self.steps_per_epoch))

    @property
    def calls(self) -> int | None:
        every, batches = self.arguments.gradient_accumulation_steps, self.steps_per_epoch
        if self.arguments.max_steps <= 0 and self.total_steps is not None:
            return self.total_steps
        if not self.updates:
            return None
        if batches is None:
            return self.updates * every
        epochs, rest = divmod(self.updates, self._windows(batches))
        return epochs * batches + rest * every

    def required(self) -> int:
        """The number of updates, or the error that asks for the fact which gives it."""
        return require_fact(self.updates, "steps_per_epoch", self.arguments.at("num_train_epochs"))

    def _windows(self, batches: int) -> int:
        return -(-batches // self.arguments.gradient_accumulation_steps)


def rate_of(arguments: Arguments, length: Length, quirks: list[str]) -> float | Schedule:
    """The rate as `get_scheduler` has it, by the number of updates so far."""
    name, extra = arguments.lr_scheduler_type, dict(arguments.lr_scheduler_kwargs)
    if name in ("constant", "constant_with_warmup") and extra:
        warn_unused((_KWARGS,))
        extra = {}
    if name in ("constant", *_BY_METRIC):
        if arguments.warmup_steps or arguments.warmup_ratio:
            quirks.append(quirk.NO_WARMUP)
        return arguments.learning_rate
    names = [entry.name for entry in SCHEDULES if entry.source == "transformers"]
    if name in _UNSUPPORTED:
        complaint = (
            f"is {name!r}, which jaxoptim does not have. Set it to 'constant', and give the recipe "
            "an optimizer with your own schedule: recipe.build(transforms=...)"
        )
        raise error_at(arguments.at("lr_scheduler_type"), complaint)
    if name not in names:
        complaint = f"has the unknown name {name!r:.80}. {suggestion(name, [*names, *_BY_METRIC])}"
        raise error_at(arguments.at("lr_scheduler_type"), complaint)
    entry = SCHEDULES.find(name, "transformers")
    given = {"lr": arguments.learning_rate, "num_warmup_steps": warmup_of(arguments, length)}
    if "num_training_steps" in entry.spelling and extra.get("num_stable_steps") is None:
        given["num_training_steps"] = length.required()
    if isinstance(arguments, AxolotlArguments):
        quirks += [] if arguments.max_steps > 0 else [quirk.ESTIMATE]
        if arguments.cosine_min_lr_ratio and name == "cosine":
            extra = {"min_lr_rate": arguments.cosine_min_lr_ratio}
    for key in extra.keys() & given.keys():
        raise error_at((_KWARGS, key), "is set by the Trainer itself. Remove it")
    with located(_KWARGS):
        schedule: Schedule = entry.build(given | extra)
    return schedule


def warmup_of(arguments: Arguments, length: Length) -> int:
    """The updates in the schedule's warm-up."""
    steps, ratio = arguments.warmup_steps, arguments.warmup_ratio
    if isinstance(arguments, AxolotlArguments):
        if steps is None:
            total = length.required()
            steps = min(int(0.03 * total), 100) if ratio is None else int(ratio * total)
        steps, ratio = 2 if steps == 1 else steps, None
    if steps and steps >= 1:
        return int(steps)
    share = steps or ratio
    return math.ceil(length.required() * share) if share else 0


def plateau_of(arguments: Arguments, quirks: list[str]) -> Plateau | None:
    """The settings of `reduce_lr_on_plateau` or `greedy`, if that is the schedule."""
    if (kind := _BY_METRIC.get(arguments.lr_scheduler_type)) is None:
        return None
    known = [f.name for f in dataclasses.fields(kind) if f.name not in ("start", "every", "others")]
    for key in sorted(arguments.lr_scheduler_kwargs.keys() - {*known, "verbose"}):
        raise error_at((_KWARGS, key), f"is an unknown key. {suggestion(key, known)}")
    quirks.append(quirk.PLATEAU)
    with located(_KWARGS):
        return kind(**{k: v for k, v in arguments.lr_scheduler_kwargs.items() if k in known})
