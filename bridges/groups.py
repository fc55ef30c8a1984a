"""Reads a torch optimizer's class and the hyper-parameters of its groups."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from jaxoptim.core.errors import MigrationError
from jaxoptim.core.registry import OPTIMIZERS, Entry


def entry_of(optimizer: torch.optim.Optimizer) -> Entry:
    """The registry's entry for an optimizer. A subclass counts if it steps as its base does."""
    known = {getattr(torch.optim, e.name): e for e in OPTIMIZERS if e.source == "torch"}
    base: Any = next((cls for cls in type(optimizer).__mro__ if cls in known), None)
    if base is not None and inspect.unwrap(type(optimizer).step) is inspect.unwrap(base.step):
        return known[base]
    name = f"{type(optimizer).__module__}.{type(optimizer).__qualname__}"
    raise MigrationError(
        f"{name} has a step that jaxoptim does not know. Pass one of torch.optim's optimizers; if "
        "yours wraps one, pass the one inside."
    )


def read_arguments(entry: Entry, group: Mapping[str, Any]) -> dict[str, Any]:
    """A group's hyper-parameters as plain numbers, without what schedulers and users put there."""
    # An AdamW group may turn its decoupling off, which `build` then refuses by name.
    changed = {
        key: group[key]
        for key in entry.fixed
        if group.get(key, entry.fixed[key]) != entry.fixed[key]
    }
    ours_alone = ("mask", "layout")
    keys = [key for key in entry.spelling if key in group and key not in ours_alone]
    return {key: plain(group[key]) for key in keys} | changed


def plain(value: Any) -> Any:
    """A hyper-parameter without tensors, and with tuples for lists."""
    if isinstance(value, list | tuple):
        return tuple(plain(item) for item in value)
    return value.item() if hasattr(value, "item") else value
