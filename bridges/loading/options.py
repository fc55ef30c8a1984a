"""What a user adds to a checkpoint."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import optax
import torch

from bridges.loading.names import Names
from jaxoptim.core.errors import MigrationError
from jaxoptim.core.fields import Count, PositiveCount, checked
from jaxoptim.recipe.recipe import Recipe


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `bridges.load`, which documents them."""

    like: Any = None
    rename: Any = None
    convert: Any = None
    model: torch.nn.Module | None = None
    weights: str | Sequence[str] | None = None
    names: Names | None = None
    frozen: Sequence[str] | None = None
    optimizer: Any = None
    scheduler: Any = None
    recipe: Recipe | None = None
    max_norm: float | None = None
    norm_type: float = 2.0
    clip_value: float | None = None
    accumulate: int | None = None
    total_steps: int | None = None
    steps_per_epoch: int | None = None
    step: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, torch.nn.Module | None):
            raise MigrationError(
                f"model= is a {type(self.model).__name__}. Pass the torch.nn.Module; a Flax model "
                "goes in like=."
            )
        if not isinstance(self.recipe, Recipe | None):
            raise MigrationError(
                f"recipe= is a {type(self.recipe).__name__}. Pass a jaxoptim.Recipe, such as "
                "jaxoptim.read_config(path) gives."
            )
        if isinstance(self.optimizer, optax.GradientTransformation):
            raise MigrationError(
                "optimizer= is an optax transformation. Pass the torch optimizer that trained the "
                "run, its class or its name. The JAX side is built from the file, or from recipe=."
            )
        if self.recipe is not None and self.scheduler is not None:
            raise MigrationError("recipe= holds the schedules. Leave scheduler= out.")
        counts = dict.fromkeys(("total_steps", "step"), Count)
        for name, kind in (
            counts | dict.fromkeys(("accumulate", "steps_per_epoch"), PositiveCount)
        ).items():
            object.__setattr__(self, name, checked("load", name, getattr(self, name), kind | None))

    def each(self, name: str, count: int) -> list[Any]:
        """`optimizer=` or `scheduler=` for each of `count` optimizers."""
        given = getattr(self, name)
        if not isinstance(given, list | tuple):
            return [given] * count
        if len(given) != count:
            raise MigrationError(f"{name}= has {len(given)} entries, for {count} saved optimizers.")
        return list(given)
