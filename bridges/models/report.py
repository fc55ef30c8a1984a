"""The result of a model check."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple


class Gap(NamedTuple):
    """An error, `max|x − x_torch| / max|x_torch|`, and the largest error that rounding explains."""

    error: float
    bound: float

    @property
    def ok(self) -> bool:
        return self.error <= self.bound < float("inf")

    def __str__(self) -> str:
        return f"error {self.error:.1e}, bound {self.bound:.1e}"


@dataclasses.dataclass(frozen=True)
class ModelReport:
    """The result of `check_model`: whether the models agree, and where they first differ.

    Attributes:
        loss: The `error` and `bound` of the loss.
        outputs: The `error` and `bound` of each torch module that was compared, in the order in
            which the modules finish.
        gradients: The `error` and `bound` of each trained parameter, from the model's end to its
            start.
        first: The torch name of the first module whose output differs, or None. The name of the
            whole model is "".
        notes: Other findings, such as a likely cause.
    """

    loss: Gap
    outputs: Mapping[str, Gap] = dataclasses.field(repr=False)
    gradients: Mapping[str, Gap] = dataclasses.field(repr=False)
    first: str | None
    notes: tuple[str, ...]

    @property
    def parameter(self) -> str | None:
        """The torch name of the parameter nearest to the loss whose gradient differs, or None."""
        return next((name for name, gap in self.gradients.items() if not gap.ok), None)

    @property
    def ok(self) -> bool:
        """Whether the loss, the outputs and the gradients all agree."""
        return self.loss.ok and self.first is None and self.parameter is None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.first is not None:
            what = repr(self.first) if self.first else "the model itself"
            verdict = (
                f"The models DIFFER, first in the output of {what} ({self.outputs[self.first]})."
            )
        elif not self.loss.ok:
            verdict = "The losses DIFFER, but no module does. Look at what follows the last one."
        elif self.parameter is not None:
            verdict = (
                f"The gradients DIFFER, first that of {self.parameter!r} "
                f"({self.gradients[self.parameter]}). The outputs agree, so look for a "
                "stop_gradient or a detach() between that parameter and the loss."
            )
        else:
            verdict = "The models agree."
        figures = [
            f"Loss: {self.loss}.",
            _summary("Outputs", self.outputs),
            _summary("Gradients", self.gradients),
        ]
        return "\n  ".join([verdict, *self.notes, *figures])


def _summary(title: str, gaps: Mapping[str, Gap]) -> str:
    if not gaps:
        return f"{title}: none could be compared."
    worst = max(gaps, key=lambda name: gaps[name].error / gaps[name].bound)
    agreeing = sum(gap.ok for gap in gaps.values())
    return f"{title}: {agreeing} of {len(gaps)} agree. The worst is {worst!r}: {gaps[worst]}."
