"""The folder of accelerate's `save_state`."""

import dataclasses
import re
from collections.abc import Sequence

from bridges.description.notes import Level, Note
from bridges.description.runs import SavedRun
from bridges.formats.files import Files
from bridges.formats.folder_contents import read_contents
from bridges.readers.limits import AnyPath
from bridges.sources.accelerate import holds_schedules
from jaxoptim.core.errors import listing

_PROCESS = re.compile(r"random_states_(\d+)\.pkl")
_REGISTERED = re.compile(r"custom_checkpoint_\d+\.pkl")


def matches(files: Files) -> bool:
    return any(map(_PROCESS.fullmatch, _names(files.paths)))


def read(files: Files, weights: str | Sequence[str] | None) -> SavedRun:
    saved, names = read_contents(files, weights, "accelerate"), _names(files.paths)
    count = 1 + max(int(found[1]) for found in map(_PROCESS.fullmatch, names) if found)
    holds = holds_schedules(group for each in saved.optimizers for group in each.groups)
    # A prepared scheduler steps once for each process, unless the batches are split.
    loop = dataclasses.replace(saved.loop, holds_schedules=holds, speeds=sorted({1, count}))
    notes = [*saved.notes, Note(f"The number of processes that saved it is {count}.")]
    if registered := list(filter(_REGISTERED.fullmatch, names)):
        text = f"Left behind: {listing(registered)}, which the loop registered for checkpointing."
        remedy = "If one of them is a scheduler, pass its file together with the folder."
        notes.append(Note(text, remedy, Level.ASSUMPTION))
    return dataclasses.replace(saved, loop=loop, notes=notes)


def _names(paths: Sequence[AnyPath]) -> list[str]:
    return sorted(entry.name for path in paths if path.is_dir() for entry in path.iterdir())
