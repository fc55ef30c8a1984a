"""Emmental's own optimizer. The other eleven that it offers come from torch."""

from functools import partial

from jaxoptim.optimizers.adam import Adam
from jaxoptim.optimizers.variants import variant

variant(
    "emmental",
    "BertAdam",
    partial(Adam, correct_bias=False, decoupled_weight_decay=True),
    """Emmental's `BertAdam`: `jaxoptim.adamw` without bias correction.

        θ ← θ − η·(m/(√v + ε) + λθ)

    Unlike the `BertAdam` of pytorch-pretrained-bert, it has no clipping and no warm-up. optax does
    not have this optimizer.
    """,
    {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.01},
)
