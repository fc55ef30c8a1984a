"""Translates an Emmental config into the settings of `jaxoptim.learn`."""

from collections.abc import Iterator, Sequence
from typing import Any

from jaxoptim.dialects.emmental import quirks as quirk
from jaxoptim.dialects.emmental.config import UNLOGGED_METRIC, LoggingConfig
from jaxoptim.dialects.emmental.forms import Sections
from jaxoptim.dialects.emmental.settings import Settings
from jaxoptim.dialects.messages import warn_differs
from jaxoptim.dialects.schema import parse
from jaxoptim.recipe.loop import WEIGHTED_LOSS, Loop, TaskScheduler

_RESUME = (
    "learn continues from the step of its Run. Read the checkpoint with bridges.load, and pass "
    "that run instead of the recipe"
)
_LENGTHS = "batches are used unchanged. Pad and truncate them in your loader"
_NOT_APPLIED = {
    "learner_config": {
        **dict.fromkeys(("optimizer_path", "scheduler_path"), _RESUME),
        **dict.fromkeys(("epochs_learned", "steps_learned"), _RESUME),
    },
    "model_config": {"model_path": "no weights are loaded. Read them with bridges.load"},
    "data_config": dict.fromkeys(("min_data_len", "max_data_len"), _LENGTHS),
}


def loop_of(settings: Settings) -> Loop:
    """What the config says about the loop."""
    sections, learner = settings.sections, settings.learner
    tasks, scheduler = learner.task_scheduler_config, TaskScheduler()
    if isinstance(order := tasks.task_scheduler, str):
        fillup = getattr(tasks, f"{order}_scheduler_config").fillup
        scheduler = TaskScheduler(order, fillup)  # type: ignore[arg-type]
    others = (*learner.valid_split, *learner.test_split)
    return Loop(
        task_scheduler=scheduler,
        seed=sections.meta.seed,
        train_splits=learner.train_split,
        other_splits=[split for split in others if split not in learner.train_split],
        compute_dtype="float16" if learner.fp16 and learner.fp16_opt_level != "O0" else None,
        online_eval=learner.online_eval,
        metric=_plateau_metric(settings),
        log_path=sections.meta.log_path,
        dated_log_path=not sections.meta.use_exact_log_path,
        **_writer(sections),
        **({} if sections.logging is None else _logs(sections.logging, learner.train_split)),
    )


def loop_quirks(settings: Settings) -> Iterator[str]:
    """Warns about each key that changes training but is not applied, and yields the quirks."""
    sections, learner = settings.sections, settings.learner
    for name, consequences in _NOT_APPLIED.items():
        section = getattr(sections, name.removesuffix("_config"))
        for key, consequence in consequences.items():
            if getattr(section, key):
                yield warn_differs((*sections.at(name), key), consequence)
    at = sections.at("learner_config")
    if learner.ignore_index is not None:
        consequence = "every label counts. Return a mask with the task's losses"
        yield warn_differs((*at, "ignore_index"), consequence)
    if learner.fp16 and learner.fp16_opt_level == "O3":
        consequence = "learn computes in float16, but the weights keep their own dtype"
        yield warn_differs((*at, "fp16_opt_level"), consequence)
    if not isinstance(learner.task_scheduler_config.task_scheduler, str):
        at = sections.at("learner_config", "task_scheduler_config")
        consequence = "it is code for torch. Give learn a function from the epoch to its batches"
        yield warn_differs((*at, "task_scheduler"), consequence)
    logging = sections.logging or LoggingConfig()
    if logging.checkpointing and UNLOGGED_METRIC in logging.checkpointer_config.checkpoint_metric:
        yield quirk.NO_BEST


def _plateau_metric(settings: Settings) -> str | None:
    if settings.scheduler.lr_scheduler != "plateau":
        return None
    metric = settings.scheduler.plateau_config.get("metric") or UNLOGGED_METRIC
    metric = parse(str, metric, (*settings.scheduler_at, "plateau_config", "metric"))
    if metric == UNLOGGED_METRIC:
        return WEIGHTED_LOSS
    return _metric_name(metric, settings.learner.train_split)


def _metric_name(metric: str, train_splits: Sequence[str]) -> str:
    """Translates the name of a training loss. Other metrics keep their names."""
    match metric.split("/"):
        case ["model", "all", "train", "loss"]:
            return WEIGHTED_LOSS
        case [task, _, split, "loss"] if split in train_splits and task != "model":
            return f"loss/{task}"
    return metric


def _logs(logging: LoggingConfig, train_splits: Sequence[str]) -> dict[str, Any]:
    logs = {"log_every": logging.evaluation_freq, "log_unit": logging.counter_unit}
    if not logging.checkpointing:
        return logs | {"evaluate_at_end": False}
    config = logging.checkpointer_config
    metrics = config.checkpoint_metric | config.checkpoint_task_metrics | config.checkpoint_metric
    if list(metrics) == [UNLOGGED_METRIC]:
        metrics = {}
    return logs | {
        "evaluate_at_end": False,
        "checkpointing": True,
        "checkpoint_path": config.checkpoint_path,
        "logs_per_checkpoint": config.checkpoint_freq,
        "runway": config.checkpoint_runway,
        "keep": None if config.checkpoint_all and not config.clear_intermediate_checkpoints else 1,
        "best": [(_metric_name(metric, train_splits), mode) for metric, mode in metrics.items()],
    }


def _writer(sections: Sections) -> dict[str, Any]:
    """The writer's settings. Files are written only if the config names a writer or a folder."""
    config = (sections.logging or LoggingConfig()).writer_config
    if "writer" not in config.model_fields_set and "log_path" not in sections.meta.model_fields_set:
        return {}
    names = {
        "project": config.wandb_project_name,
        "name": config.wandb_run_name,
        "group": config.wandb_group_name,
    }
    return {
        "writer": config.writer,
        "write_every_step": bool(config.write_loss_per_step),
        "wandb": {key: str(value) for key, value in names.items() if value is not None},
    }
