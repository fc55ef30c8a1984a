"""Collects the metrics of one log: the losses, the optimizer's metrics and the user's scores."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax

from jaxoptim.core.errors import ConfigError, suggestion
from jaxoptim.recipe.loop import WEIGHTED_LOSS
from jaxoptim.training.learners import Learner
from jaxoptim.training.losses import RunningLosses
from jaxoptim.training.outputs import Outputs
from jaxoptim.transforms.metrics import metrics

Metrics: TypeAlias = dict[str, float]
Scorer: TypeAlias = Callable[[Any], Mapping[str, Any]]


@dataclasses.dataclass
class MetricReader:
    """Collects the metrics of each log.

    Attributes:
        weights: The weight of each task.
        evaluate: The user's function of the model.
        score: The user's function of the training outputs.
        awaited: The metrics that the first log must contain. Each name maps to what needs the
            metric, and to whether the run can continue without it.
    """

    weights: Mapping[str, float]
    evaluate: Scorer | None
    score: Scorer | None
    awaited: dict[str, tuple[str, bool]]

    def __post_init__(self) -> None:
        self._wants_weighted = WEIGHTED_LOSS in self.awaited
        for name in "loss", WEIGHTED_LOSS, *(f"loss/{task}" for task in self.weights):
            self.awaited.pop(name, None)

    def of_training(self, epoch: int, running: RunningLosses, opt_state: Any) -> Metrics:
        """The running losses and the optimizer's metrics. This waits for the device."""
        readings = {name: x.item() for name, x in jax.device_get(metrics(opt_state)).items()}
        values = {"epoch": epoch, **running.means(), **readings}
        if self._wants_weighted and "loss" in values:
            values[WEIGHTED_LOSS] = float(jax.device_get(running).weighted(self.weights))
        return values

    def with_scores(self, values: Metrics, learner: Learner, outputs: Outputs) -> Metrics:
        """Adds the results of the user's `score` and `evaluate` functions."""
        if self.score is not None:
            if (joined := outputs.take()) is None:
                raise ConfigError(
                    "score= reads the outputs of loss_fn, but it returned none. Return a pair: "
                    "({task: loss}, outputs)."
                )
            values = values | _numbers("score", self.score(joined))
        if self.evaluate is not None:
            scores = _numbers("evaluate", self.evaluate(learner.for_evaluation()))
            shadowed = {f"train/{name}": values[name] for name in scores if name in values}
            values = values | shadowed | scores
        self._check_awaited(values)
        return values

    def _check_awaited(self, values: Metrics) -> None:
        awaited, self.awaited = self.awaited, {}
        for name, (purpose, is_optional) in awaited.items():
            if name not in values:
                message = (
                    f"{purpose} is {name!r}, but the log has no such metric. Return it from "
                    f"evaluate=, or name another. {suggestion(name, values)}"
                )
                if not is_optional:
                    raise ConfigError(message)
                warnings.warn(message, stacklevel=2)


def _numbers(function: str, scores: Any) -> Metrics:
    if not isinstance(scores, Mapping):
        raise ConfigError(f"{function}= returned {scores!r:.60}. Return {{name: number}}.")
    numbers = {}
    for name, value in scores.items():
        try:
            numbers[str(name)] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError):
            raise ConfigError(
                f"{function}= returned {value!r:.60} for {name!r}. Return one number for each name."
            ) from None
    return numbers
