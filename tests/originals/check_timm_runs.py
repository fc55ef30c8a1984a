"""timm's schedulers, configs, checkpoints and averages, against timm itself."""

import argparse
import copy
import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from typer.testing import CliRunner

import bridges
import jaxoptim
from bridges.cli import app
from jaxoptim.dialects.timm.optimizers import NAMES
from tests.cases import jit_step
from tests.dialects.third_party import needs, third_party
from tests.originals.timm_script import Script, timm
from tests.originals.vision_transformer import VisionTransformer
from tests.schedules.test_transformers_schedules import assert_accurate

WARM = dict(warmup_t=4, warmup_lr_init=1e-3)
CYCLES = dict(t_initial=9, lr_min=2e-3, cycle_decay=0.7, cycle_limit=3)
SCHEDULERS = [
    ("CosineLRScheduler", dict(t_initial=30, **WARM)),
    ("CosineLRScheduler", dict(**CYCLES, **WARM, warmup_prefix=True, k_decay=0.6)),
    ("CosineLRScheduler", dict(t_initial=1, cycle_mul=3.0, cycle_limit=9)),
    ("CosineLRScheduler", dict(**CYCLES, cycle_mul=1.5, k_decay=2.0)),
    ("PolyLRScheduler", dict(**CYCLES, **WARM)),
    ("PolyLRScheduler", dict(**CYCLES, cycle_mul=2.0, power=2.5, k_decay=1.5)),
    ("TanhLRScheduler", dict(**CYCLES, **WARM)),
    ("TanhLRScheduler", dict(**CYCLES, **WARM, warmup_prefix=True, lb=-6.0, ub=4.0)),
    ("StepLRScheduler", dict(decay_t=2.4, decay_rate=0.97, **WARM)),
    ("StepLRScheduler", dict(decay_t=7, decay_rate=0.5, **WARM, warmup_prefix=False)),
    ("MultiStepLRScheduler", dict(decay_t=[3, 10, 10, 20.5], decay_rate=0.5, **WARM)),
    ("MultiStepLRScheduler", dict(decay_t=[9, 14, 4, 20, 2], decay_rate=0.5)),
    *[
        (
            "WSDLRScheduler",
            dict(t_initial=20, decay_t=9, lr_min=2e-3, decay_fn=shape, **WARM) | more,
        )
        for shape, more in {
            "linear": dict(stable_fn="rsqrt"),
            "1-sqrt": {},
            "cosine": dict(stable_fn="power", stable_power=2.0, stable_timescale=2.5),
            "power": dict(decay_power=2.0),
            "exp": dict(decay_ratio=0.2),
        }.items()
    ],
]
every_scheduler = pytest.mark.parametrize(("name", "arguments"), SCHEDULERS)


class Loop:
    """A loop of one's own, with epochs of 3 updates. A late one passes the step that has ended."""

    def __init__(self, name, arguments, is_late=False):
        self.model, self.updates, self.is_late = torch.nn.Linear(2, 2), 0, is_late
        groups = [{"params": [self.model.weight], "lr_scale": 0.5}, {"params": [self.model.bias]}]
        self.optimizer = torch.optim.AdamW(groups, lr=0.1)
        self.build = lambda optimizer: getattr(timm.scheduler, name)(optimizer, **arguments)
        self.objects = self.model, self.optimizer, self.build(self.optimizer)

    def train(self, steps):
        rates, scheduler = [], self.objects[2]
        for _ in range(steps):
            rates.append([group["lr"] for group in self.optimizer.param_groups])
            self.model(torch.ones(2)).sum().backward()
            self.optimizer.step()
            self.updates += 1
            scheduler.step_update(self.updates - self.is_late)
            if self.updates % 3 == 0:
                scheduler.step(self.updates // 3 - self.is_late)
        return np.array(rates)

    def save(self, path):
        keys = "model", "optimizer", "lr_scheduler"
        torch.save({k: each.state_dict() for k, each in zip(keys, self.objects, strict=True)}, path)
        return path


def rates_of(run, steps):
    at = run.step + np.arange(steps)
    return np.stack([run.recipe.rate(name, at) for name in ("weight", "bias")], 1)


@every_scheduler
def test_closed_forms_on_the_host_and_in_float32(name, arguments):
    _, optimizer, scheduler = Loop(name, arguments).objects
    wanted = [scheduler.step(t) or optimizer.param_groups[0]["lr"] for t in range(130)]
    rate = jaxoptim.schedule(name, "timm", lr=0.1, lr_scale=0.5, **arguments)
    assert_accurate(name, rate, wanted)


def test_a_long_run_in_float32():
    arguments = dict(t_initial=2 * 10**8, warmup_t=10**7, cycle_mul=1.7, cycle_limit=3)
    scheduler = Loop("CosineLRScheduler", arguments).objects[2]
    at = np.array([10**7 - 1, 10**7, 2 * 10**8 - 1, 2 * 10**8, 10**9, 2**31 - 1])
    rate = jaxoptim.schedule("CosineLRScheduler", "timm", lr=0.1, **arguments)
    wanted = [scheduler._get_lr(int(t))[0] for t in at]
    np.testing.assert_allclose(jax.jit(rate)(jnp.asarray(at)), wanted, rtol=0, atol=1e-7)


@pytest.mark.parametrize("by_epoch", [True, False])
@every_scheduler
def test_live_from_a_file_and_back(name, arguments, by_epoch, tmp_path):
    arguments = arguments | {"t_in_epochs": by_epoch}
    loop, fresh = Loop(name, arguments), Loop(name, arguments)
    loop.train(7)
    options = {"steps_per_epoch": 3} if by_epoch else {}
    runs = [bridges.from_torch(*loop.objects, **options)]
    runs.append(bridges.load(loop.save(tmp_path / "run.pt"), **options))
    bridges.to_torch(runs[1], *fresh.objects)
    fresh.updates, wanted = 7, loop.train(90)
    np.testing.assert_allclose(fresh.train(90), wanted, rtol=0, atol=1e-13)
    for run in runs:
        np.testing.assert_allclose(rates_of(run, 90), wanted, rtol=0, atol=1e-13)


@pytest.mark.parametrize("by_epoch", [True, False])
def test_a_loop_that_passes_the_step_that_has_ended_keeps_its_delay(by_epoch):
    arguments = SCHEDULERS[0][1] | {"t_in_epochs": by_epoch}
    loop, fresh = (Loop("CosineLRScheduler", arguments, is_late=True) for _ in range(2))
    loop.train(7)
    run = bridges.from_torch(*loop.objects, steps_per_epoch=3)
    bridges.to_torch(run, *fresh.objects)
    fresh.updates, wanted = 7, loop.train(41)
    np.testing.assert_allclose([rates_of(run, 41), fresh.train(41)], [wanted] * 2, atol=1e-13)
    if by_epoch:  # At an epoch's end, the step may also just be due.
        with pytest.warns(jaxoptim.MigrationWarning, match="one epoch late"):
            bridges.from_torch(*loop.objects, steps_per_epoch=3)


def test_noise_is_listed_or_refused(tmp_path):
    loop = Loop("CosineLRScheduler", dict(t_initial=30, noise_range_t=[1, 8]))
    loop.train(7)
    path, lengths = loop.save(tmp_path / "run.pt"), dict(steps_per_epoch=3, total_steps=40)
    with pytest.raises(jaxoptim.MigrationError, match=r"noise.*total_steps="):
        bridges.from_torch(*loop.objects, steps_per_epoch=3)
    with pytest.raises(jaxoptim.MigrationError, match=r"noise.*scheduler="):
        bridges.load(path, **lengths)
    runs = [bridges.from_torch(*loop.objects, **lengths)]
    runs.append(bridges.load(path, scheduler=loop.build, **lengths))
    np.testing.assert_allclose([rates_of(run, 33) for run in runs], [loop.train(33)] * 2, 1e-12)


def test_what_cannot_be_known_is_asked():
    loop = Loop(*SCHEDULERS[0])
    loop.train(7)
    with pytest.raises(jaxoptim.MigrationError, match="steps_per_epoch="):
        bridges.from_torch(*loop.objects)
    with pytest.raises(jaxoptim.MigrationError, match="At epoch 7"):
        bridges.from_torch(*loop.objects, steps_per_epoch=1)
    plateau = timm.scheduler.PlateauLRScheduler(loop.optimizer)
    with pytest.raises(jaxoptim.MigrationError, match="metric"):
        bridges.from_torch(loop.model, loop.optimizer, plateau)


def difference(ours, theirs):
    return max(
        np.abs(ours[name] - p.detach().numpy()).max() for name, p in theirs.named_parameters()
    )


@pytest.mark.parametrize("on_updates", [False, True])
def test_a_vit_continues_in_flax_from_its_checkpoint_alone(on_updates, tmp_path):
    script = Script(tmp_path, sched_on_updates=on_updates, model_ema_warmup=on_updates)
    script.train(epochs=2)
    model = VisionTransformer(nnx.Rngs(0))
    with warnings.catch_warnings(action="error"):
        run = bridges.load(tmp_path / "last.pth.tar", like=model)
    graph = nnx.graphdef(model)

    @jax.jit
    def advance(params, state, images, labels):
        def loss_of(params):
            logits = nnx.merge(graph, params)(images.transpose(0, 2, 3, 1))
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        loss, grads = jax.value_and_grad(loss_of)(params)
        return loss, *jaxoptim.step(run.tx, grads, state, params)

    params, state, losses = run.params, run.opt_state, []
    for step in range(run.step, run.step + 30):
        loss, params, state = advance(params, state, *(x.numpy() for x in script.batch(step)))
        losses.append(loss)
    wanted = script.train(epochs=6)
    assert (len(wanted), len(run.recipe.groups)) == (30, 10)
    print("largest difference of the loss:", np.abs(np.array(losses) - wanted).max())
    np.testing.assert_allclose(losses, wanted, rtol=0, atol=1e-4)

    back = Script(tmp_path, sched_on_updates=on_updates, model_ema_warmup=on_updates)
    run = dataclasses.replace(run, params=params, opt_state=state, step=40)
    bridges.to_torch(run, back.model, back.optimizer, back.scheduler, average=back.ema)
    images, _ = script.batch(0)
    np.testing.assert_allclose(back.ema(images).data, script.ema(images).data, rtol=0, atol=1e-4)
    back.epoch = script.epoch
    np.testing.assert_allclose(back.train(epochs=1), script.train(epochs=1), rtol=0, atol=1e-4)


def assert_follows(script, run):
    """Both take the same gradients for two epochs."""
    advance, params, state = jit_step(run.tx), run.params, run.opt_state
    script.train(epochs=2)
    for grads in script.gradients[run.step :]:
        params, state = advance(grads, state, params)
    assert difference(params, script.model) < 2e-6
    if script.args.model_ema:
        assert difference(jaxoptim.averaged_params(state, params), script.ema.module) < 2e-6


FLAGS = [
    dict(sched="step", decay_epochs=1.2, decay_rate=0.5, clip_mode="value", clip_grad=0.01),
    dict(sched="multistep", decay_milestones=[2, 4], sched_on_updates=True, weight_decay=0.0),
    dict(sched="poly", decay_rate=0.9, warmup_prefix=True, clip_mode="agc", clip_grad=0.02),
    dict(sched="tanh", epochs=2, lr_cycle_limit=3, lr_cycle_mul=2.0, cooldown_epochs=2),
    dict(sched="wsd", epochs=5, decay_epochs=0.6, sched_on_updates=True, opt="lamb"),
    dict(sched="rsqrt", epochs=5, decay_epochs=2, warmup_prefix=True, opt="lookahead_nadamw"),
    dict(sched="constant", opt="sgd", layer_decay=None, model_ema=False),
]


@pytest.mark.parametrize("flags", FLAGS, ids=lambda flags: flags["sched"])
def test_each_schedule_and_clipping_from_the_checkpoint_and_the_config(flags, tmp_path):
    script, path, options = Script(tmp_path, depth=1, **flags), tmp_path / "last.pth.tar", {}
    script.train(epochs=2)
    if flags.get("opt") == "sgd":
        with pytest.raises(jaxoptim.MigrationError, match="steps_per_epoch="):
            bridges.load(path)
        options = {"steps_per_epoch": 5}
    run = bridges.load(path, **options)
    layers = [["cls_token", "pos_embed", "patch_embed.*"], ["blocks.0.*", "norm.*"]]
    recipe = jaxoptim.read_config(script.args, steps_per_epoch=5, layers=layers)
    assert recipe.epochs == script.total_epochs
    for name in run.params:
        np.testing.assert_array_equal(*(r.rate(name, np.arange(80)) for r in (recipe, run.recipe)))
    # This refuses a recipe whose settings or weight decay differ from the saved ones.
    under_recipe = bridges.load(path, recipe=recipe, step=10)
    assert_follows(script, under_recipe if flags["sched"] in ("step", "poly") else run)
    for key in "max_norm", "clip_value", "adaptive_clip", "average":
        assert getattr(run.recipe, key) == getattr(under_recipe.recipe, key)


def test_the_command_checks_the_schedule_and_keeps_or_drops_the_average(tmp_path):
    Script(tmp_path, depth=1, layer_decay=None).train(epochs=2)
    for flags, decay in ([], 0.9), (["--average", "none"], None):
        paths = [str(tmp_path / name) for name in ("last.pth.tar", "out")]
        result = CliRunner().invoke(app, ["migrate", *paths, "--overwrite", *flags])
        assert result.exit_code == 0, result.output
        average = jaxoptim.restore(paths[1]).recipe.average
        assert (average and average.decay) == decay


def test_a_recovery_file_is_from_within_an_epoch(tmp_path):
    script = Script(tmp_path, depth=1, recovery_interval=3)
    script.train(epochs=2)
    with pytest.raises(jaxoptim.MigrationError, match="steps_per_epoch="):
        bridges.load(path := tmp_path / "recovery-1-2.pth.tar")
    assert_follows(script, bridges.load(path, steps_per_epoch=5))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("ModelEma", {}),
        ("ModelEmaV2", {}),
        ("ModelEmaV3", dict(update_after_step=9, use_warmup=True, warmup_gamma=2, min_decay=0.3)),
    ],
)
def test_live_averages(name, arguments):
    loop = Loop(*SCHEDULERS[0])
    ema = getattr(timm.utils, name)(loop.model, decay=0.6, **arguments)
    fresh, grads = copy.deepcopy(ema), []

    def train(steps):
        for _ in range(steps):
            loop.train(1)
            grads.append({n: p.grad.numpy().copy() for n, p in loop.model.named_parameters()})
            ema.update(loop.model, *[loop.updates] * bool(arguments))

    train(7)
    run = bridges.from_torch(*loop.objects, steps_per_epoch=3, average=ema)
    train(14)
    advance, params, state = jit_step(run.tx), run.params, run.opt_state
    for each in grads[7:]:
        params, state = advance(each, state, params)
    run = dataclasses.replace(run, params=params, opt_state=state, step=21)
    saved = bridges.to_torch(run, copy.deepcopy(loop.model), average=fresh)["average"]
    torch.testing.assert_close(saved, getattr(ema, "ema", ema).state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", NAMES)
def test_each_name_stands_for_timms_class_and_settings(name):
    config = dict(opt=name, lr=0.01, weight_decay=0.05, momentum=0.8, sched="none")
    model = torch.nn.Linear(2, 2)
    optimizer = timm.optim.create_optimizer(argparse.Namespace(**config), model)
    (ours,) = jaxoptim.read_config(config).groups
    theirs = bridges.from_torch(model, optimizer).recipe.group_of("weight")
    entry = jaxoptim.core.registry.OPTIMIZERS.find(theirs.optimizer, theirs.source)
    assert (ours.source, ours.optimizer) == (theirs.source, theirs.optimizer)
    for key in entry.spelling.keys() & theirs.arguments.keys() - {"max_lr_snapshot"}:
        assert ours.arguments.get(key, entry.default(key)) == theirs.arguments[key], key


REAL = third_party("other_configs.json")


@needs(REAL)
def test_real_configs_give_timms_rates():
    configs = [each["content"] for each in REAL if each["format"] == "timm"]
    assert configs
    for config in configs:
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=config["lr"])
        scheduler, epochs = timm.scheduler.create_scheduler(argparse.Namespace(**config), optimizer)
        with warnings.catch_warnings(action="error"):
            recipe = jaxoptim.read_config(config, steps_per_epoch=7)
        wanted = np.repeat([scheduler._get_lr(epoch)[0] for epoch in range(epochs)], 7)
        np.testing.assert_allclose(recipe.rate("w", np.arange(recipe.total_steps)), wanted, 1e-9)


def test_radam_legacy_is_refused_by_name(tmp_path):
    Script(tmp_path, depth=1, opt="radamlegacy").train(1)
    content = torch.load(tmp_path / "last.pth.tar", weights_only=False)
    torch.save({key: content[key] for key in ("state_dict", "optimizer")}, tmp_path / "bare.pt")
    for file, given in ("last.pth.tar", None), ("bare.pt", None), ("bare.pt", "RAdamLegacy"):
        with pytest.raises(jaxoptim.MigrationError, match=r"timm\.RAdamLegacy"):
            bridges.load(tmp_path / file, optimizer=given)


def test_the_saved_args_identify_a_class_that_saves_torchs_keys(tmp_path):
    Script(tmp_path, depth=1, opt="sgdw").train(1)
    content = torch.load(path := tmp_path / "last.pth.tar", weights_only=False)
    for group in content["optimizer"]["param_groups"]:  # timm 0.9 had none of these.
        for key in "caution", "corrected_weight_decay", "max_lr_snapshot":
            group.pop(key, None)
    torch.save(content, path)
    assert bridges.load(path, steps_per_epoch=5).recipe.groups[0].optimizer == "SGDW"
