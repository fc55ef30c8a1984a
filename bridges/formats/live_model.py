"""Reads the weights of a live torch model."""

from collections.abc import Callable, Iterator

import torch
from torch import nn

from bridges.description.names import WRAPPER_LEVELS
from bridges.description.tensors import Tensor, as_tensor
from bridges.description.weights import Use, Weight
from bridges.sources import SOURCES
from jaxoptim.core.errors import MigrationError


def read_model(
    model: nn.Module, values: Callable[[str, torch.Tensor], Tensor] | None = None
) -> list[Weight]:
    """Returns the model's parameters and persistent buffers, each once.

    `values` takes the name and the tensor of a weight, and returns the values to use instead.
    """
    if not isinstance(model, nn.Module):
        raise MigrationError(
            f"The model has the type {type(model).__name__}. Pass the torch.nn.Module. To read a "
            "checkpoint from its files, use bridges.load."
        )
    weights: dict[int, Weight] = {}
    factors: dict[int, float] = {}
    for prefix, module in _modules(model, ""):
        for source in SOURCES:
            factors |= source.adapter_factors(module)
        for attribute, live in [*module._parameters.items(), *module._buffers.items()]:
            if live is None or attribute in module._non_persistent_buffers_set:
                continue
            if id(live) not in weights:
                tensor, is_buffer = (
                    (values or _own)(prefix + attribute, live),
                    attribute in module._buffers,
                )
                weights[id(live)] = Weight(
                    tensor, [], is_buffer, not live.requires_grad, live, factors.get(id(live))
                )
            weights[id(live)].uses.append(Use(prefix + attribute, module))
    return list(weights.values())


def _own(name: str, tensor: torch.Tensor) -> Tensor:
    if tensor.is_meta or nn.parameter.is_lazy(tensor):
        raise MigrationError(f"{name!r} has no values yet. Load or initialize the model first.")
    return as_tensor(tensor)


def _modules(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Yields every module with its path, without the levels that wrappers add."""
    yield prefix, module
    is_parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    for name, child in module._modules.items():
        if child is not None:
            is_added = is_parallel or name in WRAPPER_LEVELS
            yield from _modules(child, prefix if is_added else f"{prefix}{name}.")
