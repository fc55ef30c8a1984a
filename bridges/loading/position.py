"""Where a saved run stands, by what its optimizers, schedulers and training loop have counted."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from bridges.loading.checkpoint import Checkpoint
from bridges.loading.options import Options
from bridges.loading.saved_schedulers import position_in
from bridges.optimizers.wrappers import unwrap
from bridges.schedulers.clock import counted_updates
from jaxoptim.core.errors import MigrationError
from jaxoptim.recipe.recipe import Recipe


@dataclasses.dataclass(frozen=True)
class Position:
    """The step and the scheduler's unit.

    Attributes:
        step: What `from_torch` is told, where the optimizer's count will not do.
        steps_per_epoch: The updates between steps of the scheduler, if more than one.
        counted: The optimizer's own count.
    """

    step: int | None
    steps_per_epoch: int | None
    counted: int | None

    @property
    def of_scheduler(self) -> int | None:
        updates = self.counted if self.step is None else self.step
        return None if updates is None else updates // (self.steps_per_epoch or 1)


def find_position(
    checkpoint: Checkpoint, optimizers: Sequence[Any], options: Options, notes: list[str]
) -> Position:
    """The position by the user's arguments, and by the file where those are silent."""
    counted = counted_updates([unwrap(optimizer) for optimizer in optimizers])
    states = [s for s in checkpoint.schedulers.values() if "num_bad_epochs" not in s]
    stepped = position_in(states[0]) if states and options.scheduler is not False else None
    if options.recipe is not None:
        done = _for_recipe(options.recipe, checkpoint, counted, stepped, options.step)
        return Position(done, None, counted)

    step, every, loop = options.step, options.steps_per_epoch, checkpoint.loop
    if step is None and counted is None and checkpoint.step is not None:
        key, saved = checkpoint.step
        saved //= len(optimizers) if loop else 1
        # A loop may save the index of its last step, and skipped steps pass the scheduler by.
        if stepped is None or every or not (checkpoint.trainer or abs(saved - stepped) <= 1):
            step = saved
            notes.append(f"The optimizer keeps no count, so the step, {step}, is from {key!r}.")
    updates = counted if step is None else step
    if loop and every is None and updates is not None and stepped not in (None, updates):
        length = (loop.updates_per_epoch or 0) // len(optimizers)
        if length and updates // length == stepped:
            every = length
            notes.append(f"The scheduler was inferred to step once an epoch of {every} updates.")
    if stepped is not None and every is None and not checkpoint.trainer:
        notes.append(
            "The file does not say how often the scheduler steps. It is taken to step after every "
            "update; steps_per_epoch= says otherwise."
        )
    return Position(step, every, counted)


def _for_recipe(
    recipe: Recipe,
    checkpoint: Checkpoint,
    counted: int | None,
    stepped: int | None,
    step: int | None,
) -> int:
    """The updates so far."""
    if step is not None:
        return step
    if recipe.reset_on_rate_change:
        raise MigrationError("The recipe wipes the optimizer's counts. Pass the updates as step=.")
    if counted is not None:
        counted = max(counted - max(group.initial_step for group in recipe.groups), 0)
    # Emmental's scheduler starts after the warm-up. Any other also counts the skipped steps.
    stepped = None if recipe.source == "emmental" else stepped
    scaled = checkpoint.scaler is not None or recipe.loss_scale is not None
    if scaled and counted is not None and stepped is not None and not recipe.accumulation:
        return max(counted, stepped)
    saved = None if checkpoint.step is None else checkpoint.step[1]
    for updates in (counted, stepped, saved):
        if updates is not None:
            return updates
    raise MigrationError("Nothing in it counts the updates so far. Pass them as step=.")
