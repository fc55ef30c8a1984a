"""The CPU compiler's counts for sharded steps and for the memory of a train step."""

import jax
import pytest

import jaxoptim
from tests.devices import sharded_programs as programs
from tests.devices.sharded_programs import every_axis_type

slow = pytest.mark.slow


def sharded_step(tx, kind, count, size):
    mesh = programs.mesh_of(jax.devices(), kind, data=count)
    return programs.data_parallel_step(jaxoptim.shard_state(tx, mesh), mesh, size)


@every_axis_type
@pytest.mark.parametrize("count", [pytest.param(2, marks=slow), 4, pytest.param(8, marks=slow)])
def test_a_device_holds_its_share_of_the_state(count, kind):
    program, held = sharded_step(programs.MASTERS, kind, count, 512)
    assert held == 2 + 12 / count
    # The gradient and its norm are summed, and the new parameter is gathered.
    assert programs.collectives(program) == {"all-reduce": 2, "all-gather": 1}


@slow
@every_axis_type
@pytest.mark.parametrize(("slots", "state_bytes"), [("bfloat16", 5), ("int8", 3)])
def test_compact_state_is_shared_too_and_adds_no_collective(slots, state_bytes, kind):
    program, held = sharded_step(jaxoptim.compact(programs.MASTERS, slots), kind, 4, 512)
    assert held == 2 + state_bytes / 4
    assert programs.collectives(program) == {"all-reduce": 2, "all-gather": 1}


@every_axis_type
@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=() if c == "rows" else slow) for c in programs.MUON_CASES]
)
def test_muon_divides_its_work_with_all_to_alls(case, kind):
    programs.check_sharded_muon(jax.devices(), kind, case)


@slow
@every_axis_type
def test_muon_under_shard_state_gathers_only_the_parameters(kind):
    programs.check_muon_under_shard_state(jax.devices(), kind)


@slow
@pytest.mark.parametrize(("name", "held"), [("guard", 12), ("accumulate", 16)])
def test_a_train_step_needs_little_more_than_its_arguments_and_a_gradient(name, held):
    """On a CPU, `peak_memory_in_bytes` leaves the temporaries out. So this reads them itself."""

    def bytes_a_parameter(tx):
        memory, count = programs.mlp_memory(tx, jax.devices()[0])
        assert round(memory.argument_size_in_bytes / count, 1) == held
        assert round(memory.alias_size_in_bytes / count, 1) == held
        return memory.temp_size_in_bytes / count

    ours, theirs = map(bytes_a_parameter, programs.OURS_AND_OPTAX[name])
    assert ours < 4.5  # The gradient takes 4.
    assert theirs > 2 * ours
