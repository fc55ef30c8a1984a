"""Reads a live model, with its optimizers, schedulers and scaler."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim import optimizer as torch_optimizer

from bridges.description.notes import Level, Note, Question
from bridges.description.runs import Loop, SavedAverage, SavedOptimizer, SavedRun, Scaling
from bridges.description.tensors import as_tensor
from bridges.description.weights import Weight
from bridges.formats.live_model import read_model
from bridges.formats.state_dicts import lazy_slots, read_scaler
from bridges.sources import averager_of, unwrap, unwrap_scheduler
from bridges.sources.registered import check_registered
from bridges.sources.source import Unwrapped, own_code, package_of
from jaxoptim.core.errors import MigrationError, listing

_LEFT_BEHIND = "That code is left behind. If it changes the step, do the same in JAX."


def read_objects(model: Any, optimizer: Any, scheduler: Any, scaler: Any) -> SavedRun:
    """Reads the objects without changing them."""
    weights = read_model(model)
    parts, schedulers, speed = pair_up(optimizer, scheduler)
    names = {id(weight.live): weight.name for weight in weights if not weight.is_buffer}
    for each in parts:
        if each.origin == "user":
            check_registered(each.kind, each.objects[0])
    loop = next((each.loop for each in parts if each.loop != Loop()), Loop())
    scaler = (
        next((each.scaler for each in parts if each.scaler), None) if scaler is None else scaler
    )
    return SavedRun(
        "live objects",
        weights,
        [_optimizer(each, own, names) for each, own in zip(parts, schedulers, strict=True)],
        scaling=scaling_of(scaler),
        loop=dataclasses.replace(loop, speeds=[speed]),
        notes=[*_class_notes(parts), *(_code_notes(model, weights, parts) if parts else ())],
        kinds=[each.kind for each in parts],
    )


def read_average(given: Any) -> tuple[SavedAverage | None, Any]:
    """Reads the average in an object or in an (object, settings) pair.

    Also returns the settings.
    """
    if given is None or given is False:
        return None, None
    holder, settings = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
    parts, name = averager_of(holder), type(holder).__name__
    if settings is None and parts.settings is None:
        text = f"This {name} does not show how its average is updated."
        raise Question(
            text, "As {average}, pass a pair of this object and its decay or a jaxoptim.Average."
        )
    tensors = {use.name: w.tensor for w in read_model(parts.module) for use in w.uses}
    samples = None if parts.samples is None else int(parts.samples)
    return SavedAverage(name, tensors, samples, parts.settings), settings


def as_list(objects: Any) -> list[Any]:
    """Returns one object or several as a list. None and False give an empty list."""
    if objects is None or objects is False:
        return []
    return list(objects) if isinstance(objects, list | tuple) else [objects]


def pair_up(optimizer: Any, scheduler: Any) -> tuple[list[Unwrapped], list[list[Any]], int]:
    """Returns the optimizers, the schedulers of each, and the scheduler steps per update."""
    parts = [unwrap(each) for each in as_list(optimizer)]
    if as_list(scheduler) and not parts:
        raise MigrationError("There is a scheduler but no optimizer. Pass both, or neither.")
    unwrapped = [unwrap_scheduler(each) for each in as_list(scheduler)]
    shares: list[list[Any]] = [[] for _ in parts]
    for own, _ in unwrapped:
        driven = getattr(own, "optimizer", None)
        owners = [i for i, each in enumerate(parts) if _is_same_optimizer(driven, each)]
        if not owners:
            raise MigrationError(
                f"The {type(own).__name__} does not drive this optimizer. Pass the scheduler that "
                "was built on it."
            )
        shares[owners[0]].append(own)
    return parts, shares, max((speed for _, speed in unwrapped), default=1)


def _is_same_optimizer(other: Any, parts: Unwrapped) -> bool:
    groups = getattr(other, "param_groups", None)
    return any(other is each or groups is each.param_groups for each in parts.objects)


def scaling_of(scaler: Any) -> Scaling | None:
    """Reads the state of a `torch.amp.GradScaler`. Returns None if it is disabled."""
    if not isinstance(scaler, torch.amp.GradScaler | None):
        raise MigrationError(f"scaler is a {type(scaler).__name__}. Pass a torch.amp.GradScaler.")
    return read_scaler(state) if scaler and (state := scaler.state_dict()) else None


def _optimizer(
    parts: Unwrapped, schedulers: Sequence[Any], names: Mapping[int, str]
) -> SavedOptimizer:
    for index, group in enumerate(parts.groups):
        if foreign := [param for param in group["params"] if id(param) not in names]:
            raise MigrationError(
                f"group{index} holds a tensor of shape {tuple(foreign[0].shape)} that is not a "
                "parameter of the model. Pass the model that the optimizer was built on. For "
                "several models, combine them in a torch.nn.ModuleDict."
            )
    return SavedOptimizer(
        type(parts.objects[-1]).__name__,
        [{key: group[key] for key in group if key != "params"} for group in parts.groups],
        # `state` is a defaultdict, so a look-up with [] would add an entry.
        [[lazy_slots(parts.state.get(p, {})) for p in group["params"]] for group in parts.groups],
        [[names[id(param)] for param in group["params"]] for group in parts.groups],
        outside=parts.kind.read_outside(parts.objects[0]),
        schedulers=schedulers,
        lookahead=parts.lookahead,
        slow={names[id(param)]: as_tensor(slow) for param, slow in parts.slow.items()},
        masters={names[id(param)]: as_tensor(master) for param, master in parts.masters.items()},
        scaling=parts.scaling,
        calls=parts.calls,
    )


def _class_notes(parts: Sequence[Unwrapped]) -> Iterator[Note]:
    for each in parts:
        kind, entry = type(each.objects[0]), each.kind.entry
        if each.origin == "copy":
            text = f"{kind.__module__}.{kind.__name__} is assumed to be a copy of {entry.source}'s."
            yield Note(text, "Use check_parity to confirm this.", Level.ASSUMPTION)
        if each.origin == "user":
            text = f"{entry.name} continues with the rule that was registered for it."
            yield Note(text, "Use check_parity to confirm that the two agree.")


def _code_notes(
    model: torch.nn.Module, weights: Sequence[Weight], parts: Sequence[Unwrapped]
) -> Iterator[Note]:
    """Yields a warning for each kind of hook or patch that can change a step."""
    optimizers = [optimizer for each in parts for optimizer in each.objects]
    own = ("_backward_hooks", "_post_accumulate_grad_hooks", "_backward_pre_hooks")
    around = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
    everywhere = ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")
    found = {
        "These have gradient hooks": [
            *(weight.name for weight in weights if _has_hooks(weight.live, own)),
            *(n or "the model" for n, module in model.named_modules() if _has_hooks(module, own)),
        ],
        "These optimizers have step hooks": [
            type(each).__name__
            for each in optimizers
            if _has_hooks(each, around) or _has_hooks(torch_optimizer, everywhere)
        ],
        "The step of these optimizers was patched": [
            type(each).__name__ for each in optimizers if _is_patched(each)
        ],
    }
    for topic, names in found.items():
        if names:
            yield Note(f"{topic}: {listing(names)}.", _LEFT_BEHIND, Level.WARNING)


def _has_hooks(holder: Any, attributes: Sequence[str]) -> bool:
    hooks = (hook for name in attributes for hook in (getattr(holder, name, None) or {}).values())
    return any(package_of(hook) != "torch" for hook in hooks)  # torch's hooks only do profiling.


def _is_patched(optimizer: Any) -> bool:
    step, kind = own_code(optimizer.step), type(optimizer)
    is_torchs = kind.__module__.startswith("torch.optim")
    return step is not own_code(kind.step) or (is_torchs and package_of(step) != "torch")
