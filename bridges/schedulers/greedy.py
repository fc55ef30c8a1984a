"""Carries `GreedyLR` over in both directions. Like `ReduceLROnPlateau`, it follows a metric."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bridges.description.tensors import plain
from jaxoptim.core.errors import MigrationError
from jaxoptim.transforms.greedy import Greedy, GreedyMemory, bounds, observe
from jaxoptim.transforms.plateau import PlateauState

_SETTINGS = (
    *("mode", "factor", "patience", "threshold", "threshold_mode", "cooldown", "warmup", "eps"),
    *("smooth", "window_size"),
)
_PATIENCE = ("best", "num_bad_epochs", "cooldown_counter")
_COUNTERS = ("num_good_epochs", "warmup_counter")
_BY_GROUP = ("_init_lrs", "min_lrs", "max_lrs")
_WINDOW = "_streaming_avg"
SAVED_KEYS = (*_SETTINGS, *_PATIENCE, *_COUNTERS, *_BY_GROUP, "reset_start", "reset_start_original")


class GreedyLR:
    """Holds a saved state, so that reading a file does not need the scheduler's package."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        vars(self).update(dict.fromkeys((*SAVED_KEYS, "last_epoch"), 0))
        vars(self).update({key: [] for key in _BY_GROUP}, mode="", threshold_mode="")

    def state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "optimizer"}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)


def is_greedy(scheduler_or_state: Any) -> bool:
    """Whether this is a `GreedyLR`, or the state of one."""
    if isinstance(scheduler_or_state, Mapping):
        return "num_good_epochs" in scheduler_or_state
    return greedy_base(scheduler_or_state) is not None


def greedy_base(scheduler: Any) -> type | None:
    """The class `GreedyLR` among a scheduler's bases."""
    named = [kind for kind in type(scheduler).__mro__ if kind.__name__ == "GreedyLR"]
    return named[-1] if named and hasattr(scheduler, "reset_start_original") else None


def read_greedy(scheduler: Any, index: int) -> Greedy:
    """The settings for one group."""
    state = scheduler.state_dict()
    limits = _limits(state, len(scheduler.optimizer.param_groups))
    _, floor, ceiling = limits[index]
    return Greedy(
        **{key: plain(state[key]) for key in _SETTINGS},
        min_lr=floor,
        max_lr=ceiling,
        reset_start=state["reset_start_original"],
        others=[each for each in dict.fromkeys(limits) if each != limits[index]],
    )


def greedy_memory(state: Mapping[str, Any], groups: Any, index: int) -> dict[str, Any]:
    """The fields of `GreedyMemory` for one group, with the rates in the order of `read_greedy`."""
    limits = _limits(state, len(groups))
    rates = {limits[index]: plain(groups[index]["lr"])}
    for each, group in zip(limits, groups, strict=True):
        rates.setdefault(each, plain(group["lr"]))
    window = state.get(_WINDOW, {"values": [], "sum": 0.0})
    if not isinstance(window, Mapping) or not {"values", "sum"} <= window.keys():
        raise MigrationError(f"GreedyLR's {_WINDOW} is damaged. Use the file that training wrote.")
    return {
        **{key: plain(state[key]) for key in (*_PATIENCE, *_COUNTERS)},
        "cuts_at_floor": state["reset_start_original"] - state["reset_start"],
        "first_rates": [first for first, _, _ in rates],
        "rates": list(rates.values()),
        "window": plain(window["values"]),
        "window_sum": plain(window["sum"]),
    }


def _limits(state: Mapping[str, Any], groups: int) -> list[tuple[float, float, float]]:
    """Each group's first rate, floor and ceiling."""
    if missing := [key for key in SAVED_KEYS if key not in state]:
        raise MigrationError(
            f"GreedyLR's state has no {missing}. Use the file that training wrote."
        )
    if any(len(state[key]) != groups for key in _BY_GROUP):
        raise MigrationError(
            f"GreedyLR was not built on the {groups} groups that the optimizer has. Give it an "
            f"entry for each group in {', '.join(_BY_GROUP)}, as its own step also requires."
        )
    return list(zip(*(plain(state[key]) for key in _BY_GROUP), strict=True))


def remembering(new: GreedyMemory, saved: Mapping[str, Any]) -> GreedyMemory:
    """`new`, with what `greedy_memory` gave."""
    if "first_rates" not in saved:
        return new
    rates, firsts = saved["rates"], np.asarray(saved["first_rates"], new.rates.dtype)
    if not np.array_equal(firsts, new.first_rates):  # One scheduler is around several groups.
        rates = [rates[_nearest(firsts, first)] for first in new.first_rates]
    window = saved["window"][-len(new.window) :]
    values = {**saved, "first_rates": new.first_rates, "rates": rates, "window_length": len(window)}
    values |= {"window": [0.0] * (len(new.window) - len(window)) + list(window)}
    if len(window) < len(saved["window"]):  # The recipe has a shorter window.
        values["window_sum"] = sum(window)
    values |= {"cuts": int(saved["rates"] != saved["first_rates"])}

    def filled(node: Any) -> Any:
        arrays = {key: x for key, x in node._asdict().items() if key != "patience"}
        return node._replace(**{key: jnp.array(values[key], x.dtype) for key, x in arrays.items()})

    return filled(new)._replace(patience=filled(new.patience))


def restore_greedy(
    scheduler: Any, index: int, group: dict[str, Any], settings: Greedy | None, state: PlateauState
) -> None:
    """Sets one group's rate. Gives the scheduler, if any, the run's settings and memory."""
    memory, first = jax.device_get(state.patience), float(group["lr"])
    if settings is None:
        settings = dataclasses.replace(read_greedy(scheduler, index), others=())
        first = float(scheduler._init_lrs[index])
    position = _nearest(memory.first_rates, first)
    # A run whose rate was replaced has the old one in its state until the next update.
    if not memory.patience.cuts or memory.first_rates[position] != memory.rates.dtype.type(first):
        ratio = first / memory.first_rates[position] if memory.first_rates[position] else 1
        rates = ratio * (memory.rates if memory.patience.cuts else memory.first_rates)
        memory = memory._replace(first_rates=ratio * memory.first_rates, rates=rates)
    if state.reported:
        memory = jax.device_get(observe(settings, jax.tree.map(jnp.asarray, memory), state.metric))
    # The scheduler compares a rate with its floor exactly, so float32 must not round that.
    rate = memory.rates[position]
    limits = first, *bounds(settings, len(memory.rates))[position]
    group["lr"] = next((x for x in limits if rate.dtype.type(x) == rate), float(rate))
    if scheduler is None:
        return
    own = {key: getattr(settings, key) for key in _SETTINGS}
    own |= {key: getattr(memory, key).item() for key in _COUNTERS}
    own |= {key: getattr(memory.patience, key).item() for key in _PATIENCE}
    if math.isclose(own["best"], scheduler.best, rel_tol=np.finfo(rate.dtype).eps / 2):
        own["best"] = scheduler.best  # It has more digits.
    own["reset_start"] = settings.reset_start - int(memory.cuts_at_floor)
    own["reset_start_original"] = settings.reset_start
    for key, value in zip(_BY_GROUP, limits, strict=True):
        own[key] = [value if at == index else x for at, x in enumerate(getattr(scheduler, key))]
    if settings.smooth:
        values = memory.window[len(memory.window) - int(memory.window_length) :].tolist()
        own[_WINDOW] = {"values": values, "sum": float(memory.window_sum)}
    setattr(scheduler, _WINDOW, None)  # The old window stays as it is, in case of a later error.
    scheduler.load_state_dict(own)


def restore_idle_groups(
    scheduler: Any, trained: Collection[int], settings: Any, state: PlateauState | None
) -> None:
    """Sets the rates of the groups that train nothing. They count towards the scheduler's reset."""
    if is_greedy(scheduler) and state is not None and isinstance(state.patience, GreedyMemory):
        for index, group in enumerate(scheduler.optimizer.param_groups):
            if index not in trained:
                group["lr"] = scheduler._init_lrs[index]
                restore_greedy(scheduler, index, group, settings, state)


def _nearest(rates: Any, rate: Any) -> int:
    return int(np.argmin(np.abs(np.asarray(rates) - np.asarray(rate))))
