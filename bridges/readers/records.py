"""Reads the bytes of tensors and checks their CRC-32, on one host or on several.

A checksum covers a whole record, but each host of a mesh reads only some blocks of it. So:

1. Each host computes the CRCs of the blocks that it reads.
2. It gets the CRCs of the other blocks from the other hosts.
3. It combines them into the CRC of the whole record.

This checks the bytes of every host, even if each host has its own copy of the file.
"""

import contextlib
import contextvars
import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterator, Mapping

from bridges.readers.limits import AnyPath, FileError, UnreadableError, reading
from bridges.readers.paths import File
from jaxoptim.training.checkpoint.hosts import Hosts

_BLOCK = 2**18
_RUN = 64  # The number of blocks that are read at once, if they are read only for the check.
_TAIL = 2**16
_POLYNOMIAL, _ONE = 0xEDB88320, 1 << 31  # CRC-32 keeps the lowest power of x in the highest bit.


@dataclasses.dataclass
class _Job:
    """What this host has opened and read during a load onto a mesh of several hosts."""

    tails: list[tuple[str, int, int]] = dataclasses.field(default_factory=list)
    records: dict["Record", None] = dataclasses.field(default_factory=dict)


_JOB = contextvars.ContextVar[_Job | None]("job", default=None)


def is_shared() -> bool:
    """Whether `shared_reading` is active, so that a host should read only what it needs."""
    return _JOB.get() is not None


def open_file(path: AnyPath) -> File:
    """Opens a checkpoint file.

    Its last bytes are used to check that all hosts have the same file.
    """
    file = File(path)
    if job := _JOB.get():
        tail = file.read(max(file.size - _TAIL, 0), file.size)
        job.tails.append((str(path), file.size, zlib.crc32(tail)))
    return file


class Record:
    """A range of bytes in a file.

    Args:
        file: The file.
        locate: Finds the first byte. In a bucket that may cost a request, so it is called late.
        size: The number of bytes.
        crc: Their CRC-32, or 0 if none was saved.
        name: Its name, for the error if it fails the check.
    """

    def __init__(
        self, file: File, locate: Callable[[], int], size: int, crc: int = 0, name: str = ""
    ) -> None:
        self.file, self.size, self.key = file, size, f"{size}:{crc}"
        self._locate, self._crc, self._name = locate, crc, name
        self._count = -(-size // _BLOCK)
        self.blocks: dict[int, int] = {}
        self.is_checked = not crc

    @classmethod
    def at(cls, file: File, start: int, size: int) -> "Record":
        """Returns a record for a format that has no checksums."""
        file.check_range(start, start + size)
        return cls(file, lambda: start, size)

    @functools.cached_property
    def _start(self) -> int:
        return self._locate()

    def read(self, start: int, stop: int) -> memoryview:
        """Reads some of the bytes. They are checked now, or at the end of `shared_reading`."""
        if not self._crc or (self.is_checked and self.file.is_local):
            return self.file.read(self._start + start, self._start + stop)
        data = self._read_blocks(start // _BLOCK, -(-stop // _BLOCK))
        if (job := _JOB.get()) and len(self.blocks) < self._count:
            job.records[self] = None
        else:
            self.check()
        return data[start % _BLOCK :][: stop - start]

    def release(self, start: int, stop: int) -> None:
        """Frees the memory that `read` has mapped for this range."""
        self.file.release(self._start + start - _BLOCK, self._start + stop + _BLOCK)

    def check(self) -> None:
        """Raises if the bytes do not match their CRC."""
        if not self.is_checked and not self.matches({}):
            raise self._damaged()
        self.is_checked = True

    def matches(self, others: Mapping[int, int]) -> bool:
        """Whether the CRC matches.

        Reads the blocks that neither this host nor `others` have read.
        """
        for first in range(0, self._count, _RUN):
            run = range(first, min(first + _RUN, self._count))
            if missing := [b for b in run if b not in self.blocks and b not in others]:
                self._read_blocks(missing[0], missing[-1] + 1)
                if self._count > 1:  # For a small record, releasing costs more than the check.
                    self.release(first * _BLOCK, min(run.stop * _BLOCK, self.size))
        blocks = {**others, **self.blocks}
        crc = blocks.get(0, 0)
        for block in range(1, self._count):
            crc = _multiply(crc, _shift(min(_BLOCK, self.size - block * _BLOCK))) ^ blocks[block]
        return crc == self._crc

    def _read_blocks(self, first: int, stop: int) -> memoryview:
        start = self._start
        data = self.file.read(start + first * _BLOCK, start + min(stop * _BLOCK, self.size))
        for block in range(first, stop):
            # Each download is checked, since the object may have been replaced in the meantime.
            if block not in self.blocks or not self.file.is_local:
                crc = zlib.crc32(data[(block - first) * _BLOCK :][:_BLOCK])
                if self.blocks.setdefault(block, crc) != crc:
                    raise self._damaged()
        return data

    def _damaged(self) -> UnreadableError:
        return UnreadableError(
            f"is damaged: its record {self._name!r} has changed since it was saved. Copy it "
            "again. If you edited it in place, load and save it in torch."
        )


@contextlib.contextmanager
def shared_reading(spans_hosts: bool) -> Iterator[None]:
    """Lets each host read only its part of a checkpoint. An error on one host is raised on all."""
    if not spans_hosts:
        yield
        return
    hosts, job = Hosts(), _Job()
    with hosts.together():
        token = _JOB.set(job)
        try:
            yield
        finally:
            _JOB.reset(token)
        tails = hosts.share([tail[1:] for tail in job.tails])
        if any(each != tails[0] for each in tails):
            raise FileError(
                f"The hosts have different files for the checkpoint of {job.tails[0][0]}. Give "
                "each a copy of the same one."
            )
        others: dict[str, dict[int, int]] = {}
        for table in hosts.share([(r.key, list(r.blocks.items())) for r in job.records]):
            for key, blocks in table:
                others.setdefault(key, {}).update(blocks)
        for record in job.records:
            with reading(record.file.path):
                if not record.is_checked and not record.matches(others[record.key]):
                    record.check()  # Use only this host's bytes, to see if its copy is damaged.


def _multiply(a: int, b: int) -> int:
    """Multiplies two polynomials, modulo the polynomial of CRC-32."""
    product = 0
    for power in range(32):
        if a & (_ONE >> power):
            product ^= b
        b = (b >> 1) ^ _POLYNOMIAL if b & 1 else b >> 1
    return product


@functools.lru_cache(1024)
def _shift(size: int) -> int:
    """Returns the factor by which `size` further bytes multiply the CRC of the earlier bytes."""
    zeros = bytes(size)
    return zlib.crc32(zeros, _ONE) ^ zlib.crc32(zeros)
