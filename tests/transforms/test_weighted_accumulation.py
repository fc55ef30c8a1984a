"""`weight=` under `accumulate`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import jaxoptim
from jaxoptim import ConfigError, Run, accumulate, guard
from tests.cases import assert_same, error, jit_step

SGD = jaxoptim.sgd(1.0)
ZEROS = {"w": jnp.zeros(2)}
# The weighted mean is (2·4 + 6·8)/8 = 7. A micro-batch with no tokens has a NaN mean loss.
WINDOW = [(4.0, 2), (np.nan, 0), (8.0, 6)]


def full(value):
    return {"w": jnp.full(2, value, jnp.float32)}


class Bigram(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.linspace(-1, 1, 49).reshape(7, 7).sin())

    def forward(self, input_ids, labels, **kwargs):
        from transformers.loss.loss_utils import ForCausalLMLoss

        return {"loss": ForCausalLMLoss(self.table[input_ids], labels, 7, **kwargs)}


@pytest.mark.slow
def test_token_counts_give_the_updates_of_the_hugging_face_trainer(tmp_path):
    import transformers

    ids = np.random.default_rng(0).integers(7, size=(8, 16))
    tokens = [2, 15, 7, 0, 9, 1, 4, 12]  # Two whole windows, and a short one.
    labels = np.where(np.arange(16) >= 16 - np.array(tokens)[:, None], ids, -100)
    model = Bigram()
    params = start = {"table": jnp.array(model.table.detach().numpy())}

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return range(8)

    arguments = transformers.TrainingArguments(
        str(tmp_path), per_device_train_batch_size=1, gradient_accumulation_steps=3,
        num_train_epochs=1, max_grad_norm=0, lr_scheduler_type="constant", save_strategy="no",
        report_to=[], use_cpu=True, disable_tqdm=True,
    )  # fmt: skip
    data = [{"input_ids": row, "labels": label} for row, label in zip(ids, labels, strict=True)]
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    InOrder(model, arguments, train_dataset=data, optimizers=(optimizer, None)).train()

    def mean_loss(params, row, label):
        losses = optax.softmax_cross_entropy_with_integer_labels(params["table"][row[:-1]], row[1:])
        return (losses * (label[1:] >= 0)).sum() / (label[1:] >= 0).sum()

    tx = accumulate(jaxoptim.sgd(0.5, momentum=0.9), 3, total_steps=8)
    state, advance = tx.init(params), jit_step(tx)
    for row, label, count in zip(ids, labels, tokens, strict=True):
        grads = jax.grad(mean_loss)(params, row, label)
        params, state = advance(grads, state, params, weight=count)
    assert error(params, {"table": model.table}, start) < 1e-5


AROUND = {
    "plain": lambda: accumulate(SGD, 3),
    "stock inside": lambda: accumulate(optax.sgd(1.0), 3),
    "in a chain": lambda: optax.chain(optax.identity(), accumulate(SGD, 3)),
    "in a guard": lambda: guard(accumulate(SGD, 3)),
    "in wrappers": lambda: jaxoptim.packed(
        jaxoptim.reduce_on_plateau(jaxoptim.lookahead(jaxoptim.towers({"w": accumulate(SGD, 3)})))
    ),
    "nested": lambda: accumulate(accumulate(SGD, 2), 2, total_steps=3),
}


@pytest.mark.parametrize("kind", AROUND)
def test_the_weight_reaches_accumulate(kind):
    tx, params = AROUND[kind](), ZEROS
    state, update = tx.init(params), jax.jit(tx.update)
    for value, weight in WINDOW:
        updates, state = update(full(value), state, params, weight=weight)
        params = optax.apply_updates(params, updates)
    assert_same(params, full(-7))


def test_rows_a_loss_scale_and_half_precision():
    tx, table = accumulate(guard(SGD, loss_scale=1024.0), 3), jnp.zeros(3)
    state, advance = tx.init(table), jit_step(tx)
    for row, (value, weight) in enumerate(WINDOW):
        scaled = jaxoptim.scale_loss(value, state).astype(jnp.float16)
        rows = jaxoptim.Rows(jnp.array([row]), scaled[None])
        table, state = advance(rows, state, table, weight=1000 * weight)
    np.testing.assert_allclose(table, [-1, 0, -6], rtol=1e-6)


def test_a_sum_is_weighted_and_a_missing_weight_is_one():
    for reduction, expected in (("sum", -16), ("mean", -4)):
        tx = accumulate(SGD, 2, reduction)
        _, state = jaxoptim.step(tx, full(5), tx.init(ZEROS), ZEROS, weight=3)
        assert_same(jaxoptim.step(tx, full(1), state, ZEROS)[0], full(expected))


def test_a_window_without_weight_moves_only_the_schedules():
    tx, params = accumulate(jaxoptim.adamw(weight_decay=1.0), 1), full(1)
    moved, state = jit_step(tx)(full(np.nan), tx.init(params), params, weight=0)
    assert_same(moved, params, rtol=0, atol=0)
    assert (state.inner.count, jaxoptim.slots_by_name(state)["w"]["step"]) == (1, 0)


def test_a_window_goes_from_nnx_through_a_checkpoint_to_linen(tmp_path):
    model = nnx.Dict(w=nnx.Param(jnp.zeros(2)))
    groups = [jaxoptim.Group("all", "SGD", {"lr": 1.0})]
    recipe = jaxoptim.Recipe(groups, accumulation=jaxoptim.Accumulation(3))
    run = Run.start(nnx.state(model), recipe)
    optimizer = run.nnx_optimizer(model)

    def grads(value):
        return jax.tree.map(lambda x: jnp.full_like(x, value), nnx.state(model))

    for value, weight in WINDOW[:2]:
        optimizer.update(model, grads(value), weight=weight)
    jaxoptim.save(tmp_path, Run.from_nnx(model, optimizer, continues=run))
    state = jaxoptim.restore(tmp_path).train_state(None)
    assert_same(state.apply_gradients(grads=grads(8.0), weight=6).params, full(-7))


@pytest.mark.parametrize("weight", [-1, np.nan, np.inf, "3", np.ones(2)], ids=str)
def test_an_invalid_weight_is_reported(weight):
    tx = accumulate(SGD, 1)
    state = tx.init(ZEROS)
    with pytest.raises(ConfigError, match="weight should"):
        tx.update(full(1), state, ZEROS, weight=weight)
    if np.ndim(weight):
        with pytest.raises(ConfigError, match=r"mask\.sum"):
            jit_step(tx)(full(1), state, ZEROS, weight=weight)
    elif not isinstance(weight, str):
        assert np.isnan(jit_step(tx)(full(1), state, ZEROS, weight=weight)[0]["w"]).all()


def test_a_weight_is_refused_where_it_would_be_lost_and_changes_nothing_without_a_window():
    inner = accumulate(SGD, 2)
    for tx in (
        optax.MultiSteps(SGD, 2).gradient_transformation(),
        guard(optax.chain(optax.apply_every(2), optax.sgd(1.0))),
        optax.GradientTransformation(lambda p: inner.init(p), lambda *args: inner.update(*args)),
    ):
        with pytest.raises(ConfigError, match=r"jaxoptim\.accumulate"):
            jaxoptim.step(tx, full(1), tx.init(ZEROS), ZEROS, weight=2)
    assert_same(jaxoptim.step(SGD, full(1), SGD.init(ZEROS), ZEROS, weight=5)[0], full(-1))
