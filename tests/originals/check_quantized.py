"""bitsandbytes' and torchao's optimizers continue as they did, from files and live."""

import copy
import dataclasses
import importlib
import warnings

import jax
import numpy as np
import pytest
import torch
from torch import nn

import bridges
import jaxoptim
from jaxoptim import MigrationError
from tests.cases import error
from tests.originals.check_ranks import assert_commands_work
from tests.originals.tiny_llama import SAVED, STEPS, assert_arrives, go_on, llama, trainer

EXACT = [f"bitsandbytes.{name}" for name in ("AdamW", "Adam32bit", "PagedAdamW32bit", "Lion")]
QUANTIZED = ["bitsandbytes.AdamW8bit", "bitsandbytes.Lion8bit", "torchao.AdamW8bit"]
QUANTIZED += ["torchao.AdamW4bit", "torchao.Adam8bit"]


@pytest.fixture(autouse=True)
def without_compiling():
    with torch.compiler.set_stance("force_eager"):
        yield


def loss(model, step):
    inputs = torch.randn(8, model[0].in_features, generator=torch.Generator().manual_seed(step))
    return (model(inputs) - inputs[:, :3]).square().mean()


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss(model, step).backward()
        optimizer.step()


def started(name, **settings):
    package, _, kind = name.partition(".")
    torch.manual_seed(0)
    # torchao quantizes only whole blocks. bitsandbytes also has a short last block.
    width = 64 if package == "torchao" else 67
    model = nn.Sequential(nn.Linear(width, 68), nn.Tanh(), nn.Linear(68, 3))
    kind = getattr(importlib.import_module(f"{package}.optim"), kind)
    optimizer = kind(model.parameters(), lr=0.01, weight_decay=0.1, **settings)
    train(model, optimizer, range(SAVED))
    return model, optimizer


def save(model, optimizer, path):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    return path


def unquantize(optimizer):
    """Replaces the state with what the package itself decodes, and it then stays in float32."""
    from bitsandbytes.functional import dequantize_blockwise

    for state in optimizer.state.values():
        for key in {"exp_avg", "exp_avg_sq"} & state.keys():
            state[key] = state[key].dequantize()
        for n in (n for n in "12" if f"qmap{n}" in state):
            codes, absmax, code = (state.pop(key + n) for key in ("state", "absmax", "qmap"))
            decoded = dequantize_blockwise(codes.flatten(), absmax=absmax, code=code, blocksize=256)
            state[f"state{n}"] = decoded.reshape(codes.shape)


@pytest.mark.parametrize("name", EXACT + QUANTIZED)
def test_it_continues_from_the_state_that_the_package_decodes(name, tmp_path):
    model, optimizer = started(name)
    given = {"optimizer": name} if "torchao" in name else {}
    live = bridges.from_torch(model, optimizer)
    run = bridges.load(save(model, optimizer, tmp_path / "run.pt"), **given)
    assert run.recipe == live.recipe
    unquantize(optimizer)
    for each in live, run:
        assert any("continues unquantized" in note for note in each.notes) == (name in QUANTIZED)
        other, theirs = started(name)
        bridges.to_torch(each, other, theirs)
        for ours, own in zip(theirs.state.values(), optimizer.state.values(), strict=True):
            assert ours.keys() == own.keys()
            for key in own:
                np.testing.assert_array_equal(ours[key], own[key])
    end = go_on(run, copy.deepcopy(model), loss).params
    for pair in (model, optimizer), (other, theirs):
        train(*pair, range(SAVED, STEPS))
        assert_arrives(run.params, end, dict(pair[0].named_parameters()))


@pytest.mark.parametrize("name", ["bitsandbytes.AdamW8bit", "torchao.AdamW4bit"])
def test_the_warning_shows_how_to_keep_the_state_small(name, tmp_path):
    model, optimizer = started(name)
    path = save(model, optimizer, tmp_path / "run.pt")
    with pytest.warns(jaxoptim.MigrationWarning, match=r"run\.recipe, compact='int8'"):
        run = bridges.load(path, optimizer=name)
    small = run.with_optimizer(dataclasses.replace(run.recipe, compact="int8"))
    with warnings.catch_warnings(action="error", category=jaxoptim.MigrationWarning):
        direct = bridges.load(path, optimizer=name, recipe=small.recipe)
    train(model, optimizer, range(SAVED, STEPS))
    for each in small, direct:
        sizes = [sum(x.nbytes for x in jax.tree.leaves(r.opt_state)) for r in (each, run)]
        assert sizes[0] < 0.35 * sizes[1]
        # It is as close to the float32 run as the package's own quantized run is.
        wide, ours = (go_on(r, started(name)[0], loss).params for r in (run, each))
        theirs = dict(model.named_parameters())
        assert error(ours, wide, run.params) < 2 * error(theirs, wide, run.params)


@pytest.mark.parametrize(
    "name", ["bitsandbytes.AdamW8bit", "bitsandbytes.Lion", "torchao.AdamW4bit"]
)
def test_the_commands_read_it(name, tmp_path):
    flags = ["--optimizer", "AdamW"] if "torchao" in name else []
    path = save(*started(name), tmp_path / "run.pt")
    assert_commands_work(path, tmp_path / "out", *flags, format="torch")


@pytest.mark.parametrize("optim", ["adamw_bnb_8bit", "lion_32bit", "adamw_torch_4bit"])
def test_a_trainers_folder_needs_no_arguments(optim, tmp_path):
    trainer(llama(intermediate_size=256), tmp_path, optim=optim, max_steps=SAVED).train()
    run = bridges.load(tmp_path / f"checkpoint-{SAVED}")
    assert run.recipe.groups[0].optimizer == ("Lion" if "lion" in optim else "AdamW")
    assert any("unquantized" in note for note in run.notes) == ("32" not in optim)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("SGD", {"momentum": 0.9}), ("RMSprop", {}), ("Adagrad", {}), ("LAMB", {}), ("AdEMAMix", {})],
)
def test_another_class_of_bitsandbytes_is_refused(kind, settings, tmp_path):
    model, optimizer = started(f"bitsandbytes.{kind}", **settings)
    with pytest.raises(MigrationError, match="not a supported optimizer"):
        bridges.from_torch(model, optimizer)
    with pytest.raises(MigrationError, match="No supported optimizer"):
        bridges.load(save(model, optimizer, tmp_path / "run.pt"))
