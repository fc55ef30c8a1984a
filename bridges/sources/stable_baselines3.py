"""stable-baselines3's `RMSpropTFLike`. It saves the same keys as RMSprop up to torch 1.11."""

from bridges.description.runs import SavedOptimizer
from bridges.description.tensors import is_tensor, plain, to_numpy
from bridges.sources.imported import Imported
from bridges.sources.slot_forms import Count
from bridges.sources.source import LookAlike, Source
from jaxoptim.core.registry import OPTIMIZERS


def _may_have_started_from_1(saved: SavedOptimizer) -> bool:
    """Its average of g² starts from 1 and so stays above αᵗ. torch's starts from 0."""
    for group, states in zip(saved.groups, saved.states, strict=True):
        for state in (state for state in states if is_tensor(state.get("square_avg"))):
            alpha, step = plain(group["alpha"]), plain(state.get("step"))
            if not (isinstance(alpha, float) and isinstance(step, int) and 0 < alpha < 1 <= step):
                return False
            if (abs(to_numpy(state["square_avg"])) <= 0.9 * alpha**step).any():
                return False
    return True


_RECORD = Imported(
    OPTIMIZERS.find("RMSpropTFLike", "stable_baselines3"),
    {"square_avg", "momentum_buffer", "grad_avg"},
    Count.NUMBER,
    signs=None,
)
_LOOK_ALIKE = LookAlike(str(_RECORD), _RECORD.arguments, {"square_avg"}, _may_have_started_from_1)
SOURCE = Source("stable_baselines3", [_RECORD], look_alikes=[_LOOK_ALIKE])
