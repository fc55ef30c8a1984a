"""Inside scanned layers, check_model names the layer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx
from torch import nn

import bridges

X = np.random.default_rng(0).standard_normal((5, 4)).astype(np.float32)
SCALES = [1.0, 0.5, 0.25]


class Layer(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.up, self.down, self.scale = nn.Linear(4, 6), nn.Linear(6, 4), scale

    def forward(self, x):
        return x + self.down(self.scale * self.up(x).tanh())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(map(Layer, SCALES))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class NnxLayer(nnx.Module):
    def __init__(self, rngs):
        self.up, self.down = nnx.Linear(4, 6, rngs=rngs), nnx.Linear(6, 4, rngs=rngs)

    def __call__(self, x, scale):
        return x + self.down(scale * jnp.tanh(self.up(x)))


class NnxNet(nnx.Module):
    def __init__(self):
        keys = jax.random.split(jax.random.key(0), 3)
        self.layers = nnx.vmap(lambda key: NnxLayer(nnx.Rngs(key)))(keys)

    def __call__(self, x, scales):
        step = nnx.remat(lambda x, layer, scale: layer(x, scale))
        return nnx.scan(step, in_axes=(nnx.Carry, 0, 0), out_axes=nnx.Carry)(x, self.layers, scales)


class LinenLayer(linen.Module):
    @linen.compact
    def __call__(self, x, scale):
        hidden = scale * jnp.tanh(linen.Dense(6, name="up")(x))
        return x + linen.Dense(4, name="down")(hidden), None


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x, scales):  # The layer axis is the second, as in MaxText.
        stack = linen.scan(LinenLayer, variable_axes={"params": 1}, split_rngs={"params": True})
        return stack(name="layers")(x, scales)[0]


def plain_functions(variables, scales):
    def layer(x, each):
        (up, down), scale = (each[0]["up"], each[0]["down"]), each[1]
        return x + scale * jnp.tanh(x @ up["kernel"] + up["bias"]) @ down["kernel"] + down[
            "bias"
        ], 0

    layers = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), variables["params"]["layers"])
    return jax.lax.scan(layer, X, (layers, scales))[0]


@pytest.mark.parametrize(
    ("flavor", "place"),
    [
        ("nnx", "layers.1.down"),
        pytest.param("linen", "layers.1.down", marks=pytest.mark.slow),
        pytest.param("functions", "layers.1", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("scales", [SCALES, [1.0, 0.51, 0.25]], ids=["right", "slip"])
def test_a_mistake_in_one_layer_of_a_stack(flavor, place, scales):
    model, forward = Net(), lambda port, scales: port(X, scales)
    if flavor == "nnx":
        run = bridges.from_torch(model, None, like=(port := nnx.eval_shape(NnxNet)))
    else:
        like = jax.eval_shape((port := LinenNet()).init, jax.random.key(0), X, jnp.ones(3))
        run = bridges.from_torch(model, None, like=like, layer_axis=1)
    if flavor == "functions":
        port, forward = {"params": run.params}, plain_functions
    report = bridges.check_model(
        model,
        port,
        lambda model: (model(torch.from_numpy(X)) ** 2).mean(),
        lambda port: (forward(port, jnp.array(scales)) ** 2).mean(),
        run=run,
    )
    assert (report.ok, report.first) == ((True, None) if scales == SCALES else (False, place)), (
        report
    )
    assert {"layers.0", "layers.1", "layers.2"} <= report.outputs.keys()
    assert len(report.gradients) == 12


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gate, self.up, self.down = nn.Linear(4, 6), nn.Linear(4, 6), nn.Linear(6, 4)

    def forward(self, x):
        return self.down(self.gate(x).tanh() * self.up(x))


class NnxGated(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.both, self.down = nnx.Linear(4, 12, rngs=rngs), nnx.Linear(6, 4, rngs=rngs)

    def __call__(self, x):
        up, gate = jnp.split(self.both(x), 2, -1)  # The mistake: the order is reversed.
        return self.down(jnp.tanh(gate) * up)


def test_joined_layers_are_compared_with_their_own_columns():
    model, port = Gated(), nnx.eval_shape(NnxGated)
    report = bridges.check_model(
        model,
        port,
        lambda model: model(torch.from_numpy(X)).sum(),
        lambda port: port(X).sum(),
        run=bridges.from_torch(model, None, like=port, join={"both": ("gate", "up")}),
    )
    assert [name for name, gap in report.outputs.items() if gap.ok] == ["gate", "up"]
    assert report.first == "down"
    assert "Its input differs already" in str(report)
