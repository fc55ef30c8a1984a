"""apex's `FusedAdam` of 2019, and its `FP16_Optimizer`, which has one flat master per group."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from bridges.description.notes import Note, Question
from bridges.description.runs import SavedOptimizer, Scaling
from bridges.description.tensors import Tensor, as_tensor, plain
from bridges.description.weights import Weight
from bridges.readers.saved_values import FLOATS, check_values
from bridges.sources.referenced import Referenced
from bridges.sources.slot_forms import Count
from bridges.sources.source import Source, StateStructure, Unwrapped, Wrapper, steps_as
from jaxoptim.core.errors import MigrationError, listing
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.transforms.loss_scale import LossScale

_MASTERS = "fp32_groups_flat"
_STATIC = {_MASTERS: (FLOATS,), "dynamic_loss_scale": bool, "cur_scale": float, "cur_iter": int}
_DYNAMIC = {"last_overflow_iter": float, "scale_factor": float, "scale_window": int}


class _FusedAdam(Referenced):
    def read_outside(self, optimizer: Any) -> dict[str, Any]:
        return {"eps_inside_sqrt": getattr(optimizer, "eps_mode", 1) == 0}


class _FP16Optimizer(Wrapper):
    def matches(self, optimizer: Any) -> bool:
        kept = ("fp16_groups", _MASTERS, "cur_scale", "cur_iter")
        return steps_as(optimizer, "FP16_Optimizer") and all(hasattr(optimizer, k) for k in kept)

    def unwrap(self, wrapper: Any, parts: Unwrapped) -> Unwrapped:
        groups, state, masters = [], dict[Any, Any](), dict[Any, Any]()
        flat = zip(parts.groups, wrapper.fp16_groups, wrapper.fp32_groups_flat, strict=True)
        for index, (group, params, master) in enumerate(flat):
            sizes, whole = [param.numel() for param in params], parts.state.get(master, {})
            vectors = {key: value for key, value in whole.items() if key != "step"}
            _check_sizes(index, [vector.numel() for vector in (master, *vectors.values())], sizes)
            groups.append({**group, "params": params})
            masters |= _views(master, params)
            pieces = {key: _views(vector, params) for key, vector in vectors.items()}
            state |= {p: whole | {key: piece[p] for key, piece in pieces.items()} for p in params}
        scaling, calls = _scaling(vars(wrapper)), wrapper.cur_iter
        return dataclasses.replace(
            parts, groups=groups, state=state, masters=masters, scaling=scaling, calls=calls
        )

    def rewrap(self, wrapper: Any, parts: Unwrapped) -> None:
        for params, master in zip(wrapper.fp16_groups, wrapper.fp32_groups_flat, strict=True):
            states = [parts.state.get(param, {}) for param in params]
            wrapper.optimizer.state[master] = _joined(states, master) if all(states) else {}
        wrapper.cur_iter = parts.calls
        if parts.scaling is not None:
            wrapper.cur_scale = parts.scaling.scale
            wrapper.last_overflow_iter = wrapper.cur_iter - parts.scaling.clean_steps - 1


def _check_sizes(index: int, lengths: Sequence[int], sizes: Sequence[int]) -> None:
    if any(length != sum(sizes) for length in lengths):
        raise MigrationError(
            f"The flat vectors of FP16_Optimizer's group {index} do not have the {sum(sizes)} "
            "entries of its parameters. Its state belongs to another model."
        )


def _views(vector: torch.Tensor, params: list[torch.Tensor]) -> dict[torch.Tensor, torch.Tensor]:
    parts = vector.detach().split([param.numel() for param in params])
    return {param: part.view_as(param) for param, part in zip(params, parts, strict=True)}


def _joined(states: list[dict[str, Any]], master: torch.Tensor) -> dict[str, Any]:
    slots = [slot for slot in states[0] if slot != "step"]
    vectors = {slot: torch.cat([s[slot].flatten() for s in states]).to(master) for slot in slots}
    return {"step": max(int(state["step"]) for state in states), **vectors}


def _scaling(kept: Mapping[str, Any]) -> Scaling:
    scale = float(kept["cur_scale"])
    if not kept["dynamic_loss_scale"]:
        return Scaling(LossScale.static(scale), scale, 0)
    factor, window = plain(kept["scale_factor"]), plain(kept["scale_window"])
    settings = LossScale(scale, window, factor, 1 / factor if factor else 0, min_scale=1.0)
    return Scaling(settings, scale, int(kept["cur_iter"] - kept["last_overflow_iter"] - 1) % window)


def _read(key: str, node: Mapping[str, Any], read: Callable[..., SavedOptimizer]) -> SavedOptimizer:
    types = _STATIC | (_DYNAMIC if node.get("dynamic_loss_scale") else {})
    check_values(node, types, "FP16_Optimizer", required=types)
    saved, masters = read(node["optimizer_state_dict"]), list(map(as_tensor, node[_MASTERS]))
    if list(map(len, saved.states)) != [1] * len(masters):
        raise ValueError("it does not have exactly one master for each group")
    saved = dataclasses.replace(saved, scaling=_scaling(node), calls=int(node["cur_iter"]))
    return dataclasses.replace(saved, split=functools.partial(_split, saved, masters))


def _split(
    saved: SavedOptimizer,
    vectors: Sequence[Tensor],
    params: Mapping[str, Weight],
    given: Iterator[Weight] | None,
    notes: list[Note],
) -> SavedOptimizer:
    """Splits the flat vectors. Each master is identified by the parameter that it rounds to."""
    by_first = collections.defaultdict[tuple[Any, Any], list[Weight]](list)
    for weight in params.values():
        if weight.tensor.size:
            by_first[weight.tensor.dtype, weight.tensor.first().item()].append(weight)
    names, states, masters = [], [], dict[str, Tensor]()
    for index, (vector, (whole,)) in enumerate(zip(vectors, saved.states, strict=True)):
        vector = vector.reshape((vector.size,)) if vector.ndim != 1 else vector
        members, start = [], 0
        while start < vector.size:
            head = vector.piece(start, (1,)).read()
            fitting = [
                weight
                for dtype in {dtype for dtype, _ in by_first}
                for weight in by_first.get((dtype, head.astype(dtype).item()), ())
                if weight.name not in masters and _holds(vector, start, weight.tensor)
            ]
            weight = _only(fitting, given, f"entry {start} of FP16_Optimizer's group {index}")
            masters[weight.name] = vector.piece(start, weight.shape)
            members.append(weight)
            start += weight.tensor.size
        slots = {
            key: value
            for key, value in whole.items()
            if isinstance(value, Tensor) and key != "step"
        }
        sizes = [weight.tensor.size for weight in members]
        _check_sizes(
            index, [value.size if value.ndim == 1 else -1 for value in slots.values()], sizes
        )
        names.append([weight.name for weight in members])
        states.append([
            {**whole, **{key: value.piece(at, weight.shape) for key, value in slots.items()}}
            for weight, at in zip(members, itertools.accumulate(sizes, initial=0), strict=False)
        ])  # fmt: skip
    origin = "inferred" if given is None else "given, and checked"
    notes.append(Note(f"The parameters' names were {origin} by the values of their masters."))
    return dataclasses.replace(saved, names=names, states=states, masters=masters)


def _holds(vector: Tensor, start: int, tensor: Tensor) -> bool:
    return start + tensor.size <= vector.size and np.array_equal(
        vector.piece(start, tensor.shape).read().astype(tensor.dtype), tensor.read()
    )


def _only(fitting: list[Weight], given: Iterator[Weight] | None, location: str) -> Weight:
    if given is not None:
        wanted = next(given, None)
        fitting = [weight for weight in fitting if weight is wanted]
    if not fitting:
        remedy = (
            "The weights and the masters are from different steps."
            if given is None
            else "Check {names}."
        )
        raise Question(f"No weight has the values of the masters at {location}.", remedy)
    if len(fitting) > 1:
        raise Question(
            f"The masters at {location} are ambiguous: they could be "
            f"{listing(weight.name for weight in fitting)}.",
            "Pass {names}, with the parameters' names in the optimizer's order.",
        )
    return fitting[0]


_RECORD = _FusedAdam(
    OPTIMIZERS.find("FusedAdam", "apex"),
    {"exp_avg", "exp_avg_sq"},
    Count.NUMBER,
    packages=["apex"],
    marks={"bias_correction", "max_grad_norm"},  # The later FusedAdam has no max_grad_norm.
    unsaved=["eps_inside_sqrt"],
)
_STRUCTURE = StateStructure(lambda node, key: _MASTERS in node, _read)
SOURCE = Source("apex", [_RECORD], [_FP16Optimizer()], [_STRUCTURE])
