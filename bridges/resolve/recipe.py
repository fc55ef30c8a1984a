"""Fits the user's recipe to a checkpoint, and checks that the two agree."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from bridges import sources
from bridges.description.notes import Question
from bridges.description.runs import SavedOptimizer, TorchGroup, TorchRun
from bridges.resolve.groups import ResolvedOptimizer
from bridges.resolve.model import Model
from jaxoptim.core.errors import listing
from jaxoptim.core.globs import escape
from jaxoptim.core.matrices import Matrices
from jaxoptim.recipe.group import Group
from jaxoptim.recipe.recipe import Recipe
from jaxoptim.transforms.greedy import Greedy
from jaxoptim.transforms.plateau import lowered
from jaxoptim.transforms.towers import assign

_MOST_CUTS = 200
_UNCLAIMED = "not in the recipe"
_THIS_RUNS = "Pass the recipe of this run as {recipe}."


def groups_by_name(recipe: Recipe, names: Sequence[str]) -> dict[str, Group]:
    """Returns the group of each parameter."""
    groups = {group.name: group for group in recipe.groups}
    owners = assign({name: group.claim for name, group in groups.items()}, names, recipe.unclaimed)
    return {name: groups[owner] for name, owner in owners.items()}


def value_at(argument: Any, step: int) -> Any:
    """Evaluates each schedule in an argument at `step`."""
    if isinstance(argument, tuple):
        return tuple(value_at(part, step) for part in argument)
    return float(argument(step)) if callable(argument) else argument


def split_by_recipe(
    saved: SavedOptimizer, model: Model, recipe: Recipe | None
) -> list[ResolvedOptimizer]:
    """Splits slots that were saved without settings into one optimizer for each recipe group."""
    if recipe is None:
        text = f"The optimizer at {saved.key!r} has slots by name but no settings."
        raise Question(text, "Pass {recipe}, such as the result of jaxoptim.read_config.")
    states = dict(zip((saved.names or [[]])[0], saved.all_states, strict=True))
    owners, found = groups_by_name(recipe, model.order), []
    if idle := [name for name in states if states[name] and not owners[name].optimizer]:
        raise Question(f"The recipe freezes {listing(idle)}, which were being trained.", _THIS_RUNS)
    for group in (group for group in recipe.groups if group.optimizer is not None):
        kind = sources.kind_of_group(group)
        settings = {key: kind.entry.default(key) for key in kind.arguments & {*kind.entry.spelling}}
        settings |= {key: value_at(value, 0) for key, value in group.arguments.items()}
        members = [name for name in model.order if owners[name] is group]
        if kind.keeps_state(settings) and states:  # All trained weights get their state at once.
            members = [name for name in members if states.get(name)]
        if members:
            slots = [[states.get(name, {}) for name in members]]
            part = dataclasses.replace(saved, groups=[settings], states=slots, names=[members])
            found.append(ResolvedOptimizer(part, kind, model.params))
    return found


def fit_recipe(
    run: TorchRun, owners: Mapping[str, TorchGroup | None]
) -> tuple[Recipe, dict[str, int]]:
    """Completes the user's recipe from the run, and checks that they agree.

    `owners` has the torch group of each leaf, or None for a frozen leaf. The function also returns
    how often a plateau has reduced the rate of each leaf.
    """
    assert run.recipe is not None
    recipe, step = _with_frozen(_completed(run.recipe, run.settings), owners), run.progress.step
    groups, cuts, counted = groups_by_name(recipe, list(owners)), {}, dict[object, int]()
    for name, owner in owners.items():
        if owner is not None and run.has_settings:
            if (pair := (groups[name].name, owner.label)) not in counted:
                counted[pair] = _compare(name, groups[name], owner, step, recipe)
            cuts[name] = counted[pair]
    return recipe, cuts


def _completed(recipe: Recipe, settings: Mapping[str, Any]) -> Recipe:
    if settings["max_norm"] and recipe.max_norm == math.inf:  # That only measures the norm.
        recipe = dataclasses.replace(recipe, max_norm=None)
    changes = {key: value for key, value in settings.items() if value and not getattr(recipe, key)}
    for key in ("max_norm", "clip_value"):
        if settings[key] and (ours := getattr(recipe, key)) and ours != settings[key]:
            text = f"The recipe's {key} is {ours}, but the run's is {settings[key]}."
            raise Question(text, _THIS_RUNS)
    ours, theirs = recipe.adaptive_clip, settings["adaptive_clip"]
    if ours and theirs and ours.factor != theirs.factor:
        text = f"The recipe clips adaptively at {ours.factor}, but the run at {theirs.factor}."
        raise Question(text, _THIS_RUNS)
    if "max_norm" in changes:
        changes["norm_type"] = settings["norm_type"]
    return dataclasses.replace(recipe, **changes)


def _with_frozen(recipe: Recipe, owners: Mapping[str, TorchGroup | None]) -> Recipe:
    """Freezes in `recipe` what torch froze. A config rarely records what the code froze."""
    rest = [] if any(group.params is None for group in recipe.groups) else [Group(_UNCLAIMED, None)]
    groups = groups_by_name(
        dataclasses.replace(recipe, groups=[*recipe.groups, *rest]), list(owners)
    )
    if stopped := [name for name, owner in owners.items() if owner and not groups[name].optimizer]:
        text = f"The recipe does not train {listing(stopped)}, but the checkpoint does."
        raise Question(text, _THIS_RUNS)
    idle = [name for name, owner in owners.items() if owner is None]
    globs = [escape(n) for n in idle if groups[n].optimizer or groups[n].name == _UNCLAIMED]
    if not globs:
        return recipe
    others = [
        group
        if group.params is None
        else dataclasses.replace(
            group, within=[*group.within, [f"!{x}" for x in globs]], optional=True
        )
        for group in recipe.groups
    ]
    return dataclasses.replace(
        recipe, groups=[*others, Group("frozen in torch", None, params=globs)]
    )


def _compare(name: str, group: Group, saved: TorchGroup, step: int, recipe: Recipe) -> int:
    """Raises if the settings differ. Returns how often a plateau must have reduced the rate."""
    kind, group = sources.kind_of_group(group), sources.inner_group(group)
    theirs = sources.kind_of_entry(saved.entry)
    if kind.entry not in (saved.entry, *theirs.continues):
        text = f"The recipe trains {name!r} with {kind}, but the checkpoint with {theirs}."
        raise Question(text, _THIS_RUNS)
    if saved.lookahead not in (None, group.lookahead):
        text = f"The checkpoint trains {name!r} under {saved.lookahead}, but the recipe does not."
        raise Question(text, _THIS_RUNS)
    plateau, cuts = group.plateau or recipe.plateau, 0
    for key, value in saved.arguments.items():
        if key not in kind.arguments - {*kind.unsaved} or isinstance(value, str):
            continue
        argument = group.arguments.get(key, kind.entry.default(key))
        if key == "weight_decay" and isinstance(mask := group.arguments.get("mask"), Matrices):
            ndim = min(len(weight.shape) for weight in saved.slots)
            argument = argument if mask.covers(name, ndim) else 0.0
        # Some loops save before they step the scheduler, and some after.
        options, scale = [value_at(argument, at) for at in (step, max(step - 1, 0))], 0.0
        if key == "lr":
            scale = float(np.max(group.rate(np.linspace(0, step, 50).astype(int))))
            if isinstance(plateau, Greedy):  # The current rate goes into its state.
                value = saved.patience.get("first_rates", [value])[0]
            elif plateau is not None:
                options = np.asarray(lowered(plateau, jnp.arange(_MOST_CUTS), options[0])).tolist()
        matches = [index for index, option in enumerate(options) if _close(option, value, scale)]
        is_open = options[0] is None and kind.agrees_with_none(key, value, group.arguments)
        if not matches and not is_open:
            raise Question(
                f"At step {step} the recipe gives {name!r} {key}={options[0]!r}, but the "
                f"checkpoint has {value!r}.",
                "Pass the recipe of this run as {recipe}, or the true step as {step}.",
            )
        cuts = matches[0] if key == "lr" and plateau is not None else cuts
    return cuts


def _close(ours: Any, theirs: Any, scale: float) -> bool:
    if isinstance(ours, tuple) and isinstance(theirs, tuple):
        return all(a is None or _close(a, b, scale) for a, b in zip(ours, theirs, strict=True))
    if isinstance(ours, int | float) and isinstance(theirs, int | float):
        return math.isclose(ours, theirs, rel_tol=1e-5, abs_tol=5e-7 * scale)  # It may be float32.
    return bool(ours == theirs)
