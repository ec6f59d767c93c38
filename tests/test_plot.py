import json
import math
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib import figure, image
from probes import tiny

import jaxppo
from jaxppo import networks
from jaxppo._config.description import describe
from jaxppo._store.folder import RunFolder
from jaxppo._tools.plots.curves import find_groups, resample
from jaxppo._tools.plots.figures import PlotOptions, draw_page
from jaxppo.cli import main


def write_run(path, returns, extra=None, **fields):
    folder = RunFolder(path)
    folder.path.mkdir(parents=True)
    folder.write(describe(tiny(**{"run_dir": path} | fields)), {"kind": "control"})
    rows = [
        {"steps": 10 * i, "iteration": i, "time/seconds": i / 2, "policy/kl": 0.1, "text": "a"}
        | ({} if value is None else {"episode/return": value, "episode/count": 1})
        | (extra or {})
        for i, value in enumerate(returns, 1)
    ]
    folder.metrics.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def legend_of(monkeypatch):
    """Calls `plot`, and returns its legend. Nothing is rendered, which would take a second."""
    pages = []
    monkeypatch.setattr(figure.Figure, "savefig", lambda page, *_, **__: pages.append(page))

    def legend(*folders, **options):
        for path in jaxppo.plot(*folders, **options):
            path.unlink()
        return [text.get_text() for text in pages[-1].legends[0].get_texts()]

    return legend


def test_seeds_make_one_line_with_students_band():
    for seed, last in enumerate([1, 2, 6]):
        write_run(f"runs/{seed}", [0, last], seed=seed, quiet=bool(seed))
    write_run("runs/other", [7, 8], network=networks.MLP((3,)))
    groups = find_groups(["runs", "runs/0"])
    page = draw_page(groups, {"episode/return": "Return"}, PlotOptions())
    legend = [text.get_text() for text in page.legends[0].get_texts()]
    assert legend == ["0, 1, 2  (3 seeds)", "other"]
    (axes,) = page.axes
    assert [line.get_xydata().tolist() for line in axes.lines] == [
        [[10, 0], [20, 3]],
        [[10, 7], [20, 8]],
    ]
    band = axes.collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == pytest.approx((-3.5724, 9.5724), abs=1e-3)


def test_the_interquartile_mean_ignores_one_odd_seed():
    for seed, last in enumerate([1, 2, 4, 1000]):
        write_run(f"runs/{seed}", [0, last], seed=seed)
    page = draw_page(find_groups(["runs"]), {"episode/return": ""}, PlotOptions(statistic="iqm"))
    assert page.axes[0].lines[0].get_ydata().tolist() == [0, 3]
    assert "bootstrap" in page.legends[0].get_title().get_text()


def test_a_run_without_a_run_dir_shows_the_settings_that_tell_it_apart(legend_of):
    fields = {"env": "Acrobot-v1", "epochs": 1, "gamma": 0.5, "clip": 0.5, "value_coef": 2}
    write_run("a", [1])
    write_run("b", [1], run_dir=None, **fields)
    assert legend_of("a", "b") == ["a", "b: epochs=1, gamma=0.5, env=Acrobot-v1"]


def test_a_field_that_is_stored_only_if_set_tells_runs_apart(legend_of):
    write_run("a", [1], seed=0)
    write_run("b", [1], seed=1, network=networks.MLP((8,), layer_norm=True), run_dir=None)
    assert legend_of("a", "b") == ["a", "b: network.layer_norm=True"]


def test_runs_with_one_seed_are_not_taken_for_independent_samples(legend_of):
    write_run("a", [1])
    write_run("b", [2])
    assert legend_of("a", "b") == ["a", "b"]


def test_folders_are_named_by_what_tells_them_apart(legend_of):
    for path in ("runs/old/train", "runs/new/train"):
        write_run(path, [1])
    assert legend_of("runs/old/train", Path("runs/new/train").absolute()) == [
        "old/train",
        "new/train",
    ]
    assert legend_of("runs/old/train/") == ["train"]


def test_equal_seeds_in_two_folders_make_two_lines(legend_of):
    for seed in range(4):
        for path in (f"ppo/{seed}", f"mine/{seed}", f"flat/a{seed}"):
            write_run(path, [1], seed=seed)
    write_run("flat/b", [1], gamma=0.5)
    assert legend_of("ppo", "mine") == ["ppo  (4 seeds)", "mine  (4 seeds)"]
    assert legend_of("flat") == ["a0, ..., a3  (4 seeds)", "b"]


def test_labels_decide_what_is_averaged(legend_of):
    for seed, name in enumerate("abc"):
        write_run(name, [1], seed=seed)
    assert legend_of("a", "b", "c") == [f"{Path.cwd().name}  (3 seeds)"]
    assert legend_of("a", "b", "c", labels=["x", "y", "x"]) == ["x  (2 seeds)", "y"]
    assert legend_of("a", "b", labels=["b", ""]) == ["b", "b'"]
    with pytest.raises(ValueError, match="labels is 'xy', but must be a list"):
        legend_of("a", "b", labels="xy")


def test_the_command_shows_labels_as_they_were_typed():
    labels = ["_base", r"$\frac{ and $5"]
    write_run("a", [1])
    write_run("b", [1])
    assert main(["plot", "a", "b", "--labels", *labels, "--format", "svg"]) == 0
    assert set(labels) <= set(re.findall("<!-- (.*) -->", Path("curves.svg").read_text()))


def test_a_sweeps_labels_tell_apart_what_the_stored_configs_cannot(legend_of):
    members = {f"{name}{seed}": {"optimizer": name, "seed": seed} for name in "ab" for seed in "01"}
    for sweep in ("one", "two"):
        for name, labels in list(members.items())[:3]:  # The last has not started.
            write_run(f"{sweep}/{name}", [1], seed=int(labels["seed"]))
        Path(sweep, "sweep.json").write_text(json.dumps({"format_version": 1, "members": members}))
    names = ["optimizer=a  (2 seeds)", "optimizer=b"]
    assert legend_of("one") == names
    assert legend_of("one", labels=["x"]) == [f"x: {name}" for name in names]
    assert legend_of("one", "two") == [f"{x}: {name}" for name in names for x in ("one", "two")]


def test_resampling_weighs_episodes_bridges_gaps_and_invents_no_end():
    def history(returns, counts):
        steps = np.arange(1, len(returns) + 1)
        return {"steps": steps, "episode/return": np.array(returns), "episode/count": counts}

    gappy, short = history([0, math.nan, 4, 6], [1, 0, 1, 3]), history([1.0, 1.0], [1, 1])
    places, runs = resample([gappy, short], "episode/return", "steps", 100)
    np.testing.assert_array_equal(places, [1, 2, 3, 4])
    np.testing.assert_array_equal(runs, [[0, 2, 4, 6], [1, 1, math.nan, math.nan]])
    assert resample([gappy], "episode/return", "steps", 1)[1].item() == (0 + 4 + 18) / 5


def test_the_command_draws_odd_runs_without_pyplot(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    write_run("no episodes", [None, None], {"policy/log_std": -1.0}, env="_$\\frac{$\x1b")
    write_run("unfinished", [1, 2])
    with Path("unfinished/metrics.jsonl").open("a") as log:
        log.write('{"steps": 3')
    assert main(["plot", "no episodes", "unfinished", "--x", "seconds", "--output", "out"]) == 0
    assert capsys.readouterr().out.split() == ["out/curves.png", "out/health.png"]
    blue, orange = (0x1F, 0x77, 0xB4), (0xFF, 0x7F, 0x0E)
    for name in ("curves", "health"):
        pixels = (image.imread(f"out/{name}.png")[..., :3] * 255).round()
        assert all((pixels == colour).all(-1).any() for colour in (blue, orange))


def test_the_health_page_has_its_five_signs():
    write_run("run", [1], {"policy/log_std": -1.0})
    curves, health = jaxppo.plot("run", format="svg", metrics=["policy/kl"])
    assert "policy/kl" in curves.read_text()
    for title in ("KL", "Entropy", "Log-std", "Clip fraction", "Explained variance"):
        assert f"<!-- {title}" in health.read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent", "does not exist"),
        ("empty", "holds no run"),
        ("run --metrics policy/lk", "Did you mean 'policy/kl'"),
        ("run --output a.png", "must be a folder"),
        ("run --labels a b", "labels is ['a', 'b'], but must have one label for each folder, so 1"),
        ("run --points 0", "points is 0"),
        ("damaged", "line 2"),
        ("sweep", "sweep.json is damaged"),
    ],
)
def test_a_mistake_gives_one_line(arguments, message, capsys):
    write_run("run", [1])
    write_run("damaged", [1, "text"])
    Path("empty").mkdir()
    Path("sweep").mkdir()
    Path("sweep/sweep.json").write_text("[]")
    assert main(["plot", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("module", "extra", "call"),
    [
        ("matplotlib", "plots", lambda: jaxppo.plot("run")),
        ("imageio_ffmpeg", "video", lambda: jaxppo.record_video(None, "CartPole-v1", "a.mp4")),
        ("wandb", "wandb", lambda: jaxppo.train(tiny(wandb_project="p"))),
    ],
)
def test_a_missing_extra_gives_the_install_command(module, extra, call, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf'pip install ".\[{extra}\]"'):
        call()
    assert not list(Path().iterdir())
