"""Live torch schedulers, and the check that what we make of them continues as they do."""

import copy
import math

import numpy as np
import torch
from torch.optim import lr_scheduler as lrs
from torch.optim.swa_utils import SWALR

from bridges import schedulers
from bridges.description.tensors import plain
from bridges.sources import cerebras_schedulers, transformers_schedulers

FAMILIES = [cerebras_schedulers.SCHEDULERS, transformers_schedulers.SCHEDULERS]

SAVED_WHOLE = {
    "StepLR": lambda o: lrs.StepLR(o, 3, 0.5),
    "MultiStepLR": lambda o: lrs.MultiStepLR(o, [2, 17, 17]),
    "ExponentialLR": lambda o: lrs.ExponentialLR(o, 0.9),
    "ConstantLR": lambda o: lrs.ConstantLR(o, 0.5, 18),
    "LinearLR": lambda o: lrs.LinearLR(o, 0.1, total_iters=19),
    "PolynomialLR": lambda o: lrs.PolynomialLR(o, 30, 2),
    "CosineAnnealingLR": lambda o: lrs.CosineAnnealingLR(o, 40, 0.001),
    "CosineAnnealingWarmRestarts": lambda o: lrs.CosineAnnealingWarmRestarts(o, 3, 2),
    "OneCycleLR": lambda o: lrs.OneCycleLR(o, 0.3, 45, anneal_strategy="linear"),
    "CyclicLR": lambda o: lrs.CyclicLR(o, 0.01, 0.1, 3, mode="triangular2"),
    "SequentialLR": lambda o: lrs.SequentialLR(o, [lrs.LinearLR(o), lrs.StepLR(o, 4, 0.5)], [2]),
    "ChainedScheduler": lambda o: lrs.ChainedScheduler([lrs.LinearLR(o), lrs.StepLR(o, 4, 0.5)]),
    "SWALR": lambda o: SWALR(o, 0.01, 20, "linear"),
}
EVERY = SAVED_WHOLE | {
    "LambdaLR": lambda o: lrs.LambdaLR(o, lambda t: 0.9**t),
    "MultiplicativeLR": lambda o: lrs.MultiplicativeLR(o, lambda t: 0.9),
}


class Wobble:
    """A third party's scheduler: it has no torch base class or position, and sets the decay too."""

    def __init__(self, optimizer):
        self.optimizer, self.calls = optimizer, 0

    def step(self):
        self.calls += 1
        for group in self.optimizer.param_groups:
            group.update(lr=0.1 * abs(math.sin(self.calls)), weight_decay=0.01 * self.calls)


def group(**settings):
    return {"params": [torch.zeros(1, requires_grad=True)], **settings}


def optimizer(lr=0.1, second=0.02):
    made = torch.optim.SGD([group(), group(lr=lr if second is None else second)], lr, 0.9)
    made._opt_called = True  # Or torch warns that only the scheduler steps.
    return made


def stepped(make, steps=5, **rates):
    return advance(make(optimizer(**rates)), steps)


def advance(scheduler, steps):
    for _ in range(steps):
        scheduler.step()
    return scheduler


def add_group(scheduler):
    """Adds a group, with the keys without which no release of torch can step it."""
    first = scheduler.optimizer.param_groups[0]
    needed = ["swa_lr"] if "swa_lr" in first else []
    if isinstance(scheduler, lrs.OneCycleLR):
        needed = ["initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum"]
    scheduler.optimizer.add_param_group(group(lr=0.03, **{key: first[key] for key in needed}))
    return scheduler


def read(group):
    return {key: plain(group[key]) for key in ("lr", "momentum", "weight_decay")}


def translate(live, position=5, horizon=None, notes=None):
    return schedulers.scheduled_arguments(
        live if isinstance(live, list) else [live],
        read,
        position=position,
        horizon=horizon,
        notes=[] if notes is None else notes,
        families=FAMILIES,
    )


def saved_groups(scheduler):
    return copy.deepcopy(scheduler.optimizer.state_dict()["param_groups"])


def rebuild(scheduler, given=None, states=None, position=5, notes=None, **more):
    return schedulers.rebuild_schedulers(
        saved_groups(scheduler),
        {"lr_scheduler": copy.deepcopy(scheduler.state_dict())} if states is None else states,
        given,
        position=position,
        total_steps=more.pop("total_steps", None),
        notes=[] if notes is None else notes,
        families=FAMILIES,
        **more,
    )


def assert_goes_on(arguments, scheduler, start=5, end=30, rtol=1e-9):
    """Steps the live scheduler from `start` to `end`, and compares each setting at each step."""
    theirs = []
    for step in range(start, end + 1):
        advance(scheduler, int(step > start))
        theirs.append([read(group) for group in scheduler.optimizer.param_groups])
    assert len(arguments) == len(theirs[0])
    for index, own in enumerate(arguments):
        for key, value in own.items():
            ours = value(np.arange(start, end + 1)) if callable(value) else value
            wanted = [groups[index][key] for groups in theirs]
            np.testing.assert_allclose(ours, wanted, rtol, 1e-12, err_msg=f"{key} of {index}")


class Ramps:
    """A framework's own scheduler. It has no base class, and drives the decay too."""

    def __init__(self, optimizer):
        self.optimizer, self.done = optimizer, 0

    def step(self):
        self.done += 1
        for group in self.optimizer.param_groups:
            group.update(lr=0.05 * (1 - self.done / 40), weight_decay=0.02 * self.done)

    def state_dict(self):
        return {"max_lr": 0.05, "num_steps": self.done}
