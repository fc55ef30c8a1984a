"""The wheel, the sdist and an install from git. `make test-installs` builds the first two.

Each install goes into a new environment. To save downloads, that gets links to the packages of
this one: to those that the project's metadata asks for, and to no others.
"""

import importlib.metadata
import os
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import jaxoptim

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
(WHEEL,), (SDIST,) = ROOT.glob("dist/*.whl"), ROOT.glob("dist/*.tar.gz")
# These would lead back to the checkout.
UNSET = ("PYTHONPATH", "GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")


def run(*command, cwd):
    kept = {name: value for name, value in os.environ.items() if name not in UNSET}
    subprocess.run(command, cwd=cwd, env=kept, check=True)


def package_files():
    modules = [path for name in ("jaxoptim", "bridges") for path in (ROOT / name).rglob("*.py")]
    markers = {"jaxoptim/py.typed", "bridges/py.typed"}
    return {path.relative_to(ROOT).as_posix() for path in modules} | markers


def test_the_wheel_holds_the_two_packages_and_no_more():
    with zipfile.ZipFile(WHEEL) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == package_files()


def test_the_sdist_adds_only_the_manual_and_the_examples():
    with tarfile.open(SDIST) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    patterns = ("docs/**/*.md", "docs/**/*.png", "docs/*.css", "examples/**/*.py")
    manual = {path.relative_to(ROOT).as_posix() for each in patterns for path in ROOT.glob(each)}
    own = {".gitignore", "PKG-INFO", "README.md", "pyproject.toml"}
    assert names == package_files() | manual | own


def link(requirements, site):
    """Links into `site` the installed packages that `requirements` bring, directly or not."""
    waiting, seen = [Requirement(each) for each in requirements], set()
    while waiting:
        wanted = waiting.pop()
        if wanted in seen:
            continue
        seen.add(wanted)
        package = importlib.metadata.distribution(wanted.name)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
        for needed in map(Requirement, package.requires or ()):
            extras = ({"extra": extra} for extra in ("", *wanted.extras))
            if needed.marker is None or any(map(needed.marker.evaluate, extras)):
                waiting.append(needed)


def repository(folder):
    """The working tree as a new repository: the checkout's own may be shallow, or behind it."""
    git = ["git", f"--git-dir={folder}", "-c", "user.name=test", "-c", "user.email="]
    run("git", "init", "--quiet", "--bare", folder, cwd=folder.parent)
    run(*git, "--work-tree=.", "add", "--all", cwd=ROOT)
    run(*git, "--work-tree=.", "commit", "-qm", "Test", "--no-verify", "--no-gpg-sign", cwd=ROOT)
    # After `jaxoptim[torch] @`, an older pip takes only a URL that has a host.
    return folder.as_uri().replace("file://", "git+file://localhost")


@pytest.mark.parametrize("extra", ["", "torch"], ids=["plain", "torch"])
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_works_outside_the_checkout(source, extra, tmp_path):
    home = tmp_path / "env"
    venv.create(home, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    link(PROJECT["dependencies"] + PROJECT["optional-dependencies"].get(extra, []), site)
    linked = set(site.iterdir())

    url = WHEEL.as_uri() if source == "wheel" else repository(tmp_path / "jaxoptim.git")
    python = home / "bin/python"
    # With the pins pip cannot choose another version, which it would write through the links.
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet"]
    wanted = f"jaxoptim[{extra}] @ {url}" if extra else url
    run(*pip, "--constraint", ROOT / "constraints.txt", wanted, cwd=tmp_path)
    added = {path.name for path in set(site.iterdir()) - linked}
    assert added == {"jaxoptim", "bridges", f"jaxoptim-{jaxoptim.__version__}.dist-info"}
    run(python, Path(__file__).with_name("as_a_user.py"), extra, cwd=tmp_path)
