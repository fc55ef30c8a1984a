"""Torch runs to save, and the check that a loaded one continues as torch does."""

import numpy as np
import torch
from torch import nn

import jaxoptim


class Net(nn.Module):
    """Two square layers, a norm with buffers, and a tied head."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(6, 4)
        self.b = nn.Linear(4, 4)
        self.a = nn.Linear(4, 4, bias=False)
        self.norm = nn.BatchNorm1d(3)
        self.head = nn.Linear(4, 6, bias=False)
        self.head.weight = self.embed.weight


def small(seed=0):
    torch.manual_seed(seed)
    return nn.Linear(3, 2)


def gradients(model, step):
    rng = np.random.default_rng(step)
    shapes = {name: param.shape for name, param in model.named_parameters()}
    return {name: rng.standard_normal(shape).astype(np.float32) for name, shape in shapes.items()}


def train(model, optimizers, schedulers=(), steps=range(5), max_norm=None, every=1):
    """Steps torch on seeded gradients."""
    for step in steps:
        for name, grad in gradients(model, step).items():
            if (param := model.get_parameter(name)).requires_grad:
                param.grad = torch.tensor(grad, dtype=param.dtype)
        if max_norm:
            nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        for optimizer in as_list(optimizers):
            optimizer.step()
        for scheduler in as_list(schedulers) if (step + 1) % every == 0 else ():
            scheduler.step()


def as_list(objects):
    return list(objects) if isinstance(objects, list | tuple) else [objects]


def save(path, model, optimizer, scheduler=None, **more):
    content = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), **more}
    torch.save(content | ({"scheduler": scheduler.state_dict()} if scheduler else {}), path)
    return path


def assert_continues(run, model, optimizers, schedulers=(), steps=4, calls=1, scale=1, **loop):
    """Continues in torch and in JAX. They may differ by 1e-4 of the distance moved."""
    start = {name: param.detach().clone() for name, param in model.named_parameters()}
    params, state, span = run.params, run.opt_state, range(run.step, run.step + steps)
    assert set(params) == set(start)
    for step in span:
        grads = {n: (scale * g).astype(params[n].dtype) for n, g in gradients(model, step).items()}
        for _ in range(calls):
            params, state = jaxoptim.step(run.tx, grads, state, params)
    train(model, optimizers, schedulers, span, **loop)
    ends = {name: param.detach() for name, param in model.named_parameters()}
    moved = max((ends[name] - start[name]).abs().max().item() for name in start)
    assert moved > 0
    for name, end in ends.items():
        np.testing.assert_allclose(params[name], end, rtol=0, atol=1e-4 * moved, err_msg=name)


def noted(run, words):
    return any(words in note for note in run.notes)
