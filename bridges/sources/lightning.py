"""The objects that Lightning and its Fabric put around an optimizer, and its weight average."""

import dataclasses
from typing import Any

from bridges.sources.source import Averager, Source, Wrapper, steps_as
from bridges.sources.swa_utils import averaged_model
from jaxoptim.core.errors import MigrationError


class _LightningOptimizer(Wrapper):
    def matches(self, optimizer: Any) -> bool:
        return steps_as(optimizer, "LightningOptimizer") or steps_as(optimizer, "_FabricOptimizer")


def is_weight_averaging(callback: Any) -> bool:
    """Whether this is a `WeightAveraging` callback."""
    return any(kind.__name__ == "WeightAveraging" for kind in type(callback).__mro__)


def weight_averaging(callback: Any) -> Averager | None:
    """The parts of a `WeightAveraging` callback, or None for anything else."""
    if not is_weight_averaging(callback):
        return None
    if (parts := averaged_model(callback._average_model)) is None:
        raise MigrationError(
            f"{type(callback).__name__} has no averaged model before trainer.fit. To resume in "
            "Lightning, write a checkpoint with bridges.to_trainer."
        )
    owner = callback.should_update.__qualname__.partition(".")[0]
    if owner == "WeightAveraging" or parts.settings is None:
        return parts
    is_known = owner == "EMAWeightAveraging" and callback.update_starting_at_epoch is None
    if not is_known or callback.update_every_n_steps < 1:
        return parts._replace(settings=None)
    start, every = callback.update_starting_at_step or 0, callback.update_every_n_steps
    return parts._replace(settings=dataclasses.replace(parts.settings, start=start, every=every))


SOURCE = Source("lightning", wrappers=[_LightningOptimizer()], averager=weight_averaging)
