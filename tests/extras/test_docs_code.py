"""Runs the docs' Python, commands and TOML in order, on short budgets and tiny language models."""

import dataclasses
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from stage_runs import CHATS, PAIRS
from tiny_models import write_model

import jaxppo
from jaxppo import lm
from jaxppo.cli import _sweep, main
from jaxppo.lm.hub import model_files
from tests.dialogue.baselines import write_town

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```(python|sh|toml)\n(.*?)^```", re.M | re.S)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"
TRAIN = jaxppo.train
ONE_PROCESS = dict.fromkeys(["coordinator", "num_processes", "process_id"]) | {"devices": 1}


def shortened(config):
    if isinstance(config, jaxppo.Task):
        return dataclasses.replace(config, iterations=1)
    config = config.replace(**ONE_PROCESS, model_shards=1)
    if hasattr(config, "data"):
        return config.replace(passes=0.01, batch_size=2)
    config = config.replace(epochs=1)
    if config.run_dir:
        config = config.replace(run_dir=config.run_dir.lstrip("/"))
    if isinstance(config, lm.RLHFConfig):
        return config.replace(iterations=1)
    if config.imitation:
        config = config.replace(imitation=config.imitation.replace(steps=256, epochs=1))
    return config.replace(total_steps=min(config.total_steps, 2048))


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    sweep, dry_run, locate = jaxppo.sweep, jaxppo.dry_run, model_files.locate
    monkeypatch.setattr(jaxppo, "train", lambda config: TRAIN(shortened(config)))
    monkeypatch.setattr(jaxppo, "dry_run", lambda config: dry_run(shortened(config)))
    for module in (jaxppo, _sweep):
        monkeypatch.setattr(module, "sweep", lambda c, *a, **k: sweep(shortened(c), *a, **k))
    policy = write_model("policy", "llama", num_hidden_layers=1)
    judge = write_model("judge", "distilbert", labels=["NEGATIVE", "POSITIVE"], n_layers=1)
    presets = jaxppo.presets
    hub = {presets.sentiment.model: policy, presets.smollm2.model: policy}
    hub[presets.sentiment.reward.model] = judge
    monkeypatch.setattr(model_files, "locate", lambda source: locate(hub.get(source, source)))

    Path("multiwoz").mkdir()
    write_town(Path("multiwoz/db"))
    Path("requests.jsonl").write_text('{"prompt": "tell me more"}\n')
    for name, rows in {"chats": CHATS, "pairs": PAIRS, "held-out": PAIRS}.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("my.toml").write_text('preset = "cartpole"')
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(Path("wandb-home").absolute()))


def commands(language, code):
    if language == "toml":
        Path("block.toml").write_text(code)
        return [f"jaxppo {'sweep' if '[grid]' in code else 'train'} block.toml"]
    return re.findall(r"^(?:\w+=\S+ )*jaxppo .*", code, re.M)


def run_page(page, monkeypatch, capsys):
    """Returns the names that its Python defines."""
    names = {"__name__": "page"}
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        if named := re.match(r"# (\w+\.py)\n", code):
            Path(named[1]).write_text(code)
            monkeypatch.syspath_prepend(Path.cwd())
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
            continue
        for command in commands(language, code):
            words = shlex.split(command, comments=True)
            while "=" in words[0]:
                monkeypatch.setenv(*words.pop(0).split("="))
            try:
                status = main(words[1:])
            except SystemExit as stop:  # After --help.
                status = stop.code
            assert status == 0, f"{command}: {capsys.readouterr().err}"
    return names


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if p != TUTORIAL and BLOCK.search(p.read_text("utf-8"))],
    ids=lambda page: page.name,
)
def test_a_pages_code_runs_and_every_update_is_sound(page, monkeypatch, capsys):
    run_page(page, monkeypatch, capsys)
    for log in Path().rglob("metrics.jsonl"):
        rows = [json.loads(line) for line in log.read_text().splitlines()]
        assert not any(row.get("update/skipped") for row in rows), log
        losses = [value for row in rows for name, value in row.items() if name.startswith("loss/")]
        assert np.isfinite(np.array(losses, float)).all(), log


def test_the_tutorial_gives_what_it_says(monkeypatch, capsys, optimised):
    """Its first run has the whole budget. A boat that never moves gets about -35."""
    monkeypatch.setattr(jaxppo, "train", lambda config: TRAIN(config.replace(devices=1)))
    names = run_page(TUTORIAL, monkeypatch, capsys)
    printed = capsys.readouterr().out
    assert "61,440 steps, 30 iterations, 300 epochs, 4,800 gradient steps" in printed
    assert float(re.search(r"canal:Dock: return (\S+)", printed)[1]) > -5
    thrust = names["agent"].act([3.0, 0.0])
    (exported,) = names["policy"].run(["action"], {"observation": np.float32([[3.0, 0.0]])})
    assert thrust[0] < 0
    np.testing.assert_allclose(exported[0], thrust, atol=1e-5)
    assert Path("runs/dock/curves.png").stat().st_size
