"""A tensor that is stored as small integer codes, with one scale for each block of entries."""

import math

import numpy as np

from bridges.description.tensors import Array, Index, Shape, Tensor, box_of
from jaxoptim.core.errors import MigrationError


class Dequantized(Tensor):
    """The float32 values of a quantized tensor."""


def dequantized(shape: Shape, codes: Tensor, table: Tensor, scales: Tensor, block: int) -> Tensor:
    """Returns a tensor in which each entry is its code's value in `table` times its block's scale.

    If the table has 16 values, each byte holds two codes. The high half comes first.
    """
    size, per_byte = math.prod(shape), {256: 1, 16: 2}.get(table.size, 0)
    is_whole = codes.size * per_byte == size and block > 0 and scales.size == -(-size // block)
    if codes.dtype != np.uint8 or not is_whole:
        raise MigrationError(
            f"The quantized state of shape {shape} has {codes.size} codes, {table.size} levels and "
            f"{scales.size} scales, which do not fit together. Use the file that training wrote."
        )

    def entries(index: Index = ...) -> Array:
        (wanted,) = box_of(index, (size,))
        found = codes.read().reshape(-1)
        if per_byte == 2:
            found = np.stack([found >> 4, found & 15], axis=-1).reshape(-1)
        values = table.read().astype(np.float32)[found[wanted.start : wanted.stop]]
        first, skipped = divmod(wanted.start, block)
        own = scales.read().reshape(-1)[first : -(-wanted.stop // block)]
        values *= np.repeat(own, block)[skipped : skipped + len(wanted)]
        return values

    vector = Tensor((size,), np.dtype(np.float32), entries)
    return Dequantized(shape, vector.dtype, vector.piece(0, shape).read)
