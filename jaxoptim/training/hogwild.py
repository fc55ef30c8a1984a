"""Asynchronous workers that train one set of parameters, like SLM-Lab's Hogwild."""

import dataclasses
import functools
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any

import jax

from jaxoptim.core import compat
from jaxoptim.core.errors import ConfigError
from jaxoptim.core.fields import PositiveCount, checked
from jaxoptim.core.names import Tree
from jaxoptim.core.optax_adapter import step
from jaxoptim.training.counts import in_own_unit
from jaxoptim.training.run import Run


def hogwild(work: Callable[["SharedRun", int], Any], run: Run, *, workers: int = 4) -> Run:
    """Trains asynchronously, by calling `work(shared, index)` in several threads.

        def work(shared, index):
            for batch in streams[index]:
                shared.apply(jitted_grad(shared.params, batch))

    Workers compute gradients in parallel, so other workers may change the parameters meanwhile.
    Each gradient is applied to the newest parameters and the shared optimizer state. SLM-Lab's
    processes can overwrite each other's updates. Here updates are applied one at a time, so none is
    lost.

    If a worker raises an exception, the others stop the next time they use `shared`, and `hogwild`
    raises that exception. The threads inherit `jax.enable_x64`, but no other JAX context.

    Args:
        work: The loop of one worker. It receives the `SharedRun` and the worker's index, from 0.
        run: The run to start from, such as `Run.start(params, tx)`. It is not changed.
        workers: The number of threads.

    Returns:
        The run after all workers have finished.
    """
    if not callable(work) or not isinstance(run, Run):
        raise ConfigError(
            f"hogwild takes a function and a Run, not {type(work).__name__} and "
            f"{type(run).__name__}. jaxoptim.Run.start(params, tx) makes one."
        )
    workers = checked("hogwild", "workers", workers, PositiveCount)
    stop, x64 = threading.Event(), jax.dtypes.canonicalize_dtype(float).itemsize == 8
    shared = SharedRun(run, stop)
    failures: list[BaseException] = []

    def run_worker(index: int) -> None:
        try:
            with compat.enable_x64(x64):
                work(shared, index)
        except _Stopped:
            pass
        except BaseException as error:
            error.add_note(f"It was raised in Hogwild worker {index}.")
            failures.append(error)
            stop.set()

    with futures.ThreadPoolExecutor(workers, thread_name_prefix="hogwild") as pool:
        try:
            futures.wait([pool.submit(run_worker, index) for index in range(workers)])
        except BaseException:  # Ctrl-C reaches only this thread.
            stop.set()
            raise
    if failures:
        raise failures[0]
    return shared.run


class _Stopped(BaseException):
    """Stops a worker after another has failed. `except Exception` does not catch it."""


class SharedRun:
    """The parameters and the optimizer state that the workers of `hogwild` share."""

    def __init__(self, run: Run, stop: threading.Event) -> None:
        self._run, self._stop, self._lock = run, stop, threading.Lock()
        # Nothing is donated: workers are still reading the parameters of earlier steps.
        self._step = jax.jit(functools.partial(step, run.tx))

    @property
    def run(self) -> Run:
        """A consistent snapshot of the run. Later updates do not change it."""
        if self._stop.is_set():
            raise _Stopped
        return self._run

    @property
    def params(self) -> Tree:
        """The newest parameters."""
        return self.run.params

    def apply(self, grads: Tree, **extra: Any) -> int:
        """Takes one optimizer step, and returns the new `step` of the run.

        Args:
            grads: A tree like the parameters. Its leaves may be `Rows` or None.
            **extra: Arrays to pass to the optimizer, such as `active=` or `value=`.
        """
        jax.block_until_ready(grads)  # Otherwise all later updates would wait for a slow worker.
        with self._lock:
            run = self.run
            params, state = self._step(grads, run.opt_state, run.params, **extra)
            count = in_own_unit(run.step + 1, state)
            self._run = dataclasses.replace(run, params=params, opt_state=state, step=count)
            return count
