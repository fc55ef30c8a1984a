"""One file for each source that the bridge supports, and the look-ups across all sources.

An optimizer that was registered with a `torch_class` needs no file, because its record is derived.
"""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import torch

from bridges.description.runs import Slots
from bridges.sources import (
    accelerate,
    apex,
    bitsandbytes,
    cerebras,
    deepspeed,
    emmental,
    lbfgs,
    lightning,
    look_alikes,
    peft,
    pretrained_bert,
    schedulefree,
    slm_lab,
    stable_baselines3,
    swa_utils,
    timm,
    torch_optim,
    torchao,
    torchrec,
    transformers,
)
from bridges.sources.source import Averager, Unwrapped, stepping_classes
from bridges.sources.torch_optimizer import TorchOptimizer
from jaxoptim.core.errors import MigrationError
from jaxoptim.core.registry import OPTIMIZERS, Entry
from jaxoptim.recipe.group import Group

# If two classes compute the same result, the first one is used.
_FILES = torch_optim, lbfgs, cerebras, transformers, slm_lab, pretrained_bert, emmental, apex
_IMPORTED = timm, schedulefree, stable_baselines3
_EQUIVALENTS = bitsandbytes, torchao, deepspeed
_OTHERS = torchrec, accelerate, lightning, peft, swa_utils, look_alikes
SOURCES = [file.SOURCE for file in (*_FILES, *_IMPORTED, *_EQUIVALENTS, *_OTHERS)]

BUILT_IN = [kind for source in SOURCES for kind in source.optimizers]
WRAPPERS = [wrapper for source in SOURCES for wrapper in source.wrappers]
BOOKKEEPING = {key for source in SOURCES for key in source.bookkeeping}
FAMILIES = [source.schedulers for source in SOURCES if source.schedulers is not None]


def all_kinds() -> list[TorchOptimizer]:
    """Returns the record of every class. Those that users have registered come last."""
    entries, listed = set(OPTIMIZERS), {kind.entry for kind in BUILT_IN}
    derived = [_derived(entry) for entry in OPTIMIZERS if entry.torch_class and entry not in listed]
    return [*(kind for kind in BUILT_IN if kind.entry in entries), *derived]


@functools.cache
def _derived(entry: Entry) -> TorchOptimizer:
    return TorchOptimizer(entry, optional=entry.ignored)


def own_slots(state: Slots) -> Slots:
    """Returns a parameter's state without the entries that wrappers keep in it."""
    return {key: state[key] for key in state if key not in BOOKKEEPING}


def kind_of_group(group: Group) -> TorchOptimizer:
    """Returns the record for the optimizer of a recipe's group."""
    group = inner_group(group)
    return kind_of_entry(OPTIMIZERS.find(str(group.optimizer), group.source))


def kind_of_entry(entry: Entry) -> TorchOptimizer:
    """Returns the record for an optimizer of the registry."""
    return next((kind for kind in BUILT_IN if kind.entry is entry), None) or _derived(entry)


def inner_group(group: Group) -> Group:
    """If a recipe's group names a wrapper, returns a group that names the optimizer inside it."""
    return functools.reduce(lambda each, wrapper: wrapper.inner_group(each), WRAPPERS, group)


def kind_at(path: str, keys: Collection[str]) -> tuple[TorchOptimizer, str] | None:
    """Finds the class at a dotted path whose groups have `keys`. Returns its record and origin."""
    module, _, name = path.rpartition(".")
    copy = None
    for kind in all_kinds():
        given = kind.entry.torch_class
        if (
            kind not in BUILT_IN
            and given is not None
            and _path(given).endswith(f".{name}")
            and _path(kind.torch_class) == path
        ):
            return kind, "user"
        if all(name != own for _, own in kind.names) or not set(kind.marks or ()) <= set(keys):
            continue
        if module == f"bridges.references.{kind.entry.source}":
            return kind, "reference"
        if any(f"{module}.".startswith(f"{package}.") for package in kind.packages):
            return kind, "original"
        copy = copy if kind.marks is None else (kind, "copy")
    return copy


def _path(kind: type | str) -> str:
    # Compare by path, because a pickled class is only a name, and a notebook may redefine a class.
    return kind.replace(":", ".") if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"


def kind_of_class(kind: type, keys: Collection[str]) -> tuple[TorchOptimizer, str]:
    """Like `kind_at`, but for a class. A subclass matches if it does not override `step`."""
    for base in stepping_classes(kind):
        if found := kind_at(_path(base), keys):
            return found
    raise unsupported(_path(kind))


def nearest_kind(optimizer: Any) -> TorchOptimizer | None:
    """Returns the record of an optimizer's class or of a base class, even if `step` differs."""
    found = (kind_at(_path(base), optimizer.defaults) for base in type(optimizer).__mro__)
    return next((each[0] for each in found if each), None)


def unsupported(path: str) -> MigrationError:
    """Returns the error for a class that has no record."""
    return MigrationError(
        f"{path} has a step that jaxoptim does not know, so it is not a supported optimizer. "
        "`jaxoptim list` shows the supported ones. To add this one, write its rule and pass this "
        "class as the torch_class= of jaxoptim.extend.register."
    )


def unwrap(optimizer: Any) -> Unwrapped:
    """Removes the wrappers from a live optimizer."""
    for wrapper in WRAPPERS:
        if wrapper.matches(optimizer):
            parts = wrapper.unwrap(optimizer, unwrap(wrapper.inner(optimizer)))
            return dataclasses.replace(parts, objects=[*parts.objects, optimizer])
    kind, origin = kind_of_class(type(optimizer), getattr(optimizer, "defaults", ()))
    kind = kind.for_object(optimizer)
    return Unwrapped(kind, origin, [optimizer], optimizer.param_groups, optimizer.state)


def rewrap(parts: Unwrapped) -> None:
    """The inverse of `unwrap`: writes the changed `parts` back into each wrapper."""
    for each in parts.objects[1:]:
        next(wrapper for wrapper in WRAPPERS if wrapper.matches(each)).rewrap(each, parts)


def unwrap_scheduler(scheduler: Any) -> tuple[Any, int]:
    """Returns a live scheduler without its wrapper, and its number of steps per update."""
    found = (source.unwrap_scheduler(scheduler) for source in SOURCES)
    scheduler, speed = next(filter(None, found), (scheduler, 1))
    return next(
        filter(None, (family.positionless(scheduler) for family in FAMILIES)), scheduler
    ), speed


def averager_of(holder: Any) -> Averager:
    """Returns the parts of a live object that averages weights. A plain module is the average."""
    if found := next(filter(None, (source.averager(holder) for source in SOURCES)), None):
        return found
    if not isinstance(holder, torch.nn.Module):
        raise MigrationError(
            f"average is a {type(holder).__name__}. Pass an AveragedModel, one of timm's ModelEma, "
            "Lightning's WeightAveraging, or the copy of the model that holds the average."
        )
    return Averager(holder, holder, None)
