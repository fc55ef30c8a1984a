"""Reads a `torch.distributed.checkpoint` folder in one process, however many wrote it.

torch's own reader runs the pickle in `.metadata`, so it is of no use here.
"""

import functools
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from bridges.readers.limits import NESTING, UnreadableError, map_file, member, reading
from bridges.readers.pickles import Unpickler
from bridges.readers.placeholders import fields
from bridges.readers.torch_files import ZIP_MAGIC, Document, read_zip

METADATA = ".metadata"
FORMAT = "torch.distributed.checkpoint"


def read_distributed(folder: Path) -> Document:
    """The state dict that was saved, with each sharded tensor whole."""
    with reading(folder / METADATA):
        metadata = fields(Unpickler().load(map_file(folder / METADATA)))
        if "state_dict_metadata" not in metadata:
            raise UnreadableError(f"is not the index that {FORMAT} writes.")
        pieces = _Pieces(folder, metadata["storage_data"])
        entries, paths = metadata["state_dict_metadata"], metadata.get("planner_data") or {}
        content: dict[Any, Any] = {}
        # Only the planner's table keeps the order of the state dict.
        for key in {**paths, **entries}:
            if key in entries:
                _insert(content, paths.get(key, (key,)), pieces.value(key, fields(entries[key])))
        return Document(_with_lists(content), FORMAT, bool(paths), frozenset(pieces.unknown))


class _Pieces:
    """The `torch.save` archives that lie end to end in the files of the ranks."""

    def __init__(self, folder: Path, places: dict[Any, Any]) -> None:
        self._folder, self.unknown = folder, set[str]()
        self._map = functools.cache(map_file)
        self._places = {
            (fields(index)["fqn"], _sizes(fields(index).get("offset") or ())): fields(place)
            for index, place in places.items()
        }

    def value(self, key: str, entry: dict[str, Any]) -> Any:
        if "chunks" not in entry:
            return self._read(key, ())
        shape, corners = _sizes(entry["size"]), [fields(c)["offsets"] for c in entry["chunks"]]
        chunks = {corner: self._read(key, corner) for corner in map(_sizes, corners)}
        if sum(chunk.numel() for chunk in chunks.values()) != math.prod(shape):
            raise UnreadableError(
                f"declares the shape {shape} for {key!r}, which its shards do not fill. Save again "
                "with all ranks."
            )
        for chunk in chunks.values():
            if chunk.shape == shape:
                return chunk
        whole = _on_disk(shape, next(iter(chunks.values())).dtype)
        for corner, chunk in chunks.items():
            spans = zip(corner, chunk.shape, strict=True)
            whole[tuple(slice(start, start + length) for start, length in spans)] = chunk
        return whole

    def _read(self, key: str, corner: tuple[int, ...]) -> Any:
        place = self._places[key, corner]
        path = member(self._folder, place["relative_path"])
        with reading(path):
            file, start, end = self._map(path), place["offset"], place["offset"] + place["length"]
            if end > len(file):
                raise ValueError(f"{key!r} ends at byte {end:,}, but the file at {len(file):,}")
            if place.get("transform_descriptors") or file[start : start + 4] != ZIP_MAGIC:
                raise UnreadableError(
                    "is compressed or not in torch.save's format. Save it again with the defaults "
                    "of FileSystemWriter."
                )
            document = read_zip(memoryview(file)[start:end], path, start)
        self.unknown |= document.unknown
        return document.content


def _sizes(values: Sequence[Any]) -> tuple[int, ...]:
    return tuple(map(int, values))


def _on_disk(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """An empty tensor. A large one lives in a nameless file, so that it costs no memory."""
    size = math.prod(shape) * dtype.itemsize
    if size < 2**20:
        return torch.zeros(shape, dtype=dtype)
    with tempfile.NamedTemporaryFile() as file:
        # Real bytes, since a full disk under a sparse file would kill the process.
        for _ in range(0, size, 2**20):
            file.write(bytes(2**20))
        file.flush()
        flat = torch.from_file(file.name, shared=True, size=math.prod(shape), dtype=dtype)
    return flat.reshape(shape)


def _insert(content: dict[Any, Any], path: Sequence[Any], value: Any) -> None:
    if len(path) > NESTING or not all(isinstance(key, str | int) for key in path):
        raise UnreadableError(f"nests containers deeper than the limit of {NESTING} levels.")
    for key in path[:-1]:
        content = content.setdefault(key, _Branch())
    content[path[-1]] = value


class _Branch(dict[Any, Any]):
    """A container that was flattened. Its keys are text if it was a dict, and numbers if a list."""


def _with_lists(node: dict[Any, Any]) -> Any:
    node = {key: _with_lists(v) if isinstance(v, _Branch) else v for key, v in node.items()}
    is_list = node and all(isinstance(key, int) for key in node)
    return [node[index] for index in sorted(node)] if is_list else node
