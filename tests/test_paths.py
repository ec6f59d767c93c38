import json
import os
from pathlib import Path

import pytest
from probes import assert_trees_close, tiny
from rlhf_runs import tiny_rlhf

import jaxppo
from jaxppo import dialogue
from jaxppo._config.description import describe, differences
from jaxppo._tools.plots.curves import find_groups
from jaxppo._utils import files
from jaxppo.cli import main
from jaxppo.lm.models import export

USES = {
    "run_dir": lambda url: tiny(run_dir=url),
    "init_from": lambda url: tiny(init_from=url),
    "load": jaxppo.load,
    "grid": lambda url: jaxppo.sweep(tiny(), {"init_from": [url]}),
    "plot": jaxppo.plot,
    "plot's output": lambda url: jaxppo.plot(".", output=url),
    "video": lambda url: jaxppo.record_video(None, "CartPole-v1", url),
    "export": lambda url: export.checked_folder(url, None, ""),
    "model": lambda url: jaxppo.train(tiny_rlhf(url)),
    "prompts": lambda url: jaxppo.train(tiny_rlhf("model", prompts=url)),
    "database": lambda url: dialogue.Simulator(database=url),
}


class CloudPath:
    def __str__(self):
        return "s3://bucket/run"

    def __fspath__(self):
        raise AssertionError("This would download it.")


@pytest.mark.parametrize("use", USES)
def test_a_url_is_refused_and_nothing_is_written(use):
    for url in ("gs://bucket/a.mp4", Path("s3://bucket/a.mp4")):
        with pytest.raises(ValueError, match=r"bucket/a.mp4', but .* URL. Give a local path"):
            USES[use](url)
    assert not os.listdir()


@pytest.mark.parametrize(
    "command",
    [
        "train cartpole --run-dir gs://b/r",
        "train gs://b/r.toml",
        "sweep cartpole --grid seed=0,1 --run-dir gs://b/r",
        "eval gs://b/r",
        "eval run --video gs://b/r.mp4",
        "export gs://b/r",
        "export run gs://b/r",
        "plot gs://b/r",
        "analyze gs://b/r",
    ],
)
def test_the_command_line_refuses_a_url(command, capsys):
    assert main(command.split()) == 1
    assert "cannot read or write a URL" in capsys.readouterr().err
    assert not os.listdir()


def test_urls_are_told_from_paths():
    for url in ("GS://b", "gs:/b", "file:///tmp", "abfs+x://c", "simplecache::s3://b", CloudPath()):
        with pytest.raises(ValueError, match=r"run_dir is .* URL"):
            tiny(run_dir=url)
    for path in ("C:/runs", "runs/gs://b", "12:30/run", "run:1", "org/model", "~no such user"):
        assert files.local_path(path, "run_dir") == Path(path)


def test_a_local_run_with_a_urls_name_still_opens():
    config = tiny(run_dir="./gs:/bucket/run", total_steps=64)
    jaxppo.train(config)
    record = Path("gs:/bucket/run/run.json")
    stored = json.loads(record.read_text())
    stored["config"]["run_dir"] = "gs://bucket/run"
    record.write_text(json.dumps(stored))

    with pytest.raises(ValueError, match=r"write '\./gs:/bucket/run'"):
        jaxppo.load("gs://bucket/run")
    result = jaxppo.train(config.replace(total_steps=128))
    assert result.history["iteration"].tolist() == [1, 2]
    assert_trees_close(jaxppo.load(result.run_dir).params, result.agent.params)
    assert len(find_groups(["./gs:/bucket"])) == 1


def test_a_run_that_stored_a_url_resumes_with_its_local_name():
    stored = describe(tiny()) | {"init_from": "gs://bucket/first"}
    assert differences(stored, tiny(init_from="./gs:/bucket/first")) == {}
    assert len(differences(stored, tiny(init_from="./gs:/bucket/other"))) == 1
