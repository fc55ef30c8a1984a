"""Muon."""

import collections
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from pydantic import Field

from jaxoptim.core.errors import TreeError
from jaxoptim.core.fields import Count, Flag, NonNegative, Real, ScalarOrSchedule
from jaxoptim.core.joint_update import JointRule
from jaxoptim.core.layout import Axes, Layout, flat_axes
from jaxoptim.core.lift import lift
from jaxoptim.core.masks import Mask
from jaxoptim.core.numerics import lerp
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.core.rule import Leaf
from jaxoptim.core.whole_arrays import map_whole

RateAdjustment = Literal["original", "match_rms_adamw", "spectral_unclamped"] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Muon(JointRule):
    name: ClassVar[str] = "muon"
    reads_axes: ClassVar[bool] = True
    beta: NonNegative
    nesterov: Flag
    ns_coeffs: tuple[Real, Real, Real]
    ns_steps: Annotated[Count, Field(lt=100)]
    eps: NonNegative
    adjust_lr_fn: RateAdjustment
    decoupled_weight_decay: Flag = True

    def slots(self) -> Mapping[str, Any]:
        return {"momentum_buffer": 0.0}

    def direction(self, leaf: Leaf) -> jax.Array:
        buffer = lerp(leaf.slots["momentum_buffer"], leaf.grad, 1 - self.beta)
        buffer = leaf.store("momentum_buffer", buffer)
        return lerp(leaf.grad, buffer, self.beta) if self.nesterov else buffer

    def transform(
        self, directions: Mapping[str, jax.Array], axes: Mapping[str, Axes]
    ) -> dict[str, jax.Array]:
        orders, by_height = {}, collections.defaultdict[Any, dict[str, jax.Array]](dict)
        for name, direction in directions.items():
            rows, columns = _matrix_shape(direction, axes[name])
            # torch iterates on the wide side. For a square matrix, that choice affects rounding.
            orders[name] = flat_axes(axes[name][::-1] if rows > columns else axes[name])
            wide = _round(direction).astype(jnp.bfloat16)  # Devices exchange half the bytes.
            by_height[min(rows, columns)][name] = wide.transpose(orders[name])

        def orthogonalize(height: int, wide: jax.Array, settings: dict[str, Any]) -> jax.Array:
            matrix = self.replace(**settings).newton_schulz(wide.reshape(height, -1))
            return matrix.astype(wide.dtype).reshape(wide.shape)

        results: dict[str, jax.Array] = {}
        settings = {"ns_coeffs": self.ns_coeffs, "eps": self.eps}
        for height, wides in by_height.items():
            results |= map_whole(functools.partial(orthogonalize, height), wides, settings)
        return {
            name: results[name].transpose(np.argsort(orders[name]).tolist()).astype(direction.dtype)
            for name, direction in directions.items()
        }

    def descend(self, transformed: jax.Array, axes: Axes) -> jax.Array:
        rows, columns = _matrix_shape(transformed, axes)
        if self.adjust_lr_fn == "match_rms_adamw":
            gain = 0.2 * math.sqrt(max(rows, columns))
        elif self.adjust_lr_fn == "spectral_unclamped":
            gain = math.sqrt(rows / columns)
        else:
            gain = math.sqrt(max(1, rows / columns))
        return -self.learning_rate * gain * transformed

    def newton_schulz(self, x: jax.Array) -> jax.Array:
        """Pushes the singular values of a wide matrix towards 1, rounding where torch does."""
        a, b, c = self.ns_coeffs

        def iterate(_: int, x: jax.Array) -> jax.Array:
            gram = _round(_matmul(x, x.T))
            polynomial = _round(b * gram + c * _matmul(gram, gram))
            return _round(a * x + _matmul(polynomial, x))

        x = _round(x)
        x = _round(x / _round(jnp.maximum(jnp.linalg.norm(x), self.eps)))
        return jax.lax.fori_loop(0, self.ns_steps, iterate, x)

    def check_axes(self, name: str, param: jax.Array, axes: Axes) -> None:
        if len(axes) != 2:
            raise TreeError(
                f"Muon trains only 2-D parameters, but {name!r} has shape {jnp.shape(param)}. "
                "Give it another optimizer with jaxoptim.towers."
            )


def _matrix_shape(x: jax.Array, axes: Axes) -> list[int]:
    """The numbers of rows and columns that `x` has in torch."""
    return [math.prod(x.shape[axis] for axis in flat_axes([group])) for group in axes]


def _round(x: jax.Array) -> jax.Array:
    """Rounds to bfloat16 and keeps float32. XLA is free to drop a pair of casts, but not this."""
    return jax.lax.reduce_precision(x.astype(jnp.float32), exponent_bits=8, mantissa_bits=7)


def _matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """The product of rounded matrices. One bfloat16 pass with float32 sums loses nothing."""

    def in_bfloat16(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
        return jnp.matmul(a, b, precision="default", preferred_element_type=jnp.float32)

    in_float32 = functools.partial(jnp.matmul, precision="highest")  # The faster one on a CPU.
    return jax.lax.platform_dependent(a, b, cpu=in_float32, default=in_bfloat16)


@OPTIMIZERS.register("torch", "Muon", momentum="beta", ns_coefficients="ns_coeffs")
def muon(
    learning_rate: ScalarOrSchedule = 1e-3,
    ns_coeffs: tuple[ScalarOrSchedule, ScalarOrSchedule, ScalarOrSchedule] = (
        3.4445,
        -4.775,
        2.0315,
    ),
    ns_steps: int = 5,
    beta: ScalarOrSchedule = 0.95,
    eps: ScalarOrSchedule = 1e-7,
    weight_decay: ScalarOrSchedule = 0.1,
    *,
    nesterov: bool = True,
    adjust_lr_fn: RateAdjustment = None,
    mask: Mask = None,
    layout: Layout = "auto",
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.Muon`: Jordan et al. (2024), for matrices only.

        m ← βm + (1 − β)g
        X = βm + (1 − β)g with `nesterov`, else m;   X ← X / max(‖X‖, ε)
        X ← aX + (b·XXᵀ + c·(XXᵀ)²)·X, `ns_steps` times, in bfloat16
        θ ← (1 − ηλ)·θ − η·gain·X

    The gain is √max(1, out/in). It is 0.2·√max(out, in) with "match_rms_adamw", and √(out/in) with
    "spectral_unclamped", which came with torch 2.14. `layout` says which axis is which: by default
    a leaf named `kernel` is (in, out) and any other is (out, in).

    `optax.contrib.muon` has no decay by default, corrects the bias, does not round to bfloat16,
    and gives other parameters to Adam; here `jaxoptim.towers` does that.

    On a mesh, the devices share the work: each one iterates on some whole matrices.
    """
    rule = Muon(
        learning_rate=learning_rate,
        ns_coeffs=ns_coeffs,
        ns_steps=ns_steps,
        beta=beta,
        eps=eps,
        weight_decay=weight_decay,
        nesterov=nesterov,
        adjust_lr_fn=adjust_lr_fn,
    )
    return lift(rule, mask=mask, layout=layout)
