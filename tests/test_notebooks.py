"""The notebooks are set up for Colab, and they run. Each asserts its own claims."""

import json
import re
from pathlib import Path

import pytest

from tests.examples.tiny_llama import save_tiny_llama

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
every_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


@every_notebook
def test_asks_for_a_tpu_and_holds_no_outputs(path):
    assert json.loads(path.read_text(encoding="utf-8"))["metadata"]["accelerator"] == "TPU"
    assert not any(cell["outputs"] or cell["execution_count"] for cell in code_cells(path))


def test_install_cells_differ_only_in_what_they_need():
    cells = ("".join(code_cells(path)[0]["source"]) for path in NOTEBOOKS)
    assert len({re.sub(r"NEEDS = .*", "", cell) for cell in cells}) == 1


def test_the_manual_lists_every_notebook():
    listed = re.findall(r"\(\.\./notebooks/(.+?)\)", (ROOT / "docs/notebooks.md").read_text())
    assert listed == [path.name for path in NOTEBOOKS]


@pytest.mark.slow
@every_notebook
def test_runs_on_eight_devices(path, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "8")
    monkeypatch.setenv("JAXOPTIM_SOURCE", str(ROOT))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # Idle threads of torch would spin.
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    if "JAXOPTIM_MODEL" in path.read_text(encoding="utf-8"):  # The real one takes minutes.
        monkeypatch.setenv("JAXOPTIM_MODEL", save_tiny_llama(tmp_path / "model"))
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    nbclient.execute(notebook, cwd=str(tmp_path), startup_timeout=300)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    assert "CpuDevice(id=7)" in printed
    assert "Installed jaxoptim" not in printed
    assert not re.findall(r"\w+Warning.*", printed)  # A run's notes may begin with "Warning".
    assert any("image/png" in output.get("data", {}) for output in outputs)
