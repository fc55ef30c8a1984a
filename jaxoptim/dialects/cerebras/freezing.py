"""The model's `freeze`: regular expressions for the modules and parameters that do not train."""

import itertools
import re
from collections.abc import Collection, Sequence

from jaxoptim.core.errors import TreeError
from jaxoptim.core.globs import escape
from jaxoptim.dialects.facts import require_fact
from jaxoptim.dialects.messages import KeyPath, error_at
from jaxoptim.recipe.group import Group

_WEIGHTS = ("weight", "kernel", "scale", "embedding")
# "$" ends a glob, so that Flax's weight name `embedding` does not match a module `embeddings`.
_FLAX_LEAVES = [f".{leaf}$" for leaf in _WEIGHTS[1:]]
_PART = re.compile(
    r"\((?:\?:)?(?P<choice>[^()?]*)\)|(?P<set>\[\^?[\w-]+\])"
    r"|(?P<special>(?:\\?\.|\.\*)weight\b|\.[*+]|\\d\+?|\\\.(?=[\d\[(]|\\d)|\.)"
    r"|(?P<plain>(?!\bweight\b)[\w/-]|\\[._/-])"  # Any other `weight` needs the real names.
)
# For each part of a regex: one glob that matches at least as much, and globs that match it exactly.
_SPECIAL = {
    ".": ("?", ["?"]),
    ".*": ("*", ["*"]),
    ".+": ("?*", ["?*"]),
    r"\.": ("[._]", ["[._]"]),  # Before an index, which Linen writes as `layers_0`.
    r"\d": ("[0-9]", ["[0-9]"]),
    r"\d+": ("[0-9]*", ["[0-9]" * digits for digits in (1, 2, 3, 4)]),
    **dict.fromkeys((".weight", r"\.weight"), (".*", [".weight", *_FLAX_LEAVES])),
    ".*weight": ("*", ["*weight", *(f"*{leaf}" for leaf in _FLAX_LEAVES)]),
}
_MAX_GLOBS = 1000


def frozen_group(patterns: Sequence[str], names: Collection[str] | None, at: KeyPath) -> Group:
    """The group of the frozen parameters. Its last list of globs matches exactly these.

    If `names` is None, the patterns are converted to globs. In both cases, a pattern that matches
    nothing is an error, as in Cerebras.
    """
    covering: list[str] = []
    exact: list[str] = []
    for index, pattern in enumerate(patterns):
        try:
            compiled = re.compile(pattern)
        except (re.error, OverflowError) as error:
            complaint = f"is not a regular expression: {error}. Correct it"
            raise error_at((*at, index), complaint) from None
        if names is None:
            for choice in re.split(r"\|(?![^(]*\))", pattern):
                cover, globs = require_fact(_as_globs(choice), "params", (*at, index))
                covering.append(cover)
                exact += globs
        elif matches := [name for name in names if any(map(compiled.search, _name_variants(name)))]:
            # Linen's variables have one level more than the parameters that are trained.
            exact += [escape(n) for name in matches for n in (name, name.removeprefix("params."))]
        else:
            raise TreeError(f"The freeze pattern {pattern!r} matches no parameter. Correct it.")
    globs = list(dict.fromkeys(exact))
    if names is None:
        return Group("frozen", None, params=covering, within=[globs])
    return Group("frozen", None, params=globs, optional=True)


def _name_variants(name: str) -> list[str]:
    """The names of a parameter and of its module, in Flax's style and in torch's."""
    module, _, leaf = name.removeprefix("params.").rpartition(".")
    modules = [module, re.sub(r"_(?=\d+(\.|$))", ".", module)]
    leaves = [leaf, "weight"] if leaf in _WEIGHTS else [leaf]
    return [name, *modules, *(f"{module}.{leaf}" for module in modules for leaf in leaves)]


def _as_globs(pattern: str) -> tuple[str, list[str]] | None:
    """A glob that covers `pattern`, and globs that match it exactly. None if there are none."""
    start = "" if pattern.startswith("^") else "*"
    ends = ["", *(f".{leaf}" for leaf in (*_WEIGHTS, "bias"))] if pattern.endswith("$") else ["*"]
    if (inner := _parts_as_globs(pattern.removeprefix("^").removesuffix("$"))) is None:
        return None
    cover, *globs = (
        re.sub(r"\*+", "*", start + glob.partition("$")[0])
        for glob in (f"{inner[0]}*", *map("".join, itertools.product(inner[1], ends)))
    )
    return cover, globs


def _parts_as_globs(pattern: str) -> tuple[str, list[str]] | None:
    cover, globs, position = "", [""], 0
    while position < len(pattern):
        if (part := _PART.match(pattern, position)) is None:
            return None
        if part["choice"] is not None:
            choices = [_parts_as_globs(choice) for choice in part["choice"].split("|")]
            if None in choices:
                return None
            wide, exact = "*", [glob for choice in choices if choice for glob in choice[1]]
        elif part["special"]:
            wide, exact = _SPECIAL[part["special"]]
        else:
            wide = part["set"].replace("^", "!") if part["set"] else part["plain"][-1]
            exact = [wide]
        cover, position = cover + wide, part.end()
        globs = [start + end for start in globs for end in exact]
        if len(globs) > _MAX_GLOBS:
            return None
    return cover, globs
