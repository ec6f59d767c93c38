"""What is checked in a folder before a run goes on in it, and what a resume keeps."""

import errno
import json
import os
import shutil
import tempfile
import warnings
from pathlib import Path

import gymnasium
import jax
import numpy as np
import pytest
from folders import contents, put
from probes import Counter, assert_trees_close, tiny

import jaxppo
from jaxppo._store.folder import RunFolder
from jaxppo._tools.plots.curves import find_groups

LOG = Path("run/metrics.jsonl")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return jaxppo.train(tiny(env=Counter(), run_dir=tmp_path_factory.mktemp("finished")))


@pytest.fixture
def config(finished):
    """Of a finished run of four iterations, in which every episode returns 3."""
    return tiny(env=Counter(), run_dir=shutil.copytree(finished.run_dir, "run"))


def refused(config, error, message):
    before = contents(".")
    with pytest.raises(error, match=message):
        jaxppo.train(config.replace(callbacks=[lambda _: pytest.fail("It trained.")]))
    assert contents(".") == before


def edit_record(folder, change):
    path = Path(folder, "run.json")
    record = json.loads(path.read_text())
    change(record)
    path.write_text(json.dumps(record))


def as_an_older_run(record):
    for name in ("declared", "salt", "changing", "changes", "checkpointed"):
        del record[name]
    record["format_version"] = 1


def best_of(folder):
    best = RunFolder(folder).best
    iteration = best.newest()
    return iteration, best.at(iteration).notes()["score"]


@pytest.mark.parametrize("score", [498, 1])
def test_an_evaluated_best_stands_in_a_resume_without_evaluation(score):
    config = tiny(env=Counter(208), run_dir="run", rollout_steps=256, total_steps=1024)
    jaxppo.train(config.replace(eval_every=1, eval_env=Counter(score)))
    assert jaxppo.train(config.replace(total_steps=2048)).history["episode/return"][-1] == 208
    assert best_of("run") == (1, score)


def test_an_unevaluated_best_is_evaluated_before_it_is_replaced(config, finished):
    jaxppo.train(config.replace(total_steps=320, eval_every=1, eval_env=Counter(2)))
    assert best_of("run") == (4, 2)
    assert_trees_close(jaxppo.load("run", "best").params, finished.agent.params)


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize("lost", ["checkpoints/latest", "checkpoints/latest/4", "checkpoints"])
def test_a_run_that_lost_its_checkpoints_is_not_started_again(config, lost, older):
    if older:
        edit_record("run", as_an_older_run)
    shutil.rmtree(Path("run", lost))
    refused(config, FileNotFoundError, "checkpoints in .*latest are gone")


def test_a_run_that_was_killed_before_its_first_save_starts_again(config):
    shutil.rmtree("run/checkpoints")
    edit_record("run", lambda record: record.update(checkpointed=False))
    before = LOG.read_text()
    assert jaxppo.train(config).history["iteration"].tolist() == [1, 2, 3, 4]
    assert Path("run/metrics.kept-1.jsonl").read_text() == before


@pytest.mark.parametrize("line", ['{"steps": 128, "iter', "\0\0\0", "[]", '{"steps": null}'])
def test_a_garbled_log_is_refused_before_training(config, line):
    lines = LOG.read_text().splitlines()
    LOG.write_text("\n".join([lines[0], line, *lines[2:], ""]))
    refused(config.replace(total_steps=320), ValueError, "line 2, is not .* delete that line")


@pytest.mark.parametrize(
    ("harm", "left"),
    [
        (lambda lines: [*lines[:2], lines[2][:40]], [1, 2, 5]),
        (lambda lines: [lines[0], *lines[2:], lines[3].replace('n": 4', 'n": 5')], [1, 3, 4, 5]),
        (lambda lines: [], [5]),
    ],
)
def test_a_gap_in_the_log_is_named(config, harm, left):
    LOG.write_text("".join(harm(LOG.read_text().splitlines(keepends=True))))
    with pytest.warns(jaxppo.TrainingWarning, match=f"lacks {5 - len(left)} of the 4 saved"):
        assert jaxppo.train(config.replace(total_steps=320)).history["iteration"].tolist() == left


def test_what_cannot_be_read_of_a_short_log_is_kept(config):
    LOG.write_bytes(unread := LOG.read_bytes().replace(b"\n", b"\r"))
    with pytest.warns(jaxppo.TrainingWarning, match="lacks 4 of the 4 saved"):
        jaxppo.train(config.replace(total_steps=320))
    assert Path("run/metrics.kept-1.jsonl").read_bytes() == unread


def test_a_line_that_a_user_has_added_to_the_log_is_kept(config):
    LOG.write_text(added := LOG.read_text() + '{"test_return": 3}\n')
    with pytest.warns(UserWarning, match="kept as metrics.kept-1.jsonl"):
        history = jaxppo.train(config.replace(total_steps=320)).history
    assert history["iteration"].tolist() == [1, 2, 3, 4, 5]
    assert Path("run/metrics.kept-1.jsonl").read_text() == added


def test_load_names_the_checkpoints_that_are_left(config):
    shutil.rmtree("run/checkpoints/latest")
    with pytest.raises(FileNotFoundError, match="no latest checkpoint, only 'best'"):
        jaxppo.load("run")


@pytest.mark.parametrize(
    "edit",
    [str.rstrip, lambda x: x.replace("\n", "\r\n\n"), "\ufeff".__add__, lambda x: x + "\0\0\n"],
)
def test_a_log_that_has_all_its_rows_resumes_whole(config, edit):
    LOG.write_text(edit(LOG.read_text()))
    with warnings.catch_warnings(action="error", category=jaxppo.TrainingWarning):
        history = jaxppo.train(config.replace(total_steps=320)).history
    assert history["iteration"].tolist() == [1, 2, 3, 4, 5]


def test_a_users_files_and_a_copy_of_hard_links_outlast_a_resume(config):
    for name in ("run.tmp", "sweep.json", "tensorboard/notes", "checkpoints/latest/a.draft.txt"):
        put(Path("run", name))
    edit_record("run", lambda record: record.update(note="mine"))
    shutil.copytree("run", "copy", copy_function=os.link)
    before = contents("copy")
    jaxppo.train(config.replace(total_steps=320))
    assert contents("copy") == before
    assert list(contents("run").values()).count(b"mine") == 4
    assert RunFolder("run").read()["note"] == "mine"
    assert len(find_groups(["run"])) == 1


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        (".lock", FileExistsError, "not jaxppo's lock"),
        ("tensorboard", NotADirectoryError, "tensorboard is not a folder"),
        ("checkpoints", FileExistsError, "no run.json"),
        ("run.json", ValueError, "run.json is damaged"),
    ],
)
def test_a_users_file_under_a_name_of_the_run_is_refused(name, error, message):
    put(Path("run", name))
    refused(tiny(run_dir="run"), error, message)


@pytest.mark.parametrize("number", [errno.EROFS, errno.ENOSPC])
@pytest.mark.parametrize("run_dir", ["run", "new/run", None])
def test_a_folder_that_takes_no_write_is_refused(config, run_dir, number, monkeypatch):
    def fail(**_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(tempfile, "TemporaryFile", fail)
    refused(config.replace(run_dir=run_dir), OSError, f"saved in .*: {os.strerror(number)}")


def test_a_disk_without_room_for_a_checkpoint_is_refused(config, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    refused(config.replace(total_steps=320), OSError, "0.0 MB are free")


def test_an_older_run_resumes_but_not_with_other_spaces(config):
    edit_record("run", as_an_older_run)
    assert jaxppo.train(config.replace(total_steps=320)).iterations == 5
    edit_record("run", lambda record: record["agent"]["observation_space"].update(high=5.0))
    refused(config, ValueError, "observation_space.high was 5.0, and is now 1000.0")


def test_other_action_bounds_are_refused():
    def bounded(limit):
        class Bounded(Counter):
            action_space = gymnasium.spaces.Box(-limit, limit, (1,))

        return tiny(env=Bounded(), run_dir="run", total_steps=64)

    jaxppo.train(bounded(1))
    refused(bounded(2), ValueError, "action_space.low was -1.0, and is now -2.0")


def critic(agent):
    variables = jaxppo.types.Variables(agent.params, agent._weights.stats)
    return agent._policy.decide(variables, np.zeros((1, 1), "f"), None).value.item()


def test_init_from_keeps_the_values_whatever_their_scale():
    paying = tiny(env=Counter(reward=50.0), normalize_observations=False, total_steps=64)
    scaled = jaxppo.train(paying.replace(learning_rate=0.02))
    value, scale = scaled.agent.value([0]), scaled.agent.value([0]) / critic(scaled.agent)
    assert scale == pytest.approx(105, abs=2)  # The root mean square of 50, 99.5 and 148.5.

    still = paying.replace(learning_rate=0, normalize_rewards=False)
    raw = jaxppo.train(still.replace(init_from=scaled.run_dir))
    assert raw.agent.value([0]) == critic(raw.agent) == pytest.approx(value, rel=1e-5)

    again = jaxppo.train(still.replace(init_from=raw.run_dir, normalize_rewards=True))
    assert again.agent.value([0]) == pytest.approx(value, rel=1e-3)
    assert critic(again.agent) == pytest.approx(value / scale, rel=1e-3)
    assert_trees_close(again.agent.params["actor"], scaled.agent.params["actor"])

    edit_record(scaled.run_dir, lambda record: record["config"].update(normalize_rewards=False))
    assert jaxppo.load(scaled.run_dir).value([0]) == pytest.approx(critic(scaled.agent))


def test_init_from_names_the_settings_that_change_what_weights_mean(finished):
    config = tiny(env=Counter(), init_from=finished.run_dir, total_steps=64)
    refused(config.replace(normalize_observations=False), ValueError, "normalize_observations was")
    with pytest.warns(jaxppo.TrainingWarning, match="act differently here: network was"):
        result = jaxppo.train(config.replace(network=jaxppo.networks.MLP((8,), "relu")))
    assert jax.tree.structure(result.agent.params) == jax.tree.structure(finished.agent.params)
