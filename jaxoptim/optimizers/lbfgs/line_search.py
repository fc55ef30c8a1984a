"""A line search for the strong Wolfe conditions that tries the same step lengths as torch's.

It follows Algorithms 3.5 and 3.6 of Nocedal and Wright (2006):

1. Widen the interval until it brackets an acceptable step.
2. Zoom in on that step.

Both phases share one loop, so that the objective is compiled only once.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxoptim.optimizers.lbfgs.vectors import Vector, select

_SUFFICIENT_DECREASE = 1e-4
_CURVATURE = 0.9
_SHORTEST_BRACKET = 1e-9


class Point(NamedTuple):
    """The objective at step length `t`. `slope` is its derivative along the direction."""

    t: jax.Array
    loss: jax.Array
    slope: jax.Array
    grad: Vector


class _Search(NamedTuple):
    # While widening, `first` is the last point tried. While zooming, these are the bracket's ends.
    first: Point
    second: Point
    first_is_low: jax.Array
    zooming: jax.Array
    near_edge: jax.Array  # The last trial was already close to an end.
    trial: jax.Array
    evaluations: jax.Array
    done: jax.Array

    @property
    def low(self) -> Point:
        return select(self.first_is_low, self.first, self.second)


def strong_wolfe(
    probe: Callable[[jax.Array], Point],
    start: Point,
    t: jax.Array,
    direction_size: jax.Array,
    budget: jax.Array,
) -> tuple[Point, jax.Array]:
    """Returns the point that the search accepts, and the number of evaluations it took.

    Args:
        probe: Evaluates the objective at a step length.
        start: The point at length 0.
        t: The first length to try.
        direction_size: The largest absolute entry of the direction.
        budget: The number of evaluations allowed after the first.
    """

    def too_high(point: Point) -> jax.Array:
        return point.loss > start.loss + _SUFFICIENT_DECREASE * point.t * start.slope

    def flat(point: Point) -> jax.Array:
        return jnp.abs(point.slope) <= -_CURVATURE * start.slope

    def widen(search: _Search, new: Point) -> _Search:
        last, spent = search.first, search.evaluations >= budget
        rose = too_high(new) | ((search.evaluations > 1) & (new.loss >= last.loss))
        found = ~spent & ~rose & flat(new)
        bracketed = spent | rose | found | (new.slope >= 0)
        # An accepted point becomes both ends. If the budget is spent, the better of `start` and
        # `new` is kept.
        first = select(spent, start, select(found | ~bracketed, new, last))
        return search._replace(
            first=first,
            second=new,
            first_is_low=first.loss <= new.loss,
            zooming=bracketed,
            trial=_cubic_minimum(last, new, new.t + 0.01 * (new.t - last.t), 10 * new.t),
            done=found,
        )

    def zoom(search: _Search, new: Point) -> _Search:
        low, high = search.low, select(search.first_is_low, search.second, search.first)
        worse = too_high(new) | (new.loss >= low.loss)
        passed_minimum = ~flat(new) & (new.slope * (high.t - low.t) >= 0)
        low, high = select(worse, (low, new), (new, select(passed_minimum, low, high)))
        first, second = select(search.first_is_low, (low, high), (high, low))
        return search._replace(
            first=first,
            second=second,
            first_is_low=jnp.where(worse, first.loss <= second.loss, search.first_is_low),
            done=~worse & flat(new),
        )

    def advance(search: _Search) -> _Search:
        search = jax.lax.cond(search.zooming, zoom, widen, search, probe(search.trial))
        trial, near_edge = _trial_inside(search)
        narrow = jnp.abs(search.second.t - search.first.t) * direction_size < _SHORTEST_BRACKET
        return search._replace(
            trial=jnp.where(search.zooming, trial, search.trial),
            near_edge=search.zooming & near_edge,
            evaluations=search.evaluations + 1,
            done=search.done | (search.zooming & narrow) | (search.evaluations >= budget),
        )

    no = jnp.asarray(False)
    search = _Search(start, start, no, no, no, t, jnp.zeros((), jnp.int32), no)
    search = jax.lax.while_loop(lambda search: ~search.done, advance, search)
    return search.low, search.evaluations


def _trial_inside(search: _Search) -> tuple[jax.Array, jax.Array]:
    """The next length to try. It may not be within 10% of an end twice in a row."""
    left = jnp.minimum(search.first.t, search.second.t)
    right = jnp.maximum(search.first.t, search.second.t)
    t = _cubic_minimum(search.first, search.second, left, right)
    margin = 0.1 * (right - left)
    near_edge = jnp.minimum(right - t, t - left) < margin
    push = near_edge & (search.near_edge | (t >= right) | (t <= left))
    pushed = jnp.where(jnp.abs(t - right) < jnp.abs(t - left), right - margin, left + margin)
    return jnp.where(push, pushed, t), near_edge & ~push


def _cubic_minimum(a: Point, b: Point, lowest: jax.Array, highest: jax.Array) -> jax.Array:
    """The minimum, within bounds, of the cubic through two points. The midpoint if it has none."""
    (t1, f1, g1), (t2, f2, g2) = select(a.t <= b.t, (a[:3], b[:3]), (b[:3], a[:3]))
    d1 = g1 + g2 - 3 * (f1 - f2) / (t1 - t2)
    discriminant = d1 * d1 - g1 * g2
    d2 = jnp.sqrt(jnp.maximum(discriminant, 0))
    minimum = t2 - (t2 - t1) * ((g2 + d2 - d1) / (g2 - g1 + 2 * d2))
    return jnp.where(discriminant >= 0, jnp.clip(minimum, lowest, highest), (lowest + highest) / 2)
