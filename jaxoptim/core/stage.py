"""Transformations that know a faster way to the new parameters than `apply_updates`."""

import abc
from collections.abc import Callable
from typing import Any, TypeAlias

import optax

from jaxoptim.core.names import Tree

Method: TypeAlias = Callable[..., tuple[Tree, Any]]
"""A stage's `update` or `step`."""

STEERING = ("active", "proceed", "clock", "adjust_rate", "flush")
"""The extra arguments that are meant for jaxoptim's stages."""


class Stage(abc.ABC):
    """One of jaxoptim's transformations. Users see it as the optax pair of its bound methods.

    Wrappers steer what they wrap through extra arguments, which optax's own wrappers pass on:

    - `proceed`: a bool. If False, nothing moves but the schedules' clocks.
    - `clock`: the step at which to read schedules, in place of the optimizer's own count.
    - `adjust_rate`: a function from the scheduled learning rate to the one to use.
    """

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


class Wrapper(Stage):
    """A stage that acts only on what goes into `inner`, so both methods can pass straight on."""

    inner: Stage

    @abc.abstractmethod
    def around(
        self, method: Method, grads: Tree, state: Any, params: Tree, /, **extra: Any
    ) -> tuple[Tree, Any]:
        """Calls `method` of the inner stage, and returns its result with the wrapper's state."""

    def update(
        self, updates: Tree, state: Any, params: Tree = None, **extra: Any
    ) -> tuple[Tree, Any]:
        return self.around(self.inner.update, updates, state, params, **extra)

    def step(self, grads: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
        return self.around(self.inner.step, grads, state, params, **extra)
