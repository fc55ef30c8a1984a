"""`Schedule`, the base class of all schedules."""

import abc
import dataclasses
import types
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxoptim.core.data import Data
from jaxoptim.core.names import Tree, map_named
from jaxoptim.core.rows import Rows

Array: TypeAlias = Any
"""A NumPy or a JAX array."""
Namespace: TypeAlias = types.ModuleType
"""`numpy` or `jax.numpy`, depending on the type of the step."""

LAST_STEP = 2**31 - 1
"""The largest value of an int32 step counter."""


@dataclasses.dataclass(frozen=True)
class Schedule(Data, abc.ABC):
    """An `optax.Schedule` that is also plain data, so it can be compared, hashed and stored.

    Call it with the number of updates so far: step 0 gives the value for the first update. A JAX
    step, traced or not, gives a JAX array. A Python or NumPy step is computed on the host, in
    float64.

    Its learning rates may be traced, so that `vmap` can sweep them. In that case the result is
    always a JAX array.
    """

    def __call__(self, step: Any) -> Array:
        if isinstance(step, jax.Array):
            whole = jnp.issubdtype(step.dtype, jnp.integer)
            return jnp.asarray(self.value(step.astype(int if whole else float), jnp), float)
        step = np.asarray(step)
        t = step.astype(np.float64 if step.dtype.kind == "f" else np.int64)
        try:
            with np.errstate(all="ignore"):  # `where` also evaluates the branch that it discards.
                return np.asarray(self.value(t, np), np.float64)[()]
        except jax.errors.TracerArrayConversionError:  # One of its rates is traced.
            return self(jnp.asarray(step))

    @abc.abstractmethod
    def value(self, t: Array, xp: Namespace) -> Array:
        """The values at the steps `t`, in the shape of `t`.

        To stay exact, a subclass should compare and divide the steps as integers.
        """

    def transform(self, *, flip_sign: bool = False) -> optax.GradientTransformationExtraArgs:
        """Returns a transformation that multiplies updates by this schedule, for `optax.chain`.

        Args:
            flip_sign: Whether to also negate the updates. Set it after a transformation such as
                `optax.scale_by_adam`. Do not set it after a complete optimizer, whose updates are
                already negated.
        """

        def init(params: Tree) -> optax.ScaleByScheduleState:
            return optax.ScaleByScheduleState(jnp.zeros((), jnp.int32))

        def update(updates: Tree, state: Any, params: Tree = None, **_: Any) -> tuple[Tree, Any]:
            factor = -self(state.count) if flip_sign else self(state.count)

            def scale(name: str, leaf: Any) -> Any:
                if isinstance(leaf, Rows):
                    return Rows(leaf.indices, scale(name, leaf.values))
                return (factor * leaf).astype(jnp.result_type(leaf))

            count = optax.safe_increment(state.count)
            return map_named(scale, updates), optax.ScaleByScheduleState(count)

        return optax.GradientTransformationExtraArgs(init, update)
