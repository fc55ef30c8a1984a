"""Iterates over the batches of a run, epoch after epoch, starting at any position."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from jaxoptim.core.errors import ConfigError
from jaxoptim.recipe.loop import Loop
from jaxoptim.training.task_order import ScheduledEpoch

_Loader: TypeAlias = Iterable[Any] | Callable[[int], Iterable[Any]]
Batches: TypeAlias = _Loader | Mapping[str, _Loader]


class Position(NamedTuple):
    """An epoch, from 0, and the steps taken since it began. They may extend into later epochs."""

    epoch: int
    batches: int


class StepInput(NamedTuple):
    """The batches of one step, and the position of that step in the run."""

    batches: list[Any]
    epoch: int
    number: int  # Within the epoch, from 1.
    epoch_length: int  # 0 if it is unknown.
    ends_epoch: bool = False  # The run's last step ends its epoch too.
    ends_run: bool = False

    @property
    def position(self) -> Position:
        """Where a run resumes after this step. A finished epoch is not fetched again."""
        is_over = self.ends_epoch and not self.ends_run
        return Position(self.epoch + 1, 0) if is_over else Position(self.epoch, self.number)

    @property
    def epochs_done(self) -> float:
        """The epochs done after this step, with a fraction if the epoch's length is known."""
        if self.epoch_length and (self.ends_run or not self.ends_epoch):
            return self.epoch + self.number / self.epoch_length
        return self.epoch + 1 if self.ends_epoch else self.epoch


def check_batches(batches: Batches, epochs: int | None) -> None:
    """Raises unless `batches` can provide that many epochs."""
    if not (callable(batches) or isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        raise ConfigError(
            f"batches is {batches!r:.60}. Pass a list, a loader, a function, or a mapping from "
            "names to these."
        )
    if isinstance(batches, Iterator) and (epochs or 1) > 1:
        raise ConfigError(
            f"An iterator is used up after one of the {epochs} epochs. Pass a list, or a function "
            "from the epoch's number to its batches."
        )


def total_batches(batches: Batches, loop: Loop, epochs: int) -> int | None:
    """The length of the run, if it is known without calling one of the user's functions."""
    if isinstance(batches, Mapping):
        if any(map(callable, batches.values())):
            return None
        return epochs * len(ScheduledEpoch(batches, loop, 0))
    return epochs * operator.length_hint(batches) or None


def step_inputs(
    batches: Batches, loop: Loop, start: Position, epochs: int | None, max_steps: int | None
) -> Iterator[StepInput]:
    """Yields the steps after `start`, until `epochs` are over or `max_steps` steps were yielded."""
    stream = itertools.islice(_stream(batches, loop, start, epochs), max_steps)
    current = next(stream, None)
    while current is not None:
        following = next(stream, None)  # Look ahead, to detect the last batch.
        ends_epoch = following is None or following.epoch != current.epoch
        yield current._replace(ends_epoch=ends_epoch, ends_run=following is None)
        current = following


def _stream(
    batches: Batches, loop: Loop, start: Position, epochs: int | None
) -> Iterator[StepInput]:
    skip = start.batches
    for epoch in itertools.count(start.epoch) if epochs is None else range(start.epoch, epochs):
        source: Any = batches(epoch) if callable(batches) else batches
        if isinstance(source, Sequence) and 0 < len(source) <= skip:
            skip -= len(source)
            continue
        if isinstance(source, Mapping):
            source = ScheduledEpoch(source, loop, epoch)
        used, length = 0, operator.length_hint(source)
        steps = source if isinstance(source, ScheduledEpoch) else ([batch] for batch in source)
        for used, step in enumerate(steps, start=1):
            if used > skip:
                yield StepInput(step, epoch, used, length)
        if not used:
            raise ConfigError(
                f"Epoch {epoch} has no batches. If they come from an iterator, it is used up: "
                "pass a list, or a function from the epoch's number to its batches."
            )
        skip = max(skip - used, 0)
