"""Optimizers and schedules by the names and the argument names that their sources use."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from jaxoptim.core.errors import ConfigError, suggestion
from jaxoptim.core.fields import FieldError

_Factory = TypeVar("_Factory", bound=Callable[..., Any])
Spelling: TypeAlias = Mapping[str, str | tuple[str, ...]]

OPTAX_ONLY = "optax only"
"""`Annotated` metadata for an argument of a factory that optax has but no source has."""

CLOSED_SOURCES = (
    *("torch", "cerebras", "slm_lab", "pretrained_bert", "emmental", "apex"),
    *("recap", "consistency"),  # These have only schedules.
)
# Users could register under the added names before they were built in, so that is still allowed.
BUILT_IN_SOURCES = (
    *CLOSED_SOURCES,
    *("transformers", "torchrec"),
    *("timm", "schedulefree", "stable_baselines3"),
)


def parts_of(ours: str | tuple[str, ...]) -> tuple[str, ...]:
    """The factory's arguments that correspond to one argument of the source."""
    return (ours,) if isinstance(ours, str) else ours


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """A factory, and the names that a source gives to it and to its arguments.

    Attributes:
        source: The package that it comes from, such as "torch".
        name: The source's name for it.
        factory: The typed function that builds it.
        spelling: Each of the source's arguments, with the factory's name for it. A tuple has
            one name for each of its parts.
        ignored: Arguments that are accepted and change nothing.
        fixed: Arguments that the source stores but that can have only one value.
        torch_class: Its torch class, or the dotted path of that, if the bridge has no reference.
        own_rate: The learning rate that the optimizer chooses itself if its rate is None. It is a
            function of the optimizer's arguments and the step.
    """

    source: str
    name: str
    factory: Callable[..., Any]
    spelling: Spelling
    ignored: frozenset[str]
    fixed: Mapping[str, Any]
    torch_class: type | str | None = None
    own_rate: Callable[[Mapping[str, Any], Any], Any] | None = None

    def default(self, argument: str) -> Any:
        """The default of one of the source's arguments."""
        if argument not in self.spelling and argument in self.fixed:
            return self.fixed[argument]
        parameters = inspect.signature(self.factory).parameters
        ours = self.spelling[argument]
        if isinstance(ours, str):
            return parameters[ours].default
        return tuple(parameters[part].default for part in ours)

    def signature(self) -> str:
        """The source's arguments and their defaults as text. The required arguments come first."""
        defaults = {name: self.default(name) for name in self.spelling}
        required = [name for name in defaults if defaults[name] is inspect.Parameter.empty]
        optional = [f"{name}={defaults[name]!r}" for name in defaults if name not in required]
        return ", ".join([*required, *optional])

    def rate(self, arguments: Mapping[str, Any], step: Any) -> Any:
        """An optimizer's learning rate after `step` updates, given its arguments."""
        argument = self.respell("learning_rate")
        rate = arguments.get(argument, self.default(argument))
        if rate is None and self.own_rate is not None:
            return self.own_rate(arguments, step)
        return rate(step) if callable(rate) else rate

    def build(self, arguments: Mapping[str, Any]) -> Any:
        """Calls the factory with the source's argument names. Errors use those names too."""
        translated = dict(pair for item in arguments.items() for pair in self._translate(*item))
        parameters = inspect.signature(self.factory).parameters
        for argument, ours in self.spelling.items():
            absent = (parameters[part] for part in parts_of(ours) if part not in translated)
            if any(each.default is each.empty for each in absent):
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
        is_many = isinstance(value, Sequence) or getattr(value, "shape", None)
        if not is_many or len(value) != len(ours):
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


def _is_optax_only(parameter: inspect.Parameter) -> bool:
    return any(each is OPTAX_ONLY for each in getattr(parameter.annotation, "__metadata__", ()))


def _key(name: Any) -> str:
    return str(name).lower().replace("_", "")


def _home(factory: Any) -> Any:
    """What identifies a factory: the path of a module's function, or else the object itself."""
    has_path = inspect.isfunction(factory) and "<" not in factory.__qualname__
    return (factory.__module__, factory.__qualname__) if has_path else factory


def _is_built_in(factory: Any) -> bool:
    return str(getattr(factory, "__module__", "")).startswith("jaxoptim.")


class Registry:
    """The entries of one kind, by source and by name in any letter case, with or without `_`."""

    def __init__(
        self, kind: str, ignored: Sequence[str] = (), if_own: str = "", **renamed: str
    ) -> None:
        self._kind, self._ignored, self._renamed = kind, frozenset(ignored), renamed
        self._if_own = if_own
        self._entries: dict[str, dict[str, Entry]] = {}

    def __iter__(self) -> Iterator[Entry]:
        return (entry for entries in self._entries.values() for entry in entries.values())

    def register(
        self,
        source: str,
        name: str,
        /,
        fixed: Mapping[str, Any] | None = None,
        torch_class: str | None = None,
        **renamed: str | tuple[str, ...],
    ) -> Callable[[_Factory], _Factory]:
        """Returns a decorator that adds a factory. `renamed` becomes its `spelling`."""

        def enter(factory: _Factory) -> _Factory:
            self.add(source, name, factory, renamed, fixed or {}, torch_class)
            return factory

        return enter

    def add(
        self,
        source: str,
        name: str,
        factory: Callable[..., Any],
        renamed: Spelling,
        fixed: Mapping[str, Any],
        torch_class: type | str | None = None,
    ) -> None:
        """Adds a factory. It may replace only a built-in one, or its own earlier definition."""
        old = self._entries.get(source, {}).get(_key(name))
        if old and not _is_built_in(old.factory) and _home(old.factory) != _home(factory):
            raise ConfigError(f"{source} already has the {self._kind} {name!r}. Rename yours.")
        parameters = inspect.signature(factory).parameters
        spelling = {**{k: v for k, v in self._renamed.items() if v in parameters}, **renamed}
        taken = {part for ours in spelling.values() for part in parts_of(ours)}
        taken |= {key for key, p in parameters.items() if _is_optax_only(p)}
        spelling |= {ours: ours for ours in parameters if ours not in taken}
        # An argument is not ignored if the factory has one of that name.
        ignored = self._ignored.difference(spelling)
        self.put(Entry(source, name, factory, spelling, ignored, fixed, torch_class))

    def put(self, entry: Entry) -> None:
        """Adds an entry, and replaces one that has the same name."""
        self._entries.setdefault(entry.source, {})[_key(entry.name)] = entry

    def find(self, name: str, source: str) -> Entry:
        """Returns the entry for a name, or raises an error that suggests similar names."""
        source = str(source).lower().replace("-", "_")
        if_own = "" if source in BUILT_IN_SOURCES else self._if_own.format(f"{source}.{name}")
        if source not in self._entries:
            near = suggestion(source, self._entries)
            raise ConfigError(f"Unknown source {source!r}. {near}{if_own}")
        entries = self._entries[source]
        if _key(name) not in entries:
            near = suggestion(str(name), (entry.name for entry in entries.values()))
            for other in (each for each in self._entries if _key(name) in self._entries[each]):
                near += f" {other} has one: pass source={other!r}."
            if _key(name) in self._entries["torch"]:
                near = "torch has one: leave source= out."
            raise ConfigError(f"{source} has no {self._kind} {name!r}. {near}{if_own}")
        return entries[_key(name)]


OPTIMIZERS = Registry(
    "optimizer",
    # These options select one of torch's implementations of the same arithmetic.
    ignored=("foreach", "fused", "capturable", "differentiable"),
    if_own=" If {} is your own, first import the module that registers it.",
    lr="learning_rate",
)
SCHEDULES = Registry("schedule")
