"""Faults that users have reported against other tools, each with the value that is right."""

import os

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch.optim import lr_scheduler as lrs

import bridges
import jaxoptim
from jaxoptim import Group, Recipe, schedules
from jaxoptim.core.names import with_leaves
from tests.cases import assert_same, jit_step, set_grads, torch_params, train

ONE = {"p": jnp.ones(1)}


def gradients(*values):
    return [{"p": jnp.full(1, value, jnp.float32)} for value in values]


def noise(tree, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: jnp.asarray(rng.standard_normal(x.shape), x.dtype), tree)


def step_torch(optimizer, params, grads, sparse=False):
    for grad in grads:
        set_grads(params, grad, sparse)
        optimizer.step()
    return params


def in_torch(name, start, grads, **arguments):
    params = torch_params(start)
    optimizer = getattr(torch.optim, name)(params.values(), **arguments)
    return step_torch(optimizer, params, grads, sparse=name == "SparseAdam")


def go_on(run, grads):
    params, state, advance = run.params, run.opt_state, jit_step(run.tx)
    for grad in grads:
        params, state = advance(grad, state, params)
    return params


def save_torch(path, model, optimizer, **more):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), **more}, path)
    return path


@pytest.mark.parametrize(("name", "after"), [("Adam", 0.9), ("AdamW", 0.99)])
def test_adams_decay_joins_the_gradient_and_adamws_does_not(name, after):
    """https://github.com/google-deepmind/optax/issues/417"""
    ours, _ = train(getattr(jaxoptim, name.lower())(0.1, weight_decay=0.1), ONE, gradients(0))
    assert_same(ours, in_torch(name, ONE, gradients(0), lr=0.1, weight_decay=0.1))
    assert ours["p"] == pytest.approx(after)


def test_amsgrad_takes_the_maximum_before_it_corrects_the_bias():
    """https://github.com/google-deepmind/optax/issues/1389"""
    grads = gradients(1, 0, 0)
    ours, _ = train(jaxoptim.adam(0.1, amsgrad=True), ONE, grads)
    assert_same(ours, in_torch("Adam", ONE, grads, lr=0.1, amsgrad=True))


def test_rprop_moves_on_its_first_step():
    """https://github.com/google-deepmind/optax/pull/1725"""
    ours, _ = train(jaxoptim.rprop(0.1), ONE, gradients(1))
    assert_same(ours, in_torch("Rprop", ONE, gradients(1), lr=0.1))
    assert ours["p"] == pytest.approx(0.9)


def test_nadam_resumes_with_its_product_of_momenta(tmp_path):
    """https://github.com/rwth-i6/returnn/issues/1440"""
    model = torch.nn.ParameterDict(torch_params(ONE))
    optimizer = torch.optim.NAdam(model.parameters(), 0.1)
    step_torch(optimizer, model, gradients(1, 1))
    run = bridges.load(save_torch(tmp_path / "run.pt", model, optimizer))
    theirs = dict(step_torch(optimizer, model, gradients(1)))
    assert_same(go_on(run, gradients(1)), theirs)
    assert_same(train(jaxoptim.nadam(0.1), ONE, gradients(1, 1, 1))[0], theirs)


def test_adafactor_factors_the_same_axes_in_flaxs_layout():
    """https://github.com/mlcommons/algorithmic-efficiency/pull/313"""
    torch.manual_seed(0)
    model = torch.nn.Conv2d(3, 4, 2, bias=False)
    optimizer, params = torch.optim.Adafactor(model.parameters(), 0.1), {"weight": model.weight}
    grads = [noise({"weight": jnp.zeros((4, 3, 2, 2))}, seed) for seed in range(5)]
    step_torch(optimizer, params, grads[:2])
    like = nnx.Conv(3, 4, (2, 2), use_bias=False, rngs=nnx.Rngs(0))
    run = bridges.from_torch(model, optimizer, like=like)
    turned = [{"kernel": grad["weight"].transpose(2, 3, 1, 0)} for grad in grads[2:]]
    ours = go_on(run, [with_leaves(run.params, grad) for grad in turned])
    step_torch(optimizer, params, grads[2:])
    assert_same(ours, {"kernel": model.weight.permute(2, 3, 1, 0)})


def test_lookahead_takes_plain_params():
    """https://github.com/google-deepmind/optax/issues/1429"""
    tx = jaxoptim.lookahead(jaxoptim.sgd(0.1), alpha=0.5, k=2)
    path = [train(tx, ONE, gradients(*[1] * steps))[0]["p"].item() for steps in (1, 2, 3)]
    assert path == pytest.approx([0.9, 0.9, 0.8])  # The second step goes half-way back from 0.8.


def test_accumulation_costs_one_gradient_however_long_its_window():
    """https://github.com/google-deepmind/optax/issues/320"""
    params = {"w": jax.ShapeDtypeStruct((512, 512), jnp.float32)}

    def copies(tx):
        advance = jax.jit(jaxoptim.step, static_argnums=0, donate_argnums=(2, 3))
        lowered = advance.lower(tx, params, jax.eval_shape(tx.init, params), params)
        use = lowered.compile().memory_analysis()
        held = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
        return round((held + use.temp_size_in_bytes) / (4 * 512 * 512), 1)

    two, eight = (copies(jaxoptim.accumulate(jaxoptim.adamw(), every)) for every in (2, 8))
    assert two == eight <= copies(jaxoptim.adamw()) + 1


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("way", ["constant", "scheduled", "injected"])
def test_b2_does_not_round_to_one_beside_half_precision_params(way, dtype):
    """https://github.com/google-deepmind/optax/issues/1414"""
    tx = {
        "constant": jaxoptim.adam(0.125, b2=0.9999),
        "scheduled": jaxoptim.adam(0.125, b2=schedules.exponential(0.9999, 1.0)),
        "injected": optax.inject_hyperparams(jaxoptim.adam, (), jnp.float32)(0.125, b2=0.9999),
    }[way]
    params = {"p": jnp.ones(1, dtype)}
    ours, _ = train(tx, params, [params] * 2)
    theirs = in_torch("Adam", ONE, [ONE] * 2, lr=0.125, betas=(0.9, 0.9999))
    assert ours["p"].item() == pytest.approx(theirs["p"].item(), abs=2**-9)


@pytest.mark.parametrize("wrap", [jax.jit, lambda init: init], ids=["traced", "eager"])
def test_hyperparameters_that_optax_has_rounded_are_refused(wrap):
    init = optax.inject_hyperparams(jaxoptim.adam)(0.1, b2=0.99).init
    with pytest.raises(jaxoptim.ConfigError, match=r"rounded to bfloat16.*hyperparam_dtype"):
        wrap(init)({"p": jnp.ones(1, jnp.bfloat16)})


def test_an_nnx_models_groups_go_by_name():
    """https://github.com/google/flax/issues/3955"""
    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    tx = jaxoptim.towers({"kernel": jaxoptim.adamw(0.1), "bias": jaxoptim.sgd(0.5)})
    theirs, grads = torch_params(nnx.state(model)), noise(nnx.state(model), 0)
    nnx.Optimizer(model, tx, wrt=nnx.Param).update(model, grads)
    step_torch(torch.optim.AdamW([theirs["kernel"]], 0.1), theirs, [grads])
    torch.optim.SGD([theirs["bias"]], 0.5).step()
    assert_same(nnx.state(model), theirs)


def matrices(params):
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


@pytest.mark.parametrize("form", ["module", "function", "glob", "spec", "towers"])
def test_an_equinox_model_takes_a_decay_mask_and_comes_back_from_orbax(form, tmp_path):
    """https://github.com/google-deepmind/optax/issues/1007"""
    model = eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0))
    params = eqx.filter(model, eqx.is_array)
    # A filter spec is made from the whole model, so it has a flag for the activation too.
    spec = jax.tree.map(lambda leaf: eqx.is_array(leaf) and leaf.ndim > 1, model)
    masks = {"module": matrices(params), "function": matrices, "glob": "*.weight", "spec": spec}
    tx = jaxoptim.adamw(0.1, weight_decay=0.5, mask=masks.get(form))
    if form == "towers":
        tx = jaxoptim.towers({"*.bias": jaxoptim.adam(0.1)}, default=tx)
    grads, theirs = [noise(params, seed) for seed in range(2)], torch_params(params)
    params, state = train(tx, params, grads[:1])
    jaxoptim.save(tmp_path, jaxoptim.Run(params, {}, tx, state, 1))
    ours = go_on(jaxoptim.restore(tmp_path, tx=tx, like=params), grads[1:])
    groups = [{"params": [p], "weight_decay": 0.5 * (p.ndim > 1)} for p in theirs.values()]
    assert_same(ours, step_torch(torch.optim.AdamW(groups, 0.1), theirs, grads))
    assert eqx.combine(ours, model)(jnp.ones(2)).shape == (1,)


@pytest.mark.parametrize("way", ["frozen", "active", "none", "has_gradient"])
def test_decay_leaves_a_table_without_a_gradient_bit_for_bit(way):
    """https://github.com/extropic-ai/sparse-transformers/pull/3"""
    params = noise({"table": jnp.zeros((3, 2)), "w": jnp.zeros(2)}, 0)
    grads = jax.grad(lambda p: (jax.lax.stop_gradient(p["table"]) @ p["w"]).sum())(params)
    tx, missing = jaxoptim.adamw(0.1, weight_decay=0.1), grads | {"table": None}
    if way == "frozen":
        tx = jaxoptim.towers({"table": jaxoptim.frozen()}, default=tx)
    active = {"active": {"table": False, "w": True}, "has_gradient": jaxoptim.has_gradient(grads)}
    given = missing if way == "none" else grads
    ours, _ = jit_step(tx)(given, tx.init(params), params, active=active.get(way))
    assert (ours["table"] == params["table"]).all()
    assert_same(ours, in_torch("AdamW", params, [missing], lr=0.1, weight_decay=0.1))


def test_a_restore_needs_no_target_tree(tmp_path):
    """https://github.com/google/orbax/issues/487"""
    start = noise({"a": jnp.zeros((2, 2)), "b": jnp.zeros(2)}, 0)
    grads, theirs = [noise(start, seed) for seed in (1, 2)], torch_params(start)
    settings = {"a": {"lr": 0.1}, "b": {"lr": 0.2, "amsgrad": True}}
    recipe = Recipe([Group(name, "AdamW", each, [name]) for name, each in settings.items()])
    params, state = train(tx := recipe.build(), start, grads[:1])
    jaxoptim.save(tmp_path, jaxoptim.Run(params, {}, tx, state, 1, recipe))
    optimizer = torch.optim.AdamW([{"params": theirs[n], **each} for n, each in settings.items()])
    assert_same(go_on(jaxoptim.restore(tmp_path), grads[1:]), step_torch(optimizer, theirs, grads))


@pytest.mark.parametrize("style", ["jaxoptim", "optax"])
def test_lbfgs_takes_its_arguments_through_nnx(style, x64):
    """https://github.com/google/flax/issues/4144"""

    def quadratic(p):
        return (p[0] - 1) ** 2 + 10 * (p[1] + 2) ** 2 + p[0] * p[1]

    model = nnx.Dict(p=nnx.Param(jnp.zeros(2)))
    settings = dict(max_iter=3, line_search_fn="strong_wolfe")
    optimizer = nnx.Optimizer(model, jaxoptim.lbfgs(**settings), wrt=nnx.Param)

    @nnx.jit
    def advance(model, optimizer):
        value, grads = nnx.value_and_grad(lambda model: quadratic(model.p[...]))(model)
        graph, extra = (
            nnx.graphdef(model),
            dict(value=value, grad=grads) if style == "optax" else {},
        )
        optimizer.update(
            model, grads, value_fn=lambda state: quadratic(nnx.merge(graph, state).p[...]), **extra
        )

    def closure():
        theirs.grad = None
        (loss := quadratic(theirs)).backward()
        return loss

    advance(model, optimizer)
    theirs = torch.zeros(2, requires_grad=True)
    torch.optim.LBFGS([theirs], **settings).step(closure)
    assert_same(nnx.state(model), {"p": theirs}, rtol=1e-9, atol=0)


def longest_chain(jaxpr):
    """The length of the longest chain of dependent equations."""
    depths = {}
    for equation in jaxpr.eqns:
        depth = 1 + max((depths.get(id(each), 0) for each in equation.invars), default=0)
        depths |= dict.fromkeys(map(id, equation.outvars), depth)
    return max(depths.values())


@pytest.mark.parametrize(
    "tx",
    [
        jaxoptim.guard(jaxoptim.adamw(), max_norm=1.0),
        optax.chain(jaxoptim.clip_grad_norm(1.0), jaxoptim.adamw()),
    ],
    ids=["guard", "chain"],
)
def test_the_program_grows_in_proportion_to_the_leaves_and_holds_no_chain_of_sums(tx):
    """https://github.com/google-deepmind/optax/issues/1498"""

    def traced(leaves):
        params = [jax.ShapeDtypeStruct((4,), jnp.float32)] * leaves
        return jax.make_jaxpr(tx.update)(params, jax.eval_shape(tx.init, params), params).jaxpr

    few, many = traced(10), traced(80)
    assert len(many.eqns) <= 8 * len(few.eqns)
    assert longest_chain(many) <= longest_chain(few) + 3


def test_t_max_counts_from_the_end_of_the_warm_up():
    """https://github.com/google-deepmind/optax/issues/835"""
    parts = [schedules.linear(0.1, 0.5, total_iters=2), schedules.cosine_annealing(0.1, T_max=4)]
    ours = schedules.sequential(parts, [2])
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    parts = [lrs.LinearLR(optimizer, 0.5, total_iters=2), lrs.CosineAnnealingLR(optimizer, T_max=4)]
    scheduler = lrs.SequentialLR(optimizer, parts, [2])
    for step in range(11):
        assert ours(step) == pytest.approx(scheduler.get_last_lr()[0], abs=1e-13)
        optimizer.step()
        scheduler.step()
    assert (ours(2), ours(6)) == pytest.approx((0.1, 0))


@pytest.mark.parametrize(("name", "stays"), [("Adam", False), ("SparseAdam", True)])
def test_only_sparse_adam_leaves_the_rows_that_were_not_looked_up(name, stays):
    """https://github.com/pytorch/pytorch/issues/18404"""
    table, tx = {"p": jnp.ones((2, 3))}, jaxoptim.optimizer(name, lr=0.1)
    rows = [{"p": jaxoptim.Rows(jnp.array([step % 2]), jnp.ones((1, 3)))} for step in range(4)]
    dense = [{"p": jnp.zeros((2, 3)).at[step % 2].set(1)} for step in range(4)]
    run = jaxoptim.Run.start(table, tx)
    given = rows if name == "SparseAdam" else dense
    before, after = go_on(run, given[:3]), go_on(run, given)
    assert (before["p"][0] == after["p"][0]).all() == stays
    assert_same(after, in_torch(name, table, dense, lr=0.1))


@pytest.mark.parametrize("way", ["live", "stored names", "names=", "model="])
def test_weights_of_one_shape_in_reverse_order_keep_their_own_state(way, tmp_path):
    """https://github.com/pytorch/pytorch/issues/1489"""
    start = noise({"a": jnp.zeros((2, 2)), "b": jnp.zeros((2, 2))}, 0)
    model, grads = torch.nn.ParameterDict(torch_params(start)), [noise(start, s) for s in (1, 2)]
    reverse = [(name, model[name]) if way == "stored names" else model[name] for name in "ba"]
    step_torch(optimizer := torch.optim.Adam(reverse, 0.1), model, grads[:1])
    told = {"names=": dict(names=["b", "a"]), "model=": dict(model=model, optimizer=optimizer)}
    if way == "live":
        run = bridges.from_torch(model, optimizer)
    else:
        run = bridges.load(save_torch(tmp_path / "run.pt", model, optimizer), **told.get(way, {}))
    assert_same(go_on(run, grads[1:]), dict(step_torch(optimizer, model, grads[1:])))


def test_an_order_that_the_file_cannot_prove_is_noted(tmp_path):
    model = torch.nn.ParameterDict({name: torch.ones(2, 2) for name in "ab"})
    optimizer = torch.optim.Adam([model["b"], model["a"]])
    step_torch(optimizer, model, [dict.fromkeys("ab", jnp.ones((2, 2)))])
    run = bridges.load(save_torch(tmp_path / "run.pt", model, optimizer))
    assert any("order" in note and "names=" in note for note in run.notes), run.notes


class Arguments:
    """Unpickling it would make a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_an_unknown_class_neither_blocks_a_resume_nor_runs(tmp_path):
    """https://github.com/modelscope/ms-swift/issues/5808"""
    model = torch.nn.ParameterDict(torch_params(ONE))
    step_torch(optimizer := torch.optim.AdamW(model.parameters(), 0.1), model, gradients(1))
    path = save_torch(tmp_path / "run.pt", model, optimizer, args=Arguments(tmp_path / "ran"))
    run = bridges.load(path)
    assert not (tmp_path / "ran").exists()
    assert_same(go_on(run, gradients(2)), dict(step_torch(optimizer, model, gradients(2))))
