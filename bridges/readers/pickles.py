"""Reads a pickle as data, without running its code.

`pickle.Unpickler` calls any function that a file names, and allocates any size that it declares. So
this module interprets the opcodes itself. It calls only the builders in a fixed table, and
everything else becomes a `Placeholder`.
"""

import collections
import pickletools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from bridges.readers.limits import ITEMS, NESTING, DamageError, UnreadableError
from bridges.readers.placeholders import Placeholder
from bridges.readers.plain_values import numpy_values, with_plain_values

Builders: TypeAlias = Mapping[str, Callable[..., Any]]

_LITERALS = frozenset(
    {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE"}
    | {"STRING", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8"}
    | {"UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BYTEARRAY8"}
)
_FRESH: Builders = {
    "EMPTY_DICT": dict,
    "EMPTY_LIST": list,
    "EMPTY_TUPLE": tuple,
    "EMPTY_SET": list,
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
}
_CONTAINERS = (dict, list, tuple)
_IMMUTABLE = (tuple, float, int, str)


def _check_size(value: Any, most: int = ITEMS) -> Any:
    """Returns `value`. Raises if it is too deep, contains itself, or has over `most` entries."""
    measured: dict[int, tuple[int, int]] = {}

    def measure(node: Any, level: int) -> tuple[int, int]:
        if id(node) not in measured and level <= NESTING:
            children = node.values() if isinstance(node, dict) else node
            below = [measure(c, level + 1) for c in children if isinstance(c, _CONTAINERS)]
            depth = 1 + max((depth for _, depth in below), default=0)
            measured[id(node)] = len(node) + sum(size for size, _ in below), depth
        if level > NESTING or level + measured[id(node)][1] - 1 > NESTING:
            raise UnreadableError(f"nests containers deeper than the limit of {NESTING} levels.")
        if measured[id(node)][0] > most:
            raise UnreadableError(f"unfolds into more entries than the limit of {most:,}.")
        return measured[id(node)]

    if isinstance(value, _CONTAINERS):
        measure(value, 1)
    return value


def _dict(pairs: Any = ()) -> dict[Any, Any]:
    # Hashing a tuple visits all of it, so limit its size and depth first.
    pairs = pairs.items() if isinstance(pairs, dict) else pairs
    return {_check_size(key, most=1000): value for key, value in pairs}


def _opcodes(stream: Any) -> Iterator[tuple[Any, Any, Any]]:
    try:
        yield from pickletools.genops(stream)
    except ValueError as error:
        raise DamageError(str(error)) from error


_NUMPY: Builders = {
    "multiarray.scalar": numpy_values,
    "numeric._frombuffer": lambda data, dtype, *layout: numpy_values(dtype, data, *layout[:2]),
}
_BUILTINS: Builders = {"set": list, "frozenset": tuple, "bytes": lambda: b""}
_BUILDERS: Builders = {
    "collections.OrderedDict": _dict,
    "collections.defaultdict": lambda *_: {},
    "collections.Counter": lambda counts=(): collections.Counter(_dict(counts)),
    "_codecs.encode": lambda text, _: str.encode(text, "latin1"),
    "torch.Size": tuple,
    **{f"numpy.{core}.{name}": _NUMPY[name] for core in ("core", "_core") for name in _NUMPY},
    **{
        f"{home}.{name}": _BUILTINS[name]
        for home in ("builtins", "__builtin__")
        for name in _BUILTINS
    },
}


class Unpickler:
    """Reads pickles into dicts, lists, tuples, numbers, text and placeholders. A set is a list.

    Attributes:
        unknown: The names of the classes whose objects became placeholders.
    """

    def __init__(
        self, builders: Builders | None = None, persistent: Callable[[Any], Any] | None = None
    ) -> None:
        self.unknown: set[str] = set()
        self._builders = {**_BUILDERS, **(builders or {})}
        self._persistent = persistent
        self._stack: list[Any] = []
        self._marks: list[int] = []

    def load(self, stream: Any) -> Any:
        """Reads the next pickle in `stream`."""
        self._stack, self._marks = [], []
        stack, memo = self._stack, dict[Any, Any]()
        for opcode, argument, _ in _opcodes(stream):
            name = opcode.name
            if name in _LITERALS:
                stack.append(argument)
            elif name in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
                memo[len(memo) if argument is None else argument] = stack[-1]
            elif name in ("BINGET", "LONG_BINGET", "GET"):
                stack.append(memo[argument])
            elif name in _FRESH:
                stack.append(_FRESH[name]())
            else:
                self._follow(name, argument)
        return _check_size(with_plain_values(stack.pop(), self.unknown))

    def call(self, function: Placeholder, arguments: tuple[Any, ...]) -> Any:
        """Calls the function's builder, or returns a placeholder if there is no builder."""
        if function.arguments is None and function.name in self._builders:
            return self._builders[function.name](*arguments)
        if function.name in ("copyreg._reconstructor", "copy_reg._reconstructor"):
            function, _, value = arguments  # Protocols 0 and 1 make objects this way.
            if isinstance(value, dict):
                return Placeholder(function.name, (), entries=value)
            return Placeholder(function.name, (), value=value)
        return Placeholder(function.name, tuple(arguments))

    def _new(self, cls: Placeholder, arguments: tuple[Any, ...]) -> Any:
        """Makes an object. A subclass of tuple, float, int or str gets its value here."""
        made = self.call(cls, arguments)
        if isinstance(made, Placeholder) and len(arguments) > 1:  # A named tuple.
            made.value = made.arguments
        elif isinstance(made, Placeholder) and arguments and isinstance(arguments[0], _IMMUTABLE):
            made.value = arguments[0]
        return made

    def _pop(self, count: int | None = None) -> list[Any]:
        """Pops the top `count` values, or all values above the last mark."""
        start = self._marks.pop() if count is None else len(self._stack) - count
        values, self._stack[start:] = self._stack[start:], []
        return values

    def _follow(self, name: str, argument: Any) -> None:
        stack = self._stack
        match name:
            case "MARK":
                self._marks.append(len(stack))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop(None if name == "TUPLE" else int(name[-1]))))
            case "NEWOBJ":
                stack.append(self._new(*self._pop(2)))
            case "REDUCE" | "NEWOBJ_EX":
                stack.append(self.call(*self._pop(3 if name == "NEWOBJ_EX" else 2)[:2]))
            case "BINPERSID" | "PERSID" if self._persistent is not None:
                stack.append(self._persistent(argument or stack.pop()))
            case "SETITEM" | "SETITEMS":
                flat = self._pop(2 if name == "SETITEM" else None)
                target = stack[-1].entries if isinstance(stack[-1], Placeholder) else stack[-1]
                dict.update(target, _dict(zip(flat[::2], flat[1::2], strict=True)))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = self._pop(1 if name == "APPEND" else None)
                if isinstance(target := stack[-1], Placeholder):
                    target.value = target.value if isinstance(target.value, list) else []
                    target = target.value
                list.extend(target, values)
            case "GLOBAL":
                stack.append(Placeholder(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(Placeholder(".".join(self._pop(2))))
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Placeholder):
                    stack[-1].state = state
                    if stack[-1].value is stack[-1].arguments:  # It is not a named tuple.
                        stack[-1].value = None
            case "LIST":
                stack.append(self._pop())
            case "FROZENSET":  # It may be a key.
                stack.append(tuple(self._pop()))
            case "DICT":
                flat = self._pop()
                stack.append(_dict(zip(flat[::2], flat[1::2], strict=True)))
            case "INST":
                function = Placeholder(argument.replace(" ", "."))
                stack.append(self.call(function, tuple(self._pop())))
            case "OBJ":
                function, *arguments = self._pop()
                stack.append(self.call(function, tuple(arguments)))
            case "POP" | "POP_MARK":
                self._pop(1 if name == "POP" else None)
            case "DUP":
                stack.append(stack[-1])
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise UnreadableError(f"uses the pickle opcode {name}, which torch never writes.")
