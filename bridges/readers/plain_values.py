"""Unwraps pickled objects that contain only plain values."""

import math
import re
from typing import Any

import numpy as np

from bridges.readers.limits import NESTING
from bridges.readers.placeholders import Placeholder, fields

_MOST_ENTRIES = 1000
_REFERENCE = re.compile(r"\$\{(\.*)([\w.\[\]-]+)\}")


def with_plain_values(content: Any, unknown: set[str]) -> Any:
    """Unwraps `content` in place, and adds the classes of the remaining objects to `unknown`.

    This runs after unpickling, because a config's node is saved before its parent is complete.
    """
    done: dict[int, tuple[Any, Any]] = {}  # Holding each node keeps its id from being reused.

    def visit(node: Any, level: int) -> Any:
        if not isinstance(node, dict | list | tuple | Placeholder) or level > NESTING:
            return node
        if id(node) not in done:
            done[id(node)] = node, node
            done[id(node)] = node, convert(node, level + 1)
        return done[id(node)][1]

    def convert(node: Any, level: int) -> Any:
        if isinstance(node, tuple):
            return tuple([visit(item, level) for item in node])
        if isinstance(node, list):
            node[:] = [visit(item, level) for item in node]
        elif isinstance(node, dict):
            items = {_plain_key(key): visit(item, level) for key, item in node.items()}
            node.clear()
            dict.update(node, items)
        elif (value := _unwrapped(node)) is not node:
            return visit(value, level)
        elif node.arguments is not None:
            unknown.add(f"{node.name} ({node.tensor_kind})" if node.tensor_kind else node.name)
            node.state, node.entries = visit((node.state, node.entries), level)
        return node

    return visit(content, 1)


def _plain_key(key: Any) -> Any:
    is_plain = isinstance(key, Placeholder) and isinstance(key.value, float | int | str)
    return key.value if is_plain else key


def _unwrapped(node: Placeholder) -> Any:
    if node.value is not None and not node.entries:
        return node.value
    if node.name.endswith("multiarray._reconstruct") and isinstance(node.state, tuple):
        _, shape, dtype, is_fortran, data = node.state
        return numpy_values(dtype, data, shape, "F" if is_fortran else "C")
    # A node of a config tree, as OmegaConf and Hydra make them.
    for key in ("_content", "_val"):
        if {key, "_parent"} <= fields(node).keys():
            value = fields(node)[key]
            if isinstance(value, str) and (reference := _REFERENCE.fullmatch(value)):
                return _referent(node, len(reference[1]), reference[2]) or value
            return value.copy() if isinstance(value, dict | list) else value
    return node


def _referent(node: Placeholder, dots: int, path: str) -> Any:
    """Returns the node that `${a.b}` names from the root, or `${..a.b}` from a parent node."""
    found: Any = node
    for _ in range(dots or NESTING):
        found = fields(found).get("_parent") or found
    for key in re.findall(r"[\w-]+", path):
        children = fields(found).get("_content")
        children = dict(enumerate(children)) if isinstance(children, list | tuple) else children
        found = {str(name): child for name, child in fields(children).items()}.get(key)
    return found


def numpy_values(dtype: Placeholder, data: Any = b"", shape: Any = (), order: Any = "C") -> Any:
    """Decodes a NumPy scalar or small array to plain values. Others become placeholders."""
    code = dtype.arguments[0] if dtype.arguments else None
    is_plain = isinstance(code, str) and re.fullmatch(r"[biufcU][1-9]\d{0,3}", code)
    is_small = math.prod(max(int(length), 1) for length in shape) <= _MOST_ENTRIES
    if not is_plain or not is_small or order not in ("C", "F"):
        return Placeholder("numpy.ndarray" if shape else "numpy.generic", ())
    data = data.encode("latin1") if isinstance(data, str) else data
    entries = np.frombuffer(data, np.dtype(code).newbyteorder(dtype.state[1]))
    return entries.reshape(shape, order=order).tolist()
