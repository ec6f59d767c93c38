"""Sweeps, plots, videos and exports replace their own files, and no others."""

import json
import os
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from folders import contents, put
from matplotlib.figure import Figure
from probes import Counter, tiny
from tiny_models import load, write_model

import jaxppo
from jaxppo._tools.plots.video_writer import VideoWriter
from jaxppo._tools.sweeps.folder import SweepFolder
from jaxppo.lm.data import Tokenizer
from jaxppo.lm.models.export import save_pretrained


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    config = tiny(env=Counter(), total_steps=64, run_dir=tmp_path_factory.mktemp("sweep"))
    return jaxppo.sweep(config, {"seed": [0, 1]})


@pytest.fixture
def config(swept):
    return tiny(env=Counter(), total_steps=64, run_dir=shutil.copytree(swept.run_dir, "sweep"))


def test_train_refuses_a_sweeps_folder(config):
    before = contents("sweep")
    with pytest.raises(FileExistsError, match="holds a sweep"):
        jaxppo.train(config)
    with pytest.raises(FileNotFoundError, match="is a sweep, so name the folder of one"):
        jaxppo.load("sweep")
    assert contents("sweep") == before


def test_a_sweep_that_a_run_has_moved_into_still_resumes(config):
    shutil.copytree("sweep/seed=0", "sweep", dirs_exist_ok=True)
    assert [member.steps for member in jaxppo.sweep(config, {"seed": [0, 1]})] == [64, 64]
    assert jaxppo.train(config).steps == 64


def test_a_narrower_grid_keeps_the_members_and_unequal_ones_are_named(config):
    jaxppo.sweep(config.replace(total_steps=128), {"seed": [1]})
    assert [path.name for path in SweepFolder("sweep").members()] == ["seed=0", "seed=1"]
    with pytest.warns(jaxppo.TrainingWarning, match="from 64 to 128 steps"):
        result = jaxppo.sweep(config, {"seed": [0, 1]})
    with pytest.warns(jaxppo.TrainingWarning, match="from 64 to 128 steps"):
        result.summary()
    assert "from 64 to 128 steps" in str(result)
    (row,) = json.loads(Path("sweep/summary.json").read_text())["rows"]
    assert row["steps"] == {"seed=0": 64, "seed=1": 128}


def test_a_finished_member_is_checked_too(config):
    Path("sweep/seed=1/metrics.jsonl").write_text("")
    with pytest.warns(jaxppo.TrainingWarning, match="seed=1: .* lacks 1 of the 1"):
        member = jaxppo.sweep(config, {"seed": [0, 1]})[1]
    assert (member.finished, member.steps) == (True, 64)
    shutil.rmtree("sweep/seed=1/checkpoints/latest")
    with pytest.warns(jaxppo.TrainingWarning, match="seed=1 cannot resume.* are gone"):
        assert all(member.finished for member in jaxppo.sweep(config, {"seed": [2, 1]}))


def test_a_sweep_keeps_a_users_files(config):
    for name in ("summary.json", "summary.tmp", "sweep.tmp"):
        put(f"sweep/{name}")
    with pytest.warns(UserWarning, match="kept as summary.kept-1.json"):
        jaxppo.sweep(config, {"seed": [0, 1]})
    assert list(contents("sweep").values()).count(b"mine") == 3


@pytest.mark.parametrize("kind", ["png", "svg", "pdf"])
def test_a_plot_replaces_only_a_plot(swept, kind):
    put(f"curves.{kind}")
    Figure().savefig(f"health.{kind}", dpi=120)  # A user's own, also from Matplotlib.
    unmarked = Path(f"health.{kind}").read_bytes()
    for _ in range(2):
        with pytest.warns(UserWarning, match=f"curves-1.{kind}|health-1.{kind}"):
            paths = jaxppo.plot(swept.run_dir, output=".", format=kind)
    assert paths == (Path(f"curves-1.{kind}"), Path(f"health-1.{kind}"))
    assert len(os.listdir()) == 4
    assert Path(f"curves.{kind}").read_text() == "mine"
    assert Path(f"health.{kind}").read_bytes() == unmarked


@pytest.mark.parametrize("kind", ["mp4", "gif"])
def test_a_video_replaces_only_a_video(kind):
    put(f"-50% [a].{kind}")
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            with (film := VideoWriter(f"-50% [a].{kind}")).recording(10):
                film.add(np.zeros((4, 4, 3)))
    assert sum("is kept as" in str(warning.message) for warning in caught) == 1
    assert len(os.listdir()) == 2
    assert Path(f"-50% [a].kept-1.{kind}").read_text() == "mine"


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    source = write_model(tmp_path_factory.mktemp("model"), "llama", num_hidden_layers=1)
    model = load(source)
    return lambda folder, **options: save_pretrained(folder, Tokenizer(source), *model, **options)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_an_export_refuses_to_replace_a_users_file(export, name):
    put(f"out/{name}")
    with pytest.raises(FileExistsError, match=f"holds {name}, which jaxppo did not write"):
        export("out")
    assert os.listdir("out") == [name]
    assert Path("out", name).read_text() == "mine"


def test_an_export_replaces_an_export_but_keeps_what_was_edited(export):
    put("out/README.md")
    names = set(os.listdir(export("out")))
    assert set(os.listdir(export("out", dtype="bfloat16"))) == names
    put("out/generation_config.json")
    with pytest.warns(UserWarning, match="kept as generation_config.kept-1.json"):
        export("out")
    assert list(contents("out").values()).count(b"mine") == 2
    assert json.loads(Path("out/config.json").read_text())["dtype"] == "float32"


def test_an_export_replaces_one_that_has_no_list_of_its_files(export):
    weights = export("out") / "model.safetensors"
    metadata = {"format": "pt", "exported_by": "jaxppo"}
    safetensors.numpy.save_file(safetensors.numpy.load_file(weights), weights, metadata)
    export("out", dtype="bfloat16")
    configs = (Path("out", name).read_text() for name in ("config.json", "config.kept-1.json"))
    assert [json.loads(text)["dtype"] for text in configs] == ["bfloat16", "float32"]


def test_an_export_that_fails_leaves_the_earlier_one(export, monkeypatch):
    before = contents(export("out"))

    def full(_, path, **__):
        path.write_text("half")
        raise OSError("No space left on device")

    monkeypatch.setattr(safetensors.numpy, "save_file", full)
    with pytest.raises(OSError, match="No space"):
        export("out", dtype="bfloat16")
    assert contents("out") == before
