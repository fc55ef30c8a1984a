"""Some parameters, with their optimizer and its schedules."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import optax
from flax.core import FrozenDict

import jaxoptim.optimizers  # noqa: F401  It fills the registry.
from jaxoptim.core.data import Data
from jaxoptim.core.errors import ConfigError
from jaxoptim.core.fields import AS_TUPLE
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.transforms.frozen import frozen
from jaxoptim.transforms.plateau import Plateau


@dataclasses.dataclass(frozen=True)
class Group(Data, kind="group"):
    """One tower of a `Recipe`: torch's parameter group.

    Attributes:
        name: The tower's name, unique in its recipe.
        optimizer: The source's name for the optimizer, or None for frozen parameters.
        arguments: What `jaxoptim.optimizer` takes, in the source's spelling, schedules included.
        params: Globs over parameter names, or None for all that no other group claims.
        source: The stack whose optimizer it is.
        plateau: Settings for `reduce_on_plateau`, if a metric lowers the rate.
    """

    name: str
    optimizer: str | None
    arguments: Mapping[str, Any] = FrozenDict()
    params: Annotated[Sequence[str], AS_TUPLE] | None = None
    source: str = "torch"
    plateau: Plateau | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "arguments", _plain(self.arguments))
        try:
            self.build()
        except ConfigError as error:
            raise ConfigError(f"Group {self.name!r}: {error}") from None

    def build(self) -> optax.GradientTransformationExtraArgs:
        """The transformation for this group's parameters."""
        if self.optimizer is None:
            return frozen()
        tx = OPTIMIZERS.find(self.optimizer, self.source).build(self.arguments)
        return tx if self.plateau is None else self.plateau.wrap(tx)

    def rate(self, step: Any) -> Any:
        """The learning rate after `step` updates, before any cut by `plateau`. 0 if frozen."""
        if self.optimizer is None:
            return 0.0
        entry = OPTIMIZERS.find(self.optimizer, self.source)
        argument = entry.respell("learning_rate")
        rate = self.arguments.get(argument, entry.default(argument))
        return rate(step) if callable(rate) else rate


def _plain(value: Any) -> Any:
    """`value` in the one form that can be hashed and that JSON gives back."""
    if isinstance(value, Mapping):
        return FrozenDict({key: _plain(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return tuple(_plain(item) for item in value)
    return _plain(value.tolist()) if hasattr(value, "tolist") else value
