"""Shows which parameter went to which tower."""

import collections
import math

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core.errors import ConfigError
from jaxoptim.core.names import Tree, named_leaves
from jaxoptim.core.state import FrozenState, RuleState, find_states
from jaxoptim.core.views import by_parent, leaf_of, shape_at, views_in, with_views
from jaxoptim.transforms.towers import observer


def print_towers(tx: optax.GradientTransformation, params: Tree) -> None:
    """Prints each parameter under its tower, with its shape and optimizer.

    `tx` may have `towers` inside any chain or wrapper. Nothing is allocated.
    """
    paths: dict[str, list[str]] = collections.defaultdict(list)
    token = observer.set(lambda name, tower: paths[name].append(tower))
    try:
        state = jax.eval_shape(lambda params: tx.init(params), params)  # A new trace each time.
    finally:
        observer.reset(token)
    if not paths:
        raise ConfigError("This transformation has no towers. Build it with jaxoptim.towers.")

    rules = {n: rule for s in find_states(state, RuleState) for rule in s.slots for n in s.names}
    rules |= {name: "frozen" for s in find_states(state, FrozenState) for name in s.names}
    shapes = {name: jnp.shape(leaf) for name, leaf in named_leaves(params).items()}
    shapes = with_views(shapes, state, lambda _, index: shape_at(index))
    cut = by_parent(views := views_in(state))
    shapes = {name: shape for name, shape in shapes.items() if name not in cut}
    members = collections.defaultdict(list)
    for name in shapes:
        path = [*(paths[leaf_of(name)] if name in views else ()), *paths[name]]
        members[" > ".join(path) or "(outside the towers)"].append(name)

    width = max(map(len, shapes))
    for tower, names in members.items():
        print(f"{tower}: {sum(math.prod(shapes[name]) for name in names):,} values")
        for name in names:
            print(f"  {name:<{width}}  {rules.get(name, 'optax'):<11}  {shapes[name]}")
