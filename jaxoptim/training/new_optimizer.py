"""The work of `Run.with_optimizer`."""

import collections
from typing import TYPE_CHECKING, Any

import jax
import optax

from jaxoptim.core.errors import listing
from jaxoptim.core.optax_adapter import stage_of
from jaxoptim.core.rule import Rule
from jaxoptim.core.state import RuleState, find_states, map_states
from jaxoptim.core.views import by_parent, leaf_of, views_in
from jaxoptim.training.carry_over import carry_over
from jaxoptim.training.counts import count_calls, count_pending, number
from jaxoptim.transforms.accumulation import AccumulateState, schedules_count_calls
from jaxoptim.transforms.compact import CompactState
from jaxoptim.transforms.expansion import compacted_like, expanded, narrow_parts
from jaxoptim.transforms.guard import GuardState, loss_scale_of
from jaxoptim.transforms.plateau import Patience, plateau_modes
from jaxoptim.transforms.restarts import forget_rate

if TYPE_CHECKING:
    from jaxoptim.training.run import Run


def state_for(run: "Run", tx: optax.GradientTransformation, notes: list[str]) -> Any:
    """The state with which `tx` continues `run`."""
    updates, calls = run.updates, run.calls
    was_by_call, by_call = (schedules_count_calls(stage_of(each)) for each in (run.tx, tx))
    old, template = run.opt_state, jax.eval_shape(tx.init, run.params)
    accumulates = bool(find_states(template, AccumulateState))
    # Each call is now an update, so schedules that counted calls stay where they are.
    recount = was_by_call and not accumulates
    old_modes, modes = (plateau_modes(stage_of(each)) for each in (run.tx, tx))
    # Where the storage changes, the state goes through full precision.
    converts = _storage(old) != _storage(template)
    wide_tx = tx._replace(init=lambda params: expanded(tx.init(params), params))
    state = carry_over(
        expanded(old, run.params) if converts else old,
        run.params,
        wide_tx if converts else tx,
        notes,
        updates=calls if recount else updates,
        calls=calls,
        recount=recount,
        reset=["Patience", "GreedyMemory"] if old_modes and modes and old_modes != modes else [],
    )
    if converts:
        state = compacted_like(template, state, run.params)
    state = _with_window_rescaled(run.opt_state, _with_loss_scale(run, tx, state, notes))

    if was_by_call != by_call and accumulates and updates != calls:
        then, now = (calls, updates) if was_by_call else (updates, calls)
        notes.append(
            f"Warning: The schedules were at step {then} and are now at step {now}, because "
            "schedule_clock has changed. Write them in the new unit."
        )
    if (pending := count_pending(run.opt_state)) > count_pending(state):
        notes.append(
            f"Warning: The gradients of {pending} micro-batches were dropped with their open "
            "window. To keep them, finish the window first, or accumulate with every=1."
        )
    if count_calls(state) not in (calls, None):
        notes.append(
            f"run.calls was {calls} and is now {count_calls(state)}, as each call is an update. "
            "learn skips that many batches. Accumulating with every=1 keeps the old count."
        )
    if cuts := max((number(node.cuts) for node in find_states(state, Patience)), default=0):
        notes.append(f"The plateau's {cuts} earlier reductions also apply to the new rates.")
    if names := _taken_whole(run, tx, state):
        notes.append(
            f"Warning: {listing(names)} hold several of torch's tensors each, but the new rule "
            "takes them as one, so its updates differ from torch's. Use jaxoptim.per_layer, or a "
            "recipe with cuts."
        )
    return forget_rate(state)


def _storage(state: Any) -> tuple[Any, ...]:
    return narrow_parts(state), bool(find_states(state, CompactState))


def _taken_whole(run: "Run", tx: optax.GradientTransformation, state: Any) -> list[str]:
    """The stacked or joined leaves in which a rule for whole tensors gets several at once."""
    rules = (getattr(stage, "rule", None) for stage in stage_of(tx).walk())
    whole = {rule.name for rule in rules if isinstance(rule, Rule) and not rule.elementwise}
    nodes = (node for node in find_states(state, RuleState) if whole.intersection(node.slots))
    leaves = {leaf_of(name) for node in nodes for name in node.names}
    views = views_in(state)
    counts = collections.Counter(map(leaf_of, views.keys() - by_parent(views).keys()))
    return [n for n, parts in run.parts.items() if n in leaves and max(counts[n], 1) < len(parts)]


def _scale(state: Any) -> float:
    return next((float(number(node.scale)) for node in find_states(state, GuardState)), 1.0)


def _with_loss_scale(
    run: "Run", tx: optax.GradientTransformation, state: Any, notes: list[str]
) -> Any:
    """`state`, where a dynamic loss scale continues from the old one. A static one is a setting."""
    old, new, settings = _scale(run.opt_state), _scale(state), loss_scale_of(stage_of(tx))
    # A guard inside a plain optax stage is hidden, but its scale shows.
    scaled = old != 1 or loss_scale_of(stage_of(run.tx)) is not None
    scales = new != 1 or settings is not None
    if scaled and scales and not (settings is not None and settings.is_static):
        guard = find_states(run.opt_state, GuardState)[0]
        kept = {"scale": guard.scale, "clean_steps": guard.clean_steps}
        if len(find_states(state, GuardState)) == 1:
            return map_states(lambda node: node._replace(**kept), state, GuardState)
    if scales and not scaled:
        notes.append(
            f"The loss scale is now {new:g}, and tx divides the gradients by it. Differentiate "
            "jaxoptim.scale_loss(loss, opt_state)."
        )
    elif old != new:
        notes.append(f"The loss scale was {old:g} and is now {new:g}.")
    return state


def _with_window_rescaled(old: Any, new: Any) -> Any:
    """`new`, with the gradients of an open window in the scale that its guard will undo."""
    before = [_scale(node.inner) for node in find_states(old, AccumulateState)]

    def rescale(node: AccumulateState) -> AccumulateState:
        if not before or (factor := _scale(node.inner) / before[0]) == 1:
            return node
        return node._replace(total=jax.tree.map(lambda total: total * factor, node.total))

    return map_states(rescale, new, AccumulateState)
