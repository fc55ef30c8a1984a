import importlib.util
import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")  # Also keeps an installed libtpu from loading.

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)

if HAS_TORCH := importlib.util.find_spec("torch") is not None:
    import torch

    torch.set_num_threads(1)


@pytest.fixture
def x64():
    """Float64 on both sides. torch keeps some scalar state in its default dtype."""
    if HAS_TORCH:
        torch.set_default_dtype(torch.float64)
    with jax.enable_x64(True):
        yield
    if HAS_TORCH:
        torch.set_default_dtype(torch.float32)
