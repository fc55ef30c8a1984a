"""Temporarily replaces the tensors of a torch model."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch


@contextlib.contextmanager
def replaced_tensors(
    model: torch.nn.Module, replace: Callable[[Any], Any]
) -> Iterator[dict[int, Any]]:
    """Replaces each parameter and buffer with `replace(tensor)`, once for a tied tensor.

    Yields the replacements by the `id` of their originals. Afterwards, the attributes of each
    module are restored, so anything that a forward pass cached is removed.
    """
    own = [*model.parameters(), *model.buffers()]
    replaced = {id(tensor): replace(tensor) for tensor in own}
    saved = {module: dict(vars(module)) for module in model.modules()}
    try:
        for module, attributes in saved.items():
            for kind in ("_parameters", "_buffers"):
                vars(module)[kind] = {n: replaced.get(id(t)) for n, t in attributes[kind].items()}
        yield replaced
    finally:
        for module, attributes in saved.items():
            vars(module).clear()
            vars(module).update(attributes)
