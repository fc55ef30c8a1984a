"""A torch module gives torch's own numbers in JAX."""

import copy
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import AxisType
from torch import nn

import bridges
import jaxoptim

X = np.random.default_rng(0).standard_normal((8, 4)).astype(np.float32)


class Net(nn.Module):
    """A Linear, followed by `function(self, its output)`."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.function = nn.Linear(4, 4), function

    def forward(self, x):
        return self.function(self, self.linear(x))


def params_of(model):
    return bridges.from_torch(model, None).params


def assert_same_gradients(model, grads, tolerance=1e-5):
    theirs = {name: param.grad.numpy() for name, param in model.named_parameters()}
    size = max(np.abs(each).max() for each in theirs.values())
    assert theirs.keys() == grads.keys()
    for name in theirs:
        np.testing.assert_allclose(grads[name], theirs[name], 0, tolerance * size, err_msg=name)


def language_model(name, layers=2):
    import transformers

    sizes = dict(vocab_size=32, hidden_size=16, num_hidden_layers=layers, num_attention_heads=4)
    kind, own = {
        "llama": ("CausalLM", dict(intermediate_size=24, num_key_value_heads=2)),
        "gpt2": ("CausalLM", dict(bos_token_id=0, eos_token_id=0)),
        "bert": ("MaskedLM", dict(intermediate_size=24)),
        "t5": ("Seq2SeqLM", dict(d_kv=4, d_ff=24, decoder_start_token_id=0, num_decoder_layers=1)),
    }[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **sizes, **own)
    return getattr(transformers, f"AutoModelFor{kind}").from_config(config).eval()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "axis_type"),
    [(name, AxisType.Auto) for name in ("llama", "gpt2", "bert", "t5")]
    + [("llama", AxisType.Explicit)],
)
def test_a_language_model_under_jit_grad_and_a_mesh(name, axis_type):
    model, ids = language_model(name), np.random.default_rng(0).integers(0, 32, (8, 6))
    mask = np.ones_like(ids)
    mask[0, -2:] = mask[1, :2] = 0  # Padding on either side.
    batch = {"input_ids": ids, "attention_mask": mask, "labels": np.where(mask, ids, -100)}
    expected = model(**{key: torch.from_numpy(value) for key, value in batch.items()})
    expected.loss.backward()

    mesh, apply = jax.make_mesh((4,), ("data",), (axis_type,)), bridges.as_jax(model)

    def split(x):
        spec = jax.P() if len(x) % 4 else jax.P("data")
        return jax.device_put(x, jax.NamedSharding(mesh, spec))

    def loss(params, batch):
        output = apply(params, **batch)
        return output.loss, output

    inputs = jax.tree.map(split, (params_of(model), batch))
    grads, output = jax.jit(jax.grad(loss, has_aux=True))(*inputs)
    np.testing.assert_allclose(output[0], expected.loss.item(), rtol=1e-6)
    np.testing.assert_allclose(output["logits"], expected.logits.detach(), atol=1e-5)
    assert_same_gradients(model, grads)
    assert all(len(grad.devices()) == 4 for grad in grads.values())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
def test_a_language_model_trains_with_dropout_and_checkpointing():
    model, ids = language_model("gpt2", layers=1).train(), np.arange(12).reshape(2, 6)
    model.gradient_checkpointing_enable()
    apply, params = bridges.as_jax(model), params_of(model)
    step = jax.jit(jax.value_and_grad(lambda p, key: apply(p, ids, labels=ids, key=key).loss))
    (first, grads), (second, _) = (step(params, jax.random.key(seed)) for seed in (0, 1))
    assert first != second
    assert all(grad.any() for grad in grads.values())


def without_gradient(self, y):
    total = torch.ones_like(y)
    with torch.no_grad():
        scale = y.abs().mean()
        total.add_(y)
        total[0] = y[1]
    total.data.mul_(2)
    return y * scale + total


def cached(self, y):
    self.cache = y * 2
    return self.cache


TABLE = torch.arange(4.0)
FUNCTIONS = {
    "no_grad": without_gradient,
    "detach": lambda self, y: y * y.detach() + y[:1].detach() * torch.detach(y),
    "data": lambda self, y: y * y.data,
    "type_as": lambda self, y: y.type_as(torch.ones(1, dtype=torch.int32)) + y,
    "no device": lambda self, y: y * torch.arange(4) + torch.ones(4).cpu(),
    "plain tensor": lambda self, y: y * TABLE + TABLE[:1].to(y.device),
    "attention": lambda self, y: nn.functional.scaled_dot_product_attention(
        y[None], y[None], y[None], attn_mask=torch.ones(8, 8).tril(-1).bool()
    ),
    "cache": cached,
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_torch_idioms_keep_their_meaning(function):
    model = Net(function)
    before, apply = dict(vars(model)), bridges.as_jax(model)
    value, grads = jax.jit(jax.value_and_grad(lambda p: (apply(p, X) ** 2).sum()))(params_of(model))
    assert vars(model).keys() == before.keys()
    assert all(vars(model)[name] is before[name] for name in before)
    expected = (model(torch.from_numpy(X)) ** 2).sum()
    expected.backward()
    np.testing.assert_allclose(value, expected.item(), rtol=1e-5)
    assert_same_gradients(model, grads)


def test_ties_frozen_weights_and_buffers():
    model = Net(lambda self, y: self.again(y) * self.saved + self.unsaved)
    model.again = nn.Linear(4, 4)
    model.again.weight = model.linear.weight
    model.register_buffer("saved", torch.full((4,), 2.0))
    model.register_buffer("unsaved", torch.ones(4), persistent=False)
    apply, params = bridges.as_jax(model), params_of(model)
    model(torch.from_numpy(X)).sum().backward()
    assert_same_gradients(model, jax.jit(jax.grad(lambda p: apply(p, X).sum()))(params))
    np.testing.assert_array_equal(apply(params | {"saved": jnp.zeros(4)}, X), 1)

    expected = apply(params, X)
    del params["again.bias"]
    with pytest.raises(jaxoptim.TreeError, match=r"no value for 'again\.bias'"):
        apply(params, X)
    model.again.bias.requires_grad_(False)
    np.testing.assert_array_equal(bridges.as_jax(model)(params, X), expected)


def test_running_statistics_are_returned_or_their_loss_is_reported():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    run, twin = bridges.from_torch(model, None), copy.deepcopy(model)
    with pytest.warns(jaxoptim.MigrationWarning, match=r"1\.running_mean.*mutable=True"):
        jax.eval_shape(bridges.as_jax(model), run.params, X)
    apply, buffers = jax.jit(bridges.as_jax(model, mutable=True)), run.buffers
    for _ in range(2):
        output, buffers = apply(run.params | buffers, X)
        np.testing.assert_allclose(output, twin(torch.from_numpy(X)).detach(), atol=1e-5)
    for name, expected in twin.named_buffers():
        np.testing.assert_allclose(buffers[name], expected, atol=1e-6)
    assert not model[1].running_mean.any()


def test_a_model_without_values():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()
    run, expected = bridges.from_torch(model, None), model(torch.from_numpy(X)).detach()
    apply = jax.jit(bridges.as_jax(model.to("meta")))
    with pytest.raises(jaxoptim.TreeError, match=r"running_mean.*params \| run\.buffers"):
        apply(run.params, X)
    np.testing.assert_allclose(apply(run.params | run.buffers, X), expected, atol=1e-6)
    model.register_buffer("table", torch.ones(1, device="meta"), persistent=False)
    with pytest.raises(jaxoptim.MigrationError, match=r"'table'.*on the CPU"):
        bridges.as_jax(model)


def test_dropout_follows_the_key():
    model = nn.Sequential(nn.Linear(4, 64), nn.Dropout(0.25))
    params, apply = params_of(model), jax.jit(bridges.as_jax(model))
    first, again, other = (apply(params, X, key=jax.random.key(seed)) for seed in (0, 0, 1))
    assert (first == again).all()
    assert (first != other).any()
    assert 0.18 < (first == 0).mean() < 0.32
    with pytest.raises(jaxoptim.MigrationError, match=r"key=.*model\.eval"):
        apply(params, X)
    plain = bridges.as_jax(model.eval())(params, X)
    np.testing.assert_allclose(first, np.where(first == 0, 0, plain / 0.75), atol=1e-6)


@torch.library.custom_op("jaxoptim_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda self, y: torch.special.airy_ai(y), r"Net at '0' .* torchax lacks.*airy_ai"),
        (lambda self, y: twice(y), r"Net at '0' .* torchax lacks.*jaxoptim_tests::twice"),
        (lambda self, y: y if y.sum() > 0 else -y, "Net at '0' needs a tensor's value"),
        (lambda self, y: y * self.hidden[0], "nn.ParameterList"),
    ],
)
def test_what_cannot_run_is_named(function, message):
    model = nn.Sequential(Net(function))
    model[0].hidden = [model[0].linear.bias]
    with pytest.raises(jaxoptim.MigrationError, match=message):
        jax.jit(bridges.as_jax(model))(params_of(model), X)
    assert type(model[0].linear.weight) is nn.Parameter
    assert type(torch.ones(1) + 1) is torch.Tensor


def test_a_custom_backward_is_not_ignored_silently():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 1)
        backward = staticmethod(lambda context, grad: -grad)

    model = Net(lambda self, y: Reversed.apply(y))
    with pytest.warns(jaxoptim.MigrationWarning, match="ignores its backward"):
        jax.eval_shape(bridges.as_jax(model), params_of(model), X)


@pytest.mark.parametrize(
    ("extra", "message"),
    [({"linear.kernel": X}, "no place for 'linear.kernel'"), ({"linear.bias": X}, "has shape")],
)
def test_params_of_another_model_are_refused(extra, message):
    model = Net(lambda self, y: y)
    with pytest.raises(jaxoptim.TreeError, match=f"{message}.*without like="):
        bridges.as_jax(model)(params_of(model) | extra, X)


@pytest.mark.slow
def test_no_global_state_changes():
    script = """
import os, warnings, jax, numpy, torch, bridges
model = torch.nn.Linear(2, 2)
params = bridges.from_torch(model, None).params
import torch._dynamo  # It sets a variable of its own, whoever imports it.

def state():
    return (
        dict(os.environ), dict(jax.config.values), torch.backends.mha.get_fastpath_enabled(),
        torch._C._get_privateuse1_backend_name(), torch.accelerator.current_accelerator(),
        hasattr(torch, "jax"), torch._ops.OpOverloadPacket.__getattr__,
        torch.ops.aten.all.overloads(), hasattr(torch.ops.aten.all, "dimname"),
        dict(torch._decomp.decomposition_table), torch.get_rng_state().tolist(),
        torch.get_default_device(), torch._C._len_torch_dispatch_stack(),
    )

before = state()
jax.jit(bridges.as_jax(model))(params, numpy.ones(2, "float32"))
assert [i for i, (a, b) in enumerate(zip(before, state())) if a != b] == []
model(torch.ones(2)).sum().backward()
torch.optim.Adam(model.parameters()).step()
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[3], check=True)
