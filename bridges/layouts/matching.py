"""Finds each weight's leaves in a Flax model. Nothing may be left over on either side."""

import collections
import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from bridges.description.notes import Level, Note, Question
from bridges.description.weights import Weight
from bridges.layouts import conversions
from bridges.layouts.adapters import is_replaced
from bridges.layouts.ambiguous_layouts import Choices, choose_layouts
from bridges.layouts.flax_model import Leaf, Target
from bridges.layouts.flax_names import Rename, renamer
from bridges.layouts.leaf_finder import NUMBER, Claim, Custom, LeafFinder
from bridges.layouts.leaf_mapping import Destination
from bridges.layouts.pieces import divide
from bridges.layouts.stacking import Stacking
from jaxoptim.core.errors import MigrationError, listing

_STACKS = (
    "A stacked leaf has the name of torch's tensors without their number: layers.0.weight and "
    "layers.1.weight fill layers.kernel."
)


def match(
    weights: Sequence[Weight],
    target: Target,
    rename: Rename | None,
    converted: Mapping[str, Any],
    stacking: Stacking,
    notes: list[Note],
) -> dict[str, tuple[Destination, ...]]:
    """Returns the destinations of each weight by its torch name. A dropped weight has none."""
    new_name, finder = renamer(rename, weights), LeafFinder(target, stacking)
    claims: dict[Weight, list[Claim]] = {}
    unmatched, left_behind, dropped = list[Weight](), list[str](), list[str]()
    for weight in weights:
        renamed = {use: name for use in weight.uses if (name := new_name(use.name)) is not None}
        conversion = next((converted[u.name] for u in weight.uses if u.name in converted), None)
        if renamed and (found := finder.claims(weight, renamed, conversion)):
            claims[weight] = found
        elif renamed and not (weight.name.endswith("num_batches_tracked") or is_replaced(weight)):
            unmatched.append(weight)
        else:
            (left_behind if renamed else dropped).append(weight.name)
    all_claims = [claim for own in claims.values() for claim in own]
    claimed = {claim.leaf for claim in all_claims}
    free = [leaf for leaf in target.leaves if leaf not in claimed]
    try:
        pieces = divide(all_claims, stacking, target.title)
    except MigrationError:
        if unmatched:  # This is the more likely cause, because a stack then misses a layer.
            _check_all_matched(unmatched, free, target)
        raise
    fitter = _Fitter(target.title)
    choices = {weight: fitter.choices(own, pieces) for weight, own in claims.items()}
    _check_all_matched(unmatched, free, target)
    if dropped:
        notes.append(
            Note(
                f"Left behind, as asked: {listing(dropped)}.",
                f"If the torch model uses them, the {target.title} computes something else.",
                Level.ASSUMPTION,
            )
        )
    if left_behind:
        names = listing(left_behind)
        notes.append(
            Note(f"Left behind, because the {target.title} has no place for them: {names}.")
        )
    return {weight.name: () for weight in weights} | choose_layouts(choices, target, notes)


def _check_all_matched(unmatched: list[Weight], free: list[Leaf], target: Target) -> None:
    names = [weight.name for weight in unmatched]
    problem = f"The {target.title} has no place for {listing(names)}."
    if any(re.search(r"\b(weight|bias)_(ih|hh)", name) for name in names):
        raise Question(
            f"{problem} torch's recurrent layers train two biases per gate, but Flax's cells "
            "have only one.",
            "Write the cell as two Linear layers with biases, and map each tensor to them with "
            "{rename}.",
        )
    if unmatched:
        numbered = [weight for weight in unmatched if re.search(r"\b\d+\.", weight.name)]
        if stacks := [leaf.label for leaf in free if any(_is_stack(leaf, w) for w in numbered)]:
            problem += f" {listing(stacks)} may hold several layers each. {_STACKS}"
        kinds = {NUMBER.sub("", f"{weight.name}.") for weight in unmatched}
        largest = max(weight.tensor.size for weight in unmatched)
        are_siblings = len(kinds) > len(free) and any(math.prod(x.shape) > largest for x in free)
        if not any(leaf.is_buffer for leaf in free) and all("running_" in name for name in names):
            problem += " For Linen, pass all the variables, not just params."
        raise Question(
            f"{problem} {target.hint}Its unfilled leaves are: "
            f"{listing(leaf.label for leaf in free) or 'none'}.",
            "Map names, or drop tensors that are not used, as in {rename}."
            + (" If one leaf holds several siblings, list them in {join}." if are_siblings else ""),
            rename={"torch.module": "flax.module", "unused.tensor": None},
        )
    if unfilled := [leaf.label for leaf in free if leaf.required]:
        raise MigrationError(
            f"Nothing in the torch model fills {listing(unfilled)} of the {target.title}. "
            f"{target.hint}Make the two models agree, in use_bias= for example, and keep one copy "
            "of each tied weight."
        )


def _is_stack(leaf: Leaf, weight: Weight) -> bool:
    """Whether the leaf has the weight's lengths and one more axis, as `nnx.vmap` gives it."""
    extra = collections.Counter(leaf.shape) - collections.Counter(weight.shape)
    return len(leaf.shape) == len(weight.shape) + 1 and extra.total() == 1 and 1 not in extra


def _squeezer(weight: Weight, leaf: Leaf) -> str | None:
    """The code of a conversion, for a vector or a 1-by-1 convolution that has axes of length 1."""
    if leaf.shape == (weight.tensor.size,) and weight.tensor.size in weight.shape:
        return "lambda w: w.reshape(-1)"
    if leaf.name.endswith("kernel") and leaf.shape == weight.shape[1::-1]:
        return "lambda w: w.reshape(w.shape[:2]).T" if set(weight.shape[2:]) == {1} else None
    return None


class _Fitter:
    """Fits each weight to its leaves or their pieces, and checks that no two weights overlap."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._owners: dict[Leaf, str] = {}

    def choices(self, claims: Sequence[Claim], pieces: Mapping[Claim, Leaf]) -> Choices:
        """Returns a weight's destinations for each layout that fits their shapes."""
        fitting = [self._destinations(claim, pieces.get(claim, claim.leaf)) for claim in claims]
        if len(claims) > 1:
            return [tuple(destinations[0] for destinations in fitting)]
        return [(destination,) for destination in fitting[0]]

    def _destinations(self, claim: Claim, leaf: Leaf) -> list[Destination]:
        self._own(claim.weight, leaf)
        if claim.custom is None:
            destinations = self._fitting(claim.weight, leaf, claim.layouts)
        else:
            destinations = [self._converted(claim.weight, leaf, claim.custom)]
        return [
            dataclasses.replace(p, index=leaf.index, numbers=leaf.numbers) for p in destinations
        ]

    def _converted(self, weight: Weight, leaf: Leaf, custom: Custom) -> Destination:
        function, key = custom
        positions = conversions.trace(function, weight.name, weight.shape)[key]
        destination = conversions.custom(
            function, key, positions, weight.shape, leaf.name, leaf.shape
        )
        if destination is None:
            raise MigrationError(
                f"The conversion of {weight.name!r} gives shape {positions.shape}, but "
                f"{leaf.label!r} of the {self._title} is {leaf.shape}. Make the two agree."
            )
        return destination

    def _own(self, weight: Weight, leaf: Leaf) -> None:
        if self._owners.setdefault(leaf, weight.name) != weight.name:
            is_wide = math.prod(leaf.shape) > weight.tensor.size
            raise Question(
                f"Both {self._owners[leaf]!r} and {weight.name!r} map to {leaf.label!r}.",
                "Give each its own leaf, and its name with {rename}."
                + (" If they should share it, list them in {join} instead." if is_wide else ""),
            )
        if leaf.is_buffer and weight.is_trainable:
            raise MigrationError(
                f"{weight.name!r} is a parameter in torch, but {leaf.label!r} is not a parameter "
                f"in the {self._title}. Make it a parameter there, or freeze it in torch."
            )

    def _fitting(self, weight: Weight, leaf: Leaf, layouts: Sequence[str]) -> list[Destination]:
        destinations = [
            conversions.built_in(each, weight.shape, leaf.name, leaf.shape) for each in layouts
        ]
        if fitting := [destination for destination in destinations if destination is not None]:
            return fitting
        shapes = {
            str(conversions.expected_shape(each, weight.shape, leaf.shape)) for each in layouts
        }
        remedy = "Make the two layers agree."
        if leaf.numbers:
            remedy = "Make the two layers agree, or give the axis of the layers as {layer_axis}."
        elif _is_stack(leaf, weight):
            remedy = _STACKS + " Keep that number in {rename}."
        elif function := _squeezer(weight, leaf):
            remedy = f"Make the two layers agree, or convert it with `{function}` in {{convert}}."
        elif math.prod(leaf.shape) == weight.tensor.size:  # A conversion only rearranges.
            remedy = "Make the two layers agree, or pass {convert}."
        raise Question(
            f"{weight.name!r} has shape {weight.shape}, so {leaf.label!r} of the {self._title} "
            f"should be {' or '.join(sorted(shapes))}, but it is {leaf.shape}.",
            remedy,
        )
