"""Tells a scheduler's class from its state dict, which does not name it, and rebuilds it."""

import collections
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer, swa_utils
from torch.optim import lr_scheduler as lrs

from bridges.loading.saved_values import check_values, require_keys
from bridges.readers.placeholders import Placeholder, enum_value, fields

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
    swa_utils.SWALR: ("_anneal_strategy anneal_epochs", (0.1,)),
}
_BOOKKEEPING = {"last_epoch", "base_lrs", "verbose", "optimizer", "class_name"}
_READ = {key for keys, _ in _KINDS.values() for key in keys.split()} | {
    *("base_lrs", "_last_lr", "base_momentums", "max_momentums", "use_beta1", "_schedulers"),
    *("_milestones", "cooldown", "cooldown_counter", "eps", "threshold_mode"),
}
_OWNER = "The scheduler"


class UnknownSchedulerError(Exception):
    """Its message says what the state dict lacks."""


def settings_of(state: Mapping[str, Any]) -> set[str]:
    """The keys that tell one class from another."""
    return {key for key in state if key not in _BOOKKEEPING and not str(key).startswith("_")}


def needs_function(state: Mapping[str, Any]) -> bool:
    """Whether this is the state of a `LambdaLR` or a `MultiplicativeLR`."""
    # A distributed checkpoint drops a list of empty dicts.
    return "_schedulers" not in state and settings_of(state) <= {"lr_lambdas"}


def check_state(state: Mapping[str, Any]) -> None:
    """Raises if what any scheduler's position is read from is missing or of another type."""
    check_values(state, {"last_epoch": 0, "_schedulers": [object()]}, _OWNER)
    if "_milestones" in state or not state.get("_schedulers"):
        require_keys(state, ["last_epoch"], _OWNER)
    for part in state.get("_schedulers", ()):
        check_state(fields(part))


def load_into(scheduler: Any, state: Mapping[str, Any]) -> None:
    """`scheduler.load_state_dict`, if each value is the kind of thing that it has now."""
    _check_like(state := loadable(state), scheduler.state_dict())
    scheduler.load_state_dict(state)


def _check_like(state: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    # A class of the user's may keep anything under other keys, and None tells no type.
    like = {key: value for key, value in own.items() if key in _READ and value is not None}
    for part, its in zip(state.get("_schedulers", ()), like.pop("_schedulers", ()), strict=True):
        _check_like(part, its)
    # Without these, it would go on with the values that it was built with.
    momenta = ("base_momentums", "max_momentums") if state.get("cycle_momentum") is True else ()
    kept = ("base_lrs", "cooldown", "cooldown_counter", "eps", "threshold_mode", *momenta)
    require_keys(state, [key for key in kept if key in like], _OWNER)
    check_values(state, like, _OWNER)


def position_in(state: Mapping[str, Any]) -> int | None:
    """How often the scheduler was stepped."""
    if "last_epoch" not in state and state.get("_schedulers"):
        return position_in(fields(state["_schedulers"][0]))
    position = state.get("last_epoch")
    return int(position) if isinstance(position, int | float | torch.Tensor) else None


def loadable(state: Mapping[str, Any]) -> dict[str, Any]:
    """`state` as this release of torch saves it, without what was not read."""
    state = dict(state)
    if "anneal_func" in state:  # Older releases pickle a bound method.
        method = str(enum_value(state.pop("anneal_func")))
        state["_anneal_func_type"] = "linear" if "linear" in method else "cos"
    if "milestones" in state:
        if isinstance(counts := state["milestones"], dict):  # A distributed checkpoint has text.
            counts = {int(k) if str(k).isdecimal() else k: n for k, n in counts.items()}
        else:
            check_values(state, {"milestones": [0]}, _OWNER)
        state["milestones"] = collections.Counter(counts)
    if "_schedulers" in state:
        state["_schedulers"] = [loadable(fields(child)) for child in state["_schedulers"]]
    elif needs_function(state):
        state.setdefault("lr_lambdas", [None] * len(state.get("base_lrs", ())))
    ours = ("class_name", "verbose", "optimizer")
    return {k: v for k, v in state.items() if k not in ours and not isinstance(v, Placeholder)}


def rebuild_scheduler(state: Mapping[str, Any], optimizer: Optimizer | None) -> Any:
    """The one of torch's schedulers that saves these keys, with this state, on `optimizer`."""
    if _has_own_scale(state):
        raise UnknownSchedulerError("is a CyclicLR with a scale_fn, which is not saved")
    pickled, state = state.get("class_name"), loadable(state)
    if "_schedulers" in state:
        kind: Any = lrs.SequentialLR if "_milestones" in state else lrs.ChainedScheduler
        children = [rebuild_scheduler(child, optimizer) for child in state["_schedulers"]]
        check_values(state, {"_milestones": [0], "_last_lr": [0.0]}, _OWNER)
        scheduler = object.__new__(kind)
        vars(scheduler).update(state, _schedulers=children)
    elif needs_function(state):
        raise UnknownSchedulerError(
            "is a LambdaLR or a MultiplicativeLR, whose function is not saved, or a class of your "
            "own"
        )
    else:
        load_into(scheduler := _blank(state), state)
    if pickled not in (None, type(scheduler).__name__):
        raise UnknownSchedulerError(f"is a {pickled}, which is not one of torch's")
    scheduler.optimizer = optimizer
    return scheduler


def _has_own_scale(state: Mapping[str, Any]) -> bool:
    """Whether a `CyclicLR` shows its `scale_fn`. A plain function of the cycle leaves no trace."""
    usual = "iterations" if state.get("mode") == "exp_range" else "cycle"
    has_object = state.get("_scale_fn_custom") is not None
    return "step_ratio" in state and (has_object or state.get("scale_mode", usual) != usual)


def _blank(state: Mapping[str, Any]) -> Any:
    for kind, (keys, arguments) in _KINDS.items():
        if set(keys.split()) <= set(state):
            blank = kind(torch.optim.SGD([torch.zeros(())], lr=0.1, momentum=0.9), *arguments)
            if settings_of(state) <= set(vars(blank)):
                return blank
    raise UnknownSchedulerError(
        f"has the keys {sorted(settings_of(state))}, which none of torch's schedulers saves"
    )
