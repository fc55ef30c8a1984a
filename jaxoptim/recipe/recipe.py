"""A whole optimization set-up as plain data."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Annotated, Any

import optax
from pydantic import Field

from jaxoptim.core.data import Data, decode, encode
from jaxoptim.core.errors import ConfigError
from jaxoptim.core.fields import AS_TUPLE, number
from jaxoptim.core.names import Tree, map_named, named_leaves
from jaxoptim.recipe.group import Group
from jaxoptim.transforms.clipping import NormType, clip_grad_norm, clip_grad_value
from jaxoptim.transforms.towers import Tower, Towers, assign

_FORMAT = 1
_Limit = Annotated[float, number(ge=0, allow_inf=True)]


@dataclasses.dataclass(frozen=True)
class Recipe(Data, kind="recipe"):
    """An optimization set-up that is frozen, comparable, and goes to JSON and back.

    Attributes:
        groups: The towers. Each parameter belongs to exactly one.
        max_norm: The bound on the global norm of the gradients that are not frozen, if any.
        norm_type: The order of that norm.
        clip_value: The bound on each entry of the gradients, if any. It applies after the norm's.
    """

    groups: Annotated[Sequence[Group], Field(min_length=1), AS_TUPLE]
    _: dataclasses.KW_ONLY
    max_norm: _Limit | None = None
    norm_type: NormType = 2.0
    clip_value: _Limit | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        names = [group.name for group in self.groups]
        if len(set(names)) < len(names):
            raise ConfigError(f"Each group needs a name of its own, but they are {names}.")
        if len(catch_all := [g.name for g in self.groups if g.params is None]) > 1:
            raise ConfigError(
                f"The groups {catch_all} all lack params. Only one may take the rest."
            )

    def build(self) -> optax.GradientTransformationExtraArgs:
        """The transformation: clipping, and then each group's optimizer as a tower."""
        stages = []
        if self.max_norm is not None:
            stages.append(clip_grad_norm(self.max_norm, self.norm_type, mask=self._trainable))
        if self.clip_value is not None:
            stages.append(clip_grad_value(self.clip_value, mask=self._trainable))
        tx = Towers([Tower(g.name, g.params, g.build()) for g in self.groups]).as_optax()
        return optax.chain(*stages, tx) if stages else tx

    def group_of(self, name: str) -> Group:
        """The group that the parameter called `name` belongs to."""
        return self._assign([name])[name]

    def rate(self, name: str, step: Any) -> Any:
        """The learning rate of the parameter called `name` after `step` calls of `update`."""
        return self.group_of(name).rate(step)

    def to_json(self) -> str:
        """The recipe as JSON, under a format version."""
        return json.dumps({"format": _FORMAT, "recipe": encode(self)}, indent=2, allow_nan=False)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Recipe":
        """The recipe that `to_json` wrote. Nothing in `text` is run as code."""
        try:
            document = json.loads(text)
            version, recipe = document["format"], document["recipe"]
            recipe = decode(recipe) if version == _FORMAT else None
        except ConfigError:
            raise
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise ConfigError(f"This is not what Recipe.to_json writes: {error!r}.") from None
        if version != _FORMAT:
            raise ConfigError(
                f"This recipe has format {version!r}, but this jaxoptim reads format {_FORMAT}. "
                "Upgrade jaxoptim."
            )
        if not isinstance(recipe, cls):
            raise ConfigError(f"This is not what Recipe.to_json writes: it holds {recipe!r:.80}.")
        return recipe

    def _assign(self, names: Any) -> dict[str, Group]:
        groups = {group.name: group for group in self.groups}
        owners = assign({name: group.params for name, group in groups.items()}, names)
        return {name: groups[owner] for name, owner in owners.items()}

    def _trainable(self, params: Tree) -> Tree:
        groups = self._assign(named_leaves(params))
        return map_named(lambda name, _: groups[name].optimizer is not None, params)
