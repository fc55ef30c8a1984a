"""Trains a language model with each kind of compact state, and compares the loss with float32's.

The model is a GPT with rows of 1,024 to 8,192 entries. The text is the Python source of the
installed torch, so nothing is downloaded. At its default size this needs an accelerator.
"""

import collections
import concurrent.futures
import dataclasses
import importlib.util
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import typer

import jaxoptim

LAYERS, HEAD, VOCABULARY, LENGTH, BATCH = 4, 64, 8192, 256, 16
Params = dict[str, jax.Array]


def read_tokens() -> tuple[np.ndarray, np.ndarray]:
    """Training and validation tokens. Every 50th file is for validation."""
    files = sorted(Path(importlib.util.find_spec("torch").origin).parent.rglob("*.py"))
    words = [re.findall(r"[A-Za-z]+|\s+|.", file.read_text("utf-8")) for file in files]
    counts = collections.Counter(word for file in words for word in file)
    ids = {word: n + 1 for n, (word, _) in enumerate(counts.most_common(VOCABULARY - 1))}
    tokens = [np.array([ids.get(word, 0) for word in file], np.int32) for file in words]
    return np.concatenate([x for n, x in enumerate(tokens) if n % 50]), np.concatenate(tokens[::50])


def batches(tokens: np.ndarray, count: int, seed: int) -> np.ndarray:
    starts = np.random.default_rng(seed).integers(0, len(tokens) - LENGTH, (count, BATCH, 1))
    return tokens[starts + np.arange(LENGTH + 1)]


def initial_params(width: int, seed: int) -> Params:
    """Weights that bfloat16 holds exactly, so that every contender starts from the same ones."""
    layer = {"qkv": (width, 3 * width), "out": (width, width), "norm1": (width,)}
    layer |= {"up": (width, 4 * width), "down": (4 * width, width), "norm2": (width,)}
    shapes = {f"{n}.{name}": shape for n in range(LAYERS) for name, shape in layer.items()}
    shapes |= {"embed": (VOCABULARY, width), "norm": (width,), "head": (width, VOCABULARY)}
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
    angles = np.arange(LENGTH)[:, None, None] * 1e4 ** -np.linspace(0, 1, HEAD // 2)
    (a, b), cos, sin = jnp.split(x, 2, -1), np.float32(np.cos(angles)), np.float32(np.sin(angles))
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def loss(params: Params, tokens: jax.Array) -> jax.Array:
    """The cross-entropy of the next token. Matrix products are in bfloat16 for all contenders."""
    p = optax.tree.cast(params, jnp.bfloat16)
    x = params["embed"].astype(float)[tokens[:, :-1]]
    for n in range(LAYERS):
        qkv = normalized(x, p[f"{n}.norm1"]) @ p[f"{n}.qkv"]
        q, k, v = jnp.split(qkv.reshape(BATCH, LENGTH, -1, HEAD), 3, 2)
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


def trainer(contender: Contender, schedule: optax.Schedule, like: Params) -> Callable:
    """A compiled function from the initial weights and the batches to the final weights."""
    tx = jaxoptim.guard(contender.wrap(jaxoptim.adamw(schedule, weight_decay=0.1)), 1.0)

    def advance(params: Params, state: Any, batch: jax.Array) -> tuple[Params, Any]:
        return jaxoptim.step(tx, jax.grad(loss)(params, batch), state, params)

    def start(params: Params) -> tuple[Params, Any]:
        params = {name: jnp.array(x, contender.dtype) for name, x in params.items()}
        return params, tx.init(params)

    arguments = *jax.eval_shape(start, like), np.zeros((BATCH, LENGTH + 1), np.int32)
    compiled = jax.jit(advance, donate_argnums=(0, 1)).lower(*arguments).compile()

    def train(params: Params, data: np.ndarray) -> Params:
        params, state = start(params)
        for batch in data:
            params, state = compiled(params, state, batch)
        return params

    return train


def main(width: int = 1024, steps: int = 2000, seeds: int = 5, rate: float = 5e-4) -> None:
    """Prints each seed's validation losses, and then a Markdown table."""
    schedule = optax.warmup_cosine_decay_schedule(0, rate, steps // 10, steps, rate / 10)
    like, evaluate = initial_params(width, 0), jax.jit(loss)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        trainers = pool.map(lambda each: trainer(each, schedule, like), CONTENDERS.values())
        (training, validation), trainers = read_tokens(), list(trainers)
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}.")
    print(f"{optax.tree.size(like):,} parameters, {len(training):,} tokens, {steps:,} steps.")
    held_out, losses = batches(validation, max(1, steps // 20), 0), []
    for seed in range(seeds):
        params, data = initial_params(width, seed), batches(training, steps, seed)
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
