"""Times optimizer steps side by side."""

import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import traverse_util
from shapes import Shapes

import jaxoptim

TORCH_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclasses.dataclass
class Contender:
    """`run` makes the steps that count as one, and waits for them."""

    run: Callable[[], object]
    compile_seconds: float | None = None
    rest_seconds: float = 0.0
    seconds: list[float] = dataclasses.field(default_factory=list)

    @property
    def median(self) -> float:
        return float(np.median(self.seconds))

    @property
    def spread(self) -> float:
        """The interquartile range, as a share of the median."""
        low, high = np.percentile(self.seconds, [25, 75])
        return float(high - low) / self.median


def random_arrays(shapes: Shapes, seed: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    return {name: rng.random(shape, np.float32) - 0.5 for name, shape in shapes.items()}


def in_jax(
    tx: optax.GradientTransformation,
    shapes: Shapes,
    *,
    fast: bool = False,
    grads: Any = None,
    calls: int = 1,
    nested: bool = False,
) -> Contender:
    """Jitted, donated steps: by `jaxoptim.step` if `fast`, else by update and apply_updates."""

    def advance(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        if fast:
            return jaxoptim.step(tx, grads, state, params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = jax.tree.map(jnp.array, random_arrays(shapes, 0))
    grads = jax.tree.map(jnp.array, random_arrays(shapes, 1) if grads is None else grads)
    if nested:  # As Flax holds them. Otherwise the trees are flat, with dotted names.
        params, grads = (traverse_util.unflatten_dict(tree, ".") for tree in (params, grads))
    carry = params, tx.init(params)
    start = time.perf_counter()
    compiled = jax.jit(advance, donate_argnums=(0, 1)).lower(*carry, grads).compile()
    compile_seconds = time.perf_counter() - start

    def run() -> None:
        nonlocal carry
        for _ in range(calls):
            carry = compiled(*carry, grads)
        jax.block_until_ready(carry[0])

    return Contender(run, compile_seconds)


def in_torch(
    make: Callable[[list[torch.Tensor]], torch.optim.Optimizer],
    shapes: Shapes,
    *,
    max_norm: float | None = None,
    grads: Mapping[str, torch.Tensor] | None = None,
) -> Contender:
    """Steps of a torch optimizer, after `clip_grad_norm_` if `max_norm` is given."""
    params = {n: torch.tensor(x, device=TORCH_DEVICE) for n, x in random_arrays(shapes, 0).items()}
    for name, grad in (grads or random_arrays(shapes, 1)).items():
        params[name].grad = torch.as_tensor(grad).to(TORCH_DEVICE)
    optimizer = make(list(params.values()))

    def run() -> None:
        if max_norm is not None:
            torch.nn.utils.clip_grad_norm_(params.values(), max_norm, foreach=True)
        optimizer.step()
        if TORCH_DEVICE == "cuda":
            torch.cuda.synchronize()

    return Contender(run, rest_seconds=0.03)  # Its idle threads spin, and would slow the next turn.


def race(contenders: Mapping[str, Contender], rounds: int) -> None:
    """Takes turns in a new order each round, so that a slow moment hits all alike."""
    rng, entrants = np.random.default_rng(0), list(contenders.values())
    for index in range(-2, rounds):  # Two rounds warm up.
        for turn in rng.permutation(len(entrants)):
            start = time.perf_counter()
            entrants[turn].run()
            if index >= 0:
                entrants[turn].seconds.append(time.perf_counter() - start)
            time.sleep(entrants[turn].rest_seconds)


def memory_bandwidth() -> float:
    """Bytes a second of x ← x + y in place on 256 MB arrays, by the faster of JAX and torch."""
    shapes: Shapes = {"x": (2**26,)}
    adders = {"jax": in_jax(optax.identity(), shapes), "torch": in_torch(torch.optim.SGD, shapes)}
    race(adders, 9)
    return 12 * 2**26 / min(adder.median for adder in adders.values())
