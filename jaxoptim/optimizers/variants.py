"""Registers an existing rule with another source's name, argument names and defaults."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import optax

from jaxoptim.core.lift import lift
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.core.rule import Rule

REQUIRED = inspect.Parameter.empty
_SPELLING = {"lr": "learning_rate", "initial_lr": "initial_rate", "betas": ("b1", "b2")}


def variant(
    source: str,
    name: str,
    rule: Callable[..., Rule],
    doc: str,
    defaults: Mapping[str, Any],
    fixed: Mapping[str, Any] | None = None,
    *,
    torch_class: str | None = None,
    around: Callable[[Any], Any] = lambda tx: tx,
    **renamed: str | tuple[str, ...],
) -> None:
    """Adds a variant of `rule` to the registry.

    Args:
        source: The source that has this optimizer.
        name: The source's name for it.
        rule: The rule's class, or a `functools.partial` that sets its options.
        doc: The docstring: the formula, and how it differs from torch's and optax's.
        defaults: The source's arguments with their defaults, which may be `REQUIRED`. `layout` is
            passed to `lift`. A variant with `weight_decay` also accepts `mask`.
        fixed: Arguments that the source accepts with only one value.
        torch_class: The dotted path of the source's class, if the bridge has no reference for it.
        around: A function that wraps the transformation.
        **renamed: The rule's names for the source's arguments, where they differ.
    """
    spelling: dict[str, Any] = {key: (_SPELLING | renamed).get(key, key) for key in defaults}
    fields: dict[str, Any] = {}
    for argument, ours in spelling.items():
        default = defaults[argument]
        fields |= {ours: default} if isinstance(ours, str) else zip(ours, default, strict=True)
    if "weight_decay" in fields:
        fields["mask"] = None

    def factory(**arguments: Any) -> optax.GradientTransformationExtraArgs:
        arguments = fields | arguments
        options = {key: arguments.pop(key) for key in ("mask", "layout") if key in arguments}
        return around(lift(rule(**arguments), **options))

    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [inspect.Parameter(key, keyword, default=value) for key, value in fields.items()]
    vars(factory)["__signature__"] = inspect.Signature(parameters)
    factory.__name__, factory.__doc__ = name, doc
    OPTIMIZERS.register(source, name, fixed, torch_class, **spelling)(factory)
