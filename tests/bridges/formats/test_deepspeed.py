"""Folders laid out as ZeRO's. tests/originals/check_ranks.py reads those that DeepSpeed writes."""

import json
import math
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import bridges
from bridges.references.pretrained_bert import BertAdam
from jaxoptim import MigrationWarning

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::jaxoptim.MigrationWarning")]


def write_stage_3(folder, width, kind=torch.optim.AdamW, **entries):
    """Two ranks' files, with the keys that the bridge reads. Returns their size."""
    folder.mkdir()
    shapes = {f"layer{i}.weight": (width, width) for i in range(6)}
    engine = {"module": dict.fromkeys(shapes, torch.empty(0)), "param_shapes": [shapes]}
    engine |= {"global_steps": 1, "dp_world_size": 2, "ds_config": {"gradient_clipping": 1.0}}
    engine |= entries
    master = torch.nn.Parameter(torch.ones(3 * width**2))
    master.grad = master.detach()
    (optimizer := kind([master], lr=1e-3)).step()
    zero = {"partition_count": 2, "zero_stage": 3, "fp32_flat_groups": [master]}
    state = {"optimizer_state_dict": zero | {"optimizer_state_dict": optimizer.state_dict()}}
    for rank in range(2):
        torch.save(engine, folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
        torch.save(state, folder / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    return sum(file.stat().st_size for file in folder.iterdir())


def memory(key):
    return 1024 * int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_peak_stays_near_the_size_of_the_checkpoint(tmp_path):
    write_stage_3(tmp_path / "small", 2)
    bridges.load(tmp_path / "small")  # The imports and the compiler are not to be counted.
    # glibc keeps freed blocks of up to 32 MiB, so the tensors are larger than that.
    size = write_stage_3(tmp_path / "large", 2900)
    Path("/proc/self/clear_refs").write_text("5")  # It resets this process's peak.
    before = memory("VmRSS")
    bridges.load(tmp_path / "large")
    assert memory("VmHWM") - before < 1.3 * size


@pytest.mark.parametrize("under_trainer", [False, True])
def test_the_default_clipping_follows_the_release(under_trainer, tmp_path):
    def written(release):
        (folder := tmp_path / release).mkdir()
        config = {"gradient_accumulation_steps": 1}
        write_stage_3(folder / "global_step1", 2, ds_config=config, ds_version=release)
        if under_trainer:
            state = {"global_step": 1, "max_steps": 9}
            (folder / "trainer_state.json").write_text(json.dumps(state))
            arguments = SimpleNamespace(max_grad_norm=0.5, lr_scheduler_type="constant", **config)
            torch.save(arguments, folder / "training_args.bin")
        return folder

    assert bridges.load(written("0.16.9")).recipe.max_norm is None
    assert bridges.load(written("0.20.3")).recipe.max_norm == 1
    with pytest.warns(MigrationWarning, match="no gradient_clipping.*max_norm="):
        bridges.load(unknown := written("0.19.5"))
    for limit in 1.0, math.inf:
        assert bridges.load(unknown, max_norm=limit).recipe.max_norm == limit


def test_a_whole_tensor_rule_that_was_applied_to_shards(tmp_path):
    write_stage_3(tmp_path / "save", 2, BertAdam)
    with pytest.warns(MigrationWarning, match="flat shard"):
        bridges.load(tmp_path / "save")
