"""SLM-Lab's optimizers. Its Lookahead, which wraps another, is in `recipe/composites.py`."""

from functools import partial

from jaxoptim.optimizers.adam import Adam
from jaxoptim.optimizers.radam import RoundedRAdam
from jaxoptim.optimizers.rmsprop import RMSprop
from jaxoptim.optimizers.variants import variant

_ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}

variant(
    "slm_lab",
    "GlobalAdam",
    partial(Adam, eps_before_correction=True),
    """SLM-Lab's `GlobalAdam`: `jaxoptim.adam` with ε added before the bias correction.

        θ ← θ − η·(√c₂/c₁)·m/(√v + ε)

    That is the ε of torch and of `optax.adam` divided by √c₂.
    """,
    _ADAM,
)
variant(
    "slm_lab",
    "GlobalRMSprop",
    partial(RMSprop, momentum=0.0, centered=False),
    "SLM-Lab's `GlobalRMSprop`: `jaxoptim.rmsprop` without momentum or centering.",
    {"lr": 1e-2, "alpha": 0.99, "eps": 1e-8, "weight_decay": 0.0},
    alpha="decay",
)
variant(
    "slm_lab",
    "RAdam",
    partial(RoundedRAdam, rounds_limit=False, decoupled_weight_decay=True),
    """SLM-Lab's `RAdam`: `jaxoptim.radam` with decoupled decay.

    For float32 parameters ρ is rounded as in the original, which at β₂ = 0.9999 starts to rectify
    at step 2 instead of 6. `optax.radam` has no decay, and adds ε after the bias correction.
    """,
    _ADAM,
)
