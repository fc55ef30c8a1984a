"""Which stack a config belongs to, and the keys that no stack reads."""

import re
import warnings

import pytest
import yaml

import jaxoptim
from jaxoptim import ConfigError, UnusedKeyWarning
from jaxoptim.dialects import SOURCES
from tests.dialects.samples import FACTS, SAMPLES
from tests.dialects.third_party import needs, third_party

pytestmark = pytest.mark.filterwarnings("error::jaxoptim.UnusedKeyWarning")
OTHERS = third_party("other_configs.json")
NAMES = {
    "deepspeed": "DeepSpeed",
    "hf-axolotl": "axolotl",
    "hf-llama-factory": "LLaMA-Factory",
    "hf-trl": "Hugging Face",
    "lightning-cli": "Lightning",
    "hydra": "Hydra",
}
# The source that reads a stack's configs. Any other refuses them.
READ = dict.fromkeys(("axolotl", "LLaMA-Factory", "Hugging Face"), "transformers") | {
    "timm": "timm"
}


def read(text, source=None, **facts):
    return jaxoptim.read_config(yaml.safe_load(text), source, **facts)


def assert_recognized(config, stack):
    for source in {None, *SOURCES} - ({None, READ[stack]} if stack in READ else set()):
        with pytest.raises(ConfigError, match=f"looks like a config of [^,]*{stack}"):
            jaxoptim.read_config(config, source, total_steps=10)


@needs(OTHERS)
def test_real_configs_of_other_stacks_are_recognized():
    for entry in OTHERS:
        assert_recognized(entry["content"], NAMES.get(entry["format"], entry["format"]))


@pytest.mark.parametrize(
    ("text", "stack"),
    [
        ("{learning_rate: 2e-4, optim: adam_bert, lr_scheduler_type: cosine}", "Hugging Face"),
        ("{learning_rate: 2e-4, optim: adagrad, warmup_ratio: 0.1}", "Hugging Face"),
        ("{learning_rate: 2e-4, optim: adamw_torch}", "Hugging Face"),
        ("{base_model: a/b, optimizer: adamw, learning_rate: 1}", "axolotl"),
        ("{finetuning_type: lora, learning_rate: 1}", "LLaMA-Factory"),
        ("{optimizer: {type: Adam, params: {lr: 1}}}", "DeepSpeed"),
        ("{opt: adamw, sched: cosine, lr: 1}", "timm"),
        ("{optimizer: {_component_: torch.optim.SGD}}", "torchtune"),
        ("{job: {}, optimizer: {name: AdamW, lr: 1}}", "torchtitan"),
        ("{optimizer: {class_path: SGD, init_args: {lr: 1}}}", "Lightning"),
        ("{optimizer: {_target_: torch.optim.SGD}}", "Hydra"),
        ("{optimizer_type: AdamW, network_module: lora}", "sd-scripts"),
    ],
)
def test_another_stack_is_named_whatever_the_source(text, stack):
    assert_recognized(yaml.safe_load(text), stack)


@pytest.mark.parametrize("name", ["recap", "cerebras flat", "consistency", "emmental"])
def test_one_key_of_another_stack_does_not_outweigh_our_own(name):
    recipe = jaxoptim.read_config(SAMPLES[name] | {"base_model": "bert"}, **FACTS)
    assert recipe.source == name.split()[0]


HOME_MADE = [
    "{optimizer: {adam: {lr: 3e-4}}, scheduler: {name: cosine}, clip_grad: 0.5}",
    "{optimizer: {Adam: {lr: 3e-4}}, epochs: 3}",
    "{optimizer: {adam: {lr: 3e-4}}, model: {width: 8}, clip: 1}",
    "{optimizer: {sgd: {lr: 3e-4}}, training: {epochs: 3, grad_clip: 1}}",
    "{optim: adam, learning_rate: 0.1, batch_size: 8}",
    "{learning_rate: 0.1, epochs: 3, batch_size: 8}",
    "{optimizer: adam, lr: 0.1, scheduler: cosine}",
    "{grad_clip: 1, lr: 0.1, epochs: 3}",
    "{agent: {gamma: 0.99, lr: 0.1}}",
]


@pytest.mark.parametrize("text", HOME_MADE)
def test_a_custom_config_is_never_read_without_a_warning(text):
    with pytest.raises(ConfigError, match="No known optimizer section"):
        read(text, total_steps=10)
    for source in SOURCES:
        with pytest.raises((ConfigError, UnusedKeyWarning)):
            read(text, source, total_steps=10)


def test_a_chosen_stack_warns_of_each_setting_that_it_ignores():
    with pytest.warns(UnusedKeyWarning) as caught:
        assert read(HOME_MADE[0], "recap").rate("w", 0) == 3e-4
    assert [str(warning.message) for warning in caught][-2:] == [
        "scheduler is not applied: it is not read here, so the recipe lacks this schedule.",
        "clip_grad is not applied: it is not read here, so the recipe lacks this clipping.",
    ]


def test_a_chosen_stack_takes_a_config_of_only_its_keys():
    assert read("{learning_rate: 0.5, warmup_epoch: 2}", "consistency", total_steps=10).groups
    assert read("{type: MLPNet}", "slm_lab").rate("w", 0) == 1e-3


@pytest.mark.parametrize(
    "name", ["recap", "cerebras flat", "cerebras", "consistency", "emmental", "slm_lab v5"]
)
@pytest.mark.parametrize(
    "extra", ["lr_scheduler: cosine", "max_grad_norm: 1", "extras: {accumulate_grad_batches: 4}"]
)
def test_settings_beside_a_real_config_get_a_warning(name, extra):
    config = SAMPLES[name] | yaml.safe_load(extra)
    with pytest.warns(UnusedKeyWarning, match=re.findall(r"(\w+):", extra)[-1]):
        jaxoptim.read_config(config, **FACTS)
    jaxoptim.read_config(SAMPLES[name] | {"log_grad_norm": True, "freeze": False}, **FACTS)


@pytest.mark.parametrize(
    ("text", "stack"),
    [
        ("{optim: adm}", "consistency"),
        ("{optimizer_type: Adm}", "Cerebras"),
        ("{optimizer_config: {optimizer: adm}}", "Emmental"),
        ("{optim_spec: {name: Adm}}", "SLM-Lab"),
        ("{adam: {beta_1: 2}}", "recap"),
    ],
)
def test_an_error_names_the_stack_that_it_assumed(text, stack):
    with pytest.raises(ConfigError, match=f"Read as a config of {stack}"):
        read(text)


@pytest.mark.parametrize(
    "text",
    [
        "{optimizer_config: {lr: }}",
        "{optimizer_config: {optimizer: }}",
        "{optim: adam, learning_rate: }",
        "{optim_spec: {name: Adam, lr: }}",
        "{optimizer_type: Adam, learning_rate: }",
        "{optimizer: {SGD: {lr: }}}",
    ],
)
def test_a_blank_rate_or_optimizer_is_refused(text):
    with pytest.raises(ConfigError, match="is blank"):
        read(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{optim: adam, clip: }", "clip is blank, so it has its default, 1.0"),
        ("{optimizer_type: Adam, eps: }", "eps is blank, so it has its default, 1e-06"),
        ("{optim_spec: {name: AdamW, weight_decay: }}", "optim_spec.weight_decay is blank"),
        ("{adam: {beta_1: }, single_task_learning_rate: {constant: 1}}", "adam.beta_1 is blank"),
    ],
)
def test_any_other_blank_value_warns_unless_its_default_is_off(text, message):
    with pytest.warns(UnusedKeyWarning, match=message):
        read(text)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        read("{optimizer: {SGD: {lr: , momentum: }}, schedulers: [ConstantLR: {learning_rate: 1}]}")
