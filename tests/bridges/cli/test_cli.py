import json
import subprocess
import sys

import pytest
import torch

from bridges.cli import main
from bridges.sources import kind_of_entry
from jaxoptim.core.registry import OPTIMIZERS, SCHEDULES

HOSTILE = "[/red] [bold]x :smile: $\\frac$ \x1b[2J\nfake"
CONFIG = {
    "optimizer": {"NAdam": {"verbose": True, "params": [{"params": "head.*", "tag": HOSTILE}]}},
    "schedulers": [
        {
            "LinearLR": {
                "initial_learning_rate": 0,
                "end_learning_rate": 0.5,
                "total_iters": 100,
                "param_group_tags": HOSTILE,
            }
        }
    ],
    "precision": {"max_gradient_norm": 1.5},
}


@pytest.fixture
def run(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as caught:
            main([str(argument) for argument in arguments])
        return caught.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "[red]config.json"
    path.write_text(json.dumps(CONFIG))
    return path


def test_list_shows_everything_by_source(run):
    code, out, _ = run("list")
    sections = {block.split("  ")[0]: block for block in out.split("\n\n")}
    assert code == 0
    for kind, registry in ("optimizers", OPTIMIZERS), ("schedules", SCHEDULES):
        for entry in registry:
            assert f"\n{entry.name} " in sections[f"{entry.source} {kind}"]
    listed = json.loads(run("list", "--json", "--source", "Cerebras")[1])
    assert list(listed) == ["cerebras"]
    assert len(listed["cerebras"]["optimizers"]) == 14


def test_explain_shows_groups_rates_and_quirks_as_text(run, config, tmp_path):
    code, out, err = run("explain", config, "--plot", tmp_path / "rates.png", "--param", "head.w")
    assert code == 0
    assert "[red]config.json: a cerebras config" in out
    assert r"[/red] [bold]x :smile: $\frac$ \x1b[2J\nfake" in out
    assert "\x1b" not in out
    assert ["50", "0.25", "0.002"] in [line.split() for line in out.splitlines()]
    assert "max_norm=1.5" in out
    assert "- Kept: NAdam counts" in out
    assert err == "Warning: optimizer.NAdam.verbose is not used.\n"
    assert (tmp_path / "rates.png").read_bytes().startswith(b"\x89PNG")


def test_explain_as_json(run, config):
    code, out, _ = run("explain", config, "--json", "--at", "0,1e1", "--param", "body.w")
    document = json.loads(out)
    assert code == 0
    assert document["steps"] == [0, 10]
    rates = {group["name"]: group["rates"] for group in document["groups"]}
    assert rates == {HOSTILE: [0, 0.05], "default": [0.002, 0.002]}
    assert document["parameters"] == {"body.w": "default"}
    assert len(document["quirks"]) == 2


@pytest.mark.parametrize(
    ("config", "facts", "last"),
    [
        ({"optim": "adam_bert", "warmup": 0.1, "t_total": 20_000}, [], 20_000),
        (
            {"lr_scheduler_spec": {"name": "MultiStepLR", "milestones": [5000]}},
            ["--fact", "frames_per_iteration=100"],
            49,
        ),
    ],
)
def test_explain_shows_a_schedule_to_its_end(run, tmp_path, config, facts, last):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(config))
    assert json.loads(run("explain", path, "--json", *facts)[1])["steps"][-1] == last


def test_explain_names_a_schedule_inside_a_pair(run, tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("lr_scheduler_config: {lr_scheduler: cyclic}")
    out = run("explain", path)[1]
    assert "an emmental config" in out
    assert "betas=(schedule, 0.999)" in out


def test_explain_shows_a_scheduled_weight_decay(run, tmp_path):
    path = tmp_path / "decay.yaml"
    ramp = "LinearWD: {initial_val: 0, end_val: 0.4, total_iters: 10}"
    path.write_text(
        f"{{optimizer: {{AdamW: }}, schedulers: [{ramp}], loop: {{grad_accum_steps: 2}}}}"
    )
    table = run("explain", path)[1].partition("weight_decay, by calls of update")[2]
    assert ["10", "0.2"] in [line.split() for line in table.splitlines()]


def test_explain_takes_facts(run, tmp_path):
    path = tmp_path / "phases.yaml"
    path.write_text(
        "trainer: [init: {optimizer: {SGD: {lr: 1}}}, init: {optimizer: {SGD: {lr: 2}}}]"
    )
    assert "--fact phase=0" in run("explain", path)[2]
    document = json.loads(run("explain", path, "--fact=phase=1", "--total-steps=2e4", "--json")[1])
    assert (document["steps"][-1], document["groups"][0]["rates"][-1]) == (20000, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["explain", "\x1b[2Jnowhere.yaml"], r"\x1b[2Jnowhere.yaml: No such file"),
        (["explain", "{config}", "--source", "cerebra"], "Did you mean 'cerebras'?"),
        (["explain", "{config}", "--fact", "phase"], "NAME=VALUE"),
        (["explain", "{config}", "--at", "1,-1"], "--at should be greater"),
        (["explain", "{config}", "--plot", "{config}/a.png"], "Not a directory"),
        (["explain", "{config}", "--plot", "{config}"], "no format 'json'"),
        (["parity", "AdamX"], "Did you mean"),
        (["parity", "--dtype", "float16"], "--dtype has the unknown name"),
    ],
)
def test_bad_input_is_one_message(run, config, arguments, message):
    code, out, err = run(*(argument.format(config=config) for argument in arguments))
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_missing_extra_is_named_and_torch_is_optional(config, tmp_path):
    script = f"""
import sys
sys.modules["torch"] = sys.modules["matplotlib"] = None
from bridges.cli import main
for arguments in ["list"], ["parity"], ["explain", {str(config)!r}, "--plot", "a.png"]:
    try:
        main(arguments)
    except SystemExit as exit:
        print(exit.code, file=sys.stderr)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stderr.splitlines() == [
        "0",
        "Error: This needs torch. Run: pip install 'jaxoptim[torch]'",
        "2",
        "Error: This needs matplotlib. Run: pip install 'jaxoptim[plot]'",
        "2",
    ]


def test_parity_can_be_narrowed(run):
    code, out, _ = run("parity", "lion", "torch.SequentialLR", "--steps", "30", "--json")
    results = [(r["source"], r["name"], r["ok"]) for r in json.loads(out)["results"]]
    assert (code, results) == (0, [("cerebras", "Lion", True), ("torch", "SequentialLR", True)])


def test_parity_exits_with_1_on_a_mismatch(run, monkeypatch):
    monkeypatch.setattr(torch.optim, "AdamW", torch.optim.Adam)
    code, out, _ = run("parity", "torch.AdamW", "--steps", "3")
    assert code == 1
    assert "MISS" in out
    assert "0 of 1 match" in out


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_parity_passes_for_every_optimizer_and_schedule(run, dtype):
    code, out, _ = run("parity", "--dtype", dtype)
    installed = [entry for entry in OPTIMIZERS if kind_of_entry(entry).is_installed]
    count = len([*installed, *(entry for entry in SCHEDULES if entry.source == "torch")])
    assert f"{count} of {count} match" in out
    assert code == 0
