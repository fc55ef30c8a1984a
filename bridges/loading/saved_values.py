"""Holds saved settings and counts to their types. torch's `load_state_dict` takes anything."""

import collections
import math
from collections.abc import Mapping
from typing import Any

import torch

from bridges.readers.placeholders import Placeholder
from jaxoptim.core.errors import MigrationError
from jaxoptim.schedules.base import LAST_STEP

_COUNTS = frozenset(
    {"step", "step_counter", "n_iter", "func_evals", "cur_iter", "_growth_tracker"}
    | {"num_bad_epochs", "cooldown_counter", "_step_count"}
)
_UNBOUNDED = frozenset({"best", "mode_worse", "step_sizes", "max_grad_norm", "t0"})
_MOST_ENTRIES = 1000


def as_setting(value: Any) -> Any:
    """`value` with each tensor of several numbers as a list, or as a placeholder if it is large."""
    if isinstance(value, list | tuple):
        return type(value)(map(as_setting, value))
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_sparse or value.numel() > _MOST_ENTRIES:
        return Placeholder("torch.Tensor", ())
    return value if value.numel() == 1 else value.tolist()


def check_values(saved: Mapping[str, Any], like: Mapping[str, Any], owner: str) -> None:
    """Raises if `misfit` has a complaint."""
    if complaint := misfit(saved, like):
        raise damaged(owner, complaint)


def misfit(saved: Mapping[str, Any], like: Mapping[str, Any]) -> str | None:
    """Names a value of `saved` that is another kind of thing than `like` has under its key."""
    for key, example in like.items():
        if key in saved and (kind := _wanted(key, saved[key], example)):
            return f"its {key} is {_shown(saved[key])}, where {kind} belongs"
    return None


def require_keys(saved: Mapping[str, Any], keys: Any, owner: str) -> None:
    """Raises unless `saved` has all of `keys`."""
    for key in keys:
        if key not in saved:
            raise damaged(owner, f"it lacks {key}")


def damaged(owner: str, cause: str) -> MigrationError:
    """The error for a part that is not as its class saves it."""
    return MigrationError(f"{owner} is damaged: {cause}. Save it again, or use another copy.")


def _wanted(key: str, value: Any, example: Any) -> str | None:
    """What belongs in the place of `value`, or None if it fits."""
    number = _number(value)
    if key in _COUNTS:
        is_count = number is not None and 0 <= number <= LAST_STEP and number == int(number)
        return None if is_count else "a count"
    if key == "last_epoch":  # `step(epoch)` takes fractions too.
        return None if number is not None and -1 <= number <= LAST_STEP else "a count"
    if isinstance(example, bool):
        return None if isinstance(value, bool | None) or number in (0, 1) else "a bool"
    if isinstance(example, int | float):
        if number is None:
            return "a number"
        if key == "betas" and not 0 <= number < 1:
            return "a number in [0, 1)"
        return None if key in _UNBOUNDED or abs(number) < 2**63 else "a smaller number"
    if isinstance(example, str):
        return None if isinstance(value, str) else "text"
    if example is None:
        is_plain = isinstance(value, str | bool | None) or number is not None
        return None if is_plain else "a single value"
    if isinstance(example, torch.Tensor):
        is_real = isinstance(value, torch.Tensor) and (
            value.is_floating_point() or value.is_complex()
        )
        return None if is_real else "a tensor of floats"
    return None if _parts_fit(key, value, example) else f"the like of {_shown(example)}"


def _parts_fit(key: str, value: Any, example: Any) -> bool:
    """A tuple has a fixed length. A list has any, and each of its items is like the first."""
    if isinstance(example, collections.Counter):
        is_dict = isinstance(value, dict)
        return is_dict and not any(_wanted("step", n, 0) for pair in value.items() for n in pair)
    if isinstance(example, dict):
        return isinstance(value, dict) and all(
            name in value and not _wanted(name, value[name], each) for name, each in example.items()
        )
    if not isinstance(example, list | tuple):
        return True
    if not isinstance(value, list | tuple):
        return False
    examples = example if isinstance(example, tuple) else (example or [None])[:1] * len(value)
    return len(value) == len(examples) and not any(
        _wanted(key, item, each) for item, each in zip(value, examples, strict=True)
    )


def _number(value: Any) -> float | None:
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_sparse:
        value = value.item()
    is_number = type(value) is int or (type(value) is float and not math.isnan(value))
    return value if is_number else None


def _shown(value: Any) -> str:
    if isinstance(value, torch.Tensor) and value.numel() != 1:
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    # A Counter would compare its values to show itself.
    return f"{dict(value) if isinstance(value, dict) else value!r:.60}"
