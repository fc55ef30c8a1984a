"""Removes the parts that wrappers add to the names of weights."""

import collections
from collections.abc import Collection, Iterable

WRAPPER_LEVELS = {
    "_orig_mod",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "_forward_module",
}


def bare(name: str, *, keep_module: bool = False) -> str:
    """Returns `name` without the levels that DataParallel, `torch.compile` and FSDP add."""
    *modules, leaf = name.split(".")
    kept = (m for m in modules if m not in WRAPPER_LEVELS and (keep_module or m != "module"))
    return ".".join([*kept, leaf])


def bare_names(names: Collection[str]) -> dict[str, str]:
    """Maps each name to its bare form. Keeps "module" where two names would become the same."""
    counts = collections.Counter(map(bare, names))
    short = {name: bare(name, keep_module=counts[bare(name)] > 1) for name in names}
    counts = collections.Counter(short.values())
    return {name: new if counts[new] == 1 else name for name, new in short.items()}


def common_prefix(inner: Collection[str], outer: Iterable[str]) -> str | None:
    """Returns the prefix under which `outer` has all of `inner`, if there is exactly one."""
    names, first = set(outer), next(iter(inner), "")
    if names.issuperset(inner):
        return ""
    prefixes = [name.removesuffix(first) for name in names if name.endswith(f".{first}")]
    fitting = [prefix for prefix in prefixes if all(prefix + name in names for name in inner)]
    return fitting[0] if len(fitting) == 1 else None
