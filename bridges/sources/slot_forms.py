"""The types and shapes in which torch classes store one parameter's count and slots."""

import enum
import math
from typing import Any

import torch

from bridges.description.runs import Slots
from bridges.description.tensors import Shape, is_tensor


class Count(enum.Flag):
    """How a class stores the number of a parameter's updates."""

    NONE = enum.auto()
    NUMBER = enum.auto()
    SCALAR = enum.auto()
    VECTOR = enum.auto()
    IN_GROUP = enum.auto()

    @classmethod
    def of(cls, state: Slots) -> "Count":
        if "step" not in state:
            return cls.NONE
        if not is_tensor(state["step"]):
            return cls.NUMBER
        return cls.VECTOR if state["step"].ndim else cls.SCALAR


def largest_shape(state: Slots) -> Shape | None:
    """Returns the shape of a state's largest slot."""
    shapes = [
        tuple(value.shape) for key, value in state.items() if is_tensor(value) and key != "step"
    ]
    return max(shapes, key=lambda shape: (math.prod(shape), len(shape)), default=None)


def shaped_like(value: Any, like: Any, param: torch.Tensor) -> Any:
    """Returns `value` with the type, dtype and shape of the slot `like`, on `param`'s device."""
    if not isinstance(like, torch.Tensor):
        return None if like is None else type(like)(value)
    return torch.as_tensor(value, dtype=like.dtype, device=param.device).reshape(like.shape)
