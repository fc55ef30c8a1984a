"""Small torch runs, and the checks that a migrated run is the same run.

Both sides get the same seeded gradients, so any difference comes from the optimizer.
"""

import contextlib
import dataclasses
import functools
import re
import warnings
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

import bridges
import jaxoptim


def net(bias=True, seed=0):
    """No two parameters have the same shape, so a file without names is not ambiguous."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4, bias), nn.Tanh(), nn.Linear(4, 2, bias))


def two_groups(model, **second):
    return [
        {"params": list(model[0].parameters())},
        {"params": list(model[2].parameters())} | second,
    ]


def plain(name):
    """The name without the levels that torch's wrappers add."""
    return re.sub(r"(_checkpoint_wrapped_module|_orig_mod|^module)\.", "", name)


def gradient(name, shape, call):
    rng = np.random.default_rng([zlib.crc32(plain(name).encode()), call])
    return rng.standard_normal(tuple(shape)).astype(np.float32)


def set_gradients(model, call, sparse=False):
    for name, p in model.named_parameters():
        if p.requires_grad:
            grad = torch.from_numpy(gradient(name, p.shape, call)).to(p.dtype)
            p.grad = grad.to_sparse(1) if sparse else grad


def linear_loss(model, call):
    """A loss whose gradients are the seeded ones, for a framework's own loop."""
    parts = ((p, gradient(name, p.shape, call)) for name, p in model.named_parameters())
    return sum((p * torch.from_numpy(grad)).sum() for p, grad in parts)


def train(model, optimizer, after=None, steps=range(4), before=None):
    """Steps torch. `before` gets the number of the update, and `after` gets nothing."""
    for step in steps:
        set_gradients(model, step, sparse=isinstance(optimizer, torch.optim.SparseAdam))
        if before:
            before(step)
        if isinstance(optimizer, torch.optim.LBFGS):
            optimizer.step(lambda step=step: torch.tensor(1 / (1 + step)))
        else:
            optimizer.step()
        if after:
            after()


def save(path, **parts):
    """Saves each part's state dict, or the part itself if it has none."""
    torch.save(
        {k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in parts.items()}, path
    )
    return path


def weights_of(model):
    return {plain(name): p.detach().clone().numpy() for name, p in model.named_parameters()}


def advance(run, calls, overflows=(), compiled=False):
    """The run after these calls. For so few steps, it is quicker not to compile."""
    params, state = run.params, run.opt_state
    step = jax.jit(functools.partial(jaxoptim.step, run.tx))
    for call in calls:
        factor = np.inf if call in overflows else 1.0
        if run.recipe.loss_scale is not None:
            factor = jaxoptim.scale_loss(np.float32(factor), state)
        grads = {name: factor * gradient(name, p.shape, call) for name, p in params.items()}
        with jax.disable_jit(not compiled):
            params, state = step(jax.tree.map(jnp.asarray, grads), state, params)
    return dataclasses.replace(run, params=params, opt_state=state, step=run.step + len(calls))


def assert_weights(params, start, end):
    """Compares weights, within 1e-4 of the distance that torch moved plus float32's rounding."""
    assert set(params) == set(end)
    moved = max(np.abs(end[name] - start[name]).max() for name in end)
    assert moved > 0
    for name in end:
        np.testing.assert_allclose(params[name], end[name], 3e-7, 1e-4 * moved, err_msg=name)


def assert_continues(runs, model, optimizer, after=None, steps=range(4, 10), before=None):
    """Continues in torch for `steps`, and checks that each run reaches the same weights."""
    start = weights_of(model)
    train(model, optimizer, after, steps, before)
    for run in runs:
        assert_weights(advance(run, steps).params, start, weights_of(model))


def torch_rates(optimizer, after, count):
    """Each group's rate for the next `count` updates. Only the scheduler moves."""
    rates = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch would warn that the optimizer does not step.
        for _ in range(count):
            rates.append([float(group["lr"]) for group in optimizer.param_groups])
            after()
    return np.array(rates).T


def assert_rates(run, rates, first, names=("0.weight", "2.weight"), calls=1):
    """The groups of these parameters have `rates` from the update `first` on."""
    for name, expected in zip(names, rates, strict=False):
        ours = run.recipe.rate(name, calls * np.arange(first, first + len(expected)))
        ours = np.broadcast_to(ours, expected.shape)
        np.testing.assert_allclose(ours, expected, 1e-5, 1e-6 * expected.max(), err_msg=name)


def assert_same_run(one, other):
    """Weights, state and set-up are equal to the bit. The notes may differ."""
    assert one.step == other.step
    assert one.recipe == other.recipe
    for part in ("params", "buffers", "opt_state"):
        ours, theirs = (jax.tree_util.tree_leaves_with_path(getattr(r, part)) for r in (one, other))
        assert [path for path, _ in ours] == [path for path, _ in theirs]
        for (path, a), (_, b) in zip(ours, theirs, strict=True):
            np.testing.assert_array_equal(a, b, err_msg=f"{part}{path}", strict=True)


def class_of(run):
    """The optimizer of the run's trained groups, such as "torch.Adam"."""
    (only,) = {f"{g.source}.{g.optimizer}" for g in run.recipe.groups if g.optimizer}
    return only


def cause(error):
    """An error's message without the temporary folder, whose name quotes the test's."""
    return re.sub(r"\S*pytest-\d+/(popen-gw\d+/)?[^/\s]+", "", str(error))


def says(text, *words):
    """Whether each of these regular expressions is in `text`, in any letter case."""
    return all(re.search(word, cause(text), re.I | re.S) for word in words)


def noted(run, *words):
    return any(says(note, *words) for note in run.notes)


def cautioned(run, *words):
    """Whether a note with these words is marked as a warning, and all warnings come first."""
    marked = [note for note in run.notes if note.startswith("Warning: ")]
    assert list(run.notes[: len(marked)]) == marked
    return any(says(note, *words) for note in marked)


@contextlib.contextmanager
def refused(*words):
    """Expects a `MigrationError` that has these words, and does not call the file damaged."""
    with pytest.raises(jaxoptim.MigrationError) as caught:
        yield caught
    assert says(caught.value, *words), cause(caught.value)
    assert not says(caught.value, "damaged|different runs"), cause(caught.value)


def attempt(migrate, *args, **kwargs):
    """(run, None) or (None, error), and the texts of the `MigrationWarning`s."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", jaxoptim.MigrationWarning)
        try:
            run, error = migrate(*args, **kwargs), None
        except jaxoptim.MigrationError as refusal:
            run, error = None, refusal
    return run, error, [str(w.message) for w in caught if w.category is jaxoptim.MigrationWarning]


def assert_loud(migrate, *words):
    """A `MigrationError` or a `MigrationWarning` has these words. Returns the run, if any."""
    run, error, warned = attempt(migrate)
    assert any(says(message, *words) for message in [error or "", *warned]), (error, warned)
    assert not says(error, "damaged|different runs"), cause(error)
    assert run is None or cautioned(run, *words)
    return run


def with_remedies(migrate, **known):
    """Returns the run. After each error, retries with the first of `known` that it asks for."""
    given = {}
    while True:
        run, error, _ = attempt(migrate, **given)
        if error is None:
            return run
        assert not says(error, "damaged|different runs"), cause(error)
        asked = [a for a in re.findall(r"(\w+)=", cause(error)) if a in known and a not in given]
        assert asked, f"No way out after {given}: {cause(error)}"
        given[asked[0]] = known[asked[0]]


def quietly(migrate, *args, **kwargs):
    """Returns the run, and checks that there is no `MigrationWarning`."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", jaxoptim.MigrationWarning)
        return migrate(*args, **kwargs)


def route(name, folder, model, optimizer, scheduler=None):
    """`from_torch` on the objects as they will be, or `load` on their file as they are now."""
    if name == "live":
        return functools.partial(bridges.from_torch, model, optimizer, scheduler)
    parts = dict(model=model, optimizer=optimizer) | ({"scheduler": scheduler} if scheduler else {})
    return functools.partial(bridges.load, save(folder / "run.pt", **parts))


each_route = pytest.mark.parametrize("way", ["live", "file"])


def each(name, cases):
    """Runs a test on each value of a dict, under its key."""
    return pytest.mark.parametrize(name, cases.values(), ids=[k.replace(" ", "_") for k in cases])
