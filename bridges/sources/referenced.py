"""The record of a class that has a version in `bridges.references`."""

import torch

from bridges.description.runs import Settings, Slots
from bridges.sources.torch_optimizer import TorchOptimizer


class Referenced(TorchOptimizer):
    """A class whose version in `bridges.references` can create its state without a step."""

    def blank_state(self, group: Settings, param: torch.Tensor, stepped: bool) -> Slots:
        if self.torch_class.LAZY and not stepped:
            return {}
        example = torch.empty(param.shape, dtype=param.dtype, device="meta")
        return self.torch_class([example], lr=1.0).start(example, group)
