"""Records a pass through a torch model, without changing the model."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from bridges.description.names import bare_names
from bridges.description.tensors import Array, to_numpy
from bridges.description.weights import Weight
from bridges.models.calls import Call, Pass
from bridges.models.replaced_tensors import replaced_tensors
from jaxoptim.core.errors import MigrationError

_NARROW = (torch.float32, torch.bfloat16, torch.float16)


def torch_pass(
    model: torch.nn.Module, loss_of: Callable[[Any], Any], weights: Sequence[Weight], *, exact: bool
) -> Pass:
    """Records the pass, in float64 if `exact`. The calls are in the order in which they end."""

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        own = _widened(tensor.detach()) if exact else tensor.detach()
        if not isinstance(tensor, torch.nn.Parameter):
            return own.clone()
        # Frozen ones too, so that the graph shows what depends on each module.
        return torch.nn.Parameter(own, own.is_floating_point())

    with (
        replaced_tensors(model, stand_in) as tensors,
        torch.enable_grad(),
        torch.random.fork_rng([]),
    ):
        for module in model.modules():  # Recomputed values would not be in float64.
            if getattr(module, "gradient_checkpointing", None) is True:
                vars(module)["gradient_checkpointing"] = False
        with _recording(model) as calls, _InFloat64() if exact else contextlib.nullcontext():
            random_state, loss = torch.get_rng_state(), loss_of(model)
        if not (isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise MigrationError(
                "torch_loss should call the model that it is given, and return its loss as a "
                f"tensor with one entry and a gradient. It returned {str(loss)[:80]}."
            )
        loss.backward()
        is_random = loss.is_cuda or not torch.equal(random_state, torch.get_rng_state())
        if is_random and not exact and not torch.allclose(loss, loss_of(model), 1e-6, 0, True):
            raise MigrationError(
                "torch_loss gives a different loss at each call, as under dropout. Call "
                "model.eval(), turn dropout off in Flax too, and use one fixed batch."
            )
    grads = {w: tensors[id(w.live)].grad for w in weights if w.is_trainable}
    gradients = {w.name: np.zeros(w.shape) if g is None else to_numpy(g) for w, g in grads.items()}
    return Pass(to_numpy(loss).reshape(()), calls, gradients, node=loss.grad_fn)


@contextlib.contextmanager
def _recording(model: torch.nn.Module) -> Iterator[list[Call]]:
    calls: list[Call] = []
    running: list[Call] = []

    def enter(name: str, module: Any, args: Any, kwargs: Any) -> None:
        first = _floats((args, kwargs))[:1]
        call = Call(
            name, [*map(_copy, first)], kind=type(module).__name__, epsilon=_epsilon(module)
        )
        call.source = first[0].grad_fn if first else None
        for outer in running:
            outer.inner.add(name)
        running.append(call)

    def leave(module: Any, args: Any, output: Any) -> None:
        calls.append(call := running.pop())
        for index, tensor in enumerate(_floats(output)):
            call.outputs.append(_copy(tensor))
            if tensor.grad_fn is not None:
                call.node = call.node or tensor.grad_fn
                tensor.register_hook(functools.partial(_note_what_matters, call, index))

    names = bare_names([f"{name}._".lstrip(".") for name, _ in model.named_modules()])
    with contextlib.ExitStack() as hooks:
        for name, module in zip(names.values(), model.modules(), strict=True):
            own = functools.partial(enter, name[:-1].rstrip("."))
            hooks.enter_context(module.register_forward_pre_hook(own, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(leave))
        yield calls


def _note_what_matters(call: Call, index: int, grad: torch.Tensor | None) -> None:
    """Records where the gradient is not 0. All zeros, as behind a new LoRA layer, are ignored."""
    if grad is not None and (matters := to_numpy(grad) != 0).any():
        call.matters[index] = matters


def _floats(tree: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and x.is_floating_point()]


def _copy(tensor: torch.Tensor) -> Array:
    return to_numpy(tensor).copy()  # The next operation may work in place.


def _epsilon(module: torch.nn.Module) -> float | None:
    epsilon = getattr(module, "eps", getattr(module, "variance_epsilon", None))
    return epsilon if isinstance(epsilon, float) else None


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.double() if value.dtype in _NARROW else value
    return torch.float64 if isinstance(value, torch.dtype) and value in _NARROW else value


class _InFloat64(torch.overrides.TorchFunctionMode):
    """Converts the batch to float64, and overrides the casts to float32 in norms and losses."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(isinstance(x, torch.Tensor | torch.dtype) for x in tree_leaves((args, kwargs))):
            args, kwargs = tree_map(_widened, (args, kwargs))
        return _widened(func(*args, **(kwargs or {})))
