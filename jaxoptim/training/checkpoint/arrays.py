"""A checkpoint's arrays as Orbax stores them: a tree `{section: {quoted name: array}}`."""

import urllib.parse
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.sharding import Sharding

from jaxoptim.training.checkpoint.leaves import Record, Sections

_MOST_PARTS = 16  # Orbax parses all of its metadata again for each part.
_SMALLEST_PART = 2**25


def orbax_tree(sections: Sections) -> dict[str, Any]:
    """`sections` with names that Orbax can use in a path."""
    return {
        section: {_quoted(name): value for name, value in named.items()}
        for section, named in sections.items()
        if named
    }


def read_leaves(path: epath.Path, records: Sections, shardings: Sections) -> Sections:
    """The leaves of `records`. Those with a sharding go to their devices a shard at a time."""
    leaves: dict[str, dict[str, Any]] = {section: {} for section in records}
    for section, name, data in stored_data(path, records, shardings):
        leaves[section][name] = records[section][name].unpack(data, shardings[section].get(name))
    return leaves


def stored_data(
    path: epath.Path, records: Sections, shardings: Sections
) -> Iterator[tuple[str, str, Any]]:
    """Each leaf's section, name and array as it was stored. They are read a part at a time."""
    for part in _parts(records):
        stored = _read_arrays(path, part, shardings)
        for section, named in part.items():
            for name, record in named.items():
                is_inline = record.hex is not None
                data = record.inline_value() if is_inline else stored[section].pop(_quoted(name))
                _check_stored(name, record, data)
                yield section, name, data


def check_opens(path: epath.Path, records: Sections) -> None:
    """Raises unless Orbax finds each array of `records`, with its shape and dtype."""
    import orbax.checkpoint as ocp

    found = ocp.PyTreeCheckpointHandler().metadata(path)
    for section, named in records.items():
        for name, record in named.items():
            if record.hex is None:
                _check_stored(name, record, found[section][_quoted(name)])


def _check_stored(name: str, record: Record, stored: Any) -> None:
    if (tuple(stored.shape), stored.dtype.name) != (record.shape, record.dtype):
        raise ValueError(f"{name!r} is stored as {stored.dtype}{list(stored.shape)}")


def _parts(records: Sections) -> Iterator[Sections]:
    """Splits `records` into parts, because a read needs two copies of its arrays on the host."""
    total = sum(record.nbytes for named in records.values() for record in named.values())
    part: dict[str, dict[str, Record]] = {}
    size = 0
    for section, named in records.items():
        for name, record in named.items():
            if size >= max(total / _MOST_PARTS, _SMALLEST_PART):
                yield part
                part, size = {}, 0
            part.setdefault(section, {})[name] = record
            size += record.nbytes
    yield part


def _read_arrays(path: epath.Path, records: Sections, shardings: Sections) -> Any:
    import orbax.checkpoint as ocp

    def destination(record: Record, sharding: Sharding | None) -> Any:
        if sharding is None or not record.fits_jax:
            return ocp.RestoreArgs(restore_type=np.ndarray)
        return ocp.ArrayRestoreArgs(sharding=sharding, global_shape=record.shape)

    wanted = orbax_tree(
        {
            section: {
                name: destination(record, shardings[section].get(name))
                for name, record in named.items()
                if record.hex is None
            }
            for section, named in records.items()
        }
    )
    if not wanted:
        return {}
    item = jax.tree.map(lambda _: 0, wanted)
    arguments = ocp.args.PyTreeRestore(item, restore_args=wanted, partial_restore=True)
    # A Checkpointer would add a barrier, where the others would wait for a process that failed.
    return ocp.PyTreeCheckpointHandler().restore(path, args=arguments)


def _quoted(name: str) -> str:
    """Only the empty name becomes a bare "%"."""
    return urllib.parse.quote(name, safe=":", errors="surrogatepass") or "%"
