"""The record of a class that computes exactly the same as a class of another package."""

import dataclasses
from collections.abc import Mapping, Sequence

from bridges.description.runs import Settings, Slots
from bridges.description.weights import Weight
from bridges.sources.torch_optimizer import TorchOptimizer


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Equivalent(TorchOptimizer):
    """Its runs continue under the other class's entry, so it adds nothing to the registry.

    Attributes:
        classes: The package's names for it. Messages use the first.
    """

    classes: Sequence[str]

    def __str__(self) -> str:
        return f"{self.packages[0]}.{self.classes[0]}"

    @property
    def names(self) -> Sequence[tuple[str, str]]:
        return [(self.packages[0], name) for name in self.classes]

    def for_torch_class(
        self, group: Settings, states: Mapping[Weight, Slots]
    ) -> Mapping[Weight, Slots]:
        return self.read_state(group, states, 0)[0]
