"""Reads one file, whose format is detected from its first bytes."""

from typing import Any

from bridges.readers.limits import AnyPath, UnreadableError, member, read_json, reading
from bridges.readers.records import open_file
from bridges.readers.safetensors_files import read_safetensors
from bridges.readers.torch_files import LEGACY_MAGICS, ZIP_MAGIC, Document, read_legacy, read_zip
from jaxoptim.core.errors import listing

_FOREIGN = {
    b"version https://git-lfs": "is a Git LFS pointer. Fetch the real file with `git lfs pull`.",
    b"\x1f\x8b": "is compressed with gzip. Unpack it first.",
    b"\x89HDF": "is an HDF5 file. Convert it to a state dict, and save that with torch.save.",
    b"\x93NUMPY": "is a NumPy array, not a checkpoint. Pass the file that torch.save wrote.",
    b"GGUF": "is a GGUF file, which holds no training state. Pass the training checkpoint.",
    b"\x80": "is a plain pickle, which torch.save did not write. Save it again with torch.save.",
}


def read_file(path: AnyPath) -> Document:
    """Reads a `torch.save` file, a safetensors file, or an index of shards in either format."""
    if path.name.endswith(".index.json"):
        return _read_shards(path)
    with reading(path):
        file = open_file(path)
        head = bytes(file.read(0, min(file.size, 32)))
        if head.startswith(ZIP_MAGIC):
            return read_zip(file, 0, file.size)
        if any(magic in head for magic in LEGACY_MAGICS):
            return read_legacy(file)
        if head[8:9] == b"{" and head[5:8] == bytes(3):
            return read_safetensors(file)
        if len(head) < 32:
            raise UnreadableError(
                f"is truncated or is not a checkpoint: it has only {len(head)} bytes."
            )
        for magic, complaint in _FOREIGN.items():
            if head.startswith(magic):
                raise UnreadableError(complaint)
        raise UnreadableError(
            f"is neither a torch.save nor a safetensors file: it starts with {head[:16]!r}. Pass "
            "the checkpoint that training wrote."
        )


def _read_shards(index: AnyPath) -> Document:
    with reading(index):
        homes = read_json(index)["weight_map"]
        paths = {name: member(index.parent, name) for name in homes.values()}
        if any(name.endswith(".index.json") for name in paths):
            raise UnreadableError("lists another index as a shard.")
        shards = {name: read_file(path) for name, path in paths.items()}
        if lost := [name for name, home in homes.items() if name not in shards[home].content]:
            raise UnreadableError(
                f"lists {listing(lost)}, which the shards lack. They are from different saves."
            )
        tensors: dict[str, Any] = {
            name: shards[homes[name]].content[name] for name in sorted(homes)
        }
        return Document(tensors, f"sharded {next(iter(shards.values())).format}", ordered=False)
