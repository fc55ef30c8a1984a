"""Puts a checkpoint's state under the user's recipe, which must agree with what the file knows."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from bridges.loading.optimizer_classes import Kind
from bridges.loading.parameters import Model, keeps_state
from bridges.loading.recipe_state import Transplant
from bridges.loading.saved_optimizers import SavedOptimizer
from jaxoptim.core.errors import MigrationError, listing
from jaxoptim.core.globs import escape
from jaxoptim.core.names import named_leaves
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.recipe.group import Group
from jaxoptim.recipe.recipe import Recipe
from jaxoptim.training.run import Run
from jaxoptim.transforms.plateau import lowered
from jaxoptim.transforms.towers import assign

_MOST_CUTS = 200
_UNCLAIMED = "not in the recipe"


def under_recipe(
    run: Run, recipe: Recipe, saved_keys: set[str], plateau: Mapping[str, Any] | None
) -> Run:
    """`run`, which has the saved settings as constants, with `recipe` in their place.

    Args:
        run: The checkpoint as it stands. Its step counts updates.
        recipe: The user's recipe.
        saved_keys: The settings that the file really holds, which the recipe must match.
        plateau: The saved state of a `ReduceLROnPlateau`, if any.
    """
    assert run.recipe is not None
    notes = [note for note in run.notes if not note.startswith("There is no clipping")]
    names = list(named_leaves(run.params))
    saved = groups_by_name(run.recipe, names)
    recipe = _with_frozen(_completed(recipe, run.recipe), saved, names)
    groups = groups_by_name(recipe, names)
    window = 1 if recipe.accumulation is None else recipe.accumulation.every
    counts_calls = recipe.accumulation is not None and recipe.accumulation.schedule_clock == "call"
    step, cuts = run.step * (window if counts_calls else 1), dict[str | None, int]()
    pairs = {(groups[name].name, saved[name].name): name for name in names}
    for name in (name for name in pairs.values() if saved[name].optimizer is not None):
        count = _compare(name, groups[name], saved[name], saved_keys, step, recipe)
        cuts[groups[name].name] = count
        cuts[None] = max(cuts.get(None, 0), count)
    transplant = Transplant(run, recipe, step, run.step * window, cuts, plateau or {})
    tx = recipe.build()
    checked = (
        "agree with the saved ones" if saved_keys else "are not in the file, so none was checked"
    )
    notes.append(f"The settings and schedules are from recipe=. At step {step} they {checked}.")
    if recipe.accumulation is not None:
        notes.append(
            "No file holds gradients, so the next call opens a new window of accumulation."
        )
    state = transplant.filled(tx.init(run.params), None)
    return dataclasses.replace(
        run, tx=tx, opt_state=state, step=step, recipe=recipe, notes=tuple(notes)
    )


def groups_by_name(recipe: Recipe, names: Sequence[str]) -> dict[str, Group]:
    """The group of each parameter."""
    groups = {group.name: group for group in recipe.groups}
    owners = assign({name: group.claim for name, group in groups.items()}, names, recipe.unclaimed)
    return {name: groups[owner] for name, owner in owners.items()}


def settings_at(group: Group, step: int) -> dict[str, Any]:
    """A group's arguments, with the value of each schedule at `step`."""

    def value(argument: Any) -> Any:
        if isinstance(argument, tuple):
            return tuple(map(value, argument))
        return float(argument(step)) if callable(argument) else argument

    return {key: value(argument) for key, argument in group.arguments.items()}


def split_by_recipe(
    saved: SavedOptimizer, names: Sequence[str], model: Model, recipe: Recipe | None
) -> list[tuple[SavedOptimizer, Kind]]:
    """An optimizer for each of the recipe's groups, from torchrec's state, which has no groups."""
    if recipe is None:
        raise MigrationError(
            f"The optimizer at {saved.key!r} has slots by name but no settings, as torchrec saves "
            "it. Pass recipe=, such as jaxoptim.read_config gives."
        )
    states = {id(model.params[n]): state for n, state in zip(names, saved.all_states, strict=True)}
    owners, found = groups_by_name(recipe, model.order), []
    for group in (group for group in recipe.groups if group.optimizer is not None):
        entry, settings = OPTIMIZERS.find(str(group.optimizer), group.source), settings_at(group, 0)
        settings = {key: entry.default(key) for key in entry.spelling if key != "mask"} | settings
        members = [name for name in model.order if owners[name] is group]
        if (
            keeps_state(settings) and states
        ):  # torchrec gives all that it trains their state at once.
            members = [name for name in members if states.get(id(model.params[name]))]
        if members:
            slots = [[states.get(id(model.params[name]), {}) for name in members]]
            part = dataclasses.replace(saved, groups=[settings], states=slots, names=[members])
            found.append((part, Kind(entry.source, entry.name)))
    if idle := [
        n for n in model.order if states.get(id(model.params[n])) and not owners[n].optimizer
    ]:
        raise MigrationError(f"The recipe freezes {listing(idle)}, which were being trained.")
    return found


def _completed(recipe: Recipe, saved: Recipe) -> Recipe:
    """`recipe` with what only the file or the other arguments know."""
    changes: dict[str, Any] = {}
    for field in ("max_norm", "clip_value", "loss_scale", "accumulation", "master_weights"):
        ours, theirs = getattr(recipe, field), getattr(saved, field)
        if theirs and not ours:
            changes[field] = theirs
        elif theirs and field in ("max_norm", "clip_value") and ours != theirs:
            raise MigrationError(f"The recipe's {field} is {ours}, but the run's is {theirs}.")
    if "max_norm" in changes:
        changes["norm_type"] = saved.norm_type
    return dataclasses.replace(recipe, **changes)


def _with_frozen(recipe: Recipe, saved: Mapping[str, Group], names: Sequence[str]) -> Recipe:
    """`recipe`, leaving alone what torch left alone. A config seldom knows what the code froze."""
    trained = [name for name in names if saved[name].optimizer is not None]
    groups = groups_by_name(dataclasses.replace(recipe, groups=_with_catch_all(recipe)), names)
    if stopped := [name for name in trained if groups[name].optimizer is None]:
        raise MigrationError(
            f"The recipe does not train {listing(stopped)}, but the checkpoint does. Pass the "
            "recipe of this run."
        )
    idle = [n for n in names if saved[n].optimizer is None]
    idle = [n for n in idle if groups[n].optimizer is not None or groups[n].name == _UNCLAIMED]
    if not idle:
        return recipe
    globs = [escape(name) for name in idle]
    others = [
        g
        if g.params is None
        else dataclasses.replace(g, within=[*g.within, [f"!{x}" for x in globs]], optional=True)
        for g in recipe.groups
    ]
    return dataclasses.replace(
        recipe, groups=[*others, Group("frozen in torch", None, params=globs)]
    )


def _with_catch_all(recipe: Recipe) -> list[Group]:
    has_one = any(group.params is None for group in recipe.groups)
    return [*recipe.groups, *([] if has_one else [Group(_UNCLAIMED, None)])]


def _compare(
    name: str, group: Group, saved: Group, keys: set[str], step: int, recipe: Recipe
) -> int:
    """Raises unless the settings agree. Returns how often a plateau must have cut the rate."""
    entry = OPTIMIZERS.find(str(group.optimizer), group.source)
    if entry is not OPTIMIZERS.find(str(saved.optimizer), saved.source):
        raise MigrationError(
            f"The recipe trains {name!r} with {Kind(entry.source, entry.name)}, but the checkpoint "
            f"with {Kind(saved.source, str(saved.optimizer))}. Pass the recipe of this run."
        )
    # Some loops save before they move the schedule on, and some after.
    near = [settings_at(group, at) for at in (step, max(step - 1, 0))]
    plateau, cuts = group.plateau or recipe.plateau, 0
    for key, value in ((k, v) for k, v in saved.arguments.items() if k in keys and k != "schedule"):
        options = [settings.get(key, entry.default(key)) for settings in near]
        if key == "lr" and plateau is not None:
            options = np.asarray(lowered(plateau, jnp.arange(_MOST_CUTS), options[0])).tolist()
        scale = (
            float(np.max(group.rate(np.linspace(0, step, 50).astype(int)))) if key == "lr" else 0
        )
        matches = [index for index, option in enumerate(options) if _close(option, value, scale)]
        if not matches and options[0] is not None:
            raise MigrationError(
                f"At step {step} the recipe gives {name!r} {key}={options[0]!r}, but the "
                f"checkpoint has {value!r}. Pass the recipe of this run, or its true step as step=."
            )
        cuts = matches[0] if key == "lr" and plateau is not None else cuts
    return cuts


def _close(ours: Any, theirs: Any, scale: float) -> bool:
    if isinstance(ours, tuple) and isinstance(theirs, tuple):
        return all(a is None or _close(a, b, scale) for a, b in zip(ours, theirs, strict=True))
    if isinstance(ours, int | float) and isinstance(theirs, int | float):
        return math.isclose(ours, theirs, rel_tol=1e-5, abs_tol=5e-7 * scale)  # It may be float32.
    return bool(ours == theirs)
