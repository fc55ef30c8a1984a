"""Checksums of a checkpoint's files, which Orbax does not keep. The processes divide the work."""

import re
import zlib
from collections.abc import Mapping, Sequence
from concurrent import futures

from etils import epath

from jaxoptim.training.checkpoint.hosts import Hosts
from jaxoptim.training.checkpoint.manifest import Fingerprint, damaged
from jaxoptim.training.checkpoint.paths import in_bucket, sync

_THREADS = 4
_WRITER = re.compile(r"ocdbt\.process_(\d+)/")


def seal(folder: epath.Path, names: Sequence[str]) -> dict[str, Fingerprint]:
    """Flushes the files `names` to the disk, and returns their fingerprints."""
    paths = {folder / name for name in names}
    for path in paths | {path.parent for path in paths}:
        sync(path)
    with futures.ThreadPoolExecutor(_THREADS) as pool:
        return dict(zip(names, pool.map(lambda n: _fingerprint(folder / n), names), strict=True))


def verify(folder: epath.Path, files: Mapping[str, Fingerprint], hosts: Hosts) -> None:
    """Raises if a file in this process's share of `files` is missing or has changed."""

    def check(name: str) -> None:
        try:
            if _fingerprint(folder / name) != files[name]:
                raise damaged(folder, f"{name} has changed since it was saved")
        except FileNotFoundError:
            raise damaged(folder, f"{name} is missing") from None

    with futures.ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(check, _share(list(files), hosts)))


def _share(names: list[str], hosts: Hosts) -> list[str]:
    """The files that this process wrote, or an even share if the job has another size now."""
    writers = [int(match[1]) if (match := _WRITER.match(name)) else 0 for name in names]
    if set(writers) != set(range(hosts.count)):
        return names[hosts.index :: hosts.count]
    return [name for name, writer in zip(names, writers, strict=True) if writer == hosts.index]


def _fingerprint(path: epath.Path) -> Fingerprint:
    block_size = 2**25 if in_bucket(path) else 2**19  # Each read from a bucket is a request.
    size = crc = 0
    with path.open("rb") as file:
        while block := file.read(block_size):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return size, crc
