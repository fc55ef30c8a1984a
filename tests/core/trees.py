"""Trees of every kind and shape, and masks in every form."""

import collections

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx
from flax.core import FrozenDict

from jaxoptim.core.globs import escape
from jaxoptim.core.names import map_named, named_leaves

Pair = collections.namedtuple("Pair", ["count", "value"])
KEYS = [
    "w",
    "a.b",
    "x/y",
    "é中",
    "*",
    "!n",
    "[0]",
    "?",
    "0",
    " ",
    "",
    "params",
    "a:b@c#2",
    "%",
    "..",
]
SHAPES = [(), (0,), (2, 0), (3,), (2, 3), (2, 3)]


def _node(rng, depth, shapes):
    def children():
        return [_node(rng, depth + 1, shapes) for _ in range(rng.choice([0, 1, 2, 2, 3]))]

    def keyed(keys=KEYS):
        return dict(zip(rng.sample(keys, 3), children(), strict=False))

    def leaf():
        return jnp.full(rng.choice(shapes), rng.uniform(0.5, 2), jnp.float32)

    containers = [
        keyed,
        lambda: keyed([-1, 0, 2, 10]),
        lambda: collections.OrderedDict(keyed()),
        lambda: FrozenDict(keyed()),
        lambda: nnx.State({key: nnx.Param(leaf()) for key in rng.sample(KEYS, 2)}),
        children,
        lambda: tuple(children()),
        lambda: Pair(_node(rng, depth + 1, shapes), _node(rng, depth + 1, shapes)),
    ]
    leaves = [leaf, leaf, leaf, lambda: None, lambda: nn.Partitioned(leaf(), ())]
    return rng.choice(containers if rng.random() < [0.9, 0.5, 0.3, 0][depth] else leaves)()


def draw_tree(rng, shapes=SHAPES):
    """A tree whose leaves have different names. It may be a bare leaf, or have none."""
    while True:
        tree = _node(rng, 0, shapes)
        if tree is not None and len(set(names := _names(tree))) == len(names):
            return tree


def _names(tree):
    return jax.tree.leaves(map_named(lambda name, _: name, tree))


def draw_mask(rng, tree):
    """The names that it picks, and a mask."""
    flags = {name: rng.random() < 0.5 for name in named_leaves(tree)}
    mirror = map_named(lambda name, _: flags[name], tree)
    picked = [name for name in flags if flags[name]]
    forms = [mirror, flags, lambda _: mirror, [escape(name) for name in picked]]
    forms.append(["*", *(f"!{escape(name)}" for name in flags if name not in picked)])
    return picked, rng.choice(forms)
