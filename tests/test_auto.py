"""`presets.auto` chooses from an env's spaces, its kind and the device."""

import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from probes import tiny
from team_envs import Opposites
from vec_envs import Reach

import jaxppo
from jaxppo import networks, presets
from jaxppo._backends import backend
from jaxppo._config.fields import chosen_by_preset
from jaxppo.cli import main
from jaxppo.cli._sources import find_config, with_auto_inputs

SCREEN, BOARD = Box(0, 255, (84, 84, 3), np.uint8), Box(0, 1, (7, 7, 3))


class Blank(gymnasium.Env):
    open_copies = 0

    def __init__(self, sees=BOARD, continuous=0):
        self.observation_space = sees
        self.action_space = Discrete(2)
        if continuous:
            self.action_space = Dict(a=Discrete(2), b=Box(-1, 1), c=Box(-1, 1, (continuous,)))
        Blank.open_copies += 1

    def close(self):
        Blank.open_copies -= 1


def test_the_spaces_decide_and_the_env_is_closed_again():
    choices, four, five = (presets.auto(Blank, env_kwargs={"continuous": x}) for x in (0, 3, 4))
    assert choices.entropy_coef > 0 == four.entropy_coef == five.entropy_coef
    assert five.initial_log_std < 0 == four.initial_log_std == choices.initial_log_std
    assert (choices.env, four.env_kwargs) == (Blank, {"continuous": 3})
    assert isinstance(choices.network, networks.MLP)
    assert presets.auto(lambda: Blank(Dict(eye=SCREEN))).network == networks.CNN()
    assert Blank.open_copies == 0


def test_a_simulator_gets_locomotion_and_learns_with_it(optimised):
    config = presets.auto(Reach(64))
    assert config.planned_iterations == 1_500
    sizes = {"total_steps": config.total_steps, "stagger_steps": 6, "num_envs": 64}
    assert config == presets.locomotion.replace(env=config.env, **sizes)
    assert presets.auto(Reach(1), devices=1).num_envs == 1
    assert presets.auto(Reach(limit=50_000_000_000)).stagger_steps == 0
    assert presets.auto(Reach(8), anneal_learning_rate=True).desired_kl is None
    short = {"total_steps": 30_720, "network": networks.MLP((16,)), "devices": 1, "run_dir": "run"}
    returns = jaxppo.train(presets.auto(Reach(64), **short)).history["episode/return"]
    assert returns[-1] > returns[0] / 3  # Both are negative.
    assert presets.auto(Reach(64), run_dir="run").desired_kl == 0.01
    with pytest.raises(ValueError, match="Give one, as in --env"):
        jaxppo.train(presets.locomotion)


def test_the_kind_and_the_device_decide():
    compiled, stepped = "CartPole-v1", "gymnasium:CartPole-v1"
    assert [presets.auto(x).workers for x in (compiled, stepped)] == [0, "auto"]
    with backend.assume("cpu"):
        few = presets.auto(compiled).num_envs
        assert presets.auto(compiled).dtype == "float32"
    with backend.assume("gpu"):
        assert presets.auto(stepped).num_envs == few < presets.auto(compiled).num_envs
        assert [presets.auto(x).dtype for x in (compiled, stepped)] == ["bfloat16", "float32"]
        assert presets.auto(compiled, normalize_observations=False).dtype == "float32"
        raw = presets.auto(compiled).replace(normalize_observations=False)  # As a flag does.
        assert [raw.dtype, raw.replace(dtype="bfloat16").dtype] == ["float32", "bfloat16"]
    assert presets.auto(stepped, devices=3).num_envs % 3 == 0


@pytest.mark.parametrize(
    "env",
    [
        "Pendulum-v1",
        "FrozenLake-v1",
        Opposites,
        lambda: gymnasium.make_vec("CartPole-v1", 3, "sync"),
        gymnasium.make_vec("CartPole-v1", 5, "sync"),
    ],
)
def test_its_choice_builds(env):
    config = presets.auto(env, devices=1, total_steps=1)
    with config.build() as task:
        assert task.iterations == 1
        assert task.steps_per_iteration == config.num_envs * config.rollout_steps


def test_fields_win_and_only_the_users_are_refused():
    assert presets.auto("CartPole-v1", learning_rate=0.1).learning_rate == 0.1
    assert presets.auto("CartPole-v1", desired_kl=0.01).anneal_learning_rate is False
    assert presets.auto("Pendulum-v1", network=networks.GRU()).network == networks.GRU()
    with pytest.raises(TypeError, match="Did you mean 'learning_rate'"):
        presets.auto("CartPole-v1", learning_rat=0.1)
    with pytest.raises(ValueError, match="env is 3"):
        presets.auto(3)


def test_a_bare_name_gets_it_and_the_plan_prints_it(capsys):
    assert find_config("MountainCar-v0") == presets.auto("MountainCar-v0")
    flags = ["--env-kwargs.continuous", "4", "--epochs", "3", "--workers", "0", "--dry-run"]
    sys.modules["blank_env"] = sys.modules[__name__]
    assert main(["train", "blank_env:Blank", *flags]) == 0
    plan, config = capsys.readouterr().out, presets.auto(Blank, env_kwargs={"continuous": 4})
    for name in ("learning_rate", "initial_log_std", "minibatches", "anneal_learning_rate"):
        assert f"{name}={getattr(config, name)}" in plan
    assert "epochs=" not in plan and f"{3 * config.planned_iterations:,} epochs" in plan


def test_a_dry_run_stands_in_for_devices_and_a_closed_pipe_is_no_error():
    command = f"{sys.executable} -m jaxppo train FrozenLake-v1 --workers 0 --devices 6 --dry-run"
    assert "devices  6 x cpu" in subprocess.check_output(command, shell=True, text=True)
    assert subprocess.run(f"{command} | true", shell=True, capture_output=True).stderr == b""


def test_it_learns(optimised):
    config = presets.auto("CartPole-v1", total_steps=30_000, devices=1, quiet=True)
    config = config.replace(num_envs=16, rollout_steps=128)  # As on a CPU.
    assert jaxppo.evaluate(jaxppo.train(config).agent, "CartPole-v1").mean_return > 200


def test_it_fits_what_the_user_gave_and_leaves_that_alone():
    own = jaxppo.envs.CartPole(max_steps=9)
    presets.auto(own)
    assert not chosen_by_preset(own)
    assert presets.auto(gymnasium.make_vec("CartPole-v1", 1, "sync"), devices=1).num_envs == 1
    flags = ["--network", "GRU", "--num-envs", "6", "--devices=1"]
    assert find_config("Pendulum-v1", flags).minibatches == 6
    Path("f.toml").write_text('preset = "auto"\nenv = "Pendulum-v1"\nepochs = 2\nnum-envs = 8')
    assert find_config("f.toml") == presets.auto("Pendulum-v1", epochs=2, num_envs=8)
    meeting = ["--coordinator", "127.0.0.1:1", "--num-processes", "2", "--process-id", "0"]
    assert with_auto_inputs(meeting).process_id == 0


@pytest.mark.parametrize(
    ("envs", "steps", "devices", "minibatches"),
    [(3, 200, 1, 15), (3, 50, 1, 3), (1, 8, 1, 1), (1, 131, 1, 1), (8, 100, 4, 10)],
)
def test_its_minibatches_fit_the_users_rollout(envs, steps, devices, minibatches):
    config = presets.auto("Pendulum-v1", num_envs=envs, rollout_steps=steps, devices=devices)
    assert config.minibatches == minibatches


def test_it_chooses_for_the_env_that_the_flags_leave():
    Path("bare.toml").write_text('preset = "auto"')
    Path("other.toml").write_text('preset = "auto"\nenv = "Pendulum-v1"')
    for source in ("auto", "bare.toml", "other.toml", "Pendulum-v1"):
        assert find_config(source, ["--env", "CartPole-v1"]).entropy_coef > 0
    with pytest.raises(ValueError, match="auto needs an env"):
        find_config("bare.toml")
    sys.modules["blank_env"] = sys.modules[__name__]
    Path("box.toml").write_text('preset = "auto"\nenv = "blank_env:Blank"')
    assert find_config("box.toml", ["--env-kwargs.continuous", "1"]).entropy_coef == 0


def test_a_files_network_table_changes_its_choice():
    start = 'preset = "auto"\nenv = "Pendulum-v1"\n[network]\n'
    Path("f.toml").write_text(start + "hidden = [32]")
    assert find_config("f.toml").network == networks.MLP((32,), "silu", layer_norm=True)
    Path("f.toml").write_text(start + 'type = "GRU"\nsize = 8')
    assert find_config("f.toml").network == networks.GRU(8)


def test_a_run_keeps_the_choices_that_it_began_with(capsys):
    jaxppo.train(tiny(run_dir="run"))
    assert main(["train", "CartPole-v1", "--run-dir", "run", "--total-steps", "320"]) == 0
    assert "at iteration 4, step 256" in capsys.readouterr().out
    assert len(Path("run/metrics.jsonl").read_text().splitlines()) == 5
    assert main(["train", "CartPole-v1", "--run-dir", "run", "--dry-run"]) == 0
    assert main(["train", "CartPole-v1", "--run-dir", "run", "--epochs", "1", "--dry-run"]) == 1
    assert "epochs was 2, and is now 1" in capsys.readouterr().err
