"""A recipe in a checkpoint: JSON in the manifest, and an array for each long table."""

import functools
import json
import warnings
from typing import Any

from etils import epath

from jaxoptim.core.data import Floats
from jaxoptim.core.errors import ConfigError
from jaxoptim.recipe.recipe import Recipe, built_from, parse_recipe, recipe_document
from jaxoptim.training.checkpoint.arrays import stored_data
from jaxoptim.training.checkpoint.folder import reporting
from jaxoptim.training.checkpoint.manifest import TABLES, Manifest
from jaxoptim.training.run import Run, storable_recipe


def recipe_to_save(run: Run, stacklevel: int = 3) -> Recipe | None:
    """The run's recipe, or else the one that built its transformation, as after `Run.from_nnx`."""
    if run.recipe is None and (built := built_from(run.tx)) is not None and built.is_whole:
        return built.recipe
    return storable_recipe(run, stacklevel + 1)


def pack_recipe(run: Run) -> tuple[Any, dict[str, Any]]:
    """The run's recipe as JSON data, or None if it cannot be stored, and its tables by name."""
    recipe, tables = recipe_to_save(run, stacklevel=5), list[Floats]()
    if recipe is None:
        return None, {}
    try:
        text = json.dumps(recipe_document(recipe, tables), allow_nan=False)
        document = _readable(text, tuple(tables))
    except ConfigError as error:  # The arrays are worth more than the recipe.
        warnings.warn(f"The recipe is not saved, so restore will need tx=. {error}", stacklevel=4)
        return None, {}
    return document, {str(index): table.array for index, table in enumerate(tables)}


@functools.lru_cache(maxsize=1)  # A job saves one recipe many times.
def _readable(text: str, tables: tuple[Floats, ...]) -> Any:
    """A recipe's JSON data, after checking that a restore can read it."""
    parse_recipe(text, tables)
    return json.loads(text)


def read_recipe(path: epath.Path, manifest: Manifest) -> Recipe | None:
    """The recipe of the save in `path`, if it has one."""
    if manifest.recipe is None:
        return None
    with reporting(f"Could not read the arrays in {path}", "Use another copy, or an earlier save."):
        stored = stored_data(path, {TABLES: manifest.leaves.get(TABLES, {})}, {TABLES: {}})
        named = {name: Floats(data.tolist()) for _, name, data in stored}
        tables = [named[str(index)] for index in range(len(named))]
    try:
        return parse_recipe(json.dumps(manifest.recipe), tables)
    except ConfigError as error:
        raise ConfigError(f"The recipe in {path} cannot be used: {error}") from None
