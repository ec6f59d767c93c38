"""Spaces, masks and networks in combination, from training to a loaded agent."""

import itertools

import jax
import numpy as np
import pytest
from gymnasium import spaces
from menu import LENGTH, Flat, Menu, Normed, host, vector
from probes import Counter, Glimpse, assert_trees_close, box, differ, tiny

import jaxppo
from jaxppo.networks import CNN, GRU, LSTM, MLP

NESTED = spaces.Dict(
    {
        "secret": spaces.Box(-np.inf, np.inf, (2, 3), np.float64),
        "parts/all": spaces.Tuple(
            [
                spaces.Discrete(3, start=-1),
                spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-2, 5]]),
                spaces.Dict({"bits": spaces.MultiBinary([2, 2]), "scalar": box()}),
                spaces.Box(0, 9, (2,), np.int64),
                spaces.Box(0, 1, (2,), bool),
            ]
        ),
    }
)
PICTURE = spaces.Box(0, 255, (2, 6, 7), np.uint8)
CHOICES = spaces.MultiDiscrete([[2, 4], [3, 3]], start=[[0, -1], [7, 0]])
UNEVEN = spaces.Box(np.float32([[0, -3], [10, -1]]), np.float32([[1, 5], [20, -0.5]]))
OPEN = spaces.Box(np.array([-np.inf, 0.1, -np.inf]), np.array([np.inf, np.inf, -2]), dtype=float)


CASES = {
    "compiled-picture-choices-lstm": {
        "env": Menu(PICTURE, CHOICES, True),
        "network": LSTM(8, CNN((8,), convolutions=((4, 3, 2),))),
        "shared_trunk": True,
    },
    "compiled-nested-squashed-nnx": {
        "env": Menu(NESTED, UNEVEN),
        "network": Flat,
        "critic_only_keys": ("secret",),
        "squash_actions": True,
        "state_dependent_std": True,
    },
    "list-bits-key-linen-gru": {
        "env": host(box(3), spaces.MultiBinary([2, 3]), "key"),
        "network": GRU(8, Normed()),
        "devices": 2,
    },
    "workers-nested-open-mlp": {"env": host(NESTED, OPEN), "workers": 2},
    "next-step-picture-choice-cnn": {
        "env": vector("NextStep", PICTURE, spaces.Discrete(3, start=5), "info"),
        "network": CNN((8,)),
    },
}
OWN = {"compiled-nested-squashed-nnx": Flat, "list-bits-key-linen-gru": Normed()}


@pytest.mark.parametrize("case", CASES)
def test_a_policy_trains_resumes_loads_and_plays_legally(case):
    config = tiny(rollout_steps=8, total_steps=64, learning_rate=0.01, run_dir="run", **CASES[case])
    jaxppo.train(config)
    result = jaxppo.train(config.replace(total_steps=128))
    assert result.history["episode/return"].tolist() == [LENGTH] * 4
    assert (result.history["policy/initial_kl"] < 1e-8).all()
    assert (result.history["policy/kl"] > 1e-7).all()
    # Every step pays, and the critic's bias starts at 0.
    assert result.agent.params["critic"]["head"]["bias"] > 0

    agent = jaxppo.load("run", network=OWN.get(case))
    assert_trees_close(agent.params, result.agent.params)
    assert agent.observation_space == result.agent.observation_space
    assert agent.action_space == result.agent.action_space
    scores = jaxppo.evaluate(agent, config.env, episodes=8, deterministic=False)
    assert scores.returns.tolist() == [LENGTH] * 8
    if case in OWN:
        with pytest.raises(ValueError, match=r"your own network, <?(Flat|Normed)"):
            jaxppo.load("run")
    if isinstance(OWN.get(case), Normed):
        with pytest.raises(ValueError, match=r"'gain': 2.0.*the run used.*'gain': 1.0"):
            jaxppo.load("run", network=Normed(2.0))


class Halves(Glimpse):
    """Action 1 pays when the upper half is lit, and action 0 when the lower is."""

    def _image(self, shade):
        lit = (np.arange(self.side) < self.side // 2) == (shade >= 128)
        return super()._image(255) * lit[:, None, None]


def test_a_cnn_learns_which_half_is_lit():
    config = tiny(env=Halves(), network=CNN((8,)), total_steps=1280, learning_rate=3e-3, seed=1)
    returns = jaxppo.train(config).history["episode/return"]
    assert returns[-5:].mean() > 1.5  # Chance gives 1.


def test_memory_solves_the_task_on_which_an_mlp_stays_at_chance():
    env = jaxppo.envs.Recall(cues=4, delay=5)
    config = jaxppo.presets.recall.replace(env=env, total_steps=40_960, devices=1, quiet=True)
    forgetful = jaxppo.train(config.replace(network=MLP((32,))))
    assert forgetful.history["episode/return"][-10:].mean() == pytest.approx(0.25, abs=0.05)
    agent = jaxppo.load(jaxppo.train(config).run_dir)
    assert jaxppo.evaluate(agent, env, episodes=100).mean_return == 1

    # By hand. Row 0 starts again in the middle, and is then shown the cue that row 3 saw.
    cues, question, nothing = np.eye(5)[:4], np.eye(5)[[4] * 4], np.zeros((4, 5))
    _, memory = agent.step(cues)
    shown = np.concatenate([cues[3:], nothing[1:]])
    _, restarted = agent.step(shown, memory, restart=[True, False, False, False])
    fresh = agent.step(shown)[1]
    assert_trees_close(*(jax.tree.map(lambda x: x[0], m) for m in (restarted, fresh)))
    assert differ(*(jax.tree.map(lambda x: x[1], m) for m in (restarted, fresh)))
    for _ in range(4):
        _, memory = agent.step(nothing, memory)
    assert agent.step(question, memory)[0].tolist() == [0, 1, 2, 3]
    assert (agent.value(question, memory) > 0.8).all()
    with pytest.raises(ValueError, match=r"agent.step\(observation, memory\)"):
        agent.act(cues)
    with pytest.raises(ValueError, match="memory has 4 rows, but the observation has 1"):
        agent.step(cues[0], memory)


def test_the_critic_has_its_own_rate_and_can_warm_up_alone():
    snapshots = []
    config = tiny(env=Counter(), critic_warmup=2, learning_rate=1e-4, critic_learning_rate=1e-2)
    one_step = {"epochs": 1, "minibatches": 1, "max_grad_norm": None}
    callbacks = (lambda progress: snapshots.append(progress.agent.params),)
    jaxppo.train(config.replace(callbacks=callbacks, **one_step))
    moves = {
        role: [
            max(jax.tree.leaves(jax.tree.map(lambda a, b: np.abs(a - b).max(), x[role], y[role])))
            for x, y in itertools.pairwise(jax.device_get(snapshots))
        ]
        for role in ("actor", "critic")
    }
    # Adam moves a parameter by about its rate in a step, or less where the gradient is noise.
    assert moves["actor"][0] == 0
    assert all(1e-5 < move < 2e-4 for move in moves["actor"][1:])
    assert moves["critic"] == pytest.approx([1e-2] * 3, rel=0.5)
    # Every step pays, so the values rise.
    assert (np.diff([x["critic"]["head"]["bias"].item() for x in snapshots]) > 0).all()
