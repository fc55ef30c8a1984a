"""The keys outside the optimizer section that change training, such as the model's."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxoptim.core.errors import ConfigError
from jaxoptim.dialects.cerebras.arguments import Keys
from jaxoptim.dialects.cerebras.mup import mup_factors
from jaxoptim.dialects.messages import KeyPath, warn_differs
from jaxoptim.dialects.schema import Count, PositiveCount, parse
from jaxoptim.dialects.unread_settings import warn_unread_settings
from jaxoptim.transforms.accumulation import Accumulation

_LORA = "all parameters train, where Cerebras trains only the LoRA adapters"
_SELECTIVE = "every entry of a gradient counts, where Cerebras masks some out"
_COMPRESSION = "the weights keep their precision, where Cerebras compresses them"
_NOT_APPLIED = {
    "sparsity": "the weights stay dense, where Cerebras masks them and their optimizer state",
    "ema": "the teacher's weights do not follow the student's. Average them in your own step",
    "dpo": "the reference model trains too, unless you keep it out of the parameters",
    "lora_params": _LORA,
    "selective_grad": _SELECTIVE,
    "compression": _COMPRESSION,
}
_CALLBACKS = {
    "lora": _LORA,
    "selectivegrad": _SELECTIVE,
    "weightcompression": _COMPRESSION,
    "earlyexit": "the run continues to its full length",
}
_READ_ONLY_CALLBACKS = re.compile(
    "^(log|dump|save|load|keep|check|compute|count|debug|modelzoo|flop)"
    "|(flags|profiler|listener|notification|checker|metrics|harness)$"
)
_TENSORFLOW_KEYS = {"tf_random_seed", "save_checkpoints_steps", "keep_checkpoint_max"}


class Model(NamedTuple):
    """The settings in the model's section that affect optimization."""

    at: KeyPath
    freeze: list[str]
    mup: dict[str, float]
    keys: Keys
    """The keys for the type of the norms and for the precision."""


def read_model(section: Any, at: KeyPath, quirks: list[str]) -> Model:
    """Reads `freeze` and the muP settings, and warns about other keys that change training."""
    model = {str(k).lower(): v for k, v in section.items()} if isinstance(section, Mapping) else {}
    freeze = parse(list[str] | str, model.get("freeze") or [], (*at, "freeze"))
    mup = [key for key in model if key.startswith("mup_base_")]
    warn_unread_settings(model, at, but=("freeze", *mup, *warn_not_applied(model, at, quirks)))
    wanted = ("norm_type", "use_rms_norm", "fp16_type", "use_bfloat16", "mixed_precision")
    return Model(
        at,
        [freeze] if isinstance(freeze, str) else freeze,
        mup_factors(model, at, quirks),
        Keys({key: model.get(key) for key in wanted}, at),
    )


def warn_not_applied(section: Mapping[str, Any], at: KeyPath, quirks: list[str]) -> list[str]:
    """Warns about the features in `section` that are not supported, and returns their keys."""
    found = [key for key in _NOT_APPLIED if section.get(key)]
    quirks += [warn_differs((*at, key), _NOT_APPLIED[key]) for key in found]
    listed = section.get("callbacks")
    for index, callback in enumerate(listed if isinstance(listed, list) else [listed]):
        for name in callback if isinstance(callback, Mapping) else filter(None, [callback]):
            if not _READ_ONLY_CALLBACKS.search(lower := str(name)[:80].lower()):
                consequence = _CALLBACKS.get(
                    lower, "whatever this callback does to training is lost"
                )
                quirks.append(warn_differs((*at, "callbacks", index, str(name)), consequence))
    return found


def refuse_tensorflow(runconfig: Any) -> None:
    """Raises for Model Zoo's old TensorFlow configs. They look flat, but use other optimizers."""
    if isinstance(runconfig, Mapping) and "checkpoint_steps" not in runconfig:
        for key in sorted(_TENSORFLOW_KEYS & runconfig.keys()):
            raise ConfigError(
                f"This looks like one of Cerebras' TensorFlow configs, as it has runconfig.{key}. "
                "jaxoptim reads only the PyTorch configs. Use the model's PyTorch config."
            )


def read_length(
    loop: Keys, accumulation: Keys, steps_per_epoch: int | None, quirks: list[str]
) -> dict[str, Any]:
    """The accumulation and the length. Cerebras counts updates, and a recipe counts calls."""
    every = accumulation.take("grad_accum_steps", PositiveCount) or 1
    limits = [loop.take(key, Count) for key in ("max_steps", "num_steps")]
    epochs = loop.take("num_epochs", Count) or None
    batches = loop.take("steps_per_epoch", Count) or steps_per_epoch
    if epochs and batches:
        limits.append(epochs * (batches // every))
    elif epochs and any(limits):
        consequence = (
            "the run takes all its steps, even past that many epochs. Pass steps_per_epoch="
        )
        quirks.append(warn_differs((*loop.at, "num_epochs"), f"{consequence}..."))
    updates = min(filter(None, limits), default=None)
    return {
        "accumulation": Accumulation(every) if every > 1 else None,
        "total_steps": updates and updates * every,
        "epochs": None if updates else epochs,
    }
