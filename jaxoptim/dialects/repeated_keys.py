"""Handles keys that appear more than once in a mapping of a config file."""

import collections
from collections.abc import Container, Sequence
from typing import Any

from jaxoptim.core.errors import ConfigError
from jaxoptim.dialects.messages import KeyPath, error_at


class RepeatedKeys:
    """Chooses one value of each repeated key, and records the key's path and lines in `found`.

    It keeps the last value, as the sources do, unless the key's path is in `first`.
    """

    def __init__(self, first: Container[KeyPath] = ()) -> None:
        self._first = first
        self.found: dict[KeyPath, list[int]] = {}

    def kept(self, keys: Sequence[Any], at: KeyPath, lines: Sequence[int] = ()) -> list[int]:
        """The positions to keep among the `keys` of the mapping at the path `at`."""
        positions = collections.defaultdict(list)
        for position, key in enumerate(keys):
            positions[key].append(position)
        for key, indices in positions.items():
            if len(indices) > 1:
                self.found[*at, key] = [lines[indices[0]], lines[indices[-1]]] if lines else []
        return [
            indices[0 if (*at, key) in self._first else -1] for key, indices in positions.items()
        ]

    def error(self, path: KeyPath) -> ConfigError:
        """The error for one of the keys that were found."""
        lines = " and ".join(map(str, self.found[path]))
        return error_at(path, f"is given twice{lines and f', on lines {lines}'}. Keep one")
