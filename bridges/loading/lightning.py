"""What a Lightning checkpoint tells about its training loop."""

import dataclasses
from typing import Any

_BOOKKEEPING = ("loops", "callbacks", "hyper_parameters", "datamodule_hyper_parameters")


@dataclasses.dataclass(frozen=True)
class Loop:
    """The progress of `Trainer.fit`. Updates are those of all optimizers together.

    Attributes:
        updates: The updates so far.
        batches: The batches so far.
        updates_per_epoch: The length of an epoch, if one has ended and all were equally long.
    """

    updates: int = 0
    batches: int = 0
    updates_per_epoch: int | None = None


def wrote(content: Any) -> bool:
    """Whether Lightning wrote this."""
    return isinstance(content, dict) and "pytorch-lightning_version" in content


def training_state(content: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint without the parts whose tensors are no weights."""
    return {key: value for key, value in content.items() if key not in _BOOKKEEPING}


def read_loop(content: dict[str, Any]) -> Loop:
    """The loop's progress, as far as the checkpoint records it."""
    try:
        fit = content["loops"]["fit_loop"]
        batches = fit["epoch_loop.batch_progress"]
        steps = fit["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]
        if not steps["total"]["completed"]:
            steps = fit["epoch_loop.manual_optimization.optim_step_progress"]
        total, current = int(steps["total"]["completed"]), int(steps["current"]["completed"])
        begun = int(fit["epoch_progress"]["total"]["started"])
        epochs, updates = (
            (begun, total) if batches["is_last_batch"] else (begun - 1, total - current)
        )
        length = updates // epochs if epochs > 0 and updates % epochs == 0 else None
        return Loop(total, int(batches["total"]["processed"]), length or None)
    except (KeyError, TypeError, ValueError):  # Before version 2, it kept other counters.
        return Loop()
