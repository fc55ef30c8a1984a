"""Exporting a run back to torch."""

import copy
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch.optim import lr_scheduler as lrs

import bridges
import jaxoptim
from bridges.references import apex, reference
from jaxoptim import MigrationError
from jaxoptim.core.registry import OPTIMIZERS
from tests.bridges.schedulers.stepping import Wobble
from tests.cases import (
    TORCH_NAMES,
    error,
    every_scheduler,
    every_torch_optimizer_but_lbfgs,
    jit_step,
    rich,
    set_grads,
    taking_a_rate,
    torch_factory,
    torch_scheduler,
)

pytestmark = pytest.mark.filterwarnings("error:The run")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_identical(actual, expected, path=""):
    """Two state dicts hold the same keys, dtypes and bits."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_identical(actual[key], expected[key], f"{path}/{key}")
    elif isinstance(expected, list | tuple):
        assert (type(actual), len(actual)) == (type(expected), len(expected)), path
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_identical(*pair, f"{path}/{index}")
    elif torch.is_tensor(expected):
        assert torch.is_tensor(actual), path
        assert actual.dtype == expected.dtype, path
        assert torch.equal(actual, expected.to_dense()), path
    elif not callable(expected):
        assert actual == expected, path


class Session:
    """A torch run. `late` gets its first gradient at step 15, and `frozen` none."""

    def __init__(self, name="AdamW", make_scheduler=None, every=1, seed=0, dtype=None, **arguments):
        torch.manual_seed(seed)
        names = ("a", "b", "late", "frozen")
        self.model = torch.nn.ParameterDict({k: torch.randn(3, 4, dtype=dtype) for k in names})
        a, b, late, frozen = (self.model[name] for name in names)
        frozen.requires_grad_(False)
        groups = [{"params": [late, frozen, a]}, {"params": [b], "lr": 0.03}]
        kind = getattr(torch.optim, name) if isinstance(name, str) else name
        self.optimizer = kind(groups, **{"lr": 0.1} | arguments)
        self.scheduler = make_scheduler and make_scheduler(self.optimizer)
        self.objects = self.model, self.optimizer, self.scheduler
        self.sparse, self.every, self.dtype = name == "SparseAdam", every, dtype

    def inputs(self, step):
        rng = np.random.default_rng(step)
        grads = {name: rng.standard_normal((3, 4)) for name in sorted(self.model)}
        active = {"a": True, "b": step % 4 != 1, "late": step >= 15, "frozen": False}
        return grads, active, rng.integers(64) / 64

    def train(self, start, stop):
        for step in range(start, stop):
            grads, active, metric = self.inputs(step)
            for name, param in self.model.items():
                grad = torch.tensor(grads[name]).to(param.dtype)
                param.grad = (grad.to_sparse(1) if self.sparse else grad) if active[name] else None
            self.optimizer.step()
            if isinstance(self.scheduler, lrs.ReduceLROnPlateau):
                self.scheduler.step(metric)
            elif self.scheduler and (step + 1) % self.every == 0:
                self.scheduler.step()
        return self

    def train_in_jax(self, run, start, stop):
        params, state, advance = run.params, run.opt_state, jit_step(run.tx)
        for step in range(start, stop):
            grads, active, metric = self.inputs(step)
            params, state = advance(grads, state, params, active=active, value=metric)
        return dataclasses.replace(run, params=params, opt_state=state)  # `step` is forgotten.

    def state(self):
        keys = ("model", "optimizer", "scheduler")
        found = zip(keys, self.objects, strict=True)
        return copy.deepcopy({key: each.state_dict() for key, each in found if each})


def assert_crosses_twice(make, bound=1e-9, **options):
    """Steps 0-6 in torch, 6-18 in JAX, 18-24 in fresh torch objects and 24-30 in JAX."""
    straight, first, second = make().train(0, 30), make().train(0, 6), make(seed=1)
    start = bridges.from_torch(*first.objects, **options)
    bridges.to_torch(first.train_in_jax(start, 6, 18), *second.objects)
    run = bridges.from_torch(*second.train(18, 24).objects, **options)
    assert (
        error(second.train_in_jax(run, 24, 30).params, dict(straight.model), start.params) < bound
    )


def decaying(optimizer):
    return lrs.ExponentialLR(optimizer, 0.95)


@every_torch_optimizer_but_lbfgs
@pytest.mark.parametrize(("steps", "dtype"), [slow(0, None), (7, None), slow(7, torch.bfloat16)])
def test_a_round_trip_is_bit_exact(name, steps, dtype):
    make = functools.partial(Session, name, decaying, dtype=dtype, **rich(name))
    source, fresh = make().train(0, steps), make(seed=1)
    returned = bridges.to_torch(bridges.from_torch(*source.objects), *fresh.objects)
    assert_identical(fresh.state(), source.state())
    assert_identical(returned, source.state())
    assert_identical(fresh.train(steps, 18).state(), source.train(steps, 18).state())


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", ["NAdam", *map(slow, ["SGD", "ASGD", "Adafactor", "SparseAdam"])])
def test_a_run_migrates_twice_and_stays_on_its_loss_curve(name):
    assert_crosses_twice(functools.partial(Session, name, decaying, **rich(name)))


@pytest.mark.parametrize(
    "entry",
    [e for e in OPTIMIZERS if e.source != "torch" and not e.torch_class],
    ids=lambda e: f"{e.source}.{e.name}",
)
def test_the_other_stacks_optimizers_come_back_too(entry):
    kind = functools.partial(reference(entry.source, entry.name), **taking_a_rate(entry))
    make = functools.partial(Session, kind)
    rate = 0.1 if entry.name in ("ASGD", "Rprop") else 0.5  # Their frozen weight's slots hold it.
    source, fresh = make().train(0, 7), make(seed=1, lr=rate)
    bridges.to_torch(bridges.from_torch(*source.objects), *fresh.objects)
    for steps in (7, 18):
        actual, expected = fresh.train(7, steps).state(), source.train(7, steps).state()
        for each in (actual, expected):
            for group in each["optimizer"]["param_groups"]:
                group.pop("schedule", None)  # An object without ==.
        assert_identical(actual, expected)


def test_a_lookahead_must_be_on_both_sides():
    run = bridges.from_torch(*Session(reference("slm_lab", "Lookahead")).train(0, 2).objects)
    for other in (
        Session(reference("slm_lab", "RAdam")),
        Session(reference("slm_lab", "Lookahead"), k=2),
    ):
        with pytest.raises(MigrationError, match="lookahead in the run"):
            bridges.to_torch(run, *other.objects)


def test_master_weights_and_the_loss_scale_go_back_into_fp16_optimizer():
    def make(seed):
        torch.manual_seed(seed)
        model = torch.nn.Linear(3, 2, dtype=torch.float16)
        return model, apex.FP16_Optimizer(apex.FusedAdam(model.parameters()), 1.0, True)

    source, fresh = make(0), make(1)
    for size in (1, 1, 1e3, 1e-3, 1e-3):  # The large batch overflows, and the small ones do not.
        source[1].zero_grad()
        source[1].backward(size * source[0](torch.ones(3).half()).float().sum())
        source[1].step()
    assert source[1].last_overflow_iter == 2
    returned = bridges.to_torch(bridges.from_torch(*source), *fresh)
    assert_identical(list(returned.values()), [each.state_dict() for each in source])


def test_a_grad_scaler_gets_its_scale():
    source, fresh = Session().train(0, 2), Session(seed=1)
    scaler, other = torch.amp.GradScaler("cpu", 512.0), torch.amp.GradScaler("cpu")
    scaler.load_state_dict(scaler.state_dict() | {"_growth_tracker": 7})
    run = bridges.from_torch(*source.objects, scaler=scaler)
    assert bridges.to_torch(run, *fresh.objects, scaler=other)["scaler"] == scaler.state_dict()
    with pytest.warns(UserWarning, match="loss scale of 512"):
        bridges.to_torch(run, *fresh.objects)


@every_scheduler
def test_every_scheduler_is_moved_forwards_or_back(case):
    make = functools.partial(Session, "Adam", lambda optimizer: torch_scheduler(optimizer, case))
    source = make().train(0, 12)
    run = bridges.from_torch(*source.objects, total_steps=30)
    for at in (0, 5, 30):
        bridges.to_torch(run, *(other := make(seed=1).train(0, at)).objects)
        assert_identical(other.state(), source.state())


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("make_scheduler", "options"),
    [
        (lambda o: lrs.OneCycleLR(o, 0.1, 12), dict(steps_per_epoch=4)),
        slow(lambda o: lrs.LambdaLR(o, lambda t: min(1.0, t / 20)), dict(total_steps=30)),
        slow(Wobble, dict(total_steps=30)),
        (lambda o: lrs.ReduceLROnPlateau(o, "max", 0.5, 1, cooldown=1, min_lr=[0.01, 0]), {}),
    ],
)
def test_other_schedulers_migrate_twice(make_scheduler, options):
    every = options.get("steps_per_epoch", 1)
    assert_crosses_twice(functools.partial(Session, "AdamW", make_scheduler, every), **options)


def test_a_plateau_reads_the_metric_that_was_waiting():
    make = functools.partial(Session, "SGD", lambda o: lrs.ReduceLROnPlateau(o, patience=0))
    source, fresh = make().train(0, 3), make(seed=1)
    run = bridges.from_torch(*source.objects)
    run = dataclasses.replace(run, opt_state=jaxoptim.report_metric(run.opt_state, 9.0))
    source.scheduler.step(9.0)
    for _ in range(2):  # A second export does not cut again.
        bridges.to_torch(run, *fresh.objects)
        fresh.scheduler.last_epoch = source.scheduler.last_epoch  # Nothing reads it.
        assert_identical(fresh.state(), source.state())


def test_settings_and_a_rate_changed_by_hand_come_back():
    source = Session("Adam", lambda o: lrs.StepLR(o, 4), betas=(0.8, 0.9), amsgrad=True).train(0, 5)
    source.optimizer.param_groups[0]["lr"] /= 2
    fresh = Session("Adam", lambda o: lrs.StepLR(o, 4), seed=1)
    bridges.to_torch(bridges.from_torch(*source.train(5, 6).objects), *fresh.objects)
    assert_identical(fresh.train(6, 12).state(), source.train(6, 12).state())


@pytest.mark.parametrize(
    "make_scheduler",
    [
        lambda o: lrs.CosineAnnealingLR(o, 9),
        lambda o: lrs.SequentialLR(o, [lrs.LinearLR(o), lrs.StepLR(o, 2)], [3]),
        lambda o: lrs.ChainedScheduler([lrs.LinearLR(o), lrs.StepLR(o, 2)]),
        lambda o: lrs.LambdaLR(o, lambda t: 0.9**t),
    ],
)
def test_a_scheduler_built_with_another_rate_gets_the_rate_of_the_run(make_scheduler):
    source, fresh = Session("SGD", make_scheduler).train(0, 6), Session("SGD", make_scheduler, lr=1)
    bridges.to_torch(bridges.from_torch(*source.objects), *fresh.objects)
    assert_identical(fresh.state(), source.state())


def test_the_state_dicts_load_and_share_nothing(tmp_path):
    make = functools.partial(Session, "AdamW", decaying)
    source, filled, loaded = make().train(0, 5), make(seed=1), make(seed=2)
    run = bridges.from_torch(*source.objects)
    before = jax.tree.map(np.array, (run.params, run.opt_state))
    states = bridges.to_torch(run, *filled.objects)
    filled.train(5, 9)
    torch.save(states, tmp_path / "back.pt")
    for each, state in zip(loaded.objects, torch.load(tmp_path / "back.pt").values(), strict=True):
        each.load_state_dict(state)
    assert_identical(loaded.train(5, 9).state(), source.train(5, 9).state())
    jax.tree.map(np.testing.assert_array_equal, (run.params, run.opt_state), before)


@pytest.mark.parametrize("line_search_fn", [None, slow("strong_wolfe")])
def test_lbfgs_comes_back_with_its_history_in_order(x64, line_search_fn):
    weights = np.linspace(0.1, 1, 12).reshape(3, 4)

    def loss(p, convert=np.asarray):
        z = (p["z"].real ** 2 + 0.3 * p["z"].imag ** 2 * p["frozen"] ** 2).sum()
        return (convert(weights) * (1 + p["w"] ** 2) ** 0.6).sum() + z

    def make(steps, seed=0):
        torch.manual_seed(seed)
        z = torch.randn(2, dtype=torch.cdouble)
        model = torch.nn.ParameterDict({"frozen": torch.randn(2), "w": torch.randn(3, 4), "z": z})
        model["frozen"].requires_grad_(False)
        optimizer = torch.optim.LBFGS(
            model.parameters(), 0.5, 2, 9, history_size=3, line_search_fn=line_search_fn
        )

        def closure():
            optimizer.zero_grad()
            (value := loss(model, torch.tensor)).backward()
            return value.detach()

        for _ in range(steps):
            optimizer.step(closure)
        return model, optimizer, lambda: optimizer.step(closure)

    *source, source_step = make(2)
    *fresh, fresh_step = make(0, seed=1)
    run = bridges.from_torch(*source)
    returned, expected = bridges.to_torch(run, *fresh)["optimizer"], source[1].state_dict()
    expected = expected["state"][0] | {"al": None}  # That is scratch space.
    assert_identical(returned["state"][0] | {"al": None}, expected)

    @jax.jit
    def advance(params, state):
        grads = jax.tree.map(jnp.conj, jax.grad(loss)(params))
        return jaxoptim.step(run.tx, grads, state, params, value_fn=loss)

    params, state = advance(run.params, run.opt_state)  # This wraps around the ring.
    bridges.to_torch(dataclasses.replace(run, params=params, opt_state=state), *fresh)
    fresh_step(), source_step(), source_step()
    assert error(dict(fresh[0]), dict(source[0]), run.params) < 1e-9


def test_a_transformation_built_by_hand_goes_to_torch(x64):
    model = torch.nn.ParameterDict({"w": torch.ones(3, 4)})
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    tx, params = jaxoptim.adam(jaxoptim.schedules.exponential(0.1, 0.95)), {"w": jnp.ones((3, 4))}
    grads = {"w": np.arange(12.0).reshape(3, 4)}
    params, state = jaxoptim.step(tx, grads, tx.init(params), params)
    run = jaxoptim.Run(params, {}, tx, state, 1)
    bridges.to_torch(run, model, optimizer, decaying(optimizer))
    set_grads(model, grads)
    optimizer.step()
    assert error(dict(model), jaxoptim.step(tx, grads, state, params)[0], params) < 1e-9
    with pytest.raises(MigrationError, match="with adam, but the optimizer here is torch's SGD"):
        bridges.to_torch(run, model, torch.optim.SGD(model.parameters()))
    stock = dataclasses.replace(run, opt_state=optax.adam(0.1).init(params))
    with pytest.raises(MigrationError, match="none of jaxoptim's optimizers"):
        bridges.to_torch(stock, model, optimizer)
    assert list(bridges.to_torch(stock, model)) == ["model"]


def test_a_plateau_built_by_hand_cuts_torchs_rate_once():
    model = torch.nn.ParameterDict({"w": torch.ones(2)})
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = lrs.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    tx = jaxoptim.reduce_on_plateau(jaxoptim.sgd(0.1), factor=0.5, patience=0)
    state = tx.init(params := {"w": jnp.ones(2)})
    for _ in range(3):
        params, state = jaxoptim.step(tx, params, state, params, value=1.0)
    for _ in range(2):
        bridges.to_torch(jaxoptim.Run(params, {}, tx, state, 3), model, optimizer, scheduler)
        assert (optimizer.param_groups[0]["lr"], scheduler.best) == (0.025, 1.0)


def one_group(session):
    return torch.optim.AdamW(session.model.parameters())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda s: (s.model, s.optimizer, lrs.StepLR(s.optimizer, 50, 0.5)), "StepLR would give"),
        (lambda s: (s.model, torch.optim.Adam(s.model.parameters())), "with torch's AdamW"),
        (lambda s: (s.model, one_group(s)), r"differ in \['lr'\]"),
        (lambda s: (s.model, torch.optim.AdamW([s.model["a"]])), "no optimizer here holds"),
        (lambda s: (s.model, one_group(Session())), "not a parameter of the model"),
        (lambda s: (s.model, s.optimizer, decaying(one_group(s))), "does not drive"),
        (lambda s: (torch.nn.ModuleDict({"net": s.model}), s.optimizer), "'net.a'"),
    ],
)
def test_a_mismatch_leaves_the_torch_objects_unchanged(arguments, message):
    run = bridges.from_torch(*Session("AdamW", decaying, weight_decay=0.3).train(0, 5).objects)
    session = Session(seed=1).train(0, 2)
    objects = arguments(session)
    before = copy.deepcopy([each.state_dict() for each in objects])
    with pytest.raises(MigrationError, match=message):
        bridges.to_torch(run, *objects)
    assert_identical([each.state_dict() for each in objects], before)


def test_what_torch_will_do_differently_is_a_warning():
    source, fresh = Session("AdamW", decaying).train(0, 5), Session(seed=1)
    fresh.model["frozen"].requires_grad_(True)
    with pytest.warns(UserWarning, match="The run") as caught:
        bridges.to_torch(bridges.from_torch(*source.objects), fresh.model, fresh.optimizer)
    first, second = (str(warning.message) for warning in caught)
    assert "'frozen' frozen" in first
    assert "no scheduler" in second
    assert fresh.optimizer.param_groups[0]["lr"] == pytest.approx(0.1 * 0.95**5)


def test_an_open_accumulation_window_is_not_dropped():
    model = torch.nn.ParameterDict({"w": torch.ones(2)})
    tx, params = jaxoptim.accumulate(jaxoptim.sgd(0.1), 2), {"w": jnp.ones(2)}
    run = jaxoptim.Run(params, {}, tx, tx.update(params, tx.init(params), params)[1], 1)
    with pytest.raises(MigrationError, match="1 micro-batches"):
        bridges.to_torch(run, model, torch.optim.SGD(model.parameters()))


def test_the_error_for_lost_torch_names_says_how_to_keep_them():
    model = torch.nn.ParameterDict({"w": torch.ones(2)})
    run = jaxoptim.Run.start({"other": jnp.ones(2)}, jaxoptim.sgd(0.1))
    with pytest.raises(MigrationError, match=r"^The run has no place for 'w'.*continues="):
        bridges.to_torch(run, model, torch.optim.SGD(model.parameters()))


def attending(name, seed):
    torch.manual_seed(seed)
    layers = {
        "attention": torch.nn.MultiheadAttention(4, 2, bias=name != "Muon"),
        "embed": torch.nn.Embedding(5, 4),
        "head": torch.nn.Linear(4, 5, bias=False),
        "norm": torch.nn.BatchNorm1d(4, affine=False),
    }
    model = torch.nn.ModuleDict(layers)
    model.head.weight = model.embed.weight
    return model, torch_factory(name, **rich(name))(model.parameters())


@pytest.mark.parametrize(
    "name", [n if n in ("AdamW", "Adafactor") else slow(n) for n in TORCH_NAMES]
)
def test_a_renamed_flax_layout_comes_back_bit_for_bit(name, tmp_path):
    model, optimizer = attending(name, 0)

    def closure():
        for param in model.parameters():  # Rows of very different sizes, as Q, K and V have.
            grad = (torch.randn_like(param).t() * 2.0 ** torch.arange(len(param))).t().contiguous()
            param.grad = grad.to_sparse(1) if name == "SparseAdam" else grad
        return model.norm(torch.randn(3, 4))[0, 0]

    for _ in range(3):
        optimizer.step(closure)
    rngs = nnx.Rngs(0)
    like = nnx.Dict(
        mixer=nnx.MultiHeadAttention(2, 4, use_bias=name != "Muon", rngs=rngs),
        embed=nnx.Embed(5, 4, rngs=rngs),
        norm=nnx.BatchNorm(4, use_bias=False, use_scale=False, rngs=rngs),
    )
    run = bridges.from_torch(model, optimizer, like=like, rename={"attention": "mixer"})
    if name in ("Adafactor", "LBFGS"):
        jaxoptim.save(tmp_path / "run", run)
        run = jaxoptim.restore(tmp_path / "run")
    elif name == "AdamW":
        run = jaxoptim.Run.from_nnx(like, run.nnx_optimizer(like), continues=run)
    returned = bridges.to_torch(run, *attending(name, 1))
    returned["model"]["norm.num_batches_tracked"] += 3  # Flax does not count them.
    expected = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    expected["optimizer"]["state"][0].pop("al", None)
    assert_identical(returned, expected)
