"""Checks the keywords of `learn`, and merges them with the settings from the recipe's config."""

import dataclasses
import datetime
import secrets
import warnings
from collections.abc import Mapping
from typing import Any, Literal

import jax
import numpy as np
from etils import epath
from jax.experimental import multihost_utils

from jaxoptim.core.errors import ConfigError
from jaxoptim.core.fields import Count, FieldError, PositiveCount, checked
from jaxoptim.core.state import find_states
from jaxoptim.recipe.loop import WEIGHTED_LOSS, Loop, Mode
from jaxoptim.recipe.recipe import Recipe
from jaxoptim.training.checkpoint.paths import Directory, as_folder
from jaxoptim.transforms.plateau import PlateauState


def merge_keywords(recipe: Recipe | None, given: Mapping[str, Any]) -> Loop:
    """The recipe's loop settings, overridden by the keywords of `learn` that are not None."""
    loop = Loop() if recipe is None or recipe.loop is None else recipe.loop
    if recipe is not None and recipe.plateau is None:  # The user removed the config's plateau.
        loop = dataclasses.replace(loop, metric=None)
    changes = {key: value for key, value in given.items() if value is not None}
    if isinstance(order := changes.get("task_scheduler"), str):
        changes["task_scheduler"] = _replace(loop.task_scheduler, "task_scheduler", order=order)
    if "log_every" in changes or "log_unit" in changes:
        changes = {"log_unit": "batch", "log_every": 1, "evaluate_at_end": True} | changes
        if changes["log_unit"] != "epoch":
            checked("learn", "log_every", changes["log_every"], PositiveCount)
        if changes["log_unit"] != loop.log_unit and loop.runway:
            raise ConfigError(
                f"The config's checkpoint_runway counts in the unit {loop.log_unit!r}. Pass "
                f"log_unit={loop.log_unit!r} with log_every=, or change the config."
            )
    if "best" in changes:
        changes["best"] = checked("learn", "best", changes["best"], dict[str, Mode]).items()
    if "metric" in changes:
        metric = changes["metric"]
        changes["metric"] = (
            None if callable(metric) else checked("learn", "metric", metric, Literal["loss"])
        )
    return _replace(loop, None, **changes)


def _replace(settings: Any, keyword: str | None, **changes: Any) -> Any:
    try:
        return dataclasses.replace(settings, **changes)
    except FieldError as error:
        raise FieldError("learn", keyword or error.field, error.complaint) from None


def check_functions(**functions: Any) -> None:
    for name, function in functions.items():
        if not (function is None or callable(function)):
            raise ConfigError(f"{name} is {function!r:.60}. Pass a function, or None.")


def run_length(epochs: Any, steps: Any, recipe: Recipe | None) -> tuple[int | None, int | None]:
    """The length as `(epochs, None)` or `(None, steps)`."""
    if epochs is not None and steps is not None:
        raise ConfigError(f"learn got epochs={epochs} and steps={steps}. Pass one of them.")
    if epochs is None and steps is None:
        steps = None if recipe is None else recipe.total_steps
        if steps is None:
            epochs = 1 if recipe is None or recipe.epochs is None else recipe.epochs
    epochs = checked("learn", "epochs", epochs, Count | None)
    return epochs, checked("learn", "steps", steps, Count | None)


def warn_if_too_long(total: int | None, recipe: Recipe | None) -> None:
    planned = None if recipe is None else recipe.total_steps
    if total is not None and planned is not None and total > planned:
        warnings.warn(
            f"This run has {total} batches, but the recipe's schedules end after {planned}. Check "
            "the steps_per_epoch= or total_steps= that it was read with.",
            stacklevel=3,
        )


def check_metric(loop: Loop, has_function: bool, has_scores: bool, opt_state: Any) -> None:
    """Raises if there is a plateau scheduler without a metric, or a metric without one."""
    has_plateau = bool(find_states(opt_state, PlateauState))
    is_loss = (loop.metric or "").partition("/")[0] in ("loss", WEIGHTED_LOSS)
    if has_plateau and not (has_function or is_loss or (loop.metric and has_scores)):
        named = f"{loop.metric!r}. Return that from evaluate=" if loop.metric else "some metric"
        raise ConfigError(
            f"The optimizer lowers its rate on a plateau of {named}. Pass metric='loss' for the "
            "running training loss, or a function of the logged metrics."
        )
    if not has_plateau and (has_function or loop.metric):
        raise ConfigError("Nothing in the optimizer reads metric=. Use jaxoptim.reduce_on_plateau.")


def log_folder(loop: Loop) -> epath.Path:
    """The folder for a config's logs. As in Emmental, each run gets a new one by default."""
    folder = epath.Path(loop.log_path)
    if not loop.dated_log_path or not (loop.writer or loop.checkpointing):
        return folder
    stamp = np.array([datetime.datetime.now().timestamp(), secrets.randbits(32)], np.uint32)
    if jax.process_count() > 1:
        stamp = multihost_utils.broadcast_one_to_all(stamp)
    now = datetime.datetime.fromtimestamp(int(stamp[0]), datetime.UTC)
    return folder / f"{now:%Y_%m_%d}" / f"{now:%H_%M_%S}" / f"{int(stamp[1]):08x}"


def checkpoint_folder(
    loop: Loop, logs: epath.Path, given: Directory | None, every: int | None, resume: bool
) -> epath.Path | None:
    if given is not None:
        return as_folder(given)
    if not loop.checkpointing:
        if resume or every is not None:
            raise ConfigError("resume= and checkpoint_every= need a folder. Pass checkpoint=.")
        return None
    if resume and loop.checkpoint_path is None and loop.dated_log_path:
        raise ConfigError(
            "The config gives each run a new folder, so there is none to resume from. Pass "
            "checkpoint=, or set checkpoint_path in the config."
        )
    return as_folder(loop.checkpoint_path or logs)
