"""Envs by name and from the shell: `module:function`, `env_kwargs`, and the help."""

import json
import sys
from pathlib import Path

import pytest
from probes import tiny

import jaxppo
from jaxppo import networks
from jaxppo._tools.sweeps.grid import expand
from jaxppo.cli import main
from jaxppo.cli._flags import parse
from jaxppo.envs import open_env

SMALL = ["--total-steps", "64", "--num-envs", "4", "--rollout-steps", "16"]
SMALL += ["--devices", "1", "--network.hidden", "8"]


@pytest.fixture
def my_module(monkeypatch):
    Path("my_module.py").write_text(
        "import gymnasium\nfrom host_envs import HostCounter\n"
        "def make(length=3):\n    return HostCounter(length)\n"
        "def many():\n    return gymnasium.vector.SyncVectorEnv([make] * 2)\n"
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "my_module", raising=False)


def test_a_function_of_the_working_folder_trains_in_workers_and_is_scored(my_module, capsys):
    Path("run.toml").write_text('env = "my_module:make"\nworkers = 1\n[env_kwargs]\nlength = 5')
    flags = [*SMALL, "--run-dir", "out", "--eval-every", "1"]
    assert main(["train", "run.toml", *flags]) == 0
    row = json.loads(Path("out/metrics.jsonl").read_text())
    assert row["episode/length"] == row["eval/length"] == 5
    assert main(["eval", "out"]) == 1
    assert "add --env my_module:make" in capsys.readouterr().err
    for more, length in (([], 5), (["--env-kwargs.length", "2"], 2)):
        assert main(["eval", "out", "--env", "my_module:make", "--json", *more]) == 0
        assert json.loads(capsys.readouterr().out)["mean_length"] == length
    assert main(["train", "run.toml", *flags, "--env-kwargs.length=6"]) == 1
    assert "env_kwargs.length was 5" in capsys.readouterr().err


def test_eval_asks_again_for_an_argument_that_json_would_change(capsys):
    kwargs = ["--env-kwargs.max-episode-steps", "1", "--env-kwargs.desc", '("SF","FG")']
    assert main(["train", "FrozenLake-v1", *SMALL, *kwargs, "--run-dir", "out", "--quiet"]) == 0
    assert main(["eval", "out"]) == 1
    assert "--env-kwargs.desc VALUE" in capsys.readouterr().err
    assert main(["eval", "out", "--env", "gymnasium:FrozenLake-v1", *kwargs[2:], "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean_length"] == 1


def test_a_name_may_stand_for_a_jax_env_or_a_vector_env(my_module):
    with open_env("probes:Counter", 2, kwargs={"length": 7}) as env:
        assert env.length == 7
    with pytest.raises(ValueError, match=r"vector env of 2\. Set num_envs to 2"):
        jaxppo.train(tiny(env="my_module:many"))


def test_a_built_in_env_gives_way_to_gymnasiums_for_an_argument_that_it_lacks():
    with open_env("Pendulum-v1", 1, kwargs={"g": 2.0}) as envs:
        assert envs.get("g") == [2.0]
    with open_env("Pendulum-v1", 1, kwargs={"max_steps": 9}) as env:
        assert env == jaxppo.envs.Pendulum(9)


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ("--network gru --network.size 5", {"network": networks.GRU(5)}),
        ("--network MinGRU --dtype bfloat16", {"network": networks.MinGRU(), "dtype": "bfloat16"}),
        ("--network.type=MLP --network.hidden 3", {"network": networks.MLP((3,))}),
        (
            "--network.encoder CNN --network LSTM --network.encoder.hidden 7",
            {"network": networks.LSTM(encoder=networks.CNN((7,)))},
        ),
        (
            '--env-kwargs.a (3,True) --env-kwargs.b {"x":null} --env-kwargs.b.y.z none',
            {"env_kwargs": {"a": (3, True), "b": {"x": None, "y": {"z": "none"}}}},
        ),
        ("--workers auto --agent-groups each", {"workers": "auto", "agent_groups": "each"}),
        (
            '--env-kwargs {"a":1} --env-kwargs.map-name 8x8 --env_kwargs.b -2.5'
            " --env-kwargs.c False",
            {"env_kwargs": {"a": 1, "map_name": "8x8", "b": -2.5, "c": False}},
        ),
    ],
)
def test_flags(flags, fields):
    base = jaxppo.Config(env="MountainCar-v0")
    assert parse(base, flags.split(), "jaxppo") == base.replace(**fields)


def test_a_grid_may_add_an_argument():
    members = expand(tiny(env_kwargs={"a": 0}), {"env_kwargs.g": [1, 2]})
    assert [x.config.env_kwargs for x in members] == [{"a": 0, "g": 1}, {"a": 0, "g": 2}]


def test_the_help_starts_with_the_env_and_offers_no_python(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    text = capsys.readouterr().out
    assert text.index("MountainCar-v0") < text.index("--env TEXT") < text.index("--epochs")
    assert "--network.type" in text
    assert not any(words in text for words in ("optax", "JAX env", "In Python", "{None}"))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("MountainCr-v0", "Did you mean: `MountainCar`"),
        ("MountainCar", "Did you mean 'MountainCar-v0'"),
        ("my_module:mak", "Did you mean 'make'"),
        ("my_module.py:make", "must name a module, not a file"),
        ("my_modul:make", "No module named 'my_modul'"),
        ("my_module:make --env-kwargs.size 1", "unexpected keyword argument 'size'"),
        ("my_module:make --env-kwargs.size [a,b]", "no list, tuple or dict"),
        ("my_module.make", "as module:function"),
        ("my_module:make --env-kwargs.size", "needs a value"),
        ("Recall-v0 --env-kwargs.dely 1", "Did you mean 'delay'"),
        ("CartPole-v1 --network RNN", "network type 'RNN' is not known"),
    ],
)
def test_a_mistake_gives_one_line(command, message, my_module, capsys):
    assert main(["train", *command.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("runs").exists()
