"""Runs that leave torch part-way and continue in both, on the same gradients."""

import copy
import math
import re
import warnings

import jax
import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as lrs

import bridges
import jaxoptim
from jaxoptim import MigrationError
from tests.bridges.schedulers.stepping import Wobble
from tests.cases import (
    as_numpy,
    error,
    every_scheduler,
    every_torch_optimizer_but_lbfgs,
    jit_step,
    rich,
    set_grads,
    torch_factory,
    torch_scheduler,
)

pytestmark = pytest.mark.usefixtures("x64")


class Session:
    """A torch run over three matrices. `c` gets its first gradient at step 15."""

    def __init__(self, name="AdamW", make_scheduler=None, every=1, **arguments):
        torch.manual_seed(0)
        self.model = torch.nn.ParameterDict({k: torch.randn(3, 4) for k in "abc"})
        a, b, c = self.model.values()
        groups = [{"params": [c, a]}, {"params": [b], "lr": 0.03}]
        self.optimizer = torch_factory(name, **{"lr": 0.1} | arguments)(groups)
        self.scheduler = make_scheduler and make_scheduler(self.optimizer)
        self.sparse, self.every, self.steps = name == "SparseAdam", every, 0

    def advance(self, steps):
        for _ in range(steps):
            rng = np.random.default_rng(self.steps)
            grads = {k: rng.standard_normal((3, 4)) for k in "abc"}
            active = {"a": True, "b": self.steps % 4 != 1, "c": self.steps >= 15}
            set_grads(self.model, {k: g for k, g in grads.items() if active[k]}, self.sparse)
            self.optimizer.step()
            self.steps += 1
            extra = {}
            if isinstance(self.scheduler, lrs.ReduceLROnPlateau):
                self.scheduler.step(metric := float(rng.random()))
                extra["value"] = metric
            elif self.scheduler and self.steps % self.every == 0:
                self.scheduler.step()
            yield grads, extra | {"active": active}

    def at(self, steps):
        list(self.advance(steps))
        return self

    def migrate(self, **options):
        return bridges.from_torch(self.model, self.optimizer, self.scheduler, **options)

    def assert_goes_on(self, run, steps=40, bound=1e-9):
        assert jaxoptim.Recipe.from_json(run.recipe.to_json()) == run.recipe
        params, state, advance = run.params, run.opt_state, jit_step(run.tx)
        for grads, extra in self.advance(steps):
            params, state = advance(grads, state, params, **extra)
        assert error(params, dict(self.model), run.params) < bound


@every_torch_optimizer_but_lbfgs
@pytest.mark.parametrize("steps", [0, 11])
def test_every_optimizer_resumes(name, steps):
    session = Session(name, lambda o: lrs.ExponentialLR(o, 0.95), **rich(name)).at(steps)
    run = session.migrate()
    assert run.step == steps
    session.assert_goes_on(run, bound=1e-3 if name == "Muon" else 1e-9)


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("line_search_fn", [None, "strong_wolfe"])
def test_lbfgs_resumes_with_a_frozen_and_a_complex_parameter(steps, line_search_fn):
    torch.manual_seed(0)
    shapes = {
        "frozen": torch.randn(2),
        "w": torch.randn(3, 4),
        "z": torch.randn(2, dtype=torch.cdouble),
    }
    model = torch.nn.ParameterDict(shapes)
    model["frozen"].requires_grad_(False)
    weights = np.linspace(0.1, 1, 12).reshape(3, 4)

    def loss(p, convert=np.asarray):
        z = (p["z"].real ** 2 + 0.3 * p["z"].imag ** 2 * p["frozen"] ** 2).sum()
        return (convert(weights) * (1 + p["w"] ** 2) ** 0.6).sum() + z

    def closure():
        optimizer.zero_grad()
        (value := loss(model, torch.tensor)).backward()
        return value.detach()

    optimizer = torch.optim.LBFGS(
        model.parameters(), 0.5, 2, 9, history_size=4, line_search_fn=line_search_fn
    )
    for _ in range(steps):
        optimizer.step(closure)
    run = bridges.from_torch(model, optimizer)
    params, state = run.params, run.opt_state

    @jax.jit
    def advance(params, state):
        grads = jax.tree.map(lambda g: g.conj(), jax.grad(loss)(params))
        return jaxoptim.step(run.tx, grads, state, params, value_fn=loss)

    for _ in range(3):
        optimizer.step(closure)
        params, state = advance(params, state)
    assert error(params, dict(model), run.params) < 1e-6


@every_scheduler
def test_every_scheduler_resumes(case):
    name = "SGD" if case[0] == "CyclicLR" else "AdamW"
    session = Session(name, lambda optimizer: torch_scheduler(optimizer, case)).at(12)
    varying_product = case[0] == "MultiplicativeLR" and case[1]["lr_lambda"](1) != 0.96
    run = session.migrate(total_steps=52 if varying_product else None)
    assert run.recipe.rate("b", 12) == pytest.approx(session.optimizer.param_groups[1]["lr"])
    assert any("table" in note for note in run.notes) == varying_product
    session.assert_goes_on(run)


def test_plateau_resumes_with_a_floor_for_each_group():
    settings = dict(factor=0.5, patience=2, cooldown=1, min_lr=[0.01, 0.0])
    session = Session(make_scheduler=lambda o: lrs.ReduceLROnPlateau(o, **settings)).at(13)
    assert session.optimizer.param_groups[0]["lr"] < 0.1
    session.assert_goes_on(session.migrate())


class Doubled(lrs.ExponentialLR):
    def get_lr(self):
        return [rate * (2 if self.last_epoch == 2000 else 1) for rate in super().get_lr()]


@pytest.mark.parametrize(
    "make",
    [
        lambda o: lrs.LambdaLR(o, [lambda t: min(1.0, t / 20), lambda t: 0.9**t]),
        lambda o: lrs.ChainedScheduler(
            [lrs.ExponentialLR(o, 0.9), lrs.CosineAnnealingLR(o, 30, 0.01)]
        ),
        lambda o: lrs.ChainedScheduler([lrs.ExponentialLR(o, 0.9), lrs.CosineAnnealingLR(o, 30)]),
        lambda o: lrs.ChainedScheduler([lrs.StepLR(o, 4), lrs.LambdaLR(o, lambda t: 0.9**t)]),
        lambda o: lrs.SequentialLR(
            o, [lrs.LinearLR(o), lrs.MultiplicativeLR(o, lambda t: 0.9)], [20]
        ),
        lambda o: lrs.SequentialLR(o, [lrs.LinearLR(o), lrs.OneCycleLR(o, 0.1, 40)], [20]),
        lambda o: torch.optim.swa_utils.SWALR(o, 0.01, anneal_epochs=30),
        lambda o: Doubled(o, 0.9),
        Wobble,
    ],
)
def test_what_has_no_closed_form_becomes_a_table_and_says_so(make):
    session = Session(make_scheduler=make).at(10)
    with pytest.raises(MigrationError, match=r"no closed form.*total_steps="):
        session.migrate()
    run = session.migrate(total_steps=50)
    assert any("table" in note for note in run.notes)
    session.assert_goes_on(run)


def test_a_warm_up_chained_with_a_cosine_has_a_closed_form():
    def make(o):
        return lrs.ChainedScheduler(
            [lrs.LinearLR(o, 0.1, total_iters=15), lrs.CosineAnnealingLR(o, 30)]
        )

    session = Session(make_scheduler=make).at(5)
    session.assert_goes_on(session.migrate())


@pytest.mark.parametrize(
    ("make", "total_steps"),
    [(lambda o: lrs.StepLR(o, 7), None), (lambda o: lrs.CosineAnnealingLR(o, 30, 0.001), 50)],
)
def test_a_rate_changed_by_hand_is_kept(make, total_steps):
    session = Session(make_scheduler=make).at(10)
    session.optimizer.param_groups[0]["lr"] /= 2
    run = session.migrate(total_steps=total_steps)
    assert any("by hand" in note for note in run.notes)
    session.assert_goes_on(run)


@pytest.mark.parametrize(
    "make", [lambda o: lrs.OneCycleLR(o, 0.1, 12), lambda o: lrs.LambdaLR(o, math.cos)]
)
def test_a_scheduler_that_steps_once_per_epoch(make):
    session = Session(make_scheduler=make, every=5).at(17)
    with pytest.raises(MigrationError, match="steps_per_epoch="):
        session.migrate()
    with pytest.raises(MigrationError, match="one scheduler step in 4 updates"):
        session.migrate(steps_per_epoch=4)
    run = session.migrate(steps_per_epoch=5, total_steps=57)
    assert run.step == 17
    session.assert_goes_on(run)


def test_a_scheduler_attached_late():
    session = Session().at(20)
    session.scheduler = lrs.CosineAnnealingLR(session.optimizer, 50)
    session.assert_goes_on(session.at(3).migrate(steps_per_epoch=1))


def test_a_tensor_rate():
    session = Session("SGD", lambda o: lrs.ExponentialLR(o, 0.9), lr=torch.tensor(0.1)).at(5)
    session.assert_goes_on(session.migrate())


def test_the_torch_objects_are_left_untouched_and_share_no_memory():
    session = Session(
        "Adam", lambda o: lrs.LambdaLR(o, lambda t: math.cos(t)), lr=torch.tensor(0.1)
    ).at(5)

    def everything():
        objects = session.model, session.optimizer, session.scheduler
        return repr(
            copy.deepcopy([each.state_dict() for each in objects])
        ), torch.get_rng_state().tolist()

    before = everything()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run = session.migrate(total_steps=30)
    assert everything() == before
    arrays = jax.tree.map(np.array, (run.params, run.opt_state))
    session.at(3)
    jax.tree.map(np.testing.assert_array_equal, (run.params, run.opt_state), arrays)


def test_frozen_tied_and_never_stepped_parameters_under_two_optimizers_and_clipping():
    torch.manual_seed(0)
    layers = {
        name: torch.nn.Linear(3, 3) for name in ("first", "tied", "frozen", "outside", "unused")
    }
    model = torch.nn.ModuleDict(layers | {"norm": torch.nn.BatchNorm1d(3, affine=False)})
    model.tied.weight = model.first.weight
    model.frozen.requires_grad_(False)
    rest = [
        model.first.bias,
        model.tied.bias,
        *model.frozen.parameters(),
        *model.unused.parameters(),
    ]
    optimizers = [
        torch.optim.RMSprop([model.first.weight]),
        torch.optim.AdamW([{"params": rest, "name": "rest"}]),
    ]
    scheduler = lrs.StepLR(optimizers[1], 2, 0.5)
    used = ["first.weight", "first.bias", "tied.bias"]

    def advance():
        grads = {n: np.array(torch.randn_like(p).tolist()) for n, p in model.named_parameters()}
        set_grads(dict(model.named_parameters()), {name: grads[name] for name in used})
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        for stepper in (*optimizers, scheduler):
            stepper.step()
        return grads

    for _ in range(3):
        advance()
    run = bridges.from_torch(torch.nn.DataParallel(model), optimizers, scheduler, max_norm=0.1)
    assert list(run.params) == [name for name, _ in model.named_parameters()]
    assert list(run.buffers) == [name for name, _ in model.named_buffers()]
    assert [group.name for group in run.recipe.groups] == ["group0", "rest", "frozen"]
    assert jaxoptim.slots_by_name(run.opt_state)["unused.weight"]["step"] == 0
    for words in (
        "Frozen.*'outside.bias'",
        "Never stepped.*'unused.weight'",
        "first.weight = tied.weight",
    ):
        assert any(re.search(words, note) for note in run.notes), words
    params, state = run.params, run.opt_state
    for _ in range(5):
        params, state = jaxoptim.step(run.tx, advance(), state, params, active="!unused.*")
    assert error(params, dict(model.named_parameters()), run.params) < 1e-9


def test_bfloat16_weights_keep_their_dtype_and_their_slots_become_float32():
    model = torch.nn.Linear(3, 2, dtype=torch.bfloat16)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3, dtype=torch.bfloat16)).sum().backward()
    optimizer.step()
    run = bridges.from_torch(model, optimizer)
    slot = jaxoptim.slots_by_name(run.opt_state)["weight"]["exp_avg"]
    assert (run.params["weight"].dtype, slot.dtype) == ("bfloat16", "float32")
    np.testing.assert_array_equal(slot, as_numpy(optimizer.state[model.weight]["exp_avg"].float()))


def test_a_subclass_counts_only_if_it_steps_as_its_base_does():
    class Same(torch.optim.Adam):
        pass

    class Other(torch.optim.Adam):
        def step(self, closure=None):
            return None

    model = torch.nn.Linear(2, 2)
    assert bridges.from_torch(model, Same(model.parameters())).recipe.groups[0].optimizer == "Adam"
    with pytest.raises(MigrationError, match="Other has a step"):
        bridges.from_torch(model, Other(model.parameters()))


def test_objects_that_do_not_belong_together():
    one, other = (Session(make_scheduler=lambda o: lrs.StepLR(o, 3)).at(4) for _ in range(2))
    for arguments, message in [
        ((other.model, one.optimizer), "not a parameter of the model"),
        ((one.model, one.optimizer, other.scheduler), "does not drive"),
        ((one.model, [one.optimizer, one.optimizer]), "stepped twice"),
        ((one.model.state_dict(), one.optimizer), "Pass the torch.nn.Module"),
    ]:
        with pytest.raises(MigrationError, match=message):
            bridges.from_torch(*arguments)
    with pytest.raises(MigrationError, match="not those that are left"):
        one.migrate(total_steps=2)
    assert any(
        "none was passed" in note for note in bridges.from_torch(one.model, one.optimizer).notes
    )
