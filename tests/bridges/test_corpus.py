"""Each real state dict loads as the class that wrote it, asks which class, or is refused."""

import dataclasses

import numpy as np
import pytest
import torch

import bridges
from jaxoptim import extend
from tests.bridges.corpus import CORPUS, SCHEDULERS, find, label, write
from tests.bridges.lockstep import (
    assert_rates,
    attempt,
    cause,
    cautioned,
    class_of,
    noted,
    refused,
    says,
)
from tests.registries import isolate

STEP = 10  # For the classes that count nothing. No entry has made more updates.


def entries(wanted):
    return pytest.mark.parametrize("entry", [e for e in CORPUS if wanted(e)], ids=label)


def load(entry, folder, extra=(), **options):
    return bridges.load(write(entry, folder / "run.pt", extra), step=STEP, **options)


@entries(lambda entry: "loads" in entry)
def test_it_loads_as_its_class(entry, tmp_path):
    run, error, warned = attempt(load, entry, tmp_path)
    assert error is None
    assert class_of(run) in entry["loads"]
    assert bool(warned) == noted(run, "quantized to 8 or 4 bits")


@entries(lambda entry: "names" in entry)
def test_a_note_names_the_class_that_saves_the_same(entry, tmp_path):
    assert cautioned(load(entry, tmp_path), *entry["names"])


@entries(lambda entry: "asks" in entry)
def test_it_asks_which_class(entry, tmp_path):
    with refused("optimizer=", *(rf"\b{name}\b" for name in entry["asks"])):
        load(entry, tmp_path)
    run = load(entry, tmp_path, optimizer=entry["class"])
    assert class_of(run) == entry.get("as", entry["class"])


@entries(lambda entry: not {"loads", "asks"} & set(entry))
def test_another_packages_class_is_not_taken_for_one_of_ours(entry, tmp_path):
    run, error, _ = attempt(load, entry, tmp_path)
    if run is not None:  # The package has become a source.
        assert class_of(run).partition(".")[0] == entry["class"].partition(".")[0]
    else:
        assert says(error, f"optimizer|{entry['class'].partition('.')[2]}"), cause(error)
        assert not says(error, "damaged|save it again|different runs"), cause(error)


@entries(lambda entry: entry["class"].startswith("timm.") and not {"loads", "asks"} & set(entry))
def test_timms_other_classes_are_refused_by_name(entry, tmp_path):
    name = entry["class"].removeprefix("timm.")
    with refused(r"timm\.RAdamLegacy" if name == "RAdamLegacy" else f"timm's {name},"):
        load(entry, tmp_path)


@pytest.mark.parametrize(
    ("name", "by", "given"),
    [
        ("timm.AdamWLegacy", "cadamw", "AdamW"),
        ("timm.Lars", " lars", "SGD"),
        ("timm.Lion", "clion", "Lion"),
        ("timm.Adopt", " adopt", "Adam"),
        ("timm.SGDW", "csgdw", "SGD"),
        ("timm.Lookahead", "lookahead_adamw", "AdamW"),
    ],
)
def test_naming_a_class_does_not_drop_a_switch_in_silence(name, by, given, tmp_path):
    run, error, warned = attempt(load, find(name, by), tmp_path, optimizer=given)
    assert error or warned or class_of(run).startswith("timm.") or run.recipe.groups[0].lookahead


@pytest.mark.parametrize("entry", SCHEDULERS, ids=label)
def test_a_scheduler_of_each_release_continues_as_it_did_there(entry, tmp_path):
    run, error, _ = attempt(bridges.load, write(entry, tmp_path / "run.pt"), total_steps=11)
    if error is None:
        assert_rates(run, np.array([entry["rates"]]), first=3, names=["weight"])
    else:  # These early classes kept their position or their phases in another way.
        assert says(label(entry), r"WarmRestarts_of_1\.1\.|OneCycleLR_of_1\.[67]\."), cause(error)
        assert says(error, "scheduler=")
        assert not says(error, "damaged|different runs"), cause(error)


LOOPS_KEYS = {
    "initial_lr": 0.01,
    "name": "encoder",
    "lr_scale": 0.75,
    "param_names": ["weight", "bias"],
    "max_lr": 0.1,
    "tags": ["decay", "head"],
    "warmup_steps": 100,
    "layer_id": 3,
    "is_last_layer": False,
    "wd_multiplier": 1.0,
}
TODAYS = [find(f"torch.{name}", "2.13.0") for name in ("AdamW", "SGD", "RMSprop", "NAdam")]


@pytest.mark.parametrize("key", LOOPS_KEYS)
@pytest.mark.parametrize("entry", [*TODAYS[:2], find("torch.Adagrad", "1.13.1")], ids=label)
def test_a_loops_own_key_does_not_stop_the_load(entry, key, tmp_path):
    run, _, _ = attempt(load, entry, tmp_path, {key: LOOPS_KEYS[key]})
    assert class_of(run) in entry["loads"]
    if key in ("lr_scale", "warmup_steps"):
        assert noted(run, key)


@pytest.mark.parametrize("entry", TODAYS, ids=label)
def test_nor_do_all_of_them_together(entry, tmp_path):
    assert class_of(attempt(load, entry, tmp_path, LOOPS_KEYS)[0]) in entry["loads"]


@pytest.mark.parametrize("key", ["initial_lr", "name", "param_names", "max_lr", "tags"])
def test_nor_does_a_label_in_a_file_of_torch_1(key, tmp_path):
    run, _, _ = attempt(load, find("torch.SGD", "1.7.1"), tmp_path, {key: LOOPS_KEYS[key]})
    assert class_of(run) == "torch.SGD"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Heavy(extend.Rule):
    name = "heavy"

    def slots(self):
        return {"momentum_buffer": 0.0}

    def step(self, leaf, k):
        return -self.learning_rate * leaf.store("momentum_buffer", leaf.grad)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Moments(Heavy):
    def slots(self):
        return {"exp_avg": 0.0, "exp_avg_sq": 0.0}


def warmed(learning_rate=0.01, b1=0.9, b2=0.99, eps=1e-8, weight_decay=0.0, warmup_steps=0):
    return extend.lift(Moments(learning_rate=learning_rate))


def like_sgd(learning_rate=0.01, momentum=0, dampening=0, weight_decay=0, nesterov=False):
    return extend.lift(Heavy(learning_rate=learning_rate))


def matrices_only(learning_rate=0.01, b1=0.9, b2=0.99, eps=1e-8, weight_decay=0.0):
    tx = extend.lift(Moments(learning_rate=learning_rate))

    def init(params):
        assert all(p.shape[1] for p in params.values())  # An IndexError for a vector.
        return tx.init(params)

    return tx._replace(init=init)


def register(factory, **defaults):
    def __init__(self, params, **settings):
        torch.optim.Optimizer.__init__(self, params, {"lr": 0.01} | defaults | settings)

    name = factory.__name__.title().replace("_", "")
    kind = type(name, (torch.optim.Optimizer,), {"__init__": __init__, "step": lambda self: None})
    spelling = {"betas": ("b1", "b2")} if "betas" in defaults else None
    extend.register(name, source="lab", torch_class=kind, spelling=spelling)(factory)


ADAMS = dict(betas=(0.9, 0.99), eps=1e-8, weight_decay=0.0)
ADDITIONS = {
    warmed: ADAMS | dict(warmup_steps=0),
    like_sgd: dict(momentum=0, dampening=0, weight_decay=0, nesterov=False),
    matrices_only: ADAMS,
}


def answer(entry, folder, extra):
    run, error, _ = attempt(load, entry, folder, extra)
    return class_of(run) if error is None else ("refused", says(error, "optimizer="))


@pytest.mark.parametrize("factory", ADDITIONS, ids=lambda factory: factory.__name__)
@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD", "NAdam", "RMSprop"])
def test_registering_an_optimizer_changes_no_answer(name, factory, tmp_path, monkeypatch):
    first, *_, last = (entry for entry in CORPUS if entry["class"] == f"torch.{name}")
    oldest_with_state = next(e for e in CORPUS if e["class"] == first["class"] and e["state"][0])
    files = [(oldest_with_state, {}), (find(f"torch.{name}", "2.0.0"), {}), (last, {})]
    files += [(last, {"warmup_steps": 100}), (find("timm.NAdamW"), {})]
    before = [answer(entry, tmp_path, extra) for entry, extra in files]
    isolate(monkeypatch)
    register(factory, **ADDITIONS[factory])
    assert [answer(entry, tmp_path, extra) for entry, extra in files] == before


@pytest.mark.slow
def test_registering_optimizers_changes_no_answer_in_the_whole_corpus(tmp_path, monkeypatch):
    def answers():
        found = {label(entry): answer(entry, tmp_path, {}) for entry in CORPUS}
        # Only a file with the very keys of a new class may now be taken for it.
        return {key: found[key] for key in found if not key.startswith("timm.RAdamLegacy")}

    before = answers()
    isolate(monkeypatch)
    for factory, defaults in ADDITIONS.items():
        register(factory, **defaults)
    assert answers() == before
