"""Many torch tensors in one leaf: the run continues as in torch, is saved, and goes back."""

import copy
import dataclasses

import flax.linen
import jax
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn, optim
from typer.testing import CliRunner

import bridges
import jaxoptim
from bridges.cli import app
from bridges.description.notes import Question
from bridges.layouts import Destination
from bridges.references import reference
from jaxoptim import MigrationError
from jaxoptim.core.names import named_leaves, with_leaves
from tests.bridges.torch_runs import gradients, noted, save, train

LAYERS, EXPERTS = 3, 2
JOIN = {"gate_up": ("gate", "up")}


class Block(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.gate, self.up = nn.Linear(4, 6), nn.Linear(4, 2)
        self.experts = nn.ModuleList(nn.Linear(4, 5, bias=False) for _ in range(experts))


class Model(nn.Module):
    def __init__(self, experts=0, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.ModuleList(Block(experts) for _ in range(LAYERS))
        self.head = nn.Linear(4, 7, bias=False)


def by_hand(tensors, axis=0):
    """What the Flax leaves must hold, for arrays by torch name."""

    def layer(n):
        own = {k[9:]: np.asarray(v).T for k, v in tensors.items() if k[:9] == f"layers.{n}."}
        leaves = {"gate_up.kernel": np.hstack([own["gate.weight"], own["up.weight"]])}
        if "gate.bias" in own:
            leaves["gate_up.bias"] = np.hstack([own["gate.bias"], own["up.bias"]])
        if experts := [own[name] for name in own if "experts" in name]:
            leaves["experts.kernel"] = np.stack(experts)
        return leaves

    layers = [layer(n) for n in range(LAYERS)]
    stacks = {f"layers.{k}": np.stack([each[k] for each in layers], axis) for k in layers[0]}
    return stacks | {"head.kernel": np.asarray(tensors["head.weight"]).T}


def weights(model, axis=0):
    return by_hand({n: p.detach().clone() for n, p in model.named_parameters()}, axis)


def like(model, axis=0):
    return {n: jax.ShapeDtypeStruct(x.shape, x.dtype) for n, x in weights(model, axis).items()}


def migrate(model, optimizer, axis=0, **options):
    options = {"like": like(model, axis), "join": JOIN, "layer_axis": axis} | options
    return bridges.from_torch(model, optimizer, **options)


def go_on(run, model, optimizer, axis=0, bound=1e-4, steps=3, **loop):
    """Steps both sides, compares each tensor on its own scale, and returns the new run."""
    start, span = weights(model, axis), range(run.step, run.step + steps)
    params, state = run.params, run.opt_state
    step = jax.jit(lambda *arguments: jaxoptim.step(run.tx, *arguments))
    for number in span:
        grads = with_leaves(params, by_hand(gradients(model, number), axis))
        params, state = step(grads, state, params)
    train(model, optimizer, steps=span, **loop)
    for name, end in weights(model, axis).items():
        sides = np.asarray(named_leaves(params)[name]), end, start[name]
        for ours, theirs, old in zip(*(np.moveaxis(x, axis, 0) for x in sides), strict=True):
            moved = np.abs(theirs - old).max()
            np.testing.assert_allclose(ours, theirs, 2e-7 if moved else 0, bound * moved, name)
    return dataclasses.replace(run, params=params, opt_state=state, step=run.step + steps)


def assert_goes_back(run, model, optimizer, build, **options):
    """Checks that exporting the unstepped run gives fresh objects the same bits as these."""
    other = copy.deepcopy(model)
    for param in other.parameters():
        nn.init.zeros_(param)
    dicts = bridges.to_torch(run, other, build(other), **options)
    theirs = model.state_dict(), optimizer.state_dict()["state"]
    torch.testing.assert_close(
        (dicts["model"], dicts["optimizer"]["state"]), theirs, rtol=0, atol=0
    )


def adamw(model):
    return optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)


def layerwise(model):
    """A rate and a decay for each layer. The first is frozen."""
    model.layers[0].requires_grad_(False)
    groups = [
        {"params": model.layers[n].parameters(), "lr": 0.01 * n, "weight_decay": 0.3 / n}
        for n in (1, 2)
    ]
    return optim.AdamW([*groups, {"params": model.head.parameters()}], 0.01)


def trained(build, experts=0, **loop):
    model = Model(experts)
    train(model, optimizer := build(model), **loop)
    return model, optimizer


@pytest.mark.parametrize("axis", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_layers_experts_and_siblings_stay_stacked_under_adamw(axis, tmp_path):
    model, optimizer = trained(adamw, EXPERTS)
    path = save(tmp_path / "run.pt", model, optimizer)
    run = bridges.load(path, like=like(model, axis), join=JOIN, layer_axis=axis)
    moments = by_hand({n: optimizer.state[p]["exp_avg"] for n, p in model.named_parameters()}, axis)
    slots = jaxoptim.slots_by_name(run.opt_state)
    for name, leaf in weights(model, axis).items():
        np.testing.assert_array_equal(run.params[name], leaf)
        np.testing.assert_array_equal(slots[name]["exp_avg"], moments[name])
    assert run.origins == {"head.kernel": ("head.weight", "kernel")}
    assert_goes_back(run, model, optimizer, adamw)
    unmapped = dataclasses.replace(run, origins={}, parts={})
    assert_goes_back(unmapped, model, optimizer, adamw, join=JOIN, layer_axis=axis)
    go_on(run, model, optimizer, axis)


def without_biases(model):
    for block in model.layers:
        block.gate.bias = block.up.bias = None
    return model.parameters()


WHOLE_TENSOR = {
    "Adafactor": (lambda m: optim.Adafactor(m.parameters(), 0.05), 1e-4),
    "Lamb": (lambda m: reference("cerebras", "Lamb")(m.parameters(), 0.05), 1e-4),
    "BertAdam": (lambda m: reference("pretrained_bert", "BertAdam")(m.parameters(), 0.05), 1e-4),
    "Muon": (lambda m: optim.Muon(without_biases(m), 0.05), 0.05),  # It works in bfloat16.
}


@pytest.mark.parametrize(
    ("name", "experts", "axis"),
    [
        ("Adafactor", 0, 0),
        pytest.param("Adafactor", EXPERTS, 1, marks=pytest.mark.slow),
        *(pytest.param(name, 0, 1, marks=pytest.mark.slow) for name in list(WHOLE_TENSOR)[1:]),
    ],
)
def test_whole_tensor_rules_see_each_tensor(name, experts, axis):
    if name == "Muon" and not hasattr(optim, name):
        pytest.skip("This torch has no Muon.")
    build, bound = WHOLE_TENSOR[name]
    model, optimizer = trained(build, experts)
    run = migrate(model, optimizer, axis)
    assert_goes_back(run, model, optimizer, build)
    go_on(run, model, optimizer, axis, bound)


class FlaxModel(nnx.Module):
    def __init__(self):
        class Layer(nnx.Module):
            def __init__(self, rngs):
                self.gate_up = nnx.Linear(4, 8, rngs=rngs)

        keys = jax.random.split(jax.random.key(0), LAYERS)
        self.layers = nnx.vmap(lambda key: Layer(nnx.Rngs(key)))(keys)
        self.head = nnx.Linear(4, 7, use_bias=False, rngs=nnx.Rngs(0))


@pytest.mark.slow
def test_layers_that_differ_stay_exact_through_nnx_and_a_checkpoint(tmp_path):
    model, optimizer = trained(layerwise, max_norm=0.5)
    ours = nnx.eval_shape(FlaxModel)
    run = migrate(model, optimizer, like=ours, max_norm=0.5)
    assert run.recipe.group_of("layers.gate_up.kernel.#0").optimizer is None
    jaxoptim.save(tmp_path, jaxoptim.Run.from_nnx(ours, run.nnx_optimizer(ours), continues=run))
    restored = jaxoptim.restore(tmp_path)
    assert (restored.recipe, restored.parts) == (run.recipe, run.parts)
    assert_goes_back(restored, model, optimizer, layerwise)
    run = go_on(restored, model, optimizer, max_norm=0.5)

    stepper, params = run.nnx_optimizer(ours), nnx.state(ours, nnx.Param)
    grads = with_leaves(params, by_hand(gradients(model, run.step)))
    nnx.jit(lambda ours, stepper: stepper.update(ours, grads))(ours, stepper)
    train(model, optimizer, steps=[run.step], max_norm=0.5)
    for name, leaf in named_leaves(nnx.state(ours, nnx.Param)).items():
        np.testing.assert_allclose(leaf, weights(model)[name], atol=1e-6)


@pytest.mark.slow
def test_an_expert_that_missed_steps_keeps_its_own_count():
    model = Model(EXPERTS)
    late, optimizer = model.layers[1].experts[1].requires_grad_(False), adamw(model)
    train(model, optimizer, steps=range(3))
    late.requires_grad_(True)
    train(model, optimizer, steps=range(3, 5))
    run = migrate(model, optimizer)
    slots = jaxoptim.slots_by_name(run.opt_state)
    assert [slots[f"layers.experts.kernel.#1.#{n}"]["step"] for n in (0, 1)] == [5, 2]
    assert slots["layers.gate_up.kernel"]["step"] == 5
    assert_goes_back(run, model, optimizer, adamw)
    go_on(run, model, optimizer)


@pytest.mark.parametrize("axis", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_linen_scan_computes_what_torch_does(axis):
    class Layer(flax.linen.Module):
        @flax.linen.compact
        def __call__(self, x, _):
            qkv = flax.linen.DenseGeneral((4, 2), name="qkv")(x)  # 2 query heads, 1 key, 1 value.
            q, k, v = qkv[:2], qkv[2], qkv[3]
            return (q * k + v).reshape(4), None

    class Scanned(flax.linen.Module):
        @flax.linen.compact
        def __call__(self, x):
            scan = flax.linen.scan(Layer, {"params": axis}, split_rngs={"params": True}, length=11)
            return scan(name="h")(x, None)[0]

    torch.manual_seed(0)
    sizes = {"v": 2, "q": 4, "k": 2}
    blocks = [nn.ModuleDict({k: nn.Linear(4, n) for k, n in sizes.items()}) for _ in range(11)]
    model, x = nn.ModuleDict({"h": nn.ModuleList(blocks)}), torch.randn(4)
    variables = jax.eval_shape(Scanned().init, jax.random.key(0), x.numpy())
    join = {"qkv": ("q", "k", "v")}
    run = bridges.from_torch(model, None, like=variables, join=join, layer_axis=axis)
    ours = Scanned().apply({"params": run.params}, x.numpy())
    for block in blocks:
        x = (block.q(x).view(2, 2) * block.k(x) + block.v(x)).reshape(4)
    np.testing.assert_allclose(ours, x.detach(), atol=1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxoptim.MigrationWarning")
def test_split_tensors_statistics_and_numbers_are_stacked_too():
    def layer(key):
        rngs = nnx.Rngs(key)
        return nnx.Dict(
            attn=nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs),
            bn=nnx.BatchNorm(4, rngs=rngs),
            mlp=nnx.Sequential(nnx.relu, nnx.Linear(4, 6, rngs=rngs)),
            gain=nnx.Param(jax.numpy.ones(())),
        )

    def block():
        modules = {"attn": nn.MultiheadAttention(4, 2), "bn": nn.BatchNorm1d(4)}
        module = nn.ModuleDict(modules | {"mlp": nn.Sequential(nn.ReLU(), nn.Linear(4, 6))})
        module.gain, module.bn.running_mean = nn.Parameter(torch.randn(())), torch.randn(4)
        return module

    def build(model):
        groups = [{"params": each.parameters(), "lr": 0.1 / n} for n, each in enumerate(model.h, 1)]
        return optim.AdamW(groups)

    keys = jax.random.split(jax.random.key(0), LAYERS)
    ours = nnx.eval_shape(lambda: nnx.Dict(h=nnx.vmap(layer)(keys)))
    model = nn.ModuleDict({"h": nn.ModuleList(block() for _ in range(LAYERS))})
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    (optimizer := build(model)).step()
    run = bridges.from_torch(model, optimizer, like=ours)
    leaves, last = named_leaves(run.params) | named_leaves(run.buffers), model.h[2].state_dict()
    assert leaves["h.gain"][2] == last["gain"].item()
    np.testing.assert_array_equal(leaves["h.bn.mean"][2], last["bn.running_mean"])
    key = leaves["h.attn.key.kernel"][2].reshape(4, 4)
    np.testing.assert_array_equal(key, last["attn.in_proj_weight"][4:8].T)
    assert_goes_back(run, model, optimizer, build)


def test_a_conversion_applies_to_each_layer():
    model, optimizer = trained(adamw)
    convert = {"*.gate.weight": lambda weight: weight[::-1].T}
    run = migrate(model, optimizer, convert=convert)
    expected = weights(model)["layers.gate_up.kernel"][..., [5, 4, 3, 2, 1, 0, 6, 7]]
    np.testing.assert_array_equal(run.params["layers.gate_up.kernel"], expected)
    assert_goes_back(run, model, optimizer, adamw, convert=convert)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("build", [adamw, layerwise])
def test_stacks_are_sharded_as_the_leaves_ask(kind, build, tmp_path, monkeypatch):
    # One kind of mesh reads only blocks of each tensor, as each host of a larger job does.
    monkeypatch.setattr(
        Destination, "reads_shards", property(lambda place: kind == "Auto" and place.index)
    )
    mesh = jax.make_mesh((2, 2), ("x", "y"), (getattr(jax.sharding.AxisType, kind),) * 2)
    specs = {
        "layers.gate_up.kernel": jax.P(None, "x", "y"),
        "layers.experts.kernel": jax.P(None, "x", "y"),
    }
    model, optimizer = trained(build, EXPERTS)
    shapes = {
        name: x.update(sharding=jax.NamedSharding(mesh, specs.get(name, jax.P())))
        for name, x in like(model).items()
    }
    run = migrate(model, optimizer, like=shapes)
    jaxoptim.save(tmp_path, run)
    for each in (run, restored := jaxoptim.restore(tmp_path, like=shapes)):
        assert each.params["layers.gate_up.kernel"].addressable_data(0).shape == (3, 2, 4)
        slots = jaxoptim.slots_by_name(each.opt_state)
        moment = slots["layers.gate_up.kernel" + ("" if build is adamw else ".#2")]["exp_avg"]
        assert moment.addressable_data(0).shape[-2:] == (2, 4)
        assert_goes_back(each, model, optimizer, build)
    with jax.set_mesh(mesh):
        moved = go_on(restored, model, optimizer).params["layers.gate_up.kernel"]
    assert moved.addressable_data(0).shape == (3, 2, 4)


def stacked_second():
    return like(Model(), 1)


@pytest.mark.slow
def test_migrate_takes_the_flags_and_checks_the_run(tmp_path):
    model, optimizer = trained(WHOLE_TENSOR["Adafactor"][0])
    command = ["migrate", str(save(tmp_path / "run.pt", model, optimizer)), str(tmp_path / "out")]
    command += ["--like", f"{__name__}:stacked_second", "--join", "gate_up=gate,up"]
    assert "--layer-axis 1" in CliRunner().invoke(app, command).output
    result = CliRunner().invoke(app, [*command, "--layer-axis", "1"])
    assert "steps in torch and in JAX agree" in result.output, result.output
    go_on(jaxoptim.restore(tmp_path / "out"), model, optimizer, 1)


@pytest.mark.parametrize(
    ("options", "words", "argument"),
    [
        ({"join": None}, "no place for", "join"),
        ({"join": {"gate_up": ("gate", "up", "down")}}, "no tensor of 'down'", "join"),
        ({"join": JOIN | {"qk": ("q", "k")}}, "joined into a 'qk'", "join"),
        ({"join": {"gate_up": "gate"}}, "two or more", "join"),
        ({"layer_axis": 1}, "layer_axis=0", "layer_axis"),
        ({"like": None}, "Pass that too", "like"),
    ],
)
def test_a_wrong_argument_is_named(options, words, argument):
    with pytest.raises(Question, match=words) as caught:
        migrate(Model(), None, **options)
    assert argument in caught.value.arguments


def test_layers_that_do_not_fill_their_stack_are_refused():
    model, shapes = Model(EXPERTS), like(Model(EXPERTS))
    del model.layers[1].experts[1]
    with pytest.raises(MigrationError, match=r"'layers.experts.kernel'.*numbers \(1, 1\)"):
        bridges.from_torch(model, None, like=shapes, join=JOIN)
    del model.layers[1]
    with pytest.raises(MigrationError, match=r"torch has 2 tensors.*same number of layers"):
        bridges.from_torch(model, None, like=shapes, join=JOIN)
    model.layers.append(model.layers[0])
    with pytest.raises(MigrationError, match=r"one tensor in torch.*kernel\[0\].*kernel\[2\]"):
        bridges.from_torch(model, None, like=shapes, join=JOIN)


def test_a_state_for_whole_stacks_does_not_go_back_but_that_of_per_layer_does():
    model = Model()
    optimizer, run = optim.Adafactor(model.parameters()), migrate(model, None)
    assert noted(run, "in rising order")

    def start(tx):
        return dataclasses.replace(
            jaxoptim.Run.start(run.params, tx), origins=run.origins, parts=run.parts
        )

    with pytest.raises(MigrationError, match=r"'layers.gate_up.kernel' as one tensor.*per_layer"):
        bridges.to_torch(start(jaxoptim.adafactor()), model, optimizer)
    tx = jaxoptim.per_layer(jaxoptim.adafactor(), "*.gate_up.kernel", 1, sizes=(6, 2))
    tx = jaxoptim.per_layer(jaxoptim.per_layer(tx, "*.bias", sizes=(6, 2)), "layers.*")
    bridges.to_torch(start(tx), model, optimizer)
    finer = start(jaxoptim.per_layer(tx, "head.kernel"))
    with pytest.raises(MigrationError, match=r"split torch's 'head.weight'.*only the weights"):
        bridges.to_torch(finer, model, optimizer)
    bridges.to_torch(finer, model)
