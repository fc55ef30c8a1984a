"""Emmental's command-line flags, which Bootleg keeps flat under the key `emmental`."""

from collections.abc import Mapping
from typing import Any

from jaxoptim.dialects.emmental import config as schema
from jaxoptim.dialects.messages import KeyPath
from jaxoptim.dialects.schema import Section

_LEARNER, _LOGGING = ("learner_config",), ("logging_config",)
OPTIMIZER = (*_LEARNER, "optimizer_config")
SCHEDULER = (*_LEARNER, "lr_scheduler_config")
_TASKS = (*_LEARNER, "task_scheduler_config")
SECTIONS: dict[KeyPath, type[Section]] = {
    ("meta_config",): schema.MetaConfig,
    ("data_config",): schema.DataConfig,
    ("model_config",): schema.ModelConfig,
    _LEARNER: schema.LearnerConfig,
    OPTIMIZER: schema.OptimizerConfig,
    SCHEDULER: schema.SchedulerConfig,
    _TASKS: schema.TaskSchedulerConfig,
    _LOGGING: schema.LoggingConfig,
    (*_LOGGING, "writer_config"): schema.WriterConfig,
    (*_LOGGING, "checkpointer_config"): schema.CheckpointerConfig,
}
PLAIN = {
    key: (*path, key)
    for path, section in SECTIONS.items()
    for key in section.model_fields
    if not key.endswith("_config")
}
"""The flags that have the same name as their config key, each with the path of that key."""

# `adam_eps` is `adam_config.eps`, and `step_lr_scheduler_gamma` is `step_config.gamma`.
_PREFIXES = {
    **{f"{name}_": (*OPTIMIZER, f"{name}_config") for name in schema.OPTIMIZER_NAMES},
    **{f"{name}_lr_scheduler_": (*SCHEDULER, f"{name}_config") for name in schema.SCHEDULER_NAMES},
    **{f"{n}_scheduler_": (*_TASKS, f"{n}_scheduler_config") for n in schema.TASK_SCHEDULER_NAMES},
}


def path_of(flag: Any) -> KeyPath | None:
    """The path of `flag` in a whole config, or None if Emmental has no such flag."""
    name = str(flag).lower()
    if name in PLAIN or name.endswith("_config"):
        return PLAIN.get(name)
    prefix = next((prefix for prefix in _PREFIXES if name.startswith(prefix)), None)
    return None if prefix is None else (*_PREFIXES[prefix], name.removeprefix(prefix))


def by_section(flags: Mapping[str, Any]) -> dict[KeyPath, dict[str, Any]]:
    """Sorts Emmental's flags into `SECTIONS`, and ignores other flags."""
    sections: dict[KeyPath, dict[Any, Any]] = {path: {} for path in SECTIONS}
    for flag, value in flags.items():
        if (path := path_of(flag)) is None:
            continue
        if isinstance(value, str) and value.lower() in ("none", "null"):
            value = None
        if path[:-1] in sections:
            sections[path[:-1]][path[-1]] = value
        else:
            sections[path[:-2]].setdefault(path[-2], {})[path[-1]] = value
    return sections
