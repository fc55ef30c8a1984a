"""A mangled config of any stack is refused with our error, or gives a valid recipe."""

import json
import random

import json5
import pytest
import yaml

import jaxoptim
from jaxoptim import ConfigError
from tests.dialects.samples import FACTS, SAMPLES
from tests.mangling import WIDTH, damaged, mangled
from tests.recipe.soundness import assert_sound

pytestmark = pytest.mark.filterwarnings("ignore::jaxoptim.UnusedKeyWarning")
every_sample = pytest.mark.parametrize("name", SAMPLES)


def is_refused(what, config, source=None):
    print(what)
    try:
        recipe = jaxoptim.read_config(config, source, **FACTS)
    except ConfigError:
        return True
    assert_sound(recipe)
    return False


@every_sample
def test_a_mangled_mapping(name):
    rng, source = random.Random(name), name.split()[0]
    assert jaxoptim.read_config(SAMPLES[name], **FACTS).source == source
    trials = [mangled(rng, SAMPLES[name]) for _ in range(30 * WIDTH)]
    assert sum(is_refused(*trial, rng.choice([None, source])) for trial in trials) > 5


@every_sample
def test_a_damaged_file_is_refused_or_gives_the_recipe_of_what_it_now_says(name, tmp_path):
    rng, refused = random.Random(name), 0
    formats = [("yaml", yaml.safe_dump, yaml.safe_load), ("json", json.dumps, json5.loads)]
    for number in range(10 * WIDTH):
        suffix, dump, parse = formats[number % 5 == 4]
        what, data = damaged(rng, dump(SAMPLES[name]).encode())
        (path := tmp_path / f"config.{suffix}").write_bytes(data)
        if is_refused(what, path):
            refused += 1
        else:
            assert jaxoptim.read_config(path, **FACTS) == jaxoptim.read_config(parse(data), **FACTS)
    assert refused >= 3 * WIDTH


@pytest.mark.parametrize(
    ("key", "value"),
    [("warmup_steps", 1e308), ("multi_step_config", {"milestones": [8, 9], "gamma": 1e308})],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_huge_number_raises_no_overflow_error(key, value):
    rates = {"lr_scheduler": "multi_step", "warmup_unit": "epoch", key: value}
    assert is_refused(key, {"lr_scheduler_config": rates}) == (key == "warmup_steps")


@pytest.mark.parametrize("config", [{"name": "Adm"}, {"name": "Adm", "lr": 0.1}])
def test_a_misspelled_name_gets_a_suggestion(config):
    with pytest.raises(ConfigError, match=r"name has the unknown name 'Adm'. Did you mean 'Adam'"):
        jaxoptim.read_config(config)


def test_an_experiment_name_is_not_mistaken_for_an_optimizer_name():
    assert jaxoptim.read_config({"name": "run 7", **SAMPLES["recap"]}).source == "recap"
