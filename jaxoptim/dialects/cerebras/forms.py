"""Reads either config form into one `Setup`."""

import dataclasses
import difflib
import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any

from jaxoptim.core.errors import suggestion
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.dialects.cerebras import names, schedulers, surroundings
from jaxoptim.dialects.cerebras.arguments import Aliases, Arguments, Keys, only_key, take_arguments
from jaxoptim.dialects.cerebras.precision import HalfType, Precision
from jaxoptim.dialects.cerebras.schedulers import Scheduler
from jaxoptim.dialects.cerebras.structure import (
    INIT_KEYS,
    TRAINER_KEYS,
    flat_keys,
    locate,
    lower,
    optimizer_names,
)
from jaxoptim.dialects.messages import KeyPath, error_at, warn_unused
from jaxoptim.dialects.schema import NonNegative, Section, check_blank, one_of, parse, unquoted
from jaxoptim.dialects.unread_settings import warn_unread_settings
from jaxoptim.schedules.functions import as_schedule

LayerTypes = Mapping[str, Sequence[str]]

_FLAT_ALIASES: Aliases = {
    "weight_decay": ("weight_decay_rate",),
    "betas": (("beta1", "beta2"),),
    "eps": (("eps1", "eps2"),),
    "etas": (("eta1", "eta2"),),
    "step_sizes": (("step_size_min", "step_size_max"),),
}
_NOT_FROM_KEYS = (
    "lr",
    "mask",
    "layout",
    "initial_lr",
)  # Read separately, or not Cerebras' arguments.
_LOOP_KEYS = (
    "loss_scaling_factor",
    "initial_loss_scale",
    "steps_per_increase",
    "min_loss_scale",
    "max_loss_scale",
    "max_gradient_norm",
    "max_gradient_value",
)
_ACCUMULATION = "grad_accum_steps"
_READ = (*TRAINER_KEYS, *_LOOP_KEYS, _ACCUMULATION, "learning_rate", "weight_decay")
_LENGTHS = ("max_steps", "num_steps", "num_epochs", "steps_per_epoch")
_LOGGING = ("log_summaries", "ws_summary", "disable_lr_steps_reset")


@dataclasses.dataclass
class Setup:
    """Everything that a config says about optimization.

    Attributes:
        flat: Whether the config has the old, flat form.
        optimizer: The optimizer, with the arguments of its constructor.
        schedulers: The schedulers of the learning rate and of the weight decay.
        tags: The globs of each tag.
        scales: The factor and the globs of each layer type whose learning rate is adjusted.
        settings: Fields of the `Recipe`, for clipping, loss scaling, accumulation and the length.
        model: The settings from the model's section.
        has_rate: Whether the config passes a learning rate to the constructor.
        norms: The names of the modules that count as norms, if the config determines them.
        quirks: The quirks found so far.
    """

    flat: bool
    optimizer: Arguments
    model: surroundings.Model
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


def read_flat(
    config: Mapping[str, Any], layer_types: LayerTypes, steps_per_epoch: int | None = None
) -> Setup:
    """Reads the old form: one section with `optimizer_type`, which also has the loop's keys."""
    keys, quirks = flat_keys(config), list[str]()
    around = config if keys.at else {}
    surroundings.refuse_tensorflow(around.get("runconfig"))
    surroundings.warn_not_applied(around, (), quirks)
    _warn_misplaced(around, (), but=("optimizer",), skip=("model", "runconfig"))
    model = surroundings.read_model(around.get("model"), ("model",), quirks)
    if "optimizer_type" not in keys:
        raise keys.missing("optimizer_type")
    name = keys.take("optimizer_type", Annotated[str, one_of(*optimizer_names())])
    blank = [key for key in ("lr", "learning_rate") if keys.is_blank(key)]
    lr, rate, at = keys.take("lr", NonNegative), keys.take("learning_rate"), keys.at
    scalar = None
    if rate is not None and not isinstance(rate, Mapping | list) and not callable(rate):
        scalar = parse(NonNegative, rate, (*at, "learning_rate"))
    setup = _with_optimizer(name, keys, scalar if lr is None else lr, model, flat=True)
    setup.quirks += quirks
    setup.scales = read_scales(keys, layer_types, model.mup, flat=True)
    if isinstance(rate, Mapping | list):
        setup.schedulers = [schedulers.read_flat(rate, (*at, "learning_rate"), setup.quirks)]
    elif callable(rate) or (scalar is not None and setup.scales):
        setup.schedulers = [Scheduler(as_schedule(unquoted(rate)), (*at, "learning_rate"))]
    elif scalar is not None and lr is not None:
        warn_unused((*at, "learning_rate"))
    _check_blank_rate(setup, blank)

    if lower(model.keys.take("norm_type")) == "rmsnorm" or model.keys.take("use_rms_norm", bool):
        setup.norms = ()
    half = model.keys.take("fp16_type", HalfType)
    half = half or ("bfloat16" if model.keys.take("use_bfloat16", bool) else "float16")
    mixed = model.keys.take("mixed_precision", bool) is not False
    # In the old loop, 0 means "none".
    given = {k: v for k in _LOOP_KEYS if (v := keys.take(k)) is not None and unquoted(v) != 0}
    precision = parse(Precision, given | {"fp16_type": half, "enabled": mixed}, at)
    setup.settings = precision.settings(at, True, setup.quirks)
    loop = _loop_keys(around.get("runconfig"), ("runconfig",))
    setup.settings |= surroundings.read_length(loop, keys, steps_per_epoch, setup.quirks)
    _finish(keys)
    return setup


def read_trainer(
    config: Mapping[str, Any],
    layer_types: LayerTypes,
    phase: int | None,
    steps_per_epoch: int | None,
) -> Setup:
    """Reads the new form: `optimizer`, `schedulers` and `precision`, under `trainer.init`."""
    init, at = locate(config, phase)
    if init is config and "optimizer" not in init and len(init) == 1:
        section, optimizer_at, init = init, at, {}
    elif init.get("optimizer") is None:
        raise Keys(init, at).missing("optimizer")
    else:
        section, optimizer_at = init["optimizer"], (*at, "optimizer")
    for key in init.keys() - TRAINER_KEYS:  # The other keys do not concern the optimizer.
        if difflib.get_close_matches(lower(key), TRAINER_KEYS[1:3], cutoff=0.8):
            raise error_at((*at, key), f"is an unknown key. {suggestion(str(key), TRAINER_KEYS)}")

    quirks: list[str] = []
    surroundings.warn_not_applied(init, at, quirks)
    model = surroundings.read_model(init.get("model"), (*at, "model"), quirks)
    _warn_misplaced(init, at, but=TRAINER_KEYS, skip=INIT_KEYS)
    outer: Any = config
    for depth, inner in enumerate(at):
        if isinstance(outer, Mapping):
            surroundings.warn_not_applied(outer, at[:depth], quirks)
            _warn_misplaced(outer, at[:depth], skip=(str(inner),))
        outer = outer[inner]

    written, arguments = only_key(section, optimizer_at, "AdamW")
    name = parse(Annotated[str, one_of(*optimizer_names())], written, optimizer_at)
    keys = Keys(arguments, (*optimizer_at, written))
    if "lr" in keys and "learning_rate" in keys:
        raise error_at((*keys.at, "lr"), "is given twice, also as 'learning_rate'. Keep one")
    blank = [key for key in ("lr", "learning_rate") if keys.is_blank(key)]
    rates = [keys.take(key, NonNegative) for key in ("lr", "learning_rate")]
    lr = next((rate for rate in rates if rate is not None), None)
    setup = _with_optimizer(name, keys, lr, model, flat=False)
    setup.quirks += quirks
    setup.scales = read_scales(keys, layer_types, model.mup, flat=False)
    tagged = keys.take("params", list[_Tag] | _Tag) or []
    for tag in tagged if isinstance(tagged, list) else [tagged]:
        globs = names.tag_globs([tag.params] if isinstance(tag.params, str) else tag.params)
        if not globs:
            raise error_at((*keys.at, "params"), f"gives the tag {tag.tag!r:.80} no pattern")
        setup.tags[tag.tag] = setup.tags.get(tag.tag, ()) + globs
    _finish(keys)

    listed, path = init.get("schedulers"), (*at, "schedulers")
    if isinstance(listed, Mapping):
        setup.schedulers = [schedulers.read_trainer(listed, path, setup.quirks)]
    else:
        for index, scheduler in enumerate(parse(list[Any] | None, listed, path) or ()):
            setup.schedulers.append(
                schedulers.read_trainer(scheduler, (*path, index), setup.quirks)
            )
    _check_blank_rate(setup, blank)
    precision = parse(Precision | None, init.get("precision"), (*at, "precision")) or Precision()
    setup.settings = precision.settings((*at, "precision"), False, setup.quirks)
    loop = _loop_keys(init.get("loop"), (*at, "loop"), _ACCUMULATION)
    setup.settings |= surroundings.read_length(loop, loop, steps_per_epoch, setup.quirks)
    return setup


def _loop_keys(section: Any, at: KeyPath, *more: str) -> Keys:
    keys = Keys(section, at)
    _warn_misplaced(section or {}, at, but=(*_LENGTHS, *more))
    return keys


def _finish(keys: Keys) -> None:
    for key in _LOGGING:
        if key in keys or keys.is_blank(key):
            keys.take(key)
    keys.finish()


def _check_blank_rate(setup: Setup, blank: list[str]) -> None:
    if blank and not setup.has_rate and not setup.schedulers:
        check_blank((*setup.optimizer.at, blank[0]), setup.optimizer.values["lr"])


def _warn_misplaced(
    section: Mapping[str, Any], at: KeyPath, but: tuple[str, ...] = (), skip: Collection[str] = ()
) -> None:
    """Warns about misspelled or misplaced keys. It does not look inside the keys in `skip`."""
    others = {}
    for key, value in section.items():
        if value is None or lower(key) in (*but, *skip):
            continue
        if difflib.get_close_matches(lower(key), (*_READ, *_LENGTHS), cutoff=0.85):
            warn_unused((*at, key), but)
        else:
            others[key] = value
    warn_unread_settings(others, at)


def _with_optimizer(
    name: str, keys: Keys, lr: float | None, model: surroundings.Model, flat: bool
) -> Setup:
    entry = OPTIMIZERS.find(name, "cerebras")
    aliases = dict(_FLAT_ALIASES) if flat else {}
    if name != "Adafactor":  # Only its eps is a pair.
        aliases.pop("eps", None)
    optimizer = take_arguments(entry, keys, aliases, but=_NOT_FROM_KEYS)
    default = 0.1 if entry.default("lr") is inspect.Parameter.empty else entry.default("lr")
    optimizer.values["lr"] = default if lr is None else lr
    optimizer.build()
    return Setup(flat, optimizer, model, has_rate=lr is not None)


def read_scales(
    keys: Keys, layer_types: LayerTypes, mup: Mapping[str, float], flat: bool
) -> dict[str, tuple[float, tuple[str, ...]]]:
    """The muP factors, and those of `adjust_learning_rate`, which override them."""
    # A flat config with muP keys is from a later release, which has the trainer's layer types.
    old = flat and not mup
    known = {**(names.FLAT_LAYER_TYPES if old else names.TRAINER_LAYER_TYPES), **layer_types}
    by_lower, factors = {name.lower(): name for name in known}, dict(mup)
    for key, factor in (keys.take("adjust_learning_rate", dict[str, NonNegative]) or {}).items():
        at = (*keys.at, "adjust_learning_rate", key)
        if (name := by_lower.get(key.lower())) is not None:
            factors[name] = factor
        elif flat:
            warn_unused(at, known)
        else:
            remedy = "A model's own types go in layer_types={name: globs}"
            raise error_at(at, f"is an unknown layer type. {suggestion(key, known)} {remedy}")
    return {
        name: (factor, names.layer_globs(name, known[name])) for name, factor in factors.items()
    }
