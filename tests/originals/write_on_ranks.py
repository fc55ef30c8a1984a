"""One rank of the runs that check_ranks.py moves: DeepSpeed's engine, and accelerate.

Each run saves after SAVED updates and continues. The first rank then saves the final weights.
Usage: write_on_ranks.py FOLDER NAME...
"""

import os
import sys
from pathlib import Path

import torch
from torch import nn

SAVED, STEPS = 4, 9
ADAM = {"lr": 0.01, "weight_decay": 0.1}
WARMUP = {"warmup_num_steps": 6, "warmup_min_lr": 0.001}


def section(name, **params):
    return {"type": name, "params": params}


DECAY = section("WarmupDecayLR", total_num_steps=12, warmup_max_lr=0.01, **WARMUP)
COSINE = section("WarmupCosineLR", total_num_steps=12, warmup_num_steps=3, warmup_type="linear")
ENGINES = {
    "zero0": (0, {"scheduler": DECAY, "optimizer": section("AdamW", **ADAM)}),
    "zero1": (1, {"scheduler": DECAY, "gradient_clipping": 0.5}),
    "zero2": (2, {"scheduler": COSINE, "gradient_clipping": 0.0}),
    "zero3": (3, {"scheduler": section("WarmupLR", **WARMUP)}),
    "zero1-bf16": (1, {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}),
    "zero2-bf16": (2, {"bf16": {"enabled": True}, "gradient_clipping": 0.0}),
    "zero3-bf16": (3, {"bf16": {"enabled": True}, "gradient_clipping": 0.0}),
    "zero2-fused": (2, {"scheduler": COSINE, "optimizer": section("Adam", **ADAM)}),
    "zero3-fused-l2": (3, {"optimizer": section("Adam", adam_w_mode=False, **ADAM)}),
}


class Net(nn.Module):
    """It has odd sizes, a tie, a frozen layer and a buffer."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.frozen = nn.Embedding(11, 5), nn.Linear(5, 7).requires_grad_(False)
        self.up, self.head = nn.Linear(7, 5), nn.Linear(5, 11)
        self.head.weight = self.embed.weight
        self.register_buffer("gain", torch.tensor(1.5))

    def forward(self, tokens):
        logits = self.head(self.up(self.frozen(self.embed(tokens)).tanh()) * self.gain)
        return nn.functional.cross_entropy(logits.float(), tokens.roll(1))


def batch(step):
    return torch.randint(11, (8,), generator=torch.Generator().manual_seed(step))


def adamw(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    vectors = {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0, "lr": 0.02}
    return torch.optim.AdamW([{"params": [p for p in trained if p.ndim > 1]}, vectors], **ADAM)


def import_deepspeed():
    import deepspeed

    # It would spend minutes on compiling a collective that these runs do not need.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    return deepspeed


def train_engine(folder, name):
    deepspeed, model, (stage, config) = import_deepspeed(), Net(), ENGINES[name]
    zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    zero |= {"sub_group_size": 10, "stage3_param_persistence_threshold": 0} if stage == 3 else {}
    engine, *_ = deepspeed.initialize(
        model=model,
        model_parameters=[p for p in model.parameters() if p.requires_grad],
        optimizer=None if "optimizer" in config else adamw(model),
        config={"train_micro_batch_size_per_gpu": 8, "zero_optimization": zero, **config},
    )
    for step in range(STEPS):
        if step == SAVED:
            engine.save_checkpoint(folder / name)
        engine.backward(engine(batch(step)))
        engine.step()
    full = deepspeed.utils.safe_get_full_fp32_param if stage else torch.Tensor.detach
    return {n: full(p) for n, p in model.named_parameters() if p.requires_grad}


def train_accelerate(folder, name):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), Net()
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer := adamw(model), 30)
    wrapped, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    for step in range(STEPS):
        if step == SAVED:
            accelerator.save_state(folder / name)
        accelerator.backward(wrapped(batch(step)))
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
    return {n: p.detach() for n, p in model.named_parameters() if p.requires_grad}


def train_trainer(folder, name):
    from tests.originals.tiny_llama import llama, trainer

    deepspeed, model = import_deepspeed(), llama()
    zero = {"stage": int(name[-1]), "reduce_bucket_size": 10000, "allgather_bucket_size": 10000}
    auto = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    config = {"zero_optimization": zero, **dict.fromkeys(auto, "auto")}
    trainer(model, folder / name, deepspeed=config, use_cpu=False).train()
    return {n: deepspeed.utils.safe_get_full_fp32_param(p) for n, p in model.named_parameters()}


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}/meeting", **{
        key: int(os.environ[key.upper()]) for key in ("rank", "world_size")
    })  # fmt: skip
    for name in sys.argv[2:]:
        train = {"zero": train_engine, "acce": train_accelerate, "trai": train_trainer}[name[:4]]
        final = train(Path(sys.argv[1]), name)
        if torch.distributed.get_rank() == 0:
            torch.save(final, Path(sys.argv[1], f"{name}.final"))
    torch.distributed.destroy_process_group()
