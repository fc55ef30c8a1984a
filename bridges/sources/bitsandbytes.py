"""bitsandbytes' AdamW and Lion, with state in 32 or 8 bits, paged or not."""

from typing import Any

import torch

from bridges.description.quantized import dequantized
from bridges.description.runs import SavedOptimizer, Settings, Slots
from bridges.description.tensors import as_tensor, plain
from bridges.sources.equivalent import Equivalent
from bridges.sources.slot_forms import Count
from bridges.sources.source import Source
from jaxoptim.core.errors import MigrationError, listing
from jaxoptim.core.registry import OPTIMIZERS

_NESTED = "__bnb_optimizer_quant_state__"
_BLOCKS = (256, 2048)  # Early releases had the larger blocks.
_ONLY_STORAGE = {"optim_bits", "min_8bit_size"}


def _decode(state: Slots) -> Slots:
    flat = {key: value for key, value in state.items() if key != _NESTED} | state.get(_NESTED, {})
    for number in "12":
        slot, table, scales = (name + number for name in ("state", "qmap", "absmax"))
        if {slot, table, scales} <= flat.keys():
            codes, *rest = (as_tensor(flat.pop(key)) for key in (slot, table, scales))
            block = next((n for n in _BLOCKS if -(-codes.size // n) == rest[1].size), _BLOCKS[0])
            flat[slot] = dequantized(codes.shape, codes, rest[0], rest[1], block)
    return flat


class _Optimizer(Equivalent):
    def could_have_saved(self, saved: SavedOptimizer) -> bool:
        begun = [state for state in saved.all_states if state]
        if any(len(plain(group["betas"])) != 2 for group in saved.groups):  # AdEMAMix has three.
            return False
        return bool(begun) and all({*self.slot_names.values()} <= {*state} for state in begun)

    def read_outside(self, optimizer: Any) -> dict[str, Any]:
        switches = {key for key in ("max_unorm", "skip_zeros") if getattr(optimizer.args, key, 0)}
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            switches.update(optimizer.mng.pid2config.get(id(param), ()))
        if switches := switches - _ONLY_STORAGE:
            raise MigrationError(
                f"{type(optimizer).__name__} has {listing(sorted(switches))} set outside its "
                "groups, which jaxoptim does not support. Put the settings that differ in "
                "parameter groups, and turn max_unorm and skip_zeros off."
            )
        return {}

    def write_slots(self, group: Settings, param: torch.Tensor, slots: Slots) -> dict[str, Any]:
        # These classes select their kernel by the state's dtype, so all accept 32-bit state.
        state = {
            theirs: slots[ours].to(param.device, torch.float32).contiguous()
            for ours, theirs in self.slot_names.items()
        }
        return {"step": slots["step"], **state} if slots["step"] else {}


class _Lion(_Optimizer):
    def could_have_saved(self, saved: SavedOptimizer) -> bool:
        # SGD, RMSprop and Adagrad save the same keys. RMSprop and Adagrad have an ε, and SGD stores
        # its dampening as β₂.
        return super().could_have_saved(saved) and all(
            not group["eps"] and group["betas"][1] > 0.5 for group in saved.groups
        )


def _classes(*names: str) -> list[str]:
    kinds = [f"{paged}{name}" for name in names for paged in ("", "Paged")]
    return [kind + bits for kind in kinds for bits in ("", "8bit", "32bit")]


_ADAMW = _Optimizer(
    OPTIMIZERS.find("AdamW", "torch"),
    {"state1", "state2"},
    Count.NUMBER,
    packages=["bitsandbytes"],
    classes=_classes("AdamW", "Adam"),  # Its Adam decouples the weight decay too.
    optional=["amsgrad", "maximize", "alpha", "t_alpha", "t_beta3"],
    slot_names={"exp_avg": "state1", "exp_avg_sq": "state2"},
)
_LION = _Lion(
    OPTIMIZERS.find("Lion", "cerebras"),
    {"state1"},
    Count.NUMBER,
    packages=["bitsandbytes"],
    classes=_classes("Lion"),
    stores=["eps"],
    slot_names={"exp_avg": "state1"},
)
SOURCE = Source("bitsandbytes", [_ADAMW, _LION], decode_slots=_decode)
