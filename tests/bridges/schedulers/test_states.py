"""State dicts as older releases of torch saved them, and with values that none did."""

import copy
import math

import pytest
import torch

from bridges.readers.placeholders import Placeholder
from bridges.schedulers import class_name_of, is_scheduler_state, position_in
from jaxoptim import JaxoptimError
from tests.bridges.schedulers.stepping import (
    EVERY,
    SAVED_WHOLE,
    assert_goes_on,
    rebuild,
    stepped,
    translate,
)


def method(name):
    """What the reader makes of a pickled method."""
    return Placeholder("builtins.getattr", (Placeholder("torch.optim.lr_scheduler.Class"), name))


OLDER = {
    "SWALR, 2.9": ("SWALR", "_anneal_strategy", {"anneal_func": method("_linear_anneal")}),
    "SWALR, protocol 4": (
        "SWALR",
        "_anneal_strategy",
        {"anneal_func": Placeholder("torch.optim.swa_utils.SWALR._linear_anneal")},
    ),
    "OneCycleLR, 2.3": (
        "OneCycleLR",
        "_anneal_func_type",
        {"anneal_func": method("_annealing_linear"), "verbose": False},
    ),
    "OneCycleLR, 1.7": (
        "OneCycleLR",
        "_anneal_func_type _schedule_phases",
        {"anneal_func": method("_annealing_linear"), "step_size_up": 12.5, "step_size_down": 31.5},
    ),
    "CyclicLR, 1.12": (
        "CyclicLR",
        "_scale_fn_custom use_beta1",
        {"scale_fn": method("_triangular2_scale_fn")},
    ),
    "MultiStepLR, 1.1": ("MultiStepLR", "_last_lr _step_count", {"milestones": [2, 17, 17]}),
    "ChainedScheduler, 1.10": ("ChainedScheduler", "_last_lr", {}),
}


@pytest.mark.parametrize(("name", "absent", "present"), OLDER.values(), ids=OLDER)
def test_an_older_layout_continues(name, absent, present):
    scheduler = stepped(EVERY[name])
    state = {k: v for k, v in scheduler.state_dict().items() if k not in absent.split()} | present
    for given in (None, EVERY[name]):
        rebuilt = rebuild(scheduler, given, {"scheduler": copy.deepcopy(state)})
        assert_goes_on(translate(rebuilt, horizon=30), stepped(EVERY[name]))


def test_an_old_cyclic_scheduler_shows_its_own_function():
    state = stepped(EVERY["CyclicLR"]).state_dict() | {"scale_fn": Placeholder("__main__.scale")}
    assert class_name_of(state) is None


@pytest.mark.parametrize("name", EVERY)
def test_the_facts_read_from_a_state_dict(name):
    state = stepped(EVERY[name]).state_dict()
    assert (is_scheduler_state(state), position_in(state)) == (True, 5)
    assert class_name_of(state) == (name if name in SAVED_WHOLE else None)


@pytest.mark.parametrize("state", [{}, {"last_epoch": "3"}, {"last_epoch": math.inf}, {1: 2}])
def test_an_unrelated_dict_gives_no_facts(state):
    assert (is_scheduler_state(state), position_in(state)) == (False, None)


ODD = [..., None, "x", [], [None], [1] * 7, {}, -3, 0, 1e300, math.nan, torch.ones(2), method("f")]


@pytest.mark.parametrize("name", SAVED_WHOLE)
def test_an_odd_value_loads_or_raises_our_own_error(name):
    scheduler, refused = stepped(EVERY[name]), set()
    for key in scheduler.state_dict():
        for value in ODD:
            state = copy.deepcopy(scheduler.state_dict()) | {key: value}
            state = {key: value for key, value in state.items() if value is not ...}
            try:
                translate(rebuild(scheduler, states={"s": state}), horizon=7)
            except JaxoptimError as error:
                refused.add(str(error))
    assert len(refused) >= len(ODD) / 2
    assert not any("damaged" in message for message in refused)
