"""The Trainer's optimizer, and its two groups: with decay and without."""

import re
from typing import Any

from flax import nnx

from jaxoptim.core import compat
from jaxoptim.core.errors import suggestion
from jaxoptim.core.globs import escape
from jaxoptim.dialects.facts import globs_fact
from jaxoptim.dialects.messages import error_at, located, warn_differs, warn_unused
from jaxoptim.dialects.transformers import quirks as quirk
from jaxoptim.dialects.transformers.arguments import Arguments, AxolotlArguments
from jaxoptim.dialects.transformers.rates import Length, warmup_of
from jaxoptim.recipe.group import Group

_ADAMW = ("torch", "AdamW")
_LION = ("cerebras", "Lion")  # It has the arithmetic of bitsandbytes' 32-bit Lion.
_OPTIMIZERS = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused", "adamw_torch_xla"), _ADAMW),
    **dict.fromkeys(("adamw_torch_npu_fused", "adamw_apex_fused", "adamw_anyprecision"), _ADAMW),
    **dict.fromkeys(("paged_adamw_32bit", "paged_adamw_8bit", "adamw_bnb_8bit"), _ADAMW),
    **dict.fromkeys(("adamw_8bit", "adamw_torch_8bit", "adamw_torch_4bit"), _ADAMW),
    **dict.fromkeys(("ao_adamw_8bit", "ao_adamw_4bit", "ao_adamw_fp8"), _ADAMW),
    **dict.fromkeys(("lion_32bit", "lion_8bit", "paged_lion_32bit", "paged_lion_8bit"), _LION),
    "adamw_hf": ("transformers", "AdamW"),
    "adafactor": ("transformers", "Adafactor"),
    "schedule_free_adamw": ("schedulefree", "AdamWScheduleFree"),
    "sgd": ("torch", "SGD"),
    "adagrad": ("torch", "Adagrad"),
    "rmsprop": ("torch", "RMSprop"),
}
# Some versions of Python pickle the name of an enum's member instead of its value.
_MEMBERS = {"adamw_bnb": "adamw_bnb_8bit", "paged_adamw": "paged_adamw_32bit"}
_MEMBERS |= {"lion": "lion_32bit", "paged_lion": "paged_lion_32bit"}
_LOW_PRECISION = re.compile(r".*([48]bit|fp8|anyprecision)")
# What the Trainer takes from `optim_args`. Its groups override a weight_decay that is given there.
_OPTIM_ARGS = {
    "SGD": ("momentum", "dampening", "nesterov"),
    "Adagrad": ("lr_decay", "eps"),
    "RMSprop": ("momentum", "alpha", "eps", "centered"),
    "AdamWScheduleFree": ("r", "weight_lr_power"),
}
_FLAGS = ("nesterov", "centered")

_BY_NAME = ("*bias*", "*layernorm*", "*rmsnorm*", "norm", "norm.*", "*[._]norm", "*[._]norm.*")
# Flax calls a norm's weight `scale`, and GPT-2 and its relatives call their LayerNorms `ln_1`.
_USUAL_NORMS = ("*.scale", "ln_*.weight", "*.ln_*.weight", "ln.weight", "*.ln.weight")


def groups_of(
    arguments: Arguments, length: Length, rate: Any, model: Any, norms: Any, quirks: list[str]
) -> list[Group]:
    """The groups that `Trainer.create_optimizer` builds, or one if nothing decays."""
    source, name = _optimizer(arguments, quirks)
    settings = {"lr": rate, **_settings(arguments, name), "weight_decay": 0.0}
    if name == "AdamWScheduleFree":
        # axolotl works out a number of steps. The Trainer passes a share on as it is.
        is_counted = isinstance(arguments, AxolotlArguments)
        warmup = warmup_of(arguments, length) if is_counted else arguments.warmup_steps or 0
        settings["warmup_steps"] = warmup
        quirks += [quirk.TWO_SETS, quirk.TWICE] if warmup else [quirk.TWO_SETS]
    layer_norms = _layer_norms(model) if norms is None else globs_fact(norms, "norms")
    with located("optim_args"):
        everything = Group("all", name, settings, source=source)
    if not arguments.weight_decay:
        return [everything]
    if layer_norms is None:
        quirks.append(quirk.GUESSED)
    exempt = [*map(_in_any_case, _BY_NAME), *(_USUAL_NORMS if layer_norms is None else layer_norms)]
    return [
        Group("decay", name, settings | {"weight_decay": arguments.weight_decay}, source=source),
        Group("no_decay", name, settings, exempt, source, optional=True),
    ]


def _optimizer(arguments: Arguments, quirks: list[str]) -> tuple[str, str]:
    name = "adafactor" if arguments.adafactor else _MEMBERS.get(arguments.optim, arguments.optim)
    if name not in _OPTIMIZERS:
        complaint = f"is {name!r:.80}, which jaxoptim does not have."
        raise error_at(arguments.at("optim"), f"{complaint} {suggestion(name, _OPTIMIZERS)}")
    if _LOW_PRECISION.fullmatch(name):
        slots = "bfloat16" if name == "adamw_anyprecision" else "int8"
        consequence = (
            f"{name} rounds its state to fewer bits, but the state is float32 here. It takes more "
            "memory, and the loss will differ a little. For a small state, as jaxoptim.compact "
            f"gives, use dataclasses.replace(recipe, compact={slots!r})"
        )
        quirks.append(
            warn_differs(("The low precision of " + arguments.at("optim")[0],), consequence)
        )
    return _OPTIMIZERS[name]


def _settings(arguments: Arguments, name: str) -> dict[str, Any]:
    betas, taken = (arguments.adam_beta1, arguments.adam_beta2), _OPTIM_ARGS.get(name, ())
    usual: dict[str, dict[str, Any]] = {
        "AdamW": {"betas": betas, "eps": arguments.adam_epsilon},
        "AdamWScheduleFree": {"betas": betas, "eps": arguments.adam_epsilon},
        "Lion": {"betas": betas},
        "Adafactor": {"scale_parameter": False, "relative_step": False},
    }
    settings = usual.get(name, {})
    for key, value in arguments.optim_args.items():
        if key in taken:
            settings[key] = str(value).lower() in ("true", "1", "yes") if key in _FLAGS else value
        else:
            warn_unused(("optim_args", key), taken)
    return settings


def _in_any_case(glob: str) -> str:
    return re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", glob)


def _layer_norms(model: Any) -> list[str] | None:
    """Globs for the parameters of a model's LayerNorms, or None without a model."""
    if model is None:
        return None
    if isinstance(model, nnx.Module):
        modules = [(".".join(map(str, path)), node) for path, node in compat.iter_modules(model)]
    elif hasattr(model, "named_modules"):
        modules = list(model.named_modules(remove_duplicate=False))
    else:
        complaint = f"should be an nnx or a torch model, but is a {type(model).__name__}"
        raise error_at(("model",), f"{complaint}. For any other, pass norms= with globs")
    return [
        f"{escape(name)}.*" if name else "*"
        for name, module in modules
        if any(kind.__name__ == "LayerNorm" for kind in type(module).__mro__)
    ]
