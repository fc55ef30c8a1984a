"""Translates a recap config into a recipe."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jaxoptim.core.errors import ConfigError, suggestion
from jaxoptim.core.globs import escape
from jaxoptim.dialects.facts import count_fact, globs_fact
from jaxoptim.dialects.globs import excluding
from jaxoptim.dialects.messages import KeyPath, error_at, spell, warn_differs, warn_unused
from jaxoptim.dialects.recap import quirks as quirk
from jaxoptim.dialects.recap.config import (
    File,
    GenericOptimizer,
    LargeEmbeddings,
    LearningRate,
    Model,
    RecapOptimizer,
    TableOptimizer,
)
from jaxoptim.dialects.recap.tables import SHARED_GROUP, group_for, table_groups
from jaxoptim.dialects.recap.twhin import is_twhin, twhin_recipe
from jaxoptim.dialects.schema import parse
from jaxoptim.recipe.group import Group
from jaxoptim.recipe.recipe import Recipe
from jaxoptim.transforms.accumulation import Accumulation

_FILE_KEYS = {"optimizer", "training", "runtime", "train_data", "validation_data", "which_metrics"}
KEYS = {*_FILE_KEYS, "model", *RecapOptimizer.model_fields, *GenericOptimizer.model_fields}
_TRAINING_KEYS = {
    *("num_train_steps", "gradient_accumulation", "num_epochs", "save_dir", "num_eval_steps"),
    *("initial_checkpoint_dir", "checkpoint_every_n", "checkpoint_max_to_keep"),
    *("train_log_every_n", "eval_log_every_n", "eval_timeout_in_s"),
}
_BACKBONE, _EMBEDDINGS = "backbone", SHARED_GROUP
_GENERIC_KEYS = {
    "adam": {"lr", "betas", "eps"},
    "sgd": {"lr", "momentum"},
    "adagrad": {"lr", "eps"},
}
_ADAM_KEYS = {"beta_1", "beta_2", "epsilon"}
_TABLES_AT = ("model", "large_embeddings", "optimizer")


def detect(config: Mapping[str, Any]) -> bool:
    """Whether `config` is a recap config, TwHIN's or the generic one, or a section of them."""
    if is_twhin(config.get("model", config)):
        return True
    section = config.get("optimizer", config)
    if not isinstance(section, Mapping):
        return False
    if _is_recap(section):
        return True
    chosen = {key: value for key, value in section.items() if value is not None}
    if isinstance(rate := chosen.get("learning_rate"), Mapping):
        algorithms = _keys(chosen) & set(GenericOptimizer.choices)
        return bool(algorithms and _keys(rate) & set(LearningRate.choices))
    if len(chosen) != 1 or {"schedulers", "precision"} & config.keys():
        return False
    # Custom configs also have `{optimizer: {adam: ...}}`, next to other keys.
    if section is not config and not _has_only_own_keys(config):
        return False
    # Cerebras also has `{adam: {lr: ...}}`, but usually with more keys or the sections above.
    [(name, arguments)] = chosen.items()
    known = _GENERIC_KEYS.get(str(name).lower() if "training" in config else name, set())
    return isinstance(arguments, Mapping) and {"lr"} <= arguments.keys() <= known


def translate(
    config: Mapping[str, Any],
    *,
    emb_optimizer_config: Mapping[str, Any] | None = None,
    gradient_accumulation: int | None = None,
    towers: Mapping[str, str | Sequence[str]] | None = None,
    embeddings: str | Sequence[str] | None = None,
    total_steps: int | None = None,
) -> Recipe:
    """Returns the recipe for a whole config, or for its `optimizer` section.

    Args:
        config: The config.
        emb_optimizer_config: Overrides `model.large_embeddings.optimizer`.
        gradient_accumulation: Overrides `training.gradient_accumulation`.
        towers: Maps names of tasks, or of tables that have their own optimizer, to globs. Pass it
            if the names of their parameters do not contain the task's or the table's name.
        embeddings: Globs for the other large tables, if their names do not contain
            `embedding_bags`.
        total_steps: Overrides `training.num_train_steps`.
    """
    twhin = is_twhin(config.get("model", config))
    whole = ("model" if twhin else "optimizer") in config
    file = config if whole else {}
    sections = parse(File, file)
    # `train` is a valid section, so it must not count as a misspelling of `training`.
    sections.refuse_misspellings((), likeness=0.85, but=("model", "" if twhin else "optimizer"))
    training = sections.training
    training.refuse_misspellings(("training",))
    if sections.runtime.enable_amp:  # No entry point of the repository passes it to the loop.
        warn_unused(("runtime", "enable_amp"))
    towers = parse(dict[str, Any], towers or {}, ("towers",))
    if twhin:
        if emb_optimizer_config is not None or embeddings is not None:
            raise ConfigError(
                "Each of TwHIN's tables has its own optimizer, so emb_optimizer_config and "
                "embeddings do not apply. Give a table's globs with towers={table: globs}."
            )
        recipe = twhin_recipe(config.get("model", config), ("model",) if whole else (), towers)
    else:
        at: KeyPath = ("optimizer",) if whole else ()
        section = parse(dict[str, Any], config["optimizer"] if whole else config, at)
        model = parse(Model, file.get("model") or {}, ("model",))
        model.refuse_misspellings(("model",))
        tables = _tables(model.large_embeddings, emb_optimizer_config, embeddings, towers)
        if _is_recap(section) or not _is_generic(section):
            recipe = _recap(parse(RecapOptimizer, section, at), at, towers, tables)
        else:
            recipe = _generic(parse(GenericOptimizer, section, at), at, tables)
    known = [group.name.removeprefix("task ") for group in recipe.groups if group.params]
    for name in towers.keys() - known:
        complaint = f"is not a task or table of the config. {suggestion(name, known)}"
        raise error_at(("towers", name), complaint)

    every = count_fact(gradient_accumulation, "gradient_accumulation")
    every = every or training.gradient_accumulation
    accumulation, quirks = None, [*recipe.quirks]
    if twhin and (every or 1) > 1:
        consequence = "the tables wait for the whole window, but TwHIN steps them at every batch"
        quirks.append(warn_differs(("training", "gradient_accumulation"), consequence))
    if every is not None and every > 1:
        accumulation = Accumulation(every, "mean", schedule_clock="call")
        quirks.append(quirk.PER_MICRO_BATCH)
    if every not in (None, 2):
        quirks.append(quirk.ALL_MICRO_BATCHES)
    return dataclasses.replace(
        recipe,
        accumulation=accumulation,
        source="recap",
        total_steps=count_fact(total_steps, "total_steps") or training.num_train_steps,
        quirks=list(dict.fromkeys(quirks)),
    )


def _has_only_own_keys(config: Mapping[str, Any]) -> bool:
    has_own_model = config.get("training") or "large_embeddings" in _keys(config.get("model"))
    own = _FILE_KEYS | ({"model"} if has_own_model else set())
    return config.keys() <= own and _keys(config.get("training")) <= _TRAINING_KEYS


def _keys(section: Any) -> set[str]:
    return {str(key).lower() for key in section} if isinstance(section, Mapping) else set()


def _adam(section: Mapping[str, Any]) -> Any:
    return next((value for key, value in section.items() if str(key).lower() == "adam"), None)


def _is_recap(section: Mapping[str, Any]) -> bool:
    keys = _keys(section)
    if keys & set(RecapOptimizer.choices) or _keys(_adam(section)) & _ADAM_KEYS:
        return True
    return "adam" in keys and any("task" in key for key in keys)  # A misspelled rate.


def _is_generic(section: Mapping[str, Any]) -> bool:
    return bool(_keys(section) & {"learning_rate", "sgd", "adagrad"} or _adam(section))


@dataclasses.dataclass(frozen=True)
class _Tables:
    """The large embedding tables.

    Attributes:
        globs: The globs that match their parameters.
        shared: The group of the tables without their own optimizer, if the config gives it a rate.
        own: A group for each of the other tables.
        quirks: The quirks that affect their optimizers.
    """

    globs: tuple[str, ...]
    shared: Group | None
    own: list[Group]
    quirks: list[str]

    @property
    def own_globs(self) -> tuple[str, ...]:
        globs = (glob for group in self.own for glob in (group.params or (), *group.within)[-1])
        return tuple(glob for glob in globs if not glob.startswith("!"))

    def groups(self, taken: tuple[str, ...]) -> list[Group]:
        """The groups, without the parameters that match `taken`."""
        shared = [] if self.shared is None else [_without(self.shared, self.own_globs)]
        return [_without(group, taken) for group in (*self.own, *shared)]


def _without(group: Group, globs: tuple[str, ...]) -> Group:
    return dataclasses.replace(group, within=[*group.within, excluding(globs)]) if globs else group


def _tables(
    section: LargeEmbeddings | None, given: Any, embeddings: Any, towers: Mapping[str, Any]
) -> _Tables:
    section, quirks = section or LargeEmbeddings(), list[str]()
    section.refuse_misspellings(_TABLES_AT[:-1])
    at = _TABLES_AT if given is None else ("emb_optimizer_config",)
    optimizer = section.optimizer if given is None else parse(TableOptimizer, given, at)
    names = [escape(table.name) for table in section.tables]
    flax = (f"{parent}{name}.embedding" for name in names for parent in ("", "*."))
    optional = embeddings is None
    globs = ("*embedding_bags*", *flax) if optional else globs_fact(embeddings, "embeddings")
    shared = None
    if optimizer is not None and optimizer.has_rate:
        shared = group_for(_EMBEDDINGS, optimizer, at, quirks, params=globs, optional=optional)
    return _Tables(globs, shared, table_groups(section, _TABLES_AT[:-1], towers, quirks), quirks)


def _recap(
    config: RecapOptimizer, at: KeyPath, towers: Mapping[str, Any], tables: _Tables
) -> Recipe:
    def adam(name: str, rate: LearningRate, at: KeyPath, params: Any = None, **more: Any) -> Group:
        betas = (config.adam.beta_1, config.adam.beta_2)
        arguments = {"lr": rate.argument(at), "betas": betas, "eps": config.adam.epsilon}
        return Group(name, "Adam", arguments, params, initial_step=1, **more)

    at = (*at, config.chosen)
    rates = config.multi_task_learning_rates
    if rates is None:
        assert config.single_task_learning_rate is not None
        group = adam("single_task", config.single_task_learning_rate, at)
        quirks = [quirk.AHEAD, quirk.SINGLE_TASK, *tables.quirks]
        return Recipe([group, *tables.groups(())], quirks=quirks)

    tasks = _task_globs(rates.tower_learning_rates, towers)
    groups = [
        adam(_tower_name(task), rate, (*at, "tower_learning_rates", task), tasks[task])
        for task, rate in rates.tower_learning_rates.items()
    ]
    taken = tuple(glob for globs in tasks.values() for glob in globs)
    backbone_at, missing = (*at, "backbone_learning_rate"), []
    if rates.backbone_learning_rate is None:
        missing.append(f"{spell(backbone_at)} for those in no task")
    else:
        # Tables without a rate must stay unassigned, to raise an error. So exclude them here.
        params = None if tables.shared else excluding((*taken, *tables.globs, *tables.own_globs))
        groups.append(
            adam(_BACKBONE, rates.backbone_learning_rate, backbone_at, params, optional=True)
        )
    if tables.shared is None:
        missing.append(f"{spell(_TABLES_AT)}.learning_rate for embedding tables")
    groups += tables.groups(taken)
    if not groups:
        raise error_at(at, "has no rate. Add a task or a backbone_learning_rate")
    return Recipe(
        groups,
        unclaimed=f"Their group has no learning rate. Set {', or '.join(missing)}."
        if missing
        else None,
        quirks=[
            quirk.AHEAD,
            *([quirk.BY_NAME] if tasks.keys() & {_BACKBONE, _EMBEDDINGS} else []),
            *tables.quirks,
        ],
    )


def _task_globs(tasks: Mapping[str, Any], towers: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    globs: dict[str, tuple[str, ...]] = {
        task: (f"*.{escape(task.replace('.', '__'))}.*",) for task in tasks
    }
    return globs | {t: globs_fact(towers[t], f"towers.{t}") for t in tasks if t in towers}


def _tower_name(task: str) -> str:
    return f"task {task}" if task in (_BACKBONE, _EMBEDDINGS) else task


def _generic(config: GenericOptimizer, at: KeyPath, tables: _Tables) -> Recipe:
    quirks = [quirk.GENERIC, *tables.quirks]
    return Recipe([group_for("all", config, at, quirks), *tables.groups(())], quirks=quirks)
