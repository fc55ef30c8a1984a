"""The norm of the gradients of all parameter groups, for an optimizer that clips by it."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import optax

from jaxoptim.core.names import Tree
from jaxoptim.core.optax_adapter import stage_of
from jaxoptim.core.stage import Method, Stage, Wrapper
from jaxoptim.transforms.clipping import measured
from jaxoptim.transforms.norms import global_norm


def with_joint_norm(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Wraps `tx` so that it receives the norm of the gradients as `joint_norm=`.

    Towers that are wrapped in this way represent the groups of one torch optimizer. They share one
    norm.
    """
    return _JointNorm(stage_of(tx)).as_optax()


def reads_joint_norm(stage: Stage) -> bool:
    """Whether `with_joint_norm` built the stage or a part of it."""
    return any(isinstance(part, _JointNorm) for part in stage.walk())


def norm_of(grads: Tree, params: Tree, active: Any, names: Collection[str] | None) -> jax.Array:
    """The norm of the active gradients that have these names, or of all of them."""
    present = measured(grads, params, active, None)
    return global_norm({n: g for n, g in present.items() if names is None or n in names})


@dataclasses.dataclass(frozen=True, eq=False)
class _JointNorm(Wrapper):
    inner: Stage

    def init(self, params: Tree) -> Any:
        return self.inner.init(params)

    def around(
        self, method: Method, grads: Tree, state: Any, params: Tree, /, **extra: Any
    ) -> tuple[Tree, Any]:
        if "joint_norm" not in extra:
            extra["joint_norm"] = norm_of(grads, params, extra.get("active"), None)
        return method(grads, state, params, **extra)
