"""Finds the slots of a rule by tracing its `init`."""

import jax
import numpy as np

from bridges.description.runs import Settings
from jaxoptim.core.errors import ConfigError
from jaxoptim.core.registry import Entry
from jaxoptim.core.state import RuleState, find_states, slot_templates


def rule_slots(entry: Entry, arguments: Settings) -> set[str]:
    """Returns the slots that a matrix or a vector gets with these arguments, except "step"."""
    try:
        tx = entry.build({key: arguments[key] for key in arguments if key in entry.spelling})
    except ConfigError:
        return set()
    found = set[str]()
    for shape in (2, 2), (2,):
        try:
            state = jax.eval_shape(tx.init, {"w": np.zeros(shape, np.float32)})
        except (ValueError, IndexError, TypeError, AssertionError):  # Unsupported rank.
            continue
        found.update(*(slot_templates(node)["w"] for node in find_states(state, RuleState)))
    return found - {"step"}
