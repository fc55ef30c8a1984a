"""From a recap config to a recipe."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jaxoptim.core.errors import suggestion
from jaxoptim.core.globs import escape
from jaxoptim.dialects.recap.config import (
    EmbeddingOptimizer,
    File,
    GenericOptimizer,
    LargeEmbeddings,
    LearningRate,
    Model,
    RecapOptimizer,
)
from jaxoptim.dialects.schema import KeyPath, error_at, parse, spell
from jaxoptim.dialects.sections import count_fact, excluding, globs_fact
from jaxoptim.recipe.group import Group
from jaxoptim.recipe.recipe import Recipe
from jaxoptim.transforms.accumulation import Accumulation

_BACKBONE, _EMBEDDINGS = "backbone", "dense_ebc"
_GENERIC_KEYS = {
    "adam": {"lr", "betas", "eps"},
    "sgd": {"lr", "momentum"},
    "adagrad": {"lr", "eps"},
}
_ADAM_KEYS = {"beta_1", "beta_2", "epsilon"}
_TABLES_AT = ("model", "large_embeddings", "optimizer")
# Its square is the least that float32 holds, so it is lost beside any gradient that can be squared.
_NEGLIGIBLE_EPS = 1e-19

_AHEAD = (
    "Kept: Adam starts one count ahead, so its first update uses t = 2 and is 0.744 of the usual "
    "size at the default betas."
)
_SINGLE_TASK = "Mended: the single-task path crashes in recap. Here it is one Adam."
_BY_NAME = "Mended: recap mixes up a task called backbone or dense_ebc with its own groups."
_GENERIC = "Mended: the generic builder crashes. Here it is one optimizer at one rate."
_ZERO_EPS = "Mended: Adagrad's eps of 0 turns a zero gradient into NaN. Here it is 1e-19."
_PER_MICRO_BATCH = (
    "Kept: schedules advance at every micro-batch, an update has the rate of its last one, and a "
    "partial last window makes no update."
)
_ALL_MICRO_BATCHES = (
    "Mended: recap loses micro-batches unless gradient_accumulation is 2. Here each one counts."
)


def detect(config: Mapping[str, Any]) -> bool:
    """Whether `config` is a recap config, the generic one, or the optimizer section of either."""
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
    # Cerebras has `{adam: {lr: ...}}` too, mostly with more keys or beside those above.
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
    """The recipe for a whole config, or for its `optimizer` section.

    Args:
        config: The config.
        emb_optimizer_config: Stands in for `model.large_embeddings.optimizer`.
        gradient_accumulation: Stands in for `training.gradient_accumulation`.
        towers: Globs for some tasks, where a name does not hold the task between two dots.
        embeddings: Globs for the tables that SGD trains, where names lack `embedding_bags`.
        total_steps: Stands in for `training.num_train_steps`.
    """
    whole = "optimizer" in config
    at: KeyPath = ("optimizer",) if whole else ()
    section = parse(dict[str, Any], config["optimizer"] if whole else config, at)
    file = config if whole else {}
    sections = parse(File, file)
    sections.refuse_misspellings((), likeness=0.85)  # `train` is a section of its own.
    training = sections.training
    training.refuse_misspellings(("training",))
    if _is_recap(section) or not _is_generic(section):
        model = parse(Model, file.get("model") or {}, ("model",))
        model.refuse_misspellings(("model",))
        tables = _tables(model.large_embeddings, emb_optimizer_config, embeddings)
        recipe = _recap(parse(RecapOptimizer, section, at), at, towers or {}, tables)
    else:
        recipe = _generic(parse(GenericOptimizer, section, at), at)

    every = count_fact(gradient_accumulation, "gradient_accumulation")
    every = every or training.gradient_accumulation
    accumulation, quirks = None, [*recipe.quirks]
    if every is not None and every > 1:
        accumulation = Accumulation(every, "mean", schedule_clock="call")
        quirks.append(_PER_MICRO_BATCH)
    if every not in (None, 2):
        quirks.append(_ALL_MICRO_BATCHES)
    return dataclasses.replace(
        recipe,
        accumulation=accumulation,
        source="recap",
        total_steps=count_fact(total_steps, "total_steps") or training.num_train_steps,
        quirks=quirks,
    )


def _keys(section: Any) -> set[str]:
    return {str(key).lower() for key in section} if isinstance(section, Mapping) else set()


def _adam(section: Mapping[str, Any]) -> Any:
    return next((value for key, value in section.items() if str(key).lower() == "adam"), None)


def _is_recap(section: Mapping[str, Any]) -> bool:
    keys = _keys(section)
    if keys & set(RecapOptimizer.choices) or _keys(_adam(section)) & _ADAM_KEYS:
        return True
    return "adam" in keys and any("task" in key for key in keys)  # A misspelt rate.


def _is_generic(section: Mapping[str, Any]) -> bool:
    return bool(_keys(section) & {"learning_rate", "sgd", "adagrad"} or _adam(section))


@dataclasses.dataclass(frozen=True)
class _Tables:
    """The embedding tables that SGD trains, and their rate if the config has one."""

    globs: tuple[str, ...]
    rate: Any
    optional: bool

    def groups(self, taken: tuple[str, ...]) -> list[Group]:
        if self.rate is None:
            return []
        within = [excluding(taken)] if taken else []
        arguments = {"lr": self.rate}
        return [
            Group(_EMBEDDINGS, "SGD", arguments, self.globs, within=within, optional=self.optional)
        ]


def _tables(section: LargeEmbeddings | None, given: Any, embeddings: Any) -> _Tables:
    section = section or LargeEmbeddings()
    section.refuse_misspellings(_TABLES_AT[:-1])
    at = _TABLES_AT if given is None else ("emb_optimizer_config",)
    optimizer = section.optimizer if given is None else parse(EmbeddingOptimizer, given, at)
    rate = None if optimizer is None else optimizer.learning_rate
    argument = None if rate is None else rate.argument((*at, "learning_rate"))
    if embeddings is not None:
        return _Tables(globs_fact(embeddings, "embeddings"), argument, optional=False)
    names = [escape(table.name) for table in section.tables]
    flax = (f"{parent}{name}.embedding" for name in names for parent in ("", "*."))
    return _Tables(("*embedding_bags*", *flax), argument, optional=True)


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
        return Recipe([group, *tables.groups(())], quirks=[_AHEAD, _SINGLE_TASK])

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
        # Without a rate, the tables must stay unclaimed, so the backbone cannot take all the rest.
        params = excluding((*taken, *tables.globs)) if tables.rate is None else None
        groups.append(
            adam(_BACKBONE, rates.backbone_learning_rate, backbone_at, params, optional=True)
        )
    if tables.rate is None:
        missing.append(f"{spell(_TABLES_AT)}.learning_rate for embedding tables")
    groups += tables.groups(taken)
    if not groups:
        raise error_at(at, "has no rate. Add a task or a backbone_learning_rate")
    return Recipe(
        groups,
        unclaimed=f"Their group has no learning rate. Set {', or '.join(missing)}."
        if missing
        else None,
        quirks=[_AHEAD, *([_BY_NAME] if tasks.keys() & {_BACKBONE, _EMBEDDINGS} else [])],
    )


def _task_globs(tasks: Mapping[str, Any], towers: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    globs: dict[str, tuple[str, ...]] = {
        task: (f"*.{escape(task.replace('.', '__'))}.*",) for task in tasks
    }
    for task, given in parse(dict[str, Any], towers, ("towers",)).items():
        if task not in tasks:
            raise error_at(("towers", task), f"is no task of the config. {suggestion(task, tasks)}")
        globs[task] = globs_fact(given, f"towers.{task}")
    return globs


def _tower_name(task: str) -> str:
    return f"task {task}" if task in (_BACKBONE, _EMBEDDINGS) else task


def _generic(config: GenericOptimizer, at: KeyPath) -> Recipe:
    arguments, quirks = dict(getattr(config, config.chosen)), [_GENERIC]
    if config.learning_rate is not None:
        arguments["lr"] = config.learning_rate.argument((*at, "learning_rate"))
    if arguments["lr"] is None:
        raise error_at((*at, config.chosen, "lr"), "is missing. Add it, or a learning_rate")
    if config.chosen == "adagrad" and arguments["eps"] == 0:
        arguments["eps"] = _NEGLIGIBLE_EPS
        quirks.append(_ZERO_EPS)
    name = {"adam": "Adam", "sgd": "SGD", "adagrad": "Adagrad"}[config.chosen]
    return Recipe([Group("all", name, arguments)], quirks=quirks)
