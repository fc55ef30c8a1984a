"""Folders that the Trainer wrote for real model families, whose config.json gives the names."""

import importlib.util
import json

import pytest
import torch

import bridges
from jaxoptim import MigrationError
from tests.bridges.torch_runs import assert_continues, noted

pytestmark = pytest.mark.slow


@pytest.fixture
def transformers():
    return importlib.import_module("transformers")


def tiny(transformers, family):
    sizes = dict(hidden_size=8, num_hidden_layers=2, num_attention_heads=2, intermediate_size=16)
    text = {"input_ids": torch.randint(20, (6,))}
    torch.manual_seed(0)
    if family == "gpt2":
        config = transformers.GPT2Config(
            n_embd=8, n_layer=2, n_head=2, vocab_size=20, n_positions=6
        )
        return transformers.GPT2LMHeadModel(config), text | {"labels": text["input_ids"]}
    if family == "llama":
        config = transformers.LlamaConfig(vocab_size=20, **sizes)
        return transformers.LlamaForCausalLM(config), text | {"labels": text["input_ids"]}
    if family == "bert":
        config = transformers.BertConfig(vocab_size=20, max_position_embeddings=6, **sizes)
        return transformers.BertForSequenceClassification(config), text | {"labels": 1}
    config = transformers.ViTConfig(image_size=4, patch_size=2, **sizes)
    return transformers.ViTForImageClassification(config), {
        "pixel_values": torch.randn(3, 4, 4),
        "labels": 1,
    }


def fit(transformers, folder, model, example, **arguments):
    """The folder of step 5 of 20, and the live objects at that step."""

    class Stop(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            control.should_training_stop = True

    arguments = dict(learning_rate=0.01, weight_decay=0.1, warmup_steps=3) | arguments
    fixed = dict(max_steps=20, save_steps=5, use_cpu=True, report_to=[], disable_tqdm=True)
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, **fixed, **arguments
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=[example] * 40, callbacks=[Stop])
    trainer.train()
    return folder / "checkpoint-5", model, trainer.optimizer.optimizer, trainer.lr_scheduler


@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        ("gpt2", dict(gradient_accumulation_steps=2, max_grad_norm=0.5)),
        ("bert", dict(lr_scheduler_type="cosine", warmup_steps=0.33)),
        (
            "llama",
            dict(
                lr_scheduler_type="polynomial", lr_scheduler_kwargs={"power": 2}, optim="adafactor"
            ),
        ),
        ("vit", dict(lr_scheduler_type="constant", max_grad_norm=0.0)),
    ],
)
def test_a_trainers_folder_needs_no_arguments(transformers, tmp_path, family, arguments):
    folder, *live = fit(transformers, tmp_path, *tiny(transformers, family), **arguments)
    run = bridges.load(folder)
    assert noted(run, "inferred from config.json"), run.notes
    assert noted(run, "gives the saved rate")
    calls, max_norm = (
        arguments.get("gradient_accumulation_steps", 1),
        arguments.get("max_grad_norm", 1.0),
    )
    assert (run.step, run.recipe.max_norm) == (5, max_norm or None)
    assert_continues(run, *live, steps=2, calls=calls, max_norm=max_norm)


def test_settings_missing_from_a_trainer_folder_are_asked_for(transformers, tmp_path, monkeypatch):
    model, example = tiny(transformers, "bert")
    model.bert.encoder.layer[0].requires_grad_(False)
    folder, *live = fit(transformers, tmp_path, model, example)
    with pytest.raises(MigrationError, match="series of checkpoints: 'checkpoint-5'"):
        bridges.load(tmp_path)
    with pytest.raises(MigrationError, match=r"ambiguous.*layer\.[01].*model="):
        bridges.load(folder)
    with monkeypatch.context() as without_transformers:
        without_transformers.setattr(importlib.util, "find_spec", lambda name: None)
        with pytest.raises(MigrationError, match="order of this file's keys"):
            bridges.load(folder)
    assert_continues(bridges.load(folder, model=model), *live, steps=1, max_norm=1.0)

    state = json.loads((folder / "trainer_state.json").read_text())
    (folder / "trainer_state.json").write_text(json.dumps(state | {"max_steps": 30}))
    with pytest.raises(MigrationError, match=r"Trainer's arguments gives .* saved rate"):
        bridges.load(folder, model=model)


def test_code_that_a_config_names_is_not_run(transformers, tmp_path):
    folder, *_ = fit(transformers, tmp_path, *tiny(transformers, "gpt2"))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text())
    config |= {
        "architectures": ["Own"],
        "auto_map": {"AutoModel": "own.Own", "AutoConfig": "own.C"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(MigrationError, match="model="):
        bridges.load(folder)
    assert not (tmp_path / "ran").exists()
