"""An optimizer for each part of a model."""

import contextvars
import copy
import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import optax

from jaxoptim.core.errors import ConfigError, TreeError, listing
from jaxoptim.core.globs import check_globs, matching
from jaxoptim.core.gradients import pair_up
from jaxoptim.core.names import Tree, map_named, named_leaves, with_leaves
from jaxoptim.core.optax_adapter import stage_of
from jaxoptim.core.part import Names
from jaxoptim.core.pool import Pool
from jaxoptim.core.stage import Stage
from jaxoptim.core.state import check_kind
from jaxoptim.core.tower_states import TowerStates
from jaxoptim.transforms.joint_norm import norm_of, reads_joint_norm
from jaxoptim.transforms.pooling import as_one_tower, new_pools

DEFAULT = "default"
# Up to this many towers, separate states cost a step little, and keep optax's own structure.
MAX_UNPOOLED = 8

observer: contextvars.ContextVar[Callable[[str, str], None] | None] = contextvars.ContextVar(
    "observer", default=None
)
"""`init` calls this with each (parameter, tower), also for towers inside any wrapper."""


def towers(
    transforms: Mapping[Any, optax.GradientTransformation],
    default: optax.GradientTransformation | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Gives each parameter to one transformation, by name, through `optax.multi_transform`.

        jaxoptim.towers({"heads.*": adam(1e-3), "embed.*": frozen()}, default=adamw(1e-4))

    A name is the tree path joined by dots. `init` raises if a pattern matches nothing, if two
    towers claim a parameter, or if none does. `print_towers` shows where each went.

    Args:
        transforms: A glob, or a tuple of globs, for each transformation. `*` also crosses dots,
            and a glob that starts with `!` excludes: `("encoder.*", "!*.bias")`.
        default: The transformation for the parameters that no tower claims.
    """
    if not isinstance(transforms, Mapping):
        raise ConfigError(
            f"towers takes a dict from globs to transformations, not {transforms!r:.60}."
        )
    listed = []
    for key, tx in transforms.items():
        globs = (key,) if isinstance(key, str) else key
        if not (isinstance(globs, tuple) and globs and all(isinstance(g, str) for g in globs)):
            raise ConfigError(f"A tower's key is a glob or a tuple of globs, not {key!r}.")
        name = " ".join(globs)
        listed.append(
            Tower(f"[{name[0]}]{name[1:]}" if name == DEFAULT else name, Claim(globs), tx)
        )
    if default is not None:
        listed.append(Tower(DEFAULT, Claim(None), default))
    return Towers(listed).as_optax()


class Claim(NamedTuple):
    """The parameters that a tower asks for.

    Attributes:
        globs: What they match. Without globs, the tower takes those that are left.
        within: Further lists of globs, each of which they must match too.
        optional: Whether a glob may match nothing.
    """

    globs: Sequence[str] | None
    within: Sequence[Sequence[str]] = ()
    optional: bool = False

    def among(self, names: Collection[str]) -> set[str]:
        for globs in (self.globs or (), *self.within):
            names = matching(globs, names)
        return set(names)


class Tower(NamedTuple):
    name: str
    claim: Claim
    tx: optax.GradientTransformation


def assign(
    claims: Mapping[str, Claim], names: Collection[str], way_out: str | None = None
) -> dict[str, str]:
    """The tower of each parameter. `way_out` ends the error for one that no tower claims."""
    owners: dict[str, str] = {}
    names = Names(names)
    for tower, claim in claims.items():
        for name in sorted(claim.among(names)):
            if name in owners:
                raise TreeError(
                    f"The towers {owners[name]!r} and {tower!r} both claim {name!r}. Narrow one "
                    f"pattern, or exclude it from one with a tuple of globs and {'!' + name!r}."
                )
            owners[name] = tower
    left = [name for name in names if name not in owners]
    default = next((tower for tower, claim in claims.items() if claim.globs is None), None)
    if default is not None:
        return owners | dict.fromkeys(left, default)
    if left:
        way_out = way_out or "Add a pattern or default=; jaxoptim.frozen() leaves them untrained."
        raise TreeError(f"No tower claims {listing(left)}. {way_out}")
    return owners


class Towers(Stage):
    def __init__(self, listed: Sequence[Tower], way_out: str | None = None) -> None:
        self.way_out = way_out
        self.claims = {tower.name: tower.claim for tower in listed}
        self.stages = {tower.name: stage_of(tower.tx) for tower in listed}
        if not listed or len(self.claims) < len(listed):
            names = [tower.name for tower in listed]
            raise ConfigError(f"Give at least one tower, and each its own name, not {names}.")

    def init(self, params: Tree) -> Any:
        required = (claim.globs or () for claim in self.claims.values() if not claim.optional)
        check_globs(itertools.chain(*required), params, "tower")
        owners = assign(self.claims, named_leaves(params), self.way_out)
        if (report := observer.get()) is not None:
            for name, tower in owners.items():
                report(name, tower)
        pools = new_pools(self.stages, owners, params) if len(self.stages) > MAX_UNPOOLED else ()
        states = self._partition("update", owners, pools, params, None).init(params).inner_states
        return _state(states, pools)

    def update(
        self, updates: Tree, state: Any, params: Tree = None, **extra: Any
    ) -> tuple[Tree, Any]:
        return self._run("update", updates, state, params, extra)

    def step(self, grads: Tree, state: Any, params: Tree, **extra: Any) -> tuple[Tree, Any]:
        # multi_transform only routes and merges trees, so it carries new parameters just as well.
        return self._run("step", grads, state, params, extra)

    def parts(self) -> Sequence[Stage]:
        return list(self.stages.values())

    def with_parts(self, parts: Sequence[Stage]) -> Stage:
        other = copy.copy(self)
        other.stages = dict(zip(self.stages, parts, strict=True))
        return other

    def _check(self, state: Any) -> None:
        check_kind(state, optax.MultiTransformState, "towers")
        if odd := sorted(set(state.inner_states) ^ set(self.stages)):
            raise TreeError(
                f"The towers and their state differ in {listing(odd)}. Call init again."
            )

    def _run(
        self, method: str, grads: Tree, state: Any, params: Tree, extra: dict[str, Any]
    ) -> tuple[Tree, Any]:
        self._check(state)
        tree = grads if params is None else params
        owners = assign(self.claims, named_leaves(tree), self.way_out)
        readers = {name for name, stage in self.stages.items() if reads_joint_norm(stage)}
        if readers and "joint_norm" not in extra:
            names = {name for name in owners if owners[name] in readers}
            extra["joint_norm"] = norm_of(grads, params, extra.get("active"), names)

        states = state.inner_states
        pools = states.pools if isinstance(states, TowerStates) else ()
        if pools:
            states = states.single | {pool.towers[0]: optax.MaskedState(pool) for pool in pools}
        result, state = self._partition(method, owners, pools, tree, params).update(
            _shaped_like(params, grads), optax.MultiTransformState(states), params, **extra
        )
        return result, _state(state.inner_states, pools)

    def _partition(
        self,
        method: str,
        owners: Mapping[str, str],
        pools: Sequence[Pool],
        tree: Tree,
        params: Tree,
    ) -> Any:
        """The `multi_transform` in which each pool is one tower, named after its first member."""
        first: dict[str, str] = {}
        for pool in pools:
            first |= dict.fromkeys(pool.members, pool.towers[0])
        labels = map_named(lambda name, _: first.get(owners[name], owners[name]), tree)
        transforms: dict[Any, Any] = {
            name: optax.GradientTransformationExtraArgs(
                stage.init, _seeing_all(params, getattr(stage, method))
            )
            for name, stage in self.stages.items()
            if name not in first
        }
        for pool in pools:
            transforms[pool.towers[0]] = as_one_tower(pool, self.stages, owners, method)
        return optax.multi_transform(transforms, lambda _: labels)


def _state(states: Mapping[Any, Any], pools: Sequence[Pool]) -> optax.MultiTransformState:
    """The state that users see, given the states of `Towers._partition`."""
    single = dict(states)
    pools = tuple(single.pop(pool.towers[0]).inner_state for pool in pools)
    inner_states: Any = TowerStates(single, pools) if pools else single
    return optax.MultiTransformState(inner_states)


def _shaped_like(params: Tree, grads: Tree) -> Tree:
    """`grads` in the containers of `params`, which multi_transform's labels have."""
    if params is None:
        return grads
    gradients = pair_up(grads, params, None)
    return map_named(lambda name, _: gradients[name].grad, params)


def _seeing_all(all_params: Tree, update: Callable[..., Any]) -> Any:
    """`update`, with a `value_fn` that fills in the other towers' parameters."""

    def wrapped(grads: Tree, state: Any, params: Tree = None, **extra: Any) -> Any:
        if (value_fn := extra.get("value_fn")) is not None:

            @functools.wraps(value_fn)
            def of_some(some: Tree, **keywords: Any) -> Any:
                return value_fn(with_leaves(all_params, named_leaves(some)), **keywords)

            extra["value_fn"] = of_some
        return update(grads, state, params, **extra)

    return wrapped
