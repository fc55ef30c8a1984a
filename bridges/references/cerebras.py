"""Cerebras' optimizers. Scalars are float32 as in the originals, except for float64 parameters."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from bridges.references.base import (
    REQUIRED,
    Entries,
    Reference,
    average,
    moments,
    rectify,
    with_l2,
    zeros,
)

_ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.0}


def _scalars(p: Tensor, **values: Any) -> Entries:
    dtype = torch.promote_types(p.dtype, torch.float32)
    return {key: torch.tensor(float(value), dtype=dtype) for key, value in values.items()}


def _rms(x: Tensor) -> Tensor:
    return x.square().mean().sqrt()


class Adadelta(Reference):
    ARGUMENTS: ClassVar[Entries] = {
        "lr": 1.0,
        "rho": 0.9,
        "eps": 1e-6,
        "weight_decay": 0,
        "maximize": False,
    }

    def start(self, p: Tensor, group: Entries) -> Entries:
        return zeros(p, "square_avg", "acc_delta")

    def move(self, p: Tensor, g: Tensor, state: Entries, group: Entries) -> None:
        g, rho, eps = with_l2(p, g, group), group["rho"], group["eps"]
        v = average(state["square_avg"], g * g, rho)
        delta = (state["acc_delta"] + eps).sqrt() / (v + eps).sqrt() * g
        average(state["acc_delta"], delta * delta, rho)
        p -= group["lr"] * delta


class Adafactor(Reference):
    ARGUMENTS: ClassVar[Entries] = {"lr": REQUIRED, "eps": (1e-30, 1e-3), "clip_threshold": 1.0}
    ARGUMENTS |= {"decay_rate": -0.8, "beta1": None, "weight_decay": 0.0, "scale_parameter": True}
    ARGUMENTS |= {"relative_step": False, "warmup_init": False}

    def start(self, p: Tensor, group: Entries) -> Entries:
        if p.ndim < 2:
            return zeros(p, "exp_avg_sq") | _scalars(p, step=0)
        factors = zeros(p.sum(-1), "exp_avg_sq_row") | zeros(p.sum(-2), "exp_avg_sq_col")
        return factors | _scalars(p, step=0)

    def move(self, p: Tensor, g: Tensor, state: Entries, group: Entries) -> None:
        beta = 1 - float(state["step"].add_(1)) ** group["decay_rate"]
        squares = g * g + group["eps"][0]
        if p.ndim < 2:
            u = g * average(state["exp_avg_sq"], squares, beta).rsqrt()
        else:
            row = average(state["exp_avg_sq_row"], squares.mean(-1), beta)
            col = average(state["exp_avg_sq_col"], squares.mean(-2), beta)
            u = (
                g
                * (row / row.mean(-1, keepdim=True)).rsqrt()[..., None]
                * col.rsqrt()[..., None, :]
            )
        scale = _rms(p).clamp(min=group["eps"][1]) if group["scale_parameter"] else 1.0
        u /= (_rms(u) / group["clip_threshold"]).clamp(min=1)
        p -= group["lr"] * scale * (u + group["weight_decay"] * p)


class Adagrad(Reference):
    ARGUMENTS: ClassVar[Entries] = {"lr": 1e-2, "lr_decay": 0.0, "weight_decay": 0.0}
    ARGUMENTS |= {"initial_accumulator_value": 0.0, "eps": 1e-6, "maximize": False}

    def start(self, p: Tensor, group: Entries) -> Entries:
        return {"sum": torch.full_like(p, group["initial_accumulator_value"])} | _scalars(p, step=0)

    def move(self, p: Tensor, g: Tensor, state: Entries, group: Entries) -> None:
        g, t = with_l2(p, g, group), state["step"].add_(1)
        rate = group["lr"] / (1 + (t - 1) * group["lr_decay"])
        p -= rate * g / (state["sum"].add_(g * g).sqrt() + group["eps"])


class _AdamBase(Reference):
    """It keeps no count. It keeps the powers of β that the next step will use."""

    def start(self, p: Tensor, group: Entries) -> Entries:
        state = zeros(p, "exp_avg", "exp_avg_sq")
        if group["amsgrad"]:
            state |= zeros(p, "max_exp_avg_sq")
        b1, b2 = group["betas"]
        return state | (
            _scalars(p, beta1_power=b1, beta2_power=b2) if group["correct_bias"] else {}
        )

    def move(self, p: Tensor, g: Tensor, state: Entries, group: Entries) -> None:
        m, v = moments(with_l2(p, g, group, "l2_regularization_rate"), state, group)
        if group["amsgrad"]:
            v = state["max_exp_avg_sq"].clamp_(min=v)
        u = m / (v.sqrt() + group["eps"])
        if group["correct_bias"]:
            u *= (1 - state["beta2_power"]).sqrt() / (1 - state["beta1_power"])
            state["beta1_power"] *= group["betas"][0]
            state["beta2_power"] *= group["betas"][1]
        p -= group["lr"] * (u + group["weight_decay"] * p)


class Adam(_AdamBase):
    ARGUMENTS: ClassVar[Entries] = _ADAM | {"amsgrad": False}

    def as_stored(self, arguments: Entries) -> Entries:
        return arguments | {"correct_bias": True}

    def add_param_group(self, param_group: Entries) -> None:
        # A group's own decay is used, as in release 2.0. Later releases use the constructor's for
        # all.
        super().add_param_group(param_group)
        if "l2_regularization_rate" not in param_group:
            param_group.update(l2_regularization_rate=param_group["weight_decay"], weight_decay=0.0)


class AdamW(_AdamBase):
    ARGUMENTS: ClassVar[Entries] = _ADAM | {"correct_bias": True, "amsgrad": False}

    def as_stored(self, arguments: Entries) -> Entries:
        return arguments | {"l2_regularization_rate": 0.0}


class Adamax(Reference):
    ARGUMENTS: ClassVar[Entries] = _ADAM | {"maximize": False}

    def start(self, p: Tensor, group: Entries) -> Entries:
        return zeros(p, "exp_avg", "exp_inf") | _scalars(p, beta1_power=group["betas"][0])

    def move(self, p: Tensor, g: Tensor, state: Entries, group: Entries) -> None:
        g, (b1, b2) = with_l2(p, g, group), group["betas"]
        u = state["exp_inf"].mul_(b2).clamp_(min=g.abs() + group["eps"])
        p -= group["lr"] * average(state["exp_avg"], g, b1) / u / (1 - state["beta1_power"])
        state["beta1_power"] *= b1


class ASGD(Reference):
    ARGUMENTS: ClassVar[Entries] = {"lr": 1e-2, "lambd": 1e-4, "alpha": 0.75, "t0": 1e6}
    ARGUMENTS |= {"weight_decay": 0.0, "maximize": False}

    def start(self, p: Tensor, group: Entries) -> Entries:
        return zeros(p, "ax") | _scalars(p, eta=group["lr"], mu=1, step=0)

    def move(self, p: Tensor, g: Tensor, state: Entries, group: Entries) -> None:
        t, lr, lambd = state["step"].add_(1), group["lr"], group["lambd"]
        p -= state["eta"] * (with_l2(p, g, group) + lambd * p)
        state["ax"].lerp_(p, float(state["mu"]))
        state["eta"].copy_(lr / (1 + lambd * lr * t) ** group["alpha"])
        state["mu"].copy_(1 / (t - group["t0"]).clamp(min=1))


class Lamb(Reference):
    ARGUMENTS: ClassVar[Entries] = _ADAM | {"adam": False}

    def start(self, p: Tensor, group: Entries) -> Entries:
        return zeros(p, "exp_avg", "exp_avg_sq")

    def move(self, p: Tensor, g: Tensor, state: Entries, group: Entries) -> None:
        m, v = moments(g, state, group)
        u = m / (v.sqrt() + group["eps"]) + group["weight_decay"] * p
        if not group["adam"] and p.norm() > 0 and u.norm() > 0:
            u *= p.norm().clamp(max=10) / u.norm()
        p -= group["lr"] * u


class Lion(Reference):
    ARGUMENTS: ClassVar[Entries] = {"lr": 1e-4, "betas": (0.9, 0.99), "weight_decay": 0.0}

    def start(self, p: Tensor, group: Entries) -> Entries:
        return zeros(p, "exp_avg")

    def move(self, p: Tensor, g: Tensor, state: Entries, group: Entries) -> None:
        m, (b1, b2) = state["exp_avg"], group["betas"]
        p -= group["lr"] * (average(m.clone(), g, b1).sign() + group["weight_decay"] * p)
        average(m, g, b2)


class NAdam(Reference):
    ARGUMENTS: ClassVar[Entries] = _ADAM | {"lr": 2e-3, "eps": 1e-8, "momentum_decay": 4e-3}

    def start(self, p: Tensor, group: Entries) -> Entries:
        return zeros(p, "exp_avg", "exp_avg_sq") | _scalars(p, mu_product=1, step=0)

    def move(self, p: Tensor, g: Tensor, state: Entries, group: Entries) -> None:
        g, t, (b1, b2) = with_l2(p, g, group), state["step"].add_(1), group["betas"]
        mu, mu_next = (b1 * (1 - 0.5 * 0.96 ** (s * group["momentum_decay"])) for s in (t, t + 1))
        product = state["mu_product"].mul_(mu)
        m, v = moments(g, state, group)
        ahead = mu_next * m / (1 - product * mu * mu_next) + (1 - mu) * g / (1 - product)
        p -= group["lr"] * ahead / ((v / (1 - b2**t)).sqrt() + group["eps"])


class RAdam(Reference):
    ARGUMENTS: ClassVar[Entries] = _ADAM

    def start(self, p: Tensor, group: Entries) -> Entries:
        return zeros(p, "exp_avg", "exp_avg_sq") | _scalars(p, step=0)

    def move(self, p: Tensor, g: Tensor, state: Entries, group: Entries) -> None:
        m, v = moments(with_l2(p, g, group), state, group)
        t = state["step"].add_(1)
        p -= group["lr"] * rectify(m, v, t, 2 / (1 - t.new_tensor(group["betas"][1])) - 1, group)


class RMSprop(Reference):
    ARGUMENTS: ClassVar[Entries] = {"lr": 1e-2, "alpha": 0.99, "eps": 1e-8, "weight_decay": 0.0}
    ARGUMENTS |= {"momentum": 0.0, "centered": False}

    def start(self, p: Tensor, group: Entries) -> Entries:
        optional = {"momentum_buffer": group["momentum"] > 0, "grad_avg": group["centered"]}
        return zeros(p, "square_avg", *filter(optional.get, optional))

    def move(self, p: Tensor, g: Tensor, state: Entries, group: Entries) -> None:
        g = with_l2(p, g, group)
        v = average(state["square_avg"], g * g, group["alpha"])
        if group["centered"]:
            v = v - average(state["grad_avg"], g, group["alpha"]) ** 2
        u = g / (v.sqrt() + group["eps"])
        if group["momentum"] > 0:
            u = state["momentum_buffer"].mul_(group["momentum"]).add_(u)
        p -= group["lr"] * u


class Rprop(Reference):
    ARGUMENTS: ClassVar[Entries] = {"lr": 1e-3, "etas": (0.5, 1.2), "step_sizes": (1e-6, 50.0)}

    def start(self, p: Tensor, group: Entries) -> Entries:
        return zeros(p, "prev") | {"step_size": torch.full_like(p, group["lr"])}

    def move(self, p: Tensor, g: Tensor, state: Entries, group: Entries) -> None:
        agreement, size = g * state["prev"], state["step_size"]
        size[agreement < 0] *= group["etas"][0]
        size[agreement > 0] *= group["etas"][1]
        p -= size.clamp_(*group["step_sizes"]) * state["prev"].copy_(g * (agreement >= 0)).sign()


class SGD(Reference):
    ARGUMENTS: ClassVar[Entries] = {
        "lr": REQUIRED,
        "momentum": 0.0,
        "dampening": 0.0,
        "weight_decay": 0.0,
    }
    ARGUMENTS |= {"nesterov": False, "maximize": False}

    def start(self, p: Tensor, group: Entries) -> Entries:
        return zeros(p, "momentum_buffer") if group["momentum"] else {}

    def move(self, p: Tensor, g: Tensor, state: Entries, group: Entries) -> None:
        g, momentum = with_l2(p, g, group), group["momentum"]
        if momentum:
            b = state["momentum_buffer"].mul_(momentum).add_(g, alpha=1 - group["dampening"])
            g = g + momentum * b if group["nesterov"] else b
        p -= group["lr"] * g
