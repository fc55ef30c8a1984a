"""Determines a run's step from the counts of its optimizers, schedulers and loop."""

import dataclasses
from collections.abc import Sequence

from bridges.description.notes import Level, Note, Question
from bridges.description.runs import Loop, Progress
from bridges.resolve.options import Options
from bridges.sources import SOURCES
from jaxoptim.core.errors import MigrationError
from jaxoptim.recipe.recipe import Recipe
from jaxoptim.transforms.accumulation import Accumulation

_NO_COUNT = "Pass the number of updates so far as {step}."
_PER_EPOCH = "If it steps once an epoch, pass {steps_per_epoch}."


def calls_per_step(accumulation: Accumulation | None) -> int:
    """Returns how many steps the schedules advance in one update."""
    return accumulation.every if accumulation and accumulation.schedule_clock == "call" else 1


@dataclasses.dataclass(frozen=True)
class Counts:
    """The counts that do not come from schedulers.

    Attributes:
        counted: The optimizers' own count of updates.
        loop: What the loop has counted.
        is_scaled: Whether the loss is scaled, so that updates may have been skipped.
        options: The user's arguments.
    """

    counted: int | None
    loop: Loop
    is_scaled: bool
    options: Options

    def with_schedulers(self, positions: Sequence[int | None], notes: list[Note]) -> Progress:
        """Returns the only progress that also fits the schedulers' positions, or raises."""
        known, options = sorted({each for each in positions if each is not None}), self.options
        if len(known) > 1:
            raise MigrationError(
                f"The schedulers are at different steps: {known}. Pass only schedulers that step "
                "together."
            )
        position, per_update = next(iter(known), None), calls_per_step(options.accumulation)
        step, every, speed = (
            options.step,
            options.steps_per_epoch,
            options.scheduler_steps_per_update,
        )
        if (speed or 1) > 1 and not positions:
            raise Question("There is no scheduler.", "Leave {scheduler_steps_per_update} out.")
        if step is None and (updates := self._updates(position, notes)) is not None:
            step = updates * per_update
        if position is not None:
            speed = speed or self._speed(step, position, notes)
            if position % speed:
                text = (
                    f"The scheduler has made {position} steps, which does not fit {speed} steps "
                    "per update."
                )
                raise Question(text, "Check {scheduler_steps_per_update}.")
            position //= speed
            if step is None:
                step = self._from_scheduler(position, notes)
            else:
                every = every or self._epoch_length(step, position, notes)
                step = self._reconciled(step, position, every, notes)
        elif step is None:
            text = "Nothing has counted any updates, so run.step is 0."
            notes.append(
                Note(text, "To set it, pass {step}.", Level.ASSUMPTION if positions else Level.INFO)
            )
        updates, pending = divmod(self._within_run(step or 0), per_update)
        if pending:
            raise MigrationError(
                f"The run is {pending} micro-batches into a window of {per_update}, whose "
                "gradients would be lost. Migrate it directly after an optimizer step."
            )
        return Progress(updates, step or 0, every or 1, speed or 1)

    def under(self, recipe: Recipe, position: int | None) -> Progress:
        """Returns the progress of a run whose schedules come from the user's recipe."""
        counted = self.counted
        if self.options.step is None and recipe.reset_on_rate_change:
            raise Question("The recipe resets the optimizer's counts.", _NO_COUNT)
        if counted is not None:
            counted = max(counted - max(group.initial_step for group in recipe.groups), 0)
        if any(s.name == recipe.source and not s.scheduler_counts_updates for s in SOURCES):
            position = None
        may_skip = (self.is_scaled or recipe.loss_scale) and not recipe.accumulation
        if may_skip and counted is not None and position is not None:
            counted = max(counted, position)  # A scheduler also counts the skipped steps.
        updates = self._first(counted, position, self._saved)
        return Progress(
            updates, updates * calls_per_step(recipe.accumulation or self.options.accumulation)
        )

    def by_hand(self, position: int | None, notes: list[Note]) -> Progress:
        """Returns the progress of a run whose loop sets the rate from its own count of updates."""
        counted, saved = self.counted, self._saved
        if self.is_scaled and counted and saved and counted < saved <= 2 * counted:
            notes.append(
                Note(f"The loop's count of {saved} is assumed to include skipped updates.")
            )
            counted = saved
        updates, per_update = (
            self._first(counted, saved, position),
            calls_per_step(self.options.accumulation),
        )
        return Progress(updates, updates * per_update, per_update)

    @property
    def _saved(self) -> int | None:
        return None if self.loop.step is None else self.loop.step[1]

    def _first(self, *counts: int | None) -> int:
        """Returns the user's step, or else the first count that is known."""
        for count in (self.options.step, *counts):
            if count is not None:
                return self._within_run(count)
        raise Question("Nothing in the checkpoint counts the updates so far.", _NO_COUNT)

    def _within_run(self, step: int) -> int:
        if (total := self.options.total_steps) is not None and total < step:
            raise Question(
                f"The run's length is given as {total} steps, but it is already at step {step}.",
                "{total_steps} counts the updates of the whole run, not those that are left.",
            )
        return step

    def _updates(self, position: int | None, notes: list[Note]) -> int | None:
        """Returns the optimizer's count, or the loop's count if that is more reliable."""
        if self.loop.step is None:
            return self.counted
        key, saved = self.loop.step
        if self.counted is not None:
            if not (self.loop.counts_skipped and self.is_scaled and saved > self.counted):
                return self.counted
            notes.append(Note(f"{saved - self.counted} of the updates in {key!r} were skipped."))
            return saved
        # A loop may save the index of its last step, and a skipped step may not reach the
        # scheduler.
        is_near = (
            position is not None and abs(saved - position) <= 1 and not self.loop.counts_skipped
        )
        is_held = position is not None and self.loop.holds_schedules and len(self.loop.speeds) == 1
        if (is_near or is_held) and self.options.steps_per_epoch is None:
            return None
        notes.append(Note(f"The optimizer keeps no count, so the step, {saved}, is from {key!r}."))
        return saved

    def _speed(self, step: int | None, position: int, notes: list[Note]) -> int:
        """Returns the number of scheduler steps after each update."""
        speeds = self.loop.speeds
        fitting = [
            each for each in speeds if position % each == 0 and step in (None, position // each)
        ]
        if len(fitting) > 1:
            raise Question(
                f"The run has {fitting[-1]} processes, and nothing shows whether the scheduler "
                "steps once per update or once for each process.",
                "Pass {scheduler_steps_per_update} for a prepared scheduler, and otherwise 1.",
                scheduler_steps_per_update=fitting[-1],
            )
        if (speed := next(iter(fitting), min(speeds))) > 1:
            notes.append(
                Note(f"The scheduler steps {speed} times per update, once for each process.")
            )
        return speed

    def _epoch_length(self, step: int, position: int, notes: list[Note]) -> int | None:
        """Returns the length of the loop's epochs, if the scheduler has stepped once in each."""
        length = self.loop.epoch_length
        if step == position or not length or step // length != position:
            return None
        text = f"The scheduler was inferred to step once an epoch of {length} updates."
        if others := [n for n in (length - 1, length + 1) if n and step // n == position]:
            text += f" A step every {others[0]} updates fits its count too."
        remedy = "If it has another frequency, pass {steps_per_epoch} or {rate}."
        notes.append(Note(text, remedy, Level.WARNING if others else Level.ASSUMPTION))
        return length

    def _from_scheduler(self, position: int, notes: list[Note]) -> int:
        """Returns the step of a run in which only the scheduler has a count."""
        every, loop = self.options.steps_per_epoch, self.loop
        text = "The optimizer keeps no count. The scheduler is assumed to have stepped"
        if every is not None:
            notes.append(
                Note(f"{text} just now.", "If that is wrong, pass {step}.", Level.ASSUMPTION)
            )
        elif loop.step is None and loop.epoch is not None and abs(loop.epoch - position) <= 1:
            text += f" after every update, but its {position} steps match the saved epoch."
            notes.append(Note(text, _PER_EPOCH, Level.WARNING))
        else:
            level = Level.ASSUMPTION if loop.step is None else Level.INFO
            notes.append(Note(f"{text} after every update.", _PER_EPOCH, level))
        return position * (every or 1)

    def _reconciled(self, step: int, position: int, every: int | None, notes: list[Note]) -> int:
        """Returns the step at which the schedule gives the scheduler's current rate."""
        period, is_given = every or 1, self.options.step is not None
        if step // period == position:
            if not step and every is None:
                text = (
                    "The scheduler has not stepped yet. It is assumed to step after every update."
                )
                notes.append(Note(text, _PER_EPOCH, Level.ASSUMPTION))
            return step
        facts = f"The optimizer has made {step} updates, but the scheduler {position} steps"
        if every is None and step >= 2 * max(position, 1):
            remedy = (
                " If it steps after every update and was only attached late, set that to 1. If it "
                "steps at uneven intervals, pass {rate} with a function of the update's number."
            )
            if position and not step % position:
                facts += f", which is one step for every {step // position} updates"
            raise Question(f"{facts}.", _PER_EPOCH + remedy)
        if not is_given and position >= 2 * max(step, 1):
            speed = (
                {"scheduler_steps_per_update": position // step}
                if step and not position % step
                else {}
            )
            raise Question(
                f"{facts}.",
                "If it steps several times per update, such as once for each process or "
                "micro-batch, pass {scheduler_steps_per_update}. If it steps once, and the "
                "optimizer skipped the other updates, pass the scheduler's count as {step}.",
                **speed,
            )
        if period > 1 and step == (position + 1) * period:
            raise MigrationError(
                f"{facts}. It seems that an epoch has ended, but scheduler.step() has not been "
                "called yet. Call it first. For a file, load it into torch, step the scheduler "
                "and use from_torch."
            )
        if is_given or period > 1:
            raise Question(
                f"{facts}, which does not fit one scheduler step in {period} updates.",
                "Check {steps_per_epoch}, or give the updates since the scheduler began as {step}.",
            )
        # Updates were skipped, or the run was saved between the optimizer's step and the
        # scheduler's.
        is_explained = self.is_scaled if position > step else position == step - 1 > 0
        text = f"{facts}. run.step follows the scheduler, and each parameter keeps its own count."
        notes.append(Note(text, level=Level.ASSUMPTION if is_explained or every else Level.WARNING))
        return position
