"""Trains two tasks on handwritten digits, where each batch has labels for only one of them.

Pass a folder to save checkpoints. If you stop it with Ctrl-C, the next start resumes from there.
"""

import sys

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

import jaxoptim

EPOCHS, BATCH, TASKS = 15, 50, {"digit": 1.0, "odd": 0.5}

digits = load_digits()
images = (digits.data / 16).astype(np.float32)
labels = {"digit": digits.target, "odd": digits.target % 2}
train, test = np.split(np.random.default_rng(0).permutation(len(images)), [1500])


class Model(nnx.Module):
    def __init__(self, rngs):
        self.trunk = nnx.Linear(64, 128, rngs=rngs)
        self.heads = nnx.data(
            {"digit": nnx.Linear(128, 10, rngs=rngs), "odd": nnx.Linear(128, 2, rngs=rngs)}
        )

    def __call__(self, x):
        hidden = nnx.gelu(self.trunk(x))
        return {task: self.heads[task](hidden) for task in TASKS}


def loss_fn(model, batch):
    logits, xent = model(batch["x"]), optax.softmax_cross_entropy_with_integer_labels
    return {task: xent(logits[task], batch[task]) for task in TASKS if task in batch}


def batches(epoch):
    """Two "digit" batches for each "odd" batch, shuffled with the epoch as the seed."""
    shuffled = np.random.default_rng(epoch).permutation(train).reshape(-1, BATCH)
    for index, rows in enumerate(shuffled):
        task = "odd" if index % 3 == 2 else "digit"
        yield {"x": images[rows], task: labels[task][rows]}


def accuracy(task):
    return np.mean(model(images[test])[task].argmax(1) == labels[task][test])


def report(step, metrics):
    scores = (f"{t}: loss {metrics[f'loss/{t}']:.3f}, test {accuracy(t):.1%}" for t in TASKS)
    print(f"step {step:3}  ", "   ".join(scores))


def group(name, peak):
    rate = jaxoptim.schedule("CosineAnnealingLR", lr=peak, T_max=EPOCHS * len(train) // BATCH)
    return jaxoptim.Group(name, "AdamW", {"lr": rate, "weight_decay": 0.05}, [f"{name}.*"])


recipe = jaxoptim.Recipe(
    [group("trunk", 2e-2), group("heads", 1e-2)],
    max_norm=1.0,
    accumulation=jaxoptim.Accumulation(2, "sum", schedule_clock="call"),
)
model = Model(nnx.Rngs(0))
folder = sys.argv[1] if sys.argv[1:] else None
run = jaxoptim.learn(
    model,
    recipe,
    loss_fn,
    batches,
    TASKS,
    epochs=EPOCHS,
    compute_dtype=jnp.bfloat16,
    callback=report,
    log_every=90,
    checkpoint=folder,
    resume=folder is not None,
)

slots = jaxoptim.slots_by_name(run.opt_state)
print(f"Updates in {run.step} batches:")
for name in ("trunk", "heads.digit", "heads.odd"):
    print(f"  {name:12} {slots[f'{name}.kernel']['step']}")
