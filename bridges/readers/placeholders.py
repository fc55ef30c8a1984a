"""Placeholders for the pickled classes, functions and objects that the readers do not know."""

import dataclasses
from typing import Any


@dataclasses.dataclass(eq=False, repr=False)
class Placeholder:
    """Plain data that replaces an object. Nothing is imported or called to make it.

    Attributes:
        name: The class or function, as `module.name`.
        arguments: The arguments of the call, or None for the class or function itself.
        state: The state that pickle would set on the result.
        entries: Its items, if it is a kind of dict.
        value: Its value, if it is a kind of list, tuple, number or text. The readers return this
            value.
        tensor_kind: For a tensor that cannot be read, its class, dtype or layout.
    """

    name: str
    arguments: tuple[Any, ...] | None = None
    state: Any = None
    entries: dict[Any, Any] = dataclasses.field(default_factory=dict)
    value: Any = None
    tensor_kind: str = ""

    def __repr__(self) -> str:
        return f"<tensor: {self.tensor_kind}>" if self.tensor_kind else f"<{self.name}>"

    def __deepcopy__(self, memo: Any) -> "Placeholder":
        return self

    @property
    def class_name(self) -> str:
        return self.name.rpartition(".")[2]


def opaque_tensor(kind: str) -> Placeholder:
    """Returns the placeholder for a valid tensor whose values the readers cannot decode."""
    return Placeholder("torch.Tensor", (), tensor_kind=kind)


def fields(value: Any) -> dict[Any, Any]:
    """Returns the items of a dict, the items or attributes of a placeholder, or an empty dict."""
    if isinstance(value, Placeholder):
        value = value.entries or value.state
    return value if isinstance(value, dict) else {}


def enum_value(value: Any) -> Any:
    """Returns the value of a pickled enum member. Anything else is returned unchanged."""
    return value.arguments[-1] if isinstance(value, Placeholder) and value.arguments else value
