"""Small random damage to nested data and to bytes, like that from editing, merging or copying."""

import copy
import math
import os

WIDTH = int(os.environ.get("JAXOPTIM_TRIALS", "1"))
"""Multiplies the number of trials in each property test."""

ODD_VALUES = [
    *(None, True, False, 0, -1, 1, 3, 0.5, -0.5, 2**31, 10**30, 1e-320, 1e308, math.inf, math.nan),
    *("", "x", "1e-3", "*", [], [None], [1, 2], ["x"], [[]], [{}], {}, {"x": 1}, {1: 2}),
]


def _places(node, path=()):
    keys = node if isinstance(node, dict) else range(len(node)) if _is_list(node) else ()
    for key in keys:
        yield (*path, key)
        yield from _places(node[key], (*path, key))


def _is_list(node):
    return isinstance(node, list | tuple)


def _at(node, path):
    for key in path:
        node = node[key]
    return node


def _edited(node, path, edit):
    """A copy in which `edit(container, key)` has changed the place at `path`."""
    copied = list(node) if _is_list(node) else copy.copy(node)
    if len(path) == 1:
        edit(copied, path[0])
    else:
        copied[path[0]] = _edited(node[path[0]], path[1:], edit)
    return tuple(copied) if isinstance(node, tuple) else copied


def mangled(rng, data, values=ODD_VALUES):
    """What was done, and a copy of `data` with one entry replaced, dropped, renamed or repeated."""
    places = list(_places(data))
    path, harm = rng.choice(places), rng.choice(["odd"] * 5 + ["moved", "boxed", "dropped", "key"])
    value = {
        "odd": rng.choice(values),
        "moved": _at(data, rng.choice(places)),
        "boxed": [_at(data, path)],
    }.get(harm)

    def edit(container, key):
        if harm == "dropped":
            del container[key]
        elif harm != "key":
            container[key] = value
        elif isinstance(container, list):
            container.insert(key, container[key])
        else:
            container[rng.choice([f"{key}x", str(key).upper(), "", 7, None])] = container.pop(key)

    return f"{path} {harm}: {value!r:.80}", _edited(data, path, edit)


def damaged(rng, data):
    """What was done, and `data` with a bit flipped, or with a span zeroed, dropped or repeated."""
    at, length = rng.randrange(len(data)), rng.choice([1, 8, 64])
    harm, span = rng.choice(["flipped"] * 4 + ["zeroed", "dropped", "repeated", "cut"]), data[at:]
    tail = {
        "flipped": bytes([span[0] ^ 1 << rng.randrange(8)]) + span[1:],
        "zeroed": bytes(len(span[:length])) + span[length:],
        "dropped": span[length:],
        "repeated": span[:length] + span,
        "cut": b"",
    }[harm]
    return f"{harm} at byte {at}", data[:at] + tail
