"""Lookahead: keeps slow weights, and regularly pulls the parameters back towards them."""

import dataclasses
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core.data import Data
from jaxoptim.core.errors import TreeError
from jaxoptim.core.fields import Flag, PositiveCount, number
from jaxoptim.core.gradients import pair_up
from jaxoptim.core.names import Tree, map_named, named_leaves, with_leaves
from jaxoptim.core.numerics import both, lerp, widened
from jaxoptim.core.optax_adapter import stage_of
from jaxoptim.core.stage import Stage
from jaxoptim.core.state import check_kind, find_states, frozen_names, unless_empty
from jaxoptim.transforms.accumulation import AccumulateState
from jaxoptim.transforms.guard import GuardState


def lookahead(
    tx: optax.GradientTransformation,
    alpha: float = 0.5,
    k: int = 5,
    *,
    starts_at_sync: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Wraps `tx` in Lookahead (Zhang et al., 2019), as SLM-Lab implements it.

    After every k-th step, the slow weights φ and the parameters θ are synchronized:

        φ ← φ + α·(θ − φ)          θ ← φ

    `tx` keeps its slots. A parameter that is inactive in that step is not synchronized. A call does
    not count as a step if an inner `guard` skips it, or if an inner `accumulate` only accumulates.

    `optax.lookahead` needs a special container for the parameters. Here they stay a plain tree, and
    φ is part of the state.

    Args:
        tx: Any optax transformation.
        alpha: The step size α of the slow weights.
        k: The number of steps between synchronizations.
        starts_at_sync: If False, φ starts as the parameters given to `init`. If True, as in timm,
            each φ starts as θ at its first synchronization, which therefore changes nothing.
    """
    return Lookahead(alpha, k, starts_at_sync).wrap(tx)


@dataclasses.dataclass(frozen=True)
class Lookahead(Data, kind="lookahead"):
    """The settings of `lookahead` as plain data, for a `Recipe`."""

    alpha: Annotated[float, number(ge=0, le=1)] = 0.5
    k: PositiveCount = 5
    starts_at_sync: Flag = False

    def wrap(self, tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
        """`lookahead(tx, ...)` with these settings."""
        return SlowWeights(self, stage_of(tx)).as_optax()


class LookaheadState(NamedTuple):
    """The state of `lookahead`. `slow` is a tree like params, with frozen leaves masked."""

    count: jax.Array  # type: ignore[assignment]
    slow: Tree
    inner: Any


class SyncState(NamedTuple):
    """`LookaheadState.inner` with `starts_at_sync`. `synced` says which φ are initialized."""

    synced: Any
    inner: Any


@dataclasses.dataclass(frozen=True, eq=False)
class SlowWeights(Stage):
    settings: Lookahead
    inner: Stage

    def init(self, params: Tree) -> LookaheadState:
        inner = self.inner.init(params)
        frozen = frozen_names(inner)
        # A copy, because one buffer cannot be donated as both a parameter and its slow weight.
        slow = map_named(
            lambda n, p: (
                optax.MaskedNode() if n in frozen else jnp.array(p, widened(jnp.result_type(p)))
            ),
            params,
        )
        if self.settings.starts_at_sync:
            synced = unless_empty(params, lambda: {n: jnp.array(False) for n in named_leaves(slow)})
            inner = SyncState(synced, inner)
        return LookaheadState(jnp.zeros((), jnp.int32), slow, inner)

    def update(
        self, updates: Tree, state: Any, params: Tree = None, **extra: Any
    ) -> tuple[Tree, LookaheadState]:
        if params is None:
            raise TreeError("lookahead reads the parameters. Call update(grads, state, params).")
        check_kind(state, LookaheadState, "lookahead")
        grads, before, synced = updates, state.inner, {}
        if self.settings.starts_at_sync:
            check_kind(before, SyncState, "lookahead")
            before, synced = before.inner, named_leaves(before.synced)
        updates, inner = self.inner.update(grads, before, params, **extra)
        proceed = both(extra.get("proceed", True), _stepped(before, inner))
        gradients = pair_up(grads, params, extra.get("active"), proceed)
        count = state.count + proceed
        changes, slow = named_leaves(updates), named_leaves(state.slow)
        for name, old in slow.items():
            param, update = gradients[name].param, changes[name]
            sync = both(gradients[name].active, count % self.settings.k == 0)
            fast = jnp.asarray(param, old.dtype) + update
            pulled = lerp(old, fast, self.settings.alpha)
            if name in synced:
                pulled, synced[name] = jnp.where(synced[name], pulled, fast), synced[name] | sync
            slow[name] = jnp.where(sync, pulled, old).astype(old.dtype)
            changes[name] = jnp.where(sync, slow[name] - param, update)
        if self.settings.starts_at_sync:
            inner = SyncState(with_leaves(state.inner.synced, synced), inner)
        return with_leaves(updates, changes), LookaheadState(
            count, with_leaves(state.slow, slow), inner
        )


def _stepped(old: Any, new: Any) -> Any:
    """Whether the step from `old` to `new` reached the towers, and no wrapper stopped it."""
    kinds: Any = GuardState | AccumulateState | optax.MultiTransformState
    stepped = True
    for before, after in zip(find_states(old, kinds), find_states(new, kinds), strict=True):
        if isinstance(after, GuardState | AccumulateState):
            own = (
                after.skipped == before.skipped
                if isinstance(after, GuardState)
                else after.pending == 0
            )
            stepped = both(stepped, both(own, _stepped(before.inner, after.inner)))
    return stepped
