"""Arithmetic that stays accurate in float32.

Constants arrive as Python floats, and these functions keep them in float64 for as long as
they can: float32 holds 0.9999 so coarsely that 1 − β is off by 2e-4.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from jaxoptim.core import elementary
from jaxoptim.core.fields import Scalar
from jaxoptim.core.sharding import whole_size, whole_sum


def is_constant(value: Any) -> TypeGuard[float]:
    """Whether `value` is a Python number, known while tracing."""
    return isinstance(value, int | float)


def is_zero(value: Any) -> bool:
    """Whether `value` is the constant 0, so that the work it scales can be left out."""
    return is_constant(value) and value == 0


def widened(*dtypes: Any) -> np.dtype[Any]:
    """The dtype to compute in: the widest of `dtypes`, and at least float32."""
    wide = (dtype for dtype in dtypes if jnp.dtype(dtype).itemsize > 4)
    return np.dtype(jax.dtypes.canonicalize_dtype(np.result_type(np.float32, *wide)))


def real_dtype(*dtypes: Any) -> np.dtype[Any]:
    """The real dtype that goes with `widened(*dtypes)`."""
    return np.finfo(widened(*dtypes)).dtype


def as_float(count: Any) -> jax.Array:
    """`count` in the widest float that JAX has enabled."""
    return jnp.asarray(count, dtype=float)


def choose(condition: Any, if_true: Any, if_false: Any) -> Any:
    """`jnp.where` that costs nothing when the condition is a Python bool."""
    if isinstance(condition, bool):
        return if_true if condition else if_false
    return jnp.where(condition, if_true, if_false)


def both(a: Any, b: Any) -> Any:
    """Logical and, which stays a Python bool where one of the two settles it."""
    if isinstance(a, bool):
        return b if a else False
    return both(b, a) if isinstance(b, bool) else a & b


def cast_like(value: Any, like: Any) -> Any:
    """`value` in the dtype of `like`. Random keys, which cannot be cast, already have it."""
    same = getattr(value, "dtype", None) == getattr(like, "dtype", None)
    return value if same else jnp.asarray(value, jnp.result_type(like))


def overwrite(old: jax.Array, new: Any) -> jax.Array:
    """`new`, made to depend on `old`. jit drops an argument that nothing reads, even if donated."""
    return jnp.where(False, old, new).astype(old.dtype)


def log(value: Scalar) -> Scalar:
    """The logarithm, in float64 for a constant. It is −inf at 0."""
    if is_constant(value):
        return math.log(value) if value > 0 else -math.inf
    return elementary.log(jnp.asarray(value))


def power(base: Scalar, exponent: Any) -> jax.Array:
    """baseᵉ for an exponent above 0, without first rounding the base."""
    return elementary.exp(as_float(exponent) * log(base))


def bias_correction(beta: Scalar, t: jax.Array) -> jax.Array:
    """1 − βᵗ for t ≥ 1, without cancellation."""
    return -elementary.expm1(as_float(t) * log(beta))


def lerp(start: jax.Array, end: jax.Array, weight: Scalar) -> jax.Array:
    """start + weight·(end − start), measured from the nearer end so that both ends are exact."""
    near_start = weight < 0.5
    return choose(near_start, start, end) + choose(near_start, weight, weight - 1) * (end - start)


def norm(x: jax.Array) -> jax.Array:
    """The Euclidean norm of all entries."""
    return jnp.sqrt(whole_sum(x * x))


def rms(x: jax.Array) -> jax.Array:
    """The root mean square of all entries."""
    return jnp.sqrt(whole_sum(x * x) / whole_size(x))


def once(values: Mapping[str, Any]) -> dict[str, Any]:
    """`values`, with each array computed once instead of being fused into all of its users.

    XLA's CPU back end drops the barrier before it fuses, but it never repeats a division. So
    each array is also divided by a 1 that the barrier hides from the simplifier.
    """
    arrays = {key: value for key, value in values.items() if isinstance(value, jax.Array)}
    ones = {k: jnp.ones(x.shape, x.dtype) for k, x in arrays.items() if x.dtype.kind in "fc"}
    arrays, ones = jax.lax.optimization_barrier((arrays, ones))
    return {**values, **arrays, **{key: arrays[key] / one for key, one in ones.items()}}


def is_compiling() -> bool:
    """Whether operations are being recorded, as under jit, and not run one at a time."""
    return isinstance(jax.lax.iota(np.int32, 1), jax.core.Tracer)


def hidden(indices: Iterable[int]) -> list[Any]:
    """Indices below 2²³. If there are several, the compiler cannot see their values.

    XLA compiles equal kernels once, but a constant index would make each leaf's kernel different.
    As in `once`, a division of floats stays outside the kernels that use it. Each division is a
    kernel too, so n indices are made as sums of two out of 2√n hidden numbers.
    """
    indices = list(indices)
    if len(indices) < 2 or not is_compiling():
        return list(map(np.int32, indices))
    base = math.isqrt(max(indices)) + 1
    lows, highs = {index % base for index in indices}, {index // base for index in indices}
    # The half keeps an inexact division from changing the whole part.
    middles = {i: np.float32(i + 0.5) for i in lows}, {i: np.float32(i * base + 0.5) for i in highs}
    middles, one = jax.lax.optimization_barrier((middles, np.float32(1)))
    low, high = jax.tree.map(lambda middle: jax.lax.div(middle, one).astype(jnp.int32), middles)
    return [jax.lax.add(high[index // base], low[index % base]) for index in indices]


def entry(array: jax.Array, index: jax.Array) -> jax.Array:
    """`array[index]` for an index that is known to be in range."""
    return jax.lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def no_update(like: jax.Array, dtype: Any = None) -> jax.Array:
    """The update that changes no bit. It is −0, because adding +0 would turn −0 into +0."""
    return jnp.full_like(like, -0.0, dtype=dtype)
