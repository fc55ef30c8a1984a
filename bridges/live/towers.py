"""Turns torch's parameter groups into towers."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from bridges.layouts import Place
from bridges.models.weights import Weight
from bridges.optimizers.classes import entry_of
from bridges.optimizers.groups import plain
from bridges.optimizers.source_state import count_of
from bridges.optimizers.wrappers import Unwrapped
from bridges.schedulers.cerebras import CerebrasScheduling, is_cerebras
from bridges.schedulers.clock import Clock
from bridges.schedulers.plateaus import read_plateau
from bridges.schedulers.scheduling import Scheduling
from jaxoptim.core.errors import MigrationError
from jaxoptim.core.globs import escape
from jaxoptim.recipe.group import Group


class Driven(NamedTuple):
    """An optimizer, taken apart, and what drives its rate."""

    parts: Unwrapped
    schedulers: list[Any]
    plateau: ReduceLROnPlateau | None

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.parts.optimizer

    def scheduling(self, clock: Clock, model: torch.nn.Module) -> Scheduling:
        kind = CerebrasScheduling if any(map(is_cerebras, self.schedulers)) else Scheduling
        # The schedulers may have been built on the wrapper, or on the optimizer inside it.
        optimizer = self.schedulers[0].optimizer if self.schedulers else self.optimizer
        return kind(optimizer, self.schedulers, clock.position, clock.horizon, model)


class Tower(NamedTuple):
    """A group of the recipe, and the torch parameters behind it. Frozen ones have no place.

    A parameter that is split over several leaves is a member once for each. `number` is that
    of torch's group.
    """

    group: Group
    driven: Driven | None = None
    members: Sequence[tuple[torch.Tensor, Place | None]] = ()
    number: int = 0


def build_groups(
    driven: Sequence[Driven],
    weights: Sequence[Weight],
    places: Mapping[str, Sequence[Place]],
    clock: Clock,
    model: torch.nn.Module,
    notes: list[str],
) -> list[Tower]:
    """A tower for each group that trains something, and one for all that is frozen."""
    unclaimed = {id(w.tensor): places[w.name] for w in weights if not w.is_buffer}
    all_names = [place.name for each in places.values() for place in each if not place.is_buffer]
    towers = []
    torch_groups = [group for each in driven for group in each.optimizer.param_groups]
    labels = iter(_labels(torch_groups))
    for each in driven:
        optimizer, entry = each.optimizer, entry_of(each.optimizer)
        for index, arguments in enumerate(each.scheduling(clock, model).arguments(notes)):
            label, params = next(labels), optimizer.param_groups[index]["params"]
            members = [
                (param, place)
                for param in params
                for place in _claim(param, label, unclaimed, weights)
            ]
            trained = [place for _, place in members if place is not None]
            if not trained:
                continue
            arguments = {key: clock.in_updates(value) for key, value in arguments.items()}
            if "layout" in entry.spelling:
                arguments["layout"] = _layout(trained)
            group = Group(
                label,
                entry.name,
                arguments | _as_torch_reads_them(optimizer, arguments, index),
                [escape(place.name) for place in trained],
                entry.source,
                None if each.plateau is None else read_plateau(each.plateau, index),
                lookahead=each.parts.lookahead,
            )
            towers.append(Tower(group, each, members, index))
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
    param: torch.Tensor,
    label: str,
    unclaimed: dict[int, Sequence[Place]],
    weights: Sequence[Weight],
) -> Sequence[Place | None]:
    if id(param) in unclaimed:
        places = unclaimed.pop(id(param))
        return [place for place in places if param.requires_grad and not place.is_buffer] or [None]
    if name := next((w.name for w in weights if w.tensor is param and not w.is_buffer), None):
        raise MigrationError(f"{name!r} is stepped twice an update. List it in one group, once.")
    raise MigrationError(
        f"{label} holds a tensor of shape {tuple(param.shape)} that is no parameter of the model. "
        "Pass the model that the optimizer was built on; torch.nn.ModuleDict joins several."
    )


def _layout(places: Sequence[Place]) -> Any:
    moved = {escape(p.name): p.axes for p in places if p.axes != tuple(range(len(p.axes)))}
    return moved or "torch"


def _as_torch_reads_them(
    optimizer: torch.optim.Optimizer, arguments: Mapping[str, Any], index: int
) -> dict[str, Any]:
    """The arguments that torch takes from somewhere else than the group."""
    entry, group = entry_of(optimizer), optimizer.param_groups[index]
    if entry.source == "apex":
        return {"eps_inside_sqrt": getattr(optimizer, "eps_mode", 1) == 0}
    if (entry.source, entry.name) == ("cerebras", "ASGD"):
        states = (optimizer.state.get(param, {}) for param in group["params"])
        waiting = [state for state in states if count_of(group, state) == 0]
        return {"initial_lr": plain(waiting[0]["eta"])} if waiting else {}
    if isinstance(optimizer, torch.optim.Adagrad):
        return {"initial_accumulator_value": optimizer.defaults["initial_accumulator_value"]}
    if isinstance(optimizer, torch.optim.Adafactor) and arguments["eps"][0] is None:
        return {"eps": (torch.finfo(group["params"][0].dtype).eps, arguments["eps"][1])}
    return {}
