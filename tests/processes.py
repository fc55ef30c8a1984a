"""Runs processes that depend on each other, such as the ranks of one job."""

import contextlib
import os
import pathlib
import signal
import subprocess
import sys
import tempfile
import time

import pytest

ROOT = pathlib.Path(__file__).parents[1]


def run_together(commands, variables=None, timeout=300):
    """Runs Python once for each list of arguments, all at the same time.

    If one process fails or the time runs out, the test fails with the output of every process.
    For those that were still running, the output ends with the stack of each thread.

    Args:
        commands: The arguments of each process.
        variables: Further environment variables for each process.
        timeout: The limit for all of them, in seconds.
    """
    shared = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with contextlib.ExitStack() as stack:
        logs, processes = [], []
        for command, own in zip(commands, variables or [{}] * len(commands), strict=True):
            logs.append(log := stack.enter_context(tempfile.TemporaryFile("w+", errors="replace")))
            python = [sys.executable, "-u", "-X", "faulthandler", *command]
            process = subprocess.Popen(python, cwd=ROOT, env=shared | own, stdout=log, stderr=log)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)

        deadline = time.monotonic() + timeout
        while None in (codes := [process.poll() for process in processes]):
            if any(codes) or time.monotonic() > deadline:
                break
            time.sleep(0.1)
        if set(codes) == {0}:
            return

        for process in processes:
            process.send_signal(signal.SIGABRT)  # faulthandler then prints the stacks.
        report = ["A process failed." if any(codes) else f"No end after {timeout} s."]
        for index, (process, code, log) in enumerate(zip(processes, codes, logs, strict=True)):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(30)
            log.seek(0)
            end = "was still running" if code is None else f"ended with {code}"
            report += [f"--- Process {index} {end}:", log.read()]
        pytest.fail("\n".join(report))
