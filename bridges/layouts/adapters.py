"""Low-rank adapters in Flax: their names, and the factor on their output, which is in no tensor."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from bridges.description.notes import Level, Note
from bridges.description.tensors import Shape
from bridges.description.weights import Weight
from bridges.layouts.flax_model import Target
from bridges.layouts.leaf_mapping import Destination
from jaxoptim.core.errors import MigrationError, listing
from jaxoptim.core.names import lineage, named_leaves, with_leaves

_WRAPPER = re.compile(r"^base_model\.model\.|(?<=\.)modules_to_save\.[^.]+\.")
_MATRIX = re.compile(r"(.*?)lora_([AB])(?:\.[^.]+)?\.weight")
_REPLACED = ".original_module."
_MOST_LEAVES = 4  # An adapter's two matrices, a kernel and a bias.


def adapter_names(name: str) -> Iterator[tuple[str, bool]]:
    """Yields Flax's names for a weight with adapters, and whether each is a leaf's full name.

    `nnx.LoRALinear` has kernel and lora.lora_a, and `nnx.LoRA` has base_module.kernel and lora_a.
    """
    for own in dict.fromkeys([_WRAPPER.sub("", name), name]):
        if found := _MATRIX.fullmatch(own):
            layer, leaf = found[1], f"lora_{found[2].lower()}"
            yield from [(f"{layer}lora.{leaf}", True), (layer + leaf, True)]
            yield from [(f"{layer}{each}.weight", False) for each in (leaf, f"lora_{found[2]}")]
        bases = (re.sub(r"\bbase_layer\.", new, own) for new in ("base_layer.", "", "base_module."))
        yield from ((each, False) for each in dict.fromkeys(bases) if each != name)


def is_replaced(weight: Weight) -> bool:
    """Whether the weight is the frozen original of a module that a trained copy replaces."""
    return all(_REPLACED in f".{use.name}" for use in weight.uses)


def factor_notes(
    weights: Sequence[Weight], destinations: Mapping[str, Sequence[Destination]], target: Target
) -> Iterator[Note]:
    """Raises if a Flax layer has a wrong adapter factor. Warns if a layer cannot be run."""
    unchecked, measured = dict[float, list[str]](), dict[str, float | None]()
    for weight in weights:
        if weight.factor is None or not destinations[weight.name]:
            continue
        leaf = target.by_name[destinations[weight.name][0].name].label
        if leaf not in measured:
            measured[leaf] = _factor_at(leaf, weight, target)
        if (ours := measured[leaf]) is None:
            if weight.factor != 1:
                unchecked.setdefault(weight.factor, []).append(leaf)
        elif not math.isclose(ours, weight.factor, rel_tol=2**-7):  # It may compute in bfloat16.
            raise MigrationError(
                f"torch multiplies the output of the adapter {weight.name!r} by alpha / r = "
                f"{weight.factor:g}, but the Flax layer of {leaf!r} by {ours:g}. "
                "nnx.LoRA and nnx.LoRALinear have no such factor. Use a subclass of nnx.LoRALinear "
                f"that returns nnx.Linear.__call__(self, x) + {weight.factor:g} * self.lora(x)."
            )
    for factor, leaves in unchecked.items():
        yield Note(
            f"The Flax model must multiply the outputs of {listing(dict.fromkeys(leaves))} by "
            f"alpha / r = {factor:g}. Its layers cannot be run here, so that was not checked.",
            "Check it with bridges.check_model.",
            Level.WARNING,
        )


def _factor_at(leaf: str, weight: Weight, target: Target) -> float | None:
    """Measures the factor in the largest module with this adapter and at most one other layer."""
    found: tuple[nnx.Module, str, str] | None = None
    for home in [*lineage(leaf)][1:]:
        if (layer := target.layers.get(home)) is None:
            continue
        names = set(named_leaves(nnx.state(layer, nnx.Param)))
        second = leaf.removeprefix(f"{home}.")
        others = {name for name in names - {second} if "lora" in name.lower()}
        if len(others) > 1 or len(names) > _MOST_LEAVES:
            break
        found = (layer, others.pop(), second) if others else None
    try:
        return None if found is None else _measure(weight.shape, *found)
    except Exception:  # The user's layer may need more arguments, or other inputs.
        return None


def _measure(shape: Shape, layer: nnx.Module, first: str, second: str) -> float:
    """Returns the output of a copy of the layer whose adapter gives 1, with all other weights 0."""
    graph, params, *rest = nnx.split(layer, nnx.Param, ...)
    leaves, matrix = named_leaves(params), tuple(shape[::-1])
    stacked = leaves[second].shape
    # For a stack, measure one layer.
    axis = next(
        (i for i in range(3) if len(stacked) == 3 and stacked[:i] + stacked[i + 1 :] == matrix),
        None,
    )
    values = {}
    for name, leaf in leaves.items():
        zeros = jnp.zeros([length for i, length in enumerate(leaf.shape) if i != axis], leaf.dtype)
        values[name] = zeros.at[0, 0].set(1) if name in (first, second) else zeros
    probe: Any = nnx.merge(graph, with_leaves(params, values), *jax.tree.map(lambda x: x, rest))
    probe.eval()
    return float(probe(jnp.ones((1, 1, len(values[first]))))[0, 0, 0])
