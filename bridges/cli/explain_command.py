"""`jaxoptim explain`."""

import dataclasses
import math
import pathlib
import warnings
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from bridges.cli.checkpoint_flags import parse_value
from bridges.cli.output import print_error, print_json, print_table, say
from bridges.cli.rates import notable_steps, other_schedules, plot, rates_of
from jaxoptim import Group, Recipe
from jaxoptim.core.data import Data, encode
from jaxoptim.core.errors import ConfigError
from jaxoptim.dialects.reading import read_config
from jaxoptim.dialects.schema import parse, whole
from jaxoptim.schedules.base import LAST_STEP, Schedule

_Step = Annotated[int, whole(ge=0, le=LAST_STEP)]
_MOST_NAMES = 4
_MOST_COLUMNS = 5
_SHOWN_APART = ("groups", "source", "quirks", "unclaimed")
_IDENTITY = ("name", "optimizer", "arguments", "params", "source", "within", "optional")


def explain(
    config: Annotated[pathlib.Path, typer.Argument(help="A YAML or JSON config.")],
    source: Annotated[
        str | None, typer.Option(help="The config's source, if it is not detected.")
    ] = None,
    steps_per_epoch: Annotated[
        str | None, typer.Option(metavar="N", help="The number of batches in an epoch.")
    ] = None,
    total_steps: Annotated[
        str | None, typer.Option(metavar="N", help="The number of batches in the run.")
    ] = None,
    fact: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE", help="Any other number that the config needs. Repeatable."
        ),
    ] = None,
    at: Annotated[
        str | None,
        typer.Option(
            metavar="STEPS", help="The steps at which to show the rates, such as 0,100,2e4."
        ),
    ] = None,
    param: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Show the group of this parameter. Repeatable."),
    ] = None,
    plot_file: Annotated[
        pathlib.Path | None,
        typer.Option("--plot", metavar="FILE", help="Plot the rates to this file."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show a config's groups, optimizers, learning rates over time and quirks."""
    lengths = {"steps_per_epoch": steps_per_epoch, "total_steps": total_steps}
    facts = dict(map(_fact, fact or ())) | {k: v for k, v in lengths.items() if v is not None}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        recipe = read_config(config, source, **facts)
    notes = list(dict.fromkeys(str(warning.message) for warning in caught))
    if at is None:
        steps = notable_steps(recipe, parse(_Step | None, total_steps, ("--total-steps",)))
    else:
        steps = [parse(_Step, step, ("--at",)) for step in at.split(",")]
    rates = {group.name: rates_of(recipe, group, steps) for group in recipe.groups}
    owners = {name: recipe.group_of(name).name for name in param or ()}
    if plot_file is not None:
        plot(recipe, steps, config.name, plot_file)
    for note in notes:
        print_error(f"Warning: {note}")
    if as_json:
        print_json(_document(recipe, steps, rates) | {"parameters": owners, "warnings": notes})
        return
    article = "an" if str(recipe.source)[0] in "aeiou" else "a"
    kind = "a stored recipe" if recipe.source is None else f"{article} {recipe.source} config"
    say(f"{config}: {kind}")
    _print_groups(recipe, owners)
    for title, values in {"Learning rate": rates, **other_schedules(recipe, steps)}.items():
        _print_values(title, steps, values)
    scaling = ["Multiply the loss by its scale: jaxoptim.scale_loss(loss, state)."]
    around = _settings(recipe, _SHOWN_APART) + (scaling if recipe.loss_scale else [])
    _print_list("Around the optimizers", around)
    _print_list("Quirks", [f"- {quirk}" for quirk in recipe.quirks])


def _fact(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or (name := name.strip().replace("-", "_")) in ("config", "source"):
        raise ConfigError(f"--fact takes a fact as NAME=VALUE, such as phase=0, not {text!r}.")
    return name, parse_value(value)


def _document(recipe: Recipe, steps: list[int], rates: Mapping[str, list[float]]) -> dict[str, Any]:
    groups = [
        {field.name: encode(getattr(group, field.name)) for field in dataclasses.fields(group)}
        | {"rates": [rate if math.isfinite(rate) else None for rate in rates[group.name]]}
        for group in recipe.groups
    ]
    fields = (field.name for field in dataclasses.fields(recipe) if field.name != "groups")
    settings = {name: encode(getattr(recipe, name)) for name in fields}
    return {"source": recipe.source, "steps": steps, "groups": groups, **settings}


def _print_groups(recipe: Recipe, owners: Mapping[str, str]) -> None:
    say()
    rows = [(g.name, _optimizer(g), _members(g, len(recipe.groups))) for g in recipe.groups]
    print_table(["Group", "Optimizer", "Parameters"], rows)
    if owners:
        say()
        print_table(["Parameter", "Group"], owners.items())


def _optimizer(group: Group) -> str:
    if group.optimizer is None:
        return "frozen"
    arguments = ", ".join(f"{name}={_brief(value)}" for name, value in group.arguments.items())
    call = f"{group.source} {group.optimizer}({arguments})"
    return "; ".join([call, *_settings(group, _IDENTITY)])


def _members(group: Group, groups: int) -> str:
    if group.params is None:
        return "all" if groups == 1 else "all others"
    clauses = []
    for globs in (group.params, *group.within):
        excluded = [glob[1:] for glob in globs if glob.startswith("!")]
        included = [glob for glob in globs if not glob.startswith("!")]
        clauses += [_some(included)] if included else []
        clauses += [f"not {_some(excluded)}"] if excluded else []
    return "; and ".join(clauses) or "none"


def _some(names: list[str], joint: str = "or") -> str:
    more = f" {joint} {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def _settings(data: Data, but: tuple[str, ...]) -> list[str]:
    """Formats the fields that differ from their defaults."""
    fields = [field for field in dataclasses.fields(data) if field.name not in but]
    values = {f.name: value for f in fields if (value := getattr(data, f.name)) != f.default}
    return [f"{name}={_brief(value)}" for name, value in values.items()]


def _brief(value: Any) -> str:
    if isinstance(value, Schedule):
        return "schedule"
    if isinstance(value, Data):
        return f"({', '.join(_settings(value, ())) or 'defaults'})"
    if isinstance(value, tuple):
        return f"({', '.join(map(_brief, value))})"
    return f"{value:.10g}" if isinstance(value, float) else repr(value)


def _print_values(title: str, steps: list[int], values: Mapping[str, list[float]]) -> None:
    sharing: dict[tuple[float, ...], list[str]] = {}
    for name, curve in values.items():
        sharing.setdefault(tuple(curve), []).append(name)
    curves = list(sharing)
    say()
    say(f"{title}, by calls of update", "bold")
    for first in range(0, len(curves), _MOST_COLUMNS):
        shown = curves[first : first + _MOST_COLUMNS]
        rows = [(step, *(f"{curve[i]:.6g}" for curve in shown)) for i, step in enumerate(steps)]
        if first:
            say()
        print_table(["Step", *(_some(sharing[curve], "and") for curve in shown)], rows)


def _print_list(title: str, lines: list[str]) -> None:
    say()
    say(title, "bold")
    for line in lines or ["none"]:
        say(line)
