"""SLM-Lab's optimizers. The step count is a one-element tensor that the constructor creates."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from bridges.references.base import Entries, Reference, average, moments, rectify, with_l2, zeros


class GlobalAdam(Reference):
    ARGUMENTS: ClassVar[Entries] = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8}
    ARGUMENTS |= {"weight_decay": 0.0}

    def as_stored(self, arguments: Entries) -> Entries:
        return arguments | {"amsgrad": False}

    def start(self, p: Tensor, group: Entries) -> Entries:
        return {"step": torch.zeros(1)} | zeros(p, "exp_avg", "exp_avg_sq")

    def move(self, p: Tensor, g: Tensor, state: Entries, group: Entries) -> None:
        m, v = moments(with_l2(p, g, group), state, group)
        t, (b1, b2) = state["step"].add_(1).item(), group["betas"]
        p -= group["lr"] * math.sqrt(1 - b2**t) / (1 - b1**t) * m / (v.sqrt() + group["eps"])


class GlobalRMSprop(Reference):
    ARGUMENTS: ClassVar[Entries] = {"lr": 1e-2, "alpha": 0.99, "eps": 1e-8, "weight_decay": 0.0}

    def as_stored(self, arguments: Entries) -> Entries:
        return arguments | {"momentum": 0, "centered": False}

    def start(self, p: Tensor, group: Entries) -> Entries:
        return {"step": p.new_zeros(1)} | zeros(p, "square_avg")

    def move(self, p: Tensor, g: Tensor, state: Entries, group: Entries) -> None:
        g = with_l2(p, g, group)
        state["step"] += 1
        v = average(state["square_avg"], g * g, group["alpha"])
        p -= group["lr"] * g / (v.sqrt() + group["eps"])


class RAdam(GlobalAdam):
    """Unlike the original, it keeps float64 parameters in float64, and never reads `buffer`."""

    def as_stored(self, arguments: Entries) -> Entries:
        return arguments | {"buffer": torch.zeros(10, 3)}

    def move(self, p: Tensor, g: Tensor, state: Entries, group: Entries) -> None:
        m, v = moments(g, state, group)
        t = state["step"].add_(1)[0].to(torch.promote_types(p.dtype, torch.float32))
        direction = rectify(m, v, t, 2 / (1 - group["betas"][1]) - 1, group)
        p -= group["lr"] * (direction + group["weight_decay"] * p)


class Lookahead(torch.optim.Optimizer):
    """It shares its groups and state with `self.optimizer`, and saves only those.

    `alpha`, `k` and the slow weights are in `defaults`. Loading a state dict reaches the inner
    optimizer too, and starts the slow weights from the parameters.
    """

    def __init__(
        self, params: Any, alpha: float = 0.5, k: int = 5, optimizer: str = "RAdam", **inner: Any
    ) -> None:
        if "inner_alpha" in inner:
            inner["alpha"] = inner.pop("inner_alpha")
        own = {cls.__name__: cls for cls in (GlobalAdam, GlobalRMSprop, RAdam)}
        self.surround(
            (own.get(optimizer) or getattr(torch.optim, optimizer))(params, **inner), alpha, k
        )

    def surround(self, optimizer: torch.optim.Optimizer, alpha: float, k: int) -> None:
        """Wraps an optimizer that exists already. Its groups may hold a `step_counter`."""
        super().__init__([{"params": []}], {})
        self.optimizer, self.state, self.param_groups = (
            optimizer,
            optimizer.state,
            optimizer.param_groups,
        )
        for group in self.param_groups:
            group.setdefault("step_counter", 0)
        slow = [[p.detach().clone() for p in group["params"]] for group in self.param_groups]
        self.defaults = optimizer.defaults | {"alpha": alpha, "k": k, "slow_weights": slow}

    def load_state_dict(self, state_dict: Entries) -> None:
        self.optimizer.load_state_dict(state_dict)
        self.surround(self.optimizer, self.defaults["alpha"], self.defaults["k"])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = self.optimizer.step() if closure is None else self.optimizer.step(closure)
        for group, weights in zip(self.param_groups, self.defaults["slow_weights"], strict=True):
            group["step_counter"] += 1
            for p, slow in zip(group["params"], weights, strict=True):
                if group["step_counter"] % self.defaults["k"] == 0 and p.grad is not None:
                    p.data.copy_(slow.lerp_(p.data, self.defaults["alpha"]))
        return loss
