"""Rules with a costly middle part, which the devices of a mesh share among all parameters."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax

from jaxoptim.core.gradients import Gradient
from jaxoptim.core.layout import Axes
from jaxoptim.core.rule import Coefficients, Leaf, Rule
from jaxoptim.core.state import RuleState
from jaxoptim.core.tree_update import update_all


@dataclasses.dataclass(frozen=True, kw_only=True)
class JointRule(Rule):
    """A rule in three parts. Its weight decay must be decoupled."""

    elementwise: ClassVar[bool] = False
    part: ClassVar[str] = "all"
    """What `step` computes: "all", "direction" or "descend". `update_jointly` replaces it."""

    @abc.abstractmethod
    def direction(self, leaf: Leaf) -> jax.Array:
        """Stores the new slots and returns the input of `transform`."""

    @abc.abstractmethod
    def transform(
        self, directions: Mapping[str, jax.Array], axes: Mapping[str, Axes]
    ) -> dict[str, jax.Array]:
        """The costly part, for several parameters. Each result depends only on its own input."""

    @abc.abstractmethod
    def descend(self, transformed: jax.Array, axes: Axes) -> jax.Array:
        """The parameter's update before weight decay, given the result of `transform`."""

    def step(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        if self.part == "descend":
            return self.descend(leaf.grad, leaf.axes)
        direction = self.direction(leaf)
        if self.part == "direction":
            return direction
        return self.descend(self.transform({"": direction}, {"": leaf.axes})[""], leaf.axes)


def update_jointly(
    rule: Rule,
    k: Coefficients,
    state: RuleState,
    gradients: Mapping[str, Gradient],
    decays: Mapping[str, bool],
    axes: Mapping[str, Axes],
) -> tuple[dict[str, Any], RuleState]:
    """`update_all`. On a mesh, a `JointRule` takes two passes, with one `transform` in between."""
    if not (isinstance(rule, JointRule) and any(map(_is_on_mesh, gradients.values()))):
        return update_all(rule, k, state, gradients, decays, axes)
    first = rule.replace(part="direction", weight_decay=0.0)
    directions, new_state = update_all(first, k, state, gradients, decays, axes)
    results = rule.transform({n: x for n, x in directions.items() if x is not None}, axes)
    gradients = {n: g._replace(grad=results.get(n, g.grad)) for n, g in gradients.items()}
    second = rule.replace(part="descend", maximize=False)
    return update_all(second, k, state, gradients, decays, axes)[0], new_state


def _is_on_mesh(gradient: Gradient) -> bool:
    arrays = jax.tree.leaves((gradient.grad, gradient.param))
    return any(jax.typeof(x).sharding.mesh.size > 1 for x in arrays)
