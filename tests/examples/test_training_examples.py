import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
def test_the_multitask_example_learns_both_tasks(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["multitask", str(tmp_path)])
    example = runpy.run_path(str(EXAMPLES / "multitask.py"))
    logits, test = example["model"](example["images"]), example["test"]
    for task, labels in example["labels"].items():
        assert (logits[task].argmax(1) == labels)[test].mean() > 0.9
    assert example["slots"]["heads.odd.kernel"]["step"] == 150
    assert example["slots"]["trunk.kernel"]["step"] == 225


@pytest.mark.slow
def test_the_hogwild_example_converges_and_loses_no_update():
    example = runpy.run_path(str(EXAMPLES / "hogwild.py"))
    assert example["counted"] == {1000}
    assert example["accuracy"] > 0.9
