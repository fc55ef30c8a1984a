"""From timm's flags to a recipe."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from jaxoptim.core.matrices import Matrices
from jaxoptim.dialects.facts import count_fact, globs_fact, require_fact
from jaxoptim.dialects.frameworks import source_by_key
from jaxoptim.dialects.keywords import read_keywords
from jaxoptim.dialects.messages import error_at, located, warn_differs
from jaxoptim.dialects.schema import Beta, Flag, NonNegative, Positive, PositiveCount, one_of, parse
from jaxoptim.dialects.sections import SharedSection
from jaxoptim.dialects.timm import quirks as quirk
from jaxoptim.dialects.timm.loop import LoopFlags, read_loop
from jaxoptim.dialects.timm.optimizers import named_optimizer
from jaxoptim.dialects.timm.rates import RateFlags, read_rates
from jaxoptim.recipe.group import Group
from jaxoptim.recipe.recipe import Recipe
from jaxoptim.schedules import per_epoch
from jaxoptim.transforms.accumulation import Accumulation
from jaxoptim.transforms.lookahead import Lookahead
from jaxoptim.transforms.loss_scale import LossScale

_TOKENS = ("*pos_embed", "*cls_token", "*dist_token")
# These act only under lr_noise or the plateau scheduler, or belong to the model or the machine.
_IDLE = {
    "lr_noise",
    "lr_noise_pct",
    "lr_noise_std",
    "patience_epochs",
    "opt_foreach",
    "bn_momentum",
}
_IDLE |= {"model_ema_force_cpu"}


class _Flags(SharedSection):
    opt: str = "sgd"
    opt_eps: NonNegative | None = None
    opt_betas: tuple[Beta, ...] | None = None
    opt_kwargs: dict[str, Any] | None = None
    opt_args: dict[str, Any] | None = None  # The name that timm's `optimizer_kwargs` reads.
    momentum: NonNegative = 0.9
    weight_decay: NonNegative = 2e-5
    layer_decay: Positive | None = None
    layer_decay_min_scale: NonNegative = 0.0
    layer_decay_no_opt_scale: NonNegative = 0.0
    lr: NonNegative | None = None
    lr_base: Positive = 0.1
    lr_base_size: PositiveCount = 256
    lr_base_scale: Annotated[str, one_of("", "linear", "sqrt")] = ""
    batch_size: PositiveCount = 128
    amp: Flag = False
    amp_dtype: Annotated[str, one_of("float16", "bfloat16")] = "float16"


class _AllFlags(_Flags, RateFlags, LoopFlags):
    """All that is read, to find misspellings."""

    model_config = SharedSection.model_config


KEYS = {*_AllFlags.model_fields, *_IDLE}


def detect(config: Mapping[str, Any]) -> bool:
    """Whether `config` has the flags of timm's script."""
    return source_by_key(config) == "timm"


def translate(
    config: Mapping[str, Any],
    *,
    steps_per_epoch: int | None = None,
    world_size: int | None = None,
    no_weight_decay: str | Sequence[str] | None = None,
    layers: Sequence[str | Sequence[str]] | None = None,
    head: str | Sequence[str] = "head.*",
) -> Recipe:
    """The recipe for the flags of timm's train.py.

    Args:
        config: The flags.
        steps_per_epoch: The updates in an epoch, which every schedule needs.
        world_size: The number of processes, if the rate comes from `lr_base`.
        no_weight_decay: Globs for what the model's `no_weight_decay()` lists. Biases and other
            vectors have no weight decay in any case.
        layers: For `layer_decay`, the globs of each layer from the input on. The last layer, the
            head, is left out: it has all other parameters.
        head: Globs for the classifier, which adaptive clipping leaves out.
    """
    flags, rates, loop = parse(_AllFlags, config), read_rates(config), read_loop(config)
    flags.refuse_misspellings((), likeness=0.9, but=_IDLE)
    steps_per_epoch, quirks = count_fact(steps_per_epoch, "steps_per_epoch"), []
    if rates.sched == "plateau":
        complaint = "is 'plateau', which depends on a metric. Set it to 'constant', and add a"
        raise error_at(("sched",), f"{complaint} jaxoptim.Plateau to the recipe")
    if rates.sched != "none":
        require_fact(steps_per_epoch, "steps_per_epoch", ("sched",))
    elif flags.layer_decay is not None:
        quirks.append(quirk.UNSCALED)
    if config.get("start_epoch"):
        quirks.append(warn_differs(("start_epoch",), "the schedule starts at epoch 0"))
    if no_weight_decay is None and flags.weight_decay:
        quirks.append(quirk.ASSUMED_EXEMPT)
    exempt = _TOKENS if no_weight_decay is None else no_weight_decay
    mask = Matrices(("*.bias", *(globs_fact(exempt, "no_weight_decay") if exempt else ())))

    *wrappers, name = flags.opt.lower().split("_")
    entry, arguments = named_optimizer(name)
    lr = flags.lr or _scaled_rate(flags, loop, count_fact(world_size, "world_size"))
    given = {"momentum": flags.momentum, "eps": flags.opt_eps, "betas": flags.opt_betas}
    arguments |= {k: v for k, v in given.items() if k in entry.spelling and v is not None}
    arguments |= {"lr": lr, "weight_decay": flags.weight_decay}
    for key in ("opt_args", "opt_kwargs"):
        arguments |= getattr(flags, key) or {}
    at = ("opt_kwargs",) if flags.opt_kwargs else ("opt_args",) if flags.opt_args else ()
    arguments = read_keywords(entry, arguments, at)
    lr = arguments["lr"]
    if arguments.get("corrected_weight_decay"):
        arguments["max_lr_snapshot"] = lr
    lookahead = Lookahead(0.5, 6, starts_at_sync=True) if wrappers[:1] == ["lookahead"] else None

    def group(label: str, globs: Sequence[str] | None, scale: float) -> Group:
        if scale < flags.layer_decay_no_opt_scale:
            return Group(label, None, params=globs)
        own = arguments | {"mask": mask}
        if steps_per_epoch is not None and rates.sched != "none":
            with located("sched"):
                rate = rates.schedule(lr, scale, steps_per_epoch)
            own["lr"] = rate if rates.sched_on_updates else per_epoch(rate, steps_per_epoch)
        return Group(label, entry.name, own, globs, entry.source, lookahead=lookahead)

    is_scaled, window = flags.amp and flags.amp_dtype == "float16", loop.grad_accum_steps
    quirks += [quirk.SCALED] if is_scaled else []
    quirks += [quirk.EARLY_WINDOW] if window > 1 else []
    return Recipe(
        [group(*layer) for layer in _layers(flags, layers)],
        **loop.clipping(globs_fact(head, "head")),
        loss_scale=LossScale() if is_scaled else None,
        accumulation=Accumulation(window) if window > 1 else None,
        average=loop.average if loop.model_ema else None,
        source="timm",
        total_steps=steps_per_epoch and rates.total_epochs * steps_per_epoch * window,
        epochs=rates.total_epochs,
        quirks=quirks,
    )


def _scaled_rate(flags: _Flags, loop: LoopFlags, world_size: int | None) -> float:
    batch = flags.batch_size * loop.grad_accum_steps
    ratio = batch * require_fact(world_size, "world_size", ("lr_base",)) / flags.lr_base_size
    is_adaptive = any(part in flags.opt.lower() for part in ("ada", "lamb"))
    is_root = flags.lr_base_scale == "sqrt" or (not flags.lr_base_scale and is_adaptive)
    return flags.lr_base * (math.sqrt(ratio) if is_root else ratio)


def _layers(flags: _Flags, layers: Any) -> list[tuple[str, Sequence[str] | None, float]]:
    """Each group's name, globs and scale."""
    if flags.layer_decay is None:
        return [("all", None, 1.0)]
    given = parse(list[Any], require_fact(layers, "layers", ("layer_decay",)), ("layers",))
    claims = [*(globs_fact(layer, "layers") for layer in given), None]
    scales = (flags.layer_decay ** (len(given) - index) for index in range(len(claims)))
    return [
        (f"layer_{index}", globs, max(scale, flags.layer_decay_min_scale))
        for index, (globs, scale) in enumerate(zip(claims, scales, strict=True))
    ]
