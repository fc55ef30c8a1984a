"""Raises the learning rate while a metric improves, and lowers it while the metric does not."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core.errors import ConfigError
from jaxoptim.core.fields import (
    AS_TUPLE,
    Count,
    Flag,
    NonNegativeNumber,
    Number,
    PositiveCount,
    number,
)
from jaxoptim.core.numerics import as_float, is_constant
from jaxoptim.core.optax_adapter import is_stock, stage_of
from jaxoptim.core.rule import Hyperparameters
from jaxoptim.transforms.plateau import Patience, Plateau, Reducer, improves, no_patience

_Limits = tuple[NonNegativeNumber, NonNegativeNumber, NonNegativeNumber]
_NEEDS_CONSTANT = (
    "Greedy sets the learning rate itself, so it needs jaxoptim's optimizers, each with a number "
    "as its rate. Remove any schedule or second plateau. Instead of wrapping an optax.chain, wrap "
    "the optimizer inside it."
)


@dataclasses.dataclass(frozen=True)
class Greedy(Plateau, kind="greedy"):
    """transformers' `GreedyLR`, the Trainer's `greedy`, with its arguments and defaults.

    It is a `Plateau` that also raises the rate. Use `Greedy(...).wrap(tx)`, or give it to a
    `Recipe` as `plateau=`. Pass the metric as for `reduce_on_plateau`.

    Attributes:
        factor: The rate is multiplied by this after more than `patience` bad metrics in a row, and
            divided by it after as many good ones.
        warmup: How many metrics are ignored after a rise. `cooldown` is the same after a cut.
        max_lr: No rise goes above this rate, as no cut goes below `min_lr`.
        smooth: Whether the metric is replaced by the mean of its last `window_size` values.
        window_size: The length of that window.
        reset_start: After this many cuts that leave every rate at `min_lr`, with no rise between
            them, the rates return to their first values and the best metric is forgotten.
        others: The first rate, `min_lr` and `max_lr` of each group that the same scheduler drives
            outside `tx`. Those must be at their `min_lr` too. A migration fills this in.
    """

    factor: Annotated[float, number(gt=0, lt=1)] = 0.95
    threshold: Number = 1e-6
    threshold_mode: Literal["rel", "abs"] = "abs"
    min_lr: NonNegativeNumber = 1e-3
    _: dataclasses.KW_ONLY
    warmup: Count = 0
    max_lr: NonNegativeNumber = 1.0
    smooth: Flag = False
    window_size: PositiveCount = 50
    reset_start: Count = 500
    others: Annotated[Sequence[_Limits], AS_TUPLE] = ()

    def wrap(self, tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
        """`tx`, with its rates under this scheduler."""
        stage = _GreedyReducer(self, stage_of(tx))
        stage.own_rates()  # It raises for an optimizer that cannot be driven.
        return stage.as_optax()


class GreedyMemory(NamedTuple):
    """What `Greedy` remembers.

    Attributes:
        patience: What a plateau remembers. Its `cuts` counts the rises too.
        num_good_epochs: The metrics in a row that have improved.
        warmup_counter: The metrics still to be ignored after a rise.
        cuts_at_floor: The cuts that count towards `reset_start`.
        first_rates: The first rate of each optimizer inside, and then of each of `others`.
        rates: Their current rates, unless `patience.cuts` is 0.
        window: The latest metrics, with the newest last, and zeros before the first.
        window_sum: The sum of those.
        window_length: How many there are.
    """

    patience: Patience
    num_good_epochs: jax.Array
    warmup_counter: jax.Array
    cuts_at_floor: jax.Array
    first_rates: jax.Array
    rates: jax.Array
    window: jax.Array
    window_sum: jax.Array
    window_length: jax.Array


def _new_memory(settings: Greedy, first_rates: Any) -> GreedyMemory:
    good, warm, at_floor, length = (jnp.zeros((), jnp.int32) for _ in range(4))
    first, rates = (jnp.array(first_rates, float) for _ in range(2))
    window = jnp.zeros(settings.window_size if settings.smooth else 1)
    patience = no_patience(settings)
    return GreedyMemory(patience, good, warm, at_floor, first, rates, window, as_float(0), length)


def observe(settings: Greedy, old: GreedyMemory, metric: jax.Array) -> GreedyMemory:
    """`scheduler.step(metric)`."""
    if settings.smooth:
        old = old._replace(
            window=jnp.append(old.window[1:], metric),
            window_sum=old.window_sum + metric - old.window[0],
            window_length=jnp.minimum(old.window_length + 1, settings.window_size),
        )
        metric = old.window_sum / old.window_length
    best, bad, cooldown, changes = old.patience
    is_cooling = cooldown > 0
    is_warming = ~is_cooling & (old.warmup_counter > 0)
    is_read = ~is_cooling & ~is_warming
    is_better = is_read & improves(settings, best, metric)
    good = jnp.where(is_better, old.num_good_epochs + 1, 0)
    bad = jnp.where(is_read & ~is_better, bad + 1, 0)
    rise, cut = good > settings.patience, bad > settings.patience

    rates, at_floor = _changed(settings, old.rates, rise, cut)
    patience = Patience(jnp.where(is_better, metric, best), bad, cooldown, changes + (rise | cut))
    new = old._replace(
        patience=patience,
        num_good_epochs=jnp.where(rise, 0, good),
        warmup_counter=jnp.where(rise, settings.warmup, old.warmup_counter - is_warming),
        cuts_at_floor=jnp.where(rise, 0, old.cuts_at_floor + (cut & at_floor)),
        rates=rates,
    )
    resets = cut & at_floor & (new.cuts_at_floor >= settings.reset_start)
    new = optax.tree.where(resets, _new_memory(settings, old.first_rates), new)
    patience = new.patience._replace(
        num_bad_epochs=jnp.where(cut, 0, bad),
        cooldown_counter=jnp.where(cut, settings.cooldown, cooldown - is_cooling),
    )
    return new._replace(patience=patience)


def bounds(settings: Greedy, count: int) -> list[tuple[float, float]]:
    """The floor and the ceiling of each of the `count` rates in the memory."""
    own = [(settings.min_lr, settings.max_lr)] * (count - len(settings.others))
    return [*own, *((floor, ceiling) for _, floor, ceiling in settings.others)]


def _changed(
    settings: Greedy, rates: jax.Array, rise: jax.Array, cut: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The rates after a rise, a cut or neither, and whether all of them are at their floor."""
    floors, ceilings = as_float(bounds(settings, len(rates))).reshape(-1, 2).T
    # XLA would multiply by the reciprocal. The last bit decides whether a rate is at its floor.
    factor = jax.lax.optimization_barrier(jnp.full_like(rates, settings.factor))
    higher, lower = jnp.minimum(rates / factor, ceilings), jnp.maximum(rates * factor, floors)
    rates = jnp.where(rise & (higher - rates > settings.eps), higher, rates)
    rates = jnp.where(cut & (rates - lower > settings.eps), lower, rates)
    return rates, jnp.all(rates <= floors)


@dataclasses.dataclass(frozen=True, eq=False)
class _GreedyReducer(Reducer):
    settings: Greedy

    def own_rates(self) -> list[float]:
        """The rate that each optimizer inside was built with."""
        stages = list(self.inner.walk())
        parts = (part for stage in stages for part in vars(stage).values())
        rates = [part.learning_rate for part in parts if isinstance(part, Hyperparameters)]
        is_hidden = any(is_stock(stage) or isinstance(stage, Reducer) for stage in stages)
        if is_hidden or not all(map(is_constant, rates)):
            raise ConfigError(_NEEDS_CONSTANT)
        return rates

    def new_memory(self) -> GreedyMemory:
        others = (first for first, _, _ in self.settings.others)
        return _new_memory(self.settings, [*self.own_rates(), *others])

    def current(self, memory: GreedyMemory) -> GreedyMemory:
        # `with_rate` and `with_optimizer` may have changed the first rates.
        first, old = self.new_memory().first_rates, memory.first_rates
        rates = jnp.where(first == old, memory.rates, first * memory.rates / old)
        has_changed = (memory.patience.cuts > 0) & (old > 0)
        return memory._replace(first_rates=first, rates=jnp.where(has_changed, rates, first))

    def observed(self, memory: GreedyMemory, metric: jax.Array) -> GreedyMemory:
        return observe(self.settings, memory, metric)

    def rate(self, memory: GreedyMemory, scheduled: Any) -> jax.Array:
        return memory.rates[self.own_rates().index(scheduled)]
