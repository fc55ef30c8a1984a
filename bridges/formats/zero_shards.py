"""Presents the flat shards of DeepSpeed's ranks as whole parameters, without a copy."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from bridges.description.tensors import Array, Index, Shape, Tensor, box_of
from jaxoptim.core.errors import MigrationError


def split_by_group(
    pieces: Sequence[Tensor], shapes: Mapping[str, Shape], gaps: Sequence[int] | None
) -> dict[str, Tensor]:
    """Stages 1 and 2 concatenate the parameters, each followed by a gap, and shard that vector."""
    vector, gaps = _joined(pieces), gaps or [0] * len(shapes)
    sizes = [math.prod(shape) + gap for shape, gap in zip(shapes.values(), gaps, strict=True)]
    # The end is padded so that the ranks' pieces are equal and aligned.
    _check_length(
        vector.size, sum(sizes) - sum(gaps[-1:]), sum(sizes) + 2 * len(pieces) - 1, shapes
    )
    starts = itertools.accumulate(sizes, initial=0)
    return {name: vector.piece(at, shapes[name]) for name, at in zip(shapes, starts, strict=False)}


def split_by_parameter(pieces: Sequence[Tensor], shapes: Mapping[str, Shape]) -> dict[str, Tensor]:
    """Stage 3 pads and shards each parameter separately. Each rank concatenates its parts."""
    shares = [-(-math.prod(shape) // len(pieces)) for shape in shapes.values()]
    for piece in pieces:
        _check_length(piece.size, sum(shares), sum(shares), shapes)
    starts = itertools.accumulate(shares, initial=0)
    return {
        name: _joined([piece.piece(at, (share,)) for piece in pieces]).piece(0, shapes[name])
        for name, share, at in zip(shapes, shares, starts, strict=False)
    }


def _check_length(length: int, least: int, most: int, shapes: Mapping[str, Shape]) -> None:
    if not least <= length <= most:
        raise MigrationError(
            f"The shards of the group of {next(iter(shapes), '')!r} have {length:,} entries, but "
            f"its parameters need {least:,}. Use the files of one save, from all of its ranks."
        )


def _joined(pieces: Sequence[Tensor]) -> Tensor:
    """Concatenates vectors lazily. A read touches only the pieces that it overlaps."""
    *starts, size = itertools.accumulate((piece.size for piece in pieces), initial=0)

    def read(index: Index = ...) -> Array:
        (wanted,) = box_of(index, (size,))
        found = np.empty(len(wanted), pieces[0].dtype)
        for start, piece in zip(starts, pieces, strict=True):
            first, stop = max(wanted.start, start), min(wanted.stop, start + piece.size)
            if first < stop:
                part = piece.read((slice(first - start, stop - start),))
                if len(part) == len(wanted):
                    return part
                found[first - wanted.start : stop - wanted.start] = part
        return found

    return Tensor((size,), pieces[0].dtype, read)
