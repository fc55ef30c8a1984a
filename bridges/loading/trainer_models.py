"""The model behind a Trainer's folder, and the Trainer's rule for grouping its parameters."""

import importlib.util
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bridges.readers.limits import read_json

# These settings would have transformers fetch or run something that the file names.
_REACHING_OUT = re.compile(r"auto_map|quantization_config|_?(attn|experts)_implementation.*")
_EXEMPT = re.compile(r"bias|layernorm|rmsnorm|(^|\.|_)norm($|\.)")


def model_from_config(folder: Path, notes: list[str]) -> nn.Module | None:
    """The model of config.json, without values, if the installed transformers has its class."""
    if not (folder / "config.json").exists():
        return None
    if importlib.util.find_spec("transformers") is None:
        notes.append("transformers is not installed, so config.json was not used.")
        return None
    import transformers

    settings = _harmless(read_json(folder / "config.json"))
    try:
        (name,) = settings["architectures"]
        kind = getattr(transformers, name)
        if not issubclass(kind, transformers.PreTrainedModel) or settings.get("backbone"):
            raise LookupError(name)
        config = kind.config_class.from_dict(settings, attn_implementation="eager")
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            return kind(config)
    except Exception as error:  # Whatever the library objects to, the names have other sources.
        notes.append(f"No model was built from config.json: transformers raised {error!r:.120}.")
        return None


def _harmless(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    kept = {k: _harmless(v) for k, v in settings.items() if not _REACHING_OUT.fullmatch(k)}
    return {k: False if k in ("use_pretrained_backbone", "use_kernels") else kept[k] for k in kept}


def names_on_disk(model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """The name under which transformers saves each tensor, where that is a plain renaming."""
    if not hasattr(model, "save_pretrained"):
        return {}
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:  # Before version 5, the names are the same.
        return {}
    empty = {name: torch.empty_like(tensor, device="meta") for name, tensor in tensors.items()}
    live = {id(tensor): name for name, tensor in empty.items()}
    saved = revert_weight_conversion(model, dict(empty))
    return {live[id(tensor)]: name for name, tensor in saved.items() if id(tensor) in live}


def exemption_rules(model: nn.Module) -> Iterator[set[str]]:
    """The names that the Trainer exempts from decay: today's rule, then that of version 4."""
    layers = {
        f"{path}.{name}".lstrip("."): module
        for path, module in model.named_modules(remove_duplicate=False)
        for name in module._parameters
    }
    norms = {name for name, layer in layers.items() if isinstance(layer, nn.LayerNorm)}
    yield norms | {name for name in layers if _EXEMPT.search(name.lower())}
    biases = {name for name in layers if "bias" in name}
    yield norms | biases | {n for n, layer in layers.items() if "Norm" in type(layer).__name__}
    yield norms | biases
