"""`schedule`: builds a schedule by its name in its source."""

from typing import Any

from jaxoptim.core.errors import ConfigError
from jaxoptim.core.registry import SCHEDULES


def schedule(name: str, /, source: str = "torch", **arguments: Any) -> Any:
    """Builds a schedule by name, with the arguments and defaults that it has in its source.

        jaxoptim.schedule("CosineAnnealingLR", lr=0.1, T_max=100)
        jaxoptim.schedule("StepLR", "cerebras", initial_learning_rate=0.1, step_size=9, gamma=0.5)

    Args:
        name: The name of the scheduler in its source. The command `jaxoptim list` shows all names.
        source: The package that it comes from.
        **arguments: The arguments of the source's scheduler. For torch, `lr` is the learning rate
            that torch reads from the optimizer. It is accepted and ignored where torch ignores it
            (`OneCycleLR`, `CyclicLR`) or leaves it to the parts (`SequentialLR`,
            `ChainedScheduler`).

    Returns:
        A `jaxoptim.schedules.Schedule`.

    Raises:
        ConfigError: The name or an argument is unknown, or a value is invalid.
    """
    if str(name).lower().replace("_", "") in ("reducelronplateau", "reduceonplateau"):
        raise ConfigError(
            "ReduceLROnPlateau depends on a metric, so it wraps the optimizer: use "
            "jaxoptim.reduce_on_plateau(tx, ...), and pass value=metric to update."
        )
    if str(name).lower() in ("greedy", "greedylr"):
        raise ConfigError(
            "GreedyLR depends on a metric, so it wraps the optimizer: use "
            "jaxoptim.Greedy(...).wrap(tx), and pass value=metric to update."
        )
    entry = SCHEDULES.find(name, source)
    if arguments.pop("last_epoch", -1) != -1:
        raise ConfigError(
            f"{entry.name}: last_epoch is not supported, because a schedule reads its step from "
            "the optimizer's state. Use bridges.from_torch to resume a run."
        )
    if source == "torch" and "lr" not in entry.spelling:
        arguments.pop("lr", None)
    return entry.build(arguments)
