"""check_model accepts correct ports, and names each mistake that a test puts into one."""

import copy
import functools
from dataclasses import fields

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx
from torch import nn

import bridges
import jaxoptim
from examples.bert_encoder import Classifier, Config, flax_name

pytestmark = pytest.mark.filterwarnings("ignore::jaxoptim.MigrationWarning")

X = np.random.default_rng(0).standard_normal((4, 3, 6, 6)).astype(np.float32)
IMAGES = X.transpose(0, 2, 3, 1)


class Lora(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(8, 8).requires_grad_(False)
        self.down, self.up = nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False)

    def forward(self, x):
        return self.base(x) + 2 * self.up(self.down(x))


class Net(nn.Module):
    """The bias of `conv` gets only rounding error as its gradient, as a batch norm follows."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.bn = nn.Conv2d(3, 8, 3, stride=2, padding=1), nn.BatchNorm2d(8)
        self.relu, self.square, self.act = nn.ReLU(inplace=True), nn.Linear(8, 8), nn.GELU()
        self.lora, self.norm, self.head = Lora(), nn.LayerNorm(8), nn.Linear(8, 3)

    def forward(self, x):
        x = self.relu(self.bn(self.conv(x))).permute(0, 2, 3, 1)
        return self.head(self.norm(self.lora(self.act(self.square(x))))).mean((1, 2))


def forward(self, x):
    x = self.square(jax.nn.relu(self.bn(self.conv(x))))
    x = self.lora(jax.nn.gelu(x, approximate=self.slip == "gelu"))
    x = self.norm(jax.lax.stop_gradient(x) if self.slip == "stop_gradient" else x)
    return self.head(x).mean((1, 2))


def adapt(self, x):
    return self.base(x) + (1 if self.slip == "factor" else 2) * self.up(self.down(x))


def settings(slip):
    padding = {"padding": "SAME", "shape": "VALID"}.get(slip, 1)
    return dict(strides=2, padding=padding), dict(epsilon=1e-6 if slip == "epsilon" else 1e-5)


class NnxLora(nnx.Module):
    def __init__(self, slip, rngs):
        self.slip, self.base = slip, nnx.Linear(8, 8, rngs=rngs)
        self.down = nnx.Linear(8, 2, use_bias=False, rngs=rngs)
        self.up = nnx.Linear(2, 8, use_bias=False, rngs=rngs)

    def __call__(self, x):
        return adapt(self, x)


class NnxNet(nnx.Module):
    def __init__(self, slip=None):
        rngs, (conv, norm) = nnx.Rngs(0), settings(slip)
        self.conv = nnx.Conv(3, 8, (3, 3), **conv, rngs=rngs)
        self.bn, self.square = nnx.BatchNorm(8, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)
        self.lora, self.norm = NnxLora(slip, rngs), nnx.LayerNorm(8, **norm, rngs=rngs)
        self.slip, self.head = slip, nnx.Linear(8, 3, rngs=rngs)

    def __call__(self, x):
        return forward(self, x)


class LinenLora(linen.Module):
    slip: str | None

    def setup(self):
        self.base = linen.Dense(8)
        self.down, self.up = linen.Dense(2, use_bias=False), linen.Dense(8, use_bias=False)

    def __call__(self, x):
        return adapt(self, x)


class LinenNet(linen.Module):
    slip: str | None = None

    def setup(self):
        conv, norm = settings(self.slip)
        self.conv, self.bn = linen.Conv(8, (3, 3), **conv), linen.BatchNorm(False)
        self.square, self.lora = linen.Dense(8), LinenLora(self.slip)
        self.norm, self.head = linen.LayerNorm(**norm), linen.Dense(3)

    def __call__(self, x):
        return forward(self, x)


def torch_loss(model):
    return (model(torch.from_numpy(X)) ** 2).mean()


def flax_loss(model):
    return (model(IMAGES) ** 2).mean()


def ported(flavor, slip=None):
    """The torch model, its abstract port and the run."""
    if flavor == "nnx":
        like = port = nnx.eval_shape(lambda: NnxNet(slip))
    else:
        port = LinenNet(slip)
        like = jax.eval_shape(port.init, jax.random.key(0), IMAGES)
    model, convert = Net(), {"square.weight": "same"} if slip == "transpose" else None
    return model, port, bridges.from_torch(model, None, like=like, convert=convert)


def check(flavor, slip):
    model, port, run = ported(flavor, slip)
    return bridges.check_model(model, port, torch_loss, flax_loss, run=run)


every_flavor = pytest.mark.parametrize(
    "flavor", ["nnx", pytest.param("linen", marks=pytest.mark.slow)]
)


@every_flavor
@pytest.mark.parametrize(
    ("slip", "first", "clue"),
    [
        ("gelu", "lora.base", "comes from GELU 'act'"),
        ("epsilon", "norm", "1e-05 in torch, but 1e-06 in Flax"),
        ("padding", "conv", "Its input agrees"),
        ("shape", "conv", "(4, 8, 3, 3) in torch, but (4, 2, 2, 8) in Flax"),
        ("transpose", "square", "Its input agrees"),
        ("factor", "lora", "its own code"),
    ],
)
def test_a_mistake_is_named(flavor, slip, first, clue):
    report = check(flavor, slip)
    assert (report.ok, report.first) == (False, first)
    assert not report.outputs[first].ok
    assert f"{first!r} (error {report.outputs[first].error:.1e}" in str(report)
    assert clue in str(report)


@every_flavor
def test_a_stop_gradient_is_named(flavor):
    report = check(flavor, "stop_gradient")
    assert (report.ok, report.first, report.parameter) == (False, None, "lora.up.weight")
    assert "No gradient reaches 'lora.up.weight'" in str(report)


def test_a_correct_nnx_port_passes_and_both_models_are_unchanged():
    model, port, run = ported("nnx")
    run.nnx_optimizer(port)
    model.head.bias.grad = torch.ones(3)
    before, state = copy.deepcopy(model.state_dict()), jax.tree.map(np.array, nnx.state(port))
    report = bridges.check_model(model, port, torch_loss, flax_loss, run=run)

    modules = ["conv", "bn", "square", "lora.base", "lora.down", "lora.up", "lora"]
    assert report.ok, report
    assert list(report.outputs) == [*modules, "norm", "head", ""]
    assert set(report.gradients) == {n for n, p in model.named_parameters() if p.requires_grad}
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [name for name, p in model.named_parameters() if p.grad is not None] == ["head.bias"]
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    jax.tree.map(np.testing.assert_array_equal, nnx.state(port), state)
    assert type(port.conv) is nnx.Conv


@pytest.mark.slow
def test_linen_variables_under_a_jitted_loss_that_is_already_compiled():
    model, port, run = ported("linen")
    variables = {"params": run.params, **run.buffers}

    @jax.jit
    def loss(variables):
        return (port.apply(variables, IMAGES, mutable=True)[0] ** 2).mean()

    with jax.default_matmul_precision("highest"):
        loss(variables)
        report = bridges.check_model(model, variables, torch_loss, loss, run=run)
        assert "callback" not in str(jax.make_jaxpr(loss)(variables))
    assert report.ok, report
    assert len(report.outputs) == 10


@pytest.mark.slow
def test_the_weights_are_the_models_own_once_it_is_filled():
    model, _, run = ported("nnx")
    port = NnxNet()
    assert "does not hold" in str(
        report := bridges.check_model(model, port, torch_loss, flax_loss, run=run)
    )
    assert report.ok
    run.nnx_optimizer(port)
    port.square.kernel = nnx.Param(port.square.kernel[...].T)
    report = bridges.check_model(model, port, torch_loss, flax_loss)
    assert report.first == "square"
    assert "other values in Flax: 'square.weight'" in str(report)


@pytest.mark.slow
def test_a_mistake_in_the_loss_blames_no_module():
    model, port, run = ported("nnx")

    def loss(port):  # The boolean index rules out jit.
        return (port(IMAGES)[jnp.ones(4, bool)] ** 2).sum()

    report = bridges.check_model(model, port, torch_loss, loss, run=run)
    assert (report.ok, report.first, report.loss.ok) == (False, None, False)


class Block(nn.Module):
    """The gradient of the keys' bias is only rounding error. The residual is added inside."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x, padding):
        return x + self.attention(x, x, x, key_padding_mask=padding)[0]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.block, self.norm = nn.Embedding(11, 8), Block(), nn.LayerNorm(8)
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.norm(self.block(10 * self.embed(ids), ids == 0)))


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)

    def __call__(self, x, real):  # It also hides the padded queries, which torch does not.
        return self.attention(x, mask=nnx.make_attention_mask(real, real))


class NnxTied(nnx.Module):
    def __init__(self, epsilon):
        rngs = nnx.Rngs(0)
        self.embed, self.block = nnx.Embed(11, 8, rngs=rngs), NnxBlock(rngs)
        self.norm = nnx.LayerNorm(8, epsilon=epsilon, rngs=rngs)

    def __call__(self, ids):
        x = 10 * self.embed(ids)
        return self.embed.attend(self.norm(x + self.block(x, ids != 0)))


@pytest.mark.parametrize(("epsilon", "first"), [(1e-5, None), (1e-6, "norm")])
def test_a_port_may_draw_its_modules_and_treat_padding_differently(epsilon, first):
    ids = np.array([[3, 1, 4, 0, 0], [1, 5, 9, 2, 6]])
    model, port = Tied(), nnx.eval_shape(lambda: NnxTied(epsilon))
    report = bridges.check_model(
        model,
        port,
        lambda model: model(torch.from_numpy(ids))[ids != 0].logsumexp(-1).mean(),
        lambda port: jax.nn.logsumexp(port(ids)[ids != 0], -1).mean(),
        run=bridges.from_torch(model, None, like=port),
    )
    assert (report.ok, report.first) == (first is None, first), report
    assert "agrees later: 'block'" in str(report)
    assert report.outputs["block.attention"].ok


def test_what_cannot_be_compared_is_refused():
    model, port, run = ported("nnx")
    check = functools.partial(bridges.check_model, run=run)
    with pytest.raises(jaxoptim.MigrationError, match="torch_loss should"):
        check(model, port, lambda model: torch_loss(model).item(), flax_loss)
    with pytest.raises(jaxoptim.MigrationError, match="flax_loss should"):
        check(model, port, torch_loss, lambda port: port(IMAGES))
    with pytest.raises(jaxoptim.MigrationError, match="flax_model is a function"):
        check(model, flax_loss, torch_loss, flax_loss)
    with pytest.raises(jaxoptim.MigrationError, match=r"no place for 'conv\.kernel'.*like="):
        check(model, port.lora, torch_loss, flax_loss)
    model.relu = nn.Sequential(nn.ReLU(), nn.Dropout())
    with pytest.raises(jaxoptim.MigrationError, match=r"dropout\. Call model\.eval"):
        check(model, port, torch_loss, flax_loss)
    port.eval()
    assert check(model.eval(), port, torch_loss, flax_loss).ok


@pytest.mark.slow
@pytest.mark.parametrize("slip", [None, "transpose", "stop_gradient"])
def test_a_mistake_that_hardly_reaches_the_loss(slip):
    """In a new BERT, attention is nearly even, so the queries matter very little."""
    import transformers

    sizes = dict(vocab_size=16, hidden_size=8, intermediate_size=12, num_hidden_layers=2)
    config = transformers.BertConfig(**sizes, num_attention_heads=2)
    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification(config).eval()
    config = Config(**{field.name: getattr(config, field.name) for field in fields(Config)})
    port = nnx.eval_shape(lambda: Classifier(config, nnx.Rngs(0)))
    query = "bert.encoder.layer.1.attention.self.query"
    convert = {f"{query}.weight": "same"} if slip == "transpose" else None
    run = bridges.from_torch(model, None, like=port, rename=flax_name, convert=convert)
    ids = np.array([[3, 1, 4, 0, 0], [1, 5, 9, 2, 6]])
    batch = ids, np.sign(ids), np.zeros_like(ids)

    def loss(port):
        if slip == "stop_gradient":
            layer = port.blocks[1].attention.query
            layer.kernel = nnx.Param(jax.lax.stop_gradient(layer.kernel[...]))
        return jax.nn.logsumexp(port(*batch))

    def torch_loss(model):
        return model(*map(torch.from_numpy, batch)).logits.logsumexp((0, 1))

    report = bridges.check_model(model, port, torch_loss, loss, run=run)
    assert report.ok == (slip is None), report
    assert report.first == (query if slip == "transpose" else None), report
    assert slip != "stop_gradient" or report.parameter == f"{query}.weight"
