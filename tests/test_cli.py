import json
import warnings
from pathlib import Path

import gymnasium
import pytest
from probes import tiny

import jaxppo
from jaxppo import networks, presets
from jaxppo.cli import main
from jaxppo.cli._flags import parse
from jaxppo.cli._sources import find_config

TOML = """\
env = "CartPole-v1"
total_steps = 1e3
num-envs = 4
target_kl = "none"

[network]
hidden = [8]
"""


def test_train_then_eval(capsys):
    Path("run.toml").write_text(TOML)
    assert main(["train", "run.toml", "--total-steps", "512", "--run-dir", "out"]) == 0
    assert "512 steps, 1 iteration," in capsys.readouterr().out
    assert main(["eval", "out", "--episodes", "3", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["mean_return"] == pytest.approx(sum(report["returns"]) / 3)
    record = json.loads(Path("out/run.json").read_text())
    record["config"]["env"] = "this:CartPole-v1"
    Path("out/run.json").write_text(json.dumps(record))
    assert main(["eval", "out"]) == 1
    assert "would import a module" in capsys.readouterr().err


def test_flags_reach_their_fields():
    flags = (
        "--total-steps 1e4 --target-kl None --network.hidden 3 4 --no-normalize-rewards --seed=2"
    )
    assert parse(presets.pendulum, flags.split(), "jaxppo") == presets.pendulum.replace(
        total_steps=10_000,
        target_kl=None,
        network=presets.pendulum.network.replace(hidden=(3, 4)),
        normalize_rewards=False,
        seed=2,
    )


@pytest.mark.parametrize("text", [TOML, "\ufeff" + TOML.replace("\n", "\r\n")])
def test_toml_files_as_editors_save_them(text):
    Path("run.toml").write_bytes(text.encode())
    config = find_config("run.toml")
    assert (config.total_steps, config.num_envs, config.target_kl) == (1000, 4, None)
    assert config.network == networks.MLP((8,))


def test_a_toml_file_can_start_from_a_preset():
    Path("run.toml").write_text('preset = "acrobot"\nnetwork = {type = "GRU", size = 5}')
    assert find_config("run.toml") == presets.acrobot.replace(network=networks.GRU(5))


@pytest.mark.parametrize(
    ("command", "file", "message"),
    [
        ("trian", "", "Did you mean 'train'"),
        ("train", "", "first argument"),
        ("train cartpol", "", "Did you mean 'cartpole'"),
        ("train cartpole --learning-rte 1", "", "Did you mean '--learning-rate'"),
        ("train cartpole --gamma 2", "", "gamma is 2.0"),
        ("train cartpole --env \x1b[31m", "", "\\x1b[31m"),
        ("train absent.toml", "", "does not exist"),
        ("train f.toml", "env = CartPole", "line 1"),
        ("train f.toml", "gamma = 0.9", "must set env"),
        ("train f.toml", "env = 'CartPole-v1'\ngama = 0.9", "Did you mean 'gamma'"),
        ("train f.toml", "preset = 'cartpole'\n[network]\nhiden = [1]", "Did you mean 'hidden'"),
        ("eval absent", "", "not a jaxppo run"),
    ],
)
def test_a_mistake_gives_one_line(command, file, message, capsys):
    Path("f.toml").write_text(file)
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("runs").exists()


def test_a_value_of_the_wrong_type_is_refused(capsys):
    with pytest.raises(SystemExit) as exit:
        main(["train", "cartpole", "--epochs", "many"])
    assert exit.value.code == 2
    assert "--epochs" in capsys.readouterr().err


def test_a_warning_from_gymnasium_loses_its_colour(monkeypatch, capsys):
    monkeypatch.setattr(jaxppo, "train", lambda _: gymnasium.logger.warn("an \x1b[2J odd env"))
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        assert main(["train", "cartpole"]) == 0
    assert capsys.readouterr().err == "warning: WARN: an \\x1b[2J odd env\n"


@pytest.mark.parametrize(
    ("flags", "value"),
    [("--anneal_learning_rate=False", False), ("--anneal-learning-rate true --seed 1", True)],
)
def test_a_switch_may_be_given_a_value(flags, value):
    base = jaxppo.Config(env="CartPole-v1", anneal_learning_rate=not value)
    assert parse(base, flags.split(), "jaxppo").anneal_learning_rate is value


def test_an_older_run_is_evaluated_with_the_texts_that_it_stored(capsys):
    config = tiny(
        env="FrozenLake-v1", env_kwargs={"map_name": "8x8"}, total_steps=64, run_dir="run"
    )
    jaxppo.train(config)
    record = json.loads((path := Path("run/run.json")).read_text())
    record = {x: record[x] for x in ("config", "agent")} | {"format_version": 2}
    record["config"]["env_kwargs"] = config.env_kwargs
    del record["agent"]["inexact_env_kwargs"], record["config"]["network"]["layer_norm"]
    path.write_text(json.dumps(record))
    assert main(["eval", "run", "--episodes", "1"]) == 0  # The default map has another space.
    jaxppo.load("run", network=config.network)
    jaxppo.train(config)
    assert "8x8" not in path.read_text() + capsys.readouterr().out
