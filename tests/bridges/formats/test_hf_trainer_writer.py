"""The Trainer resumes from the folder that `to_trainer` writes, as if it had never stopped."""

import pytest
import torch

import bridges
from jaxoptim import MigrationError
from tests.originals import tiny_llama
from tests.originals.tiny_llama import SAVED, STEPS, assert_arrives, go_on, llama, trainer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    trainer(model := llama(), folder := tmp_path_factory.mktemp("trainer")).train()
    return bridges.load(folder / f"checkpoint-{SAVED}"), dict(model.named_parameters())


@pytest.mark.parametrize("length", [{}, {"max_steps": -1, "num_train_epochs": 0.44}])
def test_the_trainer_ends_where_it_would_have(trained, length, tmp_path, monkeypatch):
    run, final = trained
    monkeypatch.setattr(tiny_llama, "STEPS", SAVED + 2)
    later = go_on(run, llama())
    monkeypatch.undo()
    path = bridges.to_trainer(later, trainer(llama(), tmp_path, **length))
    assert list(tmp_path.iterdir()) == [path] == [tmp_path / f"checkpoint-{SAVED + 2}"]
    resumed = trainer(llama(), tmp_path, **length)
    assert resumed.train(resume_from_checkpoint=True).global_step == STEPS
    end = {name: param.detach() for name, param in resumed.model.named_parameters()}
    assert_arrives(run.params, end, final)
    assert bridges.load(path).recipe == run.recipe


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_grad_norm": 1.0}, "Give it max_grad_norm=0.5"),
        ({"max_steps": 3}, "ends after 3"),
        ({"lr_scheduler_type": "cosine"}, "scheduler|LambdaLR"),
        ({"optim": "sgd"}, "SGD"),
    ],
)
def test_a_trainer_that_would_continue_differently_is_refused(trained, settings, cause, tmp_path):
    other = trainer(llama(), tmp_path, **settings)
    with pytest.raises(MigrationError, match=cause):
        bridges.to_trainer(trained[0], other)
    assert other.optimizer is None
    assert not list(tmp_path.iterdir())
    torch.testing.assert_close(other.model.state_dict(), llama().state_dict())


def test_a_failed_write_leaves_nothing_and_nothing_is_replaced(trained, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(own := trainer(llama(), tmp_path), "save_model", fail)
        with pytest.raises(MigrationError, match="was not written: No space"):
            bridges.to_trainer(trained[0], own)
    assert not list(tmp_path.iterdir())
    bridges.to_trainer(trained[0], own, tmp_path / "mine")
    with pytest.raises(MigrationError, match="already exists"):
        bridges.to_trainer(trained[0], own, tmp_path / "mine")
