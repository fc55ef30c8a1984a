"""A checkpoint's folder under kills, full disks, damage, odd names and other people's files."""

import contextlib
import errno
import gc
import json
import os
import pathlib
import shutil
import subprocess
import sys
import zlib
from concurrent import futures

import orbax.checkpoint as ocp
import pytest
from etils import epath

from jaxoptim import CheckpointError, ConfigError, restore, save
from jaxoptim.training.checkpoint import checksums, paths
from jaxoptim.training.checkpoint.handler import _LiteralPath
from tests.training.checkpoint.doomed_saves import run_at
from tests.training.runs import assert_same_run

ROOT = pathlib.Path(__file__).parents[3]
FORMAT_1 = ROOT / "tests/training/format-1"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def only_save(folder):
    (path,) = folder.glob("save-*")
    return path


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    save(folder, run_at(1))
    return folder


@pytest.fixture(scope="module", autouse=True)
def collect_failed_tasks():
    """Orbax's log a traceback when they are freed, which breaks a running `ast.parse` in 3.11."""
    yield
    gc.collect()


@pytest.fixture
def old(original, tmp_path):
    return shutil.copytree(original, tmp_path / "old")


@pytest.fixture
def without_locks(monkeypatch):
    def flock(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", flock)


def without_late_writes(folder):
    """Orbax raises at its first error, and a small write of another array can end after that."""
    found = contents(folder)
    late = {path for path in found if path.match("save-*-step-2-*/ocdbt.process_0/d/*")}
    return {path: data for path, data in found.items() if path not in late or len(data) > 1000}


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
def test_a_save_that_is_killed_or_out_of_room_leaves_a_whole_checkpoint(old, tmp_path, stride):
    command = [sys.executable, "-m", "tests.training.checkpoint.doomed_saves"]
    subprocess.run([*command, tmp_path, str(stride)], check=True, cwd=ROOT, timeout=600)

    assert "still whole" in (tmp_path / "full.txt").read_text()
    assert without_late_writes(tmp_path / "full") == contents(old)
    assert "Could not save" in (tmp_path / "first-full.txt").read_text()
    assert without_late_writes(tmp_path / "first-full") == {}
    with pytest.raises(CheckpointError, match="never finished"):
        restore(tmp_path / "first-killed")
    for folder in tmp_path / "first-killed", tmp_path / "first-full":
        save(folder, run_at(3))
        assert len(names(folder)) == 1

    survivors = []
    for folder in tmp_path.glob("kill-*"):
        survivors.append(run := restore(folder))
        assert_same_run(run, run_at(run.step))
        save(folder, run_at(3), overwrite=True)
        assert len(names(folder)) == 1
    steps = [run.step for run in survivors]
    assert steps.count(1) >= 1
    assert steps.count(2) >= 2  # One save was let finish; the others died while tidying up.


def test_a_disk_that_fills_at_the_manifest_leaves_the_old_checkpoint(old, monkeypatch):
    before, write = contents(old), epath.Path.write_text

    def fill_up(path, text):
        if path.name == "jaxoptim.json":
            write(path, text[:50])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, text)

    monkeypatch.setattr(epath.Path, "write_text", fill_up)
    with pytest.raises(CheckpointError, match="No space left"):
        save(old, run_at(2), overwrite=True)
    assert contents(old) == before


def test_a_save_that_does_not_open_is_never_committed(old, monkeypatch):
    before = contents(old)
    monkeypatch.setattr(_LiteralPath, "glob", lambda path, pattern: [])  # Orbax merges nothing.
    with pytest.raises(CheckpointError, match="still whole"):
        save(old, run_at(2), overwrite=True)
    assert contents(old) == before


@pytest.mark.parametrize(
    "name", ["layers=[64,64]", "a*?/**", "50% {x} #1 é\n'", "x.orbax-checkpoint-tmp/.a~"]
)
def test_any_folder_name_works(tmp_path, name):
    folder = tmp_path / name / "run"
    for step in (1, 2):
        save(folder, run_at(step), overwrite=True)
    assert_same_run(restore(folder), run_at(2))
    assert len(names(folder)) == 1


@pytest.mark.parametrize("name", ["logs:", "a.__lock", "\udcff", "a\0", "a\\b", "x" * 300])
def test_a_name_that_cannot_work_is_refused_before_anything_is_touched(tmp_path, name):
    with pytest.raises(CheckpointError, match=r"Choose a name without|too long"):
        save(tmp_path / name / "run", run_at(1))
    assert names(tmp_path) == []


@pytest.mark.parametrize("url", ["s3://b/run", "gs://", pathlib.Path("gs://b/run")])
def test_a_url_that_cannot_work_is_refused(url):
    with pytest.raises(ConfigError, match="a string like 'gs://bucket/folder'"):
        paths.as_folder(url)


@pytest.mark.parametrize("url", ["gs://b/[64,64]", "gs://b/a*", "gs://b/a#1", "gs://b/a/../c"])
def test_a_name_that_a_bucket_would_misread_is_refused(url, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name)  # gcsfs need not be there.
    with pytest.raises(CheckpointError, match="Choose a name without"):
        paths.as_folder(url)


def test_nothing_is_overwritten_unasked(old):
    before = contents(old)
    with pytest.raises(CheckpointError, match="overwrite=True"):
        save(old, run_at(2))
    assert contents(old) == before
    save(str(old), run_at(2), overwrite=True)
    assert restore(old).step == 2


@pytest.mark.parametrize("version", [1, 2])
def test_saving_over_a_checkpoint_deletes_only_what_a_save_wrote(original, tmp_path, version):
    folder = shutil.copytree(FORMAT_1 if version == 1 else original, tmp_path / "run")
    (inner,) = (path.name for path in folder.iterdir() if path.is_dir())
    theirs = ["log.txt", "draft-3.json", "arrays-2024/d", "save-3/d", "7/d", f"{inner}/notes.txt"]
    for name in theirs:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("mine")
    for step in (2, 3):
        save(folder, run_at(step), overwrite=True)
    assert_same_run(restore(folder), run_at(3))
    others = {str(p): data for p, data in contents(folder).items() if "-step-3-" not in str(p)}
    assert others == dict.fromkeys(theirs, b"mine")


def test_a_save_that_is_linked_in_is_never_deleted(old, tmp_path):
    before, target = contents(old), only_save(old)
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / target.name).symlink_to(target)
    save(tmp_path / "run", run_at(2), overwrite=True)
    assert contents(old) == before


@pytest.mark.parametrize("stranger", ["thesis.tex", "arrays-1", "jaxoptim.json"])
def test_a_folder_that_is_not_ours_is_never_replaced(tmp_path, stranger):
    (tmp_path / stranger).write_text("mine")
    for target in (tmp_path, tmp_path / stranger):
        with pytest.raises(CheckpointError, match=r"never replaced|is a file"):
            save(target, run_at(1), overwrite=True)
        with pytest.raises(CheckpointError, match=tmp_path.name):
            restore(target)
    assert contents(tmp_path) == {pathlib.Path(stranger): b"mine"}


@pytest.mark.parametrize("has_locks", [True, False])
def test_saves_and_restores_at_the_same_time_lose_nothing(old, request, has_locks):
    if not has_locks:
        request.getfixturevalue("without_locks")
    with futures.ThreadPoolExecutor(4) as pool:
        saves = [pool.submit(save, old, run_at(step), overwrite=True) for step in (2, 3)]
        restores = [pool.submit(restore, old) for _ in range(2)]
    # Without locks, the later save may clear away the earlier one, which then says so.
    assert [each.exception() for each in saves].count(None) >= (2 if has_locks else 1)
    for run in (*(each.result() for each in restores), last := restore(old)):
        assert_same_run(run, run_at(run.step))
    assert last.step > 1


def test_a_restore_starts_again_if_its_save_is_replaced(old, monkeypatch):
    verify = checksums.verify

    def verify_and_replace(*arguments):
        verify(*arguments)
        monkeypatch.undo()
        save(old, run_at(2), overwrite=True)

    monkeypatch.setattr(checksums, "verify", verify_and_replace)
    assert_same_run(restore(old), run_at(2))


def test_on_a_gcsfuse_mount_no_folder_is_renamed(old, monkeypatch, without_locks):
    def for_files_only(rename):
        def limited(source, *arguments, **keywords):
            if os.path.isdir(source):
                raise OSError(errno.EMFILE, "Too many open files")
            rename(source, *arguments, **keywords)

        return limited

    monkeypatch.setattr(os, "rename", for_files_only(os.rename))
    monkeypatch.setattr(os, "replace", for_files_only(os.replace))
    save(old, run_at(2), overwrite=True)
    assert_same_run(restore(old), run_at(2))
    assert len(names(old)) == 1
    with pytest.raises(OSError, match="Too many"):  # The imitation stops Orbax's default.
        ocp.PyTreeCheckpointer().save(old / "plain", run_at(2).params)


def flipped(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.parametrize("harm", [flipped, lambda data: data[:-1], lambda data: b"", None])
def test_damage_to_any_file_that_is_read_is_detected(old, harm):
    for name, data in contents(old).items():
        if harm is None:
            (old / name).unlink()
        else:
            (old / name).write_bytes(harm(data))
        is_unread = name.name == "_CHECKPOINT_METADATA" or (harm and "commit" in name.name)
        with (
            contextlib.nullcontext()
            if is_unread
            else pytest.raises(CheckpointError, match=name.name)
        ):
            assert_same_run(restore(old), run_at(1))
        (old / name).write_bytes(data)


def test_a_newer_format_asks_for_an_upgrade(old):
    (only_save(old) / "jaxoptim.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(CheckpointError, match=r"format 3.*Upgrade"):
        restore(old)


def test_a_later_release_may_add_sections(old):
    path = only_save(old) / "jaxoptim.json"

    def add(**sections):
        body = json.loads(path.read_text())["checkpoint"] | sections
        crc = zlib.crc32(json.dumps(body, sort_keys=True).encode())
        path.write_text(json.dumps({"format": 2, "crc32": crc, "checkpoint": body}))

    add(stacks={"w": ["a", "b"]})
    assert_same_run(restore(old), run_at(1))
    add(requires=["stacks"], origins="in a form that is not known yet")
    with pytest.raises(CheckpointError, match=r"uses 'stacks'.*Upgrade"):
        restore(old)


def test_one_save_opens_by_its_own_path_and_a_parent_points_to_its_checkpoints(old):
    assert_same_run(restore(only_save(old)), run_at(1))
    with pytest.raises(CheckpointError, match="checkpoints in its folders 'old'"):
        restore(old.parent)
