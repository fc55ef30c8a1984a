"""The losses of the tasks, for one batch and as running means."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxoptim.core.errors import ConfigError, suggestion
from jaxoptim.core.numerics import widened


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TaskLoss:
    """One task's loss on one batch."""

    task: str = dataclasses.field(metadata={"static": True})
    mean: jax.Array
    examples: Any
    present: Any  # A bool, which is traced if the task came with a mask.


def read_losses(given: Any, tasks: Collection[str]) -> tuple[list[TaskLoss], Any]:
    """Checks the result of the user's loss function. Returns the mean losses and the outputs."""
    is_pair = isinstance(given, tuple) and len(given) == 2
    losses, outputs = given if is_pair else (given, None)
    if not isinstance(losses, Mapping):
        raise ConfigError(
            f"loss_fn returned a {type(given).__name__}. Return {{task: loss}} for the tasks that "
            "the batch holds, or a pair of that and other outputs."
        )
    for task in set(losses) - set(tasks):
        raise ConfigError(
            f"loss_fn returned the unknown task {task!r}. {suggestion(str(task), tasks)}"
        )
    for leaf in jax.tree.leaves(outputs):
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
            raise ConfigError(f"loss_fn's outputs hold {leaf!r:.60}. Return only numbers.")
    return [_averaged(task, loss) for task, loss in losses.items() if loss is not None], outputs


def _averaged(task: str, given: Any) -> TaskLoss:
    losses, mask = given if isinstance(given, tuple) else (given, None)
    losses = jnp.asarray(losses, widened(jnp.result_type(losses)))
    if mask is None:
        return TaskLoss(task, losses.sum() / max(losses.size, 1), losses.size, losses.size > 0)
    if jnp.shape(mask) != losses.shape or jnp.result_type(mask).kind != "b":
        raise ConfigError(
            f"The task {task!r} has losses of shape {losses.shape}, but a {jnp.result_type(mask)} "
            f"mask of shape {jnp.shape(mask)}. Give one bool for each loss."
        )
    examples = jnp.sum(mask)
    mean = jnp.where(mask, losses, 0).sum() / jnp.maximum(examples, 1).astype(losses.dtype)
    return TaskLoss(task, mean, examples, examples > 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RunningLosses:
    """The summed loss and the number of examples of each task. The arrays stay on the device."""

    sums: dict[str, Any]
    examples: dict[str, Any]

    @classmethod
    def zeros(cls, tasks: Collection[str]) -> Self:
        """The running losses before the first batch."""
        return cls(dict.fromkeys(tasks, 0.0), dict.fromkeys(tasks, 0.0))

    def add(self, losses: Iterable[TaskLoss]) -> Self:
        """Returns these running losses with the losses of one more batch added."""
        sums, examples = dict(self.sums), dict(self.examples)
        for loss in losses:
            sums[loss.task] += (loss.mean * loss.examples).astype(sums[loss.task].dtype)
            examples[loss.task] += loss.examples
        return type(self)(sums, examples)

    def overall(self) -> Any:
        """The mean loss over the examples of all tasks, without the task weights."""
        return sum(self.sums.values()) / sum(self.examples.values())

    def weighted(self, weights: Mapping[str, float]) -> Any:
        """`overall`, with each task's losses multiplied by its weight."""
        total = sum(weights[task] * value for task, value in self.sums.items())
        return total / sum(self.examples.values())

    def means(self) -> dict[str, float]:
        """Returns `loss`, and `loss/<task>` for each task seen. This waits for the device."""
        host = jax.device_get(self)
        seen = {task: examples for task, examples in host.examples.items() if examples}
        means = {f"loss/{task}": float(host.sums[task] / seen[task]) for task in seen}
        return {"loss": float(host.overall()), **means} if seen else {}
