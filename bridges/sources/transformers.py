"""Hugging Face's Adafactor and former AdamW, and the names under which its models are saved."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from bridges.description.runs import SavedOptimizer, Settings, Slots
from bridges.references.transformers import Adafactor
from bridges.sources import cerebras
from bridges.sources.referenced import Referenced
from bridges.sources.slot_forms import Count
from bridges.sources.source import Source
from bridges.sources.torch_optimizer import TorchOptimizer
from bridges.sources.transformers_schedulers import SCHEDULERS
from jaxoptim.core.registry import OPTIMIZERS, Entry

_PORT = cerebras.ADAFACTOR


class _Adafactor(cerebras.Adafactor):
    """With relative steps it ignores its groups' rate, which `AdafactorSchedule` sets for logs."""

    def read_arguments(self, group: Settings) -> dict[str, Any]:
        return super().read_arguments({**group, "lr": None} if group["relative_step"] else group)

    def reads_rate(self, groups: Sequence[Settings]) -> bool:
        return not all(group["relative_step"] for group in groups)

    def blank_state(self, group: Settings, param: torch.Tensor, stepped: bool) -> Slots:
        example = torch.empty(param.shape, dtype=param.dtype, device="meta")
        return Adafactor([example]).start(example, dict(group)) if stepped else {}


class _AsCerebras(_Adafactor):
    """Its files under the name of Cerebras' port, which earlier releases of jaxoptim gave them."""

    def could_have_saved(self, saved: SavedOptimizer) -> bool:
        fixed = self.entry.fixed.items()
        return all(group.get(key, value) == value for group in saved.groups for key, value in fixed)

    def computes_same(self, other: TorchOptimizer, saved: SavedOptimizer) -> bool:
        return self.entry in other.continues or super().computes_same(other, saved)


def _adafactor(kind: type[_Adafactor], entry: Entry, **fields: Any) -> _Adafactor:
    fields |= {"slot_names": _PORT.slot_names, "scratch": {"RMS": 0}, "original_bound": None}
    return kind(entry, _PORT.slots, Count.NUMBER, **fields)


def _saved_names(model: torch.nn.Module) -> Mapping[str, str]:
    """The name under which each tensor is saved, where that is a plain renaming."""
    if not hasattr(model, "save_pretrained"):
        return {}
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:  # Before version 5, the names are the same.
        return {}
    empty = {n: torch.empty_like(tensor, device="meta") for n, tensor in model.state_dict().items()}
    live = {id(tensor): name for name, tensor in empty.items()}
    saved = revert_weight_conversion(model, dict(empty))
    return {live[id(tensor)]: name for name, tensor in saved.items() if id(tensor) in live}


_OPTIMIZERS = [
    _adafactor(
        _Adafactor,
        OPTIMIZERS.find("Adafactor", "transformers"),
        packages=["transformers"],
        continues=[_PORT.entry],
    ),
    _adafactor(_AsCerebras, _PORT.entry, packages=[]),
    Referenced(
        OPTIMIZERS.find("AdamW", "transformers"),
        {"exp_avg", "exp_avg_sq"},
        Count.NUMBER,
        packages=["transformers"],
    ),
]
SOURCE = Source("transformers", _OPTIMIZERS, schedulers=SCHEDULERS, saved_names=_saved_names)
