"""Loads torch checkpoint files as a `Run`."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from bridges.description.notes import warn_about
from bridges.formats import read_files
from bridges.formats.files import Files, Paths
from bridges.layouts import Convert, Join, Rename, spans_hosts
from bridges.readers.records import shared_reading
from bridges.resolve.naming import Names
from bridges.resolve.options import Options
from bridges.resolve.resolution import Resolution
from bridges.to_jax import to_jax
from jaxoptim.recipe.recipe import Recipe
from jaxoptim.training.run import Run
from jaxoptim.transforms.accumulation import Accumulation
from jaxoptim.transforms.adaptive_clipping import AdaptiveClip
from jaxoptim.transforms.averaging import Average


def load(
    path: Paths,
    *,
    like: Any = None,
    rename: Rename | None = None,
    convert: Convert | None = None,
    join: Join | None = None,
    layer_axis: int = 0,
    model: torch.nn.Module | None = None,
    base: str | os.PathLike[str] | torch.nn.Module | None = None,
    weights: str | Sequence[str] | None = None,
    names: Names | None = None,
    frozen: Sequence[str] | None = None,
    optimizer: Any = None,
    scheduler: Any = None,
    recipe: Recipe | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    clip_value: float | None = None,
    adaptive_clip: float | AdaptiveClip | None = None,
    accumulate: int | Accumulation | None = None,
    average: float | Average | None = None,
    total_steps: int | None = None,
    steps_per_epoch: int | None = None,
    step: int | None = None,
    rate: Any = None,
    scheduler_steps_per_update: int | None = None,
) -> Run:
    """Loads a torch checkpoint as a `jaxoptim.Run` that continues from the saved step.

    No code in the files is run, and the objects that you pass are not changed. If the checkpoint is
    ambiguous, the error lists the possible readings and names the argument that selects one.

    Args:
        path: A file, a list of files that were saved together, or a folder. It may be on a disk or
            under `gs://`. The manual's page on torch checkpoints lists the formats.
        like: An NNX module or Linen variables, as for `from_torch`.
        rename: The names that differ in `like`, as for `from_torch`.
        convert: The layouts of weights that cannot be converted automatically, as for `from_torch`.
        join: Sibling layers that share one leaf of `like`, as for `from_torch`.
        layer_axis: The axis of the layers in stacked leaves, as for `from_torch`.
        model: The torch model, on any device or on "meta". It shows the order of the parameters,
            their layer types, and which of them are tied or frozen.
        base: For a folder of LoRA adapters, the base model or its folder. Its weights are added to
            the run and are frozen.
        weights: The key of the trained weights, if the file has several sets of weights. A list of
            keys joins those sets into one model.
        names: The names of the optimizer's parameters, in the optimizer's order. Pass a list, a
            list for each group, or `{index: name}` for only some of them.
        frozen: Globs that match the frozen parameters. Without `frozen` and `model`, the parameters
            that never had a gradient are frozen.
        optimizer: The optimizer's class, or its name, such as "AdamW" or "emmental.BertAdam". You
            can also pass the optimizer as your code builds it on `model`, which gives the names
            too. For several saved optimizers, pass a list. Pass False to load only the weights.
        scheduler: The scheduler, if its saved state is not enough to rebuild it. Pass a function
            from an optimizer to a scheduler, a scheduler, a `Schedule` for the first group's rate,
            or `{"name": ..., **arguments}` for a scheduler of torch or of the Trainer. It must give
            the saved rate at the saved step. For several optimizers, pass a list. Pass False for no
            scheduler.
        recipe: The optimizers and schedules, for a file that does not contain their settings.
            `jaxoptim.read_config` returns such a recipe. It must agree with the settings that the
            file does contain.
        max_norm: The value that the training loop passes to `clip_grad_norm_`.
        norm_type: The order of that norm.
        clip_value: The value that the training loop passes to `clip_grad_value_`.
        adaptive_clip: The value that the training loop passes to timm's `adaptive_clip_grad`, or a
            `jaxoptim.AdaptiveClip`.
        accumulate: The number of micro-batches whose gradients are averaged for one update, or a
            `jaxoptim.Accumulation`.
        average: The decay or the `jaxoptim.Average` for a saved average of the weights, if the file
            does not record it. Pass False to drop the average.
        total_steps: The number of updates in the whole run.
        steps_per_epoch: The number of updates between two scheduler steps, if it is more than one.
        step: The number of updates so far, if nothing in the files counts them.
        rate: The learning rate, if the loop sets it by hand, as for `from_torch`.
        scheduler_steps_per_update: The number of scheduler steps after each update, as for
            `from_torch`.

    Returns:
        The run. Its `notes` say what was read, inferred and assumed. The notes that can make the
        loss differ from torch's come first.

    Raises:
        jaxoptim.MigrationError: If a file is unreadable or ambiguous, or if the run cannot continue
            in JAX as it would in torch.

    Warns:
        jaxoptim.MigrationWarning: If the input suggests that the loss will differ from torch's.
    """
    options = Options(**{name: value for name, value in locals().items() if name != "path"})
    with shared_reading(spans_hosts(like)), (files := Files.at(path)).naming_errors():
        resolution = Resolution(read_files(files, weights), options)
        run, notes = to_jax(resolution.run, like, rename, convert, options.stacking)
    warn_about(notes)
    return run
