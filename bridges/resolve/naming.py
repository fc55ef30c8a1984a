"""Determines which parameter each of an optimizer's indices refers to. It never guesses."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from bridges.description.names import bare, common_prefix
from bridges.description.notes import Level, Note, Question
from bridges.description.tensors import Shape, is_tensor
from bridges.description.weights import Weight
from bridges.resolve.name_search import NameSearch, UndecidedError
from jaxoptim.core.errors import listing, suggestion

Names: TypeAlias = Sequence[str] | Sequence[Sequence[str]] | Mapping[int, str]
Grouped: TypeAlias = list[list[str]]

_HOW = (
    "Pass {names}, with the parameters' names in the optimizer's order or as {{index: name}}. Or "
    "pass {model} with the same parameters frozen, and {optimizer} as your code builds it on "
    "that model."
)
_SHOWN = 4
_MOST_PERMUTED = 5


class _NothingFitsError(Question):
    """No assignment fits. If several fit, the error is a plain `Question`."""


@dataclasses.dataclass(frozen=True)
class Naming:
    """The saved groups of all optimizers, and the parameters that they could refer to.

    Attributes:
        shapes: For each group, the shape of each of its parameters, where the state shows it.
        params: The parameters under all their names.
        order: Each parameter's first name, in the model's order if `ordered`.
        ordered: Whether that order is known.
        first: The first parameter's index, for messages.
        homes: The state dict that each parameter comes from. Only the order within each is known.
        choices: The keys under which the checkpoint has tensors, for messages.
    """

    shapes: Sequence[Sequence[Shape | None]]
    params: Mapping[str, Weight]
    order: Sequence[str]
    ordered: bool
    first: int = 0
    homes: Mapping[str, Hashable] = dataclasses.field(default_factory=dict)
    choices: Sequence[str] = ()

    def stored(self, names: Sequence[Sequence[str]]) -> Grouped | None:
        """Matches the file's names to the weights' names. Returns None if some have no match."""
        flat = [n if n in self.params else bare(n) for group in names for n in group]
        prefix = common_prefix(flat, self.params)
        if prefix is not None:
            return self._checked([prefix + name for name in flat], "The stored names")
        outer = common_prefix(self.order[:1], flat)
        if outer and all(name.removeprefix(outer) in self.params for name in flat):
            return self._checked([name.removeprefix(outer) for name in flat], "The stored names")
        return None

    def given(self, names: Names, notes: list[Note]) -> Grouped:
        """Checks the user's names. If they are a mapping, the missing indices are inferred."""
        total = sum(map(len, self.shapes))
        if isinstance(names, Mapping):
            pins = {self._index(index, total): self.known(name) for index, name in names.items()}
            if len(pins) < total:
                return self.inferred(notes, pins=pins)
            names = [pins[index] for index in range(total)]
        flat = [self.known(name) for name in flattened(names)]
        if len(flat) != total:
            raise Question(
                f"The list has {len(flat)} names, but the optimizer has {total} parameters, in "
                f"groups of {[len(group) for group in self.shapes]}.",
                "In {names}, give one name for each parameter, in the optimizer's order.",
            )
        notes.append(Note("The parameters' names are the ones that you gave."))
        return self._checked(flat, "The names given")

    def by_rule(self, exempt: set[str]) -> Grouped | None:
        """Returns the assignment with `exempt` in the second of two groups, if one fits."""
        if len(self.shapes) != 2:
            return None
        found, doubts = [], []
        for second, shapes in enumerate(self.shapes):
            order = [name for name in self.order if (name in exempt) == second]
            first = len(self.shapes[0]) if second else 0
            try:
                found += Naming([shapes], self.params, order, self.ordered, first).inferred([])
            except _NothingFitsError:
                return None
            except Question as error:
                doubts.append(error)
        if doubts:
            raise doubts[0]
        return found

    def inferred(
        self, notes: list[Note], pins: Mapping[int, str] | None = None, origin: str = "the weights"
    ) -> Grouped:
        """Returns the only assignment that fits, or raises an error that lists the candidates."""
        if self.ordered and len(set(self.homes.values())) > 1:
            return self._in_any_order(notes, pins, origin)
        pins = pins or {}
        taken = {id(self.params[name]) for name in pins.values()}
        order = [name for name in self.order if id(self.params[name]) not in taken]
        shapes = [shape for group in self.shapes for shape in group]
        grouped = [
            [i for i in group if i not in pins] for group in self._regroup(range(len(shapes)))
        ]
        if not self.ordered:
            grouped = [[index] for group in grouped for index in group]
        wanted = [[shapes[index] for index in group] for group in grouped]
        search = NameSearch([self.params[name].shape for name in order], wanted)
        try:
            found = list(itertools.islice(search.assignments(), 2))
        except UndecidedError:
            raise self._asking(
                "The optimizer's parameters have no names, and there are too many assignments to "
                "try."
            ) from None
        if not found:
            raise self._asking(self._misfit(shapes), _NothingFitsError)
        if len(found) > 1:
            with contextlib.suppress(UndecidedError):
                found.append(search.from_the_end())
            raise self._asking(self._ambiguity(search, grouped, order, shapes, found))
        indices, positions = itertools.chain(*grouped), itertools.chain(*found[0])
        names = {i: order[position] for i, position in zip(indices, positions, strict=True)}
        names |= pins
        text = f"The parameters' names were inferred from {origin}: one assignment fits the shapes"
        if self.ordered:
            text += ", if each group lists its parameters in the model's order"
        # The order matters only among parameters of one shape.
        is_sure = not self.ordered or len(set(shapes) - {None}) == len(self.order)
        level = Level.INFO if is_sure else Level.ASSUMPTION
        notes.append(Note(f"{text}.", "To override this, pass {names}.", level))
        return self._checked([names[index] for index in range(len(shapes))], "The names given")

    def _in_any_order(
        self, notes: list[Note], pins: Mapping[int, str] | None, origin: str
    ) -> Grouped:
        """Like `inferred`, for several state dicts that the optimizer may list in any order."""
        blocks = collections.defaultdict(list)
        for name in self.order:
            blocks[self.homes[name]].append(name)
        if len(blocks) > _MOST_PERMUTED:
            return dataclasses.replace(self, ordered=False).inferred(notes, pins, origin)
        found, misfits, said = list[Grouped](), [], list[Note]()
        for permuted in itertools.permutations(blocks.values()):
            naming = dataclasses.replace(self, order=list(itertools.chain(*permuted)), homes={})
            try:
                found.append(naming.inferred(said, pins, origin))
            except _NothingFitsError as error:
                misfits.append(error)
        if not found:
            raise misfits[0]
        columns = enumerate(zip(*map(flattened, found), strict=True))
        lines = [f"index {i} could be {listing(sorted({*n}))}" for i, n in columns if len({*n}) > 1]
        if lines:
            raise self._asking(
                "The optimizer's parameters have no names, and the order of the state dicts in "
                "the optimizer is unknown. So the names are ambiguous: "
                f"{'; '.join(lines[:_SHOWN])}."
            )
        notes.append(said[0])
        return found[0]

    def _asking(self, text: str, kind: type[Question] = Question) -> Question:
        if len(self.choices) < 2:
            return kind(text, _HOW)
        text += f" It has tensors under {listing(self.choices)},"
        return kind(
            text, f"and {{weights}} selects the trained ones. If that does not help: {_HOW}"
        )

    def _misfit(self, shapes: Sequence[Shape | None]) -> str:
        have = collections.Counter(self.params[name].shape for name in self.order)
        for shape, count in collections.Counter(filter(None, shapes)).items():
            tied = [w for w in self.params.values() if w.shape == shape and len(w.uses) > 1]
            if count > have[shape] and tied:
                return (
                    f"{listing(use.name for use in tied[0].uses)} share memory, but the optimizer "
                    "seems to treat them as separate parameters. If so, make them one Parameter "
                    "in torch."
                )
            if count > have[shape]:
                return (
                    f"The optimizer has {count} parameters of shape {shape}, but the weights have "
                    f"{have[shape]}. Some weights are missing, or they are from another run."
                )
        if len(shapes) > len(self.order):
            return (
                f"The optimizer has {len(shapes)} parameters, but the weights have "
                f"{len(self.order)}."
            )
        return "The optimizer's parameters have no names, and are not in the model's order."

    def _ambiguity(
        self,
        search: NameSearch,
        grouped: Sequence[Sequence[int]],
        order: Sequence[str],
        shapes: Sequence[Shape | None],
        found: Sequence[Sequence[Sequence[int]]],
    ) -> str:
        options = (
            (group, offset, index, {each[group][offset] for each in found})
            for group, indices in enumerate(grouped)
            for offset, index in enumerate(indices)
        )
        lines, undecided = [], [each for each in options if len(each[-1]) > 1]
        for group, offset, index, seen in undecided[:_SHOWN]:
            others = [p for p in search.candidates(group, offset) if p not in seen]
            shape = "no state" if shapes[index] is None else f"shape {shapes[index]}"
            names = listing(order[position] for position in [*sorted(seen), *others])
            lines.append(f"index {self.first + index} ({shape}) could be {names}")
        if len(undecided) > _SHOWN:
            lines.append(f"and at least {len(undecided) - _SHOWN} more indices are ambiguous")
        unordered = "" if self.ordered else " The order of this file's keys is not the model's."
        return (
            "The optimizer's parameters have no names, and several assignments fit, so they are "
            f"ambiguous: {'; '.join(lines)}.{unordered}"
        )

    def _index(self, index: Any, total: int) -> int:
        if not str(index).isdecimal() or int(index) >= total:
            raise Question(
                f"There is no index {index!r}. They go from 0 to {total - 1}.", "Check {names}."
            )
        return int(index)

    def known(self, name: Any) -> str:
        """Returns the weight's name that matches one of the user's names."""
        name = str(name) if name in self.params else bare(str(name))
        if name not in self.params:
            near = suggestion(name, self.params)
            raise Question(f"{name!r} is not among the weights. {near}", "Check {names}.")
        return name

    def _checked(self, names: Sequence[str], origin: str) -> Grouped:
        seen: dict[int, int] = {}
        shapes = itertools.chain.from_iterable(self.shapes)
        for index, (name, shape) in enumerate(zip(names, shapes, strict=True)):
            param = self.params[name]
            if shape not in (None, param.shape):
                raise Question(
                    f"{origin} put {name!r}, of shape {param.shape}, at index {index}, whose state "
                    f"has shape {shape}.",
                    "List them in the optimizer's order, as {names}.",
                )
            if (first := seen.setdefault(id(param), index)) != index:
                raise Question(
                    f"{origin} put {name!r} at both index {first} and {index}.",
                    "In {names}, list each parameter only once, even if it is tied.",
                )
        return self._regroup(self.params[name].name for name in names)

    def _regroup(self, flat: Iterable[Any]) -> list[list[Any]]:
        items = iter(flat)
        return [list(itertools.islice(items, len(group))) for group in self.shapes]


def flattened(names: Any) -> list[str]:
    """Returns the names in a list, or in a list of lists, as one list."""
    if (
        isinstance(names, str | set | frozenset)
        or is_tensor(names)
        or not isinstance(names, Iterable)
    ):
        raise Question(
            f"{names!r:.60} is not a list of names.",
            "As {names}, pass a list in the optimizer's order, or {{index: name}}.",
        )
    return [n for item in names for n in ([item] if isinstance(item, str) else flattened(item))]
