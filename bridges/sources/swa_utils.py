"""torch's `AveragedModel`."""

import math
from typing import Any

import torch
from torch.optim.swa_utils import AveragedModel

from bridges.sources.source import Averager, Source, own_code
from jaxoptim.transforms.averaging import Average

_COUNTS = (1, 2, 7, 1000, 10**6)


def averaged_model(holder: Any) -> Averager | None:
    """Returns the parts of an `AveragedModel`, or None for any other object."""
    if not isinstance(holder, AveragedModel):
        return None
    return Averager(holder, holder.module, _settings(holder), holder.n_averaged)


def _settings(holder: Any) -> Average | None:
    """Identifies the average by running its function, which may be any code, on test values."""
    if own_code(holder.update_parameters) is not own_code(AveragedModel.update_parameters):
        return None
    if holder.avg_fn is None and holder.multi_avg_fn is None:
        return Average(None, copy_first=True)
    try:
        results = [_folded(holder, count) for count in _COUNTS]
    except Exception:  # If the user's code raises, the settings are unknown.
        return None
    decay = results[0][0]
    for settings, decays in (decay, [decay] * len(_COUNTS)), (None, [n / (n + 1) for n in _COUNTS]):
        pairs = zip(results, decays, strict=True)
        if 0 <= decay <= 1 and all(_is_mix(result, share) for result, share in pairs):
            return Average(settings and round(settings, 12), copy_first=True)
    return None


def _is_mix(result: list[float], share: float) -> bool:
    # torch divides by its count in float32.
    pairs = zip(result, (share, 1 - share), strict=True)
    return all(math.isclose(ours, theirs, abs_tol=1e-7) for ours, theirs in pairs)


def _folded(holder: Any, count: int) -> list[float]:
    """Returns the weights of the old average and of the new sample, after `count` samples."""
    old, new = torch.eye(2, dtype=torch.float64)
    if holder.avg_fn is not None:
        return holder.avg_fn(old, new, torch.tensor(count)).tolist()
    holder.multi_avg_fn([old], [new], torch.tensor(count))
    return old.tolist()


SOURCE = Source("swa_utils", averager=averaged_model)
