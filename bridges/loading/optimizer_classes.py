"""Tells an optimizer's class from its state dict, which does not name it."""

import functools
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from bridges.loading.saved_optimizers import SET_BY_SCHEDULERS, SavedOptimizer
from bridges.optimizers.classes import entry_of
from bridges.optimizers.extensions import settings_of, slots_of
from bridges.optimizers.groups import plain, read_arguments
from bridges.references import reference
from jaxoptim.core.errors import ConfigError, MigrationError, listing, suggestion
from jaxoptim.core.registry import OPTIMIZERS, Entry


class Kind(NamedTuple):
    """An optimizer's class."""

    source: str
    name: str

    def __str__(self) -> str:
        return self.name if self.source == "torch" else f"{self.source}.{self.name}"


_ADAM, _MOMENTS = "betas eps weight_decay", "exp_avg exp_avg_sq"
_POWERS = f"{_MOMENTS} max_exp_avg_sq beta1_power beta2_power"
_RMSPROP = "alpha eps momentum centered", "square_avg momentum_buffer grad_avg"
_LBFGS = "func_evals n_iter d t old_dirs old_stps ro H_diag prev_flat_grad prev_loss al"
# The settings that every release saves, the slots that it may save, and how it keeps `step`: as
# an integer, a scalar tensor, a vector of one element, or not at all.
_LAYOUTS: dict[Kind, tuple[str, str, str]] = {
    Kind("torch", "Adadelta"): ("rho eps", "square_avg acc_delta", "is"),
    Kind("torch", "Adafactor"): ("beta2_decay d", "row_var col_var variance", "is"),
    Kind("torch", "Adagrad"): ("lr_decay", "sum", "is"),
    Kind("torch", "Adam"): (_ADAM, f"{_MOMENTS} max_exp_avg_sq", "is"),
    Kind("torch", "AdamW"): (_ADAM, f"{_MOMENTS} max_exp_avg_sq", "is"),
    Kind("torch", "Adamax"): (_ADAM, "exp_avg exp_inf", "is"),
    Kind("torch", "ASGD"): ("lambd alpha t0", "eta mu ax", "is"),
    Kind("torch", "LBFGS"): ("max_iter history_size", _LBFGS, "n"),
    Kind("torch", "Muon"): ("ns_coefficients ns_steps", "momentum_buffer", "n"),
    Kind("torch", "NAdam"): ("betas momentum_decay", f"{_MOMENTS} mu_product", "is"),
    Kind("torch", "RAdam"): (_ADAM, _MOMENTS, "is"),
    Kind("torch", "RMSprop"): (*_RMSPROP, "is"),
    Kind("torch", "Rprop"): ("etas step_sizes", "prev step_size", "is"),
    Kind("torch", "SGD"): ("momentum dampening", "momentum_buffer", "n"),
    Kind("torch", "SparseAdam"): ("betas eps", _MOMENTS, "i"),
    Kind("cerebras", "Adadelta"): ("rho eps", "square_avg acc_delta", "n"),
    Kind("cerebras", "Adafactor"): ("decay_rate", "exp_avg_sq_row exp_avg_sq_col exp_avg_sq", "is"),
    Kind("cerebras", "Adagrad"): ("lr_decay maximize", "sum", "s"),
    Kind("cerebras", "Adam"): (f"{_ADAM} correct_bias amsgrad", _POWERS, "n"),
    Kind("cerebras", "AdamW"): (f"{_ADAM} correct_bias amsgrad", _POWERS, "n"),
    Kind("cerebras", "Adamax"): (f"{_ADAM} maximize", "exp_avg exp_inf beta1_power", "n"),
    Kind("cerebras", "ASGD"): ("lambd alpha t0 maximize", "eta mu ax", "s"),
    Kind("cerebras", "Lamb"): (f"{_ADAM} adam", _MOMENTS, "n"),
    Kind("cerebras", "Lion"): ("betas weight_decay", "exp_avg", "n"),
    Kind("cerebras", "NAdam"): ("betas momentum_decay", f"{_MOMENTS} mu_product", "s"),
    Kind("cerebras", "RAdam"): (_ADAM, _MOMENTS, "s"),
    Kind("cerebras", "RMSprop"): (*_RMSPROP, "n"),
    Kind("cerebras", "Rprop"): ("etas step_sizes", "prev step_size", "n"),
    Kind("cerebras", "SGD"): ("momentum dampening maximize", "momentum_buffer", "n"),
    Kind("slm_lab", "GlobalAdam"): (f"{_ADAM} amsgrad", _MOMENTS, "v"),
    Kind("slm_lab", "GlobalRMSprop"): ("alpha eps", "square_avg", "v"),
    Kind("slm_lab", "RAdam"): (f"{_ADAM} buffer", _MOMENTS, "iv"),
    Kind("pretrained_bert", "BertAdam"): ("b1 b2 e", "next_m next_v", "i"),
    Kind("emmental", "BertAdam"): (_ADAM, _MOMENTS, "i"),
    Kind("apex", "FusedAdam"): (f"{_ADAM} bias_correction max_grad_norm", _MOMENTS, "i"),
}
# These subclass torch's, and so save whatever settings the torch beneath them has.
_BASES = {"GlobalAdam": Kind("torch", "Adam"), "GlobalRMSprop": Kind("torch", "RMSprop")}
# Once a run has begun, Cerebras' classes of these names compute what torch's do.
_ALIKE = ("Adadelta", "Adagrad", "ASGD", "RMSprop", "Rprop", "SGD")
# What wrappers and the five stacks put into a group, beside the class's own settings.
_BOOKKEEPING = ("params", "step", "step_counter", "adjust_learning_rate", "initial_weight_decay")
_IF_OWN = "If it is your own, first import the module that registers it."


def extensions() -> dict[Kind, Entry]:
    """The classes that users have registered."""
    return {Kind(e.source, e.name): e for e in OPTIMIZERS if e.torch_class is not None}


@functools.cache
def defaults_of(kind: Kind) -> dict[str, Any]:
    """The settings that this release of the class puts in a group."""
    blank: Any = reference(*kind)
    return dict(blank([torch.zeros(1, 1)], lr=1.0).defaults)


def settle_class(
    saved: SavedOptimizer, given: Any, hints: Collection[Kind], notes: list[str]
) -> Kind:
    """The class that the user gave, or else the only one that fits, or the only one hinted at."""
    is_named = given is not None or saved.class_name is not None
    kind = _named(saved, given, notes) if is_named else _inferred(saved, hints, notes)
    if unused := _settings_beyond(saved, _own_settings(kind)):
        notes.append(
            f"The optimizer's groups hold {listing(unused)}, which {kind} does not read. If the "
            "optimizer or the loop that trained it did, this run will leave its curve."
        )
    return kind


def _inferred(saved: SavedOptimizer, hints: Collection[Kind], notes: list[str]) -> Kind:
    fitting = _fitting(saved)
    if len(hinted := [kind for kind in fitting if kind in hints]) == 1:
        notes.append(f"The optimizer is {hinted[0]}, by its keys and by the recipe or arguments.")
        return hinted[0]
    if not fitting:
        raise MigrationError(
            f"{_described(saved)}, as no optimizer that jaxoptim knows does. If it is one that "
            f"`jaxoptim list` shows, name it with optimizer=. {_IF_OWN}"
        )
    if "foreach" not in saved.groups[0] and (foreign := _settings_beyond(saved, _all_settings())):
        raise MigrationError(
            f"The optimizer at {saved.key!r} looks like {' or '.join(map(str, fitting))}, but that "
            f"has no {listing(foreign)}, so it may be a class that jaxoptim lacks. {_IF_OWN} If "
            "your loop added those keys, name the class with optimizer=."
        )
    if len(fitting) > 1 and not _amount_to_the_same(fitting, saved):
        raise MigrationError(
            f"The class of the optimizer at {saved.key!r} is not saved, and is ambiguous: "
            f"{listing(map(str, fitting))} all write this layout, but compute different things. "
            f"Pass the one that trained it, as optimizer={str(fitting[1])!r}."
        )
    first = fitting[0]
    same = f" ({fitting[1]} fits too, and computes the same here)" if len(fitting) > 1 else ""
    notes.append(f"The optimizer was inferred from its keys to be {first}{same}.")
    return first


def _named(saved: SavedOptimizer, given: Any, notes: list[str]) -> Kind:
    if given is None:
        module, _, name = str(saved.class_name).rpartition(".")
        given = type(name, (), {"__module__": module, "step": None})
        if module.startswith("torch.optim") or module.startswith("bridges.references"):
            given = f"{'torch' if module.startswith('torch') else module.split('.')[-1]}.{name}"
    if isinstance(given, str):
        *source, name = re.split(r"[.:/]", given.lower().replace("torch.optim.", "torch."))
        known = [*_LAYOUTS, *extensions()]
        kinds = [k for k in known if k.name.lower() == name and source in ([], [k.source])]
        if not kinds:
            near = suggestion(given, map(str, known))
            raise MigrationError(f"optimizer= is {given!r}, which jaxoptim does not know. {near}")
    else:
        if isinstance(given, type):
            given = object.__new__(given)
            given.defaults = saved.groups[0]
        entry = entry_of(given)
        kinds = [Kind(entry.source, entry.name)]
    fitting = [kind for kind in kinds if _has_layout(kind, saved)]
    if not fitting:
        raise MigrationError(f"{_described(saved)}, which is not what {kinds[0]} saves.")
    closest = [kind for kind in fitting if _has_only_own(kind, saved)] or fitting
    if len(closest) > 1 and closest[-1] not in _LAYOUTS:
        choices = listing(".".join(kind) for kind in closest)
        raise MigrationError(f"optimizer={given!r} is ambiguous. Pass one of {choices}.")
    kind = closest[0]
    if kind.name == "Adam" and saved.groups[0].get("decoupled_weight_decay"):
        notes.append("The optimizer is Adam with decoupled_weight_decay, which is AdamW.")
    elif kind.source == "torch" and "foreach" in saved.groups[0]:  # Since then, they all differ.
        exact = _fitting(saved)
        if exact and kind not in exact:
            raise MigrationError(
                f"{_described(saved)}, as {exact[0]} saves them, not {kind}. Leave optimizer= out."
            )
    return kind


def _fitting(saved: SavedOptimizer) -> list[Kind]:
    known = [*_LAYOUTS, *extensions()]
    return [kind for kind in known if _has_layout(kind, saved) and _has_only_own(kind, saved)]


def _has_rules_layout(entry: Entry, saved: SavedOptimizer) -> bool:
    """Whether it has the settings of a user's factory, and the slots of the rule behind that."""
    required = {key for key in settings_of(entry) if key in entry.spelling}
    for group, states in zip(saved.groups, saved.states, strict=True):
        if not required <= set(group):
            return False
        arguments = {k: v for k, v in read_arguments(entry, group).items() if k in required}
        try:
            slots = slots_of(entry, arguments)
        except ConfigError:
            return False
        kept = [{k for k, v in state.items() if v is not None} - {"step"} for state in states]
        if not all(each <= slots for each in kept):
            return False
    return True


def _has_layout(kind: Kind, saved: SavedOptimizer) -> bool:
    if kind not in _LAYOUTS:
        return _has_rules_layout(extensions()[kind], saved)
    settings, slots, counts = _LAYOUTS[kind]
    allowed = {"step", "RMS", *slots.split()}
    return all({"lr", *settings.split()} <= set(group) for group in saved.groups) and all(
        set(state) <= allowed and _count_form(state) in counts
        for state in saved.all_states
        if state
    )


def _has_only_own(kind: Kind, saved: SavedOptimizer) -> bool:
    """Whether the groups lack the settings of other classes, and have values that this one has."""
    group, states = saved.groups[0], saved.all_states
    if (set(group) & _all_settings()) - _own_settings(kind):
        return False
    if kind not in _LAYOUTS:
        return True
    match kind:
        case ("torch", "Adam" | "AdamW") if "amsgrad" not in group:  # It came with torch 0.4.
            return kind.name == "Adam" and not set(group) & {"foreach", "maximize"}
        case ("torch", "Adam" | "AdamW") if "decoupled_weight_decay" in group:
            decoupled = all(each["decoupled_weight_decay"] for each in saved.groups)
            return decoupled == (kind.name == "AdamW")
        case ("torch", "NAdam") if "foreach" not in group:
            return all(_count_form(state) == "i" for state in states if state)
        case ("cerebras", "Adam"):
            return not _is_set(saved, "weight_decay") and group["correct_bias"]
        case ("cerebras", "AdamW"):
            return not _is_set(saved, "l2_regularization_rate")
    return kind.source != "slm_lab" or any(states)


def _amount_to_the_same(kinds: list[Kind], saved: SavedOptimizer) -> bool:
    if any(kind not in _LAYOUTS for kind in kinds):
        return False
    if {kind.name for kind in kinds} == {"Adam", "AdamW"} and len(kinds) == 2:
        return not _is_set(saved, "weight_decay")
    return all(kind.name == kinds[0].name and kind.name in _ALIKE for kind in kinds)


def _all_settings() -> set[str]:
    built_in = {key for kind in _LAYOUTS for key in defaults_of(kind)}
    return built_in.union(*map(settings_of, extensions().values()))


def _own_settings(kind: Kind) -> set[str]:
    if (entry := extensions().get(kind)) is not None:
        return settings_of(entry) | entry.ignored
    older = {"warmup", "t_total", "l2_regularization_rate"}
    return {*defaults_of(kind), *defaults_of(_BASES.get(kind.name, kind)), *older}


def _settings_beyond(saved: SavedOptimizer, known: set[str]) -> list[str]:
    """The other keys that hold switches or numbers, as the settings of another class would."""

    def is_setting(value: Any) -> bool:
        parts = value if isinstance(value, list | tuple) else [value]
        return bool(parts) and all(isinstance(part, int | float) for part in parts)

    keys = {str(key) for group in saved.groups for key in group if is_setting(group[key])}
    return sorted(keys - known - {*SET_BY_SCHEDULERS, *_BOOKKEEPING})


def _is_set(saved: SavedOptimizer, key: str) -> bool:
    return any(plain(group.get(key)) for group in saved.groups)


def _count_form(state: dict[str, Any]) -> str:
    if "step" not in state:
        return "n"
    return "i" if not torch.is_tensor(state["step"]) else "v" if state["step"].ndim else "s"


def _described(saved: SavedOptimizer) -> str:
    slots = sorted({str(slot) for state in saved.all_states for slot in state})
    settings = sorted(map(str, saved.groups[0]))
    return f"The optimizer at {saved.key!r} has the settings {settings} and the slots {slots}"
