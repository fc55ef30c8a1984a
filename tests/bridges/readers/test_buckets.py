"""Checkpoints under gs://, against an emulator."""

import json
import pathlib

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from etils import epath

import bridges
import jaxoptim
from bridges.cli import app
from bridges.readers.files import read_file
from bridges.readers.paths import File, as_path
from jaxoptim import MigrationError
from tests.training.buckets import BUCKET, with_bucket


def check_every_format(folder):
    model = torch.nn.Sequential(torch.nn.Linear(300, 400), torch.nn.Linear(400, 2))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(300)).sum().backward()
    optimizer.step()
    content = {"model": (weights := model.state_dict()), "optimizer": optimizer.state_dict()}
    torch.save(content, folder / "step=1 [a].pt")
    torch.save(content, folder / "old.pt", _use_new_zipfile_serialization=False)
    dcp.save(content, checkpoint_id=folder / "distributed")
    (parts := folder / "parts").mkdir()
    torch.save(content["optimizer"], parts / "optimizer.pt")
    safetensors.torch.save_file(weights, parts / (shard := "model-1-of-1.safetensors"))
    index = {"weight_map": dict.fromkeys(weights, shard)}
    (parts / "model.safetensors.index.json").write_text(json.dumps(index))
    for file in filter(pathlib.Path.is_file, folder.rglob("*")):
        epath.Path(BUCKET, file.relative_to(folder)).write_bytes(file.read_bytes())
    for name in ("step=1 [a].pt", "old.pt", "distributed", "parts/"):
        runs = bridges.load(f"{BUCKET}/{name}"), bridges.load(folder / name)
        jax.tree.map(np.testing.assert_array_equal, *((r.params, r.opt_state) for r in runs))
    assert not app(["inspect", f"{BUCKET}/parts"], standalone_mode=False)
    assert not app(["migrate", f"{BUCKET}/parts", f"{BUCKET}/out"], standalone_mode=False)
    runs = jaxoptim.restore(f"{BUCKET}/out"), runs[1]
    jax.tree.map(np.testing.assert_array_equal, *((r.params, r.opt_state) for r in runs))


def check_ranges_and_faults(folder):
    tensors = {"used": torch.randn(2**18), "unused": torch.randn(2**21)}
    torch.save(tensors, folder / "two.pt")
    data, remote = bytearray((folder / "two.pt").read_bytes()), as_path(f"{BUCKET}/two.pt")
    remote.write_bytes(data)
    sizes, download = [], File._download
    File._download = lambda file, a, b: sizes.append(b - a) or download(file, a, b)
    content = read_file(remote).content
    np.testing.assert_array_equal(content["used"].read(), tensors["used"])
    assert sum(sizes) < 1.5 * tensors["used"].nbytes

    data[data.index(tensors["used"][-8:].numpy().tobytes())] ^= 1
    remote.write_bytes(data)
    with pytest.raises(MigrationError, match=r"gs://bucket/two\.pt is damaged"):
        content["used"].read()  # The object was replaced after it had been checked.
    with pytest.raises(MigrationError, match=r"gs://bucket/two\.pt is damaged"):
        read_file(remote).content["used"].first()
    remote.write_bytes(data[:5000])
    with pytest.raises(MigrationError, match=r"gs://bucket/two\.pt is truncated"):
        bridges.load(remote)
    for absent in (f"{BUCKET}/absent.pt", "gs://absent/two.pt"):
        with pytest.raises(MigrationError, match=f"{absent} does not exist"):
            bridges.load(absent)


def check_all(folder):
    check_every_format(pathlib.Path(folder))
    check_ranges_and_faults(pathlib.Path(folder))


@pytest.mark.slow
def test_a_bucket_and_a_disk_give_the_same_run(tmp_path):
    with_bucket(check_all, tmp_path)
