"""Applies a rule to all of an optimizer's parameters: stack by stack, then one by one."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxoptim.core.errors import TreeError
from jaxoptim.core.gradients import Gradient
from jaxoptim.core.layout import Axes
from jaxoptim.core.leaf_update import update_leaf
from jaxoptim.core.names import named_leaves, with_leaves
from jaxoptim.core.numerics import entry, hidden, is_compiling
from jaxoptim.core.rule import Coefficients, Rule, Slots
from jaxoptim.core.stack_update import update_stack
from jaxoptim.core.state import RuleState


def update_all(
    rule: Rule,
    k: Coefficients,
    state: RuleState,
    gradients: Mapping[str, Gradient],
    decays: Mapping[str, bool],
    axes: Mapping[str, Axes],
) -> tuple[dict[str, Any], RuleState]:
    """Each parameter's update, and `state` with the new slots."""
    changes: dict[str, Any] = {}
    positions, stacks = {name: index for index, name in enumerate(state.names)}, []
    for stack in state.stacks:
        indices = np.array([positions.pop(name) for name in stack.names])
        own = {key: value[indices] if jnp.ndim(value) else value for key, value in k.items()}
        shapes = {slot: x.shape[1:] for slot, x in stack.slots.items()}
        for name in stack.names:
            _check_shapes(name, gradients[name], shapes)
        updates, stack = update_stack(rule, own, stack, gradients, decays, axes)
        changes.update(updates)
        stacks.append(stack)

    local = dict(state.local)
    full_size = {slot: named_leaves(tree) for slot, tree in state.full_size.items()}
    update = _LeafUpdater(rule, k, traces_once=len(positions) > 1 and is_compiling())
    for name, index in zip(positions, hidden(positions.values()), strict=True):
        slots = {slot: leaves[name] for slot, leaves in full_size.items()}
        _check_shapes(name, gradients[name], {slot: x.shape for slot, x in slots.items()})
        slots |= named_leaves(local[name])
        case = _Case(name, decays[name], axes[name])
        changes[name], slots = update(case, index, gradients[name], slots)
        local[name] = with_leaves(local[name], slots)
        for slot, leaves in full_size.items():
            leaves[name] = slots[slot]
    trees = {slot: with_leaves(tree, full_size[slot]) for slot, tree in state.full_size.items()}
    return changes, state._replace(slots={rule.name: trees}, local=local, stacks=tuple(stacks))


@dataclasses.dataclass(frozen=True)
class _Case:
    """What decides a leaf's program, besides its arrays' types. The name is only for errors."""

    name: str = dataclasses.field(compare=False)
    decays: bool
    axes: Axes
    active: bool | None = None  # None if it is traced.


class _LeafUpdater:
    """`update_leaf` for one rule. With `traces_once`, leaves of one kind share one inner jit."""

    def __init__(self, rule: Rule, k: Coefficients, traces_once: bool) -> None:
        def update(case: _Case, index: Any, gradient: Gradient, slots: Slots) -> tuple[Any, Slots]:
            return update_leaf(
                rule if case.decays else rule.replace(weight_decay=0.0),
                {
                    key: entry(value, index) if jnp.ndim(value) else value
                    for key, value in k.items()
                },
                case.name,
                gradient if case.active is None else gradient._replace(active=case.active),
                slots,
                case.axes,
            )

        # The function is new at each update, so jit's cache never outlives `rule` and `k`.
        self._update = jax.jit(update, static_argnums=0) if traces_once else update

    def __call__(
        self, case: _Case, index: Any, gradient: Gradient, slots: Slots
    ) -> tuple[Any, Slots]:
        if isinstance(gradient.active, bool):
            case = dataclasses.replace(case, active=gradient.active)
            gradient = gradient._replace(active=None)
        return self._update(case, index, gradient, slots)


def _check_shapes(name: str, gradient: Gradient, slots: Mapping[str, tuple[int, ...]]) -> None:
    shape = jnp.shape(gradient.grad if gradient.param is None else gradient.param)
    for slot, held in slots.items():
        if held != shape:
            raise TreeError(
                f"{name!r} has shape {shape}, but its slot {slot!r} has {held}. Use the "
                "state that init gave for these parameters."
            )
