"""Weights, slots and settings arrive whole, or the migration says what is missing."""

import collections
import copy
import fractions
import functools
import sys
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from flax import nnx
from torch import nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers
from torch.optim import lr_scheduler as lrs
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import bridges
from bridges.references import reference
from jaxoptim.core import compat
from tests.bridges.corpus import find, write
from tests.bridges.lockstep import (
    assert_continues,
    assert_loud,
    assert_same_run,
    attempt,
    cause,
    cautioned,
    each,
    each_route,
    net,
    noted,
    quietly,
    refused,
    route,
    save,
    says,
    train,
    two_groups,
    weights_of,
)


def trained(kind=torch.optim.AdamW, model=None, **arguments):
    model = model or net()
    train(model, optimizer := kind(model.parameters(), **{"lr": 0.05} | arguments))
    return model, optimizer


def assert_holds(run, model):
    for name, weight in weights_of(model).items():
        np.testing.assert_array_equal(run.params[name], weight, err_msg=name)


def flax_net():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), jnp.tanh, nnx.Linear(4, 2, rngs=rngs))


def assert_same_outputs(like, model):
    x = torch.randn(2, 3)
    np.testing.assert_allclose(like(x.numpy()), model(x).detach(), atol=1e-6)


# The keys of the trained weights and of their average.
AVERAGES = {
    "timm": ("state_dict", "state_dict_ema"),
    "DeiT": ("model", "model_ema"),
    "Lightning": ("current_model_state", "state_dict"),
    "the average under the usual key": ("raw_model", "model"),
    "MMEngine": ("ema_state_dict", "state_dict"),  # Its EMAHook swaps the two before it saves.
}


@each("keys", AVERAGES)
def test_training_does_not_continue_from_an_average_silently(keys, tmp_path):
    model, optimizer = trained()
    parts = dict(zip(keys, [model, net(seed=1)], strict=True))
    if keys[0] == "current_model_state":
        parts |= {"pytorch-lightning_version": "2.6.6", "averaging_state": {"n": torch.tensor(4)}}
    path = save(tmp_path / "run.pt", optimizer=optimizer, **parts)
    assert_holds(bridges.load(path, weights=keys[0]), model)
    if keys[0] in ("state_dict", "model", "current_model_state"):
        assert_holds(quietly(bridges.load, path), model)
    else:
        run, error, _ = attempt(bridges.load, path)
        words = keys[0], "weights="
        assert cautioned(run, *words) if error is None else says(error, *words)


def _slow(state):
    return {key: {"slow_param": slots["exp_avg"]} for key, slots in state["state"].items()}


# The key that shows the wrapper, and its state dict from the inner optimizer's.
WRAPPERS = {
    "Lookahead beside the state": (
        "slow_state",
        lambda state: state | {"slow_state": _slow(state)},
    ),
    "Megatrons masters": (
        "fp32_from_fp16_params",
        lambda state: {"optimizer": state, "fp32_from_fp16_params": [[torch.ones(4, 3)]]},
    ),
    "ESPnets NoamOpt": (
        "warmup",
        lambda state: dict(_step=4, warmup=25, factor=1.0, model_size=4, optimizer=state),
    ),
}


@each("wrapper", WRAPPERS)
def test_a_wrappers_state_is_not_dropped_silently(wrapper, tmp_path):
    key, wrap = wrapper
    model, optimizer = trained()
    path = save(tmp_path / "run.pt", model=model, optimizer=wrap(optimizer.state_dict()))
    assert_loud(lambda: bridges.load(path), key)


def with_buffer(value, dtype=torch.int64):
    model, optimizer = trained()
    model.register_buffer("seen", torch.tensor(value, dtype=dtype))
    return model, optimizer


WIDE_INTEGERS = {
    "tokens seen": (2**40 + 5,),
    "just too large": ([3, 2**31],),
    "negative": ([-(2**31) - 1],),
    "unsigned": (2**63 + 1, torch.uint64),
}


@each_route
@each("buffer", WIDE_INTEGERS)
def test_an_integer_does_not_wrap(buffer, way, tmp_path):
    run, error, _ = attempt(migrate := route(way, tmp_path, *with_buffer(*buffer)))
    if error is not None:
        assert says(error, "seen", "x64"), cause(error)
        with jax.enable_x64(True):
            run = migrate()
    assert np.asarray(run.buffers["seen"]).tolist() == buffer[0]


@each_route
def test_an_int64_buffer_that_fits_needs_nothing(way, tmp_path):
    values = [2**31 - 1, -(2**31)]
    run = quietly(route(way, tmp_path, *with_buffer(values)))
    assert np.asarray(run.buffers["seen"]).tolist() == values


def _halve(optimizer, *_):
    for param in optimizer.param_groups[0]["params"]:
        param.data /= 2


def _patch(optimizer):
    original = optimizer.step
    optimizer.step = lambda: (original(), _halve(optimizer))


def _patch_like_the_original(optimizer):
    original = optimizer.step
    optimizer.step = functools.wraps(original)(lambda: (original(), _halve(optimizer)))


# A word for the cause, and what installs it.
CHANGED_STEPS = {
    "a gradient hook": ("hook", lambda m, o: m[0].weight.register_hook(lambda grad: 2 * grad)),
    "a hook after accumulation": (
        "hook",
        lambda m, o: m[2].bias.register_post_accumulate_grad_hook(lambda p: None),
    ),
    "a step hook": ("hook", lambda m, o: o.register_step_post_hook(_halve)),
    "a global pre hook": ("hook", lambda m, o: register_optimizer_step_pre_hook(_halve)),
    "a global post hook": ("hook", lambda m, o: register_optimizer_step_post_hook(_halve)),
    "a patched step": ("step", lambda m, o: _patch(o)),
    "a patch with wraps": ("step", lambda m, o: _patch_like_the_original(o)),
}


@pytest.mark.parametrize("scheduled", [False, True], ids=["alone", "scheduled"])
@each("change", CHANGED_STEPS)
def test_code_that_changes_the_step_is_not_left_behind_silently(change, scheduled):
    word, install = change
    model = net()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    scheduler = lrs.ExponentialLR(optimizer, 0.9) if scheduled else None  # It patches step too.
    train(model, optimizer, scheduler and scheduler.step)
    quietly(bridges.from_torch, model, optimizer, scheduler)
    handle = install(model, optimizer)
    try:
        assert_loud(lambda: bridges.from_torch(model, optimizer, scheduler), word)
    finally:
        if handle is not None:
            handle.remove()
    if handle is not None:
        quietly(bridges.from_torch, model, optimizer, scheduler)


def _same_data(a, b):
    b.data = a.data


def _transposed(a, b):
    b.data = a.data.t()


def _overlapping(a, b):
    flat = torch.randn(15)
    a.data, b.data = flat[:9].view(3, 3), flat[6:].view(3, 3)


def _side_by_side(a, b):
    a.data, b.data = torch.randn(2, 3, 3)


def _interleaved(a, b):
    a.data, b.data = torch.randn(3, 6).split(3, dim=1)


def sharing(share):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))
    share(model[0].weight, model[1].weight)
    return trained(model=model)


@each_route
@pytest.mark.parametrize("share", [_same_data, _transposed, _overlapping])
def test_parameters_that_share_memory_are_exact_or_refused(share, way, tmp_path):
    model, optimizer = sharing(share)
    run, error, _ = attempt(route(way, tmp_path, model, optimizer))
    if error is None:
        assert_continues([run], model, optimizer)
    else:
        assert says(error, r"0\.weight", r"1\.weight", "memory|storage"), cause(error)


@each_route
@pytest.mark.parametrize("share", [_side_by_side, _interleaved])
def test_parameters_in_one_buffer_that_do_not_overlap_continue(share, way, tmp_path):
    model, optimizer = sharing(share)
    assert_continues([quietly(route(way, tmp_path, model, optimizer))], model, optimizer)


def shared_rate(build):
    model = net()
    optimizer = torch.optim.AdamW(two_groups(model), torch.tensor(0.1))
    assert optimizer.param_groups[0]["lr"] is optimizer.param_groups[1]["lr"]
    train(model, optimizer, (scheduler := build(optimizer)).step)
    return model, optimizer, scheduler


OWN_RATES = {
    "LambdaLR": lambda o: lrs.LambdaLR(o, [lambda n: 1 / (1 + n), lambda n: 0.1 + n / 10]),
    "OneCycleLR": lambda o: lrs.OneCycleLR(o, [0.1, 0.01], 30),
    "CyclicLR": lambda o: lrs.CyclicLR(o, [0.01, 0.02], [0.1, 0.5], 3),
}


@each_route
@each("build", OWN_RATES)
def test_groups_that_share_a_rate_tensor_are_exact_or_refused(build, way, tmp_path):
    model, optimizer, scheduler = shared_rate(build)
    options = {"scheduler": build} if way == "file" else {}
    migrate = route(way, tmp_path, model, optimizer, scheduler)
    run, error, _ = attempt(migrate, total_steps=25, **options)
    if error is None:
        assert_continues([run], model, optimizer, scheduler.step)
    else:
        assert says(error, "tensor", "shar|same|one"), cause(error)


@each_route
def test_a_shared_rate_tensor_is_fine_under_one_schedule(way, tmp_path):
    model, optimizer, scheduler = shared_rate(lambda optimizer: lrs.StepLR(optimizer, 3, 0.5))
    run = quietly(route(way, tmp_path, model, optimizer, scheduler))
    assert_continues([run], model, optimizer, scheduler.step)


@each_route
@pytest.mark.parametrize(
    ("kind", "dtype"), [("AdamW", "bfloat16"), ("RMSprop", "bfloat16"), ("Adagrad", "float16")]
)
def test_a_note_says_that_half_precision_slots_become_float32(kind, dtype, way, tmp_path):
    kind = getattr(torch.optim, kind)
    half = trained(kind, net().to(getattr(torch, dtype)), eps=1e-3)
    assert cautioned(attempt(route(way, tmp_path, *half))[0], rf"\b{dtype}", "float32")
    assert not noted(route(way, tmp_path, *trained(kind))(), "float16")


def test_a_note_says_that_a_file_lacks_fused_adams_eps_mode(tmp_path):
    model, optimizer = trained(reference("apex", "FusedAdam"), eps=1e-2, eps_inside_sqrt=True)
    migrate, live = route("file", tmp_path, model, optimizer), bridges.from_torch(model, optimizer)
    assert cautioned(migrate(), "eps_inside_sqrt", "optimizer=")
    assert not noted(live, "eps_inside_sqrt")
    assert_same_run(told := migrate(model=model, optimizer=optimizer), live)
    assert_continues([told], model, optimizer)


def test_a_file_of_lookahead_does_not_lose_it_silently(tmp_path):
    model, optimizer = trained(reference("slm_lab", "Lookahead"), k=3)
    assert_loud(route("file", tmp_path, model, optimizer), "Lookahead", "recipe=")


def test_a_live_class_with_its_own_step_is_refused_whatever_its_keys():
    class AdamW(torch.optim.AdamW):
        def step(self):
            super().step()
            _halve(self)

    with refused("AdamW", "step"):
        bridges.from_torch(*trained(AdamW))


WRAPPED_LAYERS = {
    "activation checkpointing": wrappers.checkpoint_wrapper,
    "offloading": wrappers.offload_wrapper,
    "compile": functools.partial(torch.compile, backend="eager"),
    "both": lambda layer: torch.compile(wrappers.checkpoint_wrapper(layer), backend="eager"),
}


@pytest.mark.parametrize("way", ["live", "file", "named file", "file with model"])
@each("wrap", WRAPPED_LAYERS)
def test_a_wrapped_layer_leaves_no_trace_in_names(wrap, way, tmp_path):
    model = net()
    model[0] = wrap(model[0])
    params = model.named_parameters() if way == "named file" else model.parameters()
    train(model, optimizer := torch.optim.AdamW(params, 0.05))
    options = dict(model=model, optimizer=optimizer) if way == "file with model" else {}
    migrate = functools.partial(route(way, tmp_path, model, optimizer), **options)
    run = migrate(like=(like := flax_net()))
    run.nnx_optimizer(like)
    (unwrapped := net()).load_state_dict({n: torch.tensor(w) for n, w in weights_of(model).items()})
    assert_same_outputs(like, unwrapped)
    before = copy.deepcopy(model.state_dict())
    torch.testing.assert_close(bridges.to_torch(run, model, optimizer)["model"], before)
    assert_holds(migrate(), model)


def _list_config(values, homes):
    """A stand-in that is pickled under OmegaConf's names and with its fields."""

    def instance(home, name, **fields):
        module = homes.setdefault(home, types.ModuleType(home))
        made = vars(module).setdefault(name, type(name, (), {"__module__": home}))()
        vars(made).update(fields, _metadata=None)
        return made

    homes["omegaconf"] = types.ModuleType("omegaconf")
    config = instance("omegaconf.listconfig", "ListConfig", _parent=None)
    config._content = [
        instance("omegaconf.nodes", "AnyNode", _parent=config, _val=v) for v in values
    ]
    return config


class ScalarFloat(float):
    """ruamel.yaml reads each number into such a subclass."""


class ConfigList(list):
    pass


Betas = collections.namedtuple("Betas", "first second")
# Whether it must load, and the settings as a config library would hand them to torch.
TYPED_SETTINGS = {
    "Hydra": (True, lambda homes: {"betas": _list_config((0.8, 0.95), homes)}),
    "NumPy scalars": (True, lambda _: {"lr": np.float64(0.05), "eps": np.float32(1e-8)}),
    "a NumPy array": (False, lambda _: {"betas": np.array([0.8, 0.95])}),
    "tensors": (True, lambda _: {"betas": (torch.tensor(0.8), torch.tensor(0.95))}),
    "a list subclass": (False, lambda _: {"betas": ConfigList([0.8, 0.95])}),
    "a named tuple": (False, lambda _: {"betas": Betas(0.8, 0.95)}),
    "a float subclass": (False, lambda _: {"lr": ScalarFloat(0.05)}),
    "a fraction": (False, lambda _: {"weight_decay": fractions.Fraction(1, 100)}),
}


@each("case", TYPED_SETTINGS)
def test_settings_of_another_type_are_read_or_named(case, tmp_path, monkeypatch):
    must_load, build = case
    model, optimizer = trained(betas=(0.8, 0.95))
    state, homes = optimizer.state_dict(), {__name__: sys.modules[__name__]}
    state["param_groups"][0].update(settings := build(homes))
    with mock.patch.dict(sys.modules, homes):
        path = save(tmp_path / "run.pt", model=model, optimizer=state)
    run, error, _ = attempt(bridges.load, path)
    if must_load or error is None:
        assert error is None
        assert_continues([run], model, optimizer, steps=range(4, 7))
    else:
        assert says(error, *settings), cause(error)
        assert not says(error, "damaged|save it again"), cause(error)


def test_muon_as_torch_2_14_may_save_it(tmp_path):
    entry = find("torch.Muon", "2.14.1")
    path = write(entry, tmp_path / "run.pt", {"adjust_lr_fn": "spectral_unclamped"})
    (group,) = bridges.load(path, step=3).recipe.groups
    assert (group.optimizer, group.arguments["adjust_lr_fn"]) == ("Muon", "spectral_unclamped")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.skipif(not compat.is_at_least("torch", "2.9"), reason="it came with torch 2.9")
@pytest.mark.parametrize("single_file_per_rank", [True, False])
def test_a_distributed_checkpoint_saved_without_collectives(single_file_per_rank, tmp_path):
    model = net()
    scheduler = lrs.ExponentialLR(optimizer := torch.optim.AdamW(model.named_parameters()), 0.8)
    train(model, optimizer, scheduler.step)
    parts = dict(model=model, optimizer=optimizer, scheduler=scheduler)
    writer = dcp.FileSystemWriter(tmp_path, single_file_per_rank)
    state = {key: part.state_dict() for key, part in parts.items()}
    dcp.save(state, storage_writer=writer, use_collectives=False)
    assert_continues([bridges.load(tmp_path)], model, optimizer, scheduler.step)


class Stacked(nnx.Module):
    def __init__(self):
        self.layers = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
        self.layers.kernel = nnx.Param(jnp.zeros((2, 3, 3)))
        self.layers.bias = nnx.Param(jnp.zeros((2, 3)))


@pytest.mark.parametrize("rename", [None, {"layers.0": "layers", "layers.1": "layers"}])
def test_stacked_layers_are_filled_or_refused_without_advice_that_cannot_work(rename):
    layers = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)])
    model, optimizer = trained(model=nn.ModuleDict({"layers": layers}))
    like = Stacked()
    run, error, _ = attempt(bridges.from_torch, model, optimizer, like=like, rename=rename)
    if error is None:
        run.nnx_optimizer(like)
        np.testing.assert_array_equal(like.layers.kernel[1], layers[1].weight.detach().T)
    else:
        assert not says(error, "convert="), cause(error)


def with_statistics():
    model, optimizer = trained()
    model.register_buffer("mean", torch.arange(3.0))
    return model, optimizer


def test_weights_alone_by_both_routes(tmp_path):
    model, optimizer = with_statistics()
    whole = save(tmp_path / "run.pt", model=model, optimizer=optimizer)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    runs = [bridges.load(path, optimizer=False) for path in (whole, tmp_path / "weights.pt")]
    for run in [bridges.from_torch(model, None), *runs]:
        tensors = {**run.params, **run.buffers}
        assert tensors.keys() == model.state_dict().keys()
        assert_holds(run, model)
        np.testing.assert_array_equal(tensors["mean"], model.mean)
    assert list(bridges.from_torch(model, None).buffers) == ["mean"]


@each_route
def test_weights_alone_fill_a_flax_model_and_go_back(way, tmp_path):
    model, optimizer = trained()
    if way == "live":
        run = bridges.from_torch(model, None, like=(like := flax_net()))
    else:
        run = route(way, tmp_path, model, optimizer)(optimizer=False, like=(like := flax_net()))
    run.nnx_optimizer(like)
    assert_same_outputs(like, model)
    torch.testing.assert_close(bridges.to_torch(run, net(seed=1))["model"], model.state_dict())


@pytest.mark.parametrize("name", ["timm.Kron", "torchao.AdamW4bit", "bitsandbytes.AdamW8bit"])
def test_the_weights_load_beside_an_optimizer_that_is_not_ours(name, tmp_path):
    run = quietly(bridges.load, write(find(name), tmp_path / "run.pt"), optimizer=False)
    assert sorted(run.params) == ["bias", "weight"]


def test_a_file_of_weights_alone_points_to_the_argument(tmp_path):
    torch.save(net().state_dict(), tmp_path / "weights.pt")
    with refused("optimizer=False"):
        bridges.load(tmp_path / "weights.pt")
