"""Archives that stable-baselines3 wrote after real training."""

import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike

import bridges
import jaxoptim
from tests.cases import error, jit_step

_TF_LIKE = dict(optimizer_class=RMSpropTFLike, optimizer_kwargs=dict(eps=1e-5))
_OFF_POLICY = dict(learning_starts=8, batch_size=8, buffer_size=64)
AGENTS = {
    "RMSpropTFLike": (sb3.A2C, "CartPole-v1", _TF_LIKE, dict(max_grad_norm=0.7)),
    "RMSprop": (sb3.A2C, "Pendulum-v1", {}, {}),
    "Adam": (sb3.PPO, "CartPole-v1", {}, dict(n_steps=16, batch_size=8, n_epochs=2)),
    "Adam of DQN": (sb3.DQN, "CartPole-v1", {}, _OFF_POLICY),
    "Adam of SAC": (sb3.SAC, "Pendulum-v1", {}, _OFF_POLICY),
}


def trained(name, path, **more):
    kind, task, policy, settings = AGENTS[name]
    agent = kind("MlpPolicy", task, policy_kwargs=dict(policy, net_arch=[4]), **settings, **more)
    agent.learn(32).save(path)
    return agent


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_continues_from_its_archive(name, tmp_path):
    agent = trained(name, tmp_path / "agent.zip", seed=0)
    run, weights = bridges.load(tmp_path / "agent.zip"), dict(agent.policy.named_parameters())
    assert {group.optimizer for group in run.recipe.groups} - {None} == {name.split()[0]}
    assert run.recipe.max_norm == getattr(agent, "max_grad_norm", None)
    if isinstance(agent, sb3.SAC):
        weights["log_ent_coef"] = agent.log_ent_coef
        optimizers = [agent.actor.optimizer, agent.critic.optimizer, agent.ent_coef_optimizer]
    else:
        optimizers = [agent.policy.optimizer]
    weights = {key: weights[key] for key in weights if "target" not in key}

    params, state, advance = run.params, run.opt_state, jit_step(run.tx)
    for _ in range(10):
        for weight in weights.values():
            weight.grad = torch.randn_like(weight)
        grads = dict.fromkeys(params) | {key: w.grad.numpy().copy() for key, w in weights.items()}
        params, state = advance(grads, state, params)
        torch.nn.utils.clip_grad_norm_(weights.values(), run.recipe.max_norm or torch.inf)
        for optimizer in optimizers:
            optimizer.step()
    assert error(params, weights, run.params) < 1e-4


def test_a_rate_that_is_a_function_gives_a_warning_with_a_way_out(tmp_path):
    trained("Adam", path := tmp_path / "agent.zip", learning_rate=lambda left: 1e-3 * (1 + left))
    with pytest.warns(jaxoptim.MigrationWarning, match="learning_rate.*rate="):
        bridges.load(path)
    assert bridges.load(path, rate=lambda update: 1e-3, total_steps=20).recipe.groups[0].rate(9) > 0


@pytest.mark.parametrize("steps", [3, 3000])
def test_a_bare_state_dict_is_not_taken_for_torchs_rmsprop(steps, tmp_path):
    model, path = torch.nn.Linear(3, 2), tmp_path / "run.pt"
    optimizer = RMSpropTFLike(model.parameters(), 1e-4)
    model(torch.ones(3)).sum().backward()
    for _ in range(steps):
        optimizer.step()
    content = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(content, path)
    with pytest.raises(jaxoptim.MigrationError, match=r"optimizer='stable_baselines3\.RMSpropTF"):
        bridges.load(path)
    run = bridges.load(path, optimizer="stable_baselines3.RMSpropTFLike")
    assert run.recipe == bridges.from_torch(model, optimizer).recipe
    # An old torch may have written the older format, and its own RMSprop saves the same keys.
    torch.save(content, path, _use_new_zipfile_serialization=False)
    with pytest.warns(jaxoptim.MigrationWarning, match="RMSpropTFLike"):
        bridges.load(path)
