"""A Llama leaves the Trainer, and continues in stacked Flax layers and through `as_jax`.

It is a tiny one, unless JAXOPTIM_MODEL names another. SmolLM2 takes minutes and 10 GB of memory.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.examples.tiny_llama import save_tiny_llama

FAST_COMPILES = "--xla_cpu_use_fusion_emitters=false"


@pytest.mark.slow
def test_both_ways_stay_on_the_trainers_curve(tmp_path):
    model = os.environ.get("JAXOPTIM_MODEL") or save_tiny_llama(tmp_path)
    variables = {
        "JAX_NUM_CPU_DEVICES": "2",
        "XLA_FLAGS": f"{os.environ['XLA_FLAGS']} {FAST_COMPILES}",
    }
    if os.environ.get("JAXOPTIM_MODEL"):  # A real model may have to be downloaded.
        variables["HF_HUB_OFFLINE"] = "0"
    printed = subprocess.check_output(
        [sys.executable, "-m", "examples.migrate_language_model", model],
        cwd=Path(__file__).parents[2],
        env=os.environ | variables,
        text=True,
    )
    rows = [line.split() for line in printed.splitlines() if line[:6].strip().isdigit()]
    updates, expected, *curves = np.array(rows, float).T
    assert "The models agree" in printed
    assert list(updates) == list(range(5, 25))
    assert np.ptp(expected) > 0.1
    np.testing.assert_allclose(curves, [expected, expected], rtol=0, atol=1e-3)
