"""A leaf as a record in the manifest and an array for Orbax, and back, bit for bit."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from jax.sharding import NamedSharding, Sharding

from jaxoptim.core.errors import TreeError
from jaxoptim.training.devices import put

Sections: TypeAlias = Mapping[str, Mapping[str, Any]]
"""`{section: {name: ...}}`, for the sections params, buffers and opt_state."""

_Axis: TypeAlias = str | int


class Record(pydantic.BaseModel, frozen=True):
    """What the manifest says about one leaf. docs/checkpoint-format.md describes the fields."""

    origin: Literal["jax", "weak", "numpy", "python"]
    dtype: Annotated[str, pydantic.Field(pattern=r"^\w+$")]  # NumPy would parse anything else.
    shape: tuple[Annotated[pydantic.StrictInt, pydantic.Field(ge=0, lt=2**63)], ...]
    hex: str | None = None
    spec: tuple[_Axis | tuple[_Axis, ...] | None, ...] | None = None
    memory_kind: str | None = None
    prng: str | None = None
    clock: bool = False

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        try:
            if not _is_numeric(jnp.dtype(self.dtype)):
                raise ValueError(f"{self.dtype} is not a type of number")
            if self.prng is not None:
                self.abstract()
        except TypeError as error:
            raise ValueError(str(error)) from None
        if self.hex is not None:
            self.inline_value()
        if (self.origin == "python" or self.clock) and (self.hex is None or self.shape):
            raise ValueError("it should hold a single number")
        return self

    @property
    def nbytes(self) -> int:
        """The size of the stored array."""
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize

    @property
    def fits_jax(self) -> bool:
        """Whether JAX can hold it, which for 64 bits depends on `jax_enable_x64`."""
        dtype = jnp.dtype(self.dtype)
        return jax.dtypes.canonicalize_dtype(dtype) == dtype

    def abstract(self) -> jax.ShapeDtypeStruct:
        """The shape and dtype of the leaf."""
        data = jax.ShapeDtypeStruct(self.shape, jnp.dtype(self.dtype))
        return data if self.prng is None else jax.eval_shape(self._as_key, data)

    def inline_value(self) -> np.ndarray[Any, Any]:
        """The array of a record that holds its own bytes."""
        data = bytes.fromhex(self.hex or "")
        return np.frombuffer(data, jnp.dtype(self.dtype)).reshape(self.shape)

    def unpack(self, data: Any, sharding: Sharding | None) -> Any:
        """The inverse of `pack`. Without a sharding it is committed to no device."""
        if self.origin == "python":
            return data.item()
        if not self.fits_jax:  # It was a NumPy array, and stays one so that it loses no bits.
            return data
        if not isinstance(data, jax.Array):
            if self.origin == "weak" and data.ndim == 0:
                weak = jnp.asarray(data.item())
                data = weak if weak.dtype == data.dtype else data
            data = put(data, sharding, may_alias=False).block_until_ready()
        return data if self.prng is None else self._as_key(data)

    def _as_key(self, data: jax.Array) -> jax.Array:
        return jax.random.wrap_key_data(data, impl=self.prng)


def pack(name: str, leaf: Any, inline_scalar: bool) -> tuple[Record, Any]:
    """The leaf's record, and its array for Orbax, or None if the record holds the bytes too."""
    fields: dict[str, Any] = {}
    if isinstance(leaf, jax.core.Tracer):
        raise TreeError(f"{name!r} is being traced. Save outside jax.jit.")
    if isinstance(leaf, jax.Array):
        if leaf.is_deleted():
            raise TreeError(
                f"{name!r} was donated to a step, so this Run is invalid. Save the state that the "
                "step returned: see Run.from_nnx and Run.from_train_state."
            )
        fields = _placement(leaf.sharding)
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            fields["prng"], leaf = str(jax.random.key_impl(leaf)), jax.random.key_data(leaf)
        origin = "weak" if jax.typeof(leaf).weak_type else "jax"
        if jax.process_count() > 1 and leaf.is_fully_addressable:  # Orbax takes only global ones.
            leaf = np.asarray(leaf)
    else:
        origin = "numpy" if isinstance(leaf, np.ndarray | np.generic) else "python"
        original, leaf = leaf, np.asarray(leaf)
        if not _is_numeric(leaf.dtype) or (origin == "python" and leaf.ndim):
            raise TreeError(f"{name!r} is {original!r:.60}. Only arrays and numbers can be saved.")
        leaf = leaf.astype(leaf.dtype.newbyteorder("="), copy=False)
    fields |= {"origin": origin, "dtype": leaf.dtype.name, "shape": leaf.shape}
    if leaf.size == 0:  # Orbax refuses these.
        return Record(**fields, hex=""), None
    if leaf.ndim == 0 and (inline_scalar or origin in ("python", "weak")):
        return Record(**fields, hex=np.asarray(leaf).tobytes().hex()), None
    return Record(**fields), leaf


def _placement(sharding: Sharding) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if isinstance(sharding, NamedSharding):
        fields["spec"] = tuple(sharding.spec)
    device: Any = next(iter(sharding.addressable_devices))
    if sharding.memory_kind != device.default_memory().kind:
        fields["memory_kind"] = sharding.memory_kind
    return fields


def _is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype == np.bool_ or jnp.issubdtype(dtype, jnp.number)
