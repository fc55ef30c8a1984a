"""Records a pass through an NNX or Linen model, without changing the model."""

import contextlib
import dataclasses
import functools
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax.experimental.xla_metadata import set_xla_metadata

from bridges.models.calls import NEEDS_VALUES, Call, Pass
from jaxoptim.core import compat
from jaxoptim.core.errors import MigrationError
from jaxoptim.core.names import Tree, named_leaves, with_leaves
from jaxoptim.training.run import Run


class FlaxModel:
    """An NNX module, a Linen module or a tree of variables, which can be rebuilt on other values.

    Attributes:
        params: The tree of its parameters, as a run has it.
        buffers: The tree of its other variables. For NNX, `params` has them all.
    """

    def __init__(self, model: Any, run: Run | None) -> None:
        self._model, self.buffers = model, {}
        if isinstance(model, nnx.Module):
            self._graph, self.params = nnx.split(model)
            return
        if isinstance(model, linen.Module) and model.scope is not None:
            self._model, model = model.unbind()
        elif isinstance(model, linen.Module) and run is not None:
            model = {"params": run.params, **run.buffers}
        if not isinstance(model, Mapping):
            raise MigrationError(
                f"flax_model is a {type(model).__name__}. Pass an nnx.Module, a Linen module with "
                "run=, or the variables that flax_loss takes."
            )
        self._has_collections = "params" in model
        self.params = model.get("params", model)
        if self._has_collections:
            self.buffers = {name: tree for name, tree in model.items() if name != "params"}

    def leaves(self) -> dict[str, Any]:
        return named_leaves(self.params) | named_leaves(self.buffers)

    def rebuilt(self, values: dict[str, Any]) -> Any:
        """Returns a copy of the model with these values, for `flax_loss`."""
        params: Tree = with_leaves(self.params, values)
        if isinstance(self._model, nnx.Module):
            return nnx.merge(self._graph, params)
        if self._has_collections:
            params = {"params": params, **with_leaves(self.buffers, values)}
        if isinstance(self._model, linen.Module):
            return self._model.bind(params, mutable=linen.DenyList("params"))
        return params


def flax_pass(
    model: FlaxModel, loss_of: Callable[[Any], Any], values: dict[str, Any], trained: set[str]
) -> Pass:
    """Records the pass at these values, with the gradients of the leaves in `trained`."""
    recorder = _Recorder()

    def recorded(values: dict[str, Any]) -> Any:
        with recorder.watching(copy := model.rebuilt(values)):
            return _checked(loss_of(copy))

    def loss(params: dict[str, Any], others: dict[str, Any]) -> Any:
        return _checked(loss_of(model.rebuilt(params | others)))

    def run(function: Callable[..., Any], *args: Any) -> Any:
        try:
            return jax.jit(function)(*args)
        except NEEDS_VALUES:
            return function(*args)

    params = {name: values[name] for name in trained}
    others = {name: value for name, value in values.items() if name not in trained}
    with jax.default_matmul_precision("highest"):
        # The tag keeps the user's jitted functions from using, or storing, a cached trace.
        with set_xla_metadata(check_model=uuid.uuid4().hex):
            value = np.asarray(run(recorded, values))
        jax.effects_barrier()
        gradients = run(jax.grad(loss), params, others)
    return Pass(value, recorder.calls(), gradients, [steps for steps in recorder.scans if steps])


def _checked(loss: Any) -> jax.Array:
    if not isinstance(loss, jax.Array) or loss.size != 1:
        raise MigrationError(
            "flax_loss should return the loss of the model that it is given, as a JAX array with "
            f"one entry. It returned {str(loss)[:80]}."
        )
    return loss.reshape(())


class _Recorder:
    """Sends values to the host by callbacks, which also work inside scan, vmap and remat."""

    def __init__(self) -> None:
        self.scans: list[list[Call]] = []
        self._sites: list[list[Call]] = []
        self._running: list[Call] = []

    def calls(self) -> list[Call]:
        """Returns the calls, sorted by scan step. Each call site has one call for each step."""
        steps = [(step, call) for site in self._sites for step, call in enumerate(site)]
        return [call for _, call in sorted(steps, key=lambda pair: pair[0])]

    @contextlib.contextmanager
    def watching(self, model: Any) -> Iterator[None]:
        self._sites.clear()
        if isinstance(model, nnx.Module):
            for path, module in list(compat.iter_modules(model)):
                if callable(module):
                    self._watch(".".join(map(str, path)), module)
        scan = functools.partial(self._scan, jax.lax.scan)
        with linen.intercept_methods(self._intercept), mock.patch.object(jax.lax, "scan", scan):
            yield

    def _watch(self, name: str, module: nnx.Module) -> None:
        """Gives the module its own class, which keeps its name through `nnx.split` and `merge`."""
        base: Any = type(module)

        def call(own: Any, *args: Any, **kwargs: Any) -> Any:
            return self._call(name, own, functools.partial(base.__call__, own), args, kwargs)

        is_pytree = not jax.tree_util.all_leaves([module])
        watched = type(base)(base.__name__, (base,), {"__call__": call}, pytree=is_pytree)
        object.__setattr__(module, "__class__", watched)

    def _intercept(self, method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        if context.method_name != "__call__" or context.module.scope is None:
            return method(*args, **kwargs)
        return self._call(".".join(context.module.path), context.module, method, args, kwargs)

    def _call(self, name: str, module: Any, method: Any, args: Any, kwargs: Any) -> Any:
        for outer in self._running:
            outer.inner.add(name)
        self._running.append(call := Call(name, epsilon=getattr(module, "epsilon", None)))
        try:
            output = method(*args, **kwargs)
        finally:
            self._running.pop()
        self._sites.append(site := list[Call]())
        _send(call, site, _floats((args, kwargs))[:1], _floats(output))
        return output

    def _scan(self, scan: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        """Records a scan's carry, which is the only trace of layers that are plain functions."""
        self.scans.append(steps := list[Call]())

        def step(carry: Any, x: Any) -> Any:
            carry, y = f(carry, x)
            _send(Call(""), steps, [], _floats(carry))
            return carry, y

        return scan(step, *args, **kwargs)


def _send(call: Call, calls: list[Call], inputs: list[Any], outputs: list[Any]) -> None:
    def receive(*arrays: list[Any]) -> None:
        inputs, outputs = ([np.array(x) for x in each] for each in arrays)
        calls.append(dataclasses.replace(call, inputs=inputs, outputs=outputs))

    jax.debug.callback(receive, inputs, outputs)


def _floats(tree: Any) -> list[Any]:
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array | np.ndarray))
    return [x for x in arrays if jnp.issubdtype(x.dtype, jnp.floating)]
