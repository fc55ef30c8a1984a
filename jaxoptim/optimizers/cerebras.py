"""Cerebras' variants of torch's optimizers. Lamb and Lion have their own files."""

from functools import partial

from jaxoptim.optimizers.adadelta import Adadelta
from jaxoptim.optimizers.adafactor import CerebrasAdafactor
from jaxoptim.optimizers.adagrad import Adagrad
from jaxoptim.optimizers.adam import Adam
from jaxoptim.optimizers.adamax import Adamax
from jaxoptim.optimizers.asgd import ASGD
from jaxoptim.optimizers.nadam import NAdam
from jaxoptim.optimizers.radam import RoundedRAdam
from jaxoptim.optimizers.rmsprop import RMSprop
from jaxoptim.optimizers.rprop import Rprop
from jaxoptim.optimizers.sgd import SGD
from jaxoptim.optimizers.variants import REQUIRED, variant

_ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.0}
_COMMON = {"weight_decay": 0.0, "maximize": False}

variant(
    "cerebras",
    "Adadelta",
    Adadelta,
    "Cerebras' `Adadelta`: the same as `jaxoptim.adadelta`.",
    {"lr": 1.0, "rho": 0.9, "eps": 1e-6, **_COMMON},
)
variant(
    "cerebras",
    "Adafactor",
    CerebrasAdafactor,
    """Cerebras' `Adafactor`: Shazeer and Stern (2018) without relative steps or momentum.

        R, C ← moving averages of the row and column means of g² + ε₁, with weight t^decay_rate
        u = g/√(R·C / mean R)
        θ ← θ − η·max(ε₂, rms θ)·(u / max(1, rms u) + λθ)

    The factor max(ε₂, rms θ) is 1 without `scale_parameter`. torch's Adafactor limits η to 1/√t,
    and does not apply that factor to the weight decay. `optax.adafactor` factors only large
    tensors, and its weight decay does not depend on η.
    """,
    {
        "lr": REQUIRED,
        "eps": (1e-30, 1e-3),
        "decay_rate": -0.8,
        "weight_decay": 0.0,
        "scale_parameter": True,
        "layout": "auto",
    },
    {"clip_threshold": 1.0, "beta1": None, "relative_step": False, "warmup_init": False},
    eps=("eps", "min_scale"),
    decay_rate="beta2_decay",
)
variant(
    "cerebras",
    "Adagrad",
    Adagrad,
    "Cerebras' `Adagrad`: `jaxoptim.adagrad` with ε = 1e-6.",
    {"lr": 1e-2, "lr_decay": 0.0, "initial_accumulator_value": 0.0, "eps": 1e-6, **_COMMON},
)
variant(
    "cerebras",
    "Adam",
    partial(Adam, eps_before_correction=True),
    """Cerebras' `Adam`: `jaxoptim.adam` with ε = 1e-6, added before the bias correction.

        θ ← θ − η·(√c₂/c₁)·m/(√v + ε)

    This equals the update of torch and of `optax.adam` with ε/√c₂ as their ε.
    """,
    {**_ADAM, "amsgrad": False},
)
variant(
    "cerebras",
    "AdamW",
    partial(Adam, eps_before_correction=True, decoupled_weight_decay=True),
    """Cerebras' `AdamW`: its `Adam` with decoupled weight decay, which defaults to 0.

        θ ← (1 − ηλ)·θ − η·k·m/(√v + ε)          k = √c₂/c₁, or 1 without `correct_bias`

    torch and `optax.adamw` add ε after the bias correction.
    """,
    {**_ADAM, "correct_bias": True, "amsgrad": False},
)
variant(
    "cerebras",
    "Adamax",
    Adamax,
    "Cerebras' `Adamax`: `jaxoptim.adamax` with η = 1e-3 and ε = 1e-6.",
    {**_ADAM, "maximize": False},
)
variant(
    "cerebras",
    "ASGD",
    ASGD,
    """Cerebras' `ASGD`: the same as `jaxoptim.asgd`.

    With a scheduler, its first step still uses the learning rate given to the constructor. Pass
    that rate as `initial_lr`.
    """,
    {"lr": 1e-2, "lambd": 1e-4, "alpha": 0.75, "t0": 1e6, **_COMMON, "initial_lr": None},
)
variant(
    "cerebras",
    "NAdam",
    partial(NAdam, counts_mu_twice=True),
    """Cerebras' `NAdam`: `jaxoptim.nadam`, but it divides m by 1 − Πₜ·μₜ·μₜ₊₁, counting μₜ twice.

    `optax.nadam` has no momentum schedule.
    """,
    {**_ADAM, "lr": 2e-3, "eps": 1e-8, "momentum_decay": 4e-3},
)
variant(
    "cerebras",
    "RAdam",
    partial(RoundedRAdam, rounds_limit=True),
    "Cerebras' `RAdam`: `jaxoptim.radam` with ε = 1e-6, and with ρ rounded as in the original.",
    _ADAM,
)
variant(
    "cerebras",
    "RMSprop",
    RMSprop,
    "Cerebras' `RMSprop`: the same as `jaxoptim.rmsprop`.",
    {
        "lr": 1e-2,
        "alpha": 0.99,
        "eps": 1e-8,
        "weight_decay": 0.0,
        "momentum": 0.0,
        "centered": False,
    },
    alpha="decay",
)
variant(
    "cerebras",
    "Rprop",
    Rprop,
    """Cerebras' `Rprop`: `jaxoptim.rprop` with η = 1e-3.

    Its step sizes start at the learning rate given to the constructor, even with a scheduler. Pass
    that rate as `initial_lr`.
    """,
    {"lr": 1e-3, "etas": (0.5, 1.2), "step_sizes": (1e-6, 50.0), "initial_lr": None},
    etas=("eta_minus", "eta_plus"),
    step_sizes=("min_step_size", "max_step_size"),
)
variant(
    "cerebras",
    "SGD",
    partial(SGD, dampens_first=True),
    "Cerebras' `SGD`: `jaxoptim.sgd`, but it dampens the first gradient too.",
    {"lr": REQUIRED, "momentum": 0.0, "dampening": 0.0, "nesterov": False, **_COMMON},
)
