"""A mangled torch checkpoint is refused with our error, and damage is never read as data."""

import contextlib
import random

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import bridges
from bridges.description.notes import as_keyword
from bridges.formats import read_files
from bridges.formats.files import Files
from bridges.readers.files import read_file
from bridges.resolve.survey import survey
from jaxoptim import Group, MigrationError, Recipe
from tests.bridges.formats.checkpoints_to_mangle import NAMES, ODD_TENSORS, checkpoint
from tests.bridges.torch_runs import assert_continues, small, train
from tests.mangling import ODD_VALUES, WIDTH, damaged, mangled
from tests.training.runs import assert_same_run


def saved(path, content, **options):
    path.unlink(missing_ok=True)  # The last trial's tensors may still map it.
    torch.save(content, path, **options)
    return path


def rewritten(path, what, data):
    print(path.name, what)
    path.unlink()
    path.write_bytes(data)


@pytest.mark.parametrize("name", NAMES)
def test_a_mangled_structure_is_refused_or_gives_a_run_that_fits_together(name, tmp_path):
    rng, whole, refused = random.Random(name), checkpoint(name), 0
    assert bridges.load(saved(tmp_path / "run.pt", whole)).params.keys() == {"weight", "bias"}
    for _ in range(15 * WIDTH):
        what, content = mangled(rng, whole, ODD_VALUES + ODD_TENSORS)
        print(what)
        path = saved(tmp_path / "run.pt", content)
        with contextlib.suppress(MigrationError), (files := Files.at(path)).naming_errors():
            survey(read_files(files), as_keyword)
        try:
            run = bridges.load(path)
        except MigrationError:
            refused += 1
            continue
        fresh = jax.eval_shape(run.tx.init, run.params)
        assert [x.shape for x in jax.tree.leaves(run.opt_state)] == [
            x.shape for x in jax.tree.leaves(fresh)
        ]
    assert refused >= 3 * WIDTH


@pytest.mark.parametrize(
    ("name", "path", "value", "message"),
    [
        ("AdamW", "optimizer state 0 step", 0.5, "step is 0.5, but should be a count"),
        ("AdamW", "optimizer state 1 step", -1, "step is -1, but should be a count"),
        ("AdamW", "optimizer state 0", [], "not have the structure"),
        ("AdamW", "optimizer state 0 exp_avg", torch.ones(2, 3).long(), "a tensor of floats"),
        ("AdamW", "optimizer param_groups 0 lr", "1e-3", "lr should be a number, but is '1e-3'"),
        ("AdamW", "optimizer param_groups 0 betas", (0.9,), r"2 values, not \(0.9,\)"),
        ("AdamW", "scheduler last_epoch", ..., "scheduler.*: it lacks last_epoch"),
        ("AdamW", "scaler backoff_factor", ..., "GradScaler lacks backoff"),
        ("RMSprop", "scheduler base_lrs", ..., "scheduler.*: it lacks base_lrs"),
        ("BertAdam", "optimizer param_groups 0 schedule", [], "schedule is a list"),
        ("LBFGS", "model weight", torch.ones(2), "does not fit the 4 entries of the weights"),
        ("LBFGS", "optimizer state 0 old_dirs", [], "differ in length"),
        (
            "cerebras",
            "optimizer param_groups 0 betas",
            (0.9, 1),
            r"betas\[1\] should be less than 1",
        ),
        ("cerebras", "optimizer state 0 exp_avg", torch.ones(2, 3) * 1j, "exp_avg is complex"),
        ("SGD", "model bias", torch.ones(2, dtype=torch.float8_e5m2), "is torch.float8_e5m2"),
        ("NAdam", "optimizer state 0 mu_product", float("nan"), "mu_product is nan"),
        ("NAdam", "scheduler _schedulers 1 milestones", None, "milestones is None"),
        ("Adafactor", "scheduler num_bad_epochs", torch.tensor(-1.0), "num_bad_epochs is"),
    ],
)
def test_a_value_of_the_wrong_kind_is_named(name, path, value, message, tmp_path):
    node = content = checkpoint(name)
    *above, last = (int(key) if key.isdigit() else key for key in path.split())
    for key in above:
        node = node[key]
    node[last] = value
    if value is ...:
        del node[last]
    with pytest.raises(MigrationError, match=message):
        bridges.load(saved(tmp_path / "run.pt", content))


def test_damage_to_an_archive_never_reaches_the_run(tmp_path):
    rng, path = random.Random(0), saved(tmp_path / "run.pt", checkpoint("AdamW"))
    whole, run = path.read_bytes(), bridges.load(path)
    for _ in range(60 * WIDTH):
        rewritten(path, *damaged(rng, whole))
        with contextlib.suppress(MigrationError):
            assert_same_run(loaded := bridges.load(path), run)
            assert loaded.recipe == run.recipe


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", ["archive", "distributed"])
def test_one_flipped_bit_in_a_tensor_is_detected(kind, tmp_path):
    content = checkpoint("AdamW")
    if kind == "archive":
        saved(tmp_path / "run.pt", content)
    else:
        dcp.save(content, checkpoint_id=tmp_path, no_dist=True)
    (path,) = (path for path in tmp_path.iterdir() if path.suffix)
    data = bytearray(path.read_bytes())
    data[data.index(content["model"]["weight"].numpy().tobytes())] ^= 1
    rewritten(path, "flipped", data)
    with pytest.raises(MigrationError, match=rf"{path.name} is damaged: its record .* has changed"):
        bridges.load(tmp_path)


def test_an_archive_without_checksums_reads(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        path = saved(tmp_path / "run.pt", weights := {"w": torch.arange(3.0)})
    finally:
        torch.serialization.set_crc32_options(True)
    assert read_file(path).content["w"].read().tolist() == weights["w"].tolist()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", ["legacy", "safetensors", "distributed"])
def test_a_damaged_file_without_a_checksum_is_refused_or_read_as_its_library_does(kind, tmp_path):
    rng, content, refused = random.Random(kind), checkpoint("AdamW"), 0
    original = content["model"]
    if kind == "legacy":
        path = saved(tmp_path / "run.pt", content, _use_new_zipfile_serialization=False)
    elif kind == "safetensors":
        safetensors.torch.save_file(content.pop("model"), path := tmp_path / "model.safetensors")
        saved(tmp_path / "optimizer.pt", content)
    else:
        dcp.save(content, checkpoint_id=tmp_path, no_dist=True)
        path = tmp_path / ".metadata"
    expected_weights = {
        "legacy": lambda: torch.load(path, weights_only=True)["model"],
        "safetensors": lambda: safetensors.torch.load(path.read_bytes()),
        "distributed": lambda: original,  # They are in another file, which is whole.
    }[kind]
    whole, names = path.read_bytes(), ["weight", "bias"]
    assert bridges.load(tmp_path, names=names).step == 3
    for _ in range(30 * WIDTH):
        what, data = damaged(rng, whole)
        rewritten(path, what, data)
        try:
            params = bridges.load(tmp_path, names=names).params
        except MigrationError:
            refused += 1
            continue
        assert not what.startswith("cut")
        try:
            weights = expected_weights()
        except Exception:  # We may read past damage that stops the library, but never misread.
            weights = original
        for name in names:
            np.testing.assert_array_equal(params[name], weights[name].numpy(), strict=True)
    assert 15 * WIDTH <= refused < 30 * WIDTH


@pytest.mark.parametrize(
    "entry",
    [
        {"state": {}},
        {"state": {"phase": {"step": 3}}},
        {"state": {"metric": {"mean": torch.zeros(())}}},
        {"state.phase": "train"},
        {"growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": 10},
        {"last_epoch": 3},
    ],
)
def test_an_unrelated_entry_is_ignored(entry, tmp_path):
    content = checkpoint("AdamW")
    run = bridges.load(saved(tmp_path / "run.pt", content))
    assert_same_run(bridges.load(saved(tmp_path / "run.pt", content | {"cfg": entry})), run)


def test_torchrecs_sgd_has_no_slots_and_is_detected_by_its_key(tmp_path):
    model = small()
    train(model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
    state = {"state": {"weight": {}, "bias": {}}}
    path = saved(tmp_path / "run.pt", {"model": model.state_dict(), "optimizer": state})
    run = bridges.load(path, recipe=Recipe([Group("all", "SGD", {"lr": 0.1})]), step=5, frozen=[])
    assert_continues(run, model, optimizer, steps=1)
