"""Converts a `TorchRun` to a `Run`: moves the weights, builds a recipe and fills its state."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from bridges.description.notes import Level, Note, as_sentences
from bridges.description.runs import TorchGroup, TorchRun
from bridges.description.tensors import Tensor, plain
from bridges.description.weights import Weight
from bridges.layouts import (
    UNSTACKED,
    Convert,
    Destination,
    Member,
    Rename,
    Stacking,
    fill,
    in_views,
    move_weights,
    needed_cuts,
    split_notes,
)
from bridges.readers.saved_values import FLOATS, check_values
from bridges.resolve.recipe import fit_recipe
from bridges.schedulers import remembering
from jaxoptim.core.errors import MigrationError, listing
from jaxoptim.core.globs import escape
from jaxoptim.core.names import Tree, named_leaves, with_leaves
from jaxoptim.core.state import (
    RuleState,
    map_states,
    pooled_like,
    served_names,
    slot_templates,
    unpooled,
    with_slots,
)
from jaxoptim.core.views import leaf_of
from jaxoptim.recipe.group import Group
from jaxoptim.recipe.recipe import Recipe
from jaxoptim.training.run import Run
from jaxoptim.transforms.accumulation import AccumulateState
from jaxoptim.transforms.averaging import AverageState
from jaxoptim.transforms.expansion import compacted_like, expanded
from jaxoptim.transforms.guard import GuardState
from jaxoptim.transforms.lookahead import LookaheadState, SyncState
from jaxoptim.transforms.master_weights import MasterState
from jaxoptim.transforms.plateau import PlateauState
from jaxoptim.transforms.restarts import ResetState

Destinations = Mapping[str, Sequence[Destination]]
Leaves = Mapping[str, Sequence[Member]]

_STATES: Any = (
    *(RuleState, AccumulateState, GuardState, MasterState, PlateauState, ResetState),
    *(AverageState, LookaheadState, SyncState, optax.MultiTransformState),
)


def to_jax(
    source: TorchRun,
    like: Any,
    rename: Rename | None,
    convert: Convert | None,
    stacking: Stacking = UNSTACKED,
) -> tuple[Run, list[Note]]:
    """Returns the run in JAX, and its notes as `Note` objects."""
    notes = list(source.notes)
    moved = move_weights(source.weights, like, rename, convert, notes, stacking)
    params = _with_masters(
        moved.params, source.masters, _members(source.weights, moved.destinations)
    )
    # From here on, a view of a stacked or joined leaf counts as a leaf.
    cuts, views = needed_cuts(_members(source.weights, moved.destinations), source, params, notes)
    destinations = in_views(moved.destinations, views)
    leaves = _members(source.weights, destinations)
    groups = {weight: group for group in source.groups for weight in group.slots}
    owners = {name: groups.get(members[0].weight) for name, members in leaves.items()}
    if source.recipe is None:
        recipe, rate_cuts = _recipe(source, leaves, owners), dict[str, int]()
    else:
        recipe, rate_cuts = fit_recipe(source, owners)
    recipe = dataclasses.replace(recipe, cuts=cuts)
    if (clip := recipe.adaptive_clip) and clip.layout == "auto":
        clip = dataclasses.replace(clip, layout=_layout(list(leaves), leaves))
        recipe = dataclasses.replace(recipe, adaptive_clip=clip)
    tx = recipe.build()
    state = _filled(tx, params, _Filler(source, recipe, leaves, owners, rate_cuts, notes))
    notes += [
        *split_notes(destinations, tx, state, clip),
        *_rounding_notes(source.weights, destinations),
    ]
    step, weight_map = source.progress.step, (moved.origins, moved.parts)
    run = Run(params, moved.buffers, tx, state, step, recipe, as_sentences(notes), *weight_map)
    return run, notes


def _filled(tx: optax.GradientTransformation, params: Tree, filler: "_Filler") -> Any:
    """Returns the state of `tx` with torch's values. A compact state is filled in float32 first."""
    if filler.recipe.compact is None:
        fresh = tx.init(params)
        return pooled_like(fresh, filler.filled(unpooled(fresh), None))
    wide = filler.filled(expanded(unpooled(tx.init(params)), params), None)
    return compacted_like(jax.eval_shape(tx.init, params), wide, params)


def _members(weights: Sequence[Weight], destinations: Destinations) -> Leaves:
    """Returns the weights that each leaf of the params contains."""
    leaves = collections.defaultdict(list)
    for weight in weights:
        for destination in destinations[weight.name]:
            if not destination.is_buffer:
                leaves[destination.name].append(Member(weight, destination))
    return dict(leaves)


def _recipe(source: TorchRun, leaves: Leaves, owners: Mapping[str, TorchGroup | None]) -> Recipe:
    """Builds a recipe with a tower for each group that trains, and one for the frozen weights."""
    towers, names = [], collections.defaultdict(list)
    for name, members in leaves.items():
        for member in members:
            names[member.weight].append(name)
    for group in source.groups:
        if own := list(dict.fromkeys(name for weight in group.slots for name in names[weight])):
            arguments = dict(group.arguments)
            if "layout" in group.entry.spelling:
                arguments["layout"] = _layout(own, leaves)
            named = group.entry.name, arguments, _globs(own, leaves), group.entry.source
            towers.append(Group(group.label, *named, group.plateau, lookahead=group.lookahead))
    if frozen := [name for name, owner in owners.items() if owner is None]:
        towers.append(Group("frozen", None, params=_globs(frozen, leaves)))
    return Recipe(towers or [Group("frozen", None)], **source.settings)


def _layout(names: Sequence[str], leaves: Leaves) -> Any:
    """Returns the `layout=` argument that maps torch's axes to the axes of these leaves."""
    axes = {name: leaves[name][0].destination.axes for name in names}
    return {escape(n): a for n, a in axes.items() if a != tuple(range(len(a)))} or "torch"


def _globs(names: Sequence[str], leaves: Leaves) -> list[str]:
    """Returns globs that match only these names. A leaf's name also matches all its views."""
    shared = {leaf_of(name) for name in leaves.keys() - set(names)}
    return list(dict.fromkeys(escape(n if leaf_of(n) in shared else leaf_of(n)) for n in names))


def _with_masters(params: Tree, masters: Mapping[Weight, Tensor], leaves: Leaves) -> Tree:
    """Returns `params`, with the master's values in each leaf that is float32 or wider."""
    wide = {
        name: fill([(p, masters.get(w, w.tensor)) for w, p in leaves[name]], leaf.shape, leaf.dtype)
        for name, leaf in named_leaves(params).items()
        if leaf.dtype.itemsize >= 4 and any(weight in masters for weight, _ in leaves[name])
    }
    return with_leaves(params, wide) if wide else params


@dataclasses.dataclass(frozen=True)
class _Filler:
    """Fills a recipe's initial state with torch's slots, counts and scales.

    It deletes the arrays that it replaces.

    Attributes:
        leaves: The weights in each leaf, with their destinations. The weights in one leaf have the
            same group, slots and counts.
        owners: The torch group of each leaf, or None if the leaf is frozen.
        cuts: For each leaf, how often the recipe's plateau has reduced its learning rate.
    """

    source: TorchRun
    recipe: Recipe
    leaves: Leaves
    owners: Mapping[str, TorchGroup | None]
    cuts: Mapping[str, int]
    notes: list[Note]

    def filled(self, state: Any, tower: Group | None) -> Any:
        return map_states(lambda node: self._node(node, tower), state, _STATES)

    def _node(self, node: Any, tower: Group | None) -> Any:
        source, accumulation = self.source, self.recipe.accumulation
        updates, step = source.progress.updates, source.progress.step
        calls = updates * (accumulation.every if accumulation else 1)
        match node:
            case _ if isinstance(node, optax.MultiTransformState):
                towers = {group.name: group for group in self.recipe.groups}
                inner = {
                    n: self.filled(each, towers[str(n)]) for n, each in node.inner_states.items()
                }
                return node._replace(inner_states=inner)
            case RuleState():
                assert tower is not None
                return self._rule(_with_numbers(node, count=updates, rate=tower.rate(step)))
            case AccumulateState():
                node = _with_numbers(node, calls=calls)
            case ResetState():
                rate = self.recipe.groups[0].rate(max(step - 1, 0))
                node = _with_numbers(node, calls=calls, rate=rate)
            case GuardState():
                node = _with_numbers(node, calls=updates)
                if tower is None and (scaling := source.scaling):
                    node = _with_numbers(node, scale=scaling.scale, clean_steps=scaling.clean_steps)
            case MasterState():
                node = node._replace(masters=self._copies(node.masters, "master", source.masters))
            case LookaheadState():
                count = next((g.calls for g in self._groups(node) if g.calls is not None), updates)
                node = _with_numbers(node, count=count)
                node = node._replace(slow=self._copies(node.slow, "slow", source.slow))
            case AverageState():
                node = _with_numbers(node, steps=updates, samples=source.samples)
                node = node._replace(average=self._copies(node.average, "average", source.average))
            case SyncState() if served_names(node):
                synced = {
                    n: jnp.array(self.leaves[n][0].weight in source.slow) for n in node.synced
                }
                node = node._replace(synced=synced)
            case PlateauState():
                saved = next((group.patience for group in self._groups(node)), {})
                cuts = max((self.cuts.get(n, 0) for n in served_names(node)), default=0)
                node = _with_numbers(node, calls=calls if tower is None else updates)
                node = node._replace(patience=remembering(node.patience, saved, cuts))
        return node._replace(inner=self.filled(node.inner, tower))

    def _groups(self, node: Any) -> list[TorchGroup]:
        """Returns the torch groups of the leaves that a state belongs to."""
        return [group for name in sorted(served_names(node)) if (group := self.owners[name])]

    def _copies(self, tree: Tree, slot: str, copies: Mapping[Weight, Tensor]) -> Tree:
        """Fills a tree of masters, slow weights or averages with torch's `copies`."""
        moved = {
            name: self._moved(name, slot, lambda weight: {slot: copies[weight]}, template)
            for name, template in named_leaves(tree).items()
            if self.leaves[name][0].weight in copies
        }
        return with_leaves(tree, moved)

    def _moved(
        self, name: str, slot: str, state: Callable[[Weight], Mapping[str, Any]], template: Any
    ) -> jax.Array:
        """Converts a slot of the weights in one leaf to JAX. Deletes `template`."""
        weight, destination = self.leaves[name][0]
        if not destination.index:
            return destination.move_slot(slot, state(weight), template)
        tensors = [(p, p.slot_tensor(slot, state(w), p.shape)) for w, p in self.leaves[name]]
        template.delete()
        return fill(tensors, template.shape, template.dtype)

    def _rule(self, node: RuleState) -> RuleState:
        filled = {name: self._slots(name, slots) for name, slots in slot_templates(node).items()}
        shared = next((group.shared for group in self._groups(node)), {}) if node.shared else {}
        arrays = {key: jnp.asarray(value, node.shared[key].dtype) for key, value in shared.items()}
        return with_slots(node, filled)._replace(shared=node.shared | arrays)

    def _slots(self, name: str, templates: Mapping[str, Any]) -> dict[str, Any]:
        (weight, destination), group = self.leaves[name][0], self.owners[name]
        assert group is not None
        if not (theirs := group.slots[weight]):
            return {}
        if missing := [slot for slot in templates if slot not in theirs and slot != "step"]:
            raise MigrationError(
                f"torch's state for {name!r} lacks {missing}, which the settings of its group "
                f"need. It has {list(theirs)}. Restore the settings that the state was made with. "
                "If you wrote the rule, give its slots the same names as in the torch class."
            )
        if unused := [slot for slot in theirs if slot not in templates]:
            text = f"The slots {unused} of {name!r} were left behind, because no setting uses them."
            self.notes.append(Note(text, level=Level.ASSUMPTION))
        filled, owner = {}, f"The optimizer's state for {weight.name!r}"
        for slot, template in ((slot, templates[slot]) for slot in templates if slot in theirs):
            value = theirs[slot]
            if template is None:
                check_values(theirs, {slot: float}, owner)
                filled[slot] = plain(value)
            elif isinstance(value, list) and template.ndim > len(destination.shape):
                moved = [destination.move(each, template.dtype) for each in value]
                filled[slot] = (
                    template.at[: len(moved)].set(jnp.stack(moved)) if moved else template
                )
            else:
                check_values(theirs, {slot: FLOATS}, owner)
                if value.dtype.kind == "c" and template.dtype.kind != "c":
                    raise MigrationError(f"{owner}: its {slot} is complex, but the weight is not.")
                filled[slot] = self._moved(name, slot, group.slots.__getitem__, template)
        return filled


def _with_numbers(node: Any, **numbers: Any) -> Any:
    """Returns the state with new values for these scalars. They keep their dtypes."""
    return node._replace(**{k: jnp.asarray(v, getattr(node, k).dtype) for k, v in numbers.items()})


def _rounding_notes(weights: Sequence[Weight], destinations: Destinations) -> list[Note]:
    def is_rounded(tensor: Tensor, destination: Destination) -> bool:
        dtype = jnp.dtype(jax.dtypes.canonicalize_dtype(destination.dtype or tensor.dtype))
        return tensor.is_inexact and dtype.itemsize < tensor.dtype.itemsize

    names = [w.name for w in weights if any(is_rounded(w.tensor, p) for p in destinations[w.name])]
    text = "Rounded to a narrower dtype, because the Flax model has it or jax_enable_x64 is off"
    return [Note(f"{text}: {listing(names)}.", level=Level.ASSUMPTION)] if names else []
