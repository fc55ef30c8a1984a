"""Converts live torch objects to a `Run`."""

import dataclasses
from typing import Any

import torch

from bridges.description.notes import warn_about
from bridges.formats.live_objects import read_average, read_objects
from bridges.layouts import Convert, Join, Rename
from bridges.resolve.options import Options
from bridges.resolve.resolution import Resolution
from bridges.to_jax import to_jax
from jaxoptim.training.run import Run
from jaxoptim.transforms.accumulation import Accumulation
from jaxoptim.transforms.adaptive_clipping import AdaptiveClip


def from_torch(
    model: torch.nn.Module,
    optimizer: Any,
    scheduler: Any = None,
    *,
    like: Any = None,
    rename: Rename | None = None,
    convert: Convert | None = None,
    join: Join | None = None,
    layer_axis: int = 0,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    clip_value: float | None = None,
    adaptive_clip: float | AdaptiveClip | None = None,
    total_steps: int | None = None,
    steps_per_epoch: int | None = None,
    step: int | None = None,
    rate: Any = None,
    scheduler_steps_per_update: int | None = None,
    scaler: torch.amp.GradScaler | None = None,
    average: Any = None,
    accumulate: int | Accumulation | None = None,
) -> Run:
    """Converts a live torch run to a `jaxoptim.Run` that continues from the same step.

    Call it between two steps, after `scheduler.step()`. The torch objects are not changed.

    Each parameter group becomes a tower with the same slots, counts and schedules. Parameters that
    torch does not train are frozen.

    Args:
        model: The module that has the optimizer's parameters.
        optimizer: An optimizer that `jaxoptim list` shows, or a list of them. Both the original
            class and its version in `bridges.references` work. It may be inside a wrapper, such as
            that of accelerate or of the Trainer. Pass None to move only the weights.
        scheduler: The optimizer's scheduler, a list of schedulers that step together, or None.
        like: An NNX module or Linen variables. The run gets its names, layouts, dtypes and
            shardings. Without it, the params are a flat `{torch name: array}` in torch's layout.
        rename: The names that differ in `like`, as `{"torch.module": "flax.module"}` or as a
            function of a weight's name. The new name None drops the tensor.
        convert: The layouts of weights that cannot be converted automatically, as `{torch name or
            glob: layout name or function}`.
        join: Sibling layers that share one leaf of `like`, such as `{"gate_up": ("gate_proj",
            "up_proj")}`. They are joined along their outputs, in the given order.
        layer_axis: The axis of the layers in the stacked leaves of `like`. torch's
            `layers.0.weight`, `layers.1.weight` and so on fill the stacked leaf `layers.kernel`.
        max_norm: The value that the training loop passes to `clip_grad_norm_`. No torch object
            records it.
        norm_type: The order of that norm.
        clip_value: The value that the training loop passes to `clip_grad_value_`.
        adaptive_clip: The value that the training loop passes to timm's `adaptive_clip_grad`, or a
            `jaxoptim.AdaptiveClip`.
        total_steps: The number of updates in the whole run. It is required for a scheduler that has
            no closed form.
        steps_per_epoch: The number of updates between two calls of `scheduler.step()`, if it is
            more than one.
        step: The number of updates so far, if the optimizer does not count them.
        rate: The learning rate, if the loop sets it by hand. Pass a `Schedule`, or a function of
            the update's number, counted from 0. It gives the rate of the first group, and the other
            groups keep their ratio to that rate.
        scheduler_steps_per_update: The number of scheduler steps after each update, if it is more
            than one. For example, accelerate steps the scheduler once for each process.
        scaler: The loop's `GradScaler`, after the call of its `update()`.
        average: The object that keeps an average of the weights: an `AveragedModel`, one of timm's
            `ModelEma` classes, or Lightning's `WeightAveraging`. To say how the average is updated,
            pass a pair of the object and a decay or a `jaxoptim.Average`. In such a pair, the
            object may also be a plain copy of the model.
        accumulate: The number of micro-batches whose gradients are averaged for one update, or a
            `jaxoptim.Accumulation`. If the `Accumulation` makes the schedules count calls, then
            `step`, `total_steps` and `run.step` count calls too.

    Returns:
        The run. Its `notes` say what was assumed and what was not carried over.

    Raises:
        jaxoptim.MigrationError: If the run cannot continue in JAX as it would in torch.

    Warns:
        jaxoptim.MigrationWarning: If the input suggests that the loss will differ from torch's.
    """
    arguments = {k: v for k, v in locals().items() if k not in ("optimizer", "scheduler", "scaler")}
    saved = read_objects(model, optimizer, scheduler, scaler)
    averaged, arguments["average"] = read_average(average)
    saved = dataclasses.replace(saved, average=averaged)
    arguments |= {"optimizer": None if saved.optimizers else False}
    options = Options(**arguments, scheduler=False if scheduler is False else None)
    run, notes = to_jax(Resolution(saved, options).run, like, rename, convert, options.stacking)
    warn_about(notes)
    return run
