"""A call in a stack's original form works, or gets an error that shows our form."""

import argparse
import copy

import jax.numpy as jnp
import optax
import pydantic
import pytest
import torch

import jaxoptim
from jaxoptim import ConfigError, TreeError, UnusedKeyWarning
from jaxoptim.dialects import cerebras, consistency, recap, slm_lab

PARAMS = {"w": jnp.ones(2)}
SGD, SPEC = {"sgd": {"lr": 0.25}}, {"name": "SGD", "lr": 0.25}
TX, NET = optax.sgd(1.0), torch.nn.Linear(1, 1)
LINE = {"scheduler": "Constant", "learning_rate": 1}
BUILDERS = {
    "cerebras": lambda: cerebras.configure_optimizer("SGD", PARAMS, learning_rate=0.25),
    "consistency": lambda: consistency.get_optimizer({"optim": "adagrad", "learning_rate": 0.25}),
    "recap": lambda: recap.build_optimizer(PARAMS, SGD),
    "slm_lab": lambda: slm_lab.get_optim(SPEC),
}


def assert_steps(tx):
    params, _ = jaxoptim.step(tx, PARAMS, tx.init(PARAMS), PARAMS)
    assert params["w"].tolist() == pytest.approx([0.75, 0.75])


@pytest.mark.parametrize(
    ("call", "ours"),
    [
        (lambda: cerebras.configure_lr_scheduler(TX, LINE), r"scheduler\(learning_rate\)"),
        (lambda: cerebras.configure_lr_scheduler(TX, learning_rate=LINE), "configure_optimizer"),
        (lambda: cerebras.configure_lr_scheduler(LINE, adjust_learning_rate={}), "applies"),
        (lambda: cerebras.configure_optimizer(params=PARAMS), "optimizer_type, params"),
        (lambda: consistency.grad_sanity_check(TX, NET, 8), r"check\(grads, batch_size\)"),
        (lambda: consistency.grad_sanity_check(TX, PARAMS), r"check\(grads, batch_size\)"),
        (lambda: slm_lab.get_optim(NET, SPEC), r"get_optim\(optim_spec"),
        (lambda: slm_lab.get_optim(PARAMS, SPEC), r"get_optim\(optim_spec"),
        (lambda: slm_lab.get_optim(net=NET, optim_spec=SPEC), r"get_optim\(optim_spec"),
        (lambda: slm_lab.get_optim(NET, optim_spec=SPEC), r"get_optim\(optim_spec"),
        (lambda: slm_lab.get_lr_scheduler(TX, {}), r"get_lr_scheduler\(lr, "),
        (lambda: slm_lab.get_lr_scheduler(optim=TX, lr_scheduler_spec={}), r"scheduler\(lr, "),
        (lambda: slm_lab.get_optim(SPEC, verison=4), "Did you mean 'version'"),
        (lambda: recap.build_optimizer(PARAMS, config=SGD), r"params, optimizer_config"),
    ],
)
def test_a_call_in_the_original_form_gets_an_error_that_shows_our_form(call, ours):
    with pytest.raises(ConfigError, match=ours):
        call()


@pytest.mark.parametrize("stack", BUILDERS)
def test_the_result_is_a_transformation_that_explains_torchs_methods(stack):
    tx = BUILDERS[stack]()
    init, update = tx
    for same in tx, optax.chain(tx), optax.GradientTransformation(init, update), copy.copy(tx):
        assert_steps(same)
    assert not hasattr(tx, "step")
    for method, ours in ("step", r"jaxoptim\.step"), ("share_memory", "hogwild"):
        with pytest.raises(ConfigError, match=ours):
            getattr(tx, method)()


def test_recaps_pair_is_an_optimizer_and_a_scheduler():
    optimizer, scheduler = recap.build_optimizer(PARAMS, SGD)
    scheduler.step()
    assert_steps(optimizer)
    with pytest.raises(ConfigError, match=r"jaxoptim\.metrics"):
        scheduler.get_last_lr()
    with pytest.raises(TreeError, match="named_parameters"):
        recap.build_optimizer(NET, SGD)


def test_recaps_configs_may_be_pydantic_objects():
    rate = pydantic.create_model("LearningRate", constant=(float, 0.25))()
    config = pydantic.create_model("Config", sgd=(dict, {}), learning_rate=(type(rate), rate))()
    assert_steps(recap.build_optimizer(PARAMS, config))
    assert recap.compute_lr(rate, 3) == 0.25


def test_consistencys_count_of_updates_gets_a_warning():
    shared = argparse.Namespace(num_train_ex=100, num_update=50)
    with pytest.warns(UnusedKeyWarning, match=r"shared\.num_update .* warm-up starts at 0"):
        consistency.get_optimizer({"optim": "adam_fp16"}, shared)
