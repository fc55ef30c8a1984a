"""The manual's code runs, and its tables match the code. `make docs` checks its links."""

import re
from pathlib import Path

import pytest

from jaxoptim import dialects
from jaxoptim.core.registry import BUILT_IN_SOURCES, OPTIMIZERS, SCHEDULES
from tests.registries import isolate
from tools import tables

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_blocks_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    isolate(monkeypatch)
    namespace = {"__name__": "__main__"}
    for block in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        exec(compile(block, page.name, "exec"), namespace)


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
