"""Reads the weights and optimizers in a training loop's folder, with or without DeepSpeed."""

import dataclasses
from collections.abc import Sequence

from bridges.description.runs import SavedRun
from bridges.formats import deepspeed, peft, torch_save
from bridges.formats.files import Files


def read_contents(files: Files, weights: str | Sequence[str] | None, loop: str) -> SavedRun:
    """Reads the run without the loop's settings. `loop` is the loop's name."""
    if deepspeed.matches(files):
        saved = deepspeed.read(files, weights)
        saved = dataclasses.replace(saved, format=f"{loop} with {saved.format}")
    else:
        is_one = len(files.paths) == 1
        saved = torch_save.read_documents(files.documents, weights, is_one=is_one, name=loop)
    return peft.with_adapters(saved, files)
