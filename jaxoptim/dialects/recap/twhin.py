"""TwHIN's config, which has an optimizer for each table and one for the translations."""

from collections.abc import Mapping
from typing import Any, TypeVar

from jaxoptim.dialects.messages import KeyPath, error_at, spell, warn
from jaxoptim.dialects.recap import quirks as quirk
from jaxoptim.dialects.recap.config import GenericOptimizer, TwhinModel
from jaxoptim.dialects.recap.tables import group_for, table_groups
from jaxoptim.dialects.schema import parse
from jaxoptim.recipe.recipe import Recipe

_Optimizer = TypeVar("_Optimizer", bound=GenericOptimizer)


def is_twhin(model: Any) -> bool:
    """Whether `model` is the model section of a TwHIN config."""
    return isinstance(model, Mapping) and "translation_optimizer" in model


def twhin_recipe(model: Any, at: KeyPath, towers: Mapping[str, Any]) -> Recipe:
    """A group for each table, and `translation` for all other parameters."""
    config, quirks = parse(TwhinModel, model, at), list[str]()
    config.refuse_misspellings(at)
    tables = []
    for index, table in enumerate(config.embeddings.tables):
        optimizer_at = (*at, "embeddings", "tables", index, "optimizer")
        if table.optimizer is None:
            raise error_at(optimizer_at, "is missing. Add it")
        optimizer = _unscheduled(table.optimizer, optimizer_at, quirks)
        tables.append(table.model_copy(update={"optimizer": optimizer}))
    embeddings = config.embeddings.model_copy(update={"tables": tables})
    groups = table_groups(embeddings, (*at, "embeddings"), towers, quirks)

    at = (*at, "translation_optimizer")
    translation = _unscheduled(config.translation_optimizer, at, quirks)
    # The loop's first step has zero gradients. It changes no weight, but Adam counts it.
    ahead = 1 if translation.chosen == "adam" else 0
    groups.append(group_for("translation", translation, at, quirks, initial_step=ahead))
    return Recipe(groups, quirks=quirks)


def _unscheduled(config: _Optimizer, at: KeyPath, quirks: list[str]) -> _Optimizer:
    lr = getattr(getattr(config, config.chosen or "sgd"), "lr", None)
    if lr is None or config.learning_rate is None:
        return config
    if config.learning_rate.constant != lr:
        quirks.append(quirk.NO_SCHEDULER)
        warn(
            f"{spell((*at, 'learning_rate'))} is not used, because TwHIN builds no scheduler: "
            f"the rate stays {lr:g}. To use it, remove {config.chosen}.lr."
        )
    return config.model_copy(update={"learning_rate": None})
