"""A `Run` to its folder."""

import json
import operator
import warnings
from collections.abc import Mapping
from typing import Any

from jaxoptim.core.errors import ConfigError
from jaxoptim.core.names import Tree, named_leaves
from jaxoptim.training.checkpoint.containers import describe
from jaxoptim.training.checkpoint.folder import Directory, as_folder, commit
from jaxoptim.training.checkpoint.leaves import Record, Sections, pack, write_arrays
from jaxoptim.training.checkpoint.optimizer_state import pack_state
from jaxoptim.training.run import Run, warn_if_behind


def save(directory: Directory, run: Run, *, overwrite: bool = False) -> None:
    """Writes the run's params, buffers, optimizer state, step, recipe and notes, with Orbax.

    A save that fails or is killed leaves the folder's earlier checkpoint whole. With several
    processes, all of them call it, and the folder is on a file system that they share.

    Args:
        directory: A new or empty folder, or one that holds a checkpoint.
        run: What to save. `Run.from_nnx` and `Run.from_train_state` make one from Flax's objects.
        overwrite: Whether to replace a checkpoint. No other file is ever replaced or removed.

    Raises:
        jaxoptim.MigrationError: If the folder is taken or cannot be written.
    """
    write_checkpoint(directory, run, overwrite, position=None)


def write_checkpoint(
    directory: Directory, run: Run, overwrite: bool, position: Mapping[str, Any] | None
) -> None:
    """`save`, with where a training loop stands as plain data."""
    if not isinstance(run, Run):
        raise ConfigError(
            f"save takes a folder and then a jaxoptim.Run, not a {type(run).__name__}. See "
            "Run.from_nnx and Run.from_train_state."
        )
    folder = as_folder(directory)
    records, arrays = pack_run(run)
    warn_if_behind(run, stacklevel=4)
    manifest = {
        "step": operator.index(run.step),
        "recipe": _stored_recipe(run),
        "notes": [str(note) for note in run.notes],
        "origins": {name: list(origin) for name, origin in run.origins.items()},
        "position": position,
        "trees": {"params": describe(run.params), "buffers": describe(run.buffers)},
        "leaves": records,
    }
    manifest = json.loads(json.dumps(manifest))  # As a reader will see it, for the checksum.
    commit(folder, manifest, lambda path: write_arrays(path, arrays), overwrite)


def pack_run(run: Run) -> tuple[Sections, Sections]:
    """The record of each of the run's leaves, and the arrays of those that go to Orbax."""
    packed = {
        "params": _pack_tree(run.params),
        "buffers": _pack_tree(run.buffers),
        "opt_state": pack_state(run.opt_state, run.params),
    }
    records = {
        section: {name: record for name, (record, _) in named.items()}
        for section, named in packed.items()
    }
    arrays = {
        section: {name: array for name, (_, array) in named.items() if array is not None}
        for section, named in packed.items()
    }
    return records, arrays


def _pack_tree(tree: Tree) -> dict[str, tuple[Record, Any]]:
    return {n: pack(n, leaf, inline_scalar=False) for n, leaf in named_leaves(tree).items()}


def _stored_recipe(run: Run) -> Any:
    try:
        return None if run.recipe is None else json.loads(run.recipe.to_json())
    except ConfigError as error:  # The arrays are worth more than the recipe.
        warnings.warn(f"The recipe is not saved, so restore will need tx=. {error}", stacklevel=4)
        return None
