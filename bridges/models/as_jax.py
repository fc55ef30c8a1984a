"""A torch module as a JAX function of a run's parameters."""

import dataclasses
import functools
import numbers
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from bridges.description.weights import Weight
from bridges.formats.live_model import read_model
from bridges.models.calls import NEEDS_VALUES
from bridges.models.environment import CustomOperatorError, JaxEnvironment
from bridges.models.replaced_tensors import replaced_tensors
from bridges.models.torchax_import import OperatorNotFound, Tensor, View
from jaxoptim.core.errors import MigrationError, MigrationWarning, TreeError, listing
from jaxoptim.core.names import named_leaves


def as_jax(model: torch.nn.Module, *, mutable: bool = False) -> Callable[..., Any]:
    """Turns an unchanged torch module into a JAX function, with torchax.

        run = bridges.load(checkpoint)
        apply = bridges.as_jax(model)
        grads = jax.jit(jax.grad(lambda params: apply(params, **batch).loss))(run.params)

    The module is not changed. Its mode, `train()` or `eval()`, is read whenever JAX traces `apply`.

    Args:
        model: The module. Its parameters may be on the device "meta".
        mutable: Whether `apply` returns `(output, buffers)`, with the buffers after the call.

    Returns:
        The function `apply(params, *args, key=None, **kwargs)`. `params` is `{torch name: array}`,
        as in a run that was made without `like=`, and has each tied weight once. Buffers and frozen
        parameters that are not in `params` come from the module. `key` is the random key for
        dropout. The other arguments go to the module. Inputs and outputs have arrays instead of
        tensors.

    Raises:
        jaxoptim.MigrationError: From `apply`, if the module does something that JAX or torchax does
            not support.
    """
    weights = read_model(model, lambda name, tensor: tensor)  # type: ignore[arg-type, return-value]
    saved = {id(weight.live) for weight in weights}
    if empty := [n for n, each in model.named_buffers() if each.is_meta and id(each) not in saved]:
        raise MigrationError(
            f"No checkpoint holds {listing(empty)}, and the model has no values for them. Build "
            "it on the CPU, and not on the device 'meta'."
        )

    def apply(params: Any, /, *args: Any, key: jax.Array | None = None, **kwargs: Any) -> Any:
        given, environment = _by_tensor(weights, params), JaxEnvironment(key)
        inputs = tree_map_only(
            (jax.Array, np.ndarray, torch.Tensor), environment.wrap, (args, kwargs)
        )

        with replaced_tensors(model, lambda t: environment.wrap(given.get(id(t), t))):
            before = _buffers(weights)
            try:
                with environment.running():
                    output = model(*inputs[0], **inputs[1])
            except (OperatorNotFound, CustomOperatorError, *NEEDS_VALUES) as error:
                raise _explained(error, model) from error
            after = _buffers(weights)
        if mutable:
            return _as_arrays(output), after
        if changed := [name for name in after if after[name] is not before[name]]:
            warnings.warn(
                f"The model updates {listing(changed)}, and the new values are dropped. Use "
                "as_jax(model, mutable=True) to get them, or call model.eval().",
                MigrationWarning,
                stacklevel=2,
            )
        return _as_arrays(output)

    return _on_any_mesh(apply)


@jax.tree_util.register_pytree_with_keys_class
class Output(dict[str, Any]):
    """A module's named results. As in transformers, each is an item and an attribute."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The output has no {name!r}, only {listing(self)}.")
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, int):
            raise KeyError(key)
        return list(self.values())[key]

    def tree_flatten_with_keys(self) -> tuple[list[Any], tuple[str, ...]]:
        return [(jax.tree_util.DictKey(name), self[name]) for name in self], tuple(self)

    @classmethod
    def tree_unflatten(cls, names: Sequence[str], values: Sequence[Any]) -> "Output":
        return cls(zip(names, values, strict=True))


def _as_arrays(value: Any) -> Any:
    """Converts `value` to a JAX tree. Other objects, such as a cache, become None."""
    if isinstance(value, torch.Tensor):
        return value.jax() if isinstance(value, Tensor | View) else value.numpy()
    if isinstance(value, Mapping):
        return Output({name: _as_arrays(each) for name, each in value.items()})
    if dataclasses.is_dataclass(value):
        return _as_arrays(vars(value))
    if isinstance(value, list | tuple):
        items = [_as_arrays(each) for each in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value if isinstance(value, numbers.Number) else None


def _by_tensor(weights: Sequence[Weight], params: Any) -> dict[int, Any]:
    """Returns the given arrays, by the `id` of the tensors that they replace."""
    leaves, given = named_leaves(params), {}
    remedy = "Pass the params of a run that came from this model without like=."
    for weight in weights:
        names = [use.name for use in weight.uses if use.name in leaves]
        if len(names) > 1:
            raise TreeError(f"{listing(names)} are one tensor in the model. Keep one in params.")
        if names:
            given[id(weight.live)] = value = leaves.pop(names[0])
            if np.shape(value) != weight.live.shape:
                raise TreeError(
                    f"{names[0]!r} has shape {np.shape(value)}, but {tuple(weight.live.shape)} in "
                    f"the model. {remedy}"
                )
    if leaves:
        raise TreeError(f"The model has no place for {listing(leaves)}. {remedy}")
    if missing := [w.name for w in weights if w.is_trainable and id(w.live) not in given]:
        raise TreeError(f"params has no value for {listing(missing)}. {remedy}")
    if empty := [w.name for w in weights if w.live.is_meta and id(w.live) not in given]:
        raise TreeError(f"{listing(empty)} have no values in the model. Pass params | run.buffers.")
    return given


def _buffers(weights: Sequence[Weight]) -> dict[str, Any]:
    """Returns the current arrays of the modules' persistent buffers."""
    uses = (weight.uses[0] for weight in weights if weight.is_buffer)
    return {name: _as_arrays(getattr(module, name.rpartition(".")[2])) for name, module in uses}


def _explained(error: Exception, model: torch.nn.Module) -> MigrationError:
    names = {id(module): name for name, module in model.named_modules()}
    frames = [f for f, _ in traceback.walk_tb(error.__traceback__) if f.f_code.co_name == "forward"]
    module = next((m for f in frames[::-1] if id(m := f.f_locals.get("self")) in names), model)
    location = f"{type(module).__name__} at {names[id(module)]!r}".removesuffix(" at ''")
    if isinstance(error, OperatorNotFound | CustomOperatorError):
        return MigrationError(
            f"{location} uses an operation that torchax lacks: {error}. Write that step with other "
            "torch operations, or port the model to Flax and pass it as like=."
        )
    return MigrationError(
        f"{location} needs a tensor's value in Python, as an `if`, item() or a boolean index does. "
        "That is not known under jax.jit. Use torch.where instead, or call apply without jit."
    )


def _on_any_mesh(apply: Callable[..., Any]) -> Callable[..., Any]:
    """torch code names no shardings, so on explicit mesh axes the compiler has to choose them."""

    @functools.wraps(apply)
    def on_mesh(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
        meshes = (jax.typeof(array).sharding.mesh for array in arrays.values())
        mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
        if mesh is None:
            return apply(*args, **kwargs)

        def on_arrays(arrays: dict[int, Any]) -> Any:
            args, kwargs = jax.tree.unflatten(
                tree, [arrays.get(*each) for each in enumerate(leaves)]
            )
            return apply(*args, **kwargs)

        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(on_arrays, out_sharding=jax.P())(arrays)

    return on_mesh
