"""Times optimizer steps side by side, and prints the times as Markdown tables."""

import dataclasses
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import traverse_util
from shapes import Shapes

import jaxoptim

# By default JAX takes 75% of a GPU's memory at its first use, and torch needs some too.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

ON_ACCELERATOR = jax.default_backend() != "cpu"
TORCH_DEVICE = "cuda" if ON_ACCELERATOR and torch.cuda.is_available() else "cpu"
# A training loop queues the next step while the accelerator runs this one. So does a timing.
QUEUED_STEPS = 10 if ON_ACCELERATOR else 1


@dataclasses.dataclass
class Contender:
    """One implementation of the work. `run` makes `steps` steps and waits for them."""

    run: Callable[[], object]
    compile_seconds: float | None = None
    rest_seconds: float = 0.0
    steps: int = 1
    held_bytes: int | None = None
    seconds: list[float] = dataclasses.field(default_factory=list)

    @property
    def median(self) -> float:
        return float(np.median(self.seconds))

    @property
    def spread(self) -> float:
        """The interquartile range, as a share of the median."""
        low, high = np.percentile(self.seconds, [25, 75])
        return float(high - low) / self.median


@dataclasses.dataclass
class Table:
    """Contenders for one piece of work. The first is the baseline.

    Attributes:
        floor_bytes: The least memory traffic that a step needs, if that is the same for all.
        parameters: If given, the table shows the bytes that params and state hold for each.
    """

    title: str
    contenders: dict[str, Contender]
    floor_bytes: float | None = None
    rounds: int = 21
    parameters: int | None = None


Part = Callable[[], Iterator[Table | Callable[[], None]]]
"""Compiles and yields tables, or functions that measure and print their own. It times nothing."""


def random_arrays(shapes: Shapes, seed: int) -> dict[str, np.ndarray]:
    """Uniform values around 0. Contenders share these arrays, so copy them before a change."""
    return _random_arrays(tuple(shapes.items()), seed)


@functools.lru_cache(maxsize=2)  # One model's params and gradients.
def _random_arrays(shapes: tuple, seed: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    return {name: rng.random(shape, np.float32) - 0.5 for name, shape in shapes}


def in_jax(
    tx: optax.GradientTransformation,
    shapes: Shapes,
    *,
    fast: bool = False,
    grads: Any = None,
    calls: int = 1,
    nested: bool = False,
    dtype: Any = jnp.float32,
) -> Contender:
    """Jitted, donated steps: by `jaxoptim.step` if `fast`, else by update and apply_updates.

    The step is compiled now. Its arrays are allocated at the first run.
    """

    def advance(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        if fast:
            return jaxoptim.step(tx, grads, state, params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def arrange(flat: dict[str, Any]) -> Any:
        """Nests the tree as Flax does, or leaves it flat, with dotted names."""
        return traverse_util.unflatten_dict(flat, ".") if nested else flat

    def random_tree(seed: int) -> Any:
        arrays = random_arrays(shapes, seed)
        return arrange({name: jnp.array(x).astype(dtype) for name, x in arrays.items()})

    like = arrange({name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()})
    held = like, jax.eval_shape(tx.init, like)
    grads = None if grads is None else arrange(jax.tree.map(jnp.array, grads))
    start = time.perf_counter()
    lowered = jax.jit(advance, donate_argnums=(0, 1)).lower(*held, grads or like)
    compiled = lowered.compile()
    compile_seconds = time.perf_counter() - start
    carry = None

    def run() -> None:
        nonlocal carry, grads
        if carry is None:
            params, grads = random_tree(0), grads or random_tree(1)
            carry = params, tx.init(params)
        for _ in range(calls * QUEUED_STEPS):
            carry = compiled(*carry, grads)
        jax.block_until_ready(carry[0])

    held_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(held))
    return Contender(run, compile_seconds, steps=QUEUED_STEPS, held_bytes=held_bytes)


def in_torch(
    make: Callable[[list[torch.Tensor]], torch.optim.Optimizer],
    shapes: Shapes,
    *,
    max_norm: float | None = None,
    grads: Mapping[str, torch.Tensor] | None = None,
    dtype: torch.dtype = torch.float32,
) -> Contender:
    """Steps of a torch optimizer, after `clip_grad_norm_` if `max_norm` is given."""

    def random_tensors(seed: int) -> dict[str, torch.Tensor]:
        arrays = random_arrays(shapes, seed)
        return {name: torch.tensor(x, device=TORCH_DEVICE).to(dtype) for name, x in arrays.items()}

    @functools.cache
    def start() -> tuple[list[torch.Tensor], torch.optim.Optimizer]:
        params = random_tensors(0)
        for name, grad in (grads or random_tensors(1)).items():
            params[name].grad = grad.to(TORCH_DEVICE)
        return list(params.values()), make(list(params.values()))

    def run() -> None:
        params, optimizer = start()
        for _ in range(QUEUED_STEPS):
            if max_norm is not None:
                torch.nn.utils.clip_grad_norm_(params, max_norm, foreach=True)
            optimizer.step()
        if TORCH_DEVICE == "cuda":
            torch.cuda.synchronize()

    # On a CPU, torch's idle threads spin for a while, which would slow the next contender.
    return Contender(run, rest_seconds=0.03 if TORCH_DEVICE == "cpu" else 0, steps=QUEUED_STEPS)


def race(contenders: Mapping[str, Contender], rounds: int) -> None:
    """Runs the contenders in a new order each round, so that a slow moment hits all alike."""
    rng, entrants = np.random.default_rng(0), list(contenders.values())
    if ON_ACCELERATOR:
        rounds = max(rounds // QUEUED_STEPS, min(rounds, 11))
    for index in range(-2, rounds):  # Two rounds warm up.
        for turn in rng.permutation(len(entrants)):
            start = time.perf_counter()
            entrants[turn].run()
            if index >= 0:
                entrants[turn].seconds.append((time.perf_counter() - start) / entrants[turn].steps)
            time.sleep(entrants[turn].rest_seconds)


def memory_bandwidth() -> float:
    """Bytes a second of x ← x + y in place on 256 MB arrays, by the faster of JAX and torch."""
    shapes: Shapes = {"x": (2**26,)}
    adders = {"jax": in_jax(optax.identity(), shapes), "torch": in_torch(torch.optim.SGD, shapes)}
    race(adders, 9)
    return 12 * 2**26 / min(adder.median for adder in adders.values())


def show(table: Table | Callable[[], None], bandwidth: float) -> None:
    """Times a table's contenders and prints the result."""
    if not isinstance(table, Table):
        return table()
    race(table.contenders, table.rounds)
    baseline = next(iter(table.contenders.values())).median
    last = "Bytes held a parameter" if table.parameters else "Share of bandwidth"
    print(f"\n| {table.title} | Median | Spread | Speed | Compile | {last} |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, each in table.contenders.items():
        compile_time = f"{each.compile_seconds:.1f} s" if each.compile_seconds else ""
        share = f"{table.floor_bytes / each.median / bandwidth:.0%}" if table.floor_bytes else ""
        held = (
            f"{each.held_bytes / table.parameters:.2f}"
            if table.parameters and each.held_bytes
            else ""
        )
        print(
            f"| {name} | {each.median * 1e3:.{3 if ON_ACCELERATOR else 1}f} ms | {each.spread:.0%} "
            f"| {baseline / each.median:.2f}× | {compile_time} | {held or share} |",
            flush=True,
        )
    table.contenders.clear()  # Frees their arrays before the next table allocates its own.


def show_machine() -> float:
    """Prints the devices, the versions and the memory bandwidth, and returns the bandwidth."""
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, optax {optax.__version__},")
    print(f"torch {torch.__version__} on {TORCH_DEVICE}, {os.cpu_count()} cores.", flush=True)
    bandwidth = memory_bandwidth()
    print(f"Memory bandwidth: {bandwidth / 1e9:.1f} GB/s.", flush=True)
    return bandwidth


def main(parts: Mapping[str, Part], names: list[str] | None = None) -> None:
    """Runs the named parts, by default those on the command line. No name means all parts."""
    names = sys.argv[1:] if names is None else names
    if unknown := set(names) - set(parts):
        sys.exit(f"Unknown parts {sorted(unknown)}. Choose from {', '.join(parts)}.")
    bandwidth = show_machine()
    for name in names or parts:
        for table in parts[name]():
            show(table, bandwidth)
