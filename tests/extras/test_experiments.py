"""Every script in experiments/, on a short budget."""

import importlib
import re
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from talking import write_talker
from tiny_models import write_model

import jaxppo
from jaxppo import presets
from jaxppo.lm.hub import model_files

EXPERIMENTS = Path(__file__).parents[2] / "experiments"


def run(name, budget, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *str(budget).split()])
    monkeypatch.syspath_prepend(EXPERIMENTS)
    return runpy.run_path(str(EXPERIMENTS / name), run_name="__main__")


def numbers_after(word, printed):
    return [float(x) for x in re.findall(rf"{word} (-?[\d.]+)", printed)]


def test_the_cartpole_script_learns(monkeypatch, capsys):
    assert run("cartpole.py", 40_960, monkeypatch)["result"].steps == 40_960
    assert numbers_after("return:", capsys.readouterr().out)[0] > 100  # Random actions get 22.


def test_the_custom_loss_lowers_the_effort(monkeypatch, capsys):
    assert run("custom_loss.py", 16_384, monkeypatch)["result"].steps == 16_384
    printed = capsys.readouterr().out
    logged, trained = numbers_after("effort", printed)
    assert trained < logged
    assert len(numbers_after("return:", printed)) == 2


def test_the_halfcheetah_script_trains_on_all_devices(monkeypatch, capsys):
    assert run("halfcheetah.py", 2048, monkeypatch)["result"].steps == 2048
    lowest, highest = UNTRAINED["halfcheetah"]
    assert lowest <= numbers_after("return:", capsys.readouterr().out)[0] <= highest


def test_the_gru_recalls_and_the_mlp_guesses(monkeypatch, capsys, optimised):
    monkeypatch.setattr(presets, "recall", presets.recall.replace(devices=1))
    run("recall.py", 409_600, monkeypatch)
    gru, mlp = numbers_after("return:", capsys.readouterr().out)
    assert gru > 0.7
    assert mlp == pytest.approx(0.25, abs=0.06)


@pytest.mark.four_cpus
def test_the_loop_of_pure_functions_learns_and_its_replicas_stay_equal(monkeypatch):
    names = run("from_pure_functions.py", 100_000, monkeypatch)
    assert names["falls"].sum() < 40  # A random policy falls about 180 times.
    for replicas in jax.device_get(jax.tree.leaves(names["params"])):
        assert len(replicas) == 4
        assert (replicas == replicas[0]).all()


# Loose ranges for the return after one iteration. They catch a wrong env or scale, not learning.
UNTRAINED = {
    "breakout": (0, 5),
    "cartpole_balance": (100, 900),
    "halfcheetah": (-300, 100),
    "hopper": (5, 1100),
    "lunarlander": (-3000, 0),
    "pong": (-21, -18),
    "walker2d": (-50, 1100),
}


@pytest.mark.parametrize("name", UNTRAINED)
def test_a_presets_script_trains_and_reports(name, monkeypatch, capsys, request):
    """The scripts above run on several devices and for several epochs."""
    monkeypatch.setattr(presets, name, getattr(presets, name).replace(devices=1, epochs=1))
    if name == "pong":
        request.getfixturevalue("optimised")
    result = run(f"{name}.py", 1, monkeypatch)["result"]
    assert result.iterations == 1
    assert result.history["update/gradient_steps"][0] > result.history["update/skipped"][0] == 0
    lowest, highest = UNTRAINED[name]
    assert lowest <= numbers_after("return:", capsys.readouterr().out)[0] <= highest


def test_the_dialogue_script_plots_all_four(monkeypatch, optimised):
    names = run("dialogue.py", 4096, monkeypatch)
    last = {line.get_label(): line.get_ydata()[-1] for line in names["axes"].lines}
    assert last["PPO"] < 0.1 < 0.6 < min(last["both"], last["imitation"], last["rule"])
    assert Path("dialogue.png").stat().st_size


@pytest.mark.filterwarnings("ignore:1 of the prompts kept")
@pytest.mark.parametrize("name", ["sentiment.py", "smollm2.py", "grpo.py"])
def test_a_language_script_trains_and_reports(name, tmp_path, monkeypatch, capsys):
    """Tiny models stand in for the hub's. A short context leaves one length of text prompt."""
    positions = 256 if name == "smollm2.py" else 24 if name == "sentiment.py" else 14
    policy = str(write_model(tmp_path / "policy", "gpt2", n_layer=1, n_positions=positions))
    judge = str(write_model(tmp_path / "judge", "distilbert", labels=["NEGATIVE", "POSITIVE"]))
    monkeypatch.setattr(
        model_files,
        "locate",
        lambda source: judge if "sst-2" in str(source) or source == judge else policy,
    )
    assert run(name, 1, monkeypatch)["result"].iterations == 1
    assert "after: return" in capsys.readouterr().out


def test_the_arithmetic_scripts_report_each_stage(tmp_path, monkeypatch, capsys):
    policy, locate = str(write_talker(tmp_path / "policy", positions=1024)), model_files.locate
    monkeypatch.setattr(
        model_files, "locate", lambda x: policy if "SmolLM2" in str(x) else locate(x)
    )
    for name in ("arithmetic", "calculator", "calculator_sft"):
        monkeypatch.setattr(presets, name, getattr(presets, name).replace(devices=1))
    run("arithmetic.py", "0 0.05", monkeypatch)
    run("calculator.py", "0 0.05", monkeypatch)
    printed = capsys.readouterr().out
    assert all(x in printed for x in ("greedy 0.", "fine-tuned: return", "after GRPO: return"))


def test_the_three_stages_follow_each_other(tmp_path, monkeypatch, capsys):
    """A tiny model writes nothing that the rule could rank, so its replies are given."""
    policy = str(write_model(tmp_path / "policy", "gpt2", n_layer=1, n_positions=200))
    locate, replies = model_files.locate, ["Sorry. I can help.", "Noted. Do not ask again."]
    monkeypatch.setattr(
        model_files, "locate", lambda x: policy if "SmolLM2" in str(x) else locate(x)
    )
    monkeypatch.setattr(
        jaxppo.lm.LanguageAgent,
        "generate",
        lambda _, rows, **__: (replies * len(rows))[: len(rows)],
    )
    for name in ("sft", "reward_model", "dpo"):
        monkeypatch.setattr(presets, name, getattr(presets, name).replace(devices=1))
    names = run("three_stages.py", "test 0.0625", monkeypatch)
    assert [x["chosen"] for x in names["pairs"]] == replies[:1] * 32
    assert names["dpo"].history["eval/margin"][-1] > 0
    assert "PPO: 0.50 by the rule, 100% readable" in capsys.readouterr().out


@pytest.fixture
def on_one_device(monkeypatch):
    """Also takes a script's runs in one piece: the methods' own tests resume."""
    monkeypatch.syspath_prepend(EXPERIMENTS)
    common = importlib.import_module("common")
    monkeypatch.setattr(
        common, "train_with_a_break", lambda x: jaxppo.train(x.replace(devices=1, quiet=True))
    )
    return common


def test_the_lagrangian_lowers_the_cost(on_one_device, monkeypatch, capsys, optimised):
    monkeypatch.delitem(on_one_device.PENDULUM, "Gymnasium")
    run("lagrangian.py", "131072 1", monkeypatch)
    plain, safe = numbers_after("cost", capsys.readouterr().out)
    assert safe < 0.3 < 0.4 < plain


@pytest.mark.filterwarnings("ignore:.*every reward has been")
def test_rnd_finds_the_flag_and_ppo_does_not(on_one_device, monkeypatch, capsys, optimised):
    monkeypatch.delitem(on_one_device.MOUNTAIN_CAR, "Gymnasium")
    run("rnd.py", "102400 1", monkeypatch)
    plain, curious = numbers_after("success", capsys.readouterr().out)
    assert plain < 0.2 < 0.8 < curious


def test_two_methods_run_together_and_in_a_sweep(on_one_device, monkeypatch):
    monkeypatch.delitem(on_one_device.MOUNTAIN_CAR, "JAX")
    members = run("two_methods.py", "4096 1", monkeypatch)["members"]
    scales = [x.history["coefficient/methods.rnd.scale"][0] for x in members]
    assert scales == pytest.approx([0.001, 0.003])
    assert {"safe/multiplier", "loss/distillation"} <= members[0].history.keys()


def test_ppgs_phase_comes_every_eighth_iteration(on_one_device, monkeypatch):
    monkeypatch.delitem(on_one_device.CARTPOLE, "JAX")
    history = run("ppg.py", 16_384, monkeypatch)["result"].history
    assert np.nan_to_num(history["ppg/gradient_steps"]).tolist() == [0] * 7 + [6 * 32]


def test_the_symmetry_loss_lowers_the_asymmetry(on_one_device, monkeypatch, capsys):
    monkeypatch.delitem(on_one_device.CARTPOLE, "JAX")
    run("symmetry.py", 8192, monkeypatch)
    logged, trained = numbers_after("asymmetry", capsys.readouterr().out)
    assert trained < logged / 2


@pytest.mark.filterwarnings("ignore:.*every reward has been")
def test_the_curriculum_goes_on_after_its_break(monkeypatch, optimised):
    monkeypatch.syspath_prepend(EXPERIMENTS)
    monkeypatch.delitem(importlib.import_module("common").MOUNTAIN_CAR, "Gymnasium")
    gravity = run("curriculum.py", 81_920, monkeypatch)["result"].history["curriculum/gravity"]
    assert np.abs(np.diff(gravity)).max() < 0.00011  # No jump back to the first level.
    assert gravity[len(gravity) // 2] > gravity[0] + 0.0002


@pytest.mark.filterwarnings("ignore:.*every reward has been")
def test_the_terrain_curriculum_reaches_the_top_level(
    on_one_device, monkeypatch, capsys, optimised
):
    run("terrain.py", "204800 1", monkeypatch)
    printed = capsys.readouterr().out
    assert numbers_after("level", printed)[0] > 9
    assert numbers_after("success", printed)[0] > 0.8


def test_a_population_raises_rates_that_are_too_low(monkeypatch, optimised):
    names = run("population.py", 65_536, monkeypatch)
    assert np.median(names["rates"][-1]) > 5e-5  # Their median starts at 1e-5.
    assert names["scores"][-1].mean() > 2 * names["scores"][0].mean()


@pytest.mark.four_cpus
def test_the_pmap_loop_learns_and_its_replicas_stay_equal(monkeypatch, capsys):
    params = run("pmap_loop.py", 100_000, monkeypatch)["state"].params
    assert numbers_after("return:", capsys.readouterr().out)[0] > 200
    assert all((x == x[0]).all() for x in jax.device_get(jax.tree.leaves(params)))
