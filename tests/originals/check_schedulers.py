"""Runs that leave Cerebras' own schedulers part-way."""

import pytest

import jaxoptim
from tests.optimizers.sessions import Session
from tests.originals.packages import cerebras

lrs, wds = cerebras.lr_scheduler, cerebras.weight_decay_scheduler


def sequential(o):
    parts = [lrs.LinearLR(o, 0.0, 0.1, 8), lrs.CosineDecayLR(o, 0.1, 0.01, 20)]
    return lrs.SequentialLR(o, parts, [8])


SCHEDULERS = {
    "constant": lambda o: lrs.ConstantLR(o, 0.05),
    "polynomial": lambda o: lrs.PolynomialLR(o, 0.1, 0.01, 25, power=2.0),
    "linear": lambda o: lrs.LinearLR(o, 0.0, 0.1, 25),
    "cosine decay": lambda o: lrs.CosineDecayLR(o, 0.1, 0.01, 25),
    "exponential": lambda o: lrs.ExponentialLR(o, 0.1, 7, 0.5, staircase=True),
    "inverse time": lambda o: lrs.InverseExponentialTimeDecayLR(o, 0.1, 2, 9, 0.3),
    "inverse root": lambda o: lrs.InverseSquareRootDecayLR(o, 0.1, 2.0, 15),
    "annealing": lambda o: lrs.CosineAnnealingLR(o, 0.1, 13, 0.01),
    "restarts": lambda o: lrs.CosineAnnealingWarmRestarts(o, 0.1, 13, eta_min=0.01),
    "step": lambda o: lrs.StepLR(o, 0.1, 7, 0.5),
    "multi-step": lambda o: lrs.MultiStepLR(o, 0.1, 0.5, [5, 20]),
    "piecewise": lambda o: lrs.PiecewiseConstantLR(o, [0.1, 0.02, 0.05], [5, 20]),
    "multiplicative": lambda o: lrs.MultiplicativeLR(o, 0.1, 0.95),
    "lambda": lambda o: lrs.LambdaLR(o, 0.5),
    "cyclic": lambda o: lrs.CyclicLR(o, 0.01, 0.1, 4, 7, mode="triangular2"),
    "one cycle": lambda o: lrs.OneCycleLR(o, 0.01, 0.1, total_steps=50),
    "sequential": sequential,
    "chained": lambda o: lrs.ChainedScheduler([sequential(o), lrs.StepLR(o, 0.2, 7, 0.5)]),
    "scaled": lambda o: lrs.ScalePerParamLR(o, sequential(o)),
    "tags and decay": lambda o: [
        lrs.LinearLR(o, 0.0, 0.1, 25, param_group_tags="head"),
        wds.CosineDecayWD(o, 0.04, 0.4, 30),
    ],
}


def session_of(name, make_scheduler):
    def make(groups):
        return getattr(cerebras, name)(groups, lr=0.07)

    return Session(make, make_scheduler, tags={"head"}, adjust_learning_rate=0.25)


@pytest.mark.parametrize("make", SCHEDULERS.values(), ids=SCHEDULERS)
def test_each_scheduler_resumes_in_closed_form(make):
    session = session_of("AdamW", make).at(11)
    run = session.migrate()
    assert run.step == 11
    session.assert_goes_on(run, 1e-4)


@pytest.mark.parametrize("name", ["ASGD", "Rprop", "Lion"])
@pytest.mark.parametrize("steps", [0, 11])
def test_optimizers_that_keep_the_constructors_rate_or_no_count(name, steps):
    session = session_of(name, sequential).at(steps)
    session.assert_goes_on(session.migrate(), 1e-4)


def test_a_subclass_becomes_a_table():
    class Doubled(lrs.LinearLR):
        def _get_closed_form(self):
            return 2 * super()._get_closed_form()

    session = session_of("AdamW", lambda o: Doubled(o, 0.0, 0.1, 25)).at(11)
    with pytest.raises(jaxoptim.MigrationError, match="total_steps="):
        session.migrate()
    session.assert_goes_on(session.migrate(total_steps=50), 1e-4)


def test_the_rate_that_loading_leaves_stale_is_fixed():
    saved, session = session_of("AdamW", sequential).at(11), session_of("AdamW", sequential)
    session.scheduler.load_state_dict(saved.scheduler.state_dict())
    rate = session.migrate(step=11).recipe.rate("a", 11)
    assert rate == pytest.approx(float(saved.optimizer.param_groups[0]["lr"]), rel=1e-6)


def test_a_decoupled_decay_in_adam_is_refused():
    session = session_of("Adam", lambda o: wds.LinearWD(o, 0.1, 0.2, 10))
    with pytest.raises(jaxoptim.MigrationError, match="AdamW"):
        session.migrate()
