"""Adaptive gradient clipping."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import optax
from flax.core import FrozenDict

from jaxoptim.core import masks
from jaxoptim.core.data import Data
from jaxoptim.core.errors import TreeError
from jaxoptim.core.fields import AS_TUPLE, NonNegativeNumber, PositiveNumber
from jaxoptim.core.gradients import Gradient
from jaxoptim.core.layout import Axes, check_layout, flat_axes, resolve_axes
from jaxoptim.core.names import Tree, with_leaves
from jaxoptim.core.numerics import widened
from jaxoptim.core.optax_adapter import stage_of
from jaxoptim.core.rows import Rows, read_rows
from jaxoptim.core.sharding import shard_axes, whole_sum
from jaxoptim.core.stage import Method, Stage, Wrapper
from jaxoptim.transforms.clipping import map_values, measured


@dataclasses.dataclass(frozen=True)
class AdaptiveClip(Data, kind="adaptive_clip"):
    """Adaptive gradient clipping (Brock et al., 2021), as timm's `adaptive_clip_grad` does it.

    For each unit of each parameter:

        limit = factor·max(‖θ‖, eps)
        g ← g·limit/max(‖g‖, 1e-6)          unless ‖g‖ < limit

    A unit is a slice along torch's first axis, such as the weights of one output. A vector is one
    unit. In contrast, `optax.adaptive_grad_clip` chooses the units only from the rank of the array.

    Attributes:
        factor: The largest allowed ratio of a unit's gradient norm to its weight norm.
        eps: A lower limit on a unit's weight norm, so that a unit of zeros can still change.
        params: Globs that select the parameters to clip, or None for all.
        layout: The layout of the weights, which determines the axis that is torch's first.
    """

    factor: PositiveNumber = 0.01
    eps: NonNegativeNumber = 1e-3
    params: Annotated[Sequence[str], AS_TUPLE] | None = None
    layout: Any = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_layout(self.layout)
        if isinstance(self.layout, Mapping):  # Normalize, so that a JSON round trip is exact.
            orders = {
                glob: tuple(tuple(a) if isinstance(a, Sequence) else a for a in order)
                for glob, order in self.layout.items()
            }
            object.__setattr__(self, "layout", FrozenDict(orders))

    def wrap(self, tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
        """Clips the gradients before `tx`, without adding state. Put it inside any loss scaling."""
        return _Clipped(self, stage_of(tx)).as_optax()


@dataclasses.dataclass(frozen=True, eq=False)
class _Clipped(Wrapper):
    settings: AdaptiveClip
    inner: Stage

    def init(self, params: Tree) -> Any:
        masks.resolve_static(self.settings.params, params, "AdaptiveClip's params")
        resolve_axes(self.settings.layout, params)
        return self.inner.init(params)

    def around(
        self, method: Method, grads: Tree, state: Any, params: Tree, /, **extra: Any
    ) -> tuple[Tree, Any]:
        if params is None:
            raise TreeError("AdaptiveClip reads the parameters. Call update(grads, state, params).")
        axes = resolve_axes(self.settings.layout, params)
        chosen = measured(grads, params, extra.get("active"), self.settings.params)
        clipped = {name: self._clip(name, each, axes[name]).grad for name, each in chosen.items()}
        return method(with_leaves(grads, clipped), state, params, **extra)

    def _clip(self, name: str, gradient: Gradient, axes: Axes) -> Gradient:
        param, within = gradient.param, flat_axes(axes[1:])
        if within and (split := shard_axes(gradient.values)):
            raise TreeError(
                f"AdaptiveClip needs whole units, but shard_map splits {name!r} over {split}. "
                "Take the step outside shard_map, where jit can shard it."
            )
        if isinstance(gradient.grad, Rows):
            if not within or 0 in within:
                raise TreeError(f"The rows of {name!r} are not its units. Use Rows.to_dense.")
            param = read_rows(param, gradient.grad.indices)

        def unit_norms(x: jax.Array) -> jax.Array:
            squares = jnp.abs(x.astype(widened(x.dtype))) ** 2
            return jnp.sqrt(squares.sum(within, keepdims=True) if within else whole_sum(squares))

        def clip(g: jax.Array) -> jax.Array:
            limit = self.settings.factor * jnp.maximum(unit_norms(param), self.settings.eps)
            size = unit_norms(g)
            return g * jnp.where(size < limit, 1, limit / jnp.maximum(size, 1e-6))

        return map_values(clip, gradient)
