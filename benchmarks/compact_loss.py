"""Trains a language model with each kind of compact state, and compares the loss with float32's.

The model is a GPT, and the text is the Python source of the installed torch, so nothing is
downloaded. The default size needs an accelerator. `--small` takes under an hour on a CPU.
"""

import collections
import concurrent.futures
import dataclasses
import importlib.util
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import typer

import jaxoptim

HEAD = 64
Params = dict[str, jax.Array]


class Size(NamedTuple):
    """The sizes of the model, the batches and the experiment."""

    layers: int
    width: int
    hidden: int
    vocabulary: int
    length: int
    batch: int
    steps: int
    seeds: int
    rate: float


LARGE = Size(4, 1024, 4096, 8192, length=256, batch=16, steps=2000, seeds=5, rate=5e-4)
SMALL = Size(1, 128, 2048, 2048, length=32, batch=8, steps=1500, seeds=3, rate=1e-3)


def read_tokens(vocabulary: int) -> tuple[np.ndarray, np.ndarray]:
    """Training and validation tokens. Every 50th file is for validation."""
    files = sorted(Path(importlib.util.find_spec("torch").origin).parent.rglob("*.py"))
    words = [re.findall(r"[A-Za-z]+|\s+|.", file.read_text("utf-8")) for file in files]
    counts = collections.Counter(word for file in words for word in file)
    ids = {word: n + 1 for n, (word, _) in enumerate(counts.most_common(vocabulary - 1))}
    tokens = [np.array([ids.get(word, 0) for word in file], np.int32) for file in words]
    return np.concatenate([x for n, x in enumerate(tokens) if n % 50]), np.concatenate(tokens[::50])


def batches(tokens: np.ndarray, size: Size, count: int, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    starts = rng.integers(0, len(tokens) - size.length, (count, size.batch, 1))
    return tokens[starts + np.arange(size.length + 1)]


def initial_params(size: Size, seed: int) -> Params:
    """Weights that bfloat16 holds exactly, so that every contender starts from the same ones."""
    layers, width, hidden, vocabulary = size[:4]
    layer = {"qkv": (width, 3 * width), "out": (width, width), "norm1": (width,)}
    layer |= {"up": (width, hidden), "down": (hidden, width), "norm2": (width,)}
    shapes = {f"{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    shapes |= {"embed": (vocabulary, width), "norm": (width,), "head": (width, vocabulary)}
    rng = np.random.default_rng(seed)
    return {
        name: jnp.asarray(
            0.02 * rng.standard_normal(shape, np.float32) if len(shape) == 2 else np.ones(shape),
            jnp.bfloat16,
        )
        for name, shape in shapes.items()
    }


def normalized(x: jax.Array, gain: jax.Array) -> jax.Array:
    return (x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * gain).astype(gain.dtype)


def rotated(x: jax.Array) -> jax.Array:
    angles = np.arange(x.shape[1])[:, None, None] * 1e4 ** -np.linspace(0, 1, HEAD // 2)
    (a, b), cos, sin = jnp.split(x, 2, -1), np.float32(np.cos(angles)), np.float32(np.sin(angles))
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def loss(params: Params, tokens: jax.Array) -> jax.Array:
    """The cross-entropy of the next token. Matrix products are in bfloat16 for all contenders."""
    p = optax.tree.cast(params, jnp.bfloat16)
    x = params["embed"].astype(float)[tokens[:, :-1]]
    for n in range(sum(name.endswith("qkv") for name in p)):
        qkv = normalized(x, p[f"{n}.norm1"]) @ p[f"{n}.qkv"]
        q, k, v = jnp.split(qkv.reshape(*x.shape[:2], -1, HEAD), 3, 2)
        mixed = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x += mixed.reshape(x.shape) @ p[f"{n}.out"]
        x += jax.nn.gelu(normalized(x, p[f"{n}.norm2"]) @ p[f"{n}.up"]) @ p[f"{n}.down"]
    logits = (normalized(x, p["norm"]) @ p["head"]).astype(float)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def rounded_to_nearest(tx: optax.GradientTransformation) -> optax.GradientTransformation:
    """The control: `tx` in float32, with its slots cast to bfloat16 between steps."""

    def cast(state: Any, dtype: Any) -> Any:
        return state._replace(slots=optax.tree.cast(state.slots, dtype))

    def update(grads: Params, state: Any, params: Params) -> tuple[Params, Any]:
        updates, state = tx.update(grads, cast(state, jnp.float32), params)
        return updates, cast(state, jnp.bfloat16)

    return optax.GradientTransformation(lambda p: cast(tx.init(p), jnp.bfloat16), update)


@dataclasses.dataclass(frozen=True)
class Contender:
    dtype: str
    wrap: Callable[[optax.GradientTransformation], optax.GradientTransformation]


CONTENDERS = {
    "float32 params, float32 slots": Contender("float32", lambda tx: tx),
    "float32 params, bfloat16 slots": Contender("float32", jaxoptim.compact),
    "bfloat16 params with remainders, bfloat16 slots": Contender("bfloat16", jaxoptim.compact),
    "bfloat16 params with remainders, int8 slots": Contender(
        "bfloat16", lambda tx: jaxoptim.compact(tx, "int8")
    ),
    "Plain rounding: float32 params, bfloat16 slots": Contender("float32", rounded_to_nearest),
    "Plain rounding: bfloat16 params, bfloat16 slots": Contender("bfloat16", rounded_to_nearest),
}


def trainer(contender: Contender, schedule: optax.Schedule, size: Size) -> Callable:
    """A compiled function from the initial weights and the batches to the final weights."""
    tx = jaxoptim.guard(contender.wrap(jaxoptim.adamw(schedule, weight_decay=0.1)), 1.0)

    def advance(params: Params, state: Any, batch: jax.Array) -> tuple[Params, Any]:
        return jaxoptim.step(tx, jax.grad(loss)(params, batch), state, params)

    def start(params: Params) -> tuple[Params, Any]:
        params = {name: jnp.array(x, contender.dtype) for name, x in params.items()}
        return params, tx.init(params)

    shapes = jax.eval_shape(start, initial_params(size, 0))
    arguments = *shapes, np.zeros((size.batch, size.length + 1), np.int32)
    compiled = jax.jit(advance, donate_argnums=(0, 1)).lower(*arguments).compile()

    def train(params: Params, data: np.ndarray) -> Params:
        params, state = start(params)
        for batch in data:
            params, state = compiled(params, state, batch)
        return params

    return train


def main(small: bool = False) -> None:
    """Prints each seed's validation losses, and then a Markdown table."""
    size = SMALL if small else LARGE
    steps, rate = size.steps, size.rate
    schedule = optax.warmup_cosine_decay_schedule(0, rate, steps // 10, steps, rate / 10)
    like, evaluate = initial_params(size, 0), jax.jit(loss)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        trainers = pool.map(lambda each: trainer(each, schedule, size), CONTENDERS.values())
        (training, validation), trainers = read_tokens(size.vocabulary), list(trainers)
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}.")
    print(f"{optax.tree.size(like):,} parameters, {len(training):,} tokens, {steps:,} steps.")
    held_out, losses = batches(validation, size, steps // 10, 0), []
    for seed in range(size.seeds):
        params, data = initial_params(size, seed), batches(training, size, steps, seed)
        trained = (train(params, data) for train in trainers)
        losses.append([np.mean([evaluate(p, batch) for batch in held_out]) for p in trained])
        print(f"Seed {seed}:", *(f"{value:.4f}" for value in losses[-1]), flush=True)

    gaps = np.array(losses) / np.array(losses)[:, :1] - 1
    print("\n| AdamW | Validation loss | Against float32 | Range over the seeds |")
    print("|---|--:|--:|--:|")
    for name, mean, gap in zip(CONTENDERS, np.mean(losses, 0), gaps.T, strict=True):
        print(f"| {name} | {mean:.4f} | {gap.mean():+.2%} | {gap.min():+.2%} to {gap.max():+.2%} |")


if __name__ == "__main__":
    typer.run(main)
