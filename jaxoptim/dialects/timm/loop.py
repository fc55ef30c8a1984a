"""What timm's script does around the optimizer."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from jaxoptim.dialects.globs import excluding
from jaxoptim.dialects.messages import KeyPath
from jaxoptim.dialects.schema import Flag, Fraction, NonNegative, PositiveCount, one_of, parse
from jaxoptim.dialects.sections import NullableSection
from jaxoptim.transforms.adaptive_clipping import AdaptiveClip
from jaxoptim.transforms.averaging import Average


class LoopFlags(NullableSection):
    """The flags for clipping, accumulation and the average, with the script's defaults."""

    clip_grad: NonNegative | None = None
    clip_mode: Annotated[str, one_of("norm", "value", "agc")] = "norm"
    grad_accum_steps: PositiveCount = 1
    model_ema: Flag = False
    model_ema_decay: Fraction = 0.9998
    model_ema_warmup: Flag = False

    @property
    def average(self) -> Average:
        """The settings of the script's `ModelEmaV3`."""
        power = 2 / 3 if self.model_ema_warmup else None
        return Average(self.model_ema_decay, copy_first=True, warmup_power=power)

    def clipping(self, head: Sequence[str]) -> dict[str, Any]:
        """The fields of a `Recipe` that clip. Adaptive clipping leaves out the globs `head`."""
        if self.clip_grad is None:
            return {}
        if self.clip_mode == "agc":
            params = ("*", *excluding(tuple(head)))
            return {"adaptive_clip": AdaptiveClip(self.clip_grad, params=params)}
        return {"max_norm" if self.clip_mode == "norm" else "clip_value": self.clip_grad}


def read_loop(config: Mapping[str, Any], at: KeyPath = ()) -> LoopFlags:
    """Those flags, from all of the script's."""
    return parse(LoopFlags, {k: config[k] for k in LoopFlags.model_fields if k in config}, at)
