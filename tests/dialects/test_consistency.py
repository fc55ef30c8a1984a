import argparse
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxoptim
from bridges.references import reference
from jaxoptim import ConfigError, Recipe, Rows, TreeError, UnusedKeyWarning
from jaxoptim.dialects import consistency
from tests.cases import assert_same, jit_step, set_grads, torch_params

SHAPES = {
    "encoder.bert.dense.weight": (3, 2),
    "encoder.bert.LayerNorm.weight": (2,),
    "classifier.weight": (2, 2),
    "classifier.bias": (2,),
}
FUSED = dict(optim="adam_fp16", learning_rate=0.01, epochs=2, warmup_perc=0.25, weight_decay=0.1)


def trees(count):
    rng = np.random.default_rng(0)
    return [{n: rng.standard_normal(shape) for n, shape in SHAPES.items()} for _ in range(count)]


@pytest.mark.parametrize(
    ("optim", "name", "arguments", "clip"),
    [
        ("adagrad", "Adagrad", {}, 0.5),
        ("adam", "Adam", {"betas": (0.8, 0.9)}, 0.5),
        ("adamax", "Adamax", {"betas": (0.8, 0.9)}, -1),
        ("adadelta", "Adadelta", {"rho": 0.95}, 0.5),
    ],
)
def test_torchs_optimizers_with_clipping(optim, name, arguments, clip, x64):
    flags = dict(optim=optim, learning_rate=0.1, clip=clip, adam_betas="0.8,0.9", dropout=0.2)
    tx = consistency.get_optimizer(argparse.Namespace(**flags))
    params, *grads = trees(7)
    theirs, state, step = torch_params(params), tx.init(params), jit_step(tx)
    optimizer = getattr(torch.optim, name)(theirs.values(), lr=0.1, **arguments)
    for grad in grads:
        set_grads(theirs, grad)
        norm = torch.nn.utils.clip_grad_norm_(theirs.values(), clip if clip > 0 else 1e10)
        optimizer.step()
        params, state = step(grad, state, params)
    assert_same(params, theirs, rtol=1e-12, atol=1e-13)
    assert jaxoptim.metrics(state)["grad_norm"] == pytest.approx(norm.item())


@pytest.mark.parametrize("warmup", [{}, {"warmup": 0.3, "t_total": 8, "schedule": "warmup_cosine"}])
def test_adam_bert(warmup, x64):
    flags = dict(optim="adam_bert", learning_rate=0.1, clip=1.5, weight_decay=0.5, **warmup)
    tx = consistency.get_optimizer(flags)
    params, *grads = trees(7)
    theirs, state, step = torch_params(params), tx.init(params), jit_step(tx)
    bert_adam = reference("pretrained_bert", "BertAdam")
    optimizer = bert_adam(theirs.values(), lr=0.1, max_grad_norm=1.5, **warmup)
    for grad in grads:
        set_grads(theirs, grad)
        optimizer.step()
        params, state = step(grad, state, params)
    assert_same(params, theirs, rtol=1e-12, atol=1e-13)
    broken = grads[0] | {"classifier.bias": np.full(2, np.nan)}
    assert_same(step(broken, state, params)[0], params, rtol=0, atol=0)


@pytest.mark.parametrize("optim", ["adam_fp16", "adam_fp16_shared"])
def test_adam_fp16_follows_its_loop(optim):
    """FusedAdam has no recording, so this is its formula inside FP16_Optimizer's step."""
    tx = consistency.get_optimizer(
        FUSED | {"optim": optim}, types.SimpleNamespace(num_train_ex=300)
    )
    start, *grads = trees(10)
    params = {name: jnp.asarray(value, jnp.float16) for name, value in start.items()}
    masters = {name: torch.tensor(np.array(p), dtype=torch.float64) for name, p in params.items()}
    m, v = ({name: torch.zeros_like(p) for name, p in masters.items()} for _ in range(2))
    names = [[name] for name in SHAPES]
    groups = names if optim == "adam_fp16_shared" else [names[0] + names[2], names[1] + names[3]]
    state, step, scale, skips = tx.init(params), jit_step(tx), 2.0**16, 0
    for u, grad in enumerate(grads):
        assert jaxoptim.scale_loss(jnp.ones(()), state) == scale
        with np.errstate(over="ignore"):
            scaled = {name: (g * scale).astype(np.float16) for name, g in grad.items()}
        params, state = step(scaled, state, params)
        if not all(np.isfinite(g).all() for g in scaled.values()):
            scale, skips = scale / 2, skips + 1
            continue
        rate = 0.01 * min(1, u / (300 * 2 / 40 * 0.25))
        for group in groups:
            gs = {name: torch.tensor(scaled[name].astype(float)) / scale for name in group}
            norm = torch.cat([g.flatten() for g in gs.values()]).norm()
            for name, g in gs.items():
                g = g * min(1, 1 / (norm + 1e-6))
                m[name].lerp_(g, 0.1)
                v[name].lerp_(g * g, 0.001)
                decay = 0 if "bias" in name or "LayerNorm.weight" in name else 0.1
                masters[name] -= rate * (m[name] / (v[name].sqrt() + 1e-8) + decay * masters[name])
    assert 0 < skips == jaxoptim.metrics(state)["skipped_steps"] < 5
    assert_same(state.inner.masters, masters, rtol=1e-6, atol=1e-6)
    assert_same(params, {n: p.to(torch.float16) for n, p in masters.items()}, rtol=0, atol=0)


def test_loss_scale_doubles_after_1000_clean_updates_and_stops_at_1():
    tx, params = consistency.get_optimizer(FUSED, total_steps=10), {"w": jnp.ones(1)}

    def advance(state, grad):
        state = tx.update({"w": grad[None]}, state, params)[1]
        return state, jaxoptim.scale_loss(jnp.ones(()), state)

    grads = jnp.concatenate([jnp.ones(1000), jnp.full(20, jnp.inf)])
    scales = jax.lax.scan(advance, tx.init(params), grads)[1]
    assert scales[np.array([998, 999, 1000, -1])].tolist() == [2**16, 2**17, 2**16, 1]


@pytest.mark.parametrize(
    ("flags", "facts", "peak_at"),
    [
        ({}, {"num_train_ex": 800}, 10),
        ({"acc_batch_size": 10}, {"num_train_ex": 800}, 40),
        ({"acc_batch_size": 10}, {"num_train_ex": 800, "batch_size": 4}, 120),
        ({}, {"steps_per_epoch": 16}, 8),
        ({}, {"total_steps": 16}, 4),
    ],
)
def test_warm_up_length(flags, facts, peak_at):
    recipe = jaxoptim.read_config(FUSED | flags, **facts)
    rates = [recipe.rate("w", step) for step in (0, peak_at // 2, peak_at, 10**6)]
    assert rates == pytest.approx([0, 0.005, 0.01, 0.01], rel=1e-12)
    assert Recipe.from_json(recipe.to_json()) == recipe


def test_batches_are_summed_up_to_acc_batch_size(x64):
    flags = dict(optim="adagrad", learning_rate=0.1, clip=4, acc_batch_size=20)
    tx = consistency.get_optimizer(flags, batch_size=8)
    params, *grads = trees(9)
    theirs, state, step = torch_params(params), tx.init(params), jit_step(tx)
    optimizer, seen = torch.optim.Adagrad(theirs.values(), lr=0.1), 0
    for index, grad in enumerate(grads):
        sum((theirs[name] * torch.tensor(g)).sum() for name, g in grad.items()).backward()
        seen, epoch_ends = seen + 8, index % 4 == 3
        if seen >= 20 or epoch_ends:
            torch.nn.utils.clip_grad_norm_(theirs.values(), 4)
            optimizer.step()
            optimizer.zero_grad()
            seen = 0
        params, state = step(grad, state, params, flush=epoch_ends)
        assert_same(params, theirs, rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize(
    ("name", "group"),
    [
        ("params.bert.layer_0.query.kernel", "bert_decay"),
        ("bert.embeddings.word.embedding", "bert_decay"),
        ("bert.embeddings.LayerNorm.scale", "bert_no_decay"),
        ("head.LayerNorm_0.scale", "no_decay"),
        ("head.rnn.bias_hh_l0", "no_decay"),
        ("head.Dense_0.kernel", "decay"),
    ],
)
def test_groups_by_name(name, group):
    recipe = consistency.translate({"optim": "adam_fp16_shared"}, total_steps=10)
    assert recipe.group_of(name).name == group


@pytest.mark.parametrize("optim", ["adam", "adam_fp16", "adam_fp16_shared"])
def test_fix_bert_freezes_it(optim):
    recipe = consistency.translate(
        {"optim": optim, "fix_bert": 1}, total_steps=10, bert="encoder.*"
    )
    assert [recipe.group_of(name).optimizer is None for name in SHAPES] == [1, 1, 0, 0]
    recipe.build().init(trees(1)[0])
    with pytest.raises(TreeError, match=r"'encoder.\*' matches no parameter"):
        recipe.build().init({"w": jnp.ones(1)})


def test_optimizer_is_not_ignored_for_the_default():
    with pytest.raises(ConfigError, match=r"optimizer is an unknown key.*'optim'"):
        consistency.get_optimizer({"optimizer": "adagrad"}, total_steps=10)


def test_gradient_check_names_the_parameters():
    grads = {
        "fine": jnp.full(2, 8.0),
        "table": Rows(jnp.array([1]), jnp.full((1, 2), 4.0)),
        "head": {"none": None, "zeros": jnp.zeros(2), "nans": jnp.full(2, jnp.nan)},
    }
    with pytest.warns(UserWarning, match="head") as caught:
        eager = consistency.grad_sanity_check(grads, batch_size=4)
    assert "'head.none', 'head.zeros'" in str(caught[0].message)
    assert "'head.nans' is not finite" in str(caught[1].message)
    for check in eager, jax.jit(consistency.grad_sanity_check)(grads, 4):
        assert (check.missing, check.nonfinite) == (["head.none", "head.zeros"], ["head.nans"])
        assert check.grads["fine"].tolist() == [2, 2]
        assert check.grads["table"].values.tolist() == [[1, 1]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"optim": "adam_fp16"}, "warmup_perc .* num_train_ex=, steps_per_epoch= or total_steps="),
        ({"optim": "adagard"}, "optim has the unknown name.*'adagrad'"),
        ({"optim": "adam", "learning_rat": 1}, "learning_rat is an unknown key.*'learning_rate'"),
        ({"optim": "adam", "lr": 1}, "lr is an unknown key.*'learning_rate'"),
        ({"optim": "adam", "learning_rate": -1}, "learning_rate should be greater"),
        ({"optim": "adam", "clip": "nan"}, "clip should be a number"),
        ({"optim": "adam", "adam_betas": "0.9"}, "adam_betas should be two numbers"),
        ({"optim": "adam", "adam_betas": "0.9,1.5"}, "adam_betas.* should be less than 1"),
        ({"optim": "adam_bert", "warmup": 0.1}, "warmup needs the run's length"),
        ({"acc_batch_size": 0, "num_train_ex": 9}, "acc_batch_size should be above 0"),
    ],
)
def test_bad_flags(flags, message):
    with pytest.raises(ConfigError, match=message):
        jaxoptim.read_config(flags)


@pytest.mark.parametrize("optim", ["adam_bert", "adam_fp16", "adam_fp16_shared"])
def test_the_norm_is_reported_with_clipping_off(optim):
    tx = consistency.get_optimizer({"optim": optim, "clip": -1}, total_steps=10)
    params = {"w": jnp.ones(2)}
    state = tx.init(params)
    grads = {"w": jaxoptim.scale_loss(jnp.array([3.0, 4.0]), state)}
    assert jaxoptim.metrics(tx.update(grads, state, params)[1])["grad_norm"] == 5


def test_the_flags_outside_the_optimizer():
    flags = {"optim": "adam", "epochs": 3, "fix_word_vecs": 1, "warmup_epoch": 2, "print_every": 5}
    with warnings.catch_warnings():
        warnings.simplefilter("error", UnusedKeyWarning)
        assert jaxoptim.read_config(flags).epochs == 3
    for more, key in ({"use_word_vec": 1}, "fix_word_vecs"), ({"warmup": 0.1}, "warmup"):
        with pytest.warns(UnusedKeyWarning, match=f"^{key} is not applied"):
            jaxoptim.read_config(flags | more)
