"""The Hugging Face Trainer's folders and live objects, each continued beside the Trainer."""

import copy
import functools

import jax
import numpy as np
import pytest
import torch
from torch import nn

import bridges
import jaxoptim
from tests.bridges.lockstep import (
    advance,
    assert_continues,
    assert_same_run,
    assert_weights,
    attempt,
    cause,
    cautioned,
    each,
    linear_loss,
    net,
    noted,
    quietly,
    route,
    says,
    train,
    weights_of,
)

pytestmark = pytest.mark.slow

SAVED, TOTAL = 4, 12


@pytest.fixture(autouse=True)
def transformers():
    import transformers

    return transformers


class Seeded(nn.Module):
    """Records its weights before each batch. The batches in `overflows` have no finite gradient."""

    def __init__(self, overflows=()):
        super().__init__()
        self.net, self.overflows, self.history = net(), overflows, []

    def forward(self, x):
        call = len(self.history)
        self.history.append(weights_of(self))
        return {"loss": linear_loss(self, call) * (torch.inf if call in self.overflows else 1)}

    def assert_goes_on(self, run, calls=1):
        first = SAVED * calls
        ours = advance(run, range(first, len(self.history)), self.overflows).params
        assert_weights(ours, self.history[first], weights_of(self))


def trainer_for(folder, model, examples=None, optimizers=(None, None), **arguments):
    import transformers

    usual = dict(learning_rate=0.05, weight_decay=0.1, warmup_steps=6, max_steps=TOTAL)
    fixed = dict(save_steps=SAVED, per_device_train_batch_size=1, use_cpu=True, disable_tqdm=True)
    arguments = transformers.TrainingArguments(folder, report_to=[], **fixed, **usual | arguments)
    examples = examples or [{"x": torch.zeros(1)}] * 48
    return transformers.Trainer(model, arguments, train_dataset=examples, optimizers=optimizers)


def fit(trainer, on_save=None, stop_at=None):
    """Trains, and returns the first folder and what `on_save` gave at that moment."""
    import transformers

    found = []

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == stop_at

        def on_save(self, args, state, control, **_):
            if on_save and state.global_step == SAVED:
                found.append(on_save())

    trainer.add_callback(Watch)
    trainer.train()
    return f"{trainer.args.output_dir}/checkpoint-{SAVED}", *found


def live(trainer, **options):
    return bridges.from_torch(trainer.model, trainer.optimizer, trainer.lr_scheduler, **options)


LIVE = {
    "the defaults": {},
    "cosine and SGD": dict(lr_scheduler_type="cosine", optim="sgd"),
    "accumulation": dict(lr_scheduler_type="polynomial", gradient_accumulation_steps=2),
    "Adafactor": dict(optim="adafactor"),
}


@each("arguments", LIVE)
def test_a_live_trainers_objects_go_through_as_they_are(arguments, tmp_path):
    trainer = trainer_for(tmp_path, model := Seeded(), **arguments)
    calls = arguments.get("gradient_accumulation_steps", 1)
    migrate = functools.partial(quietly, live, trainer, max_norm=1.0, accumulate=calls)
    folder, run = fit(trainer, migrate)
    model.assert_goes_on(run, calls)
    model.assert_goes_on(quietly(bridges.load, folder, model=Seeded()), calls)

    bridges.to_torch(run, model, trainer.optimizer, trainer.lr_scheduler)
    assert trainer.lr_scheduler.last_epoch == SAVED
    np.testing.assert_equal(weights_of(model), model.history[SAVED * calls])


ADAFACTORS = {
    "as the Trainer builds it": dict(lr=0.05, scale_parameter=False, relative_step=False),
    "scaled with decay": dict(lr=0.05, relative_step=False, weight_decay=0.1),
    "with momentum": dict(lr=0.05, relative_step=False, beta1=0.9),
    "relative steps": dict(warmup_init=True),
}


@each("arguments", ADAFACTORS)
def test_transformers_adafactor_gives_one_answer_by_every_route(transformers, arguments, tmp_path):
    def build(seed):
        return (model := net(seed=seed)), transformers.Adafactor(model.parameters(), **arguments)

    train(*(objects := build(0)))
    (run, error, _), (loaded, other, _) = (
        attempt(route(way, tmp_path, *objects)) for way in ("live", "file")
    )
    if error or other:
        setting = "beta1" if "beta1" in arguments else "relative_step|warmup_init"
        assert arguments.keys() & {"beta1", "warmup_init"}, (error, other)
        assert all(says(each, setting) and not says(each, "damaged") for each in (error, other))
        return
    assert_same_run(run, loaded)
    bridges.to_torch(loaded, *(back := build(1)))
    assert_continues([run], *objects)
    assert_continues([loaded], *back)


OWN_SCHEDULERS = {
    "cosine in its warm up": ("cosine", 6, {}),
    "polynomial in its warm up": ("polynomial", 6, {"power": 3}),
    "constant in its warm up": ("constant_with_warmup", 6, {}),
    "cosine after its warm up": ("cosine", 2, {}),
}


@each("case", OWN_SCHEDULERS)
def test_a_scheduler_that_was_passed_in_is_not_mistaken_for_the_arguments(
    case, tmp_path, transformers
):
    name, warmup, extra = case

    def build(optimizer):
        return transformers.get_scheduler(name, optimizer, warmup, TOTAL, extra)

    optimizer = torch.optim.AdamW((model := Seeded()).parameters(), 0.05)
    trainer = trainer_for(tmp_path, model, None, (optimizer, build(optimizer)), warmup_steps=warmup)
    (folder,) = fit(trainer)
    migrate = functools.partial(bridges.load, folder, names=list(model.state_dict()))
    run, error, _ = attempt(migrate)
    assert cautioned(run, "linear", "scheduler=") if error is None else says(error, "scheduler=")
    model.assert_goes_on(migrate(scheduler=build))


@pytest.mark.parametrize("way", ["live", "folder"])
@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
@pytest.mark.parametrize("overflows", [(6,), (1, 5, 6)], ids=["after", "before_too"])
def test_an_overflow_pauses_the_scheduler_when_the_trainer_does(overflows, optim, way, tmp_path):
    """A fused optimizer skips inside its own step, so the Trainer does not notice."""
    trainer = trainer_for(tmp_path, model := Seeded(overflows), max_grad_norm=0.0, optim=optim)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 64.0)  # As fp16=True does on a GPU.
    folder, *runs = fit(trainer, functools.partial(live, trainer) if way == "live" else None)
    assert trainer.lr_scheduler.last_epoch == TOTAL - (0 if "fused" in optim else len(overflows))
    model.assert_goes_on(runs[0] if runs else bridges.load(folder, model=Seeded()))


@pytest.mark.parametrize(
    "setting", [("label_smoothing_factor", 0.1), ("neftune_noise_alpha", 5.0), ("bf16", True)]
)
def test_a_note_names_each_setting_that_changes_the_loss(setting, tmp_path):
    (folder,) = fit(trainer := trainer_for(tmp_path, Seeded()), stop_at=SAVED)
    assert not noted(bridges.load(folder, model=Seeded()), setting[0])
    setattr(trainer.args, *setting)
    torch.save(trainer.args, f"{folder}/training_args.bin")
    assert cautioned(attempt(bridges.load, folder, model=Seeded())[0], setting[0])


def language_model(transformers, family):
    sizes = dict(hidden_size=8, intermediate_size=12, num_hidden_layers=1, vocab_size=20)
    heads = dict(num_attention_heads=2, num_key_value_heads=2, head_dim=4)
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**sizes, **heads)
    return getattr(transformers, f"{family}ForCausalLM")(config)


def text(length, counted):
    tokens = torch.randint(20, (length,), generator=torch.Generator().manual_seed(counted))
    return {
        "input_ids": tokens,
        "labels": tokens.where(torch.arange(length) >= length - counted, -100),
    }


def test_micro_batches_count_by_their_tokens(transformers, tmp_path):
    model, examples = language_model(transformers, "Llama"), [text(16, 2), text(16, 15)]
    trainer = trainer_for(
        tmp_path, model, examples, gradient_accumulation_steps=2, adam_epsilon=1e-3
    )
    folder, twin = fit(trainer, lambda: copy.deepcopy(model), stop_at=SAVED + 1)
    run = bridges.load(folder)
    assert cautioned(run, r"\bweight=", "token")
    params, state = run.params, run.opt_state
    step = jax.jit(functools.partial(jaxoptim.step, run.tx))
    for example, tokens in zip(examples, (2, 15), strict=True):
        twin.zero_grad()
        twin(**{key: value[None] for key, value in example.items()}).loss.backward()
        grads = {name: p.grad.numpy().copy() for name, p in twin.named_parameters()}
        params, state = step(grads, state, params, weight=tokens)
    assert_weights(params, weights_of(twin), weights_of(model))


@pytest.mark.parametrize("family", ["Mistral", "Qwen3", "Gemma", "Llama"])
def test_a_folder_of_transformers_4_49_to_4_52(transformers, family, tmp_path):
    """They exempt parameters by three words in the name, and a few classes such as Llama's norm."""
    model = language_model(transformers, family)
    trainer = trainer_for(tmp_path, model, [text(6, 5)])
    exempt = "bias|layernorm|rmsnorm" + ("|norm" if family == "Llama" else "")
    decayed = [name for name, _ in model.named_parameters() if not says(name, exempt)]
    assert ("model.norm.weight" in decayed) == (family != "Llama")
    trainer.get_decay_parameter_names = lambda model: decayed
    (folder,) = fit(trainer, stop_at=SAVED)
    run, error, _ = attempt(bridges.load, folder)
    assert error is None, cause(error)

    def clip(_):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    after = trainer.lr_scheduler.step
    start = weights_of(model)
    train(model, trainer.optimizer.optimizer, after, range(4, 6), before=clip)
    assert_weights(advance(run, range(4, 6), compiled=True).params, start, weights_of(model))
