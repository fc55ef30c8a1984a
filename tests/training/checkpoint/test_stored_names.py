"""A checkpoint's keys do not depend on what the classes of states are called."""

import collections
import functools
import json
import shutil

import jax.numpy as jnp
import optax
import pytest

import jaxoptim
from jaxoptim import Run, TreeError, restore, save
from jaxoptim.training.checkpoint.stored_names import OPTAX_STATES
from jaxoptim.transforms.guard import GuardState
from tests.training.runs import advance, assert_same, assert_same_run, small_params
from tests.training.test_format_1 import FIXTURE


def test_optax_exports_each_state_that_has_a_stored_name():
    assert [name for name in OPTAX_STATES if not hasattr(optax, name)] == []


def test_the_keys_of_optax_states_never_change(tmp_path):
    tx = optax.MultiSteps(optax.adam(lambda step: 0.1), 2).gradient_transformation()
    save(tmp_path, Run.start({"w": jnp.ones(2)}, tx))
    manifest = json.loads(next(tmp_path.glob("*/jaxoptim.json")).read_text())
    assert set(manifest["checkpoint"]["leaves"]["opt_state"]) == {
        *("optax.adam:count", "optax.adam:mu:w", "optax.adam:nu:w", "optax.schedule:count"),
        *(f"optax.multi_steps:{field}" for field in ("mini_step", "gradient_step", "acc_grads:w")),
    }


def test_renamed_classes_open_both_formats(tmp_path, request):
    tx = jaxoptim.guard(optax.adam(0.1), max_norm=1.0)
    save(tmp_path, run := advance(Run.start(small_params(), tx), 1))
    old = restore(FIXTURE)
    for cls in (GuardState, optax.ScaleByAdamState):
        request.addfinalizer(functools.partial(setattr, cls, "__name__", cls.__name__))
        cls.__name__ = "Renamed"
    for restored, expected in [(restore(tmp_path, tx=tx), run), (restore(FIXTURE), old)]:
        assert_same_run(restored, expected)
        assert restored.notes == expected.notes


def test_a_user_defined_state_is_stored_by_its_field_names(tmp_path):
    def stage(name, field, value):
        state = collections.namedtuple(name, [field])(jnp.full(2, value))
        return optax.GradientTransformation(lambda _: state, lambda u, s, _=None: (u, s))

    save(tmp_path, Run.start(small_params(), stage("Before", "total", 3.0)))
    restored = restore(tmp_path, tx=stage("After", "total", 0.0))
    assert_same(restored.opt_state.total, jnp.full(2, 3.0))
    with pytest.raises(TreeError, match=r"needs '\(mean\):mean'"):
        restore(tmp_path, tx=stage("Before", "mean", 0.0))


def test_format_1_saved_over_itself_keeps_every_bit(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "run")
    save(folder, run := restore(folder), overwrite=True)
    assert_same_run(restore(folder), run)
    assert len(list(folder.iterdir())) == 1
