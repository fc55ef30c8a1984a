"""The update rules, one family in each file. Importing a file registers its optimizers."""

from typing import Any

import optax

from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.optimizers import (  # noqa: F401
    adadelta,
    adafactor,
    adagrad,
    adam,
    adamax,
    asgd,
    bert_adam,
    cerebras,
    emmental,
    lamb,
    lbfgs,
    lion,
    muon,
    nadam,
    radam,
    rmsprop,
    rprop,
    schedulefree,
    sgd,
    slm_lab,
    stable_baselines3,
    timm,
    torchrec,
    transformers,
)


def optimizer(
    name: str, /, source: str = "torch", **arguments: Any
) -> optax.GradientTransformationExtraArgs:
    """Builds an optimizer by name, with the arguments and defaults that it has in its source.

        jaxoptim.optimizer("AdamW", lr=3e-4, betas=(0.9, 0.95))

    Args:
        name: The name of the optimizer's class in its source.
        source: The package that it comes from, such as "torch", "timm" or "cerebras". The command
            `jaxoptim list` shows all sources, and `jaxoptim.extend.register` adds more.
        **arguments: The arguments of the source's class. Any real-valued argument may be a
            schedule. `foreach`, `fused`, `capturable` and `differentiable` are accepted and have no
            effect. `mask` and `layout` work as in jaxoptim's own functions, such as `adafactor`.

    Raises:
        ConfigError: The name or an argument is unknown, or a value is invalid.
    """
    return OPTIMIZERS.find(name, source).build(arguments)
