"""Elementary functions that are accurate on every device, for per-step scalars and schedules.

In float32, a TPU's default `exp` has an error of up to 116 units in the last place (ULP), `1/x` of
198, `expm1` of 1,772 and `log` of 4,030. XLA has accurate versions of `exp` and `expm1`, and the
other functions here are built from those. Each function accepts a JAX array or a NumPy array, and
returns the same type.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_HIGHEST = jax.lax.AccuracyMode.HIGHEST
# Beyond this, eˣ or e⁻ˣ is not a normal float32.
_LARGEST_LOG = 87
# Any integer above 1, raised to a higher power, exceeds the int32 step counter.
_MAX_INTEGER_POWER = 31


def _namespace(x: Any) -> Any:
    return jnp if isinstance(x, jax.Array) else np


def _is_jax_float32(x: Any) -> bool:
    return isinstance(x, jax.Array) and x.dtype == jnp.float32


def exp(x: Any) -> Any:
    """eˣ."""
    return jax.lax.exp(x, accuracy=_HIGHEST) if _is_jax_float32(x) else _namespace(x).exp(x)


def expm1(x: Any) -> Any:
    """eˣ − 1."""
    return jax.lax.expm1(x, accuracy=_HIGHEST) if _is_jax_float32(x) else _namespace(x).expm1(x)


def log(x: Any) -> Any:
    """The natural logarithm."""
    if not _is_jax_float32(x):
        return _namespace(x).log(x)
    whole, rest = _split_log(x)
    return jnp.where(abs(whole) <= _LARGEST_LOG, whole + rest, jnp.log(x))


def log1p(x: Any) -> Any:
    """log(1 + x)."""
    if not _is_jax_float32(x):
        return _namespace(x).log1p(x)
    return jnp.where((x > -0.5) & (x < 1), _log1p_series(x), log(1 + x))


def reciprocal(x: Any) -> Any:
    """1/x."""
    rough = _namespace(x).reciprocal(x)
    if not _is_jax_float32(x):
        return rough
    refined = rough * (2 - x * rough)  # One step of Newton's method.
    return jnp.where(jnp.isfinite(refined), refined, rough)


def power(x: Any, y: Any) -> Any:
    """xʸ. A constant integer exponent uses multiplication, so that integer results are exact."""
    if not _is_jax_float32(x):
        return x**y
    if isinstance(y, int | float) and abs(y) <= _MAX_INTEGER_POWER and y == int(y):
        return x ** int(y) if y >= 0 else reciprocal(x ** int(-y))
    # exp magnifies the rounding error of y·log x. So compute the large part of that product
    # exactly, from two numbers with few bits, and correct for the rounding of the sum afterwards.
    whole, rest = _split_log(x)
    short = jnp.round(y * 256.0) / 256
    large, small = short * whole, (y - short) * whole + y * rest
    total = large + small
    result = exp(total) * (1 + (small - (total - large)))
    return jnp.where(abs(total) <= _LARGEST_LOG, result, x**y)


def _split_log(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Splits log x into an integer, for which the inexact `log` is enough, and a remainder."""
    whole = jnp.round(jnp.log(x))
    return whole, _log1p_series(jnp.where(whole == 0, x, x * exp(-whole)) - 1)


def _log1p_series(x: jax.Array) -> jax.Array:
    """log(1 + x) = 2·(s + s³/3 + s⁵/5 + …) with s = x/(2 + x), for −½ ≤ x ≤ 1."""
    s = x / (2 + x)
    tail: Any = 0.0
    for n in range(15, 1, -2):
        tail = (tail + 2 / n) * (s * s)
    return x - s * (x - tail)  # 2s = x − sx, and x has no rounding error.
