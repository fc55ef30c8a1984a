"""Fills a stacked or joined leaf on its devices, one tensor at a time."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from bridges.description.tensors import Array, Box, Shape, as_tensor, box_of, to_jax, within
from bridges.layouts.leaf_mapping import Destination
from jaxoptim.core import compat
from jaxoptim.core.views import Index, as_slices


def fill(tensors: Sequence[tuple[Destination, Any]], shape: Shape, dtype: Any) -> jax.Array:
    """Builds the leaf that has each tensor at its destination, and zeros elsewhere.

    Each device's shard is written in place. So the host holds one tensor at a time, a device holds
    only its shard and its part of that tensor, and nothing is sent between devices.
    """
    first, tensor = tensors[0]
    if not first.index:
        return first.move(tensor, dtype)
    sharding, dtype = first.sharding, jax.dtypes.canonicalize_dtype(dtype)
    indices = {None: None} if sharding is None else sharding.addressable_devices_indices_map(shape)
    boxes = {device: box_of(index, shape) for device, index in indices.items()}
    with compat.without_mesh():
        shards = {d: jnp.zeros(tuple(map(len, box)), dtype, device=d) for d, box in boxes.items()}
        for destination, tensor in tensors:
            overlaps = {
                d: own for d, box in boxes.items() if all(own := _overlap(destination.index, box))
            }
            blocks = _read(destination, tensor, list(overlaps.values()), dtype)
            for (device, overlap), block in zip(overlaps.items(), blocks, strict=True):
                start = [at.start for at in within(overlap, boxes[device])]
                piece = to_jax(
                    block, dtype, _on(device), tuple(map(len, overlap)), destination.name
                )
                shards[device] = _write(shards[device], piece, start).block_until_ready()
        if sharding is None:
            return shards[None]
        arrays = [jax.device_put(x, _on(d, sharding.memory_kind)) for d, x in shards.items()]
        return jax.make_array_from_single_device_arrays(shape, sharding, arrays)


@functools.partial(jax.jit, donate_argnums=0)
def _write(shard: jax.Array, piece: jax.Array, start: Sequence[int]) -> jax.Array:
    return jax.lax.dynamic_update_slice(shard, piece, start)


def _on(device: Any, memory_kind: str | None = None) -> Sharding | None:
    if device is None:
        return None
    return compat.single_device_sharding(device, memory_kind=memory_kind)


def _overlap(index: Index, box: Box) -> Box:
    """Returns the intersection of an index and a box.

    It has an empty range if they are disjoint.
    """
    spans = (at if isinstance(at, range) else range(at, at + 1) for at in index)
    pairs = zip(spans, box, strict=True)
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)


def _read(
    destination: Destination, tensor: Any, overlaps: Sequence[Box], dtype: Any
) -> list[Array]:
    """Reads the tensor's entries for these boxes of the leaf, without the axes of the stacks."""
    kept = [(axis, at.start) for axis, at in enumerate(destination.index) if isinstance(at, range)]
    boxes = [
        tuple(range(box[axis].start - start, box[axis].stop - start) for axis, start in kept)
        for box in overlaps
    ]
    if destination.reads_shards:
        return destination.shard_reader(as_tensor(tensor)).read(boxes, dtype) if boxes else []
    arranged = destination.arrange(as_tensor(tensor).read()).reshape(destination.shape)
    return [np.asarray(arranged[as_slices(box)]) for box in boxes]
