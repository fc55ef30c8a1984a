"""The ways in which a torch tensor's entries are rearranged for Flax."""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from bridges.description.notes import Question
from bridges.description.tensors import Array, Shape
from bridges.layouts.leaf_mapping import Destination
from jaxoptim.core.errors import MigrationError, suggestion
from jaxoptim.core.globs import matching
from jaxoptim.core.layout import Axes, flax_axes

Function: TypeAlias = Callable[[Array], Any]
Convert: TypeAlias = Mapping[str, str | Function]
"""Maps a torch name or glob to one of `LAYOUTS`, or to a function that rearranges an array."""

LAYOUTS = ("same", "kernel", "flipped", "flattened:<channels>")
_LAYOUT = re.compile(r"same|kernel|flipped|flattened:[1-9]\d*")
THIRDS = ("query", "key", "value")


def conversions_by_name(convert: Convert | None, names: Sequence[str]) -> dict[str, Any]:
    """Returns the user's conversion for each of `names` that has one."""
    if not isinstance(convert, Mapping | None):
        raise Question("", "{convert} should map torch names or globs to layouts or functions.")
    found: dict[str, Any] = {}
    for glob, conversion in (convert or {}).items():
        if not callable(conversion) and not _LAYOUT.fullmatch(str(conversion)):
            raise Question(
                f"{glob!r} is given the layout {conversion!r}, which does not exist.",
                f"Use a function, or one of {LAYOUTS}, in {{convert}}.",
            )
        if not (matched := matching([glob], dict.fromkeys(names))):
            raise Question(
                f"{glob!r} matches no weight of the torch model. {suggestion(glob, names)}",
                "Correct it in {convert}.",
            )
        for name in matched:
            if found.setdefault(name, conversion) != conversion:
                raise Question(f"{name!r} matches two entries.", "Keep one of them in {convert}.")
    return found


def built_in(layout: str, source: Shape, name: str, shape: Shape) -> Destination | None:
    """Returns a tensor's destination in a leaf of this shape, or None if it does not fit."""
    if (channels := _channels(layout)) and (len(source) != 2 or source[1] % channels):
        raise MigrationError(
            f"{layout!r} is for a Linear whose inputs are a multiple of {channels}, but {name!r} "
            f"has shape {source} in torch. Give the channels of the convolution before it."
        )
    arrange, axes, arranged = _arrangement(layout, source, shape)
    if math.prod(source) == math.prod(shape) == 1 and arranged != shape:
        return Destination(name, layout, source, shape, arrange, tuple(range(len(shape))))
    if (runs := _runs(arranged, shape)) is None:
        return None
    return Destination(name, layout, source, shape, arrange, _regrouped(axes, runs))


def expected_shape(layout: str, source: Shape, shape: Shape) -> Shape:
    """Returns the shape that a layout gives a tensor, for a leaf that has `shape`."""
    return _arrangement(layout, source, shape)[2]


def _arrangement(layout: str, source: Shape, shape: Shape) -> tuple[Function, Sequence[Any], Shape]:
    """Returns a layout's view function, the new positions of torch's axes, and the new shape."""
    rank = len(source)
    if channels := _channels(layout):  # torch flattens channels first, and Flax last.
        return lambda array: array.reshape(len(array), channels, -1).T, (1, 0), source[::-1]
    if layout == "flipped" and rank > 2:
        groups = shape[-1] // source[1] if shape and source[1] else 1
        groups = groups if groups and source[0] % groups == 0 else 1
        arranged = (*source[2:], source[0] // groups, source[1] * groups)
        return functools.partial(_flip, groups), (rank - 2, rank - 1, *range(rank - 2)), arranged
    axes: Sequence[Any] = range(rank) if layout == "same" else flax_axes(rank)
    order = np.argsort(axes).tolist()
    if layout in THIRDS and rank:
        length = source[0] // 3
        rows = slice(start := THIRDS.index(layout) * length, start + length)
        arranged = tuple((length, *source[1:])[axis] for axis in order)
        return lambda array: array[rows].transpose(order), axes, arranged
    return lambda array: array.transpose(order), axes, tuple(source[axis] for axis in order)


def _channels(layout: str) -> int:
    return int(layout.partition(":")[2] or 0)


def _flip(groups: int, array: Array) -> Array:
    """Converts a transposed convolution's (in, out / groups, *window) to an ordinary kernel."""
    window = tuple(range(3, array.ndim + 1))
    grouped = array.reshape(groups, len(array) // groups, *array.shape[1:])
    return np.flip(grouped, window).transpose(*window, 1, 0, 2)


def _runs(coarse: Shape, fine: Shape) -> list[tuple[int, ...]] | None:
    """Returns the axes of `fine` into which each axis of `coarse` is split, as for heads."""
    if coarse == fine:
        return [(axis,) for axis in range(len(fine))]
    runs, start = [], 0
    for index, length in enumerate(coarse):
        stops = [len(fine)] if index == len(coarse) - 1 else range(start + 1, len(fine))
        stop = next((s for s in stops if s > start and math.prod(fine[start:s]) == length), None)
        if stop is None:
            return None
        runs.append(tuple(range(start, start := stop)))
    return runs or None


def _regrouped(axes: Sequence[int], runs: Sequence[tuple[int, ...]]) -> Axes:
    return tuple(runs[axis] if len(runs[axis]) > 1 else runs[axis][0] for axis in axes)


def converted_parts(function: Function, weight: str, source: Shape) -> dict[str | None, Array]:
    """Runs a user's function on the entries' indices. The key is None if it returns one array."""
    try:
        result = function(np.arange(math.prod(source)).reshape(source))
        results = result if isinstance(result, Mapping) else {None: result}
        return {key: np.asarray(part) for key, part in results.items()}
    except Exception as error:
        raise MigrationError(
            f"The conversion of {weight!r} raised {error!r}. It gets a NumPy array of shape "
            f"{source}, and returns an array or a dict of them."
        ) from error


def trace(function: Function, weight: str, source: Shape) -> dict[str | None, Array]:
    """Like `converted_parts`, but raises unless the function only rearranges, as slots require."""
    parts, size = converted_parts(function, weight, source), math.prod(source)
    entries = np.concatenate([np.empty(0, int), *(part.reshape(-1) for part in parts.values())])
    entries.sort()
    if not np.array_equal(entries, np.arange(size)):
        raise MigrationError(
            f"The conversion of {weight!r} changes, drops or repeats entries, which the "
            "optimizer's slots cannot follow. Let it only rearrange them, and do any arithmetic "
            "in the Flax model."
        )
    return parts


def custom(
    function: Function, key: str | None, positions: Array, source: Shape, name: str, shape: Shape
) -> Destination | None:
    """Returns the destination for one part that `trace` found, if it fits a leaf of this shape."""
    if _runs(positions.shape, shape) is None:
        return None

    def arrange(array: Array) -> Array:
        return np.asarray(function(array) if key is None else function(array)[key])

    return Destination(
        name, "custom", source, shape, arrange, _axes(positions.reshape(shape), source)
    )


def _axes(positions: Array, source: Shape) -> Axes | None:
    """Returns the positions of torch's axes, if each axis of the leaf follows only one of them."""
    runs: list[list[int]] = [[] for _ in source]
    for axis in range(positions.ndim):
        line = np.moveaxis(positions, axis, -1)[(0,) * (positions.ndim - 1)]
        moving = [np.ptp(index) > 0 for index in np.unravel_index(line, source)]
        if sum(moving) > 1:
            return None
        idle = [length == 1 and not run for length, run in zip(source, runs, strict=True)]
        runs[np.argmax(moving if any(moving) else idle)].append(axis)
    return _regrouped(range(len(runs)), [tuple(run) for run in runs]) if all(runs) else None
