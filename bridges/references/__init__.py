"""Short torch versions of the optimizers that torch.optim lacks, with their sources' state dicts.

They let parity be checked, and checkpoints be read, on a machine without the original packages.
"""

import torch

from bridges.references import apex, cerebras, emmental, pretrained_bert, slm_lab
from jaxoptim.core.registry import OPTIMIZERS

__all__ = ["reference"]

_MODULES = {
    "torch": torch.optim,
    "apex": apex,
    "cerebras": cerebras,
    "emmental": emmental,
    "pretrained_bert": pretrained_bert,
    "slm_lab": slm_lab,
}


def reference(source: str, name: str) -> type[torch.optim.Optimizer]:
    """The torch class for `jaxoptim.optimizer(name, source)`. It takes the same arguments."""
    entry = OPTIMIZERS.find(name, source)
    return getattr(_MODULES[entry.source], entry.name)
