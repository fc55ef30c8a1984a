"""An Emmental config together with the facts of its run."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from jaxoptim.dialects.emmental.config import LearnerConfig, OptimizerConfig, SchedulerConfig
from jaxoptim.dialects.emmental.forms import Sections, read_sections
from jaxoptim.dialects.facts import count_fact, require_fact
from jaxoptim.dialects.messages import KeyPath, error_at


@dataclasses.dataclass(frozen=True)
class Settings:
    """A config with the facts of its run."""

    sections: Sections
    steps_per_epoch: int | None
    total_steps: int | None

    @property
    def learner(self) -> LearnerConfig:
        return self.sections.learner

    @property
    def optimizer_at(self) -> KeyPath:
        return self.sections.at("learner_config", "optimizer_config")

    @property
    def scheduler_at(self) -> KeyPath:
        return self.sections.at("learner_config", "lr_scheduler_config")

    @property
    def optimizer(self) -> OptimizerConfig:
        return self.learner.optimizer_config

    @property
    def scheduler(self) -> SchedulerConfig:
        return self.learner.lr_scheduler_config

    def length(self, needed_by: KeyPath) -> int:
        """The number of batches in the run."""
        if self.total_steps is None:
            raise error_at(
                needed_by,
                "depends on the number of batches in the run. Pass steps_per_epoch=... or "
                "total_steps=..., or set n_steps",
            )
        return self.total_steps

    @property
    def warmup_steps(self) -> int:
        """The length of the warm-up, in batches."""
        config, at = self.scheduler, self.scheduler_at
        if not config.warmup_steps:
            share = config.warmup_percentage
            return math.ceil(share * self.length((*at, "warmup_percentage"))) if share else 0
        if steps := int(config.warmup_steps * self._batches_in("warmup_unit")):
            return steps
        complaint = f"should be at least one batch, but is {config.warmup_steps}"
        raise error_at((*at, "warmup_steps"), f"{complaint}. For a fraction, use warmup_percentage")

    @property
    def period(self) -> int:
        """The number of batches between two steps of the scheduler."""
        if self.scheduler.lr_scheduler is None:
            return 1
        return self.scheduler.lr_scheduler_step_freq * self._batches_in("lr_scheduler_step_unit")

    def _batches_in(self, unit: str) -> int:
        if getattr(self.scheduler, unit) == "batch":
            return 1
        return require_fact(self.steps_per_epoch, "steps_per_epoch", (*self.scheduler_at, unit))


def read_settings(config: Mapping[str, Any], steps_per_epoch: Any, total_steps: Any) -> Settings:
    """The settings in a config of any form."""
    sections = read_sections(config)
    learner = sections.learner
    per_epoch = count_fact(steps_per_epoch, "steps_per_epoch")
    given = count_fact(total_steps, "total_steps")
    total = learner.n_steps or (per_epoch and per_epoch * learner.n_epochs)
    key = "n_steps" if learner.n_steps else "n_epochs"
    if given and total and given != total and key in learner.model_fields_set:
        complaint = f"makes {total} batches, but total_steps is {given}. Drop one"
        raise error_at((*sections.at("learner_config"), key), complaint)
    return Settings(sections, per_epoch, given or total)
