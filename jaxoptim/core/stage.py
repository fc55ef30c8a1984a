"""`Stage`: a transformation that can update parameters faster than `optax.apply_updates`."""

import abc
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypedDict

import jax
import optax

from jaxoptim.core.masks import Mask
from jaxoptim.core.names import Tree

Method: TypeAlias = Callable[..., tuple[Tree, Any]]
"""A stage's `update` or `step`."""


class Steering(TypedDict, total=False):
    """The extra arguments of `update` that only jaxoptim's stages read.

    `value` and `weight` are not listed, because other transformations may use those names too.

    Attributes:
        active: The parameters that take part in this step.
        proceed: If False, nothing changes except the counts of the schedules.
        clock: The step at which to evaluate schedules, instead of the optimizer's own count.
        adjust_rate: A function from the scheduled learning rate to the rate to use.
        flush: Whether this call closes an accumulation window early.
    """

    active: Mask
    proceed: bool | jax.Array
    clock: jax.Array
    adjust_rate: Callable[[Any], Any]
    flush: bool | jax.Array


STEERING = tuple(Steering.__annotations__)


class Stage(abc.ABC):
    """One of jaxoptim's transformations. Users see only its `init` and `update`, as in optax.

    A wrapper stores the stage that it wraps as `inner`. It controls that stage with the extra
    arguments in `Steering`, which optax's own wrappers also pass on.
    """

    @abc.abstractmethod
    def init(self, params: Tree) -> Any:
        """The state before the first update."""

    @abc.abstractmethod
    def update(
        self, updates: Tree, state: Any, params: Tree = None, **extra: Any
    ) -> tuple[Tree, Any]:
        """The updates and the new state, as for any optax transformation."""

    def step(self, grads: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
        """The new parameters and state. An override must give the same result as this."""
        updates, state = self.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    def as_optax(self) -> optax.GradientTransformationExtraArgs:
        """This stage as an optax transformation. `stage_of` is the inverse."""
        return optax.GradientTransformationExtraArgs(self.init, self.update)

    def parts(self) -> Sequence["Stage"]:
        """The stages directly inside this one. Those inside a plain optax stage are not visible."""
        return [inner] if (inner := getattr(self, "inner", None)) else []

    def with_parts(self, parts: Sequence["Stage"]) -> "Stage":
        """A copy of this stage that wraps other `parts`."""
        other = copy.copy(self)
        (vars(other)["inner"],) = parts
        return other

    def walk(self) -> Iterator["Stage"]:
        """Yields this stage and all that are inside it, from the outside in."""
        yield self
        for part in self.parts():
            yield from part.walk()


class Wrapper(Stage):
    """A stage that changes only the inputs of `inner`. One method serves `update` and `step`."""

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
