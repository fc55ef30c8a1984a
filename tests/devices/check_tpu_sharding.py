"""The TPU compiler's counts for sharded steps and for peak memory. Start it with `run_tpu`."""

import pytest

import jaxoptim
from tests.devices import sharded_programs as programs
from tests.devices.check_tpu import devices
from tests.devices.sharded_programs import every_axis_type


@pytest.fixture(scope="module")
def chips():
    return devices("v5e:2x2")


@every_axis_type
def test_a_chip_holds_its_share_of_the_state(kind, chips):
    mesh = programs.mesh_of(chips, kind, data=4)
    program, held = programs.data_parallel_step(jaxoptim.shard_state(programs.MASTERS, mesh), mesh)
    assert held == 2 + 12 / 4
    assert programs.collectives(program)["all-gather"] == 1


@every_axis_type
@pytest.mark.parametrize("case", programs.MUON_CASES)
def test_muon_divides_its_work_with_all_to_alls(case, kind, chips):
    programs.check_sharded_muon(chips, kind, case)


@every_axis_type
def test_muon_under_shard_state_gathers_only_the_parameters(kind, chips):
    programs.check_muon_under_shard_state(chips, kind)


@pytest.mark.parametrize(
    ("name", "at_most", "optax_at_least"), [("guard", 14.2, 20.0), ("accumulate", 18.2, 29.6)]
)
def test_the_peak_memory_of_a_train_step(name, at_most, optax_at_least, chips):
    def peak(tx):
        memory, count = programs.mlp_memory(tx, chips[0])
        return round(memory.peak_memory_in_bytes / count, 1)

    ours, theirs = map(peak, programs.OURS_AND_OPTAX[name])
    assert ours <= at_most
    assert theirs >= optax_at_least
