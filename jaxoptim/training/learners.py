"""Holds an NNX or Linen model and its optimizer while `learn` trains them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from jaxoptim.core import compat
from jaxoptim.core.errors import TreeError
from jaxoptim.core.names import Tree
from jaxoptim.training.bindings import LinenBinding
from jaxoptim.training.devices import private_copy
from jaxoptim.training.gradient_step import StepState
from jaxoptim.training.linen_glue import TrainState
from jaxoptim.training.losses import RunningLosses
from jaxoptim.training.multitask import MultitaskStep
from jaxoptim.training.run import Run

_Results = tuple[RunningLosses, list[Any]]


class NnxLearner:
    """Trains the user's own module, in place."""

    def __init__(self, model: nnx.Module, mesh: Mesh | None) -> None:
        self._model, self._mesh = model, mesh

    def new_run(self, optimizer: Any) -> Run:
        params = nnx.state(self._model, nnx.Param)
        return Run.start(jax.tree.map(lambda leaf: leaf, params), optimizer)

    def like(self) -> Any:
        """What a checkpoint is restored into."""
        return self._model

    def load(self, run: Run) -> None:
        self._optimizer, self.origin = run.nnx_optimizer(self._model), _without_arrays(run)

    def own_arrays(self) -> None:
        """Copies the arrays one at a time, so that donation does not delete the caller's."""
        for _, node in nnx.iter_graph((self._model, self._optimizer)):
            if isinstance(node, nnx.Variable):
                compat.set_raw_value(node, copied(compat.get_raw_value(node), self._mesh))

    def train(
        self, step: MultitaskStep, batches: Sequence[Tree], running: RunningLosses, flush: bool
    ) -> _Results:
        return step.on_nnx(self._model, self._optimizer, batches, running, flush)

    @property
    def opt_state(self) -> Any:
        return self._optimizer.opt_state

    @opt_state.setter
    def opt_state(self, state: Any) -> None:
        self._optimizer.opt_state = state

    def run(self) -> Run:
        return Run.from_nnx(self._model, self._optimizer, continues=self.origin)

    def for_evaluation(self) -> nnx.Module:
        """A copy in evaluation mode. It shares the arrays, but cannot change the trained model."""
        model = nnx.merge(*nnx.split(self._model), copy=True)
        model.eval()
        return model


class LinenLearner:
    """Trains the variables of a Linen module, which are kept outside the module."""

    def __init__(self, module: nn.Module, mesh: Mesh | None, seed: int) -> None:
        module, variables = (module, {}) if module.scope is None else module.unbind()
        self._binding, self._mesh = LinenBinding(module, seed), mesh
        self._variables: dict[str, Any] = dict(variables)

    def new_run(self, optimizer: Any) -> Run:
        if "params" not in self._variables:
            raise TreeError(
                "A Linen module holds no parameters. Pass module.bind(variables) as the model, or "
                "a Run as the optimizer."
            )
        buffers = dict(self._variables)
        return Run.start(buffers.pop("params"), optimizer, buffers=buffers)

    def like(self) -> Any:
        """What a checkpoint is restored into."""
        return self._variables or None

    def load(self, run: Run) -> None:
        self.origin, self._offset = _without_arrays(run), run.step - run.calls
        self._set(StepState(run.params, run.buffers, run.opt_state, jnp.asarray(run.calls)))

    def own_arrays(self) -> None:
        """Copies the arrays, so that donation does not delete the caller's."""
        self._set(copied(self._now, self._mesh))

    def train(
        self, step: MultitaskStep, batches: Sequence[Tree], running: RunningLosses, flush: bool
    ) -> _Results:
        new, running, outputs = step.on_arrays(
            self._binding, self.origin.tx, self._now, {}, batches, running, flush
        )
        self._set(new)
        return running, outputs

    @property
    def opt_state(self) -> Any:
        return self._now.opt_state

    @opt_state.setter
    def opt_state(self, state: Any) -> None:
        self._set(self._now._replace(opt_state=state))

    def run(self) -> Run:
        params, buffers, opt_state, calls = self._now
        apply, step = self._binding.module.apply, int(calls) + self._offset
        state = TrainState(step, apply, params, self.origin.tx, opt_state)
        return Run.from_train_state(state, buffers=buffers, continues=self.origin)

    def for_evaluation(self) -> nn.Module:
        """The module, bound to variables that it cannot change."""
        return self._binding.module.bind(self._variables)

    def _set(self, now: StepState) -> None:
        self._now, self._variables = now, {"params": now.params, **now.buffers}


Learner = NnxLearner | LinenLearner


def learner_for(model: Any, mesh: Mesh | None, seed: int) -> Learner:
    if isinstance(model, nnx.Module):
        return NnxLearner(model, mesh)
    if isinstance(model, nn.Module):
        return LinenLearner(model, mesh, seed)
    raise TreeError(f"learn trains an nnx.Module or a Linen module, not a {type(model).__name__}.")


def copied(tree: Tree, mesh: Mesh | None = None) -> Tree:
    """A copy of `tree` that shares no buffers with it."""
    return jax.tree.map(lambda leaf: private_copy(leaf, mesh), tree)


def copy_of(run: Run) -> Run:
    """A copy of `run` that stays valid when later steps donate their arrays."""
    params, buffers, state = copied((run.params, run.buffers, run.opt_state))
    return dataclasses.replace(run, params=params, buffers=buffers, opt_state=state)


def _without_arrays(run: Run) -> Run:
    return dataclasses.replace(run, params=None, buffers=None, opt_state=None)
