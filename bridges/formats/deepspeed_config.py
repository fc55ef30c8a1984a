"""Reads the training loop's settings from a DeepSpeed checkpoint, mostly from its config."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from bridges.description.notes import Level, Note
from bridges.description.runs import Loop, SavedOptimizer, SavedRun, Scaling
from bridges.description.tensors import plain
from bridges.readers.placeholders import fields
from bridges.sources import deepspeed
from jaxoptim.transforms.loss_scale import LossScale

_UNSUPPORTED = re.compile(r".*lamb|onebit.*|zerooneadam|mu.*")
# The default of gradient_clipping went from 0 to 1 somewhere between these two releases.
_LAST_UNCLIPPED, _FIRST_CLIPPED = (0, 19, 1), (0, 20, 3)


def with_config(saved: SavedRun, engine: Mapping[str, Any], zero: Mapping[str, Any]) -> SavedRun:
    """Adds the loop's settings to `saved`, from the states of the engine and ZeRO's optimizer."""
    config = fields(engine.get("ds_config"))  # If the engine got a path, only the path is saved.
    arguments = _arguments(config, engine, zero)
    unsaved = {
        key: Note(
            f"DeepSpeed's config, which says how it {verb}, is not in the checkpoint.",
            f"Pass its {setting} as {{{key}}}.",
            Level.WARNING,
        )
        for key, verb, setting in [
            ("max_norm", "clips", "gradient_clipping"),
            ("accumulate", "accumulates", "gradient_accumulation_steps"),
        ]
        if not config and key not in arguments
    }
    if config and "max_norm" not in arguments:
        unsaved["max_norm"] = Note(
            "DeepSpeed's config has no gradient_clipping. Its default changed from none to 1.0 "
            f"near the release that saved this run, {engine['ds_version']}.",
            "Pass 1.0 as {max_norm} if that release clips, and otherwise infinity.",
            Level.WARNING,
        )
    updates = int(engine["global_steps"]) - int(engine.get("skipped_steps", 0))
    loop = Loop(
        "DeepSpeed's config",
        ("global_steps", updates),
        holds_schedules=True,
        arguments=arguments,
        unsaved=unsaved,
    )
    notes, section = list(saved.notes), fields(config.get("optimizer"))
    optimizers = [_with_class(each, section) for each in saved.optimizers]
    if scaling := _scaling(fields(zero.get("loss_scaler")), notes):
        saved = dataclasses.replace(saved, scaling=scaling)
    saved = dataclasses.replace(saved, optimizers=optimizers, loop=loop, notes=notes)
    return _with_scheduler(saved, config) if optimizers else saved


def _arguments(
    config: Mapping[str, Any], engine: Mapping[str, Any], zero: Mapping[str, Any]
) -> dict[str, Any]:
    found: dict[str, Any] = {}
    limit = zero.get("clip_grad", config.get("gradient_clipping"))
    release = tuple(map(int, re.findall(r"\d+", str(engine.get("ds_version")))[:3]))
    if limit is None and config and not _LAST_UNCLIPPED < release < _FIRST_CLIPPED:
        limit = 1.0 if release >= _FIRST_CLIPPED else 0.0
    if limit is not None:
        found["max_norm"] = float(limit) if limit > 0 else None
    if config:
        whole, micro = config.get("train_batch_size"), config.get("train_micro_batch_size_per_gpu")
        implied = whole // (micro * engine["dp_world_size"]) if whole and micro else 1
        found["accumulate"] = int(config.get("gradient_accumulation_steps") or implied)
    return found


def _with_class(saved: SavedOptimizer, section: Mapping[str, Any]) -> SavedOptimizer:
    """Gives the optimizer the class that the config names, if its keys do not show the class."""
    name = str(section.get("type", ""))
    if _UNSUPPORTED.fullmatch(name.lower()):
        return dataclasses.replace(saved, class_path=f"deepspeed.{name}")
    if name.lower() not in ("adam", "adamw") or "bias_correction" not in saved.groups[0]:
        return saved
    is_decoupled = name.lower() == "adamw" or fields(section.get("params")).get("adam_w_mode", True)
    path = "deepspeed.FusedAdam" if is_decoupled else "deepspeed.L2Adam"
    return dataclasses.replace(saved, class_path=path)


def _scaling(scaler: Mapping[str, Any], notes: list[Note]) -> Scaling | None:
    scale = float(scaler.get("cur_scale", 1))
    if "scale_window" not in scaler:
        return None if scale == 1 else Scaling(LossScale.static(scale), scale, 0)
    if scaler["delayed_shift"] > 1:
        text = (
            f"DeepSpeed lowers its loss scale after {scaler['delayed_shift']} overflows. Here it "
            "is lowered after each overflow, so different steps may be skipped."
        )
        notes.append(Note(text, level=Level.ASSUMPTION))
    window, factor = int(scaler["scale_window"]), float(scaler["scale_factor"])
    settings = LossScale(scale, window, factor, 1 / factor, float(scaler["min_scale"]))
    # It grows one step later than torch's GradScaler does.
    clean_steps = max(scaler["cur_iter"] - scaler["last_overflow_iter"] - 2, 0)
    return Scaling(settings, scale, clean_steps % window)


def _with_scheduler(saved: SavedRun, config: Mapping[str, Any]) -> SavedRun:
    """Adds the config's scheduler to `saved`. The scheduler's state has only its position."""
    section, (optimizer,) = fields(config.get("scheduler")), saved.optimizers
    name, arguments = section.get("type"), fields(section.get("params"))
    key, state = next(iter(saved.schedulers.items()), ("", {}))
    family = deepspeed.SOURCE.schedulers
    if family is None or name not in family.names or "last_batch_iteration" not in state:
        return saved
    position, groups = state["last_batch_iteration"] + 1, []
    first = fields(fields(config.get("optimizer")).get("params")).get("lr", 0.0)
    for index, group in enumerate(optimizer.groups):
        # The initial rate is not saved. The current rate is a linear function of it, so solve for
        # it.
        low, high = (deepspeed.schedule_of(name, arguments, index, lr)(position) for lr in (0, 1))
        start = first if low == high else (plain(group["lr"]) - low) / (high - low)
        groups.append({**group, "initial_lr": float(f"{start:.12g}")})
    return dataclasses.replace(
        saved,
        optimizers=[dataclasses.replace(optimizer, groups=groups)],
        schedulers={key: {"last_epoch": position}},
        loop=dataclasses.replace(saved.loop, schedule={"name": name, **arguments}),
    )
