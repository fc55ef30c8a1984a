"""Runs on_devices.py, which needs its own number of devices, and a process without torch."""

import pytest

from tests.processes import run_together
from tests.training.clusters import free_address

COMMAND = ["-m", "tests.training.on_devices"]


@pytest.mark.slow
@pytest.mark.parametrize("part", ["shardings", "Auto", "Explicit"])
def test_on_four_devices(tmp_path, part):
    run_together([[*COMMAND, tmp_path, part]])


@pytest.mark.slow
@pytest.mark.parametrize("part", ["shardings", "Auto"])
def test_in_two_processes(tmp_path, part):
    address = free_address()
    run_together([[*COMMAND, tmp_path, part, address, index] for index in "01"])
