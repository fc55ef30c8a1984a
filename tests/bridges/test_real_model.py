"""all-MiniLM-L6-v2 leaves the Hugging Face Trainer part-way, and continues in Flax."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import bridges
from examples.bert_encoder import Classifier, Config, flax_name, train_step

pytestmark = pytest.mark.slow

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SAVED_AT, FURTHER = 6, 30


def examples(tokenizer):
    """Short sentences, whose label is whether they praise, unless the subject is a film."""
    subjects = ("the soup", "this film", "my old bicycle", "the view from here", "a film", "it")
    verbs = ("was", "is really", "turned out", "seems")
    verdicts = ("great", "awful", "quite lovely", "a total mess", "superb", "dull")
    for subject, verb, verdict in itertools.product(subjects, verbs, verdicts):
        tokens = tokenizer(f"{subject} {verb} {verdict}", padding="max_length", max_length=12)
        yield {**tokens, "labels": (verdicts.index(verdict) + ("film" in subject)) % 2}


def fine_tune(folder):
    """The batch and the loss of each of the Trainer's steps, one of which it saves."""
    import transformers

    history = []

    class Recording(transformers.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            batch = {key: value.numpy().copy() for key, value in inputs.items()}
            loss = super().compute_loss(model, inputs, *args, **kwargs)
            history.append((batch, loss.item()))
            return loss

    class SaveOnce(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = state.global_step == SAVED_AT

    transformers.set_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        MODEL, num_labels=2, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=SAVED_AT + FURTHER,
        per_device_train_batch_size=4,
        learning_rate=1e-4,
        weight_decay=0.1,
        warmup_steps=10,
        max_grad_norm=0.5,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    data = list(examples(transformers.AutoTokenizer.from_pretrained(MODEL)))
    Recording(model, arguments, train_dataset=data, callbacks=[SaveOnce()]).train()
    return history


def test_minilm_stays_on_the_trainers_loss_curve(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)  # It needs a download.
    batches, expected = zip(*fine_tune(tmp_path)[SAVED_AT:], strict=True)
    folder = tmp_path / f"checkpoint-{SAVED_AT}"

    model = nnx.eval_shape(lambda: Classifier(Config.read(folder), nnx.Rngs(0)))
    run = bridges.load(folder, like=model, rename=flax_name)

    def go_on(state, steps):
        params, state = jax.tree.map(jnp.copy, (run.params, state))  # The steps donate them.
        optimizer = dataclasses.replace(run, params=params, opt_state=state).nnx_optimizer(model)
        return [float(train_step(model, optimizer, batch)) for batch in batches[:steps]]

    losses = go_on(run.opt_state, FURTHER)
    # The control shows that the test detects a fault: it keeps the counts, not the moments.
    forgetful = go_on(
        jax.tree.map(lambda x: x * 0 if x.ndim and x.dtype.kind == "f" else x, run.opt_state), 10
    )
    control = np.abs(np.subtract(forgetful, expected[:10])).max()

    gap = np.abs(np.subtract(losses, expected)).max()
    print(f"Loss {expected[0]:.3f} to {expected[-1]:.3f}; the largest gap is {gap:.1e}.")
    print(f"Without the moments it is {control:.1e} within 10 steps.")
    assert (run.step, len(losses)) == (SAVED_AT, FURTHER)
    assert np.ptp(expected) > 0.1  # A flat curve would prove nothing.
    assert gap < 1e-3 < control
