"""Gradients in which the tables of `RowEmbed`s are `Rows`."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jaxoptim.core.errors import TreeError, listing
from jaxoptim.core.names import Tree, named_leaves, with_leaves
from jaxoptim.core.optax_adapter import step
from jaxoptim.core.rows import Rows, add_rows, scattered
from jaxoptim.core.stage import Stage
from jaxoptim.training.reach import reached
from jaxoptim.training.row_embed import Lookup, Table, Tape, table_names

Objective: TypeAlias = Callable[[Tree], tuple[jax.Array, Any]]
"""From the parameters to a loss and any other results."""


def value_and_grad(
    loss_fn: Callable[..., Any], *, has_aux: bool = False, wrt: Any = nnx.Param
) -> Callable[..., tuple[Any, Tree]]:
    """`nnx.value_and_grad`, with `Rows` as the gradient of each `RowEmbed`'s table.

        loss, grads = jaxoptim.value_and_grad(loss_fn)(model, batch)
        params, state = jaxoptim.step(tx, grads, state, nnx.state(model, nnx.Param))

    A table that the loss does not use gets None. One that it also reads in another way, as
    `attend` does, gets a dense gradient. The model's other variables are updated in place.

    Args:
        loss_fn: From an NNX model and any other arguments to a scalar. JAX must be able to trace
            it, as for `jax.jit`.
        has_aux: Whether it returns a pair of the loss and other results.
        wrt: The NNX filter for the variables to differentiate.
    """

    def differentiated(model: nnx.Module, /, *args: Any, **kwargs: Any) -> tuple[Any, Tree]:
        if not isinstance(model, nnx.Module):
            raise TreeError(f"The first argument is a {type(model).__name__}. Pass an nnx.Module.")
        parts: Any = nnx.split(model, wrt, ...)
        graph, params, rest = parts

        def objective(params: Tree) -> tuple[jax.Array, Any]:
            copy = nnx.merge(graph, params, rest, copy=True)
            result = loss_fn(copy, *args, **kwargs)
            return result[0] if has_aux else result, (result, nnx.state(copy, nnx.Not(wrt)))

        grads, (result, rest) = grad_with_rows(objective, params, table_names(model))
        nnx.update(model, rest)
        return result, grads

    return differentiated


def grad_with_rows(
    objective: Objective,
    params: Tree,
    tables: Collection[str],
    cast: Callable[[jax.Array], jax.Array] = lambda leaf: leaf,
) -> tuple[Tree, Any]:
    """`jax.grad(objective, has_aux=True)` at the cast parameters, with `Rows` for `tables`."""
    leaves = named_leaves(params)
    tables = [name for name in leaves if name in tables]
    if not tables:
        return jax.grad(lambda p: objective(jax.tree.map(cast, p)), has_aux=True)(params)
    tapes: list[Tape] = []

    def recorded(inputs: Mapping[str, Any]) -> tuple[jax.Array, tuple[Any, list[Lookup]]]:
        stored = leaves | inputs["params"]
        seen = {name: cast(leaf) for name, leaf in stored.items()}
        tape = Tape({name: Table(stored[name], seen[name]) for name in tables}, inputs["offsets"])
        tapes.append(tape)
        with tape.recording():
            loss, results = objective(with_leaves(params, seen))
        return loss, (results, tape.lookups)

    found = jax.eval_shape(lambda p: recorded({"params": p, "offsets": None})[1][1], leaves)
    offsets = [jnp.zeros(lookup.rows.shape, lookup.rows.dtype) for lookup in found]
    used = reached(lambda inputs: recorded(inputs)[0], {"params": leaves, "offsets": offsets})
    dense = {n: leaf for n, leaf in leaves.items() if n not in tables or f"params.{n}" in used}
    gradient = jax.grad(recorded, has_aux=True)
    grads, (results, lookups) = gradient({"params": dense, "offsets": offsets})

    by_name, tape = grads["params"], tapes[-1]
    for name in tables:
        parts = [
            Rows(lookups[index].indices, grads["offsets"][index])
            for index, owner in enumerate(tape.names)
            if owner == name and f"offsets.{index}" in used
        ]
        if name not in dense:
            by_name[name] = _joined(parts) if parts else None
        elif parts:
            by_name[name] = add_rows(by_name[name], _joined(parts))
    if any(each.missed for each in tapes) and (slow := [n for n in tables if n in dense]):
        warnings.warn(
            f"The gradient of {listing(slow)} is dense, which is slow for a tall table. A RowEmbed "
            "gives Rows only if it is called outside any jit, vmap, scan, cond or remat within the "
            "loss function. Look the rows up first, and pass them in.",
            stacklevel=2,
        )
    return with_leaves(params, by_name), results


def _joined(parts: Sequence[Rows]) -> Rows:
    indices = [part.indices.ravel().astype(int) for part in parts]
    values = [part.values.reshape(part.indices.size, part.values.shape[-1]) for part in parts]
    return Rows(jnp.concatenate(indices), jnp.concatenate(values))


def step_with_rows(
    tx: optax.GradientTransformation, grads: Tree, state: Any, params: Tree, **extra: Any
) -> tuple[Tree, Any]:
    """`jaxoptim.step` under jit. A table whose optimizer refuses `Rows` gets a dense gradient."""
    leaves, given = named_leaves(params), named_leaves(grads)
    rows = {name: grad for name, grad in given.items() if isinstance(grad, Rows)}

    def advance(sparse: Collection[str]) -> tuple[Tree, Any]:
        dense = {n: scattered(grad, leaves[n]) for n, grad in rows.items() if n not in sparse}
        unused = {name: jnp.zeros_like(leaves[name]) for name in leaves if name not in given}
        return step(tx, with_leaves(params, given | dense | unused), state, params, **extra)

    def accepts(sparse: Collection[str]) -> bool:
        try:
            jax.eval_shape(lambda: advance(sparse))
        except (TypeError, ValueError):  # If Rows are not the cause, the last call raises it again.
            return False
        return True

    # A plain optax chain could treat the indices as gradients without an error.
    is_ours = isinstance(getattr(tx.update, "__self__", None), Stage)
    sparse = list(rows) if is_ours else []
    if sparse and not accepts(sparse):
        sparse = [name for name in sparse if accepts([name])]
    result = advance(sparse)
    if refused := [name for name in rows if name not in sparse]:
        warnings.warn(
            f"The optimizer of {listing(refused)} takes no Rows, so each step reads the "
            "whole table. Use jaxoptim's sparse_adam, or its sgd, adagrad or RowWiseAdagrad "
            "without weight decay. Or use nnx.Embed, which is dense.",
            stacklevel=2,
        )
    return result
