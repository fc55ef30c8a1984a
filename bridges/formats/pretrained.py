"""Builds the model that the config.json of a transformers folder describes."""

import dataclasses
import functools
import importlib.util
import re
from typing import Any

import torch

from bridges.description.notes import Note
from bridges.description.runs import SavedWeights
from bridges.readers.limits import AnyPath, read_json

_CONFIG = "config.json"
# These settings would make transformers download or run something that the file names.
_UNSAFE_SETTINGS = re.compile(r"auto_map|quantization_config|_?(attn|experts)_implementation.*")


def with_config(weights: SavedWeights, folder: AnyPath) -> SavedWeights:
    """Adds to `weights` a function that builds their model."""
    build = functools.partial(model_from_config, folder)
    return dataclasses.replace(weights, build_model=build, model_origin=_CONFIG)


def model_from_config(folder: AnyPath, notes: list[Note]) -> torch.nn.Module | None:
    """Builds the model on the meta device, if transformers is installed and has its class."""
    if not (folder / _CONFIG).exists():
        return None
    if importlib.util.find_spec("transformers") is None:
        notes.append(Note("transformers is not installed, so config.json was not used."))
        return None
    import transformers

    settings = _harmless(read_json(folder / _CONFIG))
    try:
        (name,) = settings["architectures"]
        kind = getattr(transformers, name)
        if not issubclass(kind, transformers.PreTrainedModel) or settings.get("backbone"):
            raise LookupError(name)
        config = kind.config_class.from_dict(settings, attn_implementation="eager")
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            return kind(config)
    except Exception as error:  # Any failure is fine, as the names can be found in other ways.
        text = f"No model was built from config.json: transformers raised {error!r:.120}."
        notes.append(Note(text))
        return None


def _harmless(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    kept = {k: _harmless(v) for k, v in settings.items() if not _UNSAFE_SETTINGS.fullmatch(k)}
    return {k: False if k in ("use_pretrained_backbone", "use_kernels") else kept[k] for k in kept}
