"""The training flags of utahnlp/consistency."""

from collections.abc import Mapping
from typing import Any

import optax

from jaxoptim.dialects.consistency.gradient_check import GradientCheck, grad_sanity_check
from jaxoptim.dialects.consistency.translation import detect as detect
from jaxoptim.dialects.consistency.translation import translate
from jaxoptim.dialects.files import load_config

__all__ = ["GradientCheck", "get_optimizer", "grad_sanity_check", "translate"]


def get_optimizer(
    opt: Any, shared: Any = None, **facts: Any
) -> optax.GradientTransformationExtraArgs:
    """consistency's `get_optimizer`.

    Args:
        opt: The flags, as an argparse `Namespace`, a mapping or a path.
        shared: An object or a mapping that holds `num_train_ex`, which the warm-up needs.
        **facts: As for `translate`.
    """
    held = shared if isinstance(shared, Mapping) else getattr(shared, "__dict__", {})
    facts = {"num_train_ex": held.get("num_train_ex")} | facts
    return translate(load_config(opt), **facts).build()
