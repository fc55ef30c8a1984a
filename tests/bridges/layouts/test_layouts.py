"""Real models that continue in Flax with their own gradients."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import bridges
import jaxoptim
from jaxoptim import MigrationError

pytestmark = pytest.mark.usefixtures("x64")
F64 = dict(param_dtype=jnp.float64)


class TorchNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(2, 4, (3, 2), bias=False)
        self.norm = torch.nn.BatchNorm2d(4)
        self.embed = torch.nn.Embedding(7, 4)
        self.mlp = torch.nn.Sequential(
            torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.LayerNorm(4)
        )
        self.head = torch.nn.Linear(4, 7, bias=False)
        self.head.weight = self.embed.weight
        self.gain = torch.nn.Parameter(torch.ones(7))

    def forward(self, image, token):
        seen = self.norm(self.conv(image.permute(0, 3, 1, 2))).tanh().mean((2, 3))
        return self.head(self.mlp(seen + self.embed(token))) * self.gain


class NnxNet(nnx.Module):
    def __init__(self, width=4):
        common = dict(rngs=nnx.Rngs(0), **F64)
        self.conv = nnx.Conv(2, 4, (3, 2), padding="VALID", use_bias=False, **common)
        self.norm = nnx.BatchNorm(4, momentum=0.9, **common)
        self.embed = nnx.Embed(7, 4, **common)
        self.mlp = nnx.Sequential(
            nnx.Linear(4, width, **common), jnp.tanh, nnx.LayerNorm(4, epsilon=1e-5, **common)
        )
        self.gain = nnx.Param(jnp.ones(7))
        self.dropout = nnx.Dropout(0.0, rngs=nnx.Rngs(1))

    def __call__(self, image, token):
        seen = jnp.tanh(self.norm(self.conv(image))).mean((1, 2))
        return self.embed.attend(self.mlp(seen + self.embed(token))) * self.gain[...]


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, image, token):
        seen = nn.Conv(4, (3, 2), padding="VALID", use_bias=False, **F64)(image)
        seen = nn.BatchNorm(False, momentum=0.9, name="norm", **F64)(seen)
        embed = nn.Embed(7, 4, name="embed", **F64)
        hidden = nn.Dense(4, name="mlp_0", **F64)(jnp.tanh(seen).mean((1, 2)) + embed(token))
        hidden = nn.LayerNorm(1e-5, name="mlp_2", **F64)(jnp.tanh(hidden))
        return embed.attend(hidden) * self.param("gain", nn.initializers.ones, 7, jnp.float64)


def batch(index):
    rng = np.random.default_rng(index)
    return rng.standard_normal((8, 5, 4, 2)), rng.integers(0, 7, 8), rng.standard_normal((8, 7))


def torch_run(name):
    torch.manual_seed(0)
    model = TorchNet()
    if name == "Muon":
        matrices, rest = (
            [p for p in model.parameters() if (p.ndim == 2) is flag] for flag in (True, False)
        )
        optimizers = [torch.optim.Muon(matrices, 0.01), torch.optim.AdamW(rest)]
    else:
        optimizers = [getattr(torch.optim, name)(model.parameters(), lr=0.01)]

    def advance(index):
        *inputs, target = map(torch.tensor, batch(index))
        model.zero_grad()
        (loss := ((model(*inputs) - target) ** 2).mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for optimizer in optimizers:
            optimizer.step()
        return loss.item()

    for index in range(6):
        advance(index)
    return model, optimizers, advance


@pytest.mark.parametrize(
    "name", ["AdamW", *(pytest.param(n, marks=pytest.mark.slow) for n in ("Adafactor", "Muon"))]
)
def test_an_nnx_model_stays_on_the_loss_curve(name):
    theirs, optimizers, torch_step = torch_run(name)
    run = bridges.from_torch(theirs, optimizers, like=nnx.eval_shape(NnxNet), max_norm=0.5)
    model = NnxNet()
    optimizer = run.nnx_optimizer(model)
    assert optimizer.step[...] == 6
    np.testing.assert_allclose(model.norm.var[...], theirs.norm.running_var, rtol=1e-6)

    @nnx.jit
    def advance(model, optimizer, image, token, target):
        loss, grads = nnx.value_and_grad(lambda m: ((m(image, token) - target) ** 2).mean())(model)
        optimizer.update(model, grads)
        return loss

    for index in range(6, 20):
        assert advance(model, optimizer, *batch(index)) == pytest.approx(
            torch_step(index), rel=1e-6
        )


@pytest.mark.parametrize("name", [pytest.param("AdamW", marks=pytest.mark.slow), "Adafactor"])
def test_a_linen_model_stays_on_the_loss_curve(name):
    theirs, optimizers, torch_step = torch_run(name)
    like = jax.eval_shape(LinenNet().init, jax.random.key(0), *batch(0)[:2])
    run = bridges.from_torch(theirs, optimizers, like=like, rename={"conv": "Conv_0"}, max_norm=0.5)
    state = run.train_state(LinenNet().apply)
    np.testing.assert_allclose(
        run.buffers["batch_stats"]["norm"]["mean"], theirs.norm.running_mean, rtol=1e-6
    )

    @jax.jit
    def advance(state, image, token, target):
        def loss_fn(params):
            output, _ = state.apply_fn(
                {"params": params, **run.buffers}, image, token, mutable=True
            )
            return ((output - target) ** 2).mean()

        loss, grads = jax.value_and_grad(loss_fn)(state.params)
        return state.apply_gradients(grads=grads, active=jaxoptim.has_gradient(grads)), loss

    for index in range(6, 20):
        state, loss = advance(state, *batch(index))
        assert loss == pytest.approx(torch_step(index), rel=1e-9)
    assert state.step == 20


def changed(**attributes):
    model = NnxNet()
    for name, value in attributes.items():
        delattr(model, name) if value is None else setattr(model, name, value)
    return model


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            lambda: dict(like=NnxNet(5)),
            r"'mlp.layers.0.kernel' of the Flax model should be \(4, 4\)",
        ),
        (lambda: dict(like=changed(gain=None)), "no place for 'gain'"),
        (lambda: dict(like=changed(extra=nnx.Param(jnp.ones(1)))), "fills 'extra'"),
        (lambda: dict(like=changed(seen=nnx.BatchStat(jnp.ones(1)))), "fills 'seen'"),
        (
            lambda: dict(like=changed(head=nnx.Linear(4, 7, use_bias=False, rngs=nnx.Rngs(0)))),
            "one tensor in torch",
        ),
        (lambda: dict(like=NnxNet(), rename={"cnov": "conv"}), "Did you mean 'conv'"),
        (lambda: dict(like=NnxNet(), rename={"norm": "mlp.2"}), "Both 'norm.weight' and"),
        (lambda: dict(like=LinenNet()), "variables that a Linen"),
        (lambda: dict(rename={}), "Pass that too"),
    ],
)
def test_nothing_is_left_over_or_guessed(options, message):
    model = TorchNet()
    with pytest.raises(MigrationError, match=message):
        bridges.from_torch(model, torch.optim.SGD(model.parameters()), **options())


def test_a_run_in_torchs_layout_does_not_half_fill_a_model():
    theirs, model = TorchNet(), NnxNet()
    theirs.gain.data += 1
    with pytest.raises(jaxoptim.TreeError, match="like="):
        bridges.from_torch(theirs, torch.optim.SGD(theirs.parameters())).nnx_optimizer(model)
    assert np.all(model.gain[...] == 1)
