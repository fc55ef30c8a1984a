"""Finds the schedules of each group, from its schedulers or from the user's `rate=`."""

from collections.abc import Callable, Sequence
from typing import Any

from bridges import schedulers
from bridges.description.notes import Level, Note
from bridges.description.runs import Loop, Progress, SavedOptimizer, SavedRun
from bridges.description.tensors import plain
from bridges.readers.saved_values import check_values
from bridges.resolve.groups import ResolvedOptimizer
from bridges.resolve.options import Options
from bridges.resolve.positionless import at_run_step
from bridges.sources import FAMILIES
from jaxoptim import schedules
from jaxoptim.core.errors import MigrationError
from jaxoptim.schedules.stretch import Strided


def saved_schedulers(
    saved: SavedRun,
    options: Options,
    counted: Callable[[], int | None],
    epoch_length: Callable[[], int],
    notes: list[Note],
) -> list[list[Any]]:
    """Rebuilds each optimizer's schedulers from the saved state and the user's `scheduler=`."""
    groups, loop = [each.groups for each in saved.optimizers], saved.loop
    states = {} if options.scheduler is False else saved.schedulers
    for group in (group for each in groups for group in each if states):
        check_values(group, {"lr": float, "initial_lr": float}, "The optimizer")
    speed = options.scheduler_steps_per_update or max(loop.speeds)
    clock, position = Progress(0, 0, options.steps_per_epoch or 1, speed), None
    has_position = states and None not in map(schedulers.position_in, states.values())
    if not has_position and (
        options.scheduler or loop.schedule
    ):  # It must be stepped to its position.
        counts = options.step, counted(), loop.step and loop.step[1]
        position = next((clock.scheduler_steps(n) for n in counts if n is not None), None)

    def build(optimizer: Any) -> Any:
        return loop.build_scheduler and loop.build_scheduler(optimizer, epoch_length())

    shares = schedulers.assign_to_optimizers(states, groups, notes)
    return [
        schedulers.rebuild_schedulers(
            own,
            share,
            given,
            position=position,
            total_steps=options.total_steps and clock.scheduler_steps(options.total_steps),
            notes=notes,
            families=FAMILIES,
            default=(loop.schedule, loop.origin) if loop.schedule else None,
            shared=[options.model],
            build=build if loop.build_scheduler else None,
        )
        for own, share, given in zip(
            groups, shares, options.each("scheduler", len(groups)), strict=True
        )
    ]


def group_arguments(
    optimizer: ResolvedOptimizer,
    own: Sequence[Any],
    progress: Progress,
    loop: Loop,
    options: Options,
    notes: list[Note],
) -> list[dict[str, Any]]:
    """Returns each group's arguments, with schedules for those that the schedulers `own` change."""
    saved, kind, _ = optimizer
    arguments, total = [kind.read_arguments(group) for group in saved.groups], options.total_steps
    if options.rate is not None:
        rates = schedulers.hand_set_rates(
            options.rate, saved.groups, updates=progress.updates, total_steps=total, notes=notes
        )
        arguments = [each | {"lr": rate} for each, rate in zip(arguments, rates, strict=True)]
    elif not kind.reads_rate(saved.groups):
        return arguments
    elif any(map(schedulers.is_plateau, own)):
        name = type(next(filter(schedulers.is_plateau, own))).__name__
        if len(own) > 1:
            raise MigrationError(
                f"{name} shares its optimizer with another scheduler, and their joint "
                "effect depends on your loop. Pass only the one that is still active."
            )
        text = f"{name} needs its metric. Pass it as value= or with jaxoptim.report_metric."
        notes.append(Note(text, level=Level.ASSUMPTION))
    elif own:
        arguments = schedulers.scheduled_arguments(
            at_run_step(own, progress, loop, notes),
            kind.read_arguments,
            position=progress.scheduler_steps(progress.step),
            horizon=total and progress.scheduler_steps(total),
            notes=notes,
            families=FAMILIES,
            shared=[options.model],
        )
    elif options.recipe is None and options.scheduler is not False:
        notes.append(_constant_rate(saved, loop))
    return [{key: _in_steps(value, progress) for key, value in each.items()} for each in arguments]


def _in_steps(argument: Any, progress: Progress) -> Any:
    """Converts a hyper-parameter's schedules from the scheduler's steps to the run's steps."""
    if isinstance(argument, tuple):
        return tuple(_in_steps(part, progress) for part in argument)
    if isinstance(argument, schedules.Schedule) and progress.speed > 1:
        argument = Strided(argument, progress.speed)
    if isinstance(argument, schedules.Schedule) and progress.every > 1:
        argument = schedules.per_epoch(argument, progress.every)
    return argument


def _constant_rate(saved: SavedOptimizer, loop: Loop) -> Note:
    stays = f"the rate stays at {plain(saved.groups[0].get('lr'))}."
    remedy = (
        "If the loop sets it by hand, pass {rate} with a function of the update's number. If a "
        "scheduler sets it, pass the scheduler. To confirm a constant rate, pass {scheduler}."
    )
    if "initial_lr" in saved.groups[0]:
        text = f"The optimizer has had a scheduler, but none was passed or saved: {stays}"
    elif loop.rate_setting is not None:
        text = f"The setting {loop.rate_setting!r} suggests a schedule, but none is saved: {stays}"
    else:
        return Note(f"There is no scheduler, so {stays}", remedy, Level.ASSUMPTION, scheduler=False)
    return Note(text, remedy, Level.WARNING, scheduler=False)
