"""A job that hangs or fails shows what each of its processes was doing."""

import pytest

from tests.processes import run_together

# Each waits until all have started, so that no result depends on the machine's speed.
START = """
import pathlib, sys, time
def stuck():
    pathlib.Path(sys.argv[1]).touch()
    time.sleep(600)
def fail():
    while not pathlib.Path(sys.argv[1]).exists():
        time.sleep(0.01)
    raise KeyError("the cause")
"""


def test_a_failure_shows_its_cause_and_where_the_other_process_waits(tmp_path):
    commands = [["-c", START + call, tmp_path / "started"] for call in ("stuck()", "fail()")]
    expected = r"(?s)Process 0 was still running.* in stuck.*Process 1 ended with 1.*the cause"
    with pytest.raises(pytest.fail.Exception, match=expected):
        run_together(commands)


def test_a_hang_ends_in_a_failure_that_lists_every_process():
    expected = r"(?s)No end after 0 s.*Process 0 was still running.*Process 1 was still running"
    with pytest.raises(pytest.fail.Exception, match=expected):
        run_together([["-c", "import time; time.sleep(600)"]] * 2, timeout=0)
