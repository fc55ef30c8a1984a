"""Cerebras' configs: the flat form of release 2.0, and the trainer form of release 2.10."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import optax
from pydantic import Field

from jaxoptim.core.errors import ConfigError, TreeError, listing
from jaxoptim.core.globs import escape, matching
from jaxoptim.core.names import Tree
from jaxoptim.dialects.cerebras import (
    forms,
    groups,
    names,
    quirks,
    schedulers,
    structure,
    surroundings,
)
from jaxoptim.dialects.cerebras.freezing import frozen_group
from jaxoptim.dialects.entry_points import Optimizer, shows_usage
from jaxoptim.dialects.facts import count_fact, shapes_of
from jaxoptim.dialects.files import load_config
from jaxoptim.dialects.messages import warn_differs, warn_unused
from jaxoptim.dialects.schema import Count, NonNegative, parse, unquoted
from jaxoptim.recipe.group import Group
from jaxoptim.recipe.recipe import Recipe
from jaxoptim.schedules import Schedule
from jaxoptim.schedules.functions import as_schedule
from jaxoptim.transforms.towers import Claim

__all__ = ["configure_lr_scheduler", "configure_optimizer", "configure_param_groups", "translate"]

KEYS = {
    *structure.INIT_KEYS,
    *(
        "trainer",
        "init",
        "fit",
        "validate",
        "validate_all",
        "runconfig",
        "train_input",
        "eval_input",
    ),
}
_SCHEDULER_USAGE = (
    "In jaxoptim a schedule is part of its optimizer, and there is no scheduler to step: "
    "configure_optimizer(params=groups, **section) applies learning_rate and adjust_learning_rate. "
    "For only the schedule, call configure_lr_scheduler(learning_rate)."
)
_LayerTypes = dict[str, str | Annotated[list[str], Field(min_length=1)]]


def detect(config: Mapping[str, Any]) -> bool:
    """Whether `config` is a Cerebras config or its optimizer section, in either form."""
    return structure.is_flat(config) or structure.is_trainer(config)


def translate(
    config: Mapping[str, Any],
    *,
    params: Tree = None,
    norms: Sequence[str] | None = None,
    layer_types: Mapping[str, str | Sequence[str]] | None = None,
    phase: int | None = None,
    total_steps: int | None = None,
    steps_per_epoch: int | None = None,
) -> Recipe:
    """Returns the recipe for a config in either form. Unused keys give an `UnusedKeyWarning`.

    Args:
        config: The whole config, or its optimizer section.
        params: The parameters, as a tree or an NNX model. If you pass them, norms are detected by
            shape instead of by name, `freeze` may contain any regular expression, and a tag that
            matches no parameter is an error.
        norms: The names of the norm modules. A parameter whose name contains one of them gets no
            weight decay.
        layer_types: Globs for the model's own layer types, for `adjust_learning_rate`.
        phase: The index of the trainer to read, from 0, if the config lists several.
        total_steps: The number of calls of `update` in the run. It overrides the config's length.
        steps_per_epoch: The number of calls of `update` in an epoch, for `num_epochs`.
    """
    types = parse(_LayerTypes, layer_types or {}, ("layer_types",))
    types = {name: [globs] if isinstance(globs, str) else globs for name, globs in types.items()}
    per_epoch = count_fact(steps_per_epoch, "steps_per_epoch")
    if structure.has_flat_form(config):
        setup = forms.read_flat(config, types, per_epoch)
    else:
        setup = forms.read_trainer(config, types, parse(Count | None, phase, ("phase",)), per_epoch)
    if total_steps is not None:
        setup.settings["total_steps"] = count_fact(total_steps, "total_steps")
    shapes = None if params is None else shapes_of(params)
    if norms is not None:
        norms = parse(list[str], [norms] if isinstance(norms, str) else norms, ("norms",))
    elif setup.norms is not None:
        norms = setup.norms
        setup.quirks += [quirks.RMS_NORM] if setup.optimizer.values.get("weight_decay") else []
    elif shapes is not None:
        norms = names.norms_among(shapes)
    for tag, globs in setup.tags.items():
        if shapes is not None and not matching(globs, shapes):
            raise TreeError(f"The tag {tag!r} matches no parameter. Correct {listing(globs)}.")
    scaled = [glob for name in setup.model.mup for glob in setup.scales[name][1]]
    if scaled and shapes is not None and not matching(scaled, shapes):
        consequence = (
            "no parameter has the names that Model Zoo's muP factors look for, so the learning "
            f"rates are wrong. Give globs for {listing(setup.model.mup)} in layer_types="
        )
        setup.quirks.append(warn_differs((*setup.model.at, "mup_base_*"), f"{consequence}{{...}}"))
    frozen = _frozen(setup.model, shapes)
    return _recipe(setup, groups.make_groups(setup, names.exempt_globs(norms), frozen))


def _frozen(model: surroundings.Model, shapes: Mapping[str, Any] | None) -> Group | None:
    return frozen_group(model.freeze, shapes, (*model.at, "freeze")) if model.freeze else None


def _recipe(setup: forms.Setup, made: Sequence[Group]) -> Recipe:
    scheduled = any(not scheduler.of_decay for scheduler in setup.schedulers)
    of_optimizer = quirks.of_optimizer(
        setup.optimizer.entry.name, setup.optimizer.values, scheduled
    )
    unique = list(dict.fromkeys(of_optimizer + setup.quirks))
    return Recipe(made, source="cerebras", quirks=unique, **setup.settings)


@shows_usage("Call configure_param_groups(model, optimizer_params).")
def configure_param_groups(
    model: Tree, optimizer_params: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Groups the parameters by weight decay and `adjust_learning_rate`, in Cerebras' order.

    Args:
        model: The parameters, as a tree or an NNX model.
        optimizer_params: A config in the flat form, or its optimizer section.

    Returns:
        The groups, for `configure_optimizer`. Each is a dict with the parameter names under
        "params" and a "weight_decay". If any learning rate is adjusted, each also has
        "adjust_learning_rate". Parameters that the config freezes come last, in a group with
        `"requires_grad": False`.
    """
    config, shapes = load_config(optimizer_params), shapes_of(model)
    if structure.is_trainer(config):
        raise ConfigError(
            "configure_param_groups takes the flat form. For a trainer's config, use "
            "jaxoptim.read_config(config, params=model)."
        )
    keys = structure.flat_keys(config)
    described = surroundings.read_model(config.get("model") if keys.at else None, ("model",), [])
    frozen = _frozen(described, shapes)
    frozen_names = set() if frozen is None else frozen.claim.among(shapes)
    decay = keys.take(
        "weight_decay" if "weight_decay" in keys else "weight_decay_rate", NonNegative
    )
    decays = groups.by_exemption(decay or 0.0, names.exempt_globs(names.norms_among(shapes)))
    scales = forms.read_scales(keys, {}, described.mup, flat=True)
    made = []
    for part, scale in itertools.product(decays, groups.by_scale(scales)):
        chosen = Claim(["*"], part.clauses + scale.clauses).among(shapes) - frozen_names
        group = {"params": [name for name in shapes if name in chosen], "weight_decay": part.value}
        if chosen or not scales:
            made.append(group | ({"adjust_learning_rate": scale.value} if scales else {}))
    return made + (
        [{"params": sorted(frozen_names), "requires_grad": False}] if frozen_names else []
    )


@shows_usage("Call configure_optimizer(optimizer_type, params, **section).")
def configure_optimizer(
    optimizer_type: str, params: Any = None, **kwargs: Any
) -> optax.GradientTransformationExtraArgs:
    """Builds the optimizer of a flat section, with its schedule, clipping and loss scaling.

        configure_optimizer(params=configure_param_groups(model, section), **section)

    Args:
        optimizer_type: The name of the optimizer, in any letter case.
        params: Groups like those that `configure_param_groups` returns. With any other value, all
            parameters are in one group, so biases and norms also get weight decay.
        **kwargs: The other keys of the section.
    """
    setup = forms.read_flat(load_config({"optimizer_type": optimizer_type, **kwargs}), {})
    grouped = isinstance(params, list) and all(
        isinstance(g, Mapping) and "params" in g for g in params
    )
    if not (grouped and params):
        params = [{"params": None}]
        if setup.scales:
            warn_unused(("adjust_learning_rate",))
    made = []
    for index, group in enumerate(params):
        values = {"lr": setup.schedulers[0]} if setup.schedulers else {}
        values = unquoted({k: v for k, v in group.items() if k != "params"}) | values
        if "weight_decay" not in setup.optimizer.entry.spelling:
            values.pop("weight_decay", None)
        listed = parse(list[str] | None, group["params"], ("params", index, "params"))
        clauses = [] if listed is None else [[escape(name) for name in listed]]
        if not values.pop("requires_grad", True):
            made.append(Group(f"group_{index}", None, params=clauses[0] if clauses else None))
            continue
        factor = values.pop("adjust_learning_rate", 1.0)
        made.append(groups.make_group(setup, f"group_{index}", clauses, values, factor))
    return Optimizer(*_recipe(setup, made).build())


@shows_usage(_SCHEDULER_USAGE)
def configure_lr_scheduler(learning_rate: Any) -> Schedule:
    """Builds the schedule for a flat section's `learning_rate`.

    The value is a number, a scheduler or a list of schedulers. You rarely need this function: a
    schedule is part of its optimizer, so `configure_optimizer` builds it itself.
    """
    if learning_rate is None:
        raise ConfigError("learning_rate is missing. Give a number, a scheduler or a list of them.")
    [rate], at = load_config({"learning_rate": learning_rate}).values(), ("learning_rate",)
    if isinstance(rate, Mapping | list):
        return schedulers.read_flat(rate, at, []).schedule
    return as_schedule(parse(NonNegative, rate, at))
