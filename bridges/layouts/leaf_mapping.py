"""Converts a torch tensor and its slots to one JAX leaf, and back."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from bridges.description.tensors import Array, Shape, Tensor, as_tensor, to_jax
from bridges.layouts.shards import ShardReader
from jaxoptim.core.errors import MigrationError
from jaxoptim.core.layout import Axes
from jaxoptim.core.views import Index, as_slices, sharding_at


@dataclasses.dataclass(frozen=True)
class Destination:
    """The leaf that receives a torch tensor or a part of it. It may hold other tensors too.

    Attributes:
        name: The leaf's name.
        layout: The name of the conversion.
        source: The shape of the whole tensor in torch.
        shape: The leaf's shape, or the shape of the piece at `index`.
        arrange: Converts an array in torch's layout to the leaf's entries, in the leaf's order.
        torch_axes: The positions of torch's axes in the leaf, or None if the conversion mixes them.
        dtype: The leaf's dtype, if `like=` sets one.
        sharding: The leaf's sharding, if it has one.
        is_buffer: Whether the leaf is among the buffers, not the params.
        index: The tensor's index in a stacked or joined leaf. It is empty for other leaves.
        numbers: Its position in each stack, the outermost first: its layer, then its expert.
    """

    name: str
    layout: str
    source: Shape
    shape: Shape
    arrange: Callable[[Array], Array]
    torch_axes: Axes | None
    dtype: Any = None
    sharding: Any = None
    is_buffer: bool = False
    index: Index = ()
    numbers: tuple[int, ...] = ()

    @property
    def attribute(self) -> str:
        """The leaf's name within its module, such as `kernel`."""
        return self.name.rpartition(".")[2]

    @property
    def axes(self) -> Axes:
        """The axes for a rule that works on rows and columns."""
        return tuple(range(len(self.shape))) if self.torch_axes is None else self.torch_axes

    @property
    def is_part(self) -> bool:
        return math.prod(self.shape) < math.prod(self.source)

    @property
    def reads_shards(self) -> bool:
        """Whether this host reads only its own blocks. A user's function needs the whole tensor."""
        is_local = self.sharding is None or self.sharding.is_fully_addressable
        return not (is_local or self.layout == "custom" or math.prod(self.shape) <= 1)

    def take(self, leaf: Any) -> Array:
        """Returns this destination's entries of a leaf, or of an array with the leaf's shape."""
        return np.asarray(np.asarray(leaf)[as_slices(self.index)])

    def move(self, tensor: Any, dtype: Any = None) -> jax.Array:
        """Converts this destination's part of a weight, or of a slot of the same shape, to JAX."""
        if self.index:
            sharding = sharding_at(self.sharding, self.index)
            return dataclasses.replace(self, index=(), sharding=sharding).move(tensor, dtype)
        tensor = as_tensor(tensor)
        dtype = jax.dtypes.canonicalize_dtype(dtype or self.dtype or tensor.dtype)
        if not self.reads_shards:
            return to_jax(self.arrange(tensor.read()), dtype, self.sharding, self.shape, self.name)
        return self.shard_reader(tensor).place(dtype, self.sharding)

    def shard_reader(self, tensor: Tensor) -> ShardReader:
        """Returns a reader for blocks of this leaf. The layout must be a built-in one."""
        along = [set(np.ravel(own).tolist()) for own in self.axes]
        if self.layout == "flipped" and len(along) > 2:  # A group's inputs depend on the output.
            along[0] |= along[1]
        return ShardReader(self.name, tensor, self.arrange, self.shape, along)

    def move_slot(self, slot: str, state: Mapping[str, Any], template: Any) -> jax.Array:
        """Converts `state[slot]` to a JAX array like `template`. Deletes `template`."""
        shape = tuple(template.shape)
        value = self.slot_tensor(slot, state, shape)
        dtype = template.dtype
        sharding = self.sharding and getattr(template, "sharding", None)
        if isinstance(template, jax.Array):
            template.delete()
        if shape == self.shape:
            return self.move(value, dtype)
        array = value.read()
        if len(shape) == len(self.shape):
            array = _collapse(self._spread(array), shape) * self._share(slot, state)
        return to_jax(array, dtype, sharding, shape, self.name)

    def slot_tensor(self, slot: str, state: Mapping[str, Any], shape: Shape) -> Tensor:
        """Returns `state[slot]`, checked against the `shape` that the slot has in JAX."""
        value = as_tensor(state[slot])
        expected = self.slot_shape(slot, shape)
        if _squeezed(value.shape) != _squeezed(expected):
            raise MigrationError(
                f"The slot {slot!r} of {self.name!r} has shape {value.shape} in torch, but "
                f"{expected} is needed. The optimizer's state belongs to other parameters."
            )
        return value.reshape(expected)

    def slot_shape(self, slot: str, shape: Shape) -> Shape:
        """Returns the torch shape of a slot that has `shape` in JAX.

        Averaged axes have length 1.
        """
        if shape == self.shape:
            return self.source
        if len(shape) != len(self.shape) and (not shape or self.layout == "same"):
            return shape
        if self.torch_axes is None or len(shape) != len(self.shape):
            raise MigrationError(
                f"The slot {slot!r} holds a number for each row or column, but the conversion to "
                f"{self.name!r} mixes them. Give that layer torch's layout in the Flax model."
            )
        averaged = [all(shape[axis] == 1 for axis in np.ravel(own)) for own in self.torch_axes]
        return tuple(1 if gone else n for gone, n in zip(averaged, self.source, strict=True))

    def put_back(self, leaf: Any, whole: Array) -> None:
        """Writes the leaf's entries to their positions in `whole`, which has torch's shape."""
        if self.layout == "custom":
            positions = self.arrange(np.arange(whole.size).reshape(whole.shape))
            whole.reshape(-1)[positions.reshape(-1)] = np.reshape(leaf, -1)
        else:  # The other conversions give views.
            view = self.arrange(whole)
            view[...] = np.reshape(leaf, view.shape)

    def _spread(self, statistic: Array) -> Array:
        return self.arrange(np.broadcast_to(statistic, self.source)).reshape(self.shape)

    def _share(self, slot: str, state: Mapping[str, Any]) -> float:
        """Returns the factor for a statistic that was averaged over all parts of a split tensor.

        A factored second moment is rows × columns / mean(rows), but a part divides by the mean of
        its own rows. The factor corrects this. It is rounded to a power of two, so that it can be
        undone exactly.
        """
        if not self.is_part:
            return 1.0
        tensors = [as_tensor(value) for key, value in state.items() if key != slot]
        others = [
            t.read() for t in tensors if t.ndim == len(self.source) and t.shape != self.source
        ]
        if len(others) != 1 or not (whole := others[0].mean(dtype=np.float64)) > 0:
            return 1.0
        marks = np.arange(others[0].size).reshape(others[0].shape)
        own = others[0].reshape(-1)[np.unique(self._spread(marks))].mean(dtype=np.float64)
        return 2.0 ** round(math.log2(own / whole)) if 0 < own < math.inf else 1.0


def join(destinations: Sequence[Destination], leaves: Sequence[Any]) -> Array:
    """Assembles a tensor in torch's layout from `leaves`, one for each destination."""
    arrays = [
        destination.take(leaf) for destination, leaf in zip(destinations, leaves, strict=True)
    ]
    whole = np.empty(destinations[0].source, arrays[0].dtype)
    for destination, array in zip(destinations, arrays, strict=True):
        destination.put_back(array, whole)
    return whole


def join_slots(
    destinations: Sequence[Destination], states: Sequence[Mapping[str, Any]]
) -> dict[str, Array]:
    """Assembles one weight's slots in torch's layout. This is the inverse of `move_slot`."""
    first, joined, factored = destinations[0], {}, {}
    for slot, value in states[0].items():
        parts = [np.asarray(state[slot]) for state in states]
        if first.index or value.shape == first.shape:
            joined[slot] = join(destinations, parts)
        elif value.ndim == len(first.shape):
            factored[slot] = parts
        else:
            joined[slot] = np.array(parts[0])

    def gather(slot: str, shares: Sequence[float]) -> Array:
        parts = zip(factored[slot], shares, destinations, strict=True)
        return join(destinations, [np.broadcast_to(x / share, p.shape) for x, share, p in parts])

    shapes = {slot: first.slot_shape(slot, parts[0].shape) for slot, parts in factored.items()}
    means = {
        slot: _collapse(gather(slot, [1.0] * len(destinations)), shapes[slot]) for slot in factored
    }
    for slot in factored if first.is_part else ():
        # If the parts still hold the statistic that they were given, return it bit for bit.
        unscaled = gather(slot, [destination._share(slot, means) for destination in destinations])
        if (unscaled == (kept := _collapse(unscaled, shapes[slot]))).all():
            joined[slot] = kept
    return means | joined


def _collapse(array: Array, shape: Shape) -> Array:
    """Returns the mean over the axes where `shape` has length 1. It is exact for equal entries."""
    first = array[tuple(slice(length) for length in shape)]
    if (array == first).all():
        return first.copy()
    axes = tuple(axis for axis, length in enumerate(shape) if length == 1)
    return array.mean(axes, np.float64, keepdims=True).astype(array.dtype)


def _squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)
