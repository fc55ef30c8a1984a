"""TorchRec: its row-wise Adagrad, and its state dicts, which have slots by name and no settings."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from bridges.description.runs import SavedOptimizer, Slots
from bridges.description.tensors import Shape, is_tensor
from bridges.sources.referenced import Referenced
from bridges.sources.slot_forms import Count
from bridges.sources.source import Source, StateStructure
from bridges.sources.torch_optim import LikeAdagrad
from jaxoptim.core.registry import OPTIMIZERS


class _RowWiseAdagrad(LikeAdagrad, Referenced):
    """It has the keys of Adagrad, but each `sum` is one column."""

    def can_read(self, saved: SavedOptimizer) -> bool:
        sums: list[Any] = [state.get("sum") for state in saved.all_states if state]
        are_columns = all(is_tensor(each) and tuple(each.shape[1:]) == (1,) for each in sums)
        return bool(sums) and are_columns and super().can_read(saved)

    def shape_among(self, state: Slots, shapes: Collection[Shape]) -> Shape | None:
        height = state["sum"].shape[0] if "sum" in state else None
        fitting = [shape for shape in shapes if len(shape) == 2 and shape[0] == height]
        return fitting[0] if len(fitting) == 1 else None


def _matches(node: Mapping[Any, Any], key: str) -> bool:
    state = node.get("state")
    if set(node) != {"state"} or not isinstance(state, dict):
        return False
    # Plain SGD has no slots. Then only its key distinguishes it from a config.
    return all(map(_is_slots, state.values())) and (
        "optim" in key.lower() or any(map(_has_usual_slot, state.values()))
    )


def _is_slots(node: Any) -> bool:
    return isinstance(node, dict) and not any(
        key in ("weight", "bias", "param_groups") or "." in str(key) for key in node
    )


def _has_usual_slot(slots: Mapping[str, Any]) -> bool:
    return bool({"step", "momentum_buffer"} & slots.keys()) and any(map(is_tensor, slots.values()))


def _read(key: str, node: Mapping[Any, Any], read: Callable[..., SavedOptimizer]) -> SavedOptimizer:
    return read({**node, "param_groups": [{"params": list(map(str, node["state"]))}]})


ROW_WISE_ADAGRAD = _RowWiseAdagrad(
    OPTIMIZERS.find("RowWiseAdagrad", "torchrec"), {"sum"}, Count.SCALAR, packages=["torchrec"]
)
SOURCE = Source("torchrec", [ROW_WISE_ADAGRAD], structures=[StateStructure(_matches, _read)])
