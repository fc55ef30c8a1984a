"""Imports torchax without changing torch, JAX or the process.

This module avoids three problems of a plain import:

- It fails on torch 2.13, which removed the overloads for named tensors that torchax lists, and on
  torch 2.14, which removed two whole operators.
- It permanently registers a torch device called "jax", which other libraries then select as the
  accelerator.
- It changes global settings.
"""

import inspect
import os
from typing import Any
from unittest import mock

import jax
import torch
import torch.distributed._functional_collectives  # torchax imports it, and what it registers stays.
from torch._decomp import decomposition_table
from torch._ops import OpOverloadPacket

_CLIENT_OPTIONS = "jax_pjrt_client_create_options"
_options = jax.config.values[_CLIENT_OPTIONS]
_overload = OpOverloadPacket.__getattr__


def _overload_or_harmless(packet: OpOverloadPacket, name: str) -> Any:
    try:
        return _overload(packet, name)
    except AttributeError:
        if not inspect.stack(0)[1].frame.f_globals["__name__"].startswith("torchax."):
            raise
        return torch.ops.aten.zero.out  # torchax lists this one anyway.


# torchax registers its code for a removed operator under this one, which nothing calls.
torch.library.define("jaxoptim::dropped", "() -> ()")
_dropped = [name for name in ("cholesky", "qr") if not hasattr(torch.ops.aten, name)]
vars(torch.ops.aten).update(dict.fromkeys(_dropped, torch.ops.jaxoptim.dropped))

with (
    mock.patch.object(OpOverloadPacket, "__getattr__", _overload_or_harmless),
    mock.patch.object(torch.utils, "rename_privateuse1_backend"),
    mock.patch.object(torch, "_register_device_module"),
    mock.patch.object(torch.backends.mha, "set_fastpath_enabled"),
    mock.patch.dict(os.environ),
    mock.patch.dict(decomposition_table),
):
    import torchax.decompositions  # noqa: F401
    from torchax.ops.jtorch import scaled_dot_product_attention
    from torchax.tensor import Environment, OperatorNotFound, Tensor
    from torchax.view import View
jax.config.update(_CLIENT_OPTIONS, _options)
for _name in _dropped:
    delattr(torch.ops.aten, _name)

__all__ = ["Environment", "OperatorNotFound", "Tensor", "View", "scaled_dot_product_attention"]
