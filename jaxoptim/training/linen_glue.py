"""A Linen `TrainState` that passes extra arguments on to the optimizer."""

import dataclasses
from typing import Any, Self

from flax.training import train_state

from jaxoptim.core.names import Tree
from jaxoptim.core.optax_adapter import step


class TrainState(train_state.TrainState):
    """Flax's `TrainState`, extended to pass keywords such as `active=` to the optimizer."""

    def apply_gradients(self, *, grads: Tree, **keywords: Any) -> Self:
        """Takes a step. Keywords that name a field replace that field. The others go to `tx`."""
        names = {field.name for field in dataclasses.fields(self)}
        fields = {name: keywords.pop(name) for name in names & set(keywords)}
        params, opt_state = step(self.tx, grads, self.opt_state, self.params, **keywords)
        return self.replace(step=self.step + 1, params=params, opt_state=opt_state, **fields)
