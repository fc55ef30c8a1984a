"""What `save` and `restore` keep. test_folder.py has what they do when things go wrong."""

import collections
import dataclasses
import tracemalloc
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.core import FrozenDict

import jaxoptim
from jaxoptim import ConfigError, Group, MigrationError, Recipe, Run, TreeError, restore, save
from jaxoptim.core import compat
from jaxoptim.training.checkpoint.containers import rebuild
from tests.training.runs import advance, assert_same, assert_same_run, small_params

ADAM = Recipe([Group("all", "Adam", {"lr": 0.1})])


class Pair(NamedTuple):
    w: jax.Array
    b: jax.Array


class Gain(nnx.Param):
    pass


class Net(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(2, 2, rngs=rngs)])
        self.norm, self.drop = nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)
        self.gain = Gain(jnp.ones(2), tag=("a", None))

    def __call__(self, x):
        return self.drop(self.norm(self.layers[0](x))) * self.gain


def round_trip(folder, run, **keywords):
    save(folder, run)
    return restore(folder, **keywords)


W, B = np.arange(4, dtype=np.float32).reshape(2, 2), np.ones(2, np.float32)
TREES = {
    "flat": {"a.weight": W, "a.bias": B},
    "nested": {"a": {"weight": W, "bias": B, "none": None}, "empty": {}},
    "sequences": [(W, B), [B] * 11],
    "frozen": FrozenDict({"a": {"weight": W}, "b": B}),
    "ordered": collections.OrderedDict(z=W, a=B),
    "numbered": {2: W, 10: B},
    "bare": W,
    "boxed": {"w": nn.Partitioned(W, ("x", None)), "b": nn.LogicallyPartitioned(B, ("y",))},
    "odd names": {
        name: B + index
        for index, name in enumerate(
            ["", "%", "a/b", "a%2Fb", "..", "A/B", "é 名\n", "0", "x" * 300, "\udcff"]
        )
    },
}


@pytest.mark.parametrize("kind", TREES)
def test_a_tree_comes_back_as_it_was(tmp_path, kind):
    run = advance(Run.start(jax.tree.map(jnp.asarray, TREES[kind]), ADAM), 1)
    run = dataclasses.replace(run, notes=("Read me.",), origins={"a": ("fc.weight", "linear")})
    restored = round_trip(tmp_path, run)
    assert_same_run(restored, run)
    assert (restored.recipe, restored.notes) == (ADAM, ("Read me.",))
    assert restored.origins == run.origins


def test_every_kind_of_leaf_is_bit_exact(tmp_path):
    bits = np.arange(2**16, dtype=np.uint16)  # NaNs of each payload, and both zeros.
    buffers = {
        "bf16": jnp.asarray(bits.view(jnp.bfloat16)),
        "fp16": jnp.asarray(bits.view(np.float16)),
        "fp8": jnp.ones(3, jnp.float8_e4m3fn),
        "int8": jnp.asarray(bits.view(np.int8).reshape(-1, 256)),
        "uint8": jnp.asarray(bits.view(np.uint8)),
        "int4": jnp.arange(-8, 8).astype(jnp.int4),
        "zeros": jnp.asarray([-0.0, -0.0]),
        "bool": jnp.asarray([True, False]),
        "weak": jnp.asarray(0.1),
        "python": [0.1, 2**40, True],
        "wide": np.asarray([2**40 + 1]),
        "wide scalar": np.asarray(0.1),
        "keys": jax.random.split(jax.random.key(3), 2),
        "rbg": jax.random.key(3, impl="rbg"),
    }
    params = {"complex": jnp.asarray([1 + 2j]), "empty": jnp.ones((0, 3)), "scalar": jnp.float32(2)}
    run = advance(Run.start(params, ADAM, buffers=buffers), 1)
    restored = round_trip(tmp_path, run)
    assert_same_run(restored, run)
    assert jax.typeof(restored.buffers["weak"]).weak_type
    assert restored.buffers["python"] == [0.1, 2**40, True]


def test_numpy_leaves_come_back_as_jax_arrays(tmp_path):
    params = {"transposed": W.T, "swapped": W.astype(">f4"), "bf16": W.astype(jnp.bfloat16)}
    restored = round_trip(tmp_path, Run({}, params, optax.identity(), (), 0), tx=optax.identity())
    for name, leaf in restored.buffers.items():
        assert isinstance(leaf, jax.Array)
        np.testing.assert_array_equal(leaf, params[name])


def test_a_float64_run_is_never_narrowed(tmp_path):
    with jax.enable_x64(True):
        run = advance(Run.start({"w": jnp.full(2, 0.1, jnp.float64)}, ADAM), 1)
        assert_same_run(round_trip(tmp_path, run), run)
    with pytest.raises(MigrationError, match=r"'w'.*float64.*jax_enable_x64"):
        restore(tmp_path)


HAND_BUILT = {
    "stock": lambda: optax.chain(
        optax.ema(0.5), optax.ema(0.9), optax.adamw(optax.linear_schedule(0.1, 0.0, 9))
    ),
    "stock wrappers": lambda: optax.MultiSteps(
        optax.apply_if_finite(optax.inject_hyperparams(optax.sgd)(0.1, momentum=0.9), 3), 2
    ).gradient_transformation(),
    "noise": lambda: optax.noisy_sgd(0.1, key=0),
    "towers": lambda: jaxoptim.towers(
        {"a.weight": jaxoptim.adafactor(), "a.bias": optax.adam(lambda step: 0.1 / (1 + step))},
        default=jaxoptim.lbfgs(0.1, 2, max_iter=1),
    ),
}


@pytest.mark.parametrize("name", HAND_BUILT)
def test_a_hand_built_transformation_continues_when_passed_again(tmp_path, name):
    run = advance(Run.start(small_params(), HAND_BUILT[name]()), 3)
    restored = round_trip(tmp_path, run, tx=HAND_BUILT[name]())
    assert_same_run(restored, run)
    with pytest.raises(ConfigError, match=r"built by hand.*tx="):
        restore(tmp_path)


def test_the_recipe_that_built_the_transformation_is_saved(tmp_path):
    run = Run.from_train_state(Run.start(small_params(), ADAM).train_state(None))
    assert round_trip(tmp_path / "whole", run).recipe == ADAM
    partly = ADAM.build(transforms={ADAM.groups[0].name: jaxoptim.sgd()})
    with pytest.raises(ConfigError, match="has no recipe"):
        round_trip(tmp_path / "partly", Run.start(small_params(), partly))


def test_stages_without_state_may_come_and_go(tmp_path):
    def chain(*stages):
        return optax.chain(*stages, optax.trace(0.9), jaxoptim.adam(0.1))

    run = advance(Run.start(small_params(), chain(jaxoptim.clip_grad_value(9.0))), 2)
    save(tmp_path, run)
    longer = chain(optax.clip(9.0), jaxoptim.clip_grad_value(9.0), jaxoptim.clip_grad_value(8.0))
    for tx in (chain(), optax.named_chain(("first", optax.identity()), ("rest", longer))):
        assert_same(advance(restore(tmp_path, tx=tx), 1).params, advance(run, 1).params)


def test_a_new_schedule_starts_where_the_run_stands(tmp_path):
    run = advance(Run.start(small_params(), optax.adam(0.1)), 2)
    restored = round_trip(tmp_path, run, tx=optax.adam(lambda step: 0.1 * (step >= 2)))
    assert restored.opt_state[1].count == 2
    assert "set to 2" in restored.notes[0]


def test_a_recipe_may_gain_or_lose_its_clipping(tmp_path):
    run = advance(Run.start(small_params(), ADAM), 2)
    guarded = dataclasses.replace(ADAM, max_norm=1.0, loss_scale=jaxoptim.LossScale(8.0))
    gained = round_trip(tmp_path / "plain", run, tx=guarded)
    assert (gained.opt_state.scale, gained.opt_state.calls) == (8, 2)
    assert_same(gained.opt_state.inner, run.opt_state)
    lost = round_trip(tmp_path / "guarded", gained, tx=ADAM)
    assert_same_run(lost, run)
    assert "is reset" in lost.notes[0]
    assert "was dropped" in lost.notes[-1]


@pytest.mark.skipif(
    not compat.is_at_least("orbax-checkpoint", "0.12.5"),
    reason="an older Orbax always copies host arrays",
)
def test_a_save_makes_no_copy_of_the_arrays(tmp_path):
    buffers = {str(index): np.ones(2**20, np.float32) for index in range(8)}
    run = Run.start({}, optax.identity(), buffers=buffers)
    save(tmp_path / "imports", Run.start(small_params(), ADAM))
    tracemalloc.start()
    try:
        save(tmp_path / "run", run)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 * buffers["0"].nbytes


def test_a_large_run_is_read_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxoptim.training.checkpoint.arrays._SMALLEST_PART", 50)
    run = advance(Run.start(small_params(), ADAM), 1)
    assert_same_run(round_trip(tmp_path, run), run)


def test_towers_may_be_divided_differently(tmp_path):
    run = advance(Run.start(small_params(), ADAM), 2)
    tx = jaxoptim.towers({"a.*": jaxoptim.adam(0.1)}, default=jaxoptim.adam(0.1))
    restored = round_trip(tmp_path, run, tx=tx)
    assert_same(jaxoptim.slots_by_name(restored.opt_state), jaxoptim.slots_by_name(run.opt_state))
    assert restored.recipe is None
    assert restore(tmp_path, tx=ADAM).recipe == ADAM


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (jaxoptim.adamax(), "needs 'adamax:.*does not use 'adam:"),
        (jaxoptim.adam(amsgrad=True), "needs 'adam:max_exp_avg_sq:a.bias'"),
        (optax.chain(optax.ema(0.9), jaxoptim.adam()), "needs 'optax.ema:count'"),
    ],
)
def test_another_optimizer_is_refused(tmp_path, tx, message):
    with pytest.raises(TreeError, match=message):
        round_trip(tmp_path, Run.start(small_params(), ADAM), tx=tx)


def test_a_recipe_that_is_not_plain_data_costs_only_the_recipe(tmp_path):
    recipe = Recipe([Group("all", "SGD", {"lr": lambda step: 0.1, "momentum": 0.9})])
    run = advance(Run.start(small_params(), recipe), 1)
    with pytest.warns(UserWarning, match="will need tx="):
        assert_same_run(round_trip(tmp_path, run, tx=recipe), run)


@nnx.jit
def nnx_step(model, optimizer):
    x = jnp.arange(8.0).reshape(4, 2)
    loss_fn = lambda model: jnp.sum(model(x) ** 3)  # noqa: E731
    optimizer.update(model, nnx.grad(loss_fn, argnums=nnx.DiffState(0, optimizer.wrt))(model))


@pytest.mark.parametrize("wrt", [nnx.Param, pytest.param(Gain, marks=pytest.mark.slow)])
def test_an_nnx_run_continues_with_its_statistics_and_random_streams(tmp_path, wrt):
    model, other = Net(0), Net(1)
    optimizer = nnx.Optimizer(model, ADAM.build(), wrt=wrt)
    nnx_step(model, optimizer)
    run = Run.from_nnx(model, optimizer, recipe=ADAM)
    nnx_step(model, optimizer)  # It must not reach into the run.
    restored = round_trip(tmp_path, run)
    assert_same_run(restored, run)
    assert_same_run(restore(tmp_path, like=nnx.eval_shape(lambda: Net(0))), run)
    other_optimizer = restored.nnx_optimizer(other)
    nnx_step(other, other_optimizer)
    later = Run.from_nnx(other, other_optimizer, continues=restored)
    assert_same_run(later, Run.from_nnx(model, optimizer))
    assert later.recipe == ADAM
    assert Run.from_nnx(model, optimizer, continues=restored).recipe is None


def test_variables_that_an_older_flax_saved_get_todays_metadata():
    saved = {"kind": "nnx.Variable", "classes": ["nnx.Param"], "metadata": {}, "value": 0}
    assert jax.tree.structure(rebuild(saved, set())) == jax.tree.structure(nnx.Param(0))


def test_a_linen_run_continues(tmp_path):
    module = nn.BatchNorm(use_running_average=True)
    variables = module.init(jax.random.key(0), jnp.ones((1, 2)))
    state = Run.start(variables["params"], ADAM).train_state(module.apply)
    state = state.apply_gradients(grads=state.params)
    buffers = {"batch_stats": variables["batch_stats"]}
    run = Run.from_train_state(state, buffers=buffers, recipe=ADAM)
    restored = round_trip(tmp_path, run, like=variables)
    assert_same_run(restored, run)
    assert_same(
        jax.tree.leaves(restored.train_state(module.apply).apply_gradients(grads=state.params)),
        jax.tree.leaves(state.apply_gradients(grads=state.params)),
    )


def test_a_user_defined_class_needs_like(tmp_path):
    run = advance(Run.start(Pair(jnp.asarray(W), jnp.asarray(B)), optax.adam(0.1)), 1)
    plain = round_trip(tmp_path, run, tx=run.tx)
    assert_same(plain.params, run.params._asdict())
    assert "'Pair'" in plain.notes[0]
    assert_same_run(restore(tmp_path, tx=run.tx, like=run.params), run)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"like": {"w": W}}, "no place for 'b'"),
        ({"like": {"w": W, "b": B, "c": B}}, "no value for 'c'"),
        ({"like": {"w": W, "b": W}}, r"'b' has shape \(2,\)"),
        ({"shardings": {"w": jax.P()}}, "NamedSharding"),
        ({"shardings": {"ww": jnp.zeros(1).sharding}}, "mean 'w'"),
    ],
)
def test_a_target_that_does_not_fit_is_refused(tmp_path, keywords, message):
    with pytest.raises(TreeError, match=message):
        round_trip(tmp_path, Run.start({"w": W, "b": B}, ADAM), **keywords)


def test_what_cannot_be_saved_is_named_before_anything_is_written(tmp_path):
    run = Run.start(small_params(), ADAM)
    with pytest.raises(TreeError, match="'label' is 'text'"):
        save(tmp_path / "run", dataclasses.replace(run, buffers={"label": "text"}))
    with pytest.raises(ConfigError, match="from_nnx"):
        save(tmp_path / "run", run.params)
    with pytest.raises(ConfigError, match="URL"):
        save("s3://bucket/run", run)
    run.params["b"].delete()
    with pytest.raises(TreeError, match="'b' was donated"):
        save(tmp_path / "run", run)
    assert not list(tmp_path.iterdir())
