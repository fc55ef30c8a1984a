"""Reads a scheduler's state dict from any release of torch.

A state dict does not name its class.
"""

import collections
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import lr_scheduler as lrs
from torch.optim.swa_utils import SWALR

from bridges.readers.placeholders import Placeholder, enum_value, fields
from bridges.schedulers.greedy import SAVED_KEYS, GreedyLR, is_greedy
from bridges.schedulers.members import children
from bridges.schedulers.replay import DummyOptimizer, quietly
from jaxoptim.schedules.base import LAST_STEP

# Each class with the keys that every release saves, and arguments for a blank instance.
_KINDS: dict[Any, tuple[str, tuple[Any, ...]]] = {
    lrs.StepLR: ("step_size gamma", (1,)),
    lrs.MultiStepLR: ("milestones gamma", ([],)),
    lrs.ExponentialLR: ("gamma", (1.0,)),
    lrs.ConstantLR: ("factor total_iters", ()),
    lrs.LinearLR: ("start_factor end_factor total_iters", ()),
    lrs.PolynomialLR: ("total_iters power", ()),
    lrs.CosineAnnealingLR: ("T_max eta_min", (1,)),
    lrs.CosineAnnealingWarmRestarts: ("T_0 T_i T_mult T_cur eta_min", (1,)),
    lrs.OneCycleLR: ("total_steps _schedule_phases _anneal_func_type cycle_momentum", (1.0, 10)),
    lrs.CyclicLR: ("max_lrs total_size step_ratio mode gamma scale_mode cycle_momentum", (0.1, 1)),
    lrs.ReduceLROnPlateau: ("factor min_lrs patience best num_bad_epochs mode threshold", ()),
    GreedyLR: (" ".join(SAVED_KEYS), ()),
    SWALR: ("_anneal_strategy anneal_epochs", (0.1,)),
}
CLASSES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *_KINDS,
        lrs.LambdaLR,
        lrs.MultiplicativeLR,
        lrs.SequentialLR,
        lrs.ChainedScheduler,
    )
}
"""The schedulers that a state dict is enough to rebuild, by name."""

_IGNORED = ("verbose", "optimizer", "class_name")
# Without these keys, a blank instance would keep the values that it was built with.
_REQUIRED = ("last_epoch", "base_lrs", "cooldown", "cooldown_counter", "eps", "threshold_mode")
_MOMENTA = ("base_momentums", "max_momentums")
_LOWEST_COUNTS = {"last_epoch": -1, "num_bad_epochs": 0, "cooldown_counter": 0, "_step_count": 0}
# A training loop may save one of these keys for its own use, but hardly two.
_MARKS = {"last_epoch", "base_lrs", "_last_lr", "_last_value", "_step_count", "num_bad_epochs"}
_MARKS |= {"base_values", "param_group_field"}


class StateError(Exception):
    """A state dict is invalid. The message completes a sentence that starts "The scheduler"."""


def is_scheduler_state(mapping: Mapping[Any, Any]) -> bool:
    """Whether this looks like a scheduler's state dict."""
    return "_schedulers" in mapping or len(_MARKS.intersection(mapping)) > 1


def scheduler_state(node: Any) -> dict[str, Any]:
    """Returns a scheduler's state dict, with its class name if the whole object was pickled."""
    return fields(node) | ({"class_name": node.class_name} if isinstance(node, Placeholder) else {})


def position_in(state: Mapping[Any, Any]) -> int | None:
    """Returns how often the scheduler was stepped, if its state records that."""
    if "last_epoch" not in state and (parts := _parts(state)):
        return position_in(parts[0])
    position = _number(state.get("last_epoch"))
    return int(position) if position is not None and -1 <= position <= LAST_STEP else None


def groups_in(state: Mapping[Any, Any]) -> int | None:
    """Returns the number of groups when the scheduler was built, if its state records that."""
    if isinstance(rates := state.get("base_lrs"), list | tuple):
        return len(rates)
    return min(filter(None, map(groups_in, _parts(state))), default=None)


def last_rates(state: Mapping[Any, Any]) -> tuple[Any, ...]:
    """Returns the rates that the scheduler last set, or () if its state does not record them."""
    rates = state.get("_last_lr")
    return tuple(map(_number, state["_last_lr"])) if _fits(rates, [0]) else ()


def needs_function(state: Mapping[Any, Any]) -> bool:
    """Whether this is the state of a `LambdaLR` or a `MultiplicativeLR`."""
    # A distributed checkpoint drops a list of empty dicts.
    return "_schedulers" not in state and _settings(state) <= {"lr_lambdas"}


def class_name_of(state: Mapping[Any, Any]) -> str | None:
    """Returns the name of the torch class that saves these keys, if they identify one."""
    try:
        return type(blank_for(state)).__name__
    except StateError:
        return None


def blank_for(state: Mapping[Any, Any], optimizer: Any = None) -> Any:
    """Returns a new instance of the torch class that saves these keys."""
    optimizer = optimizer or DummyOptimizer([{"lr": 0.1, "momentum": 0.9}])
    with quietly():
        scheduler = _blank(state, optimizer)
    if (pickled := state.get("class_name", type(scheduler).__name__)) != type(scheduler).__name__:
        raise StateError(f"is a {pickled}, which is not one of torch's")
    return scheduler


def _blank(state: Mapping[Any, Any], optimizer: Any) -> Any:
    if "_schedulers" in state:
        parts = [blank_for(part, optimizer) for part in _parts(state)]
        try:
            if "_milestones" in state:
                return lrs.SequentialLR(optimizer, parts, [1] * (len(parts) - 1))
            return lrs.ChainedScheduler(parts)
        except ValueError as error:
            raise StateError(f"has parts that torch does not accept ({error})") from None
    if needs_function(state):
        raise StateError(
            "is a LambdaLR or a MultiplicativeLR, whose function is not saved, or a class of your "
            "own"
        )
    if _has_own_scale(state):
        raise StateError("is a CyclicLR with a scale_fn, which is not saved")
    state = _upgraded(state)
    for kind, (keys, arguments) in _KINDS.items():
        if set(keys.split()) <= set(state):
            # Before torch 2.10, SWALR does not read its strategy from the state.
            is_linear = kind is SWALR and str(state["_anneal_strategy"]) == "linear"
            blank = kind(optimizer, *arguments, *([10, "linear"] if is_linear else []))
            if _settings(state) <= set(vars(blank)):
                return blank
    keys = str(sorted(map(str, _settings(state))))
    raise StateError(f"has the keys {keys}, which none of torch's schedulers saves")


def is_state_of(state: Mapping[Any, Any], scheduler: Any) -> bool:
    """Whether the scheduler saves the same settings as `state` has."""
    if not (hasattr(scheduler, "state_dict") and hasattr(scheduler, "load_state_dict")):
        return False
    parts, own = _parts(state), children(scheduler)
    if len(parts) != len(own) or not all(map(is_state_of, parts, own)):
        return False
    return _settings(_upgraded(scheduler.state_dict())) == _settings(_upgraded(state))


def load_into(scheduler: Any, state: Mapping[Any, Any]) -> None:
    """Calls `scheduler.load_state_dict`, after checking the values. torch does not check them."""
    _check(state := _upgraded(state), scheduler)
    if "_last_lr" not in state and hasattr(scheduler, "_last_lr"):  # Older releases keep none.
        scheduler._last_lr = [group["lr"] for group in scheduler.optimizer.param_groups]
    try:
        scheduler.load_state_dict(state)
    except Exception as error:
        raise StateError(
            f"cannot be loaded into a {type(scheduler).__name__} ({error!r})"
        ) from None


def _check(state: Mapping[Any, Any], scheduler: Any) -> None:
    for part, its in zip(_parts(state), children(scheduler), strict=False):
        _check(part, its)
    if type(scheduler) not in CLASSES.values():
        return
    own = scheduler.state_dict()
    for key in (*_REQUIRED, *(_MOMENTA if state.get("cycle_momentum") is True else ())):
        if key in own and key not in state:
            raise StateError(f"is not as torch saves it: it lacks {key}")
    for key in own.keys() & state.keys() - {"_schedulers", "lr_lambdas", "default_min_lr"}:
        value = state[key]
        fits = _fits(value, own[key])
        if fits and key in _LOWEST_COUNTS:
            fits = _LOWEST_COUNTS[key] <= value <= LAST_STEP
        if not fits or (key == "_milestones" and len(value) != len(own[key])):
            shown = dict(value) if isinstance(value, dict) else value  # A Counter sorts itself.
            raise StateError(f"is not as torch saves it: its {key} is {shown!r:.60}")


def _fits(value: Any, example: Any) -> bool:
    """Whether `value` is the same kind of thing as `example`."""
    if isinstance(example, collections.Counter):
        return isinstance(value, dict) and _fits([*value, *value.values()], [0])
    if isinstance(example, dict):
        return isinstance(value, dict) and all(_fits(value.get(k), example[k]) for k in example)
    if isinstance(example, list):
        like = example[0] if example else 0
        return isinstance(value, list | tuple) and all(_fits(item, like) for item in value)
    if isinstance(example, str):
        return isinstance(value, str)
    return _number(example) is None or _number(value) is not None


def _number(value: Any) -> float | None:
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_sparse:
        value = value.item()
    is_number = isinstance(value, int) or (isinstance(value, float) and not math.isnan(value))
    return value if is_number else None


def _parts(state: Mapping[Any, Any]) -> list[dict[Any, Any]]:
    parts = state.get("_schedulers")
    return list(map(scheduler_state, parts)) if isinstance(parts, list | tuple) else []


def _settings(state: Mapping[Any, Any]) -> set[Any]:
    """Returns the keys in which one class differs from another."""
    common = (*_IGNORED, "last_epoch", "base_lrs")
    return {key for key in state if key not in common and not str(key).startswith("_")}


def _has_own_scale(state: Mapping[Any, Any]) -> bool:
    """Whether a `CyclicLR` state shows a `scale_fn`.

    A plain function of the cycle does not show.
    """
    if "step_ratio" not in state:
        return False
    usual = "iterations" if str(state.get("mode")) == "exp_range" else "cycle"
    # Up to torch 1.12, it saves its own method under that key.
    pickled = "scale_fn" in state and not _name(state["scale_fn"]).endswith("_scale_fn")
    has_object = state.get("_scale_fn_custom") is not None
    return pickled or has_object or str(state.get("scale_mode", usual)) != usual


def _name(function: Any) -> str:
    """Returns the name of a function or method, pickled or live."""
    function = enum_value(function)
    return str(getattr(function, "name", getattr(function, "__name__", function)))


def _upgraded(saved: Mapping[Any, Any]) -> dict[Any, Any]:
    """Converts a state to the form of the newest torch, and drops the placeholders."""
    state = {key: value for key, value in saved.items() if key not in _IGNORED}
    if "anneal_func" in state:  # Older releases pickle a method.
        key = "_anneal_strategy" if "anneal_epochs" in state else "_anneal_func_type"
        state[key] = "linear" if "linear" in _name(state.pop("anneal_func")) else "cos"
    if "_anneal_func_type" in state and "step_size_up" in state:  # OneCycleLR up to torch 1.7
        up, down = (_number(state.pop(f"step_size_{way}", 0)) or 0 for way in ("up", "down"))
        blank = lrs.OneCycleLR(DummyOptimizer([{"lr": 1.0}]), 1.0, 10, cycle_momentum=False)
        rise, fall = blank._schedule_phases
        state["_schedule_phases"] = [
            {**rise, "end_step": up},
            {**fall, "end_step": round(up + down)},
        ]
    if "step_ratio" in state:
        state.pop("scale_fn", None)
        state["_scale_fn_custom"] = fields(state.get("_scale_fn_custom")) or None
        if "base_momentums" in state:
            state.setdefault("use_beta1", False)
    floors = None if is_greedy(state) else state.get("min_lrs")
    if isinstance(floors, list) and floors and _fits(floors, [0]):
        state.setdefault("default_min_lr", floors[0] if len(set(floors)) == 1 else None)
    if isinstance(steps := state.get("milestones"), dict):  # A distributed checkpoint has text.
        steps = {int(key) if str(key).isdecimal() else key: n for key, n in steps.items()}
        state["milestones"] = collections.Counter(steps)
    elif "gamma" in state and "last_epoch" in state and _fits(steps, [0]):
        state["milestones"] = collections.Counter(steps)
    if "_schedulers" in state:
        state["_schedulers"] = [_upgraded(part) for part in _parts(state)]
    elif needs_function(state) and "base_lrs" in state:
        functions = state.get("lr_lambdas")
        functions = functions if isinstance(functions, list) else []
        state["lr_lambdas"] = [_attributes(function) for function in functions]
    return {key: value for key, value in state.items() if not isinstance(value, Placeholder)}


def _attributes(function: Any) -> dict[Any, Any] | None:
    """Returns the saved attributes of a callable object, without the placeholders."""
    return {k: v for k, v in fields(function).items() if not isinstance(v, Placeholder)} or None
