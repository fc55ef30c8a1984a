import json
import pathlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import yaml
from flax import linen, nnx

import jaxoptim
from jaxoptim import ConfigError, LossScale, Recipe, TreeError
from jaxoptim.core.names import named_leaves
from jaxoptim.dialects import cerebras
from jaxoptim.dialects.schema import UnusedKeyWarning
from tests.cases import assert_same, error, jit_step, train
from tests.dialects.third_party import needs, third_party

pytestmark = pytest.mark.filterwarnings("error::jaxoptim.dialects.schema.UnusedKeyWarning")

ENTRIES = (third_party("cerebras_model_zoo.json") or {}).get("entries", [])
needs_zoo = needs(ENTRIES)
RECORDED = json.loads(
    (pathlib.Path(__file__).parents[1] / "data" / "cerebras_runs.json").read_text()
)

RAMP = "initial_learning_rate: 0, end_learning_rate: 1, total_iters: 10"
TAGS = "params: [{params: [a.weight, b.bias], tag: first}, {params: '*.layers.0.*', tag: second}]"


def read(text, **facts):
    return cerebras.translate(yaml.safe_load(text), **facts)


def decay_of(recipe, name, step=0):
    decay = recipe.group_of(name).arguments.get("weight_decay", 0.0)
    return decay(step) if callable(decay) else decay


def probes(entry):
    """A parameter's name for each recorded group."""
    names = {"default": "head.out.weight", "adjust:decoder_kernel": "decoder.ffn.linear.weight"}
    arguments = next(iter(entry["section"]["optimizer"].values()))
    for tag in arguments.get("params", []) if entry["form"] == "trainer" else []:
        names[f"tag:{tag['tag']}"] = tag["params"][0].replace("*", "x")
    if "tag:wd_params" in names:  # Its first pattern is also under a tag for the rate.
        names["tag:wd_params"] = "x.embedding_layer.x.weight"
    return {group: names[group] for group in entry["lr"]}


def zoo_recipe(entry):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UnusedKeyWarning)
        return jaxoptim.read_config(entry["section"])


@needs_zoo
def test_model_zoo_gives_the_recorded_rates():
    assert len(ENTRIES) == 154
    for entry in ENTRIES:
        recipe, steps = zoo_recipe(entry), np.array(entry["steps"])
        assert {group.optimizer for group in recipe.groups} == {entry["optimizer_class"]}
        for group, name in probes(entry).items():
            for key, ours in ("lr", recipe.rate(name, steps)), ("weight_decay", None):
                if key in entry:
                    recorded = np.array(entry[key][group])
                    ours = decay_of(recipe, name, steps) if ours is None else ours
                    assert np.abs(ours - recorded).max() <= 1e-6 * recorded.max(), entry["path"]


@needs_zoo
@pytest.mark.slow
@pytest.mark.parametrize("entry", ENTRIES, ids=lambda e: f"{e['era']}-{e['path'].split('/')[-1]}")
def test_model_zoo_takes_steps(entry):
    recipe = zoo_recipe(entry)
    assert Recipe.from_json(recipe.to_json()) == recipe
    tx, params = recipe.build(), {name: jnp.zeros((2, 3)) for name in probes(entry).values()}
    scale = recipe.loss_scale.initial if recipe.loss_scale else 1.0
    state, advance = tx.init(params), jit_step(tx)
    for _ in range(2):  # Most rates start at 0.
        params, state = advance({name: jnp.full((2, 3), scale) for name in params}, state, params)
    for name, value in params.items():
        assert np.isfinite(value).all()
        assert (value < 0).all() == (recipe.rate(name, 0) + recipe.rate(name, 1) > 0)


@pytest.mark.parametrize("run", RECORDED["runs"], ids=lambda run: run["title"])
def test_a_config_trains_as_it_does_in_cerebras(run):
    def tree(values):
        return {name: jnp.asarray(value) for name, value in values.items()}

    tx = jaxoptim.read_config(run["config"]).build()
    params, _ = train(tx, tree(RECORDED["init"]), map(tree, RECORDED["grads"]))
    assert error(params, run["params"], RECORDED["init"]) < 1e-4  # Cerebras has only float32.


def test_both_forms_give_the_same_groups():
    flat = read("""
        optimizer_type: ADAMW
        beta1: "0.8"
        beta2: 0.9
        weight_decay_rate: 1e-1
        max_gradient_norm: 1
        grad_accum_steps: 2
        learning_rate:
          - {scheduler: linearlr, learning_rate: 0, end_learning_rate: 1, steps: 1e1}
          - {scheduler: PiecewiseConstant, values: [0.5, 0.25], boundaries: [5]}
    """)
    trainer = read(f"""
        trainer:
          init:
            optimizer: {{adamw: {{betas: [0.8, 0.9], weight_decay: 0.1}}}}
            precision: {{max_gradient_norm: 1.0}}
            loop: {{grad_accum_steps: 2}}
            schedulers:
              - SequentialLR:
                  schedulers:
                    - LinearLR: {{{RAMP}}}
                    - PiecewiseConstantLR: {{learning_rates: [0.5, 0.25], milestones: [5]}}
    """)
    assert flat == trainer == Recipe.from_json(flat.to_json())
    assert [flat.rate("w", 2 * update) for update in (5, 10, 15)] == [0.5, 0.5, 0.25]


@pytest.mark.parametrize(("main", "rate"), [("chainedLR", 0.25), ("ChainedScheduler", 0.5)])
def test_main_scheduler(main, rate):
    recipe = read(f"""
        optimizer_type: sgd
        learning_rate:
          - {{scheduler: Linear, {RAMP}, main_scheduler: {main}}}
          - {{scheduler: Step, initial_learning_rate: 3, step_size: 5, gamma: 0.5}}
    """)
    assert recipe.rate("w", 5) == pytest.approx(rate)
    assert bool(recipe.quirks) == (main == "ChainedScheduler")


@pytest.mark.parametrize(
    ("text", "rate"),
    [
        ("{optimizer_type: Lion, learning_rate: 1}", 1.0),
        ("{optimizer_type: Lion}", 1e-4),
        ("{optimizer_type: SGD}", 0.1),
        ("{optimizer_type: SGD, optim_params: {lr: 0.5}}", 0.5),
        ("{Lamb: {lr: '2e-3'}}", 2e-3),
        ("{optimizer: {Lamb: }, schedulers: {ConstantLR: {learning_rate: 0.5}}}", 0.5),
        ("trainer: [{trainer: {init: {optimizer: {SGD: {learning_rate: 0.5}}}}}]", 0.5),
    ],
)
def test_where_the_rate_comes_from(text, rate):
    assert cerebras.detect(yaml.safe_load(text))
    assert read(text).rate("w", 3) == rate


def test_phases_that_differ_need_a_choice():
    text = "trainer: [{init: {optimizer: {SGD: {lr: 1}}}}, {init: {optimizer: {SGD: {lr: 2}}}}]"
    assert read(text, phase=1).rate("w", 0) == 2
    with pytest.raises(ConfigError, match="Pass phase=0"):
        read(text)


class Decoder(linen.Module):
    @linen.compact
    def __call__(self, tokens):
        return linen.Dense(2)(linen.LayerNorm()(linen.Embed(3, 2)(tokens)))


@pytest.mark.parametrize(
    "form", ["{{optimizer_type: AdamW, {}}}", "{{optimizer: {{AdamW: {{{}}}}}}}"]
)
def test_name_rules_fit_torch_and_flax(form):
    keys = "weight_decay: 0.1, adjust_learning_rate: {embedding: 4, decoder_kernel: 0.5}"
    config = yaml.safe_load(form.format(f"learning_rate: 1.0, {keys}"))
    if "optimizer" in config:
        config["schedulers"] = [{"ConstantLR": {"learning_rate": 1.0}}]
    recipe = cerebras.translate(config)
    linen_tree = jax.eval_shape(Decoder().init, jax.random.key(0), jnp.zeros(1, int))
    expected = {
        "Decoder_0.params.Dense_0.bias": (1, 0),
        "Decoder_0.params.Dense_0.kernel": (0.5, 0.1),
        "Decoder_0.params.Embed_0.embedding": (4, 0.1),
        "Decoder_0.params.LayerNorm_0.bias": (1, 0),
        "Decoder_0.params.LayerNorm_0.scale": (1, 0),
    }
    assert set(named_leaves({"Decoder_0": linen_tree})) == set(expected)
    expected |= {
        "decoder.layers.0.linear1.weight": (0.5, 0.1),
        "decoder.layers.0.norm1.weight": (1, 0),
        "word_embeddings.weight": (4, 0.1),
        "h.0.ln_1.weight": (1, 0),
        "bn.weight": (1, 0),
        "attn.weight": (1, 0.1),
        "normal_head.weight": (1, 0.1),
        "head.dense.weight": (1 if "optimizer" in config else 0.5, 0.1),
    }
    assert {n: (recipe.rate(n, 0), decay_of(recipe, n)) for n in expected} == expected


def test_norms_can_be_named_or_found_by_shape():
    text = "{optimizer_type: AdamW, weight_decay: 0.1}"
    params = {"1.weight": np.ones(2), "10.weight": np.ones((2, 2)), "norm.weight": np.ones((2, 2))}
    for recipe in read(text, norms=["1"]), read(text, params=params):
        assert [decay_of(recipe, name) for name in params] == [0, 0, 0.1]
    rms = read(f"{{optimizer: {text}, model: {{norm_type: rmsnorm}}}}")
    assert decay_of(rms, "norm.weight") == 0.1


def test_tags_choose_schedulers():
    text = f"""
        optimizer: {{AdamW: {{lr: 7, weight_decay: 0.1, {TAGS}}}}}
        schedulers:
          - LinearLR: {{{RAMP}, param_group_tags: second}}
          - ConstantLR: {{learning_rate: 3, param_group_tags: [null]}}
          - ConstantWD: {{val: 0.4, param_group_tags: [first]}}
    """
    recipe = read(text)
    expected = {
        "x.a.kernel": (7, 0.4),
        "b.bias": (7, 0.4),
        "x.layers.0.a.weight": (0.5, 0.4),
        "x.layers_0.bias": (0.5, 0),
        "x.layers_01.kernel": (3, 0.1),
    }
    assert {n: (recipe.rate(n, 5), decay_of(recipe, n)) for n in expected} == expected
    with pytest.raises(TreeError, match="tag 'second' matches no parameter"):
        read(text, params={"a.weight": np.ones(2)})


def test_a_models_own_layer_types():
    text = """{optimizer: {SGD: {adjust_learning_rate: {gate: 2, lm_head: 3}}},
               schedulers: [ConstantLR: {learning_rate: 1}]}"""
    recipe = read(text, layer_types={"gate": "*gate.weight"})
    assert [recipe.rate(n, 0) for n in ("gate.kernel", "lm_head.weight", "other")] == [2, 3, 1]


@pytest.mark.parametrize(
    ("precision", "scale", "skips"),
    [
        ("fp16_type: float16, loss_scaling_factor: 128", LossScale.static(128), False),
        ("fp16_type: float16, loss_scaling_factor: 128, enabled: false", None, False),
        ("loss_scaling_factor: dynamic", None, False),
        ("fp16_type: cbfloat16, loss_scaling_factor: dynamic", None, True),
        (
            "fp16_type: Float16, loss_scaling_factor: Dynamic, initial_loss_scale: 1e9",
            LossScale(2**15, 2001, min_scale=2**-14, max_scale=2**15),
            False,
        ),
    ],
)
def test_loss_scaling(precision, scale, skips):
    recipe = read(f"{{optimizer: {{SGD: }}, precision: {{{precision}}}}}")
    assert (recipe.loss_scale, recipe.skip_nonfinite) == (scale, skips)


def test_the_flat_form_scales_unless_the_model_is_bfloat16():
    section = "{optimizer_type: SGD, loss_scaling_factor: dynamic, max_gradient_norm: 0}"
    assert read(section).loss_scale.initial == 2**15
    assert read(f"{{optimizer: {section}, model: {{use_bfloat16: true}}}}").loss_scale is None


def test_each_unused_key_is_named():
    with pytest.warns(UnusedKeyWarning) as caught:
        read(f"""
            optimizer:
              {{optimizer_type: Adam, correct_bias: true, weight_decy: 1, beta1: 0.5,
                adjust_learning_rate: {{embeding: 2}},
                learning_rate: [{{scheduler: Linear, {RAMP}, alpha: 1}}]}}
        """)
    assert {warning.filename for warning in caught} == {__file__}
    assert sorted(str(warning.message) for warning in caught) == [
        "optimizer.adjust_learning_rate.embeding is not used. Did you mean 'embedding'?",
        "optimizer.beta1 is not used. Did you mean 'betas'?",
        "optimizer.correct_bias is not used.",
        "optimizer.learning_rate[0].alpha is not used.",
        "optimizer.weight_decy is not used. Did you mean 'weight_decay'?",
    ]


def flat(keys):
    return f"optimizer: {{optimizer_type: Adam, {keys}}}"


def scheduled(schedulers, arguments=""):
    return f"{{optimizer: {{Adam: {{{arguments}}}}}, schedulers: [{schedulers}]}}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optimizer_type: Lamp", "optimizer_type has the unknown name 'Lamp'. Did you mean 'Lamb'"),
        ("optimizer_type:", "optimizer_type is empty"),
        ("optimizer: {AdmW: {}}", "Did you mean 'AdamW'"),
        ("optimizer: {optimiser_type: Adam, a: 1}", "Is 'optimiser_type' meant for it?"),
        ("{optimizer_type: Adafactor, relative_step: true}", "relative_step can only be False"),
        (flat("beta1: 0.9, beta2: 1"), "optimizer.beta2 should be less than 1"),
        (flat("betas: [0.9, .nan]"), "optimizer.betas[1] should be a number"),
        (flat("learning_rate: -1"), "optimizer.learning_rate should be greater"),
        (flat("learning_rate: []"), "optimizer.learning_rate should have at least 1"),
        (flat("eps: 1, EPS: 2"), "optimizer.EPS is given twice"),
        (
            flat("max_gradient_norm: 1, max_gradient_value: 1"),
            "max_gradient_value cannot be combined with",
        ),
        (flat("loss_scaling_factor: dynamc"), "Did you mean 'dynamic'"),
        (flat("learning_rate: {scheduler: Liner}"), "learning_rate.scheduler has the unknown"),
        (
            flat("learning_rate: [&flat {scheduler: Constant, learning_rate: 1}, *flat]"),
            "optimizer.learning_rate[0].total_iters is missing",
        ),
        (
            flat("learning_rate: {scheduler: Linear, base_lr: -1, end_learning_rate: 0, steps: 1}"),
            "optimizer.learning_rate.base_lr should be greater",
        ),
        (scheduled(f"Linear: {{{RAMP}}}"), "schedulers[0] has the unknown scheduler 'Linear'"),
        (scheduled(f"LinearLR: {{{RAMP}, cycel: 1}}"), "LinearLR.cycel is an unknown key. Did"),
        (
            scheduled(f"LinearLR: {{{RAMP}}}, ConstantLR: {{learning_rate: 1}}"),
            "[1].ConstantLR drives",
        ),
        (scheduled(f"LinearLR: {{{RAMP}, param_group_tags: frist}}", TAGS), "Did you mean 'first'"),
        (
            scheduled(f"SequentialLR: {{schedulers: [LinearLR: {{{RAMP}}}], milestones: [3]}}"),
            "SequentialLR.milestones is [3]",
        ),
        (scheduled("SequentialLR: {schedulers: [ConstantWD: {val: 1}]}"), "cannot be part of"),
        (scheduled("ConstantWD: {val: 1}", "weight_decay: 1"), "has an L2 weight_decay already"),
        (scheduled("", "adjust_learning_rate: {lm_hed: 2}"), "Did you mean 'lm_head'"),
        ("{optimizer: {SGD: }, scheduler: []}", "Did you mean 'schedulers'"),
        ("{optimizer: {SGD: }, precision: {max_grad_norm: 1}}", "Did you mean 'max_gradient_norm'"),
        ("trainer: {init: {model: {}}}", "trainer.init.optimizer is missing"),
    ],
)
def test_errors_name_the_key(text, message):
    with pytest.raises(ConfigError) as caught:
        read(text)
    assert message in str(caught.value)


def test_the_entry_points_agree_with_the_recipe():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.dense, self.norm = nnx.Linear(2, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs)

    section = yaml.safe_load(f"""
        {{optimizer_type: AdamW, weight_decay: 0.5, adjust_learning_rate: {{decoder_kernel: 0.1}},
          learning_rate: {{scheduler: Linear, {RAMP}}}}}
    """)
    model = Model(nnx.Rngs(0))
    groups = cerebras.configure_param_groups(model, section)
    assert groups == [
        dict(params=["dense.kernel"], weight_decay=0.5, adjust_learning_rate=0.1),
        dict(
            params=["dense.bias", "norm.bias", "norm.scale"], weight_decay=0, adjust_learning_rate=1
        ),
    ]
    params = nnx.state(model, nnx.Param)
    grads = [jax.tree.map(jnp.ones_like, params)] * 3
    expected, _ = train(cerebras.translate(section).build(), params, grads)
    assert_same(
        train(cerebras.configure_optimizer(params=groups, **section), params, grads)[0], expected
    )
    assert cerebras.configure_lr_scheduler(section["learning_rate"])(5) == 0.5
    assert cerebras.configure_lr_scheduler("3e-4")(5) == 3e-4


def test_without_groups_everything_decays():
    tx = cerebras.configure_optimizer("sgd", learning_rate=1.0, weight_decay=0.5)
    assert train(tx, {"bias": jnp.ones(())}, [{"bias": jnp.zeros(())}])[0]["bias"] == 0.5


@pytest.mark.parametrize("under", ["", "params."])
def test_a_module_with_more_than_a_gain_is_not_a_norm(under):
    decayed = {"scale": (), "up.scale": (), "up.fc.weight": (2, 3), "q.scale": (2,)}
    decayed["q.kernel"] = (3, 2)
    shapes = decayed | {"up.first.scale": (2,), "last.weight": (2, 3), "last.bias": (2, 3)}
    params = {under + name: np.zeros(shape) for name, shape in shapes.items()}
    recipe = read(flat("weight_decay: 0.1"), params=params)
    assert {name for name in shapes if decay_of(recipe, name)} == decayed.keys()


def test_param_groups_take_a_whole_flat_config_and_a_tree():
    params, config = {"w": np.ones((2, 2))}, yaml.safe_load(flat("weight_decay: 0.1"))
    assert cerebras.configure_param_groups(params, config)[0]["weight_decay"] == 0.1
    with pytest.raises(ConfigError, match="takes the flat form"):
        cerebras.configure_param_groups(params, {"AdamW": {"weight_decay": 0.1}})
    with pytest.raises(TreeError, match="named_parameters"):
        cerebras.configure_param_groups(object(), config)


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("{optimizer: {SGD: }, loop: {grad_accum_step: 4, max_steps: 9}}", "loop.grad_accum_step"),
        ("{optimizer: {SGD: }, max_gradient_value: 1}", "max_gradient_value"),
        ("trainer: {init: {optimizer: {SGD: }}, schedulers: []}", "trainer.schedulers"),
        ("{optimizer: {optimizer_type: SGD}, max_gradient_norm: 1}", "max_gradient_norm"),
    ],
)
def test_a_key_in_the_wrong_place_gets_a_warning(text, key):
    with pytest.warns(UnusedKeyWarning, match=f"^{key} is not used"):
        read(text)


def test_any_phase_may_give_its_length_as_steps():
    halving = "{scheduler: Step, learning_rate: 1, step_size: 2, gamma: 0.5, steps: 5}"
    recipe = read(flat(f"learning_rate: [{halving}, {{scheduler: Constant, learning_rate: 3}}]"))
    assert [recipe.rate("w", step) for step in (4, 5)] == [0.25, 3]


def test_the_recipe_keeps_the_length_of_the_run():
    assert jaxoptim.read_config({"optimizer_type": "SGD"}, total_steps=50).total_steps == 50
