"""A torch run as plain data. A `SavedRun` may be incomplete, and a `TorchRun` is complete."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from bridges.description.notes import Note
from bridges.description.tensors import Tensor
from bridges.description.weights import Weight
from jaxoptim.core.registry import Entry
from jaxoptim.recipe.recipe import Recipe
from jaxoptim.transforms.averaging import Average
from jaxoptim.transforms.lookahead import Lookahead
from jaxoptim.transforms.loss_scale import LossScale
from jaxoptim.transforms.plateau import Plateau

Settings: TypeAlias = Mapping[str, Any]
"""The hyper-parameters of one parameter group."""
Slots: TypeAlias = Mapping[str, Any]
"""The state that an optimizer keeps for one parameter."""


class Scaling(NamedTuple):
    """A loss scale's settings, its current value, and the finite steps since it last changed."""

    settings: LossScale
    scale: float
    clean_steps: int


@dataclasses.dataclass(frozen=True)
class SavedOptimizer:
    """An optimizer, as read from a file or a live object.

    Attributes:
        key: Its key in the checkpoint.
        groups: The settings of each group. A format that saves no settings has one empty group.
        states: For each group, the slots of each parameter.
        names: For each group, the names of its parameters, if they are known.
        class_path: The module and name of its class, if the whole object was pickled.
        unknown: The saved entries that no known optimizer or wrapper writes.
        split: A function for slots that are not stored per parameter. It takes the unassigned
            parameters by name, an iterator over the user's names or None, and the notes. It returns
            this optimizer with slots and names per parameter.
        outside: The arguments that the class keeps outside its groups, if they are known.
        schedulers: Its live schedulers.
        lookahead: The settings of a lookahead that wraps it.
        slow: The lookahead's slow weights by name, if they are available.
        masters: Float32 copies of the weights, by name.
        scaling: The optimizer's own loss scale.
        calls: The number of updates that a wrapper has counted, including skipped ones.
        is_flat: Whether it updated flat shards of many parameters and never saw their shapes.
        is_recent: Whether its files show that torch 2.1 or later wrote them.
    """

    key: str
    groups: Sequence[Settings]
    states: Sequence[Sequence[Slots]]
    names: Sequence[Sequence[str]] | None = None
    class_path: str | None = None
    unknown: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    split: "Callable[..., SavedOptimizer] | None" = None
    outside: Settings | None = None
    schedulers: Sequence[Any] = ()
    lookahead: Lookahead | None = None
    slow: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)
    masters: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)
    scaling: Scaling | None = None
    calls: int | None = None
    is_flat: bool = False
    is_recent: bool = False

    @property
    def has_settings(self) -> bool:
        return any(self.groups)

    @property
    def all_states(self) -> list[Slots]:
        return list(itertools.chain.from_iterable(self.states))


@dataclasses.dataclass(frozen=True)
class Loop:
    """What is known about the training loop. Most formats record little or nothing.

    Attributes:
        origin: Where these facts come from, for messages.
        step: The key and the value of an update count that the loop saved.
        counts_skipped: Whether that count is known to be exact and to include skipped updates.
        holds_schedules: Whether the loop skips the scheduler's step when it skips an update.
        epoch: The epoch number that the loop saved.
        epoch_length: The number of updates in an epoch, if the scheduler may step once per epoch.
        speeds: The possible numbers of scheduler steps after each update.
        batches: The number of batches so far, if it is known.
        arguments: The loop's values for arguments of `load`, such as `max_norm`.
        unsaved: A note for each such argument that the loop uses but did not save. The note is
            shown unless the user passes the argument.
        optimizer: The name of the optimizer's class.
        schedule: The name and arguments of a scheduler whose function was not saved.
        rate_setting: A saved setting which suggests that the loop sets the learning rate by hand.
        epochs_done: The number of finished epochs, if it is known that one has just ended.
        build_scheduler: Builds the scheduler from an optimizer and the length of an epoch. It is
            for a loop that saves only the scheduler's settings, and saves before it steps the
            scheduler.
    """

    origin: str = "the loop's settings"
    step: tuple[str, int] | None = None
    counts_skipped: bool = False
    holds_schedules: bool = False
    epoch: int | None = None
    epoch_length: int | None = None
    speeds: Sequence[int] = (1,)
    batches: int | None = None
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    unsaved: Mapping[str, Note] = dataclasses.field(default_factory=dict)
    optimizer: str | None = None
    schedule: Mapping[str, Any] | None = None
    rate_setting: str | None = None
    epochs_done: int | None = None
    build_scheduler: Callable[[Any, int], Any] | None = None


@dataclasses.dataclass(frozen=True)
class SavedWeights:
    """The tensors of a model's state dict.

    Attributes:
        tensors: The tensors by name. A tied tensor is the same object under each of its names.
        ordered: Whether they are in the model's order.
        loses_ties: Whether the format stores a separate copy of a tied tensor for each name.
        homes: The state dict that each name comes from. The order of the state dicts is unknown.
        choices: The keys that `weights=` may name.
        build_model: Takes the notes, and returns the model without its values, or None.
        model_origin: What that model is built from, for messages.
        decay_rules: Takes the parameters, and yields each set of names that the loop may have put
            in a second group without weight decay.
        on_base: Set if the tensors are only adapters. It takes the weights of the base model, and
            returns the weights of the whole model.
        factors: The factor on the output of each low-rank adapter, by its second matrix.
    """

    tensors: Mapping[str, Tensor]
    ordered: bool = True
    loses_ties: bool = False
    homes: Mapping[str, Hashable] = dataclasses.field(default_factory=dict)
    choices: Sequence[str] = ()
    build_model: Callable[[list[Note]], Any] = lambda notes: None
    model_origin: str = ""
    decay_rules: Callable[[Sequence[Weight]], Iterable[set[str]]] = lambda weights: ()
    on_base: Callable[[Sequence[Weight]], list[Weight]] | None = None
    factors: Mapping[Tensor, float] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class SavedAverage:
    """A running average of the weights.

    Attributes:
        origin: Where it comes from, for messages.
        tensors: The averaged weights, by name.
        samples: How many samples it holds, if that was counted.
        settings: How it is updated, if that is known.
    """

    origin: str
    tensors: Mapping[str, Tensor]
    samples: int | None = None
    settings: Average | None = None


@dataclasses.dataclass(frozen=True)
class SavedRun:
    """The contents of a checkpoint or of live objects.

    Attributes:
        format: The name of the format.
        weights: The tensors in the files, or the full description of a live model's weights.
        optimizers: The optimizers.
        schedulers: The state dicts of the schedulers, by key.
        scaling: The state of a `GradScaler`.
        loop: What is known about the training loop.
        notes: Notes on what was read and what was not.
        kinds: The optimizers' records in `bridges.sources`, if their classes are known.
        average: The average of the weights.
    """

    format: str
    weights: SavedWeights | Sequence[Weight]
    optimizers: Sequence[SavedOptimizer]
    schedulers: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    scaling: Scaling | None = None
    loop: Loop = Loop()
    notes: Sequence[Note] = ()
    kinds: Sequence[Any] | None = None
    average: SavedAverage | None = None


@dataclasses.dataclass(frozen=True)
class Progress:
    """How far a run has advanced.

    Attributes:
        updates: The number of updates so far.
        step: The step of the schedules. It equals `updates`, unless they count micro-batches.
        every: The number of steps between two scheduler steps.
        speed: The number of scheduler steps in one step.
    """

    updates: int
    step: int
    every: int = 1
    speed: int = 1

    def scheduler_steps(self, step: int) -> int:
        """Returns how often the scheduler has stepped when the run is at `step`."""
        return step // self.every * self.speed


@dataclasses.dataclass(frozen=True)
class TorchGroup:
    """A torch parameter group, in jaxoptim's terms.

    Attributes:
        label: Its name as a tower.
        entry: Its optimizer.
        arguments: That optimizer's arguments, with a schedule for each one that will change.
        slots: For each weight that it trains, the slots under jaxoptim's names. A list of tensors
            fills the first axis of its slot.
        shared: The slots that belong to all of those weights together.
        plateau: The settings of its `ReduceLROnPlateau`.
        patience: The state of that scheduler.
        lookahead: The settings of a lookahead around it.
        calls: The number of updates that its wrapper has counted.
    """

    label: str
    entry: Entry
    arguments: Settings
    slots: Mapping[Weight, Slots]
    shared: Slots
    plateau: Plateau | None
    patience: Mapping[str, Any]
    lookahead: Lookahead | None
    calls: int | None


@dataclasses.dataclass(frozen=True)
class TorchRun:
    """A run in which everything is determined.

    Attributes:
        weights: The parameters and buffers.
        groups: The groups that train something. All other parameters are frozen.
        masters: Float32 copies of half-precision weights.
        slow: The slow weights of a lookahead.
        scaling: The loss scale.
        progress: How far the run has advanced.
        settings: The fields of its `Recipe` other than the groups.
        recipe: The user's own recipe, which must agree with the groups.
        has_settings: Whether the groups' arguments come from the checkpoint, not from the recipe.
        notes: What was read, inferred and assumed.
        average: The running average of each weight, if the run continues one.
        samples: The number of samples in that average.
    """

    weights: Sequence[Weight]
    groups: Sequence[TorchGroup]
    masters: Mapping[Weight, Tensor]
    slow: Mapping[Weight, Tensor]
    scaling: Scaling | None
    progress: Progress
    settings: Mapping[str, Any]
    recipe: Recipe | None
    has_settings: bool
    notes: Sequence[Note]
    average: Mapping[Weight, Tensor] = dataclasses.field(default_factory=dict)
    samples: int = 0
