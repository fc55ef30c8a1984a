"""The settings of the training loop that a config gives. `jaxoptim.learn` reads them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, TypeAlias

from flax.core import FrozenDict
from pydantic import AfterValidator

from jaxoptim.core.data import Data
from jaxoptim.core.fields import (
    AS_TUPLE,
    Count,
    Flag,
    NonNegativeNumber,
    PositiveCount,
    PositiveNumber,
)

Mode: TypeAlias = Literal["min", "max"]
Unit: TypeAlias = Literal["batch", "epoch", "sample"]
_Names: TypeAlias = Annotated[Sequence[str], AS_TUPLE]
_FROZEN = AfterValidator(lambda mapping: FrozenDict(mapping))

WEIGHTED_LOSS = "weighted_loss"
"""The name of the running training loss with the tasks' weights, which is what Emmental logs."""


@dataclasses.dataclass(frozen=True)
class TaskScheduler(Data, kind="task_scheduler"):
    """The order in which `learn` takes batches from several loaders, as Emmental defines it.

    Attributes:
        order: "sequential" finishes one loader before it starts the next. "round_robin" lets the
            loaders take turns, in an order that is shuffled in each epoch. "mixed" uses one batch
            from each loader in every step, until the shortest loader ends.
        fillup: Whether shorter loaders start again, to give as many batches as the longest.
        n_batches: Maps names of loaders to their number of batches per epoch. "mixed" ignores it.
    """

    order: Literal["sequential", "round_robin", "mixed"] = "round_robin"
    fillup: Flag = False
    n_batches: Annotated[Mapping[str, PositiveCount], _FROZEN] = FrozenDict()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loop(Data, kind="loop"):
    """Defaults for `learn`. Keywords that are passed to `learn` override them.

    Attributes:
        task_scheduler: The order of the batches of several loaders.
        seed: The seed for "round_robin" and for the random streams of a Linen model.
        train_splits: Train only on loaders whose `split` attribute is one of these. None means all.
        other_splits: The names of loaders that are not used for training.
        compute_dtype: The dtype for mixed precision.
        log_every: The interval between logs, in `log_unit`. By default, each epoch ends with a log.
        log_unit: The unit of `log_every` and `runway`.
        evaluate_at_end: Whether the last step is evaluated even if no log is due.
        online_eval: Whether the config asks for scores of the training batches.
        metric: The name of the metric that `reduce_on_plateau` reads.
        best: Names of metrics, each with its mode. `learn` returns the best run by the first one.
        checkpointing: Whether to save checkpoints.
        checkpoint_path: The folder for checkpoints. The default is the log folder.
        logs_per_checkpoint: The number of logs between saves. Only a saved step can be the best.
        runway: Before this time, nothing is saved and no step can be the best.
        keep: The number of latest saves to keep, or None to keep all.
        writer: The kind of writer for the logs.
        write_every_step: Whether the writer also gets the running losses after each step.
        wandb: The arguments of `wandb.init`.
        log_path: The log folder.
        dated_log_path: Whether each run gets a new folder inside `log_path`.
    """

    task_scheduler: TaskScheduler = TaskScheduler()
    seed: Count = 0
    train_splits: _Names | None = None
    other_splits: _Names = ()
    compute_dtype: Literal["float16", "bfloat16"] | None = None
    log_every: PositiveNumber | None = None
    log_unit: Unit = "batch"
    evaluate_at_end: Flag = True
    online_eval: Flag = False
    metric: str | None = None
    best: Annotated[Sequence[tuple[str, Mode]], AS_TUPLE] = ()
    checkpointing: Flag = False
    checkpoint_path: str | None = None
    logs_per_checkpoint: PositiveCount | None = None
    runway: NonNegativeNumber = 0.0
    keep: PositiveCount | None = 1
    writer: Literal["json", "tensorboard", "wandb"] | None = None
    write_every_step: Flag = False
    wandb: Annotated[Mapping[str, str], _FROZEN] = FrozenDict()
    log_path: str = "logs"
    dated_log_path: Flag = True
