"""On a mesh, Muon gives one device's numbers, and the devices exchange matrices by all-to-alls."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxoptim
from tests.cases import assert_same
from tests.devices.cases import COLLECTIVE
from tests.devices.test_shard_state import assert_sharded_alike, by_step, every_mesh, make_mesh

BOTH = ("data", "model")


def matrices(seed):
    """Three of one wide shape, and one other. The mesh divides neither number."""
    rng, shapes = np.random.default_rng(seed), [(16, 32), (32, 16), (16, 32), (16, 16)]
    return {n: rng.standard_normal(s, np.float32) for n, s in zip("abcd", shapes, strict=True)}


def collectives(tx, mesh, spec, wrap=lambda tx: tx, **extra):
    """Checks a step against one device's, and returns its collectives."""
    params, grads = matrices(0), matrices(1)
    expected = jax.jit(by_step(tx, **extra))(params, tx.init(params), grads)
    tx, (params, grads) = wrap(tx), jax.device_put((params, grads), NamedSharding(mesh, spec))
    arguments = params, tx.init(params), grads
    program = jax.jit(by_step(tx, **extra)).lower(*arguments).compile()
    result = program(*arguments)
    assert_same(result, expected)
    assert_sharded_alike(result[0], params)
    return re.findall(COLLECTIVE, program.as_text())


@every_mesh
@pytest.mark.parametrize(
    "spec", [P(*BOTH), *(pytest.param(s, marks=pytest.mark.slow) for s in (P(BOTH), P(None, BOTH)))]
)
def test_no_matrix_is_gathered(spec, mode):
    found = set(collectives(jaxoptim.muon(0.1), make_mesh(mode), spec))
    assert "all-to-all" in found
    assert found <= {"all-to-all", "collective-permute"}


@pytest.mark.slow
@every_mesh
def test_under_shard_state_with_masks_schedules_and_packing(mode):
    mesh = make_mesh(mode, (4, 1))
    muon = jaxoptim.muon(lambda t: 0.1 + t, eps=lambda t: 1e-7 + t, mask="a", nesterov=False)
    tx, active = (
        jaxoptim.packed(jaxoptim.guard(muon)),
        {"a": True, "b": False, "c": True, "d": True},
    )
    found = collectives(tx, mesh, P(), lambda tx: jaxoptim.shard_state(tx, mesh), active=active)
    assert "all-to-all" in found


@pytest.mark.slow
@every_mesh
def test_without_jit(mode):
    tx, params = jaxoptim.muon(0.1), {"a": matrices(0)["a"]}
    expected = by_step(tx)(params, tx.init(params), params)
    params = jax.device_put(params, NamedSharding(make_mesh(mode), P("data")))
    assert_same(by_step(tx)(params, tx.init(params), params), expected)
