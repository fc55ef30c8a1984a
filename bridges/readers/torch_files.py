"""Reads what `torch.save` writes: a zip archive, or before torch 1.6 a row of pickles."""

import io
import mmap
import struct
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from bridges.readers.limits import UnreadableError, check_declared
from bridges.readers.pickles import Unpickler
from bridges.readers.storages import TensorUnpickler

ZIP_MAGIC = b"PK\x03\x04"
LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_LOCAL_HEADER = struct.Struct("<26xHH")
_BLOCK = 2**20


class Document(NamedTuple):
    """What a file or folder holds.

    Attributes:
        content: Tensors, containers, numbers, text and placeholders.
        format: The format's name.
        ordered: Whether the keys are in the order in which they were saved.
        unknown: The classes whose objects became placeholders.
    """

    content: Any
    format: str
    ordered: bool = True
    unknown: frozenset[str] = frozenset()


def read_zip(data: memoryview, path: Path, offset: int = 0) -> Document:
    """The content of the archive at `offset` in a file. Tensors share the memory of `data`."""
    try:
        archive = zipfile.ZipFile(_Window(data))
    except zipfile.BadZipFile:
        raise UnreadableError(
            "is truncated: it starts as a torch.save archive, but the index at its end is missing. "
            "Copy it again, or use an earlier checkpoint."
        ) from None
    members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if "data.pkl" not in members:
        raise UnreadableError("is a zip archive that torch.save did not write. Unpack it first.")
    if "constants.pkl" in members:
        raise UnreadableError("is a TorchScript program. Save its state_dict() with torch.save.")
    check_declared(sum(info.file_size for info in members.values()), len(data))
    records: dict[str, memoryview] = {}

    def record(name: str) -> memoryview:
        if name not in members:
            raise ValueError(f"the archive lacks its record {name!r}")
        if name not in records:
            records[name] = _record(archive, members[name], data, path, offset)
        return records[name]

    if "byteorder" in members and bytes(record("byteorder")) != b"little":
        raise UnreadableError("was saved on a big-endian machine. Load and save it in torch here.")
    unpickler = TensorUnpickler(lambda key: record(f"data/{key}"), len(data))
    content = unpickler.load(io.BytesIO(record("data.pkl")))
    return Document(content, "torch.save", unknown=frozenset(unpickler.unknown))


def _record(
    archive: zipfile.ZipFile, info: zipfile.ZipInfo, data: memoryview, path: Path, offset: int
) -> memoryview:
    if info.compress_type != zipfile.ZIP_STORED:  # Someone has packed the archive again.
        with archive.open(info) as stream:
            return memoryview(bytearray(stream.read(info.file_size)))
    lengths = _LOCAL_HEADER.unpack_from(data, info.header_offset)
    start = info.header_offset + _LOCAL_HEADER.size + sum(lengths)
    # torch writes 0 if it is told to compute no checksums. It checks none itself.
    if info.CRC and _checksum(path, offset + start, info.file_size) != info.CRC:
        raise UnreadableError(
            f"is damaged: its record {info.filename!r} has changed since it was saved. Copy it "
            "again. If you edited it in place, load and save it in torch."
        )
    return data[start : start + info.file_size]


def _checksum(path: Path, start: int, size: int) -> int:
    """It reads the file, since a pass over the mapping would bring all of it into memory."""
    crc = 0
    with path.open("rb") as file:
        file.seek(start)
        while block := file.read(min(size, _BLOCK)):
            crc, size = zlib.crc32(block, crc), size - len(block)
    return crc


def read_legacy(file: mmap.mmap) -> Document:
    """The content of an old file, whose tensors share the memory of `file`."""
    _, _, system = (Unpickler().load(file) for _ in range(3))
    if not system["little_endian"]:
        raise UnreadableError("was saved on a big-endian machine. Load and save it in torch here.")
    # The storages follow the pickle, and where each lies depends on the types that it gives them.
    start, survey = file.tell(), TensorUnpickler(None, len(file))
    survey.load(file)
    keys, position, records = Unpickler().load(file), file.tell(), {}
    for key in keys:
        (length,) = struct.unpack_from("<Q", file, position)
        begin, position = position + 8, position + 8 + length * survey.itemsizes[key]
        if position > len(file):
            raise ValueError(f"its tensors need {position:,} bytes, but it has {len(file):,}")
        records[key] = memoryview(file)[begin:position]
    file.seek(start)
    unpickler = TensorUnpickler(records.__getitem__, len(file))
    content = unpickler.load(file)
    return Document(content, "legacy torch.save", unknown=frozenset(unpickler.unknown))


class _Window(io.RawIOBase):
    """Some bytes as a file. `io.BytesIO` would copy them."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, len(self._data))[whence] + offset, 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        part = self._data[self._position : None if size < 0 else self._position + size]
        self._position += len(part)
        return bytes(part)
