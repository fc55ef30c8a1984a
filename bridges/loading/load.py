"""From checkpoint files to a `Run`."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from bridges.layouts import Convert, Rename
from bridges.loading.checkpoint import Paths, as_paths, open_checkpoint
from bridges.loading.names import Names
from bridges.loading.options import Options
from bridges.loading.rebuilding import rebuild
from jaxoptim.core.errors import JaxoptimError, MigrationError
from jaxoptim.recipe.recipe import Recipe
from jaxoptim.training.run import Run


def load(
    path: Paths,
    *,
    like: Any = None,
    rename: Rename | None = None,
    convert: Convert | None = None,
    model: torch.nn.Module | None = None,
    weights: str | Sequence[str] | None = None,
    names: Names | None = None,
    frozen: Sequence[str] | None = None,
    optimizer: Any = None,
    scheduler: Any = None,
    recipe: Recipe | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    clip_value: float | None = None,
    accumulate: int | None = None,
    total_steps: int | None = None,
    steps_per_epoch: int | None = None,
    step: int | None = None,
) -> Run:
    """A torch checkpoint as a `jaxoptim.Run` that goes on where it was saved.

    No code in the files is run, and nothing is guessed: where they leave something open, the error
    lists the candidates and names the argument that settles it. `run.notes` says what was read,
    what was inferred and what the files cannot know. Objects that you pass stay as they are.

    Args:
        path: A `torch.save` file, a list of files that were saved together, or a folder: of such
            files, of the Hugging Face Trainer or of `torch.distributed.checkpoint`.
        like: An NNX module or Linen variables, as for `from_torch`.
        rename: Where the names of `like` differ, as for `from_torch`.
        convert: Layouts that are not recognised, as for `from_torch`.
        model: The torch model, on any device or on "meta". It tells the order of the parameters,
            their layers and ties, and which are frozen.
        weights: The key of the weights that were trained, or several, where the file has more.
        names: The optimizer's parameters in its order: a list, a list for each group, or
            `{index: name}` for some of them.
        frozen: Globs over the parameters that are frozen. Without it or `model`, those are the
            ones that never had a gradient.
        optimizer: The optimizer's class or its name, such as "AdamW" or "emmental.BertAdam"; or
            the optimizer as your code builds it on `model`, which also tells the names. A list
            gives one for each saved optimizer.
        scheduler: What the saved state lacks: a function from an optimizer to a scheduler; a
            scheduler; a `Schedule` for the first group's rate; `{"name": ..., **arguments}` for
            one of torch's or of the Trainer's; or False for none. A list gives one for each
            optimizer. It must arrive at the saved rate.
        recipe: The set-up, such as `jaxoptim.read_config` gives, for a file that lacks settings
            or schedules. It must agree with what the file does hold.
        max_norm: What the training loop passes to `clip_grad_norm_`.
        norm_type: The order of that norm.
        clip_value: What the training loop passes to `clip_grad_value_`.
        accumulate: The micro-batches whose gradients are averaged into one update.
        total_steps: The number of updates in the whole run.
        steps_per_epoch: The updates between steps of the scheduler, if more than one.
        step: The updates so far, if nothing in the files counts them.

    Raises:
        jaxoptim.MigrationError: If a file is unreadable or ambiguous, or the run cannot be
            carried over faithfully.
    """
    options = Options(**{name: value for name, value in locals().items() if name != "path"})
    paths = as_paths(path)
    with blaming(paths):
        return rebuild(open_checkpoint(paths, weights), options).to_run()


@contextlib.contextmanager
def blaming(paths: Sequence[Path]) -> Iterator[None]:
    """Has each error name the checkpoint."""
    try:
        yield
    except JaxoptimError as error:
        if any(str(error).startswith(str(path)) for path in paths):
            raise
        place = ", ".join(map(str, paths))
        raise MigrationError(f"{place}: {error}").with_traceback(error.__traceback__) from None
