"""Finds a weight's leaves by name. A leaf may be shared with other weights."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from bridges.description.notes import Question
from bridges.description.weights import Use, Weight
from bridges.layouts import conversions
from bridges.layouts.conversions import Function
from bridges.layouts.flax_model import Leaf, Target
from bridges.layouts.flax_names import Option, normalized, options
from bridges.layouts.stacking import Stacking
from jaxoptim.core.errors import listing
from jaxoptim.core.names import lineage

NUMBER = re.compile(r"(?:^|[._])(\d+)(?=[._])")
"""An item's number in a name that ends with a dot, as in `layers.3.` or `block_3.`."""


class Custom(NamedTuple):
    """A user's conversion, and the key of one part of its result, or None if it has one part."""

    function: Function
    key: str | None


@dataclasses.dataclass(frozen=True, eq=False)
class Claim:
    """A weight's claim on a leaf, or on a piece of one.

    Attributes:
        weight: The weight.
        leaf: The whole leaf.
        layouts: The layouts that the weight may have there, the usual one first.
        numbers: The numbers in its name that are not in the leaf's name: those of its layer and
            expert.
        joined: The key of `join=` that led here and the weight's position in it, if one did.
        custom: The user's conversion, which replaces `layouts`.
    """

    weight: Weight
    leaf: Leaf
    layouts: tuple[str, ...]
    numbers: tuple[int, ...] = ()
    joined: tuple[str, int] | None = None
    custom: Custom | None = None


class LeafFinder:
    """Looks up the leaves of a Flax model by the names of torch's weights."""

    def __init__(self, target: Target, stacking: Stacking) -> None:
        self._title, self._stacking = target.title, stacking
        self._exact, self._normalized = collections.defaultdict(list), collections.defaultdict(list)
        for leaf in target.leaves:
            self._exact[leaf.label].append(leaf)
            self._normalized[normalized(leaf.label)].append(leaf)

    def claims(self, weight: Weight, renamed: Mapping[Use, str], conversion: Any) -> list[Claim]:
        """Returns a claim for each leaf that the weight fills, or none if it has no destination."""
        if callable(conversion):
            keys = list(conversions.converted_parts(conversion, weight.name, weight.shape))
            return [self._custom_claim(weight, renamed, Custom(conversion, key)) for key in keys]
        for stacks in range(_most_numbers(renamed) + 1):
            found: dict[object, list[Claim]] = {}
            for use, name in renamed.items():
                if own := self._first(weight, use, name, stacks, None):
                    found.setdefault((own[0].leaf, own[0].numbers, own[0].joined), own)
            if found:
                self._check_single(weight, [own[0] for own in found.values()])
                (claims,) = found.values()
                if conversion and len(claims) == 1:
                    return [dataclasses.replace(claims[0], layouts=(conversion,))]
                return claims
        return []

    def _custom_claim(self, weight: Weight, renamed: Mapping[Use, str], custom: Custom) -> Claim:
        for stacks in range(_most_numbers(renamed) + 1):
            for use, name in renamed.items():
                if own := self._first(weight, use, name, stacks, custom):
                    return dataclasses.replace(own[0], custom=custom)
        raise Question(
            f"The {self._title} has no place for {custom.key or next(iter(renamed.values()))!r}, "
            f"which the conversion of {weight.name!r} gives.",
            "Use {rename}, or return {{'leaf name': array}}.",
        )

    def _first(
        self, weight: Weight, use: Use, name: str, stacks: int, custom: Custom | None
    ) -> list[Claim]:
        """Returns the claims of the most likely mapping for a weight in this many stacks."""
        joined = [
            (new, (key, position)) for new, key, position in self._stacking.joined_names(name)
        ]
        for candidate, join in (*joined, (name, None)):
            found: dict[object, list[Claim]] = {}
            for shorter, numbers in _without_numbers(candidate, stacks):
                for option in _options(use, shorter, weight.tensor.ndim, custom):
                    leaves = [leaf for each in option if (leaf := self._find(weight, each))]
                    if len(leaves) == len(option):
                        pairs = zip(leaves, option.values(), strict=True)
                        own = [Claim(weight, *pair, numbers, join) for pair in pairs]
                        found.setdefault((leaves[0], numbers), own)
                        break
            if len(found) > 1:
                labels = listing(own[0].leaf.label for own in found.values())
                raise Question(
                    f"{weight.name!r} has several numbers, and may be a layer of {labels}.",
                    "Give the stacked leaves a different name, and map to it with {rename}.",
                )
            if found:
                return next(iter(found.values()))
        return []

    def _find(self, weight: Weight, name: str) -> Leaf | None:
        found = self._exact.get(name) or self._normalized.get(normalized(name), [])
        found = [leaf for leaf in found if leaf.is_buffer == weight.is_buffer] or found
        self._check_single(weight, [Claim(weight, leaf, ()) for leaf in found])
        return found[0] if found else None

    def _check_single(self, weight: Weight, claims: Sequence[Claim]) -> None:
        if len(claims) > 1:
            labels = (f"{c.leaf.label}{list(c.numbers) if c.numbers else ''}" for c in claims)
            raise Question(
                f"{weight.name!r} is one tensor in torch, but fits {listing(labels)} in the "
                f"{self._title}.",
                "Keep one copy of a tied weight in Flax (Embed.attend does that), or use {rename}.",
            )


def _options(use: Use, name: str, ndim: int, custom: Custom | None) -> Iterator[Option]:
    if custom is None or custom.key is None:
        return (each for each in options(use, name, ndim) if custom is None or len(each) == 1)
    # A key is relative to the nearest module that has it.
    return ({f"{module}.{custom.key}".lstrip("."): ()} for module in lineage(name))


def _most_numbers(renamed: Mapping[Use, str]) -> int:
    return max(len(NUMBER.findall(f"{name}.")) for name in renamed.values())


def _without_numbers(name: str, count: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yields each way to remove `count` numbers from a name, as (shorter name, numbers)."""
    for chosen in itertools.combinations(NUMBER.finditer(f"{name}."), count):
        shorter = name
        for number in reversed(chosen):
            shorter = shorter[: number.start()] + shorter[number.end() :]
        yield shorter.lstrip("."), tuple(int(number[1]) for number in chosen)
