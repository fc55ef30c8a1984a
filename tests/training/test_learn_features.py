"""What `learn` does around its steps. tests/originals/ compares these parts with Emmental."""

import dataclasses
import json
import os
import shutil
import signal
import sys
import types
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import bridges
import jaxoptim
from jaxoptim import ConfigError, Group, Recipe, TaskScheduler, TreeError
from jaxoptim.recipe.loop import Loop
from jaxoptim.training.batches import Position, StepInput, step_inputs
from jaxoptim.training.log_clock import LogClock
from tests.training.runs import assert_same, assert_same_run
from tests.training.towers import WEIGHTS, Towers, loss_fn, make_batches

SGD = Recipe([Group("all", "SGD", {"lr": 0.01, "momentum": 0.9})])
LOADERS = {"x": ["x0", "x1", "x2"], "y": ["y0"]}


def learn(model=None, optimizer=SGD, loss_fn=loss_fn, batches=None, **keywords):
    batches = make_batches("a a") if batches is None else batches
    model = Towers() if model is None else model
    return jaxoptim.learn(model, optimizer, loss_fn, batches, WEIGHTS, progress=False, **keywords)


def order(scheduler, loaders=LOADERS, start=(0, 0), epochs=1, **loop):
    steps = step_inputs(
        loaders, Loop(task_scheduler=scheduler, **loop), Position(*start), epochs, None
    )
    return " ".join("+".join(turn.batches) for turn in steps)


@pytest.mark.parametrize(
    ("scheduler", "expected"),
    [
        (TaskScheduler("sequential"), "x0 x1 x2 y0"),
        (TaskScheduler("sequential", fillup=True), "x0 x1 x2 y0 y0 y0"),
        (TaskScheduler("sequential", True, {"x": 4}), "x0 x1 x2 x0 y0 y0 y0"),
        (TaskScheduler("mixed"), "x0+y0"),
        (TaskScheduler("mixed", fillup=True), "x0+y0 x1+y0 x2+y0"),
    ],
)
def test_the_order_of_batches(scheduler, expected):
    assert order(scheduler, epochs=2) == f"{expected} {expected}"


def test_round_robin_shuffles_turns_by_seed_and_epoch():
    scheduler = TaskScheduler(fillup=True)
    whole = order(scheduler, epochs=4).split()
    epochs = [tuple(whole[start : start + 6]) for start in range(0, 24, 6)]
    assert all([x for x in epoch if x != "y0"] == LOADERS["x"] for epoch in epochs)
    assert len(set(epochs)) > 1
    assert order(scheduler, start=(2, 1), epochs=4).split() == whole[13:]
    assert order(scheduler, epochs=4, seed=1).split() != whole


def test_loaders_may_be_functions_and_held_out_ones_are_left_out():
    class Loader(list):
        split, n_batches = "dev", None

    loaders = {"x": lambda epoch: iter([f"x{epoch}"]), "valid": ["v"], "z": Loader("z")}
    splits = dict(train_splits=["train"], other_splits=["valid"])
    assert order(TaskScheduler("sequential"), loaders, epochs=2, **splits) == "x0 x1"
    unsized = {"x": lambda epoch: (x for x in "ab")}
    with pytest.raises(ConfigError, match=r"no length.*n_batches=\{'x'"):
        order(TaskScheduler(), unsized)
    assert order(TaskScheduler(n_batches={"x": 3}), unsized) == "a b a"


@pytest.mark.parametrize(
    ("every", "unit", "expected"),
    [(2, "epoch", [200]), (0.07, "epoch", range(7, 251, 7)), (190, "sample", [64, 128, 192])],
)
def test_when_logs_are_due(every, unit, expected):
    clock, loop = LogClock(), Loop(log_every=every, log_unit=unit)
    steps = enumerate(step_inputs([np.ones(3)] * 100, loop, Position(0, 0), None, 250), start=1)
    assert [step for step, turn in steps if clock.tick(loop, turn, step)] == list(expected)
    with pytest.raises(ConfigError, match="length of an epoch"):
        clock.tick(Loop(log_every=0.5, log_unit="epoch"), StepInput([], 0, 1, 0), 1)


def with_outputs(model, batch):
    losses = loss_fn(model, batch)
    return losses, {task: (errors, batch[task]) for task, errors in losses.items()}


def score(outputs):
    return {f"worst/{task}": errors.max() for task, (errors, _) in outputs.items()}


@pytest.mark.slow
def test_scores_join_the_figures_and_reach_all_writers(tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    batches, logs = make_batches("a ab a"), []

    def evaluate(model):
        assert model.drop.deterministic
        return {"loss": loss_fn(model, batches[0])["a"].mean()}

    def count(outputs):
        return {task: len(labels) for task, (_, labels) in outputs.items()}

    own = types.SimpleNamespace(log=lambda figures, step: logs.append({"step": step, **figures}))
    files = jaxoptim.JsonLinesWriter(tmp_path / "a/log"), jaxoptim.TensorBoardWriter(tmp_path / "b")
    keywords = dict(loss_fn=with_outputs, batches=batches, log_every=2)
    run = learn(
        Towers(dropout=0.5), evaluate=evaluate, score=count, writer=[own, *files], **keywords
    )
    assert [(log["step"], log["a"], log.get("b")) for log in logs] == [(2, 16, 8), (3, 8, None)]
    assert logs[1]["train/loss"] == logs[1]["loss/a"] != logs[1]["loss"]
    assert list(map(json.loads, (tmp_path / "a/log").read_text().splitlines())) == logs
    assert_same_run(run, learn(Towers(dropout=0.5), **keywords))

    data, scalars = next((tmp_path / "b").iterdir()).read_bytes(), {}
    while data:  # A record is its length and a checksum, then an event and a checksum.
        end = 12 + int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12:end]), data[end + 4 :]
        scalars |= {(event.step, x.tag): x.simple_value for x in event.summary.value}
    assert scalars[3, "loss"] == pytest.approx(logs[1]["loss"])


@pytest.mark.parametrize("on_disk", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_best_run_is_the_result_and_patience_stops_the_loop(tmp_path, on_disk):
    values, runs, model = iter([np.nan, 1, 3, 3, 2, 9]), [], Towers()
    keywords = dict(epochs=9, best={"accuracy": "max", "loss": "min"}, patience=2)
    keywords |= dict(checkpoint=tmp_path, resume=True) if on_disk else {}
    run = learn(
        model,
        evaluate=lambda model: {"accuracy": next(values)},
        on_log=lambda run, figures: runs.append(run),
        **keywords,
    )
    assert [each.step for each in runs] == [2, 4, 6, 8, 10]
    assert_same_run(run, runs[2])
    assert_same(nnx.state(model, nnx.Param), runs[2].params)
    if on_disk:
        assert jaxoptim.restore(tmp_path).step == 10
        assert jaxoptim.restore(tmp_path / "best/accuracy").step == 6
        assert_same_run(learn(evaluate=pytest.fail, **keywords), run)


def test_two_figures_never_share_a_folder_for_their_best_runs(tmp_path):
    with pytest.raises(ConfigError, match=r"'recall<5' and by 'recall>5'.*recall_5"):
        learn(best={"recall<5": "max", "recall>5": "max"}, checkpoint=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("scheduler", ["round_robin", "mixed"])
def test_a_run_that_sigterm_stopped_resumes_exactly(tmp_path, scheduler):
    def train(seed, stop=None, **keywords):
        logs = {}

        def second(epoch):
            for number, batch in enumerate(make_batches("b b b")):
                if (epoch, number) == stop:
                    os.kill(os.getpid(), signal.SIGTERM)
                yield batch

        run = learn(
            Towers(seed, dropout=0.2),
            dataclasses.replace(SGD, accumulation=jaxoptim.Accumulation(2)),
            with_outputs,
            {"first": make_batches("a a a a"), "second": second},
            task_scheduler=TaskScheduler(scheduler, n_batches={"second": 3}),
            **dict(epochs=4, log_every=45, log_unit="sample", score=score, best={"loss": "min"}),
            **dict(callback=logs.__setitem__, **keywords),
        )
        return run, logs

    whole, logs = train(0)
    with pytest.warns(UserWarning, match="SIGTERM stopped the run"):
        stopped, before = train(0, stop=(1, 2), checkpoint=tmp_path)
    assert stopped.step not in logs
    resumed, after = train(1, checkpoint=tmp_path, resume=True)
    assert_same_run(resumed, whole)
    assert before | after == logs


def test_on_log_stops_the_run_and_a_callbacks_result_does_not():
    run = learn(epochs=5, callback=lambda *_: True, on_log=lambda run, _: run.step == 4)
    assert run.step == 4
    with pytest.warns(UserWarning, match="Nothing was trained: the run has had 4 batches"):
        assert learn(optimizer=run).step == 4


@pytest.mark.slow
def test_a_migrated_run_finds_its_place_under_accumulation():
    original = torch.nn.Linear(3, 1)
    optimizer, batches = torch.optim.Adam(original.parameters()), make_batches("a " * 48)

    def train(batches):
        for number, batch in enumerate(jax.tree.map(torch.from_numpy, batches), start=1):
            (((original(batch["x"])[:, 0] - batch["a"]) ** 2).mean() / 4).backward()
            if number % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()

    train(batches[:40])
    model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
    run = bridges.from_torch(original, optimizer, like=model, accumulate=4)
    run = learn(model, run, lambda m, b: {"a": (m(b["x"])[:, 0] - b["a"]) ** 2}, batches)
    train(batches[40:])
    assert (run.updates, run.calls) == (12, 48)
    np.testing.assert_allclose(model.kernel[...].T, original.weight.detach(), atol=1e-6)


@pytest.mark.slow
def test_it_resumes_from_a_folder_that_the_first_release_wrote(tmp_path):
    # The first release's learn wrote it for this call, and was interrupted after step 3.
    shutil.copytree(Path(__file__).parent / "format-1-learn", tmp_path / "job")
    recipe, logs = dataclasses.replace(SGD, accumulation=jaxoptim.Accumulation(2)), {}
    keywords = dict(optimizer=recipe, batches=make_batches("a b"), epochs=3, log_every=4)
    whole, later = learn(callback=logs.__setitem__, **keywords), {}
    resumed = learn(
        Towers(1),
        callback=later.__setitem__,
        **dict(checkpoint=tmp_path / "job", resume=True, **keywords),
    )
    assert later == {step: pytest.approx(figures) for step, figures in logs.items()}
    np.testing.assert_allclose(resumed.params["trunk"][...], whole.params["trunk"][...], rtol=1e-6)


class Net(nn.Module):
    rate: float

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(4)(x))
        return nn.Dense(1)(nn.Dropout(self.rate, deterministic=not train)(x))[:, 0]


def linen_loss(net, batch, train=True):
    return {"a": (net(batch["x"], train) - batch["a"]) ** 2}


def test_a_linen_module_trains_as_in_a_plain_loop():
    net, batches = Net(0.0), make_batches("a a a")
    variables = jax.jit(net.init, static_argnums=2)(jax.random.key(0), batches[0]["x"], False)
    decayed = jax.tree.map(lambda leaf: leaf.ndim > 1, variables["params"])
    tx = optax.chain(optax.add_decayed_weights(0.5, decayed), optax.sgd(0.1))
    run = learn(net.bind(variables), tx, linen_loss, batches)

    @jax.jit
    def advance(params, stats, batch):
        def loss(params):
            y, new = net.apply({"params": params, **stats}, batch["x"], True, mutable="batch_stats")
            return ((y - batch["a"]) ** 2).mean(), new

        grads, stats = jax.grad(loss, has_aux=True)(params)
        return optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0]), stats

    expected = variables["params"], {"batch_stats": variables["batch_stats"]}
    for batch in batches:
        expected = advance(*expected, batch)
    check = lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6)  # noqa: E731
    jax.tree.map(check, (run.params, run.buffers), expected)
    assert run.step == 3


@pytest.mark.slow
def test_a_linen_module_with_dropout_resumes_exactly_and_ends_at_its_best(tmp_path):
    net, batches = Net(0.5), make_batches("a a")
    bound = net.bind(net.init(jax.random.key(0), batches[0]["x"], False))

    def evaluate(net):
        return {"error": linen_loss(net, batches[0], train=False)["a"].mean()}

    keywords = dict(loss_fn=linen_loss, evaluate=evaluate, best={"error": "min"})
    whole = learn(bound, epochs=3, **keywords)
    assert whole.step > 2
    first = learn(bound, epochs=1, checkpoint=tmp_path, **keywords)
    assert_same_run(learn(bound, epochs=3, checkpoint=tmp_path, resume=True, **keywords), whole)
    assert_same_run(learn(net, first, epochs=3, **keywords), whole)
    other = learn(bound, epochs=1, seed=1, **keywords)
    assert not np.allclose(other.params["Dense_1"]["kernel"], first.params["Dense_1"]["kernel"])


@pytest.mark.slow
def test_a_whole_file_turns_the_features_on(tmp_path, monkeypatch):
    seen, logs, dtypes = [], [], set()
    writer = types.SimpleNamespace(log=lambda figures, step: logs.append(step))
    wandb = types.SimpleNamespace(run=None, init=lambda **names: seen.append(names) or writer)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    flags = dict(n_steps=7, fp16=True, log_path=tmp_path, writer="wandb", wandb_run_name="one")
    flags |= dict(counter_unit="batch", evaluation_freq=2, checkpointing=True, checkpoint_runway=3)
    flags |= dict(checkpoint_metric="a/data/valid/f1:max", write_loss_per_step=True)
    recipe, values = jaxoptim.read_config({"emmental": flags}), iter([9, 2, 1])

    def watched(model, batch):
        dtypes.add(model.trunk[...].dtype)
        return loss_fn(model, batch)

    run = learn(None, recipe, watched, evaluate=lambda _: {"a/data/valid/f1": next(values)})
    assert (run.step, dtypes) == (4, {jnp.dtype("float16")})
    assert (seen, logs) == ([{"name": "one"}], [1, 2, 3, 4, 5, 6, 7])
    assert jaxoptim.restore(next(tmp_path.glob("*/*/*"))).step == 7
    with pytest.warns(UserWarning, match="checkpoint_metric is 'a/data/valid/f1', but the log has"):
        assert learn(None, recipe, writer=[]).step == 7
    with pytest.raises(ConfigError, match="none to resume from"):
        learn(None, recipe, resume=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(task_scheduler="random"), "task_scheduler should be 'sequential'"),
        (dict(batches={"x": np.ones(3)}), "names loaders, but 'x' is a ndarray"),
        (dict(batches={"x": iter([1])}), "'x' is an iterator"),
        (dict(batches={}), "None of the loaders"),
        (dict(batches=LOADERS, task_scheduler=TaskScheduler(n_batches={"z": 1})), "loader 'z'"),
        (dict(batches={"x": [], "y": [1]}, task_scheduler=TaskScheduler("mixed", True)), "'x' has"),
        (dict(best={"loss": "least"}), "best should be 'min' or 'max'"),
        (dict(patience=2, evaluate=dict), "patience= needs a metric"),
        (dict(log_every=0.5), "log_every"),
        (dict(log_unit="step"), "log_unit"),
        (dict(writer="tensorboard"), "TensorBoardWriter"),
        (dict(loss_fn=lambda model, batch: ({}, "uid")), "outputs hold 'uid'"),
        (dict(evaluate=3), "evaluate is 3"),
        (dict(model=nn.Dense(1)), r"module.bind\(variables\)"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (dict(best={"f2": "max"}, evaluate=lambda _: {"f1": 1}), "best= is 'f2', but"),
                (dict(evaluate=lambda model: 0.5), r"Return \{name: number\}"),
                (dict(evaluate=lambda model: {"f1": np.ones(2)}), "one number for each"),
                (dict(score=score), "it returned none"),
            ]
        ),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((ConfigError, TreeError), match=message):
        learn(**change)
