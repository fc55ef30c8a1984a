"""A pytest plugin for where torch is not installed: a test is skipped when it first uses torch.

In a test module, an import that fails for lack of a package in `OPTIONAL` gives an `Absent`.
Nothing else is fooled: jaxoptim, bridges and the libraries find the package missing, as it is.
"""

import builtins
import collections
import os

import pytest

OPTIONAL = {"torch", "safetensors", "matplotlib", "sklearn", "transformers"}
# A whole run fails if one of these has come to need torch for every test.
MUST_RUN = [
    "tests/optimizers/test_recordings.py::test_the_rule",
    "tests/optimizers/test_contract.py",
    "tests/schedules/",
    "tests/transforms/",
    "tests/dialects/",
    "tests/devices/test_sharding.py",
    "tests/training/test_loop.py",
    "tests/training/test_checkpoint.py",
    "tests/training/test_format_1.py",
]
NEVER_THINNED = ("tests/optimizers/test_recordings.py", "tests/schedules/", "tests/test_docs.py")


def lacking(error):
    """The optional package that `error` misses, if any."""
    package = str(error.name).partition(".")[0]
    return package if package in OPTIONAL else None


def skip(package):
    pytest.skip(f"needs {package}", allow_module_level=True)


class Absent:
    """Something from a missing package. A module may name and subclass it; any use skips."""

    def __init__(self, package):
        self._package = package

    def _skip(self, *args, **kwargs):
        skip(self._package)

    __call__ = __iter__ = __getitem__ = __instancecheck__ = _skip

    def __getattr__(self, name):
        if "PYTEST_CURRENT_TEST" in os.environ:
            self._skip()
        if name.startswith("__") or name in ("pytestmark", "_pytestfixturefunction"):
            raise AttributeError(name)
        return self

    def __mro_entries__(self, bases):
        return (type("Absent", (), {"__new__": self._skip}),)


def pytest_addoption(parser):
    parser.addoption("--most-cases", type=int, help="Run this many of each test's cases.")


def pytest_configure(config):
    plain_import = builtins.__import__

    def lenient_import(name, globals=None, locals=None, fromlist=(), level=0):
        try:
            return plain_import(name, globals, locals, fromlist, level)
        except ModuleNotFoundError as error:
            if lacking(error) and (globals or {}).get("__name__", "").startswith("tests."):
                return Absent(lacking(error))
            raise

    builtins.__import__ = lenient_import
    config.add_cleanup(lambda: setattr(builtins, "__import__", plain_import))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Keeps `--most-cases` of each parametrized test, evenly spread."""
    if not (most := config.getoption("most_cases")):
        return
    cases = collections.defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    kept = {each[i * len(each) // most] for each in cases.values() for i in range(most)}
    kept |= {item for item in items if item.nodeid.startswith(NEVER_THINNED)}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Also skips a test that reaches the package through `bridges` or a page of the manual."""
    try:
        with pytest.MonkeyPatch.context() as patch:
            # The command line would turn this error into an exit status.
            patch.setattr("bridges.extras.MissingExtraError.__init__", lambda *_, name: skip(name))
            return (yield)
    except ModuleNotFoundError as error:
        if lacking(error):
            skip(lacking(error))
        raise


def pytest_sessionfinish(session, exitstatus):
    config = session.config
    is_whole = config.args_source == config.ArgsSource.TESTPATHS and not config.option.keyword
    if exitstatus or not is_whole or config.option.collectonly or hasattr(config, "workerinput"):
        return
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    passed = [report.nodeid for report in reporter.stats.get("passed", ())]
    if idle := [part for part in MUST_RUN if not any(name.startswith(part) for name in passed)]:
        pytest.exit(f"No test ran without torch in {', '.join(idle)}.", returncode=1)
