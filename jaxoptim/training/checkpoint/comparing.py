"""Holds a saved checkpoint against its run, without room for a second copy of the run."""

import json
from typing import Any

import numpy as np

from jaxoptim.recipe.recipe import Recipe
from jaxoptim.training.checkpoint.folder import Directory, as_folder, opened
from jaxoptim.training.checkpoint.leaves import _parts, _quoted, _read_arrays
from jaxoptim.training.checkpoint.optimizer_state import pack_state
from jaxoptim.training.checkpoint.saving import _pack_tree
from jaxoptim.training.run import Run

_BLOCK = 2**20


def first_difference(directory: Directory, run: Run) -> str | None:
    """What in the folder first differs from `run`, to the bit, or None if nothing does."""
    packed = {
        "params": _pack_tree(run.params),
        "buffers": _pack_tree(run.buffers),
        "opt_state": pack_state(run.opt_state, run.params),
    }
    records = {key: {name: each[name][0] for name in each} for key, each in packed.items()}
    with opened(as_folder(directory)) as (manifest, arrays):
        recipe = manifest["recipe"] and Recipe.from_json(json.dumps(manifest["recipe"]))
        if (manifest["step"], recipe) != (run.step, run.recipe):
            return "the step or the recipe"
        if manifest["leaves"] != json.loads(json.dumps(records)):
            return "the list of arrays"
        for part in _parts(records):
            stored = _read_arrays(arrays, part, {section: {} for section in records})
            for section, name in [(key, name) for key, named in part.items() for name in named]:
                array = packed[section][name][1]
                if array is not None and not _same(array, stored[section].pop(_quoted(name))):
                    return f"{section}.{name}"
    return None


def _same(*arrays: Any) -> bool:
    a, b = (np.asarray(array).reshape(-1).view(np.uint8) for array in arrays)
    blocks = (slice(start, start + _BLOCK) for start in range(0, a.size, _BLOCK))
    return a.size == b.size and all(np.array_equal(a[block], b[block]) for block in blocks)
