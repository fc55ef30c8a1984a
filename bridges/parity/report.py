"""The result of a parity check."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class ParityReport:
    """The result of `check_parity`: whether the two sides agree, and where they first differ.

    Attributes:
        error: `max|θ − θ_torch| / max|θ_torch − θ₀|` over the run, for the worst parameter.
        bound: The largest error that passes.
        steps: The number of updates that were compared.
        step: The first update, counted from 1, after which they differ. It is None if they agree.
        parameter: The name of the parameter that differs at that step.
        slot: torch's name for the slot that differs at that step. It is None if only the parameter
            differs. It is also None for a plain optax optimizer, whose slots have other meanings.
        slot_error: The largest error of that kind of slot over the run, relative to its size.
        slot_bound: The bound for that slot. In float32, it depends on torch's own error there.
    """

    error: float
    bound: float
    steps: int
    step: int | None = None
    parameter: str | None = None
    slot: str | None = None
    slot_error: float | None = None
    slot_bound: float | None = None

    @property
    def ok(self) -> bool:
        """Whether parameters and slots stayed within the bound at every step."""
        return self.step is None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        figures = f"error {self.error:.1e} over {self.steps} steps, bound {self.bound:.1e}"
        if self.ok:
            return f"Parity holds: {figures}."
        if self.slot_error is not None:
            own = f"error {self.slot_error:.1e}, bound {self.slot_bound:.1e}"
            figures = f"the slot: {own}; the parameters: {figures}"
        what = "" if self.slot is None else f"slot {self.slot!r} of "
        return (
            f"Parity FAILS: {what}parameter {self.parameter!r} first differs from torch at step "
            f"{self.step} ({figures})."
        )
