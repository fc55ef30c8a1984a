"""Wraps the functions whose names differ between the supported releases of JAX and Flax.

Each wrapper tries the current name first, then the name in jax 0.7.2 or flax 0.11.2 (Colab's).
"""

import contextlib
import importlib.metadata
import re
from typing import Any

import jax
import jax.experimental
import numpy as np
import optax
from jax.sharding import Mesh, PartitionSpec

from jaxoptim.core.errors import ConfigError

try:
    from flax import nnx
except (AttributeError, ImportError) as error:
    # Flax sets no upper bound on JAX, so pip accepts pairs such as flax 0.12.8 and jax 0.11.2.
    raise ImportError(
        f"flax {importlib.metadata.version('flax')} fails to import under jax {jax.__version__}. "
        f"Get a Flax that fits this JAX with `pip install --upgrade flax jax=={jax.__version__}`. "
        "If there is no newer Flax yet, install the release of JAX before this one."
    ) from error

_NO_MESH = Mesh(np.empty((), object), ())


def is_at_least(package: str, version: str) -> bool:
    """Whether the installed release of `package` is `version` or a later one."""

    def numbers(text: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", text)]

    return numbers(importlib.metadata.version(package)) >= numbers(version)


def require(package: str, version: str, feature: str) -> None:
    """Raises if `package` is older than `version`. The message says that `feature` needs it."""
    if not is_at_least(package, version):
        raise ConfigError(
            f"{feature} needs {package} {version} or later, but "
            f"{importlib.metadata.version(package)} is installed. "
            f"Upgrade it with `pip install '{package}>={version}'`."
        )


def _moved(name: str, home: Any, old_home: Any, old_name: str | None = None) -> Any:
    return getattr(home, name) if hasattr(home, name) else getattr(old_home, old_name or name)


enable_x64 = _moved("enable_x64", jax, jax.experimental)
reshard = _moved("reshard", jax, jax.sharding)
single_device_sharding = _moved(
    "make_single_device_sharding", jax.sharding, jax.sharding, "SingleDeviceSharding"
)
as_pure = _moved("as_pure", nnx, nnx, "pure")
iter_modules = _moved("iter_modules", nnx, nnx.Module)


def varying_axes(x: Any) -> frozenset[str]:
    """Inside `shard_map`, the mesh axes along which `x` differs from device to device."""
    kind = jax.typeof(x)
    return kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma


def get_mesh() -> Mesh:
    """The mesh of the enclosing `jax.set_mesh`, or an empty one."""
    if hasattr(jax.sharding, "get_mesh"):
        return jax.sharding.get_mesh()
    if jax.sharding.get_abstract_mesh().empty:
        return _NO_MESH
    return jax.device_put(np.empty(0), PartitionSpec()).sharding.mesh


def without_mesh() -> contextlib.AbstractContextManager[Any]:
    """`jax.set_mesh(None)`."""
    return jax.set_mesh(_NO_MESH)


_HAS_ACCESSORS = hasattr(nnx.Variable, "get_raw_value")

if not _HAS_ACCESSORS:
    # The old nnx.Optimizer reads `value[...]` of each variable in a new state. That fails for
    # optax's MaskedNode, an empty tuple. Without this patch, even optax.multi_transform would fail.
    optax.MaskedNode.__getitem__ = lambda node, key: node if key is ... else ()[key]  # type: ignore


def get_value(variable: nnx.Variable[Any]) -> Any:
    """The value of `variable`, after its hooks."""
    return variable.get_value() if _HAS_ACCESSORS else variable.value


def set_value(variable: nnx.Variable[Any], value: Any) -> None:
    """Stores `value` in `variable`, after its hooks."""
    if _HAS_ACCESSORS:
        variable.set_value(value)
    else:
        variable.value = value


def get_raw_value(variable: nnx.Variable[Any]) -> Any:
    """The value that `variable` stores."""
    return variable.get_raw_value() if _HAS_ACCESSORS else variable.raw_value


def set_raw_value(variable: nnx.Variable[Any], value: Any) -> None:
    """Stores `value` in `variable` without calling its hooks."""
    if _HAS_ACCESSORS:
        variable.set_raw_value(value)
    else:
        variable.raw_value = value
