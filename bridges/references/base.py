"""What every reference shares: its constructor, and the loop over parameters."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from jaxoptim.core.errors import ConfigError, suggestion

Entries: TypeAlias = dict[str, Any]
"""A parameter group, or one parameter's state."""

REQUIRED: Any = object()


class Reference(torch.optim.Optimizer):
    """An optimizer that keeps all its data in `state` and `param_groups`, as the original does."""

    ARGUMENTS: ClassVar[Entries]
    """The source's arguments in their order, with their defaults."""
    LAZY: ClassVar[bool] = False
    """Whether a parameter gets its state at its first step, and not at construction."""

    def __init__(self, params: Any, *values: Any, **arguments: Any) -> None:
        name = type(self).__name__
        given = dict(zip(self.ARGUMENTS, values, strict=False), **arguments)
        if unknown := [key for key in given if key not in self.ARGUMENTS]:
            key = unknown[0]
            raise ConfigError(f"{name} has no argument {key!r}. {suggestion(key, self.ARGUMENTS)}")
        given = self.ARGUMENTS | given
        if missing := [key for key, value in given.items() if value is REQUIRED]:
            raise ConfigError(f"{name} needs the argument {missing[0]!r}.")
        super().__init__(params, self.as_stored(given))
        for group in [] if self.LAZY else self.param_groups:
            for p in group["params"]:
                if state := self.start(p, group):
                    self.state[p] = state

    def as_stored(self, arguments: Entries) -> Entries:
        """Returns the constructor's arguments as the original stores them in a group."""
        return arguments

    def start(self, p: Tensor, group: Entries) -> Entries:
        """Returns a parameter's state before its first step."""
        raise NotImplementedError

    def move(self, p: Tensor, g: Tensor, state: Entries, group: Entries) -> None:
        """Steps one parameter and its state, in place. It must leave `g` as it is."""
        raise NotImplementedError

    def gradients(self, group: Entries) -> list[tuple[Tensor, Tensor]]:
        """Returns (parameter, gradient) for each parameter of the group that has a gradient."""
        return [(p, p.grad) for p in group["params"] if p.grad is not None]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for p, g in self.gradients(group):
                    if not self.state.get(p) and (state := self.start(p, group)):
                        self.state[p] = state
                    self.move(p, g, self.state.get(p, {}), group)
        return loss


def zeros(p: Tensor, *slots: str) -> Entries:
    """Returns these slots, each filled with zeros like `p`."""
    return {slot: torch.zeros_like(p) for slot in slots}


def average(slot: Tensor, value: Tensor, beta: float) -> Tensor:
    """Moves a moving average towards `value`, in place."""
    return slot.mul_(beta).add_(value, alpha=1 - beta)


def moments(g: Tensor, state: Entries, group: Entries) -> tuple[Tensor, Tensor]:
    """Updates Adam's m and v with `g`, and returns them."""
    b1, b2 = group["betas"]
    return average(state["exp_avg"], g, b1), average(state["exp_avg_sq"], g * g, b2)


def with_l2(p: Tensor, g: Tensor, group: Entries, key: str = "weight_decay") -> Tensor:
    """Returns the gradient, negated under `maximize`, plus the L2 decay."""
    return (-g if group.get("maximize") else g) + group[key] * p


def clip_factor(norm: Any, limit: float) -> Any:
    """Returns the clipping factor for a gradient of this norm. A limit of 0 or less is ignored."""
    return (limit / (norm + 1e-6)).clamp(max=1) if limit > 0 else 1.0


def rectify(m: Tensor, v: Tensor, t: Tensor, rho_inf: Any, group: Entries) -> Tensor:
    """RAdam's direction. Its scalars have the precision of `t`, as in the sources."""
    b1, b2 = group["betas"]
    c1, c2 = 1 - b1**t, 1 - b2**t
    rho = rho_inf - 2 * t * b2**t / c2
    if rho <= 5:
        return m / c1
    r_squared = (rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho)
    return (r_squared * c2).sqrt() / c1 * m / (v.sqrt() + group["eps"])
