import json
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxppo
from jaxppo import dialogue
from jaxppo.cli import main
from jaxppo.dialogue._measures import bootstrap, wilson
from tests.dialogue.baselines import SaysEverything, Silent

ROOT = Path(__file__).parents[2]
HOSTILE = "\x1b[2J[bold]\n" + "x" * 5000
CONFIG = """
preset = "dialogue"
total_steps = 8192
critic_warmup = 1
devices = 1
quiet = true
imitation.steps = 8000

[env]
database = "db"

[[env.domains]]
name = "gym"
constraints = ["area", "sauna", "closes"]
requests = ["fee", "phone"]
earliest = ["closes"]
booking = {people = [1, 2, 3], day = ["today", "tomorrow"]}
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Holds a database of a user's own domain, and a short run on it that names it relatively."""
    folder = tmp_path_factory.mktemp("home")
    gyms = [
        {"name": f"{i}{HOSTILE}", "area": f"zone {i % 7}", "sauna": i % 3 == 0, "fee": i}
        | {"closes": f"{16 + i % 5}:30", "phone": (i % 4 and str(i)) or "?"}
        for i in range(30)
    ]
    (folder / "db").mkdir()
    (folder / "db" / "gym_db.json").write_text(json.dumps(gyms))
    (folder / "gym.toml").write_text(CONFIG)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert main(["train", "gym.toml", "--run-dir", "run", "--env.error-rate", "0.05"]) == 0
    return folder


@pytest.fixture(scope="module")
def report(home):
    return dialogue.analyze(jaxppo.load(home / "run"))


def analyze(capsys, *arguments):
    status = main(["analyze", *map(str, arguments)])
    printed = capsys.readouterr()
    return printed.out if status == 0 else printed.err


def test_an_agent_is_analyzed_where_it_trained(home, report):
    assert report.simulator.database == str(home.resolve() / "db")
    assert report.simulator.error_rate == 0.05
    assert list(report.domains) == ["gym"]
    assert report.success_rate > 0.8
    assert sum(report.failures.values()) == round(1000 * (1 - report.success_rate))
    logged = json.loads((home / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    assert 0.5 < logged["episode/success_rate"] <= logged["episode/completion"]
    # Imitation alone reaches that rate, so this is what shows that PPO learns too.
    first = json.loads((home / "run" / "metrics.jsonl").read_text().splitlines()[0])
    assert logged["loss/value"] < 0.6 * first["loss/value"]


def test_the_command_gives_the_same_from_another_folder(home, report, capsys):
    assert json.loads(analyze(capsys, home / "run", "--json")) == report.to_dict()
    assert analyze(capsys, home / "run") == f"{report}\n"
    assert main(["eval", str(home / "run"), "--episodes", "4", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["env"] == "Simulator"


def test_the_command_compares_checkpoints(home, report, capsys):
    flags = home / "run", "--checkpoint", "imitation", "latest", "--rule"
    rule, _, latest = json.loads(analyze(capsys, *flags, "--json")).values()
    gain, low, high = latest["gain_over_first"]
    assert latest["success_rate"] == report.success_rate
    assert low <= gain == pytest.approx(latest["success_rate"] - rule["success_rate"])
    assert gain <= high
    assert re.search(r"rule policy +\S+:imitation +\S+:latest", analyze(capsys, *flags))


def test_the_rule_that_asks_again_is_the_stronger_baseline(home, capsys):
    flags = home / "run", "--rule", "--rule-asks-again", "--error-rate", "0.15", "--json"
    careful, credulous, _ = json.loads(analyze(capsys, *flags)).values()
    assert careful["success_rate"] > credulous["success_rate"]
    assert credulous["gain_over_first"][2] < 0


def test_a_moved_or_changed_database_is_noticed(home, report, capsys, tmp_path):
    shutil.move(home / "db", "moved")
    try:
        assert "--database" in analyze(capsys, home / "run")
        printed = analyze(capsys, home / "run", "--database", "moved", "--json")
        assert json.loads(printed)["success_rate"] == report.success_rate
        shutil.copytree("moved", "edited")
        path = Path("edited", "gym_db.json")
        path.write_text(path.read_text().replace("zone 1", "zone 9"))
        stored = jaxppo.load(home / "run")._env
        with pytest.warns(UserWarning, match="differ from those that the run trained on"):
            dialogue.from_stored(stored, database="edited")
        with pytest.raises(ValueError, match=r"differ from those.*--database"):
            dialogue.from_stored(stored | {"database": "edited"})
    finally:
        shutil.move(tmp_path / "moved", home / "db")


def test_a_function_of_one_observation_can_be_analyzed(report):
    simulator = report.simulator

    def eager(observation):
        state = simulator.decode(observation)
        if "offer_fits" not in state["status"]:
            return simulator.encode([("gym", "offer"), ("gym", "nooffer")])
        return simulator.encode([("gym", "inform", slot) for slot in state["requested"]])

    scored = dialogue.analyze(eager, simulator)
    assert scored.book_rate == 0
    assert 0.2 < scored.success_rate < 0.6


def test_text_is_bounded_and_printable_whatever_the_policy_and_the_data(report):
    flooding = dialogue.analyze(SaysEverything(), report.simulator).text(samples=50)
    for text in (flooding, report.text(samples=50)):
        assert "\\x1b[2J[bold] xxx" in text
        assert all(line.isprintable() and len(line) < 500 for line in text.splitlines())
    assert "more not taken in" in flooding


def test_what_cannot_be_measured_is_nan_and_null(report):
    silent = dialogue.analyze(Silent(), report.simulator)
    assert math.isnan(silent.inform_precision)
    assert json.loads(json.dumps(silent.to_dict(), allow_nan=False))["inform_precision"] is None
    assert re.search(r"inform_precision +-\n", str(silent))


def test_intervals_match_worked_numbers():
    assert wilson(81 / 263, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe 1998
    assert wilson(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
    radius = 1.96 * math.sqrt(0.25 / 1000)
    interval = bootstrap(np.arange(1000) % 2, np.ones(1000))
    assert interval == pytest.approx((0.5 - radius, 0.5 + radius), abs=0.003)


def test_misuse_is_explained(home, report):
    agent = jaxppo.load(home / "run")
    for policy, simulator, message in [
        ("runs/a", None, "jaxppo.load"),
        (dialogue.RulePolicy, None, r"RulePolicy\(\)"),
        (agent, dialogue.Simulator(), "other acts"),
        (lambda _: [("gym", "offer")], report.simulator, "Simulator.encode"),
        (lambda x: x["action_mask"] / 2, report.simulator, "other numbers"),
    ]:
        with pytest.raises(ValueError, match=message):
            dialogue.analyze(policy, simulator)
    other = jaxppo.load(home / "run")
    other._env = report.simulator.replace(error_rate=0.3)
    with pytest.raises(ValueError, match="a and b did not train with the same error_rate"):
        dialogue.compare({"a": agent, "b": other})
    other._env = "CartPole-v1"
    with pytest.raises(ValueError, match="not trained in a dialogue"):
        dialogue.analyze(other)
