"""Emmental's optimizer."""

from typing import ClassVar

from torch import Tensor

from bridges.references.base import Entries, Reference, moments, zeros


class BertAdam(Reference):
    ARGUMENTS: ClassVar[Entries] = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-6}
    ARGUMENTS |= {"weight_decay": 0.01}
    LAZY: ClassVar[bool] = True

    def start(self, p: Tensor, group: Entries) -> Entries:
        return {"step": 0} | zeros(p, "exp_avg", "exp_avg_sq")

    def move(self, p: Tensor, g: Tensor, state: Entries, group: Entries) -> None:
        m, v = moments(g, state, group)
        p -= group["lr"] * (m / (v.sqrt() + group["eps"]) + group["weight_decay"] * p)
        state["step"] += 1
