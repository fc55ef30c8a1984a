import argparse
import json
import random

import optax
import pytest

import jaxoptim
from jaxoptim import ConfigError
from jaxoptim.dialects.files import load_config
from jaxoptim.dialects.limits import MAX_BYTES, MAX_DEPTH, MAX_JSON5_BYTES

CLEAN = """\
optimizer:
  optimizer_type: AdamW
  betas: [0.9, 0.95]
  learning_rate:
    - {scheduler: Linear, initial_learning_rate: 0.0, end_learning_rate: 0.0003, total_iters: 20000}
    - {scheduler: Linear, initial_learning_rate: 0.0003, end_learning_rate: 0.0, total_iters: 20000}
"""
MERGED = """\
# Größe
_ramp: &ramp
  {scheduler: Linear, initial_learning_rate: 0.0, end_learning_rate: &peak 3e-4, total_iters: 2e4}
started: 2024-01-02
optimizer:
  optimizer_type: AdamW
  betas: !!python/tuple [0.9, 0.95]
  learning_rate:
    - *ramp
    - {<<: *ramp, initial_learning_rate: *peak, end_learning_rate: 0}
"""


@pytest.fixture
def write(tmp_path):
    def write(content, name="config.yaml"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def as_json(write):
    return json.dumps(load_config(write(CLEAN)), indent="\t")


@pytest.mark.parametrize(
    "content",
    [
        MERGED,
        MERGED.encode("cp1252"),
        CLEAN.replace("0.0003", "3e-4").replace("20000", "2e4"),
        CLEAN.replace("0.0003", '"3E-4"').replace("20000", "'20_000'"),
        CLEAN.replace("AdamW", "ADAMW").replace("Linear", "linearLR"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" ", "\xa0"),
        *(CLEAN.encode(encoding) for encoding in ("utf-16", "utf-16-be", "utf-16-le", "utf-32")),
        f"---\n{CLEAN}---\n",
        CLEAN.removeprefix("optimizer:\n"),
    ],
    ids=lambda _: "",
)
def test_yaml_as_people_write_it(write, content):
    assert jaxoptim.read_config(write(content, "other")) == jaxoptim.read_config(write(CLEAN))


@pytest.mark.parametrize("name", ["a.json", "a.yaml"])
def test_json_as_people_write_it(write, name):
    text, clean = as_json(write), jaxoptim.read_config(write(CLEAN))
    loose = "// Tuned.\n" + text.replace("20000", "2e4,").replace("0.95", "0.95, /* was .99 */")
    for content in text, loose, loose.replace("\n", "\r\n").encode("utf-16"):
        assert jaxoptim.read_config(str(write(content, name))) == clean


def test_a_stored_recipe_is_a_config(write):
    recipe = jaxoptim.read_config(write(CLEAN))
    assert jaxoptim.read_config(write(recipe.to_json(), "recipe.json")) == recipe


def test_mappings_are_copied_and_their_objects_kept():
    tx = optax.sgd(0.1)
    config = argparse.Namespace(betas=(0.9, 0.99), inner=argparse.Namespace(optimizer=tx))
    assert load_config(config) == {"betas": [0.9, 0.99], "inner": {"optimizer": tx}}


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
MERGES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(24)
)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", CLEAN + "  betas: [0, 0]", "optimizer.betas is given twice, on lines 3 and 7"),
        ("a.json", '{"SGD": {"lr": 1, "lr": 2}}', "SGD.lr is given twice"),
        ("a.json", '{"SGD": {"lr": 1, "lr": 2,},}', "SGD.lr is given twice"),
        ("a.yaml", CLEAN + "optimizer: {eps: 1}", "optimizer is given twice, on lines 1 and 7"),
        ("a.yaml", "seed: 1\nseed: 2\n" + CLEAN + "  betas:", "optimizer.betas is given twice"),
        ("a.yaml", "model: &a {lr: 1, lr: 2}\noptimizer: {SGD: {<<: *a}}", "lr is given twice"),
        ("a.toml", "[job]\na = ", "not valid TOML"),
        ("a.cfg", "[job]\na = 1", "looks like a config of torchtitan"),
        ("a.yaml", CLEAN.replace("0.95", ".nan"), "optimizer.betas[1] should be a number"),
        ("a.json", '{"optimizer_type": "SGD", "lr": NaN}', "lr should be a number"),
        ("a.yaml", "a: [1\nb: 2", "not valid YAML: line 2"),
        ("a.yaml", "a:\n\tb: 2", "Indent with spaces"),
        ("a.yaml", "a: *nowhere", "undefined alias"),
        ("a.yaml", "a: 2024-13-45", "not valid YAML"),
        ("a.yaml", "a: !!python/object/apply:os.getcwd []", "Tags could run code"),
        ("a.yaml", "a: 1\n---\na: 2", "second YAML document starts at line 3"),
        ("a.yaml", "a: Größe".encode("cp1252"), "Save the file as UTF-8"),
        ("a.json", '{"a": 1\n"b": 2}', "not valid JSON: line 2"),
        ("a.yaml", "", "holds nothing"),
        ("a.yaml", "- 1", "holds [1]"),
        ("a.pt", b"PK\x03\x04\x00\x00\x08", "binary file"),
        ("a.yaml", "a: 1", "No known optimizer section is among the keys ('a')"),
        ("a.yaml", "a: " + "[" * 100_000, f"more than {MAX_DEPTH} levels"),
        ("a.json", "[" * 100_000, f"more than {MAX_DEPTH} levels"),
        ("a.json", "{a:" * 10_000, f"more than {MAX_DEPTH} levels"),
        ("a.yaml", "a: &a [*a]", "contains itself"),
        ("a.yaml", LAUGHS, "more than 1,000,000 values"),
        ("a.yaml", MERGES, "more than 1,000,000 values"),
    ],
    ids=lambda value: value if len(value) < 50 and isinstance(value, str) else "",
)
def test_errors_name_the_file_and_the_cause(write, name, content, message):
    path = write(content, name)
    with pytest.raises(ConfigError) as caught:
        jaxoptim.read_config(path)
    assert str(caught.value).startswith(f"{path}: ")
    assert message in str(caught.value)


def test_the_error_for_a_file_over_a_limit_states_the_limit(write):
    with pytest.raises(ConfigError, match="comments are read only up to 8,388,608 bytes"):
        jaxoptim.read_config(write("// a\n{}" + " " * MAX_JSON5_BYTES, "params.cfg"))
    with (path := write("")).open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(ConfigError, match="larger than 67,108,864 bytes"):
        jaxoptim.read_config(path)


def test_a_config_may_hold_a_vocabulary(write):
    vocabulary = {f"token {n}": n for n in range(150_000)} | {"\ufffd": 1, "lr": 2}
    text = json.dumps(load_config(write(CLEAN)) | {"vocabulary": vocabulary}, ensure_ascii=False)
    assert jaxoptim.read_config(write(text, "a.json")) == jaxoptim.read_config(write(CLEAN))


@pytest.mark.filterwarnings("error")
def test_a_repeated_key_that_changes_nothing_is_read(write):
    clean = jaxoptim.read_config(write(CLEAN))
    assert jaxoptim.read_config(write(f"model:\n  init: {{a: 1, a: 2}}\n{CLEAN}")) == clean
    specs = """{"good": {"agent": [{"net": {"optim_spec": {"name": "Adam", "lr": 0.1}}}]},
                "bad": {"agent": [{"net": {"clip_grad_val": 1, "clip_grad_val": 2}}]}}"""
    assert jaxoptim.read_config(write(specs, "a.json"), spec="good").rate("w", 0) == 0.1
    with pytest.raises(ConfigError, match=r"bad.agent\[0\].net.clip_grad_val is given twice"):
        jaxoptim.read_config(write(specs, "a.json"), spec="bad")


@pytest.mark.parametrize("name", ["a.toml", "a"])
def test_toml(write, name):
    text = '# Tuned.\n[optimizer]\noptimizer_type = "SGD"\nlearning_rate = 3e-4\n'
    for content in text, text.replace("\n", "\r").encode("utf-16"):
        assert jaxoptim.read_config(write(content, name)).rate("w", 0) == 3e-4


def test_mappings_have_the_same_limits():
    cycle, doubling = {}, [0] * 1000
    cycle["self"] = cycle
    for _ in range(40):
        doubling = [doubling, doubling]
    for config, message in (cycle, "contains itself"), ({"a": doubling}, "1,000,000 values"):
        with pytest.raises(ConfigError, match=message):
            jaxoptim.read_config(config)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(config="no-such-file.yaml"), "no-such-file.yaml: No such file"),
        (dict(config=3), "a path, a mapping or a Namespace"),
        (dict(source="cerebra"), "Did you mean 'cerebras'"),
        (dict(steps_per_epock=3), "no fact 'steps_per_epock'. Did you mean 'steps_per_epoch'"),
        (dict(total_steps=0), "total_steps should be greater"),
    ],
)
def test_bad_calls(arguments, message):
    with pytest.raises(ConfigError, match=message):
        jaxoptim.read_config(**{"config": {"optimizer_type": "SGD"}} | arguments)


def test_common_facts_may_be_given_to_any_stack():
    config = {"optimizer_type": "SGD"}
    assert jaxoptim.read_config(config, "Cerebras", steps_per_epoch=3) == jaxoptim.read_config(
        config
    )


@pytest.mark.parametrize(
    ("section", "source"),
    [
        ({"Adam": {"lr": 0.1}}, "cerebras"),
        ({"adam": {"lr": 0.1}}, "recap"),
        ({"optimizer": {"adam": {"lr": 0.1}}, "precision": {}}, "cerebras"),
        ({"optimizer": "adam", "lr": 0.1}, "emmental"),
        ({"name": "Adam", "lr": 0.1}, "slm_lab"),
        (argparse.Namespace(optim="adam", learning_rate=0.1), "consistency"),
    ],
)
def test_the_stack_is_detected(section, source):
    recipe = jaxoptim.read_config(section)
    assert (recipe.source, recipe.rate("w", 0)) == (source, 0.1)


def test_keys_of_two_stacks_need_a_choice():
    with pytest.raises(ConfigError, match=r"keys of 'cerebras', 'consistency'\. Choose one"):
        jaxoptim.read_config({"optimizer_type": "SGD", "optim": "adam"})


@pytest.mark.filterwarnings("ignore::jaxoptim.dialects.schema.UnusedKeyWarning")
def test_a_damaged_file_is_read_or_refused_by_name(write):
    rng, refusals = random.Random(0), []
    for text in [MERGED] * 150 + [as_json(write)] * 50:
        at = rng.randrange(len(text))
        path = write(text[:at] + rng.choice("[]{}:,-&*!?'\"\n0e") + text[at + rng.randrange(9) :])
        try:
            jaxoptim.read_config(path)
        except ConfigError as error:
            refusals.append(str(error).startswith(str(path)))
    assert len(refusals) > 100
    assert all(refusals)
