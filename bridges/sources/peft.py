"""PEFT's LoRA layers, which are detected by their structure, and the names that it saves."""

import re
from collections.abc import Mapping

import torch

from bridges.sources.source import Source
from jaxoptim.core.errors import MigrationError

PREFIX = "base_model.model."
ADAPTER = r"lora_(?:embedding_)?[AB]|lora_magnitude_vector"
_NAMED = re.compile(rf"\.({ADAPTER})\.[^.]+|\.modules_to_save\.[^.]+")


def saved_name(name: str) -> str:
    """Returns a live name without the adapter's own name, which is usually "default"."""
    return _NAMED.sub(lambda found: f".{found[1]}" if found[1] else "", name)


def _saved_names(model: torch.nn.Module) -> Mapping[str, str]:
    # If there are several adapters, the trained one comes last and overrides the others.
    params = sorted(model.named_parameters(), key=lambda each: each[1].requires_grad)
    names = [name for name, _ in params if _NAMED.search(name)]
    return {name: PREFIX + saved_name(name).removeprefix(PREFIX) for name in names}


def _adapter_factors(layer: torch.nn.Module) -> Mapping[int, float]:
    scaling = vars(layer).get("scaling")
    if not (isinstance(scaling, dict) and "lora_B" in layer._modules):
        return {}
    if vars(layer).get("merged_adapters"):
        raise MigrationError(
            "The LoRA adapters are merged into the base weights, so they would count twice. Call "
            "model.unmerge_adapter() first."
        )
    found = {}
    for name, param in layer.named_parameters():
        kind, adapter, *_ = [*name.split("."), ""]
        if kind in ("lora_B", "lora_embedding_B") and param.ndim > 1:
            found[id(param)] = float(scaling[adapter])
    return found


SOURCE = Source("peft", saved_names=_saved_names, adapter_factors=_adapter_factors)
