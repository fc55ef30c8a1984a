"""Selects the trained weights among all the tensors of a checkpoint."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from bridges.description.names import bare, bare_names
from bridges.description.notes import Level, Note, Question
from bridges.description.runs import SavedAverage
from bridges.description.tensors import as_tensor, plain
from bridges.formats.parts import USUAL_KEYS, Keys, Parts, could_train, label
from bridges.readers.placeholders import Placeholder
from jaxoptim.core.errors import MigrationError, listing, suggestion

# Usual keys of the trained weights when "model" holds an average, and usual keys of a copy.
_TRAINED = re.compile(r"current|raw|online|student|(non?|without)_?ema")
_COPY = re.compile(r"ema|avg|averag|swa|best|target|teacher|shadow|ref|old|prev|init|pretrained")
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|avg)|averag")
_PICK = "Pass the key of the one that was trained as {weights}."


def trained_weights(
    parts: Parts, wanted: str | Sequence[str] | None, notes: list[Note]
) -> dict[str, Any]:
    """Returns the model's tensors by name. Several models are joined, each under its key."""
    chosen = _usual(parts, notes) if wanted is None else _wanted(parts, wanted)
    taken = [*chosen, _average_of(parts, chosen)]
    if others := [label(keys) for keys in parts.tensors if keys not in taken]:
        text = f"Left behind: the tensors under {listing(others)}."
        notes.append(Note(text, "To select other tensors, pass {weights}."))
    if len(chosen) > 1:
        text = f"{listing(map(label, chosen))} are joined into one model, each under its key."
        notes.append(Note(text, "To select only some of them, pass {weights}."))
    prefixes = {k: k[-1].removesuffix("_state_dict") if len(chosen) > 1 else "" for k in chosen}
    if len(set(prefixes.values())) < len(prefixes):
        prefixes = {keys: label(keys) for keys in chosen}
    tensors = {
        f"{prefixes[keys]}.{name}".strip("."): tensor
        for keys in chosen
        for name, tensor in (parts.tensors | parts.loose)[keys].items()
    }
    for name, tensor in tensors.items():
        if isinstance(tensor, Placeholder):
            raise MigrationError(
                f"{name!r} is {tensor.tensor_kind or tensor.name}, a kind of tensor that cannot be "
                "carried over. Save a full state dict of plain float32, bfloat16 or float16 "
                "tensors, or use torch.distributed.checkpoint for sharded ones."
            )
    return {new: tensors[name] for name, new in bare_names(tensors).items()}


def saved_average(parts: Parts, wanted: str | Sequence[str] | None) -> SavedAverage | None:
    """Returns the average of the trained weights, if the keys show exactly one."""
    keys = _average_of(parts, _usual(parts, []) if wanted is None else _wanted(parts, wanted))
    return None if keys is None else as_average(label(keys), parts.tensors[keys])


def as_average(key: str, tensors: Mapping[str, Any]) -> SavedAverage:
    """Reads a state dict of averaged weights, which may include `AveragedModel`'s count."""
    lazy = {name: as_tensor(t) for name, t in tensors.items() if not isinstance(t, Placeholder)}
    count = plain(lazy.pop("n_averaged", None))
    return SavedAverage(repr(key), lazy, count if isinstance(count, int) else None)


def _average_of(parts: Parts, chosen: Sequence[Keys]) -> Keys | None:
    if len(chosen) != 1 or chosen[0] not in parts.tensors:
        return None
    copies = _copies(parts.tensors, chosen[0])
    found = [keys for keys in copies if _AVERAGE.search(_own_keys(keys, chosen[0]))]
    return found[0] if len(found) == 1 else None


def choices(parts: Parts) -> list[str]:
    """Returns the keys that `weights=` may name."""
    loose = [keys for keys, part in parts.loose.items() if could_train(part[""])]
    return [label(keys) for keys in [*parts.tensors, *loose]]


def _usual(parts: Parts, notes: list[Note]) -> list[Keys]:
    usual = [keys for keys in parts.tensors if keys[-1].lower() in USUAL_KEYS]
    files = {keys[0] for keys in parts.optimizers}
    # An average or a best copy may have a usual key too, further from the optimizer.
    rivals = {
        keys: [
            other
            for other in _copies(parts.tensors, keys)
            if (other[0] not in files, len(other)) < (keys[0] not in files, len(keys))
            or _TRAINED.search(_own_keys(other, keys))
        ]
        for keys in usual
    }
    usual = [keys for keys in usual if not any(rival in rivals for rival in rivals[keys])]
    doubtful = [each for keys in usual if rivals[keys] for each in (*rivals[keys], keys)]
    if len(usual) > 1 and len({keys[:-1] for keys in usual}) == 1:
        doubtful = usual
    if doubtful:
        raise Question(f"Each of {listing(map(label, doubtful))} could be the model.", _PICK)
    for keys in usual:
        for other in (k for k in _copies(parts.tensors, keys) if k not in usual):
            is_clear = other[0] != keys[0] or _COPY.search(_own_keys(other, keys))
            text = (
                f"{label(keys)!r} is assumed to be the trained weights, and {label(other)!r} a "
                "copy."
            )
            notes.append(Note(text, _PICK, Level.ASSUMPTION if is_clear else Level.WARNING))
    # Saved metrics are tensors too, but they are scalars.
    large = [
        k for k, part in parts.tensors.items() if any(getattr(t, "ndim", 1) for t in part.values())
    ]
    return usual or large or list(parts.tensors)


def _copies(tensors: Mapping[Keys, Mapping[str, Any]], keys: Keys) -> list[Keys]:
    """Returns the other state dicts with the same names. An average may also have a count."""
    names = set(map(bare, tensors[keys]))
    others = {other: set(map(bare, tensors[other])) for other in tensors if other != keys}
    return [other for other, own in others.items() if own >= names and len(own - names) <= 1]


def _own_keys(keys: Keys, other: Keys) -> str:
    """Returns the keys that are in the path `keys` but not in `other`, as one string."""
    return "_".join(key for key in keys if key not in other).lower()


def _wanted(parts: Parts, wanted: str | Sequence[str]) -> list[Keys]:
    known = {label(keys): keys for keys in parts.tensors | parts.loose}
    names = list(wanted) if isinstance(wanted, list | tuple) else [wanted]
    for name in map(str, names):
        if name not in known:
            text = f"No weights are saved under {name!r}. {suggestion(name, known)}"
            raise Question(text, "Check {weights}.")
    return [known[name] for name in map(str, names)]
