"""Globs over parameter names: `*` also matches dots, and a leading `!` excludes."""

import fnmatch
import re
from collections.abc import Collection, Iterable, Iterator

from jaxoptim.core.errors import TreeError, suggestion
from jaxoptim.core.names import Tree, lineage
from jaxoptim.core.part import Names, whole_of
from jaxoptim.core.views import MARK

_WILDCARD = re.compile(r"[*?[]")


def escape(name: str) -> str:
    """The glob that matches `name` and nothing else."""
    escaped = _WILDCARD.sub(r"[\g<0>]", name)
    # A bare "!" would exclude and "[!]" would negate, so NUL, which no name has, goes before it.
    return f"[\0!]{escaped[1:]}" if name.startswith("!") else escaped


def _matches(glob: str, names: Collection[str]) -> Iterator[str]:
    """Yields the names that match. A glob that matches a leaf also matches that leaf's views."""
    views = f"{glob}.{MARK}"
    prefix = _WILDCARD.split(glob, maxsplit=1)[0]
    if prefix == glob and glob in names:  # A migrated run lists each of its parameters.
        return iter([glob])
    some = names.starting_with(prefix) if isinstance(names, Names) else names
    if prefix == glob:
        return (name for name in some if name.startswith(views))
    return (n for n in some if fnmatch.fnmatchcase(n, glob) or fnmatch.fnmatchcase(n, f"{views}*"))


def matching(globs: Collection[str], names: Collection[str]) -> set[str]:
    """The names that a glob includes and none excludes. Exclusions alone start from all names."""
    includes = [glob for glob in globs if not glob.startswith("!")]
    excludes = [glob[1:] for glob in globs if glob.startswith("!")]
    if excludes and not includes:
        includes = ["*"]
    included = {name for glob in includes for name in _matches(glob, names)}
    return included - {name for glob in excludes for name in _matches(glob, names)}


def check_globs(globs: Iterable[str], tree: Tree, role: str) -> None:
    """Raises if a glob matches no parameter of `tree`, those of other towers included."""
    names = whole_of(tree).names
    if not names:  # optax.tree_map_params probes with a tree that has no leaves.
        return
    for glob in globs:
        glob = glob.removeprefix("!")
        if next(_matches(glob, names), None) is None:
            raise TreeError(
                f"The {role} pattern {glob!r} matches no parameter. "
                f"{suggestion(glob, _useful_globs(names))}"
            )


def _useful_globs(names: Collection[str]) -> list[str]:
    modules = (f"{m}.*" for name in names for m in lineage(name) if m and m != name)
    kinds = (f"*.{name.rpartition('.')[2]}" for name in names if "." in name)
    return [*names, *modules, *kinds]
