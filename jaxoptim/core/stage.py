"""Transformations that know a faster way to the new parameters than `apply_updates`."""

import abc
from typing import Any

import optax

from jaxoptim.core.names import Tree


class Stage(abc.ABC):
    """One of jaxoptim's transformations. Users see it as the optax pair of its bound methods."""

    @abc.abstractmethod
    def init(self, params: Tree) -> Any:
        """The state before the first update."""

    @abc.abstractmethod
    def update(
        self, updates: Tree, state: Any, params: Tree = None, **extra: Any
    ) -> tuple[Tree, Any]:
        """The updates and the new state, as optax's contract has it."""

    def step(self, grads: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
        """The new parameters and state. An override must give the same result as this."""
        updates, state = self.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    def as_optax(self) -> optax.GradientTransformationExtraArgs:
        """This stage as a plain optax transformation, from which `stage_of` gets it back."""
        return optax.GradientTransformationExtraArgs(self.init, self.update)
