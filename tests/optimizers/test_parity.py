"""Each optimizer matches torch within the bounds of `check_parity`."""

import numpy as np
import pytest
import torch
from torch.testing._internal.common_optimizers import optim_db

import bridges
import jaxoptim
from jaxoptim.core.registry import OPTIMIZERS
from tests.cases import TORCH_NAMES, every_torch_optimizer, rich, torch_factory

both_precisions = pytest.mark.parametrize("dtype", ["float64", "float32"])

TORCH_INPUTS = [
    pytest.param(info.optim_cls.__name__, case.kwargs, id=f"{info.optim_cls.__name__}-{case.desc}")
    for info in optim_db
    for case in info.optim_inputs_func(device="cpu")
]
# The others are about lists of parameters, or about which implementation takes tensors.
TORCH_ERRORS = [
    pytest.param(info.optim_cls.__name__, bad.kwargs, id=f"{info.optim_cls.__name__}-{bad.desc}")
    for info in optim_db
    for error in info.optim_error_inputs_func(device="cpu", dtype=torch.float32)
    if (bad := error.optimizer_error_input).kwargs
    and "capturable" not in error.error_regex
    and "both floats" not in error.error_regex
]


def assert_parity(name, arguments, **options):
    tx = jaxoptim.optimizer(name, **arguments)
    # torch computes with a float32 tensor rate in float32, which is no reference for float64.
    plain = {k: v.item() if torch.is_tensor(v) else v for k, v in arguments.items()}
    report = bridges.check_parity(torch_factory(name, **plain), tx, **options)
    assert report.ok, report


def test_the_registry_covers_torch():
    installed = {name for name in TORCH_NAMES if hasattr(torch.optim, name)}
    assert installed == {info.optim_cls.__name__ for info in optim_db}
    if torch.__version__.startswith("2.13."):  # The manual quotes this release's counts.
        assert (len(installed), len(TORCH_INPUTS), len(TORCH_ERRORS)) == (15, 91, 35)


@pytest.mark.every_version
@every_torch_optimizer
def test_arguments_and_defaults_are_torchs(name):
    entry = OPTIMIZERS.find(name, "torch")
    theirs = torch_factory(name)([torch.zeros(2, 2)]).defaults
    theirs = {k: v for k, v in theirs.items() if k not in entry.ignored and k not in entry.fixed}
    ours = {k: entry.default(k) for k in entry.spelling if k not in ("mask", "layout")}
    if name == "LBFGS":  # Its maximize came with torch 2.14.
        theirs = {"maximize": False} | theirs | {"max_eval": None}
    assert ours == theirs


@pytest.mark.parametrize("dtype", ["float64", pytest.param("float32", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "arguments"), TORCH_INPUTS)
def test_torchs_own_inputs(name, arguments, dtype):
    assert_parity(name, arguments, dtype=dtype)


@pytest.mark.parametrize(("name", "arguments"), TORCH_ERRORS)
def test_torchs_own_bad_hyperparameters_are_refused(name, arguments):
    with pytest.raises(jaxoptim.ConfigError, match=f"{name}: ({'|'.join(arguments)})"):
        jaxoptim.optimizer(name, **arguments)


@both_precisions
@pytest.mark.parametrize("name", ["Adam", "Adamax", "NAdam", "RAdam", "SparseAdam"])
@pytest.mark.parametrize("betas", [(0.999, 0.9999), (0.0, 0.0)])
def test_extreme_betas(name, betas, dtype):
    assert_parity(name, dict(betas=betas), dtype=dtype)


@both_precisions
@pytest.mark.every_version
@pytest.mark.skipif(torch.__version__ < "2.14", reason="came with torch 2.14")
def test_muons_unclamped_gain(dtype):
    # The default parameters have a tall matrix and a wide one, whose gain is below 1.
    assert_parity("Muon", dict(adjust_lr_fn="spectral_unclamped"), dtype=dtype, steps=50)


@pytest.mark.parametrize("b2", [0.5, 0.9, 0.9995])
def test_radam_starts_to_rectify_when_torch_does(b2):
    assert_parity("RAdam", dict(betas=(0.9, b2), lr=0.1), dtype="float32", steps=50)


@pytest.mark.parametrize("name", sorted(set(TORCH_NAMES) - {"LBFGS"}))
def test_tiny_gradients(name):
    params = {"w": np.zeros((4, 5)), "v": np.zeros((3, 2))}
    assert_parity(name, rich(name), params=params, gradient_scale=1e-9)


@pytest.mark.parametrize(
    "name", [n for n in TORCH_NAMES if n not in ("SGD", "ASGD", "Rprop", "LBFGS")]
)
def test_large_eps(name):
    assert_parity(name, dict(eps={"Adafactor": (0.5, 2.0), "Muon": 30.0}.get(name, 0.5)))


@pytest.mark.parametrize("name", sorted(set(TORCH_NAMES) - {"Adafactor", "Muon", "SparseAdam"}))
def test_complex_scalar_and_empty_leaves(name):
    rng = np.random.default_rng(0)
    params = {
        "complex": rng.standard_normal((3, 2)) + 1j * rng.standard_normal((3, 2)),
        "scalar": np.array(0.5),
        "empty": np.zeros((3, 0)),
    }
    assert_parity(name, {} if name == "LBFGS" else rich(name), params=params)


def random_arguments(name, rng):
    def log_uniform(low, high):
        return float(np.exp(rng.uniform(np.log(low), np.log(high))))

    def near_one():
        return 1 - log_uniform(1e-3, 0.5)

    def flag():
        return bool(rng.integers(2))

    draws = {
        "lr": log_uniform(1e-3, 0.1),
        "betas": (near_one(), near_one()),
        "eps": (log_uniform(1e-9, 1e-2), 0.5) if name == "Adafactor" else log_uniform(1e-9, 1e-2),
        "weight_decay": log_uniform(1e-3, 0.3),
        "momentum": rng.uniform(0.1, 0.95),
        "momentum_decay": log_uniform(1e-3, 0.1),
        "alpha": near_one(),
        "rho": near_one(),
        "lr_decay": log_uniform(1e-3, 0.1),
        "initial_accumulator_value": rng.uniform(),
        "etas": (rng.uniform(0.1, 0.9), rng.uniform(1.1, 2)),
        "step_sizes": (log_uniform(1e-6, 1e-3), log_uniform(0.01, 1)),
        "lambd": log_uniform(1e-4, 0.1),
        "t0": rng.uniform(0, 100),
        "beta2_decay": rng.uniform(-1, 0),
        "d": rng.uniform(1, 2),
        "ns_steps": int(rng.integers(1, 6)),
        "adjust_lr_fn": ["original", "match_rms_adamw"][flag()],
        "history_size": int(rng.integers(1, 8)),
        "max_iter": int(rng.integers(1, 6)),
        "line_search_fn": [None, "strong_wolfe"][flag()],
        **{key: flag() for key in ("maximize", "amsgrad", "centered", "nesterov")},
        "decoupled_weight_decay": flag(),
    }
    draws["dampening"] = 0.0 if draws["nesterov"] else rng.uniform()
    if name == "LBFGS":  # Only torch 2.14 takes it; see test_lbfgs.
        del draws["maximize"]
    return {key: draws[key] for key in OPTIMIZERS.find(name, "torch").spelling if key in draws}


@every_torch_optimizer
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
def test_random_settings(name, seed):
    rng = np.random.default_rng([seed, *name.encode()])
    assert_parity(name, random_arguments(name, rng), seed=seed)


def test_a_plateau_gets_the_same_metric_on_both_sides():
    def make(params):
        optimizer = torch.optim.SGD(params, 0.1)
        return optimizer, torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=3)

    def check(patience):
        tx = jaxoptim.reduce_on_plateau(jaxoptim.sgd(0.1), patience=patience)
        return bridges.check_parity(make, tx, steps=30)

    assert check(3).ok
    assert not check(4).ok


def test_adafactors_default_eps_does_not_loosen_the_float32_bound():
    report = bridges.check_parity(torch.optim.Adafactor, jaxoptim.adafactor(), dtype="float32")
    assert report.ok
    assert report.bound < 1e-4
