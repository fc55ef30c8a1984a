"""The checkpoints of a long job."""

import logging
import warnings
from collections.abc import Mapping
from concurrent import futures
from typing import Any, Self

import optax

from jaxoptim.core.fields import Count, PositiveCount, checked
from jaxoptim.recipe.recipe import Recipe
from jaxoptim.training.checkpoint import paths
from jaxoptim.training.checkpoint.contents import contents_of
from jaxoptim.training.checkpoint.folder import (
    find_save,
    finished_saves,
    holds_checkpoint,
    reporting,
)
from jaxoptim.training.checkpoint.hosts import Hosts, not_shared
from jaxoptim.training.checkpoint.manifest import read_manifest
from jaxoptim.training.checkpoint.preemption import Preemption
from jaxoptim.training.checkpoint.restoring import read_checkpoint
from jaxoptim.training.checkpoint.saving import start_save
from jaxoptim.training.run import Run, recipe_and_tx


class Checkpoints:
    """A folder of saves that are written in the background, of which the last few are kept.

    Use it in a `with` block, which waits for the last save. With several processes, all of
    them create it and call `save`, `restore` and `preempted` at the same steps.

    Args:
        directory: A folder on a disk or under gs://. Other files in it are left alone.
        keep: How many saves to keep, or None for all. An old one is removed only after a new one
            is complete, so there must be room for one more.

    Attributes:
        directory: The folder, as an absolute `etils.epath.Path`.
    """

    def __init__(self, directory: paths.Directory, keep: int | None = 3) -> None:
        self.directory = paths.as_folder(directory)
        self._keep = checked("Checkpoints", "keep", keep, PositiveCount | None)
        self._under_way: futures.Future[None] | None = None
        self._preemption = Preemption()
        self._check_folder()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def steps(self) -> list[int]:
        """The steps of the finished saves, in rising order."""
        with reporting(f"Could not read {self.directory}"):
            return sorted({save.step for save in finished_saves(self.directory)})

    def save(self, run: Run, *, position: Mapping[str, Any] | None = None) -> None:
        """Starts to save `run` at its step, after waiting for the previous save.

        The arrays may be changed or donated once this returns. A save of the same step is replaced.

        Args:
            run: What to save.
            position: Your loop's own state, such as its position in the data, as plain JSON data.

        Raises:
            jaxoptim.CheckpointError: If this save cannot start, or the previous one has failed.
        """
        self.wait()
        contents = contents_of(run, position)
        self._under_way = start_save(
            self.directory,
            contents,
            check=lambda: self._warn_of_going_back(contents.fields["step"]),
            keep=self._keep,
            in_background=True,
        )
        self._under_way.add_done_callback(_log_failure)

    def wait(self) -> None:
        """Waits for the save that is in progress. Raises a `CheckpointError` if it has failed."""
        if self._under_way is not None:
            error = self._under_way.exception()
            self._under_way = None
            if error is not None:
                raise error

    def restore(
        self,
        step: int | None = None,
        *,
        tx: optax.GradientTransformation | Recipe | None = None,
        like: Any = None,
        shardings: Any = None,
    ) -> Run:
        """The run at `step`, or the one saved last. The keywords are `jaxoptim.restore`'s."""
        self.wait()
        given = None if tx is None else recipe_and_tx(tx)
        return read_checkpoint(self.directory, given, like, shardings, _checked_step(step))[0]

    def position(self, step: int | None = None) -> Any:
        """The `position` that was saved with `step` or with the last save, or None."""
        self.wait()
        with reporting(f"Could not read {self.directory}"):
            save = find_save(self.directory, _checked_step(step))
            return read_manifest(self.directory / save.name).position

    def preempted(self) -> bool:
        """Whether the job has received SIGTERM, and should now save and stop.

        Call it once after every step. It turns true at the same step on all processes, whichever
        of them received the signal. From the first call until `close`, SIGTERM does not end the
        process.
        """
        return self._preemption.is_reached()

    def close(self) -> None:
        """Waits for the last save, and stops listening for SIGTERM."""
        try:
            self.wait()
        finally:
            self._preemption.close()

    def _check_folder(self) -> None:
        """Checks the folder now, so that an error does not wait for the first save."""
        hosts = Hosts()
        with hosts.together(), reporting(f"Could not read {self.directory}"):
            if not (has_saves := holds_checkpoint(self.directory)):
                paths.check_can_create(self.directory)
            # Otherwise some processes would resume, and wait for others that start at step 0.
            if len(set(hosts.share(has_saves))) > 1:
                raise not_shared(self.directory)

    def _warn_of_going_back(self, step: int) -> None:
        saves = finished_saves(self.directory)
        if saves and saves[-1].step > step:
            warnings.warn(
                f"{self.directory} was last saved at step {saves[-1].step}, and this run is only "
                f"at step {step}. Its saves now count as the latest, and will replace the others. "
                "To continue from those, call restore() first.",
                stacklevel=1,
            )


def _checked_step(step: Any) -> int | None:
    return checked("Checkpoints", "step", step, Count | None)


def _log_failure(end: futures.Future[None]) -> None:
    """Reports a failure at once, as the program may end without another call."""
    if (error := end.exception()) is not None:
        logging.getLogger("jaxoptim").error("%s", error)
