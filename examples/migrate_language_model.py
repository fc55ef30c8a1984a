"""Moves a language model from the Hugging Face Trainer to JAX during training, in two ways.

    JAX_NUM_CPU_DEVICES=2 python -m examples.migrate_language_model [model's name or folder]

The Trainer fine-tunes SmolLM2 with gradient accumulation and masked labels, and saves once. The run
then continues from that folder, in stacked Flax layers and with `bridges.as_jax`, on a mesh of all
devices. The script prints both losses next to the Trainer's own.
"""

import functools
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import torch
import transformers
from flax import nnx

import bridges
import jaxoptim
from examples.llama import IGNORED, JOIN, Llama, next_token_loss

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAVED_AT, FURTHER, ACCUMULATE, LENGTH = 4, 20, 2, 16
WORDS = ("river", "stone", "cloud", "apple", "night", "glass", "horse", "bread", "green", "music")


def examples(tokenizer, count):
    """Lists of words to reverse. Only the answers have labels, and their lengths differ."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        words = rng.choice(WORDS, rng.integers(2, 6), replace=False)
        prompt = tokenizer.encode(f"Reverse: {' '.join(words)}\n")
        answer = [*tokenizer.encode(" ".join(words[::-1])), tokenizer.eos_token_id]
        padding = LENGTH - len(prompt) - len(answer)
        yield {
            "input_ids": prompt + answer + [tokenizer.eos_token_id] * padding,
            "attention_mask": [1] * (LENGTH - padding) + [0] * padding,
            "labels": [IGNORED] * len(prompt) + answer + [IGNORED] * padding,
        }


def fine_tune(name, folder):
    """Returns the checkpoint, the micro-batches after it, and the loss of every update."""
    batches, size = [], max(2, jax.device_count())

    def collate(rows):
        batches.append({key: np.array([row[key] for row in rows]) for key in rows[0]})
        return as_tensors(batches[-1])

    class SaveOnce(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = state.global_step == SAVED_AT

    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=ACCUMULATE,
        learning_rate=5e-5,
        lr_scheduler_type="cosine",
        warmup_steps=6,
        weight_decay=0.1,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    data = list(examples(tokenizer, (SAVED_AT + FURTHER) * ACCUMULATE * size))
    trainer = transformers.Trainer(
        torch_model(name), arguments, collate, data, callbacks=[SaveOnce]
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    losses = np.array([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
    return Path(folder, f"checkpoint-{SAVED_AT}"), batches[SAVED_AT * ACCUMULATE :], losses


def torch_model(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def as_tensors(batch):
    return {key: torch.from_numpy(value) for key, value in batch.items()}


def train(run, loss_of, batches):
    """Returns the loss of each update. The batch, weights and moments are sharded over a mesh."""
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))

    def sharding(leaf):
        is_split = leaf.ndim > 1 and leaf.shape[-1] % mesh.size == 0
        spec = jax.P(*[None] * (leaf.ndim - 1), "data") if is_split else jax.P()
        return jax.NamedSharding(mesh, spec)

    shardings = jax.tree.map(sharding, (run.params, run.opt_state))

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=(shardings, None))
    def step(carry, batch, tokens):
        params, state = carry
        loss, grads = jax.value_and_grad(loss_of)(params, batch)
        # The Trainer averages over all the tokens of an update, so each micro-batch has a weight.
        return jaxoptim.step(run.tx, grads, state, params, weight=tokens), loss

    carry, losses = jax.device_put((run.params, run.opt_state), shardings), []
    tokens = np.array([(batch["labels"] != IGNORED).sum() for batch in batches])
    for batch, count in zip(batches, tokens, strict=True):
        carry, loss = step(
            carry, jax.device_put(batch, jax.NamedSharding(mesh, jax.P("data"))), count
        )
        losses.append(float(loss))
    windows = np.reshape([losses, tokens], (2, -1, ACCUMULATE))
    return np.average(windows[0], axis=1, weights=windows[1])


def in_flax(checkpoint, batches):
    # The migration is these three lines.
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    model = nnx.eval_shape(lambda: Llama(config, nnx.Rngs(0)))
    run = bridges.load(checkpoint, like=model, join=JOIN)

    report = bridges.check_model(
        torch_model(checkpoint),
        model,
        lambda model: model(**as_tensors(batches[0])).loss,
        lambda model: next_token_loss(model, batches[0]),
        run=run,
    )
    print(report)
    graph = nnx.graphdef(model)
    return train(
        run, lambda params, batch: next_token_loss(nnx.merge(graph, params), batch), batches
    )


def through_as_jax(checkpoint, batches):
    # Here, the migration is these two lines.
    run = bridges.load(checkpoint)
    apply = bridges.as_jax(torch_model(checkpoint))
    return train(run, lambda params, batch: apply(params, **batch).loss, batches)


def main(name=MODEL):
    jax.config.update("jax_default_matmul_precision", "highest")  # A TPU's default is bfloat16.
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        checkpoint, batches, losses = fine_tune(name, folder)
        curves = {way.__name__: way(checkpoint, batches) for way in (in_flax, through_as_jax)}
    print(f"{'update':>6} {'Trainer':>15}", *(f"{way:>15}" for way in curves))
    for update, row in enumerate(
        zip(losses[SAVED_AT:], *curves.values(), strict=True), SAVED_AT + 1
    ):
        print(f"{update:6}", *(f"{loss:15.6f}" for loss in row))
    for way, curve in curves.items():
        print(f"Largest gap {way}: {np.abs(curve - losses[SAVED_AT:]).max():.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
