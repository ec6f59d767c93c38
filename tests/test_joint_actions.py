"""Dict and Tuple actions, from training to a loaded agent."""

import dataclasses

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from probes import box, tiny

import jaxppo
from jaxppo._env_task.imitation import demonstrations
from jaxppo.envs import Step
from jaxppo.networks import GRU, MLP, ActorCritic

# Not in alphabetical order, which is the one that JAX walks a dict in.
ACTIONS = spaces.Dict(
    [
        ("pick", spaces.Discrete(2, start=5)),
        ("more", spaces.Tuple([spaces.Box(10, 20, (1,)), spaces.MultiBinary(1)])),
        ("dials", spaces.MultiDiscrete([2, 3])),
    ]
)
# pick is 6, the bit may be on, the first dial is free and the second is not 0.
MASK = np.array([0, 1, 1, 1, 1, 0, 1, 1], bool)


def expert(observation):
    up = int(observation[0] > 0)
    return {"pick": 5 + up, "more": ([13.0 + 4 * up], [up]), "dials": [1 - up, 2]}


def reward(sign, action):
    up, (amount, bit) = (sign[0] > 0) * 1, action["more"]
    hits = [action["pick"] == 5 + up, bit[0] == up, action["dials"][0] == 1 - up]
    return sum(1.0 * x for x in hits) + (action["dials"][1] == 2) - abs(amount[0] - 13 - 4 * up) / 2


@dataclasses.dataclass(frozen=True)
class Panel:
    """One step, which pays up to 4 for doing as `expert` does."""

    observation_space = box(1)
    action_space = ACTIONS

    def reset(self, key):
        sign = jax.random.rademacher(key, (1,), jnp.float32)
        return sign, sign

    def step(self, state, action, key):
        return Step(state, state, reward(state, action), True, False)


class MaskedPanel(gymnasium.Env):
    observation_space = box(1)
    action_space = ACTIONS

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = np.float32([self.np_random.choice([-1, 1])])
        return self.sign, {"action_mask": MASK}

    def step(self, action):
        assert ACTIONS.contains(action)
        assert action["pick"] == 6
        assert action["dials"][1] != 0
        return self.sign, reward(self.sign, action), True, False, {"action_mask": MASK}


def assert_is_expert(agent):
    batch = agent.act([[-1], [1]])
    for row, observation in enumerate([[-1], [1]]):
        action = agent.act(observation)
        assert ACTIONS.contains(action)
        assert reward(observation, action) > 3.6
        assert reward(observation, jax.tree.map(lambda x, row=row: x[row], batch)) > 3.6


def test_every_part_is_learned():
    config = tiny(env=Panel(), num_envs=16, total_steps=12_800, learning_rate=0.01)
    result = jaxppo.train(config.replace(initial_log_std=-0.5, anneal_learning_rate=True))
    assert result.history["policy/log_std"][0] == pytest.approx(-0.5)
    assert (result.history["policy/initial_kl"] < 1e-8).all()
    agent = jaxppo.load(result.run_dir)
    assert_is_expert(agent)
    assert jaxppo.evaluate(agent, Panel(), episodes=4).mean_return > 3.6


def test_a_host_env_with_masks_and_a_memory_gets_only_legal_actions_and_is_learned():
    gaussian = {"squash_actions": True, "state_dependent_std": True}
    config = tiny(env=MaskedPanel, network=GRU(4, MLP((4,))), total_steps=640, **gaussian)
    agent = jaxppo.train(config.replace(learning_rate=0.02)).agent
    # Chance gives about 0.4, and the best legal actions 3.5.
    assert jaxppo.evaluate(agent, MaskedPanel, episodes=20, deterministic=False).mean_return > 1.5
    for mask, message in [
        (MASK[1:], "needs 8 entries: the masks of all parts"),
        (MASK & (np.arange(8) < 6), "allows no action"),
        ({"pick": MASK[:2]}, "mask is a dict"),
    ]:
        with pytest.raises(ValueError, match=message):
            agent.step([1], action_mask=mask)


def test_an_expert_is_imitated_in_every_part():
    imitation = jaxppo.Imitation(expert=expert, steps=256, batch_size=32, learning_rate=0.05)
    config = tiny(env=Panel(), total_steps=64, imitation=imitation.replace(on_weight=2))
    assert_is_expert(jaxppo.train(config).agent)


def test_demonstrations_are_a_list_of_steps_or_nested_arrays():
    policy, seen = ActorCritic(box(1), ACTIONS), np.float32([[-1], [1]])
    arrays = {"pick": [5, 6], "more": ([[13], [17]], [[0], [1]]), "dials": [[1, 2], [0, 2]]}

    def rows(actions):
        shown = demonstrations.from_arrays(
            jaxppo.Imitation(observations=seen, actions=actions), policy
        )
        return demonstrations.as_rows(shown, policy, 2)[0].action

    for actions in (arrays, [expert(x) for x in seen]):
        assert rows(actions)["pick"].tolist() == [[0], [1]]
        np.testing.assert_allclose(rows(actions)["more"][0].ravel(), [-0.4, 0.4])
    with pytest.raises(ValueError, match=r"imitation.actions\['pick'\] holds 7 at index 1"):
        rows(arrays | {"pick": [5, 7]})
    with pytest.raises(ValueError, match=r"have \[1, 2\] steps"):
        rows(arrays | {"pick": [5]})


def test_box_options_reach_each_box_and_need_one():
    actions = spaces.Tuple([spaces.Box(0, 2e6, (1,)), spaces.Discrete(2), box(2)])
    for huge_bounds, start in [(True, 1e6), (False, 0)]:
        policy = ActorCritic(box(1), actions, network=MLP(()), huge_bounds=huge_bounds)
        assert policy.to_env((np.zeros((1, 1)), np.zeros(1), np.zeros((1, 2))))[0] == start
    with pytest.raises(ValueError, match=r"initial_log_std.*none inside"):
        ActorCritic(box(1), spaces.Tuple([spaces.Discrete(2)]), initial_log_std=-1)
