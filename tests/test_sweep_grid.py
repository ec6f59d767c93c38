"""Grids, their command line, and summaries: all that needs no training."""

import itertools
import math
from pathlib import Path

import numpy as np
import optax
import pytest
from probes import tiny

import jaxppo
from jaxppo import networks
from jaxppo._tools.sweeps import lockstep
from jaxppo._tools.sweeps.grid import expand
from jaxppo.cli import _sweep, main


def names(grid):
    return [point.name for point in expand(tiny(), grid)]


def test_a_folder_name_depends_on_the_values_and_not_on_their_spelling():
    expected = ["clip=0.3,total_steps=1000,seed=1"]
    assert names({"seed": [1], "total_steps": [1000], "clip": [0.3]}) == expected
    assert names({"clip": np.float32([0.3]), "total_steps": [1e3], "seed": np.r_[1]}) == expected


def test_any_value_gets_a_folder_of_its_own_inside_the_sweep():
    schedules = [optax.constant_schedule(rate) for rate in (0.1, 0.2)]
    found = names({"init_from": ["../a/b", "../a:b", "é" * 300], "learning_rate": schedules})
    assert len(set(found)) == 6
    assert all(Path(name).name == name and name.isascii() and len(name) < 140 for name in found)
    assert names({"optimizer": {"plain": optax.sgd(0.1)}}) == ["optimizer=plain"]
    shown = jaxppo.Imitation(observations=np.zeros((999, 4)), actions=[0] * 999)
    assert [
        point.labels["imitation"] for point in expand(tiny(), {"imitation": [None, shown]})
    ] == [
        "None",
        "Imitation(observations=999 items, actions=999 items)",
    ]


def test_fields_that_are_valid_only_together_change_together():
    grid = {"minibatches": [3], "num_envs": [3], "network": [networks.GRU()], "network.size": [7]}
    assert expand(tiny(), grid)[0].config.network == networks.GRU(7)


def test_only_numbers_share_a_program():
    grid = {"target_kl": [0.1, 0.2, None], "seed": [0, 1], "epochs": [1, 2]}
    points = expand(tiny(), grid)
    programs = [lockstep.program_of(point) for point in points]
    assert sorted(map(programs.count, set(programs))) == [2, 2, 4, 4]


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({}, "give fields and values"),
        ({"sead": [1]}, "Did you mean 'seed'"),
        ({"network.hiden": [[1]]}, "Did you mean 'hidden'"),
        ({"seed.x": [1]}, "has no fields"),
        ({"seed": 8}, r"must be a list, such as \[8\]"),
        ({"env": "CartPole-v1"}, "must be a list"),
        ({"seed": []}, "no values"),
        ({"clip": [1e-1, 0.1]}, "0.1 twice"),
        ({"gamma": [0.9, 2]}, "at gamma=2: gamma is 2"),
        ({"gamma": [math.nan]}, "gamma is nan"),
        ({"run_dir": ["a"]}, "cannot be swept"),
        ({"env": ["CartPole-v1", "CartPole-v9"]}, "not known"),
        ({"seed": itertools.count()}, "too many values"),
        ({"seed": range(5000), "epochs": [1, 2, 3]}, "15,000 members"),
    ],
)
def test_a_bad_grid_is_refused_before_any_file_is_made(grid, message):
    with pytest.raises(ValueError, match=message):
        jaxppo.sweep(tiny(), grid)
    assert not list(Path().iterdir())


@pytest.fixture
def grid_of(monkeypatch):
    def run(*arguments):
        seen = {}

        def sweep(config, grid, chunk_size, folders):
            seen.update({path: list(values) for path, values in grid.items()})

        monkeypatch.setattr(_sweep, "sweep", sweep)
        assert main(["sweep", *arguments]) == 0
        return seen

    return run


def test_the_grid_flag(grid_of):
    grid = "seed=0..2,07 learning-rate=1e-4,.5 network.hidden=[8],[8,8] target_kl=None,1"
    more = "--epochs 2 --grid env=Acrobot-v1,gymnasium:CartPole-v1 shared_trunk=True,false"
    assert grid_of("cartpole", "--grid", *grid.split(), *more.split()) == {
        "seed": [0, 1, 2, 7],
        "learning_rate": [1e-4, 0.5],
        "network.hidden": [[8], [8, 8]],
        "target_kl": [None, 1],
        "env": ["Acrobot-v1", "gymnasium:CartPole-v1"],
        "shared_trunk": [True, False],
    }


def test_a_grid_table_and_a_flag_that_overrides_it(grid_of, capsys):
    Path("f.toml").write_text(
        'preset = "cartpole"\n[grid]\nseed = "0..1"\nclip = [0.1]\nnetwork = [{type = "GRU"}]'
    )
    expected = {"seed": [0, 1], "clip": [0.3], "network": [networks.GRU()]}
    assert grid_of("f.toml", "--grid", "clip=0.3") == expected
    assert main(["train", "f.toml"]) == 1
    assert "has a [grid] table. Run it with jaxppo sweep" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "nothing to sweep"),
        ("--grid seed=1 2", "FIELD=VALUES"),
        ("--grid seed=1 seed=2", "seed twice"),
        ("--grid seed=3..1", "lower end first"),
        ("--grid seed=1,,2", "empty value"),
        ("--grid network.hidden=[1,2", "not closed"),
        ("--grid seed=0..99999999999999", "too many values"),
        ("--grid seed=1 --chunk-size 0", "chunk_size is 0"),
    ],
)
def test_a_mistake_gives_one_line(flags, message, capsys):
    assert main(["sweep", "cartpole", *flags.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def result_of(grid, histories):
    members = [
        jaxppo.Member(
            **{"values": point.values, "config": point.config, "_labels": point.labels},
            **{"steps": 0, "iterations": 0, "finished": True, "history": history},
            **{"_run_dir": Path(), "_absolute_dir": Path()},
        )
        for point, history in zip(expand(tiny(), grid), histories, strict=True)
    ]
    return jaxppo.SweepResult(Path(), tuple(members))


def test_the_interval_is_students():
    scores = [1, 2, 6, 5, math.nan, math.nan]
    histories = [
        {"eval/return": np.array([9, score * 1.0, math.nan]) + 0 * score} for score in scores
    ]
    result = result_of({"seed": range(3), "clip": [0.1, 0.2]}, histories)
    three, one = result.summary()
    # The standard error is sqrt(7 / 3), and t(0.975, 2) is 4.3027 in the tables.
    assert (three.mean, three.low, three.high) == pytest.approx((3, -3.5724, 9.5724), abs=1e-3)
    assert (three.values, three.seeds, three.scores) == ({"clip": 0.1}, 3, (1, 2, 6))
    assert result.summary(confidence=0.9)[0].high == pytest.approx(3 + 2.920 * 1.5275, abs=1e-3)
    assert (one.mean, one.seeds, math.isnan(one.low)) == (5, 1, True)
    assert [line.split() for line in str(result).splitlines()[1:]] == [
        ["0.1", "3", "3.000", "-3.572", "to", "9.572", "3.000", "1.000", "to", "6.000"],
        ["0.2", "1", "5.000", "-", "5.000", "-"],
    ]
    with pytest.raises(ValueError, match="Did you mean 'eval/return'"):
        result.summary("eval/retrun")
    with pytest.raises(ValueError, match=r"Choose from: 0.1, 0.2"):
        result.select(clip=0.3)


def test_a_training_score_is_the_mean_over_the_episodes_of_the_last_tenth():
    history = {
        "episode/return": np.array([0.0] * 18 + [10, math.nan, 50]),
        "episode/count": np.array([1.0] * 18 + [3, 0, 1]),
    }
    assert result_of({"seed": [0]}, [history]).summary()[0].mean == 20
