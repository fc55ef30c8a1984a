"""Moves a `Run` back to torch objects, or to a checkpoint that a Trainer resumes from."""

import functools
import os
import warnings
from pathlib import Path
from typing import Any

import torch

from bridges.description.notes import in_order
from bridges.export.averages import AverageExport, average_left_behind
from bridges.export.live_objects import Export, state_dicts
from bridges.formats.hf_trainer_writer import write_checkpoint
from bridges.formats.lightning_writer import fits_a_module, write_for_module
from bridges.layouts import Convert, Join, Rename, Stacking
from jaxoptim.core.errors import MigrationError, MigrationWarning
from jaxoptim.training.run import Run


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
    model: torch.nn.Module | None = None,
    steps_per_epoch: int | None = None,
) -> Path:
    """Writes a checkpoint from which Hugging Face's or Lightning's Trainer can resume.

    The folder is written completely or not at all.

    Args:
        run: A run in torch's layout or in Flax's.
        trainer: A `transformers.Trainer` or a `lightning.Trainer` that runs in one process. Build
            it as you would to resume. Its model receives the run's weights.
        folder: The folder to write. The default is `checkpoint-N` in the Trainer's `output_dir`
            or `default_root_dir`.
        rename: As for `to_torch`.
        convert: As for `to_torch`.
        join: As for `to_torch`.
        layer_axis: As for `to_torch`.
        model: For Lightning, the `LightningModule`.
        steps_per_epoch: For Lightning, the number of updates in an epoch.

    Returns:
        The folder, for `trainer.train(resume_from_checkpoint=str(path))`. For Lightning it is the
        file in that folder, for `trainer.fit(model, ckpt_path=path)`.

    Raises:
        jaxoptim.MigrationError: If the folder exists, or if the Trainer would not continue as the
            run would.
    """
    fill = functools.partial(
        to_torch, run, rename=rename, convert=convert, join=join, layer_axis=layer_axis
    )
    if fits_a_module(trainer):
        return write_for_module(run, trainer, folder, fill, model, steps_per_epoch)
    if model is not None or steps_per_epoch is not None:
        raise MigrationError(
            "This Trainer has its model and data. Omit model= and steps_per_epoch=."
        )
    return write_checkpoint(run, trainer, folder, fill)
