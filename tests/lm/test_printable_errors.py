"""No file's name, model's name or template can steer the terminal through an error."""

from pathlib import Path

import pytest
from rlhf_runs import tiny_rlhf
from stage_runs import tiny_stage

import jaxppo

ESCAPE = "\x1b[2J"


def test_an_error_shows_escapes_as_text(model):
    Path(f"{ESCAPE}.jsonl").write_text("{")
    configs = [
        tiny_stage("sft", model, data=f"{ESCAPE}.jsonl"),
        tiny_stage("sft", model, chat_template="{{ raise_exception('" + ESCAPE + "') }}"),
        tiny_stage("reward", ESCAPE),
        tiny_rlhf(model, prompts=f"{ESCAPE}.jsonl"),
    ]
    for config in configs:
        with pytest.raises((ValueError, OSError), match=r"\\x1b\[2J") as raised:
            jaxppo.dry_run(config)
        assert "\x1b" not in str(raised.value)


def test_a_warning_shows_escapes_as_text(model):
    Path(name := f"{ESCAPE}.txt").write_text("a" * 200)
    warned = pytest.warns(UserWarning, match=r"^\\x1b\[2J\.txt: 1 rows are longer")
    with warned, tiny_stage("sft", model, data=name).build() as task:
        assert task.collector.examples.cut == 1
