"""Each kind of layer: the same outputs as torch, the same training, and the way back."""

import copy
import os
import re
import subprocess
import sys

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

import bridges
import jaxoptim
from jaxoptim import MigrationError

pytestmark = pytest.mark.usefixtures("x64")


def flax(layer, *args, **kwargs):
    return layer(*args, **kwargs, param_dtype=jnp.float64, rngs=nnx.Rngs(0))


class Conv1D(nn.Module):
    """GPT-2's projection, as transformers shapes it."""

    def __init__(self, nf, nx):
        super().__init__()
        self.nf = nf
        self.weight, self.bias = nn.Parameter(torch.randn(nx, nf)), nn.Parameter(torch.randn(nf))

    def forward(self, x):
        return x @ self.weight + self.bias


def call_torch(layer, x):
    if isinstance(layer, nn.MultiheadAttention):
        return layer(x, x[..., : layer.kdim], x[..., : layer.vdim])[0]
    if isinstance(layer, nn.modules.conv._ConvNd | nn.GroupNorm | nn.InstanceNorm1d):
        return layer(x.movedim(-1, 1)).movedim(1, -1)
    return layer(x)


def call_flax(layer, x):
    if isinstance(layer, nnx.MultiHeadAttention):
        return layer(x, *[x[..., : layer.key.kernel.shape[0]]] * 2, decode=False)
    return layer(x)


UP = dict(strides=2, padding=[(2, 2), (1, 1)])
LAYERS = {
    "square": lambda: (nn.Linear(4, 4), flax(nnx.Linear, 4, 4), ()),
    "gpt2": lambda: (Conv1D(4, 4), flax(nnx.Linear, 4, 4), ()),
    "conv1d": lambda: (nn.Conv1d(4, 4, 4), flax(nnx.Conv, 4, 4, 4, padding="VALID"), (6,)),
    "grouped": lambda: (
        nn.Conv2d(4, 6, (3, 2), 2, 1, groups=2),
        flax(nnx.Conv, 4, 6, (3, 2), 2, padding=1, feature_group_count=2),
        (5, 4),
    ),
    "conv3d": lambda: (nn.Conv3d(4, 2, 3, padding=1), flax(nnx.Conv, 4, 2, (3, 3, 3)), (3, 3, 3)),
    "transposed": lambda: (
        nn.ConvTranspose2d(4, 4, (3, 2), 2),
        flax(nnx.ConvTranspose, 4, 4, (3, 2), **UP),
        (3, 3),
    ),
    "transpose_kernel": lambda: (
        nn.ConvTranspose2d(4, 4, (3, 2), 2),
        flax(nnx.ConvTranspose, 4, 4, (3, 2), transpose_kernel=True, **UP),
        (3, 3),
    ),
    "transposed_1d": lambda: (
        nn.ConvTranspose1d(4, 3, 3, 2, padding=1, output_padding=1),
        flax(nnx.ConvTranspose, 4, 3, 3, 2, padding=[(1, 2)]),
        (3,),
    ),
    "transposed_grouped": lambda: (
        nn.ConvTranspose2d(4, 6, (3, 2), 2, groups=2),
        flax(
            nnx.Conv, 4, 6, (3, 2), padding=UP["padding"], input_dilation=2, feature_group_count=2
        ),
        (3, 3),
    ),
    "group_norm": lambda: (nn.GroupNorm(2, 4), flax(nnx.GroupNorm, 4, 2, epsilon=1e-5), (3,)),
    "rms_norm": lambda: (nn.RMSNorm(4, 1e-6), flax(nnx.RMSNorm, 4), (3,)),
    "instance_norm": lambda: (
        nn.InstanceNorm1d(4, affine=True),
        flax(nnx.InstanceNorm, 4, epsilon=1e-5),
        (5,),
    ),
    "prelu": lambda: (nn.PReLU(), nnx.PReLU(param_dtype=jnp.float64), ()),
    "packed": lambda: (
        nn.MultiheadAttention(4, 2, batch_first=True),
        flax(nnx.MultiHeadAttention, 2, 4),
        (5,),
    ),
    "unpacked": lambda: (
        nn.MultiheadAttention(4, 2, bias=False, kdim=3, vdim=3, batch_first=True),
        flax(nnx.MultiHeadAttention, 2, 4, in_kv_features=3, use_bias=False),
        (5,),
    ),
}


def assert_same_curve(theirs, ours, window, name, rel=1e-6, **options):
    """Three steps in torch, four in both, and two more in a fresh torch model."""
    arguments = dict(lr=0.05, momentum=0.9) if name == "SGD" else dict(lr=0.05)
    fresh = copy.deepcopy(theirs)
    optimizer, fresh_optimizer = (
        getattr(torch.optim, name)(model.parameters(), **arguments) for model in (theirs, fresh)
    )

    def batch(step):
        x = np.random.default_rng(step).standard_normal((3, *window, 4))
        shape = call_torch(theirs, torch.tensor(x)).shape
        return x, np.random.default_rng([step, 1]).standard_normal(shape)

    def torch_step(model, optimizer, step):
        x, target = map(torch.tensor, batch(step))
        optimizer.zero_grad()
        (((output := call_torch(model, x)) - target) ** 2).mean().backward()
        optimizer.step()
        return output.detach().numpy()

    @nnx.jit
    def flax_step(model, optimizer, x, target):
        optimizer.update(model, nnx.grad(lambda m: ((call_flax(m, x) - target) ** 2).mean())(model))

    def assert_close(actual, expected):
        np.testing.assert_allclose(actual, expected, atol=rel * np.abs(expected).max())

    for step in range(3):
        torch_step(theirs, optimizer, step)
    run = bridges.from_torch(theirs, optimizer, like=ours, **options)
    flax_optimizer = run.nnx_optimizer(ours)
    forward = nnx.jit(call_flax)
    for step in range(3, 7):
        assert_close(forward(ours, batch(step)[0]), torch_step(theirs, optimizer, step))
        flax_step(ours, flax_optimizer, *batch(step))
    later = jaxoptim.Run.from_nnx(ours, flax_optimizer, continues=run)
    bridges.to_torch(later, fresh, fresh_optimizer, convert=options.get("convert"))
    for step in range(7, 9):
        assert_close(torch_step(fresh, fresh_optimizer, step), torch_step(theirs, optimizer, step))
    return run


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        # Adafactor's slots are the hardest to lay out, but packed QKV changes its arithmetic.
        *(
            pytest.param(each, "Adafactor", marks=pytest.mark.slow)
            for each in LAYERS
            if each != "packed"
        ),
        ("packed", "SGD"),
    ],
)
def test_a_layer_continues_in_flax_and_comes_back(layer, name):
    torch.manual_seed(0)
    run = assert_same_curve(*LAYERS[layer](), name)
    assert not any(re.search("assumed|needs \\w+=[^[]|as a whole", note) for note in run.notes)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_gives_torchs_outputs(layer):
    torch.manual_seed(0)
    theirs, ours, window = LAYERS[layer]()
    for param in theirs.parameters():
        nn.init.normal_(param)
    migrate(theirs, ours).nnx_optimizer(ours)
    x = torch.randn(3, *window, 4)
    actual = nnx.jit(call_flax)(ours, x.numpy())
    np.testing.assert_allclose(actual, call_torch(theirs, x).detach(), atol=1e-5)


@pytest.mark.slow
def test_muon_sees_a_kernel_with_heads_as_torchs_matrix():
    torch.manual_seed(0)
    assert_same_curve(*LAYERS["unpacked"](), "Muon", rel=1e-3)


def migrate(model, like, name="SGD", **options):
    return bridges.from_torch(
        model, getattr(torch.optim, name)(model.parameters()), like=like, **options
    )


def has_note(run, words):
    return any(re.search(words, note) for note in run.notes)


def test_linen_attention_and_transposed_convolution():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.ConvTranspose(4, 3, 2, padding=[(2, 2)], name="up")(x)
            return linen.MultiHeadDotProductAttention(2, name="mix")(x)

    theirs = nn.ModuleDict({"up": nn.ConvTranspose1d(4, 4, 3, 2), "mix": LAYERS["packed"]()[0]})
    x = torch.randn(2, 3, 4)
    run = migrate(theirs, jax.eval_shape(Net().init, jax.random.key(0), x.numpy()))
    expected = call_torch(theirs.mix, call_torch(theirs.up, x)).detach()
    np.testing.assert_allclose(Net().apply({"params": run.params}, x.numpy()), expected, atol=1e-6)
    assert has_note(run, "assumed to be a ConvTranspose with transpose_kernel=False.*'up.weight'")


def test_splitting_a_tensor_under_a_per_tensor_rule_is_noted_and_keeps_its_second_moment():
    torch.manual_seed(0)
    theirs, ours, _ = LAYERS["packed"]()
    optimizer = torch.optim.Adafactor(theirs.parameters())
    call_torch(theirs, torch.randn(3, 5, 4)).square().sum().backward()
    theirs.in_proj_weight.grad[:4] *= 1e-3
    optimizer.step()
    run = bridges.from_torch(theirs, optimizer, like=ours)
    assert has_note(run, "adafactor works on each tensor as a whole.*'in_proj_weight'")
    assert not has_note(migrate(theirs, ours, "Adam"), "as a whole")
    state, slots = optimizer.state[theirs.in_proj_weight], jaxoptim.slots_by_name(run.opt_state)
    whole = (state["row_var"] @ state["col_var"] / state["row_var"].mean()).numpy()
    for part, expected in zip(("query", "key", "value"), np.split(whole, 3), strict=True):
        row, col = (slots[f"{part}.kernel"][slot] for slot in ("row_var", "col_var"))
        ratio = (row * col / row.mean()).reshape(4, 4).T / expected
        assert np.abs(np.log2(ratio)).max() <= 0.5


class Flattening(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv1d(4, 2, 2), nn.Linear(2 * 3, 5)

    def forward(self, x):
        return self.head(self.conv(x.movedim(-1, 1)).flatten(1))


class FlaxFlattening(nnx.Module):
    def __init__(self):
        self.conv, self.head = flax(nnx.Conv, 4, 2, 2, padding="VALID"), flax(nnx.Linear, 6, 5)

    def __call__(self, x):
        return self.head(self.conv(x).reshape(len(x), -1))


def channels_last(weight):
    return weight.reshape(5, 2, 3).transpose(2, 1, 0).reshape(6, 5)


@pytest.mark.slow
def test_a_function_converts_a_weight_with_its_slots_and_is_undone():
    theirs, convert = Flattening(), {"head.weight": channels_last}
    run = assert_same_curve(theirs, FlaxFlattening(), (4,), "Adafactor", convert=convert)
    with pytest.raises(MigrationError, match="Pass the same convert="):
        bridges.to_torch(run, theirs)


def test_a_linear_after_a_flatten_is_noted_and_has_a_layout_of_its_own():
    convert = {"head.weight": "flattened:2"}
    assert has_note(migrate(Flattening(), FlaxFlattening()), re.escape(f"convert={convert}"))
    run = assert_same_curve(Flattening(), FlaxFlattening(), (4,), "Adafactor", convert=convert)
    assert not has_note(run, "flattened")


def test_a_leaf_under_the_users_own_name_is_not_copied_silently():
    theirs = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 3, bias=False))
    like, rename = {"0": {"w": np.zeros((2, 2))}}, {"0.weight": "0.w"}
    with pytest.raises(MigrationError, match="the leaf's name does not say which"):
        migrate(theirs[:1], like, rename=rename)
    like, rename = like | {"1": {"w": np.zeros((2, 3))}}, rename | {"1.weight": "1.w"}
    run = migrate(theirs, like, rename=rename)
    np.testing.assert_array_equal(run.params["0"]["w"], theirs[0].weight.data.T)
    assert has_note(run, "assumed to have the layout 'kernel'.*'0.weight'")
    assert has_note(migrate(theirs[0], {"weight": np.zeros((2, 2))}), "keeps torch's")


def test_a_weight_renamed_to_kernel_is_still_converted():
    theirs, ours, _ = LAYERS["transposed"]()
    renamed = migrate(theirs, ours, rename={"weight": "kernel"})
    jax.tree.map(np.testing.assert_array_equal, renamed.params, migrate(theirs, ours).params)


@pytest.mark.slow
def test_a_function_may_split_a_weight():
    class Theirs(nn.Module):
        def __init__(self):
            super().__init__()
            self.c_attn = Conv1D(8, 4)

        def forward(self, x):
            gate, value = self.c_attn(x).chunk(2, -1)
            return gate.tanh() * value

    class Ours(nnx.Module):
        def __init__(self):
            self.gate, self.value = (flax(nnx.LinearGeneral, 4, (2, 2)) for _ in range(2))

        def __call__(self, x):
            return (jnp.tanh(self.gate(x)) * self.value(x)).reshape(len(x), 4)

    def halves(leaf):
        return lambda w: {f"gate.{leaf}": w[..., :4], f"value.{leaf}": w[..., 4:]}

    convert = {"*.weight": halves("kernel"), "*.bias": halves("bias")}
    assert_same_curve(Theirs(), Ours(), (), "Adam", convert=convert)


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        ({"head.weight": lambda w: 2 * w.T}, "changes, drops or repeats"),
        ({"head.weight": lambda w: w}, r"gives shape \(5, 6\)"),
        ({"head.weight": lambda w: w.permute(1, 0)}, "It gets a NumPy array"),
        ({"head.weight": lambda w: {"nowhere": w}}, "no place for 'nowhere'"),
        ({"head.wieght": "same"}, "Did you mean 'head.weight'"),
        ({"head.weight": "transposed"}, "Use a function"),
        ({"head.weight": "flattened:4"}, "a multiple of 4"),
        ({"head.weight": "same"}, r"should be \(5, 6\)"),
        ({"*.weight": "kernel", "head.*": "same"}, "two entries"),
    ],
)
def test_a_bad_conversion_is_refused(convert, message):
    with pytest.raises(MigrationError, match=message):
        migrate(Flattening(), FlaxFlattening(), convert=convert)


def unknown(shapes):
    """A checkpoint's weights without their layers."""
    root = nn.Module()
    for name, shape in shapes.items():
        module = root
        for part in name.split("."):
            if not hasattr(module, part):
                module.add_module(part, nn.Module())
            module = getattr(module, part)
        module.weight = nn.Parameter(torch.randn(shape))
    return root


def kernels(shapes):
    return {"params": {name: {"kernel": np.zeros(shape)} for name, shape in shapes.items()}}


def test_a_square_weight_of_an_unknown_layer_follows_its_nearest_neighbours():
    theirs = unknown({"h.wide": (2, 6), "h.square": (2, 2), "top.wide": (6, 2), "top.sq": (2, 2)})
    like = kernels({"h.wide": (2, 6), "h.square": (2, 2), "top.wide": (2, 6), "top.sq": (2, 2)})
    run = migrate(theirs, like)
    np.testing.assert_array_equal(run.params["h.square"]["kernel"], theirs.h.square.weight.data)
    np.testing.assert_array_equal(run.params["top.sq"]["kernel"], theirs.top.sq.weight.data.T)
    assert has_note(run, "assumed to have the .* Conv1D, as their nearest.*'h.square.weight'")
    assert has_note(run, "assumed to have Linear's.*'top.sq.weight'")
    assert has_note(migrate(unknown({"a": (2, 2)}), kernels({"a": (2, 2)})), "no evidence")


@pytest.mark.parametrize("others", [{}, {"a": (2, 6), "b": (6, 2)}])
def test_an_ambiguous_square_weight_needs_the_users_choice(others):
    theirs = unknown({"c_proj": (2, 2), **others})
    like = kernels({"c_proj": (2, 2), **dict.fromkeys(others, (2, 6))})
    with pytest.raises(MigrationError, match=r"'c_proj.weight' is square.*convert="):
        migrate(theirs, like)
    run = migrate(theirs, like, convert={"c_proj.*": "same"})
    np.testing.assert_array_equal(run.params["c_proj"]["kernel"], theirs.c_proj.weight.data)
    assert not has_note(run, "assumed")


@pytest.mark.parametrize(
    "layer", ["conv1d", "transposed", "transposed_grouped", "packed", "rms_norm"]
)
def test_an_unknown_layer_is_detected_from_its_flax_layer(layer):
    def skeleton(module):
        bare = nn.Module()
        bare._parameters.update(module._parameters)
        bare._modules.update({name: skeleton(child) for name, child in module.named_children()})
        return bare

    theirs, ours, _ = LAYERS[layer]()
    known, bare = (migrate(model, ours).params for model in (theirs, skeleton(theirs)))
    jax.tree.map(np.testing.assert_array_equal, bare, known)


def test_flax_defaults_that_differ_are_noted():
    theirs = nn.ModuleDict(
        {"ln": nn.LayerNorm(4), "bn": nn.BatchNorm1d(4), "conv": nn.Conv1d(4, 4, 3, 2, 1)}
    )
    ours = nnx.Dict(
        ln=flax(nnx.LayerNorm, 4), bn=flax(nnx.BatchNorm, 4), conv=flax(nnx.Conv, 4, 4, 3, 2)
    )
    blind = {"params": nnx.state(ours, nnx.Param), "batch_stats": nnx.state(ours, nnx.BatchStat)}
    for like in (ours, blind):
        run = migrate(theirs, like)
        for words in ("epsilon=1e-05.*'ln'", "momentum=0.9\\b.*'bn'", r"padding=\[\(1, 1\)\]"):
            assert has_note(run, words), words
        assert not has_note(run, "epsilon.*'bn'")
    ours.ln.epsilon, ours.bn.momentum, ours.conv.padding = 1e-5, 0.9, 1
    assert not has_note(migrate(theirs, ours), "epsilon|momentum|padding")
    with pytest.raises(MigrationError, match="Set num_heads=2"):
        migrate(LAYERS["packed"]()[0], flax(nnx.MultiHeadAttention, 4, 4))


def test_frozen_weights_and_buffers_may_swap_roles_or_be_dropped():
    theirs = nn.ModuleDict({"used": nn.Linear(2, 2), "spare": nn.Linear(2, 2)})
    theirs.used.bias.requires_grad_(False)
    theirs.register_buffer("table", torch.randn(3))
    ours = nnx.Dict(used=flax(nnx.Linear, 2, 2), table=nnx.Param(jnp.zeros(3)))
    ours.used.bias = nnx.Variable(jnp.zeros(2))
    run = migrate(theirs, ours, rename={"spare": None})
    run.nnx_optimizer(ours)
    np.testing.assert_array_equal(ours.used.bias[...], theirs.used.bias)
    assert run.recipe.group_of("table").optimizer is None
    assert has_note(run, "Left behind.*'spare.weight'")
    before, theirs.table = theirs.table, torch.zeros(3)
    bridges.to_torch(run, theirs)
    assert torch.equal(theirs.table, before)
    theirs.used.bias.requires_grad_(True)
    with pytest.raises(MigrationError, match="is a parameter in torch"):
        migrate(theirs, ours, rename={"spare": None})


SHARDED = """
import flax.linen as linen, jax, numpy as np, torch
from flax import nnx
import bridges, jaxoptim

mesh = jax.make_mesh((2,), ("model",), axis_types=(jax.sharding.AxisType.Auto,))
wanted, zeros = jax.NamedSharding(mesh, jax.P(None, "model")), nnx.initializers.zeros

def module():
    init = nnx.with_partitioning(zeros, (None, "model"))
    return nnx.Linear(1, 4, kernel_init=init, rngs=nnx.Rngs(0))

def variables():
    init = linen.with_partitioning(zeros, (None, "model"))
    return jax.eval_shape(linen.Dense(4, kernel_init=init).init, jax.random.key(0), np.ones(1))

def structs():
    kernel = jax.ShapeDtypeStruct((1, 4), "float32", sharding=wanted)
    return {"kernel": kernel, "bias": jax.ShapeDtypeStruct((4,), "float32")}

for name, slot in (("Adam", "exp_avg"), ("Adafactor", "row_var")):
    model = torch.nn.Linear(1, 4)
    optimizer = getattr(torch.optim, name)(model.parameters())
    model(torch.ones(1)).sum().backward()
    optimizer.step()
    for like in (module, lambda: nnx.eval_shape(module), variables, structs):
        with jax.set_mesh(mesh):
            run = bridges.from_torch(model, optimizer, like=like())
        (kernel,) = jax.tree.leaves(run.params["kernel"])
        for array in (kernel, jaxoptim.slots_by_name(run.opt_state)["kernel"][slot]):
            assert array.sharding.is_equivalent_to(wanted, 2), (name, like, array.sharding)
        jax.jit(run.tx.update)(run.params, run.opt_state, run.params)
        fresh = torch.nn.Linear(1, 4)
        bridges.to_torch(run, fresh, getattr(torch.optim, name)(fresh.parameters()))
        assert torch.equal(fresh.weight, model.weight)
assert any("not sharded" in n for n in bridges.from_torch(model, optimizer, like=variables()).notes)
"""


@pytest.mark.slow
def test_weights_and_slots_take_the_sharding_of_like():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-c", SHARDED], env=environment, check=True)


@pytest.mark.slow
def test_transformers_own_conv1d_is_recognised():
    from transformers.pytorch_utils import Conv1D

    theirs = Conv1D(4, 4)
    assert not has_note(assert_same_curve(theirs, flax(nnx.Linear, 4, 4), (), "Adam"), "assumed")


@pytest.mark.parametrize(("theirs", "ours"), [(nn.GRU, nnx.GRUCell), (nn.LSTMCell, nnx.LSTMCell)])
def test_flaxs_recurrent_cells_are_refused_with_the_reason(theirs, ours):
    with pytest.raises(jaxoptim.MigrationError, match="two biases per gate"):
        migrate(theirs(2, 3), flax(ours, 2, 3))
