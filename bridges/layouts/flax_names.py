"""The names that Flax may have for a torch weight."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

from bridges.description.notes import Question
from bridges.description.weights import Use, Weight
from bridges.layouts.adapters import adapter_names
from bridges.layouts.conversions import THIRDS
from bridges.layouts.layers import layer_of
from jaxoptim.core.errors import suggestion
from jaxoptim.core.names import lineage, nearest_in

Rename: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None]

Option: TypeAlias = dict[str, tuple[str, ...]]
"""One way to map a weight: the leaves that it fills, each with its possible layouts."""

_SAME = ("same",)
_LEAVES = {
    "weight": ("kernel", "embedding", "scale", "negative_slope"),
    "running_mean": ("mean",),
    "running_var": ("var",),
}
_PROJECTIONS = (THIRDS, ("q_proj", "k_proj", "v_proj"))


def renamer(rename: Rename | None, weights: Sequence[Weight]) -> Callable[[str], str | None]:
    """Returns `rename` as a function. Raises if a key of a mapping matches nothing."""
    if callable(rename):
        return rename
    if not isinstance(rename, Mapping | None):
        raise Question("", "{rename} should be a dict of names, or a function of a name.")
    known = {name for weight in weights for use in weight.uses for name in lineage(use.name)}
    rules = _for_each_number(rename or {}, known)
    for old in rules:
        if old not in known:
            raise Question(
                f"{old!r} is not a module or weight of the torch model. "
                f"{suggestion(old, sorted(known - {''}))}",
                "Correct it in {rename}.",
            )

    def new_name(name: str) -> str | None:
        if (old := nearest_in(name, rules)) is None:
            return name
        new, rest = rules[old], name[len(old) :].lstrip(".")
        return None if new is None else f"{new}.{rest}".strip(".")

    return new_name


def _for_each_number(rules: Mapping[str, str | None], known: set[str]) -> dict[str, str | None]:
    """Expands each `*` in the rules to the numbers that it matches. A rule without a `*` wins."""
    found: dict[str, str | None] = {}
    for old, new in rules.items():
        pattern = re.escape(old).replace(r"\*", r"(\d+)") if "*" in str(old) else None
        matches = [m for name in known if (m := re.fullmatch(pattern, name))] if pattern else []
        if not matches:
            found[old] = new
        for match in matches:
            name = new
            for number in match.groups():
                name = name and name.replace("*", number, 1)
            found.setdefault(match[0], name)
    return found


def options(use: Use, name: str, ndim: int) -> Iterator[Option]:
    """Yields the ways to map a weight that was renamed to `name`, the most likely first."""
    yield from _options(use, name, ndim)
    for other, is_leaf in adapter_names(name):
        if is_leaf:
            yield {other: ("kernel",)}
        else:
            yield from _options(use, other, ndim)


def _options(use: Use, name: str, ndim: int) -> Iterator[Option]:
    module, dot, leaf = name.rpartition(".")
    module += dot
    unknown = ("kernel", "same") if ndim == 2 else ("kernel", "flipped") if ndim > 2 else _SAME
    layer = layer_of(use)
    kernel = layer.kernels or unknown

    if use.name.rpartition(".")[2] == "kernel":  # It already has Flax's layout.
        kernel = _SAME
    if leaf not in ("weight", *_LEAVES["weight"]) and use.name.rpartition(".")[2] == "weight":
        # With a custom name, only the shape shows the weight's layout.
        either = _SAME if ndim < 2 or layer.is_table else (*kernel, "same")
        yield {name: tuple(dict.fromkeys(either))}
    aliases = [module.removesuffix("out_proj.") + "out."] if module.endswith("out_proj.") else []
    for prefix in (module, *aliases):
        for flax_leaf in (leaf, *_LEAVES.get(leaf, ())):
            yield {prefix + flax_leaf: kernel if flax_leaf == "kernel" else _SAME}
    if leaf in ("in_proj_weight", "in_proj_bias"):
        flax_leaf = "kernel" if leaf == "in_proj_weight" else "bias"
        for parts in _PROJECTIONS:
            yield {f"{module}{p}.{flax_leaf}": (t,) for p, t in zip(parts, THIRDS, strict=True)}
        yield {f"{module}in_proj.{flax_leaf}": ("kernel",)}
    if leaf in (separate := ("q_proj_weight", "k_proj_weight", "v_proj_weight")):
        for parts in _PROJECTIONS:
            yield {f"{module}{parts[separate.index(leaf)]}.kernel": ("kernel",)}


def normalized(name: str) -> str:
    """Normalizes a list item's name: torch's `a.0`, NNX's `a.layers.0` and Linen's `a_0`."""
    name = re.sub(r"_(\d+)(?=[._]|$)", r".\1", name)
    return re.sub(r"(^|\.)layers(?=\.\d)", "", name).lstrip(".")
