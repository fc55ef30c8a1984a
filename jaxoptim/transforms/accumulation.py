"""Gradient accumulation: combines the gradients of several micro-batches into one update."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core.data import Data
from jaxoptim.core.errors import ConfigError
from jaxoptim.core.fields import NonNegativeNumber, PositiveCount, checked
from jaxoptim.core.gradients import Gradient, pair_up
from jaxoptim.core.lift import slot_like
from jaxoptim.core.names import Tree, map_named, named_leaves
from jaxoptim.core.numerics import both, cast_like, choose, no_update, widened
from jaxoptim.core.optax_adapter import stage_of
from jaxoptim.core.rows import Rows, add_rows
from jaxoptim.core.stage import Method, Stage
from jaxoptim.core.state import check_kind, find_states, frozen_names, unless_empty


def accumulate(
    tx: optax.GradientTransformation,
    every: int,
    reduction: Literal["mean", "sum"] = "mean",
    *,
    total_steps: int | None = None,
    schedule_clock: Literal["update", "call"] = "update",
) -> optax.GradientTransformationExtraArgs:
    """Accumulates gradients over a window of `every` calls, and then steps `tx` once.

    Gradients are accumulated in at least float32, and `Rows` in a dense table. A parameter is
    active if it was active in any micro-batch of the window. Unlike with `optax.MultiSteps`, the
    calls that only accumulate do not touch the state of `tx`. A non-finite micro-batch affects only
    its own window, and `accumulate(guard(tx), ...)` skips that window.

    `update` accepts two more keywords:

    - `flush=True` closes the window early.
    - `weight=n` counts the micro-batch n times, so `tx` receives Σ n·g / Σ n, or Σ n·g for a sum.
      If the loss is a mean over tokens, pass the number of tokens. The default weight is 1.

    A weight of 0 excludes the gradient, even if it is NaN. A window whose weights are all 0 only
    advances the schedules. A negative or non-finite weight raises an error. Under jit, where that
    is not possible, it makes the window NaN.

    Args:
        tx: Any optax transformation.
        every: The number of micro-batches in a window.
        reduction: Whether `tx` receives the mean or the sum of their gradients.
        total_steps: The number of calls in the run. If given, the last call closes its window.
        schedule_clock: Whether the schedules of jaxoptim's optimizers count updates or calls. With
            "call", an update uses the learning rate of its last micro-batch.
    """
    return Accumulation(every, reduction, total_steps, schedule_clock).wrap(tx)


@dataclasses.dataclass(frozen=True)
class Accumulation(Data, kind="accumulation"):
    """The settings of `accumulate` as plain data, for a `Recipe`."""

    every: PositiveCount
    reduction: Literal["mean", "sum"] = "mean"
    total_steps: PositiveCount | None = None
    schedule_clock: Literal["update", "call"] = "update"

    def wrap(self, tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
        """`accumulate(tx, ...)` with these settings."""
        return _Accumulator(self, stage_of(tx)).as_optax()


def _accumulation_of(stage: Stage) -> Accumulation | None:
    """The settings of the outermost `accumulate` in `stage`, if it has one."""
    return next((each.settings for each in stage.walk() if isinstance(each, _Accumulator)), None)


def schedules_count_calls(stage: Stage) -> bool:
    """Whether `stage` accumulates, with schedules that count calls."""
    settings = _accumulation_of(stage)
    return settings is not None and settings.schedule_clock == "call"


class AccumulateState(NamedTuple):
    """The state of `accumulate`.

    Attributes:
        calls: The number of calls of `update` so far.
        pending: The number of micro-batches in the open window.
        total: The weighted sum of their gradients, as a tree like params with frozen leaves masked.
            When `pending` is 0, it still holds the last window and is ignored.
        touched: Whether each parameter was active in any of them, in the order of the names.
        inner: The state of the wrapped transformation.
        weight: The sum of the weights of the pending micro-batches.
        updates: The number of windows that have been closed.
    """

    calls: jax.Array
    pending: jax.Array
    total: Tree
    touched: jax.Array
    inner: Any
    weight: jax.Array
    updates: jax.Array


@dataclasses.dataclass(frozen=True, eq=False)
class _Accumulator(Stage):
    settings: Accumulation
    inner: Stage

    def init(self, params: Tree) -> AccumulateState:
        inner = self.inner.init(params)
        frozen = frozen_names(inner)
        return AccumulateState(
            calls=jnp.zeros((), jnp.int32),
            pending=jnp.zeros((), jnp.int32),
            total=map_named(
                lambda n, p: optax.MaskedNode() if n in frozen else slot_like(p), params
            ),
            touched=unless_empty(params, lambda: jnp.zeros(len(named_leaves(params)), bool)),
            inner=inner,
            weight=jnp.zeros((), float),
            updates=jnp.zeros((), jnp.int32),
        )

    def update(
        self, updates: Tree, state: Any, params: Tree = None, **extra: Any
    ) -> tuple[Tree, AccumulateState]:
        def wide_update(*arguments: Any, **extra: Any) -> tuple[Tree, Any]:
            updates, inner = self.inner.update(*arguments, **extra)
            return jax.tree.map(cast_like, updates, idle()), inner

        def idle() -> Tree:
            like = updates if params is None else params
            return jax.tree.map(_no_wide_update, like)

        return self._run(wide_update, idle, updates, state, params, extra)

    def step(self, grads: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
        return self._run(self.inner.step, lambda: params, grads, state, params, extra)

    def _run(
        self,
        method: Method,
        idle: Callable[[], Tree],
        grads: Tree,
        state: AccumulateState,
        params: Tree,
        extra: dict[str, Any],
    ) -> tuple[Tree, AccumulateState]:
        check_kind(state, AccumulateState, "accumulate")
        proceed = extra.pop("proceed", True)
        weight = _checked_weight(extra.pop("weight", None), state.weight.dtype)
        counts = proceed if weight is None else both(proceed, weight != 0)
        gradients = pair_up(grads, params, extra.pop("active", None), counts)
        names, like = sorted(gradients), grads if params is None else params
        touched = state.touched | jnp.asarray([gradients[n].active for n in names] or False)
        pending, calls = state.pending + proceed, optax.safe_increment(state.calls)
        weights = state.weight + choose(proceed, 1 if weight is None else weight, 0)
        if self.settings.schedule_clock == "call":
            extra.setdefault("clock", state.calls)
        if weight is not None:
            extra["proceed"] = weights != 0
            # This window is one micro-batch of the inner accumulator.
            if find_states(state.inner, AccumulateState):
                extra["weight"] = weights if self.settings.reduction == "mean" else None

        full = (pending >= self.settings.every) | jnp.asarray(extra.get("flush", False), bool)
        if self.settings.total_steps is not None:
            full |= calls == self.settings.total_steps
        full &= pending > 0

        # One in-place pass clears the last window, adds the gradient and, if the window is full,
        # takes the mean. It clears with a select, because multiplying by 0 would keep a NaN.
        def add_to_window(name: str, total: jax.Array) -> jax.Array:
            total = _add(jnp.where(state.pending > 0, total, 0), gradients[name], weight)
            return total * share.astype(total.dtype) if self.settings.reduction == "mean" else total

        share = 1 / jnp.where(full & (weights != 0), weights, 1)
        total = map_named(add_to_window, state.total)

        def close() -> tuple[Tree, Any]:
            totals = named_leaves(total)
            window = map_named(lambda n, x: totals[n] if n in totals else jnp.zeros_like(x), like)
            active = {n: gradients[n].active is True or touched[i] for i, n in enumerate(names)}
            result, inner = method(window, state.inner, params, active=active, **extra)
            return result, jax.tree.map(cast_like, inner, state.inner)

        def wait() -> tuple[Tree, Any]:
            return idle(), state.inner

        if isinstance(full, jax.core.Tracer):
            result, inner = jax.lax.cond(full, close, wait)
        else:  # Outside jit, a cond would be compiled again at every call.
            result, inner = close() if full else wait()
        return result, AccumulateState(
            calls=calls,
            pending=jnp.where(full, 0, pending),
            total=total,
            touched=(touched & ~full).astype(state.touched.dtype),
            inner=inner,
            weight=jnp.where(full, 0, weights),
            updates=state.updates + full,
        )


def _checked_weight(weight: Any, dtype: Any) -> jax.Array | None:
    """`weight` as a scalar. An invalid traced value cannot raise an error, so it becomes NaN."""
    if weight is None:
        return None
    if not isinstance(weight, jax.core.Tracer):
        return jnp.asarray(checked("accumulate", "weight", weight, NonNegativeNumber), dtype)
    if weight.size != 1:
        raise ConfigError(
            f"accumulate: weight should be a single number, but has shape {weight.shape}. Pass "
            "the micro-batch's total, such as mask.sum()."
        )
    weight = jnp.asarray(weight, dtype).reshape(())
    return jnp.where(weight >= 0, weight, jnp.nan)


def _no_wide_update(leaf: jax.Array) -> jax.Array:
    """A zero update in the wide dtype that master weights need. Frozen integers stay integers.

    Both branches of the `cond` must return the same dtype.
    """
    dtype = jnp.result_type(leaf)
    return no_update(leaf, widened(dtype) if jnp.issubdtype(dtype, jnp.inexact) else dtype)


def _add(total: jax.Array, gradient: Gradient, weight: jax.Array | None) -> jax.Array:
    def weighted(values: jax.Array) -> jax.Array:
        values = jnp.asarray(values, total.dtype)  # In half precision the product could overflow.
        return values if weight is None else values * weight.astype(total.dtype)

    grad, _, active = gradient
    if active is False:
        return total
    if isinstance(grad, Rows):
        return add_rows(total, Rows(grad.indices, choose(active, weighted(grad.values), 0)))
    return total + gradient._replace(grad=weighted(grad)).dense()
