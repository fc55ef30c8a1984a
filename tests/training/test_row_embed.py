"""`RowEmbed` against torch's sparse embeddings, and against `nnx.Embed`."""

import subprocess
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import bridges
import jaxoptim
from jaxoptim import RowEmbed, Rows
from jaxoptim.core import compat

pytestmark = pytest.mark.filterwarnings("error:.*(is dense|takes no Rows)")


class Recommender(nnx.Module):
    def __init__(self, embed=RowEmbed, height=12):
        rngs = nnx.Rngs(0)
        self.user, self.item = embed(height, 4, rngs=rngs), embed(height, 4, rngs=rngs)
        self.head = nnx.Linear(4, 1, rngs=rngs)


class TorchRecommender(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.user = torch.nn.Embedding(12, 4, sparse=True)
        self.item = torch.nn.EmbeddingBag(12, 4, mode="sum", sparse=True)
        self.head = torch.nn.Linear(4, 1)

    def forward(self, batch):
        user = self.user(batch["user"]) + self.user(batch["friend"])
        return self.head(user * self.item(batch["items"]))[:, 0]


def errors(model, batch):
    user = model.user(batch["user"]) + model.user(batch["friend"])
    return (model.head(user * model.item(batch["items"]).sum(1))[:, 0] - batch["y"]) ** 2


def loss_fn(model, batch):
    return {"click": errors(model, batch)}


def make_batches(count):
    rng = np.random.default_rng(0)
    shapes = {"user": 8, "friend": 8, "items": (8, 3)}
    return [
        {key: rng.integers(0, 12, shape, np.int32) for key, shape in shapes.items()}
        | {"y": rng.normal(size=8).astype(np.float32)}
        for _ in range(count)
    ]


def trained(embed, tx, loss_fn=loss_fn, **options):
    model = Recommender(embed)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    step = jaxoptim.multitask_step(loss_fn, ["click"], **options)
    for batch in make_batches(3):
        step(model, optimizer, batch)
    return jax.tree.leaves(nnx.state(model))


def assert_close(ours, theirs, atol=1e-6):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=atol)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("name", ["SparseAdam", pytest.param("Adagrad", marks=pytest.mark.slow)])
def test_a_run_with_an_embedding_and_a_bag_continues_as_in_torch(name):
    torch.manual_seed(0)
    original, batches = TorchRecommender(), make_batches(8)
    original.head.requires_grad_(False)
    tables = [original.user.weight, original.item.weight]
    optimizer = getattr(torch.optim, name)(tables, lr=0.05)

    def train(batches):
        for batch in jax.tree.map(torch.from_numpy, batches):
            optimizer.zero_grad()
            ((original(batch) - batch["y"]) ** 2).mean().backward()
            optimizer.step()

    train(batches[:3])
    model = Recommender()
    run = bridges.from_torch(original, optimizer, like=model)
    jaxoptim.learn(model, run, loss_fn, batches, ["click"], progress=False)
    train(batches[3:])
    assert_close([model.user, model.item], [table.detach().numpy() for table in tables], 2e-6)


@pytest.mark.slow
def test_the_gradient_has_the_rows_of_each_lookup_that_the_loss_uses():
    def loss(model, indices):
        model.calls[...] += 1
        ignored = jax.lax.stop_gradient(model.user(np.array([9])))
        rows = model.user(indices) * model.user(np.array([1, -1])) + ignored
        return rows.sum(), rows

    model, dense, indices = Recommender(), Recommender(nnx.Embed), np.array([[1, 1], [3, 1]])
    model.calls, dense.calls = nnx.BatchStat(jnp.zeros(())), nnx.BatchStat(jnp.zeros(()))
    result, grads = jaxoptim.value_and_grad(loss, has_aux=True)(model, indices)
    expected, dense_grads = nnx.value_and_grad(loss, has_aux=True)(dense, indices)
    rows, unused = (compat.get_value(grads[n]["embedding"]) for n in ("user", "item"))
    assert isinstance(rows, Rows)
    assert rows.indices.tolist() == [1, 1, 3, 1, 1, -1]
    assert unused is None
    assert model.calls[...] == 1
    assert_close((result, rows.to_dense(12)), (expected, dense_grads["user"]))

    optimizer = nnx.Optimizer(model, jaxoptim.sgd(1.0), wrt=nnx.Param)
    optimizer.update(model, grads)
    assert_close(model.user, dense.user.embedding[...] - rows.to_dense(12))


def tied(model, batch):
    return {"click": errors(model, batch) + model.item.attend(model.user(batch["user"])).mean(1)}


def mapped(model, batch):
    return {"click": errors(model, batch) + jax.vmap(model.user)(batch["user"]).sum(1)}


def only_users(model, batch):
    return {"click": model.user(batch["user"]) ** 2}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


MIXED = jaxoptim.towers({"user.*": jaxoptim.adamw(0.1), ("item.*", "head.*"): jaxoptim.sgd(0.1)})
WRAPPED = jaxoptim.accumulate(jaxoptim.guard(jaxoptim.adagrad(0.1), 0.1), 2)
ROW_WISE = jaxoptim.towers(
    {"*.embedding": jaxoptim.optimizer("RowWiseAdagrad", "torchrec", lr=0.1)}, jaxoptim.sgd(0.1)
)


@pytest.mark.parametrize(
    ("tx", "loss_fn", "options", "warning"),
    [
        slow(jaxoptim.sgd(0.1), tied, {}, None),
        (jaxoptim.sgd(0.1), mapped, {}, "'user.embedding' is dense"),
        slow(MIXED, loss_fn, {}, "optimizer of 'user.embedding' takes no Rows"),
        slow(optax.chain(optax.clip(1), jaxoptim.sgd(0.1)), loss_fn, {}, "takes no Rows"),
        slow(WRAPPED, loss_fn, {}, None),
        slow(ROW_WISE, loss_fn, {}, None),
        slow(jaxoptim.sgd(0.1, momentum=0.9), only_users, {}, None),
        slow(jaxoptim.sgd(1e-4), loss_fn, {"compute_dtype": jnp.bfloat16}, None),
    ],
)
def test_it_trains_as_a_dense_table_does(tx, loss_fn, options, warning):
    with pytest.warns(UserWarning, match=warning) if warning else warnings.catch_warnings():
        ours = trained(RowEmbed, tx, loss_fn, **options)
    assert_close(ours, trained(nnx.Embed, tx, loss_fn, **options))


@pytest.mark.parametrize("dtype", [None, slow(jnp.bfloat16)])
def test_a_step_makes_no_array_as_large_as_a_table(dtype):
    graph, params = nnx.split(nnx.eval_shape(lambda: Recommender(height=1_000_000)))
    tx = jaxoptim.guard(jaxoptim.adagrad(0.1), 1.0)
    step = jaxoptim.multitask_step(loss_fn, ["click"], compute_dtype=dtype)

    def advance(params, state, batch):
        model = nnx.merge(graph, params)
        optimizer = jaxoptim.Run(params, {}, tx, state, 0).nnx_optimizer(model)
        step(model, optimizer, batch)
        return nnx.state(model), jax.tree.leaves(optimizer.opt_state)

    lowered = jax.jit(advance, donate_argnums=(0, 1)).lower(
        params, jax.eval_shape(tx.init, params), make_batches(1)[0]
    )
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 100_000


@pytest.mark.parametrize("height", [1, 5])
def test_a_lookup_equals_that_of_nnx_embed(height):
    ours, theirs = (
        embed(height, 3, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)) for embed in (RowEmbed, nnx.Embed)
    )
    indices = jnp.array([[0, -1], [4, 7]])
    assert ours(indices).dtype == jnp.bfloat16
    np.testing.assert_array_equal(*(table(indices).astype(float) for table in (ours, theirs)))
    with pytest.raises(jaxoptim.TreeError, match="integers"):
        ours(jnp.ones(2))


@pytest.mark.slow
def test_a_table_that_is_cut_by_rows_is_never_gathered():
    command = [sys.executable, "-m", "tests.training.on_sharded_tables"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], timeout=600)
