"""Recognises an optimizer's class, without importing the package that it comes from."""

import inspect
from typing import Any

from bridges.optimizers.extensions import extension_of
from bridges.references import reference
from jaxoptim.core.errors import MigrationError
from jaxoptim.core.registry import OPTIMIZERS, Entry

PACKAGES = {
    "cerebras": ("cerebras.pytorch.", "cerebras_pytorch."),
    "slm_lab": ("slm_lab.",),
    "pretrained_bert": ("pytorch_pretrained_bert.",),
    "emmental": ("emmental.",),
    "apex": ("apex.",),
}
# People copy these classes into their own code. They are known by their name and these keys,
# which also tell apex's FusedAdam of 2019 from its successor.
_MARKS = {
    ("pretrained_bert", "BertAdam"): {"b1", "b2", "e", "schedule", "max_grad_norm"},
    ("slm_lab", "GlobalAdam"): {"betas", "eps"},
    ("slm_lab", "GlobalRMSprop"): {"alpha", "eps"},
    ("apex", "FusedAdam"): {"bias_correction", "max_grad_norm"},
}


def entry_of(optimizer: Any) -> Entry:
    """The registry's entry for an optimizer, or for the one inside a wrapper.

    A subclass counts if it steps as its base does.
    """
    return _recognise(optimizer)[0]


def origin_of(optimizer: Any) -> str:
    """Whose class it is: the "reference" (as torch's are), the "original", a "copy" or a user's."""
    return _recognise(optimizer)[1]


def is_lookahead(optimizer: Any) -> bool:
    """Whether it is SLM-Lab's `Lookahead`."""
    kept = getattr(optimizer, "defaults", {})
    return _steps_as(optimizer, "Lookahead") and {"alpha", "k", "slow_weights"} <= set(kept)


def is_flattened(optimizer: Any) -> bool:
    """Whether it is apex's `FP16_Optimizer` for `FusedAdam`."""
    kept = ("fp16_groups", "fp32_groups_flat", "cur_scale", "cur_iter")
    return _steps_as(optimizer, "FP16_Optimizer") and all(hasattr(optimizer, key) for key in kept)


def _recognise(optimizer: Any) -> tuple[Entry, str]:
    if is_lookahead(optimizer) or is_flattened(optimizer):
        return _recognise(optimizer.optimizer)
    keys = set(getattr(optimizer, "defaults", ()))
    for base in type(optimizer).__mro__:
        for entry in (e for e in OPTIMIZERS if e.name == base.__name__ != "Lookahead"):
            if _same_step(type(optimizer), base) and (origin := _origin(entry, base, keys)):
                return entry, origin
        if (own := extension_of(base)) and _same_step(type(optimizer), base):
            return own, "user"
    name = f"{type(optimizer).__module__}.{type(optimizer).__qualname__}"
    raise MigrationError(
        f"{name} has a step that jaxoptim does not know. Pass one of the optimizers that "
        "`jaxoptim list` shows; if yours wraps one, pass the one inside. To add yours, give its "
        "rule this class as the torch_class= of jaxoptim.extend.register."
    )


def _origin(entry: Entry, base: type, keys: set[str]) -> str | None:
    if entry.source not in ("torch", *PACKAGES):  # A user's is not known by its name.
        return None
    if base is reference(entry.source, entry.name):
        return "reference"
    marks = _MARKS.get((entry.source, entry.name))
    if marks is not None and not marks <= keys:
        return None
    if f"{base.__module__}.".startswith(PACKAGES.get(entry.source, ())):
        return "original"
    return None if marks is None else "copy"


def _steps_as(optimizer: Any, name: str) -> bool:
    kind = type(optimizer)
    return any(base.__name__ == name and _same_step(kind, base) for base in kind.__mro__)


def _same_step(kind: Any, base: Any) -> bool:
    return hasattr(base, "step") and inspect.unwrap(kind.step) is inspect.unwrap(base.step)
