"""A test that opens a gs:// path by accident fails, and sends nothing to a cloud."""

import subprocess
import sys

import pytest

from tests.processes import ROOT
from tests.training.buckets import in_namespace

ACCIDENTS = """
import contextlib, subprocess, sys
import pytest, tensorstore
from etils import epath

def in_a_child():
    code = "from etils import epath; epath.Path('gs://bucket/run').read_bytes()"
    subprocess.run([sys.executable, "-c", code])

def in_cpp():
    tensorstore.KvStore.open("gs://bucket/").result().read("run").result()

@pytest.mark.parametrize("call", [epath.Path("gs://bucket/run").read_bytes, in_cpp, in_a_child])
def test_accident(call):
    with contextlib.suppress(Exception):
        call()

def test_innocent():
    pass
"""


@pytest.mark.slow
def test_each_client_is_caught_even_if_the_test_hides_the_error(tmp_path):
    (file := tmp_path / "test_accidents.py").write_text(ACCIDENTS)
    # In the namespace, even a broken guard sends nothing.
    command = [*in_namespace(), sys.executable, "-m", "pytest", "-p", "tests.conftest", "-rE", file]
    command += ["-o", "addopts=", "--show-capture=no", "--tb=short"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300).stdout
    assert "4 passed" in output, output
    assert output.count("E   Failed: This test tried to reach a cloud") == 3, output
