"""The result of a parity check."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class ParityReport:
    """Whether a transformation follows a torch optimizer and, if not, where they first part.

    Attributes:
        error: max|θ − θ_torch| / max|θ_torch − θ₀| over the run, for the worst parameter.
        bound: The largest error that counts as the same.
        steps: How many updates were compared.
        step: The first update, counted from 1, after which they differ. None if they agree.
        parameter: The name of the parameter that differs then.
        slot: torch's name for its slot that differs then. It is None if only the parameter does,
            and for a stock optax optimizer, whose slots mean something else.
        slot_error: The largest error of that kind of slot over the run, relative to its size.
        slot_bound: Its bound. In float32 it follows torch's own error in that slot.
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
