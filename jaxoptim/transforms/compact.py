"""Keeps an optimizer's state in fewer bits."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core import remainders, rounding
from jaxoptim.core.errors import ConfigError, TreeError, listing
from jaxoptim.core.fields import checked
from jaxoptim.core.names import Tree, map_named, named_leaves, with_leaves
from jaxoptim.core.optax_adapter import stage_of
from jaxoptim.core.stage import Stage
from jaxoptim.core.state import RuleState, check_kind, find_states, frozen_names, served_names
from jaxoptim.core.storage import ALL_SLOTS, Storage, storing_as
from jaxoptim.transforms.lookahead import SlowWeights
from jaxoptim.transforms.master_weights import Masters, MasterState, is_half, update_to, widen


def compact(
    tx: optax.GradientTransformation, slots: Storage = "bfloat16"
) -> optax.GradientTransformationExtraArgs:
    """`tx`, with its slots in 16 or 8 bits, and an 8-bit remainder instead of each master weight.

    The arithmetic stays in float32, and only what is stored is rounded. The rounding is
    stochastic, so small changes add up as they should. It needs no random key, it does not depend
    on the sharding, and a restored run continues bit for bit. The result is close to float32's, but
    not equal to it.

    A bfloat16 or float16 parameter gets a remainder: one more byte for what rounding cut off. It
    replaces any `master_weights` in `tx`. Updates of such parameters are float32.

    These stay in float32: the sum of `accumulate`, the copies that `lookahead` and
    `average_weights` keep, the slots of complex parameters, and a rule's `wide_slots`.

    Args:
        tx: jaxoptim's optimizers or your own rules, under any chain or wrapper.
        slots: "bfloat16", or "int8" with a float32 scale for each row. Under "int8", vectors and
            matrices with rows of under 32 entries get bfloat16.
    """
    return _compacted(stage_of(tx), checked("compact", "slots", slots, Storage)).as_optax()


class CompactState(NamedTuple):
    """The state of `compact`.

    Attributes:
        steps: The steps taken, which seed the rounding.
        remainders: A tree like params, masked where a parameter is wide or frozen.
        inner: The wrapped transformation's state.
    """

    steps: jax.Array
    remainders: Tree
    inner: Any


def _compacted(stage: Stage, storage: Storage) -> Stage:
    """`stage`, with `_Compact` directly around the first stage that makes or changes updates.

    Further out, it would hand float32 copies of all parameters to the branches of `accumulate`.
    """
    if isinstance(stage, Masters | _Compact):
        return _compacted(stage.inner, storage)
    if hasattr(stage, "inner") and not isinstance(stage, SlowWeights):
        return stage.with_parts([_compacted(stage.inner, storage)])
    return _Compact(_without_masters(stage), storage)


def _without_masters(stage: Stage) -> Stage:
    if not any(isinstance(each, Masters | _Compact) for each in stage.walk()):
        return stage
    parts = [_without_masters(part) for part in stage.parts()]
    return parts[0] if isinstance(stage, Masters | _Compact) else stage.with_parts(parts)


@dataclasses.dataclass(frozen=True, eq=False)
class _Compact(Stage):
    inner: Stage
    storage: Storage

    def init(self, params: Tree) -> CompactState:
        with storing_as({ALL_SLOTS: self.storage}):
            inner = self.inner.init(params)
        _check_inner(inner, params)
        halves = {n for n, p in named_leaves(params).items() if is_half(p)} - frozen_names(inner)
        zeros = map_named(
            lambda name, p: remainders.zeros(p) if name in halves else optax.MaskedNode(), params
        )
        return CompactState(jnp.zeros((), jnp.int32), zeros, inner)

    def update(
        self, updates: Tree, state: Any, params: Tree = None, **extra: Any
    ) -> tuple[Tree, CompactState]:
        before = _weights(state, params)
        wide = with_leaves(params, before)
        updates, inner = self.inner.update(widen(updates), state.inner, wide, **extra)
        changes, old = named_leaves(updates), named_leaves(params)
        after = {name: weight + changes[name] for name, weight in before.items()}
        halves, state = _stored(state._replace(inner=inner), params, before, after, extra)
        return with_leaves(updates, {n: update_to(old[n], x) for n, x in halves.items()}), state

    def step(self, grads: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
        before = _weights(state, params)
        wide = with_leaves(params, before)
        wide, inner = self.inner.step(widen(grads), state.inner, wide, **extra)
        after = named_leaves(wide)
        halves, state = _stored(state._replace(inner=inner), params, before, after, extra)
        return optax.tree.cast_like(with_leaves(wide, halves), params), state


def _check_inner(state: Any, params: Tree) -> None:
    nodes = find_states(state, RuleState)
    whole = {name for node in nodes if node.shared for name in node.names}
    if others := sorted(named_leaves(params).keys() - served_names(state) | whole):
        raise ConfigError(
            f"compact cannot store the state of {listing(others)}, which have L-BFGS or an "
            "optimizer that is not jaxoptim's. Use jaxoptim.adamw or another of jaxoptim's "
            "optimizers, or give them a tower and put compact around the other towers only."
        )
    if find_states(state, MasterState | CompactState):  # type: ignore[arg-type]
        raise ConfigError(
            "compact found master_weights or another compact inside a plain optax stage. Remove "
            "the inner one: the outer compact does its job."
        )


def _weights(state: CompactState, params: Tree) -> dict[str, jax.Array]:
    """The float32 value of each parameter that has a remainder."""
    check_kind(state, CompactState, "compact")
    rests, halves = named_leaves(state.remainders), named_leaves(params)
    if rests and params is None:
        raise TreeError("compact reads half-precision parameters. Pass them to update.")
    if odd := [name for name in rests if name not in halves or not is_half(halves[name])]:
        raise TreeError(
            f"compact's state was made for half-precision {listing(odd)}, but these parameters "
            "are missing or have another dtype. Call init on the parameters that you train."
        )
    return {name: remainders.joined(halves[name], rest) for name, rest in rests.items()}


def _stored(
    state: CompactState,
    params: Tree,
    before: dict[str, jax.Array],
    after: dict[str, jax.Array],
    extra: dict[str, Any],
) -> tuple[dict[str, jax.Array], CompactState]:
    """The new half-precision weights, still as float32, and the state with their remainders."""
    halves, rests, new = named_leaves(params), named_leaves(state.remainders), {}
    seeds = rounding.seeds((f"remainder of {name}" for name in rests), state.steps)
    for name, seed in zip(before, seeds, strict=True):
        half, rest = remainders.split(after[name], halves[name].dtype, seed)
        # Splitting an unchanged weight again could give another pair for the same value.
        same = after[name] == before[name]
        new[name] = jnp.where(same, halves[name], half)
        rests[name] = jnp.where(same, rests[name], rest).astype(jnp.int8)
    steps = state.steps + extra.get("proceed", True)
    return new, CompactState(steps, with_leaves(state.remainders, rests), state.inner)
