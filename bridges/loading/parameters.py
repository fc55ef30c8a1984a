"""Settles a checkpoint's model, the parameters of each saved group, and which are frozen."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import nn

from bridges.loading.checkpoint import Checkpoint
from bridges.loading.flat_groups import flat_members
from bridges.loading.keys import bare
from bridges.loading.modules import (
    filled_copy,
    parameters_of,
    skeleton,
    with_live_names,
    with_saved_ties,
)
from bridges.loading.names import HOW_TO_NAME, Grouped, Naming, flattened
from bridges.loading.options import Options
from bridges.loading.saved_optimizers import SavedOptimizer
from bridges.loading.trainer_models import exemption_rules, model_from_config
from bridges.readers.distributed import FORMAT as DISTRIBUTED
from jaxoptim.core.errors import MigrationError, listing, suggestion
from jaxoptim.core.globs import matching


@dataclasses.dataclass(frozen=True)
class Model:
    """A module that holds the checkpoint's weights.

    Attributes:
        module: The module.
        params: Its parameters under all their names.
        order: Each parameter's first name.
        ordered: Whether that is the order of the model that was trained.
        origin: Where the module's structure is from, if not from the weights' names alone.
        homes: The state dict that each weight stood in, if the module does not give their order.
        choices: The keys that `weights=` may name.
    """

    module: nn.Module
    params: dict[str, nn.Parameter]
    order: list[str]
    ordered: bool
    origin: str | None = None
    homes: Mapping[str, Hashable] = dataclasses.field(default_factory=dict)
    choices: Sequence[str] = ()


def settle_model(checkpoint: Checkpoint, model: nn.Module | None, notes: list[str]) -> Model:
    """The user's model, or that of a Trainer's config, or else a skeleton."""
    weights = checkpoint.weights
    if model is not None:
        return _filled(model, weights, "model=", notes)
    if not weights:
        raise MigrationError(
            "It holds no weights. Pass the model's file too, as [model_file, optimizer_file], or "
            "the trained module as model=."
        )
    if checkpoint.trainer and (built := model_from_config(checkpoint.trainer.folder, notes)):
        try:
            return _filled(built, weights, "config.json", notes)
        except MigrationError as error:
            notes.append(f"The model of config.json does not fit the weights. {error}")
    if DISTRIBUTED in checkpoint.format:
        listed = {bare(n) for o in checkpoint.optimizers for group in o.names or () for n in group}
        tied = with_saved_ties(weights, listed)
        if copies := [name for name in weights if tied[name] is not weights[name]]:
            notes.append(
                f"This format loses ties. {listing(copies)} were inferred to be tied, as they "
                "equal other weights to the bit. model= settles it."
            )
        weights = tied
    module, order = skeleton(weights)
    params = dict(module.named_parameters(remove_duplicate=False))
    return Model(
        module, params, order, checkpoint.ordered, None, checkpoint.homes, checkpoint.choices
    )


def _filled(
    model: nn.Module, weights: dict[str, torch.Tensor], origin: str, notes: list[str]
) -> Model:
    module = filled_copy(model, with_live_names(model, weights), notes)
    params = parameters_of(module)
    first = {id(param): name for name, param in reversed(params.items())}
    order = [name for name, param in params.items() if first[id(param)] == name]
    return Model(module, params, order, True, origin)


def settle_names(
    saved: Sequence[SavedOptimizer], model: Model, options: Options, trainer: bool, notes: list[str]
) -> Grouped:
    """The names in each group of each optimizer."""
    if flat := [each.flat for each in saved if each.flat is not None]:
        if len(flat) < len(saved):
            raise MigrationError(
                "It mixes FP16_Optimizer with others. Save them in separate files."
            )
        masters = [master for each in flat for master in each["fp32_groups_flat"]]
        params = {name: model.params[name] for name in model.order}
        return flat_members(masters, params, options.names, notes)
    states = [group for each in saved for group in each.states]
    how = HOW_TO_NAME
    if len(model.choices) > 1:
        keys = listing(model.choices)
        how = f"It has tensors under {keys}, and weights= picks the trained ones. Else: {how}"
    naming = Naming(states, model.params, model.order, model.ordered, homes=model.homes, how=how)
    if (stored := _stored(saved, naming, options, notes)) is not None:
        return stored
    if options.names is not None:
        return naming.given(options.names, notes)
    if (live := _of_live_optimizers(options, len(saved))) is not None:
        found = naming.given(live, [])
        notes.append("The parameters' names are from optimizer= on model=.")
        return found
    trainable = [name for name in model.order if model.params[name].requires_grad]
    if len(trainable) == sum(map(len, states)):
        naming = dataclasses.replace(naming, order=trainable)
    origin = model.origin or "the weights"
    for exempt in exemption_rules(model.module) if trainer else ():
        if (by_rule := naming.by_rule(exempt)) is not None:
            notes.append(
                f"The parameters' names were inferred from {origin} and the Trainer's rule for "
                "weight decay."
            )
            return by_rule
    return naming.inferred(notes, origin=origin)


def _stored(
    saved: Sequence[SavedOptimizer], naming: Naming, options: Options, notes: list[str]
) -> Grouped | None:
    if any(each.names is None for each in saved):
        return None
    found: Grouped = []
    for each in saved:
        names = dataclasses.replace(naming, states=each.states).stored(each.names or [])
        if names is None:
            lacking = [
                n for group in each.names or () for n in group if bare(n) not in naming.params
            ]
            if options.names is None:
                raise MigrationError(
                    f"The optimizer names {listing(lacking)}, which the weights lack. Pass names=, "
                    "with the weights' names in the optimizer's order."
                )
            return None
        found += names
    if options.names is not None:
        given = naming.given(options.names, [])
        for ours, theirs in zip(flattened(found), flattened(given), strict=True):
            if naming.params[ours] is not naming.params[theirs]:
                raise MigrationError(
                    f"names= has {theirs!r} where {ours!r} is stored. Leave it out."
                )
    notes.append("The parameters' names were stored in the checkpoint.")
    return found


def _of_live_optimizers(options: Options, count: int) -> list[str] | None:
    optimizers = options.each("optimizer", count)
    if options.model is None or not all(isinstance(o, torch.optim.Optimizer) for o in optimizers):
        return None
    names = {id(param): name for name, param in parameters_of(options.model).items()}
    params = [p for each in optimizers for group in each.param_groups for p in group["params"]]
    if any(id(param) not in names for param in params):
        raise MigrationError("optimizer= holds tensors that model= lacks. Build it on that model.")
    return [names[id(param)] for param in params]


def note_lost_ties(model: Model, names: Grouped, notes: list[str]) -> None:
    """Points out untrained copies of trained matrices, as `{k: v.cpu()}` makes of a tied one."""
    trained = {id(model.params[name]) for name in flattened(names)}
    weights = {name: model.params[name] for name in model.order}
    if model.origin is not None or len(trained) == len(weights):
        return
    tied = with_saved_ties(weights, {name for name in weights if id(weights[name]) in trained})
    if copies := [n for n in weights if tied[n] is not weights[n] and id(tied[n]) in trained]:
        notes.append(
            f"{listing(copies)} equal trained weights to the bit, but were saved as copies and "
            "will not follow them. If they are tied, pass model=."
        )


def freeze(
    saved: Sequence[SavedOptimizer], model: Model, options: Options, notes: list[str]
) -> None:
    """Clears `requires_grad`, which no file holds, of what the named optimizers did not train."""
    if options.frozen is not None:
        globs = [options.frozen] if isinstance(options.frozen, str) else list(options.frozen)
        for glob in globs:
            if not matching([glob.removeprefix("!")], model.params):
                near = suggestion(glob, model.params)
                raise MigrationError(f"frozen= has {glob!r}, which matches no parameter. {near}")
        for name in matching(globs, model.params):
            model.params[name].requires_grad_(False)
        return
    if options.model is not None:
        return
    idle = []
    for each in saved:
        # L-BFGS keeps all state with its first parameter, and FP16_Optimizer with its masters.
        tells = each.flat is None and "history_size" not in each.groups[0]
        begun = tells and any(map(_has_begun, each.all_states))
        for settings, names, states in zip(each.groups, each.names or (), each.states, strict=True):
            if begun and keeps_state(settings):
                idle += [n for n, state in zip(names, states, strict=True) if not _has_begun(state)]
    for name in idle:
        model.params[name].requires_grad_(False)
    if idle:
        notes.append(
            f"{listing(idle)} never had a gradient, and were inferred to be frozen. If they are to "
            "train later, pass frozen=[] or model=."
        )
    if not all(keeps_state(settings) for each in saved for settings in each.groups):
        notes.append("Plain SGD does not show which parameters are frozen. frozen= names them.")


def keeps_state(settings: dict[str, object]) -> bool:
    """Whether a group with these settings has any slots."""
    return "dampening" not in settings or bool(settings["momentum"])


def _has_begun(state: dict[str, object]) -> bool:
    return any(value is not None for value in state.values()) and bool(state.get("step", 1))
