"""A result's last score, also where no episode ends in the last iteration."""

import numpy as np
import pytest
from probes import Counter, tiny

import jaxppo

# Of four rollouts of 16 steps, only the third sees episodes end, each with a return of 80.
ENV = Counter(length=40, reward=2.0)


def test_it_is_that_of_the_latest_episodes_also_of_a_finished_run(capsys):
    config = tiny(env=ENV, run_dir="run", quiet=False)
    result = jaxppo.train(config)
    assert np.isnan(result.history["episode/return"][-1])
    assert "256 steps  return 80 " in capsys.readouterr().out
    assert result.final_return == jaxppo.train(config).final_return == 80


def test_a_member_has_its_own_also_when_the_sweep_is_finished():
    grid = {"env": {"once": Counter(40), "twice": ENV}, "seed": [0, 1]}
    for _ in range(2):
        result = jaxppo.sweep(tiny(env=ENV, run_dir="sweep"), grid)
        assert [member.final_return for member in result] == [40, 40, 80, 80]


@pytest.mark.filterwarnings("ignore::jaxppo.TrainingWarning")
def test_there_is_none_before_an_episode_has_ended():
    assert jaxppo.train(tiny(env=ENV, total_steps=64)).final_return is None
