"""Writers for the logs of `learn`. Like a wandb run, each has `log(metrics, step=...)`."""

import json
import os
import uuid
import warnings
from collections.abc import Mapping
from typing import Any

import jax
from etils import epath

from jaxoptim.core.errors import ConfigError
from jaxoptim.recipe.loop import Loop
from jaxoptim.training.checkpoint.paths import exists_now, in_bucket


class JsonLinesWriter:
    """Appends each log to the file at `path`, as one line of JSON with its "step" and metrics."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = epath.Path(path)

    def log(self, figures: Mapping[str, float], step: int) -> None:
        """Writes the metrics of one step."""
        path, line = self._path, json.dumps({"step": step, **figures}) + "\n"
        if in_bucket(path):  # An object cannot be appended to: gcsfs would replace it.
            path.write_text((path.read_text() if exists_now(path) else "") + line)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a") as file:
                file.write(line)


class TensorBoardWriter:
    """Writes each metric as a TensorBoard scalar, into event files in `directory`."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._directory = os.fspath(directory)
        self._writer: Any = None

    def log(self, figures: Mapping[str, float], step: int) -> None:
        """Writes the metrics of one step."""
        if self._writer is None:
            import tensorboardX

            # Without a suffix, two files from the same second would have the same name.
            suffix = f".{uuid.uuid4().hex[:8]}"
            self._writer = tensorboardX.SummaryWriter(
                self._directory, flush_secs=10, filename_suffix=suffix
            )
        for name, value in figures.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        """Flushes and closes the file, as `learn` does at its end. A later log opens a new one."""
        if self._writer is not None:
            self._writer.close()
            self._writer = None


def checked_writers(given: Any) -> list[Any]:
    """The user's writer or writers as a list."""
    writers = list(given) if isinstance(given, list | tuple) else [given]
    for writer in writers:
        if not callable(getattr(writer, "log", None)):
            raise ConfigError(
                f"writer is {writer!r:.60}. Pass jaxoptim.TensorBoardWriter(folder), "
                "jaxoptim.JsonLinesWriter(file), or anything with log(metrics, step=...)."
            )
    return writers


def configured_writers(loop: Loop, log_folder: epath.Path) -> list[Any]:
    """The writer that a config names, if any."""
    if loop.writer is None or jax.process_index() != 0:
        return []
    if loop.writer == "json":
        return [JsonLinesWriter(log_folder / "log.jsonl")]
    if loop.writer == "tensorboard":
        return [TensorBoardWriter(log_folder)]
    try:
        import wandb
    except ImportError:
        warnings.warn(
            "The config's writer is wandb, which is not installed, so nothing is written. Run "
            "`pip install wandb`, or pass writer=.",
            stacklevel=2,
        )
        return []
    return [wandb.run or wandb.init(**loop.wandb)]


def write(writers: list[Any], figures: Mapping[str, float], step: int) -> None:
    """Writes to all `writers`, but only on the first host."""
    for writer in writers if jax.process_index() == 0 else []:
        writer.log(dict(figures), step=step)


def close(writers: list[Any]) -> None:
    """Closes jaxoptim's writers. Others, such as a wandb run, may have more to log."""
    for writer in writers:
        if isinstance(writer, TensorBoardWriter):
            writer.close()
