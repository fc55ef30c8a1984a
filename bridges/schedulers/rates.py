"""Compares a schedule's values with torch's."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch


def same_rates(ours: Any, theirs: Any, *, peak: float = 0.0, rough: bool = False) -> bool:
    """Whether two rates, or two lists of rates, agree within the drift of torch's recursions.

    Args:
        ours: The values of a schedule.
        theirs: torch's values.
        peak: The schedule's highest value. Near 0, the rounding error of the peak dominates.
        rough: Whether torch computes in float32.
    """
    rtol, atol = (1e-4, 1e-4) if rough else (1e-7, 1e-9)
    return bool(np.allclose(ours, theirs, rtol=rtol, atol=atol * abs(peak)))


def is_rough(group: Mapping[str, Any]) -> bool:
    """Whether a group's rate is a tensor, which torch updates in place and in float32."""
    return torch.is_tensor(group.get("lr"))


def sharing_rate(groups: Sequence[Mapping[str, Any]], index: int) -> list[int]:
    """Returns the other groups whose rate is the same tensor as this group's."""
    rate = groups[index].get("lr")
    same = [i for i, group in enumerate(groups) if i != index and group.get("lr") is rate]
    return same if torch.is_tensor(rate) else []
