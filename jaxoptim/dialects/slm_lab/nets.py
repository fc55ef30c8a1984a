"""One network's optimizer, scheduler and clipping."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

import pydantic

from jaxoptim.core.errors import suggestion
from jaxoptim.core.registry import OPTIMIZERS, SCHEDULES, Entry
from jaxoptim.dialects.keywords import (
    cycled_momentum,
    read_keywords,
    refuse_set_elsewhere,
    with_momentum,
)
from jaxoptim.dialects.messages import KeyPath, error_at, located
from jaxoptim.dialects.schema import Flag, Positive, one_of, parse, unquoted
from jaxoptim.dialects.sections import SharedSection
from jaxoptim.dialects.slm_lab import quirks as quirk
from jaxoptim.dialects.slm_lab.clock import Clock
from jaxoptim.recipe.group import Group
from jaxoptim.schedules import by_name
from jaxoptim.schedules.base import Schedule
from jaxoptim.schedules.slm_lab import LinearToMin
from jaxoptim.transforms.lookahead import Lookahead
from jaxoptim.transforms.plateau import Plateau

_Spec = dict[str, Any] | None
_OWN = ("GlobalAdam", "GlobalRMSprop", "Lookahead")
_PLATEAU = "ReduceLROnPlateau"
_OPTIONAL = ("lr_scheduler_spec", "clip_grad_val")


class NetSpec(SharedSection):
    """The keys of a net spec that affect optimization."""

    shared: Flag | None = None
    use_same_optim: Flag = False
    optim_spec: _Spec = None
    lr_scheduler_spec: _Spec = None
    clip_grad_val: Positive | None = None
    actor_optim_spec: _Spec = None
    actor_lr_scheduler_spec: _Spec = None
    actor_clip_grad_val: Positive | None = None
    critic_optim_spec: _Spec = None
    critic_lr_scheduler_spec: _Spec = None
    critic_clip_grad_val: Positive | None = None

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _keep_null_overrides(cls, data: Any, check: Any) -> Any:
        """A null for the actor or the critic switches off what the plain key sets."""
        spec = check(data)
        for key in data if isinstance(data, Mapping) else ():
            role, _, plain = str(key).lower().partition("_")
            if role in ("actor", "critic") and plain in _OPTIONAL and getattr(spec, plain):
                spec.model_fields_set.add(f"{role}_{plain}")
        return spec

    def key_for(self, role: str, key: str) -> str:
        """The key that holds this setting for the actor or the critic."""
        return f"{role}_{key}" if f"{role}_{key}" in self.model_fields_set else key

    def sets_for(self, role: str) -> bool:
        return any(
            key.startswith(f"{role}_")
            for key in self.model_fields_set & NetSpec.model_fields.keys()
        )


class Net(NamedTuple):
    """A network's group, still without its name and parameters, and the quirks that affect it."""

    group: Group
    quirks: list[str]


def read_net(
    spec: NetSpec, role: str, at: KeyPath, version: int, clock: Callable[[], Clock]
) -> Net:
    """Reads the actor's or the critic's settings. `clock` is called only for a schedule."""
    key = spec.key_for(role, "optim_spec")
    entry, arguments, lookahead = read_optimizer(getattr(spec, key), version, (*at, key))
    quirks = [quirk.OWN_RADAM] if (entry.source, entry.name) == ("slm_lab", "RAdam") else []
    if lookahead is not None and entry.name.endswith("RMSprop") and "alpha" not in arguments:
        quirks.append(quirk.HIDDEN_ALPHA)

    key, plateau = spec.key_for(role, "lr_scheduler_spec"), None
    if scheduler := getattr(spec, key):
        name = _scheduler_name(scheduler, (*at, key))
        if name == _PLATEAU:
            plateau = _plateau(scheduler, (*at, key))
        else:
            lr = arguments.get("lr", entry.default("lr"))
            arguments["lr"], momentum = read_scheduler(scheduler, lr, clock, (*at, key))
            if momentum is not None:
                arguments = with_momentum(entry, arguments, momentum, (*at, key))
            quirks.append(quirk.IN_FRAMES if version == 4 else quirk.IN_ITERATIONS)
            quirks += [quirk.STOPS_AT_ZERO] if (name, version) == ("LinearToZero", 4) else []
            quirks += [quirk.TO_MIN] if name == "LinearToMin" else []
    max_norm = getattr(spec, spec.key_for(role, "clip_grad_val"))
    group = Group(
        role,
        entry.name,
        arguments,
        None,
        entry.source,
        plateau,
        max_norm=max_norm,
        lookahead=lookahead,
    )
    return Net(group, quirks)


def read_optimizer(
    spec: Mapping[str, Any] | None, version: int, at: KeyPath
) -> tuple[Entry, dict[str, Any], Lookahead | None]:
    """An `optim_spec` as an optimizer, its arguments, and the Lookahead around it, if any."""
    arguments = dict({"name": "Adam"} if spec is None else spec)
    for key in arguments:
        if "__" in key:
            raise error_at((*at, key), "is a search space. Give one trial's value instead")
    name, lookahead = _optimizer_name(arguments, "name", at), None
    if name == "Lookahead":
        own = {key: unquoted(arguments.pop(key)) for key in ("alpha", "k") if key in arguments}
        with located(*at):
            lookahead = Lookahead(**own)
        inner = arguments.pop("optimizer", None) or "RAdam"
        if "inner_alpha" in arguments:
            arguments["alpha"] = arguments.pop("inner_alpha")
        arguments |= inner if isinstance(inner, Mapping) else {"name": inner}
        name = _optimizer_name(arguments, "name", (*at, "optimizer"), nested=True)
    is_own = name in _OWN or (name == "RAdam" and version == 4)
    entry = OPTIMIZERS.find(name, "slm_lab" if is_own else "torch")
    return entry, read_keywords(entry, arguments, at), lookahead


def read_scheduler(
    spec: Mapping[str, Any], lr: float, clock: Callable[[], Clock], at: KeyPath
) -> tuple[Schedule, Schedule | None]:
    """The schedule of the learning rate by update, and that of the momentum if it is cycled."""
    name, timing = _scheduler_name(spec, at), clock()
    source = "slm_lab" if name.startswith("LinearTo") else "torch"
    refuse_set_elsewhere(spec, {"lr": "optim_spec", "source": "the scheduler's name"}, at)
    with located(*at):
        schedule = by_name.schedule(name, source, lr=lr, **_scheduler_arguments(spec))
    if isinstance(schedule, LinearToMin):
        iterations = max(schedule.frame / timing.frames_for(at), 1)
        return timing.by_update(dataclasses.replace(schedule, frame=iterations), at, False), None
    momentum = cycled_momentum(schedule)
    return timing.by_update(schedule, at, True), momentum and timing.by_update(momentum, at, True)


def optimizer_names() -> list[str]:
    """The valid values of `name` in an `optim_spec`."""
    return [*(entry.name for entry in OPTIMIZERS if entry.source == "torch"), *_OWN]


def _optimizer_name(arguments: dict[str, Any], key: str, at: KeyPath, nested: bool = False) -> str:
    if key not in arguments:
        raise error_at((*at, key), "is missing. Add it")
    names = [name for name in optimizer_names() if not (nested and name == "Lookahead")]
    return parse(Annotated[str, one_of(*names)], arguments.pop(key), at if nested else (*at, key))


def _scheduler_name(spec: Mapping[str, Any], at: KeyPath) -> str:
    if "name" not in spec:
        raise error_at((*at, "name"), "is missing. Add it")
    names = [entry.name for entry in SCHEDULES if entry.source in ("torch", "slm_lab")]
    return parse(Annotated[str, one_of(*names, _PLATEAU)], spec["name"], (*at, "name"))


def _scheduler_arguments(spec: Mapping[str, Any]) -> dict[str, Any]:
    return {
        k: v for k, v in unquoted(spec).items() if k not in ("name", "verbose") and v is not None
    }


def _plateau(spec: Mapping[str, Any], at: KeyPath) -> Plateau:
    arguments = _scheduler_arguments(spec)
    known = [field.name for field in dataclasses.fields(Plateau)]
    for key in arguments.keys() - known:
        raise error_at((*at, key), f"is an unknown key. {suggestion(key, known)}")
    with located(*at):
        return Plateau(**arguments)
