"""The manual's code runs, and its tables match the code. `make docs` checks its links."""

import os
import re
from pathlib import Path

import jax
import pytest

import jaxoptim
from jaxoptim import dialects
from jaxoptim.core.registry import BUILT_IN_SOURCES, OPTIMIZERS, SCHEDULES
from tests.registries import isolate
from tests.training.buckets import BUCKET, with_bucket
from tools import tables

ROOT = Path(__file__).parent.parent
TUTORIAL = ROOT / "docs/tutorial.md"  # It needs transformers and a bucket.
PAGES = [ROOT / "README.md", *sorted({*ROOT.glob("docs/*.md")} - {TUTORIAL})]


def run_blocks(page):
    namespace = {"__name__": "__main__"}
    for block in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        exec(compile(block, page.name, "exec"), namespace)
    return namespace


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_blocks_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    isolate(monkeypatch)
    run_blocks(page)


def check_the_tutorial(folder):
    jax.config.update("jax_num_cpu_devices", 4)
    os.chdir(folder)
    names = run_blocks(TUTORIAL)
    assert names["FOLDER"].startswith(BUCKET)
    with jaxoptim.Checkpoints(names["FOLDER"]) as checkpoints:
        assert list(checkpoints.steps) == [6, 8]
    slots = jaxoptim.slots_by_name(names["run"].opt_state)
    assert not any(own["exp_avg"].is_fully_replicated for own in slots.values())


@pytest.mark.slow
def test_the_tutorial_runs_against_a_bucket(tmp_path):
    with_bucket(check_the_tutorial, tmp_path)


def test_the_generated_tables_are_up_to_date():
    texts = {page.name: page.read_text(encoding="utf-8") for page in tables.PAGES}
    stale = [name for name, text in texts.items() if tables.with_fresh_tables(text) != text]
    assert not stale, "Run `make tables`."


def test_each_source_has_its_tables_once():
    wanted = {("quirks", source) for source in dialects.SOURCES}
    for kind, registry in ("optimizers", OPTIMIZERS), ("schedules", SCHEDULES):
        wanted |= {(kind, entry.source) for entry in registry if entry.source in BUILT_IN_SOURCES}
    manual = "".join(page.read_text(encoding="utf-8") for page in tables.PAGES)
    assert sorted(found.group(2, 3) for found in tables.MARKED.finditer(manual)) == sorted(wanted)
