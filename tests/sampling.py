"""A pytest plugin that samples the suite, for the runs on other versions of the dependencies."""

import collections
import hashlib

import pytest


def pytest_addoption(parser):
    parser.addoption("--sample", metavar="SEED", help="Run one case of a third of the tests.")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Picks by a hash of the case's name, so that a new case seldom changes the choice."""
    if (seed := config.getoption("sample")) is None:
        return
    cases = collections.defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)

    def rank(name):
        return int(hashlib.sha256(f"{seed}{name}".encode()).hexdigest(), 16)

    chosen = (each for name, each in cases.items() if rank(name) % 3 == 0)
    kept = {min(each, key=lambda item: rank(item.nodeid)) for each in chosen}
    kept |= {item for item in items if item.get_closest_marker("every_version")}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]
