"""Describes one torch optimizer class, and converts its state in both directions."""

import dataclasses
import functools
import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from bridges.description.notes import Question
from bridges.description.runs import SavedOptimizer, Settings, Slots
from bridges.description.tensors import Shape, Tensor, plain
from bridges.description.weights import Weight
from bridges.references import reference
from bridges.sources.rule_slots import rule_slots
from bridges.sources.slot_forms import Count, largest_shape, shaped_like
from jaxoptim.core import compat
from jaxoptim.core.errors import MigrationError, listing
from jaxoptim.core.registry import Entry

_JAXOPTIM_ONLY = ("mask", "layout", "initial_lr")
"""Arguments of a factory that are not settings of a torch group."""


@dataclasses.dataclass(frozen=True, eq=False)
class TorchOptimizer:
    """The record of one torch class.

    The defaults suit a class that has the same arguments and slots as its rule.

    Attributes:
        entry: The rule's entry in the registry.
        slots: The keys that a parameter's state may have. The default is the rule's slots.
        counts: The ways in which its releases store their count.
        packages: The packages that define a class with the entry's name.
        marks: Settings that identify a class with that name as this one, in any package.
        stores: Settings that it saves but that are not arguments.
        optional: Arguments and settings that may be missing from a saved group.
        since: The first torch release that supports an (argument, value), if not all do.
        unsaved: Arguments that are in no group. `read_outside` reads them from the object.
        slot_names: The class's key for each slot that has a different name in the rule.
        stored_as: The group's key for each argument that is stored under a different name.
        scratch: Keys of its state that each step recomputes, with their initial values.
        continues: Optimizers that are special cases of this one, so it can continue their runs.
        needs_loss: Whether a step evaluates the loss.
        sparse: Whether it accepts only sparse gradients.
        bound: The largest error that a parity check in float64 allows.
        original_bound: The bound for the original package, if that is less precise.
        parity_settings: The arguments with which `jaxoptim parity` checks it.
    """

    entry: Entry
    slots: Collection[str] | None = None
    counts: Count = ~Count(0)
    _: dataclasses.KW_ONLY
    packages: Sequence[str] = ()
    marks: Collection[str] | None = None
    stores: Collection[str] = ()
    optional: Collection[str] = ()
    since: Mapping[tuple[str, Any], str] = dataclasses.field(default_factory=dict)
    unsaved: Collection[str] = ()
    slot_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    stored_as: Mapping[str, str] = dataclasses.field(default_factory=dict)
    scratch: Slots = dataclasses.field(default_factory=dict)
    continues: Collection[Entry] = ()
    needs_loss: bool = False
    sparse: bool = False
    bound: float = 1e-9
    original_bound: float | None = None
    parity_settings: Settings = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.entry.source}.{self.entry.name}"

    @property
    def names(self) -> Sequence[tuple[str, str]]:
        """Each (source, class name) that refers to this record."""
        return [(self.entry.source, self.entry.name)]

    @property
    def torch_class(self) -> Any:
        return reference(self.entry.source, self.entry.name)

    @property
    def is_installed(self) -> bool:
        """Whether the class can be imported. Older releases of torch do not have all classes."""
        try:
            return bool(self.torch_class)
        except MigrationError:
            return False

    def too_new(self, arguments: Settings) -> str | None:
        """Describes a setting that the installed torch would ignore or refuse, if there is one."""
        for (key, value), release in self.since.items():
            if arguments.get(key) == value and not compat.is_at_least("torch", release):
                return f"{key}={value!r}, for which {self} needs torch {release}"
        return None

    @functools.cached_property
    def arguments(self) -> set[str]:
        """The arguments that the class and its rule share."""
        return {*self.entry.spelling, *self.entry.fixed} - set(_JAXOPTIM_ONLY)

    @functools.cached_property
    def settings(self) -> set[str]:
        """Every key that some release of the class puts in a group."""
        return {*self.arguments, *self.stores, *self.optional}

    # Recognising the class

    def can_read(self, saved: SavedOptimizer) -> bool:
        """Whether the class can read this state: no setting is missing, and no slot is unknown."""
        required = self.settings - {*self.optional, *self.unsaved, *self.entry.fixed}
        for group, states in zip(saved.groups, saved.states, strict=True):
            if not required <= set(group):
                return False
            allowed = {"step", *self.scratch, *self._slots(group)}
            for state in filter(None, states):
                kept = {key for key, value in state.items() if value is not None}
                if not kept <= allowed or Count.of(state) not in self.counts:
                    return False
        return True

    def could_have_saved(self, saved: SavedOptimizer) -> bool:
        """Whether some release writes these settings with these values. Assumes `can_read`."""
        return True

    def is_recognisable(self, saved: SavedOptimizer) -> bool:
        """Whether this class may be inferred for the state although nothing names the class."""
        return True

    def is_unmistakable(self, saved: SavedOptimizer) -> bool:
        """Whether the settings identify the class so well that any other key is the loop's."""
        if "foreach" not in saved.groups[0] or not self.is_installed:
            return False
        return "foreach" in inspect.signature(self.torch_class).parameters

    def computes_same(self, other: "TorchOptimizer", saved: SavedOptimizer) -> bool:
        """Whether both classes would continue from this state with the same results."""
        return self.entry is other.entry

    def for_object(self, optimizer: Any) -> "TorchOptimizer":
        """Returns the record for a live optimizer, if one of its attributes selects the rule."""
        return self

    # From torch

    def as_current(self, group: Settings) -> Settings:
        """Converts a saved group to the form that the class's current release uses."""
        return group

    def read_arguments(self, group: Settings) -> dict[str, Any]:
        """Returns a group's arguments as plain numbers, without keys of schedulers and loops."""
        keys = [*self.entry.spelling, *self.entry.fixed]
        stored = {key: self.stored_as.get(key, key) for key in keys if key in self.arguments}
        found = {key: plain(group[at]) for key, at in stored.items() if at in group}
        # Keep a fixed argument that has another value, so that the factory refuses it by name.
        fixed = self.entry.fixed
        return {
            key: value for key, value in found.items() if key not in fixed or value != fixed[key]
        }

    def reads_rate(self, groups: Sequence[Settings]) -> bool:
        """Whether a step reads the rate of any of these groups. If not, no scheduler matters."""
        return True

    def read_outside(self, optimizer: Any) -> dict[str, Any]:
        """Returns the arguments that a live optimizer keeps outside its groups."""
        return {}

    def implied_arguments(self, group: Settings, states: Sequence[Slots], dtype: Any) -> Settings:
        """Returns the arguments that the class derives from its state or the parameters' dtype."""
        return {}

    def agrees_with_none(self, key: str, value: Any, arguments: Settings) -> bool:
        """Whether a saved value agrees with a recipe whose `arguments` have None for this key."""
        return True

    def trained_values(self, group: Settings, tensor: Tensor, state: Slots) -> Tensor:
        """Returns the values from which training continues, given the model's values."""
        return tensor

    def keeps_state(self, group: Settings) -> bool:
        """Whether each parameter of this group gets slots once it has had a gradient."""
        return bool(self._slots(group))

    def shape_of(self, state: Slots) -> Shape | None:
        """Returns the shape of the parameter that has this state, if the state shows it."""
        return largest_shape(state)

    def shape_among(self, state: Slots, shapes: Collection[Shape]) -> Shape | None:
        """Like `shape_of`, but chooses among `shapes` if the state shows only some axes."""
        return self.shape_of(state)

    def count(self, group: Settings, state: Slots) -> int | None:
        """Returns the number of updates that a parameter has had, if the class stores it."""
        kept = group if "step" not in state and Count.IN_GROUP in self.counts else state
        return int(plain(kept["step"])) if "step" in kept else None

    def assumed_count(self, group: Settings, state: Slots, updates: int) -> int:
        """Returns the count to use if the class stores none. The run has made `updates`."""
        if not updates and (counts := [key for key, value in state.items() if type(value) is int]):
            raise Question(
                f"{self.entry.name} seems to count its updates in {listing(counts)}, but the "
                "bridge reads only 'step'.",
                "Rename that key, or pass the number of updates so far as {step}.",
            )
        return max(updates, 1 if state else 0)

    def renamed(self, state: Slots) -> dict[str, Any]:
        """Returns the entries of `state` that the rule also has, with its names and shapes."""
        ours = {theirs: slot for slot, theirs in self.slot_names.items()}
        kept = (key for key in state if state[key] is not None and key not in self.scratch)
        found = {ours.get(key, key): state[key] for key in kept}
        return found | {"step": int(plain(found["step"]))} if "step" in found else found

    def read_state(
        self, group: Settings, states: Mapping[Weight, Slots], updates: int
    ) -> tuple[dict[Weight, Slots], Slots]:
        """Converts a group's state. Returns the slots of each weight, and the shared slots."""
        found: dict[Weight, Slots] = {weight: {} for weight in states}
        for weight, state in states.items():
            if (slots := self.renamed(state)) or not self.keeps_state(group):
                count = self.count(group, state)
                step = self.assumed_count(group, state, updates) if count is None else count
                found[weight] = slots | {"step": step}
        return found, {}

    # To torch

    def construct(self, params: Any, group: Settings) -> torch.optim.Optimizer:
        """Builds the optimizer on `params`, with the settings of a group."""
        kind = self.torch_class
        taken = inspect.signature(kind).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in taken.values())
        keys = {*taken, *(self.arguments if takes_any else ())} - {"params"}
        try:
            return kind(params, **{key: value for key, value in group.items() if key in keys})
        except (TypeError, ValueError) as error:
            raise MigrationError(
                f"{kind.__module__}.{kind.__qualname__} cannot be built from the settings of its "
                f"groups: {error}. Make the class store each of its arguments in its groups, "
                "under the argument's name."
            ) from error

    def for_torch_class(
        self, group: Settings, states: Mapping[Weight, Slots]
    ) -> Mapping[Weight, Slots]:
        """Converts a group's saved states to the form that `torch_class` can load."""
        return states

    def prepare(self, optimizer: Any) -> None:
        """Makes a new optimizer ready for its first step."""

    def group_arguments(self, arguments: Settings, group: Settings) -> Settings:
        """Converts a recipe's arguments to the form that a live group has."""
        return arguments

    def write_state(
        self, group: Settings, slots: Mapping[torch.Tensor, Slots], shared: Slots
    ) -> dict[torch.Tensor, dict[str, Any]]:
        """The inverse of `read_state`, for the trained parameters of a live group."""
        return {param: self.write_slots(group, param, own) for param, own in slots.items()}

    def write_slots(self, group: Settings, param: torch.Tensor, slots: Slots) -> dict[str, Any]:
        """Returns one parameter's torch state, from the rule's slots in torch's layout."""
        values = {**self.scratch, **{self.slot_names.get(key, key): slots[key] for key in slots}}
        blank = self.blank_state(group, param, stepped=bool(slots["step"]))
        if odd := [key for key in blank if blank[key] is not None and key not in values]:
            raise MigrationError(
                f"{self.entry.name} keeps {listing(odd)} in torch, but its rule has only "
                f"{listing(slots)}. Add slots with these names to the rule."
            )
        return {key: shaped_like(values.get(key), like, param) for key, like in blank.items()}

    def blank_state(self, group: Settings, param: torch.Tensor, stepped: bool) -> Slots:
        """Returns a state with the keys, shapes and types that the class uses for `param`."""
        optimizer = self._specimen(group, param, stepped)
        return optimizer.state.get(optimizer.param_groups[0]["params"][0], {})

    def group_state(self, group: Settings, slots: Sequence[Slots]) -> Settings:
        """Returns the state that the class keeps in a live group, from its parameters' slots."""
        if Count.IN_GROUP not in self.counts:
            return {}
        count = max(own.get("step", 0) for own in slots)
        smallest = min(group["params"], key=torch.numel)
        if "step" in group or "step" in self._specimen(group, smallest, count > 0).param_groups[0]:
            return {"step": count}
        return {}

    def _specimen(self, group: Settings, param: torch.Tensor, stepped: bool) -> Any:
        example = torch.nn.Parameter(torch.ones_like(param))
        optimizer = self.construct([example], group)
        if stepped:
            example.grad = torch.ones_like(param)
            self.prepare(optimizer)
            optimizer.step()
        return optimizer

    def _slots(self, group: Settings) -> Collection[str]:
        if self.slots is not None:
            return self.slots
        slots = rule_slots(self.entry, self.read_arguments(group))
        return {self.slot_names.get(slot, slot) for slot in slots}
