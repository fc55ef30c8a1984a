"""A durable key for each array of an optimizer's state.

    adam:exp_avg:dense.weight           a rule, a slot and a parameter
    AccumulateState:total:dense.weight  the same for any other stage, by the type of its state
    GuardState:scale                    what belongs to no one parameter
    ScaleByScheduleState:count@heads.*  the same inside a tower

No key contains a position in a chain. If two stages would share a key, the second gets "#2".
"""

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import jax
import optax
from flax.core import meta

from jaxoptim.core.names import Tree, named_leaves
from jaxoptim.core.state import RuleState
from jaxoptim.core.views import views_in


class Address(NamedTuple):
    """Where one leaf of a state is stored.

    Attributes:
        keys: One key, or one for each parameter, so that a restore may use other towers.
        form: Whether the leaf is stored "whole", as "entries" of a vector, or as "copies".
        parameter: The parameter that a whole leaf belongs to, if any.
        is_clock: Whether it counts the updates for a schedule.
    """

    keys: tuple[str, ...]
    form: Literal["whole", "entries", "copies"] = "whole"
    parameter: str | None = None
    is_clock: bool = False


def addresses(
    state: Tree, params: Tree, stage_name: Callable[[type], str] = lambda cls: cls.__name__
) -> list[Address]:
    """The `Address` of each leaf of `state`, in flattening order.

    Args:
        state: An optimizer's state, unpacked.
        params: Its parameters.
        stage_name: What the keys call a stage, given the class of its state. A checkpoint passes
            names that stay the same when a class is renamed.
    """
    containers: set[type] = set()
    jax.tree.leaves(params, is_leaf=lambda node: containers.add(type(node)) is not None)  # type: ignore[func-returns-value]
    reader = _Reader({*named_leaves(params), *views_in(state)}, containers, stage_name)
    seen: collections.Counter[str] = collections.Counter()

    def unique(key: str) -> str:
        seen[key] += 1
        return key if seen[key] == 1 else unique(f"{key}#{seen[key]}")

    return [a._replace(keys=tuple(map(unique, a.keys))) for a in reader.visit(state, "state", "")]


@dataclasses.dataclass(frozen=True)
class _Reader:
    names: set[str]
    containers: set[type]  # An Equinox module is a dataclass, but no stage's state.
    stage_name: Callable[[type], str]

    def is_stage(self, node: Any) -> bool:
        is_record = dataclasses.is_dataclass(node) or hasattr(type(node), "_fields")
        is_wrapping = isinstance(node, optax.MaskedNode | meta.AxisMetadata)
        return is_record and not is_wrapping and type(node) not in self.containers

    def visit(self, node: Any, slot: str, tower: str) -> Iterator[Address]:
        if isinstance(node, RuleState) and node.names:
            yield from self.visit_rule(node, tower)
        elif isinstance(node, optax.PartitionState):
            for entry, inner in children(node.inner_states):
                yield from self.visit(inner, slot, f"{tower}@{_name(entry)}")
        elif self.is_stage(node) and (fields := children(node)):
            stage = self.stage_name(type(node))
            for entry, field in fields:
                for address in self.visit(field, f"{stage}:{_name(entry)}", tower):
                    is_clock = address.is_clock or isinstance(node, optax.ScaleByScheduleState)
                    yield address._replace(is_clock=is_clock)
        elif not self.is_stage(node) and any(
            map(self.is_stage, jax.tree.leaves(node, self.is_stage))
        ):
            for _, link in children(node):  # A chain.
                yield from self.visit(link, slot, tower)
        else:
            for name in named_leaves(node):
                if name in self.names:
                    yield Address((f"{slot}:{name}",), parameter=name)
                else:
                    yield Address((f"{slot}{'.' if name else ''}{name}{tower}",))

    def visit_rule(self, node: RuleState, tower: str) -> Iterator[Address]:
        (rule,) = node.slots
        names = node.names

        def each(slot: str) -> tuple[str, ...]:
            return tuple(f"{rule}:{slot}:{name}" for name in names)

        for field, value in node._asdict().items():
            if field == "slots":
                for entry, tree in children(node.full_size):
                    yield from self.visit(tree, f"{rule}:{_name(entry)}", tower)
            elif field == "scalars":
                yield from (Address(each(slot), "entries") for slot in named_leaves(value))
            elif field == "local":
                for entry, slots in children(value):
                    for slot in named_leaves(slots):
                        yield Address((f"{rule}:{slot}:{_name(entry)}",), parameter=_name(entry))
            elif field == "shared":
                yield from (Address((f"{rule}:{slot}{tower}",)) for slot in named_leaves(value))
            elif field != "stacks":  # A state is unpacked before it is addressed.
                yield Address(each(field), "copies", is_clock=field == "count")


def children(node: Any) -> list[tuple[Any, Any]]:
    """The (path entry, child) pairs of a container, in flattening order."""
    pairs = jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node)
    return [(path[0], child) for path, child in pairs if path]


def _name(entry: Any) -> str:
    return jax.tree_util.keystr((entry,), simple=True)
