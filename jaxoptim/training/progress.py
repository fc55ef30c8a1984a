"""A progress bar with running losses, which never waits for the device."""

import contextlib
import time
from collections.abc import Callable, Iterator

import jax
from rich import progress
from rich.console import Console

from jaxoptim.training.losses import RunningLosses

_SECONDS_BETWEEN_READS = 0.25


@contextlib.contextmanager
def progress_bar(
    done: int, total: int | None, shown: bool
) -> Iterator[Callable[[int, RunningLosses], None]]:
    """Yields a function to call after each step, with the epoch and the running losses."""
    if not shown or jax.process_index() != 0:
        yield lambda epoch, running: None
        return
    columns = (
        progress.TextColumn("epoch {task.fields[epoch]}"),
        progress.BarColumn(bar_width=20),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.description}", markup=False),
    )
    with progress.Progress(*columns, console=Console(stderr=True)) as bar:
        line = bar.add_task("", total=total, completed=done, epoch=1)
        awaited: RunningLosses | None = None
        latest: RunningLosses | None = None
        next_read = time.monotonic()

        def show(running: RunningLosses) -> None:
            means = (f"{key.removeprefix('loss/')} {x:.4g}" for key, x in running.means().items())
            bar.update(line, description="  ".join(means))

        def advance(epoch: int, running: RunningLosses) -> None:
            nonlocal awaited, latest, next_read
            bar.update(line, advance=1, epoch=epoch + 1)
            # The host runs ahead of the device, so the newest losses are never ready. Show older
            # ones.
            awaited, latest = awaited or running, running
            if time.monotonic() >= next_read and all(
                x.is_ready() for x in jax.tree.leaves(awaited)
            ):
                show(awaited)
                awaited, next_read = None, time.monotonic() + _SECONDS_BETWEEN_READS

        yield advance
        if latest is not None:
            show(latest)
