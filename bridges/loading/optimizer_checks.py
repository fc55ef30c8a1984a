"""Holds a saved optimizer's settings and slots to what its class saves."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from bridges.loading.optimizer_classes import Kind, defaults_of
from bridges.loading.saved_optimizers import SET_BY_SCHEDULERS, SavedOptimizer, scalar_slots
from bridges.loading.saved_values import check_values, damaged, require_keys

_VECTOR = torch.zeros(2)
_LBFGS = {"n_iter": 0, "func_evals": 0, "t": 0.0, "H_diag": 0.0, "prev_loss": 0.0, "ro": [0.0]}
_LBFGS_VECTORS = {
    "d": _VECTOR,
    "prev_flat_grad": _VECTOR,
    "old_dirs": [_VECTOR],
    "old_stps": [_VECTOR],
}


def check_optimizer(
    saved: SavedOptimizer, kind: Kind, params: Sequence[Sequence[torch.Tensor]]
) -> None:
    """Raises for a value that the class would not have saved beside `params`, group by group."""
    owner = f"The optimizer at {saved.key!r}"
    like = dict.fromkeys(SET_BY_SCHEDULERS, 0.0) | defaults_of(kind)
    like.pop("buffer", None)  # A cache of SLM-Lab's RAdam, which is not read.
    # A BertAdam's schedule is a name or an object, and has no default that could stand in.
    required = ["schedule"] if like.pop("schedule", None) is not None else []
    for group, states, members in zip(saved.groups, saved.states, params, strict=True):
        if saved.has_settings:  # Otherwise they are a recipe's.
            require_keys(group, required, owner)
            check_values(group, like, owner)
        for state, param in zip(states, members, strict=False):
            slots = {k: v for k, v in state.items() if v is not None or k in scalar_slots(state)}
            if kind.name == "LBFGS":
                _check_lbfgs(slots, members, owner)
            else:
                _check_slots(slots, param, owner)


def _check_slots(slots: Mapping[str, Any], param: torch.Tensor, owner: str) -> None:
    scalars = scalar_slots(slots)
    check_values(slots, {k: 0.0 if k in scalars else _VECTOR for k in slots if k != "RMS"}, owner)
    for slot, value in slots.items():
        if torch.is_tensor(value) and value.is_complex() and not param.is_complex():
            raise damaged(owner, f"its {slot} is complex, but the parameter is not")


def _check_lbfgs(state: Mapping[str, Any], params: Sequence[torch.Tensor], owner: str) -> None:
    check_values(state, _LBFGS | _LBFGS_VECTORS, owner)
    if not state.get("n_iter"):
        return
    require_keys(state, _LBFGS | _LBFGS_VECTORS, owner)
    if len({len(state[ring]) for ring in ("ro", "old_dirs", "old_stps")}) > 1:
        raise damaged(owner, "its ro, old_dirs and old_stps differ in length")
    size = sum(param.numel() * (1 + param.is_complex()) for param in params)
    for vector in (state["d"], state["prev_flat_grad"], *state["old_dirs"], *state["old_stps"]):
        if vector.shape != (size,) or vector.is_sparse or vector.is_complex():
            shape = tuple(vector.shape)
            raise damaged(owner, f"a vector {shape} does not fit the {size} entries of the weights")
