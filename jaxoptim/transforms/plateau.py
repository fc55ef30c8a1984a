"""Lowers the learning rate when a metric stops improving."""

import dataclasses
import math
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core.data import Data
from jaxoptim.core.errors import ConfigError, TreeError, listing
from jaxoptim.core.fields import Count, NonNegativeNumber, Number, PositiveCount, Scalar, number
from jaxoptim.core.names import Tree, map_named, named_leaves
from jaxoptim.core.numerics import as_float, log, power
from jaxoptim.core.optax_adapter import stage_of
from jaxoptim.core.stage import Stage
from jaxoptim.core.state import check_kind, find_states, map_states, served_names


def reduce_on_plateau(
    tx: optax.GradientTransformation,
    mode: Literal["min", "max"] = "min",
    factor: float = 0.1,
    patience: int = 10,
    threshold: float = 1e-4,
    threshold_mode: Literal["rel", "abs"] = "rel",
    cooldown: int = 0,
    min_lr: float = 0.0,
    eps: float = 1e-8,
) -> optax.GradientTransformationExtraArgs:
    """torch's `ReduceLROnPlateau` around `tx`, with torch's arguments.

    `update(..., value=metric)` is `optimizer.step()` and then `scheduler.step(metric)`. Without
    `value` the scheduler does not step. For a metric that is known only after the update, such as
    an epoch's validation loss, use `report_metric`.

    jaxoptim's optimizers use the lower rate, in every tower. For a plain optax optimizer, the
    updates are scaled instead. Its rate is unknown, so `min_lr` is refused and `eps` has no effect.
    `optax.contrib.reduce_on_plateau` lowers the rate one call sooner, and has neither "max" nor
    `eps`.
    """
    settings = Plateau(mode, factor, patience, threshold, threshold_mode, cooldown, min_lr, eps)
    return settings.wrap(tx)


def report_metric(state: Any, metric: Scalar) -> Any:
    """`scheduler.step(metric)` between two updates. Returns the optimizer's new state."""
    nodes = find_states(state, PlateauState)
    if not nodes:
        raise TreeError("Nothing in this state reads a metric. Use jaxoptim.reduce_on_plateau.")
    for flag in jax.tree.leaves([node.reported for node in nodes]):
        if not isinstance(flag, jax.core.Tracer) and flag:
            raise TreeError("The last metric has not been read yet. Report one between updates.")

    def fill(old: Tree, value: Any) -> Tree:  # Under nnx.Optimizer, `old` is a Variable.
        return jax.tree.map(lambda x: jnp.full_like(x, value), old)

    def report(node: PlateauState) -> PlateauState:
        return node._replace(metric=fill(node.metric, metric), reported=fill(node.reported, True))

    return map_states(report, state, PlateauState)


class Patience(NamedTuple):
    """What the scheduler remembers, under torch's names, and how often it has cut the rate."""

    best: jax.Array
    num_bad_epochs: jax.Array
    cooldown_counter: jax.Array
    cuts: jax.Array


class PlateauState(NamedTuple):
    """The state of `reduce_on_plateau`. If `reported`, `metric` waits for the next update."""

    patience: Any  # A `Patience`, or the larger memory of `Greedy`.
    metric: jax.Array
    reported: jax.Array
    calls: jax.Array
    inner: Any


@dataclasses.dataclass(frozen=True)
class Plateau(Data, kind="plateau"):
    """The settings of `reduce_on_plateau` as plain data, for a `Recipe`.

    The `value=` of call b, counted from 0, is read only if b ≥ `start` and `every` divides b + 1.
    """

    mode: Literal["min", "max"] = "min"
    factor: Annotated[float, number(gt=0, lt=1)] = 0.1
    patience: Count = 10
    threshold: Number = 1e-4
    threshold_mode: Literal["rel", "abs"] = "rel"
    cooldown: Count = 0
    min_lr: NonNegativeNumber = 0.0
    eps: NonNegativeNumber = 1e-8
    start: Count = 0
    every: PositiveCount = 1

    def wrap(self, tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
        """`reduce_on_plateau(tx, ...)` with these settings."""
        return Reducer(self, stage_of(tx)).as_optax()


def plateau_modes(stage: Stage) -> set[tuple[str | None, str]]:
    """The kind and the mode of each plateau in `stage`."""
    found = (each.settings for each in stage.walk() if isinstance(each, Reducer))
    return {(settings.kind, settings.mode) for settings in found}


def no_patience(settings: Plateau) -> Patience:
    """The memory of a scheduler that has seen no metric."""
    worst = as_float(math.inf if settings.mode == "min" else -math.inf)
    return Patience(worst, *(jnp.zeros((), jnp.int32) for _ in range(3)))


def improves(settings: Plateau, best: jax.Array, metric: jax.Array) -> jax.Array:
    """Whether `metric` is better than `best` by more than the threshold."""
    sign = 1 if settings.mode == "max" else -1
    margin = sign * settings.threshold
    bar = best * (1 + margin) if settings.threshold_mode == "rel" else best + margin
    return sign * metric > sign * bar


def _observe(settings: Plateau, old: Patience, metric: jax.Array) -> Patience:
    better = improves(settings, old.best, metric)
    cooling = old.cooldown_counter > 0
    bad = jnp.where(better | cooling, 0, old.num_bad_epochs + 1)
    cut = bad > settings.patience
    return Patience(
        best=jnp.where(better, metric, old.best),
        num_bad_epochs=jnp.where(cut, 0, bad),
        cooldown_counter=jnp.where(cut, settings.cooldown, old.cooldown_counter - cooling),
        cuts=old.cuts + cut,
    )


def lowered(settings: Plateau, cuts: jax.Array, rate: Scalar) -> jax.Array:
    """`rate` after `cuts` cuts, of which torch skips those that would gain `eps` or less."""
    too_low = max(settings.eps / (1 - settings.factor), settings.min_lr + settings.eps)
    possible = jnp.ceil(as_float((log(too_low) - log(rate)) / log(settings.factor)))
    cuts = jnp.minimum(cuts, possible)
    lower = jnp.maximum(rate * power(settings.factor, cuts), settings.min_lr)
    return jnp.where(cuts > 0, lower, rate)


@dataclasses.dataclass(frozen=True, eq=False)
class Reducer(Stage):
    """Feeds metrics to a scheduler's memory. Another scheduler overrides the first four methods."""

    settings: Plateau
    inner: Stage

    def new_memory(self) -> Any:
        return no_patience(self.settings)

    def current(self, memory: Any) -> Any:
        """`memory`, adapted to the rates that the optimizers were built with."""
        return memory

    def observed(self, memory: Any, metric: jax.Array) -> Any:
        return _observe(self.settings, memory, metric)

    def rate(self, memory: Any, scheduled: Any) -> jax.Array:
        return lowered(self.settings, memory.cuts, scheduled)

    def init(self, params: Tree) -> PlateauState:
        inner = self.inner.init(params)
        if self.settings.min_lr and (plain := _plain_optax_names(params, inner)):
            raise ConfigError(
                f"min_lr needs the learning rate, but {listing(sorted(plain))} have a plain optax "
                "optimizer, which hides it. Use one of jaxoptim's optimizers, or min_lr=0."
            )
        calls = jnp.zeros((), jnp.int32)
        return PlateauState(self.new_memory(), as_float(0), jnp.asarray(False), calls, inner)

    def update(
        self, updates: Tree, state: Any, params: Tree = None, **extra: Any
    ) -> tuple[Tree, PlateauState]:
        check_kind(state, PlateauState, "reduce_on_plateau")
        updates, memory, state = self._run(self.inner.update, updates, state, params, **extra)
        if not (plain := _plain_optax_names(updates, state.inner)):
            return updates, state
        factor = power(self.settings.factor, memory.cuts)
        updates = map_named(lambda n, u: (factor * u).astype(u.dtype) if n in plain else u, updates)
        return updates, state

    def step(self, grads: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
        check_kind(state, PlateauState, "reduce_on_plateau")
        if _plain_optax_names(params, state.inner):
            return super().step(grads, state, params, **extra)
        params, _, state = self._run(self.inner.step, grads, state, params, **extra)
        return params, state

    def _run(
        self, method: Any, grads: Tree, state: PlateauState, params: Tree, **extra: Any
    ) -> tuple[Tree, Any, PlateauState]:
        """The inner method's result, the memory that set its rate, and the new state."""
        memory = self.current(state.patience)
        used = optax.tree.where(state.reported, self.observed(memory, state.metric), memory)
        memory, metric = used, extra.get("value")
        if "grad" not in extra:  # Beside grad=, the value is the loss that a line search needs.
            extra.pop("value", None)
        outer = extra.get("adjust_rate") or (lambda rate: rate)
        extra["adjust_rate"] = lambda rate: outer(self.rate(used, rate))
        result, inner = method(grads, state.inner, params, **extra)
        calls = optax.safe_increment(state.calls)
        if metric is not None:
            if jnp.size(metric) != 1:
                raise ConfigError(f"value= must be one number, but has shape {jnp.shape(metric)}.")
            metric = jnp.asarray(metric, state.metric.dtype).reshape(())
            due = (state.calls >= self.settings.start) & (calls % self.settings.every == 0)
            memory = optax.tree.where(due, self.observed(memory, metric), memory)
        return result, used, PlateauState(memory, state.metric, jnp.asarray(False), calls, inner)


def _plain_optax_names(tree: Tree, state: Any) -> set[str]:
    return set(named_leaves(tree)) - served_names(state)
