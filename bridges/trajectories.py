"""Runs a torch optimizer or an optax transformation on one seeded stream of gradients."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

from bridges.tensors import to_numpy
from jaxoptim.core.errors import ConfigError
from jaxoptim.core.names import Tree, map_named, named_leaves
from jaxoptim.core.state import slots_by_name
from jaxoptim.core.stock import step

Array: TypeAlias = np.ndarray[Any, Any]
Snapshot: TypeAlias = dict[tuple[str, str | None], Array]
"""Values after one step, by (parameter, slot). The parameter itself has the slot None."""

MakeOptimizer: TypeAlias = Callable[[list[torch.nn.Parameter]], Any]


@dataclasses.dataclass(frozen=True)
class Problem:
    """Starting values, and the gradients for them.

    Gradients are a drift plus noise and do not depend on the parameters, so one side's rounding
    cannot feed back. L-BFGS, which evaluates the loss itself, gets a convex function instead.

    Attributes:
        start: The parameters, in the order in which torch gets them.
        scales: The size of each parameter's gradients.
        steps: How many updates to make.
        seed: Seeds the gradients.
        sparse: Whether a third of the rows are absent from each gradient.
    """

    start: dict[str, Array]
    scales: dict[str, float]
    steps: int
    seed: int
    sparse: bool = False

    def gradients(self) -> Iterator[dict[str, Array]]:
        rng = np.random.default_rng(self.seed)

        def normal(like: Array) -> Array:
            real, imaginary = rng.standard_normal((2, *like.shape))
            return real + 1j * imaginary if np.iscomplexobj(like) else real

        def gradient(name: str, like: Array) -> Array:
            present = rng.random(like.shape[:1] + (1,) * (like.ndim - 1)) > self.sparse / 3
            value = self.scales[name] * (drifts[name] + normal(like)) * present
            return in_precision(value, np.float32)  # Both precisions get the very same numbers.

        drifts = {name: 0.5 * normal(value) for name, value in self.start.items()}
        for _ in range(self.steps):
            yield {name: gradient(name, value) for name, value in self.start.items()}

    def loss(self, params: dict[str, Any], convert: Callable[[Array], Any]) -> Any:
        """A smooth convex function, in whichever library `convert` makes arrays for."""
        total = 0.0
        for name, start in self.start.items():
            curvature = np.geomspace(0.01, 1, start.size, dtype=np.float32).reshape(start.shape)
            squares = (params[name] * params[name].conj()).real
            total += (convert(curvature) * ((1 + squares) ** 0.5 + 0.1 * squares)).sum()
        return total


def in_precision(array: Any, dtype: Any) -> Array:
    """`array` as `dtype`, or as the complex type that goes with it."""
    return np.array(array, np.result_type(dtype, np.complex64) if np.iscomplexobj(array) else dtype)


def build_torch(
    make: MakeOptimizer, start: dict[str, Array], dtype: Any
) -> tuple[dict[str, torch.nn.Parameter], torch.optim.Optimizer, Any]:
    """Fresh parameters, and the optimizer and scheduler (or None) that `make` builds on them."""
    tensors = {name: torch.from_numpy(in_precision(value, dtype)) for name, value in start.items()}
    params = {name: torch.nn.Parameter(tensor) for name, tensor in tensors.items()}
    made = make(list(params.values())) if callable(make) else None
    optimizer, scheduler = made if isinstance(made, tuple) else (made, None)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ConfigError(
            "check_parity needs a function from a list of parameters to a torch optimizer, or to "
            "(optimizer, scheduler), such as lambda params: torch.optim.Adam(params, lr=0.1)."
        )
    return params, optimizer, scheduler


def run_torch(make: MakeOptimizer, problem: Problem, dtype: Any) -> list[Snapshot]:
    """The parameters and slots after each of torch's steps."""
    snapshots = []
    with _default_dtype(dtype):
        params, optimizer, scheduler = build_torch(make, problem.start, dtype)
        evaluates = isinstance(optimizer, torch.optim.LBFGS)

        def closure() -> Any:
            optimizer.zero_grad()
            loss = problem.loss(params, torch.from_numpy)
            loss.backward()
            return loss.detach()

        for grads in problem.gradients():
            for name, param in params.items():
                grad = torch.from_numpy(in_precision(grads[name], dtype))
                param.grad = grad.to_sparse(1) if problem.sparse else grad
            optimizer.step(closure) if evaluates else optimizer.step()
            if scheduler is not None:
                scheduler.step()
            slots = {} if evaluates else {n: optimizer.state.get(p, {}) for n, p in params.items()}
            snapshots.append(_snapshot(params, slots, to_numpy))
    return snapshots


def run_jax(
    tx: optax.GradientTransformation, problem: Problem, tree: Tree, dtype: Any, evaluates: bool
) -> list[Snapshot]:
    """The parameters and slots after each jitted step of `tx`, on a tree like `tree`."""

    def as_tree(values: dict[str, Array]) -> Tree:
        return map_named(lambda name, _: jnp.asarray(in_precision(values[name], dtype)), tree)

    def loss(params: Tree) -> jax.Array:
        return problem.loss(named_leaves(params), jnp.asarray)

    @jax.jit
    def advance(params: Tree, state: Any, grads: Tree) -> tuple[Tree, Any, Any]:
        extra = {}
        if evaluates:
            value, grads = jax.value_and_grad(loss)(params)
            grads = jax.tree.map(jnp.conj, grads)
            extra = {"value": value, "grad": grads, "value_fn": loss}
        params, state = step(tx, grads, state, params, **extra)
        return params, state, {} if evaluates else slots_by_name(state)

    snapshots = []
    with jax.enable_x64(dtype == np.float64):
        params = as_tree(problem.start)
        state = tx.init(params)
        for grads in problem.gradients():
            params, state, slots = advance(params, state, as_tree(grads))
            snapshots.append(_snapshot(named_leaves(params), slots, np.asarray))
    return snapshots


def _snapshot(params: dict[str, Any], slots: dict[str, Any], read: Any) -> Snapshot:
    values = {(n, slot): value for n in slots for slot, value in slots[n].items()}
    values |= {(name, None): value for name, value in params.items()}
    numeric = {
        key: v for key, v in values.items() if isinstance(v, int | float) or hasattr(v, "shape")
    }
    return {key: in_precision(read(value), np.float64) for key, value in numeric.items()}


@contextlib.contextmanager
def _default_dtype(dtype: Any) -> Iterator[None]:
    """torch keeps scalars such as NAdam's mu_product in its default dtype, not the parameter's."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64 if dtype == np.float64 else torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)
