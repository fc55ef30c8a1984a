"""Lets the processes of a job share values and errors, so that none waits for one that failed."""

import contextlib
import itertools
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxoptim.core.errors import CheckpointError

_TIMEOUT_MINUTES = 60  # A failure is shared at once. This only ends a wait for an absent process.
_CACHE_SECONDS = 7.0  # gcsfuse remembers for 5 s that a file was absent.
_operations = itertools.count()


class Hosts:
    """The processes that take part in one save or restore. All must create theirs in one order.

    Messages go through the service of `jax.distributed` and not through the devices, so a
    background thread may send them while training continues.

    Attributes:
        index: This process's number.
        count: The number of processes.
        leads: Whether this is process 0, which makes the decisions and writes the shared files.
    """

    def __init__(self) -> None:
        self.index, self.count = jax.process_index(), jax.process_count()
        self.leads = self.index == 0
        self._prefix = f"jaxoptim/{next(_operations)}"
        self._round = 0
        self._has_failed = False

    def share(self, value: Any) -> list[Any]:
        """Each process's `value`, which is plain JSON. Raises if another has failed instead."""
        messages = self._exchange({"value": value})
        for index, message in enumerate(messages):
            if "error" in message:
                self._has_failed = True
                raise CheckpointError(f"On process {index}: {message['error']}")
        return [message["value"] for message in messages]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """A block that all processes leave together: if one raises in it, all do."""
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                self._has_failed = True
                self._exchange({"error": str(error) or repr(error)})
            raise
        self.share(None)

    def eventually(self, condition: Callable[[], bool]) -> bool:
        """Whether a condition on another process's files holds once the caches have expired."""
        deadline = time.monotonic() + (_CACHE_SECONDS if self.count > 1 else 0.0)
        while not (holds := condition()) and time.monotonic() < deadline:
            time.sleep(0.5)
        return holds

    def _exchange(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        if self.count == 1:
            return [message]
        import orbax.checkpoint as ocp

        client = ocp.multihost.get_jax_distributed_client()
        self._round += 1
        key = f"{self._prefix}/{self._round}"
        try:
            client.key_value_set(f"{key}/{self.index}", json.dumps(message))
            client.wait_at_barrier(key, _TIMEOUT_MINUTES * 60_000)
            texts = dict(client.key_value_dir_get(f"{key}/"))
            client.key_value_delete(f"{self._prefix}/{self._round - 1}/{self.index}")
        except jax.errors.JaxRuntimeError as error:
            self._has_failed = True
            raise CheckpointError(
                "Another process has stopped, or never joined this save or restore. Every process "
                f"must make the same calls in the same order. JAX says: {error!s:.200}"
            ) from error
        return [json.loads(texts[f"{key}/{index}"]) for index in range(self.count)]


def not_shared(folder: object) -> CheckpointError:
    """The error for processes that see different files at one path."""
    return CheckpointError(
        f"The processes see different files in {folder}, so it is not on a disk that they share. "
        "Use a gs:// path, or a file system that every host has mounted."
    )
