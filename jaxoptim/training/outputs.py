"""Collects the extra outputs of the loss function on the host, between two logs."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import serialization
from jax.experimental import multihost_utils

from jaxoptim.core.errors import ConfigError

_MAX_ON_DEVICE = 32


class Outputs:
    """The outputs of the batches since the last log."""

    def __init__(self, stored: str | None = None) -> None:
        self._on_device: list[Any] = []
        self._on_host: list[Any] = []
        if stored is not None:
            self._on_host = serialization.msgpack_restore(base64.b64decode(stored))

    def add(self, outputs: Sequence[Any]) -> None:
        """Adds the outputs of one step. Only old outputs are fetched, so this rarely waits."""
        self._on_device += [output for output in outputs if output is not None]
        while len(self._on_device) > _MAX_ON_DEVICE:
            self._on_host.append(_fetched(self._on_device.pop(0)))

    def take(self) -> Any:
        """Removes and returns all outputs, concatenated along their first axis. None if empty."""
        parts, self._on_host = self._all(), []
        return _joined(parts, "") if parts else None

    def stored(self) -> str:
        """The outputs as text for a checkpoint, so that a resumed run logs the same scores."""
        return base64.b64encode(serialization.msgpack_serialize(self._all())).decode()

    def _all(self) -> list[Any]:
        self._on_host, self._on_device = [*self._on_host, *map(_fetched, self._on_device)], []
        return self._on_host


def _fetched(output: Any) -> Any:
    """Converts `output` to dicts, lists and NumPy arrays, which msgpack restores unchanged."""
    if isinstance(output, Mapping) or hasattr(output, "_asdict"):
        items = output.items() if isinstance(output, Mapping) else output._asdict().items()
        return {str(key): _fetched(value) for key, value in items if value is not None}
    if isinstance(output, list | tuple):
        return [_fetched(value) for value in output]
    if not isinstance(output, jax.Array):
        raise ConfigError(
            f"loss_fn's outputs hold a {type(output).__name__}. Use arrays in dicts and tuples."
        )
    if not output.is_fully_addressable:
        output = multihost_utils.process_allgather(output, tiled=True)
    return np.atleast_1d(np.asarray(output))


def _joined(parts: Sequence[Any], path: str) -> Any:
    """Concatenates the outputs of several batches. A key may be missing from some of them."""
    if all(isinstance(part, dict) for part in parts):
        keys = dict.fromkeys(key for part in parts for key in part)
        return {k: _joined([p[k] for p in parts if k in p], f"{path}[{k!r}]") for k in keys}
    if all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):
        columns = enumerate(zip(*parts, strict=True))
        return tuple(_joined(column, f"{path}[{index}]") for index, column in columns)
    if all(isinstance(part, np.ndarray) and part.shape[1:] == parts[0].shape[1:] for part in parts):
        return np.concatenate(parts)
    raise ConfigError(
        f"loss_fn's outputs{path} cannot be joined, as the batches differ in more than the first "
        "axis. Give each kind of output its own key, and pad or flatten the other axes."
    )
