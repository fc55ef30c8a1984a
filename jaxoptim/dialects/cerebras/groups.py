"""Splits the parameters by scheduler, by weight decay and by `adjust_learning_rate`."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxoptim.core.errors import suggestion
from jaxoptim.dialects.cerebras import quirks as quirk
from jaxoptim.dialects.cerebras.forms import Setup
from jaxoptim.dialects.cerebras.schedulers import Scheduler
from jaxoptim.dialects.messages import error_at, spell
from jaxoptim.recipe.group import Group
from jaxoptim.schedules import scaled

_MAX_GROUPS = 1000


class Part(NamedTuple):
    """The parameters that match every list of globs in `clauses`, and their value of a setting."""

    name: str
    clauses: tuple[tuple[str, ...], ...]
    value: Any


def _none_of(globs: Iterable[str]) -> tuple[tuple[str, ...], ...]:
    excluded = tuple(f"!{glob}" for glob in dict.fromkeys(globs))
    return (excluded,) if excluded else ()


def by_exemption(decay: Any, exempt: tuple[str, ...]) -> list[Part]:
    """The parameters with weight decay, and those without."""
    return [Part("decay", _none_of(exempt), decay), Part("no_decay", (exempt,), 0.0)]


def by_scale(scales: Mapping[str, tuple[float, tuple[str, ...]]]) -> list[Part]:
    """A part for each factor other than 1, and one for the rest."""
    parts = []
    for factor in dict.fromkeys(factor for factor, _ in scales.values() if factor != 1):
        types = {name: globs for name, (own, globs) in scales.items() if own == factor}
        parts.append(Part("+".join(types), (sum(types.values(), ()),), factor))
    return [*parts, Part("", _none_of(g for part in parts for g in part.clauses[0]), 1.0)]


def _by_scheduler(setup: Setup, of_decay: bool, rest: list[Part]) -> list[Part]:
    """A part for each scheduler. Parameters without a scheduler are split as in `rest`."""
    drivers = [scheduler for scheduler in setup.schedulers if scheduler.of_decay == of_decay]
    for first, second in itertools.combinations(drivers, 2):
        if first.tags is None or second.tags is None or set(first.tags) & set(second.tags):
            remedy = "Put them in a Sequential, or give each its own param_group_tags"
            raise error_at(second.at, f"drives parameters that {spell(first.at)} does. {remedy}")
    parts: list[Part] = []
    driven: list[str] = []
    left: tuple[tuple[str, ...], ...] = ()
    any_tag = sum(setup.tags.values(), ())
    for driver in drivers:
        if driver.tags is None or (driver.tags == (None,) and not any_tag):
            return [Part("", (), driver)]
        tags = [tag for tag in driver.tags if tag is not None]
        for tag in tags:
            if tag not in setup.tags:
                complaint = f"has the tag {tag!r:.80}, which the optimizer's params do not define"
                at = (*driver.at, "param_group_tags")
                raise error_at(at, f"{complaint}. {suggestion(tag, setup.tags)}")
        if globs := sum((setup.tags[tag] for tag in tags), ()):
            parts.append(Part("+".join(tags), (globs,), driver))
            driven += globs
        if None in driver.tags:
            parts.append(Part("untagged", _none_of(any_tag), driver))
            left = (any_tag,)
    left += _none_of(driven)
    return [*parts, *(part._replace(clauses=left + part.clauses) for part in rest)]


def make_groups(setup: Setup, exempt: tuple[str, ...], frozen: Group | None) -> list[Group]:
    """A group for each combination of learning rate, weight decay and factor. Some may be empty."""
    name, arguments = setup.optimizer.entry.name, setup.optimizer.values
    of_decay = sum(scheduler.of_decay for scheduler in setup.schedulers)
    if (len(setup.schedulers) - of_decay + 1) * (of_decay + 1) > _MAX_GROUPS:
        complaint = f"would make more than {_MAX_GROUPS:,} groups. Let tags share schedulers"
        raise error_at(setup.schedulers[-1].at[:-2], complaint)
    decay = arguments.get("weight_decay")
    undriven = [Part("", (), decay)]
    if decay and name == "Adam" and not setup.flat:
        setup.quirks.append(quirk.ADAM_DECAYS_ALL)
    elif decay:
        undriven = by_exemption(decay, exempt)
    rates = _by_scheduler(setup, False, [Part("", (), arguments["lr"])])
    decays = _by_scheduler(setup, True, undriven)
    if not isinstance(rates[-1].value, Scheduler):
        setup.quirks += [] if setup.has_rate else [quirk.DEFAULT_RATE]
        setup.quirks += [quirk.UNSCALED] if setup.scales else []

    groups: dict[str, Group] = {}
    for rate, weight_decay in itertools.product(rates, decays):
        driven = (part.value for part in (rate, weight_decay) if isinstance(part.value, Scheduler))
        for scale in by_scale(setup.scales if any(s.scaled for s in driven) else {}):
            parts = rate, weight_decay, scale
            title = "/".join(part.name for part in parts if part.name) or "default"
            while title in (*groups, "frozen"):  # A tag may have any name, "decay" too.
                title += "'"
            values = {"lr": rate.value, "weight_decay": weight_decay.value}
            clauses = [clause for part in parts for clause in part.clauses]
            if clauses and frozen is not None:
                clauses += _none_of((frozen.params or (), *frozen.within)[-1])
            groups[title] = make_group(setup, title, clauses, values, scale.value)
    return [*groups.values(), *([] if frozen is None else [frozen])]


def make_group(
    setup: Setup,
    title: str,
    clauses: Sequence[Sequence[str]],
    values: Mapping[str, Any],
    factor: float,
) -> Group:
    """A group in which `values`, which may be schedulers, override the optimizer's arguments."""
    entry, arguments = setup.optimizer.entry, dict(setup.optimizer.values)
    name = entry.name
    if isinstance(values.get("lr"), Scheduler) and "initial_lr" in entry.spelling:
        arguments["initial_lr"] = arguments["lr"]
    if isinstance(decay := values.get("weight_decay"), Scheduler):
        if name == "Rprop" or (name == "Adam" and arguments.get("weight_decay")):
            remedy = "Use AdamW, or leave out one of the two"
            what = "has no weight decay" if name == "Rprop" else "has an L2 weight_decay already"
            raise error_at(decay.at, f"cannot drive {name}, which {what}. {remedy}")
        setup.quirks += [quirk.DECAYS_EXEMPT, *([quirk.ADAM_DECOUPLED] if name == "Adam" else [])]
        name = "AdamW" if name == "Adam" else name
    for key, value in values.items():
        if isinstance(value, Scheduler):
            adjusted = value.scaled and factor != 1
            arguments[key] = scaled(value.schedule, factor) if adjusted else value.schedule
        elif value is not None:
            arguments[key] = value
    globs, within = clauses[0] if clauses else None, clauses[1:]
    return Group(title, name, arguments, globs, "cerebras", within=within, optional=bool(clauses))
