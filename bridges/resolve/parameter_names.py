"""Determines which parameters each saved group holds, and which of those are frozen."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from bridges import sources
from bridges.description.names import bare
from bridges.description.notes import Level, Note, Question
from bridges.description.runs import SavedOptimizer, SavedWeights, Settings, Slots
from bridges.description.tensors import plain
from bridges.description.weights import Weight
from bridges.resolve.groups import ResolvedOptimizer
from bridges.resolve.layer_decay import by_layer
from bridges.resolve.model import Model
from bridges.resolve.naming import Grouped, Naming, flattened
from bridges.resolve.options import Options
from bridges.sources.slot_forms import largest_shape
from bridges.sources.torch_optimizer import TorchOptimizer
from jaxoptim.core.errors import MigrationError, listing, suggestion
from jaxoptim.core.globs import matching


def with_names(
    saved: Sequence[SavedOptimizer],
    kinds: Sequence[TorchOptimizer | None],
    model: Model,
    stored: SavedWeights,
    options: Options,
    notes: list[Note],
) -> list[SavedOptimizer]:
    """Returns a checkpoint's optimizers with the names of the parameters in each group."""
    known = {weight.shape for weight in model.params.values()}
    shapes = [
        [
            [kind.shape_among(state, known) if kind else largest_shape(state) for state in group]
            for group in each.states
        ]
        for each, kind in zip(saved, kinds, strict=True)
    ]
    is_ordered = stored.ordered or model.origin is not None
    naming = Naming(
        [group for each in shapes for group in each], model.params, model.order, is_ordered
    )
    if any(each.split for each in saved):
        return _split(saved, naming, options, notes)
    if model.origin is None:
        naming = dataclasses.replace(naming, homes=stored.homes, choices=stored.choices)
    groups = iter(
        _stored(saved, shapes, naming, options, notes)
        or _given(naming, options, len(saved), notes)
        or _inferred(naming, [g for each in saved for g in each.groups], model, stored, notes)
    )
    return [_renamed(each, [next(groups) for _ in each.groups]) for each in saved]


def _renamed(saved: SavedOptimizer, names: Grouped) -> SavedOptimizer:
    new = dict(zip(flattened(saved.names or []), flattened(names), strict=False))
    masters = {new.get(name, name): master for name, master in saved.masters.items()}
    return dataclasses.replace(saved, names=names, masters=masters)


def _split(
    saved: Sequence[SavedOptimizer], naming: Naming, options: Options, notes: list[Note]
) -> list[SavedOptimizer]:
    names = None if options.names is None else flattened(options.names)
    given = None if names is None else (naming.params[naming.known(name)] for name in names)
    free, found = {name: naming.params[name] for name in naming.order}, []
    for each in saved:
        if each.split is None:
            raise MigrationError("It mixes flat optimizers with others. Save them in two files.")
        found.append(each.split(free, given, notes))
        free = {name: weight for name, weight in free.items() if name not in found[-1].masters}
    if rest := [weight.name for weight in given or ()]:
        raise Question(f"The optimizer has no state for {listing(rest)}.", "Check {names}.")
    return found


def _stored(
    saved: Sequence[SavedOptimizer],
    shapes: Any,
    naming: Naming,
    options: Options,
    notes: list[Note],
) -> Grouped | None:
    if any(each.names is None for each in saved):
        return None
    found: Grouped = []
    for each, own in zip(saved, shapes, strict=True):
        if (names := dataclasses.replace(naming, shapes=own).stored(each.names or [])) is None:
            if options.names is not None:
                return None
            lacking = [name for name in flattened(each.names) if bare(name) not in naming.params]
            raise Question(
                f"The optimizer names {listing(lacking)}, which are not among the weights.",
                "Pass {names}, with the weights' names in the optimizer's order.",
            )
        found += names
    if options.names is not None:
        for ours, theirs in zip(
            flattened(found), flattened(naming.given(options.names, [])), strict=True
        ):
            if naming.params[ours] is not naming.params[theirs]:
                text = f"{theirs!r} was given where {ours!r} is stored."
                raise Question(text, "Leave {names} out.")
    notes.append(Note("The parameters' names were stored in the checkpoint."))
    return found


def _given(naming: Naming, options: Options, count: int, notes: list[Note]) -> Grouped | None:
    if options.names is not None:
        return naming.given(options.names, notes)
    optimizers = options.each("optimizer", count)
    if options.model is None or not all(hasattr(each, "param_groups") for each in optimizers):
        return None
    names = {id(weight.live): weight.name for weight in naming.params.values()}
    groups = [group for each in optimizers for group in sources.unwrap(each).groups]
    params = [param for group in groups for param in group["params"]]
    if any(id(param) not in names for param in params):
        raise Question(
            "", "{optimizer} holds tensors that are not in {model}. Build it on that model."
        )
    notes.append(Note("The parameters' names are from the optimizer and the model given."))
    return naming.given([names[id(param)] for param in params], [])


def _inferred(
    naming: Naming,
    groups: Sequence[Settings],
    model: Model,
    stored: SavedWeights,
    notes: list[Note],
) -> Grouped:
    trainable = [name for name in model.order if not model.params[name].is_frozen]
    if len(trainable) == sum(map(len, naming.shapes)):
        naming = dataclasses.replace(naming, order=trainable)
    origin = model.origin or "the weights"
    for exempt in stored.decay_rules(model.weights):
        if (by_rule := naming.by_rule(exempt)) is not None:
            text = f"The parameters' names were inferred from {origin} and the loop's decay rule."
            notes.append(Note(text))
            return by_rule
    return by_layer(naming, groups, notes) or naming.inferred(notes, origin=origin)


def frozen_in_file(
    optimizers: Sequence[ResolvedOptimizer], model: Model, options: Options, notes: list[Note]
) -> set[Weight]:
    """Returns the parameters that are in an optimizer but frozen. No file records this."""
    if options.frozen is not None:
        globs = [options.frozen] if isinstance(options.frozen, str) else list(options.frozen)
        for glob in globs:
            if not matching([glob.removeprefix("!")], model.params):
                text = f"{glob!r} matches no parameter. {suggestion(glob, model.params)}"
                raise Question(text, "Check {frozen}.")
        return {model.params[name] for name in matching(globs, model.params)}
    if options.model is not None:
        return set()
    idle = []
    for each in optimizers:
        for group, states in each.groups:
            if not each.kind.keeps_state(group):
                text = f"The state of {each.kind} does not show which parameters are frozen."
                notes.append(Note(text, "If some are, pass {frozen}.", Level.ASSUMPTION))
            elif any(map(has_begun, each.saved.all_states)):
                idle += [weight.name for weight, state in states.items() if not has_begun(state)]
    if idle:
        text = f"{listing(idle)} never had a gradient, and were inferred to be frozen."
        remedy = "If they should train later, pass {frozen} or {model}."
        notes.append(Note(text, remedy, Level.ASSUMPTION, frozen=[]))
    return {model.params[name] for name in idle}


def has_begun(state: Slots) -> bool:
    """Whether a parameter's state shows that it has had an update."""
    return any(value is not None for value in state.values()) and bool(plain(state.get("step", 1)))
