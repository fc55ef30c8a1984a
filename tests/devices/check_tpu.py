"""The TPU compiler's programs and counts. Nothing runs on a TPU. Start it by `run_tpu`."""

import functools
import math
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import topologies
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, Mesh, NamedSharding, SingleDeviceSharding
from jax.sharding import PartitionSpec as P

import jaxoptim
from jaxoptim.core import elementary
from jaxoptim.core.registry import OPTIMIZERS
from tests.cases import build, every_optimizer
from tests.devices.cases import COLLECTIVE, RECIPES, SCHEDULE_CASES, WRAPPERS, model_shapes

if os.environ.get("TPU_SKIP_MDS_QUERY") != "1":
    pytest.exit("Start these checks by tests/devices/run_tpu, which keeps libtpu off the network.")

both_dtypes = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
LARGE = (8192, 8192)  # Smaller leaves fit on the chip, and their prefetches would be counted too.


@functools.cache
def devices(topology):
    return topologies.get_topology_desc(topology, "tpu").devices


def placed(tree, topology="v5e:2x2"):
    sharding = SingleDeviceSharding(devices(topology)[0])
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def stepper(tx, extra=None, **options):
    def advance(params, state, grads):
        return jaxoptim.step(tx, grads, state, params, **extra or {})

    return jax.jit(advance, donate_argnums=(0, 1), **options)


def compiled(tx, params, grads=None):
    arguments = params, jax.eval_shape(tx.init, params), grads or params
    return stepper(tx).lower(*placed(arguments)).compile()


def assert_portable(function, arguments, topology="v5e:2x2"):
    """It compiles for the TPU, without float64, a coarse exp or the host."""
    program = function.lower(*placed(arguments, topology)).compile().as_text()
    # The compiler's rewrites must keep the request for an accurate exp and expm1.
    assert all("highest" in line for line in re.findall(r" exponential\S*\(.*", program))
    assert not re.findall(r"\bf64\[|callback|is_host_transfer|outfeed", program)


def assert_step_is_portable(tx, dtype, topology="v5e:2x2", extra=None):
    params = model_shapes(dtype)
    assert_portable(stepper(tx, extra), (params, jax.eval_shape(tx.init, params), params), topology)


@every_optimizer
@both_dtypes
def test_every_optimizer_compiles(entry, dtype):
    assert_step_is_portable(build(entry), dtype)


def test_the_accurate_functions_reach_the_chip():
    advance = jax.jit(lambda x: (elementary.expm1(x), elementary.power(x, 0.3)))
    program = advance.lower(placed(jax.ShapeDtypeStruct((8,), "float32"))).compile().as_text()
    for name in ("exponential", "exponential-minus-one"):
        assert re.search(rf" {name}\(.*mode=highest", program)


@both_dtypes
def test_the_line_search_compiles(dtype):
    def loss(params):
        return sum(jnp.sum(jnp.cos(p).astype(float)) for p in params.values())

    tx = jaxoptim.lbfgs(memory_size=5, line_search_fn="strong_wolfe")
    assert_step_is_portable(tx, dtype, extra={"value_fn": loss})


@pytest.mark.parametrize("name", SCHEDULE_CASES)
def test_every_schedule_compiles(name):
    assert_portable(jax.jit(SCHEDULE_CASES[name]), (jax.ShapeDtypeStruct((), "int32"),))


@pytest.mark.parametrize("name", WRAPPERS)
@both_dtypes
def test_every_wrapper_compiles(name, dtype):
    assert_step_is_portable(WRAPPERS[name](jaxoptim.adamw()), dtype, extra={"value": 1.0})


@pytest.mark.parametrize("source", RECIPES)
@both_dtypes
def test_a_recipe_of_each_dialect_compiles(source, dtype):
    assert_step_is_portable(RECIPES[source].build(), dtype)


@pytest.mark.parametrize("topology", ["v4:2x2x1", "v6e:2x2"])
@pytest.mark.parametrize("name", ["adamw", "adafactor", "muon", "lamb"])
def test_other_generations(name, topology):
    tx = getattr(jaxoptim, name)(jaxoptim.schedules.one_cycle(0.1, 1000))
    for wrapper in ("master_weights", "guard", "accumulate"):
        tx = WRAPPERS[wrapper](tx)
    assert_step_is_portable(tx, "bfloat16", topology)


def test_matrix_products_lose_nothing_to_the_default_precision():
    for entry in OPTIMIZERS:
        tx, params = build(entry), model_shapes("float32")
        text = (
            stepper(tx).lower(*placed((params, jax.eval_shape(tx.init, params), params))).as_text()
        )
        for product in re.findall(r"stablehlo\.dot_general.*", text):
            # Muon's operands are rounded to bfloat16 by its definition, and summed in float32.
            assert re.search(r"bf16>, tensor<\S+bf16>\) -> tensor<\S+f32>|HIGHEST", product), entry


def bytes_a_parameter(tx):
    """What a float32 step moves, and its floor: read θ, g and each slot, write θ and each slot."""
    params = {name: jax.ShapeDtypeStruct(LARGE, "float32") for name in "ab"}
    program, count = compiled(tx, params), 2 * math.prod(LARGE)
    assert program.memory_analysis().temp_size_in_bytes < 0.02 * count
    slots = sum(leaf.shape == LARGE for leaf in jax.tree.leaves(jax.eval_shape(tx.init, params)))
    return round(program.cost_analysis()["bytes accessed"] / count, 1), 12 + 8 * slots / 2


# These reduce over a tensor before they can move it, which takes another pass.
TWO_PASSES = {"Adafactor", "Lamb", "Lars", "LBFGS", "Muon", "RowWiseAdagrad", "SparseAdam"}
ELEMENTWISE = [e for e in OPTIMIZERS if e.name not in TWO_PASSES and e.source != "pretrained_bert"]


@pytest.mark.parametrize("entry", ELEMENTWISE, ids=lambda e: f"{e.source}.{e.name}")
def test_an_elementwise_rule_is_at_its_floor_and_a_guard_adds_one_read(entry):
    moved, floor = bytes_a_parameter(build(entry))
    assert moved == floor
    guarded = jaxoptim.guard(build(entry), 1.0, loss_scale="dynamic")
    assert bytes_a_parameter(guarded)[0] == floor + 4


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (jaxoptim.adamw(), 28),
        (jaxoptim.towers({"a": jaxoptim.adamw(0.1)}, jaxoptim.adamw()), 28),
        (jaxoptim.guard(jaxoptim.towers({"a": jaxoptim.adamw(0.1)}, jaxoptim.adamw()), 1.0), 32),
        (jaxoptim.lamb(weight_decay=0.1), 40),
        (jaxoptim.optimizer("Lamb", "timm"), 44),  # Its joint norm reads g once more.
        (jaxoptim.optimizer("Lars", "timm", momentum=0.9, weight_decay=0.1), 28),
        (jaxoptim.adafactor(), 24),
        (jaxoptim.bert_adam(0.1), 32),
        (jaxoptim.sparse_adam(), 32),
    ],
)
def test_bytes_a_parameter(tx, expected):
    assert bytes_a_parameter(tx)[0] == expected


CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (optax.adamw(0.1), 28),
        (optax.apply_if_finite(CLIPPED, 5), 48),
        (optax.lamb(0.1, weight_decay=0.1), 48),
        (optax.MultiSteps(optax.adamw(0.1), 4), 44),
    ],
)
def test_optaxs_bytes_are_those_in_the_manual(tx, expected):
    def advance(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = {name: jax.ShapeDtypeStruct(LARGE, "float32") for name in "ab"}
    arguments = placed((params, jax.eval_shape(tx.init, params), params))
    program = jax.jit(advance, donate_argnums=(0, 1)).lower(*arguments).compile()
    assert round(program.cost_analysis()["bytes accessed"] / (2 * math.prod(LARGE)), 1) == expected


def test_a_micro_batch_that_only_accumulates_leaves_the_slots_alone():
    tx = jaxoptim.accumulate(jaxoptim.guard(jaxoptim.adamw(), 1.0), 4)
    text = compiled(tx, {"w": jax.ShapeDtypeStruct(LARGE, "float32")}).as_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) .*?{\n(.*?)^}", text, re.M | re.S))
    idle = re.search(r"conditional\(.*branch_computations={(%\S+),", text)[1]

    def passes(body):
        return re.findall(r"= \(?f32\[8192,8192\]\S*.*? (fusion|copy|copy-start)\(", body)

    assert passes(bodies[idle]) == []
    assert passes(text[text.index("ENTRY") :]) == ["fusion"]  # It adds the gradient to the total.


def rows_cost(name, height, width, layout=None):
    tx, table = jaxoptim.optimizer(name), jax.ShapeDtypeStruct((height, width), "float32")
    rows = jaxoptim.Rows(
        jax.ShapeDtypeStruct((4096,), "int32"), jax.ShapeDtypeStruct((4096, width), "float32")
    )
    arguments = placed((table, jax.eval_shape(tx.init, table), rows))
    formats = jax.tree.map(
        lambda x: Format(layout if x.shape == table.shape else None, x.sharding), arguments
    )
    advance = stepper(tx, in_shardings=formats, out_shardings=formats[:2])
    program = advance.lower(*arguments).compile()
    assert program.memory_analysis().temp_size_in_bytes < 10**7
    return program.cost_analysis()["bytes accessed"]


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam"])
@pytest.mark.parametrize(("width", "layout"), [(128, None), (64, Layout(major_to_minor=(0, 1)))])
def test_rows_cost_the_same_at_any_height_and_copy_no_table(name, width, layout):
    short, tall = (rows_cost(name, height, width, layout) for height in (10**6, 8 * 10**6))
    assert tall == pytest.approx(short, rel=0.01)


def test_seven_billion_parameters_on_a_pod_of_256():
    chips = np.array(devices("v5e:16x16")).reshape(16, 16)
    mesh = Mesh(chips, ("data", "model"), axis_types=(AxisType.Explicit,) * 2)
    shapes = {"embed": (32000, 4096), "head": (32000, 4096)}
    for layer in range(34):
        shapes |= {f"{layer}.{name}": (4096, 4096) for name in "qkvo"}
        shapes |= {f"{layer}.{name}": (4096, 11008) for name in ("gate", "up", "down")}
        shapes[f"{layer}.scale"] = (4096,)
    count = sum(map(math.prod, shapes.values()))
    assert count > 7e9

    def leaf(shape):
        spec = P("data", "model") if len(shape) == 2 else P()
        return jax.ShapeDtypeStruct(shape, "bfloat16", sharding=NamedSharding(mesh, spec))

    params = {name: leaf(shape) for name, shape in shapes.items()}
    tx = jaxoptim.guard(jaxoptim.master_weights(jaxoptim.adamw(mask="!*.scale")), 1.0)
    state = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=leaf(x.shape).sharding),
        jax.eval_shape(tx.init, params),
    )
    program = stepper(tx).lower(params, state, params).compile()
    assert re.findall(COLLECTIVE, program.as_text()) == ["all-reduce"]
    # A chip holds its share of θ and g in bfloat16, and of the masters and both moments.
    assert program.memory_analysis().argument_size_in_bytes == pytest.approx(
        16 * count / 256, rel=0.15
    )
