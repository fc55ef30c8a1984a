"""Where each torch weight goes in a Flax model. One map serves the weights and their slots."""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from bridges.targets import Target
from bridges.tensors import to_jax, to_numpy
from bridges.weights import Use, Weight
from jaxoptim.core.errors import MigrationError, listing, suggestion
from jaxoptim.core.layout import Axes, flax_axes
from jaxoptim.core.names import lineage, nearest_in

Rename: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None]

_FLAX_NAMES = {
    ("linear", "weight"): "kernel",
    ("conv", "weight"): "kernel",
    ("embedding", "weight"): "embedding",
    ("norm", "weight"): "scale",
    ("norm", "running_mean"): "mean",
    ("norm", "running_var"): "var",
}


@dataclasses.dataclass(frozen=True)
class Place:
    """A leaf on the JAX side. Transposed by `axes`, it is the tensor as torch holds it."""

    name: str
    axes: Axes
    dtype: Any = None
    sharding: Any = None

    def move(self, tensor: Any, dtype: Any = None) -> jax.Array:
        """A weight, or a slot of the same rank, in this place's layout."""
        array = to_numpy(tensor).transpose(np.argsort(self.axes))
        # A factored slot has axes of length 1, which cannot be split over devices.
        sharding = self.sharding if 1 not in array.shape else None
        return to_jax(array, dtype or self.dtype, sharding)


def torch_places(weights: Sequence[Weight]) -> dict[str, Place]:
    """Each weight under its own name and in its own layout."""
    return {w.name: Place(w.name, tuple(range(w.tensor.ndim))) for w in weights}


def flax_places(weights: Sequence[Weight], target: Target, rename: Rename) -> dict[str, Place]:
    """The place of each weight, by its torch name. Nothing may be left over on either side."""
    new_name = _renamer(rename, weights)
    places: dict[str, Place] = {}
    for is_buffer in (False, True):
        leaves = _Leaves(target.leaves(buffers=is_buffer))
        homeless = []
        for weight in (w for w in weights if w.is_buffer == is_buffer):
            renamed = {use: name for use in weight.uses if (name := new_name(use.name)) is not None}
            if found := leaves.claim(weight, renamed):
                places[weight.name] = found
            elif not is_buffer or (renamed and not weight.name.endswith("num_batches_tracked")):
                homeless.append(weight.name)
        _check_all_placed(homeless, leaves.unclaimed(), target.statistics if is_buffer else None)
    return places


def _check_all_placed(homeless: list[str], free: list[str], required: set[str] | None) -> None:
    if homeless:
        raise MigrationError(
            f"like= has no place for {listing(homeless)}. Its free places are: "
            f"{listing(free) or 'none'}. Map names with rename={{'torch.module': 'flax.module'}}, "
            "or drop a buffer with rename={'name': None}."
        )
    if unfilled := [name for name in free if required is None or name in required]:
        raise MigrationError(
            f"Nothing in the torch model fills {listing(unfilled)} of like=. Make the two models "
            "agree, in use_bias= for example, and let tied weights stand once."
        )


def _renamer(rename: Rename, weights: Sequence[Weight]) -> Callable[[str], str | None]:
    if callable(rename):
        return rename
    known = {name for weight in weights for use in weight.uses for name in lineage(use.name)}
    for old in rename:
        if old not in known:
            raise MigrationError(
                f"rename has {old!r}, which is no module or weight of the torch model. "
                f"{suggestion(old, sorted(known - {''}))}"
            )

    def new_name(name: str) -> str | None:
        if (old := nearest_in(name, rename)) is None:
            return name
        new, rest = rename[old], name[len(old) :].lstrip(".")
        return None if new is None else f"{new}.{rest}".strip(".")

    return new_name


class _Leaves:
    """The leaves of a Flax tree, each of which one weight may claim."""

    def __init__(self, leaves: dict[str, Any]) -> None:
        self._leaves = leaves
        self._owners: dict[str, str] = {}
        self._by_plain_name = collections.defaultdict(list)
        for name in leaves:
            self._by_plain_name[_plain(name)].append(name)

    def unclaimed(self) -> list[str]:
        return [name for name in self._leaves if name not in self._owners]

    def claim(self, weight: Weight, renamed: dict[Use, str]) -> Place | None:
        found = {
            match: axes
            for use, new_name in renamed.items()
            for name, axes in _candidates(use, new_name, weight.tensor.ndim)
            for match in ([name] if name in self._leaves else self._by_plain_name[_plain(name)])
        }
        if not found:
            return None
        if len(found) > 1:
            raise MigrationError(
                f"{weight.name!r} is one tensor in torch, but fits {listing(found)} in like=. Let "
                "a tied weight stand once in Flax (Embed.attend does that), or use rename=."
            )
        ((name, axes),) = found.items()
        if self._owners.setdefault(name, weight.name) != weight.name:
            raise MigrationError(
                f"Both {self._owners[name]!r} and {weight.name!r} map to {name!r}. Use rename=."
            )
        leaf = self._leaves[name]
        expected = tuple(weight.tensor.shape[axis] for axis in np.argsort(axes))
        if tuple(leaf.shape) != expected:
            raise MigrationError(
                f"{weight.name!r} has shape {tuple(weight.tensor.shape)}, so {name!r} of like= "
                f"should be {expected}, but it is {leaf.shape}. Make the two layers agree."
            )
        sharding = getattr(leaf, "sharding", None)
        spread = isinstance(sharding, jax.NamedSharding) and not sharding.mesh.empty
        return Place(name, axes, leaf.dtype, sharding if spread else None)


def _candidates(use: Use, name: str, ndim: int) -> Iterator[tuple[str, Axes]]:
    """The names that Flax may have for a weight, with the layout that each implies."""
    module, dot, leaf = name.rpartition(".")
    flax_leaf = _FLAX_NAMES.get((use.layer, use.name.rpartition(".")[2]), leaf)
    for candidate in {leaf, flax_leaf}:
        is_kernel = candidate == flax_leaf == "kernel" and use.layer != "other"
        yield module + dot + candidate, flax_axes(ndim) if is_kernel else tuple(range(ndim))


def _plain(name: str) -> str:
    """One spelling for a list's item: torch's `a.0`, NNX's `a.layers.0` and Linen's `a_0`."""
    name = re.sub(r"_(\d+)(?=[._]|$)", r".\1", name)
    return re.sub(r"(^|\.)layers(?=\.\d)", "", name).lstrip(".")
