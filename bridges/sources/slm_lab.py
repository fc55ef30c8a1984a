"""SLM-Lab's optimizers, and its `Lookahead`."""

import dataclasses
from typing import Any

import torch

from bridges.description.notes import Level, Note, Question
from bridges.description.runs import SavedOptimizer
from bridges.description.tensors import plain
from bridges.references import slm_lab
from bridges.sources.referenced import Referenced
from bridges.sources.slot_forms import Count
from bridges.sources.source import Source, Unwrapped, Wrapper, steps_as
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.recipe.group import Group
from jaxoptim.recipe.recipe import Recipe
from jaxoptim.transforms.lookahead import Lookahead

_COUNTER = "step_counter"
# Two of its classes inherit from torch's, so they also save the settings of the installed torch.
_INHERITED = ("foreach", "maximize", "differentiable", "capturable")


class _SlmLab(Referenced):
    def could_have_saved(self, saved: SavedOptimizer) -> bool:
        return any(saved.all_states)  # It makes its state at construction.


class _Lookahead(Wrapper):
    """It shares its groups and state with the inner optimizer, and saves only those."""

    def matches(self, optimizer: Any) -> bool:
        kept = getattr(optimizer, "defaults", {})
        return steps_as(optimizer, "Lookahead") and {"alpha", "k", "slow_weights"} <= set(kept)

    def unwrap(self, wrapper: Any, parts: Unwrapped) -> Unwrapped:
        # The original loads a state dict only into the wrapper, and keeps its old slow weights.
        just_loaded = wrapper.state is not parts.state and not any(
            parts.kind.count(group, parts.state.get(param, {}))
            for group in parts.groups
            for param in group["params"]
        )
        if just_loaded:
            parts = dataclasses.replace(parts, groups=wrapper.param_groups, state=wrapper.state)
        slow = {
            param: param.detach().clone() if just_loaded else weight
            for group, weights in zip(parts.groups, wrapper.defaults["slow_weights"], strict=True)
            for param, weight in zip(group["params"], weights, strict=True)
        }
        settings = Lookahead(wrapper.defaults["alpha"], wrapper.defaults["k"])
        calls = wrapper.param_groups[0][_COUNTER]
        return dataclasses.replace(parts, lookahead=settings, slow=slow, calls=calls)

    def rewrap(self, wrapper: Any, parts: Unwrapped) -> None:
        inner, slow = wrapper.optimizer, wrapper.defaults["slow_weights"]
        inner.state = wrapper.state = parts.state
        wrapper.param_groups = inner.param_groups
        for group, source, weights in zip(inner.param_groups, parts.groups, slow, strict=True):
            group.update(source, **{_COUNTER: parts.calls})
            weights[:] = [parts.slow[param] for param in group["params"]]

    def complete(
        self,
        saved: SavedOptimizer,
        given: Unwrapped | None,
        recipe: Recipe | None,
        notes: list[Note],
    ) -> SavedOptimizer:
        if _COUNTER not in saved.groups[0]:
            return saved
        groups = map(self.inner_group, recipe.groups if recipe else ())
        known = {given.lookahead} if given and given.lookahead else {g.lookahead for g in groups}
        if len(settings := [each for each in known if each is not None]) != 1:
            raise Question(
                f"The optimizer at {saved.key!r} is SLM-Lab's Lookahead, which saves neither alpha "
                "nor k.",
                "Pass {recipe}, from the spec file, or the live Lookahead as {optimizer}.",
            )
        calls = int(plain(saved.groups[0][_COUNTER]))
        lost = "Lookahead does not save its slow weights, so they start from the parameters."
        if since := calls % settings[0].k:
            notes.append(Note(f"{lost} The true ones are {since} steps older.", "", Level.WARNING))
        else:
            notes.append(Note(f"{lost} At this step that is exact."))
        return dataclasses.replace(saved, lookahead=settings[0], calls=calls)

    def surround(self, optimizer: torch.optim.Optimizer, saved: SavedOptimizer) -> Any:
        if saved.lookahead is None or saved.lookahead.starts_at_sync:
            return optimizer
        wrapper = slm_lab.Lookahead([torch.zeros(())])
        wrapper.surround(optimizer, saved.lookahead.alpha, saved.lookahead.k)
        return wrapper

    def inner_group(self, group: Group) -> Group:
        if group.optimizer is None or OPTIMIZERS.find(group.optimizer, group.source) is not _ENTRY:
            return group
        arguments = dict(group.arguments)
        alpha, k, name = (
            arguments.pop(key, _ENTRY.default(key)) for key in ("alpha", "k", "optimizer")
        )
        if "inner_alpha" in arguments:
            arguments["alpha"] = arguments.pop("inner_alpha")
        is_own = any(kind.entry.name.lower() == name.lower() for kind in SOURCE.optimizers)
        changes: Any = {
            "source": "slm_lab" if is_own else "torch",
            "lookahead": Lookahead(alpha, k),
        }
        return dataclasses.replace(group, optimizer=name, arguments=arguments, **changes)


def _record(name: str, *fields: Any, **more: Any) -> _SlmLab:
    return _SlmLab(OPTIMIZERS.find(name, "slm_lab"), *fields, packages=["slm_lab"], **more)


_ENTRY = OPTIMIZERS.find("Lookahead", "slm_lab")
_MOMENTS = {"exp_avg", "exp_avg_sq"}
_OPTIMIZERS = [
    _record(
        "GlobalAdam",
        _MOMENTS,
        Count.VECTOR,
        marks={"betas", "eps"},
        stores=["amsgrad"],
        optional=[*_INHERITED, "fused", "decoupled_weight_decay"],
    ),
    _record(
        "GlobalRMSprop",
        {"square_avg"},
        Count.VECTOR,
        marks={"alpha", "eps"},
        optional=[*_INHERITED, "momentum", "centered"],
    ),
    # The original computes its scalars in float32.
    _record("RAdam", _MOMENTS, Count.NUMBER | Count.VECTOR, stores=["buffer"], original_bound=1e-4),
]
SOURCE = Source("slm_lab", _OPTIMIZERS, [_Lookahead()], bookkeeping=[_COUNTER])
