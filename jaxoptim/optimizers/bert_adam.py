"""The Adam variants that BERT was trained with. Their weight decay scales with the step size."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Self, get_args

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core.errors import suggestion
from jaxoptim.core.fields import FieldError, Flag, Number, ScalarOrSchedule, checked, hyper
from jaxoptim.core.lift import lift
from jaxoptim.core.masks import Mask
from jaxoptim.core.numerics import choose, is_constant, norm
from jaxoptim.core.registry import OPTIMIZERS, Entry
from jaxoptim.core.rule import Coefficients, Leaf, Rule, Slots
from jaxoptim.optimizers.adam import Adam
from jaxoptim.schedules.bert import BertWarmup, Shape
from jaxoptim.schedules.functions import as_schedule
from jaxoptim.transforms.guard import guard


@dataclasses.dataclass(frozen=True, kw_only=True)
class FusedAdam(Adam):
    """θ ← θ − step_size·(m/(√v + ε) + λθ): the bias correction, if any, scales the decay too."""

    name: ClassVar[str] = "fused_adam"
    decoupled_weight_decay: Flag = True
    eps_before_correction: Flag = True
    eps_inside_sqrt: Flag = False

    def update(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        return Rule.update(self.replace(learning_rate=k["step_size"]), leaf, k)

    def denominator(self, v: jax.Array, eps: Any) -> jax.Array:
        return jnp.sqrt(v + eps) if self.eps_inside_sqrt else super().denominator(v, eps)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BertAdam(FusedAdam):
    """No bias correction. Each tensor is clipped separately, and warms up by its own step count."""

    name: ClassVar[str] = "bert_adam"
    elementwise: ClassVar[bool] = False
    max_grad_norm: Annotated[Any, hyper(allow_inf=True)]
    warmup: Callable[[jax.Array], Any]
    peak_rate: Any = None

    def at(self, count: jax.Array, /, *args: Any, **extra: Any) -> Self:
        # `learning_rate` is only reported. It is the rate of a parameter that missed no update.
        now = super().at(count, *args, **extra)
        peak = now.learning_rate
        return now.replace(learning_rate=peak * now.warmup, peak_rate=peak, warmup=self.warmup)

    def first_rate(self, dtype: Any) -> jax.Array:
        return jnp.array(super().first_rate(dtype) * self.warmup(jnp.zeros((), jnp.int32)), dtype)

    def coefficients(self, t: jax.Array, scalars: Slots) -> Coefficients:
        return {"step_size": self.peak_rate * self.warmup(t - 1), "eps": self.eps}

    def step(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        limit = self.max_grad_norm
        if is_constant(limit) and limit <= 0:
            return super().step(leaf, k)
        factor = jnp.minimum(limit / (norm(leaf.grad) + 1e-6), 1)
        return super().step(leaf._replace(grad=leaf.grad * choose(limit > 0, factor, 1)), k)


@OPTIMIZERS.register("pretrained_bert", "BertAdam", e="eps")
def bert_adam(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-6,
    *,
    weight_decay: ScalarOrSchedule = 0.01,
    max_grad_norm: ScalarOrSchedule = 1.0,
    warmup: float = -1,
    t_total: float = -1,
    schedule: str | optax.Schedule | None = "warmup_linear",
    cycles: float | None = None,
    mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """pytorch-pretrained-bert's `BertAdam`: Devlin et al. (2019). With m and v as in `adam`:

        g ← g·min(1, max_grad_norm/(‖g‖ + 1e-6))          for each tensor, if max_grad_norm > 0
        θ ← θ − η·s(t − 1)·(m/(√v + ε) + λθ)

    There is no bias correction, and t counts the updates of each parameter separately.

    s is a built-in schedule. It is 1 unless you pass `t_total`. With `t_total`, it rises from 0
    during the first `warmup · t_total` steps, and then follows `schedule`:

    - "warmup_linear", "warmup_constant", "warmup_cosine" or "none";
    - "warmup_cosine_hard_restarts" or "warmup_cosine_warmup_restarts", with `cycles` cycles.

    You can also pass the function s itself as `schedule`. optax does not have this optimizer.
    """
    rule = BertAdam(
        learning_rate=learning_rate,
        b1=b1,
        b2=b2,
        eps=eps,
        weight_decay=weight_decay,
        max_grad_norm=max_grad_norm,
        warmup=_warmup(schedule, warmup, t_total, cycles),
    )
    return lift(rule, mask=mask)


def _warmup(schedule: Any, warmup: float, t_total: float, cycles: Any) -> Callable[[Any], Any]:
    warmup = checked("BertAdam", "warmup", warmup, Number)
    t_total = checked("BertAdam", "t_total", t_total, Number)
    if callable(schedule):
        if (warmup, t_total) != (-1, -1):
            complaint = "is a function, so it replaces warmup and t_total. Leave them out"
            raise FieldError("BertAdam", "schedule", complaint)
        return schedule
    names = (*get_args(Shape), "none")
    if schedule is not None and schedule not in names:
        near = suggestion(str(schedule), names).rstrip(".")
        raise FieldError("BertAdam", "schedule", f"cannot be {schedule!r}. {near}")
    if not (0 <= warmup < 1 or warmup == -1):
        raise FieldError("BertAdam", "warmup", f"should be in [0, 1) or -1, but is {warmup}")
    if t_total < 0 or schedule in (None, "none"):
        return as_schedule(1.0)
    return BertWarmup(schedule, max(warmup, 0), t_total, cycles)


class _BertAdamEntry(Entry):
    def rate(self, arguments: Mapping[str, Any], step: Any) -> Any:
        keys = ("schedule", "warmup", "t_total", "cycles")
        given = {key: arguments.get(key, self.default(key)) for key in keys}
        return super().rate(arguments, step) * _warmup(**given)(step)


OPTIMIZERS.put(_BertAdamEntry(**vars(OPTIMIZERS.find("BertAdam", "pretrained_bert"))))


@OPTIMIZERS.register("apex", "FusedAdam", betas=("b1", "b2"), fixed={"amsgrad": False})
def fused_adam(
    learning_rate: ScalarOrSchedule = 1e-3,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    *,
    bias_correction: bool = True,
    eps_inside_sqrt: bool = False,
    weight_decay: ScalarOrSchedule = 0.0,
    max_grad_norm: float = 0.0,
    mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """apex's `FusedAdam`, in its version of 2019. With m, v, c₁ and c₂ as in `adam`:

        g ← g·min(1, max_grad_norm/(‖g‖ + 1e-6))          over all tensors, if max_grad_norm > 0
        θ ← θ − η·k·(m/(√v + ε) + λθ)          k = √c₂/c₁, or 1 without `bias_correction`

    With `eps_inside_sqrt`, the denominator is √(v + ε). optax does not have this optimizer.
    """
    try:
        rule = FusedAdam(
            learning_rate=learning_rate,
            b1=b1,
            b2=b2,
            eps=eps,
            correct_bias=bias_correction,
            eps_inside_sqrt=eps_inside_sqrt,
            weight_decay=weight_decay,
        )
    except FieldError as error:
        field = error.field.replace("correct_bias", "bias_correction")
        raise FieldError(error.owner, field, error.complaint) from None
    limit = checked("FusedAdam", "max_grad_norm", max_grad_norm, Number)
    tx = lift(rule, mask=mask)
    return guard(tx, limit, skip_nonfinite=False) if limit > 0 else tx
