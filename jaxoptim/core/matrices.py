"""The usual mask for weight decay, as plain data."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

import jax.numpy as jnp

from jaxoptim.core.data import Data
from jaxoptim.core.fields import AS_TUPLE
from jaxoptim.core.globs import matching
from jaxoptim.core.names import Tree, map_named


@dataclasses.dataclass(frozen=True)
class Matrices(Data, kind="matrices"):
    """Selects the parameters with at least two axes, except those that match a glob in `but`."""

    but: Annotated[Sequence[str], AS_TUPLE] = ()

    def __call__(self, params: Tree) -> Tree:
        return map_named(lambda name, param: self.covers(name, jnp.ndim(param)), params)

    def covers(self, name: str, ndim: int) -> bool:
        """Whether the mask selects the parameter with this name and number of axes."""
        return ndim > 1 and not (self.but and matching(self.but, [name]))
