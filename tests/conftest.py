import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")  # Also keeps an installed libtpu from loading.

import jax
import pytest
import torch

torch.set_num_threads(1)
jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture
def x64():
    """Float64 on both sides. torch keeps some scalar state in its default dtype."""
    torch.set_default_dtype(torch.float64)
    with jax.enable_x64(True):
        yield
    torch.set_default_dtype(torch.float32)
