"""Unscales, clips, and skips a non-finite step, in one pass over the gradients."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core import masks
from jaxoptim.core.errors import ConfigError, TreeError, listing
from jaxoptim.core.fields import Flag, PositiveNumber, ScalarOrSchedule, checked
from jaxoptim.core.gradients import Gradient
from jaxoptim.core.names import Tree, lineage, with_leaves
from jaxoptim.core.numerics import both, choose, overwrite, widened
from jaxoptim.core.optax_adapter import stage_of
from jaxoptim.core.pool import Pool
from jaxoptim.core.stage import Method, Stage, Wrapper
from jaxoptim.core.state import RuleState, check_kind, find_states, frozen_names
from jaxoptim.core.views import views_in
from jaxoptim.transforms.accumulation import AccumulateState, schedules_count_calls
from jaxoptim.transforms.clipping import (
    Gradients,
    Limit,
    NormType,
    clamp,
    limit_at,
    map_values,
    measured,
    shrink,
)
from jaxoptim.transforms.loss_scale import LossScale, rescale
from jaxoptim.transforms.norms import global_norm

CANNOT_HOLD = (
    "hold_schedules cannot hold schedules that are read at a clock= or at the count of calls. Use "
    "schedule_clock='update' and no clock=, or leave hold_schedules out."
)


def guard(
    tx: optax.GradientTransformation,
    max_norm: ScalarOrSchedule | None = None,
    *,
    norm_type: float | str = 2.0,
    clip_value: ScalarOrSchedule | None = None,
    loss_scale: float | Literal["dynamic"] | LossScale | None = None,
    skip_nonfinite: bool = True,
    mask: masks.Mask = None,
    hold_schedules: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """torch's `scaler.unscale_`, `clip_grad_norm_`, `scaler.step` and `scaler.update` around `tx`.

    A skipped step leaves params, slots and step counts bit for bit as they were. Frozen and
    inactive parameters are neither measured nor checked.

    Unlike `optax.apply_if_finite`, it never gives up and applies a non-finite step.

    Args:
        tx: Any optax transformation.
        max_norm: The bound on the global norm of the unscaled gradients, if any.
        norm_type: The order of that norm.
        clip_value: The bound on each entry, if any. It applies after the norm's.
        loss_scale: A constant, "dynamic" or a `LossScale`. Differentiate `scale_loss(loss, state)`.
        skip_nonfinite: Whether to skip a step whose gradient norm is infinite or NaN.
        mask: The parameters to measure and clip, if some are frozen by other means than `frozen()`.
        hold_schedules: Whether the schedules of the guard and of `tx` stop at a skipped step,
            as in accelerate and the Hugging Face Trainer. By default they advance, as in a torch
            loop that always calls `scheduler.step()`.
    """
    scaling = _as_loss_scale(loss_scale)
    if scaling is not None and scaling.backoff_factor < 1 and not skip_nonfinite:
        raise ConfigError("guard: a dynamic loss scale overflows by design. Set skip_nonfinite.")
    inner, holds = stage_of(tx), checked("guard", "hold_schedules", hold_schedules, Flag)
    if holds and schedules_count_calls(inner):
        raise ConfigError(CANNOT_HOLD)
    return _Guard(
        inner=inner,
        max_norm=checked("guard", "max_norm", max_norm, Limit | None),
        norm_type=checked("guard", "norm_type", norm_type, NormType),
        clip_value=checked("guard", "clip_value", clip_value, Limit | None),
        scaling=scaling,
        skip_nonfinite=checked("guard", "skip_nonfinite", skip_nonfinite, Flag),
        mask=mask,
        hold_schedules=holds and skip_nonfinite,
    ).as_optax()


def scale_loss(loss: jax.Array, state: Any) -> jax.Array:
    """`loss`, in at least float32, times the loss scale that the guard in `state` will undo."""
    guards = find_states(state, GuardState)
    if len(guards) != 1:
        raise TreeError(
            f"scale_loss needs one guard around the whole optimizer, but found {len(guards)}. Use "
            "jaxoptim.guard(tx, loss_scale=...)."
        )
    (scale,) = jax.tree.leaves(guards[0].scale)  # Under nnx.Optimizer, it is in a Variable.
    return jnp.asarray(loss, widened(jnp.result_type(loss))) * scale


def loss_scale_of(stage: Stage) -> LossScale | None:
    """The settings of the outermost guard in `stage` that scales the loss, if one does."""
    return next((s.scaling for s in stage.walk() if isinstance(s, _Guard) and s.scaling), None)


class GuardState(NamedTuple):
    """The state of `guard`. `grad_norm` is the last step's, unscaled and before clipping."""

    scale: jax.Array
    clean_steps: jax.Array
    grad_norm: jax.Array
    skipped: jax.Array
    inner: Any
    calls: jax.Array


def _hold_counts(skips: Any, new: Tree, old: Tree) -> Tree:
    """`new`, with the scalars of `old` if the step is skipped. Its arrays have not moved then."""

    def hold(new: Any, old: Any) -> Any:
        if isinstance(new, Pool):
            return new.with_numbers(old, skips)
        # An accumulator drops only the micro-batch. If it ends its window, that is a real step.
        if isinstance(new, AccumulateState) or jnp.ndim(new) > 0:
            return new
        return choose(skips, old, new)

    return jax.tree.map(
        hold, new, old, is_leaf=lambda node: isinstance(node, AccumulateState | Pool)
    )


def _as_loss_scale(loss_scale: Any) -> LossScale | None:
    if loss_scale is None or isinstance(loss_scale, LossScale):
        return loss_scale
    if isinstance(loss_scale, str):
        checked("guard", "loss_scale", loss_scale, Literal["dynamic"])
        return LossScale()
    return LossScale.static(checked("guard", "loss_scale", loss_scale, PositiveNumber))


@dataclasses.dataclass(frozen=True, eq=False)
class _Guard(Wrapper):
    inner: Stage
    max_norm: ScalarOrSchedule | None
    norm_type: float
    clip_value: ScalarOrSchedule | None
    scaling: LossScale | None
    skip_nonfinite: bool
    mask: masks.Mask
    hold_schedules: bool

    def init(self, params: Tree) -> GuardState:
        chosen, inner = masks.resolve_static(self.mask, params, "mask"), self.inner.init(params)
        frozen = frozen_names(inner)
        with_frozen = {each for view in frozen & set(views_in(inner)) for each in lineage(view)}
        if partly := [n for n in chosen if n not in frozen and n in with_frozen and chosen[n]]:
            raise ConfigError(
                f"Some layers of {listing(partly)} are frozen, which a guard outside "
                "per_layer cannot leave out of its norm. Put the guard inside: "
                "per_layer(guard(tx, ...), glob)."
            )
        return GuardState(
            scale=jnp.asarray(1 if self.scaling is None else self.scaling.initial, jnp.float32),
            clean_steps=jnp.zeros((), jnp.int32),
            grad_norm=jnp.zeros((), jnp.float32),
            skipped=jnp.zeros((), jnp.int32),
            inner=inner,
            calls=jnp.zeros((), jnp.int32),
        )

    def around(
        self, method: Method, grads: Tree, state: GuardState, params: Tree, /, **extra: Any
    ) -> tuple[Tree, GuardState]:
        check_kind(state, GuardState, "guard")
        if self.hold_schedules and "clock" in extra:
            raise ConfigError(CANNOT_HOLD)
        frozen = frozen_names(state.inner)
        present = measured(grads, params, extra.get("active"), None)
        trained = {n: self._unscale(g, state.scale) for n, g in present.items() if n not in frozen}
        chosen = masks.resolve_static(self.mask, grads if params is None else params, "mask")
        watched = {name: gradient for name, gradient in trained.items() if chosen[name]}
        norm = self._norm({name: present[name] for name in watched}, watched, state)
        # A norm of order 0 or below can overlook an infinity.
        finite = jnp.isfinite(norm if self.norm_type > 0 else global_norm(watched))
        if isinstance(state.inner, AccumulateState) and extra.get("weight") is not None:
            finite |= jnp.all(extra["weight"] == 0)  # The accumulator leaves that gradient out.

        count = state.calls - state.skipped if self.hold_schedules else state.calls
        trained |= self._clip(watched, norm, extra.get("clock", count))
        # A frozen parameter's gradient was not checked, so no stage inside may see it.
        zeros = {n: jax.tree.map(jnp.zeros_like, g.grad) for n, g in present.items() if n in frozen}
        grads = with_leaves(grads, {name: g.grad for name, g in trained.items()} | zeros)
        asked = extra.get("proceed", True)
        if self.skip_nonfinite:
            extra["proceed"] = both(asked, finite)
        result, inner = method(grads, state.inner, params, **extra)
        skips = both(self.skip_nonfinite, both(asked, ~finite))
        if self.hold_schedules:
            inner = _hold_counts(skips, inner, state.inner)

        scale, clean_steps = state.scale, state.clean_steps
        if self.scaling is not None:
            rescaled = rescale(self.scaling, scale, clean_steps, finite)
            scale, clean_steps = (
                choose(asked, rescaled[0], scale),
                choose(asked, rescaled[1], clean_steps),
            )
        norm, calls = overwrite(state.grad_norm, norm), optax.safe_increment(state.calls)
        return result, GuardState(scale, clean_steps, norm, state.skipped + skips, inner, calls)

    def _norm(self, scaled: Gradients, unscaled: Gradients, state: GuardState) -> jax.Array:
        groups = [names for node in find_states(state.inner, RuleState) for names in node.groups]
        if self.scaling is not None or self.norm_type == 0:  # Scaled squares could overflow.
            return global_norm(unscaled, self.norm_type, groups)
        # XLA's CPU back end would write out each unscaled gradient before it sums its squares.
        return global_norm(scaled, self.norm_type, groups) / state.scale

    def _unscale(self, gradient: Gradient, scale: jax.Array) -> Gradient:
        # The state's scale is what `scale_loss` applies, even if restored from another guard.
        # The result stays wide: in half precision it would underflow, which the scale is to avoid.
        inverse = 1 / scale.astype(float)
        return map_values(lambda x: x * inverse, gradient, widen=self.scaling is not None)

    def _clip(
        self, gradients: dict[str, Gradient], norm: jax.Array, count: jax.Array
    ) -> dict[str, Gradient]:
        if self.max_norm is not None:
            gradients = shrink(gradients, norm, limit_at(self.max_norm, count))
        if self.clip_value is not None:
            gradients = clamp(gradients, limit_at(self.clip_value, count))
        return gradients
