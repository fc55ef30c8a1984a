"""A tiny Llama under the Hugging Face Trainer, and a way to continue from a run beside it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

SAVED, STEPS = 4, 9
TOKENS = torch.randint(64, (2, 6), generator=torch.Generator().manual_seed(0))


def llama(**settings):
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(num_attention_heads=2, **sizes | settings)
    return transformers.LlamaForCausalLM(config)


def trainer(model, folder, **settings):
    """Each batch is a copy of the same row, so the order of the data does not matter."""
    import transformers

    arguments = {"max_steps": STEPS, "save_steps": SAVED, "learning_rate": 0.01, "warmup_steps": 2}
    arguments |= {"weight_decay": 0.1, "per_device_train_batch_size": 2, "use_cpu": True}
    arguments |= {"report_to": [], "disable_tqdm": True, "max_grad_norm": 0.5, **settings}
    data = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}] * 40
    arguments = transformers.TrainingArguments(str(folder), **arguments)
    return transformers.Trainer(model, arguments, train_dataset=data)


def llama_loss(model, step):
    return model(TOKENS[:1], labels=TOKENS[:1]).loss


def go_on(run, model, loss=llama_loss, name=lambda name: name):
    """The run after the remaining updates, whose gradients the torch model gives."""
    params, state, update = run.params, run.opt_state, jax.jit(run.tx.update)
    live = {name(n): p for n, p in model.named_parameters() if name(n) in params}
    assert live.keys() == params.keys()
    for step in range(run.updates, STEPS):
        for key, param in live.items():
            param.data.copy_(torch.tensor(np.asarray(params[key], "float32")))
        model.zero_grad()
        loss(model, step).backward()
        grads = {
            key: jnp.asarray(
                0 * params[key] if p.grad is None else p.grad.float(), params[key].dtype
            )
            for key, p in live.items()
        }
        updates, state = update(grads, state, params)
        params = optax.apply_updates(params, updates)
    return dataclasses.replace(run, params=params, opt_state=state)


def assert_arrives(start, end, final, bound=1e-3):
    """Each weight ends where torch's did, within `bound` of how far that moved."""
    assert final
    for name, tensor in final.items():
        theirs = tensor.detach().float().numpy()
        moved = np.abs(theirs - np.asarray(start[name], "float32")).max()
        assert np.abs(theirs - np.asarray(end[name], "float32")).max() <= bound * moved, name
