"""A program written against the last release still runs: its calls and flags keep their meaning.

`python tests/test_released_interface.py` prints the snapshot of the code that it imports.
"""

import importlib
import inspect
import json
from pathlib import Path

import pytest
import typer

from bridges.cli import app

SNAPSHOT = Path(__file__).parent / "data" / "released_interface.json"
STACKS = "cerebras", "consistency", "emmental", "recap", "slm_lab"
MODULES = (
    *("jaxoptim", "jaxoptim.schedules", "jaxoptim.extend", "bridges", "bridges.references"),
    *(f"jaxoptim.dialects.{stack}" for stack in STACKS),
)


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").partition(".")[0] in ("jaxoptim", "bridges")


def parameters(function):
    """Each parameter's name, kind and default, in order."""
    return [
        f"{p.name} {p.kind.name} {'-' if p.default is p.empty else repr(p.default)}"
        for p in inspect.signature(function).parameters.values()
    ]


def signatures(path):
    module, found = importlib.import_module(path), {}
    for name in module.__all__:
        thing = getattr(module, name)
        is_error = inspect.isclass(thing) and issubclass(thing, Exception)
        if not callable(thing) or not is_ours(thing) or is_error:
            continue
        found[name] = parameters(thing)
        for attribute in dir(thing) if inspect.isclass(thing) else ():
            member = getattr(thing, attribute, None)
            if not attribute.startswith("_") and inspect.isroutine(member) and is_ours(member):
                found[f"{name}.{attribute}"] = parameters(member)
    return found


def flags():
    return {
        name: [f"{flag} {p.default!r}" for p in each.params for flag in p.opts + p.secondary_opts]
        for name, each in typer.main.get_command(app).commands.items()
    }


def released():
    return json.loads(SNAPSHOT.read_bytes())


@pytest.mark.parametrize("path", MODULES)
def test_each_released_call_keeps_its_meaning(path):
    today = signatures(path)
    for name, then in released()[path].items():
        now = today[name]
        positional = [each.split()[0] for each in then if " POSITIONAL" in each]
        assert [each.split()[0] for each in now[: len(positional)]] == positional, name
        # A required parameter may gain a default, and a new one must have one.
        kept = {" ".join(each.split()[:2]) + " -" for each in now} | set(now)
        assert [each for each in then if each not in kept] == [], name
        required = [each for each in now if each.endswith(" -") and " VAR_" not in each]
        assert [each for each in required if each not in then] == [], name


def test_each_released_flag_keeps_its_default():
    today = flags()
    for command, then in released()["flags"].items():
        assert [flag for flag in then if flag not in today[command]] == [], command


if __name__ == "__main__":
    print(json.dumps({path: signatures(path) for path in MODULES} | {"flags": flags()}, indent=1))
