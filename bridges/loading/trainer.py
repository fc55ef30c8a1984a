"""The settings in a Hugging Face Trainer's folder."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

from bridges.readers.files import read_file
from bridges.readers.limits import UnreadableError, read_json, reading
from bridges.readers.placeholders import enum_value, fields

TRAINER_FILES = _STATE, _ARGUMENTS = "trainer_state.json", "training_args.bin"


@dataclasses.dataclass(frozen=True)
class Trainer:
    """What the Trainer was told, and how far it got.

    Attributes:
        folder: The checkpoint's folder.
        step: The updates so far.
        total_steps: The updates in the whole run.
        optimizer: Its `optim`, or None if the arguments are missing.
        schedule: The type of the schedule under `name`, and its arguments.
        max_norm: The bound on the gradients' norm, if it clips.
        accumulate: The micro-batches to an update.
    """

    folder: Path
    step: int
    total_steps: int | None
    optimizer: str | None = None
    schedule: dict[str, Any] | None = None
    max_norm: float | None = None
    accumulate: int = 1


def read_trainer(folder: Path) -> Trainer | None:
    """The settings, or None for a folder of `save_model`, which holds no training state."""
    if not (folder / _STATE).exists() and not (folder / "optimizer.pt").exists():
        return None
    with reading(folder / _STATE):
        state = read_json(folder / _STATE)
        step, total = int(state["global_step"]), int(state["max_steps"])
    if not (folder / _ARGUMENTS).exists():
        return Trainer(folder, step, total or None)
    with reading(folder / _ARGUMENTS):
        arguments = fields(read_file(folder / _ARGUMENTS).content)
        if "max_grad_norm" not in arguments:
            raise UnreadableError(
                "holds no TrainingArguments. Use the file that the Trainer wrote."
            )
        max_norm = float(arguments["max_grad_norm"] or 0)
        return Trainer(
            folder,
            step,
            total or None,
            str(enum_value(arguments.get("optim", "adamw_hf"))),
            _schedule(arguments, total),
            max_norm if max_norm > 0 else None,
            int(arguments["gradient_accumulation_steps"]),
        )


def _schedule(arguments: dict[str, Any], total_steps: int) -> dict[str, Any]:
    # Version 4 has warmup_ratio. Since version 5, warmup_steps below 1 is the ratio.
    warmup = arguments.get("warmup_steps") or arguments.get("warmup_ratio") or 0
    is_count = (arguments.get("warmup_steps") or 0) >= 1
    name = str(enum_value(arguments.get("lr_scheduler_type", "linear")))
    if name == "constant":
        return {"name": name}
    extra = arguments.get("lr_scheduler_kwargs") or {}
    extra = json.loads(extra) if isinstance(extra, str) else extra
    steps = int(warmup) if is_count else math.ceil(total_steps * warmup)
    # The Trainer does not hand the extra arguments to this one.
    return {"name": name, "num_warmup_steps": steps} | (
        {} if name == "constant_with_warmup" else extra
    )
