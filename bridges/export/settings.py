"""Gives torch's groups the run's hyper-parameters, and moves their schedulers to its step."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from bridges import schedulers, sources
from bridges.description.notes import Note
from bridges.description.runs import Progress
from bridges.description.tensors import plain
from bridges.export.from_jax import RunContents
from bridges.resolve.recipe import value_at
from bridges.sources.source import Unwrapped
from bridges.sources.torch_optimizer import TorchOptimizer
from jaxoptim.core.errors import MigrationError
from jaxoptim.core.globs import matching
from jaxoptim.core.matrices import Matrices
from jaxoptim.schedules.stretch import PerEpoch, Strided
from jaxoptim.schedules.table import Table

_CHECKED_STEPS = 100


@dataclasses.dataclass(frozen=True)
class _Wanted:
    """A torch group, the name of one of its leaves, and its arguments in the recipe."""

    kind: TorchOptimizer
    index: int
    group: dict[str, Any]
    name: str
    arguments: Mapping[str, Any]


def restore_settings(
    parts: Unwrapped,
    own: Sequence[Any],
    names: Sequence[Sequence[str]],
    run: RunContents,
    every: int | None,
    model: torch.nn.Module,
    notes: list[Note],
) -> None:
    """Sets one optimizer's groups and schedulers, and checks that they continue as the run would.

    `own` has its schedulers. `names` has the trained leaves of each group.
    """
    if not (wanted := list(_wanted(parts, names, run))):
        return
    own = own if parts.kind.reads_rate(parts.groups) else []
    # The schedulers may have been built on a wrapper, or on the optimizer inside it.
    optimizer, step = own[0].optimizer if own else parts.objects[-1], run.clock(wanted[0].name)
    values = [part for each in wanted for part in _parts(tuple(each.arguments.values()))]
    layers = [layer for value in values for layer in _layers(value)]
    every = every or next((x.steps_per_epoch for x in layers if isinstance(x, PerEpoch)), 1)
    speed = next((x.stride for x in layers if isinstance(x, Strided) and not x.start), 1)
    progress, tables = (
        Progress(step, step, every, speed),
        [x for x in layers if isinstance(x, Table)],
    )
    position = progress.scheduler_steps(step)
    plateaus = [each for each in own if schedulers.is_plateau(each)]
    stepped = [each for each in own if each not in plateaus]

    def arrive(uncounted: int) -> None:
        for each in wanted:
            _write(each, {k: v for k, v in each.arguments.items() if not _varies(v)}, step)
        news = [schedulers.rebase(stepped, w.index, w.group, w.arguments.get("lr")) for w in wanted]
        schedulers.seek(optimizer, stepped, position, uncounted, restart=any(news))
        for each in wanted:
            _write(each, each.arguments, step)
        if stepped:
            ends = [position + _CHECKED_STEPS, *(t.start + len(t.values) - 1 for t in tables)]
            _check_future(stepped, wanted, progress, min(ends) - position, model)

    # A scheduler without `last_epoch` may be up to date, at the step of the migration, or new.
    *guesses, last_guess = dict.fromkeys([position, *(table.start for table in tables), 0])
    for guess in guesses if None in map(schedulers.position_of, stepped) else ():
        with contextlib.suppress(MigrationError), undone_on_error([optimizer], stepped):
            arrive(guess)
            break
    else:
        arrive(last_guess)

    if any(map(callable, values)) and not stepped:
        notes.append(
            Note("The run has a schedule, but no scheduler was passed: the rate stays as it is.")
        )
    for each in plateaus:
        trained = [w.index for w in wanted]
        schedulers.restore_idle_groups(each, trained, *run.plateau(wanted[0].name))
    for each in wanted:
        schedulers.restore_plateau(plateaus, each.index, each.group, *run.plateau(each.name), notes)
    for scheduler in (each for each in own if hasattr(each, "_last_lr")):
        scheduler._last_lr = copy.deepcopy([group["lr"] for group in optimizer.param_groups])


def _wanted(
    parts: Unwrapped, names: Sequence[Sequence[str]], run: RunContents
) -> Iterator[_Wanted]:
    for index, (group, own) in enumerate(zip(parts.objects[-1].param_groups, names, strict=True)):
        if not own:
            continue
        first, *rest = (_arguments(parts.kind, group, name, run) for name in own)
        for name, other in zip(own[1:], rest, strict=True):
            if odd := [key for key in first if first[key] != other[key]]:
                raise MigrationError(
                    f"{own[0]!r} and {name!r} share a group in torch, but differ in {odd} in the "
                    "run. Build the optimizer with the run's groups."
                )
        yield _Wanted(parts.kind, index, group, own[0], first)


def _arguments(
    kind: TorchOptimizer, group: Mapping[str, Any], name: str, run: RunContents
) -> Mapping[str, Any]:
    """Returns the run's values for the hyper-parameters that torch keeps in the group."""
    if (ours := run.group(name)) is None:
        return {}
    if setting := kind.too_new(ours.arguments):
        raise MigrationError(f"The run trains {name!r} with {setting}. Upgrade torch.")
    keys = [key for key in kind.read_arguments(group) if key in kind.entry.spelling]
    entry = sources.kind_of_group(ours).entry
    arguments = {key: ours.arguments.get(key, entry.default(key)) for key in keys}
    mask = ours.arguments.get("mask")
    if isinstance(mask, str | tuple) and not matching(
        [mask] if isinstance(mask, str) else mask, [name]
    ):
        arguments["weight_decay"] = 0.0
    if isinstance(mask, Matrices) and not mask.covers(name, run.ndim(name)):
        arguments["weight_decay"] = 0.0
    return kind.group_arguments(arguments, group)


def _parts(value: Any) -> list[Any]:
    return [part for each in value for part in _parts(each)] if type(value) is tuple else [value]


def _layers(value: Any) -> list[Any]:
    """Returns a schedule, and each inner schedule that it stretches."""
    return [value, *(_layers(value.schedule) if isinstance(value, PerEpoch | Strided) else ())]


def _varies(value: Any) -> bool:
    return any(map(callable, _parts(value)))


def _agrees(ours: Any, theirs: Any, step: int, group: Mapping[str, Any]) -> bool:
    """Whether torch's value equals the run's argument at `step`."""
    for part, value in zip(_parts(ours), _parts(theirs), strict=True):
        if value == (expected := value_at(part, step)):
            continue
        if not isinstance(expected, float) or not isinstance(value, int | float):
            return False
        # Where a schedule is near zero, the rounding error of its other values dominates.
        peak = max(abs(value_at(part, at)) for at in _spread(step)) if callable(part) else 0
        if not schedulers.same_rates(
            expected, value, peak=peak, rough=torch.is_tensor(group["lr"])
        ):
            return False
    return True


def _spread(step: int) -> range:
    return range(0, step + _CHECKED_STEPS, step // 4 + _CHECKED_STEPS // 4)


def _write(wanted: _Wanted, arguments: Mapping[str, Any], step: int) -> None:
    """Sets only the values that differ, so that those which torch computed stay exact."""
    group, live = wanted.group, wanted.kind.read_arguments(wanted.group)
    for key, argument in arguments.items():
        if _agrees(argument, live[key], step, group):
            continue
        value, stored = value_at(argument, step), wanted.kind.stored_as.get(key, key)
        if stored not in group or plain(group[stored]) != live[key]:
            raise MigrationError(
                f"Group {wanted.index} has {key}={live[key]!r}, but the run has {value!r}. Build "
                "the optimizer with the run's settings."
            )
        is_tensor = torch.is_tensor(group[stored])
        group[stored] = torch.full_like(group[stored], value) if is_tensor else value


def _check_future(
    own: Sequence[Any], wanted: Sequence[_Wanted], progress: Progress, steps: int, model: Any
) -> None:
    try:
        future = schedulers.replay(
            own[0].optimizer, own, steps, wanted[0].kind.read_arguments, [model]
        )
    except schedulers.ReplayError as error:  # For example, OneCycleLR raises at its end.
        future = error.history
    for each in wanted:
        for at, theirs in enumerate(
            future[each.index][:: progress.speed], progress.step // progress.every
        ):
            step = at * progress.every
            for key, ours in each.arguments.items():
                if not _agrees(ours, theirs[key], step, each.group):
                    names = " with ".join(type(scheduler).__name__ for scheduler in own)
                    raise MigrationError(
                        f"At its step {progress.scheduler_steps(step)}, {names} would give group "
                        f"{each.index} {key}={theirs[key]}, where the run has "
                        f"{value_at(ours, step)}. Build the optimizer and the scheduler with the "
                        "run's settings."
                    )


@contextlib.contextmanager
def undone_on_error(optimizers: Sequence[Any], own: Sequence[Any]) -> Iterator[None]:
    """Restores the optimizers' groups and the schedulers' attributes if the block raises."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    mappings: list[Any] = [*groups, *map(vars, schedulers.members(*own))]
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
