"""Translates an Emmental config into a recipe."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxoptim.core.names import Tree
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.dialects.emmental import quirks as quirk
from jaxoptim.dialects.emmental.config import OPTIMIZER_NAMES, WITHOUT_DECAY
from jaxoptim.dialects.emmental.groups import UserGroup, user_groups
from jaxoptim.dialects.emmental.loop import loop_of, loop_quirks
from jaxoptim.dialects.emmental.rates import plateau, rate_quirks, rates, scheduler_at
from jaxoptim.dialects.emmental.settings import Settings, read_settings
from jaxoptim.dialects.keywords import read_keywords, refuse_set_elsewhere, with_momentum
from jaxoptim.dialects.messages import error_at, located
from jaxoptim.recipe.group import Group
from jaxoptim.recipe.recipe import Recipe
from jaxoptim.transforms.accumulation import Accumulation
from jaxoptim.transforms.loss_scale import LossScale

_APEX_SCALE = LossScale(2.0**16, growth_interval=2000, max_scale=2.0**24)


def translate(
    config: Mapping[str, Any],
    *,
    steps_per_epoch: int | None = None,
    total_steps: int | None = None,
    params: Tree = None,
) -> Recipe:
    """Returns the recipe for an Emmental or Bootleg config.

    Args:
        config: A whole config, its `learner_config`, its `optimizer_config`, or Emmental's flags in
            one flat mapping. Missing keys get Emmental's defaults.
        steps_per_epoch: The number of batches in an epoch.
        total_steps: The number of batches in the run, if the config does not determine it.
        params: The parameters, if `optimizer_config.parameters` is a function of them.
    """
    return recipe_of(read_settings(config, steps_per_epoch, total_steps), params)


def recipe_of(settings: Settings, params: Tree) -> Recipe:
    """The recipe for a config that names its optimizer."""
    if not isinstance(settings.optimizer.optimizer, str):
        raise error_at(
            (*settings.optimizer_at, "optimizer"),
            "is code, which a recipe cannot hold. Use jaxoptim.dialects.emmental.build_optimizer",
        )
    listed = user_groups(settings, params)
    groups = [_group(settings, group, index, len(listed)) for index, group in enumerate(listed)]
    return assemble(settings, groups)


def assemble(settings: Settings, groups: Sequence[Group]) -> Recipe:
    """The recipe that trains `groups` as the config says, and freezes all other parameters."""
    config, learner = settings.optimizer, settings.learner
    quirks = [*_quirks(settings), *rate_quirks(settings, len(groups)), *loop_quirks(settings)]
    if all(group.params is not None for group in groups):
        groups = [*groups, Group("unlisted", None)]
        quirks += [quirk.NO_GROUP] if config.grad_clip else []
    accumulation = None
    if (every := config.gradient_accumulation_steps) > 1:
        length = settings.length((*settings.optimizer_at, "gradient_accumulation_steps"))
        accumulation = Accumulation(every, "sum", length, schedule_clock="call")
    mixed, metric = learner.fp16 and learner.fp16_opt_level in ("O1", "O2"), plateau(settings)
    with located(*settings.optimizer_at, "parameters"):
        return Recipe(
            groups,
            max_norm=config.grad_clip or None,
            loss_scale=_APEX_SCALE if mixed else None,
            master_weights=mixed,
            accumulation=accumulation,
            plateau=metric,
            reset_on_rate_change=settings.scheduler.reset_state,
            source="emmental",
            total_steps=settings.total_steps,
            epochs=None if settings.learner.n_steps else settings.learner.n_epochs,
            quirks=quirks,
            loop=loop_of(settings),
        )


def _group(settings: Settings, group: UserGroup, index: int, n_groups: int) -> Group:
    config = settings.optimizer
    name, section = config.optimizer, f"{config.optimizer}_config"
    entry = OPTIMIZERS.find(OPTIMIZER_NAMES[name], "emmental" if name == "bert_adam" else "torch")
    arguments = read_keywords(entry, getattr(config, section), (*settings.optimizer_at, section))
    refuse_set_elsewhere(
        arguments, {"lr": "lr", "weight_decay": "l2"}, (*settings.optimizer_at, section)
    )
    if name == "bert_adam":
        arguments.setdefault("eps", 1e-8)
    if name not in WITHOUT_DECAY:
        arguments["weight_decay"] = config.l2
    arguments = read_keywords(entry, {**arguments, **group.options}, group.at)

    lr, momentum = rates(settings, config.lr if group.lr is None else group.lr, index, n_groups)
    if momentum is not None:
        arguments = with_momentum(entry, arguments, momentum, scheduler_at(settings))
    arguments = {"lr": lr, **arguments}
    return Group(
        group.name, entry.name, arguments, group.params, entry.source, optional=group.optional
    )


def _quirks(settings: Settings) -> Iterator[str]:
    config = settings.optimizer
    if config.l2 and config.optimizer in WITHOUT_DECAY:
        yield quirk.NO_L2
    if config.optimizer == "lbfgs":
        yield quirk.CLOSURE
    if config.gradient_accumulation_steps > 1:
        yield quirk.SUMMED
