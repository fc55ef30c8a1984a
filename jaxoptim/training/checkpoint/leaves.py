"""Leaves to the disk and back, bit for bit: a record in the manifest, and an Orbax array."""

import math
import urllib.parse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, Sharding

from jaxoptim.core.errors import MigrationError, TreeError

_MOST_PARTS = 16  # Orbax parses all of its metadata for each.
_SMALLEST_PART = 2**25

Record: TypeAlias = dict[str, Any]
Sections: TypeAlias = Mapping[str, Mapping[str, Any]]
"""`{section: {name: ...}}`, for the sections params, buffers and opt_state."""


def pack(name: str, leaf: Any, inline_scalar: bool) -> tuple[Record, Any]:
    """The leaf's record, and its array for Orbax, or None if the record holds the bytes too."""
    record: Record = {}
    if isinstance(leaf, jax.core.Tracer):
        raise TreeError(f"{name!r} is being traced. Save outside jax.jit.")
    if isinstance(leaf, jax.Array):
        if leaf.is_deleted():
            raise TreeError(
                f"{name!r} was donated to a step, so this Run is used up. Save the state that the "
                "step returned: see Run.from_nnx and Run.from_train_state."
            )
        if isinstance(leaf.sharding, NamedSharding):
            record["spec"] = list(leaf.sharding.spec)
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            record["prng"], leaf = str(jax.random.key_impl(leaf)), jax.random.key_data(leaf)
        record["origin"] = "weak" if jax.typeof(leaf).weak_type else "jax"
        if jax.process_count() > 1 and leaf.is_fully_addressable:  # Orbax takes only global ones.
            leaf = np.asarray(leaf)
    else:
        record["origin"] = "numpy" if isinstance(leaf, np.ndarray | np.generic) else "python"
        original, leaf = leaf, np.asarray(leaf)
        if not (leaf.dtype == bool or jnp.issubdtype(leaf.dtype, jnp.number)):
            raise TreeError(f"{name!r} is {original!r:.60}. Only arrays and numbers can be saved.")
        leaf = leaf.astype(leaf.dtype.newbyteorder("="), copy=False)
    record |= {"dtype": leaf.dtype.name, "shape": list(leaf.shape)}
    if leaf.size == 0:  # Orbax refuses these.
        return record | {"hex": ""}, None
    if leaf.ndim == 0 and (inline_scalar or record["origin"] in ("python", "weak")):
        return record | {"hex": np.asarray(leaf).tobytes().hex()}, None
    return record, leaf


def write_arrays(path: Path, arrays: Sections) -> None:
    """Writes an Orbax checkpoint that holds `{section: {quoted name: array}}`."""
    import orbax.checkpoint as ocp

    tree = _for_orbax(arrays)
    if not tree:
        path.mkdir(exist_ok=True)
        return
    largest = max(array.nbytes for array in jax.tree.leaves(tree))
    in_flight = largest // 10**9 + 1
    handlers = ocp.type_handlers
    # Compression and Orbax's defensive copy would each hold the whole run a second time.
    handler = ocp.PyTreeCheckpointHandler(
        use_compression=False,
        save_concurrent_gb=in_flight,
        save_device_host_concurrent_gb=in_flight,
        type_handler_registry=handlers.create_type_handler_registry(
            (np.ndarray, handlers.NumpyHandler(deepcopy_host_arrays=False)),
            (jax.Array, handlers.ArrayHandler()),
        ),
    )
    with ocp.Checkpointer(handler) as checkpointer:
        checkpointer.save(path, args=ocp.args.PyTreeSave(tree))


def abstract(record: Record) -> jax.ShapeDtypeStruct:
    """The shape and dtype of the leaf that `record` describes."""
    data = jax.ShapeDtypeStruct(record["shape"], jnp.dtype(record["dtype"]))
    return jax.eval_shape(lambda x: _wrap(record, x), data) if "prng" in record else data


def check_record(name: str, record: Record) -> None:
    """Raises what a parser would, unless `pack` could have written `record`."""
    sizes = record["shape"]
    if not isinstance(sizes, list) or any(type(n) is not int or not 0 <= n < 2**63 for n in sizes):
        raise ValueError(f"{name!r} has the shape {sizes!r}")
    dtype = record["dtype"]  # NumPy would parse anything but a name as Python.
    if not (
        dtype.isidentifier() and (dtype == "bool" or jnp.issubdtype(jnp.dtype(dtype), jnp.number))
    ):
        raise ValueError(f"{name!r} has the dtype {dtype}")
    if record["origin"] not in ("jax", "weak", "numpy", "python"):
        raise ValueError(f"{name!r} has the origin {record['origin']!r}")
    abstract(record)
    if record["origin"] == "python" or record.get("clock"):
        inline_value(record).reshape(())
    elif "hex" in record:
        inline_value(record)


def check_width(records: Sections, folder: Path) -> None:
    """Raises if JAX would narrow an array that was saved under `jax_enable_x64`."""
    for section in records.values():
        for name, record in section.items():
            if record["origin"] in ("jax", "weak") and not _fits_jax(record):
                raise MigrationError(
                    f"{name!r} in {folder} is {record['dtype']}, which JAX would round. Call "
                    "jax.config.update('jax_enable_x64', True) before you restore."
                )


def inline_value(record: Record) -> np.ndarray[Any, Any]:
    """The array of a record that holds its own bytes."""
    data = bytes.fromhex(record["hex"])
    return np.frombuffer(data, jnp.dtype(record["dtype"])).reshape(record["shape"])


def read_leaves(path: Path, records: Sections, shardings: Sections) -> dict[str, dict[str, Any]]:
    """The leaves of `records`. Those with a sharding go to their devices a shard at a time."""
    leaves: dict[str, dict[str, Any]] = {section: {} for section in records}
    for section, name, data in stored_data(path, records, shardings):
        leaves[section][name] = unpack(records[section][name], data, shardings[section].get(name))
    return leaves


def stored_data(
    path: Path, records: Sections, shardings: Sections
) -> Iterator[tuple[str, str, Any]]:
    """Each leaf's section, name and array as it was stored. They are read a part at a time."""
    for part in _parts(records):
        stored = _read_arrays(path, part, shardings)
        for section, named in part.items():
            for name, record in named.items():
                inline = "hex" in record
                data = inline_value(record) if inline else stored[section].pop(_quoted(name))
                if (list(data.shape), data.dtype.name) != (list(record["shape"]), record["dtype"]):
                    raise ValueError(f"{name!r} is stored as {data.dtype}{list(data.shape)}")
                yield section, name, data


def _parts(records: Sections) -> Iterator[Sections]:
    """`records` in parts, as the host holds what is read at once twice over."""
    total = sum(_nbytes(record) for named in records.values() for record in named.values())
    part: dict[str, dict[str, Record]] = {}
    size = 0
    for section, named in records.items():
        for name, record in named.items():
            if size >= max(total / _MOST_PARTS, _SMALLEST_PART):
                yield part
                part, size = {}, 0
            part.setdefault(section, {})[name] = record
            size += _nbytes(record)
    yield part


def _nbytes(record: Record) -> int:
    return math.prod(record["shape"]) * jnp.dtype(record["dtype"]).itemsize


def _read_arrays(path: Path, records: Sections, shardings: Sections) -> Any:
    import orbax.checkpoint as ocp

    def destination(record: Record, sharding: Sharding | None) -> Any:
        if sharding is None or not _fits_jax(record):
            return ocp.RestoreArgs(restore_type=np.ndarray)
        return ocp.ArrayRestoreArgs(sharding=sharding, global_shape=tuple(record["shape"]))

    wanted = _for_orbax(
        {
            section: {
                name: destination(record, shardings[section].get(name))
                for name, record in named.items()
                if "hex" not in record
            }
            for section, named in records.items()
        }
    )
    if not wanted:
        return {}
    item = jax.tree.map(lambda _: 0, wanted)
    with ocp.PyTreeCheckpointer() as checkpointer:
        arguments = ocp.args.PyTreeRestore(item, restore_args=wanted, partial_restore=True)
        return checkpointer.restore(path, args=arguments)


def unpack(record: Record, data: Any, sharding: Sharding | None) -> Any:
    """The leaf that `pack` took apart. Without a sharding it is committed to no device."""
    if record["origin"] == "python":
        return data.item()
    if not _fits_jax(record):  # It was a NumPy array, and stays one rather than lose bits.
        return data
    if not isinstance(data, jax.Array):
        if record["origin"] == "weak" and data.ndim == 0:
            weak = jnp.asarray(data.item())
            data = weak if weak.dtype == data.dtype else data
        data = jax.device_put(data, sharding, may_alias=False).block_until_ready()
    return _wrap(record, data) if "prng" in record else data


def _wrap(record: Record, data: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(data, impl=record["prng"])


def _fits_jax(record: Record) -> bool:
    dtype = jnp.dtype(record["dtype"])
    return jax.dtypes.canonicalize_dtype(dtype) == dtype


def _for_orbax(sections: Sections) -> dict[str, dict[str, Any]]:
    return {
        section: {_quoted(name): value for name, value in named.items()}
        for section, named in sections.items()
        if named
    }


def _quoted(name: str) -> str:
    """`name` as Orbax may use it in a path. Only the empty name becomes a bare "%"."""
    return urllib.parse.quote(name, safe=":", errors="surrogatepass") or "%"
