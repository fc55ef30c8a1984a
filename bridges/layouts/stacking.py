"""The arguments that say how a Flax model puts several of torch's tensors into one leaf."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from bridges.description.notes import Question
from jaxoptim.core.fields import Count, checked

Join: TypeAlias = Mapping[str, Sequence[str]]
"""For each joined module or parameter, the siblings that it holds, in their order."""


@dataclasses.dataclass(frozen=True)
class Stacking:
    """The validated arguments `join=` and `layer_axis=`."""

    join: Join | None = None
    layer_axis: int = 0

    def __post_init__(self) -> None:
        axis = checked("The bridge", "layer_axis", self.layer_axis, Count)
        object.__setattr__(self, "layer_axis", axis)
        if not isinstance(self.join, Mapping | None):
            raise Question("", "{join} should map each joined name to the siblings that it holds.")
        for name, siblings in (self.join or {}).items():
            names = [name, *siblings] if isinstance(siblings, list | tuple) else []
            are_names = all(isinstance(each, str) and each for each in names)
            if len(names) < 3 or not are_names or len(set(siblings)) < len(siblings):
                raise Question(
                    f"{name!r} is given {siblings!r} to join.",
                    "Give it two or more different names in {join}, in the order of its outputs.",
                )

    def joined_names(self, name: str) -> Iterator[tuple[str, str, int]]:
        """Yields each name that a weight may have after joining, with its key and position."""
        for key, siblings in (self.join or {}).items():
            for position, sibling in enumerate(siblings):
                before, found, after = f".{name}.".rpartition(f".{sibling}.")
                if found:
                    yield f"{before}.{key}.{after}".strip("."), key, position


UNSTACKED = Stacking()
"""The defaults. Layers on the first axis are found without any argument."""
