"""Divides each stacked or joined leaf among the weights that claim it."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from bridges.description.notes import Question
from bridges.description.tensors import Shape
from bridges.layouts import conversions
from bridges.layouts.flax_model import Leaf
from bridges.layouts.layers import layer_of
from bridges.layouts.leaf_finder import NUMBER, Claim
from bridges.layouts.stacking import Stacking
from jaxoptim.core.errors import MigrationError, listing
from jaxoptim.core.views import shape_at


def divide(claims: Sequence[Claim], stacking: Stacking, title: str) -> dict[Claim, Leaf]:
    """Returns the piece of each claim on a stacked or joined leaf. The pieces fill their leaves."""
    by_leaf = collections.defaultdict(list)
    for claim in claims:
        by_leaf[claim.leaf].append(claim)
    used = {claim.joined[0] for claim in claims if claim.joined}
    if unused := [key for key in stacking.join or () if key not in used]:
        raise Question(
            f"No weight of the torch model is joined into a {unused[0]!r} of the {title}.",
            "Correct it in {join}, which uses the names after {rename}.",
        )
    pieces: dict[Claim, Leaf] = {}
    for leaf, own in by_leaf.items():
        numbered = _numbered(own)
        if any(claim.numbers or claim.joined for claim in numbered):
            found = _Divider(leaf, numbered, stacking, f"{leaf.label!r} of the {title}").pieces()
            pieces |= {claim: found[same] for claim, same in zip(own, numbered, strict=True)}
    return pieces


def _numbered(claims: Sequence[Claim]) -> Sequence[Claim]:
    """Restores the torch numbers in the claims on one leaf, if `rename=` removed them."""
    if len({(claim.numbers, claim.joined) for claim in claims}) == len(claims):
        return claims
    numbers = [[int(n) for n in NUMBER.findall(f"{claim.weight.name}.")] for claim in claims]
    kinds = {(NUMBER.sub("", f"{claim.weight.name}."), claim.joined) for claim in claims}
    is_one_kind = len(kinds) == len({claim.joined for claim in claims})
    has_room = len(claims[0].leaf.shape) > claims[0].weight.tensor.ndim
    if not (is_one_kind and has_room and len(set(map(len, numbers))) == 1):
        return claims
    varying = [n for n, column in enumerate(zip(*numbers, strict=True)) if len(set(column)) > 1]
    return [
        dataclasses.replace(claim, numbers=tuple(own[n] for n in varying))
        for claim, own in zip(claims, numbers, strict=True)
    ]


@dataclasses.dataclass(frozen=True)
class _Divider:
    leaf: Leaf
    claims: Sequence[Claim]
    stacking: Stacking
    where: str

    def pieces(self) -> dict[Claim, Leaf]:
        self._check_one_kind()
        # Layers keep their order. They may start above 0, because dense layers may come before
        # them.
        stacks = [sorted(set(own)) for own in zip(*(c.numbers for c in self.claims), strict=True)]
        axes = self._stack_axes([len(stack) for stack in stacks])
        others = [axis for axis in range(len(self.leaf.shape)) if axis not in axes]
        layers = collections.defaultdict(list)
        for claim in self.claims:
            layers[claim.numbers].append(claim)
        if missing := [each for each in itertools.product(*stacks) if each not in layers]:
            raise MigrationError(
                f"{self.where} stacks tensors such as {self._example!r}, but torch has none with "
                f"the numbers {missing[0]}. Give layers that differ their own leaves."
            )
        pieces, shape = dict[Claim, Leaf](), tuple(self.leaf.shape[axis] for axis in others)
        for numbers, siblings in layers.items():
            positions = tuple(stack.index(n) for stack, n in zip(stacks, numbers, strict=True))
            for claim, box in self._boxes(siblings, shape).items():
                entries: dict[int, int | range] = dict(zip(axes, positions, strict=True))
                entries |= zip(others, box, strict=True)
                index = tuple(entries[axis] for axis in sorted(entries))
                label = self.leaf.label + (str(list(positions)) if positions else "")
                pieces[claim] = dataclasses.replace(
                    self.leaf, label=label, shape=shape_at(index), index=index, numbers=positions
                )
        self._check_same_join(pieces)
        return pieces

    @property
    def _example(self) -> str:
        return self.claims[0].weight.name

    def _check_one_kind(self) -> None:
        """Raises unless all claims have the same stacks and join, and claim different pieces."""

        def kind(claim: Claim) -> object:
            return len(claim.numbers), claim.joined and claim.joined[0]

        seen: dict[object, Claim] = {}
        for claim in self.claims:
            other = seen.setdefault((claim.numbers, claim.joined), claim)
            other = other if kind(claim) == kind(self.claims[0]) else self.claims[0]
            if other is not claim:
                raise Question(
                    f"Both {other.weight.name!r} and {claim.weight.name!r} map to {self.where}.",
                    "Give each its own leaf, and its name with {rename}.",
                )

    def _check_same_join(self, pieces: Mapping[Claim, Leaf]) -> None:
        first: dict[object, Claim] = {}
        for claim, piece in pieces.items():
            other = first.setdefault(claim.joined, claim)
            if pieces[other].shape != piece.shape:
                raise MigrationError(
                    f"{other.weight.name!r} and {claim.weight.name!r} differ in size, but are "
                    f"layers of {self.where}. Give layers that differ their own leaves."
                )

    def _stack_axes(self, counts: Sequence[int]) -> list[int]:
        """Returns each stack's axis: `layer_axis` for layers, the first free one for experts."""
        shape = self.leaf.shape

        def axes(layer_axis: int) -> list[int]:
            layers = min(layer_axis, len(shape) - 1)  # A stack of scalars has only one axis.
            return [layers, *(a for a in range(len(shape)) if a != layers)][: len(counts)]

        def fits(layer_axis: int) -> bool:
            return len(shape) >= len(counts) and [shape[a] for a in axes(layer_axis)] == counts

        if fits(self.stacking.layer_axis):
            return axes(self.stacking.layer_axis)
        text = (
            f"torch has {' × '.join(map(str, counts))} tensors such as {self._example!r}, but "
            f"{self.where} has shape {shape}, with its layers along axis "
            f"{self.stacking.layer_axis}."
        )
        remedy = "Give both models the same number of layers"
        if others := list(filter(fits, range(len(shape)))):
            raise Question(text, f"{remedy}, or pass {{layer_axis}}.", layer_axis=others[0])
        raise Question(text, f"{remedy}.")

    def _boxes(self, siblings: Sequence[Claim], shape: Shape) -> dict[Claim, tuple[range, ...]]:
        """Returns the box of each claim within one layer."""
        whole = tuple(map(range, shape))
        if siblings[0].joined is None:
            return {siblings[0]: whole}
        names = (self.stacking.join or {})[siblings[0].joined[0]]
        by_position = {claim.joined[1]: claim for claim in siblings if claim.joined}
        if absent := [name for position, name in enumerate(names) if position not in by_position]:
            raise Question(
                f"{self.where} joins {list(names)}, but torch has no tensor of {listing(absent)} "
                f"beside {siblings[0].weight.name!r}.",
                "Correct {join}, or give these tensors their own leaves.",
            )
        ordered = [by_position[position] for position in range(len(names))]
        axis, sizes = self._output_axis(ordered, shape), [c.weight.tensor.size for c in ordered]
        if any(shape[axis] * size % sum(sizes) for size in sizes):
            raise MigrationError(
                f"{listing(c.weight.name for c in ordered)} cannot be joined along axis {axis} of "
                f"{self.where}, which has shape {shape}: their boundaries are not at whole "
                "entries. Give the leaf one axis for all outputs, or make the axis of the heads "
                "its first output axis."
            )
        ends = itertools.accumulate((shape[axis] * size // sum(sizes) for size in sizes), initial=0)
        return {
            claim: (*whole[:axis], range(*span), *whole[axis + 1 :])
            for claim, span in zip(ordered, itertools.pairwise(ends), strict=True)
        }

    def _output_axis(self, siblings: Sequence[Claim], shape: Shape) -> int:
        """Returns the axis of a layer along which the siblings' outputs are concatenated."""
        first, found = siblings[0], set[int]()
        is_kernel = self.leaf.name.rpartition(".")[2] == "kernel"
        for layout in first.layouts if first.weight.shape else ():
            # A matrix that is not transposed for a kernel is (in, out), as in GPT-2's Conv1D.
            is_last = is_kernel or layer_of(first.weight.uses[0]).kernels == ("same",)
            out = -1 if layout == "same" and is_last else 1 if layout == "flipped" else 0
            source = list(first.weight.shape)
            total = sum(claim.weight.tensor.size for claim in siblings)
            source[out] = total // max(math.prod(np.delete(source, out).tolist()), 1)
            destination = conversions.built_in(layout, tuple(source), self.leaf.name, shape)
            if destination is not None:
                found |= set(
                    [a for a in np.ravel(destination.axes[out]).tolist() if shape[a] > 1][:1]
                )
        shapes = listing(f"{claim.weight.name} {claim.weight.shape}" for claim in siblings)
        if not found:
            raise Question(
                f"Joined along their outputs, {shapes} do not give the {shape} of {self.where}.",
                "Make the layers agree, or correct {join}.",
            )
        if len(found) > 1:
            raise Question(
                f"{shapes} fit {self.where} in the layouts {list(first.layouts)}.",
                "Pass {convert} for Flax's (in, out), or 'same' for torch's. Globs work too.",
                convert={first.weight.name: "kernel"},
            )
        return found.pop()
