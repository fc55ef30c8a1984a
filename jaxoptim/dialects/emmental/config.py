"""The keys of an Emmental config with Emmental's defaults."""

import os
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field

from jaxoptim.dialects.schema import (
    Count,
    Flag,
    Fraction,
    NonNegative,
    Positive,
    PositiveCount,
    Section,
    canonical,
    one_of,
    real,
)
from jaxoptim.dialects.sections import SharedSection

OPTIMIZER_NAMES = {
    "adadelta": "Adadelta",
    "adagrad": "Adagrad",
    "adam": "Adam",
    "adamax": "Adamax",
    "adamw": "AdamW",
    "asgd": "ASGD",
    "bert_adam": "BertAdam",
    "lbfgs": "LBFGS",
    "r_prop": "Rprop",
    "rms_prop": "RMSprop",
    "sgd": "SGD",
    "sparse_adam": "SparseAdam",
}
SCHEDULER_NAMES = (
    *("linear", "exponential", "step", "multi_step", "cosine_annealing"),
    *("cyclic", "one_cycle", "plateau", "reduce_on_plateau"),
)
WITHOUT_DECAY = ("lbfgs", "r_prop", "sparse_adam")
TASK_SCHEDULER_NAMES = ("sequential", "round_robin", "mixed")
_Keywords = dict[str, Any]
_UNSET: _Keywords = {}
_Unit = Annotated[str, one_of("batch", "epoch")]


def is_transformation(value: Any) -> bool:
    return hasattr(value, "init") and hasattr(value, "update")


def _optimizer(value: Any) -> Any:
    own = callable(value) or is_transformation(value)
    return value if own else canonical(value, OPTIMIZER_NAMES)


def _scheduler(value: Any) -> Any:
    if callable(value):
        return value
    return canonical(value, SCHEDULER_NAMES).removeprefix("reduce_on_")


def _task_scheduler(value: Any) -> Any:
    return value if hasattr(value, "get_batches") else canonical(value, TASK_SCHEDULER_NAMES)


def _metrics(value: Any) -> Any:
    """Parses the flag's form of the mapping: "name:mode,name:mode"."""
    if not isinstance(value, str):
        return value
    pairs = (item.rpartition(":") for item in value.split(","))
    return {name.strip(): mode for name, _, mode in pairs}


_Splits = Annotated[Sequence[str], BeforeValidator(lambda x: [x] if isinstance(x, str) else x)]
_Metrics = Annotated[dict[str, Annotated[str, one_of("min", "max")]], BeforeValidator(_metrics)]
_Path = Annotated[str, BeforeValidator(lambda x: os.fspath(x) if hasattr(x, "__fspath__") else x)]
UNLOGGED_METRIC = "model/train/all/loss"
"""The default metric of plateaus and checkpoints. Emmental logs it as model/all/train/loss."""


class OptimizerConfig(SharedSection):
    optimizer: Annotated[Any, BeforeValidator(_optimizer)] = "adam"
    parameters: Any = None
    lr: NonNegative = 1e-3
    l2: NonNegative = 0.0
    grad_clip: NonNegative = 0.0
    gradient_accumulation_steps: PositiveCount = 1
    adadelta_config: _Keywords = _UNSET
    adagrad_config: _Keywords = _UNSET
    adam_config: _Keywords = _UNSET
    adamax_config: _Keywords = _UNSET
    adamw_config: _Keywords = _UNSET
    asgd_config: _Keywords = _UNSET
    bert_adam_config: _Keywords = _UNSET
    lbfgs_config: _Keywords = _UNSET
    r_prop_config: _Keywords = _UNSET
    rms_prop_config: _Keywords = _UNSET
    sgd_config: _Keywords = _UNSET
    sparse_adam_config: _Keywords = _UNSET


class SchedulerConfig(SharedSection):
    lr_scheduler: Annotated[Any, BeforeValidator(_scheduler)] = None
    lr_scheduler_step_unit: _Unit = "batch"
    lr_scheduler_step_freq: PositiveCount = 1
    warmup_steps: Annotated[float, real(ge=0, lt=2**63)] = 0.0
    warmup_unit: _Unit = "batch"
    warmup_percentage: Fraction = 0.0
    min_lr: NonNegative = 0.0
    reset_state: Flag = False
    cosine_annealing_config: _Keywords = _UNSET
    cyclic_config: _Keywords = _UNSET
    exponential_config: _Keywords = _UNSET
    multi_step_config: _Keywords = _UNSET
    one_cycle_config: _Keywords = _UNSET
    plateau_config: _Keywords = _UNSET
    step_config: _Keywords = _UNSET


class FillupConfig(SharedSection):
    fillup: Flag = False


class TaskSchedulerConfig(SharedSection):
    task_scheduler: Annotated[Any, BeforeValidator(_task_scheduler)] = "round_robin"
    sequential_scheduler_config: FillupConfig = FillupConfig()
    round_robin_scheduler_config: FillupConfig = FillupConfig()
    mixed_scheduler_config: FillupConfig = FillupConfig()


class LearnerConfig(SharedSection):
    n_epochs: PositiveCount = 1
    n_steps: Count = 0
    epochs_learned: Count = 0
    steps_learned: Count = 0
    skip_learned_data: Flag = False
    optimizer_path: Any = None
    scheduler_path: Any = None
    fp16: Flag = False
    fp16_opt_level: Annotated[str, one_of("O0", "O1", "O2", "O3")] = "O1"
    local_rank: Any = None
    train_split: _Splits = Field(default=["train"])
    valid_split: _Splits = Field(default=["valid"])
    test_split: _Splits = Field(default=["test"])
    ignore_index: Any = None
    online_eval: Flag = False
    global_evaluation_metric_dict: Any = None
    optimizer_config: OptimizerConfig = OptimizerConfig()
    lr_scheduler_config: SchedulerConfig = SchedulerConfig()
    task_scheduler_config: TaskSchedulerConfig = TaskSchedulerConfig()


class WriterConfig(Section):
    """In this section, a null writer means no writer instead of the default."""

    model_config = ConfigDict(extra="allow")

    writer: Annotated[str, one_of("json", "tensorboard", "wandb")] | None = "tensorboard"
    write_loss_per_step: Flag | None = False
    wandb_project_name: Any = None
    wandb_run_name: Any = None
    wandb_group_name: Any = None
    wandb_watch_model: Any = None
    wandb_model_watch_freq: Any = None


class CheckpointerConfig(SharedSection):
    checkpoint_path: _Path | None = None
    checkpoint_freq: PositiveCount = 1
    checkpoint_metric: _Metrics = Field(default={UNLOGGED_METRIC: "min"})
    checkpoint_task_metrics: _Metrics = _UNSET
    checkpoint_runway: NonNegative = 0.0
    checkpoint_all: Flag = False
    clear_intermediate_checkpoints: Flag = True
    clear_all_checkpoints: Any = None


class LoggingConfig(SharedSection):
    counter_unit: Annotated[str, one_of("batch", "epoch", "sample")] = "epoch"
    evaluation_freq: Positive = 1.0
    checkpointing: Flag = False
    writer_config: WriterConfig = WriterConfig()
    checkpointer_config: CheckpointerConfig = CheckpointerConfig()


class MetaConfig(SharedSection):
    seed: Count = 0
    verbose: Any = None
    log_path: _Path = "logs"
    use_exact_log_path: Flag = False


class DataConfig(SharedSection):
    min_data_len: Count = 0
    max_data_len: Count = 0


class ModelConfig(SharedSection):
    model_config = ConfigDict(protected_namespaces=())

    model_path: Any = None
    device: Any = None
    dataparallel: Any = None
    distributed_backend: Any = None
