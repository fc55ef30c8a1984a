"""torchax's environment, with fixes for the cases where it silently differs from torch."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import torch
from torch._C import DisableTorchFunction, _is_fwd_grad_enabled
from torch._ops import OpOverload
from torch.nn import functional
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves, tree_map_only

from bridges.description.tensors import to_numpy
from bridges.models.torchax_import import Environment, Tensor, View, scaled_dot_product_attention
from jaxoptim.core.errors import MigrationError, MigrationWarning

_CUSTOM_BACKWARD = (
    "The model calls a torch.autograd.Function. JAX differentiates its forward and ignores its "
    "backward. If they disagree, write the step with detach(), as in x + (y - x).detach()."
)


class CustomOperatorError(Exception):
    """An operator from outside torch. torchax would fail on it without reporting its name."""


class _Detached:
    """The kind of view that `detach` returns: it stops gradients, and forwards writes."""

    def transform_tensor(self, array: jax.Array) -> jax.Array:
        return jax.lax.stop_gradient(array)

    def update_tensor(self, new: jax.Array, old: jax.Array) -> jax.Array:
        return jax.lax.stop_gradient(new)

    def calculate_output_shape(self, array: jax.Array) -> tuple[int, ...]:
        return array.shape


class JaxEnvironment(Environment):
    """Runs one forward pass. Every tensor in it is a JAX array that claims to be on the CPU."""

    def __init__(self, key: jax.Array | None) -> None:
        super().__init__()
        self._key = key
        self.override_op_definition(torch.detach, self._detached)
        self.override_op_definition(functional.batch_norm, _batch_norm)
        self.override_op_definition(functional.scaled_dot_product_attention, _attention)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Sends torch's operations to JAX."""
        corrections: dict[str, Any] = {
            "device": torch.device("cpu"),
            "data": property(self._detached),
            "detach": lambda tensor: self._detached(tensor),
            "type_as": lambda tensor, other: tensor.to(other.dtype),  # torchax casts in place.
        }
        with (
            mock.patch.multiple(Tensor, **corrections),
            mock.patch.multiple(View, **corrections),
            warnings.catch_warnings(),
            torch.enable_grad(),
            self,
        ):
            # torch's indices are int64, which JAX narrows unless it is in 64-bit mode.
            warnings.filterwarnings("ignore", "Explicitly requested dtype.*int64")
            yield

    def wrap(self, value: Any) -> Any:
        """Converts an array or a tensor to a tensor of this environment."""
        if isinstance(value, Tensor | View):
            return value
        with no_dispatch(), DisableTorchFunction():
            return Tensor(
                jnp.asarray(value if isinstance(value, jax.Array) else to_numpy(value)), self
            )

    def dispatch(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(func, OpOverload) and func.namespace not in ("aten", "prim", "profiler"):
            raise CustomOperatorError(func.name())
        if any(isinstance(leaf, Tensor | View) for leaf in tree_leaves((args, kwargs))):
            args, kwargs = tree_map_only(torch.Tensor, self._constant, (args, kwargs))
        if torch.is_grad_enabled():
            return super().dispatch(func, types, args, kwargs)
        if _is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
            args, kwargs = tree_map_only((Tensor, View), self._detached, (args, kwargs))
        else:  # Both modes are off only inside an autograd.Function.
            warnings.warn(_CUSTOM_BACKWARD, MigrationWarning, stacklevel=1)
        with torch.enable_grad():
            return super().dispatch(func, types, args, kwargs)

    def get_and_rotate_prng_key(self, generator: torch.Generator | None = None) -> jax.Array:
        if self._key is None:
            raise MigrationError(
                "The model draws random numbers, as dropout does. Pass a new key= at each step, "
                "or call model.eval() first."
            )
        self._key, key = jax.random.split(self._key)
        return key

    def to_xla(self, values: Any) -> Any:
        return tree_map_only(torch.Tensor, self.wrap, values)

    def _should_use_torchax_tensor(self, device: Any) -> bool:
        return True

    def _is_same_device(self, tensor: Any, device: Any) -> bool:
        return True

    def _constant(self, tensor: torch.Tensor) -> Any:
        if isinstance(tensor, torch.nn.Parameter):
            raise MigrationError(
                f"The model uses a parameter of shape {tuple(tensor.shape)} that it keeps outside "
                "its modules, as in a plain list. Read it from its module, or use nn.ParameterList."
            )
        return self.wrap(tensor)

    def _detached(self, tensor: Any) -> Any:
        return View(tensor, _Detached(), self)


def _batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """Batch norm that updates the running statistics. torchax's version does not."""
    if training and running_mean is not None:
        axes, seen = [0, *range(2, input.ndim)], input.detach()
        running_mean.copy_(running_mean + momentum * (seen.mean(axes) - running_mean))
        running_var.copy_(running_var + momentum * (seen.var(axes, correction=1) - running_var))
    arguments = input, weight, bias, running_mean, running_var, training, momentum, eps
    return torch.ops.aten.native_batch_norm.default(*arguments)[0]


def _attention(
    query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Attention that gives 0, as torch does, for a fully masked query. torchax gives NaN."""
    if attn_mask is None:
        return scaled_dot_product_attention(query, key, value, None, *args, **kwargs)
    if attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    is_idle = (attn_mask == -torch.inf).all(-1, keepdim=True)
    mask = attn_mask.masked_fill(is_idle, 0)
    return scaled_dot_product_attention(query, key, value, mask, *args, **kwargs).masked_fill(
        is_idle, 0
    )
