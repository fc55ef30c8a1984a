"""Decides when a log is due. It counts batches, epochs or samples, as Emmental does."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxoptim.core.errors import ConfigError
from jaxoptim.recipe.loop import Loop
from jaxoptim.training.batches import StepInput


@dataclasses.dataclass
class LogClock:
    """The counters that decide when a log is due. A checkpoint stores them.

    Attributes:
        logs: The number of logs that have been due.
        samples: The number of samples so far, if the log unit is "sample".
        samples_at_log: The value of `samples` when the last log was due.
    """

    logs: int = 0
    samples: int = 0
    samples_at_log: int = 0

    def tick(self, loop: Loop, inputs: StepInput, step: int) -> bool:
        """Counts the run's step number `step`, and returns whether a log is due after it."""
        if loop.log_unit == "sample":
            self.samples += sum(map(_size, inputs.batches))
        if due := self._is_due(loop, inputs, step):
            self.logs, self.samples_at_log = self.logs + 1, self.samples
        return due

    def time(self, loop: Loop, inputs: StepInput, step: int) -> float:
        """The progress of the run, in the loop's log unit."""
        return {"batch": step, "epoch": inputs.epochs_done, "sample": self.samples}[loop.log_unit]

    def _is_due(self, loop: Loop, inputs: StepInput, step: int) -> bool:
        every = loop.log_every
        if every is None:
            return inputs.ends_epoch
        if loop.log_unit == "batch":
            return step % math.ceil(every) == 0
        if loop.log_unit == "sample":
            return self.samples - self.samples_at_log >= every
        if every == int(every):
            return inputs.ends_epoch and inputs.epochs_done % every == 0
        if not (length := inputs.epoch_length):
            raise ConfigError(
                f"A log every {every} epochs needs the length of an epoch, but the batches have "
                "no length. Pass them as a list, or pass log_every= in steps."
            )
        # Rounding can make the product too large, as in 0.07 * 100. Emmental divides instead.
        batches = math.ceil(every * length)
        return step % (batches - 1 if (batches - 1) / length >= every else batches) == 0


def _size(batch: Any) -> int:
    """The length of the batch's first array."""
    return next((len(leaf) for leaf in jax.tree.leaves(batch) if np.ndim(leaf)), 0)
