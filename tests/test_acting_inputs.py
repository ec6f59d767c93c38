"""An agent never acts on something made up, and nothing that an env gives is lost unseen."""

import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from probes import first_rollout, tiny

import jaxppo
from jaxppo import networks
from jaxppo._env_task import acting_inputs
from jaxppo.envs import Step
from jaxppo.masked import Moments
from jaxppo.task import Weights

BOX = spaces.Box(-1, 1, (1,))


class Peeks(networks.ActorCritic):
    def read_out(self, variables, features, observation, action_mask):
        decision = super().read_out(variables, features, observation, action_mask)
        aimed = jax.tree.map(lambda x: x * 0 + observation["goal"], decision.distribution)
        return decision.replace(distribution=aimed)


class Borrows(networks.ActorCritic):
    def read_out(self, variables, features, observation, action_mask):
        both = dict.fromkeys(features, features["critic"])
        return super().read_out(variables, both, observation, action_mask)


class Recalls(networks.ActorCritic):
    """Acts on the critic's memory of the step before."""

    def decide(self, variables, observation, memory=None, action_mask=None):
        swapped = memory | {"actor": memory["critic"]}
        return super().decide(variables, observation, swapped, action_mask)


def agent_of(kind, **settings):
    space = spaces.Dict({"own": BOX, "goal": BOX, "map": BOX})
    settings = {"network": networks.MLP((4,)), "critic_only_keys": ("goal", "map")} | settings
    policy = kind(space, BOX, **settings)
    variables = jax.jit(policy.init)(jax.random.key(0))
    return jaxppo.Agent(policy, Weights(variables.params, variables.stats, Moments.empty()))


@pytest.mark.parametrize(
    ("kind", "memory", "needed"),
    [
        (networks.ActorCritic, True, {"own"}),
        (Peeks, False, {"own", "goal"}),
        (Borrows, False, {"own", "goal", "map"}),
        (Recalls, True, {"own", "goal", "map"}),
    ],
)
def test_acting_needs_the_keys_that_reach_the_action(kind, memory, needed):
    agent = agent_of(kind, **{"network": networks.GRU(4, networks.MLP(()))} if memory else {})
    assert set(acting_inputs(agent)[0]) == needed


def test_a_critic_only_key_that_the_actor_reads_is_never_filled_in():
    agent = agent_of(Peeks)
    for act in (jax.jit(functools.partial(agent.apply, agent.params)), agent.act):
        with pytest.raises(ValueError, match=r"lacks 'goal'.*read_out"):
            act({"own": np.zeros(1)})
    assert agent.act({"own": [0], "goal": [1]}) == 1


class Plain(gymnasium.Env):
    observation_space, action_space = BOX, BOX

    def __init__(self, value=(0.0,), **spaces):
        self.value, self.info = value, {}
        vars(self).update(spaces)

    def reset(self, *, seed=None, options=None):
        return self.value, self.info

    def step(self, action):
        return self.value, float(np.sum(action)), False, True, self.info


@pytest.mark.parametrize("beside", [[1, 1, 0], [0, 1, 1]], ids=["the same", "another"])
def test_a_second_mask_is_needed_if_it_has_forbidden_more(beside):
    space = spaces.Dict({"action_mask": spaces.MultiBinary(3)})
    seen, info = {"action_mask": np.int8([1, 1, 0])}, {"action_mask": beside}
    make = functools.partial(
        Plain, seen, observation_space=space, action_space=spaces.Discrete(3), info=info
    )
    agent = jaxppo.load(jaxppo.train(tiny(env=make, total_steps=64)).run_dir)
    if beside[0]:
        assert agent.act(seen) in (0, 1)
    else:
        with pytest.raises(ValueError, match="trained with action masks"):
            agent.act(seen)


def test_an_agent_is_not_evaluated_where_its_actions_do_not_fit():
    agent = agent_of(networks.ActorCritic)
    seen = dict.fromkeys(agent.observation_space, (0.0,))
    make = functools.partial(Plain, seen, observation_space=agent.observation_space)
    with pytest.raises(ValueError, match="would get actions outside its space"):
        jaxppo.evaluate(agent, make, 1, env_kwargs={"action_space": spaces.Box(0, 1, (1,))})
    with pytest.warns(jaxppo.TrainingWarning, match="but the agent acts in"):
        jaxppo.evaluate(agent, make, 1, env_kwargs={"action_space": spaces.Box(-2, 2, (1,))})


@pytest.mark.parametrize("space", [spaces.Box(0, 9, (1,), np.int32), spaces.MultiDiscrete([9])])
def test_only_pixels_may_lose_their_fractions(space):
    with pytest.raises(ValueError, match=r"holds 2\.5, which is no int"):
        first_rollout(tiny(env=functools.partial(Plain, (2.5,), observation_space=space)))


def test_a_reset_whose_type_cannot_hold_the_space_is_refused():
    class Narrow:
        observation_space, action_space = spaces.Box(0, 1000, (1,), np.int32), BOX

        def reset(self, key):
            return 0, jnp.zeros(1, jnp.uint8)

        def step(self, state, action, key):
            return Step(state, jnp.array([300]), 0.0, False, False)

    with pytest.raises(ValueError, match=r"as uint8.*cannot hold Box\(0, 1000"):
        first_rollout(tiny(env=Narrow()))


@pytest.mark.parametrize("name", ["final_observation", "lost"])
def test_a_same_step_vector_env_must_give_its_last_observations(name):
    class Renames(VectorWrapper):
        def step(self, actions):
            *rest, info = self.env.step(actions)
            info[name] = info.pop("final_obs") + 1
            return *rest, info

    make = functools.partial(Plain, np.zeros(1, np.float32))
    config = tiny(env=Renames(SyncVectorEnv([make] * 4, autoreset_mode=AutoresetMode.SAME_STEP)))
    if name == "lost":
        with pytest.raises(ValueError, match=r'env Plain.*SameStep.*without info\["final_obs"\]'):
            first_rollout(config)
    else:
        assert (first_rollout(config)[0].next_observation == 1).all()
