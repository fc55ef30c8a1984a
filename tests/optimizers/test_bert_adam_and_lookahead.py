"""BertAdam, FusedAdam and Lookahead, beyond what the recordings show."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxoptim
from bridges.references import pretrained_bert
from jaxoptim import ConfigError, Group
from jaxoptim.schedules.bert import BertWarmup
from tests.cases import assert_same, error, random_tree, train


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("correct", "inside", "limit"), [(False, False, 1.0), (True, True, 0.0)])
def test_fused_adam_follows_its_formula(correct, inside, limit):
    """apex needs a GPU, so there is no recording of it."""
    rng = np.random.default_rng(0)
    start, grads = rng.standard_normal(7), rng.standard_normal((20, 7))
    theta, m, v = start, 0, 0
    for t, g in enumerate(grads, start=1):
        g = g / max(1, (np.linalg.norm(g) + 1e-6) / limit) if limit else g
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        k = np.sqrt(1 - 0.999**t) / (1 - 0.9**t) if correct else 1
        denominator = np.sqrt(v + 1e-3) if inside else np.sqrt(v) + 1e-3
        theta = theta - 0.01 * k * (m / denominator + 0.1 * theta)

    def split(vector):
        return {"a": vector[:3], "b": vector[3:]}

    options = dict(bias_correction=correct, eps_inside_sqrt=inside, max_grad_norm=limit)
    tx = jaxoptim.optimizer("FusedAdam", "apex", lr=0.01, eps=1e-3, weight_decay=0.1, **options)
    assert error(train(tx, split(start), map(split, grads))[0], split(theta), split(start)) < 1e-12


@pytest.mark.parametrize("shape", sorted(set(pretrained_bert.SCHEDULES) - {"none"}))
@pytest.mark.parametrize("total", [30, 99_990])
def test_warm_ups_in_both_precisions(shape, total):
    cycles = {"cycles": 3} if "restarts" in shape else {}
    theirs = pretrained_bert.SCHEDULES[shape](0.1, total, **cycles)
    edges = np.array([0.1, 1 / 3, 0.4, 2 / 3, 0.7, 1]) * total
    steps = np.unique([*range(31), *(edges.round().astype(int)[:, None] + [-1, 0, 1]).flat])
    wanted, ours = [theirs.get_lr(step) for step in steps], BertWarmup(shape, 0.1, total, **cycles)
    np.testing.assert_allclose(ours(steps), wanted, rtol=0, atol=1e-12)
    np.testing.assert_allclose(jax.jit(ours)(jnp.asarray(steps)), wanted, rtol=0, atol=1e-6)


def test_the_rate_that_is_shown_is_the_warmed_up_one():
    group = Group("all", "BertAdam", dict(lr=0.1, warmup=0.5, t_total=8), source="pretrained_bert")
    assert [group.rate(step) for step in (0, 2, 4, 7, 9)] == pytest.approx([0, 0.05, 0.1, 0.025, 0])
    _, state = train(jaxoptim.Recipe([group]).build(), random_tree(0), [random_tree(1)] * 3)
    assert jaxoptim.metrics(state)["learning_rate/all"] == pytest.approx(0.05)


def test_lookahead_takes_any_optimizer_with_its_own_alpha():
    arguments = dict(optimizer="rmsprop", alpha=0.3, k=2, inner_alpha=0.8, momentum=0.5)
    group = Group("all", "Lookahead", arguments, source="slm_lab")
    assert group.rate(0) == 1e-2
    direct = jaxoptim.lookahead(jaxoptim.rmsprop(decay=0.8, momentum=0.5), 0.3, 2)
    grads = [random_tree(seed) for seed in (1, 2, 3)]
    assert_same(*(train(tx, random_tree(0), grads)[0] for tx in (group.build(), direct)))


def test_cerebras_adafactor_survives_rows_and_columns_without_gradient():
    tx = jaxoptim.optimizer("Adafactor", "cerebras", lr=0.1)
    params, _ = train(tx, {"w": jnp.ones((2, 2))}, [{"w": jnp.array([[1e3, 0], [0, 0]])}])
    assert_same(params, {"w": np.array([[0.9, 1], [1, 1]])})


@pytest.mark.parametrize(
    ("source", "name", "arguments", "message"),
    [
        ("cerebras", "SGD", {}, "SGD needs the argument 'lr'"),
        ("cerebras", "Adam", dict(betas=(0.9, 1.0)), r"Adam: betas\[1\]"),
        ("cerebras", "Adam", dict(correct_bias=False), "no argument 'correct_bias'"),
        ("cerebras", "Adafactor", dict(lr=1, beta1=0.9), "beta1 can only be None"),
        ("cerebras", "Adafactor", dict(lr=1, decay_rate=0.8), "decay_rate"),
        ("slm_lab", "Lookahead", dict(optimizer="Radamm"), "RAdam"),
        ("slm_lab", "Lookahead", dict(alpha=2), "alpha"),
        ("slm_lab", "Lookahead", dict(beta=(0.9, 0.9)), "betas"),
        ("pretrained_bert", "BertAdam", dict(lr=1, eps=1e-6), "'e'"),
        ("pretrained_bert", "BertAdam", dict(lr=1, warmup=100), "warmup should be"),
        ("pretrained_bert", "BertAdam", dict(lr=1, t_total=0), "t_total"),
        ("pretrained_bert", "BertAdam", dict(lr=1, schedule="warmup_cosin"), "warmup_cosine"),
        ("pretrained_bert", "BertAdam", dict(lr=1, schedule=abs, t_total=9), "replaces warmup"),
        ("apex", "FusedAdam", dict(amsgrad=True), "amsgrad can only be False"),
        ("apex", "FusedAdam", dict(bias_correction="no"), "bias_correction"),
    ],
)
def test_bad_arguments_are_named_in_the_sources_spelling(source, name, arguments, message):
    with pytest.raises(ConfigError, match=message):
        jaxoptim.optimizer(name, source, **arguments)
