"""The curvature history of L-BFGS, and the search direction that is computed from it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxoptim.optimizers.lbfgs.vectors import Vector, add, dot, scale, select

_MIN_CURVATURE = 1e-10


class History(NamedTuple):
    """The latest pairs of gradient change y and step s, in a ring buffer along the first axis."""

    old_dirs: Vector  # y
    old_stps: Vector  # s
    ro: jax.Array  # 1/(y·s)
    H_diag: jax.Array  # The scale of the initial inverse Hessian.
    pairs: jax.Array  # The number ever stored. The next pair goes to this index, modulo the size.

    def remember(self, y: Vector, s: Vector) -> "History":
        """Replaces the oldest pair with a new one, unless its curvature is too small."""
        curvature = dot(y, s)
        useful = curvature > _MIN_CURVATURE
        index = jnp.where(useful, self.pairs % len(self.ro), len(self.ro))
        old_dirs, old_stps, ro = jax.tree.map(
            lambda ring, new: ring.at[index].set(new, mode="drop"), self[:3], (y, s, 1 / curvature)
        )
        h_diag = select(useful, curvature / dot(y, y), self.H_diag)
        return History(old_dirs, old_stps, ro, h_diag, self.pairs + useful)

    def direction(self, grad: Vector) -> Vector:
        """−H·grad, by the two-loop recursion of Nocedal (1980)."""
        stored = jnp.minimum(self.pairs, len(self.ro))

        def pair(age: jax.Array) -> tuple[Vector, Vector, jax.Array]:
            index = (self.pairs - 1 - age) % len(self.ro)
            return jax.tree.map(lambda ring: ring[index], self[:3])

        def newest_first(
            age: jax.Array, carry: tuple[Vector, jax.Array]
        ) -> tuple[Vector, jax.Array]:
            (q, alphas), (y, s, ro) = carry, pair(age)
            alpha = dot(s, q) * ro
            return add(q, -alpha, y), alphas.at[age].set(alpha)

        start = scale(-1, grad), jnp.zeros_like(self.ro)
        q, alphas = jax.lax.fori_loop(0, stored, newest_first, start)

        def oldest_first(index: jax.Array, r: Vector) -> Vector:
            age = stored - 1 - index
            y, s, ro = pair(age)
            return add(r, alphas[age] - dot(y, r) * ro, s)

        return jax.lax.fori_loop(0, stored, oldest_first, scale(self.H_diag, q))
