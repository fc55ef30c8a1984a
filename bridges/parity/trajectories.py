"""Runs a torch optimizer or an optax transformation on one seeded stream of gradients."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

from bridges import sources
from bridges.description.tensors import Array, to_numpy
from jaxoptim.core import compat
from jaxoptim.core.errors import ConfigError, MigrationError
from jaxoptim.core.names import Tree, map_named, named_leaves
from jaxoptim.core.optax_adapter import step
from jaxoptim.core.state import slots_by_name

Trajectory: TypeAlias = dict[tuple[str, str | None], Array]
"""The values after each step, stacked, by (parameter, slot). The parameter's own slot is None."""

MakeOptimizer: TypeAlias = Callable[[list[torch.nn.Parameter]], Any]


@dataclasses.dataclass(frozen=True)
class Problem:
    """Initial values, and the gradients for them.

    The gradients are a drift plus noise. They do not depend on the parameters, so rounding errors
    cannot feed back into them. L-BFGS evaluates the loss itself, so it gets a convex function
    instead.

    Attributes:
        start: The parameters, in the order in which torch gets them.
        scales: The size of each parameter's gradients.
        steps: The number of updates to make.
        seed: The seed for the gradients.
        sparse: Whether a third of the rows are absent from each gradient.
        precision: The dtype that is being checked. The reference itself runs in float64.
        has_metric: Whether a scheduler reads a metric after each step.
        maximize: Whether the loss is negated, for an optimizer that maximizes.
    """

    start: dict[str, Array]
    scales: dict[str, float]
    steps: int
    seed: int
    sparse: bool = False
    precision: Any = np.float64
    has_metric: bool = False
    maximize: bool = False

    @functools.cached_property
    def metrics(self) -> Array:
        """A noisy metric for each step, which sometimes reaches a new minimum or maximum."""
        noise = np.random.default_rng([self.seed, 2]).standard_normal(self.steps)
        return in_precision(np.exp(noise), np.float32)

    @functools.cached_property
    def gradients(self) -> dict[str, Array]:
        """All steps' gradients, stacked. They are float32, so both precisions get the same."""
        rng = np.random.default_rng(self.seed)

        def gradients(name: str, like: Array) -> Array:
            real, imaginary = rng.standard_normal((2, 1 + self.steps, *like.shape))
            draws = real + 1j * imaginary if np.iscomplexobj(like) else real
            rows = (self.steps, *like.shape[:1], *(1 for _ in like.shape[1:]))
            present = rng.random(rows) >= (1 / 3 if self.sparse else 0)
            drift, noise = 0.5 * draws[0], draws[1:]
            return in_precision(self.scales[name] * (drift + noise) * present, np.float32)

        return {name: gradients(name, value) for name, value in self.start.items()}

    def loss(self, params: dict[str, Any], convert: Callable[[Array], Any]) -> Any:
        """A smooth convex function, in whichever library `convert` makes arrays for."""
        # Equal curvatures would be a symmetry that rounding breaks, and L-BFGS magnifies that.
        rng, total = np.random.default_rng(self.seed), 0.0
        for name, start in self.start.items():
            param = params[name]
            for x in (param.real, param.imag) if np.iscomplexobj(start) else (param,):
                curvature = np.array(rng.uniform(0.05, 1, start.shape), np.float32)
                total += (convert(curvature) * ((1 + x * x) ** 0.5 + 0.1 * x * x)).sum()
        return -total if self.maximize else total


def in_precision(array: Any, dtype: Any) -> Array:
    """Converts `array` to `dtype`, or to the matching complex type."""
    return np.array(array, np.result_type(dtype, np.complex64) if np.iscomplexobj(array) else dtype)


def build_torch(
    make: MakeOptimizer, start: dict[str, Array], dtype: Any
) -> tuple[dict[str, torch.nn.Parameter], torch.optim.Optimizer, Any]:
    """Returns new parameters, and the optimizer and scheduler (or None) that `make` builds."""
    tensors = {name: torch.from_numpy(in_precision(value, dtype)) for name, value in start.items()}
    params = {name: torch.nn.Parameter(tensor) for name, tensor in tensors.items()}
    made = make(list(params.values())) if callable(make) else None
    optimizer, scheduler = made if isinstance(made, tuple) else (made, None)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ConfigError(
            "check_parity needs a function from a list of parameters to a torch optimizer, or to "
            "(optimizer, scheduler), such as lambda params: torch.optim.SGD(params, lr=0.1)."
        )
    return params, optimizer, scheduler


def run_torch(make: MakeOptimizer, problem: Problem, dtype: Any) -> Trajectory:
    """Returns the parameters and slots after each of torch's steps."""
    history = collections.defaultdict[tuple[str, str | None], list[Any]](list)
    grads = {n: torch.from_numpy(in_precision(g, dtype)) for n, g in problem.gradients.items()}
    with _default_dtype(dtype):
        params, optimizer, scheduler = build_torch(make, problem.start, dtype)
        kind, read = sources.nearest_kind(optimizer), _slot_reader(optimizer)
        evaluates = kind is not None and kind.needs_loss
        if kind is not None:
            kind.prepare(optimizer)
        for group in optimizer.param_groups:  # A default may depend on the dtype.
            group.update(kind.implied_arguments(group, (), problem.precision) if kind else {})

        def closure() -> Any:
            optimizer.zero_grad()
            loss = problem.loss(params, torch.from_numpy)
            loss.backward()
            return loss.detach()

        for index in range(problem.steps):
            for name, param in params.items():
                grad = grads[name][index]
                param.grad = grad.to_sparse(1) if problem.sparse else grad
            optimizer.step(closure) if evaluates else optimizer.step()
            if scheduler is not None:
                scheduler.step(*([float(problem.metrics[index])] if problem.has_metric else []))
            for name, param in params.items():
                slots = {} if evaluates else read(optimizer.state.get(param, {}))
                for slot, value in [*slots.items(), (None, param.data)]:
                    if isinstance(value, torch.Tensor | int | float):
                        history[name, slot].append(torch.as_tensor(value).clone())
    # A slot that torch made late has a shorter history, which ends where the others do.
    return {key: in_precision(to_numpy(torch.stack(history[key])), np.float64) for key in history}


def _slot_reader(optimizer: Any) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """Returns a function that gives a known optimizer's slots jaxoptim's names.

    Others keep theirs.
    """
    try:
        return sources.unwrap(optimizer).kind.renamed
    except MigrationError:
        return dict


def run_jax(
    tx: optax.GradientTransformation, problem: Problem, tree: Tree, dtype: Any, evaluates: bool
) -> Trajectory:
    """Returns the parameters and slots after each compiled step of `tx`, on a tree like `tree`."""

    def as_tree(values: dict[str, Array]) -> Tree:
        return map_named(lambda name, _: jnp.asarray(in_precision(values[name], dtype)), tree)

    def loss(params: Tree) -> jax.Array:
        return problem.loss(named_leaves(params), jnp.asarray)

    def advance(carry: tuple[Tree, Any], inputs: Any) -> tuple[tuple[Tree, Any], Any]:
        (params, state), (grads, metric) = carry, inputs
        extra = {"value": metric} if problem.has_metric else {}
        if evaluates:
            value, grads = jax.value_and_grad(loss)(params)
            grads = jax.tree.map(jnp.conj, grads)
            extra = {"value": value, "grad": grads, "value_fn": loss}
        params, state = step(tx, grads, state, params, **extra)
        return (params, state), (named_leaves(params), {} if evaluates else slots_by_name(state))

    def run(params: Tree, grads: Tree) -> Any:
        # A plain optax state may widen its dtypes at the first step, which a scan does not allow.
        start, metrics = (params, tx.init(params)), jnp.asarray(problem.metrics, dtype)
        after, _ = jax.eval_shape(advance, start, (params, metrics[0]))
        start = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), start, after)
        return jax.lax.scan(advance, start, (grads, metrics))[1]

    with compat.enable_x64(dtype == np.float64):
        params, slots = jax.jit(run)(as_tree(problem.start), as_tree(problem.gradients))
    values = {(name, slot): slots[name][slot] for name in slots for slot in slots[name]}
    values |= {(name, None): value for name, value in params.items()}
    return {key: in_precision(value, np.float64) for key, value in values.items()}


@contextlib.contextmanager
def _default_dtype(dtype: Any) -> Iterator[None]:
    """torch keeps scalars such as NAdam's mu_product in its default dtype, not the parameter's."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64 if dtype == np.float64 else torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)
