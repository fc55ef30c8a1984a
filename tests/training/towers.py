"""One small multi-task model, in Flax and in torch, with its data."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

WEIGHTS = {"a": 1.0, "b": 0.3}


class Towers(nnx.Module):
    def __init__(self, seed=0, dropout=0.0, dtype=jnp.float32):
        rng = np.random.default_rng(seed)
        for name, shape in {"trunk": (3, 4), "a": (4,), "b": (4,)}.items():
            setattr(self, name, nnx.Param(jnp.asarray(rng.normal(size=shape), dtype)))
        self.drop = nnx.Dropout(dropout, rngs=nnx.Rngs(seed))
        self.mean = nnx.BatchStat(jnp.zeros(4, dtype))


def loss_fn(model, batch):
    hidden = model.drop(jax.nn.relu(batch["x"] @ model.trunk[...]))
    model.mean[...] = 0.9 * model.mean[...] + 0.1 * hidden.mean(0)
    errors = {t: (hidden @ getattr(model, t)[...] - batch[t]) ** 2 for t in WEIGHTS if t in batch}
    return {t: (x, batch[f"has {t}"]) if f"has {t}" in batch else x for t, x in errors.items()}


def make_batches(pattern, masks=False, dtype=np.float32):
    """A batch for each word of `pattern`, which names its tasks: by their keys, or by masks."""
    rng, batches = np.random.default_rng(0), []
    for word in pattern.split():
        x = rng.normal(size=(8, 3)).astype(dtype)
        labels = {"a": x.sum(1), "b": np.abs(x[:, 0])}
        batch = {"x": x} | {task: y for task, y in labels.items() if masks or task in word}
        if masks:
            some = np.arange(8) <= rng.integers(8)
            batch |= {f"has {task}": some & (task in word) for task in labels}
        batches.append(batch)
    return batches
