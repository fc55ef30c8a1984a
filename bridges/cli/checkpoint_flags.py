"""The flags of the commands that read a checkpoint, as arguments of `bridges.load`."""

import contextlib
import importlib
import inspect
import json
import pathlib
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import typer

from bridges.description.notes import Question
from jaxoptim.core.errors import ConfigError, JaxoptimError
from jaxoptim.dialects.reading import read_config
from jaxoptim.dialects.schema import unquoted
from jaxoptim.recipe.recipe import Recipe

Checkpoint = Annotated[str, typer.Argument(help="A checkpoint's file or folder, or a gs:// path.")]
With = Annotated[
    list[str] | None,
    typer.Option("--with", metavar="FILE", help="Another file of the same checkpoint. Repeatable."),
]
Weights = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY", help="The key of the trained weights. Repeatable."),
]


def as_flag(argument: str, *value: Any) -> str:
    """Formats an argument of `bridges.load`, and its suggested value, as a command-line flag."""
    flag = f"--{argument.replace('_', '-')}"
    match value:
        case (dict() as mapping,):
            return " ".join(
                f"{flag} {shlex.quote(f'{k}={v or str()}')}" for k, v in mapping.items()
            )
        case (False | None,):
            return f"{flag} none"
        case ([],):
            return f"{flag} ''"
    return " ".join([flag, *(shlex.quote(str(each)) for each in value)])


@contextlib.contextmanager
def naming_flags() -> Iterator[None]:
    """Makes the remedies in errors name flags instead of Python keywords."""
    try:
        yield
    except Question as error:
        raise JaxoptimError(error.formatted(as_flag)) from None


def pairs(flag: str, items: Sequence[str] | None) -> dict[str, str]:
    """Parses repeated `KEY=VALUE` items into a dict."""
    for item in items or ():
        if "=" not in item:
            raise ConfigError(f"{flag} has {item!r}. Write it as KEY=VALUE.")
    return {key: value for key, _, value in (item.partition("=") for item in items or ())}


def values(flag: str, items: Sequence[str] | None) -> dict[str, Any]:
    """Like `pairs`, but parses each value as JSON if possible."""
    return {key: parse_value(text) for key, text in pairs(flag, items).items()}


def parse_value(text: str) -> Any:
    """Parses the value of a flag as JSON, or else as plain text."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return unquoted(text)


def read_names(text: str | None) -> Any:
    """Parses `--names`: names or `INDEX=NAME` items, inline or in a text or JSON file."""
    if text is None:
        return None
    try:
        text = pathlib.Path(text).read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:  # The text is then the names, unless it looks like a file name.
        if text.endswith((".txt", ".json")):
            raise ConfigError(f"--names cannot read {text}: {error.strerror}.") from None
    if text.lstrip().startswith(("[", "{")):
        try:
            return json.loads(text)
        except ValueError as error:
            raise ConfigError(f"--names is not valid JSON: {error}.") from None
    names = [name.strip() for name in re.split(r"[,\n]", text) if name.strip()]
    return pairs("--names", names) if any("=" in name for name in names) else names


def read_recipe(path: pathlib.Path, facts: dict[str, Any]) -> Recipe:
    """Reads a file from `Recipe.to_json`, or a config of a supported source."""
    with path.open("rb") as file:
        is_ours = re.match(rb'\s*\{\s*"format": \d+,\s*"recipe"', file.read(100))
    return Recipe.from_json(path.read_bytes()) if is_ours else read_config(path, **facts)


def function(flag: str, target: str) -> Any:
    """Imports the user's `module:function`. The current folder is searched too."""
    module, _, name = target.partition(":")
    sys.path.append("")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"{flag} is {target!r}: {error}. Write it as MODULE:FUNCTION.") from None
    finally:
        sys.path.remove("")


def built_model(flag: str, target: str) -> Any:
    """Calls the user's `module:function`, which builds a model."""
    build = function(flag, target)
    try:
        inspect.signature(build).bind()
    except TypeError as error:
        raise ConfigError(
            f"{flag} is {target!r}: {error}. Name a function that takes no arguments and returns "
            "the model."
        ) from None
    return build()
