"""Fills a torch model, its optimizers and their schedulers, completely or not at all."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from bridges import sources
from bridges.description.notes import Note
from bridges.description.tensors import to_tensor
from bridges.description.weights import Weight
from bridges.export.from_jax import RunContents
from bridges.export.settings import restore_settings, undone_on_error
from bridges.formats.live_model import read_model
from bridges.formats.live_objects import pair_up, scaling_of
from bridges.layouts import (
    Convert,
    Destination,
    Rename,
    Stacking,
    find_destinations,
    in_views,
    join,
)
from bridges.sources.source import Unwrapped
from jaxoptim.core.errors import MigrationError, listing
from jaxoptim.core.fields import PositiveCount, checked
from jaxoptim.training.run import Run


class Export:
    """Computes and checks everything that `to_torch` will write, before anything is written."""

    def __init__(
        self,
        run: Run,
        model: torch.nn.Module,
        optimizer: Any,
        scheduler: Any,
        scaler: Any,
        rename: Rename | None,
        convert: Convert | None,
        stacking: Stacking,
        steps_per_epoch: int | None,
    ) -> None:
        if not isinstance(run, Run):
            raise MigrationError(f"run is a {type(run).__name__}. Pass a jaxoptim.Run first.")
        self.notes: list[Note] = []
        self._model, weights = model, read_model(model)
        self._optimizers, self._schedulers, _ = pair_up(optimizer, scheduler)
        self._every = checked("to_torch", "steps_per_epoch", steps_per_epoch, PositiveCount | None)
        destinations = find_destinations(weights, run, rename, convert, self.notes, stacking)
        self._run = RunContents(run)
        destinations = in_views(destinations, self._run.views, strict=bool(self._optimizers))
        self._values = {
            w: self._value(w, destinations[w.name]) for w in weights if destinations[w.name]
        }
        params = {weight: destinations[weight.name] for weight in weights if not weight.is_buffer}
        self._trained: dict[torch.Tensor, Sequence[Destination]] = {}
        if self._optimizers:
            self._run.check_whole()
            self._trained = {w.live: own for w, own in params.items() if self._run.trains(own)}
            self._check_coverage(params)
        self._states = [self._state(parts) for parts in self._optimizers]
        self._in_groups = [pair for parts in self._optimizers for pair in self._group_states(parts)]
        scalers = [parts.scaler for parts in self._optimizers if parts.scaler]
        self._scaler = self._scaler_to_fill(next(iter(scalers), None) if scaler is None else scaler)

    @contextlib.contextmanager
    def moving_schedulers(self) -> Iterator[None]:
        """Sets the groups and the schedulers. Undoes that if this step or the block raises."""
        optimizers = [parts.objects[-1] for parts in self._optimizers]
        with undone_on_error(optimizers, [each for own in self._schedulers for each in own]):
            for parts, own in zip(self._optimizers, self._schedulers, strict=True):
                names = [
                    [
                        destination.name
                        for param in self._members(group)
                        for destination in self._trained[param]
                    ]
                    for group in parts.groups
                ]
                restore_settings(parts, own, names, self._run, self._every, self._model, self.notes)
            yield

    def write(self) -> None:
        """Writes the weights, the optimizers' state and the loss scale. It cannot fail."""
        with torch.no_grad():
            while self._values:
                weight, value = self._values.popitem()
                weight.live.copy_(value)
        for parts, state in zip(self._optimizers, self._states, strict=True):
            self._write_optimizer(parts, state)
        for group, values in self._in_groups:
            group.update(values)
        if self._scaler is not None and self._run.scale is not None:
            values = dict(zip(("scale", "_growth_tracker"), self._run.scale, strict=True))
            self._scaler.load_state_dict(self._scaler.state_dict() | values)

    def _members(self, group: dict[str, Any]) -> list[torch.Tensor]:
        """Returns the parameters of a group that the run trains."""
        return [param for param in group["params"] if param in self._trained]

    def _value(self, weight: Weight, destinations: Sequence[Destination]) -> torch.Tensor:
        live = weight.live
        is_wide = live.element_size() >= 4
        value = to_tensor(
            join(
                destinations,
                [self._run.leaf(destination, master=is_wide) for destination in destinations],
            )
        )
        if value.is_complex() and not live.is_complex():
            raise MigrationError(f"{weight.name!r} is complex in the run, but not in the model.")
        narrow = value.to(live.dtype)
        if value.is_floating_point() and not narrow.to(value.dtype).allclose(value, 0, 0, True):
            self.notes.append(
                Note(f"The run's {value.dtype} weights were rounded to {live.dtype}.")
            )
        return _sharded_like(live, narrow)

    def _check_coverage(self, params: Mapping[Weight, Sequence[Destination]]) -> None:
        """Raises unless the optimizers hold all trained weights, and no foreign tensor."""
        held = {p for parts in self._optimizers for group in parts.groups for p in group["params"]}
        if held - {weight.live for weight in params}:
            raise MigrationError(
                "The optimizer holds a tensor that is not a parameter of the model. Pass the "
                "model that the optimizer was built on."
            )
        trained = [weight for weight in params if weight.live in self._trained]
        if lost := [weight.name for weight in trained if weight.live not in held]:
            raise MigrationError(
                f"The run trains {listing(lost)}, which no optimizer here holds. Build the "
                "optimizer on them too, or pass a list of optimizers."
            )
        idle = (w for w in params if params[w] and w.live not in self._trained)
        if thawed := [
            weight.name for weight in idle if weight.live in held and not weight.is_frozen
        ]:
            self.notes.append(
                Note(f"The run has {listing(thawed)} frozen, but torch will train them.")
            )
        if frozen := [weight.name for weight in trained if weight.is_frozen]:
            self.notes.append(
                Note(f"The run trains {listing(frozen)}, but they are frozen in torch.")
            )

    def _state(self, parts: Unwrapped) -> dict[torch.Tensor, dict[str, Any]]:
        """Returns the new entries of an optimizer's state."""
        found: dict[torch.Tensor, dict[str, Any]] = {}
        for group in parts.groups:
            if not (members := self._members(group)):
                continue
            names = [destination.name for param in members for destination in self._trained[param]]
            self._run.check_optimizer(names, parts.kind, parts.lookahead)
            # A wrapper's slots have the precision of its masters.
            holders = {parts.masters.get(param, param): param for param in members}
            slots = {
                holder: {
                    slot: _sharded_like(param, value) if torch.is_tensor(value) else value
                    for slot, value in self._run.slots(self._trained[param]).items()
                }
                for holder, param in holders.items()
            }
            written = parts.kind.write_state(group, slots, self._run.shared(names))
            found |= {holders.get(holder, holder): state for holder, state in written.items()}
        return found

    def _group_states(self, parts: Unwrapped) -> Iterator[tuple[dict[str, Any], Mapping[str, Any]]]:
        """Yields each group with the state that its class keeps in it, such as a count."""
        for group in parts.groups:
            if slots := [self._run.scalars(self._trained[param]) for param in self._members(group)]:
                yield group, parts.kind.group_state(group, slots)

    def _scaler_to_fill(self, scaler: Any) -> Any:
        is_enabled, scale = scaling_of(scaler) is not None, self._run.scale
        if scale is None and is_enabled:
            self.notes.append(Note("The run has no loss scale, so the GradScaler stays as it is."))
        has_taker = is_enabled or any(parts.scaling for parts in self._optimizers)
        if scale is not None and self._optimizers and not has_taker:
            text = f"The run's loss scale of {scale[0]:g} was left behind."
            self.notes.append(Note(text, "To keep it, pass {scaler}."))
        return scaler if is_enabled else None

    def _write_optimizer(self, parts: Unwrapped, state: dict[torch.Tensor, dict[str, Any]]) -> None:
        run, calls, scaling = self._run, parts.calls, parts.scaling
        slow = dict(parts.slow)
        for param, slots in state.items():
            parts.state.pop(param, None)
            parts.state.update({param: slots} if slots else {})
        for param in (param for group in parts.groups for param in self._members(group)):
            own = self._trained[param]
            calls = run.updates(own[0].name)
            if own[0].name in run.unsynced:
                slow.pop(param, None)
            elif parts.lookahead is not None:
                slow[param] = slow[param] if param in slow else torch.empty_like(param)
                slow[param].data.copy_(to_tensor(join(own, [run.slow[p.name] for p in own])))
            if param in parts.masters:
                masters = [run.leaf(destination, master=True) for destination in own]
                parts.masters[param].data.copy_(to_tensor(join(own, masters)))
        if scaling is not None and run.scale is not None:
            scaling = scaling._replace(scale=run.scale[0], clean_steps=run.scale[1])
        sources.rewrap(dataclasses.replace(parts, calls=calls, scaling=scaling, slow=slow))


def _sharded_like(param: Any, value: torch.Tensor) -> torch.Tensor:
    """Shards `value` like `param`, if `param` is a DTensor of the same shape."""
    if not hasattr(param, "placements") or value.shape != param.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, param.device_mesh, param.placements, src_data_rank=None)


def state_dicts(objects: Any) -> Any:
    """Returns a copy of one object's state dict, or a list of copies for several objects."""
    if isinstance(objects, list | tuple):
        return [state_dicts(each) for each in objects]
    # A copy, because torch's load_state_dict would share each `step` between two optimizers.
    return copy.deepcopy(objects.state_dict()) if hasattr(objects, "state_dict") else None
