"""The rate continues as in torch, or the migration says why it cannot."""

import functools
import math
import types

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as lrs
from torch.optim.swa_utils import SWALR

import bridges
import jaxoptim
from tests.bridges.lockstep import (
    advance,
    assert_continues,
    assert_rates,
    assert_weights,
    attempt,
    cause,
    cautioned,
    each,
    each_route,
    net,
    quietly,
    refused,
    route,
    save,
    says,
    set_gradients,
    torch_rates,
    train,
    two_groups,
    weights_of,
    with_remedies,
)


def adamw(lr=0.1, grouped=False):
    model = net()
    params = two_groups(model, lr=lr / 4) if grouped else model.parameters()
    return model, torch.optim.AdamW(params, lr)


def nano_gpt(update):
    if update < 6:
        return 0.1 * (update + 1) / 7
    if update > 30:
        return 0.01
    return 0.01 + 0.09 * (1 + math.cos(math.pi * (update - 6) / 24)) / 2


BY_HAND = {
    "nanoGPT": nano_gpt,
    "CleanRL": lambda update: 0.1 * (1 - (update // 3) / 20),
    "a list of rates": lambda update: [0.1, 0.03, 0.01][min(update // 5, 2)],
    "a Schedule": jaxoptim.schedule("ExponentialLR", lr=0.1, gamma=0.9),
}


def setting(optimizer, rate, ratios=(1, 0.25)):
    def set_rate(update):
        for group, ratio in zip(optimizer.param_groups, ratios, strict=False):
            group["lr"] = float(rate(update)) * ratio

    return set_rate


@each_route
def test_a_run_without_a_scheduler_says_that_its_rate_stays(way, tmp_path):
    model, optimizer = adamw()
    train(model, optimizer, before=setting(optimizer, nano_gpt))
    assert cautioned(quietly(route(way, tmp_path, model, optimizer)), r"\brate=")


@each_route
@pytest.mark.parametrize("set_before_saving", [False, True])
@each("rate", BY_HAND)
def test_a_rate_set_by_hand_continues(rate, set_before_saving, way, tmp_path):
    model, optimizer = adamw(grouped=True)
    train(model, optimizer, steps=range(5), before=(set_rate := setting(optimizer, rate)))
    if set_before_saving:
        set_rate(5)
    migrate = functools.partial(route(way, tmp_path, model, optimizer), rate=rate)
    run = with_remedies(migrate, total_steps=40)
    assert not cautioned(run, r"\brate=")
    expected = np.outer([1, 0.25], [float(rate(update)) for update in range(5, 40)])
    assert_rates(run, expected, first=5)
    assert_continues([run], model, optimizer, steps=range(5, 8), before=set_rate)


def test_nanogpts_file_continues_and_survives_a_save(tmp_path):
    model, optimizer = adamw()
    train(model, optimizer, steps=range(8), before=(set_rate := setting(optimizer, nano_gpt)))
    set_rate(8)
    weights = {f"_orig_mod.{name}": tensor for name, tensor in model.state_dict().items()}
    config = dict(learning_rate=0.1, decay_lr=True, warmup_iters=6, lr_decay_iters=30, min_lr=0.01)
    others = dict(iter_num=8, best_val_loss=torch.tensor(2.5), config=config, model_args={"n": 2})
    path = save(tmp_path / "ckpt.pt", model=weights, optimizer=optimizer, **others)
    jaxoptim.save(tmp_path / "out", quietly(bridges.load, path, rate=nano_gpt, total_steps=40))
    run = jaxoptim.restore(tmp_path / "out")
    assert_continues([run], model, optimizer, steps=range(8, 18), before=set_rate)


@each_route
def test_a_function_that_misses_the_saved_rate_is_not_taken_silently(way, tmp_path):
    model, optimizer = adamw()
    train(model, optimizer, before=setting(optimizer, nano_gpt))
    migrate = route(way, tmp_path, model, optimizer)
    _, error, warned = attempt(migrate, rate=lambda n: 3 * nano_gpt(n), total_steps=40)
    assert any(says(message, "rate") for message in [error or "", *warned])


class Ramps:
    """A framework's own scheduler, which is none of torch's."""

    def __init__(self, optimizer):
        self.optimizer, self.done = optimizer, 0

    def rate(self, update):
        return 0.1 * (1 - update / 20)

    def step(self):
        self.done += 1
        self.optimizer.param_groups[0]["lr"] = self.rate(self.done)


FOREIGN = {
    "NeMo": ("lr_scheduler", dict(max_lr=0.1, min_lr=0.0, lr_decay_steps=20, num_steps=4)),
    "Megatron": ("opt_param_scheduler", dict(max_lr=0.1, lr_decay_style="linear", num_steps=4)),
    "DeepSpeed": ("lr_scheduler", dict(last_batch_iteration=3)),
    "timm": ("scheduler", dict(param_group_field="lr", base_values=[0.1], t_initial=20)),
    "pytorch_warmup": ("warmup_scheduler", dict(last_step=4, lrs=[0.1], warmup_params=[{"n": 9}])),
}


@each("foreign", FOREIGN)
def test_a_saved_scheduler_of_another_class_is_refused_by_its_key(foreign, tmp_path):
    model, optimizer = adamw()
    train(model, optimizer, (ramps := Ramps(optimizer)).step)
    path = save(tmp_path / "run.pt", model=model, optimizer=optimizer, **dict([foreign]))
    with refused(foreign[0], r"\brate="):
        bridges.load(path)
    assert bridges.load(path, scheduler=False).recipe.rate("0.weight", 15) == ramps.rate(4)
    run = quietly(bridges.load, path, rate=ramps.rate, total_steps=20)
    assert_continues([run], model, optimizer, ramps.step, range(4, 7))


NO_STATE = {
    "None": dict(lr_scheduler=None),
    "a name": dict(scheduler="constant"),
    "an empty dict": dict(lr_scheduler={}),
    "a config": dict(config={"lr_scheduler": {"name": "constant", "warmup": 0}, "seed": 1}),
}


@each("others", NO_STATE)
def test_a_key_that_holds_no_schedulers_state_does_not_stop_the_load(others, tmp_path):
    train(*(objects := adamw()))
    path = save(tmp_path / "run.pt", model=objects[0], optimizer=objects[1], **others)
    assert bridges.load(path).step == 4


def chained(*parts):
    return lambda optimizer: lrs.ChainedScheduler([part(optimizer) for part in parts])


def sequential(milestones, *parts):
    return lambda o: lrs.SequentialLR(o, [part(o) for part in parts], milestones)


def torchs(name, *arguments, **keywords):
    return lambda optimizer: getattr(lrs, name)(optimizer, *arguments, **keywords)


CYCLIC = torchs("CyclicLR", 0.01, 0.1, 300, cycle_momentum=False)
ONE_CYCLE = torchs("OneCycleLR", 0.1, 4100, cycle_momentum=False)
LATE_CUT = torchs("MultiStepLR", [1500], 0.1)
LONG = {
    "restarts then a cut": chained(torchs("CosineAnnealingWarmRestarts", 700), LATE_CUT),
    "a cut then restarts": chained(LATE_CUT, torchs("CosineAnnealingWarmRestarts", 700)),
    "cyclic then a late step": chained(CYCLIC, torchs("StepLR", 2500, 0.5)),
    "cosine with a floor and a cut": chained(torchs("CosineAnnealingLR", 3000, 0.02), LATE_CUT),
    "cosine past its end and a cut": chained(torchs("CosineAnnealingLR", 1200), LATE_CUT),
    "cyclic then cosine": chained(CYCLIC, torchs("CosineAnnealingLR", 2000)),
    "cosine then cyclic": chained(torchs("CosineAnnealingLR", 2000), CYCLIC),
    "one cycle then a decay": chained(ONE_CYCLE, torchs("ExponentialLR", 0.999)),
    "a late sequence": sequential(
        [1200, 2600], torchs("LinearLR", 0.1, 1, 1200), CYCLIC, torchs("PolynomialLR", 900)
    ),
}


@each_route
@each("build", LONG)
def test_a_schedule_is_right_for_the_whole_run(build, way, tmp_path):
    model, optimizer = adamw()
    train(model, optimizer, (scheduler := build(optimizer)).step)
    migrate = route(way, tmp_path, model, optimizer, scheduler)
    runs = [with_remedies(migrate, total_steps=4000), migrate(total_steps=4000)]
    rates = torch_rates(optimizer, scheduler.step, 3996)
    for run in runs:
        assert_rates(run, rates, first=4)


def warm_up(update):
    return min(1, (update + 1) / 100)


def _attribute(model, optimizer):
    model.global_step = 0
    return lambda _: warm_up(model.global_step), lambda n: setattr(model, "global_step", n)


def _closure(model, optimizer):
    progress = {"updates": 0}
    return lambda _: warm_up(progress["updates"]), lambda n: progress.update(updates=n)


def _optimizers_count(model, optimizer):
    return lambda _: warm_up(int(optimizer.state.get(model[0].bias, {}).get("step", 0))), id


def _argument_and_state(model, optimizer):
    loop = types.SimpleNamespace(updates=0)
    return lambda n: warm_up((n + loop.updates) / 2), lambda n: setattr(loop, "updates", n)


OUTSIDE_STATE = {
    "an attribute": _attribute,
    "a closure": _closure,
    "the optimizers count": _optimizers_count,
    "its argument too": _argument_and_state,
}


@pytest.mark.parametrize("options", [{}, {"total_steps": 300}], ids=["bare", "total_steps"])
@each("reader", OUTSIDE_STATE)
def test_a_lambda_that_reads_outside_state_is_right_or_points_to_rate(reader, options):
    model, optimizer = adamw()
    factor, report = reader(model, optimizer)
    scheduler = lrs.LambdaLR(optimizer, factor)
    for update in range(4):
        train(model, optimizer, steps=[update])
        report(update + 1)
        scheduler.step()
    run, error, _ = attempt(bridges.from_torch, model, optimizer, scheduler, **options)
    if says(error, "total_steps=") and not says(error, r"\brate="):
        run, error, _ = attempt(bridges.from_torch, model, optimizer, scheduler, total_steps=300)
    if error is not None:
        assert says(error, r"\brate="), cause(error)
        rate = dict(rate=lambda update: 0.1 * warm_up(update), total_steps=300)
        run = bridges.from_torch(model, optimizer, **rate)
    assert_rates(run, np.array([[0.1 * warm_up(update) for update in range(4, 300)]]), first=4)


def test_a_lambda_may_read_its_settings_from_outside():
    model, optimizer = adamw()
    config = types.SimpleNamespace(warmup=100, epochs=4)
    scheduler = lrs.LambdaLR(optimizer, lambda n: min(1, (n + 1) / config.warmup))
    train(model, optimizer, scheduler.step)
    run = quietly(bridges.from_torch, model, optimizer, scheduler, total_steps=300)
    assert_rates(run, torch_rates(optimizer, scheduler.step, 296), first=4)


def times(count, scheduler):
    return lambda: [scheduler.step() for _ in range(count)]


SEVERAL_STEPS = {
    "4 processes": (4, torchs("CosineAnnealingLR", 80)),
    "2 processes": (2, torchs("OneCycleLR", 0.1, 100)),
    "3 processes": (3, sequential([20], torchs("LinearLR", 0.1, 1, 20), torchs("StepLR", 4, 0.8))),
}


@each_route
@each("case", SEVERAL_STEPS)
def test_a_scheduler_that_steps_several_times_per_update(case, way, tmp_path):
    count, build = case
    model, optimizer = adamw()
    train(model, optimizer, after := times(count, scheduler := build(optimizer)), range(5))
    migrate = route(way, tmp_path, model, optimizer, scheduler)
    with refused(f"scheduler_steps_per_update={count}"):
        migrate()
    run = quietly(migrate, scheduler_steps_per_update=count)
    assert (run.step, run.updates) == (5, 5)
    assert_continues([run], model, optimizer, after, range(5, 10))
    assert_rates(run, torch_rates(optimizer, after, 10), first=10)


@each_route
def test_several_scheduler_steps_per_update_without_a_step_count(way, tmp_path):
    optimizer = torch.optim.SGD((model := net()).parameters(), 0.1, momentum=0.9)
    scheduler = lrs.LambdaLR(optimizer, factor := lambda n: 1 if n < 13 else 13 / n)
    train(model, optimizer, after := times(2, scheduler))
    options = {"scheduler": lambda o: lrs.LambdaLR(o, factor)} if way == "file" else {}
    migrate = route(way, tmp_path, model, optimizer, scheduler)
    run = migrate(scheduler_steps_per_update=2, total_steps=30, **options)
    assert run.step == 4
    assert_rates(run, torch_rates(optimizer, after, 26), first=4)


def test_a_scheduler_with_several_steps_per_update_exports_its_own_position():
    def build():
        model, optimizer = adamw()
        return model, optimizer, lrs.CosineAnnealingLR(optimizer, 80)

    model, optimizer, scheduler = build()
    train(model, optimizer, times(4, scheduler))
    run = bridges.from_torch(model, optimizer, scheduler, scheduler_steps_per_update=4)
    back = bridges.to_torch(advance(run, range(4, 6)), *build())
    assert back["scheduler"]["last_epoch"] == 24


@each_route
def test_a_count_of_scheduler_steps_that_does_not_fit_is_refused(way, tmp_path):
    model, optimizer = adamw()
    train(model, optimizer, times(4, scheduler := lrs.CosineAnnealingLR(optimizer, 80)))
    with refused("scheduler_steps_per_update"):
        route(way, tmp_path, model, optimizer, scheduler)(scheduler_steps_per_update=3)


def test_a_scheduler_that_steps_after_each_micro_batch_loads_with_an_accumulation(tmp_path):
    model, optimizer = adamw()
    scheduler = lrs.CosineAnnealingLR(optimizer, 40)

    def micro_batches(calls):
        for call in calls:
            earlier = [p.grad if call % 2 else 0 for p in model.parameters()]
            set_gradients(model, call)
            for p, grad in zip(model.parameters(), earlier, strict=True):
                p.grad = grad + p.grad / 2
            if call % 2:
                optimizer.step()
            scheduler.step()

    with pytest.warns(UserWarning, match="before"):
        micro_batches(range(8))
    accumulate = jaxoptim.Accumulation(2, schedule_clock="call")
    migrations = [route(way, tmp_path, model, optimizer, scheduler) for way in ("live", "file")]
    runs, start = [migrate(accumulate=accumulate) for migrate in migrations], weights_of(model)
    micro_batches(range(8, 14))
    for run in runs:
        assert_weights(advance(run, range(8, 14)).params, start, weights_of(model))


CONFIRMED = {
    "SWALR": lambda optimizer: SWALR(optimizer, 0.01, anneal_epochs=20),
    "StepLR": torchs("StepLR", 3, 0.5),
    "CosineAnnealingLR": torchs("CosineAnnealingLR", 50),
}


@pytest.mark.parametrize("name", CONFIRMED)
def test_naming_the_saved_scheduler_works_where_the_loop_changed_the_rate(name, tmp_path):
    model, optimizer = adamw()
    train(model, optimizer, (scheduler := CONFIRMED[name](optimizer)).step)
    optimizer.param_groups[0]["lr"] /= 2
    migrate = route("file", tmp_path, model, optimizer, scheduler)
    runs = [with_remedies(migrate, scheduler=name, total_steps=40)]
    runs.append(migrate(scheduler=name, total_steps=40))
    rates = torch_rates(optimizer, scheduler.step, 36)
    for run in runs:
        assert_rates(run, rates, first=4)


class Positionless:
    """As timm's schedulers: the loop passes the position, and the object keeps none."""

    def __init__(self, optimizer):
        self.optimizer, self.base_values = optimizer, [0.1]

    def step(self, epoch, metric=None):
        self.optimizer.param_groups[0]["lr"] = nano_gpt(epoch)


class NeedsLoss(Positionless):
    def step(self, loss):
        self.optimizer.param_groups[0]["lr"] = 0.1 * min(loss, 1)


class OtherMethod:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def adjust_learning_rate(self, iteration):
        self.optimizer.param_groups[0]["lr"] = nano_gpt(iteration)


@pytest.mark.parametrize("kind", [Positionless, NeedsLoss, OtherMethod])
def test_a_scheduler_that_cannot_be_replayed_points_to_rate(kind):
    model, optimizer = adamw()
    train(model, optimizer, before=(set_rate := setting(optimizer, nano_gpt)))
    for options in ({}, {"total_steps": 40}):
        with refused(kind.__name__, r"\brate="):
            bridges.from_torch(model, optimizer, kind(optimizer), **options)
    run = bridges.from_torch(model, optimizer, rate=nano_gpt, total_steps=40)
    assert_continues([run], model, optimizer, steps=range(4, 7), before=set_rate)


LATE_GROUP = {
    "StepLR": torchs("StepLR", 3, 0.5),
    "LinearLR": torchs("LinearLR", 0.2, 1, 12),
    "ExponentialLR": torchs("ExponentialLR", 0.9),
    "CosineAnnealingLR": torchs("CosineAnnealingLR", 50),
    "a chain": chained(torchs("ConstantLR", 0.5, 9), torchs("MultiStepLR", [2, 7], 0.5)),
}


def with_late_group(build, seed=0):
    model = net(seed=seed)
    scheduler = build(optimizer := torch.optim.AdamW(model[0].parameters(), 0.1))
    train(model, optimizer, scheduler.step, range(4))
    optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.03})
    train(model, optimizer, scheduler.step, range(4, 6))
    return model, optimizer, scheduler


@each_route
@each("build", LATE_GROUP)
def test_a_group_that_was_added_late_continues_and_goes_back(build, way, tmp_path):
    model, optimizer, scheduler = with_late_group(build)
    run = with_remedies(route(way, tmp_path, model, optimizer, scheduler), total_steps=40)
    assert_continues([run], model, optimizer, scheduler.step, range(6, 9))
    bridges.to_torch(advance(run, range(6, 9)), *(back := with_late_group(build, seed=1)))
    rates = torch_rates(optimizer, scheduler.step, 30)
    assert_rates(run, rates, first=9)
    np.testing.assert_allclose(torch_rates(back[1], back[2].step, 30), rates, rtol=1e-5)


@pytest.mark.parametrize("strategy", ["cos", "linear"])
def test_swalr_as_torch_saved_it_until_2_9(strategy, tmp_path):
    model, optimizer = adamw()
    train(model, optimizer, (scheduler := SWALR(optimizer, 0.01, 20, strategy)).step)
    state = {key: value for key, value in vars(scheduler).items() if key != "optimizer"}
    state.pop("_anneal_strategy", None)
    path = save(tmp_path / "run.pt", model=model, optimizer=optimizer, scheduler=state)
    run = with_remedies(functools.partial(bridges.load, path), total_steps=40)
    assert_rates(run, torch_rates(optimizer, scheduler.step, 36), first=4)


def test_a_file_says_that_it_lacks_a_cyclic_schedulers_function(tmp_path):
    model, optimizer = adamw()
    build = torchs("CyclicLR", 0.01, 0.1, 5, scale_fn=lambda cycle: 1 / cycle)
    train(model, optimizer, (scheduler := build(optimizer)).step)
    migrate = route("file", tmp_path, model, optimizer, scheduler)
    assert cautioned(migrate(), "scale_fn", "scheduler=")
    run = migrate(scheduler=build, total_steps=40)
    assert_rates(run, torch_rates(optimizer, scheduler.step, 36), first=4)
