"""An optimizer as a rule for one parameter."""

import abc
import copy
import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp

from jaxoptim.core.errors import ConfigError, TreeError, suggestion
from jaxoptim.core.fields import Checked, Flag, NonNegative
from jaxoptim.core.layout import Axes
from jaxoptim.core.numerics import choose, is_constant, is_zero, once

Slots: TypeAlias = dict[str, jax.Array]
Coefficients: TypeAlias = Mapping[str, Any]

# `update` ignores the extra arguments that it does not know, but not these.
_SETTINGS = ("learning_rate", "lr", "weight_decay", "momentum", "b1", "b2", "eps")


class Leaf(NamedTuple):
    """One parameter as a rule sees it: real, and in at least float32.

    Attributes:
        grad: The gradient, after `maximize` and any coupled weight decay.
        param: The parameter. It is None if `update` got no params and `needs_params` is False.
        slots: The slots by name. Write them with `store`.
        axes: The permutation for which `grad.transpose(axes)` has torch's layout. A tuple in it
            lists axes that torch holds as one.
        active: Whether this step counts. `store` and `lift` apply it, so a rule may ignore it.
    """

    grad: jax.Array
    param: Any
    slots: Slots
    axes: Axes
    active: Any = True

    def store(self, slot: str, value: jax.Array) -> jax.Array:
        """Sets a slot, unless the parameter is inactive, and returns what the slot now holds.

        Then use the returned value. If later terms read the old slot instead, XLA's CPU back end
        cannot overwrite it in place, and copies it.
        """
        if slot not in self.slots:
            raise ConfigError(f"The rule has no slot {slot!r}. {suggestion(slot, self.slots)}")
        self.slots[slot] = choose(self.active, value, self.slots[slot])
        return self.slots[slot]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hyperparameters(Checked):
    """An optimizer's settings, of which the real-valued ones may be schedules."""

    name: ClassVar[str]
    learning_rate: NonNegative

    def at(
        self,
        count: jax.Array,
        /,
        clock: jax.Array | None = None,
        adjust_rate: Callable[[Any], Any] | None = None,
        **_: Any,
    ) -> Self:
        """These settings with each schedule replaced by its value at `count`.

        It takes an update's extra arguments, of which `Stage` describes the two that matter here.
        """
        self._refuse_settings(_)
        count = count if clock is None else clock
        values = {field: self._evaluate(field, value, count) for field, value in vars(self).items()}
        if adjust_rate is not None:
            values["learning_rate"] = adjust_rate(values["learning_rate"])
        return self.replace(**once(values))

    def first_rate(self, dtype: Any) -> jax.Array:
        """The learning rate of the first update."""
        rate = self._evaluate("learning_rate", self.learning_rate, jnp.zeros((), jnp.int32))
        return jnp.array(rate, dtype)

    def replace(self, **values: Any) -> Self:
        """A copy with other values. It is not checked: a schedule may leave the bounds."""
        other = copy.copy(self)
        vars(other).update(values)
        return other

    def cast(self, dtype: Any) -> Self:
        """A copy whose array values have `dtype`, so that they do not widen the arithmetic."""
        arrays = {k: v for k, v in vars(self).items() if isinstance(v, jax.Array)}
        return self.replace(**{field: value.astype(dtype) for field, value in arrays.items()})

    def _refuse_settings(self, extra: Mapping[str, Any]) -> None:
        for key in (key for key in _SETTINGS if key in extra):
            is_rate = key in ("lr", "learning_rate")
            way = "Pass adjust_rate=lambda _: rate" if is_rate else "Give the factory a schedule"
            raise ConfigError(
                f"{self.name}: update does not take {key}=, which is set when the optimizer is "
                f"built. {way}, or build it with optax.inject_hyperparams."
            )

    def _evaluate(self, field: str, setting: Any, count: jax.Array) -> Any:
        if isinstance(setting, tuple):
            return tuple(self._evaluate(field, part, count) for part in setting)
        if not callable(setting):
            return setting
        try:
            value = setting(count)
        except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
            raise ConfigError(
                f"{self.name}: the schedule for {field} cannot be traced. Write it with jax.numpy, "
                "or wrap it in jaxoptim.schedules.tabulate(function, total_steps)."
            ) from error
        if jnp.size(value) != 1:
            raise ConfigError(
                f"{self.name}: the schedule for {field} gave shape {jnp.shape(value)}. It must "
                "give one number."
            )
        return float(value) if is_constant(value) else jnp.asarray(value, float).reshape(())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rule(Hyperparameters, abc.ABC):
    """An update rule for one parameter. `lift` turns it into an optax transformation.

    A subclass is a frozen, keyword-only dataclass with a `name`, which checkpoints store. It
    declares its hyper-parameters as fields, names its `slots` and writes `step`. Every rule has
    the fields `learning_rate`, `weight_decay`, `decoupled_weight_decay` and `maximize`.

    By the time `coefficients` and `step` run, each schedule has been replaced by its value, which
    may be traced. `at`, `first_rate`, `replace` and `cast` are `lift`'s own, and may change.
    """

    elementwise: ClassVar[bool] = True
    """Whether each entry moves on its own. A rule that reduces over a tensor, or looks at its shape
    or axes, must set this to False. It then refuses complex parameters, whose parts `step` would
    get one at a time, and the bridge notes where a layout splits one of its tensors."""

    reads_axes: ClassVar[bool] = False
    """Whether it treats rows and columns differently, and so cannot work on a shard alone."""

    skips_zero_rows: ClassVar[bool] = False
    """Whether a row whose dense gradient is all zeros counts as absent."""

    group_scalars: ClassVar[tuple[str, ...]] = ()
    """The scalar slots, "step" among them if need be, that torch keeps for a whole group. They
    advance at each update, also for a parameter that is inactive."""

    weight_decay: NonNegative = 0.0
    decoupled_weight_decay: Flag = False
    maximize: Flag = False

    def __post_init__(self) -> None:
        kind = type(self)
        if not isinstance(getattr(kind, "name", None), str):
            raise ConfigError(f'{kind.__name__} needs a name. Add `name = "..."` to the class.')
        super().__post_init__()
        if not isinstance(self.slots(), Mapping):
            raise ConfigError(f"{kind.__name__}.slots should return {{slot: starting value}}.")

    def slots(self) -> Mapping[str, Any]:
        """The full-size slots, with their initial values."""
        return {}

    def wide_slots(self) -> Collection[str]:
        """The full-size slots that `compact` must leave in float32.

        Name a slot here if it holds weights, or if the rule subtracts it from a nearly equal value.
        """
        return ()

    def bfloat16_slots(self) -> Collection[str]:
        """The full-size slots for which 8 bits are too coarse. `compact` gives them 16."""
        return ()

    def scalar_slots(self) -> Mapping[str, float]:
        """The slots that hold one number per parameter, with their initial values."""
        return {}

    def local_slots(self, zeros: jax.Array, axes: Axes) -> Slots:
        """The slots of any other shape, given zeros like the parameter."""
        return {}

    def coefficients(self, t: jax.Array, scalars: Slots) -> Coefficients:
        """The numbers that depend only on the step, for all parameters at once.

        Args:
            t: Each parameter's step count, which is 1 at its first update.
            scalars: The scalar slots, as vectors like `t`.

        Returns:
            What `step` gets as `k`. An entry named like a scalar slot becomes its new value.
        """
        return {}

    @abc.abstractmethod
    def step(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        """Stores the new slots and returns the parameter's update, without weight decay."""

    def update(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        """`step`, with `maximize` and weight decay around it."""
        if self.maximize:
            leaf = leaf._replace(grad=-leaf.grad)
        decays = not is_zero(self.weight_decay)
        if decays and not self.decoupled_weight_decay:
            leaf = leaf._replace(grad=leaf.grad + self.weight_decay * leaf.param)
        update = self.step(leaf, k)
        if update is None:
            raise ConfigError(f"{type(self).__name__}.step should return the parameter's update.")
        if decays and self.decoupled_weight_decay:
            return update - self.learning_rate * self.weight_decay * leaf.param
        return update

    def needs_params(self) -> bool:
        """Whether an update reads the parameter."""
        return not is_zero(self.weight_decay)

    def check_param(self, name: str, param: jax.Array) -> None:
        """Raises if the rule cannot train this parameter."""
        if jnp.iscomplexobj(param) and (self.skips_zero_rows or not self.elementwise):
            raise TreeError(
                f"{name!r} is complex, which {self.name} does not support in torch either. Give "
                "it another optimizer with jaxoptim.towers."
            )

    def check_axes(self, name: str, param: jax.Array, axes: Axes) -> None:
        """Raises if the rule cannot train a parameter that torch holds with these axes."""
        return

    def rows_suffice(self) -> bool | None:
        """Under a `Rows` gradient: True if other rows stay as they are, None if it is refused."""
        return None
