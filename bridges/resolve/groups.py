"""Converts an optimizer's groups to `TorchGroup`s, once its class and names are known."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from bridges import schedulers, sources
from bridges.description.notes import Level, Note, Question
from bridges.description.runs import SavedOptimizer, Settings, Slots, TorchGroup
from bridges.description.weights import Weight
from bridges.sources.torch_optimizer import TorchOptimizer
from jaxoptim.core.errors import ConfigError, MigrationError
from jaxoptim.recipe.recipe import Recipe


class ResolvedOptimizer(NamedTuple):
    """An optimizer with named parameters, the record of its class, and the parameters by name."""

    saved: SavedOptimizer
    kind: TorchOptimizer
    params: Mapping[str, Weight]

    @property
    def groups(self) -> Iterator[tuple[Settings, dict[Weight, Slots]]]:
        """Each group's settings, and the state of each of its weights."""
        saved = self.saved
        for group, names, states in zip(saved.groups, saved.names or (), saved.states, strict=True):
            yield group, {self.params[name]: s for name, s in zip(names, states, strict=True)}


class _SettingError(Question, ConfigError):
    """A torch run has a setting that its rule does not accept."""


def check_settings(saved: SavedOptimizer, kind: TorchOptimizer) -> None:
    """Raises for a setting of the wrong type, or one that jaxoptim does not support."""
    try:
        for group in saved.groups:
            arguments = kind.read_arguments(group)
            if isinstance(arguments.get("lr"), float):  # A schedule may go below zero.
                arguments["lr"] = abs(arguments["lr"])
            kind.entry.build(arguments)
    except ConfigError as error:
        text = f"The optimizer at {saved.key!r} cannot be continued. {error}"
        raise _SettingError(
            text, "To load only the weights, pass {optimizer}.", optimizer=False
        ) from None


def completed(
    saved: SavedOptimizer,
    kind: TorchOptimizer,
    given: Any,
    recipe: Recipe | None,
    notes: list[Note],
) -> SavedOptimizer:
    """Fills the gaps of a saved optimizer from the user's live optimizer or recipe."""
    live = sources.unwrap(given) if hasattr(given, "param_groups") else None
    for wrapper in sources.WRAPPERS:
        saved = wrapper.complete(saved, live, recipe, notes)
    if live is not None and kind.unsaved:
        return dataclasses.replace(saved, outside=kind.read_outside(live.objects[0]))
    for key in kind.unsaved if recipe is None else ():
        text = f"{kind} does not save {key}, so it is assumed to be {kind.entry.default(key)}."
        remedy = "If that is wrong, pass the live optimizer as {optimizer}, or pass {recipe}."
        notes.append(Note(text, remedy, Level.ASSUMPTION))
    return dataclasses.replace(
        saved, outside={key: kind.entry.default(key) for key in kind.unsaved}
    )


def counted_updates(optimizers: Sequence[ResolvedOptimizer]) -> int | None:
    """Returns the highest count of any parameter or wrapper, or None if there is no count."""
    counts = [each.saved.calls for each in optimizers]
    for each in optimizers:
        counts += [
            each.kind.count(g, state) for g, states in each.groups for state in states.values()
        ]
    return max((count for count in counts if count is not None), default=None)


def listed_weights(optimizers: Sequence[ResolvedOptimizer]) -> set[Weight]:
    """Returns the weights of all optimizers. Raises if one is listed twice."""
    listed = set[Weight]()
    for each in optimizers:
        for name in (name for names in each.saved.names or () for name in names):
            if each.params[name] in listed:
                raise MigrationError(
                    f"{name!r} is stepped twice in each update. List it only once, in one group."
                )
            listed.add(each.params[name])
    return listed


def labels_of(optimizers: Sequence[ResolvedOptimizer]) -> list[str]:
    """Returns the groups' names if they are valid tower names, and otherwise their numbers."""
    groups = [group for each in optimizers for group in each.saved.groups]
    numbers = [f"group{index}" for index in range(len(groups))]
    names = [str(group.get("name", number)) for group, number in zip(groups, numbers, strict=True)]
    return names if len({*names, "frozen"}) > len(names) else numbers


def torch_groups(
    optimizer: ResolvedOptimizer,
    arguments: Sequence[Settings],
    labels: Iterator[str],
    plateau: Any,
    frozen: Collection[Weight],
    updates: int,
) -> Iterator[TorchGroup]:
    """Yields each of an optimizer's groups that trains something.

    Args:
        optimizer: The optimizer.
        arguments: Each group's arguments, with their schedules.
        labels: Yields the name of each group.
        plateau: Its scheduler that follows a metric, if any. Under a recipe, its saved state.
        frozen: The weights that it holds but does not train.
        updates: The number of updates so far.
    """
    (saved, kind, _), is_saved = optimizer, isinstance(plateau, Mapping)
    for index, (group, states) in enumerate(optimizer.groups):
        label, trained = next(labels), [weight for weight in states if weight not in frozen]
        if trained:
            own = {weight: sources.own_slots(state) for weight, state in states.items()}
            slots, shared = kind.read_state(group, own, updates)
            implied = kind.implied_arguments(group, [*states.values()], trained[0].tensor.dtype)
            memory = schedulers.plateau_memory(plateau, saved.groups, index) if plateau else {}
            if "first_rates" in memory and not is_saved:  # Then the current rate is in the memory.
                implied = {**implied, "lr": memory["first_rates"][0]}
            yield TorchGroup(
                label,
                kind.entry,
                {**arguments[index], **(saved.outside or {}), **implied},
                {weight: slots[weight] for weight in trained},
                shared,
                None if is_saved else plateau and schedulers.read_plateau(plateau, index),
                memory,
                saved.lookahead,
                saved.calls,
            )
