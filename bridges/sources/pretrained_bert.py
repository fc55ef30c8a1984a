"""pytorch-pretrained-bert's `BertAdam`, whose groups hold their schedule."""

from typing import Any

from bridges.description.runs import Settings
from bridges.readers.placeholders import Placeholder, fields
from bridges.readers.saved_values import check_values
from bridges.references.pretrained_bert import SCHEDULES
from bridges.sources.referenced import Referenced
from bridges.sources.slot_forms import Count
from bridges.sources.source import Source
from jaxoptim.core.errors import MigrationError
from jaxoptim.core.registry import OPTIMIZERS

_NAMES = {kind.__name__: name for name, kind in SCHEDULES.items()}
_NUMBERS = dict.fromkeys(("lr", "warmup", "t_total", "cycles"), float)


class _BertAdam(Referenced):
    def as_current(self, group: Settings) -> Settings:
        arguments = self.read_arguments(group)
        taken = {key: arguments[key] for key in ("warmup", "t_total", "cycles") if key in arguments}
        schedule = SCHEDULES[arguments["schedule"] or "none"](**taken)
        return {**group, "lr": arguments["lr"], "schedule": schedule}

    def read_arguments(self, group: Settings) -> dict[str, Any]:
        schedule = group["schedule"]
        if schedule is None or isinstance(schedule, str):
            return super().read_arguments(_early(group))
        is_saved = isinstance(schedule, Placeholder)
        kind = schedule.class_name if is_saved else type(schedule).__name__
        if kind not in _NAMES:
            raise MigrationError(
                f"BertAdam's schedule is a {kind}, which jaxoptim does not know. Put one of the "
                "package's own schedules in its groups, or use jaxoptim.bert_adam(schedule=...)."
            )
        own = fields(schedule) if is_saved else vars(schedule)
        check_values(own, _NUMBERS, "BertAdam's schedule", required=("warmup", "t_total"))
        found: dict[str, Any] = {key: own[key] for key in _NUMBERS if key in own} | {
            "schedule": _NAMES[kind]
        }
        if found["schedule"] == "warmup_cosine_warmup_restarts" and found.get("cycles"):
            found["warmup"] /= found["cycles"]  # It stores its warm-up as a fraction of a cycle.
        return super().read_arguments({**group, **found})


def _early(group: Settings) -> Settings:
    """Early releases treat "no warm-up" as a warm-up of −1, which halves the linear decay."""
    check_values(group, _NUMBERS, "BertAdam")
    decays = group["schedule"] == "warmup_linear" and group.get("t_total", -1) != -1
    return {**group, "lr": group["lr"] / 2} if decays and group.get("warmup", -1) == -1 else group


_RECORD = _BertAdam(
    OPTIMIZERS.find("BertAdam", "pretrained_bert"),
    {"next_m", "next_v"},
    Count.NUMBER,
    packages=["pytorch_pretrained_bert"],
    marks={"b1", "b2", "e", "schedule", "max_grad_norm"},
    optional=["warmup", "t_total", "cycles", "weight_decay", "max_grad_norm"],
    slot_names={"exp_avg": "next_m", "exp_avg_sq": "next_v"},
)
SOURCE = Source("pretrained_bert", [_RECORD])
