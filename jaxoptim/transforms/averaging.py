"""A running average of the parameters."""

import dataclasses
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core.data import Data
from jaxoptim.core.errors import TreeError
from jaxoptim.core.fields import Count, Flag, PositiveCount, PositiveNumber, number
from jaxoptim.core.names import Tree, map_named, named_leaves
from jaxoptim.core.numerics import as_float, both, lerp, power, widened
from jaxoptim.core.optax_adapter import stage_of
from jaxoptim.core.stage import Stage
from jaxoptim.core.state import check_kind, find_states, frozen_names, slots_by_name
from jaxoptim.core.views import as_leaves, piece_at, with_views
from jaxoptim.transforms.accumulation import AccumulateState

_Decay = Annotated[float, number(ge=0, le=1)]
_ACCUMULATORS: Any = AccumulateState | optax.MultiStepsState


def average_weights(
    tx: optax.GradientTransformation, decay: float | None = 0.999, **settings: Any
) -> optax.GradientTransformationExtraArgs:
    """`tx`, with a running average of the parameters in its state. After each update,

        θ̄ ← θ̄ + (1 − decay)·(θ − θ̄)

    `averaged_params` reads θ̄, which is at least float32. The updates are those of `tx`, whereas
    `optax.ema` averages the updates. If `tx` accumulates, only the call that ends a window counts
    as an update. A step that a `guard` in `tx` skips does count, as in a torch loop.

    Args:
        tx: Any optax transformation.
        decay: The share of the old average. None gives each sample the same weight, as SWA does.
        **settings: The other fields of `jaxoptim.Average`.
    """
    return Average(decay, **settings).wrap(tx)


@dataclasses.dataclass(frozen=True)
class Average(Data, kind="average"):
    """The settings of `average_weights` as plain data, for a `Recipe`. Updates count from 0.

    Attributes:
        decay: The share of the old average, or None for a plain mean of the samples.
        start: No sample is taken before this update.
        every: Only an update whose number is a multiple of this gives a sample.
        copy_first: Whether the first sample replaces the average, as in torch's `AveragedModel`.
            It always does in a plain mean or after a `start`. Otherwise the average begins at the
            parameters given to `init`.
        warmup_power: If given as p, the decay after n samples is at most 1 − (1 + n/γ)⁻ᵖ.
        warmup_gamma: The γ of that warm-up.
        min_decay: The lowest decay in that warm-up.
    """

    decay: _Decay | None = 0.999
    _: dataclasses.KW_ONLY
    start: Count = 0
    every: PositiveCount = 1
    copy_first: Flag = False
    warmup_power: PositiveNumber | None = None
    warmup_gamma: PositiveNumber = 1.0
    min_decay: _Decay = 0.0

    def wrap(self, tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
        """`average_weights(tx, ...)` with these settings."""
        return _Averager(self, stage_of(tx)).as_optax()


class AverageState(NamedTuple):
    """The state of `average_weights`.

    Attributes:
        steps: The updates so far.
        samples: The samples in the average: torch's `n_averaged`.
        average: A tree like params, masked where those are frozen.
        inner: The wrapped transformation's state.
    """

    steps: jax.Array
    samples: jax.Array
    average: Tree
    inner: Any


def samples_after(settings: Average, updates: int) -> int:
    """How many samples an average holds that has been kept from update 0 on."""
    has_initial = not (settings.copy_first or settings.start or settings.decay is None)
    first = -(-settings.start // settings.every) * settings.every
    return len(range(first, updates, settings.every)) + has_initial


@dataclasses.dataclass(frozen=True, eq=False)
class _Averager(Stage):
    settings: Average
    inner: Stage

    def init(self, params: Tree) -> AverageState:
        inner = self.inner.init(params)
        frozen = frozen_names(inner)

        def first(name: str, param: Any) -> Any:
            dtype = jnp.result_type(param)
            if name in frozen or not jnp.issubdtype(dtype, jnp.inexact):
                return optax.MaskedNode()
            return jnp.array(param, widened(dtype))  # A copy, so that both can be donated.

        samples = jnp.asarray(samples_after(self.settings, 0), jnp.int32)
        return AverageState(jnp.zeros((), jnp.int32), samples, map_named(first, params), inner)

    def update(
        self, updates: Tree, state: Any, params: Tree = None, **extra: Any
    ) -> tuple[Tree, AverageState]:
        if params is None:
            raise TreeError("average_weights reads the parameters. Pass them to update.")
        check_kind(state, AverageState, "average_weights")
        updates, inner = self.inner.update(updates, state.inner, params, **extra)
        return updates, self._sampled(state, inner, optax.apply_updates(params, updates), extra)

    def step(self, grads: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
        check_kind(state, AverageState, "average_weights")
        params, inner = self.inner.step(grads, state.inner, params, **extra)
        return params, self._sampled(state, inner, params, extra)

    def _sampled(self, state: AverageState, inner: Any, params: Tree, extra: Any) -> AverageState:
        is_update = both(extra.get("proceed", True), _ends_window(inner))
        is_due = (state.steps >= self.settings.start) & (state.steps % self.settings.every == 0)
        takes, weight, new = both(is_update, is_due), self._weight(state), named_leaves(params)

        def fold(name: str, old: jax.Array) -> jax.Array:
            return jnp.where(takes, lerp(old, new[name], weight).astype(old.dtype), old)

        average = map_named(fold, state.average)
        return AverageState(state.steps + is_update, state.samples + takes, average, inner)

    def _weight(self, state: AverageState) -> jax.Array:
        """The share of the next sample. In float32 it keeps digits that a decay would lose."""
        settings, samples = self.settings, as_float(state.samples)
        weight: Any = 1 / (samples + 1) if settings.decay is None else 1 - settings.decay
        if settings.warmup_power is not None:
            early = power(1 + samples / settings.warmup_gamma, -settings.warmup_power)
            weight = jnp.minimum(jnp.maximum(weight, early), 1 - settings.min_decay)
        return jnp.where(samples == 0, 1.0, weight)


def _ends_window(state: Any) -> Any:
    """Whether the last call got through each accumulator in `state`."""
    ends = True
    for node in find_states(state, _ACCUMULATORS):
        if isinstance(node, AccumulateState):
            ends = both(ends, both(node.pending == 0, _ends_window(node.inner)))
        else:
            ends = both(ends, node.mini_step == 0)
    return ends


def wide_averages(state: Any, params: Tree) -> dict[str, jax.Array]:
    """What `average_weights` has averaged, by name and not yet rounded to the params' dtypes."""
    current = with_views(named_leaves(params), state, piece_at)
    averages = {
        name: jnp.where(jax.tree.leaves(node.samples)[0] > 0, average, current[name])
        for node in find_states(state, AverageState)
        for name, average in named_leaves(node.average).items()
        if name in current
    }
    return as_leaves(averages, current, state)


def _asgd_averages(state: Any, params: Tree) -> dict[str, jax.Array]:
    current = with_views(named_leaves(params), state, piece_at)
    averages = {
        name: jnp.where(slots["step"] > 0, slots["ax"], current[name])
        for name, slots in slots_by_name(state).items()
        if "ax" in slots and name in current
    }
    return as_leaves(averages, current, state)


def averaged_params(state: Any, params: Tree) -> Tree:
    """The running average of `average_weights`, or else of ASGD, as a tree like `params`.

    A parameter that is frozen, or that has given no sample yet, stays as it is.
    """
    averages = wide_averages(state, params) or _asgd_averages(state, params)
    if not averages:
        raise TreeError(
            "This state holds no average of these parameters. Pass the state of "
            "jaxoptim.average_weights or jaxoptim.asgd, and the parameters that it trains."
        )
    return map_named(lambda n, p: averages[n].astype(p.dtype) if n in averages else p, params)
