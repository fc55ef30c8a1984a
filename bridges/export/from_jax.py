"""Reads a run's arrays and settings by the name of the leaf."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from bridges import sources
from bridges.description.tensors import to_tensor
from bridges.layouts import Destination, join, join_slots
from bridges.resolve.recipe import groups_by_name
from bridges.sources.torch_optimizer import TorchOptimizer
from jaxoptim.core import compat
from jaxoptim.core.errors import MigrationError, listing
from jaxoptim.core.names import named_leaves
from jaxoptim.core.registry import Entry
from jaxoptim.core.state import RuleState, find_states, served_names, slot_templates
from jaxoptim.core.views import as_slices, by_parent, parent_of, views_in
from jaxoptim.recipe.group import Group
from jaxoptim.training.run import Run, storable_recipe
from jaxoptim.transforms.accumulation import AccumulateState
from jaxoptim.transforms.expansion import expanded
from jaxoptim.transforms.guard import GuardState
from jaxoptim.transforms.lookahead import Lookahead, LookaheadState, SyncState
from jaxoptim.transforms.master_weights import MasterState
from jaxoptim.transforms.plateau import Plateau, PlateauState


class RunContents:
    """What `to_torch` reads from a run.

    Attributes:
        recipe: The run's recipe, or None.
        views: The views that the optimizer cuts leaves into. Its state uses their names.
        slow: The slow weights of each parameter that has a lookahead.
        unsynced: The parameters whose slow weights have not started yet.
        scale: The loss scale and the finite steps since it changed, if the loss is scaled.
    """

    def __init__(self, run: Run) -> None:
        self.recipe = storable_recipe(run, stacklevel=5)
        self._params, self._buffers = named_leaves(run.params), named_leaves(run.buffers)
        for leaf in jax.tree.leaves((run.params, run.buffers, run.opt_state)):
            if isinstance(leaf, jax.Array) and leaf.is_deleted():
                raise MigrationError(
                    "This run's arrays were donated to a step. Make an up-to-date one with "
                    "dataclasses.replace(run, params=..., opt_state=..., step=...) or Run.from_nnx."
                )
        # Under nnx.Optimizer each array is in a Variable.
        self._state = state = expanded(_unboxed(run.opt_state), run.params)
        self.views, rules = views_in(state), find_states(state, RuleState)
        self._nodes = {name: node for node in rules for name in node.names}
        self._slots = {
            name: slots | {slot: vector[index].item() for slot, vector in scalars.items()}
            for node in rules
            if node.names
            for scalars in [jax.device_get(node.scalars)]
            for index, (name, slots) in enumerate(slot_templates(node).items())
        }
        self._plateaus = {
            name: node for node in find_states(state, PlateauState) for name in served_names(node)
        }
        self._masters = _merged([node.masters for node in find_states(state, MasterState)])
        lookaheads = find_states(state, LookaheadState)
        self.slow = _merged([node.slow for node in lookaheads])
        synced = _merged([node.synced for node in find_states(state, SyncState)])
        self.unsynced = {name for name in synced if not synced[name]}
        self._counters = self._nodes | {n: node for node in lookaheads for n in served_names(node)}
        self.scale = None
        for guard in find_states(state, GuardState)[:1]:
            if guard.scale != 1 or (run.recipe is not None and run.recipe.loss_scale is not None):
                self.scale = float(guard.scale), int(guard.clean_steps)

    def leaf(self, destination: Destination, *, master: bool = False) -> Any:
        """Returns a weight. With `master`, returns its float32 master if it has one."""
        if master and destination.name in self._masters:
            return self._masters[destination.name]
        return (
            self._buffers[destination.name]
            if destination.is_buffer
            else self._param(destination.name)
        )

    def ndim(self, name: str) -> int:
        return np.ndim(self._param(name))

    def _param(self, name: str) -> Any:
        if name not in self.views:
            return self._params[name]
        return np.asarray(self._param(parent_of(name)))[as_slices(self.views[name])]

    def trains(self, destinations: Sequence[Destination]) -> bool:
        """Whether the run trains the weight that has these destinations."""
        trained = [
            destination.name in self._nodes and not destination.is_buffer
            for destination in destinations
        ]
        if any(trained) and not all(trained):
            raise MigrationError(
                f"{[d.name for d in destinations]} are one tensor in torch, but the run trains "
                "only some of them. Leave out the optimizer to move only the weights."
            )
        return any(trained)

    def scalars(self, destinations: Sequence[Destination]) -> dict[str, Any]:
        """Returns a weight's scalar slots.

        For a split weight, they are of its most updated part.
        """
        own = max(
            (self._slots[destination.name] for destination in destinations),
            key=lambda s: s.get("step", 0),
        )
        return {slot: value for slot, value in own.items() if not hasattr(value, "shape")}

    def slots(self, destinations: Sequence[Destination]) -> dict[str, Any]:
        """Returns a weight's slots, as tensors in torch's layout and as Python numbers."""
        parts = [self._slots[destination.name] for destination in destinations]
        arrays = [{k: v for k, v in part.items() if hasattr(v, "shape")} for part in parts]
        for destination, own in zip(destinations, arrays, strict=True):
            if destination.index and any(
                x.shape != self.leaf(destination).shape for x in own.values()
            ):
                raise MigrationError(
                    f"The run's optimizer treats {destination.name!r} as one tensor, but torch "
                    "holds it as several, so its state cannot be converted. Train it under "
                    "jaxoptim.per_layer, or leave out the optimizer to move only the weights."
                )
        joined = join_slots(destinations, arrays)
        for slot, array in arrays[0].items():
            # This slot holds several arrays of the weight's shape.
            if (
                not destinations[0].index
                and array.ndim
                and array.shape[1:] == destinations[0].shape
            ):
                rows = zip(*(np.asarray(part[slot]) for part in arrays), strict=True)
                joined[slot] = np.stack([join(destinations, row) for row in rows])
        return self.scalars(destinations) | {
            slot: to_tensor(array) for slot, array in joined.items()
        }

    def shared(self, names: Sequence[str]) -> dict[str, Any]:
        """Returns the slots that the leaves of one torch group share."""
        node = self._nodes[names[0]]
        if node.shared and sorted(names) != node.names:
            raise MigrationError(
                f"The run's optimizer works on {listing(node.names)} together. Build the torch "
                "optimizer on exactly those parameters."
            )
        return jax.device_get(node.shared)

    def group(self, name: str) -> Group | None:
        return self._groups.get(name)

    def plateau(self, name: str) -> tuple[Plateau | None, PlateauState | None]:
        """Returns the settings and the state of the plateau that applies to a parameter."""
        group = self.group(name)
        settings = (group.plateau or self.recipe.plateau) if group and self.recipe else None
        return settings, self._plateaus.get(name)

    def check_optimizer(
        self, names: Sequence[str], kind: TorchOptimizer, lookahead: Lookahead | None
    ) -> None:
        """Raises unless the run trains these leaves with this optimizer and lookahead."""
        entry, taken = kind.entry, (kind.entry, *kind.continues)
        rule = _rule_name(entry) if self.recipe is None else None
        for name in names:
            group, (own,) = self.group(name), self._nodes[name].slots
            ours = group and group.lookahead
            if ours not in (None, lookahead) or (name in self.slow) != (lookahead is not None):
                raise MigrationError(
                    f"{name!r} has {ours or ('a' if name in self.slow else 'no')} lookahead in the "
                    f"run, but {lookahead or 'none'} in torch. Make them agree."
                )
            if own != rule if group is None else sources.kind_of_group(group).entry not in taken:
                own = own if group is None else f"{group.source}'s {group.optimizer}"
                raise MigrationError(
                    f"The run trains {name!r} with {own}, but the optimizer here is "
                    f"{entry.source}'s {entry.name}. Pass one of the run's class."
                )

    def updates(self, name: str) -> int:
        """Returns the number of updates, as counted by the outermost stage around a parameter."""
        return int(self._counters[name].count)

    def clock(self, name: str) -> int:
        """Returns the step at which a parameter's schedules will next be read."""
        accumulation = self.recipe and self.recipe.accumulation
        if accumulation and accumulation.schedule_clock == "call":
            return int(find_states(self._state, AccumulateState)[0].calls)
        return int(self._nodes[name].count)

    def check_whole(self) -> None:
        """Raises if the optimizer's state has something that torch cannot store."""
        if foreign := sorted(set(self._params) - served_names(self._state)):
            raise MigrationError(
                f"{listing(foreign)} have none of jaxoptim's optimizers, so their state cannot be "
                "converted to torch. Leave out the optimizer to move only the weights."
            )
        for node in find_states(self._state, AccumulateState):
            if pending := int(np.asarray(node.pending)):
                raise MigrationError(
                    f"The run holds the gradients of {pending} micro-batches, which would be lost. "
                    "Finish the window first, or end it with update(..., flush=True)."
                )

    @functools.cached_property
    def _groups(self) -> dict[str, Group]:
        if self.recipe is None:
            return {}
        cut = by_parent(self.views)
        names = [name for name in (*self._params, *self.views) if name not in cut]
        groups = groups_by_name(self.recipe, names)
        inner = {group.name: sources.inner_group(group) for group in self.recipe.groups}
        return {name: inner[group.name] for name, group in groups.items()}


def _rule_name(entry: Entry) -> str:
    tx = entry.build({} if entry.own_rate else {"lr": 0.1})
    state = jax.eval_shape(tx.init, {"w": np.zeros((1, 1), np.float32)})
    (name,) = find_states(state, RuleState)[0].slots
    return name


def _unboxed(state: Any) -> Any:
    def is_box(node: Any) -> bool:
        return isinstance(node, nnx.Variable)

    return jax.tree.map(lambda x: compat.get_value(x) if is_box(x) else x, state, is_leaf=is_box)


def _merged(trees: list[Any]) -> dict[str, Any]:
    return {name: leaf for tree in trees for name, leaf in named_leaves(tree).items()}
