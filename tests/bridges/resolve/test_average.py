"""An average of the weights continues from torch's and Lightning's objects and files, and back."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn, get_ema_multi_avg_fn

import bridges
import jaxoptim
from jaxoptim import Average, MigrationError, MigrationWarning
from tests.cases import jit_step

GRADS = {"weight": np.ones((1, 2), np.float32), "bias": np.ones(1, np.float32)}


def trained(steps=3, every=1, **arguments):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer, averaged = (
        torch.optim.Adam(model.parameters(), 0.1),
        AveragedModel(model, **arguments),
    )
    for step in range(steps):
        optimizer.zero_grad()
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        if step % every == 0:
            averaged.update_parameters(model)
    return model, optimizer, averaged


def advanced(run, steps, prefix=""):
    advance, params, state = jit_step(run.tx), run.params, run.opt_state
    for _ in range(steps):
        params, state = advance({prefix + name: g for name, g in GRADS.items()}, state, params)
    return dataclasses.replace(run, params=params, opt_state=state, step=run.step + steps)


@pytest.mark.parametrize(
    ("decay", "arguments"),
    [
        (None, {}),
        (0.8, {"avg_fn": get_ema_avg_fn(0.8)}),
        (0.8, {"multi_avg_fn": get_ema_multi_avg_fn(0.8)}),
    ],
)
def test_live_from_a_file_and_back(decay, arguments, tmp_path):
    model, optimizer, averaged = objects = trained(**arguments)
    states = dict(
        zip(["model", "optimizer", "ema"], [o.state_dict() for o in objects], strict=True)
    )
    torch.save(states, path := tmp_path / "run.pt")
    assert any("Left behind" in note and "average=" in note for note in bridges.load(path).notes)
    runs = (
        bridges.from_torch(model, optimizer, average=averaged),
        bridges.load(path, average=Average(decay)),
    )
    for run in runs:
        *fresh, taker = trained(0, **arguments)
        bridges.to_torch(advanced(run, 4), *fresh, average=taker)
        torch.testing.assert_close(taker.state_dict(), trained(7, **arguments)[2].state_dict())


def test_settings_that_the_object_lacks_are_asked_for_or_get_a_warning():
    model, optimizer, averaged = trained(5, every=2)
    with pytest.warns(MigrationWarning, match="3 samples"):
        bridges.from_torch(model, optimizer, average=averaged)
    run = advanced(
        bridges.from_torch(model, optimizer, average=(averaged, Average(None, every=2))), 4
    )
    ours = jaxoptim.averaged_params(run.opt_state, run.params)["bias"]
    np.testing.assert_allclose(ours, trained(9, every=2)[2].module.bias.data, rtol=1e-5)
    for unknown in copy.deepcopy(model), AveragedModel(model, avg_fn=lambda a, b, n: a.maximum(b)):
        with pytest.raises(MigrationError, match="a pair"):
            bridges.from_torch(model, optimizer, average=unknown)
        assert (
            bridges.from_torch(model, optimizer, average=(unknown, 0.5)).recipe.average.decay == 0.5
        )
    with pytest.raises(MigrationError, match="the run's settings"):
        bridges.to_torch(run, model, average=AveragedModel(model, avg_fn=get_ema_avg_fn()))
    with pytest.warns(MigrationWarning, match="average of the weights was left behind"):
        bridges.to_torch(run, model, optimizer)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_lightnings_callback(tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = trained(0)[0]

        def training_step(self, batch):
            return self.net(batch).sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

        def on_train_batch_end(self, *_):
            if self.global_step == 5:
                self.trainer.save_checkpoint(tmp_path / "run.ckpt")
                runs.append(bridges.from_torch(self, self.optimizers(), average=callback))

    runs, module = [], Module()
    callback = lightning.pytorch.callbacks.EMAWeightAveraging(
        decay=0.7, update_every_n_steps=2, update_starting_at_step=1
    )
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    batches = torch.utils.data.DataLoader(torch.ones(12, 2))
    lightning.Trainer(max_epochs=1, callbacks=[callback], **quiet).fit(module, batches)
    runs.append(bridges.load(tmp_path / "run.ckpt", average=Average(0.7, every=2, start=1)))
    wanted = copy.deepcopy(callback._average_model.state_dict())
    for run in runs:
        saved = bridges.to_torch(advanced(run, 7, "net."), module, average=callback)
        torch.testing.assert_close(saved["average"], wanted)
