"""Whichever torch is installed, a checkpoint of another release continues as it did there."""

import json
import zipfile

import jax.numpy as jnp
import pytest
import torch

import bridges
import jaxoptim
from bridges.cli import app
from tests.cases import error, jit_step
from tests.packaging.record_torch_release import FOLDER, MORE, SAVED, gradient

FILES = [
    pytest.param(file, id=f"{archive.stem}-{file.stem}")
    for archive in sorted(FOLDER.glob("*.zip"))
    for file in zipfile.Path(archive).iterdir()
    if file.suffix == ".pt"
]


@pytest.mark.slow
@pytest.mark.every_version
@pytest.mark.parametrize("file", FILES)
def test_it_continues_as_under_the_torch_that_saved_it(file, tmp_path, x64):
    (path := tmp_path / "run.pt").write_bytes(file.read_bytes())
    is_muon = file.name.startswith("Muon")
    run = bridges.load(path, total_steps=20 if "SWALR" in file.name else None)
    assert run.step == SAVED
    params, state, step = run.params, run.opt_state, jit_step(run.tx)
    for t in range(SAVED, SAVED + MORE):
        params, state = step({"weight": gradient(params["weight"], t, jnp)}, state, params)
    wanted = {"weight": json.loads((file.parent / f"{file.stem}.json").read_bytes())}
    assert error(params, wanted, run.params) < (1e-3 if is_muon else 1e-9)


@pytest.mark.every_version
@pytest.mark.parametrize(
    ("name", "key", "value"),
    [("Muon", "adjust_lr_fn", "spectral_unclamped"), ("LBFGS", "maximize", True)],
)
def test_a_setting_of_torch_2_14_loads_but_does_not_go_to_an_older_one(name, key, value, tmp_path):
    model = torch.nn.Linear(3, 2, bias=False)
    optimizer = getattr(torch.optim, name)(model.parameters())
    optimizer.step(lambda: (loss := model.weight.square().sum(), loss.backward())[0].detach())
    saved = optimizer.state_dict()
    saved["param_groups"][0][key] = value
    torch.save({"model": model.state_dict(), "optimizer": saved, "step": 1}, tmp_path / "run.pt")

    assert not app(
        ["migrate", str(tmp_path / "run.pt"), str(tmp_path / "out")], standalone_mode=False
    )
    run = jaxoptim.restore(tmp_path / "out")
    assert run.recipe.group_of("weight").arguments[key] == value
    if torch.__version__ >= "2.14":
        bridges.to_torch(run, model, optimizer)
        assert optimizer.param_groups[0][key] == value
    else:
        with pytest.raises(jaxoptim.MigrationError, match=rf"{key}=.* needs torch 2\.14"):
            bridges.to_torch(run, model, optimizer)


def test_the_files_span_the_supported_releases():
    assert {archive.stem for archive in FOLDER.glob("*.zip")} >= {"2.8.0", "2.9.1", "2.14.1"}
