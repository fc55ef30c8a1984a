"""From live torch objects to a `Run`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from bridges.clock import counted_updates, position_of, read_clock
from bridges.groups import entry_of
from bridges.layouts import Place, Rename, flax_places, torch_places
from bridges.notes import weight_notes
from bridges.targets import read_target
from bridges.towers import Driven, build_groups, fill_state
from bridges.weights import Weight, read_weights
from jaxoptim.core.errors import MigrationError
from jaxoptim.core.names import Tree, with_leaves
from jaxoptim.recipe.recipe import Recipe
from jaxoptim.training.run import Run


def from_torch(
    model: torch.nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    scheduler: Any = None,
    *,
    like: Any = None,
    rename: Rename | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    clip_value: float | None = None,
    total_steps: int | None = None,
    steps_per_epoch: int | None = None,
    step: int | None = None,
) -> Run:
    """A torch run as a `jaxoptim.Run` that goes on where it stands. The torch objects stay as is.

    Call it between steps, after `scheduler.step()`. Each parameter group becomes a tower with its
    slots, counts and schedules; parameters that torch does not train are frozen. `run.notes` says
    what was assumed or left behind.

    Args:
        model: The module that holds the optimizer's parameters.
        optimizer: One of torch.optim's optimizers, or a list of them.
        scheduler: Its scheduler, a list of those that step together, or None.
        like: An NNX module or Linen variables, whose names and layouts the run then has. Without
            it, params are a flat `{torch name: array}` in torch's layout.
        rename: Where the names of `like` differ: `{"torch.module": "flax.module"}`, or a function
            of a weight's name. None as the new name drops a buffer.
        max_norm: What the training loop passes to `clip_grad_norm_`, which no object records.
        norm_type: The order of that norm.
        clip_value: What the training loop passes to `clip_grad_value_`.
        total_steps: The number of updates in the whole run. A scheduler without a closed form
            needs it.
        steps_per_epoch: The updates between calls of `scheduler.step()`, if more than one.
        step: The updates so far, for an optimizer that keeps no count.

    Raises:
        jaxoptim.MigrationError: If the run cannot be carried over faithfully.
    """
    if not isinstance(model, torch.nn.Module):
        raise MigrationError(f"model is a {type(model).__name__}. Pass the torch.nn.Module.")
    driven = _pair(_as_list(optimizer), _as_list(scheduler))
    notes: list[str] = []
    clock = read_clock(
        counted_updates([each.optimizer for each in driven]),
        [position_of(scheduler) for each in driven for scheduler in each.schedulers],
        notes,
        step=step,
        total_steps=total_steps,
        steps_per_epoch=steps_per_epoch,
    )
    weights = read_weights(model)
    places, params, buffers = _place(weights, like, rename)
    notes += weight_notes(model, weights, places, driven)
    if max_norm is None and clip_value is None:
        notes.append(
            "There is no clipping. If the torch loop clips, pass max_norm= or clip_value=."
        )

    towers = build_groups(driven, weights, places, clock, model, notes)
    groups = [tower.group for tower in towers]
    recipe = Recipe(groups, max_norm=max_norm, norm_type=norm_type, clip_value=clip_value)
    tx = recipe.build()
    state = fill_state(tx.init(params), towers, clock.step, notes)
    return Run(params, buffers, tx, state, clock.step, recipe, tuple(notes))


def _as_list(objects: Any) -> list[Any]:
    return list(objects) if isinstance(objects, list | tuple) else [objects] * (objects is not None)


def _pair(optimizers: list[Any], schedulers: list[Any]) -> list[Driven]:
    """Each optimizer with its own schedulers."""
    if not optimizers:
        raise MigrationError("There is no optimizer. Pass the one that trains the model.")
    for optimizer in optimizers:
        entry_of(optimizer)
    for scheduler in schedulers:
        if not any(getattr(scheduler, "optimizer", None) is each for each in optimizers):
            raise MigrationError(
                f"The {type(scheduler).__name__} does not drive this optimizer. Pass the scheduler "
                "that was built on it."
            )
    driven = []
    for optimizer in optimizers:
        own = [scheduler for scheduler in schedulers if scheduler.optimizer is optimizer]
        plateau = next((each for each in own if isinstance(each, ReduceLROnPlateau)), None)
        if plateau is not None and len(own) > 1:
            raise MigrationError(
                "ReduceLROnPlateau shares its optimizer with another scheduler, and their joint "
                "effect depends on your loop. Pass the one that is still at work."
            )
        driven.append(Driven(optimizer, own if plateau is None else [], plateau))
    return driven


def _place(
    weights: list[Weight], like: Any, rename: Rename | None
) -> tuple[dict[str, Place], Tree, Tree]:
    """Where each weight goes, and the trees of params and buffers with all of them in place."""
    if like is None and rename is not None:
        raise MigrationError("rename= maps names onto like=. Pass that too.")
    target = None if like is None else read_target(like)
    places = torch_places(weights) if target is None else flax_places(weights, target, rename or {})
    params, buffers = (
        {
            places[w.name].name: places[w.name].move(w.tensor)
            for w in weights
            if w.is_buffer == is_buffer and w.name in places
        }
        for is_buffer in (False, True)
    )
    if target is None:
        return places, params, buffers
    return places, with_leaves(target.params, params), target.filled_buffers(buffers)
