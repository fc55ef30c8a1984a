"""torchao's Adam and AdamW, whose large slots are tensor subclasses of 8 or 4 bits."""

import dataclasses
from typing import Any

from bridges.description.quantized import dequantized
from bridges.description.runs import SavedOptimizer, Slots
from bridges.description.tensors import as_tensor
from bridges.readers.placeholders import Placeholder, fields
from bridges.sources.equivalent import Equivalent
from bridges.sources.source import Source
from bridges.sources.torch_optim import TorchOptim
from jaxoptim.core.registry import OPTIMIZERS

_QUANTIZED = (".OptimState8bit", ".OptimState4bit")


def _decoded(slot: Any) -> Any:
    is_saved = isinstance(slot, Placeholder)
    kind = slot.tensor_kind if is_saved else f"{type(slot).__module__}.{type(slot).__name__}"
    if not (kind.startswith("torchao.") and kind.endswith(_QUANTIZED)):
        return slot
    parts = fields(slot) if is_saved else vars(slot)
    codes, table, scales = (as_tensor(parts[key]) for key in ("codes", "qmap", "scale"))
    shape = tuple(parts.get("_shape", codes.shape))
    return dequantized(shape, codes, table, scales, parts["block_size"])


def _decode(state: Slots) -> Slots:
    return {key: _decoded(slot) for key, slot in state.items()}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _Adam(Equivalent, TorchOptim):
    def could_have_saved(self, saved: SavedOptimizer) -> bool:
        return False  # After decoding, its files are the same as those of torch's class.


def _record(name: str) -> _Adam:
    return _Adam(
        OPTIMIZERS.find(name, "torch"),
        {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"},
        packages=["torchao"],
        classes=[f"{name}8bit", f"{name}4bit"],
        optional=["maximize", "decoupled_weight_decay"],
    )


SOURCE = Source("torchao", [_record("AdamW"), _record("Adam")], decode_slots=_decode)
