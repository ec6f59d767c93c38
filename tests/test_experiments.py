import runpy
import sys
from pathlib import Path

import jax
import pytest

EXPERIMENTS = Path(__file__).parents[1] / "experiments"


def run(name, budget, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, str(budget)])
    return runpy.run_path(str(EXPERIMENTS / name), run_name="__main__")


@pytest.mark.parametrize("name", ["cartpole.py", "custom_loss.py", "halfcheetah.py"])
def test_a_script_trains_and_reports(name, monkeypatch, capsys):
    assert run(name, 2048, monkeypatch)["result"].steps == 2048
    assert "return:" in capsys.readouterr().out


@pytest.mark.four_cpus
def test_the_pmap_loop_learns_and_its_replicas_stay_equal(monkeypatch):
    names = run("pmap_loop.py", 100_000, monkeypatch)
    assert names["falls"].sum() < 40  # A random policy falls about 180 times.
    for replicas in jax.device_get(jax.tree.leaves(names["params"])):
        assert len(replicas) == 4
        assert (replicas == replicas[0]).all()
