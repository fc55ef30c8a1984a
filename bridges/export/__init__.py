"""From a `Run` back into live torch objects."""

from bridges.export.filling import to_torch

__all__ = ["to_torch"]
