import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import jaxoptim
from jaxoptim import ConfigError, Recipe, Rows
from jaxoptim.dialects import emmental
from jaxoptim.dialects.emmental import quirks
from tests.cases import assert_same, jit_step, torch_params

DATA = Path(__file__).parents[1] / "data"
RUNS = json.loads((DATA / "emmental_runs.json").read_text())["cases"]
RANDOM_RUNS = json.loads((DATA / "emmental_random_runs.json").read_text())["cases"]


def by_id(case):
    return case["id"]


def learner(optimizer=(), scheduler=(), **more):
    sections = {"optimizer_config": dict(optimizer), "lr_scheduler_config": dict(scheduler)}
    return {"learner_config": sections | more}


def trajectory(tx, params, grads, metrics=None):
    """The parameters and the logged figures after each batch."""

    def advance(carry, batch):
        updates, state = tx.update(batch[0], carry[1], carry[0], value=batch[1])
        params = optax.apply_updates(carry[0], updates)
        return (params, state), (params, jaxoptim.metrics(state))

    return jax.lax.scan(advance, (params, tx.init(params)), (grads, metrics))[1]


def recorded_recipe(run):
    config = {"learner_config": run["learner_config"]}
    return jaxoptim.read_config(config, steps_per_epoch=run["n_batches_per_epoch"])


@pytest.mark.parametrize("run", [r for r in RUNS if r["id"] != "plateau_default_metric"], ids=by_id)
def test_recorded_runs(run, x64):
    recipe, batches = recorded_recipe(run), np.arange(run["total_steps"])
    assert recipe.total_steps == run["total_steps"]
    assert Recipe.from_json(recipe.to_json()) == recipe
    metrics = np.array(run["metric"]) if "metric" in run else None
    grads = {"w": np.ones(len(batches))}
    params, logged = trajectory(recipe.build(), {"w": jnp.zeros(())}, grads, metrics)
    np.testing.assert_allclose(params["w"], run["param"], rtol=1e-12, atol=1e-15)

    lr, updated = np.array(run["lr"]), np.array(run["updated"])
    moved = np.diff(params["w"], prepend=0) != 0
    assert moved.tolist() == (updated & (lr > 0)).tolist()
    np.testing.assert_allclose(logged["learning_rate/all"][updated], lr[updated], atol=1e-14)
    if metrics is None:
        np.testing.assert_allclose(recipe.rate("w", batches), lr, rtol=0, atol=1e-12 * lr.max())
    arguments = recipe.groups[0].arguments
    default = 0.0 if recipe.groups[0].optimizer == "SGD" else 0.9
    momentum = arguments.get("betas", [arguments.get("momentum", default)])[0]
    momentum = momentum(batches) if callable(momentum) else momentum
    np.testing.assert_allclose(momentum, run["momentum"], rtol=1e-12)


def test_default_plateau_metric_is_fixed():
    runs = {run["id"]: run for run in RUNS}
    recipe = recorded_recipe(runs["plateau_default_metric"])
    assert any("plateau metric" in quirk for quirk in recipe.quirks)
    losses = np.array(runs["plateau"]["metric"])
    _, logged = trajectory(recipe.build(), {"w": jnp.zeros(())}, {"w": np.ones(24)}, losses)
    assert logged["learning_rate/all"][6] == pytest.approx(0.05)


@pytest.mark.parametrize("run", [r for r in RANDOM_RUNS if "plateau" not in r["id"]], ids=by_id)
def test_rates_of_random_runs(run):
    recipe = emmental.translate(run["learner_config"], steps_per_epoch=5)
    for name, lr in zip("ab", np.transpose(run["lr"]), strict=True):
        np.testing.assert_allclose(recipe.rate(name, np.arange(15)), lr, rtol=0, atol=1e-14)


@pytest.mark.parametrize(
    "run",
    [*RANDOM_RUNS[:10], *(pytest.param(run, marks=pytest.mark.slow) for run in RANDOM_RUNS[10:])],
    ids=by_id,
)
def test_parameters_of_random_runs(run, x64):
    tx = emmental.build_optimizer(run["learner_config"], steps_per_epoch=5)
    grads = dict(zip("ab", np.transpose(run["grads"]), strict=True))
    params, _ = trajectory(
        tx, {"a": jnp.ones(()), "b": jnp.ones(())}, grads, np.array(run["metric"])
    )
    np.testing.assert_allclose(np.transpose([params["a"], params["b"]]), run["params"], atol=1e-11)


def test_sparse_adam_ignores_l2(x64):
    recipe = jaxoptim.read_config({"optimizer": "sparse_adam", "lr": 0.1, "l2": 0.5})
    tx, params = recipe.build(), {"table": jnp.ones((3, 2))}
    theirs, grad = torch_params(params), Rows(jnp.array([1]), jnp.array([[1.0, -2.0]]))
    theirs["table"].grad = torch.tensor(np.array(grad.to_dense(3))).to_sparse(1)
    torch.optim.SparseAdam(theirs.values(), lr=0.1).step()
    assert_same(jit_step(tx)({"table": grad}, tx.init(params), params)[0], theirs, rtol=1e-12)
    assert recipe.quirks == (quirks.NO_L2,)


def test_lbfgs_takes_a_closure(x64):
    def loss(params):
        return ((params["w"] - 3) ** 4).sum() + params["w"][0] ** 2

    config = {"optimizer": "lbfgs", "lr": 0.5, "lbfgs_config": {"max_iter": 3, "max_eval": None}}
    tx, params = emmental.build_optimizer(config), {"w": jnp.array([1.0, 2.0])}
    theirs = torch_params(params)
    optimizer = torch.optim.LBFGS(theirs.values(), lr=0.5, max_iter=3)

    def closure():
        optimizer.zero_grad()
        (value := loss(theirs)).backward()
        return value

    optimizer.step(closure)
    step = jax.jit(lambda p: jaxoptim.step(tx, jax.grad(loss)(p), tx.init(p), p, value_fn=loss))
    assert_same(step(params)[0], theirs, rtol=1e-9)


@pytest.mark.parametrize(
    "own",
    [
        optax.sgd(0.1),
        jaxoptim.sgd(0.1),
        optax.sgd,
        functools.partial(jaxoptim.sgd, learning_rate=0.1),
    ],
    ids=["stock", "ours", "factory", "partial"],
)
@pytest.mark.parametrize("run_id", ["linear_accum5_clip", "plateau_warmup_unit_epoch"])
def test_own_optimizer_follows_the_recorded_runs(own, run_id, x64):
    run = next(run for run in RUNS if run["id"] == run_id)
    config = run["learner_config"]
    section = config["optimizer_config"] | {"optimizer": own, "lr": 0.1 if own is optax.sgd else 7}
    tx = emmental.build_optimizer(config | {"optimizer_config": section}, steps_per_epoch=6)
    metrics = np.array(run["metric"]) if "metric" in run else None
    params, _ = trajectory(tx, {"w": jnp.zeros(())}, {"w": np.ones(24)}, metrics)
    np.testing.assert_allclose(params["w"], run["param"], rtol=1e-12, atol=1e-15)


def test_own_schedule_is_a_factor():
    config = learner({"lr": 0.1}, {"lr_scheduler": lambda n: 0.5**n, "warmup_steps": 2})
    rates = emmental.translate(config).rate("w", np.arange(5))
    np.testing.assert_allclose(rates, [0, 0.05, 0.1, 0.05, 0.025])


def test_groups_from_a_function_of_the_parameters():
    tied = jnp.ones(2)
    params = {"body": {"kernel": jnp.ones((2, 2)), "bias": tied}, "head": {"bias": tied}, "x": tied}

    def groups(params):
        matrices = (p for p in jax.tree.leaves(params) if p.ndim == 2)
        return [
            {"params": matrices},
            {"params": params["head"], "lr": 0.5, "weight_decay": 0},
            {"params": "body.bias", "lr": "2e-1", "name": "biases"},
        ]

    config = {"optimizer": "sgd", "lr": 0.1, "l2": 1, "parameters": groups}
    tx = emmental.build_optimizer(config, params)
    stepped, _ = jit_step(tx)(params, tx.init(params), params)
    expected = {"body.kernel": 0.8, "body.bias": 0.6, "head.bias": 0.5, "x": 1}
    assert_same(stepped, expected)


def test_groups_from_an_nnx_model():
    rngs = nnx.Rngs(0)
    model = nnx.Dict(body=nnx.LayerNorm(1, rngs=rngs), head=nnx.LayerNorm(1, rngs=rngs))
    config = {"optimizer": "adam", "parameters": lambda p: [{"params": p["head"], "lr": 0.5}, {}]}
    recipe = jaxoptim.read_config(config, params=model)
    assert [recipe.rate(name, 0) for name in ("head.scale", "body.scale")] == [0.5, 1e-3]


def test_fp16_has_apexs_loss_scale_and_masters():
    tx = emmental.build_optimizer(learner({"optimizer": "sgd", "lr": 1e-4}, fp16=True))
    scaled = np.array([np.inf, *[2.0**15] * 10], np.float16)
    params, logged = trajectory(tx, {"w": jnp.ones((), jnp.float16)}, {"w": scaled})
    assert (logged["skipped_steps"][-1], logged["loss_scale"][-1]) == (1, 2**15)
    assert params["w"][-1] == np.float16(0.999)  # No single step is enough to move a float16.
    assert emmental.translate(learner(fp16=True, fp16_opt_level="o0")).loss_scale is None


def test_a_file_as_emmental_writes_it(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(
        "meta_config: {seed: 1}\n"
        "learner_config:\n"
        "  n_steps:\n"
        "  train_split: [train]\n"
        "  task_scheduler_config: {task_scheduler: mixed}\n"
        "  optimizer_config:\n"
        "    optimizer: AdamW\n"
        "    lr: 3e-4\n"
        "    grad_clip:\n"
        "    adamw_config: {betas: !!python/tuple [0.9, 0.98]}\n"
        "    sgd_config: {momentum: 0.5}\n"
        "  lr_scheduler_config: {lr_scheduler: reduce_on_plateau, plateau_config: {eps: 1e-9}}\n"
    )
    recipe = jaxoptim.read_config(path)
    assert recipe.groups[0].arguments == {"lr": 3e-4, "betas": (0.9, 0.98), "weight_decay": 0}
    assert (recipe.plateau.eps, recipe.max_norm, recipe.source) == (1e-9, None, "emmental")


def chosen(name, **options):
    return {"lr_scheduler": name, f"{name}_config": options}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (learner({"optimizer": "rmsprop"}), "config.optimizer has the unknown name.*'rms_prop'"),
        (learner({"grad_clp": 1}), "optimizer_config.grad_clp is an unknown key.*'grad_clip'"),
        (learner({"lr": ".nan"}), "learner_config.optimizer_config.lr should be a number"),
        (learner({"adam_config": {"betas": [0.9, 2]}}), r"adam_config.betas\[1\] should be less"),
        (learner({"adam_config": {"beta": 1}}), "adam_config: .*Did you mean 'betas'"),
        (learner({"adam_config": {"weight_decay": 1}}), "weight_decay is set by l2"),
        (learner({"gradient_accumulation_steps": 2}), "accumulation_steps .*steps_per_epoch="),
        (learner({"parameters": lambda model: []}), "parameters depends on params"),
        (learner({"parameters": [{"params": [3]}]}), r"parameters\[0\].params should hold globs"),
        (learner({"optimizer": optax.adam(1)}), "optimizer is code.*build_optimizer"),
        (learner((), {"lr_scheduler": "linear"}), "lr_scheduler depends on the number of batches"),
        (learner((), {"lr_scheduler": "cosine"}), "unknown name 'cosine'.*cosine_annealing"),
        (learner((), {"lr_scheduler_step_unit": "step"}), "step_unit has the unknown name"),
        (learner((), {"warmup_steps": 1, "warmup_unit": "epoch"}), "unit depends on steps_per_ep"),
        (learner((), {"warmup_steps": 0.1}), "warmup_steps .* use warmup_percentage"),
        (learner((), {"warmup_percentage": 10}), "warmup_percentage should be less"),
        (learner((), chosen("step", step_size=0)), "step_config.step_size should be greater"),
        (learner((), chosen("step", last_epoch=3)), "step_config: .*last_epoch"),
        (learner((), chosen("plateau", factor=2)), "plateau_config.factor should be less"),
        (learner((), chosen("plateau", patence=2)), "patence is an unknown key.*'patience'"),
        (learner((), chosen("cyclic", max_lr=[1, 2])), "max_lr should be one number"),
        (learner({"optimizer": "adagrad"}, chosen("cyclic")), "cycle_momentum needs a momentum"),
        (learner(n_epoch=3), "learner_config.n_epoch is an unknown key.*'n_epochs'"),
        (learner(lr=0.1), "learner_config.lr has no effect here"),
        (learner() | {"optimizer_config": {"lr": 5}}, "optimizer_config has no effect here"),
        (learner((), chosen("step", lr=5)), "step_config.lr is set by optimizer_config.lr"),
        (learner((), chosen("cosine_annealing", T_max=5)), "T_max is set by n_steps"),
        (learner((), chosen("cosine_annealing", eta_min=1)), "eta_min is set by min_lr"),
    ],
)
def test_bad_configs(config, message):
    with pytest.raises(ConfigError, match=message):
        jaxoptim.read_config(config)


@pytest.mark.parametrize(
    ("config", "facts", "message"),
    [
        (learner(n_steps=5), {"total_steps": 6}, "n_steps makes 5 batches, but total_steps is 6"),
        (learner({"optimizer": optax.adam(1)}, {"min_lr": 0.1}), {}, "hides its settings"),
        (learner({"optimizer": optax.adam}, chosen("cyclic")), {}, "cycle_momentum cannot reach"),
        (learner({"optimizer": torch.optim.Adam}), {}, "should be an optax transformation"),
    ],
)
def test_what_build_optimizer_refuses(config, facts, message):
    with pytest.raises(ConfigError, match=message):
        emmental.build_optimizer(config, **facts)


FLAGS = {"lr": 3e-4, "n_steps": 100, "lr_scheduler": "linear", "l2": 0.02}


@pytest.mark.filterwarnings("error")
def test_bootlegs_flat_form():
    flags = FLAGS | {"adamw_betas": [0.9, 0.98], "grad_clip": "None", "mixed_scheduler_fillup": 1}
    flags |= {"task_scheduler": "mixed", "checkpointing": True, "checkpoint_metric": "a/b:max"}
    recipe = jaxoptim.read_config({"emmental": flags, "run_config": {"log_level": "debug"}})
    np.testing.assert_allclose(recipe.rate("w", np.array([0, 50, 100])), [3e-4, 1.5e-4, 0])
    for name, decay in {"kernel": 0.02, "a.bias": 0, "a.LayerNorm.scale": 0}.items():
        group = recipe.group_of(name)
        assert (group.optimizer, group.arguments["betas"]) == ("AdamW", (0.9, 0.98))
        assert group.arguments["weight_decay"] == decay
    assert recipe.loop.task_scheduler == jaxoptim.TaskScheduler("mixed", fillup=True)
    assert recipe.loop.best == (("a/b", "max"),)
    assert Recipe.from_json(recipe.to_json()).loop == recipe.loop
    recipe.build().init({"kernel": jnp.ones(1)})  # A model without biases is fine.
    with pytest.warns(jaxoptim.UnusedKeyWarning, match="read as Bootleg's"):
        assert jaxoptim.read_config(flags) == recipe


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"emmental": {"n_epoch": 3}}, "emmental.n_epoch is an unknown key.*'n_epochs'"),
        ({"emmental": {"lr": -1}}, "emmental.lr should be"),
        ({"emmental": {"checkpoint_metric": "f1"}}, "emmental.checkpoint_metric"),
        (learner({"lr": None}), "optimizer_config.lr is blank"),
        (learner({"warmup_steps": 5}), "warmup_steps has no effect.*into lr_scheduler_config"),
        (learner({"adamm_config": {}}), "adamm_config is an unknown key.*'adam_config'"),
        (learner(task_scheduler_config={"task_scheduler": "mix"}), "unknown name 'mix'"),
        ({"logging_config": {"counter_unit": "step"}}, "counter_unit has the unknown name"),
        ({"optimizer": "adam", "grad_clip": 1, "batch_size": 8}, "No known optimizer section"),
    ],
)
def test_bad_whole_configs(config, message):
    with pytest.raises(ConfigError, match=message):
        jaxoptim.read_config(config)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (learner((), {"linear_config": {"min_lr": 0.0}}), "linear_config is not used"),
        (learner(steps_learned=4), "steps_learned is not applied.*bridges.load"),
        (learner(ignore_index=0), "ignore_index is not applied"),
        (learner(fp16=True, fp16_opt_level="O3"), "fp16_opt_level is not applied"),
        (learner() | {"model_config": {"model_path": "a.pth"}}, "model_path is not applied"),
        (learner() | {"data_config": {"max_data_len": 9}}, "max_data_len is not applied"),
        (learner() | {"logging_config": {"evaluation_frq": 2}}, "Did you mean 'evaluation_freq'"),
        ({"emmental": {}, "data_config": {"words": {"freeze": True}}}, "words.freeze is not appl"),
    ],
)
def test_keys_that_are_not_applied_get_one_warning(config, message):
    with pytest.warns(jaxoptim.UnusedKeyWarning, match=message) as caught:
        jaxoptim.read_config(config)
    assert len(caught) == 1


def test_emmentals_entry_points_get_an_error_that_shows_our_form():
    with pytest.raises(ConfigError, match=r"jaxoptim.learn\(model"):
        from jaxoptim.dialects.emmental import EmmentalLearner  # noqa: F401
    with pytest.raises(ConfigError, match="Call it as"):
        emmental.build_optimizer(model=None)
