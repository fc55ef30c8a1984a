"""Folders that `torch.distributed.checkpoint` really wrote."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import optim
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.optim import lr_scheduler as lrs

import bridges
from jaxoptim import MigrationError
from tests.bridges.torch_runs import Net, assert_continues, noted, train
from tests.processes import run_together

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def written(folder, form):
    model = Net()
    optimizer = optim.AdamW(model.parameters(), 0.05)
    scheduler = lrs.MultiStepLR(optimizer, [2, 6], 0.5)
    train(model, optimizer, scheduler)
    weights, state = model.state_dict(), optimizer.state_dict()
    if form != "raw":
        options = StateDictOptions(flatten_optimizer_state_dict=form == "flattened")
        weights, state = get_state_dict(model, optimizer, options=options)
    content = {"model": weights, "optim": state, "scheduler": scheduler.state_dict()}
    dcp.save({"app": content}, checkpoint_id=folder)
    return model, optimizer, scheduler


@pytest.mark.parametrize("form", ["named", "flattened", "raw"])
def test_one_rank(tmp_path, form):
    live = written(tmp_path, form)
    run = bridges.load(tmp_path)
    assert noted(run, "'head.weight' were inferred to be tied")
    assert noted(run, "names were inferred" if form == "raw" else "names were stored")
    assert_continues(run, *live, steps=2)


def test_the_error_for_an_incomplete_folder_names_the_file(tmp_path):
    written(tmp_path, "raw")
    (shard,) = tmp_path.glob("*.distcp")
    shard.write_bytes(shard.read_bytes()[:3000])
    with pytest.raises(MigrationError, match=r"\.distcp is truncated"):
        bridges.load(tmp_path)
    shard.unlink()
    with pytest.raises(MigrationError, match=r"\.distcp does not exist"):
        bridges.load(tmp_path)
    (tmp_path / ".metadata").unlink()
    (tmp_path / "__0_0.distcp").touch()
    with pytest.raises(MigrationError, match=r"\.metadata does not exist"):
        bridges.load(tmp_path)


RANK = """
import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

rank, folder = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=3)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(600, 500), torch.nn.Linear(500, 2))
fully_shard(model, mesh=dist.init_device_mesh("cpu", (3,)))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(4, 600)).square().mean().backward()
    optimizer.step()
weights, state = get_state_dict(model, optimizer)
dcp.save({"model": weights, "optimizer": state}, checkpoint_id=f"{folder}/dcp")
whole = lambda tensors: {k: v.full_tensor() if v.ndim else v for k, v in tensors.items()}
slots = {index: whole(each) for index, each in optimizer.state_dict()["state"].items()}
expected = whole(weights), optimizer.state_dict() | {"state": slots}
if rank == 0:
    torch.save(expected, f"{folder}/expected.pt")
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_three_ranks_with_uneven_and_empty_shards(tmp_path):
    run_together([["-c", RANK, rank, tmp_path] for rank in "012"])
    assert len(list((tmp_path / "dcp").glob("*.distcp"))) == 3
    model = torch.nn.Sequential(torch.nn.Linear(600, 500), torch.nn.Linear(500, 2))
    optimizer = optim.AdamW(model.parameters())
    for part, state in zip((model, optimizer), torch.load(tmp_path / "expected.pt"), strict=True):
        part.load_state_dict(state)
    assert_continues(bridges.load(tmp_path / "dcp"), model, optimizer)
