"""The arrays of a state, with keys by which they are matched to those of another state."""

from typing import Any, NamedTuple

import jax

from jaxoptim.core.named_state import Address, addresses
from jaxoptim.core.names import Tree

# These hold settings of the new transformation, so their old values must not come back.
_SETTINGS = {
    ("InjectHyperparams", "hyperparams"),
    ("InjectStatefulHyperparams", "hyperparams"),
    ("Guard", "scale"),
    ("Guard", "clean_steps"),
}
# Beside `calls` and what `Address.is_clock` marks, these give the run's position.
_COUNTS = {
    ("Accumulate", "updates"),
    ("InjectHyperparams", "count"),
    ("InjectStatefulHyperparams", "count"),
    ("MultiSteps", "gradient_step"),
    ("Rule", "count"),  # Of a tower without parameters.
    ("Scheduled", "count"),
    ("WrappedSchedule", "count"),
}


class Key(NamedTuple):
    """A key of `addresses`, in parts. It has a parameter or a tower, or neither."""

    kind: str
    slot: str
    parameter: str = ""
    tower: str = ""

    @property
    def is_setting(self) -> bool:
        """Whether this is a setting of the transformation, not a result of training."""
        return (self.kind, self.slot.partition(".")[0]) in _SETTINGS


class KeyedLeaf(NamedTuple):
    """One array of a state, with its address and its keys."""

    address: Address
    keys: list[Key]
    value: Any

    @property
    def is_count(self) -> bool:
        """Whether this counts calls or updates."""
        key = self.keys[0]
        return self.address.is_clock or key.slot == "calls" or key[:2] in _COUNTS

    @property
    def is_memory(self) -> bool:
        """Whether training has put something here that the user would miss."""
        key = self.keys[0]
        is_empty = key.kind in ("Rule", "Frozen")  # A tower without parameters has dummy leaves.
        return not (is_empty or self.is_count or key.is_setting or self.address.form == "copies")


def keyed_leaves(state: Any, params: Tree) -> list[KeyedLeaf]:
    """The leaves of an unpacked `state`, in flattening order."""

    def parse(key: str, address: Address) -> Key:
        if address.parameter is not None or address.form != "whole":
            return Key(*key.split(":", 2))
        name, _, tower = key.partition("@")
        kind, _, slot = name.partition(":")
        return Key(kind, slot, tower=tower)

    found = addresses(state, params, lambda kind: kind.__name__.removesuffix("State"))
    return [
        KeyedLeaf(address, [parse(key, address) for key in address.keys], value)
        for address, value in zip(found, jax.tree.leaves(state), strict=True)
    ]
