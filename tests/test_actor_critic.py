"""The public policy: its extra heads, its subclasses, and what a rollout keeps of it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from probes import Bulky, Counter, assert_trees_close, box, differ, tiny

import jaxppo
from jaxppo import distributions
from jaxppo._backends import backend
from jaxppo.networks import GRU, MLP, ActorCritic, Head
from jaxppo.rollout._trajectories import trajectory_shapes

KEY = jax.random.key(0)
HEADS = {"cost": Head(), "guess": Head((2, 3), on="actor")}


def policy_for(env, kind=ActorCritic, **settings):
    return kind(env.observation_space, env.action_space, **{"network": MLP((8,))} | settings)


def collect(env, policy):
    with tiny(env=env, rollout_steps=7).build() as plain:
        task = plain.replace(policy=policy)

        def run():
            variables = policy.init(KEY)
            state = task.collector.init(variables, KEY)
            return variables, task.collector.collect(variables, state, KEY)[1]

        return jax.jit(run)()


def test_heads_change_no_other_weight():
    plain, one, both = (
        jax.jit(policy_for(Counter(), heads=heads, shared_trunk=True).init)(KEY).params
        for heads in ({}, {"guess": HEADS["guess"]}, HEADS)
    )
    assert both["critic"].pop("heads")["cost"]["kernel"].shape == (1, 8)
    assert not differ(one, both)
    assert one["actor"].pop("heads")["guess"]["kernel"].shape == (6, 8)
    assert not differ(plain, one)


@pytest.mark.parametrize(("platform", "network"), [("cpu", GRU(4)), ("gpu", MLP((8,)))])
def test_a_rollout_holds_the_heads_now_and_next(platform, network):
    env = Bulky(end_rate=0.5, size=3)
    policy = policy_for(env, network=network, heads=HEADS)
    with backend.assume(platform):
        variables, rows = collect(env, policy)
    shapes = trajectory_shapes(policy, variables, 4, 7)
    assert jax.eval_shape(lambda: rows.replace(info={})) == shapes
    rows, decide, memory = jax.device_get(rows), jax.jit(policy.decide), policy.blank_memory(4)
    assert rows.terminated.any()
    assert rows.truncated.any()
    np.testing.assert_array_equal(rows.next_observation[..., 1], rows.observation[..., 1] + 1)
    for t in range(7):
        step = jax.tree.map(lambda x, t=t: x[:, t], rows.replace(context=None))
        now = decide(variables, step.observation, memory)
        after = decide(variables, step.next_observation, now.memory)
        expected = now.extras | {"distribution": now.distribution}
        for name, x in after.extras.items():
            expected[f"next_{name}"] = (np.array(x).T * ~step.terminated).T
        assert_trees_close(step.extras, expected, atol=1e-5)
        goes_on = ~(step.terminated | step.truncated)[:, None]
        memory = jax.tree.map(lambda x, goes_on=goes_on: x * goes_on, now.memory)


class Follower(ActorCritic):
    """Acts by another kind of distribution, which follows the observation."""

    def read_out(self, variables, features, observation, action_mask):
        decision = super().read_out(variables, features, observation, action_mask)
        return decision.replace(distribution=distributions.Bernoulli(100 - 200 * observation))

    def to_env(self, action):
        return action[:, 0].astype(jnp.int32)


def test_one_override_changes_acting_and_learning():
    policy = policy_for(Counter(), Follower)
    variables, rows = collect(Counter(), policy)
    np.testing.assert_array_equal(rows.action, rows.observation == 0)
    np.testing.assert_array_equal(rows.info["final_count"], rows.observation[..., 0] + 1)
    assert jax.jit(policy.evaluate)(variables, rows).entropy.max() < 1e-9
    assert policy.act(variables, np.float32([[0], [1]]))[0].tolist() == [1, 0]


def test_a_loaded_policy_has_the_runs_settings_and_heads():
    result = jaxppo.train(tiny(env=Counter(), heads=HEADS, total_steps=32))
    policy = jaxppo.load(result.run_dir).policy
    assert policy.settings["heads"] == HEADS
    assert policy.settings == result.agent.policy.settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"heads": {"distribution": Head()}}, "already use"),
        ({"heads": {"next_cost": Head()}}, "already use"),
        ({"heads": {"a.b": Head()}}, "use letters"),
        ({"heads": {"cost": 1}}, "must be a networks.Head"),
        ({"squash_actions": True}, "no effect"),
        ({"shared_trunk": "yes"}, "True or False"),
    ],
)
def test_wrong_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        ActorCritic(box(1), spaces.Discrete(2), **settings)
