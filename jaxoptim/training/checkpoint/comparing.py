"""Checks a saved checkpoint against its run, without memory for a second copy of the run."""

from typing import Any

import numpy as np

from jaxoptim.training.checkpoint.arrays import stored_data
from jaxoptim.training.checkpoint.contents import contents_of
from jaxoptim.training.checkpoint.folder import find_save, reporting
from jaxoptim.training.checkpoint.manifest import read_manifest
from jaxoptim.training.checkpoint.paths import Directory, as_folder
from jaxoptim.training.checkpoint.stored_recipe import read_recipe, recipe_to_save
from jaxoptim.training.run import Run

_BLOCK = 2**20


def first_difference(directory: Directory, run: Run) -> str | None:
    """The first part of the latest save that differs from `run` in any bit, or None."""
    fields, arrays = contents_of(run)
    folder, records = as_folder(directory), fields["leaves"]
    with reporting(f"Could not read {folder}"):
        path = folder / find_save(folder, None).name
        manifest = read_manifest(path)
        if (manifest.step, read_recipe(path, manifest)) != (run.step, recipe_to_save(run)):
            return "the step or the recipe"
        if manifest.leaves != records:
            return "the list of arrays"
        for section, name, data in stored_data(path, records, {key: {} for key in records}):
            if name in arrays[section] and not _same(arrays[section][name], data):
                return f"{section}.{name}"
    return None


def _same(*arrays: Any) -> bool:
    a, b = (np.asarray(array).reshape(-1).view(np.uint8) for array in arrays)
    blocks = (slice(start, start + _BLOCK) for start in range(0, a.size, _BLOCK))
    return a.size == b.size and all(np.array_equal(a[block], b[block]) for block in blocks)
