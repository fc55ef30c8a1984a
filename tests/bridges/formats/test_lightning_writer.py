"""Lightning resumes from what `to_trainer` writes as if it had never stopped, with its average."""

import pytest
import torch

import bridges
import jaxoptim
from tests.bridges.resolve.test_average import advanced

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
EPOCH = 4


def module(interval):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            return self.net(batch).sum()

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.1)
            length = self.trainer.estimated_stepping_batches
            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, length)
            return [optimizer], [{"scheduler": scheduler, "interval": interval}]

    return Module()


def trainer(folder, every=2, **more):
    import lightning
    from lightning.pytorch import callbacks

    average = callbacks.EMAWeightAveraging(
        decay=0.7, update_every_n_steps=every, update_starting_at_step=1
    )
    saver = callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    settings = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
    settings |= dict(max_epochs=4, default_root_dir=folder, callbacks=[average, saver])
    return lightning.Trainer(**settings | more), average


def batches(accumulate=1):
    return torch.utils.data.DataLoader(torch.ones(EPOCH * accumulate, 2))


@pytest.mark.parametrize(
    ("interval", "steps", "accumulate"), [("step", 4, 1), ("epoch", 4, 2), ("epoch", 5, 1)]
)
def test_it_resumes_with_the_average(interval, steps, accumulate, tmp_path):
    whole, wanted = trainer(tmp_path / "whole", accumulate_grad_batches=accumulate)
    whole.fit(module(interval), batches(accumulate))
    options = dict(average=jaxoptim.Average(0.7, every=2, start=1))
    run = advanced(bridges.load(tmp_path / "whole" / "epoch=0.ckpt", **options), steps, "net.")

    rest, average = trainer(tmp_path / "rest", accumulate_grad_batches=accumulate)
    path = bridges.to_trainer(run, rest, model=module(interval), steps_per_epoch=EPOCH)
    assert (rest.global_step, rest.lightning_module) == (0, None)
    assert bridges.load(path, **options).recipe == run.recipe
    rest.fit(module(interval), batches(accumulate), ckpt_path=path)
    assert (rest.global_step, rest.current_epoch) == (whole.global_step, whole.current_epoch)
    ours, theirs = (each._average_model.state_dict() for each in (average, wanted))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(t.optimizers[0].state_dict()["state"] for t in (rest, whole)))


def test_a_trainer_that_would_differ_is_refused(tmp_path):
    trainer(tmp_path / "whole")[0].fit(module("step"), batches())
    average = jaxoptim.Average(0.7, every=2, start=1)
    run = bridges.load(tmp_path / "whole" / "epoch=0.ckpt", average=average)
    usual = dict(model=module("step"), steps_per_epoch=EPOCH)
    for settings, given, message in [
        (dict(every=3), usual, "update_every_n_steps=2"),
        (dict(gradient_clip_val=1.0), usual, "gradient_clip_val"),
        (dict(max_epochs=9), usual, "CosineAnnealingLR would give"),
        ({}, usual | dict(model=None), "model="),
        ({}, usual | dict(steps_per_epoch=None), "steps_per_epoch="),
    ]:
        with pytest.raises(jaxoptim.MigrationError, match=message):
            bridges.to_trainer(run, trainer(tmp_path, **settings)[0], tmp_path / "out", **given)
        assert not (tmp_path / "out").exists()
    with pytest.raises(jaxoptim.MigrationError, match="to_trainer"):
        bridges.to_torch(run, usual["model"], average=trainer(tmp_path)[1])
