"""Random runs, each of which continues as torch does or is refused with our own error.

A seed gives an optimizer, its groups, schedulers, clipping, accumulation, the step of the
migration and its route. Rates are compared over the whole run, and weights over a few updates.
"""

import dataclasses
import functools
import random
import warnings

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as lrs

import bridges
from bridges.references import reference
from tests.bridges.lockstep import (
    advance,
    assert_rates,
    attempt,
    cause,
    net,
    save,
    says,
    set_gradients,
    torch_rates,
    weights_of,
)

UPDATES = 3  # Those over which the weights are compared.
BOOL, DECAY = [False, True], [0, 0.1]
OPTIMIZERS = {
    "torch.SGD": dict(momentum=[0, 0.9], dampening=[0, 0.2], weight_decay=DECAY, maximize=BOOL),
    "torch.Adam": dict(amsgrad=BOOL, weight_decay=DECAY, betas=[(0.9, 0.999), (0.5, 0.9)]),
    "torch.AdamW": dict(amsgrad=BOOL, weight_decay=DECAY, eps=[1e-8, 1e-2], fused=[None, True]),
    "torch.NAdam": dict(weight_decay=DECAY, decoupled_weight_decay=BOOL),
    "torch.RAdam": dict(weight_decay=DECAY, betas=[(0.9, 0.9), (0.8, 0.99)]),
    "torch.Adamax": dict(weight_decay=DECAY, foreach=BOOL),
    "torch.RMSprop": dict(momentum=[0, 0.5], centered=BOOL, eps=[1e-3]),
    "torch.Adagrad": dict(lr_decay=[0, 0.01], initial_accumulator_value=[0, 0.5]),
    "torch.Adadelta": dict(weight_decay=DECAY, eps=[1e-2]),
    "torch.Adafactor": dict(weight_decay=DECAY),
    "torch.ASGD": dict(t0=[2, 1e6], lambd=[1e-4, 0.01]),
    "torch.Rprop": dict(step_sizes=[(1e-3, 0.1)]),
    "cerebras.Lion": dict(weight_decay=DECAY),
    "cerebras.Lamb": dict(weight_decay=DECAY),
    "emmental.BertAdam": dict(weight_decay=DECAY),
}


@dataclasses.dataclass(frozen=True)
class Warmup:
    steps: int

    def factor(self, step):
        return min(1.0, (step + 1) / self.steps)


@dataclasses.dataclass(frozen=True)
class Decay:
    steps: int

    def factor(self, step):
        return 1 / (1 + step / self.steps)


def draw_scheduler(rng, length):
    """(name, arguments), with boundaries anywhere in a run of this length."""

    def when():
        return rng.randint(2, length)

    cyclic = dict(base_lr=0.01, max_lr=0.1, step_size_up=when(), step_size_down=when())
    options = {
        "StepLR": dict(step_size=when(), gamma=0.7),
        "MultiStepLR": dict(milestones=sorted([when(), when()]), gamma=0.3),
        "ExponentialLR": dict(gamma=1 - rng.uniform(0.5, 3) / length),
        "ConstantLR": dict(factor=0.4, total_iters=when()),
        "LinearLR": dict(start_factor=0.2, end_factor=rng.choice([0.05, 1]), total_iters=when()),
        "PolynomialLR": dict(total_iters=when() + length // 2, power=rng.choice([0.5, 1, 2])),
        "CosineAnnealingLR": dict(T_max=when() + length // 2, eta_min=rng.choice([0, 0.002])),
        "CosineAnnealingWarmRestarts": dict(T_0=when(), T_mult=rng.choice([1, 2]), eta_min=0.001),
        "OneCycleLR": dict(max_lr=0.1, total_steps=length + 2, three_phase=rng.choice(BOOL)),
        "CyclicLR": cyclic | dict(mode=rng.choice(["triangular", "triangular2"])),
        "LambdaLR": dict(lr_lambda=rng.choice([Warmup, Decay])(when()).factor),
    }
    name = rng.choice(list(options))
    cycles = {"cycle_momentum": rng.random() < 0.4} if "Cycl" in name else {}
    return name, options[name] | cycles


def build_scheduler(case, optimizer):
    name, arguments = case
    if "schedulers" in arguments:
        parts = [build_scheduler(part, optimizer) for part in arguments["schedulers"]]
        return getattr(lrs, name)(optimizer=optimizer, **arguments | {"schedulers": parts})
    if "lr_lambda" in arguments:  # As a plain function, of which a file holds nothing.
        return lrs.LambdaLR(optimizer, lambda step: arguments["lr_lambda"](step))
    return getattr(lrs, name)(optimizer, **arguments)


@dataclasses.dataclass(frozen=True)
class Composition:
    optimizer: str
    arguments: dict
    second_group: int | None  # The update before which it is added.
    schedulers: list  # They step together.
    steps_per_epoch: int
    clipping: dict
    accumulate: int
    migrate_at: int
    total_steps: int
    from_file: bool
    tells_the_length: bool

    @classmethod
    def draw(cls, rng, may_start_late):
        length, every = rng.choice([30, 400, 3000]), rng.choice([1, 1, 1, 3])
        parts = [draw_scheduler(rng, length // every) for _ in range(rng.randint(2, 3))]
        milestones = sorted(rng.sample(range(1, length // every), len(parts) - 1))
        chain = "ChainedScheduler", dict(schedulers=parts)
        sequence = "SequentialLR", dict(schedulers=parts, milestones=milestones)
        schedulers = rng.choices([[], parts[:1], parts[:2], [chain], [sequence]], [1, 4, 1, 3, 3])[
            0
        ]
        migrate_at = rng.randint(1, length - 5 if may_start_late and rng.random() < 0.2 else 12)
        name = rng.choice(list(OPTIMIZERS))
        return cls(
            optimizer=name,
            arguments={key: rng.choice(values) for key, values in OPTIMIZERS[name].items()},
            second_group=rng.choice([None, 0, 0, rng.randint(1, migrate_at)]),
            schedulers=schedulers,
            steps_per_epoch=every if schedulers else 1,
            clipping=rng.choice([{}, {}, {"max_norm": 0.7}, {"clip_value": 0.5}]),
            accumulate=rng.choice([1, 1, 2, 3]),
            migrate_at=migrate_at,
            total_steps=length,
            from_file=rng.choice(BOOL),
            tells_the_length=rng.choice(BOOL),
        )


class TorchLoop:
    """A composition as a user's training loop."""

    def __init__(self, case):
        self.case, self.model, self.updates = case, net(), 0
        first = self.model if case.second_group is None else self.model[0]
        kind = reference(*case.optimizer.split("."))
        self.optimizer = kind(list(first.parameters()), lr=0.05, **case.arguments)
        self._add_group()
        self.schedulers = [build_scheduler(each, self.optimizer) for each in case.schedulers]

    def _add_group(self):
        if self.updates == self.case.second_group:
            self.optimizer.add_param_group({"params": list(self.model[2].parameters()), "lr": 0.02})

    def end_update(self):
        self.updates += 1
        if self.updates % self.case.steps_per_epoch == 0:
            for scheduler in self.schedulers:
                scheduler.step()
        self._add_group()

    def update(self):
        window, params, grads = self.case.accumulate, list(self.model.parameters()), []
        for call in range(self.updates * window, (self.updates + 1) * window):
            set_gradients(self.model, call)
            grads.append([p.grad for p in params])
        for p, *parts in zip(params, *grads, strict=True):
            p.grad = sum(parts) / window
        if "max_norm" in self.case.clipping:
            torch.nn.utils.clip_grad_norm_(params, **self.case.clipping)
        elif self.case.clipping:
            torch.nn.utils.clip_grad_value_(params, **self.case.clipping)
        self.optimizer.step()
        self.end_update()


def draw(seed, may_start_late):
    """A composition that torch can run to its end, its loop at the migration, and its rates."""
    rng = random.Random(seed)
    while True:
        case = Composition.draw(rng, may_start_late)
        try:
            dry, loop = TorchLoop(case), TorchLoop(case)
            for _ in range(case.migrate_at):
                dry.end_update()
            rates = torch_rates(dry.optimizer, dry.end_update, case.total_steps - case.migrate_at)
            for _ in range(case.migrate_at):
                loop.update()
        except (ValueError, KeyError, IndexError, ZeroDivisionError, RuntimeError):
            continue  # Such as a late group under a scheduler with a list for each group.
        if 0 <= rates.min() <= rates.max() < 1 and rates[:, :UPDATES].min() > 1e-4:
            return case, loop, rates


def migrate(case, loop, folder):
    """Passes what no object records, and then whatever an error asks for."""
    options = dict(case.clipping, accumulate=case.accumulate)
    known = dict(total_steps=case.total_steps)
    if case.tells_the_length:
        options |= known
    if case.steps_per_epoch > 1:
        options |= dict(steps_per_epoch=case.steps_per_epoch, step=case.migrate_at)
    elif not any("step" in state for state in loop.optimizer.state.values()):
        options |= dict(step=case.migrate_at)
    route = functools.partial(bridges.from_torch, loop.model, loop.optimizer, loop.schedulers)
    if case.from_file:
        schedulers = {f"scheduler{n}": each for n, each in enumerate(loop.schedulers)}
        path = save(folder / "run.pt", model=loop.model, optimizer=loop.optimizer, **schedulers)
        route = functools.partial(bridges.load, path)
        known |= dict(optimizer=case.optimizer, names=list(loop.model.state_dict()))
        if len(case.schedulers) == 1:
            known |= dict(scheduler=functools.partial(build_scheduler, case.schedulers[0]))
        # A file cannot show that a parameter without state is about to be trained.
        options |= dict(frozen=[])
    while True:
        run, error, _ = attempt(route, **options)
        asked = [name for name in known if name not in options and says(error, f"{name}=")]
        if not asked:
            return run, error
        options[asked[0]] = known[asked[0]]


def check(seed, folder, may_start_late, compiled):
    """Returns the refusal, if there is one."""
    case, loop, rates = draw(seed, may_start_late)
    try:
        run, error = migrate(case, loop, folder)
        if error is not None:
            assert not says(error, "damaged|different runs"), cause(error)
            return f"Seed {seed}: {cause(error)}"
        assert_rates(run, rates, case.migrate_at, calls=case.accumulate)
        first, start = case.migrate_at * case.accumulate, weights_of(loop.model)
        ours = advance(run, range(first, first + UPDATES * case.accumulate), compiled=compiled)
        for _ in range(UPDATES):
            loop.update()
        end = weights_of(loop.model)
        moved = max(np.abs(end[name] - start[name]).max() for name in end)
        for name in end:  # Each update may round a weight the other way.
            rounding = UPDATES * np.finfo(np.float32).eps
            np.testing.assert_allclose(ours.params[name], end[name], rounding, 1e-4 * moved)
    except Exception as failure:
        failure.add_note(f"Seed {seed}: {case}")
        raise
    return None


SLOW = [pytest.param(range(n, n + 40), marks=pytest.mark.slow) for n in range(100, 300, 40)]


@pytest.mark.parametrize("seeds", [range(8), *SLOW], ids=lambda seeds: f"from_{seeds[0]}")
def test_each_matches_torch_and_few_are_refused(seeds, tmp_path):
    is_slow = seeds[0] > 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        outcomes = [check(n, tmp_path, is_slow, compiled=is_slow and n % 8 == 0) for n in seeds]
    refusals = [outcome for outcome in outcomes if outcome is not None]
    assert len(refusals) <= len(seeds) // 8, "\n".join(refusals)
