"""A torch module round a checkpoint's tensors, which are not copied."""

import collections
from collections.abc import Mapping

import torch
from torch import nn

from bridges.loading.keys import bare_names, common_prefix
from bridges.loading.trainer_models import names_on_disk
from bridges.models.weights import Skeleton
from jaxoptim.core.errors import MigrationError, listing

_STATISTICS = ("running_mean", "running_var")


def skeleton(weights: Mapping[str, torch.Tensor]) -> tuple[nn.Module, list[str]]:
    """A module of unknown layers, and its parameters' names in the order of `weights`."""
    root, held, names = Skeleton(), dict[int, torch.Tensor](), []
    for name, tensor in weights.items():
        *path, leaf = name.split(".")
        module: nn.Module = root
        for key in path:
            if (child := module._modules.get(key)) is None:
                child = module._modules[key] = Skeleton()
            module = child
        if leaf in _STATISTICS or not (tensor.is_floating_point() or tensor.is_complex()):
            module._buffers[leaf] = tensor
            continue
        if id(tensor) not in held:
            held[id(tensor)] = nn.Parameter(tensor)
            names.append(name)
        module._parameters[leaf] = held[id(tensor)]  # type: ignore[assignment]
    return root, names


def parameters_of(module: nn.Module) -> dict[str, nn.Parameter]:
    """A module's parameters under all their names, without what wrappers add."""
    params = dict(module.named_parameters(remove_duplicate=False))
    return {new: params[name] for name, new in bare_names(params).items()}


def with_saved_ties(
    weights: Mapping[str, torch.Tensor], apart: set[str]
) -> dict[str, torch.Tensor]:
    """`weights` with equal matrices as one, for a format that stores each use of a tied weight.

    Two names in `apart`, which an optimizer lists each on its own, are never tied.
    """
    alike, tied = collections.defaultdict[object, list[str]](list), dict(weights)
    for name in sorted(weights, key=lambda name: name not in apart):
        tensor = weights[name]
        if tensor.ndim < 2 or not tensor.is_floating_point():
            continue
        start = tuple(tensor.reshape(-1)[:16].tolist())
        earlier = alike[tensor.shape, tensor.dtype, start]
        if len(set(start)) > 2 and name not in apart:  # Zeros and masks are equal by chance.
            tied[name] = next((weights[n] for n in earlier if weights[n].equal(tensor)), tensor)
        earlier.append(name)
    return tied


def filled_copy(
    model: nn.Module, weights: Mapping[str, torch.Tensor], notes: list[str]
) -> nn.Module:
    """`model` with the checkpoint's tensors in place of its own. `model` stays as it is."""
    state = {k: v for k, v in model.state_dict(keep_vars=True).items() if torch.is_tensor(v)}
    state = {new: state[name] for name, new in bare_names(state).items()}
    values: dict[int, torch.Tensor] = {}
    if not weights:
        notes.append("The checkpoint holds no weights, so those of model= are used.")
        values = {id(tensor): tensor.detach().clone() for tensor in state.values()}
    sources = _sources(state, weights) if weights else {}
    for name, source in sources.items():
        own, saved = state[name], weights[source]
        if not nn.parameter.is_lazy(own) and own.shape != saved.shape:
            raise MigrationError(
                f"{source!r} has shape {tuple(saved.shape)}, but in the model {tuple(own.shape)}. "
                "Pass the model that was trained."
            )
        if (first := values.setdefault(id(own), saved)) is not saved and not first.equal(saved):
            raise MigrationError(f"{name!r} is tied in the model, but was saved with other values.")
    if missing := [name for name, tensor in state.items() if id(tensor) not in values]:
        raise MigrationError(
            f"It lacks the model's {listing(missing)}; it has {listing(weights)}. Pass the model "
            "that was trained."
        )
    used = set(sources.values())
    left = [name for name in weights if name not in used]
    if floats := [name for name in left if weights[name].is_floating_point()]:
        raise MigrationError(f"The model has no place for {listing(floats)}. Pass the whole model.")
    if left:
        notes.append(f"Left behind, as the model has no such buffers: {listing(left)}.")
    for tensor in model.parameters():
        values[id(tensor)] = nn.Parameter(values[id(tensor)], tensor.requires_grad)
    return _copy(model, values)


def _sources(state: Mapping[str, torch.Tensor], weights: Mapping[str, object]) -> dict[str, str]:
    """The saved name of each of the model's tensors that has one."""
    if all(name in state for name in weights):
        return {name: name for name in weights}
    if prefix := common_prefix(state, weights):
        return {name: prefix + name for name in state}
    if prefix := common_prefix(weights, state):
        return {prefix + name: name for name in weights}
    return {name: name for name in state if name in weights}


def with_live_names(
    model: nn.Module, weights: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """`weights` under the names of a transformers model, some of which are saved under others."""
    state = model.state_dict()
    if all(name in state for name in weights):
        return dict(weights)
    live = {saved: name for name, saved in names_on_disk(model, state).items()}
    return {name if name in state else live.get(name, name): t for name, t in weights.items()}


def _copy(module: nn.Module, values: Mapping[int, torch.Tensor]) -> nn.Module:
    # `copy.copy` would pickle, which parametrized and distributed modules refuse.
    twin = object.__new__(type(module))
    vars(twin).update(
        vars(module),
        _parameters={k: values.get(id(v), v) for k, v in module._parameters.items()},
        _buffers={k: values.get(id(v), v) for k, v in module._buffers.items()},
        _modules={k: v if v is None else _copy(v, values) for k, v in module._modules.items()},
    )
    return twin
