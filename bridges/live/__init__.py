"""From live torch objects to a `Run`."""

from bridges.live.migration import from_torch

__all__ = ["from_torch"]
