"""The name of each stage in a checkpoint's keys. It does not depend on the name of a class.

Stored checkpoints depend on every name here. Never change one, and never add a row for a class
that a release has already saved without one.
"""

import dataclasses
from typing import Any

import optax

from jaxoptim.core.state import FrozenState, RuleState
from jaxoptim.core.views import ViewsState
from jaxoptim.transforms.accumulation import AccumulateState
from jaxoptim.transforms.averaging import AverageState
from jaxoptim.transforms.compact import CompactState
from jaxoptim.transforms.greedy import GreedyMemory
from jaxoptim.transforms.guard import GuardState
from jaxoptim.transforms.lookahead import LookaheadState, SyncState
from jaxoptim.transforms.master_weights import MasterState
from jaxoptim.transforms.plateau import Patience, PlateauState
from jaxoptim.transforms.restarts import ResetState

# The name in format 2, and that in format 1.
_OURS: dict[type, tuple[str, str]] = {
    AccumulateState: ("accumulate", "AccumulateState"),
    AverageState: ("average", "AverageState"),
    CompactState: ("compact", "CompactState"),
    FrozenState: ("frozen", "FrozenState"),
    GreedyMemory: ("greedy", "GreedyMemory"),
    GuardState: ("guard", "GuardState"),
    LookaheadState: ("lookahead", "LookaheadState"),
    MasterState: ("master_weights", "MasterState"),
    Patience: ("patience", "Patience"),
    PlateauState: ("plateau", "PlateauState"),
    ResetState: ("reset", "ResetState"),
    RuleState: ("rule", "RuleState"),
    ViewsState: ("per_layer", "ViewsState"),
    SyncState: ("lookahead_sync", "SyncState"),
}

# Format 1 used the name that optax exports. If optax drops one, add its new spelling here.
OPTAX_STATES = {
    "AddNoiseState": "optax.add_noise",
    "ApplyIfFiniteState": "optax.apply_if_finite",
    "EmaState": "optax.ema",
    "FactoredState": "optax.factored_rms",
    "InjectHyperparamsState": "optax.inject_hyperparams",
    "InjectStatefulHyperparamsState": "optax.inject_stateful_hyperparams",
    "LookaheadState": "optax.lookahead",
    "MultiStepsState": "optax.multi_steps",
    "ScaleByAdaDeltaState": "optax.adadelta",
    "ScaleByAdamState": "optax.adam",
    "ScaleByAdanState": "optax.adan",
    "ScaleByAmsgradState": "optax.amsgrad",
    "ScaleByBeliefState": "optax.belief",
    "ScaleByLBFGSState": "optax.lbfgs",
    "ScaleByLionState": "optax.lion",
    "ScaleByNovogradState": "optax.novograd",
    "ScaleByRStdDevState": "optax.stddev",
    "ScaleByRmsState": "optax.rms",
    "ScaleByRpropState": "optax.rprop",
    "ScaleByRssState": "optax.rss",
    "ScaleBySM3State": "optax.sm3",
    "ScaleByScheduleState": "optax.schedule",
    "TraceState": "optax.trace",
}

_NAMES = _OURS | {
    getattr(optax, exported): (stored, exported)
    for exported, stored in OPTAX_STATES.items()
    if hasattr(optax, exported)
}


def stored_name(cls: Any) -> str:
    """The name of a stage in format 2. An unlisted stage is named after its fields."""
    if cls in _NAMES:
        return _NAMES[cls][0]
    is_tuple = hasattr(cls, "_fields")
    fields = cls._fields if is_tuple else [field.name for field in dataclasses.fields(cls)]
    return f"({','.join(sorted(fields))})"


def format_1_name(cls: type) -> str:
    """The name of a stage in format 1: what its class was called when that was released."""
    return _NAMES[cls][1] if cls in _NAMES else cls.__name__
