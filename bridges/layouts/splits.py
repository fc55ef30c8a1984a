"""Warns if splitting a tensor changes what an optimizer computes."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from bridges.description.notes import Level, Note
from bridges.layouts.leaf_mapping import Destination
from jaxoptim.core.errors import listing
from jaxoptim.core.optax_adapter import stage_of
from jaxoptim.core.rule import Rule
from jaxoptim.core.state import RuleState, find_states
from jaxoptim.transforms.adaptive_clipping import AdaptiveClip


def split_notes(
    destinations: Mapping[str, Sequence[Destination]],
    tx: Any,
    state: Any,
    clip: AdaptiveClip | None,
) -> list[Note]:
    """Returns a note for each rule that works on whole tensors but now gets parts of one."""
    used = (getattr(stage, "rule", None) for stage in stage_of(tx).walk())
    per_tensor = {rule.name for rule in used if isinstance(rule, Rule) and not rule.elementwise}
    rules = {
        name: rule
        for node in find_states(state, RuleState)
        for rule in per_tensor.intersection(node.slots)
        for name in node.names
    }
    changed = collections.defaultdict(list)
    for name, each in destinations.items():
        if each and each[0].name in rules and (len(each) > 1 or each[0].torch_axes is None):
            changed[rules[each[0].name]].append(name)
        # Adaptive clipping works on rows, which a split keeps whole. But a vector is one unit.
        if clip and each and not each[0].is_buffer and _changes_units(each):
            changed["Adaptive clipping"].append(name)
    return [
        Note(
            f"{rule} works on each tensor as a whole, and Flax holds these split or regrouped, so "
            f"their updates will differ from torch's: {listing(names)}.",
            "To get the same updates, keep each in one leaf, such as a Linear named in_proj for "
            "packed QKV.",
            Level.WARNING,
        )
        for rule, names in changed.items()
    ]


def _changes_units(destinations: Sequence[Destination]) -> bool:
    axes = destinations[0].torch_axes
    return axes is None or (len(destinations) > 1 and len(axes) == 1)
