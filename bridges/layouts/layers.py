"""What is known about each type of torch layer. A new type is one entry of `LAYERS`."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from bridges.description.notes import Level, Note
from bridges.description.weights import Use, Weight
from bridges.layouts import layer_checks as checks
from bridges.layouts.adapters import factor_notes
from bridges.layouts.flax_model import Target
from bridges.layouts.leaf_mapping import Destination
from jaxoptim.core.errors import listing


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """A type of torch layer.

    Attributes:
        matches: Whether a torch module is of this type.
        kernels: The layouts that its weight may have in a leaf named `kernel`, the usual one first.
            If it is None, the shapes decide.
        check: Finds the settings in which a Flax layer may differ from it.
        is_table: Whether its weight has the same layout in torch and in Flax's layer of its type.
    """

    matches: Callable[[Any], bool]
    kernels: tuple[str, ...] | None = None
    check: checks.Check = lambda use, destination, ours: ()
    is_table: bool = False


def _is(*classes: type) -> Callable[[Any], bool]:
    return lambda module: isinstance(module, classes)


def _is_transposed_linear(module: Any) -> bool:
    """GPT-2's Conv1D is a Linear whose weight is (in, out), with `nf` outputs."""
    return hasattr(module, "nf") and any(cls.__name__ == "Conv1D" for cls in type(module).__mro__)


UNKNOWN = Layer(lambda module: True, check=checks.norm)
LAYERS = (
    Layer(_is_transposed_linear, ("same",)),
    Layer(_is(nn.Linear), ("kernel",), checks.linear),
    Layer(_is(nn.Conv1d, nn.Conv2d, nn.Conv3d), ("kernel",), checks.convolution),
    Layer(
        _is(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
        ("flipped", "kernel"),
        checks.transposed_convolution,
    ),
    Layer(_is(nn.MultiheadAttention), ("kernel",), checks.attention),
    Layer(_is(nn.Embedding, nn.EmbeddingBag), ("same", "kernel"), is_table=True),
    Layer(
        _is(
            *checks.BATCH_NORMS,
            *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
            *(nn.LayerNorm, nn.GroupNorm, nn.RMSNorm),
        ),
        check=checks.norm,
        is_table=True,
    ),
    UNKNOWN,
)


def layer_of(use: Use) -> Layer:
    """Returns the record of the layer that holds a weight."""
    return next(layer for layer in LAYERS if layer.matches(use.module))


def layer_notes(
    weights: Sequence[Weight], destinations: Mapping[str, Sequence[Destination]], target: Target
) -> list[Note]:
    """Returns a note for each setting that differs, or that may differ if the layer is unknown."""
    found = collections.defaultdict[tuple[str, str, Level], dict[str, None]](dict)
    for weight in weights:
        use = weight.uses[0]
        for destination in destinations[weight.name][:1]:
            ours = target.layers.get(target.by_name[destination.name].label.rpartition(".")[0])
            for note in layer_of(use).check(use, destination, ours):
                module = use.name.rpartition(".")[0] or "the model"
                found[note.text, note.remedy, note.level][module] = None
    notes = [
        Note(f"{text}: {listing(modules)}.", remedy, level)
        for (text, remedy, level), modules in found.items()
    ]
    return [
        *notes,
        *checks.flattening(weights, destinations),
        *factor_notes(weights, destinations, target),
    ]
