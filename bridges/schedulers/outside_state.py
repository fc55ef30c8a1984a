"""Detects a schedule function that reads its progress from outside, as in `model.global_step`.

Nothing advances such a value while jaxoptim evaluates the function, so the rate would freeze.
Python does not say which values are constants, so this module looks at how the function uses them.
"""

import argparse
import contextlib
import copy
import dis
import functools
import inspect
import re
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import lr_scheduler as lrs

from bridges.description.notes import Level, Note, Question
from bridges.schedulers.members import members
from bridges.schedulers.rates import same_rates
from jaxoptim.core.errors import listing
from jaxoptim.schedules import Schedule

_SURE_COUNTER = re.compile(r"(global|current|cur|completed)_?(step|epoch|iter)")
_COUNTER = re.compile(r"step|epoch|iter|count|update|done|seen|^(t|i|it)$")
_SETTING = re.compile(r"warm|total|max|decay|size|per|every|start|end|ramp|hold|stable")
_DEPTH = 4
_REMEDY = "Write the rate as a function of the update's number only, and pass that as {rate}."


class _Read(NamedTuple):
    """A value from outside. Its path is a variable's name, and then attributes or keys."""

    path: tuple[str, ...]
    value: Any
    is_written: bool = False

    def __str__(self) -> str:
        return ".".join(self.path)

    @property
    def is_mutable(self) -> bool:
        return len(self.path) > 1 or isinstance(self.value, list | dict | torch.Tensor)

    def is_counter(self, position: int) -> bool:
        """Whether the value clearly counts the run's progress."""
        name, value = self.path[-1].lower(), self.value
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            value = value.item()
        if self.is_written or isinstance(value, Iterator):
            return True
        if not isinstance(value, int | float) or _SETTING.search(name):
            return False
        keeps_pace = abs(value - position) <= 1 and _is_named_as_counter(name)
        # A length, such as `config.steps`, equals the position only once the run is over.
        keeps_pace |= self.is_mutable and value == position > 0 and bool(_COUNTER.search(name))
        return bool(keeps_pace or _SURE_COUNTER.search(name))


def _is_named_as_counter(name: str) -> bool:
    # A plural, such as `epochs`, is more often a length.
    return bool(_COUNTER.search(name.lower())) and not name.endswith("s")


def check_schedulers(
    schedulers: Sequence[Any], position: int, notes: list[Note], shared: Sequence[Any] = ()
) -> None:
    """Checks the schedulers' functions, and the code of any class that is not torch's."""
    for each in members(*schedulers):
        subject = f"The function of {type(each).__name__}"
        # For MultiplicativeLR and CyclicLR, a function that ignores the step is normal.
        needs_step = isinstance(each, lrs.LambdaLR)
        held = [*getattr(each, "lr_lambdas", ()), getattr(each, "_scale_fn_custom", None)]
        for function in {id(function): function for function in held if function}.values():
            check_function(function, subject, position, notes, shared, needs_step=needs_step)
        if type(each) is lrs.LambdaLR and (changed := _changed_reads(each)):
            text = f"{subject} reads {_names(changed)}, and no longer gives the rate that it set."
            notes.append(Note(text, f"That suggests outside state. {_REMEDY}", Level.WARNING))
        if not type(each).__module__.startswith("torch."):
            # Its own attributes are copied and stepped with it. Those of other objects are not.
            reads = [read for name in ("step", "get_lr") for read in _of(getattr(each, name, None))]
            names = [r for r in reads if len(r.path) > 2 and _SURE_COUNTER.search(r.path[-1])]
            _refuse(type(each).__name__, names)


def check_function(
    function: Any,
    subject: str,
    position: int,
    notes: list[Note],
    shared: Sequence[Any] = (),
    *,
    needs_step: bool,
) -> None:
    """Raises if `function` reads an outside counter.

    Adds a note for other values that can change.
    """
    reads = list(_of(function))
    _refuse(subject, [read for read in reads if read.is_counter(position)])
    doubtful = [read for read in reads if read.is_mutable]
    if reads and needs_step and _ignores_step(function, shared):
        # Either the rate is constant, or outside state changes it. So less evidence is enough.
        whole = [read for read in reads if type(read.value) is int]
        counts = [r for r in whole if abs(r.value - position) <= 1 or _is_named_as_counter(str(r))]
        _refuse(subject, doubtful + counts)
        doubtful = reads
    if doubtful:
        text = f"{subject} reads {_names(doubtful)}, which is assumed to stay constant."
        notes.append(Note(text, "If it changes, pass {rate}.", Level.ASSUMPTION))


def _changed_reads(scheduler: Any) -> list[_Read]:
    """Returns the mutable values that a `LambdaLR` reads, if its rate for this step has changed."""
    function, step = scheduler.lr_lambdas[0], scheduler.last_epoch
    reads = [read for read in _of(function) if read.is_mutable]
    with contextlib.suppress(Exception):  # The replay reports a function that fails.
        if reads and step > 0 and inspect.isfunction(function):
            now, then = scheduler.base_lrs[0] * function(step), scheduler.get_last_lr()[0]
            return [] if same_rates(float(now), float(then), rough=True) else reads
    return []


def _refuse(subject: str, reads: Sequence[_Read]) -> None:
    if reads:
        raise Question(
            f"{subject} depends on {_names(reads)}, which is outside state: it would not advance "
            "in JAX, so the rate would freeze.",
            _REMEDY,
        )


def _names(reads: Sequence[_Read]) -> str:
    return listing(dict.fromkeys(map(str, reads)))


def _ignores_step(function: Any, shared: Sequence[Any]) -> bool:
    try:
        float(copy.deepcopy(function, {id(item): item for item in shared})(object()))
    except Exception:  # It tried to compute with the step, which is not a number here.
        return False
    return True


def _of(function: Any, depth: int = 0) -> Iterator[_Read]:
    """Yields the outside values that a function reads, directly or through other functions."""
    arguments: Sequence[Any] = ()
    keywords: dict[str, Any] = {}
    if isinstance(function, functools.partial):
        function, arguments, keywords = function.func, function.args, function.keywords
    if not callable(function) or isinstance(function, type | Schedule) or depth > _DEPTH:
        return
    function = function if inspect.isroutine(function) else function.__call__
    if is_method := inspect.ismethod(function):
        function, arguments = function.__func__, (function.__self__, *arguments)
    library = str(getattr(function, "__module__", "")).partition(".")[0]
    if not inspect.isfunction(function) or library in ("torch", "numpy", "jax", "optax"):
        return
    code, roots = function.__code__, {}
    with contextlib.suppress(TypeError, ValueError):
        bound = inspect.signature(function).bind_partial(*arguments, **keywords)
        bound.apply_defaults()
        roots = dict(bound.arguments)
    with contextlib.suppress(ValueError):  # A variable that has no value yet.
        roots |= inspect.getclosurevars(function).nonlocals
    steps = list(_instructions(code))
    outside = {s.argval for s in steps if s.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")}
    roots |= {name: value for name, value in function.__globals__.items() if name in outside}
    variables = {s.argval for s in steps if s.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    attributes = {s.argval for s in steps if s.opname == "STORE_ATTR"}
    naming = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST")
    names = {s.argval for s in steps if s.opname in naming and isinstance(s.argval, str)}
    for name, value in roots.items():
        if name in code.co_varnames and isinstance(value, int | float):
            continue  # A number that was bound as an argument cannot change.
        for read in _below((name,), value, names, depth):
            if read.path[-1] not in (attributes if read.path[1:] else variables):
                yield read
            elif not is_method:  # An object that counts its own calls is copied with its count.
                yield read._replace(is_written=True)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Yields the instructions of the code and of its nested comprehensions and functions."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _below(path: tuple[str, ...], value: Any, names: set[str], depth: int) -> Iterator[_Read]:
    """Yields the values that the code can reach from `value` by these attributes and keys."""
    if isinstance(value, str | type | None) or inspect.ismodule(value):
        return
    if path[1:] and hasattr(value, "get_lr"):  # An inner scheduler is stepped with the outer one.
        return
    if inspect.isroutine(value) or isinstance(value, functools.partial):
        yield from _of(value, depth + 1)
        return
    if isinstance(value, int | float | list | tuple | torch.Tensor | Iterator):
        yield _Read(path, value)
        return
    found = {}
    for name in (
        sorted(names.difference(".".join(path).split(".")[1:])) if len(path) <= _DEPTH else ()
    ):
        with contextlib.suppress(Exception):  # A property may raise anything.
            has_key = isinstance(value, Mapping) and name in value
            found[name] = value[name] if has_key else getattr(value, name)
    for name, part in found.items():
        # Treat a setting as a separate variable, not as a part of a mutable object.
        below = (*path[:-1], f"{path[-1]}.{name}") if _is_settings(value) else (*path, name)
        yield from _below(below, part, names, depth)
    if isinstance(value, Mapping) and not found.keys() & value.keys():
        yield _Read(path, value)
    elif callable(value) and not isinstance(value, torch.nn.Module) and path != ("self",):
        yield from _of(value, depth + 1)


def _is_settings(value: Any) -> bool:
    is_frozen = getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False)
    return is_frozen or isinstance(value, argparse.Namespace)
