"""The TPU compiler's counts for compact state. Start it with `run_tpu`."""

import math

import jax
import pytest

import jaxoptim
from tests.devices.check_tpu import compiled

SHAPE = (16384, 16384)  # Even its int8 arrays are too large to be prefetched onto the chip.


@pytest.mark.parametrize(
    ("dtype", "slots", "held", "moved", "guarded"),
    [
        ("float32", "bfloat16", 8, 20, 24),
        ("bfloat16", "bfloat16", 7, 16, 18),
        ("bfloat16", "int8", 5, 16, 18),
        ("float32", "int8", 6, 22, 26),
    ],
)
def test_bytes_a_parameter(dtype, slots, held, moved, guarded):
    params, count = {"w": jax.ShapeDtypeStruct(SHAPE, dtype)}, math.prod(SHAPE)
    tx = jaxoptim.compact(jaxoptim.adamw(), slots)
    for each, expected in (tx, moved), (jaxoptim.guard(tx, 1.0), guarded):
        program = compiled(each, params)
        memory, gradient = program.memory_analysis(), params["w"].dtype.itemsize
        assert round(memory.argument_size_in_bytes / count, 1) == held + gradient
        assert memory.temp_size_in_bytes < 0.02 * count
        assert round(program.cost_analysis()["bytes accessed"] / count, 1) == expected
