"""A function that follows an outside counter is refused. One that reads constants is not."""

import argparse
import functools
import math
import types

import pytest
import torch
from torch.optim import lr_scheduler as lrs

from bridges.description.notes import Level, Question
from tests.bridges.schedulers.stepping import assert_goes_on, optimizer, stepped, translate

iter_num, warmup_iters = 5, 5


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.trainer = types.SimpleNamespace(global_step=40, max_steps=5)
        self.hparams = {"warmup": 5}
        self.register_buffer("progress", torch.tensor(0.1))

    @property
    def global_step(self):
        return self.trainer.global_step

    def by_counter(self, _):
        return min(1, (self.global_step + 1) / 100)

    def by_step(self, step):
        return min(1, step / self.hparams["warmup"] / self.trainer.max_steps)


class Reader:
    def __init__(self, model):
        self.model = model

    def __call__(self, _):
        return self.model.global_step / 100


def outside_functions():
    model, state, box, step, calls = Model(), {"n": 9, "step": 5}, [9], 40, 0
    factors = iter([0.5] * 99)

    def counting(_):
        nonlocal calls
        calls += 1
        return 1 / calls

    def helper():
        return model.global_step

    return {
        "attribute": lambda _: min(1, (model.global_step + 1) / 100),
        "beside the step": lambda t: 0.9**t * min(1, model.trainer.global_step / 100),
        "key beside the step": lambda t: 0.9**t * min(1, state["step"] / 100),
        "global": lambda t: 0.9**t * min(1, iter_num / 100),
        "variable": lambda _: step / 100,
        "key": lambda _: state["n"] / 100,
        "list": lambda _: box[0] / 100,
        "buffer": lambda _: model.progress.item(),
        "method": model.by_counter,
        "object": Reader(model),
        "partial": functools.partial(lambda m, _: m.global_step / 100, model),
        "default": lambda _, m=model: m.global_step / 100,
        "helper": lambda _: helper() / 100,
        "comprehension": lambda _: min(model.global_step / n for n in (100, 200)),
        "iterator": lambda _: next(factors),
        "writer": counting,
    }


@pytest.mark.parametrize("horizon", [None, 30])
@pytest.mark.parametrize("name", outside_functions())
def test_a_function_of_outside_state_is_refused(name, horizon):
    scheduler = stepped(lambda o: lrs.LambdaLR(o, outside_functions()[name]))
    with pytest.raises(Question, match=r"outside state.*rate="):
        translate(scheduler, horizon=horizon)


def constant_functions():
    model, args, n, scale, cuts = Model(), types.SimpleNamespace(steps=30, gamma=0.9), 5, 0.5, [7]

    steps, flags = 5, argparse.Namespace(scale=0.5)

    def copying(t):
        gamma = args.gamma
        return math.prod(gamma for _ in range(t))

    @functools.cache
    def cached(t):
        return 1 / (n + t)

    def helper(t):
        return math.cos(t / args.steps)

    return {
        "variable": lambda t: min(1, t / n),
        "global": lambda t: min(1, t / warmup_iters / 2),
        "scale": lambda _: scale,
        "default": lambda _, steps=5: 1 / steps,
        "settings": lambda t: args.gamma ** (t / args.steps),
        "list": lambda t: 0.1 ** sum(t >= cut for cut in cuts),
        "method": model.by_step,
        "helper": lambda t: helper(t) / 2,
        "cached": cached,
        "a length like the step": lambda t: 0.5 ** (t // steps),
        "command line": lambda _: flags.scale,
        "local copy": copying,
    }


@pytest.mark.parametrize("name", constant_functions())
def test_a_function_of_constants_continues(name):
    scheduler = stepped(lambda o: lrs.LambdaLR(o, constant_functions()[name]))
    assert_goes_on(translate(scheduler, horizon=30), scheduler)


def test_what_could_change_is_named_in_a_note():
    args = types.SimpleNamespace(gamma=0.9)
    scheduler = stepped(lambda o: lrs.MultiplicativeLR(o, lambda _: args.gamma))
    assert_goes_on(translate(scheduler, notes=(notes := [])), scheduler)
    assert [(note.level, "'args.gamma'" in note.text) for note in notes] == [
        (Level.ASSUMPTION, True)
    ]


def test_a_class_that_reads_its_trainers_counter_is_refused():
    class Own(lrs.LRScheduler):
        model = Model()

        def get_lr(self):
            return [rate * self.model.global_step / 100 for rate in self.base_lrs]

    with pytest.raises(Question, match=r"Own depends on 'self\.model\.global_step'"):
        translate(Own(optimizer()), 0, 30)


def test_a_value_that_has_changed_under_the_function_is_a_warning():
    loop = types.SimpleNamespace(scale=1.0)
    scheduler = stepped(lambda o: lrs.LambdaLR(o, lambda t: 0.9**t * loop.scale))
    for loop.scale, level in (1.0, Level.ASSUMPTION), (0.5, Level.WARNING):
        translate(scheduler, horizon=30, notes=(notes := []))
        assert min(note.level for note in notes) == level
