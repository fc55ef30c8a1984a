"""Folders that DeepSpeed and accelerate write on several ranks continue as those runs did."""

import json
import os
import shutil
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import bridges
import jaxoptim
from bridges.cli import app
from jaxoptim import MigrationError
from tests.originals import write_on_ranks
from tests.originals.tiny_llama import assert_arrives, go_on, llama
from tests.originals.write_on_ranks import ENGINES, SAVED, Net, adamw, batch
from tests.processes import run_together

RUNS = {2: [*ENGINES, "accelerate", "trainer3"], 3: ["zero1", "zero3"]}
os.environ.update(DS_ACCELERATOR="cpu")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """The folder that holds the runs, for each number of ranks."""
    root = tmp_path_factory.mktemp("ranks")
    for count, names in RUNS.items():
        (folder := root / str(count)).mkdir()
        shared = dict.fromkeys(["WORLD_SIZE", "LOCAL_SIZE", "LOCAL_WORLD_SIZE"], str(count))
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
        shared |= dict.fromkeys(["TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR"], str(root))
        shared |= {"TORCHDYNAMO_DISABLE": "1", "OMP_NUM_THREADS": "1"}
        shared["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # ninja
        variables = [shared | {"RANK": r, "LOCAL_RANK": r} for r in map(str, range(count))]
        command = ["-m", write_on_ranks.__name__, folder, *names]
        run_together([command] * count, variables, timeout=600)
    return root


def final(folder):
    return torch.load(folder.with_name(f"{folder.name}.final"))


def net_loss(model, step):
    return model(batch(step))


def assert_commands_work(folder, out, *flags, format):
    inspected = CliRunner().invoke(app, ["inspect", str(folder), "--json"])
    facts = json.loads(inspected.stdout)
    assert format in facts["format"]
    assert flags or not facts["ambiguous"]
    migrated = CliRunner().invoke(app, ["migrate", str(folder), str(out), *flags])
    assert migrated.exit_code == 0, migrated.output
    assert jaxoptim.restore(out).updates == SAVED


FLOAT32 = [f"{n}/{name}" for n in RUNS for name in RUNS[n] if name in ENGINES and "bf" not in name]


@pytest.mark.parametrize("name", FLOAT32)
def test_it_continues_as_the_engine_did(written, name):
    run = bridges.load(written / name)
    assert run.updates == SAVED
    np.testing.assert_array_equal(run.params["frozen.weight"], Net().frozen.weight)
    assert "head.weight" not in run.params
    model = Net()
    run = bridges.load(written / name, model=model)
    assert run.buffers == {"gain": 1.5}
    assert_arrives(run.params, go_on(run, model, net_loss).params, final(written / name))


@pytest.mark.parametrize("name", [name for name in ENGINES if "bf16" in name])
def test_bfloat16_continues_from_its_masters(written, name):
    model = Net().bfloat16()
    run = bridges.load(written / "2" / name, model=model)
    assert run.params["up.weight"].dtype == "bfloat16"
    ends = [bridges.to_torch(each, Net())["model"] for each in (run, go_on(run, model, net_loss))]
    assert not ends[0]["up.weight"].equal(ends[0]["up.weight"].bfloat16().float())
    # The two sides may round a gradient to different bfloat16 numbers.
    assert_arrives(*ends, final(written / "2" / name), bound=1e-2)


def test_a_trainers_folder_continues_as_the_trainer_did(written):
    run = bridges.load((folder := written / "2/trainer3") / f"checkpoint-{SAVED}")
    assert run.recipe.max_norm == 0.5
    assert_arrives(run.params, go_on(run, llama()).params, final(folder))


@pytest.mark.parametrize(
    "name",
    ["3/zero1", "3/zero3/global_step4", "2/zero2-fused", "2/zero0", "2/trainer3/checkpoint-4"],
)
def test_the_commands_read_it(written, name, tmp_path):
    assert_commands_work(written / name, tmp_path / "out", format="DeepSpeed")


@pytest.mark.parametrize(
    ("name", "file", "rank"),
    [
        ("zero1", "zero_pp_rank_2_*", 2),
        ("zero1", "zero_pp_rank_0_*", 0),
        ("zero3", "zero_pp_rank_1_*_optim_*", 1),
        ("zero3", "zero_pp_rank_2_*_model_*", 2),
    ],
)
def test_a_missing_rank_is_named(written, name, file, rank, tmp_path):
    folder = shutil.copytree(written / "3" / name, tmp_path / name)
    next(folder.rglob(file)).unlink()
    with pytest.raises(MigrationError, match=f"of rank {rank}\\. "):
        bridges.load(folder)


def test_shards_of_another_save_are_refused(written, tmp_path):
    folder = shutil.copytree(written / "3/zero1", tmp_path / "zero1")
    shutil.copy(next((written / "2/zero1").rglob("zero_pp_rank_1_*")), folder / "global_step4")
    with pytest.raises(MigrationError, match="files of one save"):
        bridges.load(folder)


def test_a_config_that_was_not_saved_is_asked_for(written, tmp_path):
    folder = shutil.copytree(written / "2/zero3", tmp_path / "zero3")
    file = next(folder.rglob("zero_pp_rank_0_*_model_*"))
    torch.save(torch.load(file, weights_only=False) | {"ds_config": "ds_config.json"}, file)
    scheduler = {"name": "WarmupLR", "warmup_max_lr": [0.01, 0.02], **write_on_ranks.WARMUP}
    with pytest.raises(MigrationError, match="scheduler="):
        bridges.load(folder)
    with pytest.warns(jaxoptim.MigrationWarning, match="gradient_clipping as max_norm="):
        bridges.load(folder, scheduler=scheduler, accumulate=1)
    run = bridges.load(folder, scheduler=scheduler, max_norm=1.0, accumulate=1)
    assert run.recipe == bridges.load(written / "2/zero3").recipe


def test_accelerates_folder_continues_as_its_two_processes_did(written, tmp_path):
    folder, model = written / "2/accelerate", Net()
    run = bridges.load(folder, model=model, optimizer=adamw(model))
    assert any("2 times per update" in note for note in run.notes)
    assert_arrives(run.params, go_on(run, model, net_loss).params, final(folder))
    flags = "--model", "tests.originals.write_on_ranks:Net"
    assert_commands_work(folder, tmp_path / "out", *flags, format="accelerate")


@pytest.mark.parametrize("warmup_type", ["log", "linear"])
@pytest.mark.parametrize("warmup", [1, 5])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("WarmupLR", {"warmup_min_lr": 0.001}),
        ("WarmupDecayLR", {"total_num_steps": 12, "warmup_min_lr": [0.0, 1e-4]}),
        ("WarmupCosineLR", {"total_num_steps": 12, "warmup_min_ratio": 0.1}),
    ],
)
def test_a_live_scheduler_gives_the_same_rates(name, arguments, warmup, warmup_type):
    from deepspeed.runtime import lr_schedules

    optimizer = adamw(model := Net())
    scheduler = getattr(lr_schedules, name)(
        optimizer, warmup_num_steps=warmup, warmup_type=warmup_type, **arguments
    )
    recipe = bridges.from_torch(model, optimizer, scheduler).recipe
    assert jaxoptim.Recipe.from_json(recipe.to_json()) == recipe
    for step in range(16):
        for ours, theirs in zip(recipe.groups, optimizer.param_groups, strict=False):
            assert ours.rate(step) == pytest.approx(theirs["lr"], rel=1e-12, abs=1e-18)
            assert ours.rate(jnp.int32(step)) == pytest.approx(theirs["lr"], rel=1e-5, abs=1e-10)
        scheduler.step()
