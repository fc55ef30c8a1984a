"""Detects the form of a config, and finds its sections."""

import difflib
from collections.abc import Mapping
from typing import Any

from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.dialects.cerebras.arguments import Keys
from jaxoptim.dialects.messages import KeyPath, error_at
from jaxoptim.dialects.schema import parse

TRAINER_KEYS = ("optimizer", "schedulers", "precision", "loop")
INIT_KEYS = {
    *TRAINER_KEYS,
    *("model", "sparsity", "callbacks", "backend", "device", "model_dir", "seed"),
    *("checkpoint", "logging", "loggers", "autorestart"),
}


def is_flat(config: Mapping[str, Any]) -> bool:
    """Whether `config` is, or holds, an optimizer section in the old form."""
    own = {"optimizer_type", "max_gradient_norm", "loss_scaling_factor"}
    sections = (s for s in (config, config.get("optimizer")) if isinstance(s, Mapping))
    return any(own.intersection(map(lower, section)) for section in sections)


def is_trainer(config: Mapping[str, Any]) -> bool:
    """Whether `config` is a trainer's config, or a section of it that has the optimizer."""
    trainers = config.get("trainer", config)
    for trainer in trainers if isinstance(trainers, list) else [trainers]:
        init = _init_of(trainer, ())[0] if isinstance(trainer, Mapping) else None
        if isinstance(init, Mapping) and ("trainer" in config or INIT_KEYS & init.keys()):
            return True
    optimizer = config.get("optimizer", config)
    if not isinstance(optimizer, Mapping) or len(optimizer) != 1:
        return False
    [(name, arguments)] = optimizer.items()
    near = difflib.get_close_matches(lower(name), map(lower, optimizer_names()), cutoff=0.7)
    if not isinstance(arguments, Mapping | None):
        return False
    if "schedulers" in config or isinstance(config.get("precision"), Mapping):
        return True
    # Custom configs also have `{optimizer: {adam: ...}}`, next to other keys.
    own = INIT_KEYS - ({"model", "seed", "device"} if str(name).islower() else set())
    return bool(near) and (optimizer is config or config.keys() <= own)


def has_flat_form(config: Mapping[str, Any]) -> bool:
    """Whether to read `config` in the flat form. This includes configs too broken to detect."""
    if is_flat(config):
        return True
    optimizer = config.get("optimizer")
    has_one_name = isinstance(optimizer, Mapping) and len(optimizer) == 1
    return not (is_trainer(config) or has_one_name or "trainer" in config)


def lower(key: Any) -> str:
    """A key of any type as text in lower case."""
    return str(key)[:80].lower()


def optimizer_names() -> list[str]:
    """The names of Cerebras' optimizers."""
    return [entry.name for entry in OPTIMIZERS if entry.source == "cerebras"]


def flat_keys(config: Mapping[str, Any]) -> Keys:
    """The optimizer section of a config in the old form, which may be all of `config`."""
    whole = isinstance(config.get("optimizer"), Mapping)
    section = dict(config["optimizer"] if whole else config)
    if isinstance(section.get("optim_params"), Mapping):  # Model Zoo's config classes nest these.
        section |= section.pop("optim_params")
    return Keys(section, ("optimizer",) if whole else ())


def _init_of(trainer: Mapping[str, Any], at: KeyPath) -> tuple[Any, KeyPath]:
    if isinstance(trainer.get("trainer"), Mapping):
        trainer, at = trainer["trainer"], (*at, "trainer")
    return trainer.get("init"), (*at, "init")


def locate(config: Mapping[str, Any], phase: int | None) -> tuple[Mapping[str, Any], KeyPath]:
    """The `init` section and its path. A list of trainers is a run in several phases."""
    if isinstance(config.get("trainer"), list):
        trainers = enumerate(parse(list[dict[str, Any]], config["trainer"], ("trainer",)))
        inits = [_init_of(trainer, ("trainer", index)) for index, trainer in trainers]
    else:
        inits = [_init_of(config, ()) if config.keys() & {"trainer", "init"} else (config, ())]
    sections = [parse(dict[Any, Any], init, at) for init, at in inits]
    if not inits:
        raise error_at(("trainer",), "is empty. Add a trainer")
    if (phase or 0) >= len(inits):
        raise error_at(("phase",), f"should be below {len(inits)}, the number of trainers")
    read = [[section.get(key) for key in (*TRAINER_KEYS, "sparsity")] for section in sections]
    for phase_keys, section in zip(read, sections, strict=True):
        model = section.get("model")
        phase_keys.append(model.get("freeze") if isinstance(model, Mapping) else None)
    if phase is None and any(other != read[0] for other in read):
        way_out = "Pass phase=0 for the first (on the command line, --fact phase=0)"
        raise error_at(("trainer",), f"has {len(inits)} phases that differ. {way_out}")
    return inits[phase or 0]
