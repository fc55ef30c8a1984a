"""`jaxoptim migrate` repeats the user's own text as it is, and says what it could not know."""

import shlex

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as lrs
from typer.testing import CliRunner

import jaxoptim
from bridges.cli import app
from tests.bridges.corpus import find, write
from tests.bridges.lockstep import assert_continues, net, save, says, train


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(line, exits_with=0):
    """Its output, with the lines joined."""
    result = CliRunner().invoke(app, shlex.split(line))
    assert result.exit_code == exits_with, result.output
    return " ".join(result.output.split())


def trained(model=None):
    model = model or net()
    train(model, optimizer := torch.optim.AdamW(model.parameters(), 0.05))
    return dict(model=model, optimizer=optimizer)


def test_a_file_name_is_not_rewritten_in_the_report():
    save("step=8.ckpt", **trained(nn.Linear(3, 2, bias=False)))
    assert "step=8.ckpt" in command("migrate step=8.ckpt model=a")
    assert jaxoptim.restore("model=a").step == 4


@pytest.mark.parametrize("name", ["step=8.ckpt", "model=big,max_norm=1.pt", "{step}.pt"])
@pytest.mark.parametrize("line", ["migrate '{}' out", "inspect '{}'"])
def test_a_file_name_is_not_rewritten_in_an_error(line, name):
    assert name in command(line.format(name), exits_with=2)


@pytest.mark.parametrize("key", ["like=a", "{names}"])
def test_a_key_is_not_rewritten_in_a_question(key):
    model = nn.ModuleDict({key: nn.Linear(3, 3, bias=False), "b": nn.Linear(3, 3, bias=False)})
    train(model, optimizer := torch.optim.Adam(model["b"].parameters()))
    save("run.pt", model=model, optimizer=optimizer)
    for output in (command("migrate run.pt out", exits_with=2), command("inspect run.pt")):
        assert f"{key}.weight" in output
        assert "--names" in output


@pytest.mark.parametrize("name", ["timm.NAdamW", "timm.Adopt", "timm.RMSpropTF", "timm.SGDW"])
def test_a_file_of_another_class_is_not_verified_as_a_torch_class(name, tmp_path):
    write(find(name), "run.pt")
    result = CliRunner().invoke(app, ["migrate", "run.pt", "out", "--step", "7"])
    if result.exit_code == 0:
        assert {group.source for group in jaxoptim.restore("out").recipe.groups} == {"timm"}
    else:
        assert result.exit_code == 2, result.output
        assert "Verified" not in result.output
        assert not (tmp_path / "out").exists()


def test_what_was_assumed_is_printed_as_a_warning():
    write(find("stable_baselines3.RMSpropTFLike"), "run.pt")
    output = command("migrate run.pt out")
    assert says(output, "Warning: .*RMSpropTFLike"), output


def test_the_flag_that_an_error_offers_works():
    model = nn.Linear(3, 2, bias=False)
    scheduler = lrs.CosineAnnealingLR(optimizer := torch.optim.AdamW(model.parameters()), 40)
    train(model, optimizer, twice := lambda: (scheduler.step(), scheduler.step()))
    save("run.pt", model=model, optimizer=optimizer, scheduler=scheduler)
    flag = "--scheduler-steps-per-update 2"
    assert flag in command("migrate run.pt out", exits_with=2)
    command(f"migrate run.pt out {flag}")
    assert_continues([jaxoptim.restore("out")], model, optimizer, twice)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [("--model torch.nn:Linear", "'in_features'"), ("--like torch:pi", "not a callable")],
)
def test_a_model_function_must_take_no_arguments(flag, cause):
    output = command(f"migrate run.pt out {flag}", exits_with=2)
    assert cause in output
    assert "a function that takes no arguments" in output
