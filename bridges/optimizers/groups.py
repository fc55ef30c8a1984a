"""Reads the hyper-parameters of a torch optimizer's groups."""

from collections.abc import Mapping
from typing import Any

from bridges.references.pretrained_bert import SCHEDULES
from jaxoptim.core.errors import MigrationError
from jaxoptim.core.registry import Entry

OURS_ALONE = ("mask", "layout", "initial_lr")
"""Arguments of a factory that are no setting of a torch group."""

DECOUPLED_IN_ADAM = (
    "Cerebras' Adam keeps its own decay as l2_regularization_rate, and takes a weight_decay that "
    "is set on its groups for a second, decoupled one. jaxoptim has either, but not both. For the "
    "decoupled one, load the state into Cerebras' AdamW and pass that."
)


def read_arguments(entry: Entry, group: Mapping[str, Any]) -> dict[str, Any]:
    """A group's hyper-parameters as plain numbers, without what schedulers and users put there."""
    if (entry.source, entry.name) == ("cerebras", "Adam"):
        group = {**group, "weight_decay": _l2_rate(group)}
    if (entry.source, entry.name) == ("pretrained_bert", "BertAdam"):
        group = {**group, **_bert_schedule(group)}
    # An AdamW group may turn its decoupling off, which `build` then refuses by name.
    changed = {
        key: group[key]
        for key in entry.fixed
        if group.get(key, entry.fixed[key]) != entry.fixed[key]
    }
    keys = [key for key in entry.spelling if key in group and key not in OURS_ALONE]
    return {key: plain(group[key]) for key in keys} | changed


def plain(value: Any) -> Any:
    """A hyper-parameter without tensors, and with tuples for lists."""
    if isinstance(value, list | tuple):
        return tuple(plain(item) for item in value)
    return value.item() if hasattr(value, "item") else value


def _l2_rate(group: Mapping[str, Any]) -> Any:
    if plain(group["weight_decay"]):
        raise MigrationError(DECOUPLED_IN_ADAM)
    return group.get("l2_regularization_rate", 0.0)


def _bert_schedule(group: Mapping[str, Any]) -> dict[str, Any]:
    """BertAdam's schedule object as arguments. Early releases keep those in the group."""
    schedule = group["schedule"]
    if schedule is None or isinstance(schedule, str):
        # They take "no warm-up" for one of −1, which halves the linear decay.
        warmup, t_total = group.get("warmup", -1), group.get("t_total", -1)
        halved = schedule == "warmup_linear" and warmup == -1 and t_total != -1
        return {"lr": group["lr"] / 2} if halved else {}
    name = {kind.__name__: name for name, kind in SCHEDULES.items()}.get(type(schedule).__name__)
    if name is None:
        raise MigrationError(
            f"BertAdam's schedule is a {type(schedule).__name__}, which jaxoptim does not know. "
            "Put one of the package's own in its groups, or use jaxoptim.bert_adam(schedule=...)."
        )
    cycles = getattr(schedule, "cycles", None)
    # This one keeps its warm-up as a share of a cycle.
    share = cycles if cycles and name == "warmup_cosine_warmup_restarts" else 1
    found = {"schedule": name, "warmup": schedule.warmup / share, "t_total": schedule.t_total}
    return found if cycles is None else found | {"cycles": cycles}
