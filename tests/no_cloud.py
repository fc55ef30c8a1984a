"""Keeps Google's clients away from the cloud, its metadata server and the user's credentials."""

import http.server
import os
import threading

import pytest


def redirected_to(address):
    """The environment variables that send every request for a bucket to `address`."""
    return {
        "STORAGE_EMULATOR_HOST": f"http://{address}",
        "FSSPEC_GCS": '{"token":"anon"}',
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "GCSFS_NO_TELEMETRY": "1",
        "TENSORSTORE_GCS_HTTP_URL": f"http://{address}",
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "dummy",
        # Orbax has a gRPC client that cannot be redirected. It gives up without credentials.
        "GOOGLE_APPLICATION_CREDENTIALS": "/no/credentials/in/tests",
        "NO_GCE_CHECK": "true",
        "GCE_METADATA_HOST": address,
        "GCE_METADATA_ROOT": address,
        "GCE_METADATA_IP": address,
        "AWS_EC2_METADATA_DISABLED": "true",
        "EPATH_USE_TF": "false",
    }


class Guard(http.server.HTTPServer):
    """A server on loopback that takes the cloud's place, and refuses and records each request.

    It works through the environment, so it also covers C++ clients and child processes. Create it
    before any client is imported.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Refusal)
        self.requests = []
        os.environ.update(redirected_to(f"127.0.0.1:{self.server_port}"))
        threading.Thread(target=self.serve_forever, args=(None,), daemon=True).start()

    def check(self):
        """Fails if there was a request since the last check, even if the caller hid the error."""
        requests, self.requests = self.requests, []
        if requests:
            pytest.fail(
                f"This test tried to reach a cloud: {requests[0]}. Nothing left this machine. "
                "Open gs:// paths only through with_bucket in tests/training/buckets.py."
            )


class _Refusal(http.server.BaseHTTPRequestHandler):
    def refuse(self):
        self.server.requests.append(self.requestline)
        self.send_error(http.HTTPStatus.BAD_REQUEST)  # No client tries again after this status.

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = refuse
