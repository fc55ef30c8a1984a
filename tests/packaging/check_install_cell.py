"""Runs the notebooks' own install cell, and checks that it changes no installed version.

`run_versions` starts it in a new environment. With `--broken-flax` that has a Flax which cannot be
imported under its JAX, and the cell must replace that one package.
"""

import contextlib
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def versions():
    return {each.name.lower(): each.version for each in importlib.metadata.distributions()}


def import_errors(module):
    return subprocess.run([sys.executable, "-c", f"import {module}"], capture_output=True).stderr


def main(broken_flax):
    assert importlib.util.find_spec("jaxoptim") is None
    assert (b"Error" in import_errors("flax.nnx")) == broken_flax
    notebook = json.loads((ROOT / "notebooks/2_migrating_from_torch.ipynb").read_bytes())
    cell = next(cell for cell in notebook["cells"] if cell["cell_type"] == "code")
    before = versions()
    os.environ["JAXOPTIM_SOURCE"] = str(ROOT)
    exec("".join(cell["source"]), {})

    after = versions()
    moved = {name for name in before if after.get(name) != before[name]}
    assert moved == ({"flax"} if broken_flax else set()), moved
    assert b"Error" not in (errors := import_errors("jaxoptim")), errors


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main("--broken-flax" in sys.argv)
