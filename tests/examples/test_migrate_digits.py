import runpy
import sys
from pathlib import Path

import matplotlib


def test_the_demo_stays_on_torchs_curve_where_the_usual_port_leaves_it(tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.setattr(sys, "argv", ["demo", str(tmp_path / "plot.png")])
    demo = runpy.run_path(str(Path(__file__).parents[2] / "examples/migrate_digits.py"))
    assert len(demo["gap"]) >= 200
    assert demo["gap"].max() < 1e-4 < demo["port_gap"].max()
    assert (tmp_path / "plot.png").stat().st_size > 0
