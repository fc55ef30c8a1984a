"""Splits a `Run` into the parts that a save writes."""

import json
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxoptim.core.errors import ConfigError
from jaxoptim.core.names import Tree, named_leaves
from jaxoptim.training.checkpoint.containers import describe
from jaxoptim.training.checkpoint.leaves import Record, pack
from jaxoptim.training.checkpoint.manifest import TABLES
from jaxoptim.training.checkpoint.optimizer_state import pack_state
from jaxoptim.training.checkpoint.stored_recipe import pack_recipe
from jaxoptim.training.run import Run, warn_if_behind
from jaxoptim.transforms.shard_state import state_axes_of


class Contents(NamedTuple):
    """What a save writes.

    Attributes:
        fields: Those of the manifest, without the files. They share nothing with the run.
        arrays: The leaves that go to Orbax, by section and name. They are the run's own.
    """

    fields: dict[str, Any]
    arrays: dict[str, dict[str, Any]]


def check_is_run(run: Any) -> None:
    """Raises unless `run` is a `Run`."""
    if not isinstance(run, Run):
        raise ConfigError(
            f"A checkpoint holds a jaxoptim.Run, not a {type(run).__name__}. See Run.from_nnx and "
            "Run.from_train_state."
        )


def contents_of(run: Run, position: Mapping[str, Any] | None = None) -> Contents:
    """The contents of a checkpoint of `run`. Raises if some part of it cannot be saved."""
    check_is_run(run)
    packed = {
        "params": _pack_tree(run.params),
        "buffers": _pack_tree(run.buffers),
        "opt_state": pack_state(run.opt_state, run.params),
    }
    warn_if_behind(run, stacklevel=4)
    recipe, tables = pack_recipe(run)
    if tables:
        packed[TABLES] = _pack_tree(tables)
    fields = {
        "requires": [TABLES] if tables else [],
        "step": operator.index(run.step),
        "recipe": recipe,
        "notes": [str(note) for note in run.notes],
        "origins": dict(run.origins),
        "parts": dict(run.parts),
        "position": _stored_position(position),
        "state_axes": axes.names if (axes := state_axes_of(run.tx)) else (),
        "trees": {"params": describe(run.params), "buffers": describe(run.buffers)},
        "leaves": {
            section: {name: record for name, (record, _) in named.items()}
            for section, named in packed.items()
        },
    }
    arrays = {
        section: {name: array for name, (_, array) in named.items() if array is not None}
        for section, named in packed.items()
    }
    return Contents(fields, arrays)


def _pack_tree(tree: Tree) -> dict[str, tuple[Record, Any]]:
    return {n: pack(n, leaf, inline_scalar=False) for n, leaf in named_leaves(tree).items()}


def _stored_position(position: Mapping[str, Any] | None) -> Any:
    try:
        return json.loads(json.dumps(position))
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"position cannot be stored as JSON: {error}. Use dicts, lists, strings and Python "
            "numbers, and put arrays in run.buffers."
        ) from None
