"""The record of one pass through a model: its loss, its modules' calls and its gradients."""

import dataclasses
from typing import Any

import jax

from bridges.description.tensors import Array

NEEDS_VALUES = (jax.errors.ConcretizationTypeError, jax.errors.NonConcreteBooleanIndexError)
"""What JAX raises if a model needs the value of a traced array in Python."""


@dataclasses.dataclass(eq=False)
class Call:
    """One call of a module.

    Attributes:
        name: The module's name. The whole model's is "".
        inputs: Its first floating-point argument, if it has one.
        outputs: Its floating-point results.
        inner: The names of the modules that it called, at any depth.
        kind: The name of its class.
        epsilon: A norm's epsilon.
        node: In torch, the autograd node of the first output.
        source: In torch, the autograd node of the input.
        matters: In torch, the entries of each output that the loss depends on.
    """

    name: str
    inputs: list[Array] = dataclasses.field(default_factory=list)
    outputs: list[Array] = dataclasses.field(default_factory=list)
    inner: set[str] = dataclasses.field(default_factory=set)
    kind: str = ""
    epsilon: float | None = None
    node: Any = None
    source: Any = None
    matters: dict[int, Array] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Pass:
    """A forward and a backward pass.

    Attributes:
        loss: The loss.
        calls: The modules' calls. Those of one module are in the order in which they ran.
        gradients: The gradients, by the name of the torch weight or of the Flax leaf.
        scans: In Flax, the carry after each step of each `jax.lax.scan`.
        node: In torch, the autograd node of the loss.
    """

    loss: Array
    calls: list[Call]
    gradients: dict[str, Any]
    scans: list[list[Call]] = dataclasses.field(default_factory=list)
    node: Any = None
