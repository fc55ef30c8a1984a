"""The arguments that a user passes with a checkpoint or with live objects."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import optax
import torch

from bridges.description.notes import Level, Note, Question
from bridges.description.runs import Loop
from bridges.layouts import Stacking
from bridges.resolve.naming import Names
from jaxoptim.core.fields import Count, PositiveCount, checked
from jaxoptim.recipe.recipe import Recipe
from jaxoptim.transforms.accumulation import Accumulation
from jaxoptim.transforms.adaptive_clipping import AdaptiveClip

_COUNTS = {"total_steps": Count, "step": Count, "steps_per_epoch": PositiveCount}
_COUNTS |= {"scheduler_steps_per_update": PositiveCount}
_CONFLICTS = {
    ("recipe", "scheduler"): "{recipe} holds the schedules. Leave {scheduler} out.",
    ("recipe", "rate"): "{recipe} holds the schedules. Leave {rate} out.",
    ("recipe", "scheduler_steps_per_update"): (
        "{recipe} holds the schedules. Leave {scheduler_steps_per_update} out."
    ),
    ("rate", "scheduler"): "{rate} replaces the scheduler. Leave {scheduler} out.",
    ("rate", "steps_per_epoch"): "{rate} counts updates. Leave {steps_per_epoch} out.",
    ("rate", "scheduler_steps_per_update"): (
        "{rate} counts updates. Leave {scheduler_steps_per_update} out."
    ),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `bridges.load`, which documents them."""

    like: Any = None
    rename: Any = None
    convert: Any = None
    join: Any = None
    layer_axis: int = 0
    model: torch.nn.Module | None = None
    base: Any = None
    weights: str | Sequence[str] | None = None
    names: Names | None = None
    frozen: Sequence[str] | None = None
    optimizer: Any = None
    scheduler: Any = None
    rate: Any = None
    recipe: Recipe | None = None
    max_norm: float | None = None
    norm_type: float = 2.0
    clip_value: float | None = None
    adaptive_clip: float | AdaptiveClip | None = None
    accumulate: int | Accumulation | None = None
    average: Any = None
    total_steps: int | None = None
    steps_per_epoch: int | None = None
    scheduler_steps_per_update: int | None = None
    step: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, torch.nn.Module | None):
            text = f"The model is a {type(self.model).__name__}."
            raise Question(text, "Pass the torch.nn.Module as {model}, and a Flax model as {like}.")
        if not isinstance(self.recipe, Recipe | None):
            text = f"The recipe is a {type(self.recipe).__name__}."
            raise Question(
                text, "As {recipe}, pass a Recipe, such as the result of jaxoptim.read_config."
            )
        if isinstance(self.optimizer, optax.GradientTransformation):
            raise Question(
                "",
                "{optimizer} is an optax transformation. Pass the torch optimizer that trained "
                "the run, its class or its name. The JAX side is built from the file or from "
                "{recipe}.",
            )
        for (first, second), remedy in _CONFLICTS.items():
            other = getattr(self, second)
            if (
                getattr(self, first) is not None
                and other is not None
                and (other or first != "rate")
            ):
                raise Question("", remedy)
        if not isinstance(self.adaptive_clip, AdaptiveClip | None):
            object.__setattr__(self, "adaptive_clip", AdaptiveClip(self.adaptive_clip))
        counts = _COUNTS | (
            {} if isinstance(self.accumulate, Accumulation) else {"accumulate": PositiveCount}
        )
        for name, kind in counts.items():
            value = checked("The bridge", name, getattr(self, name), kind | None)
            object.__setattr__(self, name, value)

    @property
    def accumulation(self) -> Accumulation | None:
        if isinstance(self.accumulate, Accumulation | None):
            return self.accumulate
        return Accumulation(self.accumulate) if self.accumulate > 1 else None

    @property
    def stacking(self) -> Stacking:
        return Stacking(self.join, self.layer_axis)

    def each(self, name: str, count: int) -> list[Any]:
        """Returns the value of `optimizer=` or `scheduler=` for each of `count` optimizers."""
        given = getattr(self, name)
        if not isinstance(given, list | tuple):
            return [given] * count
        if len(given) != count:
            text = f"{len(given)} entries were given, for {count} saved optimizers."
            raise Question(text, f"In {{{name}}}, give one entry for each optimizer.")
        return list(given)

    def answers(self, note: Note) -> bool:
        """Whether the user has already followed the remedy of a warning."""
        given = {name: getattr(self, name) for name in note.arguments if hasattr(self, name)}
        return note.level is Level.WARNING and any(
            value is not None and note.values.get(name, value) is value
            for name, value in given.items()
        )

    def completed_by(self, loop: Loop, notes: list[Note]) -> "Options":
        """Returns these options, with the loop's values for those that the user did not give."""
        taken = {key: value for key, value in loop.arguments.items() if getattr(self, key) is None}
        if taken:
            fields = ", ".join(f"{{{key}}}" for key in taken)
            notes.append(Note(f"These are from {loop.origin}:", f"{fields}.", **taken))
        lacking = (key for key in loop.unsaved if key not in taken and getattr(self, key) is None)
        notes += [loop.unsaved[key] for key in lacking]
        return dataclasses.replace(self, **taken)
