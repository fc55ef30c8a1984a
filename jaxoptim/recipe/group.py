"""Some parameters, with their optimizer and its schedules."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import optax
from flax.core import FrozenDict

import jaxoptim.optimizers  # noqa: F401  It fills the registry.
from jaxoptim.core.data import Data
from jaxoptim.core.errors import ConfigError
from jaxoptim.core.fields import AS_TUPLE, Count, Flag, number
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.transforms.frozen import frozen
from jaxoptim.transforms.guard import guard
from jaxoptim.transforms.lookahead import Lookahead
from jaxoptim.transforms.plateau import Plateau
from jaxoptim.transforms.restarts import starting_at
from jaxoptim.transforms.towers import Claim

Globs = Annotated[Sequence[str], AS_TUPLE]
Bound = Annotated[float, number(ge=0, allow_inf=True)]


@dataclasses.dataclass(frozen=True)
class Group(Data, kind="group"):
    """One tower of a `Recipe`: torch's parameter group.

    Attributes:
        name: The tower's name, unique in its recipe.
        optimizer: The source's name for the optimizer, or None for frozen parameters.
        arguments: What `jaxoptim.optimizer` takes, with the source's names. It includes schedules.
        params: Globs over parameter names, or None for all that no other group claims.
        source: The package that the optimizer comes from.
        plateau: Settings for `reduce_on_plateau`, if a metric lowers the rate.
        within: Further lists of globs, each of which a parameter must match too.
        optional: Whether a glob of `params` may match nothing.
        max_norm: The bound on the norm of this group's gradients alone, if any.
        initial_step: Where each parameter's step count starts.
        lookahead: Settings for `lookahead`, if it wraps the optimizer.
    """

    name: str
    optimizer: str | None
    arguments: Mapping[str, Any] = FrozenDict()
    params: Globs | None = None
    source: str = "torch"
    plateau: Plateau | None = None
    _: dataclasses.KW_ONLY
    within: Annotated[Sequence[Globs], AS_TUPLE] = ()
    optional: Flag = False
    max_norm: Bound | None = None
    initial_step: Count = 0
    lookahead: Lookahead | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "arguments", _plain(self.arguments))
        try:
            self.build()
        except ConfigError as error:
            raise ConfigError(f"Group {self.name!r}: {error}") from None

    @property
    def claim(self) -> Claim:
        """The parameters that this group asks for."""
        return Claim(self.params, self.within, self.optional)

    def build(self, tx: optax.GradientTransformation | None = None) -> Any:
        """The transformation for this group's parameters, around `tx` if that is given."""
        if tx is None and self.optimizer is None:
            return frozen()
        if tx is None:
            tx = OPTIMIZERS.find(str(self.optimizer), self.source).build(self.arguments)
        if self.initial_step:
            tx = starting_at(tx, self.initial_step)
        if self.lookahead is not None:
            tx = self.lookahead.wrap(tx)
        if self.max_norm is not None:
            tx = guard(tx, self.max_norm, skip_nonfinite=False)
        return tx if self.plateau is None else self.plateau.wrap(tx)

    def rate(self, step: Any) -> Any:
        """The learning rate after `step` updates, before `plateau` reduces it. 0 if frozen."""
        if self.optimizer is None:
            return 0.0
        return OPTIMIZERS.find(self.optimizer, self.source).rate(self.arguments, step)


def _plain(value: Any) -> Any:
    """`value` in the one form that can be hashed and that JSON gives back."""
    if isinstance(value, Mapping):
        return FrozenDict({key: _plain(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return tuple(_plain(item) for item in value)
    return _plain(value.tolist()) if hasattr(value, "tolist") else value
