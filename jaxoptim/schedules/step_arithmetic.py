"""Arithmetic on steps that is exact up to 2³¹ − 1. float32 is exact only up to 2²⁴."""

import math
from collections.abc import Iterable
from fractions import Fraction

import numpy as np

from jaxoptim.core import elementary
from jaxoptim.schedules.base import LAST_STEP, Array, Namespace


def as_float(t: Array, xp: Namespace) -> Array:
    """`t` in the widest available float type."""
    return xp.asarray(t, dtype=float)


def _is_integer(t: Array) -> bool:
    return t.dtype.kind != "f"


def reached(t: Array, boundary: float, xp: Namespace) -> Array:
    """Whether t ≥ boundary."""
    if not _is_integer(t):
        return t >= boundary
    return t >= max(math.ceil(boundary), 0) if boundary <= LAST_STEP else xp.zeros_like(t, bool)


def since(t: Array, origin: float, xp: Namespace) -> Array:
    """t − origin as a float. It subtracts first and rounds afterwards."""
    whole = min(max(math.floor(origin), 0), LAST_STEP)
    return as_float(t - whole, xp) - float(origin - whole)


def cycles(t: Array, period: float, xp: Namespace) -> tuple[Array, Array]:
    """The number of complete periods, and the steps since the last one ended."""
    if period > LAST_STEP:
        return xp.zeros_like(t), t
    if period == int(period):
        return t // int(period), t % int(period)
    steps = as_float(t, xp)
    if steps.dtype == np.float64 or not _is_integer(t):
        rest = steps % period
    else:
        rest = _fraction_of_period(t, period, xp) * period
    return xp.round((steps - rest) / period), rest


def _fraction_of_period(t: Array, period: float, xp: Namespace) -> Array:
    """The fractional part of t/period, in 32-bit fixed point. Overflow drops the integer part."""
    high, low = divmod((1 / Fraction(period)) % 1 * 2**32, 1)
    # `high` holds the first 32 bits of 1/period. float32 is enough for the remaining bits.
    fixed = t.astype(np.uint32) * np.uint32(high)
    fixed += (as_float(t, xp) * float(low)).astype(np.uint32)
    return as_float(fixed, xp) / 2.0**32


def power(base: float, exponent: Array, xp: Namespace) -> Array:
    """base^exponent for a base ≥ 0, without first rounding the base."""
    exponent = as_float(exponent, xp)
    return elementary.exp(exponent * math.log(base)) if base > 0 else 0.0**exponent


def half_cosine(remaining: Array, xp: Namespace) -> Array:
    """(1 + cos πx)/2, given 1 − x. It uses a sine, which is more accurate near 0."""
    return xp.sin(math.pi / 2 * remaining) ** 2


def how_many_reached(t: Array, boundaries: Iterable[int], xp: Namespace) -> Array:
    """The number of boundaries that are ≤ t."""
    reachable = np.array([b for b in boundaries if b <= LAST_STEP], np.int32)
    return xp.sum(t[..., None] >= reachable, axis=-1)


def progress(t: Array, length: float, xp: Namespace) -> tuple[Array, Array]:
    """The completed and the remaining fraction of `length` steps, each accurate near 0."""
    done, remaining = as_float(t, xp) / float(length), -since(t, length, xp) / float(length)
    return xp.minimum(done, 1), xp.maximum(remaining, 0)
