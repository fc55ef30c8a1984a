"""Finds every assignment of a model's parameters to an optimizer's indices.

An assignment fits if the shapes agree, no parameter is used twice, and each group lists its
parameters in the model's order. The search is depth-first:

1. Take the next parameter in the model's order.
2. Assign it to the next free index of some group, or skip it.
3. Backtrack if too few parameters of some shape remain, or if a group can no longer be filled.
"""

import bisect
import collections
import random
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from bridges.description.tensors import Shape

Assignment: TypeAlias = list[list[int]]
"""For each index of each group, the position of its parameter in the model."""

SEARCH_STEPS = 2_000_000
_SKIP = -1


class UndecidedError(Exception):
    """The search has reached its limit."""


class NameSearch:
    """The search for one model and optimizer. An index whose shape is None takes any parameter."""

    def __init__(self, shapes: Sequence[Shape], groups: Sequence[Sequence[Shape | None]]) -> None:
        self._shapes, self._groups = shapes, groups
        self._positions: dict[Shape | None, list[int]] = collections.defaultdict(list)
        for position, shape in enumerate(shapes):
            self._positions[shape].append(position)
        self._positions[None] = list(range(len(shapes)))
        self._latest = [self._pack(group, from_end=True) for group in groups]

    def candidates(self, group: int, index: int) -> list[int]:
        """Returns the parameters that fit an index and leave room for the rest of its group."""
        earliest, latest = self._pack(self._groups[group], from_end=False), self._latest[group]
        if earliest is None or latest is None:
            return []
        positions = self._positions[self._groups[group][index]]
        return [p for p in positions if earliest[index] <= p <= latest[index]]

    def from_the_end(self) -> Assignment:
        """Returns an assignment that is far from the first ones, which differ only at the end."""
        mirror = NameSearch(self._shapes[::-1], [group[::-1] for group in self._groups])
        last = len(self._shapes) - 1
        return [[last - p for p in reversed(group)] for group in next(mirror.assignments())]

    def _pack(self, group: Sequence[Shape | None], *, from_end: bool) -> list[int] | None:
        """Returns the first or last positions that a group could have, ignoring other groups."""
        packed, edge = [], len(self._shapes) if from_end else -1
        for shape in reversed(group) if from_end else group:
            positions = self._positions[shape]
            if from_end:
                index = bisect.bisect_left(positions, edge) - 1
            else:
                index = bisect.bisect_right(positions, edge)
            if not 0 <= index < len(positions):
                return None
            packed.append(edge := positions[index])
        return packed[::-1] if from_end else packed

    def assignments(self) -> Iterator[Assignment]:
        """Yields each assignment that fits."""
        latest = [positions for positions in self._latest if positions is not None]
        partial = _PartialAssignment(self._shapes, self._groups, latest)
        if len(latest) < len(self._groups) or not partial.has_enough():
            return
        dead: set[tuple[int, int]] = set()
        trail: list[tuple[int, int, int]] = []  # The move, its option number, and `found`.
        option = found = 0
        for _ in range(SEARCH_STEPS + 20 * len(self._shapes)):
            finished = partial.position == len(self._shapes)
            if finished:
                found += 1
                yield [list(group) for group in partial.assigned]
            elif (move := partial.option(option)) is not None:
                if partial.make(move) and partial.key not in dead:
                    trail.append((move, option, found))
                    option = 0
                else:
                    partial.undo(move)
                    option += 1
                continue
            if not trail:
                return
            move, option, found_before = trail.pop()
            if found == found_before:
                dead.add(partial.key)
            partial.undo(move)
            option += 1
        raise UndecidedError


class _PartialAssignment:
    """A partial assignment. Each move and each check takes constant time."""

    def __init__(
        self,
        shapes: Sequence[Shape],
        groups: Sequence[Sequence[Shape | None]],
        latest: Sequence[Sequence[int]],
    ) -> None:
        self.position, self.assigned = 0, [list[int]() for _ in groups]
        self._shapes, self._groups, self._latest = shapes, groups, latest
        # For each shape, how many more parameters remain than the indices of that shape need.
        self._spare = collections.Counter(shapes)
        self._spare.subtract(shape for group in groups for shape in group if shape is not None)
        self._skips = len(shapes) - sum(map(len, groups))
        self._due = collections.Counter(position for group in latest for position in group)
        # The groups that wait for each shape. They are negated, so the first is at the list's end.
        self._waiting: dict[Shape | None, list[int]] = collections.defaultdict(list)
        for group in reversed(range(len(groups))):
            self._wait(group)
        draw = random.Random(0).getrandbits
        self._salts, self._hash = [draw(128) for _ in groups], 0

    @property
    def key(self) -> tuple[int, int]:
        """Identifies everything that the rest of the search depends on."""
        return self.position, self._hash

    def has_enough(self) -> bool:
        return self._skips >= 0 and min(self._spare.values(), default=0) >= 0

    def option(self, number: int) -> int | None:
        """Returns a move for the next parameter: a group that waits for its shape, or a skip."""
        for shape in (self._shapes[self.position], None):
            if number < len(waiting := self._waiting[shape]):
                return -waiting[-1 - number]
            number -= len(waiting)
        return _SKIP if number == 0 else None

    def make(self, move: int) -> bool:
        """Assigns the next parameter, and returns whether the rest could still fit."""
        if move != _SKIP:
            self._stop_waiting(move)
        self._book(move, 1)
        if move != _SKIP:
            self.assigned[move].append(self.position)
            self._wait(move)
        spare, overdue = self._spare[self._shapes[self.position]], self._due[self.position]
        self.position += 1
        return spare >= 0 and self._skips >= 0 and not overdue

    def undo(self, move: int) -> None:
        self.position -= 1
        if move != _SKIP:
            self._stop_waiting(move)
            self.assigned[move].pop()
            self._wait(move)
        self._book(move, -1)

    def _book(self, move: int, sign: int) -> None:
        if move == _SKIP:
            self._skips -= sign
        else:
            self._due[self._latest[move][len(self.assigned[move])]] -= sign
            self._hash += sign * self._salts[move]
        if move == _SKIP or self._groups[move][len(self.assigned[move])] is None:
            self._spare[self._shapes[self.position]] -= sign

    def _queue(self, group: int) -> list[int] | None:
        shapes, index = self._groups[group], len(self.assigned[group])
        return self._waiting[shapes[index]] if index < len(shapes) else None

    def _wait(self, group: int) -> None:
        if (queue := self._queue(group)) is not None:
            bisect.insort(queue, -group)

    def _stop_waiting(self, group: int) -> None:
        if (queue := self._queue(group)) is not None:
            del queue[bisect.bisect_left(queue, -group)]
