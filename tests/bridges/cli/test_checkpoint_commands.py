"""`jaxoptim inspect` and `jaxoptim migrate`."""

import dataclasses
import json

import pytest
import torch
from flax import nnx
from torch import nn, optim
from torch.optim import lr_scheduler as lrs
from typer.testing import CliRunner

import jaxoptim
from bridges import to_jax
from bridges.cli import app
from bridges.cli.checkpoint_flags import as_flag
from bridges.description.notes import Question
from tests.bridges.torch_runs import assert_continues, save, small, train


def invoke(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


@pytest.fixture
def plain(tmp_path):
    model = small()
    optimizer = optim.AdamW(model.parameters(), 0.05)
    scheduler = lrs.OneCycleLR(optimizer, 0.1, 20)
    train(model, optimizer, scheduler)
    return save(tmp_path / "run.pt", model, optimizer, scheduler), model, optimizer, scheduler


@pytest.fixture
def unclear(tmp_path):
    """An old AdamW with a LambdaLR, which trains one of two layers of the same shape."""
    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))
    optimizer = optim.AdamW(model[1].parameters(), 0.05)
    scheduler = lrs.LambdaLR(optimizer, lambda t: min(t / 2, (20 - t) / 18))
    train(model, optimizer, scheduler)
    content = torch.load(save(tmp_path / "run.pt", model, optimizer, scheduler))
    del content["optimizer"]["param_groups"][0]["decoupled_weight_decay"]
    torch.save(content, tmp_path / "run.pt")
    return tmp_path / "run.pt", model, optimizer, scheduler


def test_the_version_is_printed():
    assert invoke("--version").output == f"jaxoptim {jaxoptim.__version__}\n"


def test_inspect_lists_the_contents(plain):
    result = invoke("inspect", plain[0])
    assert result.exit_code == 0, result.output
    for words in ("AdamW, step 5", "OneCycleLR", "'weight', 'bias'", "Nothing is ambiguous"):
        assert words in result.output


def test_inspect_lists_every_open_question_with_its_flag(unclear):
    result = invoke("inspect", unclear[0], "--json")
    assert result.exit_code == 0, result.output
    kind, names, scheduler = json.loads(result.stdout)["ambiguous"]
    assert "--optimizer AdamW" in kind
    assert "'0.weight', '1.weight'. Pass --names" in names
    assert "--scheduler" in scheduler


def test_a_truncated_file_gets_one_message_and_no_folder(plain, tmp_path):
    plain[0].write_bytes(plain[0].read_bytes()[:500])
    for result in (invoke("inspect", plain[0]), invoke("migrate", plain[0], tmp_path / "out")):
        assert result.exit_code == 2
        assert "run.pt is truncated" in result.output
    assert not (tmp_path / "out").exists()


def test_migrate_writes_a_run_that_continues_and_replaces_nothing_unasked(plain, tmp_path):
    path, *live = plain
    before, out = path.read_bytes(), tmp_path / "out"
    result = invoke("migrate", path, out, "--max-norm", "0.01", "--accumulate", "2")
    assert result.exit_code == 0, result.output
    assert "3 steps in torch and in JAX agree on 2 tensors" in result.output
    assert path.read_bytes() == before
    again = invoke("migrate", path, out)
    assert (again.exit_code, "--overwrite" in again.output) == (2, True)
    assert_continues(jaxoptim.restore(out), *live, calls=2, steps=2, max_norm=0.01)


def test_flags_supply_what_is_missing(unclear, tmp_path):
    path, *live = unclear
    command = ["migrate", path, tmp_path / "out"]
    schedule = ["linear", "--scheduler-arg", "num_warmup_steps=2", "--total-steps", "20"]
    for flag, values in (
        ("--optimizer", ["AdamW"]),
        ("--names", ["1.weight"]),
        ("--scheduler", schedule),
    ):
        result = invoke(*command)
        assert (result.exit_code, flag in result.output) == (2, True), result.output
        command += [flag, *values]
    result = invoke(*command)
    assert result.exit_code == 0, result.output
    assert_continues(jaxoptim.restore(tmp_path / "out"), *live)


def flax_model():
    return nnx.Linear(3, 2, rngs=nnx.Rngs(0))


def test_migrate_takes_both_models_and_a_recipe(plain, tmp_path):
    rate = jaxoptim.schedules.one_cycle(0.1, 20)
    arguments = {"lr": rate, "betas": (rate.momentum, 0.999)}
    recipe = jaxoptim.Recipe([jaxoptim.Group("all", "AdamW", arguments)])
    (tmp_path / "recipe.json").write_text(recipe.to_json())
    models = ["--like", f"{__name__}:flax_model", "--model", f"{small.__module__}:small"]
    result = invoke(
        "migrate", plain[0], tmp_path / "out", *models, "--recipe", tmp_path / "recipe.json"
    )
    assert result.exit_code == 0, result.output
    run = jaxoptim.restore(tmp_path / "out")
    assert run.recipe == recipe
    assert (run.params["kernel"][...] == plain[1].weight.detach().T.numpy()).all()


def test_verification_catches_lost_moments(plain, tmp_path, monkeypatch):
    def forgetful(*arguments, convert=to_jax.to_jax):
        run, notes = convert(*arguments)
        return dataclasses.replace(run, opt_state=run.tx.init(run.params)), notes

    monkeypatch.setattr(to_jax, "to_jax", forgetful)
    result = invoke("migrate", plain[0], tmp_path / "out")
    assert (result.exit_code, "Verification FAILED" in result.output) == (1, True), result.output
    assert not (tmp_path / "out").exists()


def test_verification_catches_an_array_that_was_written_wrong(plain, tmp_path, monkeypatch):
    def off_by_a_sign(out, run, save=jaxoptim.save, **options):
        save(out, dataclasses.replace(run, params=run.params | {"bias": -run.params["bias"]}))

    monkeypatch.setattr(jaxoptim, "save", off_by_a_sign)
    result = invoke("migrate", plain[0], tmp_path / "out")
    assert (result.exit_code, "params.bias did not come back" in result.output) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "Muon", "SGD", "SparseAdam"])
def test_verification_raises_no_false_alarm(tmp_path, name, dtype):
    model = nn.Linear(30, 20, bias=False).to(dtype)
    optimizer = getattr(optim, name)(list(model.parameters()), lr=1e-3)
    for _ in range(3):
        grad = torch.randn_like(model.weight)
        model.weight.grad = grad.to_sparse(1) if name == "SparseAdam" else grad
        optimizer.step()
    scaler = torch.amp.GradScaler("cpu").state_dict()
    path = save(tmp_path / "run.pt", model, optimizer, scaler=scaler)
    result = invoke("migrate", path, tmp_path / "out")
    assert result.exit_code == 0, result.output


def test_a_message_shows_a_mapping_in_the_syntax_of_its_flag():
    mappings = dict(rename={"a.b": "c", "d": None}, convert={"e": "flattened:8"})
    question = Question("'step=8' is odd.", "Use {rename} or {convert}.", **mappings)
    assert question.formatted(as_flag) == (
        "'step=8' is odd. Use --rename a.b=c --rename d= or --convert e=flattened:8."
    )
