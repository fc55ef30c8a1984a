import copy
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import yaml
from flax import nnx

import jaxoptim
from jaxoptim import ConfigError, Recipe, Rows, TreeError, UnusedKeyWarning
from jaxoptim.dialects import recap
from tests.cases import assert_same, jit_step, torch_params
from tests.dialects.third_party import needs, third_party

CASES = json.loads((Path(__file__).parents[1] / "data/recap_rates.json").read_text())["cases"]
WITH_LOCAL_PROD = third_party("recap_rates.json")

RAMP = {"linear_ramp_to_constant": {"learning_rate": 0.1, "num_ramp_steps": 5}}
PIECES = {"learning_rate_boundaries": [4], "learning_rate_values": [0.5, 0.2]}
CONFIG = {
    "training": {"num_train_steps": 100},
    "model": {
        "large_embeddings": {
            "tables": [{"name": "user", "num_embeddings": 6}],
            "optimizer": {"learning_rate": {"piecewise_constant": PIECES}, "init_learning_rate": 9},
        }
    },
    "optimizer": {
        "adam": {"beta_1": 0.8},
        "multi_task_learning_rates": {
            "tower_learning_rates": {"post.like": RAMP, "reply": {"constant": 0.02}},
            "backbone_learning_rate": {"constant": 0.03},
        },
    },
}
LIKE, REPLY, TABLE = "towers.post__like.weight", "towers.reply.bias", "ebc.embedding_bags.t.weight"
SHAPES = {LIKE: (2, 3), REPLY: (3,), "trunk.weight": (3, 3), TABLE: (6, 2)}
RATES = ("optimizer", "multi_task_learning_rates")


def changed(*path, to):
    config = node = copy.deepcopy(CONFIG)
    for key in path[:-1]:
        node = node[key]
    node[path[-1]] = to
    return config


def ones(*names):
    return {name: jnp.ones(2) for name in names}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_recorded_rates(case):
    steps, peak = np.array(case["steps"]), max(case["lr"])
    recipe = jaxoptim.read_config({"adam": {}, "single_task_learning_rate": case["learning_rate"]})
    for rates in recap.compute_lr(case["learning_rate"], steps), recipe.rate("w", steps):
        np.testing.assert_allclose(rates, case["lr"], rtol=0, atol=1e-12 * peak)
    traced = jax.jit(lambda step: recap.compute_lr(case["learning_rate"], step))(steps)
    np.testing.assert_allclose(traced, case["lr"], rtol=0, atol=1e-6 * peak)
    assert Recipe.from_json(recipe.to_json()) == recipe


def test_rates_by_name():
    rate = jaxoptim.schedule("piecewise_constant", source="recap", **PIECES)
    assert [rate(3), rate(4), rate(2**31 - 1)] == [0.5, 0.2, 0.2]


@needs(WITH_LOCAL_PROD)
def test_local_prod_steps_at_the_recorded_rates():
    recorded = WITH_LOCAL_PROD["local_prod"]
    recipe = jaxoptim.read_config({"optimizer": recorded["optimizer"]})
    names = {task: f"_towers.{task.replace('.', '__')}.kernel" for task in recorded["lr"]}
    for task, name in names.items():
        rates = recipe.rate(name, np.array(recorded["steps"]))
        np.testing.assert_allclose(rates, recorded["lr"][task], rtol=1e-12)
    tx, params = recipe.build(), ones(*names.values())
    step, state, grads = jit_step(tx), tx.init(params), params
    for _ in range(2):
        params, state = step(grads, state, params)
    logged = jaxoptim.metrics(state)
    for task in names:
        assert logged[f"learning_rate/{task}"] == pytest.approx(recorded["lr"][task][1], rel=1e-6)
    assert params[names["recap.engagement.is_replied"]][0] < 1


@pytest.mark.parametrize(("every", "rows"), [(None, False), (None, True), (3, True)])
def test_training_follows_recaps_loop(every, rows, x64):
    rng = np.random.default_rng(0)
    params = {name: jnp.asarray(rng.standard_normal(shape)) for name, shape in SHAPES.items()}
    theirs = torch_params(params)
    rates = {
        LIKE: lambda s: min(0.1, 0.1 * s / 5),
        REPLY: lambda s: 0.02,
        "trunk.weight": lambda s: 0.03,
        TABLE: lambda s: 0.5 if s < 4 else 0.2,
    }
    optimizers = {n: torch.optim.Adam([p], betas=(0.8, 0.999), eps=1e-7) for n, p in theirs.items()}
    optimizers[TABLE] = torch.optim.SGD([theirs[TABLE]])
    for name, param in theirs.items():  # torchrec's init_state.
        param.grad = torch.zeros_like(param)
        optimizers[name].step()

    config = changed("training", "gradient_accumulation", to=every)
    tx = recap.build_optimizer(params, config)
    state, step, window = tx.init(params), jit_step(tx), every or 1
    for s in range(11):
        grads = {name: rng.standard_normal(shape) for name, shape in SHAPES.items()}
        lookup = Rows(rng.integers(0, 6, 4), rng.standard_normal((4, 2)))
        grads[TABLE] = np.array(lookup.to_dense(6))
        for name, optimizer in optimizers.items():
            theirs[name].grad += torch.tensor(grads[name]) / window
            if (s + 1) % window == 0:
                optimizer.param_groups[0]["lr"] = rates[name](s)
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
        params, state = step(grads | {TABLE: lookup} if rows else grads, state, params)
        assert_same(params, theirs, rtol=1e-12, atol=1e-13)


def test_first_update_is_one_count_ahead():
    params = ones("w")
    tx = recap.build_optimizer(params, {"adam": {}, "single_task_learning_rate": {"constant": 1}})
    assert tx.update(params, tx.init(params), params)[0]["w"][0] == pytest.approx(-0.744, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "group"),
    [
        ("params.towers.post__like.Dense_0.kernel", "post.like"),
        ("reply.kernel", "backbone"),
        ("towers.reply_author.kernel", "backbone"),
        ("ebc.embedding_bags.item.embedding", "dense_ebc"),
        ("tables.user.embedding", "dense_ebc"),
        ("user.embedding", "dense_ebc"),
        ("small.weekday.embedding", "backbone"),
        ("towers.reply.embedding_bags.t.weight", "reply"),
    ],
)
def test_groups_by_name(name, group):
    assert jaxoptim.read_config(CONFIG).group_of(name).name == group


def test_own_globs_on_an_nnx_model():
    rngs = nnx.Rngs(0)
    model = nnx.Dict(
        like=nnx.Linear(1, 1, rngs=rngs),
        reply=nnx.Linear(1, 1, rngs=rngs),
        words=nnx.Embed(3, 1, rngs=rngs),
    )
    facts = dict(towers={"post.like": "like.*", "reply": ["reply.*"]}, embeddings="*.embedding")
    optimizer = nnx.Optimizer(model, recap.build_optimizer(model, CONFIG, **facts), wrt=nnx.Param)
    before = model.words.embedding[...]
    optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model, nnx.Param)))
    np.testing.assert_allclose(model.words.embedding[...], before - 0.5, rtol=1e-6)


def test_tasks_named_like_recaps_own_groups_keep_their_rates():
    towers = {"backbone": {"constant": 1.0}, "dense_ebc": {"constant": 2.0}}
    recipe = recap.translate(changed(*RATES, "tower_learning_rates", to=towers))
    names = ["t.backbone.w", "t.dense_ebc.w", "trunk.w", TABLE]
    assert [recipe.rate(name, 0) for name in names] == [1.0, 2.0, 0.03, 0.5]


@pytest.mark.parametrize(
    ("config", "names", "message"),
    [
        (CONFIG, [LIKE, REPLY, "a.post__like.reply.w"], "'post.like' and 'reply' both claim"),
        (CONFIG, [LIKE, "trunk.w"], r"'\*.reply.\*' matches no parameter"),
        (CONFIG["optimizer"], SHAPES, f"{TABLE}.*large_embeddings.optimizer.learning_rate"),
        (changed(*RATES, "backbone_learning_rate", to=None), SHAPES, "trunk.*backbone_learning"),
    ],
)
def test_parameters_that_do_not_fit(config, names, message):
    with pytest.raises(TreeError, match=message):
        recap.build_optimizer(ones(*names), config)


@pytest.mark.parametrize(
    ("name", "section", "arguments"),
    [
        ("Adam", {"lr": 0.5}, {"eps": 1e-7}),
        ("SGD", {"lr": 0.5, "momentum": "0.9"}, {"momentum": 0.9}),
        ("Adagrad", {"lr": 0.5}, {"eps": 0}),
    ],
)
def test_generic_config(name, section, arguments, x64):
    recipe = jaxoptim.read_config({"learning_rate": RAMP, name.lower(): section})
    tx, params = recipe.build(), ones("w")
    theirs = torch_params(params)
    optimizer = getattr(torch.optim, name)(theirs.values(), **arguments)
    state, step = tx.init(params), jit_step(tx)
    for s, grad in enumerate(np.random.default_rng(0).standard_normal((8, 2))):
        theirs["w"].grad, optimizer.param_groups[0]["lr"] = torch.tensor(grad), min(0.1, s / 50)
        optimizer.step()
        params, state = step({"w": grad}, state, params)
    assert_same(params, theirs, rtol=1e-12, atol=0)
    assert recap.translate({name.lower(): section}).rate("w", 3) == 0.5


def test_generic_adagrad_survives_a_zero_gradient():
    tx, params = recap.translate({"adagrad": {"lr": 0.1}}).build(), ones("w")
    updates, _ = tx.update({"w": jnp.array([0.0, 2.0])}, tx.init(params), params)
    np.testing.assert_allclose(updates["w"], [0, -0.1], rtol=1e-6)


def test_a_file_gives_the_mappings_recipe(tmp_path):
    path = tmp_path / "recap.yaml"
    path.write_text(yaml.safe_dump(CONFIG, sort_keys=False).replace("0.03", "3e-2"))
    assert jaxoptim.read_config(path) == recap.translate(CONFIG)


@pytest.mark.parametrize(("every", "count"), [(None, 1), (1, 2), (2, 2), (4, 3)])
def test_only_the_quirks_that_apply_to_the_config_are_listed(every, count):
    assert len(recap.translate(CONFIG, gradient_accumulation=every).quirks) == count


COSINE = dict(learning_rate=1, final_learning_rate=0, num_ramp_steps=5, final_num_steps=5)
BACKBONE = (*RATES, "backbone_learning_rate")


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("optimizer", "adam"), None, "optimizer.adam is missing"),
        (("optimizer", "adam", "beta1"), 0.9, "adam.beta1 is an unknown key.*'beta_1'"),
        (("optimizer", "adam", "beta_2"), 1, "adam.beta_2 should be less than 1"),
        (("optimizer", "single_task_learning_rate"), RAMP, "optimizer should set exactly one"),
        (RATES, None, "exactly one of multi_task_learning_rates.*has none"),
        (BACKBONE, {"constant": float("nan")}, "backbone_learning_rate.constant should be a num"),
        (BACKBONE, {"constant": 1, **RAMP}, "has constant and linear_ramp_to_constant"),
        (BACKBONE, {"constnat": 1}, "constnat is an unknown key.*'constant'"),
        (BACKBONE, {"linear_ramp_to_cosine": COSINE}, "cosine.final_num_steps should be above"),
        (
            BACKBONE,
            {"piecewise_constant": PIECES | {"learning_rate_values": [1]}},
            "piecewise_constant.learning_rate_values should hold 2 rates",
        ),
        (("training", "gradient_accumulation"), 0, "training.gradient_accumulation should be"),
        (("training", "gradient_acumulation"), 2, "Did you mean 'gradient_accumulation'"),
    ],
)
def test_bad_configs(path, value, message):
    with pytest.raises(ConfigError, match=message):
        jaxoptim.read_config(changed(*path, to=value))


def test_a_misspelled_training_section_is_refused():
    with pytest.raises(ConfigError, match=r"trainng is an unknown key.*'training'"):
        jaxoptim.read_config({"optimizer": CONFIG["optimizer"], "trainng": {}})


def test_a_training_section_makes_a_lone_name_recaps_in_any_case():
    configs = (
        {"optimizer": {name: {"lr": 0.1}}, "training": {"gradient_accumulation": 4}}
        for name in ("adam", "Adam")
    )
    clean, capital = map(jaxoptim.read_config, configs)
    assert clean == capital


def twhin(
    user="{sgd: {lr: 0.3}, learning_rate: {constant: 0.3}}", training="{num_train_steps: 10}"
):
    return yaml.safe_load(f"""
        runtime: {{enable_amp: false}}
        training: {training}
        model:
          translation_optimizer: {{adam: {{lr: 0.2}}}}
          embeddings:
            tables:
            - {{name: user, data_type: fp32, optimizer: {user}}}
            - {{name: new_user, optimizer: {{adagrad: {{lr: 0.4, eps: 1e-8}}}}}}
    """)


@pytest.mark.filterwarnings("error::jaxoptim.UnusedKeyWarning")
@pytest.mark.parametrize("table", ["ebc.embedding_bags.{}.weight", "{}.embedding"])
def test_twhin_has_an_optimizer_for_each_table_and_the_translations(table, x64):
    names = [table.format("user"), table.format("new_user"), "all_trans_embs"]
    params = ones(*names)
    theirs = torch_params(params)
    user, new_user, translations = ([theirs[name]] for name in names)
    optimizers = [torch.optim.SGD(user, 0.3), torch.optim.Adagrad(new_user, 0.4, eps=1e-8)]
    optimizers.append(torch.optim.Adam(translations, 0.2, eps=1e-7))
    translations[0].grad = torch.zeros_like(translations[0])  # torchrec's init_state.
    optimizers[-1].step()
    for param in theirs.values():
        param.grad = torch.ones_like(param)
    for optimizer in optimizers:
        optimizer.step()

    recipe = jaxoptim.read_config(twhin())
    assert recipe.total_steps == 10
    assert recipe.groups == jaxoptim.read_config(twhin()["model"]).groups
    tx = recipe.build()
    assert_same(jaxoptim.step(tx, params, tx.init(params), params)[0], theirs, rtol=1e-12, atol=0)


def test_a_table_with_its_own_optimizer_must_be_found():
    params = ones("people", "new_user.embedding", "all_trans_embs")
    with pytest.raises(TreeError, match=r"new_user.* matches no parameter"):
        recap.build_optimizer(ones("user.embedding"), twhin())
    assert recap.translate(twhin(), towers={"user": "people"}).rate("people", 0) == 0.3
    with pytest.raises(ConfigError, match="towers="):
        recap.build_optimizer(params, twhin(), embeddings="people")
    recap.build_optimizer(params, twhin(), towers={"user": "people"})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"user": "{sgd: {lr: 0.3}, learning_rate: {constant: 9}}"}, "no scheduler.*stays 0.3"),
        ({"user": "{adam: {lr: 0.3}}"}, r"tables\[0\].optimizer.adam is not applied.*fused"),
        ({"training": "{gradient_accumulation: 2}"}, "steps them at every batch"),
    ],
)
def test_twhin_warns_of_what_differs(changes, message):
    with pytest.warns(UnusedKeyWarning, match=message):
        assert jaxoptim.read_config(twhin(**changes)).rate("user.embedding", 5) == 0.3


def test_recaps_tables_choose_their_optimizers():
    tables = [{"name": "user", "optimizer": {"sgd": {"lr": 3}}}, {"name": "item"}]
    section = {"tables": tables, "optimizer": {"adagrad": {}, "learning_rate": {"constant": 2}}}
    recipe = jaxoptim.read_config(changed("model", "large_embeddings", to=section))
    groups = map(recipe.group_of, ["embedding_bags.user.weight", "item.embedding", "trunk.w"])
    assert [(group.optimizer, group.rate(0)) for group in groups] == [
        ("SGD", 3),
        ("Adagrad", 2),
        ("Adam", 0.03),
    ]


@pytest.mark.parametrize("key", ["rowwise_adagrad", "row_wise_adagrad", "RowWiseAdagrad"])
def test_a_table_may_choose_row_wise_adagrad(key):
    params = {"user.embedding": jnp.ones((2, 2)), "new_user.embedding": jnp.ones((2, 2))}
    grads = jax.tree.map(lambda _: jnp.array([[1.0, 7.0], [0.0, 0.0]]), params)
    shared = {"optimizer": {key: {}, "learning_rate": {"constant": 0.5}}}
    generic = {"optimizer": {"sgd": {"lr": 1}}, "model": {"large_embeddings": shared}}
    for recipe in (
        jaxoptim.read_config(twhin(f"{{{key}: {{lr: 0.5}}}}")),
        jaxoptim.read_config(generic, embeddings="user.*"),
    ):
        tx = recipe.build()
        table = jaxoptim.step(tx, grads, tx.init(params), params)[0]["user.embedding"]
        # The first row's root mean square is 5.
        np.testing.assert_allclose(table, [[0.9, 0.3], [1, 1]], rtol=1e-6)
