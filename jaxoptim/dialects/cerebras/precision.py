"""Loss scaling and clipping."""

from typing import Annotated, Any

from pydantic import WrapValidator

from jaxoptim.dialects.cerebras import quirks as quirk
from jaxoptim.dialects.messages import KeyPath, error_at
from jaxoptim.dialects.schema import (
    Count,
    Flag,
    NonNegative,
    Positive,
    PositiveCount,
    Section,
    canonical,
    one_of,
    unquoted,
)
from jaxoptim.transforms.loss_scale import LossScale

HalfType = Annotated[str, one_of("float16", "bfloat16", "cbfloat16")]


def _or_dynamic(value: Any, check: Any) -> Any:
    return canonical(value, ["dynamic"]) if isinstance(unquoted(value), str) else check(value)


class Precision(Section):
    """The trainer's `precision`. The flat form has these keys in its optimizer section."""

    enabled: Flag = True
    fp16_type: HalfType = "bfloat16"
    precision_opt_level: Count | None = None
    log_loss_scale: Flag | None = None
    loss_scaling_factor: Annotated[NonNegative | None, WrapValidator(_or_dynamic)] = None
    initial_loss_scale: Positive | None = None
    steps_per_increase: PositiveCount | None = None
    min_loss_scale: Positive | None = None
    max_loss_scale: Positive | None = None
    max_gradient_norm: Positive | None = None
    max_gradient_value: Positive | None = None

    def settings(self, at: KeyPath, flat: bool, quirks: list[str]) -> dict[str, Any]:
        """The fields of a `Recipe` that this section sets."""
        if self.max_gradient_norm and self.max_gradient_value:
            complaint = "cannot be combined with max_gradient_norm in Cerebras. Keep one"
            raise error_at((*at, "max_gradient_value"), complaint)
        clipping = {"max_norm": self.max_gradient_norm, "clip_value": self.max_gradient_value}
        factor: Any = self.loss_scaling_factor
        if not self.enabled or factor in (None, 0, 1):
            return clipping
        if self.fp16_type != "float16":
            skips = self.fp16_type == "cbfloat16"
            quirks += [quirk.CBFLOAT16, quirk.SKIP_ADVANCES] if skips else [quirk.BFLOAT16]
            return clipping | {"skip_nonfinite": skips}
        if factor != "dynamic":
            return clipping | {"loss_scale": LossScale.static(factor)}
        quirks += [quirk.SLOW_GROWTH, quirk.SKIP_ADVANCES, *([quirk.NO_TOLERANCE] if flat else [])]
        return clipping | {"loss_scale": self._dynamic(at)}

    def _dynamic(self, at: KeyPath) -> LossScale:
        floor, ceiling = self.min_loss_scale or 2.0**-14, self.max_loss_scale or 2.0**15
        initial = min(self.initial_loss_scale or 2.0**15, ceiling)
        if floor > initial:
            complaint = f"should be at most the initial scale, {initial:g}, but is {floor:g}"
            raise error_at((*at, "min_loss_scale"), complaint)
        interval = (self.steps_per_increase or 2000) + 1
        return LossScale(initial, interval, min_scale=floor, max_scale=ceiling)
