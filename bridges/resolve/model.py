"""Determines the model behind a checkpoint's tensors: its ties, order and frozen weights."""

import collections
import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from bridges.description.names import bare, bare_names, common_prefix
from bridges.description.notes import Level, Note, Question
from bridges.description.runs import SavedRun, SavedWeights
from bridges.description.tensors import Tensor, as_tensor
from bridges.description.weights import Use, Weight
from bridges.formats import read_files
from bridges.formats.files import Files
from bridges.formats.live_model import read_model
from bridges.formats.pretrained import with_config
from bridges.sources import SOURCES
from jaxoptim.core.errors import MigrationError, listing

_STATISTICS = ("running_mean", "running_var")
_THE_MODEL = "Pass the whole model that was trained as {model}."


@dataclasses.dataclass(frozen=True)
class Model:
    """A model's weights.

    Attributes:
        weights: Its parameters and buffers.
        origin: Where its structure comes from, or None if only the tensors' names are known.
    """

    weights: Sequence[Weight]
    origin: str | None

    @functools.cached_property
    def params(self) -> dict[str, Weight]:
        """The parameters under all their names, also without what wrappers add."""
        named = {use.name: w for w in self.weights if not w.is_buffer for use in w.uses}
        return {new: named[name] for name, new in bare_names(named).items()} | named

    @property
    def order(self) -> list[str]:
        """Each parameter's first name."""
        return [weight.name for weight in self.weights if not weight.is_buffer]


def resolve_model(
    saved: SavedRun, given: torch.nn.Module | None, base: Any, notes: list[Note]
) -> Model:
    """Returns the first available model.

    The candidates are the live model, the user's `model=`, the model that the format describes, and
    a model that is made from only the tensors.
    """
    if not isinstance(stored := saved.weights, SavedWeights):
        return Model(stored, "the model")
    if base is not None:
        model = _on_base(stored, base, notes)
        if given is not None:
            tensors = {use.name: weight.tensor for weight in model.weights for use in weight.uses}
            model = Model(_filled(given, tensors, notes), "the model")
    elif given is not None:
        is_partial = stored.on_base is not None
        model = Model(_filled(given, stored.tensors, notes, is_partial), "the model")
    else:
        model = _of_files(saved, stored, notes)
    for weight in model.weights:
        factor = stored.factors.get(weight.tensor, weight.factor)
        if factor and weight.factor and not math.isclose(factor, weight.factor):
            text = f"{weight.name!r} was saved with alpha / r = {factor:g}, not {weight.factor:g}."
            raise Question(text, _THE_MODEL)
        weight.factor = factor
    return model


def _on_base(stored: SavedWeights, base: Any, notes: list[Note]) -> Model:
    if stored.on_base is None:
        raise Question("It holds no adapters.", "Leave {base} out.")
    if isinstance(base, torch.nn.Module):
        return Model(stored.on_base(read_model(base)), "the base")
    if not isinstance(base, str | os.PathLike):
        text = f"The base is a {type(base).__name__}."
        raise Question(text, "Pass its folder or its torch.nn.Module as {base}.")
    saved = read_files(files := Files.at(base))
    assert isinstance(saved.weights, SavedWeights)
    model = _of_files(saved, with_config(saved.weights, files.paths[0]), notes)
    notes.append(Note(f"The base's weights are from {files}."))
    return Model(stored.on_base(model.weights), "the base" if model.origin else None)


def _of_files(saved: SavedRun, stored: SavedWeights, notes: list[Note]) -> Model:
    if stored.on_base is not None:
        text = "The run holds only the adapters, without their base model."
        notes.append(Note(text, "To add the base model, pass {base}."))
    if not stored.tensors:
        raise Question(
            "It holds no weights.",
            "Pass the model's file too, as [model_file, optimizer_file], or the trained module as "
            "{model}.",
        )
    if built := stored.build_model(notes):
        try:
            return Model(_filled(built, stored.tensors, notes), stored.model_origin)
        except Question as error:
            text = f"The model of {stored.model_origin} does not fit the weights. {error.text}"
            notes.append(Note(text))
    tensors = stored.tensors
    if stored.loses_ties:
        listed = {bare(n) for each in saved.optimizers for names in each.names or () for n in names}
        tensors = _with_ties(tensors, listed)
        if copies := [name for name in tensors if tensors[name] is not stored.tensors[name]]:
            text = (
                f"This format does not record ties. {listing(copies)} were inferred to be tied, "
                "because they are bit for bit equal to other weights."
            )
            notes.append(Note(text, "To be sure, pass {model}.", Level.ASSUMPTION))
    return Model(_without_layers(tensors), None)


def note_lost_ties(model: Model, listed: Collection[Weight], notes: list[Note]) -> None:
    """Warns of untrained copies of trained matrices. `{k: v.cpu()}` makes them from tied ones."""
    tensors = {name: model.params[name].tensor for name in model.order}
    if model.origin is not None or len(listed) == len(tensors):
        return
    trained = {weight.tensor for weight in listed}
    tied = _with_ties(tensors, {weight.name for weight in listed})
    if copies := [n for n in tensors if tied[n] is not tensors[n] and tied[n] in trained]:
        text = (
            f"{listing(copies)} are bit for bit equal to trained weights. But they were saved as "
            "copies, so they will not be updated with those weights."
        )
        notes.append(Note(text, "If they are tied, pass {model}.", Level.WARNING))


def check_separate(weights: Iterable[Weight], trained: Collection[Weight]) -> None:
    """Raises if a trained weight shares memory with another, so that torch's step changes both."""
    by_storage = collections.defaultdict(list)
    for weight in weights:
        if (span := weight.tensor.span) is not None:
            by_storage[span.storage].append((span.start, span.stop, weight))
    for spans in by_storage.values():
        spans.sort(key=lambda each: each[:2])
        for index, (start, stop, first) in enumerate(spans):
            later = itertools.islice(spans, index + 1, None)
            for _, end, second in itertools.takewhile(lambda each: each[0] < stop, later):  # noqa: B023
                held = sum(w.tensor.size * w.tensor.dtype.itemsize for w in (first, second))
                if held > max(stop, end) - start and (first in trained or second in trained):
                    raise MigrationError(
                        f"{first.name!r} and {second.name!r} share memory but are not tied, so "
                        "each step on one also moves the other, which JAX cannot do. In torch, "
                        "make them one Parameter, or give each its own memory with .clone()."
                    )


def _without_layers(tensors: Mapping[str, Tensor]) -> list[Weight]:
    weights: dict[object, Weight] = {}
    for name, tensor in tensors.items():
        is_buffer = name.rpartition(".")[2] in _STATISTICS or not tensor.is_inexact
        weights.setdefault(tensor, Weight(tensor, [], is_buffer)).uses.append(Use(name))
    return list(weights.values())


def _with_ties(tensors: Mapping[str, Tensor], apart: set[str]) -> dict[str, Tensor]:
    """Returns `tensors` with equal matrices tied. Two names in `apart` are never tied."""
    alike, tied = collections.defaultdict[object, list[Tensor]](list), dict(tensors)
    for name in sorted(tensors, key=lambda name: name not in apart):
        tensor = tensors[name]
        if tensor.ndim < 2 or not tensor.is_inexact:
            continue
        start = tuple(tensor.first(16).tolist())
        earlier = alike[tensor.shape, tensor.dtype, start]
        if len(set(start)) > 2 and name not in apart:  # Zeros and masks are equal by chance.
            tied[name] = next((each for each in earlier if each.equals(tensor)), tensor)
        earlier.append(tensor)
    return tied


def _filled(
    model: torch.nn.Module,
    tensors: Mapping[str, Tensor],
    notes: list[Note],
    is_partial: bool = False,
) -> list[Weight]:
    """Returns the model's weights, with the checkpoint's tensors as their values.

    A partial checkpoint has no frozen weights. These keep the model's own values.
    """
    if not tensors:
        notes.append(Note("The checkpoint holds no weights, so the model's own are used."))
        return read_model(model)
    state = {k: v for k, v in model.state_dict(keep_vars=True).items() if torch.is_tensor(v)}
    state = {new: state[name] for name, new in bare_names(state).items()}
    sources, values = _saved_names(model, state, tensors), dict[int, Tensor]()
    for name, source in sources.items():
        own, saved = state[name], tensors[source]
        if not torch.nn.parameter.is_lazy(own) and own.shape != saved.shape:
            text = f"{source!r} has shape {saved.shape}, but the model has {tuple(own.shape)}."
            raise Question(text, _THE_MODEL)
        if not values.setdefault(id(own), saved).equals(saved):
            text = f"{name!r} is tied in the model, but was saved with other values."
            raise Question(text, _THE_MODEL)
    missing = [name for name, tensor in state.items() if id(tensor) not in values]
    if is_partial and missing and not any(state[name].requires_grad for name in missing):
        if any(state[name].is_meta for name in missing):
            raise Question("The model has no values for its frozen weights.", "Pass {base} too.")
        notes.append(Note(f"The model's own values are used for {listing(missing)}."))
    elif missing:
        text = f"It lacks the model's {listing(missing)}. It has {listing(tensors)}."
        raise Question(text, _THE_MODEL)
    left = sorted(tensors.keys() - sources.values())
    if floats := [name for name in left if tensors[name].is_inexact]:
        raise Question(f"The model has no place for {listing(floats)}.", _THE_MODEL)
    if left:
        notes.append(Note(f"Left behind, because the model has no such buffers: {listing(left)}."))
    return read_model(model, lambda name, own: values.get(id(own)) or as_tensor(own))


def _saved_names(
    model: torch.nn.Module, state: Collection[str], saved: Collection[str]
) -> dict[str, str]:
    """Maps the names of the model's tensors to their saved names, where they have one."""
    if all(name in state for name in saved):
        return {name: name for name in saved}
    live = {new: name for source in SOURCES for name, new in source.saved_names(model).items()}
    names = {name if name in state else live.get(name, name): name for name in saved}
    if prefix := common_prefix(state, names):
        return {name: names[prefix + name] for name in state}
    prefix = common_prefix(names, state) or ""
    return {prefix + name: names[name] for name in names if prefix + name in state}
