"""Builds the NNX or Linen model that the loss function receives from the arrays of a step."""

import dataclasses
from typing import Any, Protocol

import flax.linen as nn
import jax
from flax import nnx

from jaxoptim.core.names import Tree


class Binding(Protocol):
    """The part of a model that holds no arrays. It is a static argument of the jitted step."""

    def bind(self, params: Tree, fixed: Tree, buffers: Tree, calls: jax.Array) -> Any:
        """The model with these variables, after `calls` steps."""

    def variables(self, model: Any) -> Tree:
        """The variables that the model now holds."""


@dataclasses.dataclass(frozen=True)
class NnxBinding:
    graph: nnx.GraphDef[Any]

    def bind(self, params: Tree, fixed: Tree, buffers: Tree, calls: jax.Array) -> nnx.Module:
        return nnx.merge(self.graph, params, fixed, buffers, copy=True)

    def variables(self, model: nnx.Module) -> Tree:
        return nnx.state(model)


@dataclasses.dataclass(frozen=True, eq=False)
class LinenBinding:
    module: nn.Module
    seed: int

    def bind(self, params: Tree, fixed: Tree, buffers: Tree, calls: jax.Array) -> nn.Module:
        # Linen uses the "params" stream for any stream that it was not given, such as "dropout".
        rngs = {"params": jax.random.fold_in(jax.random.key(self.seed), calls)}
        return self.module.bind({"params": params, **buffers}, rngs=rngs, mutable=list(buffers))

    def variables(self, model: nn.Module) -> Tree:
        return model.variables
