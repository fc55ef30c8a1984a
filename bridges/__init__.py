"""Moves a training run between PyTorch and JAX, and checks that both compute the same results."""

import importlib
from typing import TYPE_CHECKING, Any

from bridges.extras import naming_extras

if TYPE_CHECKING:
    from bridges.api.from_torch import from_torch
    from bridges.api.load import load
    from bridges.api.to_torch import to_torch, to_trainer
    from bridges.models.as_jax import as_jax
    from bridges.models.check import check_model
    from bridges.models.report import ModelReport
    from bridges.parity.optimizer import check_parity
    from bridges.parity.report import ParityReport

__all__ = [
    "ModelReport",
    "ParityReport",
    "as_jax",
    "check_model",
    "check_parity",
    "from_torch",
    "load",
    "to_torch",
    "to_trainer",
]

# torch is optional and takes seconds to import, so it is imported only when a name needs it.
_HOMES = {
    "ModelReport": "models.report",
    "ParityReport": "parity.report",
    "as_jax": "models.as_jax",
    "check_model": "models.check",
    "check_parity": "parity.optimizer",
    "from_torch": "api.from_torch",
    "load": "api.load",
    "to_torch": "api.to_torch",
    "to_trainer": "api.to_torch",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bridges' has no attribute {name!r}")
    with naming_extras(f"bridges.{name}"):
        return getattr(importlib.import_module(f"bridges.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
