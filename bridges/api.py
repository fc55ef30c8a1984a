"""The public functions that move a run between torch and JAX."""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from bridges.description.notes import Level, Note, Question, in_order
from bridges.export.averages import AverageExport, average_left_behind
from bridges.export.live_objects import Export, state_dicts
from bridges.formats import read_files
from bridges.formats.files import Files, Paths
from bridges.formats.hf_trainer_writer import write_checkpoint
from bridges.formats.live_objects import read_average, read_objects
from bridges.layouts import Convert, Join, Rename, Stacking, spans_hosts
from bridges.readers.limits import FileError
from bridges.readers.records import shared_reading
from bridges.resolve.naming import Names
from bridges.resolve.options import Options
from bridges.resolve.resolution import Resolution
from bridges.to_jax import to_jax
from jaxoptim.core.errors import JaxoptimError, MigrationWarning
from jaxoptim.recipe.recipe import Recipe
from jaxoptim.training.run import Run
from jaxoptim.transforms.accumulation import Accumulation
from jaxoptim.transforms.adaptive_clipping import AdaptiveClip
from jaxoptim.transforms.averaging import Average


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
    return _warning(
        *to_jax(Resolution(saved, options).run, like, rename, convert, options.stacking)
    )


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
    with shared_reading(spans_hosts(like)), blaming(files := Files.at(path)):
        resolution = Resolution(read_files(files, weights), options)
        run, notes = to_jax(resolution.run, like, rename, convert, options.stacking)
    return _warning(run, notes)


def to_torch(
    run: Run,
    model: torch.nn.Module,
    optimizer: Any = None,
    scheduler: Any = None,
    *,
    rename: Rename | None = None,
    convert: Convert | None = None,
    join: Join | None = None,
    layer_axis: int = 0,
    steps_per_epoch: int | None = None,
    scaler: torch.amp.GradScaler | None = None,
    average: Any = None,
) -> dict[str, Any]:
    """Writes a run into live torch objects, so that training continues in torch.

    Pass the objects that the run came from, or new ones that are built in the same way. If the call
    raises, the objects are not changed. The step is read from the optimizer's state, not from
    `run.step`.

    Args:
        run: A run in torch's layout or in Flax's.
        model: The module that receives the weights.
        optimizer: The model's optimizer, or a list of optimizers. Pass None to move only the
            weights.
        scheduler: The optimizer's scheduler, a list of schedulers that step together, or None.
        rename: As for `from_torch`. It is needed only if the run did not come from this model.
        convert: As for `from_torch`. A function that was passed there must be passed again.
        join: As for `from_torch`. It is needed only if the run did not come from this model.
        layer_axis: As for `from_torch`. It is needed only if the run did not come from this model.
        steps_per_epoch: The number of updates between two calls of `scheduler.step()`, if the
            recipe does not record it.
        scaler: A `GradScaler` that receives the run's loss scale.
        average: An object that receives the run's average of the weights. `from_torch` lists the
            supported classes.

    Returns:
        Copies of the state dicts, ready for `torch.save` and `load_state_dict`. The keys are
        "model", "optimizer", "scheduler", "scaler" and "average", for the objects that were passed.
        A list of objects gives a list of state dicts.

    Raises:
        jaxoptim.MigrationError: If the objects cannot continue as the run would.

    Warns:
        jaxoptim.MigrationWarning: For everything that was assumed or not carried over.
    """
    weight_map = rename, convert, Stacking(join, layer_axis)
    export = Export(run, model, optimizer, scheduler, scaler, *weight_map, steps_per_epoch)
    averaged = None if average is None else AverageExport(run, average, *weight_map)
    if averaged is not None or optimizer is not None:
        export.notes += averaged.notes if averaged else average_left_behind(run)
    with export.moving_schedulers():
        for note in in_order(export.notes):  # A warning may raise, so warn before writing.
            warnings.warn(str(note), MigrationWarning, stacklevel=2)
    export.write()
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
    states = {key: state_dicts(each) for key, each in objects.items() if each is not None}
    return states | ({"average": averaged.write()} if averaged else {})


def to_trainer(
    run: Run,
    trainer: Any,
    folder: str | os.PathLike[str] | None = None,
    *,
    rename: Rename | None = None,
    convert: Convert | None = None,
    join: Join | None = None,
    layer_axis: int = 0,
) -> Path:
    """Writes a checkpoint from which the Hugging Face Trainer can resume.

    The folder is written completely or not at all.

    Args:
        run: A run in torch's layout or in Flax's.
        trainer: A `transformers.Trainer` that runs in one process. Build it as you would to resume.
            Its model receives the run's weights.
        folder: The folder to write. The default is `checkpoint-N` in the Trainer's `output_dir`.
        rename: As for `to_torch`.
        convert: As for `to_torch`.
        join: As for `to_torch`.
        layer_axis: As for `to_torch`.

    Returns:
        The folder, for `trainer.train(resume_from_checkpoint=str(folder))`.

    Raises:
        jaxoptim.MigrationError: If the folder exists, or if the Trainer would not continue as the
            run would.
    """
    fill = functools.partial(
        to_torch, run, rename=rename, convert=convert, join=join, layer_axis=layer_axis
    )
    return write_checkpoint(run, trainer, folder, fill)


@contextlib.contextmanager
def blaming(files: Files) -> Iterator[None]:
    """Adds the checkpoint's path to each error that does not name its file."""
    try:
        yield
    except FileError:
        raise
    except JaxoptimError as error:
        asked = error if isinstance(error, Question) else Question(str(error))
        located = Question(f"{files}: {asked.text}".strip(), asked.remedy, **asked.values)
        raise located.with_traceback(error.__traceback__) from None


def _warning(run: Run, notes: Sequence[Note]) -> Run:
    for note in in_order(notes):
        if note.level is Level.WARNING:
            warnings.warn(str(note), MigrationWarning, stacklevel=3)
    return run
