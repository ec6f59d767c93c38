"""Policies that come from Stable-Baselines3, against its own `predict` and `predict_values`."""

import functools

import gymnasium
import jax
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from stable_baselines3.common import policies, torch_layers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from torch import nn

import jaxppo

VECTOR = Box(-np.inf, np.inf, (5,))
JOINTS = Box(np.float32([-2, 0, -0.4, 1]), np.float32([2, 3, 0.4, 1]))
CLOSE = {"atol": 1e-5, "rtol": 0}


def pixels(*shape):
    return Box(0, 255, shape, np.uint8)


class Noise(gymnasium.Env):
    """Its unbounded observations have means and spreads of many sizes, and long tails."""

    def __init__(self, observation_space=VECTOR, action_space=JOINTS):
        self.observation_space, self.action_space = observation_space, action_space

    def observe(self, space):
        if isinstance(space, Dict):
            return {key: self.observe(part) for key, part in space.items()}
        if space != VECTOR:
            return space.sample()
        tails = self.np_random.standard_t(2, 5)
        return np.float32(tails * [1, 30, 1e-3, 0.02, 0] + [0, -20, 0, 300, 0.3])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observe(self.observation_space), {}

    def step(self, action):
        return self.reset()[0], 0.05 + 0.1 * self.np_random.normal(), False, False, {}


def model_for(policy="MlpPolicy", spaces=(), normalize=None, algorithm=sb3.PPO, **policy_kwargs):
    """Returns a model with statistics, and with biases and log-stds as far from 0 as weights."""
    env = DummyVecEnv([lambda: Noise(*spaces)])
    env.seed(0)
    if normalize is not None:
        env = VecNormalize(env, **normalize)
        env.reset()
        for _ in range(60):
            env.step(np.array([env.action_space.sample()]))
    options = {"n_steps": 8, "seed": 0, "device": "cpu"}
    options |= {"batch_size": 8} if algorithm is sb3.PPO else {}
    model = algorithm(policy, env, policy_kwargs={"ortho_init": False} | policy_kwargs, **options)
    with torch.no_grad():
        for name, x in model.policy.named_parameters():
            x.uniform_(-1, 0) if name == "log_std" else x.mul_(2)
    return model


def observations(space, count=128):
    env = Noise(space)
    env.reset(seed=1)
    batch = [env.observe(space) for _ in range(count)]
    return jax.tree.map(lambda *x: np.stack(x), *batch)


def assert_same_policy(agent, model, seen, wrapper=None):
    wrapper = wrapper or model.get_vec_normalize_env()
    shown = wrapper.normalize_obs(seen) if wrapper else seen
    actions = model.predict(shown, deterministic=True)[0]
    with torch.no_grad():
        tensors = model.policy.obs_to_tensor(shown)[0]
        values = model.policy.predict_values(tensors).numpy()[:, 0]
        theirs = model.policy.get_distribution(tensors)
    values = wrapper.unnormalize_reward(values) if wrapper else values
    assert np.ptp(values) > 1e-2
    np.testing.assert_allclose(agent.act(seen), actions, **CLOSE)
    np.testing.assert_allclose(agent.value(seen), values, **CLOSE)

    ours = agent.policy.decide(agent.variables, seen).distribution
    if isinstance(space := agent.action_space, Box):
        np.testing.assert_allclose(np.exp(ours.log_std), theirs.distribution.stddev, **CLOSE)
        assert ((actions > space.low) & (actions < space.high)).any()
    else:
        np.testing.assert_allclose(ours.entropy(), theirs.entropy(), **CLOSE)


UNSORTED = Dict([("z", VECTOR), ("turn", Discrete(3)), ("a", Box(-40, 40, (2, 2)))])
CAMERAS = Dict([("wrist", pixels(36, 44, 1)), ("state", VECTOR), ("head", pixels(48, 40, 3))])
UNIT = Box(-1, 1, (5,))
SMALL = {"features_extractor_kwargs": {"features_dim": 24}}
MODELS = {
    "plain": {"spaces": [UNIT]},
    "normalised": {"normalize": {}},
    "a2c": {"normalize": {}, "algorithm": sb3.A2C},
    "clip and epsilon": {"normalize": {"clip_obs": 1.5, "epsilon": 1e-3}},
    "no clip": {"normalize": {"clip_obs": np.inf, "norm_reward": False}},
    "rewards alone": {"spaces": [UNIT, Discrete(4)], "normalize": {"norm_obs": False}},
    "two shapes": {"normalize": {}, "net_arch": {"pi": [16], "vf": [32, 8, 8]}},
    "linear": {"normalize": {"clip_obs": 3}, "net_arch": []},
    "linear critic": {"spaces": [UNIT], "net_arch": {"pi": [8], "vf": []}},
    "relu": {"spaces": [Discrete(7), MultiDiscrete([3, 5, 2])], "activation_fn": nn.ReLU},
    "elu": {"spaces": [MultiDiscrete([4, 2, 3]), MultiBinary(6)], "activation_fn": nn.ELU},
    "silu": {"spaces": [MultiBinary([2, 3]), Box(-3, 5, (2, 3))], "activation_fn": nn.SiLU},
    "gelu": {"spaces": [UNIT], "activation_fn": functools.partial(nn.GELU, approximate="tanh")},
    "huge bounds": {"spaces": [UNIT, Box(np.float32([0, -1e8]), np.float32([1e7, 1e8]))]},
    "flat pixels": {"spaces": [pixels(7, 9, 3), Discrete(3)]},
    "flat planes": {"spaces": [Box(-2, 2, (2, 6, 6))]},
    "flat picture": {"spaces": [Box(0, 3, (16, 18), np.uint8)]},
    "cnn": {"policy": "CnnPolicy", "spaces": [pixels(4, 84, 84), Discrete(6)]},
    "channels last": {"policy": "CnnPolicy", "spaces": [pixels(44, 60, 3)], "net_arch": [8]},
    "two cnns": {
        "policy": "CnnPolicy",
        "spaces": [pixels(52, 44, 1)],
        "share_features_extractor": False,
        "normalize": {"norm_obs": False},
        **SMALL,
    },
    "float image": {
        "policy": "CnnPolicy",
        "spaces": [Box(0, 1, (2, 44, 44))],
        "normalize_images": False,
        **SMALL,
    },
    "unscaled image": {
        "policy": "CnnPolicy",
        "spaces": [Box(0, 4, (2, 44, 44), np.uint8)],
        "normalize_images": False,
        **SMALL,
    },
    "dict": {
        "policy": "MultiInputPolicy",
        "spaces": [UNSORTED],
        "normalize": {"norm_obs_keys": ["z", "a"]},
    },
    "some keys": {
        "policy": "MultiInputPolicy",
        "spaces": [UNSORTED],
        "normalize": {"norm_obs_keys": ["z"], "clip_obs": 5},
    },
    "cameras": {
        "policy": "MultiInputPolicy",
        "spaces": [CAMERAS],
        "normalize": {"norm_obs_keys": ["state"]},
    },
}


@pytest.mark.parametrize("name", MODELS)
def test_an_imported_policy_gives_the_same_actions_and_values(name):
    model, space = model_for(**MODELS[name]), MODELS[name].get("spaces", [VECTOR])[0]
    agent = jaxppo.from_sb3(model)
    assert agent.observation_space == space
    assert_same_policy(agent, model, observations(space))


@pytest.mark.parametrize("name", ["cameras", "some keys"])
def test_an_imported_agent_is_saved_and_starts_a_run_unchanged(name):
    model, space = model_for(**MODELS[name]), MODELS[name]["spaces"][0]
    folder, seen = jaxppo.from_sb3(model).save("agent"), observations(space)
    assert_same_policy(agent := jaxppo.load(folder), model, seen)
    sizes = {"num_envs": 1, "rollout_steps": 4, "total_steps": 4, "devices": 1, "quiet": True}
    config = jaxppo.Config(env=lambda: Noise(space), init_from=folder, learning_rate=0, **sizes)
    after = jaxppo.train(config).agent
    jax.tree.map(np.testing.assert_array_equal, after.params, agent.params)
    for key, before in agent.variables.stats.items():
        now = after.variables.stats[key]
        assert now is None if before is None else now.samples == pytest.approx(before.samples + 4)


def test_a_model_from_a_file_needs_the_statistics_that_it_trained_with():
    model = model_for(normalize={}).learn(8)
    model.save("model")
    model.env.save("statistics")
    loaded, env = sb3.PPO.load("model", device="cpu"), DummyVecEnv([Noise])
    with pytest.raises(ValueError, match="trained under a VecNormalize"):
        jaxppo.from_sb3(loaded)
    for missing in ("observation", "reward"):
        (fresh := VecNormalize(env, norm_obs=missing == "observation")).reset()
        with pytest.raises(ValueError, match=f"has seen no {missing}"):
            jaxppo.from_sb3(loaded, fresh)
    for arguments in (["model"], [loaded, "statistics"]):
        with pytest.raises(TypeError, match=r"is a str.*load a file yourself"):
            jaxppo.from_sb3(*arguments)
    wrapper = VecNormalize.load("statistics", env)
    assert_same_policy(jaxppo.from_sb3(loaded, wrapper), model, observations(VECTOR))
    wrapper.training = wrapper.norm_reward = False
    with pytest.raises(ValueError, match="the critic's units are not known"):
        jaxppo.from_sb3(loaded, wrapper)


def test_a_model_without_its_env_takes_images_with_their_channels_first():
    model_for("CnnPolicy", [space := pixels(40, 44, 3)], **SMALL).save("model")
    agent = jaxppo.from_sb3(model := sb3.PPO.load("model", device="cpu"))
    assert_same_policy(agent, model, observations(pixels(3, 40, 44)))
    with pytest.raises(ValueError, match=r"PPO\.load\(path, env\)"):
        jaxppo.evaluate(agent, lambda: Noise(space))


class OwnLayers(policies.ActorCriticPolicy):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options, net_arch=[8, 4])


class OwnValues(policies.ActorCriticPolicy):
    def predict_values(self, obs):
        return -super().predict_values(obs)


class Doubling(torch_layers.FlattenExtractor):
    def forward(self, observations):
        return 2 * super().forward(observations)


def test_a_subclass_that_only_chooses_its_layers_is_imported():
    model = model_for(OwnLayers, [UNIT])
    assert_same_policy(jaxppo.from_sb3(model), model, observations(UNIT))


def changed(change):
    model = model_for()
    change(model.policy)
    return model


def stacked_after_normalising():
    return sb3.PPO("MlpPolicy", VecFrameStack(VecNormalize(DummyVecEnv([Noise])), 2), device="cpu")


REFUSED = {
    "gSDE": lambda: sb3.PPO("MlpPolicy", "Pendulum-v1", use_sde=True, device="cpu"),
    "SAC's SACPolicy": lambda: sb3.SAC("MlpPolicy", "Pendulum-v1", buffer_size=1, device="cpu"),
    "DQN's DQNPolicy": lambda: sb3.DQN("MlpPolicy", "CartPole-v1", buffer_size=1, device="cpu"),
    "OwnValues, which has a predict_values": lambda: model_for(OwnValues),
    "extractor Doubling": lambda: model_for(features_extractor_class=Doubling),
    "activation LeakyReLU": lambda: model_for(activation_fn=nn.LeakyReLU),
    r"activation GELU\(approximate='none'": lambda: model_for(activation_fn=nn.GELU),
    r"activation ELU\(alpha=2": lambda: model_for(activation_fn=lambda: nn.ELU(2)),
    "LayerNorm as a layer": lambda: changed(
        lambda x: x.mlp_extractor.value_net.append(nn.LayerNorm(64))
    ),
    "hook on action_net": lambda: changed(lambda x: x.action_net.register_forward_hook(print)),
    "key 'action_mask'": lambda: model_for("MultiInputPolicy", [Dict(action_mask=MultiBinary(2))]),
    "does not start at 0": lambda: model_for(spaces=[UNIT, Discrete(3, start=-1)]),
    "would round": lambda: model_for(spaces=[UNIT, Box(0, 9, (2,), np.int32)]),
    "VecNormalize of the image": lambda: model_for(spaces=[pixels(3, 8, 8)], normalize={}),
    "VecFrameStack came after": stacked_after_normalising,
    "only some pass through": lambda: model_for(
        "MultiInputPolicy", [Dict(camera=pixels(3, 36, 36), board=Box(0, 1, (2, 6, 6)))]
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_supported_is_refused_by_name(name):
    model = REFUSED[name]()
    with pytest.raises(ValueError, match=f"from_sb3 does not support .*{name}"):
        jaxppo.from_sb3(model)


def test_noise_beyond_our_range_is_reported():
    model = model_for(spaces=[UNIT])
    model.policy.log_std.data[1] = -7
    with pytest.warns(jaxppo.TrainingWarning, match=r"log_std of the actions \[1\]"):
        agent = jaxppo.from_sb3(model)
    seen = observations(UNIT)
    np.testing.assert_allclose(agent.act(seen), model.predict(seen, deterministic=True)[0], **CLOSE)


class WidePendulum(jaxppo.envs.Pendulum):
    """Its bounds are far wider than its torques, as a robot's often are."""

    action_space = Box(-50, 50, (1,))

    def step(self, state, action, key):
        return super().step(state, action.clip(-2, 2), key)


def widened(env):
    return gymnasium.wrappers.TransformAction(env, lambda x: x, WidePendulum.action_space)


def test_a_trained_policy_trains_on_without_first_getting_worse():
    torch.set_num_threads(1)
    env = VecNormalize(make_vec_env("Pendulum-v1", 16, 0, wrapper_class=widened), gamma=0.9)
    shared = {"gamma": 0.9, "learning_rate": 1e-3}
    model = sb3.PPO("MlpPolicy", env, n_steps=200, batch_size=200, seed=0, device="cpu", **shared)
    agent = jaxppo.from_sb3(model.learn(64_000))
    seen = observations(agent.observation_space)
    np.testing.assert_allclose(
        agent.act(seen), model.predict(env.normalize_obs(seen), deterministic=True)[0], **CLOSE
    )

    def score(agent):
        return jaxppo.evaluate(agent, WidePendulum(), episodes=512).mean_return

    returns = [score(agent)]
    config = jaxppo.Config(
        env=WidePendulum(),
        init_from=agent,
        total_steps=5 * 3200,
        num_envs=16,
        rollout_steps=200,
        epochs=10,
        minibatches=16,
        callbacks=[lambda progress: returns.append(score(progress.agent))],
        devices=1,
        quiet=True,
        **shared,
    )
    result = jaxppo.train(config)
    assert returns[0] > -400  # A policy that has learned nothing has about -1,200.
    assert min(returns) > 1.05 * returns[0]
    assert result.history["value/explained_variance"][0] > 0.95
    learner = result.state.learner
    assert learner.stats.samples == pytest.approx(env.obs_rms.count + 16_000)
    assert learner.return_moments.samples == pytest.approx(env.ret_rms.count + 16_000)
