"""`learn` against a torch loop in Emmental's order, and against itself across a restart."""

import itertools

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import jaxoptim
from jaxoptim import ConfigError, Group, MigrationError, Recipe, TreeError, learn
from jaxoptim.training.losses import RunningLosses
from tests.training.runs import assert_same, assert_same_run
from tests.training.towers import WEIGHTS, Towers, loss_fn, make_batches

NAMES = ("trunk", "a", "b")


def in_torch(model, batches, every, log_every):
    """Emmental's loop, with AdamW, summed windows, clipping and a plateau on the running loss."""
    params = {
        name: torch.tensor(np.array(getattr(model, name)[...])).requires_grad_() for name in NAMES
    }
    optimizer = torch.optim.AdamW(params.values(), lr=0.05, weight_decay=0.1)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.7, patience=1)
    seen, logs = [], []
    for index, batch in enumerate(batches, start=1):
        batch = {key: torch.from_numpy(value) for key, value in batch.items()}
        hidden = torch.relu(batch["x"] @ params["trunk"])
        errors = {t: (hidden @ params[t] - batch[t]) ** 2 for t in WEIGHTS if t in batch}
        errors = {t: x[batch.get(f"has {t}", slice(None))] for t, x in errors.items()}
        errors = {t: x for t, x in errors.items() if len(x)}
        sum(WEIGHTS[task] * x.mean() for task, x in errors.items()).backward()
        if index % every == 0 or index == len(batches):
            torch.nn.utils.clip_grad_norm_(params.values(), 2.0)
            optimizer.step()
            optimizer.zero_grad()
        seen += errors.values()
        plateau.step(running := torch.cat(seen).mean().item())
        if index % log_every == 0 or index == len(batches):
            seen, logs = [], [*logs, running]
    return params, optimizer, logs


def recipe(every, **settings):
    return Recipe(
        [Group("all", "AdamW", {"lr": 0.05, "weight_decay": 0.1})],
        max_norm=2.0,
        accumulation=jaxoptim.Accumulation(every, "sum") if every > 1 else None,
        plateau=jaxoptim.Plateau(factor=0.7, patience=1),
        **settings,
    )


@pytest.mark.parametrize(
    ("every", "masks"), [pytest.param(1, False, marks=pytest.mark.slow), (3, True)]
)
def test_it_trains_as_torch_does(x64, every, masks):
    batches, model = make_batches("a a a b ab a b b a a", masks, np.float64), Towers(dtype=float)
    params, optimizer, expected = in_torch(model, batches * 4, every, log_every=7)
    logs = {}
    run = learn(
        *(model, recipe(every), loss_fn, batches, WEIGHTS),
        **dict(epochs=4, metric="loss", callback=logs.__setitem__, log_every=7, progress=False),
    )
    assert list(logs) == [7, 14, 21, 28, 35, 40]
    np.testing.assert_allclose([log["loss"] for log in logs.values()], expected, rtol=1e-10)
    assert logs[40]["learning_rate/all"] < 0.04
    slots = jaxoptim.slots_by_name(run.opt_state)
    for name, param in params.items():
        np.testing.assert_allclose(getattr(model, name)[...], param.detach(), rtol=0, atol=1e-10)
        assert slots[name]["step"] == optimizer.state[param]["step"].item()
    assert slots["b"]["step"] < slots["trunk"]["step"]
    assert (run.step, run.recipe) == (40, recipe(every))


class InterruptionError(Exception):
    pass


def test_it_resumes_exactly_in_the_middle_of_a_window(tmp_path):
    data = make_batches("a b ab a b", masks=True)
    settings = recipe(4, loss_scale=jaxoptim.LossScale(2.0**16, growth_interval=2))

    def train(seed, stop=None, **keywords):
        logs = {}

        def shuffled(epoch):
            yield from (data[index] for index in np.random.default_rng(epoch).permutation(5))

        def callback(step, figures):
            if step == stop:
                raise InterruptionError
            logs[step] = figures

        run = learn(
            *(Towers(seed, dropout=0.2), settings, loss_fn, shuffled, WEIGHTS),
            **dict(epochs=5, compute_dtype=jnp.float16, metric="loss", progress=False),
            **dict(callback=callback, log_every=3, **keywords),
        )
        return run, logs

    whole, logs = train(0)
    assert logs[25]["skipped_steps"] > 0
    with pytest.raises(InterruptionError):
        train(0, stop=9, checkpoint=tmp_path, checkpoint_every=7)
    assert jaxoptim.restore(tmp_path).opt_state.inner.pending == 3
    with pytest.raises(MigrationError, match="resume=True"):
        train(1, checkpoint=tmp_path)
    resumed, later_logs = train(1, checkpoint=tmp_path, checkpoint_every=100, resume=True)
    assert_same_run(resumed, whole)
    np.testing.assert_equal(later_logs, {step: log for step, log in logs.items() if step > 7})
    again, no_logs = train(2, checkpoint=tmp_path, resume=True)
    assert_same_run(again, whole)
    assert not no_logs


def test_a_run_continues_from_its_step_and_is_not_donated():
    batches, tx, model = make_batches("ab ab ab"), optax.adam(0.1), Towers()
    clone = nnx.clone(model)
    first = learn(model, tx, loss_fn, batches, WEIGHTS, steps=4, progress=False)
    second = learn(Towers(1), first, loss_fn, batches, WEIGHTS, steps=8, progress=False)
    whole = learn(clone, tx, loss_fn, itertools.cycle(batches), WEIGHTS, steps=8, progress=False)
    assert_same_run(second, whole)
    assert_same(first.params, nnx.state(model, nnx.Param))


def test_a_function_gives_the_plateau_its_metric_after_each_epoch():
    tx, rates = jaxoptim.reduce_on_plateau(jaxoptim.sgd(0.01), factor=0.5, patience=0), []
    learn(
        *(Towers(), tx, loss_fn, make_batches("ab ab"), WEIGHTS),
        **dict(epochs=4, metric=lambda figures: [2, 1, 1, 1][figures["epoch"]], progress=False),
        callback=lambda step, figures: rates.append(figures["learning_rate"]),
    )
    assert rates == pytest.approx([0.01, 0.01, 0.01, 0.005])


def test_the_bar_shows_losses_without_reading_them_at_each_step(monkeypatch, capsys):
    reads, means = [], RunningLosses.means
    monkeypatch.setattr(RunningLosses, "means", lambda self: reads.append(1) or means(self))
    monkeypatch.setattr("jaxoptim.training.progress._SECONDS_BETWEEN_READS", 1e9)
    marked_up = lambda model, batch: {"[red]": loss_fn(model, batch)["a"]}  # noqa: E731
    learn(Towers(), optax.sgd(0.01), marked_up, make_batches("a a"), ["[red]"], epochs=20)
    assert len(reads) <= 2
    shown = capsys.readouterr().err
    assert "40/40" in shown
    assert "[red] " in shown


@pytest.mark.slow
def test_a_linen_module_trains_through_the_bridge():
    batches = make_batches("a")
    model = nnx.bridge.ToNNX(nn.Dense(1), rngs=nnx.Rngs(0)).lazy_init(batches[0]["x"])
    squared = lambda model, batch: {"a": (model(batch["x"])[:, 0] - batch["a"]) ** 2}  # noqa: E731
    tx = jaxoptim.lbfgs(memory_size=4)
    run = learn(model, tx, squared, batches, "a", epochs=2, progress=False)
    np.testing.assert_allclose(run.params["kernel"][...], 1, atol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(epochs=2, steps=3), "one of them"),
        (dict(epochs=-1), "epochs"),
        (dict(log_every=0), "log_every"),
        (dict(batches=[]), "no batches"),
        (dict(batches=iter([]), epochs=2), "used up after one"),
        (dict(batches=[{"task": "a"}]), r"'a' at \['task'\]"),
        (dict(tasks=["aa", "b"]), "unknown task 'a'. Did you mean 'aa'"),
        (dict(tasks={"a": float("nan")}), "tasks.* a"),
        (dict(loss_fn=lambda model, batch: 1.0), "returned a float"),
        (dict(loss_fn=lambda model, batch: {"a": (batch["a"], 8)}), "one bool for each"),
        (dict(compute_dtype=jnp.float16), "loss_scale='dynamic'"),
        (dict(compute_dtype="half-ish"), "compute_dtype"),
        (dict(metric="loss"), "reduce_on_plateau"),
        (dict(optimizer=recipe(1)), "metric='loss'"),
        (dict(optimizer="adam"), "optax transformation"),
        (dict(resume=True), "checkpoint="),
        (dict(model={}), "nnx.Module"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = dict(model=Towers(), optimizer=optax.sgd(0.1), loss_fn=loss_fn, tasks=WEIGHTS)
    with pytest.raises((ConfigError, TreeError), match=message):
        learn(**arguments | dict(batches=make_batches("a"), progress=False) | change)


def test_the_length_comes_from_a_config_and_a_longer_run_gets_a_warning():
    def train(recipe, **length):
        return learn(
            Towers(), recipe, loss_fn, make_batches("a a"), WEIGHTS, progress=False, **length
        )

    config = {"learner_config": {"n_epochs": 3}}
    assert train(jaxoptim.read_config(config)).step == 6
    with pytest.warns(UserWarning, match="6 batches, but the recipe's schedules end after 3"):
        train(jaxoptim.read_config(config, steps_per_epoch=1), epochs=3)
