"""Finds the stacked or joined leaves whose tensors the optimizer must see separately.

A leaf stays whole, with slots of the same shape, if that gives torch's results. Any other leaf is
cut into views, but only along the axes on which its tensors differ.
"""

import collections
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from bridges.description.notes import Note
from bridges.description.runs import TorchGroup, TorchRun
from bridges.description.tensors import is_tensor, plain
from bridges.description.weights import Weight
from bridges.layouts.leaf_mapping import Destination
from jaxoptim.core.errors import MigrationError, listing
from jaxoptim.core.globs import escape
from jaxoptim.core.names import Tree, named_leaves
from jaxoptim.core.views import Index, by_parent, shape_at, sharding_at
from jaxoptim.transforms.per_layer import Cut, is_elementwise


class Member(NamedTuple):
    """One of the weights in a leaf."""

    weight: Weight
    destination: Destination


def needed_cuts(
    leaves: Mapping[str, Sequence[Member]], run: TorchRun, params: Tree, notes: list[Note]
) -> tuple[list[Cut], dict[str, Index]]:
    """Returns the cuts for the run's recipe, and the views that they make."""
    shared = {name: members for name, members in leaves.items() if members[0].destination.index}
    traits = _traits(run) if shared else {}
    # One cut serves many leaves. A leaf's second cut must come after its first.
    plan = collections.defaultdict(list)
    for name, members in shared.items():
        for turn, cut in enumerate(_cuts_of(members, traits)):
            plan[turn, *cut].append(name)
    cuts, views = [], dict[str, Index]()
    shapes = {name: {name: leaf.shape} for name, leaf in named_leaves(params).items()}
    for (_, axis, sizes), names in sorted(plan.items(), key=lambda item: item[0][0]):
        cuts.append(Cut([escape(name) for name in names], axis, sizes))
        for name in names:
            own = [cuts[-1].indices(*each) for each in shapes[name].items()]
            shapes[name] = {view: shape_at(at) for each in own for view, at in each.items()}
            views |= {view: at for each in own for view, at in each.items()}
    if names := list(dict.fromkeys(name for own in plan.values() for name in own)):
        notes += _notes({name: shared[name][0].destination for name in names}, views)
    return cuts, views


def in_views(
    destinations: Mapping[str, Sequence[Destination]],
    views: Mapping[str, Index],
    *,
    strict: bool = True,
) -> dict[str, tuple[Destination, ...]]:
    """Replaces the leaf of each destination with the view that contains it.

    A destination that spans several views has no state of its own. That is an error if `strict`.
    """
    children = by_parent(views)

    def innermost(weight: str, destination: Destination) -> Destination:
        if destination.is_buffer or destination.name not in children:
            return destination
        for view, outer in children[destination.name].items():
            if destination.index and (index := _relative(destination.index, outer)) is not None:
                # A view that is cut again needs the index, even if the tensor fills it.
                is_whole = index == tuple(map(range, shape_at(outer))) and view not in children
                sharding, index = (
                    sharding_at(destination.sharding, outer),
                    () if is_whole else index,
                )
                inner = dataclasses.replace(destination, name=view, index=index, sharding=sharding)
                return innermost(weight, inner)
        if not strict:
            return destination
        raise MigrationError(
            f"per_layer cuts {destination.name!r} into pieces that split torch's {weight!r}, so "
            "its state cannot be converted. Leave out the optimizer to move only the weights."
        )

    return {
        name: tuple(innermost(name, destination) for destination in own)
        for name, own in destinations.items()
    }


def _relative(index: Index, outer: Index) -> Index | None:
    """Returns `index` relative to the view at `outer`, or None if it is not inside that view."""
    inner: list[int | range] = []
    for own, at in zip(index, outer, strict=True):
        if isinstance(at, int):
            if own != at:
                return None
        elif isinstance(own, int) and own in at:
            inner.append(own - at.start)
        elif isinstance(own, range) and at.start <= own.start and own.stop <= at.stop:
            inner.append(range(own.start - at.start, own.stop - at.start))
        else:
            return None
    return tuple(inner)


def _traits(run: TorchRun) -> dict[Weight, Hashable]:
    """Returns a key for each trained weight.

    Weights with equal keys can be updated as one tensor.
    """
    # A norm of order 0 counts the tensors, and a mask that is not a glob may read their shapes.
    masks = [group.arguments.get("mask") for group in run.recipe.groups] if run.recipe else []
    apart = 0 in (run.settings.get("norm_type"), run.recipe and run.recipe.norm_type)
    apart |= not all(isinstance(mask, str | tuple | None) for mask in masks)
    # Adaptive clipping finds its units by torch's axes.
    apart |= bool(run.settings.get("adaptive_clip") or (run.recipe and run.recipe.adaptive_clip))

    def is_plain(group: TorchGroup) -> bool:
        return not apart and is_elementwise(group.entry.build(group.arguments))

    def number(weight: Weight, value: Any) -> Any:
        is_full_size = is_tensor(value) and value.shape == weight.shape and weight.shape
        return None if is_full_size or (is_tensor(value) and value.size > 1) else plain(value)

    return {
        weight: (
            group.label,
            weight in run.masters,
            weight in run.slow,
            weight in run.average,
            frozenset((slot, number(weight, value)) for slot, value in slots.items()),
        )
        if can_share
        else weight
        for group in run.groups
        for can_share in [is_plain(group)]
        for weight, slots in group.slots.items()
    }


def _cuts_of(
    members: Sequence[Member], traits: Mapping[Weight, Hashable]
) -> list[tuple[int, tuple[int, ...] | None]]:
    """Returns the axis and sizes of each cut that a leaf needs: layers, experts, then siblings."""
    indices = [destination.index for _, destination in members]
    needs_all = any(traits.get(weight) is weight for weight, _ in members)

    def differs_along(axis: int) -> bool:
        lines = collections.defaultdict(set)
        for (weight, _), index in zip(members, indices, strict=True):
            lines[index[:axis], index[axis + 1 :]].add(traits.get(weight))
        return any(len(line) > 1 for line in lines.values())

    numbers = [destination.numbers for _, destination in members]
    columns = dict(enumerate(zip(*indices, strict=True)))
    stacks = [axis for axis, column in columns.items() if isinstance(column[0], int)]
    order = list(zip(*numbers, strict=True))
    stacks.sort(key=lambda axis: order.index(columns[axis]))
    joins = [axis for axis, column in columns.items() if axis not in stacks and len({*column}) > 1]
    cuts: list[tuple[int, tuple[int, ...] | None]] = []
    gone: list[int] = []
    for axis in (axis for axis in (*stacks, *joins) if needs_all or differs_along(axis)):
        sizes = None
        if axis in joins:
            sizes = tuple(map(len, sorted(set(columns[axis]), key=lambda span: span.start)))
        cuts.append((axis - sum(earlier < axis for earlier in gone), sizes))
        gone.append(axis)
    return cuts


def _notes(destinations: Mapping[str, Destination], views: Mapping[str, Index]) -> list[Note]:
    notes = [
        Note(
            "The optimizer sees the tensors in these leaves separately. Either its rule works on "
            "whole tensors, or the tensors differ in their group, in their count or in whether "
            f"they are frozen. Their slots have names such as {list(views)[-1]!r}: "
            f"{listing(destinations)}."
        )
    ]

    def is_spread(destination: Destination) -> bool:
        spec = (
            destination.sharding.spec if isinstance(destination.sharding, jax.NamedSharding) else ()
        )
        return any(
            n and isinstance(at, int) for n, at in zip(spec, destination.index, strict=False)
        )

    if spread := [name for name, destination in destinations.items() if is_spread(destination)]:
        notes.append(
            Note(
                "These are sharded along the axis of their layers or experts. The slots of a "
                "single tensor do not have that axis, so they take more memory on each device: "
                f"{listing(spread)}.",
                "To avoid that, shard another axis.",
            )
        )
    return notes
