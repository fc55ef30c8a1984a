"""Optimizers that a user adds, checked against their own torch classes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import bridges
import jaxoptim
from jaxoptim import ConfigError, MigrationError, extend
from jaxoptim.core.registry import BUILT_IN_SOURCES, OPTIMIZERS, SCHEDULES
from tests.bridges.torch_runs import Net, assert_continues, gradients, noted, save, small, train
from tests.registries import isolate


@dataclasses.dataclass(frozen=True, kw_only=True)
class BeliefRule(extend.Rule):
    name = "belief"
    b1: extend.Beta
    b2: extend.Beta
    eps: extend.NonNegative

    def slots(self):
        return {"exp_avg": 0.0, "exp_avg_sq": 0.0}

    def coefficients(self, t, scalars):
        return {"c1": extend.bias_correction(self.b1, t), "c2": extend.bias_correction(self.b2, t)}

    def step(self, leaf, k):
        g, m, s = leaf.grad, leaf.slots["exp_avg"], leaf.slots["exp_avg_sq"]
        m = leaf.store("exp_avg", self.b1 * m + (1 - self.b1) * g)
        s = leaf.store("exp_avg_sq", self.b2 * s + (1 - self.b2) * (g - m) ** 2)
        return -self.learning_rate * m / k["c1"] / (jnp.sqrt(s / k["c2"]) + self.eps)


def belief(learning_rate=0.01, b1=0.9, b2=0.99, eps=1e-6, *, weight_decay=0.0, mask=None):
    rule = BeliefRule(learning_rate=learning_rate, b1=b1, b2=b2, eps=eps, weight_decay=weight_decay)
    return extend.lift(rule, mask=mask)


class Belief(torch.optim.Optimizer):
    """It has the settings and slots of an old Adam, so their state dicts look the same."""

    def __init__(self, params, lr=0.01, betas=(0.9, 0.99), eps=1e-6, weight_decay=0.0, **more):
        super().__init__(
            params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay) | more
        )

    def count(self, group, state):
        state["step"] = state.get("step", 0) + 1
        return state["step"]

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            b1, b2 = group["betas"]
            for p in (p for p in group["params"] if p.grad is not None):
                state, g = self.state[p], p.grad + group["weight_decay"] * p
                t = float(self.count(group, state))
                m = state.setdefault("exp_avg", torch.zeros_like(p)).lerp_(g, 1 - b1)
                s = state.setdefault("exp_avg_sq", torch.zeros_like(p)).lerp_((g - m) ** 2, 1 - b2)
                p -= group["lr"] * m / (1 - b1**t) / ((s / (1 - b2**t)).sqrt() + group["eps"])


class Eager(Belief):
    """It counts in a tensor, and makes its state when it is built."""

    def __init__(self, params, **settings):
        super().__init__(params, **settings)
        for p in (p for group in self.param_groups for p in group["params"]):
            slots = {slot: torch.zeros_like(p) for slot in ("exp_avg", "exp_avg_sq")}
            self.state[p] = {"step": torch.tensor(0.0), **slots}


class CountsInGroups(Belief):
    def count(self, group, state):
        return group["step"]

    def step(self):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
        super().step()


class CountsElsewhere(Belief):
    def count(self, group, state):
        state["t"] = state.get("t", 0) + 1
        return state["t"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LarsRule(extend.Rule):
    name = "lars"
    elementwise = False
    trust: extend.Real

    def slots(self):
        return {"mu": 0.0}

    def scalar_slots(self):
        return {"warmth": 0.0}

    def coefficients(self, t, scalars):
        return {"warmth": 0.5 * scalars["warmth"] + 0.5}

    def step(self, leaf, k):
        ratio = self.trust * extend.norm(leaf.param) / extend.norm(leaf.grad)
        velocity = leaf.store("mu", 0.9 * leaf.slots["mu"] + ratio * leaf.grad)
        return -self.learning_rate * k["warmth"] * velocity

    def needs_params(self):
        return True


def lars(learning_rate, trust):
    return extend.lift(LarsRule(learning_rate=learning_rate, trust=trust))


class Lars(torch.optim.Optimizer):
    """It has no count and no defaults, and its first slot is a scalar."""

    def __init__(self, params, lr, trust):
        super().__init__(params, dict(lr=lr, trust=trust))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state, ratio = self.state[p], group["trust"] * p.norm() / p.grad.norm()
                warmth = state.setdefault("warmth", p.new_zeros(())).mul_(0.5).add_(0.5)
                velocity = state.setdefault("mu", torch.zeros_like(p))
                p -= group["lr"] * warmth * velocity.mul_(0.9).add_(ratio * p.grad)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FadingRule(extend.Rule):
    name = "fading"

    def coefficients(self, t, scalars):
        return {"step_size": self.learning_rate / t.astype(float)}

    def step(self, leaf, k):
        return -k["step_size"] * jnp.sign(leaf.grad)


def fading(learning_rate):
    return extend.lift(FadingRule(learning_rate=learning_rate))


class Fading(torch.optim.Optimizer):
    """It keeps nothing for a parameter."""

    def __init__(self, params, lr):
        super().__init__(params, dict(lr=lr))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for p in group["params"]:
                p -= group["lr"] / group["step"] * p.grad.sign()


BETAS = {"betas": ("b1", "b2")}
SETTINGS = dict(lr=0.05, betas=(0.8, 0.9), weight_decay=0.1)
CASES = {
    Belief: (belief, BETAS, SETTINGS),
    Eager: (belief, BETAS, SETTINGS),
    CountsInGroups: (belief, BETAS, SETTINGS),
    Lars: (lars, None, dict(lr=0.5, trust=0.1)),
    Fading: (fading, None, dict(lr=0.1)),
}
every_class = pytest.mark.parametrize("kind", CASES)


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    isolate(monkeypatch)


def add(kind=Belief, name=None, **options):
    factory, spelling, settings = CASES.get(kind, CASES[Belief])
    options = dict(source="lab", torch_class=kind, spelling=spelling) | options
    assert extend.register(name or kind.__name__, **options)(factory) is factory
    return settings


def objects(kind, steps=5, seed=0):
    """A model, and an optimizer with two groups and a scheduler, after some steps."""
    model, settings = small(seed), CASES.get(kind, CASES[Belief])[2]
    optimizer = kind([{"params": [model.weight]}, {"params": [model.bias], "lr": 0.02}], **settings)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    train(model, optimizer, scheduler, range(steps))
    return model, optimizer, scheduler


@every_class
def test_parity_by_name(kind):
    settings = add(kind)
    tx = jaxoptim.optimizer(kind.__name__, source="lab", **settings)
    assert bridges.check_parity(lambda params: kind(params, **settings), tx, steps=20).ok


def test_parity_names_the_slot_and_a_class_of_the_same_name_gets_no_looser_bound():
    add(name="Muon")
    report = bridges.check_parity(Belief, belief(b2=0.990001), steps=3)
    assert (report.ok, report.slot, report.bound) == (False, "exp_avg_sq", 1e-9)


@every_class
@pytest.mark.parametrize("steps", [0, 5])
def test_a_round_trip(kind, steps):
    add(kind)
    old, new = objects(kind, steps), objects(kind, 0, seed=1)
    run = bridges.from_torch(*old)
    assert run.step == steps
    theirs, ours = old[1].state_dict(), bridges.to_torch(run, *new)["optimizer"]
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=0)
    for index, slots in theirs["state"].items():
        assert {k: type(v) for k, v in ours["state"][index].items()} == {
            k: type(v) for k, v in slots.items()
        }
    assert_continues(run, *old)
    assert_continues(run, *new)


def test_through_a_flax_layout():
    add()
    old, new = objects(Belief), objects(Belief, 0, seed=1)
    run = bridges.from_torch(*old, like=nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
    moment = jaxoptim.slots_by_name(run.opt_state)["kernel"]["exp_avg"]
    np.testing.assert_array_equal(moment, old[1].state[old[0].weight]["exp_avg"].T)
    assert noted(run, "check_parity")
    ours = bridges.to_torch(run, *new)["optimizer"]
    torch.testing.assert_close(ours["state"], old[1].state_dict()["state"], rtol=0, atol=0)


@every_class
def test_load(kind, tmp_path):
    add(kind)
    old = objects(kind)
    path = save(tmp_path / "run.pt", *old)
    assert_continues(bridges.load(path, optimizer=kind, names=["weight", "bias"]), *old)


@pytest.mark.parametrize("given", ["Belief", "lab.Belief", "recipe", "pickled"])
def test_load_asks_which_class_where_a_built_in_one_fits_too(given, tmp_path):
    add(torch_class=f"{__name__}.Belief")
    model = Net()
    optimizer = Belief(model.parameters(), **SETTINGS)
    train(model, optimizer)
    path = save(tmp_path / "run.pt", model, optimizer)
    with pytest.raises(MigrationError, match=r"ambiguous.*'lab\.Belief'"):
        bridges.load(path, model=model)
    options = {"optimizer": given}
    if given == "recipe":
        options = {
            "recipe": jaxoptim.Recipe([jaxoptim.Group("all", "Belief", SETTINGS, source="lab")])
        }
    if given == "pickled":
        torch.save({"model": model.state_dict(), "optimizer": optimizer}, path)
        options = {}
    assert_continues(bridges.load(path, model=model, **options), model, optimizer)


def test_load_infers_a_class_that_has_keys_of_its_own_and_still_knows_torchs(tmp_path):
    model = small()
    for optimizer in Lars(model.parameters(), 0.5, 0.1), torch.optim.Adam(model.parameters()):
        train(model, optimizer)
        path = save(tmp_path / "run.pt", model, optimizer)
        if type(optimizer) is Lars:
            with pytest.raises(MigrationError, match="import the module that registers it"):
                bridges.load(path)
            add(Lars)
            add(Belief)
        assert_continues(bridges.load(path), model, optimizer)


def test_load_does_not_pick_between_classes_of_one_name(tmp_path):
    add(name="RAdam")
    path = save(tmp_path / "run.pt", *objects(Belief)[:2])
    with pytest.raises(MigrationError, match=r"'torch\.RAdam'.*'lab\.RAdam'"):
        bridges.load(path, optimizer="RAdam")


def test_a_recipe_is_restored_once_its_module_is_imported(tmp_path, monkeypatch):
    with monkeypatch.context() as first_process:
        isolate(first_process)
        add()
        old = objects(Belief)
        run = bridges.from_torch(*old)
        jaxoptim.save(tmp_path / "run", run)
    with pytest.raises(ConfigError, match=r"lab\.Belief is your own, first import the module"):
        jaxoptim.restore(tmp_path / "run")
    add(Lars)
    with pytest.raises(ConfigError, match=r"lab\.Belief is your own, first import the module"):
        jaxoptim.restore(tmp_path / "run")
    add(torch_class="not_installed.Belief")
    restored = jaxoptim.restore(tmp_path / "run")
    assert restored.recipe == run.recipe
    assert_continues(restored, *old)
    with pytest.raises(MigrationError, match=r"not_installed\.Belief', which cannot be imported"):
        bridges.from_torch(*old)


def test_lift_gives_a_rule_schedules_masks_and_skipping():
    model = small()
    optimizer = Belief([{"params": [model.weight], "weight_decay": 0.1}, {"params": [model.bias]}])
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    params = {name: jnp.array(p.detach().numpy()) for name, p in model.named_parameters()}
    tx = belief(lambda step: 0.01 * 0.5**step, weight_decay=0.1, mask="weight")
    state, advance = (
        tx.init(params),
        jax.jit(lambda *a, active: jaxoptim.step(tx, *a, active=active)),
    )
    for step in range(3):
        grads, active = gradients(model, step), {"weight": True, "bias": step != 1}
        params, state = advance(grads, state, params, active=active)
        for name, param in model.named_parameters():
            param.grad = torch.tensor(grads[name]) if active[name] else None
        optimizer.step()
        scheduler.step()
    for name, param in model.named_parameters():
        np.testing.assert_allclose(params[name], param.detach(), atol=1e-6)


def test_errors_use_torchs_spelling():
    add()
    with pytest.raises(ConfigError, match=r"Belief: betas\[1\] should be less than 1"):
        jaxoptim.optimizer("Belief", source="lab", betas=(0.9, 1.0))
    extend.register("Bare", source="lab", spelling=BETAS)(lambda learning_rate, b1, b2: None)
    with pytest.raises(ConfigError, match="needs the argument 'betas'"):
        jaxoptim.optimizer("Bare", source="lab", lr=0.1)


def test_the_bridge_loses_no_setting(tmp_path):
    model = small()
    with pytest.raises(MigrationError, match=r"torch_class= of jaxoptim\.extend\.register"):
        bridges.from_torch(model, Belief(model.parameters()))
    add()
    with pytest.raises(MigrationError, match="settings 'rectify' in torch"):
        bridges.from_torch(model, Belief(model.parameters(), rectify=True))
    path = save(tmp_path / "run.pt", model, Belief(model.parameters(), rectify=True))
    add(fixed={"rectify": False})
    assert bridges.from_torch(model, Belief(model.parameters(), rectify=False)).step == 0
    with pytest.raises(ConfigError, match="rectify can only be False"):
        bridges.from_torch(model, Belief(model.parameters(), rectify=True))
    with pytest.raises(MigrationError, match="rectify can only be False"):
        bridges.load(path, optimizer=Belief)
    hiding = Belief(model.parameters())
    del hiding.defaults["eps"]
    with pytest.raises(MigrationError, match="keeps 'eps' outside its groups"):
        bridges.from_torch(model, hiding)


def test_a_subclass_with_another_step_is_not_mistaken_for_the_registered_class():
    add()
    with pytest.raises(MigrationError, match="CountsInGroups has a step that jaxoptim does not"):
        bridges.from_torch(*objects(CountsInGroups))


def test_a_count_under_another_name_is_asked_for():
    add(CountsElsewhere)
    model, optimizer, _ = objects(CountsElsewhere)
    with pytest.raises(MigrationError, match="count its updates in 't'"):
        bridges.from_torch(model, optimizer)
    run = bridges.from_torch(model, optimizer, step=5)
    with pytest.raises(MigrationError, match="keeps 't' in torch"):
        bridges.to_torch(run, model, optimizer)
    assert_continues(run, model, optimizer)


@pytest.mark.parametrize(
    ("factory", "options", "message"),
    [
        (belief, dict(name="a.b"), "name should be"),
        (belief, dict(source="My-Lab"), "source should be"),
        (belief, dict(source="torch"), "is jaxoptim's"),
        (belief, dict(torch_class=len), "Pass a class"),
        (belief, dict(spelling={"betas": ("b1", "beta2")}), "'beta2', which its factory"),
        (belief, dict(spelling={"rate": "learning_rate"}), "always lr"),
        (lambda lr: None, {}, "no learning_rate"),
        (lambda learning_rate, **more: None, {}, r"takes \*\*more"),
        (lars, dict(name="belief"), "already has"),
    ],
)
def test_a_bad_registration_changes_nothing(factory, options, message):
    add()
    before = list(OPTIMIZERS)
    with pytest.raises(ConfigError, match=message):
        extend.register(**dict(name="New", source="lab") | options)(factory)
    assert list(OPTIMIZERS) == before


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"step": lambda self, leaf, k: None}, "step should return the parameter's update"),
        ({"step": lambda self, leaf, k: leaf.store("nu", 0)}, "no slot 'nu'"),
        ({"slots": lambda self: ["mu"]}, "slots should return"),
    ],
)
def test_a_mistake_in_a_rule_is_named(methods, message):
    def take_a_step():
        tx = extend.lift(type("Slip", (FadingRule,), methods)(learning_rate=0.1))
        tx.update(jnp.ones(2), tx.init(jnp.ones(2)))

    with pytest.raises(ConfigError, match=message):
        take_a_step()


def test_the_error_for_a_name_without_its_source_names_the_source():
    add()
    with pytest.raises(ConfigError, match="pass source='lab'"):
        jaxoptim.optimizer("Belief")


def test_a_rule_needs_a_name():
    class Nameless(extend.Rule):
        step = FadingRule.step

    with pytest.raises(ConfigError, match="Nameless needs a name"):
        Nameless(learning_rate=0.1)


def test_only_the_built_in_sources_are_closed():
    assert {entry.source for entry in (*OPTIMIZERS, *SCHEDULES)} <= set(BUILT_IN_SOURCES)
