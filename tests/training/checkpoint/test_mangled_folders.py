"""A mangled Orbax folder is refused with our error, or restores to the bit."""

import contextlib
import dataclasses
import json
import random
import zlib

import jax
import jax.numpy as jnp
import pytest

import jaxoptim
from jaxoptim import Group, JaxoptimError, MigrationError, Recipe, Run, schedules
from tests.mangling import WIDTH, damaged, mangled
from tests.training.runs import advance, assert_same_run, small_params


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    groups = [Group("a", "Adam", {"lr": schedules.step(0.1, 2)}, ["a.*"]), Group("b", "SGD")]
    buffers = {"n": 3, "key": jax.random.key(0), "empty": jnp.zeros(0)}
    run = advance(Run.start(small_params(), Recipe(groups, max_norm=1.0), buffers=buffers), 2)
    jaxoptim.save(folder := tmp_path_factory.mktemp("run"), run)
    return folder, run


@contextlib.contextmanager
def changed(path, what, data):
    print(path.name, what)
    before = path.read_bytes()
    path.write_bytes(data)
    try:
        yield
    finally:
        path.write_bytes(before)


def test_damage_to_the_bytes_never_reaches_the_run(saved):
    (folder, run), rng = saved, random.Random(0)
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    for path in [*files, *[*folder.glob("*/jaxoptim.json")] * 10] * 5 * WIDTH:
        with changed(path, *damaged(rng, path.read_bytes())), contextlib.suppress(MigrationError):
            assert_same_run(jaxoptim.restore(folder), run)


def test_a_manifest_that_another_program_rewrote_with_its_checksum(saved):
    (folder, run), rng, refused = saved, random.Random(0), 0
    document = json.loads((path := next(folder.glob("*/jaxoptim.json"))).read_text())
    for _ in range(60 * WIDTH):
        what, body = mangled(rng, document["checkpoint"])
        body = json.loads(json.dumps(body))
        crc = zlib.crc32(json.dumps(body, sort_keys=True).encode())
        with changed(
            path, what, json.dumps(document | {"crc32": crc, "checkpoint": body}).encode()
        ):
            try:
                restored = jaxoptim.restore(folder)
            except JaxoptimError:
                refused += 1
            else:
                assert_same_run(dataclasses.replace(run, params=restored.params), run)
    assert refused > 30
