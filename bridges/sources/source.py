"""The record that describes a source, and the parts that it may have."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from bridges.description.notes import Note
from bridges.description.runs import Loop, SavedOptimizer, Scaling, Slots
from bridges.schedulers import SchedulerFamily
from bridges.sources.torch_optimizer import TorchOptimizer
from jaxoptim.recipe.group import Group
from jaxoptim.recipe.recipe import Recipe
from jaxoptim.transforms.averaging import Average
from jaxoptim.transforms.lookahead import Lookahead


@dataclasses.dataclass(frozen=True)
class Unwrapped:
    """A live optimizer in terms of the model's parameters, with the state of its wrappers.

    Its tensors are the objects' own, or views of them.

    Attributes:
        kind: The record of its class.
        origin: Where the class comes from: "reference", "original", "copy" or "user".
        objects: The optimizer, and then each wrapper around it.
        groups: Its groups, with the model's parameters under "params".
        state: The state of each of those parameters.
        lookahead: The settings of a lookahead.
        slow: That lookahead's slow weight for each parameter.
        masters: The float32 copy of each parameter.
        scaling: A wrapper's own loss scale.
        scaler: A `GradScaler` that a wrapper steps.
        calls: The number of updates that a wrapper has counted.
        loop: What a wrapper knows about the training loop.
    """

    kind: TorchOptimizer
    origin: str
    objects: Sequence[Any]
    groups: Sequence[dict[str, Any]]
    state: Any
    lookahead: Lookahead | None = None
    slow: Mapping[torch.Tensor, torch.Tensor] = dataclasses.field(default_factory=dict)
    masters: Mapping[torch.Tensor, torch.Tensor] = dataclasses.field(default_factory=dict)
    scaling: Scaling | None = None
    scaler: Any = None
    calls: int | None = None
    loop: Loop = dataclasses.field(default_factory=Loop)


class Wrapper:
    """An object that wraps an optimizer. By default, it only forwards each step."""

    def matches(self, optimizer: Any) -> bool:
        raise NotImplementedError

    def inner(self, wrapper: Any) -> Any:
        return wrapper.optimizer

    def unwrap(self, wrapper: Any, parts: Unwrapped) -> Unwrapped:
        """Adds the wrapper's state to `parts`, which describes the inner optimizer."""
        return parts

    def rewrap(self, wrapper: Any, parts: Unwrapped) -> None:
        """The inverse of `unwrap`: writes the changed `parts` back into the wrapper."""

    def complete(
        self,
        saved: SavedOptimizer,
        given: Unwrapped | None,
        recipe: Recipe | None,
        notes: list[Note],
    ) -> SavedOptimizer:
        """If this wrapper saved the optimizer, fills the file's gaps from the user's arguments."""
        return saved

    def can_surround(self, saved: SavedOptimizer) -> bool:
        """False if `surround` would need a package that is not installed."""
        return True

    def surround(self, optimizer: torch.optim.Optimizer, saved: SavedOptimizer) -> Any:
        """Wraps `optimizer`, if this wrapper affects the updates of `saved`."""
        return optimizer

    def inner_group(self, group: Group) -> Group:
        """If the group names this wrapper, returns a group that names the inner optimizer."""
        return group


class StateStructure(NamedTuple):
    """A structure for a saved optimizer that differs from `torch.optim`'s state dict.

    Attributes:
        matches: Takes a dict and its key, and says whether the dict has this structure.
        read: Takes the key, the dict and the reader of plain state dicts. Returns the optimizer.
    """

    matches: Callable[[Mapping[Any, Any], str], bool]
    read: Callable[..., SavedOptimizer]


class LookAlike(NamedTuple):
    """An unsupported class whose files resemble those of a supported one.

    Attributes:
        name: Its name, for messages.
        settings: The keys of its groups.
        slots: The keys of its state. They are given if its files cannot be distinguished from those
            of the supported class. Otherwise any one of `settings` shows that it wrote a file.
        is_likely: Whether the saved values suggest this class. Only old releases of torch save the
            same keys, so a file that a recent torch wrote is then refused.
    """

    name: str
    settings: Collection[str]
    slots: Collection[str] | None = None
    is_likely: Callable[[SavedOptimizer], bool] = lambda saved: False


class Averager(NamedTuple):
    """A live object that keeps an average of a model's weights.

    Attributes:
        holder: The module whose state dict a loop saves.
        module: The copy of the model that has the average as its weights.
        settings: How it is updated, if the object shows that.
        samples: Its own count of samples, if it keeps one.
    """

    holder: torch.nn.Module
    module: torch.nn.Module
    settings: Average | None
    samples: torch.Tensor | None = None


@dataclasses.dataclass(frozen=True)
class Source:
    """Everything that the bridge knows about one source.

    Attributes:
        name: Its name in the registry and in recipes.
        optimizers: Its optimizer classes.
        wrappers: Its objects that wrap an optimizer.
        structures: Its own structures for a saved optimizer.
        look_alikes: Its unsupported classes that look like supported ones.
        unsupported: Its other classes, each with the group or state keys that identify it.
        schedulers: Its scheduler classes.
        bookkeeping: Keys that it adds to any optimizer's groups or state, and that no rule reads.
        scheduler_counts_updates: Whether its loop steps the scheduler from the first update on.
        unwrap_scheduler: Takes one of its scheduler wrappers, and returns the inner scheduler and
            its number of steps per update. Returns None for any other object.
        decode_slots: Takes a parameter's state, and decodes the entries that its classes store in a
            special form. Other entries are not changed.
        averager: Takes one of its objects that average weights, and returns the parts. Returns None
            for any other object.
        saved_names: Takes one of its models, and returns the name under which each tensor is saved.
        adapter_factors: Takes one of its layers, and returns the factor on the output of each
            low-rank adapter, by the `id` of the adapter's second matrix.
    """

    name: str
    optimizers: Sequence[TorchOptimizer] = ()
    wrappers: Sequence[Wrapper] = ()
    structures: Sequence[StateStructure] = ()
    look_alikes: Sequence[LookAlike] = ()
    unsupported: Mapping[str, Collection[str]] = dataclasses.field(default_factory=dict)
    schedulers: SchedulerFamily | None = None
    bookkeeping: Collection[str] = ()
    scheduler_counts_updates: bool = True
    unwrap_scheduler: Callable[[Any], tuple[Any, int] | None] = lambda scheduler: None
    decode_slots: Callable[[Slots], Slots] = lambda state: state
    averager: Callable[[Any], Averager | None] = lambda holder: None
    saved_names: Callable[[torch.nn.Module], Mapping[str, str]] = lambda model: {}
    adapter_factors: Callable[[torch.nn.Module], Mapping[int, float]] = lambda layer: {}


def own_code(step: Any) -> Any:
    """Returns a `step` method without the profiling and bookkeeping that torch wraps around it."""
    step = getattr(step, "__func__", step)
    while hasattr(step, "__wrapped__") and package_of(step) == "torch":
        step = step.__wrapped__
    return step


def package_of(function: Any) -> str:
    """Returns the name of the package that defines a function."""
    # Not `__module__`, which `functools.wraps` copies.
    return getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]


def stepping_classes(kind: type) -> list[type]:
    """Returns a class, and those of its base classes that have the same `step`."""
    step = own_code(getattr(kind, "step", None))
    return [base for base in kind.__mro__ if step and own_code(getattr(base, "step", None)) is step]


def steps_as(optimizer: Any, name: str) -> bool:
    """Whether an object has the `step` of a class with this name."""
    return any(base.__name__ == name for base in stepping_classes(type(optimizer)))
