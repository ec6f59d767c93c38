"""Every script in experiments/, on a short budget."""

import runpy
import sys
from pathlib import Path

import jax
import pytest
from tiny_models import write_model

from jaxppo import presets
from jaxppo.lm import _hub

EXPERIMENTS = Path(__file__).parents[2] / "experiments"


def run(name, budget, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *str(budget).split()])
    monkeypatch.syspath_prepend(EXPERIMENTS)
    return runpy.run_path(str(EXPERIMENTS / name), run_name="__main__")


@pytest.mark.parametrize("name", ["cartpole.py", "custom_loss.py", "halfcheetah.py"])
def test_a_script_trains_and_reports(name, monkeypatch, capsys):
    assert run(name, 2048, monkeypatch)["result"].steps == 2048
    assert "return:" in capsys.readouterr().out


@pytest.mark.four_cpus
def test_the_loop_of_pure_functions_learns_and_its_replicas_stay_equal(monkeypatch):
    names = run("from_pure_functions.py", 100_000, monkeypatch)
    assert names["falls"].sum() < 40  # A random policy falls about 180 times.
    for replicas in jax.device_get(jax.tree.leaves(names["params"])):
        assert len(replicas) == 4
        assert (replicas == replicas[0]).all()


@pytest.mark.parametrize(
    "name", ["breakout", "cartpole_balance", "hopper", "lunarlander", "pong", "recall", "walker2d"]
)
def test_a_presets_script_trains_and_reports(name, monkeypatch, capsys, request):
    """The scripts above run on several devices and for several epochs."""
    monkeypatch.setattr(presets, name, getattr(presets, name).replace(devices=1, epochs=1))
    if name == "pong":
        request.getfixturevalue("optimised")
    assert run(f"{name}.py", 1, monkeypatch)["result"].iterations == 1
    assert "return:" in capsys.readouterr().out


def test_the_dialogue_script_plots_all_four(monkeypatch, optimised):
    names = run("dialogue.py", 4096, monkeypatch)
    last = {line.get_label(): line.get_ydata()[-1] for line in names["axes"].lines}
    assert last["PPO"] < 0.1 < 0.6 < min(last["both"], last["imitation"], last["rule"])
    assert Path("dialogue.png").stat().st_size


@pytest.mark.filterwarnings("ignore:1 of the prompts kept")
@pytest.mark.parametrize("name", ["sentiment.py", "smollm2.py", "grpo.py"])
def test_a_language_script_trains_and_reports(name, tmp_path, monkeypatch, capsys):
    """Tiny models stand in for the hub's. Their short context leaves one length of prompt."""
    positions = 40 if name == "smollm2.py" else 24 if name == "sentiment.py" else 14
    policy = str(write_model(tmp_path / "policy", "gpt2", n_layer=1, n_positions=positions))
    judge = str(write_model(tmp_path / "judge", "distilbert", labels=["NEGATIVE", "POSITIVE"]))
    monkeypatch.setattr(
        _hub,
        "locate",
        lambda source: judge if "sst-2" in str(source) or source == judge else policy,
    )
    assert run(name, 1, monkeypatch)["result"].iterations == 1
    assert "after: return" in capsys.readouterr().out
