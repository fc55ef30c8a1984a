"""The optimizer configs of Twitter's the-algorithm-ml: recap's, and the generic one."""

from typing import Any

import jax
import optax
from flax import nnx

from jaxoptim.dialects.files import load_config
from jaxoptim.dialects.recap.config import LearningRate
from jaxoptim.dialects.recap.translation import detect as detect
from jaxoptim.dialects.recap.translation import translate
from jaxoptim.dialects.schema import parse

__all__ = ["build_optimizer", "compute_lr", "translate"]


def build_optimizer(
    model: Any, optimizer_config: Any, emb_optimizer_config: Any = None, **facts: Any
) -> optax.GradientTransformationExtraArgs:
    """recap's `build_optimizer`. The schedules are inside, so there is no scheduler to step.

    Args:
        model: The parameters, or an `nnx.Module`. Only their names are read, so that a parameter
            in two tasks, a task without parameters or a group without a rate fails here.
        optimizer_config: A path or a mapping: the whole config, or its `optimizer` section.
        emb_optimizer_config: `model.large_embeddings.optimizer`, if the config lacks it.
        **facts: As for `translate`.
    """
    config = load_config(optimizer_config)
    tx = translate(config, emb_optimizer_config=emb_optimizer_config, **facts).build()
    jax.eval_shape(tx.init, nnx.state(model, nnx.Param) if isinstance(model, nnx.Module) else model)
    return tx


def compute_lr(lr_config: Any, step: Any) -> Any:
    """recap's `compute_lr`: a rate such as `{"constant": 1e-3}` at a step, which may be traced."""
    return parse(LearningRate, lr_config, ("lr_config",)).schedule(("lr_config",))(step)
