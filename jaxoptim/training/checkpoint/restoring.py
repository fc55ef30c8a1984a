"""A `Run` from its folder."""

import contextlib
from typing import Any

import optax
from etils import epath

from jaxoptim.core.errors import CheckpointError, ConfigError, TreeError, listing
from jaxoptim.core.names import Tree, map_named, named_leaves
from jaxoptim.recipe.recipe import Recipe
from jaxoptim.training.checkpoint import checksums
from jaxoptim.training.checkpoint.arrays import read_leaves
from jaxoptim.training.checkpoint.containers import rebuild
from jaxoptim.training.checkpoint.folder import Save, find_save, finished_saves, reporting
from jaxoptim.training.checkpoint.hosts import Hosts, not_shared
from jaxoptim.training.checkpoint.leaves import Sections
from jaxoptim.training.checkpoint.manifest import Manifest, read_manifest
from jaxoptim.training.checkpoint.optimizer_state import StatePlan
from jaxoptim.training.checkpoint.paths import Directory, as_folder, exists_now
from jaxoptim.training.checkpoint.shardings import (
    all_shardings,
    replicated_beside,
    resolve_shardings,
    sharded_as_saved,
    split_like,
    without_specs,
)
from jaxoptim.training.checkpoint.stored_names import format_1_name, stored_name
from jaxoptim.training.checkpoint.stored_recipe import read_recipe
from jaxoptim.training.devices import shardings_of
from jaxoptim.training.run import Run, recipe_and_tx
from jaxoptim.training.sharded_runs import sharded_for
from jaxoptim.transforms.shard_state import state_axes_of

_Optimizer = tuple[Recipe | None, optax.GradientTransformationExtraArgs]


def restore(
    directory: Directory,
    *,
    tx: optax.GradientTransformation | Recipe | None = None,
    like: Any = None,
    shardings: Any = None,
) -> Run:
    """The `Run` that `save` wrote, bit for bit and in the same kind of tree.

    Args:
        directory: The checkpoint's folder, on a disk or under gs://. Of a folder that
            `Checkpoints` wrote, the latest save is opened.
        tx: The transformation, for a run that was saved without a recipe. It may also be a new
            `Recipe`. Any other `tx` replaces a saved recipe, which is dropped. State is matched by
            name, so rates and stages without state may differ from the saved ones.
        like: An NNX module, Linen variables or a tree of parameters, real or abstract, with the
            saved names and shapes. The run takes its containers and shardings, but not its dtypes.
        shardings: A tree of `Sharding`s by name, where one may cover a subtree or all leaves; or
            a `Mesh`, on which each array is sharded as it was saved. A slot gets its own saved
            sharding, but it follows its parameter if that is now sharded differently.
            The default is the mesh of a `shard_state` in `tx`, or else the default device.

    Raises:
        jaxoptim.CheckpointError: If the folder is not jaxoptim's, is damaged, or is too new.
        jaxoptim.TreeError: If `tx`, `like` or `shardings` does not fit the checkpoint.
    """
    given = None if tx is None else recipe_and_tx(tx)
    return read_checkpoint(directory, given, like, shardings)[0]


def read_checkpoint(
    directory: Directory,
    given: _Optimizer | None,
    like: Any,
    shardings: Any,
    step: int | None = None,
) -> tuple[Run, Any]:
    """`restore`, and the position that a training loop saved with the run, or None."""
    folder = as_folder(directory)
    while True:
        hosts, before = Hosts(), None
        try:
            with hosts.together():
                with reporting(f"Could not read {folder}"):
                    before = _survey(folder) if hosts.leads else None
                    path, manifest = _open(folder, step, hosts)
                return _read(path, manifest, given, like, shardings), manifest.position
        except Exception:
            # A reader holds no lock, so another job may have replaced the save during the read.
            if not Hosts().share(hosts.leads and _survey(folder) != before)[0]:
                raise


def _survey(folder: epath.Path) -> list[Save] | None:
    with contextlib.suppress(Exception):  # `_open` reports what is wrong.
        return finished_saves(folder)
    return None


def _open(folder: epath.Path, step: int | None, hosts: Hosts) -> tuple[epath.Path, Manifest]:
    """The folder and the manifest of the save that process 0 picks, verified by all."""
    with hosts.together():
        path = folder / hosts.share(find_save(folder, step).name if hosts.leads else None)[0]
        if not hosts.leads and not hosts.eventually(lambda: exists_now(path)):
            raise not_shared(folder)
        manifest = read_manifest(path)
        checksums.verify(path / manifest.arrays, manifest.files, hosts)
    return path, manifest


def _read(
    path: epath.Path, manifest: Manifest, given: _Optimizer | None, like: Any, shardings: Any
) -> Run:
    records = {section: manifest.leaves[section] for section in ("params", "buffers", "opt_state")}
    _check_width(records, path)
    notes = list(manifest.notes)
    unknown: set[str] = set()
    trees = {s: rebuild(manifest.trees[s], unknown) for s in ("params", "buffers")}

    placed: dict[str, dict[str, Any]] = {"params": {}, "buffers": {}}
    if like is not None:
        for section, tree in zip(placed, split_like(like, records), strict=True):
            placed[section] = shardings_of(tree)
            if set(named_leaves(tree)) == set(records[section]):
                trees[section] = tree
    elif unknown:
        notes.append(
            f"The classes {listing(sorted(unknown))} were restored as dicts or plain variables. "
            "Pass like= to get them back."
        )
    if shardings is None and not placed["params"] and given and (axes := state_axes_of(given[1])):
        shardings = axes.mesh
    if shardings is not None:
        for section, named in resolve_shardings(shardings, records).items():
            placed[section] |= named

    def misfit(cause: str) -> TreeError:
        return TreeError(
            f"The transformation does not fit the checkpoint in {path}: {cause}. Pass the one that "
            "the run was saved with as tx=. To change the optimizer, restore the run and call "
            "run.with_optimizer(...)."
        )

    recipe, tx = _optimizer(path, manifest, given, notes)
    if manifest.state_axes:
        tx = sharded_as_saved(tx, given is None, manifest.state_axes, placed, notes)
    shapes = map_named(lambda name, _: records["params"][name].abstract(), trees["params"])
    stage_name = format_1_name if manifest.format == 1 else stored_name
    plan = StatePlan(tx, shapes, records["opt_state"], manifest.step, stage_name, misfit)
    axes = state_axes_of(tx)
    records["opt_state"] = without_specs(plan.whole) if axes or manifest.state_axes else plan.whole
    targets = all_shardings(placed, records, plan.parameters, plan.template, plan.notes, axes)
    with reporting(f"Could not read the arrays in {path}", "Use another copy, or an earlier save."):
        leaves = read_leaves(path / manifest.arrays, records, targets)
        state = plan.assemble(leaves["opt_state"], replicated_beside(placed))

    def filled(section: str) -> Tree:
        return map_named(lambda name, _: leaves[section][name], trees[section])

    notes += [note for note in plan.notes if note not in notes]
    params, buffers = filled("params"), filled("buffers")
    state = sharded_for(tx, state, params)
    weight_map = manifest.origins, manifest.parts
    return Run(params, buffers, tx, state, manifest.step, recipe, tuple(notes), *weight_map)


def _check_width(records: Sections, path: epath.Path) -> None:
    """Raises if JAX would narrow an array that was saved under `jax_enable_x64`."""
    for section in records.values():
        for name, record in section.items():
            if record.origin in ("jax", "weak") and not record.fits_jax:
                raise CheckpointError(
                    f"{name!r} in {path} is {record.dtype}, which JAX would round. Call "
                    "jax.config.update('jax_enable_x64', True) before you restore."
                )


def _optimizer(
    folder: epath.Path, manifest: Manifest, given: _Optimizer | None, notes: list[str]
) -> _Optimizer:
    if given is not None:
        # Drop the saved recipe, or a later save would bring the old settings back.
        if manifest.recipe is not None and given[0] is None:
            notes.append("tx= replaces the saved recipe, so this run has none.")
        return given
    if (recipe := read_recipe(folder, manifest)) is None:
        raise ConfigError(
            f"The run in {folder} has no recipe, because its transformation was built by hand, "
            "or was replaced without run.with_optimizer. Build it again and pass it: "
            "jaxoptim.restore(directory, tx=...)."
        )
    return recipe, recipe.build()
