"""Config sections in which a null means "not set", and checks of the facts."""

import difflib
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import pydantic
from flax import nnx

from jaxoptim.core.errors import TreeError
from jaxoptim.core.names import Tree, named_leaves
from jaxoptim.dialects.schema import KeyPath, PositiveCount, Section, error_at, parse
from jaxoptim.dialects.unread_settings import warn_unread_settings

# Flax calls a norm's weight `scale`, and Linen numbers the modules that it names itself.
BERT_NO_DECAY = ("*bias*", "*LayerNorm.weight*", "*LayerNorm.scale", "*LayerNorm_*.scale")


class NullableSection(Section):
    """A section whose keys may have any letter case. A null value counts as a missing key."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        clean: dict[Any, Any] = {}
        for key, value in data.items():
            name = str(key).lower() if str(key).lower() in cls.model_fields else key
            if value is None and name in cls.model_fields:
                continue
            if name in clean:
                raise ValueError(f"has the key {name!r} twice. Keep one.")
            clean[name] = value
        return clean


class SharedSection(NullableSection):
    """A section that also has other keys, for example for the model or the data."""

    model_config = pydantic.ConfigDict(extra="allow")

    def refuse_misspellings(
        self, at: KeyPath, likeness: float = 0.8, but: Container[str] = ()
    ) -> None:
        """Raises for an unknown key that is similar to a field which the config does not set.

        It also warns about other keys that look like optimizer settings, except those in `but`.
        """
        absent = [name for name in type(self).model_fields if name not in self.model_fields_set]
        for key, value in (self.model_extra or {}).items():
            near = difflib.get_close_matches(str(key).lower(), absent, 1, likeness)
            if near and value is not None:
                raise error_at((*at, key), f"is an unknown key. Did you mean {near[0]!r}?")
        warn_unread_settings(self.model_extra, at, but)


def count_fact(value: Any, name: str) -> int | None:
    """Checks a fact that is a positive count. Returns None if it was not given."""
    return None if value is None else parse(PositiveCount, value, (name,))


def globs_fact(value: Any, name: str) -> tuple[str, ...]:
    """Checks a fact that is one glob or several."""
    globs = [value] if isinstance(value, str) else parse(list[str], value, (name,))
    if not globs or any(glob.startswith("!") for glob in globs):
        raise error_at((name,), f"should be one or more globs without '!', but is {value!r:.80}")
    return tuple(globs)


def shapes_of(params: Tree) -> dict[str, tuple[int, ...]]:
    """The shape of each parameter of a tree or an nnx model, by name."""
    if isinstance(params, nnx.Module):
        params = nnx.state(params, nnx.Param)
    leaves = named_leaves(params)
    if "" in leaves:
        raise TreeError(
            f"The parameters should be a tree or an nnx model, but their type is "
            f"{type(params).__name__}. For a torch model, pass dict(model.named_parameters())."
        )
    return {name: tuple(np.shape(leaf)) for name, leaf in leaves.items()}


def excluding(globs: tuple[str, ...]) -> tuple[str, ...]:
    """The globs that exclude what `globs` match."""
    return tuple(f"!{glob}" for glob in globs)
