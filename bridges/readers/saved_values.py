"""Checks the types of saved settings and counts, which torch's `load_state_dict` does not."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from bridges.description.tensors import as_tensor, is_tensor, plain
from jaxoptim.core.errors import MigrationError
from jaxoptim.schedules.base import LAST_STEP

FLOATS = object()
"""The type of a tensor of floats."""

_WANTED = {int: "a count", float: "a number", bool: "a bool", FLOATS: "a tensor of floats"}


def check_values(
    saved: Mapping[str, Any], types: Mapping[str, Any], owner: str, required: Collection[str] = ()
) -> None:
    """Raises if a required value is missing, or if a value does not have its type in `types`.

    A type is `int` for a count, `float`, `bool` or `FLOATS`. A tuple of one type means a list.
    """
    remedy = "Save the checkpoint again, with the unchanged state_dict() of each part."
    for key in required:
        if key not in saved:
            raise MigrationError(f"{owner} lacks {key}. {remedy}")
    for key, kind in types.items():
        if key in saved and not _fits(saved[key], kind):
            wanted = "a list" if isinstance(kind, tuple) else _WANTED[kind]
            raise MigrationError(
                f"{owner}: its {key} is {shown(saved[key])}, but should be {wanted}. {remedy}"
            )


def _fits(value: Any, kind: Any) -> bool:
    if isinstance(kind, tuple):
        return isinstance(value, list | tuple) and all(_fits(item, kind[0]) for item in value)
    if kind is FLOATS:
        return is_tensor(value) and as_tensor(value).is_inexact
    number = plain(value) if is_tensor(value) and math.prod(value.shape) == 1 else value
    if not isinstance(number, int | float) or number != number:
        return False
    if kind is int:
        return 0 <= number <= LAST_STEP and number == int(number)
    return number in (0, 1) if kind is bool else isinstance(number, float) or abs(number) < 2**63


def shown(value: Any) -> str:
    """Formats a saved value so that it is short enough for a message."""
    if not is_tensor(value):
        return f"{dict(value) if isinstance(value, dict) else value!r:.80}"
    tensor = as_tensor(value)
    return (
        repr(tensor.item())
        if tensor.size == 1
        else f"a {tensor.dtype} tensor of shape {tensor.shape}"
    )
