"""Keeps the best run so far for each of several metrics."""

import contextlib
import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from etils import epath

from jaxoptim.core.errors import ConfigError
from jaxoptim.recipe.loop import Mode
from jaxoptim.training.checkpoint import Checkpoints
from jaxoptim.training.checkpoint.restoring import read_checkpoint
from jaxoptim.training.learners import Learner, copy_of
from jaxoptim.training.run import Run


class _Record(NamedTuple):
    value: float
    evaluation: int  # Its number in the run, from 1.


class BestRuns:
    """Keeps the best run for each metric in `folder`. Without a folder, keeps one in memory.

    The run in memory is the best by the first metric. Each best value is stored with its run, not
    with the latest checkpoint, so that the two agree whenever the job is killed.
    """

    def __init__(
        self, modes: Mapping[str, Mode], folder: epath.Path | None, stack: contextlib.ExitStack
    ) -> None:
        self._modes, self._first = modes, next(iter(modes), "")
        self._in_memory: Run | None = None
        self._folders = {
            name: stack.enter_context(Checkpoints(path, keep=1))
            for name, path in ({} if folder is None else _paths(modes, folder)).items()
        }
        self._records: dict[str, _Record] = {}

    def resume(self) -> None:
        """Reads the best values that an earlier job saved."""
        for name, saves in self._folders.items():
            if saves.steps:
                self._records[name] = _Record(**saves.position())

    def offer(self, values: Mapping[str, float], evaluation: int, learner: Learner) -> None:
        """Keeps the learner's run for each metric that has a new best value."""
        for name, mode in self._modes.items():
            value, record = values.get(name, math.nan), self._records.get(name)
            sign = 1 if mode == "max" else -1
            if math.isnan(value) or (record is not None and sign * value <= sign * record.value):
                continue
            self._records[name] = _Record(value, evaluation)
            if name in self._folders:
                self._folders[name].save(learner.run(), position=self._records[name]._asdict())
            elif name == self._first:
                self._in_memory = None  # Frees the old copy before the new one is made.
                self._in_memory = copy_of(learner.run())

    def last_improved(self) -> int:
        """The evaluation at which the first metric last improved, or 0."""
        return self._records[self._first].evaluation if self._first in self._records else 0

    def wait(self) -> None:
        for saves in self._folders.values():
            saves.wait()

    def load_into(self, learner: Learner) -> None:
        """Loads the best run by the first metric into the learner, if there is one."""
        if self._in_memory is not None:
            learner.load(self._in_memory)
        elif self._first in self._records:
            self.wait()
            folder = self._folders[self._first].directory
            optimizer = learner.origin.recipe, learner.origin.tx
            learner.load(read_checkpoint(folder, optimizer, learner.like(), None)[0])


def _paths(metrics: Iterable[str], folder: epath.Path) -> dict[str, epath.Path]:
    """The folder of each metric's best run."""
    owners: dict[str, str] = {}
    for metric in metrics:
        name = re.sub(r"[^\w@+-]", "_", metric)
        if owners.setdefault(name, metric) != metric:
            raise ConfigError(
                f"The best runs by {owners[name]!r} and by {metric!r} would replace each other in "
                f"{folder / 'best' / name}. Give one of these metrics another name."
            )
    return {metric: folder / "best" / name for name, metric in owners.items()}
