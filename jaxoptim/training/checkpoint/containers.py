"""A tree's containers as JSON, so that a restore needs no target tree and runs no stored code."""

import collections
import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
from flax import nnx
from flax.core import FrozenDict, meta
from jax.sharding import PartitionSpec

from jaxoptim.core.data import decode, encode
from jaxoptim.core.errors import ConfigError
from jaxoptim.core.named_state import children
from jaxoptim.core.names import Tree

_LEAF = 0
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "FrozenDict": FrozenDict,
    "nnx.State": nnx.State,
}
_BOXES: dict[str, Any] = {
    "Partitioned": nn.Partitioned,
    "LogicallyPartitioned": nn.LogicallyPartitioned,
}
_KINDS = {cls: kind for kind, cls in (_SEQUENCES | _MAPPINGS | _BOXES).items()}
_SPEC = "@spec"


def is_leaf(node: Any) -> bool:
    """Whether `node` is not a container."""
    return jax.tree_util.all_leaves([node])


def describe(node: Tree) -> Any:
    """The containers of a tree. A container of an unknown class is described as a dict."""
    kind = _KINDS.get(type(node))
    if node is None or is_leaf(node):
        return None if node is None else _LEAF
    if kind in _SEQUENCES:
        return {"kind": kind, "items": [describe(item) for item in node]}
    if isinstance(node, nnx.Variable):
        return {
            "kind": "nnx.Variable",
            "classes": [_class_name(c) for c in type(node).__mro__ if issubclass(c, nnx.Variable)],
            "metadata": _plain_entries(node.get_metadata()),
            "value": describe(children(node)[0][1]),
        }
    if kind in _BOXES:
        fields = {f.name: getattr(node, f.name) for f in dataclasses.fields(node)}
        return {
            "kind": kind,
            "value": describe(fields.pop("value")),
            "metadata": _plain_entries(fields),
        }
    if isinstance(node, meta.AxisMetadata):
        return describe(children(node)[0][1])
    items = [[_key(entry), describe(child)] for entry, child in children(node)]
    if len({type(key) for key, _ in items}) > 1:  # JAX sorts a dict's keys.
        items = [[str(key), child] for key, child in items]
    return {"kind": kind or "other", "class": type(node).__name__, "items": items}


def rebuild(description: Any, unknown: set[str]) -> Tree:
    """The tree that `describe` saw, with 0 for each leaf. Adds to `unknown` what became a dict."""
    if description is None or description == _LEAF:
        return description
    kind = description["kind"]
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](rebuild(item, unknown) for item in description["items"])
    if kind == "nnx.Variable" or kind in _BOXES:
        value = rebuild(description["value"], unknown)
        metadata = {key: _decoded(entry) for key, entry in description["metadata"].items()}
        if kind in _BOXES:
            return _BOXES[kind](value, **metadata)
        # A newer Flax needs entries that the one which saved the variable did not have.
        metadata = {**nnx.Variable(None).get_metadata(), **metadata}
        return _variable_class(description["classes"], unknown).from_metadata(value, metadata)
    if kind == "other":
        unknown.add(description["class"])
    items = {key: rebuild(child, unknown) for key, child in description["items"]}
    return _MAPPINGS.get(kind, dict)(items)


def _key(entry: Any) -> str | int:
    key: Any = getattr(entry, "key", getattr(entry, "idx", None))
    return key if type(key) in (str, int) else jax.tree_util.keystr((entry,), simple=True)


def _plain_entries(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that JSON holds. A mesh or a hook belongs to the process that made it."""
    plain = {}
    for key, value in metadata.items():
        with contextlib.suppress(ConfigError):
            plain[key] = encode(
                {_SPEC: tuple(value)} if isinstance(value, PartitionSpec) else value
            )
    return plain


def _decoded(entry: Any) -> Any:
    value = decode(entry)
    return PartitionSpec(*value[_SPEC]) if isinstance(value, dict) and _SPEC in value else value


def _class_name(cls: type) -> str:
    """Flax moves its classes between modules, so their public names are stored."""
    if getattr(nnx, cls.__name__, None) is cls:
        return f"nnx.{cls.__name__}"
    return f"{cls.__module__}.{cls.__qualname__}"


def _variable_class(names: list[str], unknown: set[str]) -> Any:
    """The first of a class and its bases that this process has defined. Nothing is imported."""
    classes: list[type] = [nnx.Variable]
    for cls in classes:
        classes.extend(type.__subclasses__(cls))
    defined = {_class_name(cls): cls for cls in classes}
    if names[0] not in defined:
        unknown.add(names[0])
    return next((defined[name] for name in names if name in defined), nnx.Variable)
