"""A critic with a network of its own, and a log-std for each action."""

from pathlib import Path

import jax
import numpy as np
import pytest
from flax import linen
from gymnasium import spaces
from onnx_files import session_for
from probes import Aim, assert_same_run, assert_trees_close, box, first_rollout, tiny
from team_envs import Opposites

import jaxppo
from jaxppo import cli
from jaxppo.networks import GRU, MLP, ActorCritic

KEY = jax.random.key(0)


def test_each_side_computes_its_own_layers():
    networks = {"network": MLP((5,)), "critic_network": MLP((7, 6), "relu")}
    policy = ActorCritic(box(3), box(2), normalize_observations=False, **networks)
    variables, x = policy.init(KEY), np.random.default_rng(0).normal(size=(4, 3)).astype("f")
    actor, critic = (jax.device_get(variables.params[role]) for role in ("actor", "critic"))
    mean = np.tanh(x @ actor["encoder"]["layers/0/kernel"]) @ actor["head"]["kernel"].T
    hidden = np.maximum(x @ critic["encoder"]["layers/0/kernel"], 0)
    hidden = np.maximum(hidden @ critic["encoder"]["layers/1/kernel"], 0)
    value = hidden @ critic["head"]["kernel"].T
    decision = policy.decide(variables, x)
    assert_trees_close((decision.distribution.mean, decision.value), (mean, value[:, 0]), 1e-5)


@pytest.mark.parametrize(
    ("env", "actor", "critic"),
    [
        ("Pendulum-v1", GRU(4), MLP((9,))),
        ("gymnasium:Pendulum-v1", MLP((9,)), GRU(4)),
        ("Pendulum-v1", MLP((9,)), linen.Dense(3)),
    ],
)
def test_a_run_loads_and_exports(env, actor, critic):
    result = jaxppo.train(tiny(env=env, network=actor, critic_network=critic, initial_log_std=[-1]))
    assert result.history["policy/initial_kl"].max() < 1e-6
    own = {"critic_network": critic} if isinstance(critic, linen.Module) else {}
    if own:
        with pytest.raises(ValueError, match=r"load\(run_dir, critic_network=\.\.\.\)"):
            jaxppo.load(result.run_dir)
    agent, x = jaxppo.load(result.run_dir, **own), np.full((2, 3), 0.5, "f")
    assert agent.policy.settings == result.agent.policy.settings
    np.testing.assert_array_equal(agent.value(x), result.agent.value(x))
    inputs = {"observation": x} | ({"memory": np.zeros((2, 4), "f")} if actor == GRU(4) else {})
    action = session_for(jaxppo.export_onnx(agent, "policy.onnx")).run(None, inputs)[0]
    np.testing.assert_allclose(action, result.agent.step(x)[0], atol=1e-6)


def test_a_team_has_both():
    fields = {"critic_network": GRU(4), "initial_log_std": [-2], "learning_rate": 1e-9}
    result = jaxppo.train(tiny(env=lambda: Opposites(uneven=True), **fields))
    blue = jaxppo.load(result.run_dir)["blue_0"].params
    assert "memory" in blue["critic"] and "memory" not in blue["actor"]
    np.testing.assert_allclose(blue["actor"]["head"]["log_std"], [-2], atol=1e-5)


def test_a_resume_keeps_the_critic():
    config = tiny(critic_network=MLP((5, 5)))
    jaxppo.train(config.replace(run_dir="broken", total_steps=128))
    with pytest.raises(ValueError, match="critic_network"):
        jaxppo.train(config.replace(run_dir="broken", critic_network=MLP((5, 5), "elu")))
    assert_same_run(jaxppo.train(config.replace(run_dir="broken")), jaxppo.train(config), 0)


def test_a_critic_whose_raw_values_are_clipped_starts_near_zero():
    def largest_value(**fields):
        return abs(first_rollout(tiny(env="Pendulum-v1", **fields))[0].value).max()

    usual = largest_value(normalize_rewards=False)
    assert largest_value(normalize_rewards=False, value_clip=0.2) == pytest.approx(
        usual / 100, 1e-3
    )


def test_a_shared_trunk_has_one_network():
    with pytest.raises(ValueError, match=r"critic_network is .* no effect: with shared_trunk"):
        tiny(critic_network=MLP(), shared_trunk=True)
    assert not jaxppo.presets.pong.replace(critic_network=MLP()).shared_trunk
    with pytest.raises(ValueError, match="a recurrent network learns from whole rows"):
        tiny(critic_network=GRU(), minibatches=8)


@pytest.mark.parametrize("state_dependent_std", [False, True])
def test_log_stds_go_to_the_boxes_in_order(state_dependent_std):
    actions = spaces.Tuple([box(2, 2), spaces.Discrete(3), box(1)])
    log_stds = np.log([0.1, 0.2, 0.3, 0.4, 0.5])
    policy = ActorCritic(
        box(3), actions, initial_log_std=log_stds, state_dependent_std=state_dependent_std
    )
    first, _, last = policy.decide(policy.init(KEY), np.zeros((1, 3), "f")).distribution.parts
    np.testing.assert_allclose(np.r_[first.log_std[0], last.log_std[0]], log_stds, atol=1e-6)


def test_runs_that_differ_only_in_log_std_start_from_their_own():
    for log_std in (-1, [-2], 0):
        config = tiny(env="Pendulum-v1", initial_log_std=log_std, learning_rate=0, total_steps=64)
        assert jaxppo.train(config).agent.params["actor"]["head"]["log_std"] == np.array(log_std)


def test_imitation_keeps_each_log_std():
    log_stds = np.linspace(-2, 0, 8)
    shown = np.random.default_rng(0).uniform(-1, 1, (256, 8)).astype("f")
    imitation = jaxppo.Imitation(observations=shown, actions=shown / 2, epochs=5, batch_size=32)
    config = tiny(env=Aim(), total_steps=0, imitation=imitation, initial_log_std=log_stds)
    head = jaxppo.train(config).agent.params["actor"]["head"]
    np.testing.assert_allclose(head["log_std"], log_stds, atol=1e-4)


def test_a_long_list_of_log_stds_is_stored_whole():
    class Wide(Aim):
        action_space = box(70)

        def step(self, state, action, key):
            return super().step(state, action[:8], key)

    config = tiny(env=Wide(), initial_log_std=np.linspace(-2, 0, 70), run_dir="wide")
    jaxppo.train(config.replace(total_steps=64))
    agent = jaxppo.load(jaxppo.train(config).run_dir)
    assert agent.policy.settings["initial_log_std"] == config.initial_log_std


@pytest.mark.parametrize(
    ("log_stds", "message"),
    [
        ([0.0], "a list of 1, but the actions have 8"),
        ([], "a list of 0, but the actions have 8"),
        ([0] * 7 + [9], "must be from"),
        ([[0] * 8], "or a list, each item a finite number"),
    ],
)
def test_wrong_log_stds_are_refused(log_stds, message):
    with pytest.raises(ValueError, match=message):
        jaxppo.train(tiny(env=Aim(), initial_log_std=log_stds))
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("flags", "table", "critic"),
    [
        ("--critic-network.hidden 9 9", {"hidden": [9, 9]}, MLP((9, 9))),
        ("--critic_network gru --critic-network.size 5", {"type": "GRU", "size": 5}, GRU(5)),
        ("--critic-network None", "None", None),
    ],
)
def test_flags_and_tables(flags, table, critic, monkeypatch):
    trained = []
    monkeypatch.setattr(jaxppo, "train", trained.append)
    for log_std in ("-1", "-1 -0.5"):
        cli.main(["train", "Pendulum-v1", *flags.split(), "--initial-log-std", *log_std.split()])
    assert [x.initial_log_std for x in trained] == [-1, (-1, -0.5)]
    fields = {"env": "Pendulum-v1", "critic_network": table, "initial_log_std": [-1, -0.5]}
    assert jaxppo.Config.from_dict(fields | {"preset": "auto"}) == trained[1]
    assert trained[1].critic_network == critic
