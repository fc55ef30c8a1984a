"""Paths on a disk or in a bucket, and the bytes of the files there."""

import functools
import mmap
import os
import re
from pathlib import Path

from etils import epath

from bridges.readers.limits import AnyPath, DamageError, FileError, size_of
from jaxoptim.training.checkpoint.paths import in_bucket, refresh

_PAGE = 2**16  # Small reads within this many bytes share one request to a bucket.


def as_path(path: str | os.PathLike[str]) -> AnyPath:
    """Parses the user's path.

    A local path avoids epath, which treats /gs/x or /s3/x as a bucket.
    """
    text = os.fspath(path)
    url = re.match(r"([a-zA-Z][\w+.-]+)://?", text)  # pathlib keeps only one of the slashes.
    if url is None or (not url[0].endswith("//") and os.path.lexists(url[0])):
        return Path(text).expanduser()
    if url[1] != "gs":
        raise FileError(
            f"{text} is a URL of the scheme {url[1]}://, which is not supported. Pass a local "
            "path or a gs:// path, and copy the checkpoint there first if necessary."
        )
    refresh(remote := epath.Path(f"gs://{text[url.end() :]}"))
    return remote


class File:
    """A file's bytes, read on demand: from a memory map, or from a bucket in ranges.

    Attributes:
        path: Its path.
        size: Its length in bytes.
        is_local: Whether its bytes are mapped, or are those given as `data`.
    """

    def __init__(self, path: AnyPath, data: bytes | None = None) -> None:
        self.path = path
        self._data: bytes | mmap.mmap | None = data
        self.is_local = data is not None or not in_bucket(path)
        self.size = size_of(path) if data is None else len(data)
        if self.is_local and data is None:
            with path.open("rb") as file:  # A writable map would be limited by the memory.
                self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def check_range(self, start: int, stop: int) -> None:
        if not 0 <= start <= stop <= self.size:
            raise DamageError(f"it needs {stop:,} bytes, but has {self.size:,}")

    def read(self, start: int, stop: int) -> memoryview:
        """Returns exactly these bytes. The bytes of a local file are not copied."""
        self.check_range(start, stop)
        if self._data is not None or start == stop:
            return memoryview(b"" if self._data is None else self._data)[start:stop]
        page = start - start % _PAGE
        if stop <= page + _PAGE:
            return _page(self, page)[start - page : stop - page]
        return self._download(start, stop)

    def release(self, start: int, stop: int) -> None:
        """Frees the memory of these mapped bytes. They can still be read again."""
        if isinstance(self._data, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            start = max(start - start % mmap.PAGESIZE, 0)
            self._data.madvise(mmap.MADV_DONTNEED, start, stop - start)

    def _download(self, start: int, stop: int) -> memoryview:
        url = os.fspath(self.path)
        try:  # An open file would read ahead, into the part that another host needs.
            data = epath.backend.fsspec_backend.fs(url).cat_file(url, start=start, end=stop)
        except Exception as error:  # Each client has its own types for a failed request.
            raise OSError(str(error) or repr(error)) from error
        if len(data) != stop - start:
            raise DamageError("it became shorter while it was read")
        return memoryview(data)


@functools.lru_cache(16)
def _page(file: File, start: int) -> memoryview:
    return file._download(start, min(start + _PAGE, file.size))
