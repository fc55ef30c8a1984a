"""Writes a checkpoint from which Lightning's `trainer.fit` resumes, with any weight average."""

import contextlib
import copy
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from bridges.formats.hf_trainer_writer import appearing_whole
from bridges.sources.lightning import is_weight_averaging, weight_averaging
from jaxoptim.core.errors import MigrationError
from jaxoptim.core.fields import PositiveCount, checked
from jaxoptim.training.run import Run


def fits_a_module(trainer: Any) -> bool:
    """Whether this is Lightning's Trainer, which gets its model only in `fit`."""
    return hasattr(trainer, "fit_loop")


def write_for_module(
    run: Run,
    trainer: Any,
    folder: str | os.PathLike[str] | None,
    fill: Callable[..., Any],
    module: Any,
    steps_per_epoch: int | None,
) -> Path:
    """Writes `last.ckpt` in a new folder. `fill` is `to_torch` without its first argument."""
    if not isinstance(run, Run) or not hasattr(module, "automatic_optimization"):
        raise MigrationError("Pass a jaxoptim.Run first, and the LightningModule as model=.")
    if steps_per_epoch is None:
        raise MigrationError("Lightning counts epochs. Pass their updates as steps_per_epoch=.")
    length = checked("to_trainer", "steps_per_epoch", steps_per_epoch, PositiveCount)
    _check(run, trainer, module)
    default = Path(trainer.default_root_dir, f"checkpoint-{run.updates}")
    with (
        appearing_whole(folder or default) as (path, draft),
        _set_up(trainer, module, length) as own,
    ):
        schedulers = [config.scheduler for config in own.lr_scheduler_configs]
        by_epoch = any(config.interval == "epoch" for config in own.lr_scheduler_configs)
        callback = next(filter(is_weight_averaging, own.callbacks), None)
        if callback is not None:
            callback.setup(own, module, "fit")
            _check_rhythm(run, callback)
            callback._latest_update_step = run.updates
        scaler = getattr(own.precision_plugin, "scaler", None)
        every = length if by_epoch else None
        fill(
            module,
            own.optimizers,
            schedulers,
            scaler=scaler,
            average=callback,
            steps_per_epoch=every,
        )
        _move_loop(own, run.updates, length)
        torch.save(own._checkpoint_connector.dump_checkpoint(False), draft / "last.ckpt")
    return path / "last.ckpt"


def _check(run: Run, trainer: Any, module: Any) -> None:
    if trainer.world_size > 1 or not module.automatic_optimization:
        raise MigrationError(
            "The checkpoint can be written only for a Trainer on one device, with automatic "
            "optimization. Data parallelism can then resume from it. Otherwise use "
            "bridges.to_torch."
        )
    if run.recipe is None:
        return
    norm = None if run.recipe.max_norm == math.inf else run.recipe.max_norm
    limits = {"norm": norm, "value": run.recipe.clip_value}
    ours = {kind: limit for kind, limit in limits.items() if limit}
    kind = "value" if trainer.gradient_clip_algorithm == "value" else "norm"
    theirs = {kind: trainer.gradient_clip_val} if trainer.gradient_clip_val else {}
    if ours != theirs or (norm and run.recipe.norm_type != 2):
        raise MigrationError(
            f"The run clips gradients by {ours or 'nothing'}, and the Trainer by "
            f"{theirs or 'nothing'}. Set its gradient_clip_val and gradient_clip_algorithm to "
            "match."
        )


def _check_rhythm(run: Run, callback: Any) -> None:
    parts = weight_averaging(callback)
    ours, theirs = run.recipe and run.recipe.average, parts and parts.settings
    if ours and theirs and (ours.start, ours.every) != (theirs.start, theirs.every):
        raise MigrationError(
            f"The run has {ours}, but the callback has {theirs}. Give it "
            f"update_starting_at_step={ours.start} and update_every_n_steps={ours.every}."
        )


@contextlib.contextmanager
def _set_up(trainer: Any, module: Any, steps_per_epoch: int) -> Iterator[Any]:
    """A copy of the Trainer with the module's optimizers. The user's Trainer stays as it is."""
    before, own = module._trainer, copy.deepcopy(trainer, {id(module): module})
    try:
        own.strategy.connect(module)
        # `configure_optimizers` may ask for the length of the run, which needs batches to count.
        counted: Any = range(steps_per_epoch * own.accumulate_grad_batches)
        own._data_connector.attach_data(
            module, train_dataloaders=torch.utils.data.DataLoader(counted)
        )
        own.limit_train_batches, own.state.fn = 1.0, "fit"
        own.strategy.setup_optimizers(own)
        yield own
    finally:
        module.trainer = before


def _move_loop(trainer: Any, updates: int, steps_per_epoch: int) -> None:
    """Sets the loop's counters to where they are after this many updates."""
    loop, batches = trainer.fit_loop.epoch_loop, trainer.accumulate_grad_batches
    epochs, rest = divmod(updates, steps_per_epoch)
    current = rest or min(updates, steps_per_epoch)
    steps = loop.automatic_optimization.optim_progress.optimizer
    for progress, total, in_epoch in (
        (trainer.fit_loop.epoch_progress, epochs, epochs),
        (loop.batch_progress, updates * batches, current * batches),
        (steps.step, updates, current),
        (steps.zero_grad, updates, current),
    ):
        for tracker, count in (progress.total, total), (progress.current, in_epoch):
            vars(tracker).update(dict.fromkeys(vars(tracker), count))
    if rest:
        trainer.fit_loop.epoch_progress.increment_ready()
        trainer.fit_loop.epoch_progress.increment_started()
    loop.batch_progress.is_last_batch = bool(updates) and not rest
    loop._batches_that_stepped = updates
