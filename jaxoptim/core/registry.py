"""Optimizers and schedules by the names, and in the spelling, of their sources."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from jaxoptim.core.errors import ConfigError, suggestion
from jaxoptim.core.fields import FieldError

_Factory = TypeVar("_Factory", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """A factory, and how a source spells its name and arguments.

    Attributes:
        source: The stack that it comes from, such as "torch".
        name: The source's name for it.
        factory: The typed function that builds it.
        spelling: Each of the source's arguments, with the factory's name for it, or its names
            for the parts of a tuple.
        ignored: Arguments that are accepted and change nothing.
        fixed: Arguments that the source stores but that can have only one value.
    """

    source: str
    name: str
    factory: Callable[..., Any]
    spelling: Mapping[str, str | tuple[str, ...]]
    ignored: frozenset[str]
    fixed: Mapping[str, Any]

    def default(self, argument: str) -> Any:
        """The default of one of the source's arguments."""
        parameters = inspect.signature(self.factory).parameters
        ours = self.spelling[argument]
        if isinstance(ours, str):
            return parameters[ours].default
        return tuple(parameters[part].default for part in ours)

    def rate(self, arguments: Mapping[str, Any], step: Any) -> Any:
        """An optimizer's learning rate after `step` updates, given its arguments."""
        argument = self.respell("learning_rate")
        rate = arguments.get(argument, self.default(argument))
        return rate(step) if callable(rate) else rate

    def build(self, arguments: Mapping[str, Any]) -> Any:
        """Calls the factory with arguments in the source's spelling, which errors use too."""
        translated = dict(pair for item in arguments.items() for pair in self._translate(*item))
        for argument, ours in self.spelling.items():
            if self.default(argument) is inspect.Parameter.empty and ours not in translated:
                raise ConfigError(f"{self.name} needs the argument {argument!r}.")
        try:
            return self.factory(**translated)
        except FieldError as error:
            raise FieldError(self.name, self.respell(error.field), error.complaint) from None

    def _translate(self, argument: str, value: Any) -> list[tuple[str, Any]]:
        if argument in self.ignored:
            return []
        if argument in self.fixed:
            if value != self.fixed[argument]:
                raise FieldError(self.name, argument, f"can only be {self.fixed[argument]!r}")
            return []
        if argument not in self.spelling:
            theirs = self.respell(argument).partition("[")[0]
            raise ConfigError(
                f"{self.name} has no argument {argument!r}. {suggestion(theirs, self.spelling)}"
            )
        ours = self.spelling[argument]
        if isinstance(ours, str):
            return [(ours, value)]
        if not (isinstance(value, Sequence) or getattr(value, "shape", None)) or len(value) != len(
            ours
        ):
            raise FieldError(self.name, argument, f"should be {len(ours)} values, not {value!r}")
        return list(zip(ours, value, strict=True))

    def respell(self, field: str) -> str:
        """The source's name for one of the factory's arguments."""
        for argument, ours in self.spelling.items():
            if ours == field:
                return argument
            if isinstance(ours, tuple) and field in ours:
                return f"{argument}[{ours.index(field)}]"
        return field


def _key(name: Any) -> str:
    return str(name).lower().replace("_", "")


class Registry:
    """The entries of one kind, by source and by name in any letter case, with or without `_`."""

    def __init__(self, kind: str, ignored: Sequence[str] = (), **renamed: str) -> None:
        self._kind, self._ignored, self._renamed = kind, frozenset(ignored), renamed
        self._entries: dict[str, dict[str, Entry]] = {}

    def __iter__(self) -> Iterator[Entry]:
        return (entry for entries in self._entries.values() for entry in entries.values())

    def register(
        self,
        source: str,
        name: str,
        /,
        fixed: Mapping[str, Any] | None = None,
        **renamed: str | tuple[str, ...],
    ) -> Callable[[_Factory], _Factory]:
        """A decorator that enters a factory. `renamed` maps the source's arguments to its own."""

        def enter(factory: _Factory) -> _Factory:
            entries = self._entries.setdefault(source, {})
            if _key(name) in entries:
                raise ConfigError(f"{source} already has the {self._kind} {name!r}. Rename yours.")
            parameters = inspect.signature(factory).parameters
            spelling = {k: v for k, v in self._renamed.items() if v in parameters} | renamed
            taken = {p for v in spelling.values() for p in ([v] if isinstance(v, str) else v)}
            spelling |= {ours: ours for ours in parameters if ours not in taken}
            entries[_key(name)] = Entry(source, name, factory, spelling, self._ignored, fixed or {})
            return factory

        return enter

    def put(self, entry: Entry) -> None:
        """Enters an entry that was made by hand, in place of any of the same name."""
        self._entries.setdefault(entry.source, {})[_key(entry.name)] = entry

    def find(self, name: str, source: str) -> Entry:
        """The entry for a name, or an error that suggests near ones."""
        source = str(source).lower().replace("-", "_")
        if source not in self._entries:
            raise ConfigError(f"Unknown source {source!r}. {suggestion(source, self._entries)}")
        entries = self._entries[source]
        if _key(name) not in entries:
            near = suggestion(str(name), (entry.name for entry in entries.values()))
            if _key(name) in self._entries["torch"]:
                near = "torch has one: leave source= out."
            raise ConfigError(f"{source} has no {self._kind} {name!r}. {near}")
        return entries[_key(name)]


# These options pick one of torch's implementations of the same arithmetic.
OPTIMIZERS = Registry(
    "optimizer", ignored=("foreach", "fused", "capturable", "differentiable"), lr="learning_rate"
)
SCHEDULES = Registry("schedule")
