"""The other sources' optimizers against their torch references, from the start and part-way."""

import dataclasses
import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as lrs

import bridges
import jaxoptim
from bridges.references import apex, pretrained_bert, reference
from bridges.sources import kind_of_entry, rewrap, unwrap
from jaxoptim import ConfigError, MigrationError
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.core.state import find_states
from jaxoptim.transforms.master_weights import MasterState
from tests.cases import as_numpy, error, jit_step, set_grads
from tests.optimizers.sessions import FOREIGN, SHAPES, Session, each, rich

TELLING = (
    *("cerebras.Adam", "cerebras.Adafactor", "cerebras.Rprop"),
    *("slm_lab.Lookahead", "pretrained_bert.BertAdam", "apex.FusedAdam"),
)


def maker(entry, **changes):
    return lambda params: reference(entry.source, entry.name)(params, **rich(entry) | changes)


def test_the_lookup():
    assert reference("torch", "adamw") is torch.optim.AdamW
    assert len(FOREIGN) == 24
    with pytest.raises(ConfigError, match="Lamb"):
        reference("cerebras", "Lambs")


@each([entry for entry in FOREIGN if entry.name != "Lookahead"])
def test_both_sides_have_the_same_defaults(entry):
    for key, default in reference(entry.source, entry.name).ARGUMENTS.items():
        ours = entry.fixed[key] if key in entry.fixed else entry.default(key)
        assert ours == default or (key == "lr" and not isinstance(default, float)), key


@each(FOREIGN, fast=["slm_lab.GlobalAdam"])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_parity(entry, dtype):
    report = bridges.check_parity(maker(entry), entry.build(rich(entry)), dtype=dtype)
    assert report.ok, report


def test_parity_names_a_slot_that_has_another_name_in_the_source():
    entry = OPTIMIZERS.find("BertAdam", "pretrained_bert")
    report = bridges.check_parity(maker(entry), entry.build(rich(entry) | {"b2": 0.99}), steps=3)
    assert (report.ok, report.slot) == (False, "exp_avg_sq")


@pytest.mark.usefixtures("x64")
@each(FOREIGN, fast=TELLING)
@pytest.mark.parametrize("steps", [pytest.param(0, marks=pytest.mark.slow), 11])
def test_a_run_resumes(entry, steps):
    session = Session(maker(entry), lambda o: lrs.ExponentialLR(o, 0.95)).at(steps)
    run = session.migrate()
    assert run.step == steps
    rate = jaxoptim.metrics(run.opt_state)["learning_rate/group0"]
    assert rate == pytest.approx(run.recipe.rate("a", steps))
    session.assert_goes_on(run, 1e-9)


@each(FOREIGN)
def test_a_reference_continues_from_its_own_state_dict(entry):
    # Lookahead saves no slow weights, but at step 21 they equal the parameters.
    saved, loaded = Session(maker(entry)).at(21), Session(maker(entry), seed=1)
    torch.save((saved.model.state_dict(), saved.optimizer.state_dict()), file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    loaded.model.load_state_dict(weights)
    loaded.optimizer.load_state_dict(state)
    loaded.steps = 21
    torch.testing.assert_close(dict(loaded.at(5).model), dict(saved.at(5).model))


@pytest.mark.parametrize("steps", [0, 1, 829, 5000, 80_000])
def test_the_count_is_read_from_a_running_float32_power(steps):
    powers = np.cumprod(np.full((steps + 1, 2), (0.9, 0.999), np.float32), axis=0)[-1]
    state = dict(zip(("beta1_power", "beta2_power"), torch.tensor(powers), strict=True))
    assert (
        kind_of_entry(OPTIMIZERS.find("AdamW", "cerebras")).count({"betas": (0.9, 0.999)}, state)
        == steps
    )


def test_powers_that_have_underflowed_leave_no_bias_to_correct():
    entry = OPTIMIZERS.find("AdamW", "cerebras")
    session = Session(maker(entry, betas=(0.1, 0.3))).at(120)
    run = session.migrate()
    assert any("step=" in note for note in run.notes)
    session.assert_goes_on(run, 1e-4)


@pytest.mark.usefixtures("x64")
def test_a_copy_of_the_early_bert_adam_is_known_by_its_keys():
    class BertAdam(torch.optim.Optimizer):
        def step(self):
            raise AssertionError

    model = torch.nn.Linear(2, 2)
    keys = dict(lr=0.1, schedule="warmup_linear", t_total=10, b1=0.9, b2=0.99, e=1e-6)
    keys |= dict(weight_decay=0.01, max_grad_norm=1.0)
    for warmup, rates in [(0.2, [0, 0.05, 0.1]), (-1, [0.05, 0.045, 0.04])]:
        run = bridges.from_torch(model, BertAdam(model.parameters(), keys | {"warmup": warmup}))
        assert run.recipe.rate("bias", np.arange(3)) == pytest.approx(rates)
        assert any("assumed to be a copy" in note for note in run.notes)


def test_what_only_looks_like_a_known_optimizer_is_refused():
    class FusedAdam(torch.optim.Optimizer):  # As in apex today, it has other arithmetic.
        def step(self):
            raise AssertionError

    class Mine(pretrained_bert.WarmupLinearSchedule):
        pass

    model = torch.nn.Linear(2, 2)
    with pytest.raises(MigrationError, match="FusedAdam has a step"):
        bridges.from_torch(model, FusedAdam(model.parameters(), {"bias_correction": True}))
    with pytest.raises(MigrationError, match="schedule is a Mine"):
        bridges.from_torch(model, pretrained_bert.BertAdam(model.parameters(), 1, schedule=Mine()))


def half_precision_run(steps):
    torch.manual_seed(0)
    model = torch.nn.ParameterDict({k: torch.randn(s).half() for k, s in SHAPES.items()})
    groups = [{"params": [model["c"], model["a"]], "weight_decay": 0.1}, {"params": [model["b"]]}]
    inner = apex.FusedAdam(groups, lr=0.01, bias_correction=False, max_grad_norm=1.0)
    optimizer = apex.FP16_Optimizer(inner, dynamic_loss_scale=True)
    optimizer.scale_window = 4

    def advance(step):
        rng = np.random.default_rng(step)
        with np.errstate(over="ignore"):
            grads = {
                k: np.float16(rng.standard_normal(s) * optimizer.cur_scale)
                for k, s in SHAPES.items()
            }
        set_grads(model, grads)
        optimizer.step()
        return grads

    for step in range(steps):
        advance(step)
    return model, optimizer, advance


def test_fp16_optimizer_brings_its_masters_and_its_scale():
    model, optimizer, advance = half_precision_run(9)
    run = bridges.from_torch(model, optimizer)
    assert run.step == 9
    params, state, step, scales = run.params, run.opt_state, jit_step(run.tx), []
    for index in range(9, 30):
        params, state = step(advance(index), state, params)
        scales.append(optimizer.cur_scale)
        assert jaxoptim.metrics(state)["loss_scale"] == optimizer.cur_scale
    assert {-1, 1} <= set(np.sign(np.diff(scales)))
    (node,) = find_states(state, MasterState)
    masters = {name: unwrap(optimizer).masters[param] for name, param in model.items()}
    assert error(node.masters, masters, run.params) < 1e-5
    assert {param.dtype for param in params.values()} == {jnp.dtype("float16")}


def test_a_float32_model_starts_from_the_masters():
    model, optimizer, _ = half_precision_run(9)
    like = {"params": {name: jnp.zeros(shape) for name, shape in SHAPES.items()}}
    run = bridges.from_torch(model, optimizer, like=like)
    masters = {name: as_numpy(unwrap(optimizer).masters[param]) for name, param in model.items()}
    np.testing.assert_equal(jax.device_get(run.params), masters)


def test_wrappers_are_put_together_again():
    for saved, fresh in [
        (half_precision_run(9)[1], half_precision_run(0)[1]),
        [Session(maker(OPTIMIZERS.find("Lookahead", "slm_lab"))).at(n).optimizer for n in (8, 0)],
    ]:
        old, new = unwrap(saved), unwrap(fresh)
        for source, target in zip(old.slow or old.masters, new.slow or new.masters, strict=True):
            (new.slow or new.masters)[target].copy_((old.slow or old.masters)[source])
            new.state[target] = old.state[source]
        rewrap(dataclasses.replace(new, calls=old.calls, scaling=old.scaling))
        np.testing.assert_equal(*(jax.tree.map(as_numpy, o.state_dict()) for o in (fresh, saved)))


def test_a_grad_scaler_and_accumulation_continue():
    torch.manual_seed(0)
    model = torch.nn.ParameterDict({"w": torch.randn(3, 4)})
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    scheduler, scaler = (
        lrs.ExponentialLR(optimizer, 0.9),
        torch.amp.GradScaler("cpu", 8.0, 3, 0.25, 3),
    )

    def update(step):
        grads = np.random.default_rng(step).standard_normal((2, 3, 4), np.float32)
        grads[0, 0, 0] = np.inf if step % 5 == 2 else 1
        scale = scaler.get_scale()
        optimizer.zero_grad()
        for grad in grads:
            scaler.scale((model["w"] * torch.tensor(grad)).sum() / 2).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 2.0)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        return grads * scale

    for step in range(5):
        update(step)
    run = bridges.from_torch(model, optimizer, scheduler, max_norm=2.0, scaler=scaler, accumulate=2)
    assert run.step == 5
    params, state, advance = run.params, run.opt_state, jit_step(run.tx)
    for step in range(5, 20):
        for grad in update(step):
            params, state = advance({"w": grad}, state, params)
        assert jaxoptim.metrics(state)["loss_scale"] == scaler.get_scale()
    assert error(params, dict(model), run.params) < 1e-5

    off = torch.amp.GradScaler("cpu", enabled=False)
    assert bridges.from_torch(model, optimizer, scheduler, scaler=off).recipe.loss_scale is None
    with pytest.raises(MigrationError, match="GradScaler"):
        bridges.from_torch(model, optimizer, scheduler, scaler=8.0)
    with pytest.raises(ConfigError, match="accumulate"):
        bridges.from_torch(model, optimizer, scheduler, accumulate=0)


@pytest.mark.usefixtures("x64")
def test_schedules_that_count_micro_batches():
    model = torch.nn.ParameterDict({"w": torch.zeros(2)})
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    scheduler = lrs.ExponentialLR(optimizer, 0.9)
    settings = jaxoptim.Accumulation(3, "sum", schedule_clock="call")

    def batch(index):
        (model["w"].sum() * np.cos(index)).backward()
        if index % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step()
        return {"w": np.full(2, np.cos(index))}

    with pytest.warns(UserWarning, match="before `optimizer.step"):
        [batch(index) for index in range(6)]
    run = bridges.from_torch(model, optimizer, scheduler, accumulate=settings)
    params, state, advance = run.params, run.opt_state, jit_step(run.tx)
    for index in range(6, 13):
        params, state = advance(batch(index), state, params)
    assert error(params, dict(model), run.params) < 1e-9
    with pytest.raises(MigrationError, match="1 micro-batches into a window of 3"):
        bridges.from_torch(model, optimizer, scheduler, accumulate=settings)
