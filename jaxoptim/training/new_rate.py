"""Implements `Run.with_rate`."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import optax

from jaxoptim.core.errors import ConfigError
from jaxoptim.core.fields import NonNegativeNumber, checked
from jaxoptim.core.optax_adapter import is_stock, stage_of
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.core.rule import Hyperparameters
from jaxoptim.core.stage import Stage
from jaxoptim.core.state import find_states, map_states
from jaxoptim.recipe.group import Group
from jaxoptim.recipe.recipe import Built, Recipe
from jaxoptim.schedules.base import Schedule
from jaxoptim.schedules.functions import Function, as_schedule
from jaxoptim.schedules.stretch import Scaled
from jaxoptim.training.counts import number
from jaxoptim.transforms.plateau import Patience

Rate = float | Schedule


def as_rate(rate: Any, total_steps: int | None, notes: list[str]) -> Rate:
    """Converts a number or a function of the step to a rate that can be stored, if possible."""
    if not callable(rate):
        return float(checked("with_rate", "rate", rate, NonNegativeNumber))
    schedule = as_schedule(rate, total_steps)
    if isinstance(schedule, Function):
        notes.append(
            "The new rate is a function, which a checkpoint cannot hold, so restore will need tx=. "
            "Pass total_steps= to with_rate to store its values."
        )
    return schedule


def recipe_with_rate(recipe: Recipe, rate: Rate, position: int, notes: list[str]) -> Recipe:
    """Sets the rate of the first trained group. The other groups keep their ratio to it."""
    trained = [group for group in recipe.groups if group.optimizer is not None]
    rates = _proportional_rates([group.rate for group in trained], rate, position, notes)

    def changed(group: Group) -> Group:
        if group.optimizer is None:
            return group
        argument = OPTIMIZERS.find(group.optimizer, group.source).respell("learning_rate")
        return dataclasses.replace(group, arguments={**group.arguments, argument: next(rates)})

    return dataclasses.replace(recipe, groups=[changed(group) for group in recipe.groups])


def recipe_with_length(recipe: Recipe, calls: int) -> Recipe:
    """`recipe` for a run that ends after this many calls."""
    accumulation = recipe.accumulation
    if accumulation is not None and accumulation.total_steps is not None:
        accumulation = dataclasses.replace(accumulation, total_steps=calls)
    return dataclasses.replace(recipe, total_steps=calls, epochs=None, accumulation=accumulation)


def tx_with_rate(
    tx: optax.GradientTransformation, rate: Rate, position: int, notes: list[str]
) -> optax.GradientTransformationExtraArgs:
    """Like `recipe_with_rate`, for jaxoptim's transformations that were combined by hand."""
    stages = list(stage_of(tx).walk())
    if any(
        is_stock(stage) or (isinstance(stage, Built) and not stage.is_whole) for stage in stages
    ):
        raise ConfigError(
            "with_rate cannot reach the learning rate inside a plain optax stage, such as "
            "optax.chain, or inside a recipe's transforms=. Build the transformation again with "
            "the new rate, and pass it to run.with_optimizer(tx)."
        )
    old = [
        as_schedule(each.learning_rate) for stage in stages for each in _settings(stage).values()
    ]
    rates = _proportional_rates(old, rate, position, notes)

    def changed(stage: Stage) -> Stage:
        if parts := stage.parts():
            return stage.with_parts([changed(part) for part in parts])
        stage = copy.copy(stage)
        for field, settings in _settings(stage).items():
            vars(stage)[field] = settings.replace(learning_rate=next(rates))
        return stage

    return changed(stages[0]).as_optax()


def without_cuts(state: Any, notes: list[str]) -> Any:
    """Resets the rate reductions of every plateau scheduler. Each keeps its best metric."""
    if any(number(node.cuts) for node in find_states(state, Patience)):
        notes.append("Only the plateau's later reductions apply to the new rate.")
    return map_states(lambda node: node._replace(cuts=jnp.zeros_like(node.cuts)), state, Patience)


def _settings(stage: Stage) -> dict[str, Hyperparameters]:
    return {k: value for k, value in vars(stage).items() if isinstance(value, Hyperparameters)}


def _proportional_rates(
    old: Sequence[Callable[[int], Any]], rate: Rate, position: int, notes: list[str]
) -> Iterator[Rate]:
    if not old:
        raise ConfigError(
            "All parameters are frozen, so the run has no rate. Give them an optimizer with "
            "run.with_optimizer."
        )
    ratios = [1.0, *_ratios(old[0], old[1:], position, notes)]
    if isinstance(rate, Schedule):
        return (rate if ratio == 1 else Scaled(rate, ratio) for ratio in ratios)
    return (rate * ratio for ratio in ratios)


def _ratios(
    first: Callable[[int], Any],
    others: Sequence[Callable[[int], Any]],
    position: int,
    notes: list[str],
) -> list[float]:
    """The ratio of each other rate to the first: now, or at the first's peak if it is 0 now."""
    if not others:
        return []
    steps = {0, position, position // 2, *(2**power for power in range(20))}
    firsts = {step: float(first(step)) for step in sorted(steps)}
    peak = max(firsts, key=firsts.__getitem__)
    if firsts[peak] <= 0:
        raise ConfigError(
            "The first group's rate is 0, so the other groups have no ratio to it. Give each "
            "group its rate in a recipe or a transformation, and pass that to run.with_optimizer."
        )
    step = position if firsts[position] > 1e-6 * firsts[peak] else peak
    ratios, at_peak = ([float(each(t)) / firsts[t] for each in others] for t in (step, peak))
    if not all(math.isclose(a, b, rel_tol=1e-4) for a, b in zip(ratios, at_peak, strict=True)):
        notes.append(
            "The groups' rates were not in a fixed ratio to each other. They now keep the ratio "
            f"that they had at step {step}."
        )
    return ratios
