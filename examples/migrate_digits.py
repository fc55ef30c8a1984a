"""Trains on handwritten digits in torch, migrates to Flax half-way, and continues in both."""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import optax
import torch
from flax import nnx
from rich.progress import track
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy, gelu
from torch.optim import lr_scheduler

import bridges

STEPS, SWITCH, WARMUP, MAX_NORM, DECAY = 600, 300, 50, 1.0, 0.05
RATES = {"trunk": 3e-3, "digit": 1e-2, "odd": 5e-3}


class TorchModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = torch.nn.Linear(64, 64)
        self.digit, self.odd = torch.nn.Linear(64, 10), torch.nn.Linear(64, 2)

    def forward(self, x):
        hidden = gelu(self.trunk(x))
        return self.digit(hidden), self.odd(hidden)


class FlaxModel(nnx.Module):
    def __init__(self, rngs):
        self.trunk = nnx.Linear(64, 64, rngs=rngs)
        self.digit, self.odd = nnx.Linear(64, 10, rngs=rngs), nnx.Linear(64, 2, rngs=rngs)

    def __call__(self, x):
        hidden = nnx.gelu(self.trunk(x), approximate=False)
        return self.digit(hidden), self.odd(hidden)


def torch_step(x, y):
    (digit, odd), y = model(torch.from_numpy(x)), torch.from_numpy(y)
    loss = cross_entropy(digit, y) + cross_entropy(odd, y % 2)
    optimizer.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
    optimizer.step()
    scheduler.step()
    return loss.item()


@nnx.jit
def flax_step(model, optimizer, x, y):
    def loss_fn(model):
        (digit, odd), xent = model(x), optax.softmax_cross_entropy_with_integer_labels
        return xent(digit, y).mean() + xent(odd, y % 2).mean()

    loss, grads = nnx.value_and_grad(loss_fn)(model)
    optimizer.update(model, grads)
    return loss


def usual_port(model):
    """The same settings in plain optax, with new state and the schedule advanced to SWITCH."""

    def adamw(peak):
        rate = optax.warmup_cosine_decay_schedule(peak / 100, peak, WARMUP, STEPS)
        return optax.adamw(lambda step: rate(step + SWITCH), weight_decay=DECAY)

    labels = lambda params: nnx.map_state(lambda path, _: path[0], params)  # noqa: E731
    towers = optax.multi_transform({name: adamw(lr) for name, lr in RATES.items()}, labels)
    tx = optax.chain(optax.clip_by_global_norm(MAX_NORM), towers)
    return nnx.Optimizer(model, tx, wrt=nnx.Param)


rng, digits = np.random.default_rng(0), load_digits()
images, labels = (digits.data / 16).astype(np.float32), digits.target
train, test = np.split(rng.permutation(len(labels)), [1500])
batches = [(images[rows], labels[rows]) for rows in rng.choice(train, (STEPS, 64))]

torch.manual_seed(0)
model = TorchModel()
groups = [{"params": getattr(model, name).parameters(), "lr": lr} for name, lr in RATES.items()]
optimizer = torch.optim.AdamW(groups, weight_decay=DECAY)
warmup = lr_scheduler.LinearLR(optimizer, start_factor=0.01, total_iters=WARMUP)
cosine = lr_scheduler.CosineAnnealingLR(optimizer, T_max=STEPS - WARMUP)
scheduler = lr_scheduler.SequentialLR(optimizer, [warmup, cosine], milestones=[WARMUP])
before = [torch_step(*batch) for batch in track(batches[:SWITCH], "torch         ")]

# The migration: weights, moments, counts, groups and the schedule's position.
flax_model = FlaxModel(nnx.Rngs(0))
run = bridges.from_torch(model, optimizer, scheduler, like=flax_model, max_norm=MAX_NORM)
flax_optimizer = run.nnx_optimizer(flax_model)

port_model = nnx.clone(flax_model)
port_optimizer = usual_port(port_model)
ours, port = (flax_model, flax_optimizer), (port_model, port_optimizer)
in_torch, in_flax, in_port = np.transpose(
    [
        (torch_step(*batch), flax_step(*ours, *batch), flax_step(*port, *batch))
        for batch in track(batches[SWITCH:], "torch and Flax")
    ]
)

with torch.no_grad():
    logits = {"torch": model(torch.from_numpy(images[test])), "Flax": flax_model(images[test])}
for name, outputs in logits.items():
    digit, odd = (np.asarray(output).argmax(1) for output in outputs)
    hits = np.mean(digit == labels[test]), np.mean(odd == labels[test] % 2)
    print(f"Test accuracy in {name:5}: digit {hits[0]:.1%}, odd or even {hits[1]:.1%}")
gap, port_gap = np.abs(in_flax - in_torch), np.abs(in_port - in_torch)
print(f"Largest loss gap to torch over the {STEPS - SWITCH} steps after the switch:")
print(f"  jaxoptim                  {gap.max():.1e}")
print(f"  plain optax, fresh state  {port_gap.max():.1e}")

_, (curves, gaps) = plt.subplots(1, 2, figsize=(10, 3.4), layout="constrained")
after = np.arange(SWITCH, STEPS)
curves.semilogy([*before, *in_torch], color="0.75", linewidth=2.5, label="torch")
for losses, style in (in_port, ("C1", "plain optax, fresh state")), (in_flax, ("C0", "jaxoptim")):
    curves.plot(after, losses, style[0], linewidth=0.7, label=style[1])
    gaps.semilogy(after, np.abs(losses - in_torch), f"{style[0]}.", markersize=3)
curves.axvline(SWITCH, color="black", linestyle=":", linewidth=1)
curves.set(xlabel="step", title="Training loss")
curves.legend()
gaps.set(xlabel="step", title="Gap to torch after the switch")
plot = Path(sys.argv[1] if sys.argv[1:] else "digits.png")
plt.savefig(plot, dpi=110)
print(f"The curves are in {plot}.")
if not gap.max() < 1e-4:
    sys.exit("The loss in Flax differs from the loss in torch.")
