"""Emmental's checkpoint, which is three files in one folder. The user may pass any of them."""

import re
from collections.abc import Sequence

from bridges.description.runs import SavedRun
from bridges.formats import torch_save
from bridges.formats.files import Files
from bridges.readers.limits import AnyPath

_PARTS = ("model", "optimizer", "scheduler")
_NAME = re.compile(rf"(.*)\.(?:{'|'.join(_PARTS)})\.pth")


def matches(files: Files) -> bool:
    return any(_NAME.fullmatch(path.name) for path in files.paths)


def read(files: Files, weights: str | Sequence[str] | None) -> SavedRun:
    return torch_save.read(Files([part for path in files.paths for part in _parts(path)]), weights)


def _parts(path: AnyPath) -> list[AnyPath]:
    if not (match := _NAME.fullmatch(path.name)) or not path.exists():
        return [path]
    return [file for part in _PARTS if (file := path.parent / f"{match[1]}.{part}.pth").exists()]
