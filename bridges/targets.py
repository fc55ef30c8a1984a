"""The Flax model that a run moves into."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from flax import nnx

from jaxoptim.core.errors import MigrationError
from jaxoptim.core.names import Tree, named_leaves, with_leaves


@dataclasses.dataclass(frozen=True)
class Target:
    """A model's variables, real or abstract.

    Attributes:
        params: The tree of parameters.
        buffers: The tree of the other variables.
        buffer_paths: Each buffer's name in `buffers`, by its name without a Linen collection.
        statistics: The buffers that must be filled: running statistics.
    """

    params: Tree
    buffers: Tree
    buffer_paths: dict[str, str]
    statistics: set[str]

    def leaves(self, *, buffers: bool) -> dict[str, Any]:
        """The parameters or the buffers, by name."""
        if not buffers:
            return named_leaves(self.params)
        leaves = named_leaves(self.buffers)
        return {name: leaves[path] for name, path in self.buffer_paths.items()}

    def filled_buffers(self, values: dict[str, Any]) -> Tree:
        """`buffers` with these values. An NNX model keeps its other variables to itself."""
        by_path = {self.buffer_paths[name]: value for name, value in values.items()}
        buffers = self.buffers
        if isinstance(buffers, nnx.State):
            buffers = nnx.filter_state(buffers, lambda path, _: ".".join(map(str, path)) in by_path)
        return with_leaves(buffers, by_path)


def read_target(like: Any) -> Target:
    """Splits an NNX module, Linen variables or a tree of parameters into params and buffers."""
    if isinstance(like, nnx.Module):
        params, statistics, _ = nnx.state(like, nnx.Param, nnx.BatchStat, ...)
        buffers = nnx.state(like, nnx.Not(nnx.Any(nnx.Param, nnx.RngState)))
        paths = {name: name for name in named_leaves(buffers)}
        return Target(params, buffers, paths, set(named_leaves(statistics)))
    if not isinstance(like, Mapping):
        raise MigrationError(
            f"like= is a {type(like).__name__}. Pass an nnx.Module, or the variables that a Linen "
            "model's init returns."
        )
    if "params" not in like:
        return Target(like, {}, {}, set())
    collections = {key: tree for key, tree in like.items() if key != "params"}
    paths = {path.partition(".")[2]: path for path in named_leaves(collections)}
    return Target(like["params"], collections, paths, set(named_leaves(like.get("batch_stats"))))
