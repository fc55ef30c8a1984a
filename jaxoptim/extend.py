"""The interface for adding your own optimizer. `docs/extending.md` has an example."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import optax

from jaxoptim.core.errors import ConfigError, suggestion
from jaxoptim.core.fields import Beta, NonNegative, Real
from jaxoptim.core.lift import lift
from jaxoptim.core.masks import Mask
from jaxoptim.core.numerics import bias_correction, norm
from jaxoptim.core.registry import CLOSED_SOURCES, OPTIMIZERS, Spelling, parts_of
from jaxoptim.core.rule import Leaf, Rule

__all__ = [
    "Beta",
    "Leaf",
    "Mask",
    "NonNegative",
    "Real",
    "Rule",
    "bias_correction",
    "lift",
    "norm",
    "register",
]

_RATE = ("lr", "learning_rate")
_Factory = TypeVar("_Factory", bound=Callable[..., optax.GradientTransformation])


def register(
    name: str,
    *,
    source: str,
    torch_class: type | str | None = None,
    spelling: Mapping[str, str | tuple[str, ...]] | None = None,
    fixed: Mapping[str, Any] | None = None,
) -> Callable[[_Factory], _Factory]:
    """A decorator that registers an optimizer factory.

    `jaxoptim.optimizer`, recipes and the bridge can then find the optimizer by name. The decorator
    returns the factory unchanged. Registering the same name again replaces the entry, so you can
    run a notebook cell twice.

    Args:
        name: The name of the optimizer. Recipes and checkpoints store it together with `source`.
        source: A lower-case name for your project. It must not be one of jaxoptim's own sources.
        torch_class: The torch optimizer that computes the same updates, for the bridge. If you pass
            a dotted path, it is imported only when the bridge needs it, so that everything else
            works without torch.
        spelling: Maps torch's argument names to the factory's where they differ, such as
            `{"betas": ("b1", "b2")}`. `lr` always maps to `learning_rate`.
        fixed: The arguments of torch's class that the factory does not have, each with the only
            value that the factory supports.

    Raises:
        ConfigError: A name is invalid, or the factory's arguments do not match `spelling`.
    """
    if not isinstance(name, str) or not name.isidentifier():
        raise ConfigError(f"register: name should be like a class name, but is {name!r}.")
    if not isinstance(source, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", source):
        raise ConfigError(f"register: source should be like 'my_lab', but is {source!r}.")
    if source in CLOSED_SOURCES:
        raise ConfigError(f"register: the source {source!r} is jaxoptim's. Name your own project.")
    if not isinstance(torch_class, type | str | None):
        raise ConfigError(f"register: torch_class is {torch_class!r}. Pass a class or its path.")

    def add(factory: _Factory) -> _Factory:
        _check_arguments(name, factory, spelling or {})
        OPTIMIZERS.add(source, name, factory, spelling or {}, fixed or {}, torch_class)
        return factory

    return add


def _check_arguments(name: str, factory: Callable[..., Any], spelling: Spelling) -> None:
    parameters = inspect.signature(factory).parameters
    for each in parameters.values():
        if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            raise ConfigError(
                f"{name}'s factory takes {each}. List its arguments explicitly, so that they can "
                "be passed by name."
            )
    if "learning_rate" not in parameters:
        raise ConfigError(f"{name}'s factory has no learning_rate. Give its rate that name.")
    for theirs, ours in spelling.items():
        if (theirs == "lr" or "learning_rate" in parts_of(ours)) and (theirs, ours) != _RATE:
            raise ConfigError(
                f"{name}'s spelling renames the rate, which is always lr. Leave it out."
            )
        for part in (part for part in parts_of(ours) if part not in parameters):
            raise ConfigError(
                f"{name}'s spelling maps {theirs!r} to {part!r}, which its factory does not take. "
                f"{suggestion(str(part), parameters)}"
            )
