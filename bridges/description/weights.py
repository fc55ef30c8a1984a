"""The weights of a torch model, with their names and layers."""

import dataclasses
from typing import Any, NamedTuple

from bridges.description.tensors import Shape, Tensor


class Use(NamedTuple):
    """One name under which a model holds a tensor.

    Attributes:
        name: The name.
        module: The torch layer that holds it there, or None if the name comes from a file.
    """

    name: str
    module: Any = None


@dataclasses.dataclass(eq=False)
class Weight:
    """A parameter or buffer. A tied weight has several uses, and its name is that of the first.

    Attributes:
        tensor: Its values.
        uses: Its names.
        is_buffer: Whether it is a buffer.
        is_frozen: Whether it is a parameter that gets no gradient.
        live: The model's own tensor, if there is a model.
        factor: For the second matrix of a low-rank adapter, the factor on the adapter's output.
    """

    tensor: Tensor
    uses: list[Use]
    is_buffer: bool = False
    is_frozen: bool = False
    live: Any = None
    factor: float | None = None

    @property
    def name(self) -> str:
        return self.uses[0].name

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def is_trainable(self) -> bool:
        """Whether it is known to be trainable.

        A file does not show which tensors are parameters.
        """
        return self.live is not None and not self.is_buffer and not self.is_frozen
