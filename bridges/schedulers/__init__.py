"""The only code that builds or steps torch's schedulers. It needs no real optimizer."""

from bridges.schedulers.family import NoClosedFormError, SchedulerFamily
from bridges.schedulers.from_state_dict import rebuild_schedulers
from bridges.schedulers.greedy import restore_idle_groups
from bridges.schedulers.hand_set import hand_set_rates
from bridges.schedulers.members import members, position_of
from bridges.schedulers.plateau import (
    is_plateau,
    plateau_memory,
    read_plateau,
    remembering,
    restore_plateau,
)
from bridges.schedulers.positionless import Positionless, Rebuilt
from bridges.schedulers.rates import same_rates
from bridges.schedulers.replay import ReplayError, copies_on, dummy_for, replay
from bridges.schedulers.saved_rates import assign_to_optimizers
from bridges.schedulers.seek import rebase, seek
from bridges.schedulers.states import (
    class_name_of,
    is_scheduler_state,
    needs_function,
    position_in,
    scheduler_state,
)
from bridges.schedulers.to_schedules import scheduled_arguments

__all__ = [
    "NoClosedFormError",
    "Positionless",
    "Rebuilt",
    "ReplayError",
    "SchedulerFamily",
    "assign_to_optimizers",
    "class_name_of",
    "copies_on",
    "dummy_for",
    "hand_set_rates",
    "is_plateau",
    "is_scheduler_state",
    "members",
    "needs_function",
    "plateau_memory",
    "position_in",
    "position_of",
    "read_plateau",
    "rebase",
    "rebuild_schedulers",
    "remembering",
    "replay",
    "restore_idle_groups",
    "restore_plateau",
    "same_rates",
    "scheduled_arguments",
    "scheduler_state",
    "seek",
]
