"""What a checkpoint holds, and each question that it leaves open."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

from bridges.loading.checkpoint import Checkpoint
from bridges.loading.optimizer_classes import settle_class
from bridges.loading.optimizers import IMPLEMENTATION
from bridges.loading.options import Options
from bridges.loading.parameters import settle_model, settle_names
from bridges.loading.rebuilding import class_hints, rebuild, require_optimizer, with_loop_settings
from bridges.loading.saved_optimizers import SavedOptimizer
from bridges.loading.saved_schedulers import (
    UnknownSchedulerError,
    needs_function,
    position_in,
    rebuild_scheduler,
)
from bridges.loading.scheduling import HOW_TO_SCHEDULE
from jaxoptim.core.errors import JaxoptimError


def survey(checkpoint: Checkpoint, options: Options) -> dict[str, Any]:
    """Facts that JSON can hold. Unlike `load`, it goes on past the first open question."""
    notes, questions = list(checkpoint.notes), list[str]()

    @contextlib.contextmanager
    def asking() -> Iterator[None]:
        try:
            yield
        except JaxoptimError as error:
            questions.append(str(error))

    with asking():
        require_optimizer(checkpoint)
    with_loop_settings(checkpoint, options, notes)
    optimizers = [_optimizer(saved) for saved in checkpoint.optimizers]
    for facts, saved, given in zip(
        optimizers, checkpoint.optimizers, options.each("optimizer", len(optimizers)), strict=True
    ):
        if saved.has_settings:
            with asking():
                facts["class"] = str(
                    settle_class(saved, given, class_hints(checkpoint, options), notes)
                )
    with asking():
        if optimizers:
            model = settle_model(checkpoint, options.model, notes)
            trainer = checkpoint.trainer is not None
            names = settle_names(checkpoint.optimizers, model, options, trainer, notes)
            for group, members in zip(
                (g for o in optimizers for g in o["groups"]), names, strict=True
            ):
                group |= {"parameters": len(members), "names": members}
    schedulers = []
    for key, state in checkpoint.schedulers.items():
        schedulers.append({"key": key, "class": None, "step": position_in(state)})
        if checkpoint.trainer and checkpoint.trainer.schedule and needs_function(state):
            schedulers[-1]["class"] = checkpoint.trainer.schedule["name"]
            continue
        try:
            schedulers[-1]["class"] = type(rebuild_scheduler(state, None)).__name__
        except (UnknownSchedulerError, TypeError, ValueError, KeyError) as reason:
            questions.append(f"The scheduler at {key!r} {reason}. {HOW_TO_SCHEDULE}")
    if not questions:  # What is left shows only when the parts meet.
        with asking():
            rebuilt = rebuild(checkpoint, options)
            rebuilt.check_clock()
            notes = rebuilt.notes
    tensors = {id(tensor): tensor for tensor in checkpoint.weights.values()}.values()
    return {
        "format": checkpoint.format,
        "weights": {
            "tensors": len(tensors),
            "tied": len(checkpoint.weights) - len(tensors),
            "entries": sum(tensor.numel() for tensor in tensors),
            "dtypes": collections.Counter(str(t.dtype).removeprefix("torch.") for t in tensors),
        },
        "optimizers": optimizers,
        "schedulers": schedulers,
        "loss_scale": _shown(checkpoint.scaler["scale"]) if checkpoint.scaler else None,
        "notes": notes,
        "ambiguous": questions,
    }


def _optimizer(saved: SavedOptimizer) -> dict[str, Any]:
    groups = [
        {
            "parameters": len(states),
            "names": None,
            "settings": {str(k): _shown(v) for k, v in group.items() if k not in IMPLEMENTATION},
        }
        for group, states in zip(saved.groups, saved.states, strict=True)
    ]
    slots = sorted({str(slot) for state in saved.all_states for slot in state})
    return {
        "key": saved.key,
        "class": None,
        "step": saved.counted,
        "slots": slots,
        "groups": groups,
    }


def _shown(value: Any) -> str:
    if hasattr(value, "shape") and value.numel() != 1:
        return f"a tensor of shape {tuple(value.shape)}"
    return f"{value.item() if hasattr(value, 'item') else value!r:.80}"
