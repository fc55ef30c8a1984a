"""Records for classes that have no reference. Their entries name them by a dotted path."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from bridges.description.runs import SavedOptimizer, Settings, Slots
from bridges.description.tensors import as_tensor
from bridges.description.weights import Weight
from bridges.sources.slot_forms import Count
from bridges.sources.torch_optimizer import TorchOptimizer


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Imported(TorchOptimizer):
    """A class whose package is imported only to write or check a state, never to read one.

    Attributes:
        signs: Keys of its groups that together show that it wrote a file. It is None if its files
            look like those of another class. Then it is selected only if something names it.
    """

    signs: Collection[str] | None

    def __post_init__(self) -> None:
        package = str(self.entry.torch_class).partition(".")[0]
        object.__setattr__(self, "packages", self.packages or [package])
        object.__setattr__(self, "optional", [*self.optional, *self.entry.ignored])

    def is_recognisable(self, saved: SavedOptimizer) -> bool:
        return self.signs is not None and set(self.signs) <= set(saved.groups[0])

    def is_unmistakable(self, saved: SavedOptimizer) -> bool:
        return bool(self.signs) and self.is_recognisable(saved)


@dataclasses.dataclass(frozen=True, eq=False)
class CountsInGroup(Imported):
    """A class that keeps one count per group, which also applies to parameters without state.

    Its rule has "step" among its `group_scalars`.

    Attributes:
        marks_start: Whether the rule has the scalar slot "started", for a parameter with state.
    """

    counts: Count = Count.NONE | Count.IN_GROUP
    marks_start: bool = False

    def group_scalars(self, group: Settings) -> Slots:
        """Returns the rule's `group_scalars` for a group."""
        return {"step": self.count(group, {}) or 0}

    def read_state(
        self, group: Settings, states: Mapping[Weight, Slots], updates: int
    ) -> tuple[dict[Weight, Slots], Slots]:
        def slots(weight: Weight, state: Slots) -> dict[str, Any]:
            zeros = as_tensor(np.broadcast_to(np.float32(0), weight.shape))
            started = {"started": float(bool(state))} if self.marks_start else {}
            own = self.renamed(state) or dict.fromkeys(self.slots or (), zeros)
            return {**own, **started, **self.group_scalars(group)}

        return {weight: slots(weight, state) for weight, state in states.items()}, {}

    def write_slots(self, group: Settings, param: torch.Tensor, slots: Slots) -> dict[str, Any]:
        return super().write_slots(group, param, slots) if slots.get("started", True) else {}
