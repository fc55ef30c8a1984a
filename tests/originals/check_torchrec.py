"""`RowEmbed` under row-wise Adagrad against TorchRec's own class, which has dense gradients."""

import jax
import pytest
import torch

import bridges
import jaxoptim
from tests.originals.packages import MODULES
from tests.training import test_row_embed as tables


@pytest.mark.filterwarnings("error:.*(is dense|takes no Rows)")
@pytest.mark.parametrize("from_file", [False, True])
def test_a_recommender_continues_and_comes_back(from_file, tmp_path):
    def objects():
        model = tables.TorchRecommender()
        model.user.sparse = model.item.sparse = model.head.bias.requires_grad = False
        trained = [param for param in model.parameters() if param.requires_grad]
        settings = dict(lr=0.05, lr_decay=0.1, initial_accumulator_value=0.01)
        return model, MODULES["torchrec"].RowWiseAdagrad(trained, **settings)

    def train(batches):
        for batch in jax.tree.map(torch.from_numpy, batches):
            optimizer.zero_grad()
            ((original(batch) - batch["y"]) ** 2).mean().backward()
            optimizer.step()

    torch.manual_seed(0)
    (original, optimizer), model, batches = objects(), tables.Recommender(), tables.make_batches(9)
    train(batches[:3])
    if from_file:
        saved = {"model": original.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(saved, path := tmp_path / "run.pt")
        run = bridges.load(path, like=model)
    else:
        run = bridges.from_torch(original, optimizer, like=model)
    run = jaxoptim.learn(model, run, tables.loss_fn, batches, ["click"], progress=False)
    train(batches[3:])

    back = bridges.to_torch(run, *objects())
    torch.testing.assert_close(back["model"], original.state_dict())
    torch.testing.assert_close(back["optimizer"]["state"], optimizer.state_dict()["state"])
