"""The weights of a torch model, with their names and the layers that hold them."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import nn

from jaxoptim.core.errors import MigrationError

Layer: TypeAlias = Literal[
    "linear",
    "gpt2_conv1d",
    "conv",
    "conv_transpose",
    "attention",
    "embedding",
    "norm",
    "other",
    "unknown",
]

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class Skeleton(nn.Module):
    """Holds a checkpoint's tensors under their names, where the layer's type is unknown."""


_LAYERS: dict[Layer, tuple[type[nn.Module], ...]] = {
    "unknown": (Skeleton,),
    "linear": (nn.Linear,),
    "conv": (nn.Conv1d, nn.Conv2d, nn.Conv3d),
    "conv_transpose": (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    "attention": (nn.MultiheadAttention,),
    "embedding": (nn.Embedding, nn.EmbeddingBag),
    "norm": (
        *BATCH_NORMS,
        *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
        *(nn.LayerNorm, nn.GroupNorm, nn.RMSNorm),
    ),
}


class Use(NamedTuple):
    """One place where a model holds a tensor."""

    name: str
    layer: Layer
    module: Any = None


@dataclasses.dataclass(frozen=True, eq=False)
class Weight:
    """A parameter or buffer. A tied one has several uses, and goes by the name of the first."""

    tensor: torch.Tensor
    is_buffer: bool
    uses: list[Use]

    @property
    def name(self) -> str:
        return self.uses[0].name

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def has_known_layer(self) -> bool:
        return any(use.layer not in ("other", "unknown") for use in self.uses)

    @property
    def is_trainable(self) -> bool:
        """Whether it surely is. A checkpoint does not tell parameters from buffers."""
        return self.tensor.requires_grad and self.uses[0].layer != "unknown"


def read_weights(model: nn.Module) -> list[Weight]:
    """The model's parameters and persistent buffers, each once."""
    weights: dict[int, Weight] = {}
    for prefix, module in _modules(model, ""):
        layer = _layer(module)
        for attribute, tensor in [*module._parameters.items(), *module._buffers.items()]:
            if tensor is None or attribute in module._non_persistent_buffers_set:
                continue
            if tensor.is_meta or nn.parameter.is_lazy(tensor):
                raise MigrationError(
                    f"{prefix + attribute!r} has no values yet. Load or initialize the model first."
                )
            weight = Weight(tensor, attribute in module._buffers, [])
            use = Use(prefix + attribute, layer, module)
            weights.setdefault(id(tensor), weight).uses.append(use)
    return list(weights.values())


def _layer(module: nn.Module) -> Layer:
    # transformers' Conv1D is a Linear whose weight is (in, out), with `nf` outputs.
    if hasattr(module, "nf") and any(cls.__name__ == "Conv1D" for cls in type(module).__mro__):
        return "gpt2_conv1d"
    return next((kind for kind, classes in _LAYERS.items() if isinstance(module, classes)), "other")


def _modules(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Every path to a module, without the levels that `torch.compile` and DataParallel add."""
    yield prefix, module
    parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    for name, child in module._modules.items():
        if child is not None:
            yield from _modules(
                child, prefix if parallel or name == "_orig_mod" else f"{prefix}{name}."
            )
