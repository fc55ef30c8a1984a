import itertools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxoptim
from jaxoptim import ConfigError, Run, hogwild


def test_four_workers_converge_as_torch_does_on_the_same_stale_gradients(x64):
    target, together, applied = np.arange(4.0), threading.Barrier(4), {}
    gradient = jax.jit(jax.grad(lambda params, x: jnp.mean((x @ (params["w"] - target)) ** 2)))

    def work(shared, index):
        rng = np.random.default_rng(index)
        for _ in range(100):
            run = shared.run
            together.wait(timeout=60)  # Now all four hold parameters that are about to go stale.
            grads = gradient(run.params, rng.normal(size=(16, 4)))
            applied[shared.apply(grads)] = run.step, grads["w"]

    start = Run.start({"w": jnp.zeros(4)}, jaxoptim.adam(0.05, b1=0.5))
    run = hogwild(work, start, workers=4)
    assert sorted(applied) == list(range(1, 401))
    assert run.step == jaxoptim.slots_by_name(run.opt_state)["w"]["step"] == 400
    assert max(step - 1 - read for step, (read, _) in applied.items()) >= 3
    np.testing.assert_allclose(run.params["w"], target, atol=1e-3)
    assert not start.params["w"].any()

    weight = torch.zeros(4, requires_grad=True)
    adam = torch.optim.Adam([weight], 0.05, betas=(0.5, 0.999))
    for step in sorted(applied):
        weight.grad = torch.tensor(np.array(applied[step][1]))
        adam.step()
    np.testing.assert_allclose(run.params["w"], weight.detach(), rtol=0, atol=1e-10)


def test_no_update_is_lost_when_workers_do_nothing_but_apply():
    def work(shared, index):
        for _ in range(300):
            shared.apply({"tally": -np.eye(4, dtype=np.float32)[index], "idle": None})

    params = {"tally": jnp.zeros(4), "idle": jnp.ones(1)}
    run = hogwild(work, Run.start(params, jaxoptim.sgd(1.0)))
    assert run.params["tally"].tolist() == [300] * 4


def test_a_workers_exception_stops_the_others_and_reaches_the_caller():
    def work(shared, index):
        for count in itertools.count():
            if (index, count) == (2, 5):
                raise KeyError("the environment broke")
            shared.apply(shared.params)

    with pytest.raises(KeyError, match="environment broke") as caught:
        hogwild(work, Run.start(jnp.ones(2), jaxoptim.sgd(0.1)))
    assert "worker 2" in caught.value.__notes__[0]
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("hogwild")]


def test_bad_arguments_are_named():
    with pytest.raises(ConfigError, match=r"Run\.start"):
        hogwild(print, {})
    with pytest.raises(ConfigError, match="workers"):
        hogwild(print, Run.start({}, jaxoptim.sgd(0.1)), workers=0)
