"""TrainingArguments, and the files of the tools built on them, against the Trainer."""

import argparse
import dataclasses
import json
import os
import pickle
import warnings
import zipfile

import jax
import numpy as np
import pytest
import torch
import yaml
from flax import nnx

import jaxoptim
from jaxoptim import ConfigError, UnusedKeyWarning
from jaxoptim.dialects.transformers.arguments import Arguments
from tests.cases import as_numpy, error, jit_step
from tests.dialects.third_party import needs, third_party

pytestmark = pytest.mark.filterwarnings("error::jaxoptim.UnusedKeyWarning")
REAL = [e for e in third_party("other_configs.json") or () if e["format"].startswith("hf-")]
AXOLOTL = "base_model: a/b, learning_rate: 1e-3"


@pytest.fixture(scope="module")
def transformers():
    import transformers

    return transformers


def read(text, **facts):
    return jaxoptim.read_config(yaml.safe_load(f"{{{text}}}"), "transformers", **facts)


def assert_rates(transformers, recipe, name, lr, warmup, total, extra=None):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr)
    scheduler, rates = transformers.get_scheduler(name, optimizer, warmup, total, extra), []
    for _ in range(total):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    calls = np.arange(total) * (recipe.accumulation.every if recipe.accumulation else 1)
    np.testing.assert_allclose(recipe.rate("w", calls), rates, rtol=0, atol=1e-14 * lr)


@pytest.mark.slow
@needs(REAL)
def test_real_configs_give_the_rates_of_transformers(transformers):
    assert len(REAL) == 15
    for entry in REAL:
        config, is_axolotl = entry["content"], entry["format"] == "hf-axolotl"
        every = config.get("gradient_accumulation_steps", 1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            recipe = jaxoptim.read_config(config, steps_per_epoch=123 * every)
        is_8_bit = "8bit" in config.get("optimizer" if is_axolotl else "optim", "")
        assert any("float32 here. It takes" in str(each.message) for each in caught) == is_8_bit
        epochs = config.get("num_epochs" if is_axolotl else "num_train_epochs", 3)
        total = config["max_steps"] if config.get("max_steps", 0) > 0 else int(123 * epochs)
        share = (np.floor if is_axolotl else np.ceil)(total * config.get("warmup_ratio", 0))
        name = config["lr_scheduler" if is_axolotl else "lr_scheduler_type"]
        warmup, extra = config.get("warmup_steps", int(share)), config.get("lr_scheduler_kwargs")
        assert_rates(transformers, recipe, name, config["learning_rate"], warmup, total, extra)
        assert recipe.max_norm == config.get("max_grad_norm", 1)


@pytest.mark.slow
def test_the_defaults_are_the_trainers(transformers):
    theirs = transformers.TrainingArguments.__dataclass_fields__
    for key, field in Arguments.model_fields.items():
        if key in theirs and key != "optim":
            assert (field.default or None) == (theirs[key].default or None), key


@pytest.mark.slow
def test_each_schedule_of_the_trainer_is_read_or_refused_by_name(transformers):
    extras = {
        "cosine_with_min_lr": {"min_lr": 1e-5},
        "cosine_warmup_with_min_lr": {"min_lr_rate": 0.1, "warmup_lr_rate": 0.2},
        "warmup_stable_decay": {"num_decay_steps": 7},
        "reduce_lr_on_plateau": {"factor": 0.5},
    }
    for name in (kind.value for kind in transformers.SchedulerType):
        extra = extras.get(name, {})
        config = dict(lr_scheduler_type=name, max_steps=30, warmup_steps=0.11)
        config["lr_scheduler_kwargs"] = json.dumps(extra)
        if name == "greedy":
            assert jaxoptim.read_config(config).plateau == jaxoptim.Greedy()
        elif name == "reduce_lr_on_plateau":
            assert jaxoptim.read_config(config).plateau == jaxoptim.Plateau(factor=0.5)
        else:
            assert_rates(transformers, jaxoptim.read_config(config), name, 5e-5, 4, 30, extra)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.plain = torch.nn.Linear(3, 4), torch.nn.LayerNorm(4)
        self.Q_Norm, self.normal = torch.nn.RMSNorm(4), torch.nn.RMSNorm(4)

    def forward(self, x):
        return {"loss": (self.normal(self.Q_Norm(self.plain(self.dense(x)))) - 1).square().mean()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "optim",
    [
        dict(adam_beta2=0.9, adam_epsilon=1e-4, lr_scheduler_type="cosine"),
        dict(optim="adafactor"),
        dict(optim="sgd", optim_args="momentum=0.9, nesterov=1"),
        dict(optim="rmsprop", optim_args="alpha=0.9"),
        dict(optim="adagrad", max_grad_norm=0),
    ],
    ids=str,
)
def test_the_recipe_trains_as_the_trainer_does(transformers, optim, tmp_path):
    torch.manual_seed(0)
    model, data, grads = Net(), [{"x": x} for x in torch.randn(6, 3)], []
    settings = dict(learning_rate=0.05, weight_decay=0.5, max_grad_norm=0.3, warmup_steps=0.2)
    settings |= dict(per_device_train_batch_size=1, gradient_accumulation_steps=2, use_cpu=True)
    settings |= dict(num_train_epochs=2.5, save_strategy="no", disable_tqdm=True)
    arguments = transformers.TrainingArguments(tmp_path, **settings | optim)
    start = {name: as_numpy(param) for name, param in model.named_parameters()}
    for name, param in model.named_parameters():  # The Trainer has halved each micro-batch's loss.
        param.register_hook(lambda grad, name=name: grads.append((name, 2 * as_numpy(grad))))
    transformers.Trainer(model, arguments, train_dataset=data).train()

    recipe = jaxoptim.read_config(arguments, steps_per_epoch=6, model=model)
    assert recipe.total_steps * len(start) == len(grads)
    params, state, advance = start, (tx := recipe.build()).init(start), jit_step(tx)
    for first in range(0, len(grads), len(start)):
        params, state = advance(dict(grads[first : first + len(start)]), state, params)
    assert error(params, dict(model.named_parameters()), start) < 1e-5

    torch.save(arguments, tmp_path / "training_args.bin")
    (tmp_path / "args.json").write_text(arguments.to_json_string())
    (tmp_path / "args.yaml").write_text(yaml.safe_dump(settings | optim))
    for form in (
        *(tmp_path / name for name in ("training_args.bin", "args.json", "args.yaml")),
        vars(arguments),
    ):
        assert jaxoptim.read_config(form, steps_per_epoch=6, model=model) == recipe


def test_which_parameters_decay():
    def decayed(names, **facts):
        recipe = read("max_steps: 9, weight_decay: 0.1", **facts)
        return [name for name in names if recipe.group_of(name).arguments["weight_decay"]]

    exempt = ["a.bias", "LayerNorm_0.scale", "norm.weight", "h.0.ln_1.weight", "a.k_norm.w"]
    assert decayed([*exempt, "a.kernel", "normal.weight"]) == ["a.kernel", "normal.weight"]
    assert decayed(["a.scale", "b.scale"], norms="a.*") == ["b.scale"]
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.LayerNorm(2, rngs=rngs), nnx.RMSNorm(2, rngs=rngs))
    assert decayed(["layers.0.scale", "layers.1.scale"], model=model) == ["layers.1.scale"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "facts", "warmup", "total"),
    [
        ("max_steps: 50, warmup_ratio: 0.5, warmup_steps: 3", {"total_steps": 9}, 3, 50),
        ("gradient_accumulation_steps: 4, warmup_ratio: 0.1", {"total_steps": 81}, 3, 21),
        (f"{AXOLOTL}, lr_scheduler: linear", {"steps_per_epoch": 150}, 4, 150),
        (f"{AXOLOTL}, lr_scheduler: linear, warmup_ratio: 0.1", {"steps_per_epoch": 19}, 2, 19),
        (
            f"{AXOLOTL}, lr_scheduler: linear, batch_size: 6, micro_batch_size: 2",
            {"total_steps": 30},
            0,
            10,
        ),
    ],
)
def test_the_length_and_the_warm_up(transformers, text, facts, warmup, total):
    lr = 1e-3 if "base_model" in text else 5e-5
    assert_rates(transformers, read(text, **facts), "linear", lr, warmup, total)


@pytest.mark.slow
def test_axolotls_floor(transformers):
    recipe = read(f"{AXOLOTL}, max_steps: 20, warmup_steps: 5, cosine_min_lr_ratio: 0.1")
    assert_rates(transformers, recipe, "cosine_with_min_lr", 1e-3, 5, 20, {"min_lr_rate": 0.1})


def test_the_warning_for_an_8_bit_optimizer_shows_how_to_keep_the_state_small():
    with pytest.warns(UnusedKeyWarning, match=r"replace\(recipe, compact='int8'\)"):
        recipe = read("max_steps: 9, optim: adamw_bnb_8bit")
    tx, params = dataclasses.replace(recipe, compact="int8").build(), {"w": np.ones((64, 64), "f")}
    slots = [x for x in jax.tree.leaves(jax.eval_shape(tx.init, params)) if x.shape == (64, 64)]
    assert [slot.dtype.itemsize for slot in slots] == [1, 1]


def test_precision_and_clipping():
    recipe = read("max_steps: 9, fp16: true, max_grad_norm: null")
    assert (recipe.loss_scale, recipe.hold_schedules) == (jaxoptim.LossScale(), True)
    assert (recipe.max_norm, recipe.loop.compute_dtype) == (None, "float16")
    recipe = read(f"{AXOLOTL}, max_steps: 9, bf16: auto, fp16: true")
    assert (recipe.loss_scale, recipe.loop.compute_dtype) == (None, "bfloat16")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optim: paged_adamw_8bit", "paged_adamw_8bit .* the state is float32 here"),
        (f"{AXOLOTL}, optimizer: adamw_torch_4bit", "float32 here"),
        (f"{AXOLOTL}, num_train_epochs: 2", "num_train_epochs is not used"),
        ("deepspeed: ds.json", "deepspeed is not applied"),
        ("finetuning_type: lora", "trains every parameter"),
        ("loraplus_lr_ratio: 16", "the same rate"),
        ("label_smoothing_factor: 0.1", "smooth the labels"),
        ("freeze_vision_tower: true", "freeze_vision_tower is not applied"),
        ("optim: sgd, optim_args: weight_decay=0.1", "weight_decay is not used"),
        ("gradient_accumulation_steps: 4", "flush=True"),
    ],
)
def test_what_is_not_applied_gets_a_warning(text, message):
    with pytest.warns(UnusedKeyWarning, match=message):
        read(f"warmup_ratio: 0.1, {text}", steps_per_epoch=10)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_steps: -1", "num_train_epochs depends on steps_per_epoch"),
        ("optim: galore_adamw", "optim is 'galore_adamw', which jaxoptim does not have"),
        ("use_badam: true", "use_badam replaces the optimizer"),
        (f"{AXOLOTL}, lr_scheduler: rex", "^lr_scheduler is 'rex'"),
        ("base_model: a/b", "learning_rate is missing"),
        ("loss_type: sigmoid", "TRL's trainers has its own default"),
        ("lr_scheduler_type: cosin", "Did you mean 'cosine'"),
        ("lr_scheduler_kwargs: {power: 2}", "lr_scheduler_kwargs: linear has no argument 'power'"),
        ("weight_decya: 0.1", "Did you mean 'weight_decay'"),
        ("adam_beta2: 1", "adam_beta2 should be less than 1"),
        ("optim: sgd, optim_args: momentum", "key=value"),
    ],
)
def test_bad_configs(text, message):
    with pytest.raises(ConfigError, match=message):
        read(f"warmup_ratio: 0.1, max_steps: 9, {text}")


def test_reading_an_archive_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    arguments = argparse.Namespace(max_steps=9, adam_beta1=0.5, extra=Payload())
    torch.save(arguments, path := tmp_path / "training_args.bin")
    assert jaxoptim.read_config(path).groups[0].arguments["betas"] == (0.5, 0.999)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "content", [pickle.dumps({"a": 1}), b"\x80\x02Nr\xff\xff\xff\x7f.", b"\x80"]
)
def test_another_archive_is_refused(content, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "run.pt", "w") as archive:
        archive.writestr("run/data.pkl", content)
    with pytest.raises(ConfigError, match=r"run\.pt: This is a binary file, but not a saved"):
        jaxoptim.read_config(path)
