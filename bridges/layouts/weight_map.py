"""Moves a model's weights to their destinations, and finds those destinations again in a run."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

from bridges.description.notes import Note, Question
from bridges.description.weights import Weight
from bridges.layouts import conversions
from bridges.layouts.conversions import Convert
from bridges.layouts.filling import fill
from bridges.layouts.flax_model import Leaf, Target, read_target, run_target
from bridges.layouts.flax_names import Rename
from bridges.layouts.layers import layer_notes
from bridges.layouts.leaf_mapping import Destination
from bridges.layouts.matching import match
from bridges.layouts.stacking import UNSTACKED, Stacking
from jaxoptim.core.errors import MigrationError, listing
from jaxoptim.core.names import Tree, with_leaves
from jaxoptim.core.views import Index, index_text, parse_index, shape_at
from jaxoptim.training.run import Parts, Run

Destinations = dict[str, tuple[Destination, ...]]

_LEFT_BEHIND = "left behind"


@dataclasses.dataclass(frozen=True)
class MovedWeights:
    """The destinations of each weight by torch name, the filled trees, and a `Run`'s weight map."""

    destinations: Destinations
    params: Tree
    buffers: Tree
    origins: dict[str, tuple[str, str]]
    parts: Parts


def move_weights(
    weights: Sequence[Weight],
    like: Any,
    rename: Rename | None,
    convert: Convert | None,
    notes: list[Note],
    stacking: Stacking = UNSTACKED,
) -> MovedWeights:
    """Moves the weights, one at a time, into the trees of `like`, or into flat dicts."""
    if like is None:
        if rename is not None or convert is not None:
            raise Question("", "{rename} and {convert} map weights onto {like}. Pass that too.")
        if stacking != UNSTACKED:
            raise Question("", "{join} and {layer_axis} describe {like}. Pass that too.")
        destinations: Destinations = {
            weight.name: (_own_destination(weight),) for weight in weights
        }
        return MovedWeights(destinations, *_moved(weights, destinations, {}), {}, {})
    target = read_target(like)
    converted = _converted(convert, weights)
    destinations = _on_leaves(match(weights, target, rename, converted, stacking, notes), target)
    notes += [*target.notes, *layer_notes(weights, destinations, target)]
    if stacked := dict.fromkeys(p.name for own in destinations.values() for p in own if p.numbers):
        text = "These hold torch's numbered layers in rising order"
        notes.append(Note(f"{text}, along axis {stacking.layer_axis}: {listing(stacked)}."))
    params, buffers = _moved(weights, destinations, target.by_name)
    origins = {
        f"torch:{name}": (name, _LEFT_BEHIND) for name in destinations if not destinations[name]
    }
    parts = collections.defaultdict(list)
    for name, destination in (
        (name, destination) for name, own in destinations.items() for destination in own
    ):
        if destination.index:
            parts[destination.name].append(
                (destination.numbers, (name, destination.layout, index_text(destination.index)))
            )
        else:
            origins[destination.name] = name, destination.layout
    in_order = {leaf: tuple(part for _, part in sorted(own)) for leaf, own in parts.items()}
    trees = with_leaves(target.params, params), target.filled_buffers(buffers)
    return MovedWeights(destinations, *trees, origins, in_order)


def find_destinations(
    weights: Sequence[Weight],
    run: Run,
    rename: Rename | None,
    convert: Convert | None,
    notes: list[Note],
    stacking: Stacking = UNSTACKED,
) -> Destinations:
    """Returns each weight's destinations in `run`: the recorded ones, or else matched by name."""
    is_known = bool(run.origins or run.parts)
    hint = "" if is_known else "If the run came from torch, pass continues= to keep its names. "
    target, converted = run_target(run.params, run.buffers, hint), _converted(convert, weights)
    if rename is not None or not is_known:
        return _on_leaves(match(weights, target, rename, converted, stacking, notes), target)
    recorded: dict[str, dict[str, _Record]] = {}
    for leaf, (name, layout) in run.origins.items():
        recorded.setdefault(name, {})[leaf] = _Record(layout)
    for leaf, parts in run.parts.items():
        for (name, _, _), record in zip(parts, _records(parts), strict=True):
            recorded.setdefault(name, {})[leaf] = record
    destinations = {}
    for weight in weights:
        names = [use.name for use in weight.uses if use.name in recorded]
        if not names and not weight.name.endswith("num_batches_tracked"):
            raise Question(
                f"The run has nothing for {weight.name!r}.",
                "Pass the model that it came from, or match the names again with {rename}.",
            )
        records = {leaf: record for name in names for leaf, record in recorded.pop(name).items()}
        conversion = next((converted[name] for name in names if name in converted), None)
        destinations[weight.name] = _recalled(weight, records, conversion, target)
    if rest := [
        name for name, each in recorded.items() if _Record(_LEFT_BEHIND) not in each.values()
    ]:
        raise MigrationError(
            f"The model has no place for {listing(rest)}. Pass the model that the run came from."
        )
    return _on_leaves(destinations, target)


class _Record(NamedTuple):
    """What a run records about a `Destination`."""

    layout: str
    index: Index = ()  # type: ignore[assignment]
    numbers: tuple[int, ...] = ()


def _records(parts: Sequence[tuple[str, str, str]]) -> list[_Record]:
    """Returns the records of one leaf's tensors."""
    indices = [parse_index(index) for _, _, index in parts]
    axes = [axis for axis, at in enumerate(indices[0]) if isinstance(at, int)]
    # The tensors are listed in the order of their numbers, so the outermost number changes last.
    axes.sort(key=lambda axis: -next((n for n, at in enumerate(indices) if at[axis]), len(indices)))
    return [
        _Record(layout, index, tuple(cast(int, index[axis]) for axis in axes))
        for (_, layout, _), index in zip(parts, indices, strict=True)
    ]


def _recalled(
    weight: Weight, records: Mapping[str, _Record], function: Any, target: Target
) -> tuple[Destination, ...]:
    layouts = {leaf: each.layout for leaf, each in records.items() if each.layout != _LEFT_BEHIND}
    if missing := [name for name in layouts if name not in target.by_name]:
        raise MigrationError(f"The run has lost {listing(missing)}, which held {weight.name!r}.")
    shapes = {
        n: shape_at(records[n].index) if records[n].index else target.by_name[n].shape
        for n in layouts
    }
    if "custom" not in layouts.values():
        found = [conversions.built_in(layouts[n], weight.shape, n, shapes[n]) for n in layouts]
    elif callable(function):
        parts = conversions.trace(function, weight.name, weight.shape)
        found = [
            conversions.custom(function, key, parts[key], weight.shape, name, shapes[name])
            for name in layouts
            for key in parts
            if key is None or f".{name}".endswith(f".{key}")
        ]
    else:
        raise Question(
            f"{weight.name!r} was converted to Flax by a function.",
            "Pass the same {convert} to undo it.",
        )
    destinations = tuple(destination for destination in found if destination is not None)
    if len(destinations) != len(layouts):
        raise Question(
            f"{weight.name!r} has shape {weight.shape} in the model, which does not fit the "
            f"run's {shapes}.",
            "Pass the model, and any {convert}, that the run came from.",
        )
    return tuple(
        dataclasses.replace(p, index=records[p.name].index, numbers=records[p.name].numbers)
        for p in destinations
    )


def _converted(convert: Convert | None, weights: Sequence[Weight]) -> dict[str, Any]:
    return conversions.conversions_by_name(convert, [u.name for w in weights for u in w.uses])


def _own_destination(weight: Weight) -> Destination:
    shape, axes = weight.shape, tuple(range(len(weight.shape)))
    return Destination(
        weight.name, "same", shape, shape, lambda x: x, axes, is_buffer=weight.is_buffer
    )


def _on_leaves(destinations: Destinations, target: Target) -> Destinations:
    """Adds to each destination the dtype, sharding and tree of its leaf."""

    def on_leaf(destination: Destination) -> Destination:
        leaf = target.by_name[destination.name]
        return dataclasses.replace(
            destination, dtype=leaf.dtype, sharding=leaf.sharding, is_buffer=leaf.is_buffer
        )

    return {name: tuple(map(on_leaf, each)) for name, each in destinations.items()}


def _moved(
    weights: Sequence[Weight], destinations: Destinations, leaves: Mapping[str, Leaf]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Converts the weights. Returns the params and the buffers, by name."""
    by_leaf = collections.defaultdict(list)
    for weight in weights:
        for destination in destinations[weight.name]:
            by_leaf[destination.is_buffer, destination.name].append((destination, weight.tensor))
    trees: tuple[dict[str, Any], dict[str, Any]] = {}, {}
    for (is_buffer, name), tensors in by_leaf.items():
        destination, tensor = tensors[0]
        trees[is_buffer][name] = (
            fill(tensors, leaves[name].shape, destination.dtype)
            if destination.index
            else destination.move(tensor)
        )
    return trees
