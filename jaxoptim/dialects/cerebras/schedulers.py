"""Schedulers in both config forms."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from jaxoptim.core.errors import suggestion
from jaxoptim.core.registry import SCHEDULES, Entry
from jaxoptim.dialects.cerebras import quirks as quirk
from jaxoptim.dialects.cerebras.arguments import Aliases, Arguments, Keys, only_key, take_arguments
from jaxoptim.dialects.messages import KeyPath, error_at, spell
from jaxoptim.dialects.schema import Count, one_of, parse
from jaxoptim.schedules import Schedule
from jaxoptim.schedules.cerebras import nested

_LENGTH_ALIASES = ("steps", "decay_steps")
_FLAT_ALIASES: Aliases = {
    "total_iters": _LENGTH_ALIASES,
    "initial_learning_rate": ("learning_rate", "base_lr"),
    "base_lr": ("learning_rate", "initial_learning_rate"),
    "learning_rates": ("values",),
    "milestones": ("boundaries",),
}
_COMPOSITES = ("Sequential", "Chained", "ScalePerParam")
_Several = Annotated[list[Any], Field(min_length=1)]


class Scheduler(NamedTuple):
    """One scheduler of a config.

    Attributes:
        schedule: Its values.
        at: Its path in the config.
        of_decay: Whether it controls the weight decay instead of the learning rate.
        scaled: Whether `adjust_learning_rate` multiplies it.
        tags: The tags of the parameters that it applies to, or None for all parameters. A None in
            the list means the parameters without a tag.
        length: Its number of steps in a sequence, if the config gives one.
    """

    schedule: Schedule
    at: KeyPath
    of_decay: bool = False
    scaled: bool = True
    tags: Sequence[str | None] | None = None
    length: int | None = None


def read_flat(learning_rate: Any, at: KeyPath, quirks: list[str]) -> Scheduler:
    """Reads the old form: `{scheduler: Linear, ...}`, or a list of such phases."""
    if isinstance(learning_rate, Mapping):
        phases = [Keys(learning_rate, at)]
    else:
        listed = parse(_Several, learning_rate, at)
        phases = [Keys(phase, (*at, index)) for index, phase in enumerate(listed)]
    mains = [main for keys in phases if (main := _main_scheduler(keys))]
    chained = bool(mains) and mains[0] in ("Chained", "ChainedLR")
    if mains[:1] == ["ChainedScheduler"]:
        quirks.append(quirk.NOT_CHAINED)
    parts = []
    for keys in phases:
        if "scheduler" not in keys:
            raise keys.missing("scheduler")
        entry = _find(keys.take("scheduler", str), (*keys.at, "scheduler"), flat=True)
        parts.append(_simple(entry, keys, _FLAT_ALIASES, quirks, not chained and len(phases) > 1))
        keys.finish()
    if len(parts) == 1:
        return parts[0]
    entry = SCHEDULES.find("ChainedLR" if chained else "SequentialLR", "cerebras")
    values: dict[str, Any] = {"schedulers": [part.schedule for part in parts]}
    if not chained:
        values["milestones"] = _milestones(parts, None, at)
    paths = {f"schedulers[{index}]": f"{at[-1]}[{index}]" for index in range(len(parts))}
    return Scheduler(Arguments(entry, values, paths, at[:-1]).build(), at)


def _main_scheduler(keys: Keys) -> str | None:
    names = ("Chained", "ChainedLR", "ChainedScheduler", "Sequential", "SequentialLR")
    return keys.take("main_scheduler", Annotated[str, one_of(*names)])


def read_trainer(section: Any, at: KeyPath, quirks: list[str]) -> Scheduler:
    """Reads the new form: `{LinearLR: {...}}`. Schedulers may be nested."""
    name, arguments = only_key(section, at, "LinearLR")
    keys = Keys(arguments, (*at, name))
    entry = _find(name, at, flat=False)
    tags = keys.take("param_group_tags", str | Annotated[list[str | None], Field(min_length=1)])
    tags = (tags,) if isinstance(tags, str) else tags and tuple(dict.fromkeys(tags))
    if entry.name.startswith(_COMPOSITES):
        scheduler = _composite(entry, keys, tags, quirks)
    else:
        scheduler = _simple(entry, keys, {}, quirks, in_sequence=False)._replace(tags=tags)
    keys.finish(strict=True)
    of_decay = entry.name.endswith("WD")
    return scheduler._replace(of_decay=of_decay, scaled=not of_decay or "ScalePer" in entry.name)


def _find(name: str, at: KeyPath, flat: bool) -> Entry:
    entries = {entry.name: entry for entry in SCHEDULES if entry.source == "cerebras"}
    if flat:
        entries = {
            name.removesuffix("LR"): entry
            for name, entry in entries.items()
            if not name.endswith("WD") and not name.startswith(_COMPOSITES)
        }
    for short_name, entry in entries.items():
        if name.strip().lower() in (short_name.lower(), entry.name.lower()):
            return entry
    raise error_at(at, f"has the unknown scheduler {name!r:.80}. {suggestion(name[:80], entries)}")


def _simple(
    entry: Entry, keys: Keys, aliases: Aliases, quirks: list[str], in_sequence: bool
) -> Scheduler:
    arguments = take_arguments(entry, keys, aliases)
    schedule = arguments.build()
    quirks += quirk.of_scheduler(entry.name, arguments.values)
    length = arguments.values.get("total_iters")
    if in_sequence and length is None:  # Such a phase has no other way to say when it ends.
        given = [key for key in ("total_iters", *_LENGTH_ALIASES) if key in keys]
        length = keys.take(given[0] if given else "total_iters", Count)
    return Scheduler(schedule, keys.at, length=length and int(length))


def _composite(entry: Entry, keys: Keys, tags: Any, quirks: list[str]) -> Scheduler:
    wraps_one = "scheduler" in entry.spelling
    key = "scheduler" if wraps_one else "schedulers"
    if key not in keys:
        raise keys.missing(key)
    if wraps_one:
        parts = [read_trainer(keys.take(key), (*keys.at, key), quirks)]
    else:
        listed = enumerate(keys.take(key, _Several))
        parts = [read_trainer(part, (*keys.at, key, index), quirks) for index, part in listed]
    for part in parts:
        if part.of_decay != entry.name.endswith("WD"):
            complaint = f"cannot be part of {entry.name}: one drives the rate, and one the decay"
            raise error_at(part.at, complaint)
        if part.tags is not None and set(part.tags) != set(tags or ()):
            complaint = f"should be on the {entry.name} that contains this scheduler. Move it there"
            raise error_at((*part.at, "param_group_tags"), complaint)
    schedules = [part.schedule for part in parts]
    if wraps_one:  # Each group's factor is applied when the groups are made.
        return Scheduler(schedules[0], keys.at, tags=tags)
    values: dict[str, Any] = {key: schedules}
    if not (in_chain := "milestones" not in entry.spelling):
        values["milestones"] = _milestones(parts, keys.take("milestones", list[Count]), keys.at)
        if keys.take("last_epoch", int) not in (None, -1):
            complaint = "can only be -1: a schedule's position is the optimizer's count"
            raise error_at((*keys.at, "last_epoch"), complaint)
    if any(nested(schedule, in_chain) != schedule for schedule in schedules):
        quirks.append(quirk.NESTED)
    return Scheduler(Arguments(entry, values, {}, keys.at).build(), keys.at, tags=tags)


def _milestones(parts: list[Scheduler], given: list[int] | None, at: KeyPath) -> list[int]:
    for part in parts[:-1]:
        if part.length is None:
            if given is not None:
                return given
            complaint = "is missing, and only the last scheduler of a sequence may have no length"
            raise error_at((*part.at, "total_iters"), f"{complaint}. Add it")
    derived = list(itertools.accumulate(part.length or 0 for part in parts[:-1]))
    if given not in (None, derived):
        complaint = f"is {given}, but each total_iters in {spell(at[-1:])} adds up to {derived}"
        raise error_at((*at, "milestones"), f"{complaint}. Leave it out")
    return derived
