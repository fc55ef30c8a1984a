"""Decides the containers and the shardings of restored arrays: `like=` and `shardings=`."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxoptim.core.errors import TreeError, listing, suggestion
from jaxoptim.core.names import Tree, lineage, named_leaves, nearest_in
from jaxoptim.core.views import leaf_of, shape_at, sharding_at, with_views
from jaxoptim.training.checkpoint.leaves import Record, Sections
from jaxoptim.training.nnx_glue import Named
from jaxoptim.transforms.shard_state import layer_dimensions, shard_state, state_axes_of
from jaxoptim.transforms.state_axes import StateAxes

_NOT_SHARDED = (
    "The run was saved under shard_state, but was restored without it. To keep it, restore with "
    "tx=jaxoptim.shard_state(...), or with shardings=mesh and no tx=."
)


def split_like(like: Any, records: Sections) -> tuple[Tree, Tree]:
    """The params and the buffers of an NNX module, Linen variables or a tree of parameters."""
    saved = records["params"]
    params: Tree
    buffers: Tree
    if isinstance(like, nnx.Module):
        params, buffers, _ = nnx.state(like, Named.of(saved), Named.of(records["buffers"]), ...)
        known = {*saved, *records["buffers"]}
        unsaved = [name for name in named_leaves(nnx.state(like, nnx.Param)) if name not in known]
    else:
        params, buffers = like, {}
        if isinstance(like, Mapping) and "params" in like and set(named_leaves(like)) != set(saved):
            params, buffers = like["params"], {k: v for k, v in like.items() if k != "params"}
        unsaved = [name for name in named_leaves(params) if name not in saved]

    remedy = (
        "Pass the model that was saved, or no like=. A run in torch's layout moves into a Flax "
        "model at the migration: repeat that with like=, or with `jaxoptim migrate --like`."
    )
    leaves = named_leaves(params)
    if unplaced := [name for name in saved if name not in leaves]:
        raise TreeError(f"like= has no place for {listing(unplaced)}. {remedy}")
    if unsaved:
        raise TreeError(f"The checkpoint has no value for {listing(unsaved)}. {remedy}")
    for tree, section in ((params, saved), (buffers, records["buffers"])):
        for name, leaf in named_leaves(tree).items():
            if name in section and (shape := section[name].abstract().shape) != jnp.shape(leaf):
                raise TreeError(
                    f"{name!r} has shape {shape} in the checkpoint, but {jnp.shape(leaf)} in "
                    f"like=. {remedy}"
                )
    return params, buffers


def resolve_shardings(shardings: Any, records: Sections) -> dict[str, dict[str, Sharding]]:
    """The shardings that the argument `shardings` gives to params and to buffers, by name."""
    sections = {section: records[section] for section in ("params", "buffers")}
    if isinstance(shardings, Mesh):
        return {
            section: {name: _as_saved(name, record, shardings) for name, record in named.items()}
            for section, named in sections.items()
        }
    given = named_leaves(shardings)
    known = {
        ancestor for named in sections.values() for name in named for ancestor in lineage(name)
    }
    given = {k if k in known else ".".join(_without_collection(k)): s for k, s in given.items()}
    for key, sharding in given.items():
        if not isinstance(sharding, Sharding):
            raise TreeError(
                f"shardings has {sharding!r:.60} at {key!r}. Pass a Mesh, a Sharding such as "
                "NamedSharding(mesh, spec), or a tree of Shardings."
            )
        if key not in known:
            raise TreeError(
                f"shardings names {key!r}, which the checkpoint lacks. {suggestion(key, known)}"
            )
    return {
        section: {n: given[near] for n in named if (near := nearest_in(n, given)) is not None}
        for section, named in sections.items()
    }


def _without_collection(key: str) -> list[str]:
    """Linen's shardings start with "params", which is not part of a parameter's name."""
    parts = key.split(".")
    return parts[1:] if parts[0] == "params" else parts


def _as_saved(name: str, record: Record, mesh: Any) -> Sharding:
    spec = PartitionSpec(*record.spec or ())
    if absent := set(jax.tree.leaves(tuple(spec))) - set(mesh.axis_names):
        raise TreeError(
            f"{name!r} was saved as {spec}, but the mesh has no axis {listing(sorted(absent))}. "
            "Pass a tree of Shardings."
        )
    return _in_saved_memory(NamedSharding(mesh, spec), record)


def _in_saved_memory(sharding: Sharding, record: Record) -> Sharding:
    """`sharding` in the kind of memory that the leaf was saved from, if its devices have that."""
    device: Any = next(iter(sharding.addressable_devices))
    for memory in device.addressable_memories():
        if memory.kind == record.memory_kind:
            return sharding.with_memory_kind(memory.kind)
    return sharding


def replicated_beside(shardings: Sections) -> Sharding | None:
    """The sharding that puts a whole array on each device that `shardings` use."""
    first = next((sharding for named in shardings.values() for sharding in named.values()), None)
    return NamedSharding(first.mesh, PartitionSpec()) if isinstance(first, NamedSharding) else first


def uncut(record: Record, replicated: Sharding | None) -> Sharding | None:
    """The sharding of an unsharded leaf: `replicated`, or else the default device."""
    if record.memory_kind is None:
        return replicated
    return _in_saved_memory(replicated or jax.device_put(0).sharding, record)


def sharded_as_saved(
    tx: optax.GradientTransformationExtraArgs,
    is_saved: bool,
    axes: Sequence[Any],
    placed: Sections,
    notes: list[str],
) -> optax.GradientTransformationExtraArgs:
    """The transformation of a run that was saved under `shard_state` over `axes`.

    The saved recipe gets that wrapper again if the params go to a mesh with those axes. A
    transformation that the caller gave is used as it is.
    """
    mesh = getattr(replicated_beside(placed), "mesh", None)
    if is_saved and mesh is not None and set(axes) <= set(mesh.axis_names):
        return shard_state(tx, mesh, axes)
    if state_axes_of(tx) is None and _NOT_SHARDED not in notes:
        notes.append(_NOT_SHARDED)
    return tx


def without_specs(slots: Mapping[str, Record]) -> dict[str, Record]:
    """The records of slots whose saved sharding is not to be restored."""
    return {key: record.model_copy(update={"spec": None}) for key, record in slots.items()}


def all_shardings(
    placed: Sections,
    records: Sections,
    parameters: Mapping[str, str | None],
    state: Tree,
    notes: list[str],
    axes: StateAxes | None,
) -> Sections:
    """The sharding of each leaf. None means the default device, uncommitted.

    Args:
        placed: The shardings that the caller gave to params and buffers.
        records: The saved leaves.
        parameters: For each key of the optimizer's state, its parameter, if it has one.
        state: The shapes of that state, which show the views that `per_layer` makes.
        notes: Gets a note if a slot cannot have its saved sharding.
        axes: The axes of the transformation's `shard_state`, if it has one.
    """
    replicated = replicated_beside(placed)
    if replicated is None:
        return {s: {n: uncut(r, None) for n, r in named.items()} for s, named in records.items()}
    shardings: dict[str, dict[str, Any]] = {
        section: {
            name: named.get(name) or uncut(r, replicated) for name, r in records[section].items()
        }
        for section, named in placed.items()
    }
    for section, named in shardings.items():
        for name, sharding in named.items():
            _check_sharding(name, records[section][name], sharding)

    slots, misfits = {}, []
    shapes = {name: record.shape for name, record in records["params"].items()}
    besides = dict(shardings["params"])
    if axes is not None:  # No device is to read more than its share.
        skip = layer_dimensions(state, shapes)
        for name, sharding in shardings["params"].items():
            axes.check(name, sharding)
            if isinstance(sharding, NamedSharding):
                besides[name] = axes.added_to(sharding, shapes[name], skip[name])
    besides = with_views(besides, state, sharding_at)
    shapes = with_views(shapes, state, lambda _, index: shape_at(index))
    for key, slot in records["opt_state"].items():
        owner, beside, follows = None, replicated, replicated
        if (parameter := parameters[key]) is not None:
            leaf = parameter if parameter in records["params"] else leaf_of(parameter)
            owner, beside = records["params"][leaf], shardings["params"][leaf]
            if shapes[parameter] == slot.shape:
                follows = besides[parameter]
            elif _is_reduced(slot.shape, shapes[parameter]):
                follows = sharding_at(besides[parameter], tuple(map(range, slot.shape)))
        slots[key] = _in_saved_memory(follows, slot)
        if (
            slot.spec is not None
            and isinstance(beside, NamedSharding)
            and _is_as_saved(owner, beside)
        ):
            try:
                own = _as_saved(key, slot, beside.mesh)
                _check_sharding(key, slot, own)
                slots[key] = own
            except TreeError:
                misfits.append(key)
    if misfits:
        notes.append(
            f"This mesh cannot shard {listing(misfits)} as they were saved. They follow their "
            "parameters, or are replicated."
        )
    return shardings | {"opt_state": slots}


def _is_reduced(shape: Sequence[int], full: Sequence[int]) -> bool:
    """Whether a slot has 1 for some of its parameter's dimensions, as a scale for each row does."""
    return len(shape) == len(full) and all(n in (1, m) for n, m in zip(shape, full, strict=True))


def _is_as_saved(parameter: Record | None, sharding: NamedSharding) -> bool:
    """Whether a parameter is sharded as it was when saved. If not, its slots follow it."""

    def axes(spec: Any) -> dict[int, list[Any]]:
        return {index: jax.tree.leaves(part) for index, part in enumerate(spec) if part}

    return parameter is None or axes(parameter.spec or ()) == axes(sharding.spec)


def _check_sharding(name: str, record: Record, sharding: Sharding) -> None:
    """Raises unless `sharding` fits the array that `record` describes."""
    shape = record.abstract().shape
    try:
        if isinstance(sharding, NamedSharding) and len(sharding.spec) > len(shape):
            raise ValueError("it has too few axes")
        sharding.shard_shape(shape)
    except ValueError as error:
        raise TreeError(
            f"{name!r} has shape {shape}, which {sharding} does not fit: {error!s:.200}. Give it a "
            "sharding of its own."
        ) from None
