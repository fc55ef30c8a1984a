"""Times jaxoptim, optax and torch on JAX's default device, and prints Markdown tables.

Run all of it with `make bench`, or name the parts: `python benchmarks/speed.py adamw rows`.
"""

import functools
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import harness
import jax
import jax.numpy as jnp
import numpy as np
import optax
import shapes
import torch
from flax import nnx
from harness import Contender, Table, in_jax, in_torch

import bridges
import jaxoptim

RATE = 1e-4
NAMESAKES = ("sgd", "adam", "adamax", "nadam", "radam", "rmsprop", "adagrad", "adadelta", "rprop")
NAMESAKES += ("adafactor", "lamb", "lion", "muon")
TABLE_SHAPES = [(10**6, 16), (10**6, 32), (800_000, 48), (10**6, 64), (10**6, 128), (500_000, 256)]


def size(model: shapes.Shapes) -> int:
    return sum(map(math.prod, model.values()))


def ours(tx: optax.GradientTransformation, model: shapes.Shapes, **options: object) -> dict:
    return {
        "jaxoptim.step": in_jax(tx, model, fast=True, **options),
        "jaxoptim update": in_jax(tx, model, **options),
    }


def torch_adamw(**implementation: bool) -> Callable:
    return functools.partial(torch.optim.AdamW, lr=RATE, **implementation)


def adamw_table(name: str, model: shapes.Shapes, rounds: int) -> Table:
    contenders = {
        "optax": in_jax(optax.adamw(RATE), model),
        **ours(jaxoptim.adamw(RATE), model),
        "torch default": in_torch(torch_adamw(), model),
        "torch foreach": in_torch(torch_adamw(foreach=True), model),
        "torch fused": in_torch(torch_adamw(fused=True), model),
    }
    return Table(f"AdamW, {name}", contenders, 28 * size(model), rounds)


def adamw() -> Iterator[Table]:
    yield adamw_table("MiniLM", shapes.minilm(), 101)


def gpt2() -> Iterator[Table]:
    yield adamw_table("GPT-2", shapes.gpt2(), 21)


def compact_table(name: str, model: shapes.Shapes) -> Table:
    def step(tx: optax.GradientTransformation, dtype: type = jnp.float32) -> Contender:
        return in_jax(tx, model, fast=True, dtype=dtype)

    tx, half = jaxoptim.adamw(RATE), jnp.bfloat16
    contenders = {
        "float32: optax": in_jax(optax.adamw(RATE), model),
        "float32: optax, bfloat16 mu_dtype": in_jax(optax.adamw(RATE, mu_dtype=half), model),
        "float32: torch fused": in_torch(torch_adamw(fused=True), model),
        "float32: jaxoptim": step(tx),
        "float32: compact, bfloat16 slots": step(jaxoptim.compact(tx, slots="bfloat16")),
        "float32: compact, int8 slots": step(jaxoptim.compact(tx, slots="int8")),
        "bfloat16: master_weights": step(jaxoptim.master_weights(tx), half),
        "bfloat16: compact, bfloat16 slots": step(jaxoptim.compact(tx, slots="bfloat16"), half),
        "bfloat16: compact, int8 slots": step(jaxoptim.compact(tx, slots="int8"), half),
    }
    return Table(f"AdamW by the params' dtype, {name}", contenders, parameters=size(model))


def compact() -> Iterator[Table]:
    if harness.ON_ACCELERATOR:  # There, launching MiniLM's kernels takes longer than running them.
        yield compact_table("one layer of Llama 2 7B", shapes.llama_layer())
        yield compact_table("GPT-2", shapes.gpt2())
    else:
        yield compact_table("MiniLM", shapes.minilm())


def guard() -> Iterator[Table]:
    model = shapes.minilm()
    plain = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(RATE))
    contenders = {
        "optax": in_jax(optax.apply_if_finite(plain, 10), model),
        **ours(jaxoptim.guard(jaxoptim.adamw(RATE), 1.0), model),
        "torch clip + fused": in_torch(torch_adamw(fused=True), model, max_norm=1.0),
    }
    yield Table(
        "Clipping, the non-finite skip and AdamW, MiniLM", contenders, 32 * size(model), 101
    )


def accumulate() -> Iterator[Table]:
    model = shapes.minilm()
    plain = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(RATE))
    contenders = {
        "optax": in_jax(optax.MultiSteps(plain, 4).gradient_transformation(), model, calls=4),
        **ours(jaxoptim.accumulate(jaxoptim.guard(jaxoptim.adamw(RATE), 1.0), 4), model, calls=4),
    }
    floor = (3 * 12 + 44) * size(model)
    yield Table("Four micro-batches, clipping and AdamW, MiniLM", contenders, floor)


def lookup(height: int, width: int) -> tuple[shapes.Shapes, dict, dict]:
    """A table's shape, and a gradient of 4,096 of its rows for jaxoptim and for torch."""
    rng = np.random.default_rng(0)
    indices, values = rng.integers(0, height, 4096), rng.random((4096, width), np.float32)
    sparse = torch.sparse_coo_tensor(indices[None], values, (height, width), check_invariants=True)
    return {"table": (height, width)}, {"table": jaxoptim.Rows(indices, values)}, {"table": sparse}


def rows() -> Iterator[Table]:
    (table, grads, sparse), (tall_table, tall_grads, _) = lookup(10**6, 64), lookup(10**7, 64)
    tx = jaxoptim.sparse_adam(RATE)
    contenders = {
        "optax, dense": in_jax(optax.adam(RATE), table),
        **ours(tx, table, grads=grads),
        "jaxoptim.step, 10 M rows": in_jax(tx, tall_table, fast=True, grads=tall_grads),
        "torch SparseAdam": in_torch(torch.optim.SparseAdam, table, grads=sparse),
    }
    yield Table("Adam on 4,096 rows of a 1 M × 64 table", contenders, rounds=201)


def widths() -> Iterator[Table]:
    for height, width in TABLE_SHAPES:
        table, grads, sparse = lookup(height, width)
        contenders = {
            "torch SparseAdam": in_torch(torch.optim.SparseAdam, table, grads=sparse),
            "jaxoptim.step": in_jax(jaxoptim.sparse_adam(RATE), table, fast=True, grads=grads),
        }
        yield Table(f"Adam on 4,096 rows of {height:,} × {width}", contenders, rounds=101)


class Recommender(nnx.Module):
    def __init__(self, embed: type[nnx.Embed], height: int) -> None:
        rngs = nnx.Rngs(0)
        self.user, self.item = embed(height, 16, rngs=rngs), embed(height, 16, rngs=rngs)
        self.trunk, self.head = nnx.Linear(32, 32, rngs=rngs), nnx.Linear(32, 1, rngs=rngs)

    def losses(self, batch: dict) -> dict:
        x = jnp.concatenate([self.user(batch["user"]), self.item(batch["item"])], axis=-1)
        return {"click": (self.head(nnx.relu(self.trunk(x)))[:, 0] - batch["click"]) ** 2}


def tables() -> Iterator[Table]:
    def steps(embed: type[nnx.Embed], height: int, tx: optax.GradientTransformation) -> Contender:
        rng, model = np.random.default_rng(0), Recommender(embed, height)
        batch = {name: rng.integers(0, height, 256, np.int32) for name in ("user", "item")}
        batch["click"] = rng.random(256, np.float32)
        towers = jaxoptim.towers({"*.embedding": tx, ("trunk.*", "head.*"): jaxoptim.adam(RATE)})
        optimizer = nnx.Optimizer(model, towers, wrt=nnx.Param)
        step = jaxoptim.multitask_step(Recommender.losses, ["click"])
        contender = Contender(lambda: jax.block_until_ready(step(model, optimizer, batch)))
        contender.run()  # Compiles.
        return contender

    for name, tx in {
        "Adagrad": jaxoptim.adagrad(RATE),
        "SparseAdam": jaxoptim.sparse_adam(RATE),
        "SGD": jaxoptim.sgd(RATE),
    }.items():
        contenders = {
            "nnx.Embed": steps(nnx.Embed, 200_000, tx),
            "RowEmbed": steps(jaxoptim.RowEmbed, 200_000, tx),
            "RowEmbed, 2 M rows": steps(jaxoptim.RowEmbed, 2_000_000, tx),
        }
        title = f"multitask_step on 256 examples, two 200,000 × 16 tables under {name}"
        yield Table(title, contenders, rounds=201)


def leaves() -> Iterator[Table]:
    plain = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(RATE))
    tx = jaxoptim.guard(jaxoptim.adamw(RATE), 1.0)
    for count in 250, 1000:
        model = shapes.small_leaves(count)
        contenders = {
            "optax": in_jax(plain, model),
            **ours(tx, model),
            "jaxoptim.step, packed": in_jax(jaxoptim.packed(tx), model, fast=True),
            "torch clip + fused": in_torch(torch_adamw(fused=True), model, max_norm=1.0),
        }
        yield Table(f"Clipping and AdamW, {count:,} small leaves", contenders, rounds=101)


def torch_groups(params: list[torch.Tensor], count: int) -> torch.optim.Optimizer:
    """Fused AdamW with `count` groups of equal length, each with its own rate."""
    length = len(params) // count
    chunks = (params[index * length : (index + 1) * length] for index in range(count))
    listed = [{"params": chunk, "lr": RATE * (index + 1)} for index, chunk in enumerate(chunks)]
    return torch.optim.AdamW(listed, fused=True)


def towers_table(title: str, model: shapes.Shapes, nested: bool, rounds: int) -> Table:
    """AdamW with its own rate for each first part of the parameters' names."""

    def tower_of(name: str) -> str:
        return name.partition(".")[0]

    def labels(params: dict) -> dict:
        return {key: tower_of(key) for key in params}

    names = dict.fromkeys(map(tower_of, model))
    rates = {name: RATE * (index + 1) for index, name in enumerate(names)}
    many = {n if n in model else f"{n}.*": jaxoptim.adamw(rate) for n, rate in rates.items()}
    plain = optax.multi_transform({n: optax.adamw(rate) for n, rate in rates.items()}, labels)
    one = jaxoptim.towers({"*": jaxoptim.adamw(RATE)})
    contenders = {
        "jaxoptim.step, one tower": in_jax(one, model, fast=True, nested=nested),
        **ours(jaxoptim.towers(many), model, nested=nested),
        "optax.multi_transform": in_jax(plain, model, nested=nested),
        "torch fused": in_torch(functools.partial(torch_groups, count=len(rates)), model),
    }
    return Table(title, contenders, 28 * size(model), rounds)


def towers() -> Iterator[Table]:
    for form, nested in ("nested", True), ("flat", False):
        title = f"AdamW in 16 towers of a recommender, {form} tree"
        yield towers_table(title, shapes.recommender(16), nested, 301)


def groups() -> Iterator[Table | Callable[[], None]]:
    title = "AdamW with a group for each of 300 small leaves"
    yield towers_table(title, shapes.small_leaves(300), nested=False, rounds=101)
    if not harness.ON_ACCELERATOR:  # This is the host's work.
        yield show_setup_times


def setup_seconds(count: int) -> dict[str, float]:
    """The time of each thing that a run with a group for each parameter does once."""
    seconds: dict[str, float] = {}

    def timed(name: str, work: Callable[[], Any]) -> Any:
        start = time.perf_counter()
        result = work()
        seconds[name] = time.perf_counter() - start
        return result

    model = torch.nn.ParameterList(map(torch.ones, shapes.small_leaves(count).values()))
    optimizer = torch_groups(list(model), count)
    sum(param.sum() for param in model).backward()
    optimizer.step()
    run = timed("from_torch", lambda: bridges.from_torch(model, optimizer))
    timed("init", lambda: run.tx.init(run.params))
    step = jax.jit(functools.partial(jaxoptim.step, run.tx))
    timed("Tracing a step", lambda: step.trace(run.params, run.opt_state, run.params))
    timed("metrics", lambda: jaxoptim.metrics(run.opt_state))
    with tempfile.TemporaryDirectory() as folder:
        timed("save", lambda: jaxoptim.save(f"{folder}/run", run))
        timed("restore", lambda: jaxoptim.restore(f"{folder}/run"))
    return seconds


def show_setup_times() -> None:
    setup_seconds(10)  # Imports, and compiles the small programs that every size uses.
    columns = {count: setup_seconds(count) for count in (150, 300, 600)}
    print(f"\n| A group for each parameter | {' | '.join(f'{n} groups' for n in columns)} |")
    print(f"|---|{'--:|' * len(columns)}")
    for name in columns[300]:
        print(f"| {name} | {' | '.join(f'{each[name]:.2f} s' for each in columns.values())} |")


def namesakes() -> Iterator[Table]:
    model = shapes.minilm()
    matrices = {
        name: shape
        for name, shape in model.items()
        if name.startswith("layer0") and len(shape) == 2
    }
    for name in NAMESAKES:
        plain = optax.contrib.muon if name == "muon" else getattr(optax, name)
        used, extra = (
            matrices if name == "muon" else model,
            {"momentum": 0.9} if name == "sgd" else {},
        )
        contenders = {
            "optax": in_jax(plain(RATE, **extra), used),
            "jaxoptim.step": in_jax(getattr(jaxoptim, name)(RATE, **extra), used, fast=True),
        }
        yield Table(
            f"{name}, MiniLM{' (one layer)' if name == 'muon' else ''}", contenders, rounds=61
        )


PARTS = {
    part.__name__: part
    for part in (
        adamw,
        gpt2,
        compact,
        guard,
        accumulate,
        rows,
        widths,
        tables,
        leaves,
        towers,
        groups,
        namesakes,
    )
}
main = functools.partial(harness.main, PARTS)

if __name__ == "__main__":
    main()
