"""LoRA runs of PEFT continue as they did, and their factor reaches a Flax layer."""

import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch
from flax import nnx
from torch import nn

import bridges
from jaxoptim import MigrationError, MigrationWarning
from tests.originals.check_ranks import assert_commands_work
from tests.originals.tiny_llama import SAVED, assert_arrives, go_on, llama, trainer

LORA = {"r": 4, "lora_alpha": 12, "alpha_pattern": {"k_proj": 2}, "modules_to_save": ["lm_head"]}
LORA |= {"target_modules": ["q_proj", "k_proj", "o_proj", "up_proj"], "bias": "lora_only"}


def adapted():
    return peft.get_peft_model(llama(attention_bias=True), peft.LoraConfig(**LORA))


def saved_name(name):
    return name.replace(".modules_to_save", "").replace(".default", "")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The base's folder, a checkpoint, and the model at the end of the run."""
    root = tmp_path_factory.mktemp("lora")
    (base := llama(attention_bias=True)).save_pretrained(root / "base")
    base.name_or_path = str(root / "base")
    trainer(model := peft.get_peft_model(base, peft.LoraConfig(**LORA)), root).train()
    return root / "base", root / f"checkpoint-{SAVED}", model


@pytest.mark.parametrize("way", ["folder", "module", "changed module", "model", "meta", "alone"])
def test_it_continues_as_the_trainer_did(trained, way):
    base, folder, done = trained
    given = {
        "folder": lambda: {"base": base},
        "module": lambda: {"base": llama(attention_bias=True)},
        "changed module": lambda: {"base": adapted().base_model.model},
        "model": lambda: {"model": adapted()},
        "meta": lambda: {"model": adapted().to("meta"), "base": base},
        "alone": dict,
    }
    run, name = bridges.load(folder, **given[way]()), saved_name if way == "alone" else str
    final = {name(n): p for n, p in done.named_parameters() if p.requires_grad or way != "alone"}
    assert run.params.keys() == final.keys()
    assert all(any(f"alpha / r = {factor}," in n for n in run.notes) for factor in (3, 0.5))
    assert_arrives(run.params, go_on(run, adapted(), name=name).params, final)


def test_without_the_base_the_order_is_asked_for(trained):
    base, folder, _ = trained
    moved = base.rename(base.with_name("moved"))
    try:
        with pytest.raises(MigrationError, match="names="):
            bridges.load(folder)
        assert bridges.load(folder, base=moved).updates == SAVED
    finally:
        moved.rename(base)


def test_what_does_not_belong_together_is_refused(trained):
    base, folder, _ = trained
    with pytest.raises(MigrationError, match=r"does not fit its adapter.*base="):
        bridges.load(folder, base=llama(attention_bias=True, intermediate_size=8))
    with pytest.raises(MigrationError, match=r"The base lacks.*base="):
        bridges.load(folder, base=llama(attention_bias=True, num_hidden_layers=1))
    with pytest.raises(MigrationError, match="Leave base= out"):
        bridges.load(base, base=base, optimizer=False)
    other = peft.LoraConfig(**LORA | {"lora_alpha": 4})
    with pytest.raises(MigrationError, match="saved with alpha / r = 3, not 1"):
        bridges.load(folder, model=peft.get_peft_model(llama(attention_bias=True), other))


@pytest.mark.parametrize("with_base", [False, True])
def test_the_commands_read_it(trained, with_base, tmp_path):
    flags = ["--base", str(trained[0])] if with_base else []
    assert_commands_work(trained[1], tmp_path / "out", *flags, format="PEFT")


def test_the_trainer_resumes_from_the_run(trained, tmp_path):
    base, folder, done = trained
    resumed = trainer(adapted(), tmp_path)
    path = bridges.to_trainer(run := bridges.load(folder, base=base), trainer(adapted(), tmp_path))
    resumed.train(resume_from_checkpoint=str(path))
    end = {name: param.detach() for name, param in resumed.model.named_parameters()}
    assert_arrives(run.params, end, dict(done.named_parameters()))


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.head = nn.ModuleList(nn.Linear(5, 5) for _ in "ab"), nn.Linear(5, 2)

    def forward(self, x):
        return self.head(self.layers[1](self.layers[0](x)))


class Scaled(nnx.LoRALinear):
    def __init__(self, factor, **settings):
        super().__init__(5, 5, lora_rank=4, **settings)
        self.factor = factor

    def __call__(self, x):
        return nnx.Linear.__call__(self, x) + self.factor * self.lora(x)


class FlaxBlocks(nnx.Module):
    def __init__(self, layer, stacked=False):
        rngs = nnx.Rngs(0)
        if stacked:
            self.layers = nnx.vmap(lambda key: layer(rngs=nnx.Rngs(key)))(
                jax.random.split(rngs(), 2)
            )
        else:
            self.layers = nnx.List([layer(rngs=rngs) for _ in "ab"])
        self.head = nnx.Linear(5, 2, rngs=rngs)

    def __call__(self, x):
        if isinstance(self.layers, nnx.List):
            return self.head(self.layers[1](self.layers[0](x)))
        return self.head(nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.layers))


STOCK = {
    "LoRALinear": lambda rngs: nnx.LoRALinear(5, 5, lora_rank=4, rngs=rngs),
    "LoRA": lambda rngs: nnx.LoRA(5, 4, 5, base_module=nnx.Linear(5, 5, rngs=rngs), rngs=rngs),
}


def moved(way, like, folder, **settings):
    settings |= {"target_modules": r"layers\.\d", "modules_to_save": ["head"]}
    model = peft.get_peft_model(Blocks(), peft.LoraConfig(r=4, init_lora_weights=False, **settings))
    if way == "live":
        return model, bridges.from_torch(model, None, like=like)
    model.save_pretrained(folder)
    return model, bridges.load(folder, base=Blocks(), optimizer=False, like=like)


def assert_same_function(like, model, run):
    nnx.update(like, run.params)
    theirs = model(torch.ones(3, 5)).detach()
    np.testing.assert_allclose(like(jnp.ones((3, 5))), theirs, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("way", ["live", "files"])
@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize(("use_rslora", "factor"), [(False, 2), (True, 4)])
def test_a_layer_must_have_the_factor(way, stacked, use_rslora, factor, tmp_path):
    settings = {"lora_alpha": 8, "use_rslora": use_rslora}
    for layer in *STOCK.values(), lambda rngs: Scaled(3, rngs=rngs):
        with pytest.raises(MigrationError, match=f"alpha / r = {factor}, but .* by [13]\\."):
            moved(way, FlaxBlocks(layer, stacked), tmp_path, **settings)
    like = FlaxBlocks(lambda rngs: Scaled(factor, rngs=rngs), stacked)
    assert_same_function(like, *moved(way, like, tmp_path, **settings))


@pytest.mark.parametrize("layer", STOCK)
def test_flaxs_own_layers_serve_when_alpha_is_r(layer, tmp_path):
    model, run = moved("files", like := FlaxBlocks(STOCK[layer]), tmp_path, lora_alpha=4)
    assert_same_function(like, model, run)
    torch.testing.assert_close(bridges.to_torch(run, model)["model"], model.state_dict())


def test_a_layer_that_cannot_be_run_is_a_warning(tmp_path):
    like = nnx.to_pure_dict(nnx.state(FlaxBlocks(STOCK["LoRALinear"])))
    with pytest.warns(MigrationWarning, match=r"alpha / r = 2. .*not checked"):
        moved("live", like, tmp_path, lora_alpha=8)
