"""Makes a step over many small parameters cheaper."""

import dataclasses
from typing import Any

import optax

from jaxoptim.core.fields import PositiveCount, checked
from jaxoptim.core.names import Tree, named_leaves
from jaxoptim.core.optax_adapter import stage_of
from jaxoptim.core.stacks import alike
from jaxoptim.core.stage import Method, Stage, Wrapper
from jaxoptim.core.state import RuleState, map_states, pooled_like, unless_empty, unpooled

MAX_SIZE = 2**14


def packed(
    tx: optax.GradientTransformation, max_size: int = MAX_SIZE
) -> optax.GradientTransformationExtraArgs:
    """`tx`, with the slots of small parameters of one shape stacked into one array.

    With hundreds of small leaves, a step spends its time on handling arrays and not on arithmetic.
    Params and gradients keep their trees. Step counts, masks, `active=` and a rule's norms stay
    those of each parameter, and a checkpoint is the same with and without packing.

    Args:
        tx: Any transformation. jaxoptim's optimizers in it are packed, inside any wrapper,
            except Adafactor and L-BFGS.
        max_size: The most values that a packed parameter may have. Packing copies parameters and
            gradients at each step, which costs too much for large ones.
    """
    return _Packer(stage_of(tx), checked("packed", "max_size", max_size, PositiveCount)).as_optax()


def packing_of(stage: Stage) -> int | None:
    """The `max_size` of the outermost `packed` in `stage`, if it has one."""
    return next((each.max_size for each in stage.walk() if isinstance(each, _Packer)), None)


def without_packing(stage: Stage) -> Stage:
    """What `stage` packs, or itself if it is not `packed`."""
    return without_packing(stage.inner) if isinstance(stage, _Packer) else stage


def pack_slots(state: Tree, params: Tree, max_size: int) -> Tree:
    """The state of some `tx` as the state of `packed(tx, max_size)`."""
    leaves = named_leaves(params)

    def pack(node: RuleState) -> RuleState:
        if not node.names:
            return node._replace(stacks=unless_empty(params, tuple))
        plain = {n: leaves[n] for n in node.names if n in leaves and not node.local[n]}
        return node.regrouped(alike(plain, max_size))

    return pooled_like(state, map_states(pack, unpooled(state), RuleState))


@dataclasses.dataclass(frozen=True, eq=False)
class _Packer(Wrapper):
    inner: Stage
    max_size: int

    def init(self, params: Tree) -> Any:
        return pack_slots(self.inner.init(params), params, self.max_size)

    def around(
        self, method: Method, grads: Tree, state: Any, params: Tree, /, **extra: Any
    ) -> tuple[Tree, Any]:
        return method(grads, state, params, **extra)  # The stacks are in the state.
