"""The forms of an Emmental config: a whole file, one of its sections, or flat flags."""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping
from typing import Any

from jaxoptim.core.errors import suggestion
from jaxoptim.dialects.emmental import config as schema
from jaxoptim.dialects.emmental import flags
from jaxoptim.dialects.messages import KeyPath, error_at, warn, warn_unused
from jaxoptim.dialects.schema import Section, parse
from jaxoptim.dialects.unread_settings import warn_unread_settings

_FILE_KEYS = tuple(path[0] for path in flags.SECTIONS if len(path) == 1)
_OWN_FILE_KEYS = {"learner_config", "meta_config", "logging_config"}
_LEARNER_SECTIONS = {"optimizer_config", "lr_scheduler_config", "task_scheduler_config"}
_OPTIMIZER_KEYS = schema.OptimizerConfig.model_fields.keys()
# Flags that few other programs have.
_OWN_FLAGS = {
    *("l2", "warmup_percentage", "warmup_unit", "lr_scheduler_step_unit", "task_scheduler"),
    *("online_eval", "counter_unit", "evaluation_freq", "checkpoint_runway", "use_exact_log_path"),
}
_FROM_THE_PARSER = {"asgd_lambd", "r_prop_etas", "mixed_scheduler_fillup"}
KEYS: set[Any] = {*flags.PLAIN, *_OPTIMIZER_KEYS, *_LEARNER_SECTIONS, *_FILE_KEYS}
"""The top-level keys of all forms, except the flags of each optimizer and scheduler."""


@dataclasses.dataclass(frozen=True)
class Sections:
    """A config in any form, converted to the sections of a whole file.

    Attributes:
        logging: None if the config has no such section.
        given: The path that the user's config would have in a whole file, or None for flat flags.
        root: The path of the flat flags.
        is_bootlegs: Whether Bootleg's parameter groups apply.
    """

    learner: schema.LearnerConfig
    logging: schema.LoggingConfig | None = None
    meta: schema.MetaConfig = dataclasses.field(default_factory=schema.MetaConfig)
    data: schema.DataConfig = dataclasses.field(default_factory=schema.DataConfig)
    model: schema.ModelConfig = dataclasses.field(default_factory=schema.ModelConfig)
    given: KeyPath | None = ()
    root: KeyPath = ()
    is_bootlegs: bool = False

    def at(self, *section: str) -> KeyPath:
        """Converts the path of a section in a whole file to its path in the user's config."""
        return self.root if self.given is None else section[len(self.given) :]


def detect(config: Mapping[str, Any]) -> bool:
    """Whether `config` is one of the forms."""
    keys = {str(key).lower() for key in config}
    if isinstance(config.get("emmental"), Mapping) or keys & {"learner_config", "meta_config"}:
        return True
    logging = config.get("logging_config")
    if isinstance(logging, Mapping) and logging.keys() & schema.LoggingConfig.model_fields.keys():
        return True
    if keys & _LEARNER_SECTIONS:  # mmdetection has both optimizer_config and optimizer.
        return not isinstance(config.get("optimizer"), Mapping)
    if len(keys & _OWN_FLAGS) > 1 or any(key.endswith("_config") for key in keys & _OPTIMIZER_KEYS):
        return True
    if keys & _OWN_FLAGS:
        return all(flags.path_of(key) or _near(key, KEYS) for key in keys)
    # Many programs have `optimizer` and `grad_clip`, so these count only among Emmental's keys.
    has_common_key = "grad_clip" in keys or isinstance(config.get("optimizer"), str)
    return has_common_key and all(_near(key, _OPTIMIZER_KEYS) for key in keys)


def read_sections(config: Mapping[str, Any]) -> Sections:
    """The sections of a config of any form."""
    if "emmental" in config and "learner_config" not in config:
        return _bootleg_file(config)
    if _OWN_FILE_KEYS & config.keys():
        return _whole_file(config)
    if _is_flat(config):
        return _bare_flags(config)
    if schema.LearnerConfig.model_fields.keys() & config.keys():
        return Sections(_learner(config, ()), given=("learner_config",))
    optimizer = parse(schema.OptimizerConfig, config)
    for key in optimizer.model_extra or {}:
        raise error_at((key,), f"is an unknown key. {suggestion(str(key), _OPTIMIZER_KEYS)}")
    return Sections(schema.LearnerConfig(optimizer_config=optimizer), given=flags.OPTIMIZER)


def _whole_file(config: Mapping[str, Any]) -> Sections:
    others = {key: value for key, value in config.items() if key not in _FILE_KEYS}
    for key in sorted(_LEARNER_SECTIONS & others.keys()):
        raise error_at((key,), "has no effect here. Move it into learner_config")
    _refuse_misspellings(others, _OWN_FILE_KEYS - config.keys(), ())
    warn_unread_settings(others, ())

    def section(key: str) -> Any:
        given = config.get(key)
        parsed = parse(flags.SECTIONS[key,], {} if given is None else given, (key,))
        _warn_of_misspellings(parsed, (key,))
        if key != "logging_config":
            warn_unread_settings(parsed.model_extra, (key,))
        return parsed

    learner = config.get("learner_config")
    return Sections(
        _learner({} if learner is None else learner, ("learner_config",)),
        section("logging_config") if "logging_config" in config else None,
        section("meta_config"),
        section("data_config"),
        section("model_config"),
        is_bootlegs={"run_config", "train_config"} <= config.keys(),  # Its parsed_config.yaml.
    )


def _learner(given: Any, at: KeyPath) -> schema.LearnerConfig:
    learner = parse(schema.LearnerConfig, given, at)
    for name in None, *sorted(_LEARNER_SECTIONS):
        section, path = (learner, at) if name is None else (getattr(learner, name), (*at, name))
        others, known = section.model_extra or {}, type(section).model_fields
        for key in others:
            home = flags.PLAIN.get(key, ())
            if home[:1] == ("learner_config",):
                raise error_at((*path, key), f"has no effect here. Move it into {home[-2]}")
        _refuse_misspellings(others, known.keys() - section.model_fields_set, path)
        if name is None:  # Users may keep their own settings here.
            warn_unread_settings(others, path)
        else:
            for key in others:
                warn_unused((*path, key))
    for name in schema.TASK_SCHEDULER_NAMES:
        key = f"{name}_scheduler_config"
        for option in getattr(learner.task_scheduler_config, key).model_extra:
            path = (*at, "task_scheduler_config", key, option)
            raise error_at(path, "is an unknown key. The only option is 'fillup'")
    return learner


def _is_flat(config: Mapping[str, Any]) -> bool:
    """Whether `config` has flags that do not fit into `learner_config` or `optimizer_config`."""
    homes = {path[:-1] for key in config if (path := flags.path_of(key))}
    is_nested = any(str(key).endswith("_config") and key in KEYS for key in config)
    optimizes = any(home[:2] in (flags.OPTIMIZER, flags.SCHEDULER) for home in homes)
    logs = any(home[0] == "logging_config" for home in homes)
    return not is_nested and (optimizes or logs) and homes != {flags.OPTIMIZER}


def _bootleg_file(config: Mapping[str, Any]) -> Sections:
    at = ("emmental",)
    given = parse(dict[str, Any] | None, config["emmental"], at) or {}
    for flag in given:
        if flags.path_of(flag) is None:
            raise error_at((*at, flag), f"is an unknown key. {suggestion(flag, flags.PLAIN)}")
    warn_unread_settings(config, (), but=at)
    return _from_flags(given, at, is_bootlegs=True)


def _bare_flags(config: Mapping[str, Any]) -> Sections:
    """Reads flat flags. Emmental's parser gives every flag, but Bootleg's section only some."""
    others = {key: value for key, value in config.items() if flags.path_of(key) is None}
    _refuse_misspellings(others, flags.PLAIN.keys() - config.keys(), ())
    warn_unread_settings(others, ())
    if is_bootlegs := not config.keys() >= _FROM_THE_PARSER:
        warn(
            "These flags are read as Bootleg's `emmental` section: the default optimizer is adamw, "
            "and biases and LayerNorm weights are not decayed. To confirm that, pass them as "
            "{'emmental': flags}. For plain Emmental, put them into the sections of learner_config."
        )
    return _from_flags(config, (), is_bootlegs)


def _from_flags(given: Mapping[str, Any], at: KeyPath, is_bootlegs: bool) -> Sections:
    keys = flags.by_section(given)
    if is_bootlegs:
        keys[flags.OPTIMIZER].setdefault("optimizer", "adamw")
    parsed: dict[KeyPath, Any] = {}
    for path in reversed(flags.SECTIONS):  # Inner sections first, so that errors name the flag.
        inner = {other[-1]: section for other, section in parsed.items() if other[:-1] == path}
        parsed[path] = parse(flags.SECTIONS[path], keys[path] | inner, at)
    names = ("learner_config", "logging_config", "meta_config", "data_config", "model_config")
    learner, logging, meta, data, model = (parsed[name,] for name in names)
    return Sections(learner, logging, meta, data, model, None, at, is_bootlegs)


def _near(key: Any, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(str(key).lower(), list(known), 1, 0.8)), None)


def _refuse_misspellings(others: Mapping[str, Any], absent: Iterable[str], at: KeyPath) -> None:
    for key, value in others.items():
        # All section names end in "_config". Ignore that ending, or they would all look similar.
        ending = "_config" if str(key).endswith("_config") else ""
        stems = {name.removesuffix(ending): name for name in absent}
        near = _near(str(key).removesuffix(ending), stems)
        if near and value is not None:
            raise error_at((*at, key), f"is an unknown key. Did you mean {stems[near]!r}?")


def _warn_of_misspellings(section: Section, at: KeyPath) -> None:
    """Only warns, because logging sections may have any other key, as in Emmental."""
    known = type(section).model_fields
    for key in section.model_extra or {}:
        if _near(key, known.keys() - section.model_fields_set):
            warn_unused((*at, key), known)
    for name in known:
        if isinstance(inner := getattr(section, name), Section):
            _warn_of_misspellings(inner, (*at, name))
