"""Finds the class of a saved optimizer. A state dict does not name its class.

Each class is matched separately, so registering a class does not affect the files of other classes.
"""

import dataclasses
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from bridges import sources
from bridges.description.notes import Level, Note, Question
from bridges.description.runs import SavedOptimizer
from bridges.description.tensors import is_tensor, plain
from bridges.formats.parts import is_special_tensor, tensors_in
from bridges.sources.source import LookAlike
from bridges.sources.torch_optimizer import TorchOptimizer
from jaxoptim.core.errors import listing, suggestion

_BOOKKEEPING = {"step", *sources.BOOKKEEPING}
_LOOK_ALIKES = [each for source in sources.SOURCES for each in source.look_alikes]
# Loops keep these in their groups, to number a layer or to compute its settings.
_OF_LOOPS = re.compile(r".*(lr|wd|decay|layer|group|warmup|depth).*")
_IF_OWN = "If it is your own, first import the module that registers it."
_WEIGHTS_ALONE = "To load only the weights, pass False as {optimizer}."


def resolve_class(
    saved: SavedOptimizer, given: Any, hints: Collection[TorchOptimizer], notes: list[Note]
) -> TorchOptimizer:
    """Returns the class that the user gave, the only one that fits, or the only one in `hints`."""
    _check_state(saved, given is not None, notes)
    states = [list(map(sources.own_slots, group)) for group in saved.states]
    saved = dataclasses.replace(saved, states=states)
    is_named = given is not None or saved.class_path is not None
    kind = _named(saved, given, notes) if is_named else _inferred(saved, hints, notes)
    if unread := _unread(saved, kind):
        values = [group.get(key) for group in saved.groups for key in unread]
        is_usual = all(map(_OF_LOOPS.fullmatch, unread)) and bool not in map(type, values)
        text = (
            f"The optimizer's groups hold {listing(unread)}, which {kind} does not read. If the "
            "original optimizer or training loop used them, the loss will differ from torch's."
        )
        notes.append(Note(text, level=Level.ASSUMPTION if is_usual else Level.WARNING))
    return kind


def _check_state(saved: SavedOptimizer, is_named: bool, notes: list[Note]) -> None:
    """Raises for saved state that no class could carry over."""
    for slot, value in (item for state in saved.all_states for item in state.items()):
        if is_special_tensor(value):
            raise Question(
                f"The optimizer at {saved.key!r} keeps its {slot} in a quantized or otherwise "
                "special tensor, which jaxoptim does not read.",
                f"In torch, convert its state to float32 tensors. {_WEIGHTS_ALONE}",
            )
    if not saved.unknown:
        return
    text = (
        f"The optimizer at {saved.key!r} was saved with {listing(saved.unknown)}, which may be the "
        "state of a wrapper that jaxoptim does not know."
    )
    if not is_named and any(tensors_in(dict(saved.unknown))):
        raise Question(text, "To continue without that wrapper, name the class as {optimizer}.")
    notes.append(
        Note(text, "It was left behind, so the loss may differ from torch's.", Level.WARNING)
    )


def _inferred(
    saved: SavedOptimizer, hints: Collection[TorchOptimizer], notes: list[Note]
) -> TorchOptimizer:
    fitting = _fitting(saved, hints)
    if len(hinted := [k for k in fitting if any(k.entry is hint.entry for hint in hints)]) == 1:
        notes.append(
            Note(f"The optimizer is {hinted[0]}, according to its keys and the recipe or settings.")
        )
        return hinted[0]
    built_in = [kind for kind in fitting if kind in sources.BUILT_IN]
    plausible = [k for k in fitting if k.is_unmistakable(saved) or not _unread(saved, k)]
    for name, signs in _unsupported(saved):
        plausible = [k for k in plausible if set(signs).isdisjoint(_unknown(saved, k))]
        if not plausible:
            raise Question(
                f"{_described(saved)}. That looks like {name}, which jaxoptim does not "
                f"support. {_IF_OWN}",
                "If it computes exactly the same as an optimizer in `jaxoptim list`, name that "
                "one as {optimizer}. " + _WEIGHTS_ALONE,
            )
    if not fitting:
        raise Question(
            f"{_described(saved)}. No supported optimizer saves these keys. {_IF_OWN}",
            f"If it is one that `jaxoptim list` shows, name it as {{optimizer}}. {_WEIGHTS_ALONE}",
        )
    if not plausible:
        raise Question(
            f"The optimizer at {saved.key!r} looks like {' or '.join(map(str, fitting))}, but "
            f"that has no {listing(_unread(saved, fitting[0]))}, so it may be a class that "
            f"jaxoptim does not support. {_IF_OWN}",
            "If your loop added those keys, name the class as {optimizer}.",
        )
    first, *others = [kind for kind in plausible if kind in built_in] or plausible
    if not all(other.computes_same(first, saved) for other in others):
        unsupported = "".join(
            f" {each.name} saves the same keys too, and is not supported."
            for each in _look_alikes(saved)
            if each.name not in map(str, sources.BUILT_IN)
        )
        raise Question(
            f"The class of the optimizer at {saved.key!r} is not saved, and is ambiguous: "
            f"{listing(map(str, plausible))} all save these keys, but compute different things."
            + unsupported,
            "Pass the class that trained the run, such as {optimizer}.",
            optimizer=str(others[0]),
        )
    same = f" ({others[0]} fits too, and computes the same here)" if others else ""
    notes.append(Note(f"The optimizer was inferred from its keys to be {first}{same}."))
    _note_look_alikes(saved, first, [k for k in plausible if k not in (first, *others)], notes)
    return first


def _unsupported(saved: SavedOptimizer) -> Iterator[tuple[str, Collection[str]]]:
    """Yields each unsupported class that the keys suggest, with the keys that suggest it."""
    keys = {*saved.groups[0], *(slot for state in saved.all_states for slot in state)}
    for source in sources.SOURCES:
        for name, signs in source.unsupported.items():
            if keys.issuperset(signs):
                yield f"{source.name}'s {name}", signs
    for other in _LOOK_ALIKES:
        if other.slots is None and not set(other.settings).isdisjoint(saved.groups[0]):
            yield other.name, other.settings


def _look_alikes(saved: SavedOptimizer) -> list[LookAlike]:
    """The classes that save just the same keys, but that `_fitting` never gives."""
    keys = set(saved.groups[0]) - _BOOKKEEPING - {"initial_lr"}
    slots = {slot for state in saved.all_states for slot in state}
    return [e for e in _LOOK_ALIKES if e.settings == keys and set(e.slots or ()) & slots]


def _note_look_alikes(
    saved: SavedOptimizer, kind: TorchOptimizer, own: Sequence[TorchOptimizer], notes: list[Note]
) -> None:
    """Adds a note for other classes that save the same keys: unsupported ones, and `own`."""
    if names := [each.name for each in _look_alikes(saved)]:
        text = f"{' and '.join(names)} saves the same keys as {kind}, but computes something else."
        remedy = "If that class trained this run, the loss will differ from torch's."
        if supported := [name for name in names if name in map(str, sources.BUILT_IN)]:
            remedy = f"If {supported[0]} trained this run, name it as {{optimizer}}."
        is_likely = any(each.is_likely(saved) for each in _look_alikes(saved))
        if is_likely and saved.is_recent:
            remedy = f"Pass {{optimizer}}, or {str(kind)!r} there if that trained this run."
            raise Question(f"{text} The saved values fit it.", remedy, optimizer=names[0])
        notes.append(Note(text, remedy, Level.WARNING if is_likely else Level.ASSUMPTION))
    for other in own:
        level = Level.ASSUMPTION if kind.is_unmistakable(saved) else Level.WARNING
        text = f"{other}, which you registered, could have saved the same keys as {kind}."
        notes.append(Note(text, "If it did, pass {optimizer}.", level, optimizer=str(other)))


def _named(saved: SavedOptimizer, given: Any, notes: list[Note]) -> TorchOptimizer:
    kinds = _called(saved, given)
    if not (readable := [kind for kind in kinds if kind.can_read(saved)]):
        text = f"{_described(saved)}, which is not what {kinds[0]} saves."
        raise Question(text, "" if given is None else "Check {optimizer}.")
    fitting = _fitting(saved, kinds)
    kind, *others = [each for each in readable if each in fitting] or readable
    if others and others[-1] not in sources.BUILT_IN:
        choices = listing(f"{k.entry.source}.{k.entry.name}" for k in (kind, *others))
        raise Question(
            f"{given!r} is ambiguous: it could be {choices}.", "Pass one as {optimizer}."
        )
    certain = [k for k in fitting if k in sources.BUILT_IN and k.is_unmistakable(saved)]
    if kind in sources.BUILT_IN and certain and kind not in fitting and not _reads(kind, saved):
        text = f"{_described(saved)}, as {certain[0]} saves them, not {kind}."
        raise Question(text, "Leave {optimizer} out.")
    return kind


def _reads(kind: TorchOptimizer, saved: SavedOptimizer) -> bool:
    """Whether the class accepts every saved setting, and so computes the same results."""
    fixed = kind.entry.fixed.items()
    agrees = all(group.get(key, value) == value for group in saved.groups for key, value in fixed)
    return agrees and not _unread(saved, kind) and kind.settings <= {*saved.groups[0]}


def _called(saved: SavedOptimizer, given: Any) -> list[TorchOptimizer]:
    """Returns the classes that a name, a class, an object or the pickled path may refer to."""
    if given is None:
        if found := sources.kind_at(str(saved.class_path), saved.groups[0]):
            return [found[0]]
        raise sources.unsupported(str(saved.class_path))
    if isinstance(given, type):
        return [sources.kind_of_class(given, saved.groups[0])[0]]
    if not isinstance(given, str):
        return [sources.unwrap(given).kind]
    *source, name = re.split(r"[.:/]", given.lower().replace(".optim.", "."))
    known = sources.all_kinds()
    kinds = [
        kind
        for kind in known
        if any(own.lower() == name and source in ([], [home]) for home, own in kind.names)
    ]
    unsupported = [f"{s.name}.{each}" for s in sources.SOURCES for each in s.unsupported]
    for path in (*unsupported, *(each.name for each in _LOOK_ALIKES)) if not kinds else ():
        if [*source, name] in (parts := path.lower().split("."), parts[1:]):
            raise sources.unsupported(path)
    if not kinds:
        text = f"No supported optimizer is called {given!r}. {suggestion(given, map(str, known))}"
        raise Question(text, "Check {optimizer}.")
    return kinds


def _fitting(saved: SavedOptimizer, named: Collection[TorchOptimizer]) -> list[TorchOptimizer]:
    """Returns the classes that could have saved it, except any that explain fewer of its keys."""
    kinds = [k for k in sources.all_kinds() if k in named or k.is_recognisable(saved)]
    kinds = [k for k in kinds if k.can_read(saved) and k.could_have_saved(saved)]
    unknown = [_unknown(saved, kind) for kind in kinds]
    return [k for k, keys in zip(kinds, unknown, strict=True) if not any(u < keys for u in unknown)]


def _unknown(saved: SavedOptimizer, kind: TorchOptimizer) -> set[str]:
    return {str(key) for group in saved.groups for key in group} - kind.settings - _BOOKKEEPING


def _unread(saved: SavedOptimizer, kind: TorchOptimizer) -> list[str]:
    """Returns the unknown keys with bool or number values, as another class's settings have."""

    def is_setting(value: Any) -> bool:
        parts = value if isinstance(value, list | tuple) else [value]
        return bool(parts) and all(is_tensor(p) or isinstance(plain(p), int | float) for p in parts)

    unknown = _unknown(saved, kind)
    return sorted({k for group in saved.groups for k in unknown if is_setting(group.get(k))})


def _described(saved: SavedOptimizer) -> str:
    slots = sorted({str(slot) for state in saved.all_states for slot in state})
    settings = sorted(map(str, saved.groups[0]))
    return f"The optimizer at {saved.key!r} has the settings {settings} and the slots {slots}"
