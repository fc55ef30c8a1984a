"""Reads either config form into one `Setup`."""

import dataclasses
import difflib
import inspect
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from jaxoptim.core.errors import suggestion
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.dialects.cerebras import names, schedulers
from jaxoptim.dialects.cerebras import quirks as odd
from jaxoptim.dialects.cerebras.arguments import Aliases, Arguments, Keys, only_key, take_arguments
from jaxoptim.dialects.cerebras.precision import HalfType, Precision
from jaxoptim.dialects.cerebras.schedulers import Scheduler
from jaxoptim.dialects.schema import (
    KeyPath,
    NonNegative,
    PositiveCount,
    Section,
    error_at,
    one_of,
    parse,
    unquoted,
    warn_unused,
)
from jaxoptim.schedules.functions import as_schedule
from jaxoptim.transforms.accumulation import Accumulation

LayerTypes = Mapping[str, Sequence[str]]

_FLAT_ALIASES: Aliases = {
    "weight_decay": ("weight_decay_rate",),
    "betas": (("beta1", "beta2"),),
    "eps": (("eps1", "eps2"),),
    "etas": (("eta1", "eta2"),),
    "step_sizes": (("step_size_min", "step_size_max"),),
}
_OURS = ("lr", "mask", "layout", "initial_lr")  # Read apart, or no argument of Cerebras' own.
_LOOP_KEYS = (
    "loss_scaling_factor",
    "initial_loss_scale",
    "steps_per_increase",
    "min_loss_scale",
    "max_loss_scale",
    "max_gradient_norm",
    "max_gradient_value",
)
_TRAINER_KEYS = ("optimizer", "schedulers", "precision", "loop")
_ACCUMULATION = "grad_accum_steps"
_READ = (*_TRAINER_KEYS, *_LOOP_KEYS, _ACCUMULATION, "learning_rate", "weight_decay")


@dataclasses.dataclass
class Setup:
    """All that a config says about optimization.

    Attributes:
        flat: Whether it is in the old form.
        optimizer: The optimizer, with the constructor's arguments.
        schedulers: Those of the rate and of the weight decay.
        tags: The globs of each tag.
        scales: The factor and the globs of each layer type whose rate is adjusted.
        settings: Fields of the `Recipe`, for clipping, loss scaling and accumulation.
        has_rate: Whether the config gives the constructor a rate.
        norms: The names of the modules that count as norms, if the config tells.
        quirks: Those met so far.
    """

    flat: bool
    optimizer: Arguments
    schedulers: list[Scheduler] = dataclasses.field(default_factory=list)
    tags: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    scales: dict[str, tuple[float, tuple[str, ...]]] = dataclasses.field(default_factory=dict)
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    has_rate: bool = True
    norms: Sequence[str] | None = None
    quirks: list[str] = dataclasses.field(default_factory=list)


class _Tag(Section):
    params: str | list[str]
    tag: str


def is_flat(config: Mapping[str, Any]) -> bool:
    """Whether `config` is, or holds, an optimizer section in the old form."""
    own = {"optimizer_type", "max_gradient_norm", "loss_scaling_factor"}
    sections = (s for s in (config, config.get("optimizer")) if isinstance(s, Mapping))
    return any(own.intersection(map(_lower, section)) for section in sections)


def is_trainer(config: Mapping[str, Any]) -> bool:
    """Whether `config` is a trainer's config, or a section of it that has the optimizer."""
    trainers = config.get("trainer", config)
    for trainer in trainers if isinstance(trainers, list) else [trainers]:
        if isinstance(trainer, Mapping) and isinstance(_init_of(trainer, ())[0], Mapping):
            return True
    optimizer = config.get("optimizer", config)
    if not isinstance(optimizer, Mapping) or len(optimizer) != 1:
        return False
    [(name, arguments)] = optimizer.items()
    near = difflib.get_close_matches(_lower(name), map(_lower, _optimizers()), cutoff=0.7)
    beside = "schedulers" in config or "precision" in config
    return isinstance(arguments, Mapping | None) and (bool(near) or beside)


def _lower(key: Any) -> str:
    return str(key)[:80].lower()


def _optimizers() -> list[str]:
    return [entry.name for entry in OPTIMIZERS if entry.source == "cerebras"]


def flat_keys(config: Mapping[str, Any]) -> Keys:
    """The optimizer section of a config in the old form, which may be all of `config`."""
    whole = isinstance(config.get("optimizer"), Mapping)
    return Keys(config["optimizer"], ("optimizer",)) if whole else Keys(config, ())


def read_flat(config: Mapping[str, Any], layer_types: LayerTypes) -> Setup:
    """The old form: one section with `optimizer_type`, and the loop's keys among its own."""
    keys = flat_keys(config)
    if whole := bool(keys.at):
        _warn_misplaced(config, (), but=("optimizer",))
    if "optimizer_type" not in keys:
        raise keys.missing("optimizer_type")
    name = keys.take("optimizer_type", Annotated[str, one_of(*_optimizers())])
    lr, rate, at = keys.take("lr", NonNegative), keys.take("learning_rate"), keys.at
    scalar = None
    if rate is not None and not isinstance(rate, Mapping | list) and not callable(rate):
        scalar = parse(NonNegative, rate, (*at, "learning_rate"))
    setup = _with_optimizer(name, keys, scalar if lr is None else lr, flat=True)
    setup.scales = read_scales(keys, layer_types, flat=True)
    if isinstance(rate, Mapping | list):
        setup.schedulers = [schedulers.read_flat(rate, (*at, "learning_rate"), setup.quirks)]
    elif callable(rate) or (scalar is not None and setup.scales):
        setup.schedulers = [Scheduler(as_schedule(unquoted(rate)), (*at, "learning_rate"))]
    elif scalar is not None and lr is not None:
        warn_unused((*at, "learning_rate"))

    model = _read_model(config.get("model") if whole else None, ("model",), setup)
    if _lower(model.take("norm_type")) == "rmsnorm" or model.take("use_rms_norm", bool):
        setup.norms = ()
    half = model.take("fp16_type", HalfType)
    half = half or ("bfloat16" if model.take("use_bfloat16", bool) else "float16")
    # The old loop takes 0 for "none".
    given = {k: v for k in _LOOP_KEYS if (v := keys.take(k)) is not None and unquoted(v) != 0}
    precision = parse(Precision, given | {"fp16_type": half}, at)
    setup.settings = precision.settings(at, True, setup.quirks) | _accumulation(keys)
    keys.finish()
    return setup


def read_trainer(config: Mapping[str, Any], layer_types: LayerTypes, phase: int | None) -> Setup:
    """The new form: `optimizer`, `schedulers` and `precision`, under `trainer.init`."""
    init, at = _locate(config, phase)
    if init is config and "optimizer" not in init and len(init) == 1:
        section, optimizer_at, init = init, at, {}
    elif init.get("optimizer") is None:
        raise Keys(init, at).missing("optimizer")
    else:
        section, optimizer_at = init["optimizer"], (*at, "optimizer")
    for key in init.keys() - _TRAINER_KEYS:  # The others are the trainer's business.
        if difflib.get_close_matches(_lower(key), _TRAINER_KEYS[1:3], cutoff=0.8):
            raise error_at((*at, key), f"is an unknown key. {suggestion(str(key), _TRAINER_KEYS)}")

    _warn_misplaced(init, at, but=_TRAINER_KEYS)
    outer: Any = config
    for depth, inner in enumerate(at):
        if isinstance(outer, Mapping):
            _warn_misplaced(outer, at[:depth])
        outer = outer[inner]

    spelt, arguments = only_key(section, optimizer_at, "AdamW")
    name = parse(Annotated[str, one_of(*_optimizers())], spelt, optimizer_at)
    keys = Keys(arguments, (*optimizer_at, spelt))
    if "lr" in keys and "learning_rate" in keys:
        raise error_at((*keys.at, "lr"), "is given twice, also as 'learning_rate'. Keep one")
    lr = keys.take("lr" if "lr" in keys else "learning_rate", NonNegative)
    setup = _with_optimizer(name, keys, lr, flat=False)
    setup.scales = read_scales(keys, layer_types, flat=False)
    tagged = keys.take("params", list[_Tag] | _Tag) or []
    for tag in tagged if isinstance(tagged, list) else [tagged]:
        globs = names.tag_globs([tag.params] if isinstance(tag.params, str) else tag.params)
        if not globs:
            raise error_at((*keys.at, "params"), f"gives the tag {tag.tag!r:.80} no pattern")
        setup.tags[tag.tag] = setup.tags.get(tag.tag, ()) + globs
    keys.finish()

    listed, path = init.get("schedulers"), (*at, "schedulers")
    if isinstance(listed, Mapping):
        setup.schedulers = [schedulers.read_trainer(listed, path, setup.quirks)]
    else:
        for index, scheduler in enumerate(parse(list[Any] | None, listed, path) or ()):
            setup.schedulers.append(
                schedulers.read_trainer(scheduler, (*path, index), setup.quirks)
            )
    _read_model(init.get("model"), (*at, "model"), setup)
    precision = parse(Precision | None, init.get("precision"), (*at, "precision")) or Precision()
    setup.settings = precision.settings((*at, "precision"), False, setup.quirks)
    loop = Keys(init.get("loop"), (*at, "loop"))
    _warn_misplaced(init.get("loop") or {}, loop.at, but=(_ACCUMULATION,))
    setup.settings |= _accumulation(loop)
    return setup


def _warn_misplaced(section: Mapping[str, Any], at: KeyPath, but: tuple[str, ...] = ()) -> None:
    """Warns of keys that are read only elsewhere, or misspelt, in a section with many others."""
    for key, value in section.items():
        near = difflib.get_close_matches(_lower(key), _READ, cutoff=0.85)
        if near and value is not None and _lower(key) not in but:
            warn_unused((*at, key), but)


def _init_of(trainer: Mapping[str, Any], at: KeyPath) -> tuple[Any, KeyPath]:
    if isinstance(trainer.get("trainer"), Mapping):
        trainer, at = trainer["trainer"], (*at, "trainer")
    return trainer.get("init"), (*at, "init")


def _locate(config: Mapping[str, Any], phase: int | None) -> tuple[Mapping[str, Any], KeyPath]:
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
    read = [[section.get(key) for key in _TRAINER_KEYS] for section in sections]
    if phase is None and any(other != read[0] for other in read):
        way_out = "Pass phase=0 for the first (on the command line, --fact phase=0)"
        raise error_at(("trainer",), f"has {len(inits)} phases that differ. {way_out}")
    return inits[phase or 0]


def _with_optimizer(name: str, keys: Keys, lr: float | None, flat: bool) -> Setup:
    entry = OPTIMIZERS.find(name, "cerebras")
    aliases = dict(_FLAT_ALIASES) if flat else {}
    if name != "Adafactor":  # Only its eps is a pair.
        aliases.pop("eps", None)
    optimizer = take_arguments(entry, keys, aliases, but=_OURS)
    default = 0.1 if entry.default("lr") is inspect.Parameter.empty else entry.default("lr")
    optimizer.values["lr"] = default if lr is None else lr
    optimizer.build()
    return Setup(flat, optimizer, has_rate=lr is not None)


def read_scales(
    keys: Keys, layer_types: LayerTypes, flat: bool
) -> dict[str, tuple[float, tuple[str, ...]]]:
    """Uses up `adjust_learning_rate`."""
    known = {**(names.FLAT_LAYER_TYPES if flat else names.TRAINER_LAYER_TYPES), **layer_types}
    by_lower, scales = {name.lower(): name for name in known}, {}
    for key, factor in (keys.take("adjust_learning_rate", dict[str, NonNegative]) or {}).items():
        at = (*keys.at, "adjust_learning_rate", key)
        if (name := by_lower.get(key.lower())) is not None:
            scales[name] = factor, names.layer_globs(name, known[name])
        elif flat:
            warn_unused(at, known)
        else:
            way_out = "A model's own types go in layer_types={name: globs}"
            raise error_at(at, f"is an unknown layer type. {suggestion(key, known)} {way_out}")
    return scales


def _read_model(model: Any, at: KeyPath, setup: Setup) -> Keys:
    """The few keys of the model's section that bear on the optimizer."""
    model = model if isinstance(model, Mapping) else {}
    mup = [key for key, value in model.items() if str(key).startswith("mup_base_") and value]
    if mup:
        setup.quirks.append(odd.MUP)
        warn_unused((*at, mup[0]))
    wanted = ("norm_type", "use_rms_norm", "fp16_type", "use_bfloat16")
    return Keys({key: model.get(key) for key in wanted}, at)


def _accumulation(keys: Keys) -> dict[str, Any]:
    every = keys.take(_ACCUMULATION, PositiveCount) or 1
    return {"accumulation": Accumulation(every)} if every > 1 else {}
