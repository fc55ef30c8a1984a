"""Runs a test's function in two JAX processes on loopback, with two CPU devices each."""

import importlib
import os
import pathlib
import socket
import sys

import jax

from tests.processes import ROOT, run_together


def free_address():
    """An address on loopback for JAX's coordinator."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def in_two_processes(function, *arguments, timeout=300):
    """Calls a top-level `function` of a test module in both. Its arguments become strings."""
    module = ".".join(pathlib.Path(function.__code__.co_filename).relative_to(ROOT).parts)
    command = ["-m", "tests.training.clusters", free_address()]
    call = [module.removesuffix(".py"), function.__name__, *map(str, arguments)]
    run_together([[*command, index, *call] for index in "01"], timeout=timeout)


def _main(address, index, module, name, *arguments):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)
    try:
        getattr(importlib.import_module(module), name)(*arguments)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)  # At a normal exit, JAX would wait for the other process.


if __name__ == "__main__":
    _main(*sys.argv[1:])
