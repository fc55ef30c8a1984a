"""A recipe's rates over time: which steps to show, and the plot."""

import dataclasses
import io
import math
import pathlib
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bridges.cli.output import printable
from jaxoptim import Group, Recipe
from jaxoptim.core.errors import ConfigError, suggestion
from jaxoptim.schedules.base import LAST_STEP, Schedule
from jaxoptim.schedules.compose import Sequential
from jaxoptim.schedules.stretch import PerEpoch, Strided

_LENGTH = re.compile(r"steps?$|iters$|^T_|total|milestones|size|frame|length")
_ENDLESS = 1000
_MOST_LABELS = 10  # The colours then repeat.


def rates_of(recipe: Recipe, group: Group, steps: Sequence[int]) -> list[float]:
    """Returns the group's rate after each of these numbers of calls."""
    alone = dataclasses.replace(recipe, groups=[dataclasses.replace(group, params=None)])
    return np.broadcast_to(alone.rate("", np.asarray(steps)), len(steps)).astype(float).tolist()


def other_schedules(recipe: Recipe, steps: Sequence[int]) -> dict[str, dict[str, list[float]]]:
    """Returns the values of the other scheduled arguments, such as a weight decay, by group."""
    found: dict[str, dict[str, list[float]]] = {}
    updates = np.asarray(steps) // _calls_per_step(recipe)
    for group in recipe.groups:
        for name, held in group.arguments.items():
            for index, value in enumerate(held) if isinstance(held, tuple) else [(None, held)]:
                if isinstance(value, Schedule) and name != "lr":
                    title = name if index is None else f"{name}[{index}]"
                    found.setdefault(title, {})[group.name] = value(updates).tolist()
    return found


def _calls_per_step(recipe: Recipe) -> int:
    accumulation = recipe.accumulation
    return accumulation.every if accumulation and accumulation.schedule_clock == "update" else 1


def notable_steps(recipe: Recipe, total_steps: int | None) -> list[int]:
    """Returns the first steps, the steps at which a phase begins, and each tenth of the run."""
    calls = _calls_per_step(recipe)
    marks = {calls * mark for group in recipe.groups for mark in _group_marks(group)}
    last = min(total_steps or recipe.total_steps or max(marks, default=0) or _ENDLESS, LAST_STEP)
    turns = sorted(mark for mark in marks if mark <= last)[:20]
    return sorted({0, min(calls, last), *turns, *(last * tenth // 10 for tenth in range(11))})


def _group_marks(group: Group) -> set[int]:
    marks = _marks(group.arguments.values())
    length = group.arguments.get("t_total", -1)  # BertAdam's schedule is inside the optimizer.
    if length > 0:
        marks |= {int(length), int(length * max(group.arguments.get("warmup", 0), 0))}
    return marks


def _marks(values: Iterable[Any]) -> set[int]:
    """Returns the step numbers in the schedules among `values`, found by their field names."""
    marks = set()
    for value in values:
        if isinstance(value, Sequential):
            for start, part in zip((0, *value.milestones), value.schedules, strict=True):
                marks |= {start + mark for mark in (0, *_marks([part]))}
        elif isinstance(value, PerEpoch):
            marks |= {value.steps_per_epoch * mark for mark in _marks([value.schedule])}
        elif isinstance(value, Strided):
            strides = (math.ceil(mark / value.stride) for mark in _marks([value.schedule]))
            marks |= {max(count - value.start, 0) for count in strides}
        elif isinstance(value, Schedule):
            for field in dataclasses.fields(value):
                held = getattr(value, field.name)
                items = held if isinstance(held, tuple) else (held,)
                marks |= _marks(items)
                if _LENGTH.search(field.name):
                    marks |= {int(n) for n in items if isinstance(n, int | float) and n > 1}
    return marks


def plot(recipe: Recipe, steps: Sequence[int], title: str, path: pathlib.Path) -> None:
    """Draws each distinct rate curve up to the last of `steps`, in the format of `path`."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 5), layout="constrained")
    suffix, formats = path.suffix[1:].lower() or "png", figure.canvas.get_supported_filetypes()
    if suffix not in formats.keys() - {"pgf"}:  # pgf would pass the labels to TeX.
        raise ConfigError(f"{path}: plots have no format {suffix!r}. {suggestion(suffix, formats)}")
    before = [step - 1 for step in steps if step]  # This makes a jump vertical.
    grid = sorted({*steps, *before, *np.linspace(0, max(steps), 2000).astype(int).tolist()})
    curves: dict[tuple[float, ...], list[str]] = {}
    for group in recipe.groups:
        curves.setdefault(tuple(rates_of(recipe, group, grid)), []).append(group.name)
    axes = figure.subplots()
    lines = [axes.plot(grid, curve)[0] for curve in curves]
    labels = [printable(", ".join(names))[:48] for names in curves.values()]
    more = f"{_MOST_LABELS} of {len(lines)} curves" if len(lines) > _MOST_LABELS else None
    legend = figure.legend(
        lines[:_MOST_LABELS],
        labels[:_MOST_LABELS],
        loc="outside right upper",
        title=more,
        fontsize="small",
    )
    for text in (*legend.get_texts(), axes.set_title(printable(title))):
        text.set_parse_math(False)
    axes.set(xlabel="calls of update", ylabel="learning rate")
    axes.locator_params("x", nbins=6)
    axes.grid(alpha=0.3)
    image = io.BytesIO()
    figure.savefig(image, format=suffix, dpi=120)
    path.write_bytes(image.getvalue())
