"""Reads what `torch.save` writes: a zip archive, or a sequence of pickles before torch 1.6."""

import functools
import io
import struct
import zipfile
from typing import Any, NamedTuple

from bridges.readers.limits import DamageError, UnreadableError, check_declared
from bridges.readers.paths import File
from bridges.readers.pickles import Unpickler
from bridges.readers.records import Record, is_shared
from bridges.readers.storages import TensorUnpickler

ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_NUMBER = 0x1950A86A20F9469CFC6C
LEGACY_MAGICS = (_LEGACY_NUMBER.to_bytes(10, "little"), b"L%d" % _LEGACY_NUMBER)
_LOCAL_HEADER = struct.Struct("<26xHH")
_BIG_ENDIAN = "was saved on a big-endian machine. Load and save it in torch here."


class Document(NamedTuple):
    """The contents of a file or folder.

    Attributes:
        content: Tensors, containers, numbers, text and placeholders. A tensor of one element is a
            torch tensor, and any other is a `Tensor`.
        format: The format's name.
        ordered: Whether the keys are in the order in which they were saved.
        unknown: The classes whose objects became placeholders.
        loses_ties: Whether the format stores each use of a tied weight as a separate tensor.
        is_recent: Whether the file shows that torch 2.1 or later wrote it.
    """

    content: Any
    format: str
    ordered: bool = True
    unknown: frozenset[str] = frozenset()
    loses_ties: bool = False
    is_recent: bool = False


def read_zip(file: File, start: int, stop: int) -> Document:
    """Reads the archive that fills this range of a file."""
    try:
        archive = zipfile.ZipFile(_Window(file, start, stop))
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
    check_declared(sum(info.file_size for info in members.values()), stop - start)

    @functools.cache
    def record(name: str) -> Record:
        if name not in members:
            raise DamageError(f"the archive lacks its record {name!r}")
        return _record(archive, members[name], file, start)

    def content_of(name: str) -> bytes:
        record(name).check()
        return bytes(record(name).read(0, record(name).size))

    if "byteorder" in members and content_of("byteorder") != b"little":
        raise UnreadableError(_BIG_ENDIAN)
    unpickler = TensorUnpickler(lambda key: record(f"data/{key}"), stop - start)
    content = unpickler.load(io.BytesIO(content_of("data.pkl")))
    file.release(start, stop)
    unknown = frozenset(unpickler.unknown)
    return Document(content, "torch.save", unknown=unknown, is_recent="byteorder" in members)


def _record(archive: zipfile.ZipFile, info: zipfile.ZipInfo, file: File, start: int) -> Record:
    if info.compress_type != zipfile.ZIP_STORED:  # The archive was repacked with compression.
        with archive.open(info) as stream:
            unpacked = File(file.path, stream.read(info.file_size))
        return Record.at(unpacked, 0, unpacked.size)
    header = start + info.header_offset

    def locate() -> int:
        end = header + _LOCAL_HEADER.size
        return end + int(sum(_LOCAL_HEADER.unpack(file.read(header, end))))

    # torch writes the CRC 0 if checksums are turned off. torch itself never checks them.
    record = Record(file, locate, info.file_size, info.CRC, info.filename)
    if file.is_local and not is_shared():  # Otherwise it is checked when it is read.
        record.check()
    return record


def read_legacy(file: File) -> Document:
    """Reads a file in the format before torch 1.6."""
    stream = _Window(file, 0, file.size)
    _, _, system = (Unpickler().load(stream) for _ in range(3))
    if not system["little_endian"]:
        raise UnreadableError(_BIG_ENDIAN)
    # The storages follow the pickle, and their offsets depend on the dtypes in it. So read it
    # twice.
    start, survey = stream.tell(), TensorUnpickler(None, file.size)
    survey.load(stream)
    keys, position, records = Unpickler().load(stream), stream.tell(), {}
    for key in keys:
        size = int.from_bytes(file.read(position, position + 8), "little") * survey.itemsizes[key]
        records[key] = Record.at(file, position + 8, size)
        position += 8 + size
    stream.seek(start)
    unpickler = TensorUnpickler(records.__getitem__, file.size)
    content = unpickler.load(stream)
    return Document(content, "legacy torch.save", unknown=frozenset(unpickler.unknown))


class _Window(io.RawIOBase):
    """A range of a file as a stream."""

    def __init__(self, file: File, start: int, stop: int) -> None:
        self._file, self._range, self._position = file, range(start, stop), 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, len(self._range))[whence] + offset, 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        part = self._range[self._position : None if size < 0 else self._position + size]
        self._position += len(part)
        return bytes(self._file.read(part.start, part.stop))
