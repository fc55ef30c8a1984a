"""Undoes a skipped step in any optax state. The counts that schedules read still advance."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from jaxoptim.core.names import Tree, map_named, named_leaves
from jaxoptim.core.numerics import cast_like, choose
from jaxoptim.core.state import RuleState

_INJECTED: Any = optax.InjectStatefulHyperparamsState
_CLOCKED: Any = RuleState | optax.ScaleByScheduleState | _INJECTED


def is_ours(node: Any) -> bool:
    """Whether `node` is the state of one of jaxoptim's optimizers or wrappers."""
    return isinstance(node, tuple) and type(node).__module__.startswith("jaxoptim.")


def hold_unless(proceed: Any, new: Tree, old: Tree) -> Tree:
    """`new`, or else `old` with only the clocks of `new`. It has `old`'s dtypes."""
    return _hold(lambda _: proceed, new, old, lambda _: False)


def hold_stock(moves: Callable[[str], Any], new: Tree, old: Tree) -> Tree:
    """`hold_unless` for each leaf by its name, except inside jaxoptim's own states."""
    return _hold(moves, new, old, is_ours)


def _hold(moves: Callable[[str], Any], new: Tree, old: Tree, exempt: Callable[[Any], bool]) -> Tree:
    def is_whole(node: Any) -> bool:
        return isinstance(node, _CLOCKED) or exempt(node)

    def hold(name: str, new: Any) -> Any:
        old = before[name]
        if exempt(new) or isinstance(new, optax.ScaleByScheduleState):
            return new
        if isinstance(new, _INJECTED):
            return new._replace(inner_state=_hold(moves, new.inner_state, old.inner_state, exempt))
        held = jax.tree.map(lambda a, b: cast_like(choose(moves(name), a, b), b), new, old)
        return held._replace(count=new.count, rate=new.rate) if isinstance(new, RuleState) else held

    before = named_leaves(old, is_whole)
    return map_named(hold, new, is_whole)
