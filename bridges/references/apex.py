"""apex's `FusedAdam` of 2019, and the `FP16_Optimizer` that wraps it."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from bridges.references.base import Entries, Reference, clip_factor, moments, zeros


class FusedAdam(Reference):
    """Computes each group's gradient norm itself. The original gets the norm from its wrapper."""

    ARGUMENTS: ClassVar[Entries] = {"lr": 1e-3, "bias_correction": True, "betas": (0.9, 0.999)}
    ARGUMENTS |= {"eps": 1e-8, "eps_inside_sqrt": False, "weight_decay": 0.0, "max_grad_norm": 0.0}
    LAZY: ClassVar[bool] = True
    eps_mode = 1

    def as_stored(self, arguments: Entries) -> Entries:
        self.eps_mode = 0 if arguments.pop("eps_inside_sqrt") else 1
        return arguments

    def start(self, p: Tensor, group: Entries) -> Entries:
        return {"step": 0} | zeros(p, "exp_avg", "exp_avg_sq")

    def gradients(self, group: Entries) -> list[tuple[Tensor, Tensor]]:
        pairs = super().gradients(group)
        norm = torch.nn.utils.get_total_norm([g for _, g in pairs])
        return [(p, g * clip_factor(norm, group["max_grad_norm"])) for p, g in pairs]

    def move(self, p: Tensor, g: Tensor, state: Entries, group: Entries) -> None:
        m, v = moments(g, state, group)
        state["step"] += 1
        t, (b1, b2), eps = state["step"], group["betas"], group["eps"]
        correction = math.sqrt(1 - b2**t) / (1 - b1**t) if group["bias_correction"] else 1.0
        denominator = v.sqrt() + eps if self.eps_mode else (v + eps).sqrt()
        p -= group["lr"] * correction * (m / denominator + group["weight_decay"] * p)


class FP16_Optimizer:  # `from_torch` recognises the class by apex's name for it.
    """Updates one flat float32 master per group, with a loss scale. Skips non-finite steps."""

    _SCALING = ("dynamic_loss_scale", "cur_scale", "cur_iter")
    _DYNAMIC = ("last_overflow_iter", "scale_factor", "scale_window")

    def __init__(
        self, optimizer: FusedAdam, static_loss_scale: float = 1.0, dynamic_loss_scale: bool = False
    ) -> None:
        self.optimizer, self.dynamic_loss_scale = optimizer, dynamic_loss_scale
        self.cur_scale, self.cur_iter = 2.0**16 if dynamic_loss_scale else static_loss_scale, 0
        self.last_overflow_iter, self.scale_factor, self.scale_window = -1, 2, 1000
        self.fp16_groups = [group["params"] for group in optimizer.param_groups]
        self.fp32_groups_flat = [_flat(params) for params in self.fp16_groups]
        for group, master in zip(optimizer.param_groups, self.fp32_groups_flat, strict=True):
            group["params"] = [master]

    @property
    def param_groups(self) -> list[Entries]:
        return self.optimizer.param_groups

    def zero_grad(self) -> None:
        for params in self.fp16_groups:
            for p in params:
                p.grad = None

    def backward(self, loss: Tensor) -> None:
        (loss.float() * self.cur_scale).backward()

    def step(self) -> None:
        grads = [_flat([p.grad for p in params]) for params in self.fp16_groups]
        finite = all(grad.norm().isfinite() for grad in grads)
        if finite:
            for master, grad in zip(self.fp32_groups_flat, grads, strict=True):
                master.grad = grad / self.cur_scale
            self.optimizer.step()
            for params, master in zip(self.fp16_groups, self.fp32_groups_flat, strict=True):
                for p, part in zip(params, master.split([p.numel() for p in params]), strict=True):
                    p.data.copy_(part.view_as(p))
        if self.dynamic_loss_scale and not finite:
            self.cur_scale = max(self.cur_scale / self.scale_factor, 1)
            self.last_overflow_iter = self.cur_iter
        elif self.dynamic_loss_scale:
            due = (self.cur_iter - self.last_overflow_iter) % self.scale_window == 0
            self.cur_scale *= self.scale_factor if due else 1
        self.cur_iter += 1

    def state_dict(self) -> Entries:
        dynamic = self._DYNAMIC if self.dynamic_loss_scale else ()
        keys = (*self._SCALING, *dynamic, "fp32_groups_flat")
        saved = {key: getattr(self, key) for key in keys}
        return saved | {"optimizer_state_dict": self.optimizer.state_dict()}

    def load_state_dict(self, saved: Entries) -> None:
        vars(self).update({k: saved[k] for k in (*self._SCALING, *self._DYNAMIC) if k in saved})
        self.optimizer.load_state_dict(saved["optimizer_state_dict"])
        for master, values in zip(self.fp32_groups_flat, saved["fp32_groups_flat"], strict=True):
            master.data.copy_(values)


def _flat(tensors: list[Any]) -> Tensor:
    return torch.cat([tensor.detach().float().flatten() for tensor in tensors])
