"""Turns a rule for one parameter into an optax transformation for a tree of them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core import masks, rounding, storage
from jaxoptim.core.errors import ConfigError, TreeError
from jaxoptim.core.gradients import Gradient, pair_up
from jaxoptim.core.joint_update import update_jointly
from jaxoptim.core.layout import Layout, check_layout, resolve_axes
from jaxoptim.core.leaf_update import update_dtype
from jaxoptim.core.names import Tree, collapse_masked, map_named, named_leaves
from jaxoptim.core.numerics import choose, no_update, once, overwrite, real_dtype, widened
from jaxoptim.core.rows import Rows, read_rows, scattered, write_rows
from jaxoptim.core.rule import Rule, Slots
from jaxoptim.core.stack_update import can_stack
from jaxoptim.core.stage import Stage
from jaxoptim.core.state import RuleState, check_state, unless_empty


def lift(
    rule: Rule, *, mask: masks.Mask = None, layout: Layout = "torch"
) -> optax.GradientTransformationExtraArgs:
    """The optax transformation that applies `rule` to each parameter.

    It does everything that rules share: schedules, a step count for each parameter, `active=`,
    `Rows`, complex and low-precision leaves, and the structure of the state.

    Args:
        rule: The update rule, with its hyper-parameters.
        mask: The parameters that weight decay applies to; all of them by default.
        layout: How weights are stored, for a rule that reads `leaf.axes`.
    """
    check_layout(layout)
    return _Lifted(rule, mask, layout).as_optax()


def check_floating(name: str, param: Any) -> None:
    """Raises if a parameter's dtype has no gradient."""
    if not (hasattr(param, "dtype") or isinstance(param, int | float | complex)):
        raise TreeError(f"{name!r} is a {type(param).__name__}. Leave it out of the parameters.")
    if not jnp.issubdtype(jnp.result_type(param), jnp.inexact):
        raise TreeError(
            f"{name!r} has dtype {jnp.result_type(param)}, so it cannot be trained. Leave it out "
            "of the parameters, or give it jaxoptim.frozen() in jaxoptim.towers."
        )


def slot_like(param: Any, value: Any = 0.0) -> jax.Array:
    """A slot full of `value`, with the parameter's shape and sharding, in at least float32."""
    dtype = widened(jnp.result_type(param))
    slot = jnp.full_like(param, value * (1 + 1j) if dtype.kind == "c" else value, dtype)
    # Under jit, an automatic mesh shards only what depends on something sharded.
    return jnp.where(False, param, slot) if isinstance(param, jax.core.Tracer) else slot


@dataclasses.dataclass(frozen=True, eq=False)
class _Lifted(Stage):
    rule: Rule
    mask: masks.Mask
    layout: Layout

    def init(self, params: Tree) -> RuleState:
        leaves = named_leaves(params)
        for name, param in leaves.items():
            check_floating(name, param)
            self.rule.check_param(name, param)
        masks.resolve_static(self.mask, params, "mask")  # A bad mask fails here, not at step 1.
        axes = resolve_axes(self.layout, params)
        for name, param in leaves.items():
            self.rule.check_axes(name, param, axes[name])
        count = jnp.zeros((), jnp.int32)
        dtype = real_dtype(*map(jnp.result_type, leaves.values()))
        mirrored = collapse_masked(params)

        scales: dict[str, Slots] = {name: {} for name in leaves}

        def full_size(slot: str, start: Any) -> Tree:
            start = start(count) if callable(start) else start

            def allocate(name: str, param: jax.Array) -> jax.Array:
                narrow = storage.requested_dtype(slot, param)
                if narrow is None or slot in self.rule.wide_slots():
                    return slot_like(param, start)
                if narrow == "int8" and slot in self.rule.bfloat16_slots():
                    narrow = jnp.bfloat16
                array = storage.filled(param, start, narrow)
                if array.dtype == jnp.int8:
                    scales[name][storage.scale_name(slot)] = storage.scales(array, start)
                return array

            return map_named(allocate, mirrored)

        def scalars() -> Slots:
            starts = self.rule.scalar_slots().items()
            vectors = {slot: jnp.full(len(leaves), start, dtype) for slot, start in starts}
            return {"step": jnp.zeros(len(leaves), jnp.int32), **vectors}

        def local() -> dict[str, Slots]:
            if type(self.rule).local_slots is Rule.local_slots:  # It would not use the zeros.
                return {name: self._with_scales({}, scales[name]) for name in leaves}
            own = {n: self.rule.local_slots(slot_like(p), axes[n]) for n, p in leaves.items()}
            return {name: self._with_scales(own[name], scales[name]) for name in leaves}

        slots = {slot: full_size(slot, start) for slot, start in self.rule.slots().items()}
        return RuleState(
            count=count,
            slots={self.rule.name: slots},
            scalars=unless_empty(params, scalars),
            local=unless_empty(params, local),
            shared={},
            rate=self.rule.first_rate(dtype),
        )

    def _with_scales(self, local: Slots, scales: Slots) -> Slots:
        """A parameter's local slots, and the scales of its int8 slots."""
        if taken := sorted(scales.keys() & {*local, *self.rule.slots(), *self.rule.scalar_slots()}):
            raise ConfigError(
                f"compact needs the name {taken[0]!r} for the scales of an int8 slot, but "
                f"{self.rule.name} has a slot with that name. Rename it, or use slots='bfloat16'."
            )
        return local | scales

    def update(
        self, updates: Tree, state: Any, params: Tree = None, **extra: Any
    ) -> tuple[Tree, RuleState]:
        gradients, changes, state = self._advance(updates, state, params, **extra)

        def dense(name: str, like: jax.Array) -> jax.Array:
            change, dtype = changes[name], update_dtype(gradients[name])
            if change is None:
                return no_update(like, dtype)
            if isinstance(change, Rows):
                # XLA folds `table + scatter_add(zeros)` into a scatter on the table itself.
                return scattered(change, like, dtype)
            return change.astype(dtype)

        return map_named(dense, updates if params is None else params), state

    def step(self, grads: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, RuleState]:
        gradients, changes, state = self._advance(grads, state, params, **extra)

        def moved(name: str, param: jax.Array) -> jax.Array:
            change, dtype = changes[name], update_dtype(gradients[name])
            if change is None:
                return param
            if isinstance(change, Rows):
                rows = read_rows(param, change.indices) + change.values.astype(dtype)
                return write_rows(param, change.indices, rows)
            return (param + change.astype(dtype)).astype(jnp.result_type(param))

        return map_named(moved, params), state

    def _advance(
        self, grads: Tree, state: RuleState, params: Tree, /, **extra: Any
    ) -> tuple[dict[str, Gradient], dict[str, Any], RuleState]:
        """Each parameter's gradient and update, and the new state."""
        gradients = pair_up(grads, params, extra.get("active"), extra.get("proceed", True))
        check_state(state, self.rule.name, self.rule.slots(), gradients)
        count = jnp.asarray(optax.safe_increment(state.count))
        if not gradients:
            return {}, {}, state._replace(count=count)
        tree = grads if params is None else params
        decays = masks.resolve_static(self.mask, tree, "mask")
        axes = resolve_axes(self.layout, tree)

        def is_uniform(names: list[str]) -> bool:
            same_axes = not self.rule.reads_axes or len({axes[name] for name in names}) == 1
            return same_axes and can_stack([gradients[name] for name in names])

        groups = state.groups
        state = state.regrouped([names for names in groups if is_uniform(names)])
        rule = self.rule.at(state.count, **extra)
        t = jnp.asarray(optax.safe_increment(state.scalars["step"]))
        k = once(rule.coefficients(t, state.scalars))
        if any(map(storage.is_narrow, jax.tree.leaves((state.slots, state.stacks)))):
            k |= once({storage.SEED: rounding.seeds(state.names, t)})
        changes, state = update_jointly(rule, k, state, gradients, decays, axes)

        stepped = _stack([gradients[name].active for name in state.names])
        advanced, scalars = {"step": t, **k}, {}
        for slot, old in state.scalars.items():
            moves = extra.get("proceed", True) if slot in rule.group_scalars else stepped
            new = jnp.broadcast_to(advanced[slot], t.shape).astype(old.dtype)
            scalars[slot] = choose(moves, new, old)
        rate = overwrite(state.rate, rule.learning_rate)
        state = state._replace(count=count, scalars=scalars, rate=rate)
        return gradients, changes, state.regrouped(groups)


def _stack(flags: list[Any]) -> Any:
    return flags[0] if all(flag is flags[0] for flag in flags) else jnp.asarray(flags)
