"""Stores one slot of an optimizer in another dtype, as optax's `mu_dtype` does."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import optax

from jaxoptim.core.errors import ConfigError
from jaxoptim.core.names import Tree
from jaxoptim.core.optax_adapter import stage_of
from jaxoptim.core.stage import Method, Stage, Wrapper
from jaxoptim.core.storage import storing_as


def with_slot_dtype(
    tx: optax.GradientTransformation, slot: str, dtype: Any, argument: str
) -> optax.GradientTransformationExtraArgs:
    """`tx`, with `slot` stored in `dtype`. An error calls that `argument`."""
    name = jnp.dtype(dtype).name if isinstance(dtype, type | jnp.dtype) else str(dtype)
    if name not in ("bfloat16", "float16", "float32"):
        raise ConfigError(
            f"{argument} is {dtype!r:.60}. Use jnp.bfloat16, jnp.float16 or jnp.float32. For 8 "
            "bits, use jaxoptim.compact(tx, slots='int8')."
        )
    return _SlotDtypes(stage_of(tx), {slot: None if name == "float32" else name}).as_optax()


@dataclasses.dataclass(frozen=True, eq=False)
class _SlotDtypes(Wrapper):
    inner: Stage
    dtypes: Mapping[str, str | None]

    def init(self, params: Tree) -> Any:
        with storing_as(self.dtypes):
            return self.inner.init(params)

    def around(
        self, method: Method, grads: Tree, state: Any, params: Tree, /, **extra: Any
    ) -> tuple[Tree, Any]:
        return method(grads, state, params, **extra)  # The slots' dtypes say the rest.
