"""torch's L-BFGS. Its history is in the first parameter's state, as vectors over all weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from bridges.description.runs import Settings, Slots
from bridges.description.tensors import Shape, Tensor, plain
from bridges.description.weights import Weight
from bridges.readers.saved_values import FLOATS, check_values
from bridges.sources.slot_forms import Count
from bridges.sources.source import Source
from bridges.sources.torch_optim import TorchOptim
from jaxoptim.core.errors import MigrationError
from jaxoptim.core.registry import OPTIMIZERS

_COUNTS = ("func_evals", "n_iter")
_NUMBERS = ("t", "prev_loss", "H_diag")
_VECTORS = ("d", "prev_flat_grad")
_RINGS = ("old_dirs", "old_stps")
_TYPES = {
    **dict.fromkeys(_COUNTS, int),
    **dict.fromkeys(_NUMBERS, float),
    **dict.fromkeys(_VECTORS, FLOATS),
    **dict.fromkeys(_RINGS, (FLOATS,)),
    "ro": (float,),
}


class _LBFGS(TorchOptim):
    def keeps_state(self, group: Settings) -> bool:
        return False

    def shape_of(self, state: Slots) -> Shape | None:
        return None

    def read_state(
        self, group: Settings, states: Mapping[Weight, Slots], updates: int
    ) -> tuple[dict[Weight, Slots], Slots]:
        state = {
            key: value for key, value in next(iter(states.values())).items() if value is not None
        }
        check_values(state, _TYPES, "LBFGS", required=_TYPES if state.get("n_iter") else ())
        shared = {key: plain(state.get(key, 0)) for key in _COUNTS}
        if not shared["n_iter"]:
            return {weight: {} for weight in states}, shared
        pairs, size = len(state["ro"]), plain(group["history_size"])
        if any(len(state[ring]) != pairs for ring in _RINGS):
            raise MigrationError("LBFGS's ro, old_dirs and old_stps differ in length.")
        if pairs > size:
            raise MigrationError(
                f"LBFGS holds {pairs} pairs. Increase history_size to that number."
            )
        starts = np.cumsum([0, *(_real_size(weight.tensor) for weight in states)]).tolist()
        for vector in (*(state[key] for key in _VECTORS), *state["old_dirs"], *state["old_stps"]):
            if vector.shape != (starts[-1],) or vector.dtype.kind == "c":
                raise MigrationError(
                    f"LBFGS has a vector {vector.shape}, which does not fit the {starts[-1]} "
                    "entries of the weights. Its state belongs to another model."
                )
        slots: dict[Weight, Slots] = {
            weight: {key: _cut(state[key], start, weight.tensor) for key in _VECTORS}
            | {key: [_cut(vector, start, weight.tensor) for vector in state[key]] for key in _RINGS}
            for weight, start in zip(states, starts, strict=False)
        }
        shared |= {key: plain(state[key]) for key in _NUMBERS}
        return slots, shared | {"pairs": pairs, "ro": np.pad(plain(state["ro"]), (0, size - pairs))}

    def write_state(
        self, group: Settings, slots: Mapping[torch.Tensor, Slots], shared: Slots
    ) -> dict[torch.Tensor, dict[str, Any]]:
        first, counts = group["params"][0], {key: int(shared[key]) for key in _COUNTS}
        if not counts["n_iter"]:
            return {first: counts if counts["func_evals"] else {}}

        def flat(slot: str, index: Any = ...) -> torch.Tensor:
            parts = [
                slots[param][slot][index].to(param) if param in slots else torch.zeros_like(param)
                for param in group["params"]
            ]
            return torch.cat(
                [(torch.view_as_real(p) if p.is_complex() else p).flatten() for p in parts]
            )

        direction = flat("d")

        def scalar(value: Any) -> torch.Tensor:
            return direction.new_tensor(float(value))

        pairs, size = int(shared["pairs"]), len(shared["ro"])
        ring = [index % size for index in range(max(0, pairs - size), pairs)]
        rate = float(group["lr"])  # If the step size equals the rate, torch keeps a Python float.
        memory = {
            "d": direction,
            "t": rate if shared["t"].dtype.type(rate) == shared["t"] else scalar(shared["t"]),
            **{key: [flat(key, index) for index in ring] for key in _RINGS},
            "ro": [scalar(shared["ro"][index]) for index in ring],
            "H_diag": scalar(shared["H_diag"]) if pairs else 1,
            "prev_flat_grad": flat("prev_flat_grad"),
            "prev_loss": float(shared["prev_loss"]),
        }
        return {first: counts | memory}


def _real_size(tensor: Tensor) -> int:
    return 2 * tensor.size if tensor.dtype.kind == "c" else tensor.size


def _cut(vector: Tensor, start: int, like: Tensor) -> Any:
    if like.dtype.kind != "c":
        return vector.piece(start, like.shape)
    pairs = vector.piece(start, (*like.shape, 2))
    return Tensor(like.shape, like.dtype, lambda index=...: (pairs.read() @ (1, 1j))[index])


_RECORD = _LBFGS(
    OPTIMIZERS.find("LBFGS", "torch"),
    {*_TYPES, "al"},
    Count.NONE,
    optional=["maximize"],
    since={("maximize", True): "2.14"},
    needs_loss=True,
    bound=1e-6,
    parity_settings={"lr": 0.1, "max_iter": 1, "history_size": 5},
)
SOURCE = Source("torch", [_RECORD])
