"""The `inner_states` of many towers: a mapping by tower, over states that are stored in pools."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import optax
from flax import serialization

from jaxoptim.core.errors import TreeError
from jaxoptim.core.names import named_leaves
from jaxoptim.core.pool import Pool


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)
class TowerStates(Mapping[str, Any]):
    """Reads and writes like the dict that `optax.multi_transform` keeps.

    Attributes:
        single: The `optax.MaskedState` of each tower that is in no pool.
        pools: The other towers.
    """

    single: dict[str, Any]
    pools: tuple[Pool, ...]

    def __getitem__(self, tower: str) -> Any:
        for pool in self.pools:
            if tower in pool.members:
                return optax.MaskedState(pool.view(tower))
        return self.single[tower]

    def __setitem__(self, tower: str, state: Any) -> None:
        if tower not in self:
            raise KeyError(tower)
        if tower in self.single:
            self.single = self.single | {tower: state}
            return
        if named_leaves(state).keys() != named_leaves(self[tower]).keys():
            raise TreeError(
                f"The tower {tower!r} shares its state with others, so it cannot take the state of "
                "another kind of optimizer. Use run.with_optimizer, or separate the towers with "
                "state._replace(inner_states=state.inner_states | {tower: new})."
            )

        def changed(pool: Pool) -> Pool:
            # Under jit, nothing shows whether the new count equals the other towers' count.
            return pool.with_own_counts().refilled(pool.split() | {tower: state.inner_state})

        self.pools = tuple(changed(p) if tower in p.members else p for p in self.pools)

    def __contains__(self, tower: object) -> bool:
        return tower in self.single or any(tower in pool.members for pool in self.pools)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted([*self.single, *(t for pool in self.pools for t in pool.members)]))

    def __len__(self) -> int:
        return len(self.single) + sum(len(pool.members) for pool in self.pools)

    def __or__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**self, **other}

    def update(self, other: Any = (), /, **states: Any) -> None:
        """Sets several towers' states, as `dict.update` does."""
        for tower, state in dict(other, **states).items():
            self[tower] = state

    def copy(self) -> "TowerStates":
        """A shallow copy, as `dict.copy` makes."""
        return dataclasses.replace(self)

    def split(self) -> dict[str, Any]:
        """Each tower's state. It is quicker than `dict(self)`, as `Pool.split` masks nothing."""
        pooled = {t: optax.MaskedState(s) for pool in self.pools for t, s in pool.split().items()}
        return dict(sorted((self.single | pooled).items()))

    def refilled(self, states: Mapping[str, Any]) -> "TowerStates":
        """The same pools, with these states for the towers. It is the inverse of `split`."""
        return TowerStates(
            {tower: states[tower] for tower in self.single},
            tuple(p.refilled({t: states[t].inner_state for t in p.members}) for p in self.pools),
        )


# Flax's msgpack files hold each tower's own state, whether or not it is in a pool.
serialization.register_serialization_state(
    TowerStates,
    lambda states: serialization.to_state_dict(dict(states)),
    lambda states, saved: states.refilled(serialization.from_state_dict(dict(states), saved)),
)
