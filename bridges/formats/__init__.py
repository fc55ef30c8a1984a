"""Reads files or live objects into a `SavedRun`.

Each format is one file with `matches(files)` and `read(files, weights)`, and an entry in `FORMATS`.
"""

from collections.abc import Sequence

from bridges.description.runs import SavedRun
from bridges.formats import (
    accelerate,
    deepspeed,
    emmental,
    hf_trainer,
    lightning,
    peft,
    stable_baselines3,
    timm,
    torch_save,
)
from bridges.formats.files import Files

FORMATS = (
    stable_baselines3,
    hf_trainer,
    accelerate,
    deepspeed,
    peft,
    emmental,
    lightning,
    timm,
    torch_save,
)
"""The first format that matches reads the files."""


def read_files(files: Files, weights: str | Sequence[str] | None = None) -> SavedRun:
    """Reads the files. `weights` has the keys of the trained weights, if the user gave them."""
    return next(each for each in FORMATS if each.matches(files)).read(files, weights)
