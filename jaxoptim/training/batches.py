"""The batches of a run, epoch after epoch, from any point."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from jaxoptim.core.errors import ConfigError

Batches: TypeAlias = Iterable[Any] | Callable[[int], Iterable[Any]]


class Position(NamedTuple):
    """The epoch, from 0, and the batches used since it began. These may run into later epochs."""

    epoch: int
    batches: int


class Turn(NamedTuple):
    """A batch, its epoch, and where the run stands after it."""

    batch: Any
    epoch: int
    position: Position
    ends_epoch: bool
    ends_run: bool


def check_batches(batches: Batches, epochs: int | None) -> None:
    """Raises unless `batches` can give that many epochs."""
    if not (callable(batches) or isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        raise ConfigError(f"batches is {batches!r:.60}. Pass a list, a loader or a function.")
    if isinstance(batches, Iterator) and (epochs or 1) > 1:
        raise ConfigError(
            f"An iterator is used up after one of the {epochs} epochs. Pass a list, or a function "
            "from the epoch's number to its batches."
        )


def total_batches(batches: Batches, epochs: int) -> int | None:
    """The length of the run, if it can be known beforehand."""
    return epochs * operator.length_hint(batches) or None


def turns(
    batches: Batches, start: Position, epochs: int | None, most: int | None
) -> Iterator[Turn]:
    """The turns after `start`, until `epochs` are over or `most` have been taken."""
    stream = itertools.islice(_stream(batches, start, epochs), most)
    current = next(stream, None)
    while current is not None:
        following = next(stream, None)  # Only a look ahead tells that a batch is the last.
        batch, position = current
        ends_epoch = following is None or following[1].epoch != position.epoch
        if following is not None and ends_epoch:  # So that a resumed run need not replay it.
            position = Position(position.epoch + 1, 0)
        yield Turn(batch, current[1].epoch, position, ends_epoch, following is None)
        current = following


def _stream(
    batches: Batches, start: Position, epochs: int | None
) -> Iterator[tuple[Any, Position]]:
    skip = start.batches
    for epoch in itertools.count(start.epoch) if epochs is None else range(start.epoch, epochs):
        source: Any = batches(epoch) if callable(batches) else batches
        if isinstance(source, Sequence) and 0 < len(source) <= skip:
            skip -= len(source)
            continue
        used = 0
        for used, batch in enumerate(source, start=1):
            if used > skip:
                yield batch, Position(epoch, used)
        if not used:
            raise ConfigError(
                f"Epoch {epoch} has no batches. If they come from an iterator, it is used up: "
                "pass a list, or a function from the epoch's number to its batches."
            )
        skip = max(skip - used, 0)
