"""Finds the position of a scheduler that does not store one, and checks it against the rates."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from bridges import schedulers
from bridges.description.notes import Level, Note, Question
from bridges.description.runs import Loop, Progress, Scaling
from bridges.description.tensors import plain
from bridges.resolve.progress import Counts
from jaxoptim.transforms.loss_scale import LossScale

_LENGTH = "Pass the number of updates in an epoch as {steps_per_epoch}."
_BY_HAND = "Instead of the scheduler, pass {rate} with a function of the update's number."


def epoch_length(counts: Counts, scaling: Scaling | None, notes: list[Note]) -> int:
    """Returns the user's `steps_per_epoch`, or else the updates so far divided by the epochs."""
    options, epochs, updates = counts.options, counts.loop.epochs_done, counts.counted
    if options.steps_per_epoch is not None:
        return options.steps_per_epoch
    text = "The schedule is given in epochs, and the length of an epoch is unknown."
    if options.step is not None:
        updates = options.step
    elif epochs and updates and not _skipped_none(scaling, updates):
        text += (
            f" The optimizer's {updates} updates may not include some that the loss scale skipped."
        )
        raise Question(text, _LENGTH)
    if not epochs or not updates or updates % epochs:
        raise Question(text, _LENGTH)
    text = (
        f"An epoch was inferred to have {updates // epochs} updates, because {epochs} epochs had "
        f"{updates}."
    )
    notes.append(Note(text, "To override this, pass {steps_per_epoch}."))
    return updates // epochs


def _skipped_none(scaling: Scaling | None, updates: int) -> bool:
    """Whether the scale has the value that torch's default gives if no step was skipped."""
    if scaling is None:
        return True
    # A skip at the start, or directly after the scale has grown, shows only in the scale.
    growths, clean_steps = divmod(updates, scaling.settings.growth_interval)
    grown = growths * math.log2(scaling.settings.growth_factor)
    is_whole = math.isclose(math.log2(scaling.scale), math.log2(LossScale.initial) + grown)
    return is_whole and scaling.clean_steps == clean_steps


def positionless_progress(
    counts: Counts,
    positionless: Sequence[schedulers.Positionless],
    scaling: Scaling | None,
    notes: list[Note],
) -> Progress:
    """Returns the progress of a run whose schedulers keep no count."""
    options, loop, counted = counts.options, counts.loop, counts.counted
    if len({each.by_epoch for each in positionless}) > 1:
        raise Question("Some schedulers count epochs, and some updates.", _BY_HAND)
    every = epoch_length(counts, scaling, notes) if positionless[0].by_epoch else None
    step = options.step
    if step is None and loop.epochs_done is not None:
        step = loop.epochs_done * (length := epoch_length(counts, scaling, notes))
        if counted is not None and (counted > step or (counted < step and scaling is None)):
            raise Question(
                f"{loop.epochs_done} epochs of {length} updates make {step}, but the optimizer has "
                f"made {counted}.",
                "Check {steps_per_epoch}, or pass the loop's count of updates as {step}.",
            )
    elif step is None and counted is None and loop.step is None:
        text = f"Neither the optimizer nor {positionless[0].name} counts the updates."
        raise Question(text, "Pass the number of updates so far as {step}.")
    elif step is None and counted is not None and not _skipped_none(scaling, counted):
        text = (
            f"The optimizer's count, {counted}, may not include updates that the loss scale "
            "skipped."
        )
        notes.append(Note(text, "Pass the loop's own count as {step}.", Level.WARNING))
    resolved = dataclasses.replace(options, step=step, steps_per_epoch=every)
    return dataclasses.replace(counts, options=resolved).with_schedulers([None], notes)


def at_run_step(own: Sequence[Any], progress: Progress, loop: Loop, notes: list[Note]) -> list[Any]:
    """Returns an optimizer's schedulers. One without a position is copied and moved to the step."""
    if not any(isinstance(each, schedulers.Positionless) for each in own):
        return list(own)
    if len(own) > 1:
        raise Question("The optimizer has several schedulers, and one keeps no position.", _BY_HAND)
    groups, position = own[0].optimizer.param_groups, progress.scheduler_steps(progress.step)
    (scheduler,) = schedulers.copies_on(schedulers.dummy_for(own[0].optimizer), own, ())
    saved, peak = [plain(g["lr"]) for g in groups], plain(groups[0].get("initial_lr", 0))

    def rates_at(step: int) -> list[float]:
        scheduler.go_to(step)
        return [plain(group["lr"]) for group in scheduler.optimizer.param_groups]

    before, now = rates_at(max(position - 1, 0)), rates_at(position)
    # Until its first step, the groups have the rates that the constructor gave them.
    is_behind = schedulers.same_rates(before, saved, peak=peak, rough=position <= 1)
    is_current = schedulers.same_rates(now, saved, peak=peak, rough=position == 0)
    unit, has_just_ended = (
        "epoch" if scheduler.by_epoch else "update",
        progress.step % progress.every == 0,
    )
    if not is_current and not is_behind:
        raise Question(
            f"At {unit} {position}, {scheduler.name} gives the rates {_shown(now)}, but the "
            f"optimizer has {_shown(saved)}.",
            "Check {steps_per_epoch} and {step}. If the loop changed the rates by hand: "
            + _BY_HAND,
        )
    if loop.build_scheduler is not None:
        notes.append(Note(f"The schedule is {scheduler.name}, and it gives the saved rates."))
    elif is_current:
        text = f"The loop is assumed to pass the number of the next {unit} to {scheduler.name}."
        notes.append(Note(text, level=Level.ASSUMPTION if is_behind else Level.INFO))
    elif scheduler.by_epoch and has_just_ended:
        text = (
            f"Epoch {position} is next, but the optimizer has the rates of the one before. "
            f"scheduler.step({position}) is assumed to come next. If the loop passes the epoch "
            "that has just ended, its rates are one epoch late:"
        )
        notes.append(
            Note(
                text,
                "in that case pass {rate}, or migrate the run in the middle of an epoch.",
                Level.WARNING,
            )
        )
    else:
        text = f"The loop passes the {unit} that has just ended to {scheduler.name}."
        text += " That delay is kept."
        notes.append(Note(text, level=Level.ASSUMPTION))
        scheduler.is_late = True
        scheduler.go_to(position)
    return [scheduler]


def _shown(rates: Sequence[float]) -> str:
    return ", ".join(f"{rate:.9g}" for rate in rates[:3]) + (", ..." if rates[3:] else "")
