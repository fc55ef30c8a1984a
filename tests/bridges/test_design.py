"""What is known about a source or a format stays in its own file, and `load` builds little."""

import ast
import re
from pathlib import Path

import pytest
import torch

import bridges
import jaxoptim
from bridges import formats, sources
from jaxoptim.core.registry import BUILT_IN_SOURCES, OPTIMIZERS
from tests.bridges.torch_runs import Net, save, train

ROOT = Path(bridges.__file__).parent
HOMES = ("sources", "formats", "references")
FILES = [file for file in sorted(ROOT.rglob("*.py")) if file.parent.name not in HOMES]


def special_names():
    """The sources, the formats, and each optimizer class that needs special handling."""
    names = {*BUILT_IN_SOURCES, *(source.name for source in sources.SOURCES)}
    names |= {each.__name__.rpartition(".")[2] for each in formats.FORMATS}
    names |= {entry.name for entry in OPTIMIZERS} | {"trainer", "hugging_face", "fp16_optimizer"}
    # torch is everywhere, and the command line checks schedules under SGD.
    return {name.lower() for name in names} - {"torch", "torch_save", "lookahead", "sgd"}


def words_of(file):
    """The identifiers and strings of its code, without docstrings or the command line's help."""
    tree = ast.parse(file.read_bytes())
    prose = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.arg)):
        prose |= set(map(id, ast.walk(function.annotation))) if function.annotation else set()
    # One public function has the name of the format that it writes.
    for node in (node for node in ast.walk(tree) if "to_trainer" in vars(node).values()):
        prose |= set(map(id, ast.walk(node)))
    for node in ast.walk(tree):
        if id(node) not in prose:
            for field in "id", "attr", "name", "arg", "value":
                if isinstance(text := getattr(node, field, None), str):
                    yield re.sub(r"[\W_]+", "_", text).lower()


@pytest.mark.parametrize("file", FILES, ids=lambda file: str(file.relative_to(ROOT)))
def test_no_code_elsewhere_names_a_source_or_a_format(file):
    text = "_".join(["", *words_of(file), ""])
    assert sorted(name for name in special_names() if f"_{name}_" in text) == []


@pytest.mark.parametrize("with_recipe", [False, True])
def test_load_builds_no_torch_objects_and_one_state(tmp_path, monkeypatch, with_recipe):
    model = Net()
    train(model, optimizer := torch.optim.AdamW(model.parameters(), 0.1))
    path, built, states = save(tmp_path / "run.pt", model, optimizer), [], []
    recipe = jaxoptim.Recipe([jaxoptim.Group("all", "AdamW", {"lr": 0.1})])
    for kind in torch.nn.Module, torch.optim.Optimizer:
        monkeypatch.setattr(kind, "__init__", lambda self, *_, **__: built.append(self))

    def counting(self, build=jaxoptim.Recipe.build):
        tx = build(self)
        return tx._replace(init=lambda params: states.append(params) or tx.init(params))

    monkeypatch.setattr(jaxoptim.Recipe, "build", counting)
    assert bridges.load(path, recipe=recipe if with_recipe else None).step == 5
    assert (built, len(states)) == ([], 1)
