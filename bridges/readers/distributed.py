"""Reads a `torch.distributed.checkpoint` folder without torch's process groups.

torch's own reader runs the pickle in `.metadata`, so it cannot be used here.
"""

import functools
import io
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from bridges.description.tensors import (
    Array,
    Box,
    Index,
    Shape,
    Tensor,
    as_tensor,
    box_of,
    is_tensor,
    within,
)
from bridges.readers.limits import NESTING, AnyPath, DamageError, UnreadableError, member, reading
from bridges.readers.pickles import Unpickler
from bridges.readers.placeholders import fields
from bridges.readers.records import is_shared, open_file
from bridges.readers.torch_files import ZIP_MAGIC, Document, read_zip

METADATA = ".metadata"
FORMAT = "torch.distributed.checkpoint"
_RANK_METADATA = re.compile(r"__(\d+)\.metadata")

Chunks = dict[Box, Callable[[], Any]]
"""Maps the box of each chunk of a tensor to a function that opens the chunk."""


def is_distributed(folder: AnyPath) -> bool:
    """Whether the folder is a distributed checkpoint, complete or not."""
    with reading(folder):
        names = [entry.name for entry in folder.iterdir()] if folder.is_dir() else []
    return any(n == METADATA or n.endswith(".distcp") or _RANK_METADATA.fullmatch(n) for n in names)


def read_distributed(folder: AnyPath) -> Document:
    """Reads the saved state dict. Each sharded tensor is a lazy view of its chunks."""
    archives, paths, indexes = _Archives(folder), dict[str, Any](), _indexes(folder)
    shapes: dict[str, Shape | None] = {}
    chunks: dict[str, Chunks] = {}
    for index in indexes:
        with reading(index):
            file = open_file(index)
            metadata = fields(Unpickler().load(io.BytesIO(file.read(0, file.size))))
            if "state_dict_metadata" not in metadata:
                raise UnreadableError(f"is not the index that {FORMAT} writes.")
            paths |= metadata.get("planner_data") or {}
            locations = {
                (fields(item)["fqn"], _sizes(fields(item).get("offset") or ())): fields(location)
                for item, location in metadata["storage_data"].items()
            }
            for key, entry in metadata["state_dict_metadata"].items():
                shapes[key] = _sizes(fields(entry)["size"]) if "size" in fields(entry) else None
                for box in _boxes(fields(entry)):  # Several ranks may have saved the same chunk.
                    opener = archives.opener(locations[key, tuple(axis.start for axis in box)])
                    chunks.setdefault(key, {}).setdefault(box, opener)
    with reading(indexes[0]):
        content: dict[Any, Any] = {}
        # Only the planner's table keeps the order of the state dict.
        for key in {**paths, **shapes}:
            if key in shapes:
                value = _joined(key, shapes[key], chunks.get(key, {}), indexes[0])
                _insert(content, paths.get(key, (key,)), value)
        unknown = frozenset(archives.unknown)
        return Document(_with_lists(content), FORMAT, bool(paths), unknown, loses_ties=True)


def _indexes(folder: AnyPath) -> list[AnyPath]:
    """Returns the index file, or one for each rank if the save had `use_collectives=False`."""
    with reading(folder):
        names = [entry.name for entry in folder.iterdir()]
    ranks = [int(match[1]) for match in map(_RANK_METADATA.fullmatch, names) if match]
    if METADATA in names or not ranks:
        return [folder / METADATA]
    # A rank that wrote data but no index did not finish. Opening its index reports that.
    ranks += [int(match[1]) for name in names if (match := re.match(r"__(\d+)_\d+\.distcp", name))]
    return [folder / f"__{rank}{METADATA}" for rank in range(len(set(ranks)))]


def _boxes(entry: Mapping[str, Any]) -> list[Box]:
    if "chunks" not in entry:
        return [()]
    pairs = [zip(fields(c)["offsets"], fields(c)["sizes"], strict=True) for c in entry["chunks"]]
    return [tuple(range(start, start + length) for start, length in axes) for axes in pairs]


class _Archives:
    """The `torch.save` archives that are stored one after another in the files of the ranks."""

    def __init__(self, folder: AnyPath) -> None:
        self._folder, self._open, self.unknown = folder, functools.cache(open_file), set[str]()

    def opener(self, location: Mapping[str, Any]) -> Callable[[], Any]:
        """Returns a function that reads one archive, so that a host opens only those it needs."""
        path = member(self._folder, location["relative_path"])
        start, stop = location["offset"], location["offset"] + location["length"]
        with reading(path):
            file = self._open(path)
            file.check_range(start, stop)

        @functools.cache
        def content() -> Any:
            with reading(path):
                if (
                    location.get("transform_descriptors")
                    or file.read(start, start + 4) != ZIP_MAGIC
                ):
                    raise UnreadableError(
                        "is compressed or not in torch.save's format. Save it again with the "
                        "defaults of FileSystemWriter."
                    )
                document = read_zip(file, start, stop)
            self.unknown |= document.unknown
            return document.content

        if file.is_local and not is_shared():
            content()  # Check it now, like any other local file.
        return content


def _joined(key: str, shape: Shape | None, chunks: Chunks, index_path: AnyPath) -> Any:
    """Assembles a value from its chunks."""
    if shape is None:
        return chunks[()]()
    chunks = {box: chunk for box, chunk in chunks.items() if all(box)} or chunks
    if sum(math.prod(map(len, box)) for box in chunks) != math.prod(shape):
        raise UnreadableError(
            f"declares the shape {shape} for {key!r}, which its shards do not fill. Save again "
            "with all ranks."
        )
    first = next(iter(chunks.values()))()
    if len(chunks) == 1 or not is_tensor(first):
        return first
    dtype = as_tensor(first).dtype

    def read(index: Index = ...) -> Array:
        wanted = box_of(index, shape)
        block = np.empty([len(axis) for axis in wanted], dtype)
        with reading(index_path):
            for box, chunk in chunks.items():
                pairs = zip(box, wanted, strict=True)
                common = [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs]
                if all(common):
                    tensor = as_tensor(chunk())
                    if tensor.shape != tuple(map(len, box)):
                        raise DamageError(f"a chunk of {key!r} has another shape than it declares")
                    block[within(common, wanted)] = tensor.read(within(common, box))
        return block

    return Tensor(shape, dtype, read)


def _sizes(values: Sequence[Any]) -> Shape:
    return tuple(map(int, values))


def _insert(content: dict[Any, Any], path: Sequence[Any], value: Any) -> None:
    if len(path) > NESTING or not all(isinstance(key, str | int) for key in path):
        raise UnreadableError(f"nests containers deeper than the limit of {NESTING} levels.")
    for key in path[:-1]:
        content = content.setdefault(key, _Branch())
    content[path[-1]] = value


class _Branch(dict[Any, Any]):
    """A container that was flattened. A dict has string keys, and a list has integer keys."""


def _with_lists(node: dict[Any, Any]) -> Any:
    node = {key: _with_lists(v) if isinstance(v, _Branch) else v for key, v in node.items()}
    is_list = node and all(isinstance(key, int) for key in node)
    return [node[index] for index in sorted(node)] if is_list else node
