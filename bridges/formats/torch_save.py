"""Files that a custom training loop wrote with `torch.save`. The other formats build on this."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from bridges.description.notes import Level, Note
from bridges.description.runs import Loop, SavedOptimizer, SavedRun, SavedWeights
from bridges.description.tensors import as_tensor
from bridges.formats.files import Files
from bridges.formats.parts import Keys, Parts, label, tensors_in
from bridges.formats.state_dicts import read_optimizer, read_scaler
from bridges.formats.trained_weights import choices, saved_average, trained_weights
from bridges.readers.limits import AnyPath, reading
from bridges.readers.placeholders import fields
from bridges.readers.torch_files import Document
from bridges.schedulers import scheduler_state
from jaxoptim.core.errors import MigrationError, listing

_SCHEDULER = re.compile(r"sched|warm_?up")
_OPTIMIZER = re.compile(r"optim|(^|_)opt($|_)")
_WRAPPER = re.compile(r"lookahead|slow|master|fp32|(^|_)(amp|sam)($|_)|loss_scal|optim(?!ization)")
_SETTINGS = re.compile(r"conf|cfg|args|params$|hyper|option|setting|default|name|type|class")
_NOT_RATE = re.compile(r"noise|diffusion|epsilon|explor|entropy|temperature|(^|_)(eps|kl|tau)_")


def matches(files: Files) -> bool:
    return True


def read(files: Files, weights: str | Sequence[str] | None) -> SavedRun:
    return read_documents(files.documents, weights, is_one=len(files.paths) == 1)


def read_documents(
    documents: Mapping[AnyPath, Document],
    wanted: str | Sequence[str] | None,
    *,
    is_one: bool = False,
    name: str | None = None,
) -> SavedRun:
    """Reads a run from some files, and finds its parts by their structure.

    Args:
        documents: The content of each file.
        wanted: The user's `weights=`.
        is_one: Whether the files were found in one folder, which may hold several runs.
        name: The name of the format, for messages.
    """
    parts, stems = Parts(), {file: _stem(file, list(documents)) for file in documents}
    for file, document in documents.items():
        with reading(file):
            parts.add(document.content, (stems[file],))
    whole = {keys[0] for keys in parts.optimizers} & {keys[0] for keys in parts.tensors}
    if len(whole) > 1 and is_one:
        raise MigrationError(f"It holds several checkpoints: {listing(sorted(whole))}. Pass one.")
    if len(parts.scalers) > 1:
        keys = listing(map(label, parts.scalers))
        raise MigrationError(
            f"It holds the loss scalers {keys}, but a run can have only one. Save only one."
        )
    notes: list[Note] = []
    schedulers = {label(keys): state for keys, state in _schedulers(parts, notes).items()}
    tensors = trained_weights(parts, wanted, notes)
    lazy = {id(tensor): as_tensor(tensor) for tensor in tensors.values()}
    homes = {name: parts.homes[id(tensor)] for name, tensor in tensors.items()}
    holders = [documents[file] for file in stems if stems[file] in {k[0] for k in homes.values()}]
    names = {id(tensor): name for name, tensor in reversed(tensors.items())}
    optimizers = [_optimizer(parts, keys, names) for keys in parts.optimizers]
    is_recent = all(document.is_recent for document in documents.values())
    saved = SavedRun(
        name or " and ".join(dict.fromkeys(each.format for each in documents.values())),
        SavedWeights(
            {name: lazy[id(tensor)] for name, tensor in tensors.items()},
            all(document.ordered for document in holders),
            any(document.loses_ties for document in holders),
            homes,
            choices(parts),
        ),
        [dataclasses.replace(each, is_recent=is_recent) for each in optimizers],
        schedulers,
        next(map(read_scaler, parts.scalers.values()), None),
        Loop(
            step=next(((label(keys), count) for keys, count in parts.steps.items()), None),
            epoch=next(iter(parts.epochs.values()), None),
            rate_setting=next(map(label, parts.rate_settings), None),
        ),
        average=saved_average(parts, wanted),
    )
    if unknown := [label(keys) for keys in _beside_optimizers(parts, _WRAPPER)]:
        text = (
            f"{listing(unknown)} may be training state that jaxoptim does not know, and was left "
            "behind. If it is, the loss will differ from torch's."
        )
        notes.append(
            Note(
                text, "To load only the weights, pass {optimizer}.", Level.WARNING, optimizer=False
            )
        )
    return dataclasses.replace(
        saved, notes=[*_what_was_read(saved, len(tensors), documents), *notes]
    )


def _beside_optimizers(parts: Parts, pattern: re.Pattern[str]) -> dict[Keys, Any]:
    """Returns the unknown dicts and objects near an optimizer whose keys match `pattern`."""
    depth = max(map(len, parts.optimizers), default=0)
    found: dict[Keys, Any] = {}
    for keys, node in parts.others.items():
        own = next((key.lower() for key in reversed(keys) if not key.isdecimal()), "")
        is_near = len(keys) <= max(depth, 2) and not any(keys[:-1] == each for each in found)
        path = "_".join(keys[1:]).lower() or own
        is_named = pattern.search(own) and not (_SETTINGS.search(path) or _NOT_RATE.search(path))
        items = node if isinstance(node, list) else [node]
        if is_near and is_named and (state := next(filter(_has_numbers, items), None)):
            found[keys] = state
    return found


def _has_numbers(node: Any) -> bool:
    return any(not isinstance(value, str | None) for value in fields(node).values())


def _schedulers(parts: Parts, notes: list[Note]) -> dict[Keys, Any]:
    """Returns the known schedulers, or else any state that is saved under a scheduler's name."""
    found = _beside_optimizers(parts, _SCHEDULER)
    # A config names its class, but a state dict does not.
    foreign = {k: n for k, n in found.items() if not {"name", "type", "_target_"} & {*fields(n)}}
    parts.rate_settings += [keys for keys in found if keys not in foreign]
    if foreign and parts.schedulers:
        text = f"{listing(map(label, foreign))} may be a second scheduler, and was left behind."
        notes.append(Note(text, "If it sets the rate too, pass {rate}.", Level.WARNING))
    return parts.schedulers or {keys: scheduler_state(node) for keys, node in foreign.items()}


def _optimizer(parts: Parts, keys: Keys, names: Mapping[int, str]) -> SavedOptimizer:
    saved, around = read_optimizer(label(keys), parts.optimizers[keys], names), keys[:-1]
    if len(around) < 2 or not _OPTIMIZER.search(around[-1].lower()):
        return saved
    # If a dict has an optimizer's name and contains an optimizer, it is the state of a wrapper.
    beside = parts.others | parts.loose | parts.steps
    unknown = {k[-1]: v for k, v in beside.items() if k[:-1] == around and _is_state(k[-1], v)}
    return dataclasses.replace(saved, unknown={**saved.unknown, **unknown})


def _is_state(key: str, node: Any) -> bool:
    is_label = key == "epoch" or isinstance(node, str | None) or _SETTINGS.search(key)
    return not is_label or any(tensors_in(node))


def _stem(file: AnyPath, files: Sequence[AnyPath]) -> str:
    """Returns the first key in the paths of a file's parts."""
    if len(files) == 1:
        return ""
    if len({other.name.partition(".")[0] for other in files}) == len(files):
        return file.name.partition(".")[0]
    return file.name if len({other.name for other in files}) == len(files) else str(file)


def _what_was_read(
    saved: SavedRun, count: int, documents: Mapping[AnyPath, Document]
) -> list[Note]:
    parts = [f"{count} tensors", *(f"the optimizer at {each.key!r}" for each in saved.optimizers)]
    parts += [f"the scheduler at {key!r}" for key in saved.schedulers]
    parts += [] if saved.scaling is None else ["a GradScaler"]
    files = listing(file.name for file in documents)
    notes = [Note(f"Read from {files} ({saved.format}): {', '.join(parts)}.")]
    if unknown := sorted({name for document in documents.values() for name in document.unknown}):
        notes.append(
            Note(
                f"Objects of {listing(unknown)} were read as placeholders, without running their "
                "code."
            )
        )
    return notes
