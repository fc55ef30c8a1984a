"""SLM-Lab's optimizers."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import optax

from jaxoptim.core.errors import ConfigError, suggestion
from jaxoptim.core.registry import OPTIMIZERS, Entry
from jaxoptim.optimizers.adam import Adam
from jaxoptim.optimizers.radam import RoundedRAdam
from jaxoptim.optimizers.rmsprop import RMSprop
from jaxoptim.optimizers.variants import variant
from jaxoptim.transforms.lookahead import Lookahead

_ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}

variant(
    "slm_lab",
    "GlobalAdam",
    partial(Adam, eps_before_correction=True),
    """SLM-Lab's `GlobalAdam`: `jaxoptim.adam` with ε added before the bias correction.

        θ ← θ − η·(√c₂/c₁)·m/(√v + ε)

    This equals the update of torch and of `optax.adam` with ε/√c₂ as their ε.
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
    """SLM-Lab's `RAdam`: `jaxoptim.radam` with decoupled weight decay.

    For float32 parameters, ρ is rounded as in SLM-Lab. At β₂ = 0.9999, rectification therefore
    starts at step 2 instead of 6. `optax.radam` has no weight decay, and adds ε after the bias
    correction.
    """,
    _ADAM,
)


def slm_lookahead(
    alpha: float = 0.5, k: int = 5, optimizer: str = "RAdam", **arguments: Any
) -> optax.GradientTransformationExtraArgs:
    """SLM-Lab's `Lookahead`: `jaxoptim.lookahead` around the optimizer that `optimizer` names.

    The name is looked up in SLM-Lab's optimizers first, and then in torch's. That optimizer
    receives the other arguments. If it has its own `alpha`, as RMSprop and ASGD do, pass it as
    `inner_alpha`. Unlike `optax.lookahead`, this needs no special container for the parameters.
    """
    if "inner_alpha" in arguments:
        arguments["alpha"] = arguments.pop("inner_alpha")
    return Lookahead(alpha, k).wrap(_inner_entry(optimizer).build(arguments))


def _inner_entry(name: str) -> Entry:
    # As in SLM-Lab v4, whose classes hide torch's of the same name.
    for source in ("slm_lab", "torch"):
        for entry in OPTIMIZERS:
            if (entry.source, entry.name.lower()) == (source, str(name).lower()):
                return entry
    near = suggestion(str(name), {e.name for e in OPTIMIZERS if e.source in ("slm_lab", "torch")})
    raise ConfigError(f"Lookahead: neither SLM-Lab nor torch has an optimizer {name!r}. {near}")


class _LookaheadEntry(Entry):
    """Lists the arguments of the default inner optimizer, but accepts those of any other."""

    def default(self, argument: str) -> Any:
        inner = _inner_entry(super().default("optimizer"))
        return inner.default(argument) if argument in inner.spelling else super().default(argument)

    def build(self, arguments: Mapping[str, Any]) -> Any:
        return self.factory(**arguments)

    def rate(self, arguments: Mapping[str, Any], step: Any) -> Any:
        inner = _inner_entry(arguments.get("optimizer", self.default("optimizer")))
        return inner.rate(arguments, step)


_RADAM = OPTIMIZERS.find("RAdam", "slm_lab")
_SPELLING = {own: own for own in ("alpha", "k", "optimizer")} | dict(_RADAM.spelling)
OPTIMIZERS.put(
    _LookaheadEntry("slm_lab", "Lookahead", slm_lookahead, _SPELLING, _RADAM.ignored, _RADAM.fixed)
)
