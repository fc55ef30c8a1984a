"""Checkpoints that Lightning really wrote, each continued beside the run that wrote it."""

import argparse
import functools
import pathlib

import pytest
import torch
from torch.optim import lr_scheduler as lrs

import bridges
from tests.bridges.lockstep import (
    advance,
    assert_weights,
    attempt,
    cause,
    cautioned,
    each,
    linear_loss,
    net,
    quietly,
    says,
    weights_of,
    with_remedies,
)
from tests.bridges.one_rank import one_rank
from tests.bridges.torch_runs import assert_continues, noted, small

pytestmark = pytest.mark.slow


def adamw(params):
    return torch.optim.AdamW(params, 0.05)


def sgd(params):
    return torch.optim.SGD(params, 0.05, momentum=0.9)


def fit(folder, epochs, optimizer=adamw, config=(), overflows=(), every=None, **options):
    """The weights before each batch. An epoch has 4 batches.

    It saves `step=N.ckpt` after each epoch, or after `every` updates. The batches in `overflows`
    have no finite gradient.
    """
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins import MixedPrecision

    history = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net()

        def configure_model(self):
            """ModelParallelStrategy wants it."""

        def training_step(self, batch):
            call = len(history)
            history.append(weights_of(self))
            return linear_loss(self, call) * (torch.inf if call in overflows else 1)

        def configure_optimizers(self):
            built = optimizer(self.parameters())
            return [built], [dict(config, scheduler=lrs.ExponentialLR(built, 0.8))]

    if overflows:  # This is what precision="16-mixed" sets up on a GPU.
        options["plugins"] = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 64.0))
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=every)
    options["callbacks"] = [*options.get("callbacks", ()), saver]
    quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
    lightning.Trainer(
        accelerator="cpu", devices=1, max_epochs=epochs, default_root_dir=folder, **quiet, **options
    ).fit(Module(), torch.utils.data.DataLoader(torch.zeros(4)))
    return history


def assert_goes_on(run, history, first, overflows=()):
    calls = range(first, len(history) - 1)
    assert_weights(advance(run, calls, overflows).params, history[first], history[-1])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("EMAWeightAveraging", {"decay": 0.9}), ("WeightAveraging", {"use_buffers": False})],
)
@pytest.mark.parametrize("every", [None, 6])
def test_training_continues_from_the_trained_weights(name, arguments, every, tmp_path):
    from lightning.pytorch import callbacks

    averaging = getattr(callbacks, name)(**arguments)
    history = fit(tmp_path, 4, config=dict(interval="step"), every=every, callbacks=[averaging])
    assert_goes_on(quietly(bridges.load, tmp_path / f"step={every or 8}.ckpt"), history, every or 8)


def test_the_scheduler_that_the_swa_callback_puts_in_is_right_or_refused(tmp_path):
    from lightning.pytorch.callbacks import StochasticWeightAveraging

    swa = StochasticWeightAveraging(0.01, swa_epoch_start=2, device="cpu")
    history = fit(tmp_path, 6, callbacks=[swa])
    run, error, warned = attempt(bridges.load, tmp_path / "step=12.ckpt", total_steps=24)
    if error is None and not warned:
        assert_goes_on(run, history, 12)


# The scheduler's config, the step of the file, and the updates between the scheduler's steps.
PERIODS = {
    "each update": (dict(interval="step"), 7, 1),
    "each epoch": ({}, 8, 4),
    "each epoch saved in the middle": ({}, 10, 4),
    "every 2 updates": (dict(interval="step", frequency=2), 6, 2),
    "every 2 updates saved between": (dict(interval="step", frequency=2), 5, 2),
    "every 2 epochs": (dict(frequency=2), 12, 8),
    "every 3 epochs": (dict(frequency=3), 13, 12),
}


@pytest.mark.parametrize("optimizer", [adamw, sgd])
@each("case", PERIODS)
def test_a_schedulers_period_is_read_or_asked_for(case, optimizer, tmp_path):
    config, step, period = case
    history = fit(tmp_path, 7, optimizer, config, every=step)
    migrate = functools.partial(bridges.load, tmp_path / f"step={step}.ckpt")
    known = {"steps_per_epoch": period} if "frequency" in config else {}
    assert_goes_on(with_remedies(migrate, **known), history, step)


def test_a_frequency_that_starts_again_each_epoch_is_not_mistaken_for_an_epoch(tmp_path):
    """Lightning steps it after batch 3 of each 4, which the counters show only at that batch."""
    history = fit(tmp_path, 4, config=dict(interval="step", frequency=3), every=1)
    run, error, _ = attempt(bridges.load, tmp_path / "step=7.ckpt")
    if error is None:
        assert_goes_on(run, history, 7)
    else:
        assert says(error, r"\brate="), cause(error)
    rate = dict(rate=lambda update: 0.05 * 0.8 ** ((update + 1) // 4), total_steps=16)
    assert_goes_on(bridges.load(tmp_path / "step=7.ckpt", **rate), history, 7)
    for step in (6, 8):
        run, error, _ = attempt(bridges.load, tmp_path / f"step={step}.ckpt")
        assert cautioned(run, "frequency") if error is None else says(error, "frequency")


SKIPS = {
    "each epoch": (adamw, {}, 8),
    "each epoch saved in the middle": (adamw, {}, 9),
    "each update": (adamw, dict(interval="step"), 7),
    "no count": (sgd, {}, 8),
}


@each("case", SKIPS)
def test_skipped_steps_need_no_argument_and_do_not_pause_the_scheduler(case, tmp_path):
    (optimizer, config, step), overflows = case, (1, 2, 10)
    history = fit(tmp_path, 4, optimizer, config, overflows, every=step)
    assert_goes_on(bridges.load(tmp_path / f"step={step}.ckpt"), history, step, overflows)


@pytest.mark.parametrize(
    ("optimizer", "interval"), [(adamw, "epoch"), (adamw, "step"), (sgd, "epoch")]
)
def test_a_sharded_checkpoint_keeps_its_scheduler_in_meta_pt(optimizer, interval, tmp_path):
    from lightning.pytorch.strategies import ModelParallelStrategy

    with one_rank():
        strategy = ModelParallelStrategy(1, 1)
        history = fit(tmp_path, 4, optimizer, dict(interval=interval), strategy=strategy)
    assert (tmp_path / "step=8.ckpt/meta.pt").exists()
    assert_goes_on(bridges.load(tmp_path / "step=8.ckpt"), history, 8)


@pytest.mark.parametrize(
    ("interval", "saving"),
    [("step", dict(every_n_train_steps=7)), ("epoch", dict(every_n_train_steps=7)), ("epoch", {})],
)
def test_a_checkpoint_with_hyperparameters_needs_no_arguments(tmp_path, interval, saving):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, out, settings):
            super().__init__()
            self.save_hyperparameters()
            self.net = small()

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.05)
            return [optimizer], [
                {"scheduler": lrs.ExponentialLR(optimizer, 0.8), "interval": interval}
            ]

    module = Module(pathlib.Path("runs"), argparse.Namespace(inner=argparse.Namespace(a=1)))
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=7 if saving else 6,
        accumulate_grad_batches=2,
        callbacks=[saver := lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, **saving)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, torch.utils.data.DataLoader(torch.randn(6, 3)))
    run = bridges.load(saver.best_model_path)
    assert noted(run, "(Lightning)")
    assert noted(run, "It did accumulate")
    assert noted(run, "once an epoch of 3 updates") == (interval == "epoch")
    scheduler, every = trainer.lr_scheduler_configs[0].scheduler, 3 if interval == "epoch" else 1
    state = torch.load(saver.best_model_path, weights_only=False)
    trainer.optimizers[0].load_state_dict(state["optimizer_states"][0])
    scheduler.load_state_dict(state["lr_schedulers"][0])
    assert_continues(run, module, trainer.optimizers, scheduler, every=every)
