"""Four asynchronous workers train one classifier of digits with SLM-Lab's GlobalAdam."""

import jax
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

import jaxoptim

WORKERS, STEPS, BATCH = 4, 250, 32

digits = load_digits()
images, labels = (digits.data / 16).astype(np.float32), digits.target
train, test = np.split(np.random.default_rng(0).permutation(len(labels)), [1500])
shares = np.split(train, WORKERS)

rngs = nnx.Rngs(0)
model = nnx.Sequential(nnx.Linear(64, 64, rngs=rngs), nnx.relu, nnx.Linear(64, 10, rngs=rngs))
graph, params = nnx.split(model)
staleness = []


@jax.jit
@jax.grad
def gradient(params, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(nnx.merge(graph, params)(x), y).mean()


def work(shared, index):
    for rows in np.random.default_rng(index).choice(shares[index], (STEPS, BATCH)):
        seen = shared.run
        step = shared.apply(gradient(seen.params, images[rows], labels[rows]))
        staleness.append(step - 1 - seen.step)


tx = jaxoptim.optimizer("GlobalAdam", source="slm_lab", lr=3e-3)
run = jaxoptim.hogwild(work, jaxoptim.Run.start(params, tx), workers=WORKERS)

counted = {int(slots["step"]) for slots in jaxoptim.slots_by_name(run.opt_state).values()}
accuracy = np.mean(nnx.merge(graph, run.params)(images[test]).argmax(1) == labels[test])
print(
    f"{WORKERS} workers sent {len(staleness)} gradients, and the optimizer counts {min(counted)}."
)
print(f"A gradient was {np.mean(staleness):.1f} updates old on average, {max(staleness)} at most.")
print(f"Test accuracy: {accuracy:.1%}")
