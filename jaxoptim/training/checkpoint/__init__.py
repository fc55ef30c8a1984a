"""Orbax checkpoints that are keyed by name and need no target tree."""

from jaxoptim.training.checkpoint.restoring import restore
from jaxoptim.training.checkpoint.saving import save

__all__ = ["restore", "save"]
