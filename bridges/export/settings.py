"""Gives torch's groups the run's hyper-parameters, and moves their schedulers to its step."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from bridges.export.contents import Contents
from bridges.export.positions import family, move_to, rebase, restore_patience
from bridges.export.states import Places, trained_places
from bridges.optimizers.classes import entry_of
from bridges.optimizers.groups import plain, read_arguments
from bridges.optimizers.wrappers import unwrap
from bridges.schedulers.clock import position_of
from bridges.schedulers.replay import ReplayError, replay
from bridges.schedulers.scheduling import tolerance_of
from jaxoptim.core.errors import MigrationError
from jaxoptim.core.globs import matching
from jaxoptim.core.registry import Entry
from jaxoptim.schedules.stretch import PerEpoch
from jaxoptim.schedules.table import Table

_CHECKED_STEPS = 100
_STORED_AS = {("cerebras", "Adam", "weight_decay"): "l2_regularization_rate"}


@dataclasses.dataclass(frozen=True)
class _Wanted:
    """A torch group, the name of one of its leaves, and its arguments in the recipe."""

    entry: Entry
    index: int
    group: dict[str, Any]
    name: str
    arguments: Mapping[str, Any]


def restore_settings(
    optimizer: Any,
    schedulers: Sequence[Any],
    places: Places,
    contents: Contents,
    every: int | None,
    model: torch.nn.Module,
    notes: list[str],
) -> None:
    """Sets one optimizer's groups and schedulers, and checks that they go on as the run would."""
    entry = entry_of(optimizer)
    wanted = list(_wanted(optimizer, entry, places, contents))
    if not wanted:
        return
    # The schedulers may have been built on a wrapper, or on the optimizer inside it.
    optimizer = schedulers[0].optimizer if schedulers else optimizer
    step = contents.clock(wanted[0].name)
    parts = [part for each in wanted for part in _parts(tuple(each.arguments.values()))]
    every = every or next((p.steps_per_epoch for p in parts if isinstance(p, PerEpoch)), 1)
    tables = [t for p in parts if isinstance(t := getattr(p, "schedule", p), Table)]
    plateaus = [each for each in schedulers if isinstance(each, ReduceLROnPlateau)]
    stepped = [each for each in schedulers if each not in plateaus]

    def arrive(uncounted: int) -> None:
        for each in wanted:
            _write(each, {k: v for k, v in each.arguments.items() if not _varies(v)}, step)
        news = [rebase(stepped, w.index, w.group, w.arguments.get("lr")) for w in wanted]
        move_to(optimizer, stepped, step // every, uncounted, afresh=any(news))
        for each in wanted:
            _write(each, each.arguments, step)
        if stepped:
            last = min((t.start + len(t.values) - 1 for t in tables), default=None)
            _check_future(optimizer, stepped, wanted, step // every, every, last, model)

    # A scheduler that keeps no `last_epoch` is fresh, or where the run left it, or up to date.
    *guesses, last_guess = dict.fromkeys([step // every, *(t.start for t in tables), 0])
    for guess in guesses if any(position_of(each) is None for each in stepped) else ():
        with contextlib.suppress(MigrationError), undone_on_error([optimizer], stepped):
            arrive(guess)
            break
    else:
        arrive(last_guess)

    if any(map(callable, parts)) and not stepped:
        notes.append(
            "The run has a schedule, but no scheduler was passed: the rate stays as it is."
        )
    for each in wanted:
        restore_patience(plateaus, each.index, each.group, each.name, contents, notes)
    for scheduler in schedulers:
        rates = [group["lr"] for group in optimizer.param_groups]
        if hasattr(scheduler, "_last_lr"):
            scheduler._last_lr = copy.deepcopy(rates)


def _wanted(optimizer: Any, entry: Entry, places: Places, contents: Contents) -> Iterator[_Wanted]:
    members = [group["params"] for group in unwrap(optimizer).optimizer.param_groups]
    for index, (group, params) in enumerate(zip(optimizer.param_groups, members, strict=True)):
        names = [p.name for t in params for p in trained_places(places[id(t)], contents)]
        if not names:
            continue
        first, *rest = (_arguments(entry, group, name, contents) for name in names)
        for name, other in zip(names[1:], rest, strict=True):
            if odd := [key for key in first if first[key] != other[key]]:
                raise MigrationError(
                    f"{names[0]!r} and {name!r} share a group in torch, but differ in {odd} in the "
                    "run. Build the optimizer with the run's groups."
                )
        yield _Wanted(entry, index, group, names[0], first)


def _arguments(
    entry: Entry, group: Mapping[str, Any], name: str, contents: Contents
) -> dict[str, Any]:
    """The run's values for those hyper-parameters that torch keeps in the group."""
    if (ours := contents.group(name)) is None:
        return {}
    keys = [key for key in read_arguments(entry, group) if key in entry.spelling]
    arguments = {key: ours.arguments.get(key, entry.default(key)) for key in keys}
    if ours.optimizer == "Lookahead" and "alpha" in keys:
        arguments["alpha"] = ours.arguments.get("inner_alpha", entry.default("alpha"))
    mask = ours.arguments.get("mask")
    if isinstance(mask, str | tuple) and not matching(
        [mask] if isinstance(mask, str) else mask, [name]
    ):
        arguments["weight_decay"] = 0.0
    # torch reads these from elsewhere than the group.
    if entry.source == "torch" and entry.name == "Adagrad":
        del arguments["initial_accumulator_value"]
    if entry.source == "torch" and entry.name == "Adafactor" and group["eps"][0] is None:
        first, second = arguments["eps"]
        if first == torch.finfo(group["params"][0].dtype).eps:
            arguments["eps"] = (None, second)
    return arguments


def _parts(value: Any) -> list[Any]:
    return [part for each in value for part in _parts(each)] if type(value) is tuple else [value]


def _varies(value: Any) -> bool:
    return any(map(callable, _parts(value)))


def _at(value: Any, step: int) -> Any:
    if isinstance(value, tuple):
        return tuple(_at(part, step) for part in value)
    return float(value(step)) if callable(value) else value


def _agrees(ours: Any, theirs: Any, step: int, group: Mapping[str, Any]) -> bool:
    """Whether torch's value is that of the run's argument at `step`."""
    tolerance = tolerance_of(group)
    for part, value in zip(_parts(ours), _parts(theirs), strict=True):
        if value == (expected := _at(part, step)):
            continue
        if not isinstance(expected, float) or not isinstance(value, int | float):
            return False
        # Where a schedule passes through zero, the rounding is that of its earlier values.
        size = max(abs(expected), 1e-2 * abs(_at(part, step // 2)), 1e-2 * abs(_at(part, 0)))
        if abs(value - expected) > tolerance * size:
            return False
    return True


def _write(wanted: _Wanted, arguments: Mapping[str, Any], step: int) -> None:
    """Sets the values that differ, so that those which torch has worked out keep their bits."""
    group, live = wanted.group, read_arguments(wanted.entry, wanted.group)
    for key, argument in arguments.items():
        if _agrees(argument, live[key], step, group):
            continue
        value = _at(argument, step)
        stored = _STORED_AS.get((wanted.entry.source, wanted.entry.name, key), key)
        if stored not in group or plain(group[stored]) != live[key]:
            raise MigrationError(
                f"Group {wanted.index} has {key}={live[key]!r}, where the run has {value!r}. Build "
                "the optimizer with the run's settings."
            )
        is_tensor = torch.is_tensor(group[stored])
        group[stored] = torch.full_like(group[stored], value) if is_tensor else value


def _check_future(
    optimizer: Any,
    schedulers: Sequence[Any],
    wanted: Sequence[_Wanted],
    position: int,
    every: int,
    last: int | None,
    model: torch.nn.Module,
) -> None:
    def read(group: dict[str, Any]) -> dict[str, Any]:
        return read_arguments(entry, group)

    entry = entry_of(optimizer)
    steps = _CHECKED_STEPS if last is None else min(_CHECKED_STEPS, last - position)
    try:
        future = replay(optimizer, schedulers, steps, read, [model])
    except ReplayError as error:  # OneCycleLR, for one, raises at its end.
        future = error.history
    for each in wanted:
        for at, theirs in enumerate(future[each.index], position):
            for key, ours in each.arguments.items():
                if not _agrees(ours, theirs[key], at * every, each.group):
                    names = " with ".join(type(scheduler).__name__ for scheduler in schedulers)
                    raise MigrationError(
                        f"At its step {at}, {names} would give group {each.index} "
                        f"{key}={theirs[key]}, where the run has {_at(ours, at * every)}. Build "
                        "the optimizer and the scheduler with the run's settings."
                    )


@contextlib.contextmanager
def undone_on_error(optimizers: Sequence[Any], schedulers: Sequence[Any]) -> Iterator[None]:
    """Puts the groups and the schedulers' attributes back if the block raises."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    mappings = [*groups, *(vars(each) for scheduler in schedulers for each in family(scheduler))]
    # A rate or a count that is a tensor is written in place.
    rates = [(v, v.clone()) for each in mappings for v in each.values() if torch.is_tensor(v)]
    saved = [
        {key: list(v) if type(v) is list and key != "params" else v for key, v in each.items()}
        for each in mappings
    ]
    try:
        yield
    except BaseException:
        for mapping, old in zip(mappings, saved, strict=True):
            mapping.clear()
            mapping.update(old)
        for rate, value in rates:
            rate.data.copy_(value)
        raise
