"""Checks a live optimizer whose class a user has registered."""

import inspect

import torch

from bridges.sources.torch_optimizer import TorchOptimizer
from jaxoptim.core.errors import MigrationError, listing


def check_registered(kind: TorchOptimizer, optimizer: torch.optim.Optimizer) -> None:
    """Raises if a setting would be lost between a user's class and its factory."""
    stored = set(optimizer.defaults)
    if lost := sorted(stored - kind.settings):
        raise MigrationError(
            f"{kind.entry.name} has the settings {listing(lost)} in torch, which its factory "
            "does not take. Add them to the factory, or to the spelling= or fixed= of "
            "jaxoptim.extend.register."
        )
    taken = inspect.signature(kind.torch_class).parameters
    if hidden := sorted((kind.arguments - stored) & set(taken)):
        raise MigrationError(
            f"{kind.entry.name} keeps {listing(hidden)} outside its groups in torch, where "
            "neither the bridge nor a checkpoint finds them. Add them to the class's "
            "defaults."
        )
