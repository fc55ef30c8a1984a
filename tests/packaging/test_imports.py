"""What the source takes from other packages: only what is declared, and only what is public."""

import ast
import importlib.metadata
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from bridges.extras import EXTRAS

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OURS = ("jaxoptim", "bridges")
GUARDED = {"jax", "jaxlib", "optax", "flax", "orbax"}
NAMEDTUPLE_API = {"_asdict", "_fields", "_make", "_replace"}


@pytest.fixture(scope="module")
def sources():
    paths = [path for package in OURS for path in (ROOT / package).rglob("*.py")]
    return {path.relative_to(ROOT): ast.parse(path.read_bytes()) for path in paths}


def imports(tree):
    """(the name that it binds, what that name stands for, all that it imports) of each import."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                yield alias.asname or top, alias.name if alias.asname else top, alias.name
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                full = f"{node.module}.{alias.name}"
                yield alias.asname or alias.name, full, full


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NAMEDTUPLE_API


def attributes(tree):
    """(the object's expression, the name) of each attribute that is read, by a dot or a string."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(owner, name):
                yield ast.unparse(owner), name
            case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [owner, name, *_]):
                if isinstance(name, ast.Constant):
                    yield ast.unparse(owner), name.value


def dotted_paths(tree):
    """The full name of all that a file imports, and of each attribute that it reads from those."""
    found = list(imports(tree))
    meanings = {name: meaning for name, meaning, _ in found}
    paths = {full for *_, full in found}
    for owner, name in attributes(tree):
        head, *rest = owner.split(".")
        paths.add(".".join([meanings.get(head, ""), *rest, name]))
    return paths


def private_paths(tree):
    """The dotted paths into JAX and its libraries that have a private part."""
    split = (path.split(".") for path in dotted_paths(tree))
    return {".".join(p) for p in split if p[0] in GUARDED and any(map(is_private, p))}


def private_attributes(tree):
    """The private attributes of objects, except those that the file itself defines."""
    own = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    used = list(attributes(tree))
    own |= {name for owner, name in used if owner in ("self", "cls")}
    return {name for _, name in used if is_private(name)} - own


@pytest.mark.parametrize(
    "code",
    [
        "import jax._src.core",
        "from jax._src import core",
        "from optax import _src as inner",
        "import jax.numpy as jnp; jnp.linalg._hidden",
        "from flax import nnx; getattr(nnx.Module, '_hidden')",
    ],
)
def test_a_private_path_would_be_found(code):
    assert private_paths(ast.parse(code))


def test_no_private_path_into_jax_or_its_libraries(sources):
    assert {path: found for path, tree in sources.items() if (found := private_paths(tree))} == {}


def test_private_attributes_are_only_those_of_torch_objects(sources):
    """An object's type is unknown here, so a name passes only if a torch object has it."""
    sgd, lrs = torch.optim.SGD([torch.zeros(1)], 0.1, 0.9), torch.optim.lr_scheduler
    objects = [torch.nn.Module(), sgd, lrs.OneCycleLR(sgd, 1, 9), lrs.CyclicLR(sgd, 0, 1)]
    objects += [lrs.ReduceLROnPlateau(sgd), lrs.SequentialLR(sgd, [lrs.StepLR(sgd, 1)], [])]
    of_torch = {name for each in objects for name in dir(each)} | {"_scheduler_nested"}  # Cerebras'
    of_torch |= {"_average_model", "_base_optimizer"}  # Lightning's callback, timm's Lookahead
    of_torch |= {"_init_lrs"}  # transformers' GreedyLR
    # Lightning has no public way to write a checkpoint without running `fit`.
    of_torch |= {"_trainer", "_checkpoint_connector", "_data_connector"}
    of_torch |= {"_batches_that_stepped", "_latest_update_step"}
    # The one hook that runs at exit while thread pools still work, which a background save needs.
    allowed = {"bridges": of_torch, "jaxoptim": {"_register_atexit"}}
    found = {
        path: private_attributes(tree) - allowed[path.parts[0]] for path, tree in sources.items()
    }
    assert {path: names for path, names in found.items() if names} == {}


def names_of(requirements):
    return {canonicalize_name(Requirement(each).name) for each in requirements}


def test_what_is_imported_is_what_is_declared(sources):
    imported = {full.partition(".")[0] for tree in sources.values() for *_, full in imports(tree)}
    imported -= {*sys.stdlib_module_names, *OURS}
    imported -= {"pydantic_core", "transformers", "wandb"}  # Part of pydantic; used only if there.
    providers = importlib.metadata.packages_distributions()
    required = {name for module in imported - EXTRAS.keys() for name in providers[module]}
    assert names_of(required) == names_of(PROJECT["dependencies"])
    assert EXTRAS.keys() <= imported
    for extra in set(EXTRAS.values()):
        packages = {package for package in EXTRAS if EXTRAS[package] == extra}
        assert names_of(PROJECT["optional-dependencies"][extra]) - {"jaxoptim"} == packages


def test_commands_that_need_no_extra_import_none(tmp_path):
    (tmp_path / "a.yaml").write_text("optimizer: {AdamW: {lr: 0.1}}")
    script = f"""
import sys
from bridges.cli import app
for line in "--help", "migrate --help", "parity --help", "list", "explain a.yaml --source cerebras":
    assert not app(line.split(), standalone_mode=False), line
assert not sys.modules.keys() & {set(EXTRAS)}
"""
    script = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{script}"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
