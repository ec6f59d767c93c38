"""How each space reaches the network and the env, and how mistakes are named."""

import dataclasses
import sys
import warnings
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from gymnasium import spaces
from menu import Menu, Normed, host
from probes import Counter, box, tiny

import jaxppo
from jaxppo import rollout
from jaxppo.envs import module_in, open_env
from jaxppo.masked import Moments
from jaxppo.networks import CNN, GRU, _observations
from jaxppo.networks._actions import make_head
from jaxppo.task import Weights

TWO = spaces.Discrete(2)


def untrained(seen, actions, **fields):
    with tiny(env=host(seen, actions), **fields).build() as task:
        variables = task.new_variables(jax.random.key(0))
        return task.hooks.make_agent(Weights(variables.params, variables.stats, Moments.empty()))


def encoded(space, observation):
    return _observations.encode(space, None, np.asarray(observation)[None])[0]


def test_categories_become_one_hot_from_their_start():
    assert encoded(spaces.Discrete(3, start=-1), 0).tolist() == [0, 1, 0]
    choices = spaces.MultiDiscrete([2, 3], start=[5, 0])
    assert encoded(choices, [5, 2]).tolist() == [1, 0, 0, 0, 1]


def test_channels_first_and_last_give_the_same_image():
    last = np.random.default_rng(0).integers(256, size=(6, 7, 3), dtype=np.uint8)
    for image in (last, last.transpose(2, 0, 1)):
        space = spaces.Box(0, 255, image.shape, np.uint8)
        np.testing.assert_allclose(encoded(space, image), last / 255, atol=1e-6)


@pytest.mark.parametrize(
    ("space", "shape", "normalized"),
    [
        (spaces.Box(0, 255, (4, 84, 84), np.uint8), (84, 84, 4), False),
        (spaces.Box(0, 255, (2, 20, 30, 3), np.uint8), (20, 30, 6), False),
        (spaces.Box(0, 255, (20, 30), np.uint8), (20, 30, 1), False),
        (spaces.Box(0, 1, (8, 8, 12), bool), (8, 8, 12), False),
        (spaces.Box(-1, 1, (12, 8, 8)), (8, 8, 12), False),
        (spaces.Box(-np.inf, np.inf, (32, 32, 3)), (32, 32, 3), True),
        (spaces.Box(-np.inf, np.inf, (5, 6, 7)), (210,), True),
        (spaces.Box(0, 2, (3, 3), np.uint8), (9,), True),
    ],
)
def test_images_are_told_from_tables(space, shape, normalized):
    blank = _observations.blank(space, 1)
    assert jax.eval_shape(lambda: _observations.encode(space, None, blank)).shape[1:] == shape
    assert _observations.is_normalizable(space) == normalized


def test_box_actions_are_scaled_to_finite_bounds_and_clipped_to_any():
    space = spaces.Box(np.float32([0, -np.inf, 3]), np.float32([10, np.inf, np.inf]))
    actions = np.float32([[0, 0, 0], [0.5, 7, 7], [-2, -2, -2]])
    expected = [[5, 0, 3], [7.5, 7, 10], [0, -2, 3]]
    assert make_head(space, 0, False, False).to_env(actions).tolist() == expected
    squashed = make_head(spaces.Box(0, 10, (1,)), 0, False, True).to_env(np.float32([[1]]))
    assert squashed[0, 0] == pytest.approx(5 + 5 * np.tanh(1))


def test_about_one_of_many_bits_starts_on():
    agent = untrained(box(3), spaces.MultiBinary(209))
    actions = agent.act(np.zeros((1000, 3)), deterministic=False, seed=0)
    assert actions.sum(1).mean() == pytest.approx(1, abs=0.15)


def test_critic_only_keys_reach_the_value_and_not_the_action():
    seen = spaces.Dict({"open": box(2), "secret": box(2)})
    agent = untrained(seen, box(2), critic_only_keys=("secret",))
    one, other = ({"open": [1, 0], "secret": secret} for secret in ([0, 1], [1, -1]))
    assert agent.value(one) != agent.value(other)
    assert agent.act(one).tolist() == agent.act(other).tolist()
    assert agent.act(one).tolist() == agent.act({"open": [1, 0]}).tolist()
    assert agent.act(one).tolist() != agent.act({"open": [0, 1]}).tolist()
    with pytest.raises(ValueError, match=r"lacks 'secret'.* a value does"):
        agent.value({"open": [1, 0]})


def test_masks_from_two_sources_both_hold_and_may_come_in_parts():
    parts = spaces.Tuple([spaces.MultiBinary(2), spaces.MultiBinary(3)])
    agent = untrained(spaces.Dict({"action_mask": parts}), spaces.MultiDiscrete([2, 3]))
    observation = {"action_mask": ([0, 1], [1, 1, 0])}
    assert agent.act(observation, action_mask=([1, 1], [0, 1, 1])).tolist() == [1, 1]
    with pytest.raises(ValueError, match="allows no action"):
        agent.act(observation, action_mask=[1, 0, 1, 1, 1])


def test_pixels_that_were_already_scaled_are_refused():
    agent = untrained(spaces.Box(0, 255, (5, 5, 1), np.uint8), TWO)
    with pytest.raises(ValueError, match=r"holds 0\.5, which is no uint8"):
        agent.act(np.full((5, 5, 1), 0.5))


class WithBatchNorm(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.BatchNorm(use_running_average=False)(x)


@pytest.mark.parametrize(
    ("seen", "actions", "fields", "message"),
    [
        (spaces.Dict({"name": spaces.Text(5)}), TWO, {}, "observation space holds a Text"),
        (spaces.Sequence(TWO), TWO, {}, "holds a Sequence"),
        (box(3), spaces.Tuple([TWO, spaces.Text(3)]), {}, "action space holds a Text"),
        (box(3), spaces.Dict(), {}, "action space is an empty Dict"),
        (box(3), spaces.Dict(a=TWO, b=spaces.Tuple([])), {}, "action space holds an empty Tuple"),
        (box(3), box(1, limit=np.inf), {"squash_actions": True}, "needs finite bounds"),
        (box(3), TWO, {"critic_only_keys": ("x",)}, r"critic_only_keys is \('x',\)"),
        (box(3), TWO, {"network": CNN()}, "holds no image"),
        (box(5, 5, 1), TWO, {"network": CNN(convolutions=((4, 6, 1),))}, "leave nothing"),
        (box(3), TWO, {"network": GRU}, r"pass an instance, as in GRU\(\)"),
        (box(3), TWO, {"network": Normed}, r"as in Normed\(\)"),
        (box(3), TWO, {"network": WithBatchNorm()}, "batch_stats"),
        (box(3), TWO, {"network": lambda example, rngs: 3}, "not a flax.nnx.Module"),
        (box(3), TWO, {"network": nnx.Sequential(jnp.ravel)}, r"\[batch, features\]"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(seen, actions, fields, message):
    for env in (Menu(seen, actions), host(seen, actions)):
        with pytest.raises(ValueError, match=message):
            jaxppo.train(tiny(env=env, **fields))


def test_a_module_that_is_already_built_keeps_its_weights_and_is_left_alone():
    module = nnx.Linear(3, 4, rngs=nnx.Rngs(7))
    agent = untrained(box(3), TWO, network=module)
    np.testing.assert_array_equal(agent.params["actor"]["encoder"]["kernel"], module.kernel[...])


def test_a_state_that_starts_whole_and_turns_fractional_is_refused():
    @dataclasses.dataclass(frozen=True)
    class Drifting(Counter):
        def reset(self, key):
            return {"position": 0}, jnp.zeros(1)

        def step(self, state, action, key):
            return {"position": state["position"] + 0.5}, jnp.zeros(1), 0, False, False

    env, key = Drifting(), jax.random.key(0)
    with pytest.raises(ValueError, match=r"int32\[\] at \['position'\].*float32"):
        rollout.scan(env, lambda x, _: (x, None), rollout.reset(env, key, 2), key, 2)


@pytest.mark.parametrize(
    ("preset", "module", "extra"),
    [
        ("lunarlander", "Box2D", "box2d"),
        ("hopper", "mujoco", "mujoco"),
        ("breakout", "gymnax", "gymnax"),
        ("pong", "envpool", "envpool"),
        ("cartpole_balance", "mujoco_playground", "playground"),
    ],
)
def test_a_missing_extra_gives_its_install_command(preset, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf'pip install ".\[{extra}\]"'):
        jaxppo.train(getattr(jaxppo.presets, preset))


@pytest.mark.parametrize("name", ["Breakout-MinAtar", "gymnx:Breakout-MinAtar"])
def test_an_unknown_name_points_to_the_prefixes(name):
    with pytest.raises(ValueError, match=r"is not known.*envpool:, gymnax:.*playground:"):
        jaxppo.train(tiny(env=name))


def test_only_gymnasiums_own_form_of_name_imports_a_module():
    names = ["A-v0", "gymnasium:A-v0", "envpool:A-v0", "mine:A-v0", "gymnasium:gymnax:A-v0"]
    assert list(map(module_in, names)) == ["", "", "", "mine", "gymnax"]


def test_mujoco_prints_nothing_and_leaves_no_log(capfd):
    with warnings.catch_warnings(action="ignore"), open_env("HalfCheetah-v5", 2) as envs:
        assert isinstance(envs.action_space, gymnasium.spaces.Box)
    assert capfd.readouterr() == ("", "")
    assert not list(Path().iterdir())


def test_an_action_space_without_numbers_is_refused():
    nothing = spaces.Box(-1, 1, (0,))
    with pytest.raises(ValueError, match="is empty"):
        jaxppo.networks.ActorCritic(spaces.Discrete(2), spaces.Tuple([nothing]))
    jaxppo.networks.ActorCritic(spaces.Discrete(2), spaces.Tuple([nothing, spaces.Discrete(2)]))
