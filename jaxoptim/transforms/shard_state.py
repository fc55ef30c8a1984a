"""ZeRO-1: each device holds and updates one share of the optimizer's state."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from jaxoptim.core import compat
from jaxoptim.core.errors import ConfigError, suggestion
from jaxoptim.core.gradients import pair_up
from jaxoptim.core.names import Tree, map_named, named_leaves, with_leaves
from jaxoptim.core.optax_adapter import stage_of
from jaxoptim.core.rows import Rows
from jaxoptim.core.sharding import is_traced, placed, sharded_like, sharding_on
from jaxoptim.core.stage import Method, Stage, Wrapper
from jaxoptim.core.state import RuleState, find_states, map_states
from jaxoptim.core.views import leaf_of, parent_of, piece_at, shape_at, views_in, with_views
from jaxoptim.transforms.packing import without_packing
from jaxoptim.transforms.state_axes import StateAxes


def shard_state(
    tx: optax.GradientTransformation, mesh: Mesh, axis: str | Sequence[str] = "data"
) -> optax.GradientTransformationExtraArgs:
    """`tx`, with its state sharded over an axis of the mesh: ZeRO-1.

    Each device updates its share of each parameter, and the shares are then gathered. Parameters
    keep their sharding, so jit needs no `out_shardings`. A slot is sharded like its parameter, and
    also over `axis` on the first dimension that `axis` divides. If there is none, the slot is only
    sharded like its parameter. No shape changes, so a checkpoint fits with and without the wrapper.

    Args:
        tx: Any optax transformation. Only the state inside it is sharded, so put `shard_state`
            around all other wrappers.
        mesh: The mesh that the parameters are on, with automatic or explicit axes.
        axis: The name of the mesh axis that holds the replicas, or several names.
    """
    stage = stage_of(tx)
    inner = stage.inner if isinstance(stage, Sharder) else stage
    return Sharder(inner, _checked_axes(mesh, axis)).as_optax()


def _checked_axes(mesh: Any, axis: Any) -> StateAxes:
    if not isinstance(mesh, Mesh) or mesh.empty:
        raise ConfigError(
            f"shard_state needs a mesh of devices, but got {mesh!r:.80}. Make one with "
            "jax.make_mesh((jax.device_count(),), ('data',))."
        )
    names = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    for name in names:
        if name not in mesh.axis_names:
            hint = suggestion(str(name), map(str, mesh.axis_names))
            raise ConfigError(f"shard_state: the mesh has no axis {name!r}. {hint}")
    same_type = {*names} <= {*mesh.auto_axes} or {*names} <= {*mesh.explicit_axes}
    if not names or len({*names}) < len(names) or not same_type:
        raise ConfigError(
            f"shard_state got the axes {names} of {mesh}. Name at least one axis and none twice. "
            "They must be all automatic or all explicit."
        )
    return StateAxes(mesh, names)


def state_axes_of(tx: optax.GradientTransformation) -> StateAxes | None:
    """The axes of the `shard_state` that holds the whole state of `tx`, if there is one."""
    stage = without_packing(stage_of(tx))
    return stage.axes if isinstance(stage, Sharder) else None


def without_sharding(stage: Stage) -> Stage:
    """The stage inside any `shard_state` and `packed`, which both leave a checkpoint unchanged."""
    stage = without_packing(stage)
    return without_sharding(stage.inner) if isinstance(stage, Sharder) else stage


@dataclasses.dataclass(frozen=True, eq=False)
class Sharder(Wrapper):
    """Runs `inner` on sharded copies of the parameters and gradients, which are called shares.

    `inner` gets trees without NNX variables. nnx.Optimizer would give a slot in such a variable
    the sharding that its parameter is annotated with.
    """

    inner: Stage
    axes: StateAxes

    def init(self, params: Tree) -> Any:
        params = compat.as_pure(params)
        shapes = jax.eval_shape(lambda: self.inner.init(params))
        shares = self._shares(self._fenced(params), shapes)
        params = with_leaves(params, shares)
        return self._sharded(self.inner.init(params), params, shares)

    def place(self, state: Any, params: Tree) -> Any:
        """`state`, which may have any sharding, with the sharding that `init` gives it."""
        params = compat.as_pure(params)
        shares = self._shares(self._fenced(params), state)
        return self._sharded(state, with_leaves(params, shares), shares)

    def around(
        self, method: Method, grads: Tree, state: Any, params: Tree, /, **extra: Any
    ) -> tuple[Tree, Any]:
        pair_up(grads, params, None)  # Trees that do not fit get their usual error first.
        given, structure = grads if params is None else params, jax.tree.structure(state)
        grads, state, params, like = compat.as_pure((grads, state, params, given))
        originals, fenced = named_leaves(like), self._fenced(like)
        shares = self._shares(fenced, state)
        state = self._sharded(state, with_leaves(like, shares), shares)
        tables = self._moved_by_rows(grads, state, like)
        shares = {name: share for name, share in shares.items() if name not in tables}

        def split(tree: Tree) -> Tree:
            dense = {n: x for n, x in named_leaves(tree).items() if not isinstance(x, Rows)}
            dense = self.axes.fenced({name: x for name, x in dense.items() if name in shares})
            return with_leaves(tree, {n: self._like(x, shares[n]) for n, x in dense.items()})

        def gathered(tree: Tree) -> Tree:
            leaves = named_leaves(tree)
            # A parameter that took no step need not travel.
            idle = {name: originals[name] for name in shares if leaves[name] is shares[name]}
            moved = self.axes.fenced({n: leaves[n] for n in {*shares, *tables} - idle.keys()})
            moved = {name: self._like(x, originals[name]) for name, x in moved.items()}
            return with_leaves(given, leaves | idle | moved)

        if extra.get("grad") is not None:
            extra["grad"] = split(compat.as_pure(extra["grad"]))
        if (value_fn := extra.get("value_fn")) is not None:
            extra["value_fn"] = functools.wraps(value_fn)(
                lambda own, **keywords: value_fn(gathered(own), **keywords)
            )
        own = with_leaves(params, {name: fenced[name] for name in tables} | shares)
        result, new = method(split(grads), state, own, **extra)
        new = map(self._like, jax.tree.leaves(new), jax.tree.leaves(state))
        return gathered(result), jax.tree.unflatten(structure, new)

    def _fenced(self, params: Tree) -> dict[str, Any]:
        leaves = named_leaves(params)
        for name, param in leaves.items():
            kind = jax.typeof(param) if is_traced(param) else param
            self.axes.check(name, getattr(kind, "sharding", None))
        return self.axes.fenced(leaves)

    def _like(self, x: Any, like: Any) -> Any:
        if not hasattr(x, "shape") or (is_traced(x) and not x.shape):
            return x
        return sharded_like(x, like, self.axes.mesh)

    def _shares(self, params: Mapping[str, Any], state: Any) -> dict[str, jax.Array]:
        """The shares of the parameters that have a full-size slot. Others would gain nothing."""
        groups = (names for node in find_states(state, RuleState) for names in node.groups)
        owners = {*map(leaf_of, itertools.chain(_owners(state, params).values(), *groups))}
        skip = layer_dimensions(state, _shapes(params))
        return {n: self.axes.split(p, skip[n]) for n, p in params.items() if n in owners}

    def _sharded(self, state: Any, params: Tree, shares: Mapping[str, jax.Array]) -> Any:
        """`state` on the mesh, with each full-size slot sharded like its parameter's share."""
        mesh, shares = self.axes.mesh, with_views(shares, state, piece_at)
        owners, types = _owners(state, params), {}
        if mesh.explicit_axes:  # There, even a small slot must have the type that `inner` expects.
            init = functools.partial(self.inner.init)  # A new function, so no old trace is used.
            types = named_leaves(jax.eval_shape(init, params))

        def place(name: str, leaf: Any) -> Any:
            if name in owners:
                return self._like(leaf, jnp.broadcast_to(shares[owners[name]], leaf.shape))
            if name in types and jnp.ndim(leaf) and types[name].shape == leaf.shape:
                return placed(leaf, sharding_on(mesh, types[name]))
            return leaf if is_traced(leaf) else self._like(leaf, leaf)

        def place_stack(stack: Any) -> Any:
            like = jnp.stack([shares[name] for name in stack.names])
            return jax.tree.map(
                lambda x: self._like(x, like) if x.shape == like.shape else x, stack
            )

        def place_stacks(node: RuleState) -> RuleState:
            return (
                node._replace(stacks=tuple(map(place_stack, node.stacks))) if node.groups else node
            )

        return map_states(place_stacks, map_named(place, state), RuleState)

    def _moved_by_rows(self, grads: Tree, state: Any, params: Tree) -> set[str]:
        """The tables of which a step reads and writes only some rows. They are never gathered."""
        tables = {name for name, grad in named_leaves(grads).items() if isinstance(grad, Rows)}
        if not tables:
            return tables
        rules = [stage.rule for stage in self.inner.walk() if hasattr(stage, "rule")]
        sparse = {r.name for r in rules} - {r.name for r in rules if not r.rows_suffice()}
        nodes = (node for node in find_states(state, RuleState) if sparse.issuperset(node.slots))
        wrappers = map_states(lambda _: None, state, RuleState)
        served = {name for node in nodes for name in node.names}
        return tables & served - {*_owners(wrappers, params).values()}


def _shapes(params: Tree) -> dict[str, tuple[int, ...]]:
    return {name: jnp.shape(param) for name, param in named_leaves(params).items()}


def _owners(state: Any, params: Tree) -> dict[str, str]:
    """The parameter or view of each full-size slot, and of each history of such slots."""
    shapes = with_views(_shapes(params), state, lambda _, index: shape_at(index))
    owners = {}
    for path, leaf in named_leaves(state).items():
        keys = path.split(".")
        # A path ends in its parameter's name. In `RuleState.local`, the slot's name follows that.
        ends = (len(keys), len(keys) - 1) if "local" in keys else (len(keys),)
        for name in (".".join(keys[start:end]) for end in ends for start in range(end + 1)):
            if (shape := shapes.get(name)) and jnp.shape(leaf)[-len(shape) :] == shape:
                owners[path] = name
                break
    return owners


def layer_dimensions(state: Any, shapes: Mapping[str, Sequence[int]]) -> Mapping[str, set[int]]:
    """The dimensions of each leaf that `per_layer` slices. Their slices would not be sharded."""
    sliced = collections.defaultdict[str, set[int]](set)
    left = {name: list(range(len(shape))) for name, shape in shapes.items()}
    for view, index in views_in(state).items():
        leaf, pairs = leaf_of(view), list(zip(left[parent_of(view)], index, strict=True))
        sliced[leaf] |= {number for number, at in pairs if at != range(shapes[leaf][number])}
        left[view] = [number for number, at in pairs if isinstance(at, range)]
    return sliced
