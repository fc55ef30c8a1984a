"""Folders that several ranks wrote, and the tensors that those ranks held."""

import tempfile

import numpy as np
import pytest

from bridges.description.tensors import to_numpy
from bridges.readers.distributed import is_distributed, read_distributed
from bridges.readers.files import read_file
from jaxoptim import MigrationError
from jaxoptim.core import compat
from tests.processes import run_together

pytestmark = pytest.mark.slow
UNCOORDINATED = pytest.mark.skipif(
    not compat.is_at_least("torch", "2.9"), reason="this torch has no use_collectives"
)

RANK = """
import inspect, sys, numpy as np, torch, torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from bridges.description.tensors import as_tensor

rank, folder = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
mesh = dist.init_device_mesh("cpu", (2,))
torch.manual_seed(0)
cuts = {"rows": Shard(0), "columns": Shard(1), "copies": Replicate(), "one row": Shard(0)}
whole = {name: torch.randn(1 if name == "one row" else 7, 5) for name in cuts}
whole["columns"] = whole["columns"].bfloat16()
model = {name: distribute_tensor(whole[name], mesh, [cut]) for name, cut in cuts.items()}
content = {"model": model, "step": torch.tensor(3), "betas": (0.9, 0.5)}
dcp.save(content, checkpoint_id=f"{folder}/together")
if "use_collectives" in inspect.signature(dcp.save).parameters:
    dcp.save(content, checkpoint_id=f"{folder}/apart", use_collectives=False)
torch.save({"whole": whole, "local": model["rows"]}, f"{folder}/{rank}.pt")

gathers, gather = [], DTensor.full_tensor
DTensor.full_tensor = lambda self: gathers.append(self) or gather(self)
tensor = as_tensor(model["rows"])
for row in range(rank, 3):  # The ranks read different blocks, and different numbers of them.
    assert np.array_equal(tensor.read((slice(row, row + 1),))[0], whole["rows"][row])
assert len(gathers) == 1
dist.barrier()
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_together([["-c", RANK, rank, folder] for rank in "01"])
    return folder


@pytest.mark.parametrize("name", ["together", pytest.param("apart", marks=UNCOORDINATED)])
def test_sharded_tensors_are_views_over_their_chunks(folder, name, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(folder / "no such folder"))
    assert is_distributed(folder / name)
    document = read_distributed(folder / name)
    assert document.loses_ties
    assert (document.content["step"], document.content["betas"]) == (3, (0.9, 0.5))
    for key, tensor in read_file(folder / "0.pt").content["whole"].items():
        for block in (..., (slice(3, 6), slice(2, 4)), (slice(1), slice(4, None))):
            actual = document.content["model"][key].read(block)
            np.testing.assert_array_equal(actual, to_numpy(tensor)[block], key, strict=True)


@UNCOORDINATED
@pytest.mark.parametrize("lost", ["__0.metadata", "__1.metadata", "__1_0.distcp"])
def test_a_rank_that_did_not_finish_is_named(folder, tmp_path, lost):
    for file in (folder / "apart").iterdir():
        if file.name != lost:
            (tmp_path / file.name).write_bytes(file.read_bytes())
    with pytest.raises(MigrationError, match=f"{lost} does not exist"):
        read_distributed(tmp_path)


def test_the_file_of_one_rank_is_not_a_distributed_checkpoint(folder):
    assert not is_distributed(folder)
    assert not is_distributed(folder / "1.pt")
    assert read_file(folder / "1.pt").content["local"].tensor_kind.endswith(".DTensor")
