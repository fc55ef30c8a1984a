"""The keys of an Emmental config that bear on optimization, with Emmental's defaults."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from jaxoptim.dialects.schema import (
    Count,
    Flag,
    Fraction,
    KeyPath,
    NonNegative,
    PositiveCount,
    canonical,
    error_at,
    one_of,
    parse,
    real,
    require_fact,
)
from jaxoptim.dialects.sections import NullableSection, SharedSection, count_fact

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
_SCHEDULERS = (
    *("linear", "exponential", "step", "multi_step", "cosine_annealing"),
    *("cyclic", "one_cycle", "plateau", "reduce_on_plateau"),
)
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
    return canonical(value, _SCHEDULERS).removeprefix("reduce_on_")


class OptimizerConfig(NullableSection):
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


class SchedulerConfig(NullableSection):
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


class _Learner(SharedSection):
    n_epochs: PositiveCount = 1
    n_steps: Count = 0
    epochs_learned: Count = 0
    steps_learned: Count = 0
    optimizer_path: Any = None
    scheduler_path: Any = None
    task_scheduler_config: Any = None
    fp16: Flag = False
    fp16_opt_level: Annotated[str, one_of("O0", "O1", "O2", "O3")] = "O1"
    optimizer_config: OptimizerConfig = OptimizerConfig()
    lr_scheduler_config: SchedulerConfig = SchedulerConfig()


class _File(SharedSection):
    learner_config: _Learner = _Learner()


@dataclasses.dataclass(frozen=True)
class Settings:
    """A config with the facts of its run, and where its sections stand."""

    learner: _Learner
    optimizer_at: KeyPath
    scheduler_at: KeyPath
    steps_per_epoch: int | None
    total_steps: int | None

    @property
    def optimizer(self) -> OptimizerConfig:
        return self.learner.optimizer_config

    @property
    def scheduler(self) -> SchedulerConfig:
        return self.learner.lr_scheduler_config

    def length(self, needed_by: KeyPath) -> int:
        """The batches in the run."""
        if self.total_steps is None:
            raise error_at(
                needed_by,
                "depends on the number of batches in the run. Pass steps_per_epoch=... or "
                "total_steps=..., or set n_steps",
            )
        return self.total_steps

    @property
    def warmup_steps(self) -> int:
        """The batches of warm-up."""
        config, at = self.scheduler, self.scheduler_at
        if not config.warmup_steps:
            share = config.warmup_percentage
            return math.ceil(share * self.length((*at, "warmup_percentage"))) if share else 0
        if steps := int(config.warmup_steps * self._batches_in("warmup_unit")):
            return steps
        complaint = f"should be at least one batch, but is {config.warmup_steps}"
        raise error_at((*at, "warmup_steps"), f"{complaint}. For a share, use warmup_percentage")

    @property
    def period(self) -> int:
        """The batches between two steps of the scheduler."""
        if self.scheduler.lr_scheduler is None:
            return 1
        return self.scheduler.lr_scheduler_step_freq * self._batches_in("lr_scheduler_step_unit")

    def _batches_in(self, unit: str) -> int:
        if getattr(self.scheduler, unit) == "batch":
            return 1
        return require_fact(self.steps_per_epoch, "steps_per_epoch", (*self.scheduler_at, unit))


FILE_KEYS = {"learner_config", "meta_config", "logging_config"}
LEARNER_KEYS = {"optimizer_config", "lr_scheduler_config"}


def read_settings(config: Mapping[str, Any], steps_per_epoch: Any, total_steps: Any) -> Settings:
    """The settings in a whole file, its `learner_config`, or that one's `optimizer_config`."""
    at: KeyPath = ()
    optimizer_at: KeyPath = ("optimizer_config",)
    if FILE_KEYS & config.keys():
        file = parse(_File, config)
        file.refuse_misspellings(())
        for key in sorted(LEARNER_KEYS & config.keys()):
            raise error_at((key,), "has no effect here. Move it into learner_config")
        learner, at = file.learner_config, ("learner_config",)
    elif _Learner.model_fields.keys() & config.keys():
        learner = parse(_Learner, config)
    else:
        learner, optimizer_at = _Learner(optimizer_config=parse(OptimizerConfig, config)), ()
    learner.refuse_misspellings(at)
    for key in learner.model_extra or {}:
        for section, schema in ("optimizer", OptimizerConfig), ("lr_scheduler", SchedulerConfig):
            if key in schema.model_fields:
                raise error_at((*at, key), f"has no effect here. Move it into {section}_config")

    per_epoch = count_fact(steps_per_epoch, "steps_per_epoch")
    given = count_fact(total_steps, "total_steps")
    total = learner.n_steps or (per_epoch and per_epoch * learner.n_epochs)
    key = "n_steps" if learner.n_steps else "n_epochs"
    if given and total and given != total and key in learner.model_fields_set:
        raise error_at((*at, key), f"makes {total} batches, but total_steps is {given}. Drop one")
    return Settings(
        learner, (*at, *optimizer_at), (*at, "lr_scheduler_config"), per_epoch, given or total
    )
