"""`bridges.load` on plain files: spellings, names, classes and precision."""

import argparse
import copy
import json
import pathlib

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
from flax import nnx
from torch import nn, optim
from torch.optim import lr_scheduler as lrs

import bridges
import jaxoptim
from jaxoptim import MigrationError
from jaxoptim.core.names import named_leaves
from jaxoptim.core.state import slots_by_name
from tests.bridges.torch_runs import Net, assert_continues, noted, save, small, train


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.pt"


def trained(model=None, params=None, kind=optim.AdamW):
    model = model or Net()
    optimizer = kind(model.parameters() if params is None else params(model), lr=0.05)
    train(model, optimizer)
    return model, optimizer


def assert_holds(run, model, optimizer):
    """Every weight and slot is under its own name, to the bit."""
    slots = slots_by_name(run.opt_state)
    assert set(run.params) == {name for name, _ in model.named_parameters()}
    for name, param in model.named_parameters():
        np.testing.assert_array_equal(run.params[name].astype("float32"), param.detach().float())
        for slot, value in optimizer.state.get(param, {}).items():
            np.testing.assert_array_equal(slots[name][slot].astype("float32"), value.float())


def test_a_plain_checkpoint_continues_as_torch_does(path):
    model = Net()
    by_rank = [[p for p in model.parameters() if p.ndim == rank] for rank in (2, 1)]
    groups = [{"params": by_rank[0]}, {"params": by_rank[1], "weight_decay": 0.0}]
    optimizer = optim.AdamW(groups, lr=0.05, weight_decay=0.1)
    scheduler = lrs.CosineAnnealingLR(optimizer, 20)
    train(model, optimizer, scheduler, max_norm=1.0)
    extras = {"args": argparse.Namespace(out=pathlib.Path("x")), "loss": torch.tensor(0.3)}
    run = bridges.load(save(path, model, optimizer, scheduler, **extras), max_norm=1.0)
    assert run.step == 5
    assert set(run.buffers) == {name for name, _ in model.named_buffers()}
    for words in ("Read from 'run.pt'", "names were inferred", "placeholders", "accumulation"):
        assert noted(run, words), run.notes
    path.write_bytes(b"")  # The run owns its arrays.
    assert_continues(run, model, optimizer, scheduler, max_norm=1.0)


@pytest.mark.parametrize(
    "layout",
    [
        lambda m, o: {"state_dict": m, "optimizer": o, "epoch": 2, "last_epoch": 2},
        lambda m, o: {"model_state_dict": m, "optimizer_state_dict": o},
        lambda m, o: {"encoder": m, "opt": o, "rng": {"cpu": torch.get_rng_state()}},
        lambda m, o: {"state": {"net": m, "optimizers": [o]}},
        lambda m, o: {"ema": {k: v * 0 for k, v in m.items()}, "model": m, "optim": o},
        lambda m, o: {"state": {"model": m, "optimizer": o}},
        lambda m, o: {"G": m, "opt": o, "metrics": {"loss": torch.tensor(1.0)}},
        lambda m, o: {"model": m, "opt": o, "config": {"param_groups": [{"params": "*.bias"}]}},
        lambda m, o: (m, o, 7),
        lambda m, o: {"model": m, "ema": {"module": {k: v * 0 for k, v in m.items()}}, "o": o},
        lambda m, o: {"model": {f"module._orig_mod.{k}": v for k, v in m.items()}, "o": o},
        lambda m, o: {"model": {k.replace(".", "._orig_mod.module."): m[k] for k in m}, "o": o},
    ],
)
def test_the_parts_are_found_under_any_keys(path, layout):
    model, optimizer = trained()
    torch.save(layout(model.state_dict(), optimizer.state_dict()), path)
    assert_holds(bridges.load(path), model, optimizer)


def test_pickled_objects_supply_their_class_and_names(path):
    model, optimizer = trained(params=lambda m: list(m.parameters())[::-1])
    torch.save({"model": model, "optimizer": optimizer}, path)
    assert_holds(bridges.load(path), model, optimizer)


def test_separate_files_load_as_a_list_or_as_their_folder(tmp_path):
    model, optimizer = trained()
    torch.save(model.state_dict(), weights := tmp_path / "weights.pth")
    torch.save(optimizer.state_dict(), state := tmp_path / "adam.pth")
    for run in (bridges.load([weights, state]), bridges.load(tmp_path)):
        assert_holds(run, model, optimizer)
    assert_holds(bridges.load(state, model=model), model, optimizer)
    with pytest.raises(MigrationError, match=r"weights\.pth: It holds weights, but no optimizer"):
        bridges.load(weights)
    with pytest.raises(MigrationError, match=r"adam\.pth: It holds no weights"):
        bridges.load(state)


def test_a_folder_of_several_checkpoints_is_not_guessed_at(tmp_path):
    for name in ("best.pt", "last.pt"):
        save(tmp_path / name, *trained(small()))
    with pytest.raises(MigrationError, match="several checkpoints: 'best', 'last'"):
        bridges.load(tmp_path)


def test_several_models_are_joined_under_their_keys(path):
    model = nn.ModuleDict({"generator": small(), "critic": nn.Linear(2, 1)})
    optimizers = [
        optim.Adam(model["critic"].parameters(), 0.1),
        optim.RMSprop(model["generator"].parameters(), 0.05),
    ]
    scheduler = lrs.ExponentialLR(optimizers[1], 0.9)
    train(model, optimizers, scheduler)
    content = {key: part.state_dict() for key, part in model.items()}
    content |= {"optimizers": [o.state_dict() for o in optimizers], "lr": scheduler.state_dict()}
    torch.save(content, path)
    assert_continues(bridges.load(path), model, optimizers, scheduler)


def test_weights_picks_between_two_models(path):
    model, optimizer = trained(small())
    save(path, small(1), optimizer, state_dict=model.state_dict())
    with pytest.raises(MigrationError, match="Each of 'model', 'state_dict' could be the model"):
        bridges.load(path)
    assert_holds(bridges.load(path, weights="state_dict"), model, optimizer)


def test_a_copy_under_a_usual_key_is_not_mistaken_for_the_model(tmp_path, path):
    model, optimizer = trained(small())
    content = {"generator": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(content | {"ema": {"state_dict": small(1).state_dict()}}, path)
    with pytest.raises(MigrationError, match=r"Each of 'generator', 'ema\.state_dict' could be"):
        bridges.load(path)
    assert_holds(bridges.load(path, weights="generator"), model, optimizer)
    torch.save(small(1).state_dict(), tmp_path / "model.pt")
    torch.save(content, path)
    with pytest.raises(MigrationError, match=r"Each of 'run\.generator', 'model' could be"):
        bridges.load(tmp_path)
    save(path, model, optimizer)
    assert_holds(bridges.load(tmp_path), model, optimizer)


@pytest.mark.parametrize("nest", [lambda parts: parts, lambda parts: {"models": parts}])
def test_the_order_of_several_state_dicts_is_never_trusted(path, nest):
    def saved(decoder):
        model, optimizer = trained(nn.ModuleDict({"encoder": small(), "decoder": decoder}))
        parts = {key: model[key].state_dict() for key in ("decoder", "encoder")}
        torch.save(nest(parts) | {"optimizer": optimizer.state_dict()}, path)
        return model, optimizer

    model, optimizer = saved(nn.Linear(2, 2))
    assert_holds(bridges.load(path), model, optimizer)
    model, optimizer = saved(small(1))
    with pytest.raises(MigrationError, match=r"0 could be 'decoder\.weight', 'encoder\.weight'"):
        bridges.load(path)
    assert_holds(bridges.load(path, model=model), model, optimizer)


def test_weights_that_were_left_behind_are_named_where_they_are_missed(path):
    model, optimizer = trained(nn.ModuleDict({"model": small(), "head": nn.Linear(2, 1)}))
    save(path, model["model"], optimizer, head=model["head"].state_dict())
    with pytest.raises(MigrationError, match="under 'model', 'head', and weights= selects"):
        bridges.load(path)
    assert_holds(bridges.load(path, weights=["head", "model"]), model, optimizer)


def test_a_tie_that_copying_broke_is_pointed_out(path):
    model, optimizer = trained()
    assert not noted(bridges.load(save(path, model, optimizer)), "saved as copies")
    copies = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    torch.save({"model": copies, "optimizer": optimizer.state_dict()}, path)
    assert noted(bridges.load(path), "'head.weight' are bit for bit equal to trained")
    assert_holds(bridges.load(path, model=Net(1)), model, optimizer)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"names": {"weight", "bias"}}, "in the optimizer's order, or"),
        ({"names": list(small().named_parameters())}, "in the optimizer's order, or"),
        ({"weights": 3}, "under '3'.*weights="),
        ({"optimizer": jaxoptim.adamw()}, "is an optax transformation"),
    ],
)
def test_arguments_of_the_wrong_type_are_refused(path, arguments, message):
    with pytest.raises(MigrationError, match=message):
        bridges.load(save(path, *trained(small())), **arguments)


def test_the_error_for_a_jaxoptim_folder_points_to_restore(tmp_path):
    jaxoptim.save(tmp_path, jaxoptim.Run.start({"w": jnp.ones(2)}, jaxoptim.sgd(0.1)))
    with pytest.raises(MigrationError, match=r"jaxoptim\.restore opens it"):
        bridges.load(tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_arrives_to_the_bit(path, dtype):
    model, optimizer = trained(small().to(dtype))
    run = bridges.load(save(path, model, optimizer))
    assert run.params["weight"].dtype == jnp.dtype(str(dtype).removeprefix("torch."))
    assert_holds(run, model, optimizer)


def test_a_grad_scaler_brings_its_scale(path):
    model, optimizer = trained(small())
    scaler = torch.amp.GradScaler("cpu", init_scale=512.0, growth_interval=77)
    run = bridges.load(save(path, model, optimizer, scaler=scaler.state_dict()))
    assert jaxoptim.metrics(run.opt_state)["loss_scale"] == 512
    assert run.recipe.loss_scale.growth_interval == 77
    assert_continues(run, model, optimizer, scale=512)


def test_like_takes_weights_whose_layers_are_unknown(path):
    model, optimizer = trained(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2)))
    rngs = nnx.Rngs(0)
    flax_model = nnx.Sequential(nnx.Linear(3, 3, rngs=rngs), nnx.Linear(3, 2, rngs=rngs))
    bridges.load(save(path, model, optimizer), like=flax_model).nnx_optimizer(flax_model)
    x = torch.randn(5, 3)
    np.testing.assert_allclose(flax_model(x.numpy()), model(x).detach(), atol=1e-6)


# Names


def without_a(model):
    model.a.weight.requires_grad_(False)
    return [param for param in model.parameters() if param.requires_grad]


def test_stored_names_beat_any_order(path):
    wrapped = nn.ModuleDict({"_orig_mod": Net()})
    _, optimizer = trained(wrapped, lambda m: list(m.named_parameters())[::-1])
    run = bridges.load(save(path, wrapped, optimizer))
    assert noted(run, "names were stored")
    assert_holds(run, wrapped["_orig_mod"], optimizer)


def test_an_ambiguity_lists_its_candidates_and_each_remedy_resolves_it(path):
    model, optimizer = trained(params=without_a)
    save(path, model, optimizer)
    order = ["embed.weight", "b.weight", "b.bias", "norm.weight", "norm.bias"]
    assert_holds(bridges.load(path), model, optimizer)  # Only 'b.weight' comes before 'b.bias'.

    model = Net()
    model.b.bias.requires_grad_(False)
    model, optimizer = trained(model, without_a)
    save(path, model, optimizer)
    with pytest.raises(
        MigrationError, match=r"index 1 .* 'b\.weight', 'a\.weight'.*names=.*model="
    ):
        bridges.load(path)
    order.remove("b.bias")
    twin = copy.deepcopy(model).to("meta")
    twin.head.weight = twin.embed.weight
    for options in (
        dict(names=order),
        dict(names=[order]),
        dict(names={1: "b.weight"}),
        dict(model=twin),
    ):
        run = bridges.load(path, **options)
        assert_holds(run, model, optimizer)
        assert run.recipe.group_of("a.weight").optimizer is None


def test_a_live_optimizer_separates_groups_that_shapes_cannot(path):
    def groups(model):
        return [
            {"params": [p for n, p in model.named_parameters() if ("bias" in n) == b]}
            for b in (False, True)
        ]

    model, optimizer = trained(params=groups)
    save(path, model, optimizer)
    fresh = Net(seed=1)
    with pytest.raises(MigrationError, match="ambiguous"):
        bridges.load(path, model=fresh)
    run = bridges.load(path, model=fresh, optimizer=optim.AdamW(groups(fresh)))
    assert_holds(run, model, optimizer)
    assert fresh.b.weight.equal(Net(seed=1).b.weight)


@pytest.mark.parametrize("sharded", [False, True])
def test_the_order_of_safetensors_is_never_trusted(tmp_path, sharded):
    model, optimizer = trained()
    tensors = {k: v for k, v in model.state_dict().items() if k != "head.weight"}
    shards = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(tensors)}
    if sharded:
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    else:
        shards = dict.fromkeys(tensors, "model.safetensors")
    for file in set(shards.values()):
        safetensors.torch.save_file(
            {k: v for k, v in tensors.items() if shards[k] == file}, tmp_path / file
        )
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    with pytest.raises(MigrationError, match="order of this file's keys is not the model's"):
        bridges.load(tmp_path)
    assert_holds(bridges.load(tmp_path, model=Net(seed=1)), model, optimizer)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (dict(names=["weight"]), "has 1 names, but the optimizer has 2"),
        (dict(names=["bias", "weight"]), r"'bias', of shape \(2,\), at index 0"),
        (dict(names=["wieght", "bias"]), "Did you mean 'weight'"),
        (dict(names={5: "bias"}), "index 5"),
        (dict(model=nn.Linear(3, 3)), r"has shape \(2, 3\), but the model has \(3, 3\)"),
        (dict(model=nn.Linear(3, 2, bias=False)), "no place for 'bias'"),
        (dict(model="Net"), "Pass the torch.nn.Module"),
        (dict(optimizer="SGD"), "not what SGD saves"),
        (dict(optimizer="AdamV"), "Did you mean"),
        (dict(frozen=["kernel"]), "matches no parameter"),
        (dict(weights="modle"), "Did you mean 'model'"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(path, options, complaint):
    with pytest.raises(MigrationError, match=complaint):
        bridges.load(save(path, *trained(small())), **options)


def test_sorted_parameters_fit_nothing_and_say_so(path):
    save(path, *trained(params=lambda m: [p for _, p in sorted(m.named_parameters())]))
    with pytest.raises(MigrationError, match="not in the model's order"):
        bridges.load(path)


def test_a_parameter_without_state_stays_frozen_by_default(path):
    model = Net()
    model.a.weight.requires_grad_(False)
    model, optimizer = trained(model)
    run = bridges.load(save(path, model, optimizer))
    assert noted(run, "'a.weight' never had a gradient")
    assert_continues(run, *copy.deepcopy((model, optimizer)))
    model.a.weight.requires_grad_(True)
    assert_continues(bridges.load(path, frozen=[]), model, optimizer)


def test_a_model_may_sit_under_a_prefix(path):
    model, optimizer = trained()
    run = bridges.load(save(path, nn.ModuleDict({"net": model}), optimizer), model=Net(seed=1))
    assert_holds(run, model, optimizer)


# Classes


@pytest.mark.parametrize(
    "name",
    "Adadelta Adafactor Adagrad Adam AdamW Adamax ASGD Muon NAdam RAdam RMSprop Rprop SGD".split(),  # noqa: SIM905
)
def test_each_torch_class_is_detected_from_its_keys(path, name):
    model = nn.Linear(3, 2, bias=False)
    optimizer = getattr(optim, name)(model.parameters(), lr=0.05)
    train(model, optimizer)
    run = bridges.load(save(path, model, optimizer, step=5))
    assert (run.recipe.groups[0].optimizer, run.step) == (name, 5)
    assert run.recipe == bridges.from_torch(model, optimizer).recipe
    if name != "Muon":  # It rounds to bfloat16 inside.
        assert_continues(run, model, optimizer, steps=2)


def test_lbfgs_and_sparse_adam_arrive_as_they_do_live(path):
    table, line = nn.Embedding(5, 2, sparse=True), small()
    for model, kind, x in (
        (table, optim.SparseAdam, torch.tensor([1])),
        (line, optim.LBFGS, torch.ones(3)),
    ):
        optimizer = kind(list(model.parameters()))

        def closure(model=model, x=x):
            model.zero_grad()
            (loss := model(x).cosh().sum()).backward()
            return loss.detach()

        optimizer.step(closure)
        run, live = bridges.load(save(path, model, optimizer)), bridges.from_torch(model, optimizer)
        assert run.recipe == live.recipe
        np.testing.assert_equal(
            *(list(map(np.asarray, named_leaves(r.opt_state).values())) for r in (run, live))
        )


def save_as_torch_1_5(path, model, optimizer, **more):
    """The legacy container, integer steps, ids for indices, and only the settings of the time."""
    state, ids = optimizer.state_dict(), [id(p) for p in model.parameters()]
    (group,) = state["param_groups"]
    group = {key: group[key] for key in ("lr", "betas", "eps", "weight_decay", "amsgrad")}
    slots = {ids[i]: each | {"step": int(each["step"])} for i, each in state["state"].items()}
    old = {"state": slots, "param_groups": [group | more | {"params": ids}]}
    content = {"state_dict": model.state_dict(), "optimizer": old}
    torch.save(content, path, _use_new_zipfile_serialization=False)
    return path


@pytest.mark.parametrize("given", ["AdamW", "adamw", optim.AdamW])
def test_an_old_adamw_file_looks_like_adam_and_has_to_be_named(path, given):
    model, optimizer = trained(small())
    with pytest.raises(MigrationError, match=r"run\.pt: .*'Adam', 'AdamW'.*optimizer="):
        bridges.load(save_as_torch_1_5(path, model, optimizer))
    assert_continues(bridges.load(path, optimizer=given), model, optimizer)


@pytest.mark.parametrize(
    ("kind", "claim"), [("AdamW", "RAdam"), ("RAdam", "Adam"), ("Adam", "AdamW")]
)
def test_a_class_that_the_file_contradicts_is_refused(path, kind, claim):
    save(path, *trained(small(), kind=getattr(optim, kind)))
    with pytest.raises(MigrationError, match=f"as {kind} saves them, not {claim}"):
        bridges.load(path, optimizer=claim)


def test_without_decay_adam_and_adamw_are_the_same(path):
    model, optimizer = trained(small(), kind=optim.Adam)
    assert_continues(bridges.load(save_as_torch_1_5(path, model, optimizer)), model, optimizer)


@pytest.mark.parametrize("value", [True, 0.5, (0.7, 1.0)])
def test_a_third_partys_optimizer_is_not_mistaken_for_torchs(path, value):
    save_as_torch_1_5(path, *trained(small()), nus=value)
    with pytest.raises(MigrationError, match=r"has no 'nus'.*import the module"):
        bridges.load(path)
    assert noted(bridges.load(path, optimizer="AdamW"), "'nus', which AdamW does not read")


def test_a_loaded_dict_is_not_mistaken_for_a_list_of_files():
    with pytest.raises(MigrationError, match="Pass a file, a folder or a list of files"):
        bridges.load({"model": {}})


@pytest.mark.parametrize(
    "state",
    [
        {"param_groups": 3, "state": {}},
        {"param_groups": [], "state": {}},
        {"param_groups": [{"params": [0]}], "state": {0: {"step": "x"}}},
    ],
)
def test_a_malformed_optimizer_is_named(path, state):
    torch.save({"model": small().state_dict(), "opt": state}, path)
    with pytest.raises(MigrationError, match=r"run\.pt: 'opt' does not have the structure"):
        bridges.load(path)


def test_an_ambiguity_lists_the_first_open_index_too(path):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    save(path, *trained(model, lambda m: m[1].parameters()))
    with pytest.raises(MigrationError, match=r"'0\.weight', '1\.weight'; .*'0\.bias', '1\.bias'"):
        bridges.load(path)


@pytest.mark.filterwarnings("error::jaxoptim.MigrationWarning")
def test_a_warning_ends_once_its_remedy_is_followed(path):
    model, optimizer = trained(small())
    save(path, model, optimizer, lookahead={"alpha": 0.5, "step_counter": 3})
    with pytest.warns(jaxoptim.MigrationWarning, match="'lookahead'.*optimizer=False"):
        bridges.load(path, optimizer="AdamW")
    np.testing.assert_array_equal(
        bridges.load(path, optimizer=False).params["bias"], model.bias.data
    )


def test_weights_and_optimizer_side_by_side_in_one_dict(path):
    model, optimizer = trained()
    torch.save(dict(**model.state_dict(), opt=optimizer.state_dict(), step=torch.tensor(3)), path)
    assert_holds(bridges.load(path), model, optimizer)
