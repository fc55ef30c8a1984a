"""The iterations of one L-BFGS update."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxoptim.core.fields import Count, Flag, PositiveCount, Real
from jaxoptim.core.numerics import no_update
from jaxoptim.core.rule import Hyperparameters
from jaxoptim.optimizers.lbfgs.history import History
from jaxoptim.optimizers.lbfgs.line_search import Point, strong_wolfe
from jaxoptim.optimizers.lbfgs.vectors import Vector, add, dot, max_abs, scale, select, sum_abs

Objective: TypeAlias = Callable[[Vector], tuple[jax.Array, Vector]]
"""Maps a displacement of the parameters to the loss and the gradient at that point."""


class Memory(NamedTuple):
    """The state that is kept between updates. The fields have torch's names."""

    history: History
    d: Vector
    prev_flat_grad: Vector
    t: jax.Array
    prev_loss: jax.Array
    n_iter: jax.Array
    func_evals: jax.Array


class _Progress(NamedTuple):
    memory: Memory
    moved: Vector
    loss: jax.Array
    grad: Vector
    iterations: jax.Array
    evaluations: jax.Array
    done: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class LBFGS(Hyperparameters):
    name: ClassVar[str] = "lbfgs"
    memory_size: PositiveCount
    max_iter: PositiveCount
    max_eval: Count | None
    tolerance_grad: Real
    tolerance_change: Real
    line_search_fn: Literal["strong_wolfe"] | None
    maximize: Flag

    @property
    def evaluates(self) -> bool:
        """Whether an update evaluates the objective at any point except its starting point."""
        return self.max_iter > 1 or self.line_search_fn is not None

    @property
    def evaluation_limit(self) -> int:
        return self.max_iter * 5 // 4 if self.max_eval is None else self.max_eval

    def minimize(
        self, objective: Objective, loss: jax.Array, grad: Vector, memory: Memory, proceed: Any
    ) -> tuple[Vector, Memory]:
        """The displacement that one `optimizer.step(closure)` makes, and the new memory."""
        zero = jnp.zeros((), jnp.int32)
        no_move = jax.tree.map(no_update, grad)
        done = self._converged(grad) | jnp.logical_not(proceed)
        start = _Progress(memory, no_move, loss, grad, zero, zero + proceed, done)
        end = jax.lax.while_loop(lambda p: ~p.done, lambda p: self._iterate(objective, p), start)
        return end.moved, end.memory._replace(func_evals=memory.func_evals + end.evaluations)

    def _converged(self, grad: Vector) -> jax.Array:
        return max_abs(grad) <= self.tolerance_grad

    def _iterate(self, objective: Objective, progress: _Progress) -> _Progress:
        old, grad = progress.memory, progress.grad
        # In the first iteration the previous step is zero, so no pair is stored.
        history = old.history.remember(add(grad, -1, old.prev_flat_grad), scale(old.t, old.d))
        d = history.direction(grad)
        t = self.learning_rate * jnp.where(old.n_iter == 0, jnp.minimum(1, 1 / sum_abs(grad)), 1)
        memory = Memory(history, d, grad, t, progress.loss, old.n_iter + 1, old.func_evals)
        progress = progress._replace(memory=memory, iterations=progress.iterations + 1)

        here = Point(jnp.zeros_like(t), progress.loss, dot(grad, d), grad)
        no_descent = here.slope > -self.tolerance_change
        there, evaluations = jax.lax.cond(
            no_descent,
            lambda: (here, jnp.zeros((), jnp.int32)),
            lambda: self._move(objective, progress, here),
        )
        evaluations += progress.evaluations
        return progress._replace(
            memory=memory._replace(t=select(no_descent, t, there.t)),
            moved=add(progress.moved, there.t, d),
            loss=there.loss,
            grad=there.grad,
            evaluations=evaluations,
            done=no_descent
            | (progress.iterations == self.max_iter)
            | (evaluations >= self.evaluation_limit)
            | self._converged(there.grad)
            | (jnp.abs(there.t) * max_abs(d) <= self.tolerance_change)
            | (jnp.abs(there.loss - here.loss) < self.tolerance_change),
        )

    def _move(
        self, objective: Objective, progress: _Progress, here: Point
    ) -> tuple[Point, jax.Array]:
        """The next point along the direction, and how many evaluations it took."""
        d, t = progress.memory.d, progress.memory.t

        def probe(t: jax.Array) -> Point:
            loss, grad = objective(add(progress.moved, t, d))
            return Point(t, loss, dot(grad, d), grad)

        if self.line_search_fn is not None:
            budget = self.evaluation_limit - progress.evaluations
            return strong_wolfe(probe, here, t, max_abs(d), budget)
        more = progress.iterations < self.max_iter  # The last point's gradient is not needed.
        unseen = here._replace(t=t)
        there = jax.lax.cond(more, probe, lambda _: unseen, t) if self.evaluates else unseen
        return there, more.astype(jnp.int32)
