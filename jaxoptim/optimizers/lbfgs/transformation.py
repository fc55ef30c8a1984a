"""L-BFGS as an optax transformation."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core.errors import ConfigError, TreeError
from jaxoptim.core.fields import ScalarOrSchedule
from jaxoptim.core.gradients import Gradient, pair_up
from jaxoptim.core.leaf_update import update_dtype
from jaxoptim.core.lift import check_floating, slot_like
from jaxoptim.core.names import Tree, map_named, named_leaves, with_leaves
from jaxoptim.core.numerics import choose, overwrite, real_dtype
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.core.stage import STEERING, Stage
from jaxoptim.core.state import RuleState, check_state, unless_empty
from jaxoptim.optimizers.lbfgs.history import History
from jaxoptim.optimizers.lbfgs.iteration import LBFGS, Memory, Objective
from jaxoptim.optimizers.lbfgs.vectors import Vector

_FULL_SIZE = ("d", "prev_flat_grad")
_RINGS = ("old_dirs", "old_stps")


@OPTIMIZERS.register("torch", "LBFGS", history_size="memory_size")
def lbfgs(
    learning_rate: ScalarOrSchedule = 1.0,
    memory_size: int = 100,
    *,
    max_iter: int = 20,
    max_eval: int | None = None,
    tolerance_grad: ScalarOrSchedule = 1e-7,
    tolerance_change: ScalarOrSchedule = 1e-9,
    line_search_fn: Literal["strong_wolfe"] | None = None,
    maximize: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.LBFGS`: Nocedal (1980). One update equals one `optimizer.step(closure)`.

    An update runs up to `max_iter` iterations of:

        d = −H·g, with H from the last `memory_size` steps and changes of the gradient
        θ ← θ + t·d, with t = η, or found by a strong Wolfe line search that starts at η

    In the first iteration of the run, t is scaled by min(1, 1/‖g‖₁). Call it like `optax.lbfgs`:

        tx.update(grads, state, params, value=loss, value_fn=loss_fn)

    `value` is optional. Other keywords that `value_fn` accepts are passed to it. With `max_iter=1`
    and no line search, `value_fn` is not needed.

    As in torch, an inactive parameter is treated as having a zero gradient. `init` allocates the
    whole history, which is 2·`memory_size` copies of the parameters. `optax.lbfgs` runs one
    iteration per update, and uses a different line search.
    """
    settings = LBFGS(
        learning_rate=learning_rate,
        memory_size=memory_size,
        max_iter=max_iter,
        max_eval=max_eval,
        tolerance_grad=tolerance_grad,
        tolerance_change=tolerance_change,
        line_search_fn=line_search_fn,
        maximize=maximize,
    )
    return _Transformation(settings).as_optax()


@dataclasses.dataclass(frozen=True, eq=False)
class _Transformation(Stage):
    settings: LBFGS

    def init(self, params: Tree) -> RuleState:
        leaves, size = named_leaves(params), self.settings.memory_size
        for name, param in leaves.items():
            check_floating(name, param)
        dtype = real_dtype(*map(jnp.result_type, leaves.values()))

        def rings(param: jax.Array) -> Vector:
            return {slot: jnp.repeat(slot_like(param)[None], size, axis=0) for slot in _RINGS}

        return RuleState(
            count=jnp.zeros((), jnp.int32),
            slots={LBFGS.name: {slot: jax.tree.map(slot_like, params) for slot in _FULL_SIZE}},
            scalars={},
            local=unless_empty(params, lambda: {n: rings(p) for n, p in leaves.items()}),
            shared={
                **{slot: jnp.zeros((), jnp.int32) for slot in ("pairs", "n_iter", "func_evals")},
                **{slot: jnp.zeros((), dtype) for slot in ("t", "prev_loss")},
                "ro": jnp.zeros(size, dtype),
                "H_diag": jnp.ones((), dtype),
            },
            rate=self.settings.first_rate(dtype),
        )

    def update(
        self, updates: Tree, state: Any, params: Tree = None, **extra: Any
    ) -> tuple[Tree, RuleState]:
        gradients = pair_up(updates, params, extra.get("active"))
        check_state(state, LBFGS.name, _FULL_SIZE, gradients)
        count = optax.safe_increment(state.count)
        if not gradients:
            return updates, state._replace(count=count)
        memory = _read(state)
        dtype = memory.t.dtype
        objective = self._objective(gradients, params, dtype, extra)
        grad = {n: jnp.asarray(g.dense(), memory.d[n].dtype) for n, g in gradients.items()}
        grad, loss = self._for_minimizing((grad, extra.get("value")))
        if loss is None:
            no_move = jax.tree.map(jnp.zeros_like, grad)
            loss = objective(no_move)[0] if self.settings.evaluates else 0.0

        settings = self.settings.at(state.count, **extra).cast(dtype)
        loss, proceed = jnp.asarray(loss, dtype), extra.get("proceed", True)
        moved, memory = settings.minimize(objective, loss, grad, memory, proceed)
        updates = map_named(
            lambda name, _: moved[name].astype(update_dtype(gradients[name])),
            updates if params is None else params,
        )
        rate = overwrite(state.rate, settings.learning_rate)
        return updates, _write(state, memory)._replace(count=count, rate=rate)

    def _for_minimizing(self, values: Tree) -> Tree:
        """Negates losses and gradients if the objective is to be maximized."""
        return jax.tree.map(jnp.negative, values) if self.settings.maximize else values

    def _objective(
        self, gradients: dict[str, Gradient], params: Tree, dtype: Any, extra: dict[str, Any]
    ) -> Objective:
        value_fn: Any = extra.get("value_fn")
        if self.settings.evaluates and value_fn is None:
            raise ConfigError(
                "lbfgs evaluates the loss itself. Pass value_fn=, a function from the parameters "
                "to the loss, to update; or set max_iter=1 and no line search."
            )
        if self.settings.evaluates and params is None:
            raise TreeError("lbfgs reads the parameters. Call update(grads, state, params).")

        def objective(moved: Vector) -> tuple[jax.Array, Vector]:
            keywords = _keywords_of(value_fn, extra)
            point = optax.apply_updates(params, with_leaves(params, moved))
            loss, grads = self._for_minimizing(jax.value_and_grad(value_fn)(point, **keywords))
            # For a complex parameter, JAX's gradient is the conjugate of the steepest ascent.
            return loss.astype(dtype), {
                name: choose(gradients[name].active, grad.conj(), jnp.zeros_like(grad)).astype(
                    moved[name].dtype
                )
                for name, grad in named_leaves(grads).items()
            }

        return objective


def _keywords_of(value_fn: Callable[..., Any], extra: dict[str, Any]) -> dict[str, Any]:
    """The extra arguments of `update` that are meant for `value_fn`."""
    reserved = ("value", "grad", "value_fn", *STEERING)
    parameters = inspect.signature(value_fn).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return {k: v for k, v in extra.items() if k not in reserved and (takes_any or k in parameters)}


def _read(state: RuleState) -> Memory:
    fields = {
        **state.shared,
        **{slot: named_leaves(tree) for slot, tree in state.full_size.items()},
        **{slot: {name: state.local[name][slot] for name in state.names} for slot in _RINGS},
    }
    history = History(*(fields.pop(slot) for slot in History._fields))
    return Memory(history, **fields)


def _write(state: RuleState, memory: Memory) -> RuleState:
    fields = memory._asdict() | memory.history._asdict()
    full_size = {slot: with_leaves(tree, fields[slot]) for slot, tree in state.full_size.items()}
    return state._replace(
        slots={LBFGS.name: full_size},
        local={name: {slot: fields[slot][name] for slot in _RINGS} for name in state.names},
        shared={slot: fields[slot] for slot in state.shared},
    )
