"""Reads this host's shards of a leaf, and no more of the torch tensor than they need."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from bridges.description.tensors import Array, Box, Shape, Tensor, box_of, copy_exactly, within

_BAND = 2**23  # The maximum number of bytes of a tensor's rows that are read at once.


@dataclasses.dataclass(frozen=True)
class ShardReader:
    """Reads blocks of the leaf `arrange(tensor).reshape(shape)`.

    Attributes:
        name: The leaf's name.
        tensor: The tensor.
        arrange: A layout that gives a view of its argument.
        shape: The leaf's shape.
        along: For each axis of the tensor, the leaf's axes along which its index changes.
    """

    name: str
    tensor: Tensor
    arrange: Callable[[Array], Array]
    shape: Shape
    along: Sequence[set[int]]

    def place(self, dtype: Any, sharding: jax.sharding.Sharding) -> jax.Array:
        """Builds the leaf on its devices. Nothing is sent between hosts."""
        indices = sharding.addressable_devices_indices_map(self.shape).values()
        boxes = [box_of(index, self.shape) for index in indices]
        shards = dict(zip(boxes, self.read(boxes, dtype), strict=True))
        leaf = jax.make_array_from_callback(
            self.shape, sharding, lambda index: shards[box_of(index, self.shape)], dtype
        )
        return leaf.block_until_ready()

    def read(self, boxes: Sequence[Box], dtype: Any) -> list[Array]:
        """Reads these shards of the leaf."""
        hull = tuple(
            range(min(axis.start for axis in axes), max(axis.stop for axis in axes))
            for axes in zip(*boxes, strict=True)
        )
        # Adjacent shards are read together, because they may be in the same rows of the file.
        adjoin = sum(map(_volume, set(boxes))) == _volume(hull)
        blocks = {box: np.empty(_lengths(box), dtype) for box in ([hull] if adjoin else boxes)}
        for box, block in blocks.items():
            self._fill(block, box)
        return [blocks[hull][within(box, hull)] if adjoin else blocks[box] for box in boxes]

    def _fill(self, block: Array, box: Box) -> None:
        indices = [self._indices(axis, box) for axis in range(self.tensor.ndim)]
        rows, row = indices[0], math.prod(self.tensor.shape[1:]) * self.tensor.dtype.itemsize
        if np.ptp(rows) * row > _BAND:
            axis = int(np.argmax([np.ptp(rows, axis).max() for axis in range(rows.ndim)]))
            middle = len(box[axis]) // 2
            for half in (box[axis][:middle], box[axis][middle:]):
                part = (*box[:axis], half, *box[axis + 1 :])
                self._fill(block[within(part, box)], part)
        else:
            entries = self.tensor.read(tuple(slice(i.min(), i.max() + 1) for i in indices))
            copy_exactly(block, entries[tuple(i - i.min() for i in indices)], self.name)

    def _indices(self, axis: int, box: Box) -> Array:
        """Returns the indices of `box` on one axis of the tensor, in a shape that broadcasts."""
        marks = np.indices(self.tensor.shape, sparse=True)[axis]
        arranged = self.arrange(np.broadcast_to(marks, self.tensor.shape))
        grid = [own if index in self.along[axis] else own[:1] for index, own in enumerate(box)]
        return np.asarray(arranged.flat[np.ravel_multi_index(np.ix_(*grid), self.shape)])


def _lengths(box: Box) -> Shape:
    return tuple(map(len, box))


def _volume(box: Box) -> int:
    return math.prod(_lengths(box))
