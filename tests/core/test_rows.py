"""The CPU has its own ways to merge and to read rows. They give what torch and NumPy give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxoptim import Rows
from jaxoptim.core.rows import coalesce, read_rows

HEIGHT = 9


@pytest.mark.parametrize(
    "indices", [[], [4], [3, 3, 3], [8, 2, 0, 5], [7, -1, 9, 8, -10, 0, 7, 99]]
)
def test_coalesce_equals_torchs(indices):
    indices, values = np.array(indices, int), np.arange(1, 1 + len(indices), dtype=np.float32)
    inside = (indices >= -HEIGHT) & (indices < HEIGHT)
    theirs = torch.sparse_coo_tensor(
        indices[None, inside] % HEIGHT, values[inside], [HEIGHT], check_invariants=True
    ).coalesce()
    ours = jax.jit(coalesce, static_argnums=1)(Rows(indices, values), HEIGHT)
    padding = len(indices) - len(theirs.values())
    assert ours.indices.tolist() == theirs.indices()[0].tolist() + [HEIGHT] * padding
    assert ours.values.tolist() == theirs.values().tolist() + [0] * padding


@pytest.mark.parametrize("row", [(), (16,), (17,), (48,), (79,), (80,), (48, 2)])
def test_rows_of_any_shape_are_read(row):
    table = np.random.default_rng(0).random((HEIGHT, *row), np.float32)
    rows = jax.jit(read_rows)(table, jnp.array([0, 5, HEIGHT]))
    np.testing.assert_array_equal(rows, table[[0, 5, -1]])
