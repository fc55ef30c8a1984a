"""Runs a test's code against an emulated bucket, in a network namespace that reaches nothing else.

    def check_saving(folder):  # At the top level of a test module. Its arguments are strings.
        jaxoptim.save(f"{BUCKET}/run", ...)

    @pytest.mark.slow
    def test_saving(tmp_path):
        with_bucket(check_saving, tmp_path)

A test that opens a gs:// path in any other way fails: see tests/no_cloud.py.
The function may start processes of its own, which inherit the namespace and the variables.
"""

import importlib
import os
import pathlib
import socket
import socketserver
import subprocess
import sys
import tempfile
from http import HTTPStatus

import pytest

from tests.no_cloud import redirected_to
from tests.processes import ROOT

BUCKET = "gs://bucket"
_PORT = 9023  # Nothing else listens in the namespace.
_VARIABLES = redirected_to(f"127.0.0.1:{_PORT}") | {"JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1"}
# What `ip link set lo up` does (SIOCSIFFLAGS with IFF_UP), as not every machine has `ip`.
_WITH_LOOPBACK = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
os.execvp(sys.argv[1], sys.argv[1:])
"""


def with_bucket(function, *arguments, timeout=600):
    """Calls `function` in a new process where `BUCKET` exists and is empty. Fails if it raises."""
    module = ".".join(pathlib.Path(function.__code__.co_filename).relative_to(ROOT).parts)
    command = [*in_namespace(), sys.executable, "-m", "tests.training.buckets"]
    command += [module.removesuffix(".py"), function.__name__, *map(str, arguments)]
    inherited = {name: os.environ[name] for name in ("PATH", "XLA_FLAGS") if name in os.environ}
    with tempfile.TemporaryDirectory() as home:
        variables = _VARIABLES | inherited | {"HOME": home, "PYTHONPATH": str(ROOT)}
        variables["OUTER_NAMESPACE"] = os.readlink("/proc/self/ns/net")
        subprocess.run(command, check=True, cwd=ROOT, env=variables, timeout=timeout)


def in_namespace():
    """The start of a command that runs the rest in a new namespace, with loopback up."""
    unshare = ["unshare", "-n" if os.geteuid() == 0 else "-rn"]
    prefix = [*unshare, sys.executable, "-c", _WITH_LOOPBACK]
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("This system does not let `unshare` make a network namespace.")
    return prefix


def _with_generations(handler, method):
    """Adds what TensorStore needs and the emulator lacks: generations, and bounded listings."""
    from gcp_storage_emulator.exceptions import NotFound

    def handle(request, response, storage):
        query = {key: values[0] for key, values in request.query.items()}
        name = request.params.get("object_id", query.get("name")) if request.params else None
        if name is not None:
            try:
                generation = storage.get_file_obj(request.params["bucket_name"], name)["generation"]
            except NotFound:
                generation = "0"
            if method != "GET" or generation != "0":
                response["x-goog-generation"] = generation
                refusal = None
                if query.get("ifGenerationMatch", generation) != generation:
                    refusal = HTTPStatus.PRECONDITION_FAILED
                elif query.get("ifGenerationNotMatch") == generation:
                    refusal = HTTPStatus(304 if method == "GET" else 412)
                if refusal is not None:
                    _, response.status = request.data, refusal  # The body must still be read.
                    return
        if "startOffset" in query or "endOffset" in query:
            start, end = query.get("startOffset", ""), query.get("endOffset", "\U0010ffff")
            send = response.json
            response.json = lambda listing: send(
                listing | {"items": [i for i in listing["items"] if start <= i["name"] < end]}
            )
        handler(request, response, storage)

    return handle


def _main(module, name, *arguments):
    from gcp_storage_emulator import server

    assert os.environ["STORAGE_EMULATOR_HOST"] == _VARIABLES["STORAGE_EMULATOR_HOST"]
    assert os.readlink("/proc/self/ns/net") != os.environ["OUTER_NAMESPACE"]
    socketserver.TCPServer.request_queue_size = socket.SOMAXCONN  # TensorStore connects in bursts.
    socketserver.TCPServer.handle_error = lambda *_: None  # And hangs up on reads that it cancels.
    for _, handlers in server.HANDLERS:
        handlers.update({verb: _with_generations(each, verb) for verb, each in handlers.items()})
    with server.create_server("127.0.0.1", _PORT, in_memory=True, default_bucket="bucket"):
        getattr(importlib.import_module(module), name)(*arguments)


if __name__ == "__main__":
    _main(*sys.argv[1:])
