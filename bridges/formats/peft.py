"""A folder with PEFT's LoRA adapters. It does not contain the base model's weights."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from bridges.description.notes import Level, Note, Question
from bridges.description.runs import SavedRun, SavedWeights
from bridges.description.tensors import Tensor, as_tensor
from bridges.formats import torch_save
from bridges.formats.files import Files
from bridges.formats.live_model import read_model
from bridges.formats.peft_model import ADAPTED, on_base, short_name
from bridges.formats.pretrained import model_from_config
from bridges.readers.limits import read_json, reading
from jaxoptim.core.errors import MigrationError

_CONFIG = "adapter_config.json"
_CHANGES_BASE = re.compile("pissa|olora|loftq|corda|lora_ga")


def matches(files: Files) -> bool:
    return files.folder_with(_CONFIG) is not None


def read(files: Files, weights: str | Sequence[str] | None) -> SavedRun:
    return with_adapters(torch_save.read(files, weights), files)


def with_adapters(saved: SavedRun, files: Files) -> SavedRun:
    """Adds the information in the adapters' config to `saved`, if the folder has such a config."""
    if (folder := files.folder_with(_CONFIG)) is None:
        return saved
    assert isinstance(saved.weights, SavedWeights)
    config, tensors = read_json(folder / _CONFIG), saved.weights.tensors
    unusual = [key for key in ("target_parameters", "layer_replication") if config.get(key)]
    if (kind := config.get("peft_type")) != "LORA" or unusual:
        raise MigrationError(
            f"Its adapters are {' with '.join([str(kind), *unusual])}, and only plain LoRA is "
            "read from files. Load the run in torch, and use bridges.from_torch."
        )
    notes = [*saved.notes, *_notes(config)]
    with reading(folder / _CONFIG):
        factors = dict(_factors(config, tensors))
    weights = dataclasses.replace(
        saved.weights if saved.weights.ordered else _ordered(config, saved.weights, notes),
        factors=factors,
        on_base=functools.partial(on_base, config, tensors),
    )
    return dataclasses.replace(
        saved, format=f"{saved.format} with PEFT", weights=weights, notes=notes
    )


def _notes(config: Mapping[str, Any]) -> Iterator[Note]:
    if rate := config.get("lora_dropout"):
        text = f"The adapters apply dropout to their inputs, with probability {rate}."
        yield Note(text, "Do that in your model too.", Level.ASSUMPTION)
    if _CHANGES_BASE.match(start := str(config.get("init_lora_weights")).lower()):
        text = f"The adapters were initialized by {start}, which also changed the base weights."
        yield Note(text, "The base model must have those changed weights.", Level.WARNING)


def _factors(
    config: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> Iterator[tuple[Tensor, float]]:
    """Yields each adapter's second matrix with its factor: alpha / r, or alpha / √r for rsLoRA."""
    for name, tensor in tensors.items():
        found = ADAPTED.fullmatch(short_name(name))
        if found and found[2].endswith("_B") and tensor.ndim > 1:
            patterns, rank = config.get("alpha_pattern") or {}, tensor.shape[1]
            own = (patterns[key] for key in patterns if re.fullmatch(rf"(.*\.)?({key})", found[1]))
            alpha = next(own, config.get("lora_alpha", 8))
            yield tensor, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _ordered(config: Mapping[str, Any], stored: SavedWeights, notes: list[Note]) -> SavedWeights:
    """Sorts the tensors into the model's order, if the base's config.json is still at its path."""
    home = config.get("base_model_name_or_path")
    if not home or (model := model_from_config(Path(home), notes)) is None:
        return stored
    try:
        weights = on_base(config, stored.tensors, read_model(model, lambda _, own: as_tensor(own)))
    except Question:
        return stored
    notes.append(Note(f"The order of the adapters is from the config.json in {home}."))
    order = {weight.tensor: index for index, weight in enumerate(weights)}
    tensors = sorted(stored.tensors.items(), key=lambda item: order.get(item[1], -1))
    return dataclasses.replace(stored, tensors=dict(tensors), ordered=True)
