"""Checkpoints to mangle."""

import torch
from torch.optim import lr_scheduler as lrs

from bridges.references import apex, reference
from tests.bridges.torch_runs import small, train


def _sequential(optimizer):
    parts = [lrs.LinearLR(optimizer, 0.5, total_iters=2), lrs.MultiStepLR(optimizer, [2, 9], 0.5)]
    return lrs.SequentialLR(optimizer, parts, [2])


SET_UPS = {
    "AdamW": (
        dict(amsgrad=True, foreach=True),
        lambda optimizer: lrs.CosineAnnealingLR(optimizer, 20),
    ),
    "SGD": (dict(momentum=0.9), lambda optimizer: lrs.OneCycleLR(optimizer, 0.1, 20)),
    "NAdam": ({}, _sequential),
    "Adafactor": ({}, lambda optimizer: lrs.ReduceLROnPlateau(optimizer, min_lr=[0.001])),
    "RMSprop": (dict(centered=True), lambda optimizer: lrs.CyclicLR(optimizer, 0.01, 0.1, 3)),
    "ASGD": ({}, lambda optimizer: lrs.CosineAnnealingWarmRestarts(optimizer, 2, 2)),
}
ODD_TENSORS = [
    *(torch.tensor(-1.0), torch.tensor(2.5), torch.tensor(float("nan")), torch.zeros(0)),
    *(torch.ones(2), torch.ones(3, 2), torch.ones(1, 2, 3), torch.ones(2, 3, dtype=torch.int64)),
    *(torch.ones(2, 3, dtype=torch.complex64), torch.ones(2, 3, dtype=torch.float8_e4m3fn)),
    *(torch.ones(2, 3).to_sparse(), torch.ones(2, 3, device="meta"), slice(1)),
]


def _lbfgs():
    model = small()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, history_size=3)

    def closure():
        optimizer.zero_grad()
        (loss := model(torch.ones(3)).pow(4).sum()).backward()
        return loss

    optimizer.step(closure)
    return model, optimizer


def _bert():
    model = small()
    optimizer = reference("pretrained_bert", "BertAdam")(model.parameters(), 0.1, 0.2, 20)
    train(model, optimizer, steps=range(3))
    return model, optimizer


def _apex():
    model = small().half()
    inner = reference("apex", "FusedAdam")(model.parameters(), 0.01)
    optimizer = apex.FP16_Optimizer(inner, dynamic_loss_scale=True)
    train(model, optimizer, steps=range(3))
    return model, optimizer


def _cerebras():
    model = small()
    optimizer = reference("cerebras", "AdamW")(model.parameters(), 0.1, weight_decay=0.1)
    train(model, optimizer, steps=range(3))
    return model, optimizer


_OTHERS = {"LBFGS": _lbfgs, "BertAdam": _bert, "FP16_Optimizer": _apex, "cerebras": _cerebras}
NAMES = [*SET_UPS, *_OTHERS]


def checkpoint(name):
    if name in _OTHERS:
        model, optimizer = _OTHERS[name]()
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 3}
    arguments, schedule = SET_UPS[name]
    model = small()
    optimizer = getattr(torch.optim, name)(model.parameters(), 0.1, **arguments)
    scheduler = schedule(optimizer)
    train(model, optimizer, () if name == "Adafactor" else scheduler, range(3))
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    if name == "AdamW":
        parts["scaler"] = torch.amp.GradScaler("cpu", 4.0)
    return {key: part.state_dict() for key, part in parts.items()} | {"step": 3}
