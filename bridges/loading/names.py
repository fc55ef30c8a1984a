"""Settles which parameter each of an optimizer's indices stands for, and never guesses."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from bridges.loading.inference import Inference, UndecidedError
from bridges.loading.keys import bare, common_prefix
from bridges.loading.saved_optimizers import Shape, shape_of
from jaxoptim.core.errors import MigrationError, listing, suggestion

Names: TypeAlias = Sequence[str] | Sequence[Sequence[str]] | Mapping[int, str]
Grouped: TypeAlias = list[list[str]]

HOW_TO_NAME = (
    "Pass names=, with the parameters' names in the optimizer's order or as {index: name}; or "
    "model= with the same parameters frozen, and optimizer= as your code builds it on that model."
)
_SHOWN = 4
_MOST_PERMUTED = 5


class _NothingFitsError(MigrationError):
    """No assignment fits, as opposed to several."""


@dataclasses.dataclass(frozen=True)
class Naming:
    """The saved groups of all optimizers, and the parameters that they could refer to.

    Attributes:
        states: For each group, the slots of each of its places.
        params: The parameters under all their names.
        order: Each parameter's first name, in the model's order if `ordered`.
        ordered: Whether that order is known.
        first: The index of the first place, for messages.
        homes: The state dict that each parameter stood in. Only the order within one is known.
        how: What settles the names, for messages.
    """

    states: Sequence[Sequence[Mapping[str, Any]]]
    params: Mapping[str, torch.Tensor]
    order: Sequence[str]
    ordered: bool
    first: int = 0
    homes: Mapping[str, Hashable] = dataclasses.field(default_factory=dict)
    how: str = HOW_TO_NAME

    def stored(self, names: Grouped) -> Grouped | None:
        """Names from the file as the weights spell them, or None if the weights lack some."""
        flat = [n if n in self.params else bare(n) for group in names for n in group]
        prefix = common_prefix(flat, self.params)
        if prefix is not None:
            return self._checked([prefix + name for name in flat], "The stored names")
        outer = common_prefix(self.order[:1], flat)
        if outer and all(name.removeprefix(outer) in self.params for name in flat):
            return self._checked([name.removeprefix(outer) for name in flat], "The stored names")
        return None

    def given(self, names: Names, notes: list[str]) -> Grouped:
        """The user's names. What a mapping leaves open is inferred."""
        total = sum(map(len, self.states))
        if isinstance(names, Mapping):
            pins = {self._index(index, total): self._known(name) for index, name in names.items()}
            if len(pins) < total:
                return self.inferred(notes, pins=pins)
            names = [pins[index] for index in range(total)]
        flat = [self._known(name) for name in flattened(names)]
        if len(flat) != total:
            raise MigrationError(
                f"names= has {len(flat)} names, but the optimizer {total} parameters, in groups of "
                f"{[len(group) for group in self.states]}. Give one name for each, in its order."
            )
        notes.append("The parameters' names are from names=.")
        return self._checked(flat, "names=")

    def by_rule(self, exempt: set[str]) -> Grouped | None:
        """The assignment in which the second of two groups has the `exempt`, unless none fits."""
        if len(self.states) != 2:
            return None
        found, doubts = [], []
        for second, states in enumerate(self.states):
            order = [name for name in self.order if (name in exempt) == second]
            first = second * len(self.states[0])
            try:
                found += Naming([states], self.params, order, self.ordered, first).inferred([])
            except _NothingFitsError:
                return None
            except MigrationError as error:
                doubts.append(error)
        if doubts:
            raise doubts[0]
        return found

    def inferred(
        self, notes: list[str], pins: Mapping[int, str] | None = None, origin: str = "the weights"
    ) -> Grouped:
        """The only assignment that fits, or an error that lists the candidates."""
        if self.ordered and len(set(self.homes.values())) > 1:
            return self._in_any_order(notes, pins, origin)
        pins = pins or {}
        taken = {id(self.params[name]) for name in pins.values()}
        order = [name for name in self.order if id(self.params[name]) not in taken]
        shapes = [shape_of(slots) for group in self.states for slots in group]
        places = [
            [i for i in group if i not in pins] for group in self._regroup(range(len(shapes)))
        ]
        if not self.ordered:
            places = [[index] for group in places for index in group]
        wanted = [[shapes[index] for index in group] for group in places]
        inference = Inference([tuple(self.params[name].shape) for name in order], wanted)
        try:
            found = list(itertools.islice(inference.assignments(), 2))
        except UndecidedError:
            raise MigrationError(
                f"The optimizer's parameters have no names, and too many ways to try. {self.how}"
            ) from None
        if not found:
            raise _NothingFitsError(f"{self._misfit(shapes)} {self.how}")
        if len(found) > 1:
            with contextlib.suppress(UndecidedError):
                found.append(inference.from_the_end())
            raise MigrationError(self._ambiguity(inference, places, order, shapes, found))
        indices, positions = itertools.chain(*places), itertools.chain(*found[0])
        names = {i: order[position] for i, position in zip(indices, positions, strict=True)} | {
            **pins
        }
        assumed = ", provided that each group lists its parameters in the model's order"
        notes.append(
            f"The parameters' names were inferred from {origin}: exactly one assignment fits the "
            f"shapes{assumed * self.ordered}. names= overrides it."
        )
        return self._checked([names[index] for index in range(len(shapes))], "names=")

    def _in_any_order(
        self, notes: list[str], pins: Mapping[int, str] | None, origin: str
    ) -> Grouped:
        """`inferred` for several state dicts, which the optimizer may have taken in any order."""
        blocks = collections.defaultdict(list)
        for name in self.order:
            blocks[self.homes[name]].append(name)
        if len(blocks) > _MOST_PERMUTED:
            return dataclasses.replace(self, ordered=False).inferred(notes, pins, origin)
        found, misfits, said = list[Grouped](), [], list[str]()
        for permuted in itertools.permutations(blocks.values()):
            naming = dataclasses.replace(self, order=list(itertools.chain(*permuted)), homes={})
            try:
                found.append(naming.inferred(said, pins, origin))
            except _NothingFitsError as error:
                misfits.append(error)
        if not found:
            raise misfits[0]
        places = enumerate(zip(*map(flattened, found), strict=True))
        lines = [f"index {i} could be {listing(sorted({*n}))}" for i, n in places if len({*n}) > 1]
        if lines:
            raise MigrationError(
                "The optimizer's parameters have no names, and nothing says in which order it took "
                f"the state dicts, so they are ambiguous: {'; '.join(lines[:_SHOWN])}. {self.how}"
            )
        notes.append(said[0])
        return found[0]

    def _misfit(self, shapes: Sequence[Shape | None]) -> str:
        have = collections.Counter(tuple(self.params[name].shape) for name in self.order)
        for shape, count in collections.Counter(filter(None, shapes)).items():
            if count > have[shape]:
                return (
                    f"The optimizer has {count} parameters of shape {shape}, but the weights "
                    f"{have[shape]}. Some weights are missing, or they are from another run."
                )
        if len(shapes) > len(self.order):
            return f"The optimizer has {len(shapes)} parameters, but the weights {len(self.order)}."
        return "The optimizer's parameters have no names, and are not in the model's order."

    def _ambiguity(
        self,
        inference: Inference,
        places: Sequence[Sequence[int]],
        order: Sequence[str],
        shapes: Sequence[Shape | None],
        found: Sequence[Sequence[Sequence[int]]],
    ) -> str:
        open_places = (
            (group, place, index, {each[group][place] for each in found})
            for group, indices in enumerate(places)
            for place, index in enumerate(indices)
        )
        lines, undecided = [], [each for each in open_places if len(each[-1]) > 1]
        for group, place, index, seen in undecided[:_SHOWN]:
            others = [p for p in inference.candidates(group, place) if p not in seen]
            shape = "no state" if shapes[index] is None else f"shape {shapes[index]}"
            names = listing(order[position] for position in [*sorted(seen), *others])
            lines.append(f"index {self.first + index} ({shape}) could be {names}")
        if len(undecided) > _SHOWN:
            lines.append(f"and at least {len(undecided) - _SHOWN} more indices are open")
        unordered = "" if self.ordered else " The order of this file's keys is not the model's."
        return (
            "The optimizer's parameters have no names, and several assignments fit, so they are "
            f"ambiguous: {'; '.join(lines)}.{unordered} {self.how}"
        )

    def _index(self, index: Any, total: int) -> int:
        if not str(index).isdecimal() or int(index) >= total:
            raise MigrationError(f"names= has the index {index!r}. They go from 0 to {total - 1}.")
        return int(index)

    def _known(self, name: Any) -> str:
        name = str(name) if name in self.params else bare(str(name))
        if name not in self.params:
            near = suggestion(name, self.params)
            raise MigrationError(f"names= has {name!r}, which is not among the weights. {near}")
        return name

    def _checked(self, names: Sequence[str], origin: str) -> Grouped:
        seen: dict[int, int] = {}
        all_states = itertools.chain.from_iterable(self.states)
        for index, (name, slots) in enumerate(zip(names, all_states, strict=True)):
            param, shape = self.params[name], shape_of(slots)
            if shape not in (None, tuple(param.shape)):
                raise MigrationError(
                    f"{origin} put {name!r}, of shape {tuple(param.shape)}, at index {index}, "
                    f"whose state has shape {shape}. List them in the optimizer's order."
                )
            if (first := seen.setdefault(id(param), index)) != index:
                raise MigrationError(
                    f"{origin} put {name!r} at both index {first} and {index}. A parameter, tied "
                    "or not, has one place."
                )
        return self._regroup(names)

    def _regroup(self, flat: Iterable[Any]) -> list[list[Any]]:
        items = iter(flat)
        return [list(itertools.islice(items, len(group))) for group in self.states]


def flattened(names: Any) -> list[str]:
    """The names of a list, or of a list for each group."""
    if isinstance(names, str | set | frozenset | torch.Tensor) or not isinstance(names, Iterable):
        raise MigrationError(
            f"names= has {names!r:.60}. Pass a list of names in the optimizer's order, or "
            "{index: name}."
        )
    return [n for item in names for n in ([item] if isinstance(item, str) else flattened(item))]
