import gc
import os
import traceback
from pathlib import Path

os.environ.setdefault("JAX_PLATFORMS", "cpu")  # Also keeps an installed libtpu from loading.
os.environ["HF_HUB_OFFLINE"] = "1"  # On import, bitsandbytes would look for a kernel on the hub.
# Each worker and child process has one core, so more threads for a job only add overhead.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["XLA_FLAGS"] = f"--xla_cpu_parallel_codegen_split_count=1 {os.getenv('XLA_FLAGS', '')}"
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")  # Only profilers read these.

import jax
import pytest
import torch
from flax import nnx

from jaxoptim.core import compat
from tests import no_cloud

jax.config.update("jax_num_cpu_devices", 8)
torch.set_num_threads(1)

CLOUD = no_cloud.Guard()
TESTS = Path(__file__).parent
# The package of each, and a release that has it.
LATER_CLASSES = {"Muon": ("torch", "2.9"), "InstanceNorm": ("flax", "0.12.8")}


class Dict(nnx.Module):
    def __init__(self, *args, **kwargs):
        for name, value in dict(*args, **kwargs).items():
            setattr(self, name, value)

    def __getitem__(self, name):
        return getattr(self, name)


# Tests use today's names on the oldest releases too. The source may not: ruff bans them there.
vars(nnx).setdefault("Dict", Dict)
vars(nnx).setdefault("List", list)
vars(nnx).setdefault("as_pure", compat.as_pure)
vars(jax).setdefault("enable_x64", compat.enable_x64)


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection scans all the objects of the imported libraries.


@pytest.fixture(autouse=True)
def _fail_if_a_cloud_was_called():
    yield
    CLOUD.check()


@pytest.fixture
def x64():
    """Float64 on both sides. torch keeps some scalar state in its default dtype."""
    torch.set_default_dtype(torch.float64)
    with jax.enable_x64(True):
        yield
    torch.set_default_dtype(torch.float32)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Skips a test that asks for a class which this release of torch or Flax does not have yet."""
    try:
        return (yield)
    except AttributeError as error:
        files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
        asker = next(file for file in reversed(files) if file.parent.name != "nnx")
        package, since = LATER_CLASSES.get(error.name, (None, None))
        if package and asker.is_relative_to(TESTS) and not compat.is_at_least(package, since):
            pytest.skip(f"this release of {package} has no {error.name}")
        raise
