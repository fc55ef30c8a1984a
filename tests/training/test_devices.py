"""Runs on_devices.py, which needs more devices than this process has, and no torch."""

import pathlib
import socket
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "tests.training.on_devices"]


@pytest.mark.slow
@pytest.mark.parametrize("part", ["shardings", "Auto", "Explicit"])
def test_on_four_devices(tmp_path, part):
    subprocess.run([*COMMAND, tmp_path, part], check=True, cwd=ROOT, timeout=600)


@pytest.mark.slow
@pytest.mark.parametrize("part", ["shardings", "Auto"])
def test_in_two_processes(tmp_path, part):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    processes = [subprocess.Popen([*COMMAND, tmp_path, part, port, i], cwd=ROOT) for i in "01"]
    try:
        assert [process.wait(timeout=200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
