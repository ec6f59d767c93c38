"""`agent.save`, and `init_from` an agent or its folder."""

import dataclasses
import itertools
import json
import os
import pickle
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from folders import contents, put
from gymnasium.spaces import Box, Dict, Discrete
from host_envs import HostMenu
from onnx_files import session_for
from probes import Counter, assert_trees_close, tiny
from stored_runs import Own
from team_envs import Opposites

import jaxppo
from jaxppo.cli import main
from jaxppo.networks import CNN, GRU, MLP, ActorCritic, Head

SEEN = np.float32([[0.3, -0.9, 2], [1, 0, -7]])
UNUSUAL = {"network": MLP((6,), "relu"), "critic_network": MLP((5, 3)), "observation_clip": 1.5}


def short(**fields):
    """One iteration, with the default network."""
    return tiny(**{"env": "Pendulum-v1", "network": MLP(), "total_steps": 64} | fields)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return jaxppo.train(short(run_dir=tmp_path_factory.mktemp("run"), **UNUSUAL))


def assert_alike(ours, theirs, seen=SEEN):
    assert_trees_close(ours.step(seen), theirs.step(seen))
    assert_trees_close(ours.value(seen), theirs.value(seen))


def test_a_saved_agent_is_loaded_evaluated_and_exported(run, capsys):
    assert run.agent.save("deep/agent") == Path("deep/agent")
    assert_alike(jaxppo.load("deep/agent"), run.agent)
    assert main(["eval", "deep/agent", "--episodes", "2", "--json"]) == 0
    returns = jaxppo.evaluate(run.agent, "Pendulum-v1", episodes=2).returns
    assert json.loads(capsys.readouterr().out)["returns"] == returns.tolist()
    assert main(["export", "deep/agent"]) == 0
    (action,) = session_for("deep/agent/policy.onnx").run(None, {"observation": SEEN})
    np.testing.assert_allclose(action, run.agent.act(SEEN), atol=1e-6)


def test_save_replaces_nothing_and_no_run_starts_in_its_folder(run):
    put("notes/readme.txt")
    run.agent.save("notes")
    assert Path("notes/readme.txt").read_text() == "mine"
    shutil.copytree(run.run_dir, "run")
    put("theirs/run.json")
    put("torch/checkpoints/last.pt")
    put("file")
    before = contents(".")
    for name in ("notes", "run", "theirs", "torch"):
        with pytest.raises(FileExistsError, match="save replaces nothing"):
            run.agent.save(name)
    with pytest.raises(NotADirectoryError):
        run.agent.save("file")
    for name, cause in {"": "empty", "gs://bucket/agent": "URL"}.items():
        with pytest.raises(ValueError, match=cause):
            run.agent.save(name)
    with pytest.raises(ValueError, match="Choose another run_dir"):
        jaxppo.train(short(run_dir="notes", accept_changes=True))
    assert contents(".") == before


def test_wherever_a_save_is_killed_the_agent_is_whole_or_can_be_saved_again(run, monkeypatch):
    def copy_then_sync(file, numbers=itertools.count(), sync=os.fsync):  # noqa: B008
        shutil.copytree("agent", f"killed/{next(numbers)}")
        sync(file)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", copy_then_sync)
        run.agent.save("agent")
    repeated = []
    for folder in Path("killed").iterdir():
        try:
            jaxppo.load(folder)
        except FileNotFoundError:
            repeated.append((folder / "run.json").exists())
            run.agent.save(folder)
        assert_alike(jaxppo.load(folder), run.agent)
    assert set(repeated) == {False, True}


@pytest.mark.parametrize("saved", [False, True])
def test_a_run_takes_the_networks_and_normalisers_of_an_agent(run, saved):
    start = run.agent.save("agent") if saved else run.agent
    result = jaxppo.train(short(init_from=start, learning_rate=0, seed=3))
    assert_trees_close(result.agent.params, run.agent.params)
    assert {name: result.agent.policy.settings[name] for name in UNUSUAL} == UNUSUAL
    assert result.agent.variables.stats.samples == 128
    assert result.state.learner.return_moments.samples == 128
    assert_alike(jaxppo.load(result.run_dir), result.agent)

    with pytest.raises(ValueError, match=r"Pass network=MLP\(hidden=\(6,\), activation='relu'"):
        jaxppo.train(short(init_from=start, network=MLP((6,), "elu")))
    with pytest.raises(ValueError, match=r"agent's observation_space is Box.*the env's is Box"):
        jaxppo.train(short(init_from=start, env="MountainCarContinuous-v0"))


def test_other_action_bounds_are_refused_unless_the_actions_are_in_the_envs_units(run):
    class Wider(jaxppo.envs.Pendulum):
        action_space = Box(-3, 9, (1,))

    with pytest.raises(ValueError, match="Give the env the agent's bounds"):
        jaxppo.train(short(env=Wider(), init_from=run.agent))
    with short(scale_actions=False).build() as task:
        agent = untrained(task)
    assert agent.policy.to_env(np.float32([[0.5], [-7]])).tolist() == [[0.5], [-2]]
    config = short(env=Wider(), init_from=agent, learning_rate=0, devices=2, model_shards=2)
    with pytest.warns(jaxppo.TrainingWarning, match="action_space.low was -2"):
        after = jaxppo.load(jaxppo.train(config).run_dir)
    assert_trees_close(after.params["actor"], agent.params["actor"])
    assert after.policy.to_env(np.float32([[0.5], [-7]])).tolist() == [[0.5], [-3]]
    with pytest.raises(ValueError, match="scale_actions is False, but would have no effect"):
        short(scale_actions=False, squash_actions=True)


def test_the_command_line_starts_from_a_saved_agent(run):
    run.agent.save("agent")
    flags = "--init-from agent --learning-rate 0 --total-steps 64 --num-envs 4 --rollout-steps 16"
    assert main(["train", "Pendulum-v1", *flags.split(), "--run-dir", "next"]) == 0
    assert_trees_close(jaxppo.load("next").params, run.agent.params)


def test_an_agent_outranks_a_preset_and_the_agent_before_it(run):
    config = jaxppo.presets.pendulum.replace(init_from=run.agent)
    assert config.network == UNUSUAL["network"]
    with short(network=MLP((3,)), normalize_observations=False).build() as task:
        other = task.agent(task.init(jax.random.key(0)))
    config = config.replace(init_from=other)
    assert (config.network, config.critic_network, config.observation_clip) == (MLP((3,)), None, 10)
    assert not config.normalize_observations

    grid = {"init_from": [run.agent, other]}
    members = jaxppo.sweep(short(learning_rate=0), grid)
    for member, start in zip(members, grid["init_from"], strict=True):
        assert_trees_close(member.agent.params["actor"], start.params["actor"])


@pytest.mark.parametrize("base", [short(), jaxppo.presets.auto("Pendulum-v1")])
def test_what_an_agent_brought_goes_with_it(run, base):
    config = base.replace(init_from=run.agent).replace(seed=1)
    assert config.observation_clip == 1.5
    for start in (None, run.run_dir):
        assert config.replace(init_from=start) == base.replace(init_from=start, seed=1)
    own = config.replace(observation_clip=1.5)
    assert own.replace(init_from=None).observation_clip == 1.5


def test_a_default_that_is_asked_for_is_not_overruled(run, capsys):
    with pytest.raises(ValueError, match=r"observation_clip is 10, but init_from's agent has 1\.5"):
        jaxppo.sweep(short(init_from=run.agent), {"observation_clip": [1.5, 10]})
    run.agent.save("agent")
    assert main(["train", "pendulum", "--init-from", "agent", "--observation-clip", "10"]) == 1
    assert "Leave observation_clip out" in capsys.readouterr().err


def test_auto_fits_its_minibatches_to_a_recurrent_agent(monkeypatch):
    with short(network=GRU(4)).build() as task:
        untrained(task).save("agent")
    configs = [jaxppo.presets.auto("Pendulum-v1", init_from="agent", num_envs=4, devices=1)]
    monkeypatch.setattr(jaxppo, "train", configs.append)
    main(["train", "Pendulum-v1", "--init-from", "agent", "--num-envs", "4", "--devices", "1"])
    assert [(x.network, x.minibatches) for x in configs] == [(GRU(4), 4)] * 2


def test_a_file_may_repeat_the_agents_network(run):
    table = {"preset": "auto", "env": "Pendulum-v1", "init_from": str(run.agent.save("agent"))}
    network = {"type": "MLP", "hidden": [6], "activation": "relu"}
    assert jaxppo.Config.from_dict(table | {"network": network}).network == UNUSUAL["network"]


def test_a_resume_compares_the_agents_weights(run):
    config = short(init_from=run.agent, run_dir="next")
    other = jaxppo.train(config).agent
    same = jaxppo.load(run.run_dir)
    assert jaxppo.train(config.replace(init_from=same, total_steps=128)).iterations == 2
    with pytest.raises(ValueError, match=r"init_from\.weights has changed"):
        jaxppo.train(config.replace(init_from=other, total_steps=192))


def test_teams_and_their_members_are_saved():
    fields = {"env": Opposites, "env_kwargs": {"uneven": True, "masked": True}}
    config = short(**fields, central_critic=True, learning_rate=0)
    team = jaxppo.train(config.replace(network=MLP((4,)), initial_log_std=[-1.0])).agent
    seen = {"red_0": np.ones(1), "red_1": np.ones(1), "blue_0": np.ones(2)}
    options = {"action_mask": {"red_0": [0, 1, 0], "red_1": [1, 0, 1]}, "seed": 0}
    again = jaxppo.load(team.save("team"))
    assert_trees_close(again.act(seen, False, **options), team.act(seen, False, **options))
    for name, mask in {"red_1": [0, 0, 1], "blue_0": None}.items():
        alone = jaxppo.load(team[name].save(name))
        assert alone.act(seen[name], action_mask=mask) == team[name].act(seen[name], True, mask)

    assert_trees_close(jaxppo.train(config.replace(init_from=team)).agent.params, team.params)
    with pytest.raises(ValueError, match="Set central_critic=True, and agent_groups"):
        jaxppo.train(config.replace(init_from="team", central_critic=False))


def untrained(task):
    return task.agent(task.init(jax.random.key(0)))


def test_own_networks_and_policies_are_asked_for_again():
    with short(network=GRU(4, Own()), heads={"guess": Head((2,))}).build() as task:
        (agent := untrained(task)).save("own")
    with pytest.raises(ValueError, match=r"load\(run_dir, network=\.\.\.\)"):
        jaxppo.load("own")
    assert_alike(jaxppo.load("own", network=Own()), agent)
    with pytest.raises(ValueError, match=r"Pass network=.*GRU.*<Own>"):
        jaxppo.train(short(init_from="own"))
    after = jaxppo.train(short(init_from=agent, learning_rate=0)).agent
    assert_trees_close(after.params["actor"], agent.params["actor"])

    class Mine(ActorCritic):
        pass

    with short().build() as task:
        policy = Mine(task.policy.observation_space, task.policy.action_space)
        (agent := untrained(task.replace(policy=policy))).save("policy")
    with pytest.raises(ValueError, match="your own policy, a Mine"):
        jaxppo.load("policy")
    assert_alike(jaxppo.load("policy", policy=policy), agent)
    with pytest.raises(ValueError, match=r"a Mine\. Train it as"):
        jaxppo.train(short(init_from=agent))


@dataclasses.dataclass(frozen=True)
class Guarded(Counter):
    password: str = ""


@pytest.mark.parametrize(
    "fields",
    [
        {"env": Guarded(password="hunter2")},
        {"env": Guarded, "env_kwargs": {"password": "hunter2", "length": 5}},
    ],
)
def test_a_saved_agent_holds_no_text_of_its_env(fields):
    with short(**fields).build() as task:
        pickle.loads(pickle.dumps(untrained(task))).save("first")
    jaxppo.load("first").save("second")
    assert not any(b"hunter2" in x for x in contents(".").values())
    record = json.loads(Path("second/run.json").read_text())
    if "env_kwargs" in fields:
        assert record["config"]["env_kwargs"] == {"length": 5}
        assert record["agent"]["inexact_env_kwargs"] == ["password"]


def test_a_saved_agent_still_needs_its_masks():
    agent = jaxppo.train(short(env=lambda: HostMenu(Discrete(3), Discrete(4), "info"))).agent
    with pytest.raises(ValueError, match="trained with action masks"):
        jaxppo.load(agent.save("masked")).act(0)


def test_the_normaliser_clips_where_it_is_told_and_leaves_some_keys_alone():
    space = Dict(a=Box(-99, 99, (1,)), b=Box(-99, 99, (1,)))
    options = {"network": MLP(()), "observation_clip": 2, "unnormalized_keys": ["b"]}
    policy = ActorCritic(space, Discrete(2), **options)
    variables = policy.init(jax.random.key(0))
    variables.params["critic"]["head"]["kernel"] = np.float32([[1, 100]])
    seen = {"a": np.float32([[7]]), "b": np.float32([[30]])}
    assert policy.decide(variables, seen).value == 2 + 3000
    with pytest.raises(ValueError, match=r"unnormalized_keys is .*keys are \['a', 'b'\]"):
        ActorCritic(space, Discrete(2), unnormalized_keys=["c"])
    with pytest.raises(ValueError, match=r"observation_clip is 2\.0, but would have no effect"):
        short(observation_clip=2, normalize_observations=False)


def test_an_image_with_other_bounds_is_refused():
    def config(brightest, **fields):
        image = Box(0, brightest, (5, 5, 1), np.uint8)
        return short(env=lambda: HostMenu(image, Discrete(2)), **fields)

    with config(255).build() as task, pytest.raises(ValueError, match="scaled in another way"):
        jaxppo.train(config(10, init_from=untrained(task)))


def test_each_image_can_have_a_dense_layer_of_its_own():
    space = Dict(camera=Box(0, 1, (5, 6, 1)), state=Box(-1, 1, (2,)))
    network = CNN((7,), convolutions=((2, 3, 1),), image_features=4)
    with short(env=lambda: HostMenu(space, Box(-1, 1, (2,))), network=network).build() as task:
        variables = (agent := untrained(task)).variables
    shapes = {name: x.shape for name, x in variables.params["actor"]["encoder"].items()}
    assert shapes["images/0/features/kernel"] == (3 * 4 * 2, 4)
    assert shapes["layers/0/kernel"] == (4 + 2, 7)
    seen = {"camera": np.linspace(0, 1, 30, dtype="f").reshape(1, 5, 6, 1), "state": SEEN[:1, :2]}
    inputs = {f"observation.{key}": x for key, x in seen.items()}
    (action,) = session_for(jaxppo.export_onnx(agent, "policy.onnx")).run(None, inputs)
    np.testing.assert_allclose(action, agent.act(seen), rtol=1e-4)
