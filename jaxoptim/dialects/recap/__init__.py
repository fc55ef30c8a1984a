"""The optimizer configs of Twitter's the-algorithm-ml: recap's, TwHIN's and the generic one."""

from typing import Any

import jax
import optax

from jaxoptim.dialects.entry_points import OptimizerAndScheduler, shows_usage
from jaxoptim.dialects.facts import shapes_of
from jaxoptim.dialects.files import load_config, read_with
from jaxoptim.dialects.reading import with_facts
from jaxoptim.dialects.recap.config import LearningRate
from jaxoptim.dialects.recap.translation import KEYS as KEYS
from jaxoptim.dialects.recap.translation import detect as detect
from jaxoptim.dialects.recap.translation import translate
from jaxoptim.dialects.schema import parse

__all__ = ["build_optimizer", "compute_lr", "translate"]


@shows_usage("Call tx = build_optimizer(params, optimizer_config, emb_optimizer_config).")
def build_optimizer(
    model: Any, optimizer_config: Any, emb_optimizer_config: Any = None, **facts: Any
) -> optax.GradientTransformationExtraArgs:
    """recap's `build_optimizer`. It returns an optax transformation that includes the schedules.

    recap's form `optimizer, scheduler = build_optimizer(...)` also works. `optimizer` is then the
    transformation, and `scheduler.step()` does nothing.

    Args:
        model: The parameters, or an `nnx.Module`. They are used only to detect errors early: a
            parameter in two tasks, a task without parameters, or a group without a learning rate.
        optimizer_config: A path, a mapping or recap's own config object. It may be the whole
            config, its `optimizer` section, or TwHIN's `model` section.
        emb_optimizer_config: `model.large_embeddings.optimizer`, if the config does not have it.
        **facts: As for `translate`.
    """
    facts |= load_config({"emb_optimizer_config": emb_optimizer_config})
    tx = read_with(with_facts(translate, facts, "recap"), optimizer_config).build()
    shapes = shapes_of(model)
    jax.eval_shape(
        tx.init, {name: jax.ShapeDtypeStruct(shapes[name], "float32") for name in shapes}
    )
    return OptimizerAndScheduler(*tx)


@shows_usage("Call compute_lr(lr_config, step).")
def compute_lr(lr_config: Any, step: Any) -> Any:
    """recap's `compute_lr`: evaluates a config such as `{"constant": 1e-3}` at a step.

    The step may be traced.
    """
    [rate], at = load_config({"lr_config": lr_config}).values(), ("lr_config",)
    return parse(LearningRate, rate, at).schedule(at)(step)
