"""`build_optimizer`: Emmental's optimizer step, also around an optimizer from the user."""

import dataclasses
import functools
import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core.names import Tree, map_named
from jaxoptim.core.optax_adapter import stage_of
from jaxoptim.core.stage import Stage
from jaxoptim.core.state import served_names
from jaxoptim.dialects.emmental.config import is_transformation
from jaxoptim.dialects.emmental.groups import UserGroup, user_groups
from jaxoptim.dialects.emmental.rates import rates, scheduler_at
from jaxoptim.dialects.emmental.settings import Settings, read_settings
from jaxoptim.dialects.emmental.translation import assemble, recipe_of
from jaxoptim.dialects.entry_points import Optimizer, shows_usage
from jaxoptim.dialects.files import read_with
from jaxoptim.dialects.messages import error_at, located
from jaxoptim.dialects.schema import Positive, parse, unquoted
from jaxoptim.recipe.group import Group
from jaxoptim.schedules.base import Schedule
from jaxoptim.schedules.compose import scaled


@shows_usage("Call it as tx = build_optimizer(config, params, steps_per_epoch=...).")
def build_optimizer(
    config: Any,
    params: Tree = None,
    *,
    steps_per_epoch: int | None = None,
    total_steps: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Builds a transformation that does what Emmental's learner does with a batch's gradients.

    `optimizer_config.optimizer` is usually a name, but it may also be your own optimizer:

    - An optax transformation. The schedule multiplies its learning rate.
    - A function that accepts `learning_rate`, such as `optax.lion`. It is called once for each
      group, with that group's options. A learning rate that is bound with `functools.partial`
      overrides the config's.

    Your own optimizer gets the config's warm-up, scheduler, clipping, accumulation and loss scale.
    It does not get `l2`.

    Args:
        config: A path or a mapping, as for `translate`.
        params: The parameters, if `optimizer_config.parameters` is a function of them.
        steps_per_epoch: The number of batches in an epoch.
        total_steps: The number of batches in the run, if the config does not determine it.
    """
    settings = read_with(lambda file: read_settings(file, steps_per_epoch, total_steps), config)
    if isinstance(settings.optimizer.optimizer, str):
        return Optimizer(*recipe_of(settings, params).build())

    listed = user_groups(settings, params)
    groups, transforms = [], {}
    for index, group in enumerate(listed):
        tx, lr = _instance(settings, group)
        rate, momentum = rates(settings, lr, index, len(listed))
        if momentum is not None:
            complaint = "cannot reach the momentum of your own optimizer. Set it to false"
            raise error_at((*scheduler_at(settings), "cycle_momentum"), complaint)
        if callable(rate):
            tx = _Scheduled(stage_of(tx), scaled(rate, 1 / lr)).as_optax()
        # The group only provides the names and the rate. `tx` replaces its optimizer.
        groups.append(Group(group.name, "SGD", {"lr": rate}, group.params, optional=group.optional))
        transforms[group.name] = tx
    return Optimizer(*assemble(settings, groups).build(transforms))


def _instance(settings: Settings, group: UserGroup) -> tuple[optax.GradientTransformation, float]:
    """The user's optimizer for a group, and its learning rate (1 if that is not visible)."""
    own, at = settings.optimizer.optimizer, (*settings.optimizer_at, "optimizer")
    if is_transformation(own):
        scheduler = settings.scheduler
        absolute = scheduler.lr_scheduler in ("cyclic", "one_cycle") or scheduler.min_lr
        if absolute or group.lr is not None or group.options:
            raise error_at(
                at,
                "hides its settings, which min_lr, cyclic, one_cycle and a group's options need. "
                "Give a function that takes learning_rate, such as optax.adam",
            )
        return own, 1.0

    bound = own.keywords.get("learning_rate") if isinstance(own, functools.partial) else None
    lr = next(rate for rate in (group.lr, bound, settings.optimizer.lr) if rate is not None)
    lr = parse(Positive, lr, (*group.at, "lr"))
    arguments = {"learning_rate": lr, **unquoted(group.options)}
    try:
        inspect.signature(own).bind(**arguments)
    except TypeError as error:
        complaint = f"should be an optax transformation, or take {', '.join(arguments)}: {error}"
        raise error_at(at, complaint) from None
    with located(*at):
        return stage_of(own(**arguments)).as_optax(), lr


class ScheduledState(NamedTuple):
    """The step count of the schedule around a user's own optimizer."""

    count: jax.Array  # type: ignore[assignment]
    inner: Any


@dataclasses.dataclass(frozen=True, eq=False)
class _Scheduled(Stage):
    """Multiplies the rate of jaxoptim's optimizers by `factor`, and the updates of any other."""

    inner: Stage
    factor: Schedule

    def init(self, params: Tree) -> ScheduledState:
        return ScheduledState(jnp.zeros((), jnp.int32), self.inner.init(params))

    def update(
        self, updates: Tree, state: Any, params: Tree = None, **extra: Any
    ) -> tuple[Tree, ScheduledState]:
        factor = self.factor(extra.get("clock", state.count))
        outer = extra.get("adjust_rate") or (lambda rate: rate)
        extra["adjust_rate"] = lambda rate: outer(factor * rate)
        updates, inner = self.inner.update(updates, state.inner, params, **extra)
        already_scaled = served_names(inner)
        updates = map_named(
            lambda n, u: u if n in already_scaled else (factor * u).astype(u.dtype), updates
        )
        return updates, ScheduledState(jnp.asarray(optax.safe_increment(state.count)), inner)
