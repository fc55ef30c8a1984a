"""The state of every optimizer: found by type, addressed by name."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core.errors import TreeError, listing
from jaxoptim.core.names import Tree, named_leaves, with_leaves
from jaxoptim.core.pool import has_own_counts
from jaxoptim.core.stacks import stack_slots, unstack_slots
from jaxoptim.core.storage import decoded
from jaxoptim.core.tower_states import TowerStates
from jaxoptim.core.views import with_parents

_State = TypeVar("_State")


class RuleState(NamedTuple):
    """The state of one optimizer over its own parameters. Slots have torch's names.

    Attributes:
        count: Calls of `update` so far: the clock that schedules read.
        slots: `{rule: {slot: tree like params}}`, so that full-size slots inherit sharding. The
            rule's name makes a restore into another optimizer fail.
        scalars: `{slot: vector}` with an entry a parameter, in name order; `step` is one of them.
            In a tree like params, scalars would inherit a sharding that cannot fit them.
        local: `{parameter: {slot: array}}` for slots of other shapes. It lists every parameter.
        shared: `{slot: array}` for what belongs to all parameters together.
        rate: The learning rate of the last update, for logs. No update reads it. In a `Pool` it
            has an entry for each tower.
        stacks: Under `packed`, the full-size slots of the parameters that `slots` masks out.
    """

    count: jax.Array  # type: ignore[assignment]
    slots: dict[str, dict[str, Tree]]
    scalars: Any
    local: Any
    shared: Any
    rate: jax.Array
    stacks: Any = ()

    @property
    def names(self) -> list[str]:
        """The parameters that this state serves, in name order."""
        return _keys(self.local)

    @property
    def full_size(self) -> dict[str, Tree]:
        """`slots` without the rule's name."""
        (slots,) = self.slots.values()
        return slots

    @property
    def groups(self) -> list[list[str]]:
        """The members of each stack."""
        return [stack.names for stack in self.stacks] if self.names else []

    def regrouped(self, groups: Sequence[list[str]] = ()) -> "RuleState":
        """The same state with just these groups of parameters stacked: by default, none."""
        held = self.groups
        if list(groups) == held:
            return self
        loose = unstack_slots(self.full_size, [s for s in self.stacks if s.names not in groups])
        slots, made = stack_slots(loose, [names for names in groups if names not in held])
        by_first = {stack.names[0]: stack for stack in (*self.stacks, *made)}
        stacks = tuple(by_first[names[0]] for names in groups)
        return self._replace(slots=dict.fromkeys(self.slots, slots), stacks=stacks)


class FrozenState(NamedTuple):
    """The state of `frozen()`: the names of its parameters, as keys, and no arrays."""

    members: Any

    @property
    def names(self) -> list[str]:
        """The frozen parameters, in name order."""
        return _keys(self.members)


def unless_empty(params: Tree, by_name: Callable[[], Any]) -> Any:
    """`by_name()`, or one dummy scalar if there are no parameters.

    `optax.tree_map_params` calls `init` on a tree without leaves and needs the result to be a
    prefix of the real state. A leaf is a prefix of anything; an empty dict is not.
    """
    return by_name() if jax.tree.leaves(params) else jnp.zeros((), jnp.int32)


def _keys(by_name: Any) -> list[str]:
    return sorted(by_name) if isinstance(by_name, Mapping) else []


def find_states(state: Tree, kind: type[_State]) -> list[_State]:
    """The outermost nodes of a type in `state`, inside any chain or wrapper.

    The towers of a `Pool` share one `RuleState`. Their wrappers are found one tower at a time.
    """
    found: list[_State] = []
    for node in jax.tree.leaves(state, lambda x: isinstance(x, kind) or _hides(x, kind)):
        if isinstance(node, kind):
            found.append(node)
        elif isinstance(node, TowerStates):
            found += find_states(node.split(), kind)
    return found


def map_states(function: Callable[[_State], Any], state: Tree, kind: type[_State]) -> Tree:
    """`state` with `function` applied to the nodes that `find_states` finds."""

    def mapped(node: Any) -> Any:
        if isinstance(node, kind):
            return function(node)
        if isinstance(node, TowerStates):
            return node.refilled(map_states(function, node.split(), kind))
        return node

    return jax.tree.map(mapped, state, is_leaf=lambda x: isinstance(x, kind) or _hides(x, kind))


def _hides(node: Any, kind: type) -> bool:
    """Whether `node` has pools in which a state of this type makes sense only when it is split."""
    if not isinstance(node, TowerStates):
        return False
    states: list[Any] = find_states([pool.state for pool in node.pools], kind)
    return any(
        has_own_counts(x) if isinstance(x, RuleState) else not isinstance(x, FrozenState)
        for x in states
    )


def unpacked(state: Tree) -> Tree:
    """`state` as it would be without `packed` and without pools."""
    return map_states(RuleState.regrouped, unpooled(state), RuleState)


def packed_like(template: Tree, state: Tree) -> Tree:
    """`state` with the stacks and pools of `template`, a state of the same optimizers."""
    if any(node.groups for node in find_states((template, state), RuleState)):
        nodes = iter(find_states(unpooled(template), RuleState))
        state = map_states(lambda x: x.regrouped(next(nodes).groups), unpooled(state), RuleState)
    return pooled_like(template, state)


def unpooled(state: Tree) -> Tree:
    """`state` with a separate state for each tower."""
    return map_states(lambda node: unpooled(node.split()), state, TowerStates)


def pooled_like(template: Tree, state: Tree) -> Tree:
    """`state` with the pools of `template`, a state of the same optimizers."""
    if not find_states(template, TowerStates):
        return state
    templates: Iterator[Any] = iter(find_states(template, optax.MultiTransformState))

    def pooled(node: Any) -> Any:
        like, towers = next(templates).inner_states, node.inner_states
        if isinstance(towers, TowerStates):
            return node
        single = like.single if isinstance(like, TowerStates) else like
        towers = towers | {tower: pooled_like(single[tower], towers[tower]) for tower in single}
        return node._replace(inner_states=towers if single is like else like.refilled(towers))

    return map_states(pooled, state, optax.MultiTransformState)


def frozen_names(state: Tree) -> set[str]:
    """The parameters that `frozen()` serves in `state`."""
    names = {name for node in find_states(state, FrozenState) for name in node.names}
    return with_parents(names, state)


def served_names(state: Tree) -> set[str]:
    """The parameters that one of jaxoptim's optimizers, or `frozen()`, serves in `state`."""
    trained = {name for node in find_states(state, RuleState) for name in node.names}
    return with_parents(trained | frozen_names(state), state)


def check_kind(state: Any, kind: type, owner: str) -> None:
    """Raises unless `state` is of the kind that `owner`'s `init` makes."""
    if not isinstance(state, kind):
        raise TreeError(f"{owner} got a {type(state).__name__} as its state. Use what init gave.")


def check_state(state: Any, rule: str, slots: Iterable[str], names: Iterable[str]) -> None:
    """Raises unless `state` was made by this rule, with these slots, for these parameters."""
    check_kind(state, RuleState, rule)
    if list(state.slots) != [rule] or set(state.full_size) != set(slots):
        raise TreeError(
            f"{rule} with slots {sorted(slots)} got the state of {listing(state.slots)} with "
            f"slots {sorted(state.full_size)}. Use the state that its own init gave."
        )
    if odd := sorted(set(names) ^ set(state.names)):
        raise TreeError(
            f"{rule}'s state and its parameters differ in {listing(odd)}. Call init on the "
            "parameters that you pass to update; a gradient of None needs params."
        )


def slots_by_name(state: Tree) -> dict[str, dict[str, jax.Array]]:
    """`{parameter: {slot: array}}` from any optax state, as torch's `optimizer.state` has it.

    It holds the parameters that jaxoptim's optimizers serve, inside any chain or wrapper.
    """
    found: dict[str, dict[str, jax.Array]] = {}
    for node in find_states(state, RuleState):
        for index, (name, slots) in enumerate(slot_templates(node).items()):
            if name in found:
                raise TreeError(f"Two optimizers serve {name!r}. Pass the state of one of them.")
            found[name] = decoded(slots) | {
                slot: node.scalars[slot][index] for slot in node.scalars
            }
    return found


def slot_templates(node: RuleState) -> dict[str, dict[str, Any]]:
    """Each parameter's slots by name, with None for its entries in the vectors of scalars."""
    full_size = {slot: named_leaves(tree) for slot, tree in node.regrouped().full_size.items()}
    return {
        name: {
            **dict.fromkeys(node.scalars),
            **{slot: leaves[name] for slot, leaves in full_size.items()},
            **named_leaves(node.local[name]),
        }
        for name in node.names
    }


def with_slots(node: RuleState, by_name: Mapping[str, Mapping[str, Any]]) -> RuleState:
    """`node` with the slots that `by_name` gives replaced: the inverse of `slots_by_name`."""
    if not node.names:
        return node
    groups, node = node.groups, node.regrouped()
    given = {name: by_name.get(name, {}) for name in node.names}

    def values(slot: str) -> dict[str, Any]:
        return {name: slots[slot] for name, slots in given.items() if slot in slots}

    def vector(slot: str, old: jax.Array) -> jax.Array:
        entries = dict(zip(node.names, old.tolist(), strict=True)) | values(slot)
        return jnp.asarray(list(entries.values()), old.dtype)

    full_size = {slot: with_leaves(tree, values(slot)) for slot, tree in node.full_size.items()}
    return node._replace(
        slots=dict.fromkeys(node.slots, full_size),
        scalars={slot: vector(slot, old) for slot, old in node.scalars.items()},
        local={name: with_leaves(node.local[name], dict(given[name])) for name in node.names},
    ).regrouped(groups)
