"""A checkpoint's folder under kills, full disks, damage and strangers."""

import errno
import json
import pathlib
import shutil
import subprocess
import sys
from concurrent import futures

import pytest

from jaxoptim import MigrationError, restore, save
from tests.training.doomed_saves import run_at
from tests.training.runs import assert_same_run

ROOT = pathlib.Path(__file__).parents[2]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    save(folder, run_at(1))
    return folder


@pytest.fixture
def old(original, tmp_path):
    return shutil.copytree(original, tmp_path / "old")


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
def test_a_save_that_is_killed_or_out_of_room_leaves_a_whole_checkpoint(old, tmp_path, stride):
    command = [sys.executable, "-m", "tests.training.doomed_saves", tmp_path, str(stride)]
    subprocess.run(command, check=True, cwd=ROOT, timeout=600)

    assert "still whole" in (tmp_path / "full.txt").read_text()
    assert contents(tmp_path / "full") == contents(old)
    assert "Could not save" in (tmp_path / "first-full.txt").read_text()
    assert not (tmp_path / "first-full").exists()
    with pytest.raises(MigrationError, match="never finished"):
        restore(tmp_path / "first-killed")
    save(tmp_path / "first-killed", run_at(3))
    assert len(names(tmp_path / "first-killed")) == 2

    survivors = []
    for folder in tmp_path.glob("kill-*"):
        survivors.append(run := restore(folder))
        assert_same_run(run, run_at(run.step))
        save(folder, run_at(3), overwrite=True)
        assert len(names(folder)) == 2
    steps = [run.step for run in survivors]
    assert steps.count(1) >= 1
    assert steps.count(2) >= 2  # One save was let finish; the others died while tidying up.


def test_a_disk_that_fills_at_the_manifest_leaves_the_old_checkpoint(old, monkeypatch):
    before, write = contents(old), pathlib.Path.write_text

    def fill_up(path, text, *arguments, **keywords):
        if path.name.startswith("draft"):
            write(path, text[:50])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, text, *arguments, **keywords)

    monkeypatch.setattr(pathlib.Path, "write_text", fill_up)
    with pytest.raises(MigrationError, match="No space left"):
        save(old, run_at(2), overwrite=True)
    assert contents(old) == before


def test_nothing_is_overwritten_unasked_and_other_files_stay(old):
    (old / "log.txt").write_text("mine")
    before = contents(old)
    with pytest.raises(MigrationError, match="overwrite=True"):
        save(old, run_at(2))
    assert contents(old) == before
    save(str(old), run_at(2), overwrite=True)
    assert names(old) == ["arrays-2", "jaxoptim.json", "log.txt"]
    assert restore(old).step == 2


@pytest.mark.parametrize("stranger", ["thesis.tex", "arrays-1", "jaxoptim.json"])
def test_a_folder_that_is_not_ours_is_never_replaced(tmp_path, stranger):
    (tmp_path / stranger).write_text("mine")
    for target in (tmp_path, tmp_path / stranger):
        with pytest.raises(MigrationError, match=r"never replaced|is a file"):
            save(target, run_at(1), overwrite=True)
        with pytest.raises(MigrationError, match=tmp_path.name):
            restore(target)
    assert contents(tmp_path) == {pathlib.Path(stranger): b"mine"}


def test_saves_and_restores_at_the_same_time_take_turns(old):
    with futures.ThreadPoolExecutor(4) as pool:
        saves = [pool.submit(save, old, run_at(step), overwrite=True) for step in (2, 3)]
        restores = [pool.submit(restore, old) for _ in range(2)]
    assert [each.result() for each in saves] == [None, None]
    for run in (*(each.result() for each in restores), restore(old)):
        assert_same_run(run, run_at(run.step))


def flipped(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.parametrize("harm", [flipped, lambda data: data[:-1], lambda data: b"", None])
def test_harm_to_any_file_is_noticed(old, harm):
    for name, data in contents(old).items():
        if harm is None:
            (old / name).unlink()
        else:
            (old / name).write_bytes(harm(data))
        with pytest.raises(MigrationError, match=name.name):
            restore(old)
        (old / name).write_bytes(data)
    assert restore(old).step == 1


def test_a_newer_format_asks_for_an_upgrade(old):
    (old / "jaxoptim.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(MigrationError, match=r"format 2.*Upgrade"):
        restore(old)


def test_a_parent_folder_points_to_its_checkpoints(old):
    with pytest.raises(MigrationError, match="checkpoints in its folders 'old'"):
        restore(old.parent)
