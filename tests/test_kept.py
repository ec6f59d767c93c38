import os

import pytest
from probes import assert_trees_close, tiny

import jaxppo


def test_every_nth_iterations_weights_stay_over_a_resume():
    seen = {}
    config = tiny(run_dir="run", keep_every=2, total_steps=3 * 64)
    jaxppo.train(config.replace(callbacks=[lambda x: seen.update({x.iteration: x.agent.params})]))
    jaxppo.train(config.replace(total_steps=9 * 64))
    assert sorted(os.listdir("run/checkpoints/kept")) == ["2", "4", "6", "8"]
    assert_trees_close(jaxppo.load("run", 2).params, seen[2])
    assert jaxppo.load("run", 6).variables.stats.samples == 6 * 64
    assert_trees_close(jaxppo.load("run", 9).params, jaxppo.load("run").params)
    with pytest.raises(FileNotFoundError, match=r"no checkpoint of iteration 5, only of \[2, "):
        jaxppo.load("run", 5)


def test_the_members_of_a_sweep_keep_theirs():
    for member in jaxppo.sweep(tiny(keep_every=3, run_dir="sweep"), {"seed": [0, 1]}):
        assert jaxppo.load(member.run_dir, 3).variables.stats.samples == 3 * 64
