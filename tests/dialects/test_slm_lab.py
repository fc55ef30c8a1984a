import json

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as lrs

import jaxoptim
from bridges.references import reference
from jaxoptim import ConfigError, Recipe, TreeError, UnusedKeyWarning
from jaxoptim.dialects import slm_lab
from tests.cases import assert_same, jit_step, set_grads, torch_params

NAMES = ["net.model.0.weight", "net.model.0.bias", "critic_net.model.0.weight"]
A2C = {"name": "ActorCritic", "lam": 0.95, "training_frequency": 5}
PPO = {"name": "PPO", "time_horizon": 4, "minibatch_size": 4, "training_epoch": 2}
TO_ZERO = {"name": "LinearToZero", "frame": 1000}
TOWERS = {
    "shared": False,
    "use_same_optim": False,
    "clip_grad_val": 0.5,
    "actor_optim_spec": {"name": "Adam", "lr": 0.1},
    "critic_optim_spec": {"name": "RMSprop", "lr": 0.02, "alpha": 0.9},
}


def spec(version, net, algorithm=A2C, **agent):
    agent = {"algorithm": algorithm, "net": {"type": "MLPNet", **net}, **agent}
    env = {"name": "${env}", "num_envs": 2}
    if version == 4:
        return {"agent": [agent], "env": [env], "search": {"agent": [{"lr__uniform": [0, 1]}]}}
    return {"agent": agent, "env": env}


def scheduled(scheduler):
    return {"optim_spec": {"name": "SGD", "lr": 1.0}, "lr_scheduler_spec": scheduler}


def trees(count):
    rng = np.random.default_rng(0)
    return [{name: rng.standard_normal(3) for name in NAMES} for _ in range(count)]


def torch_towers(params):
    *actor, critic = params.values()
    return [torch.optim.Adam(actor, lr=0.1), torch.optim.RMSprop([critic], lr=0.02, alpha=0.9)]


def clip_and_step(optimizer):
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.5)
    optimizer.step()


@pytest.mark.filterwarnings("ignore:.*scheduler.step:UserWarning")
@pytest.mark.parametrize(
    ("scheduler", "make"),
    [
        ({"name": "LinearToZero", "frame": 95}, lambda o: lrs.LambdaLR(o, lambda f: 1 - f / 95)),
        ({"name": "StepLR", "step_size": 25, "gamma": 0.5}, lambda o: lrs.StepLR(o, 25, 0.5)),
    ],
    ids=["LinearToZero", "StepLR"],
)
def test_v4_loop_sets_each_scheduler_to_the_frame(scheduler, make, x64):
    tx = jaxoptim.read_config(spec(4, TOWERS | {"lr_scheduler_spec": scheduler})).build()
    params, *grads = trees(9)
    theirs, state, step = torch_params(params), tx.init(params), jit_step(tx)
    theirs = {name: theirs[name] for name in NAMES}
    schedulers, frame = [make(optimizer) for optimizer in torch_towers(theirs)], 0
    for grad in grads:
        frame += 5 * 2
        set_grads(theirs, grad)
        for scheduler in schedulers:
            scheduler.step(epoch=frame)
            clip_and_step(scheduler.optimizer)
        params, state = step(grad, state, params)
    assert_same(params, theirs, rtol=1e-12, atol=1e-13)


def test_v5_loop_steps_each_scheduler_once_per_iteration(x64):
    net = TOWERS | {"lr_scheduler_spec": {"name": "LinearToZero", "frame": 20}}
    tx = jaxoptim.read_config(spec(5, net, PPO)).build()
    params, *grads = trees(17)
    grads[5] = {name: np.full(3, np.nan) for name in NAMES}
    theirs, state, step = torch_params(params), tx.init(params), jit_step(tx)
    theirs = {name: theirs[name] for name in NAMES}
    schedulers = [lrs.LambdaLR(o, lambda i: max(0, 1 - i / (20 / 8))) for o in torch_towers(theirs)]
    for index, grad in enumerate(grads):
        set_grads(theirs, grad)
        for scheduler in schedulers:
            if index != 5:
                clip_and_step(scheduler.optimizer)
            if index % 4 == 3:  # Two epochs of two minibatches.
                scheduler.step()
        params, state = step(grad, state, params)
    assert_same(params, theirs, rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize(
    ("version", "source", "name", "arguments"),
    [
        (4, "slm_lab", "GlobalAdam", {"eps": 0.01}),
        (5, "slm_lab", "GlobalRMSprop", {"alpha": 0.9}),
        (4, "slm_lab", "RAdam", {"weight_decay": 0.1}),
        (5, "torch", "RAdam", {"weight_decay": 0.1}),
        (4, "slm_lab", "Lookahead", {"optimizer": "RMSprop", "k": 3, "alpha": 0.3}),
    ],
)
def test_optimizers(version, source, name, arguments, x64):
    tx = slm_lab.get_optim({"name": name.lower(), "lr": "1e-2", **arguments}, version=version)
    params, *grads = trees(9)
    theirs, state, step = torch_params(params), tx.init(params), jit_step(tx)
    kind = getattr(torch.optim, name) if source == "torch" else reference(source, name)
    optimizer = kind(list(theirs.values()), lr=0.01, **arguments)
    for grad in grads:
        set_grads(theirs, grad)
        optimizer.step()
        params, state = step(grad, state, params)
    assert_same(params, theirs, rtol=1e-9, atol=1e-10)


def test_lookahead_leaves_room_for_the_inner_alpha():
    outer = {"name": "Lookahead", "alpha": 0.3}
    nested = jaxoptim.read_config(outer | {"optimizer": {"name": "RMSprop", "alpha": 0.9}})
    assert nested == jaxoptim.read_config(outer | {"optimizer": "RMSprop", "inner_alpha": 0.9})
    assert (nested.groups[0].lookahead.alpha, nested.groups[0].arguments["alpha"]) == (0.3, 0.9)
    assert Recipe.from_json(nested.to_json()) == nested


DQN = dict(name="DQN", training_frequency=5, training_iter=2, training_batch_iter=3)


@pytest.mark.parametrize(
    ("version", "algorithm", "scheduler", "rates"),
    [
        (4, A2C, TO_ZERO, {0: 0.99, 49: 0.5, 99: 0, 500: 0}),
        (5, A2C, TO_ZERO, {0: 1, 50: 0.5, 100: 0, 2**31 - 1: 0}),
        (5, A2C | {"lam": None, "num_step_returns": 50}, TO_ZERO, {1: 0.9}),
        (4, DQN | {"training_start_step": 32}, TO_ZERO, {0: 0.96, 5: 0.96, 6: 0.95}),
        (5, PPO | {"time_horizon": 49, "minibatch_size": 29}, TO_ZERO, {5: 1, 6: 0.9}),
        (5, A2C, TO_ZERO | {"name": "LinearToMin", "min_factor": 0.2}, {50: 0.6, 999: 0.2}),
        (4, A2C, {"name": "MultiStepLR", "milestones": ["2e1"]}, {0: 1, 1: 0.1, 2**31 - 1: 0.1}),
        (5, A2C, {"name": "steplr", "step_size": 20}, {19: 1, 20: 0.1}),
        (5, A2C, {}, {0: 1, 1000: 1}),
    ],
)
def test_clocks(version, algorithm, scheduler, rates):
    recipe = jaxoptim.read_config({"name": spec(version, scheduled(scheduler), algorithm)})
    for steps in np.array(list(rates)), jnp.array(list(rates)):
        np.testing.assert_allclose(recipe.rate("w", steps), list(rates.values()), atol=1e-6)
    assert Recipe.from_json(recipe.to_json()) == recipe


def test_a_section_takes_its_clock_from_facts():
    facts = dict(frames_per_iteration=100, updates_per_iteration=3, version=5)
    assert jaxoptim.read_config(scheduled(TO_ZERO), **facts).rate("w", 7) == pytest.approx(0.8)
    assert slm_lab.get_lr_scheduler(2.0, TO_ZERO)(250) == 1.5
    assert slm_lab.get_lr_scheduler(2.0, TO_ZERO, steps_per_schedule=250)(1) == 1.5
    assert slm_lab.get_lr_scheduler(2.0, None)(250) == 2.0


@pytest.mark.parametrize(
    ("change", "optimizers"),
    [
        ({}, ["Adam", "RMSprop"]),
        ({"use_same_optim": True}, ["Adam", "Adam"]),
        ({"shared": True}, ["Adam"]),
    ],
)
def test_towers(change, optimizers):
    recipe = jaxoptim.read_config(TOWERS | change)
    assert [group.optimizer for group in recipe.groups] == optimizers
    assert recipe.group_of("params.Critic_0.kernel") is recipe.groups[-1]
    assert [recipe.max_norm or group.max_norm for group in recipe.groups] == [0.5] * len(optimizers)


def test_a_critic_with_its_own_spec_must_be_found():
    params = {"pi": jnp.ones(1), "v": jnp.ones(1)}
    with pytest.raises(TreeError, match=r"ritic.* matches no parameter"):
        slm_lab.translate(TOWERS).build().init(params)
    assert slm_lab.translate(TOWERS, critic="v").rate("v", 0) == 0.02


def test_soft_actor_critic_clips_each_network_alone():
    net = {"optim_spec": {"name": "Adam"}, "clip_grad_val": 0.5}
    config = spec(5, net, {"name": "CrossQ"}, critic_net=net | {"clip_grad_val": 2})
    groups = map(slm_lab.translate(config).group_of, ["net.w", "q1_net.w", "q2_net.w", "log_alpha"])
    assert {g.name: g.max_norm for g in groups} == {"actor": 0.5, "q1": 2, "q2": 2, "alpha": None}


def test_twin_critics_with_settings_of_their_own_must_be_found():
    params = dict.fromkeys(["pi", "critic1", "critic2"], jnp.ones(1))
    net = {"optim_spec": {"name": "Adam", "lr": 0.1}}
    slm_lab.translate(spec(5, net, {"name": "CrossQ"}, critic_net=net)).build().init(params)
    config = spec(5, {}, {"name": "CrossQ"}, critic_net=net)
    with pytest.raises(TreeError, match=r"q1.* matches no parameter"):
        slm_lab.translate(config).build().init(params)
    assert slm_lab.translate(config, critic=["critic1", "critic2"]).rate("critic2", 0) == 0.1


def test_a_null_for_the_critic_overrides_the_plain_key():
    nulls = {"critic_lr_scheduler_spec": None, "critic_clip_grad_val": None}
    actor, critic = slm_lab.translate(spec(5, TOWERS | scheduled(TO_ZERO) | nulls)).groups
    assert (actor.rate(1000), actor.max_norm) == (0, 0.5)
    assert (critic.rate(1000), critic.max_norm) == (0.02, None)


def test_v4_file_with_trailing_commas_and_several_specs(tmp_path):
    specs = {"a2c": spec(4, TOWERS), "plain": spec(4, {})}
    path = tmp_path / "a2c.json"
    path.write_text(json.dumps(specs).replace("0.9}", "0.9,}"))
    assert jaxoptim.read_config(path, spec="a2c") == slm_lab.translate(specs["a2c"])
    assert jaxoptim.read_config(path, spec="plain").rate("w", 0) == 1e-3
    with pytest.raises(ConfigError, match=r"a2c.json: There are several specs: 'a2c', 'plain'"):
        jaxoptim.read_config(path)


def test_v5_file_with_anchors_and_placeholders(tmp_path):
    path = tmp_path / "a2c.yaml"
    path.write_text(
        "_net: &net {optim_spec: {name: Adam}, clip_grad_val: 0.5}\n"
        "a2c:\n"
        "  env: {num_envs: 4}\n"
        "  agent:\n"
        "    algorithm: {name: ActorCritic, training_frequency: 25}\n"
        "    net:\n"
        "      <<: *net\n"
        "      optim_spec: {name: AdamW, lr: 3e-4}\n"
        "      lr_scheduler_spec: {name: LinearToZero, frame: '${max_frame}'}\n"
    )
    with pytest.raises(ConfigError, match=r"Pass variables=\{'max_frame': \.\.\.\}"):
        jaxoptim.read_config(path)
    recipe = jaxoptim.read_config(path, variables={"max_frame": 1e4})
    assert (recipe.rate("w", 50), recipe.max_norm) == (pytest.approx(1.5e-4), 0.5)


EPISODIC = spec(4, scheduled(TO_ZERO), memory={"name": "OnPolicyReplay"})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (scheduled(TO_ZERO), "lr_scheduler_spec depends on frames_per_iteration"),
        (EPISODIC, r"agent\[0\].net.lr_scheduler_spec depends on frames_per_iteration"),
        (spec(5, scheduled({"name": "LinearToZero"})), "lr_scheduler_spec: .*needs.*'frame'"),
        (spec(5, scheduled(TO_ZERO | {"frame": 0})), "lr_scheduler_spec.frame should be greater"),
        (spec(5, scheduled({"name": "LinearToZer"})), "spec.name has the unknown.*'LinearToZero'"),
        (spec(4, {"optim_spec": {"name": "Adan"}}), r"agent\[0\].net.optim_spec.name .*'Adam'"),
        (spec(4, {"optim_spec": {"lr": 1}}), "optim_spec.name is missing"),
        (spec(4, {"optim_spec": {"name": "Adam", "lr": -1}}), "optim_spec.lr should be greater"),
        (spec(4, {"optim_spec": {"name": "Adam", "lr__uniform": [0, 1]}}), "is a search space"),
        (spec(4, {"optim_spec": {"name": "Lookahead", "k": 0}}), "optim_spec.k should be greater"),
        (spec(4, {"optim_spec": {"name": "GlobalAdam", "amsgrad": 1}}), "no argument 'amsgrad'"),
        (spec(5, {"optim_sepc": {}}), "agent.net.optim_sepc is an unknown key.*'optim_spec'"),
        (spec(5, {"clip_grad_val": -1}), "agent.net.clip_grad_val should be greater"),
        (spec(5, {}, optim_spec={"name": "SGD"}), "agent.optim_spec has no effect here"),
        (spec(5, {"optimizer": {"name": "SGD"}}), "net.optimizer is an unknown key.*'optim_spec'"),
        (spec(5, scheduled(TO_ZERO | {"lr": 7})), "lr_scheduler_spec.lr is set by optim_spec"),
        (spec(5, scheduled(TO_ZERO | {"source": 1})), "lr_scheduler_spec.source is set by"),
        ({"agent": [{}, {}]}, "agent should list one entry"),
    ],
)
def test_bad_specs(config, message):
    with pytest.raises(ConfigError, match=message):
        jaxoptim.read_config(config)


SAC = {"name": "SoftActorCritic", "training_frequency": 1}


@pytest.mark.parametrize("name", ["SoftActorCritic", "CrossQ "])
def test_alpha_has_its_own_rate_under_the_actors_schedule(name):
    algorithm = SAC | {"name": name, "alpha_lr": "2e-5"}
    recipe = jaxoptim.read_config(spec(5, scheduled(TO_ZERO), algorithm))
    assert [recipe.rate(n, 500) for n in ("log_alpha", "net.w", "q1_net.w")] == [1e-5, 0.5, 0.5]
    fixed = jaxoptim.read_config(spec(5, {}, algorithm | {"fixed_alpha": 0.2}))
    assert fixed.group_of("log_alpha").optimizer is None


def test_sac_makes_an_update_for_each_environment_by_default():
    config = spec(5, scheduled(TO_ZERO | {"frame": 8000}), SAC) | {"env": {"num_envs": 8}}
    assert [jaxoptim.read_config(config).rate("w", n) for n in (1000, 8000)] == [0.875, 0]
    with pytest.raises(ConfigError, match="depends on updates_per_iteration"):
        jaxoptim.read_config(config["agent"], frames_per_iteration=8)


def test_a_replay_agent_starts_after_its_first_batch():
    config = spec(4, scheduled(TO_ZERO), DQN, memory={"name": "Replay", "batch_size": 32})
    assert jaxoptim.read_config(config).rate("w", 0) == pytest.approx(0.96)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (spec(5, {}, SAC | {"policy_delay": 3}), "policy_delay is not applied.*once in 3 updates"),
        (spec(4, {}) | {"meta": {"distributed": "synced"}}, "distributed .*jaxoptim.hogwild"),
    ],
)
def test_what_is_not_applied_gets_a_warning_and_a_quirk(config, message):
    with pytest.warns(UnusedKeyWarning, match=message) as caught:
        recipe = jaxoptim.read_config(config)
    assert f"Differs: {caught[0].message}" in recipe.quirks
