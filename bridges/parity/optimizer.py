"""Checks that an optax transformation computes what a torch optimizer does."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax
import torch

from bridges import sources
from bridges.description.tensors import Array, to_numpy
from bridges.parity.report import ParityReport
from bridges.parity.trajectories import (
    MakeOptimizer,
    Problem,
    Trajectory,
    build_torch,
    in_precision,
    run_jax,
    run_torch,
)
from jaxoptim.core.errors import ConfigError, MigrationError
from jaxoptim.core.fields import NonNegativeNumber, PositiveCount, checked
from jaxoptim.core.names import Tree, named_leaves
from jaxoptim.core.optax_adapter import stage_of

_SHAPES = {"weight": (8, 6), "tiny": (5, 7), "bias": (8,), "conv": (4, 3, 2, 2)}
_TINY = 1e-4  # Small gradients reveal where a formula adds ε.


def check_parity(
    make_torch_optimizer: MakeOptimizer,
    tx: optax.GradientTransformation,
    params: Tree = None,
    *,
    steps: int | None = None,
    dtype: Any = None,
    bound: float | None = None,
    gradient_scale: float = 1.0,
    seed: int = 0,
) -> ParityReport:
    """Runs a torch optimizer and an optax transformation on the same gradients, and compares them.

        check_parity(lambda params: torch.optim.RMSprop(params), optax.rmsprop(0.01))

    The reference is torch in float64. The largest error that passes depends on the precision:

    - In float64 it is 1e-9. The exceptions are L-BFGS (1e-6), Muon, which rounds to bfloat16 inside
      (1e-3), and the original classes of Cerebras and SLM-Lab's original RAdam, which compute in
      float32 (1e-4).
    - In float32 it is twice torch's own float32 error, plus 1e-6.

    Args:
        make_torch_optimizer: A function from a list of parameters to an optimizer, or to
            `(optimizer, scheduler)`. It is called more than once. With `ReduceLROnPlateau`, both
            sides get the same synthetic metric, and `tx` gets it as `value=`.
        tx: Any optax transformation. It runs under `jit`, on JAX's default device.
        params: The tree of initial values, for a `tx` with towers or masks. torch gets the leaves
            of a flat dict in the dict's order, and the leaves of any other tree in JAX's order. The
            default is a few small arrays, one of which has tiny gradients.
        steps: The number of updates to compare. The default is 200 in float64, 1,000 in float32,
            and 20 for L-BFGS.
        dtype: "float64" or "float32". The default is float64, except on a TPU.
        bound: The largest error that passes, instead of the bounds above.
        gradient_scale: The size of the gradients.
        seed: The seed for the initial values and the gradients.

    Returns:
        A report that is true if the two agree. Otherwise it says where they first differ.

    Raises:
        jaxoptim.ConfigError: If an argument is invalid.
    """
    stage_of(tx)
    dtype = _precision(dtype)
    steps = checked("check_parity", "steps", steps, PositiveCount | None)
    bound = checked("check_parity", "bound", bound, NonNegativeNumber | None)
    start = _default_params(make_torch_optimizer, seed) if params is None else _start(params)
    _, optimizer, scheduler = build_torch(make_torch_optimizer, start, np.float64)
    kind = sources.nearest_kind(optimizer)
    evaluates, sparse = bool(kind and kind.needs_loss), bool(kind and kind.sparse)
    if steps is None:
        steps = 20 if evaluates else 200 if dtype == np.float64 else 1000
        steps = min(steps, getattr(scheduler, "total_steps", steps))
    scales = {n: gradient_scale * (_TINY if params is None and n == "tiny" else 1) for n in start}
    has_metric = isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
    if has_metric and evaluates:
        raise ConfigError(
            "check_parity has one value= for both the optimizer's loss and ReduceLROnPlateau's "
            "metric. Check the optimizer alone, and the scheduler with another optimizer."
        )
    maximize = bool(optimizer.defaults.get("maximize"))
    problem = Problem(start, scales, steps, seed, sparse, dtype, has_metric, maximize)

    reference = run_torch(make_torch_optimizer, problem, np.float64)
    ours = run_jax(tx, problem, start if params is None else params, dtype, evaluates)
    errors = _errors(ours, reference, start)
    if bound is None and dtype == np.float64:
        bound = _float64_bound(optimizer, evaluates)
    if bound is not None:
        return _report(errors, dict.fromkeys((slot for _, slot in errors), bound), steps)
    own = _errors(run_torch(make_torch_optimizer, problem, np.float32), reference, start)
    return _report(errors, {slot: 2 * _worst(own, slot) + 1e-6 for _, slot in errors}, steps)


def _float64_bound(optimizer: torch.optim.Optimizer, evaluates: bool) -> float:
    try:
        parts = sources.unwrap(optimizer)
    except MigrationError:
        return 1e-6 if evaluates else 1e-9
    return (parts.origin == "original" and parts.kind.original_bound) or parts.kind.bound


def _precision(dtype: Any) -> Any:
    if dtype is None:
        return np.float32 if jax.default_backend() == "tpu" else np.float64
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if name not in ("float32", "float64"):
        raise ConfigError(f"check_parity: dtype should be 'float32' or 'float64', not {dtype!r}.")
    return getattr(np, name)


def _default_params(make: MakeOptimizer, seed: int) -> dict[str, Array]:
    rng = np.random.default_rng([seed, 1])
    start = {n: in_precision(rng.standard_normal(s), np.float32) for n, s in _SHAPES.items()}
    try:
        build_torch(make, start, np.float64)
    except (ValueError, IndexError):  # Some accept only matrices. Other errors will recur.
        return {name: value for name, value in start.items() if value.ndim == 2}
    return start


def _start(params: Tree) -> dict[str, Array]:
    leaves = named_leaves(params)
    order = params if isinstance(params, Mapping) and set(params) == set(leaves) else leaves
    return {name: in_precision(to_numpy(leaves[name]), np.float32) for name in order}


Errors = dict[tuple[str, str | None], Array]
"""The error after each step, by (parameter, slot)."""


def _errors(run: Trajectory, reference: Trajectory, start: dict[str, Array]) -> Errors:
    """Returns the errors, relative to how far torch moved the parameters or to the slot's size."""
    gaps, sizes = {}, dict[str | None, float]()
    for name, slot in (key for key in run if key in reference):
        ours, theirs = run[name, slot], reference[name, slot]
        late = len(ours) - len(theirs)
        same_shape = ours.shape[1:] == theirs.shape[1:]
        gap = largest(ours[late:] - theirs) if same_shape else np.full(len(theirs), np.inf)
        gaps[name, slot] = np.pad(gap, (late, 0))
        size = largest(theirs - start[name] if slot is None else theirs).max()
        sizes[slot] = max(sizes.get(slot, 0.0), size)
    with np.errstate(invalid="ignore"):
        return {key: gap / (sizes[key[1]] or 1.0) for key, gap in gaps.items()}


def largest(stacked: Array) -> Array:
    """Returns the largest magnitude at each step. NaN counts as infinite."""
    magnitudes = np.nan_to_num(np.abs(stacked), nan=np.inf, posinf=np.inf)
    return magnitudes.max(axis=tuple(range(1, stacked.ndim)), initial=0)


def _worst(errors: Errors, slot: str | None) -> float:
    return max((float(e.max()) for (_, s), e in errors.items() if s == slot), default=0.0)


def _report(errors: Errors, bounds: dict[str | None, float], steps: int) -> ParityReport:
    # An infinite error means NaN on one side. It fails every bound.
    passed = {key: np.isfinite(e) & (e <= bounds[key[1]]) for key, e in errors.items()}
    misses = {key: int(np.argmin(fine)) + 1 for key, fine in passed.items() if not fine.all()}
    if not misses:
        return ParityReport(_worst(errors, None), bounds[None], steps)
    # A slot is the more likely cause, so at the same step it is reported before its parameter.
    first = min(misses, key=lambda key: (misses[key], key[1] is None))
    own = () if first[1] is None else (_worst(errors, first[1]), bounds[first[1]])
    return ParityReport(_worst(errors, None), bounds[None], steps, misses[first], *first, *own)
