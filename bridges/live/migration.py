"""`from_torch`, which puts a run together from the parts that the other modules read."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from bridges.layouts import Convert, Rename, place_weights, split_notes
from bridges.live.filling import fill_state, with_masters
from bridges.live.notes import weight_notes
from bridges.live.towers import Driven, build_groups
from bridges.models.weights import read_weights
from bridges.optimizers.wrappers import Scaling, read_scaler, unwrap
from bridges.schedulers.clock import Clock, counted_updates, position_of, read_clock
from bridges.schedulers.pairing import as_list, schedulers_of
from jaxoptim.core.errors import MigrationError
from jaxoptim.core.fields import PositiveCount, checked
from jaxoptim.recipe.recipe import Recipe
from jaxoptim.training.run import Run
from jaxoptim.transforms.accumulation import Accumulation


def from_torch(
    model: torch.nn.Module,
    optimizer: Any,
    scheduler: Any = None,
    *,
    like: Any = None,
    rename: Rename | None = None,
    convert: Convert | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    clip_value: float | None = None,
    total_steps: int | None = None,
    steps_per_epoch: int | None = None,
    step: int | None = None,
    scaler: torch.amp.GradScaler | None = None,
    accumulate: int | Accumulation | None = None,
) -> Run:
    """A torch run as a `jaxoptim.Run` that goes on where it stands. The torch objects stay as is.

    Call it between steps, after `scheduler.step()`. Each parameter group becomes a tower with its
    slots, counts and schedules; parameters that torch does not train are frozen. `run.notes` says
    what was assumed or left behind.

    Args:
        model: The module that holds the optimizer's parameters.
        optimizer: One that `jaxoptim list` shows, as the original or as its reference, or a list of
            them. apex's `FP16_Optimizer` brings its master weights and its loss scale.
        scheduler: Its scheduler, a list of those that step together, or None.
        like: An NNX module or Linen variables, whose names and layouts the run then has. Without
            it, params are a flat `{torch name: array}` in torch's layout.
        rename: Where the names of `like` differ: `{"torch.module": "flax.module"}`, or a function
            of a weight's name. None as the new name drops a buffer.
        convert: `{torch name or glob: layout name or function}`, for weights whose layout is not
            recognised.
        max_norm: What the training loop passes to `clip_grad_norm_`, which no object records.
        norm_type: The order of that norm.
        clip_value: What the training loop passes to `clip_grad_value_`.
        total_steps: The number of updates in the whole run. A scheduler without a closed form
            needs it.
        steps_per_epoch: The updates between calls of `scheduler.step()`, if more than one.
        step: The updates so far, for an optimizer that keeps no count.
        scaler: The loop's `GradScaler`, after its `update()`.
        accumulate: The micro-batches whose gradients are averaged into one update, or a
            `jaxoptim.Accumulation`. Where that has the schedules count calls, so do `step`,
            `total_steps` and `run.step`.

    Raises:
        jaxoptim.MigrationError: If the run cannot be carried over faithfully.
    """
    if not isinstance(model, torch.nn.Module):
        raise MigrationError(f"model is a {type(model).__name__}. Pass the torch.nn.Module.")
    driven = _pair(as_list(optimizer), as_list(scheduler))
    notes: list[str] = []
    accumulation = _accumulation(accumulate, notes)
    window = 1 if accumulation is None else accumulation.every
    per_update = window if accumulation is not None and accumulation.schedule_clock == "call" else 1
    counted = counted_updates([each.parts for each in driven])
    clock = read_clock(
        None if counted is None else counted * per_update,
        [position_of(scheduler) for each in driven for scheduler in each.schedulers],
        notes,
        step=step,
        total_steps=total_steps,
        steps_per_epoch=steps_per_epoch,
    )
    updates = _whole_updates(clock, per_update)
    scaling = _scaling(driven, scaler, notes)
    weights = read_weights(model)
    placed = place_weights(weights, like, rename, convert, notes)
    notes += weight_notes(model, weights, placed.places, driven)
    towers = build_groups(driven, weights, placed.places, clock, model, notes)
    groups = [tower.group for tower in towers]
    clips_itself = any(callable(c := g.arguments.get("max_grad_norm", 0)) or c > 0 for g in groups)
    if max_norm is None and clip_value is None and not clips_itself:
        notes.append(
            "There is no clipping. If the torch loop clips, pass max_norm= or clip_value=."
        )

    recipe = Recipe(
        groups,
        max_norm=max_norm,
        norm_type=norm_type,
        clip_value=clip_value,
        loss_scale=None if scaling is None else scaling.settings,
        master_weights=any(each.parts.masters for each in driven),
        accumulation=accumulation,
    )
    tx, params = recipe.build(), with_masters(placed.params, towers)
    counts = {"step": clock.step, "updates": updates, "calls": updates * window}
    state = fill_state(tx.init(params), towers, notes, scaling=scaling, **counts)
    notes += split_notes(placed.places, state)
    return Run(params, placed.buffers, tx, state, clock.step, recipe, tuple(notes), placed.origins)


def _accumulation(accumulate: Any, notes: list[str]) -> Accumulation | None:
    if accumulate is not None and not isinstance(accumulate, Accumulation):
        every = checked("from_torch", "accumulate", accumulate, PositiveCount)
        accumulate = Accumulation(every) if every > 1 else None
    if accumulate is not None and accumulate.reduction == "mean":
        notes.append(
            f"tx averages the gradients of {accumulate.every} calls, so do not divide the loss by "
            "that. Its first call opens a new window."
        )
    return accumulate


def _whole_updates(clock: Clock, per_update: int) -> int:
    updates, pending = divmod(clock.step, per_update)
    if pending:
        raise MigrationError(
            f"The run is {pending} micro-batches into a window of {per_update}, whose gradients "
            "would be lost. Call from_torch right after an optimizer step."
        )
    return updates


def _scaling(driven: Sequence[Driven], scaler: Any, notes: list[str]) -> Scaling | None:
    wrapped = [each.parts.scaling for each in driven if each.parts.scaling is not None]
    scaling = None if scaler is None else read_scaler(scaler)
    if wrapped and scaling is not None:
        raise MigrationError("FP16_Optimizer has a loss scale of its own. Leave scaler= out.")
    if len(set(wrapped)) > 1:
        notes.append("The optimizers have different loss scales. All now share the smallest.")
    scaling = min(wrapped, key=lambda each: each.scale, default=scaling)
    if scaling is not None:
        notes.append(
            f"The loss scale is {scaling.scale:g}, and tx divides the gradients by it. "
            "Differentiate jaxoptim.scale_loss(loss, opt_state)."
        )
    return scaling


def _pair(optimizers: list[Any], schedulers: list[Any]) -> list[Driven]:
    """Each optimizer with its own schedulers."""
    if not optimizers:
        raise MigrationError("There is no optimizer. Pass the one that trains the model.")
    parts = [unwrap(optimizer) for optimizer in optimizers]
    driven = []
    for unwrapped, own in zip(parts, schedulers_of(optimizers, schedulers), strict=True):
        plateau = next((each for each in own if isinstance(each, ReduceLROnPlateau)), None)
        if plateau is not None and len(own) > 1:
            raise MigrationError(
                "ReduceLROnPlateau shares its optimizer with another scheduler, and their joint "
                "effect depends on your loop. Pass the one that is still at work."
            )
        driven.append(Driven(unwrapped, own if plateau is None else [], plateau))
    return driven
