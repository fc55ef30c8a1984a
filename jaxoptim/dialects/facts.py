"""Checks the facts: values that a config needs but does not contain, which the caller passes."""

from typing import Any, TypeVar

import numpy as np
from flax import nnx

from jaxoptim.core.errors import TreeError
from jaxoptim.core.names import Tree, named_leaves
from jaxoptim.dialects.messages import KeyPath, error_at
from jaxoptim.dialects.schema import PositiveCount, parse

_T = TypeVar("_T")
COMMON_FACTS = ("steps_per_epoch", "total_steps")
"""The facts that every source accepts, so a caller can pass them without knowing the source."""


def require_fact(value: _T | None, fact: str, needed_by: KeyPath) -> _T:
    """Returns `value`. If it is None, raises an error that asks for the fact."""
    if value is None:
        flag = f"--{fact.replace('_', '-')}" if fact in COMMON_FACTS else f"--fact {fact}=..."
        remedy = f"Pass {fact}=... (on the command line, {flag})"
        raise error_at(needed_by, f"depends on {fact}, which only the run knows. {remedy}")
    return value


def count_fact(value: Any, name: str) -> int | None:
    """Checks a fact that is a positive count. Returns None if it was not given."""
    return None if value is None else parse(PositiveCount, value, (name,))


def globs_fact(value: Any, name: str) -> tuple[str, ...]:
    """Checks a fact that is one glob or several."""
    globs = [value] if isinstance(value, str) else parse(list[str], value, (name,))
    if not globs or any(glob.startswith("!") for glob in globs):
        raise error_at((name,), f"should be one or more globs without '!', but is {value!r:.80}")
    return tuple(globs)


def shapes_of(params: Tree) -> dict[str, tuple[int, ...]]:
    """The shape of each parameter of a tree or an nnx model, by name."""
    if isinstance(params, nnx.Module):
        params = nnx.state(params, nnx.Param)
    leaves = named_leaves(params)
    if "" in leaves:
        raise TreeError(
            f"The parameters should be a tree or an nnx model, but their type is "
            f"{type(params).__name__}. For a torch model, pass dict(model.named_parameters())."
        )
    return {name: tuple(np.shape(leaf)) for name, leaf in leaves.items()}
