"""Turns torch's parameter groups into towers, and fills their state."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from bridges.clock import Clock
from bridges.groups import entry_of
from bridges.layouts import Place
from bridges.plateaus import read_plateau, with_patience
from bridges.schedulers import Scheduling
from bridges.slots import fill_lbfgs, fill_slots
from bridges.weights import Weight
from jaxoptim.core.errors import MigrationError
from jaxoptim.core.globs import escape
from jaxoptim.core.state import RuleState, map_states
from jaxoptim.recipe.group import Group


class Driven(NamedTuple):
    """An optimizer and what drives its rate."""

    optimizer: torch.optim.Optimizer
    schedulers: list[Any]
    plateau: ReduceLROnPlateau | None


class Tower(NamedTuple):
    """A group of the recipe, and the torch parameters behind it. Frozen ones have no place."""

    group: Group
    driven: Driven | None = None
    members: Sequence[tuple[torch.Tensor, Place | None]] = ()


def build_groups(
    driven: Sequence[Driven],
    weights: Sequence[Weight],
    places: Mapping[str, Place],
    clock: Clock,
    model: torch.nn.Module,
    notes: list[str],
) -> list[Tower]:
    """A tower for each group that trains something, and one for all that is frozen."""
    unclaimed = {id(w.tensor): places[w.name] for w in weights if not w.is_buffer}
    all_names, towers = [place.name for place in unclaimed.values()], []
    torch_groups = [group for each in driven for group in each.optimizer.param_groups]
    labels = iter(_labels(torch_groups))
    for each in driven:
        optimizer, entry = each.optimizer, entry_of(each.optimizer)
        scheduling = Scheduling(optimizer, each.schedulers, clock.position, clock.horizon, model)
        for index, arguments in enumerate(scheduling.arguments(notes)):
            label, params = next(labels), optimizer.param_groups[index]["params"]
            members = [(param, _claim(param, label, unclaimed, weights)) for param in params]
            trained = [place for _, place in members if place is not None]
            if not trained:
                continue
            arguments = {key: clock.in_updates(value) for key, value in arguments.items()}
            if "layout" in entry.spelling:
                arguments["layout"] = _layout(trained)
            group = Group(
                label,
                entry.name,
                arguments | _as_torch_reads_them(optimizer, arguments, params[0]),
                [escape(place.name) for place in trained],
                entry.source,
                None if each.plateau is None else read_plateau(each.plateau, index),
            )
            towers.append(Tower(group, each, members))
    trained_names = {place.name for tower in towers for _, place in tower.members if place}
    if frozen := [escape(name) for name in all_names if name not in trained_names]:
        towers.append(Tower(Group("frozen", None, params=frozen)))
    return towers


def _labels(groups: Sequence[Mapping[str, Any]]) -> list[str]:
    """The groups' own names if they are fit to be towers' names, else their numbers."""
    numbers = [f"group{index}" for index in range(len(groups))]
    names = [str(group.get("name", number)) for group, number in zip(groups, numbers, strict=True)]
    return names if len({*names, "frozen"}) > len(names) else numbers


def _claim(
    param: torch.Tensor, label: str, unclaimed: dict[int, Place], weights: Sequence[Weight]
) -> Place | None:
    if id(param) in unclaimed:
        place = unclaimed.pop(id(param))
        return place if param.requires_grad else None
    if name := next((w.name for w in weights if w.tensor is param and not w.is_buffer), None):
        raise MigrationError(f"{name!r} is stepped twice an update. List it in one group, once.")
    raise MigrationError(
        f"{label} holds a tensor of shape {tuple(param.shape)} that is no parameter of the model. "
        "Pass the model that the optimizer was built on; torch.nn.ModuleDict joins several."
    )


def _layout(places: Sequence[Place]) -> Any:
    moved = {escape(p.name): p.axes for p in places if p.axes != tuple(sorted(p.axes))}
    return moved or "torch"


def _as_torch_reads_them(
    optimizer: torch.optim.Optimizer, arguments: Mapping[str, Any], first: torch.Tensor
) -> dict[str, Any]:
    """The arguments that torch takes from somewhere else than the group."""
    if isinstance(optimizer, torch.optim.Adagrad):
        return {"initial_accumulator_value": optimizer.defaults["initial_accumulator_value"]}
    if isinstance(optimizer, torch.optim.Adafactor) and arguments["eps"][0] is None:
        return {"eps": (torch.finfo(first.dtype).eps, arguments["eps"][1])}
    return {}


def fill_state(state: Any, towers: Sequence[Tower], step: int, notes: list[str]) -> Any:
    """The fresh state of the recipe's transformation, with torch's slots and counts in it."""

    def fill(partition: Any) -> Any:
        states = partition.inner_states
        filled = {t.group.name: _fill_tower(states[t.group.name], t, step, notes) for t in towers}
        return partition._replace(inner_states=filled)

    return map_states(fill, state, optax.MultiTransformState)


def _fill_tower(state: Any, tower: Tower, step: int, notes: list[str]) -> Any:
    if tower.driven is None:
        return state
    optimizer, _, plateau = tower.driven

    def fill(node: RuleState) -> RuleState:
        node = node._replace(count=jnp.asarray(step, jnp.int32))
        # `optimizer.state` is a defaultdict, which a lookup by [] would add to.
        if isinstance(optimizer, torch.optim.LBFGS):
            return fill_lbfgs(node, optimizer.state.get(tower.members[0][0], {}), tower.members)
        states = {place.name: optimizer.state.get(p, {}) for p, place in tower.members if place}
        return fill_slots(node, states, {p.name: p for _, p in tower.members if p}, notes)

    state = map_states(fill, state, RuleState)
    return state if plateau is None else with_patience(state, plateau)
