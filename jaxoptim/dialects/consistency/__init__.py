"""The training flags of utahnlp/consistency."""

from collections.abc import Mapping
from typing import Any

import optax

from jaxoptim.dialects.consistency.gradient_check import GradientCheck, grad_sanity_check
from jaxoptim.dialects.consistency.translation import KEYS as KEYS
from jaxoptim.dialects.consistency.translation import detect as detect
from jaxoptim.dialects.consistency.translation import translate
from jaxoptim.dialects.entry_points import Optimizer, shows_usage
from jaxoptim.dialects.files import read_with
from jaxoptim.dialects.messages import warn_differs
from jaxoptim.dialects.reading import with_facts

__all__ = ["GradientCheck", "get_optimizer", "grad_sanity_check", "translate"]


@shows_usage("Call tx = get_optimizer(opt, shared).")
def get_optimizer(
    opt: Any, shared: Any = None, **facts: Any
) -> optax.GradientTransformationExtraArgs:
    """consistency's `get_optimizer`. It returns an optax transformation.

    Args:
        opt: The flags, as an argparse `Namespace`, a mapping or a path.
        shared: An object or a mapping that has `num_train_ex`, which the warm-up needs.
        **facts: As for `translate`.
    """
    held = shared if isinstance(shared, Mapping) else getattr(shared, "__dict__", {})
    facts = {"num_train_ex": held.get("num_train_ex")} | facts
    if held.get("num_update"):
        consequence = (
            "the warm-up starts at 0, because its position is in the optimizer's state. To "
            "continue a run, restore that state"
        )
        warn_differs(("shared", "num_update"), consequence)
    return Optimizer(*read_with(with_facts(translate, facts, "consistency"), opt).build())
