"""Wrappers that start an optimizer's step count above 0, or reset its state."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core.errors import TreeError
from jaxoptim.core.names import Tree
from jaxoptim.core.optax_adapter import stage_of
from jaxoptim.core.skipping import hold_unless
from jaxoptim.core.stage import Method, Stage, Wrapper
from jaxoptim.core.state import RuleState, find_states, map_states, packed_like
from jaxoptim.transforms.accumulation import schedules_count_calls


def starting_at(
    tx: optax.GradientTransformation, step: int
) -> optax.GradientTransformationExtraArgs:
    """`tx` with each parameter's step count starting at `step`. Schedules still start at 0."""
    return _HeadStart(stage_of(tx), step).as_optax()


def resetting(
    tx: optax.GradientTransformation, rate: Callable[[jax.Array], Any]
) -> optax.GradientTransformationExtraArgs:
    """Wraps `tx` so that the state of its towers is reset whenever the value of `rate` changes.

    `rate` is evaluated at the same step as the schedules of the optimizers in `tx`.
    """
    return _Resetter(stage_of(tx), rate).as_optax()


@dataclasses.dataclass(frozen=True, eq=False)
class _HeadStart(Wrapper):
    inner: Stage
    start: int

    def init(self, params: Tree) -> Any:
        def ahead(node: RuleState) -> RuleState:
            if not node.names or "step" not in node.scalars:
                return node
            return node._replace(scalars=node.scalars | {"step": node.scalars["step"] + self.start})

        return map_states(ahead, self.inner.init(params), RuleState)

    def around(
        self, method: Method, grads: Tree, state: Any, params: Tree, /, **extra: Any
    ) -> tuple[Tree, Any]:
        return method(grads, state, params, **extra)


class ResetState(NamedTuple):
    """The state of `resetting`: the number of calls, and the last call's rate (−1 if unknown)."""

    calls: jax.Array
    rate: jax.Array
    inner: Any


def forget_rate(state: Any) -> Any:
    """Marks the last rate as unknown, so that the next call does not reset the state."""
    return map_states(lambda n: n._replace(rate=jnp.full_like(n.rate, -1)), state, ResetState)


@dataclasses.dataclass(frozen=True, eq=False)
class _Resetter(Wrapper):
    inner: Stage
    rate: Callable[[jax.Array], Any]

    def init(self, params: Tree) -> ResetState:
        return ResetState(jnp.zeros((), jnp.int32), jnp.zeros((), float), self.inner.init(params))

    def around(
        self, method: Method, grads: Tree, state: ResetState, params: Tree, /, **extra: Any
    ) -> tuple[Tree, ResetState]:
        if params is None:
            raise TreeError("reset_on_rate_change reads the parameters. Pass them to update.")
        adjust = extra.get("adjust_rate") or (lambda rate: rate)
        rules = [] if schedules_count_calls(self.inner) else find_states(state.inner, RuleState)
        clock = jax.tree.leaves(rules[0].count if rules else state.calls)[0]
        rate = jnp.asarray(adjust(self.rate(clock)), state.rate.dtype)
        unchanged = (rate == state.rate) | (state.calls == 0) | (state.rate < 0)
        fresh = iter(
            find_states(
                packed_like(state.inner, self.inner.init(params)), optax.MultiTransformState
            )
        )

        def reset(towers: Any) -> Any:
            first = next(fresh)
            if isinstance(towers.inner_states, dict):  # A state may have been saved without pools.
                first = first._replace(inner_states=dict(first.inner_states))
            return hold_unless(unchanged, towers, first)

        inner = map_states(reset, state.inner, optax.MultiTransformState)
        result, inner = method(grads, inner, params, **extra)
        return result, ResetState(optax.safe_increment(state.calls), rate, inner)
