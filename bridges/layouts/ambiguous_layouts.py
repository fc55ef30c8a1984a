"""Decides the layout of a weight whose shape fits more than one layout."""

import collections
from collections.abc import Mapping
from typing import TypeAlias

from flax import nnx

from bridges.description.notes import Level, Note, Question
from bridges.description.weights import Weight
from bridges.layouts.flax_model import Target
from bridges.layouts.layers import UNKNOWN, layer_of
from bridges.layouts.leaf_mapping import Destination
from jaxoptim.core.errors import listing
from jaxoptim.core.names import lineage

Choices: TypeAlias = list[tuple[Destination, ...]]
"""A weight's destinations for each layout that fits, with the usual layout first."""

_GPT2_MODULES = {"c_attn", "c_proj", "c_fc", "q_attn"}
_MATRICES = {"kernel": "Linear's (out, in)", "same": "the (in, out) of GPT-2's Conv1D"}
_WINDOWS = {
    "kernel": "a Conv, or a ConvTranspose with transpose_kernel=True",
    "flipped": "a ConvTranspose with transpose_kernel=False",
}


def choose_layouts(
    choices: Mapping[Weight, Choices], target: Target, notes: list[Note]
) -> dict[str, tuple[Destination, ...]]:
    """Chooses one layout for each weight, and adds a note for each uncertain choice."""
    seen = _layouts_seen(choices)
    certain = collections.defaultdict(set)
    for weight, ((destination, *_), *others) in choices.items():
        if not others and len(weight.shape) > 1 and not layer_of(weight.uses[0]).is_table:
            certain[destination.attribute].add(destination.layout)
    chosen, assumed = {}, collections.defaultdict(list)
    for weight, ways in choices.items():
        by_layout = {destinations[0].layout: destinations for destinations in ways}
        layout, reason = ways[0][0].layout, None
        if len(ways) > 1 and max(weight.shape) > 1 and ways[0][0].attribute != "kernel":
            layout, reason = _like_same_name(weight, by_layout, certain[ways[0][0].attribute])
        elif len(ways) > 1 and len(weight.shape) > 2:
            layout, reason = _window(weight, ways[0][0], target)
        elif len(ways) > 1 and max(weight.shape) > 1:
            layout, reason = _matrix(weight, seen)
        chosen[weight.name] = by_layout[layout]
        if reason is not None:
            other = next(each for each in by_layout if each != layout)
            assumed[reason, other].append(weight.name)
    notes.extend(
        Note(
            f"{reason}: {listing(names)}.",
            "If that is wrong, give each the other layout, as in {convert}.",
            Level.ASSUMPTION,
            convert={names[0]: other},
        )
        for (reason, other), names in assumed.items()
    )
    return chosen


def _like_same_name(
    weight: Weight, fitting: Mapping[str, object], seen: set[str]
) -> tuple[str, str]:
    """Infers the layout of a leaf with a custom name from the other leaves with that name."""
    if len(seen) != 1 or not seen <= set(fitting):
        raise Question(
            f"{weight.name!r} fits its leaf in the layouts {list(fitting)}, and the leaf's name "
            "does not say which.",
            "Pass {convert} for Flax's (in, out), or 'same' for torch's.",
            convert={weight.name: "kernel"},
        )
    (layout,) = seen
    return (
        layout,
        f"These are assumed to have the layout {layout!r}, like the other leaves with their name",
    )


def _layouts_seen(choices: Mapping[Weight, Choices]) -> dict[str, set[str]]:
    """Returns, for each module, the layouts of its kernels whose shapes are unambiguous."""
    seen = collections.defaultdict(set)
    for weight, ((destination, *_), *others) in choices.items():
        is_kernel = len(weight.shape) == 2 and destination.attribute == "kernel"
        is_unknown = all(layer_of(use) is UNKNOWN for use in weight.uses)
        if is_kernel and is_unknown and not others and destination.layout in _MATRICES:
            for module in lineage(weight.name):
                seen[module].add(destination.layout)
    return seen


def _matrix(weight: Weight, seen: Mapping[str, set[str]]) -> tuple[str, str]:
    """Chooses between Linear and GPT-2's Conv1D, by the nearest kernels that are not square."""
    nearest = next((seen[module] for module in lineage(weight.name) if module in seen), set())
    if len(nearest) > 1 or (not nearest and _GPT2_MODULES & set(weight.name.split("."))):
        raise Question(
            f"{weight.name!r} is square, so it may have {' or '.join(_MATRICES.values())}, and "
            "its neighbours do not say which.",
            "Pass {convert} for Linear, or 'same' for Conv1D. Globs work too.",
            convert={weight.name: "kernel"},
        )
    layout = next(iter(nearest), "kernel")
    why = "as their nearest neighbours have" if nearest else "with no evidence either way"
    return layout, (
        f"These square weights of unknown layers are assumed to have {_MATRICES[layout]}, {why}"
    )


def _window(weight: Weight, usual: Destination, target: Target) -> tuple[str, str | None]:
    """Chooses between an ordinary and a transposed convolution's kernel, by the Flax layer."""
    module = usual.name.rpartition(".")[0]
    layer = target.layers.get(module)
    if isinstance(layer, nnx.ConvTranspose):
        return "kernel" if layer.transpose_kernel else "flipped", None
    if isinstance(layer, nnx.Conv):  # With a dilated input, it acts as a transposed one.
        dilated = layer.input_dilation not in (None, 1, (1,) * len(layer.kernel_size))
        return "flipped" if dilated else usual.layout, None
    layout = "flipped" if "ConvTranspose" in module.rpartition(".")[2] else usual.layout
    return layout, (
        f"These kernels fit two layouts, and their Flax layer is assumed to be {_WINDOWS[layout]}"
    )
