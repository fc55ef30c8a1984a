"""The trajectories recorded from the original implementations."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.cases import error

RECORDED = json.loads((Path(__file__).parents[1] / "data/optimizer_trajectories.json").read_text())
every_recording = pytest.mark.parametrize(
    "case", RECORDED["cases"], ids=lambda case: f"{case['source']}.{case['name']}.{case['dtype']}"
)
BOUNDS = {"float64": 1e-9, "float32": 1e-4}


def arrays(tree, dtype):
    return {name: np.array(value, dtype) for name, value in tree.items()}


def assert_follows(case, trajectory):
    """Checks the parameters after each step against the recording."""
    start = arrays(RECORDED["init"], case["dtype"])
    wanted = {name: np.array([step[name] for step in case["params"]]) for name in start}
    got = {name: np.array([step[name] for step in trajectory]) for name in start}
    assert error(got, wanted, start) <= BOUNDS[case["dtype"]]


def assert_ends_in(case, state):
    """Checks `{parameter: {key: value}}`, in the source's layout, against the recording."""
    for name, recorded in case["final_state"].items():
        assert state[name].keys() == recorded.keys()
        for key, value in recorded.items():
            assert np.shape(state[name][key]) == np.shape(value), key
            bound = BOUNDS[case["dtype"]] * np.abs(value).max()
            np.testing.assert_allclose(state[name][key], value, rtol=0, atol=bound, err_msg=key)
