"""Detects SIGTERM, which is how a cloud announces that it will take the machine."""

import itertools
import signal
import threading
from types import FrameType
from typing import Any

import jax
from jax.experimental import multihost_utils

# JAX agrees on a number that it has not yet been given, so the numbers may never skip or go back.
_calls = itertools.count()


class Preemption:
    """Reports to all processes at the same call that one of them has received SIGTERM."""

    def __init__(self) -> None:
        self._is_reached = False
        self._is_signalled = False
        self._replaced_handler: Any = None

    def is_reached(self) -> bool:
        """Whether to stop now. Once true, it stays true."""
        # An older JAX has no such option, and always listens.
        listens = getattr(jax.config, "jax_enable_preemption_service", True)
        if jax.distributed.is_initialized() and listens:
            self._is_reached |= multihost_utils.reached_preemption_sync_point(next(_calls))
        elif jax.process_count() == 1:
            self._listen()
            self._is_reached |= self._is_signalled
        return self._is_reached

    def close(self) -> None:
        """Restores the old handler of SIGTERM. A signal that was not yet reported takes effect."""
        handler, self._replaced_handler = self._replaced_handler, None
        if handler is not None:
            signal.signal(signal.SIGTERM, handler)
            if self._is_signalled and not self._is_reached and not callable(handler):
                signal.raise_signal(signal.SIGTERM)

    def _listen(self) -> None:
        """Starts at the first check, so that SIGTERM still ends a program that never checks."""
        if self._replaced_handler is None and threading.current_thread() is threading.main_thread():
            self._replaced_handler = signal.signal(signal.SIGTERM, self._handle) or signal.SIG_DFL

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._is_signalled = True
        if callable(self._replaced_handler):
            self._replaced_handler(number, frame)
