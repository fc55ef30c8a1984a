"""Rounding, the 8-bit code and the remainder, against exact arithmetic."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxoptim.core import remainders, rounding, storage

SEED = np.uint32(7)


def as_int8(x, seed):
    """`x` after it has been stored in an int8 slot."""
    like = storage.filled(x, 0.0, jnp.int8)
    old = {"v": like, "v_scale": storage.scales(like, 0.0)}
    return storage.decoded(storage.encoded({"v": x}, old, seed))["v"]


def spread(shape, decades):
    rng = np.random.default_rng(0)
    return (rng.choice([-1, 1], shape) * 10 ** rng.uniform(*decades, shape)).astype(np.float32)


def over_seeds(function, count=2000):
    seeds = jax.vmap(lambda step: rounding.seeds(["w"], step)[0])(jnp.arange(count))
    return np.asarray(jax.jit(jax.vmap(function))(seeds), np.float64)


def test_the_noise_is_uniform_and_unrelated_between_draws_steps_names_and_neighbours():
    seeds = [*rounding.seeds("ab", jnp.int32(1)), *rounding.seeds("a", jnp.int32(2))]
    cases = [(seeds[0], 0), (seeds[0], 1), (seeds[0], 2), (seeds[1], 0), (seeds[2], 0)]
    draws = [np.asarray(rounding.uniform(seed, (256, 256), draw)) for seed, draw in cases]
    draws += [np.roll(draws[0], 1, axis) for axis in (0, 1)]
    assert np.abs(np.corrcoef([x.ravel() for x in draws]) - np.eye(7)).max() < 0.016  # 4 sigma
    counts, _ = np.histogram(draws[0], 16, (0, 1))
    assert np.abs(counts - 4096).max() < 256


def test_bfloat16_is_right_on_average_and_keeps_what_it_can_hold():
    x = spread((4, 32), (-30, 30))
    rounded = over_seeds(lambda seed: rounding.to_bfloat16(x, seed))
    assert np.abs(rounded / x - 1).max() < 2**-7
    np.testing.assert_allclose(rounded.mean(0), x, rtol=2**-11)
    every = np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16).astype(np.float32)
    every = np.append(every, np.uint32(0x7FFFFFFF).view(np.float32))  # A GPU's NaN.
    np.testing.assert_array_equal(np.float32(rounding.to_bfloat16(every, SEED)), every)


def test_int8_is_right_on_average_over_eight_decades():
    x = spread((4, 64), (-8, 0)) * np.float32([[1e-20], [1], [1e5], [1e20]])
    stored = over_seeds(lambda s: as_int8(x, s))
    assert np.all(np.abs(stored.mean(0) - x) <= 5 * stored.std(0) / 2000**0.5 + 1e-4 * np.abs(x))
    large = np.abs(x) > 0.01 * np.abs(x).max(1, keepdims=True)
    assert np.abs(stored / x - 1)[:, large].max() < 0.11


def test_int8_stores_zero_for_zero_only():
    x = np.zeros((2, 32), np.float32)
    x[0, :3] = 1, 1e-25, -1e-25
    back = as_int8(x, SEED)
    np.testing.assert_array_equal(np.sign(back), np.sign(x))


@pytest.mark.parametrize(("dtype", "decades"), [("bfloat16", (-25, 30)), ("float16", (-9, 4))])
def test_a_remainder_adds_eight_bits_to_the_nearest_half(dtype, decades):
    x = np.append(spread(500, decades), np.float32([0, 1, 1 - 2**-12, -2, 1 + 2**-8]))
    half, _ = remainders.split(jnp.asarray(x), dtype, SEED)
    np.testing.assert_array_equal(half, x.astype(dtype).astype(np.float32))

    def stored(seed):
        half, rest = remainders.split(jnp.asarray(x), dtype, seed)
        return remainders.joined(half.astype(dtype), rest.astype(jnp.int8))

    kind, back = jnp.finfo(dtype), over_seeds(stored)
    gap = np.maximum(np.abs(np.float64(half)), float(kind.tiny)) * float(kind.eps)
    assert np.all(np.abs(back - x) <= gap / 250)
    assert np.all(np.abs(back.mean(0) - x) <= gap / 2500)
