"""`with_rate` and `with_optimizer`, against a torch loop that makes the same change."""

import itertools
import math
import random
import warnings
from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxoptim
from jaxoptim import (
    Accumulation,
    ConfigError,
    Group,
    LossScale,
    MigrationWarning,
    Recipe,
    Run,
    schedules,
)
from jaxoptim.core.names import named_leaves
from jaxoptim.core.registry import OPTIMIZERS
from tests.cases import error, every_optimizer, jit_step, random_tree, torch_params
from tests.recipe.drawing import draw_recipe
from tests.recipe.test_any_recipe import tree
from tests.training.runs import assert_same, assert_same_run

pytestmark = pytest.mark.usefixtures("x64")


def decay(rate):
    return schedules.exponential(rate, 0.9)


def two_groups(name="AdamW", **arguments):
    return Recipe(
        [
            Group("a", name, {"lr": decay(0.1), **arguments}, ["a.*"]),
            Group("b", name, {"lr": decay(0.01), **arguments}),
        ]
    )


def train(run, calls, **extra):
    params, state, advance = run.params, run.opt_state, jit_step(run.tx)
    for call in range(run.step, run.step + calls):
        grads = random_tree(call + 1)
        if jaxoptim.metrics(state).get("loss_scale"):
            grads = optax.tree.scale(jaxoptim.scale_loss(1.0, state), grads)
        params, state = advance(grads, state, params, **extra)
    return replace(run, params=params, opt_state=state, step=run.step + calls)


def started(optimizer, calls=4, **extra):
    return train(Run.start(random_tree(0), optimizer), calls, **extra)


class Torch:
    """The torch loop of `two_groups`, whose attributes a test changes by hand."""

    def __init__(self, name="AdamW", **arguments):
        self.params, self.calls, self.updates, self.pending = torch_params(random_tree(0)), 0, 0, 0
        self.rate, self.every, self.max_norm, self.frozen = decay(0.1), 1, math.inf, ()
        self.use(name, **arguments)

    def use(self, name, **arguments):
        groups = [{"params": [param]} for param in self.params.values()]
        self.optimizer = getattr(torch.optim, name)(groups, **arguments)

    def train(self, calls):
        for _ in range(calls):
            self.calls, self.pending = self.calls + 1, self.pending + 1
            for name, grad in named_leaves(random_tree(self.calls)).items():
                if name not in self.frozen:
                    self.params[name].backward(torch.tensor(np.array(grad)))
            if self.pending >= self.every:
                self.step()
        return self

    def step(self):
        for group, ratio in zip(self.optimizer.param_groups, (1, 0.1), strict=True):
            group["lr"] = ratio * float(self.rate(self.updates))
            if (grad := group["params"][0].grad) is not None:
                grad /= self.pending
        torch.nn.utils.clip_grad_norm_(self.params.values(), self.max_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.updates, self.pending = self.updates + 1, 0

    def check(self, run, calls=5):
        run = train(run, calls)
        self.train(calls)
        assert error(named_leaves(run.params), self.params, named_leaves(random_tree(0))) < 1e-9
        assert run.updates == self.updates


def saved(run, folder):
    jaxoptim.save(folder, run)
    restored = jaxoptim.restore(folder)
    assert_same_run(restored, run)
    assert (restored.recipe, restored.notes) == (run.recipe, run.notes)
    return restored


def stairs(step):
    return 0.05 if step < 6 else 0.02


@pytest.mark.parametrize("rate", [0.003, schedules.cosine_annealing(0.2, 40), stairs], ids=type)
def test_a_new_rate_keeps_the_groups_ratio_and_survives_a_checkpoint(rate, tmp_path):
    old, theirs = started(two_groups()), Torch().train(4)
    run = old.with_rate(rate, total_steps=40)
    assert (run.notes, run.recipe.total_steps, old.recipe) == ((), 40, two_groups())
    theirs.rate = rate if callable(rate) else lambda _: rate
    theirs.check(saved(run, tmp_path))


def test_a_new_rate_reaches_a_transformation_that_was_built_by_hand():
    towers = jaxoptim.towers({"a.*": jaxoptim.adamw(decay(0.1))}, jaxoptim.adamw(decay(0.01)))
    old, theirs = started(jaxoptim.packed(jaxoptim.guard(towers))), Torch().train(4)
    theirs.rate = decay(0.5)
    theirs.check(old.with_rate(decay(0.5)))
    Torch().train(4).check(old)


def test_a_schedule_that_has_run_out_is_extended():
    groups = [Group("frozen", None, params=["c"], optional=True)] + [
        replace(group, arguments={"lr": schedules.polynomial(group.rate(0), 2)})
        for group in two_groups().groups
    ]
    recipe = Recipe(groups, accumulation=Accumulation(2, total_steps=5), total_steps=5)
    run = started(recipe, 5).with_rate(schedules.polynomial(1.0, 10), total_steps=10)
    assert [group.rate(5) for group in run.recipe.groups] == pytest.approx([0, 0.5, 0.05])
    assert run.recipe.total_steps == run.recipe.accumulation.total_steps == 5 + 7 * 2


def test_a_new_rate_is_not_cut_by_an_earlier_plateau_and_wipes_no_slots():
    plateau = jaxoptim.Plateau(patience=0)
    run = started(replace(two_groups(), plateau=plateau), value=1.0).with_rate(0.5)
    assert "Only the plateau's later reductions" in run.notes[0]
    assert jaxoptim.metrics(train(run, 1).opt_state)["learning_rate/a"] == 0.5

    run = started(Recipe([Group("all", "Adam")], reset_on_rate_change=True)).with_rate(0.5)
    assert jaxoptim.slots_by_name(train(run, 1).opt_state)["a.w"]["step"] == 5


def test_a_rate_that_cannot_be_set_is_refused():
    def start(optimizer):
        return Run.start(random_tree(0), optimizer)

    zero = jaxoptim.towers({"a.*": jaxoptim.sgd(0.0)}, jaxoptim.sgd(0.1))
    own = two_groups().build({"a": jaxoptim.sgd()})
    for tx in (optax.adam(0.1), jaxoptim.frozen(), zero, own):
        with pytest.raises(ConfigError, match=r"run\.with_optimizer"):
            start(tx).with_rate(0.1)
    for rate in (-1.0, np.nan, "0.1", None):
        with pytest.raises(ConfigError, match="with_rate: rate should"):
            start(two_groups()).with_rate(rate)
    with pytest.raises(ConfigError, match="total_steps="):
        start(two_groups()).with_rate(stairs)


@pytest.mark.parametrize(("before", "calls", "after"), [(4, 7, 2), (2, 3, 4), (1, 4, 2), (2, 4, 1)])
def test_the_accumulation_changes_even_inside_a_window(before, calls, after, tmp_path):
    def recipe(every):
        return replace(two_groups(), accumulation=Accumulation(every) if every > 1 else None)

    theirs = Torch()
    theirs.every = before
    theirs.train(calls).every = after
    run = started(recipe(before), calls).with_optimizer(recipe(after))
    assert run.calls == calls if after > 1 else "run.calls was 4 and is now 2" in run.notes[-1]
    theirs.check(saved(run, tmp_path))


def test_dropping_an_open_window_is_a_warning_whose_remedy_keeps_it():
    old = replace(started(replace(two_groups(), accumulation=Accumulation(4)), 6), notes=("Old.",))
    with pytest.warns(MigrationWarning, match="2 micro-batches"):
        assert old.with_optimizer(two_groups()).notes[0].startswith("Warning: ")
    theirs = Torch()
    theirs.every = 4
    theirs.train(6).every = 1
    theirs.check(old.with_optimizer(replace(two_groups(), accumulation=Accumulation(1))))


def test_schedules_that_count_calls_stay_where_they_are_or_warn():
    old = started(replace(two_groups(), accumulation=Accumulation(2, schedule_clock="call")))
    run = train(old.with_optimizer(two_groups()), 1)
    assert jaxoptim.metrics(run.opt_state)["learning_rate/a"] == pytest.approx(decay(0.1)(4))
    with pytest.warns(MigrationWarning, match="were at step 4 and are now at step 2"):
        old.with_optimizer(replace(two_groups(), accumulation=Accumulation(2)))


def test_clipping_is_added_and_one_group_is_unfrozen_while_another_is_frozen(tmp_path):
    a, b = two_groups().groups
    theirs = Torch()
    theirs.frozen = ["b.w"]
    run = started(Recipe([a, Group("b", None)])).packed()
    theirs.train(4).frozen, theirs.max_norm = ["a.w"], 0.5
    run = run.with_optimizer(Recipe([Group("ice", None, params=["a.*"]), b], max_norm=0.5))
    assert "The adam state (exp_avg, exp_avg_sq, step) of 'b.w' is reset." in run.notes
    assert "The adam state (exp_avg, exp_avg_sq, step) of 'a.w' was dropped." in run.notes
    theirs.check(saved(run, tmp_path))


@pytest.mark.parametrize(
    ("old", "name", "arguments", "keeps"),
    [
        ("AdamW", "SGD", {"momentum": 0.9, "dampening": 0.5}, False),
        ("SGD", "SGD", {"momentum": 0.9, "dampening": 0.5}, False),
        ("SGD", "Adam", {}, False),
        ("AdamW", "RAdam", {}, True),
        ("AdamW", "Adam", {"amsgrad": True}, True),
    ],
)
def test_another_optimizer_takes_the_slots_that_fit(old, name, arguments, keeps):
    theirs = Torch(old).train(4)
    state = theirs.optimizer.state
    theirs.use(name, **arguments)
    for param, slots in state.items() if keeps else ():
        theirs.optimizer.state[param] = slots | {"max_exp_avg_sq": torch.zeros_like(param)}
    run = started(two_groups(old)).with_optimizer(two_groups(name, **arguments))
    assert run.notes
    theirs.check(run)


def test_a_new_slot_beside_an_old_count_is_a_warning():
    with pytest.warns(MigrationWarning, match="exp_inf"):
        started(two_groups()).with_optimizer(two_groups("Adamax"))


@pytest.mark.slow
def test_stock_optax_keeps_its_moments_and_takes_the_new_settings():
    def injected(rate):
        return optax.inject_hyperparams(optax.adamw)(rate, weight_decay=0.01)

    def towers(a, b, rate, build):
        return jaxoptim.towers({a: build(rate(0.1)), b: build(rate(0.01))})

    theirs = Torch()
    theirs.rate = lambda _: 0.1
    run = started(towers("a.*", "b.*", float, injected))
    theirs.train(4).rate = lambda _: 0.05
    run = train(run.with_optimizer(towers("a.w", "b.w", lambda lr: lr / 2, injected)), 2)
    theirs.train(2).rate = decay(0.1)
    run = run.with_optimizer(
        towers("a.w", "b.w", decay, lambda r: optax.adamw(r, weight_decay=0.01))
    )
    assert run.notes == ()
    theirs.check(run)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after", "scale"),
    [
        (LossScale(8.0, 1), LossScale(), 16),
        (LossScale(8.0, 1), None, 1),
        (LossScale(8.0, 1), LossScale.static(4.0), 4),
        (None, LossScale(32.0), 32),
    ],
)
def test_the_loss_scale_changes_inside_a_window(before, after, scale):
    recipe = replace(two_groups(), max_norm=1.0, accumulation=Accumulation(2))
    run = started(replace(recipe, loss_scale=before), 3)
    run = run.with_optimizer(replace(recipe, loss_scale=after))
    assert jaxoptim.scale_loss(1.0, run.opt_state) == scale
    theirs = Torch()
    theirs.every, theirs.max_norm = 2, 1.0
    theirs.train(3).check(run)


def test_a_plateau_continues_unless_its_mode_changes():
    recipe = replace(two_groups(), plateau=jaxoptim.Plateau(patience=0))
    run = started(recipe, value=1.0)
    assert "3 earlier reductions" in run.with_optimizer(replace(recipe, max_norm=1.0)).notes[-1]
    run = run.with_optimizer(replace(recipe, plateau=jaxoptim.Plateau("max")))
    assert (run.opt_state.patience.best, run.opt_state.patience.cuts) == (-np.inf, 0)


def test_a_tower_that_is_split_can_be_donated():
    run = started(optax.adam(0.1))
    run = run.with_optimizer(jaxoptim.towers({"a.*": optax.adam(0.1)}, optax.adam(0.1)))
    step = jax.jit(lambda p, s: jaxoptim.step(run.tx, p, s, p), donate_argnums=(0, 1))
    counts = [x for x in jax.tree.leaves(step(run.params, run.opt_state)[1]) if x.ndim == 0]
    assert counts == [5, 5]


@pytest.mark.slow
@every_optimizer
def test_a_random_recipe_keeps_its_whole_state_and_takes_a_new_rate(entry):
    rng = random.Random(entry.source + entry.name)
    recipe, other = draw_recipe(rng, entry), draw_recipe(rng)
    boxed = nnx.State(jax.tree.map(nnx.Param, tree(0)))
    run = Run.start(boxed, recipe)
    # Distinct numbers show any leaf that is lost or swapped, and need no compiled step.
    numbers = itertools.count(2)
    state = jax.tree.map(lambda x: jnp.full_like(x, next(numbers)), run.opt_state)
    run = replace(run, opt_state=state)
    same = run.with_optimizer(recipe)
    assert [note for note in same.notes if "is reset" in note or "dropped" in note] == []
    assert_same(jaxoptim.slots_by_name(same.opt_state), jaxoptim.slots_by_name(run.opt_state))
    assert (same.updates, same.calls) == (run.updates, run.calls)

    started = Run.start(boxed, recipe)
    groups = [(OPTIMIZERS.find(g.optimizer, g.source), g) for g in recipe.groups if g.optimizer]
    with warnings.catch_warnings(action="ignore", category=MigrationWarning):
        if any(kind.own_rate and group.arguments.get("lr") is None for kind, group in groups):
            with pytest.raises(jaxoptim.ConfigError, match="relative_step=False"):
                started.with_rate(0.125)
        else:
            started = started.with_rate(0.125)
        changed = started.with_optimizer(other)
    chex.assert_trees_all_equal_shapes_and_dtypes(changed.opt_state, other.build().init(boxed))


def test_the_history_of_lbfgs_is_kept_whole_or_not_at_all():
    def lbfgs(name, size):
        return Recipe([Group(name, "LBFGS", {"max_iter": 1, "history_size": size})])

    old = started(lbfgs("old", 3))
    kept = old.with_optimizer(lbfgs("new", 3))
    assert_same(jax.tree.leaves(kept.opt_state), jax.tree.leaves(old.opt_state))
    fresh = old.with_optimizer(lbfgs("new", 5)).opt_state.inner_states["new"].inner_state
    assert (fresh.count, fresh.shared["n_iter"], fresh.shared["pairs"]) == (4, 0, 0)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_old_and_new_slots_are_sharded_like_their_parameters(kind):
    sharding = NamedSharding(jax.make_mesh((2,), ("d",), (kind,)), P(None, "d"))
    params = jax.device_put(random_tree(0), sharding)
    tx = jaxoptim.accumulate(jaxoptim.towers({"a.*": jaxoptim.adam()}, optax.adam(0.1)), 2)
    run = Run.start(params, two_groups()).with_rate(0.1).with_optimizer(jaxoptim.lookahead(tx))
    matrices = [leaf for leaf in jax.tree.leaves(run.opt_state) if leaf.ndim == 2]
    assert len(matrices) == 8
    assert all(leaf.sharding.is_equivalent_to(sharding, 2) for leaf in matrices)
    step = jax.jit(lambda p, s: jaxoptim.step(run.tx, p, s, p), donate_argnums=(0, 1))
    assert step(run.params, run.opt_state)[1].inner.calls == 1


@pytest.mark.parametrize("field", ["tx", "recipe"])
def test_a_recipe_does_not_outlive_its_transformation(field, tmp_path):
    run = Run.start(random_tree(0), two_groups())
    lower = run.with_rate(1e-5)
    with pytest.warns(UserWarning, match="with_optimizer"):
        jaxoptim.save(tmp_path, replace(run, **{field: getattr(lower, field)}))
    with pytest.raises(ConfigError, match="with_optimizer"):
        jaxoptim.restore(tmp_path)
    assert jaxoptim.restore(tmp_path, tx=lower.recipe).recipe == lower.recipe


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_run_that_was_assembled_by_hand_keeps_its_recipe(tmp_path):
    recipe, params = two_groups(), random_tree(0)
    run = Run(params, {}, recipe.build(), recipe.build().init(params), 0, replace(recipe, epochs=3))
    assert saved(run.packed(), tmp_path / "whole").recipe.epochs == 3
    assert run.with_optimizer(recipe.build()).recipe == recipe

    own = recipe.build({"a": jaxoptim.adamw(5.0)})
    jaxoptim.save(tmp_path / "own", replace(run, tx=own))
    with pytest.raises(ConfigError, match="tx="):
        jaxoptim.restore(tmp_path / "own")
    assert_same_run(jaxoptim.restore(tmp_path / "own", tx=own), run)
