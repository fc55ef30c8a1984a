"""Describes a checkpoint's contents and all its ambiguities, for `jaxoptim inspect`."""

import collections
from collections.abc import Callable
from typing import Any

from bridges import schedulers
from bridges.description.notes import ArgumentFormat, Question, as_sentences
from bridges.description.runs import SavedOptimizer, SavedRun, SavedWeights
from bridges.description.tensors import plain
from bridges.readers.saved_values import shown
from bridges.resolve.options import Options
from bridges.resolve.rates import saved_schedulers
from bridges.resolve.resolution import Resolution
from jaxoptim.core.errors import JaxoptimError

_IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")


def survey(saved: SavedRun, format_argument: ArgumentFormat) -> dict[str, Any]:
    """Returns facts that can be written as JSON. Unlike `load`, it continues after a question."""
    resolution, questions = Resolution(saved, Options()), list[str]()

    def answer(stage: Callable[[], Any]) -> Any:
        try:
            return stage()
        except JaxoptimError as error:
            questions.append(
                error.formatted(format_argument) if isinstance(error, Question) else str(error)
            )
            return None

    kinds = answer(lambda: resolution.kinds) or [None] * len(saved.optimizers)
    named = answer(lambda: resolution.named(kinds)) or saved.optimizers
    if not questions:  # Other problems appear only when the parts are combined.
        answer(lambda: resolution.run)
    elif saved.schedulers and saved.optimizers and all(o.has_settings for o in saved.optimizers):
        # Saved scheduler states have their own position, so they do not need the optimizers' count.
        answer(lambda: saved_schedulers(saved, resolution.options, lambda: None, lambda: 1, []))
    assert isinstance(saved.weights, SavedWeights)
    tensors, default = set(saved.weights.tensors.values()), (saved.loop.schedule or {}).get("name")
    return {
        "format": saved.format,
        "weights": {
            "tensors": len(tensors),
            "tied": len(saved.weights.tensors) - len(tensors),
            "entries": sum(tensor.size for tensor in tensors),
            "dtypes": collections.Counter(sorted(str(tensor.dtype) for tensor in tensors)),
        },
        "optimizers": list(map(_optimizer, named, kinds)),
        "schedulers": [
            {
                "key": key,
                "class": default
                if schedulers.needs_function(state)
                else schedulers.class_name_of(state),
                "step": schedulers.position_in(state),
            }
            for key, state in saved.schedulers.items()
        ],
        "loss_scale": saved.scaling and shown(saved.scaling.scale),
        "notes": list(as_sentences(resolution.notes, format_argument)),
        "ambiguous": list(dict.fromkeys(questions)),
    }


def _optimizer(saved: SavedOptimizer, kind: Any) -> dict[str, Any]:
    names = saved.names or [None] * len(saved.groups)  # type: ignore[list-item]
    return {
        "key": saved.key,
        "class": kind and str(kind),
        "step": max((int(plain(s["step"])) for s in saved.all_states if "step" in s), default=None),
        "slots": sorted({str(slot) for state in saved.all_states for slot in state}),
        "groups": [
            {
                "parameters": len(states),
                "names": own,
                "settings": {
                    str(k): shown(v) for k, v in group.items() if k not in _IMPLEMENTATION
                },
            }
            for group, states, own in zip(saved.groups, saved.states, names, strict=True)
        ],
    }
