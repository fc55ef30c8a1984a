"""Checks a migrated run against the torch optimizer, which loads the saved state itself."""

import collections
import copy
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch

import jaxoptim
from bridges import sources
from bridges.description.tensors import Tensor, is_tensor, to_tensor
from bridges.description.weights import Weight
from bridges.layouts import Destination, fill, find_destinations, in_views
from bridges.parity.optimizer import largest
from bridges.resolve.groups import ResolvedOptimizer
from bridges.resolve.positionless import at_run_step
from bridges.resolve.recipe import value_at
from bridges.resolve.resolution import Resolution
from bridges.schedulers import Positionless, is_plateau
from bridges.schedulers.replay import copies_on, quietly
from bridges.schedulers.replay import step as step_scheduler
from jaxoptim.core.globs import matching
from jaxoptim.core.names import map_named, named_leaves
from jaxoptim.core.views import views_in
from jaxoptim.recipe.group import Group
from jaxoptim.recipe.recipe import Recipe
from jaxoptim.training.run import Run
from jaxoptim.transforms.adaptive_clipping import AdaptiveClip

STEPS = 3
_MOST_TENSORS, _MOST_ENTRIES = 6, 2**20
_GRADIENT_SIZE = 0.01


@dataclasses.dataclass(frozen=True)
class Verdict:
    """The difference between torch and JAX, for the tensor that is nearest to its bound.

    Attributes:
        tensors: How many tensors were stepped.
        steps: How many updates each side made.
        name: That tensor's name.
        error: max|θ − θ_torch| / max|θ_torch − θ₀|, as in `check_parity`.
        bound: The largest error that rounding explains.
    """

    tensors: int
    steps: int
    name: str = ""
    error: float = 0.0
    bound: float = 0.0

    @property
    def ok(self) -> bool:
        return self.error <= self.bound


def compare_steps(resolution: Resolution, run: Run) -> Verdict:
    """Steps both sides on the same gradients, and changes neither `run` nor any file.

    Only a sample of each group gets gradients, so that neither side copies the whole model.
    """
    source, options = resolution.run, resolution.options
    for saved, kind, _ in resolution.optimizers:
        if kind.needs_loss or not kind.is_installed or any(map(kind.too_new, saved.groups)):
            return Verdict(0, 0)
        if not all(wrapper.can_surround(saved) for wrapper in sources.WRAPPERS):
            return Verdict(0, 0)
    destinations = find_destinations(source.weights, run, None, options.convert, [])
    trained = [
        [w for w in g.slots if w.tensor.size and destinations[w.name]] for g in source.groups
    ]
    sample = [weight for group in trained for weight in _sample(group, len(trained))]
    if not sample:
        return Verdict(0, 0)
    params: dict[Weight, torch.Tensor] = {
        w: torch.nn.Parameter(_copy(source.masters.get(w, w.tensor))) for w in sample
    }
    own = [each for schedulers in resolution.schedulers for each in schedulers]
    ends = [options.total_steps, *(getattr(each, "total_steps", None) for each in own)]
    steps = max(min([STEPS, *(end - run.step for end in ends if end is not None)]), 1)
    draw = torch.Generator().manual_seed(0)
    gradients = [
        {
            w: (_GRADIENT_SIZE * torch.randn(w.shape, generator=draw)).to(params[w].dtype)
            for w in sample
        }
        for _ in range(steps)
    ]
    leaves = named_leaves(run.params)
    moved = [_as_leaves(each, destinations, leaves) for each in gradients]
    assert run.recipe is not None
    ours, seen = _jax_steps(run, moved), in_views(destinations, views_in(run.opt_state))
    groups = {params[w]: run.recipe.group_of(seen[w.name][0].name) for w in sample}
    sides = [
        _TorchSide(each, schedulers, resolution, params, groups)
        for each, schedulers in zip(resolution.optimizers, resolution.schedulers, strict=True)
    ]
    for step, some in enumerate(gradients, run.step):
        for weight, grad in some.items():
            params[weight].grad = grad.clone()
        _clip(run.recipe, groups)
        if clip := run.recipe.adaptive_clip:
            chosen = matching(clip.params or ["*"], leaves)
            _clip_units(clip, [params[w] for w in sample if destinations[w.name][0].name in chosen])
        for side in sides:
            side.step(step, run.recipe)
    is_rough = any(kind.bound > 1e-6 for _, kind, _ in resolution.optimizers)
    verdicts = [
        Verdict(
            len(sample),
            steps,
            w.name if p.index else p.name,
            *_error(
                p.take(ours[p.name]), p.move(params[w]), p.take(leaves[p.name]), steps, is_rough
            ),
        )
        for w in sample
        for p in destinations[w.name]
    ]
    return max(verdicts, key=lambda verdict: verdict.error / verdict.bound)


def _sample(weights: Sequence[Weight], groups: int) -> list[Weight]:
    """Selects a group's smallest tensor, and more within a size limit, with new shapes first."""
    by_size = sorted(weights, key=lambda weight: weight.tensor.size)
    distinct = set({weight.shape: weight for weight in reversed(by_size)}.values())
    others = sorted(by_size[1:], key=lambda weight: weight not in distinct)
    chosen = by_size[:1]
    for weight in others[: _MOST_TENSORS // groups]:
        if sum(each.tensor.size for each in (*chosen, weight)) <= _MOST_ENTRIES:
            chosen.append(weight)
    return chosen


def _as_leaves(
    gradients: Mapping[Weight, torch.Tensor],
    destinations: Mapping[str, Sequence[Destination]],
    leaves: Mapping[str, Any],
) -> dict[str, jax.Array]:
    """Returns the gradients by leaf. In a stack, the layers outside the sample get zeros."""
    by_leaf = collections.defaultdict(list)
    for weight, gradient in gradients.items():
        for destination in destinations[weight.name]:
            by_leaf[destination.name].append((destination, gradient))
    return {n: fill(own, leaves[n].shape, leaves[n].dtype) for n, own in by_leaf.items()}


def _copy(value: Any) -> Any:
    return to_tensor(np.array(value.read())) if isinstance(value, Tensor) else value


class _TorchSide:
    """An optimizer over the sampled parameters, from its constructor and `load_state_dict`."""

    def __init__(
        self,
        resolved: ResolvedOptimizer,
        schedulers: Sequence[Any],
        resolution: Resolution,
        params: Mapping[Weight, torch.Tensor],
        towers: Mapping[torch.Tensor, Group],
    ) -> None:
        (saved, kind, _), options = resolved, resolution.options
        self._kind, self._towers, self._progress = kind, towers, resolution.progress
        self._has_rates = bool(schedulers) or (options.recipe is None and options.rate is None)
        states = [kind.for_torch_class(group, own) for group, own in resolved.groups]
        sampled = [[(params[w], own[w]) for w in own if w in params] for own in states]
        groups = [{**kind.as_current(group), **(saved.outside or {})} for group in saved.groups]
        optimizer = kind.construct(
            [{"params": [p for p, _ in each]} for each in sampled], groups[0]
        )
        state = optimizer.state_dict()
        for index, (built, group) in enumerate(zip(state["param_groups"], groups, strict=True)):
            # A scheduler adds its own keys. The ignored keys select a kernel for another device.
            added = schedulers[0].optimizer.param_groups[index] if schedulers else {}
            kept = {**added, **group}
            built |= {k: copy.copy(kept[k]) for k in kept.keys() - {"params", *kind.entry.ignored}}
        for index, (param, slots) in enumerate(pair for each in sampled for pair in each):
            fresh = optimizer.state.get(param, {})
            # Earlier releases kept a number where this one has a tensor.
            loaded = {
                key: torch.full_like(fresh[key], value)
                if is_tensor(fresh.get(key)) and not is_tensor(value)
                else _copy(value)
                for key, value in slots.items()
            }
            state["state"] |= {index: loaded} if loaded else {}
        optimizer.load_state_dict(state)
        stepped = [each for each in schedulers if not is_plateau(each)]
        stepped = at_run_step(stepped, self._progress, resolution.saved.loop, [])
        self._schedulers = copies_on(optimizer, stepped, [options.model])
        for positionless in (each for each in self._schedulers if isinstance(each, Positionless)):
            positionless.go_to(
                self._progress.scheduler_steps(self._progress.step)
            )  # Its step may be pending.
        for wrapper in sources.WRAPPERS:
            optimizer = wrapper.surround(optimizer, saved)
        self._optimizer = optimizer

    def step(self, step: int, recipe: Recipe) -> None:
        if step > self._progress.step:
            count = self._progress.scheduler_steps(step) - self._progress.scheduler_steps(step - 1)
            with quietly():
                for scheduler in self._schedulers * count:
                    step_scheduler(scheduler)
        for group in self._optimizer.param_groups:
            if group["params"] and not self._has_rates:
                self._follow(group, self._towers[group["params"][0]], step, recipe)
            for param in group["params"] if self._kind.sparse else ():
                param.grad = param.grad.to_sparse(1)
        self._optimizer.step()

    def _follow(self, settings: dict[str, Any], tower: Group, step: int, recipe: Recipe) -> None:
        """Gives a torch group the values of the recipe's schedules, as the user's loop would."""
        is_cut = tower.plateau or recipe.plateau
        for key, argument in tower.arguments.items():
            is_given = value_at(argument, step) != argument or key == "lr"
            if is_given and key in settings and not (is_cut and key == "lr"):
                settings[key] = value_at(argument, step)


def _jax_steps(run: Run, gradients: Sequence[Mapping[str, jax.Array]]) -> dict[str, Any]:
    scaled = run.recipe is not None and run.recipe.loss_scale is not None
    extra = {"flush": True} if run.recipe is not None and run.recipe.accumulation else {}

    def advance(params: Any, state: Any, gradients: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        for some in gradients:
            scale = jaxoptim.metrics(state)["loss_scale"] if scaled else 1
            some = {name: (scale * grad).astype(grad.dtype) for name, grad in some.items()}
            grads = map_named(lambda name, _, some=some: some.get(name), params)  # type: ignore[misc]
            params, state = jaxoptim.step(run.tx, grads, state, params, **extra)
        # Leaves that are not returned are never computed or copied.
        return {name: leaf for name, leaf in named_leaves(params).items() if name in gradients[0]}

    return jax.device_get(jax.jit(advance)(run.params, run.opt_state, gradients))


def _clip(recipe: Recipe, groups: Mapping[torch.Tensor, Group]) -> None:
    if recipe.max_norm is not None:
        torch.nn.utils.clip_grad_norm_(list(groups), recipe.max_norm, recipe.norm_type)
    if recipe.clip_value is not None:
        torch.nn.utils.clip_grad_value_(list(groups), recipe.clip_value)
    for name, limit in {g.name: g.max_norm for g in groups.values() if g.max_norm}.items():
        torch.nn.utils.clip_grad_norm_([p for p in groups if groups[p].name == name], limit)


def _clip_units(clip: AdaptiveClip, params: Sequence[Any]) -> None:
    for param in params:
        units = len(param) if param.ndim > 1 else 1
        size, norm = (x.detach().reshape(units, -1).norm(dim=1) for x in (param, param.grad))
        limit = clip.factor * size.clamp(min=clip.eps)
        factor = torch.where(norm < limit, 1, limit / norm.clamp(min=1e-6))
        param.grad = (param.grad.reshape(units, -1) * factor[:, None]).view_as(param)


def _error(ours: Any, theirs: Any, start: Any, steps: int, is_rough: bool) -> tuple[float, float]:
    precision = float(jax.numpy.finfo(ours.dtype).eps)
    ours, theirs, start = (np.asarray(x).astype(np.complex128)[None] for x in (ours, theirs, start))
    gap, moved, size = (float(largest(x)[0]) for x in (ours - theirs, theirs - start, start))
    # torch keeps the slots of a half-precision weight in half precision, and some rules round.
    relative = 0.05 if is_rough or precision > 1e-6 else 1e-4
    if not moved:
        return (0.0 if gap <= precision * size else math.inf), relative
    error = gap / moved if math.isfinite(gap) else math.inf
    return error, relative + steps * precision * size / moved
