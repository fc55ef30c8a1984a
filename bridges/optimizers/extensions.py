"""What the bridge learns about a user's optimizer from its registration and its torch class."""

import inspect
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import torch

from bridges.optimizers.groups import OURS_ALONE
from bridges.references import reference
from jaxoptim.core.errors import MigrationError, listing
from jaxoptim.core.registry import OPTIMIZERS, Entry
from jaxoptim.core.state import RuleState, find_states, slot_templates


def extension_of(kind: type) -> Entry | None:
    """The entry that was registered for just this torch class, if any."""
    for entry in OPTIMIZERS:
        given = entry.torch_class
        name = given.__name__ if isinstance(given, type) else given and given.rpartition(".")[2]
        # By path, since a pickled optimizer's class is only a name, and a notebook redefines it.
        if name == kind.__name__ and _path(reference(entry.source, entry.name)) == _path(kind):
            return entry
    return None


def _path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def settings_of(entry: Entry) -> set[str]:
    """The keys of a torch group that the registration accounts for."""
    return {*entry.spelling, *entry.fixed} - set(OURS_ALONE)


def check_settings(entry: Entry, optimizer: torch.optim.Optimizer) -> None:
    """Raises if a setting would be lost between the torch class and the factory."""
    stored, known = set(optimizer.defaults), settings_of(entry)
    if lost := sorted(stored - known - entry.ignored):
        raise MigrationError(
            f"{entry.name} has the settings {listing(lost)} in torch, which its factory does not "
            "take. Add them to it, or to the spelling= or fixed= of jaxoptim.extend.register."
        )
    taken = inspect.signature(reference(entry.source, entry.name)).parameters
    if hidden := sorted((known - stored) & set(taken)):
        raise MigrationError(
            f"{entry.name} keeps {listing(hidden)} outside its groups in torch, where neither the "
            "bridge nor a checkpoint finds them. Put them in the class's defaults."
        )


def construct(entry: Entry, params: Any, group: Mapping[str, Any]) -> torch.optim.Optimizer:
    """The torch class on `params`, built with the settings of a group."""
    kind: Any = reference(entry.source, entry.name)
    taken = inspect.signature(kind).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in taken.values())
    keys = {*taken, *(settings_of(entry) if takes_any else ())} - {"params"}
    try:
        return kind(params, **{key: value for key, value in group.items() if key in keys})
    except (TypeError, ValueError) as error:
        raise MigrationError(
            f"{_path(kind)} cannot be built from the settings of its groups: {error}. Have it "
            "keep each of its arguments in them, under the argument's name."
        ) from error


def specimen(
    entry: Entry, group: Mapping[str, Any], param: torch.Tensor, stepped: bool
) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """The group and the state that the class has for such a parameter, at first or after a step."""
    stand_in = torch.nn.Parameter(torch.ones_like(param))
    optimizer = construct(entry, [stand_in], group)
    if stepped:
        stand_in.grad = torch.ones_like(param)
        optimizer.step()
    return optimizer.param_groups[0], optimizer.state.get(stand_in, {})


def slots_of(entry: Entry, arguments: Mapping[str, Any]) -> set[str]:
    """The slots that the rule keeps for a matrix or a vector, given torch's arguments."""
    tx, found = entry.build(arguments), set[str]()
    for shape in (2, 2), (2,):
        try:
            state = jax.eval_shape(tx.init, {"w": np.zeros(shape, np.float32)})
        except ValueError:  # The rule refuses this rank.
            continue
        found.update(*(slot_templates(node)["w"] for node in find_states(state, RuleState)))
    return found - {"step"}
