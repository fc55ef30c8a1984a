"""Writes a `checkpoint-N` folder from which the Hugging Face Trainer resumes."""

import contextlib
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Sized
from pathlib import Path
from typing import Any

import torch

from jaxoptim.core.errors import MigrationError
from jaxoptim.recipe.recipe import Recipe
from jaxoptim.training.run import Run


def write_checkpoint(
    run: Run, trainer: Any, folder: str | os.PathLike[str] | None, fill: Callable[..., Any]
) -> Path:
    """Writes the folder. `fill` is `to_torch` without its first argument."""
    _check(run, trainer)
    arguments, total = trainer.args, _total_steps(trainer)
    default = Path(arguments.output_dir, f"checkpoint-{run.updates}")
    if run.updates > total:
        raise MigrationError(
            f"The run has made {run.updates} updates, but the Trainer ends after {total}. Give it "
            "the max_steps of the whole run."
        )
    with (
        appearing_whole(folder or default) as (path, draft),
        _own_optimizer(trainer, total) as (optimizer, scheduler),
    ):
        saved = fill(trainer.model, optimizer, scheduler, scaler=trainer.accelerator.scaler)
        for key in saved.keys() - {"model"}:
            torch.save(saved[key], draft / f"{key}.pt")
        trainer.save_model(str(draft), _internal_call=True)  # Otherwise it may push to the hub.
        _state(trainer, run.updates, total).save_to_json(str(draft / "trainer_state.json"))
    return path


def _check(run: Run, trainer: Any) -> None:
    if not isinstance(run, Run) or not hasattr(trainer, "create_optimizer_and_scheduler"):
        kinds = f"a {type(run).__name__} and a {type(trainer).__name__}"
        raise MigrationError(f"It got {kinds}. Pass a jaxoptim.Run and a Trainer.")
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or trainer.args.world_size > 1:
        raise MigrationError(
            "The Trainer is distributed. Write the folder with a Trainer in one process, without "
            "DeepSpeed or FSDP. Plain data parallelism can then resume from it."
        )
    theirs = max(trainer.args.max_grad_norm or 0, 0)
    if run.recipe is not None and (limit := _norm_limit(run.recipe)) != theirs:
        raise MigrationError(
            f"The Trainer has max_grad_norm={theirs}, so it would not clip as the run does. Give "
            f"it max_grad_norm={limit}."
        )


def _norm_limit(recipe: Recipe) -> float:
    """The run's clipping as the Trainer's `max_grad_norm`."""
    limit = 0.0 if recipe.max_norm in (None, math.inf) else recipe.max_norm
    if recipe.clip_value is not None or callable(limit) or (limit and recipe.norm_type != 2):
        raise MigrationError(
            "The Trainer clips only the 2-norm of the gradients, to a fixed bound, and the run "
            "does otherwise. Use bridges.to_torch with a loop of your own."
        )
    return float(limit or 0)


def _total_steps(trainer: Any) -> int:
    arguments = trainer.args
    if arguments.max_steps > 0:
        return arguments.max_steps
    if not isinstance(trainer.train_dataset, Sized):
        raise MigrationError("The Trainer's length is unknown. Give it max_steps or a dataset.")
    return trainer.set_initial_training_values(arguments, trainer.get_train_dataloader())[-1]


@contextlib.contextmanager
def _own_optimizer(trainer: Any, total_steps: int) -> Iterator[tuple[Any, Any]]:
    """The optimizer and scheduler that the Trainer would train with. It does not keep new ones."""
    before = {k: vars(trainer)[k] for k in ("optimizer", "lr_scheduler", "_created_lr_scheduler")}
    try:
        trainer.create_optimizer_and_scheduler(total_steps)
        yield trainer.optimizer, trainer.lr_scheduler
    finally:
        vars(trainer).update(before)


def _state(trainer: Any, step: int, total_steps: int) -> Any:
    from transformers.trainer_callback import ExportableState, TrainerState

    callbacks = [*trainer.callback_handler.callbacks, trainer.control]
    state = TrainerState(
        global_step=step,
        max_steps=total_steps,
        train_batch_size=trainer.args.train_batch_size,
        stateful_callbacks=[each for each in callbacks if isinstance(each, ExportableState)],
    )
    state.compute_steps(trainer.args, total_steps)
    return state


@contextlib.contextmanager
def appearing_whole(folder: str | os.PathLike[str]) -> Iterator[tuple[Path, Path]]:
    """Yields the folder's path, and a draft to fill. The draft is moved there on success."""
    if "://" in os.fspath(folder):
        raise MigrationError(
            f"The Trainer resumes only from a local folder, which {folder} is not."
        )
    path = Path(folder).expanduser()
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise MigrationError(f"{path} already exists. Remove it, or pass another folder.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=path.parent) as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            yield path, draft
            draft.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as the second.
        raise MigrationError(
            f"{path} was not written: {error}. Check the free space and the permissions."
        ) from error
