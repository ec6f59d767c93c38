"""Rewards that are async, partial, TRL's, or named in a file; and the log of what they gave."""

import asyncio
import functools
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from probes import assert_trees_close
from rlhf_runs import PROMPTS, tiny_rlhf, vowels

import jaxppo
from jaxppo import lm
from jaxppo.cli import main
from jaxppo.cli._sources import find_config
from jaxppo.lm.rewards import Scorer, reward_parts
from jaxppo.lm.rewards.functions import OPTIONAL_INPUTS
from jaxppo.run.completion_log import CompletionLog

CHAT = [{"role": "user", "content": "hi"}]


def test_none_takes_a_part_out_of_the_sum():
    mix = [lambda completions: [1, None, None], lm.Weighted(lambda completions: [2, 3, None], 2)]
    scores = Scorer(mix)(list("abc"), list("def"))
    np.testing.assert_array_equal(scores.total, [5, 6, np.nan])
    assert list(scores.parts) == ["lambda", "lambda_2"]


def test_a_lists_parts_are_named_after_their_code():
    mix = [functools.partial(vowels), lm.from_trl(len), lm.RewardModel("someone/judge")]
    assert list(reward_parts(mix)) == ["vowels", "len", "judge"]


def test_async_parts_run_together_on_one_loop_even_inside_another():
    meeting = asyncio.Barrier(2)

    async def waits(completions):
        return [await asyncio.wait_for(meeting.wait(), 30)]

    async def notebook():
        return [Scorer([waits, lm.from_trl(waits)])(["a"], ["b"]).total.item() for _ in range(2)]

    assert asyncio.run(notebook()) == [1, 1]


def test_from_trl_gives_messages_after_a_chat_and_all_by_name():
    seen = {}

    def theirs(*, completions, answer, **kwargs):
        seen.update(kwargs, completions=completions)
        return answer

    optional = dict.fromkeys(["trainer_state", "log_metric", "log_extra"])
    optional["completion_ids"] = [[1], [2, 3]]
    scores = Scorer(lm.from_trl(theirs), ["answer"])(
        [CHAT, "a"], ["x", "y"], {"answer": [4, 5]}, optional
    )
    assert scores.total.tolist() == [4, 5]
    replies = [[{"role": "assistant", "content": "x"}], "y"]
    assert seen == optional | {"prompts": [CHAT, "a"], "completions": replies}
    with pytest.raises(TypeError, match=r"\['other'\].*'answer'"):
        Scorer(lm.from_trl(theirs), ["other"])


def test_a_function_that_wants_messages_is_pointed_to_from_trl():
    with pytest.raises(TypeError, match="from_trl"):
        Scorer(lambda completions: [x[0]["content"] for x in completions])([CHAT], ["x"])
    with pytest.raises(TypeError) as raised:  # After a text, TRL gives text too.
        Scorer(lambda completions: [x + 1 for x in completions])(["a"], ["x"])
    assert not hasattr(raised.value, "__notes__")


@pytest.fixture
def own_module(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("own_checks.py").write_text(
        "def size(completions, **_):\n  return list(map(len, completions))"
    )
    yield
    sys.modules.pop("own_checks", None)


def from_toml(text, model="m"):
    start = f"model = {json.dumps(str(model))}\nprompts = ['a', 'b']\n"
    Path("run.toml").write_text(start + text)
    return find_config("run.toml")


@pytest.mark.parametrize(
    ("text", "weights"),
    [
        ("reward = 'own_checks:size'", {"score": 1}),
        (
            "reward = ['own_checks:size', {function = 'own_checks:size', weight = 2}]",
            {"size": 1, "size_2": 2},
        ),
        (
            "[reward]\na = 'own_checks:size'\nb = {function = 'own_checks:size', trl = true}",
            {"a": 1, "b": 1},
        ),
        ("[[reward]]\nfunction = 'own_checks:size'\nweight = 3", {"size": 3}),
    ],
)
def test_a_file_names_functions_in_the_working_directory(own_module, text, weights):
    scores = Scorer(from_toml(text).reward)(["a"], ["bcd"], {}, dict.fromkeys(OPTIONAL_INPUTS, ()))
    assert list(scores.parts) == list(weights)
    assert scores.total.item() == 3 * sum(weights.values())


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("own_checks.size", "'module:function'"),
        ("own_checks.py:size", "names no code"),
        ("no_such_checks:size", "No module named"),
        ("own_checks:other", "own_checks.py has no 'other'"),
        ("own_checks:__name__", "no function or class"),
    ],
)
def test_a_name_that_leads_nowhere_is_explained(own_module, name, message):
    with pytest.raises(ValueError, match=message):
        from_toml(f"reward = '{name}'")


def test_loading_a_run_imports_nothing_unless_its_file_is_named(own_module, model, capsys):
    sizes = "iterations = 1\nbatch_size = 8\nmax_new_tokens = 5\ndevices = 1\neval_prompts = ['a']"
    from_toml(f"reward = 'own_checks:size'\nrun_dir = 'run'\n{sizes}", model)
    main(["train", "run.toml"])
    del sys.modules["own_checks"]
    assert main(["eval", "run"]) == 0
    assert "reward is Python code, which is not stored" in capsys.readouterr().err
    record = json.loads(Path("run/run.json").read_text())
    record["agent"]["reward"] = {"score": {"function": "own_checks:size"}}
    with pytest.raises(ValueError, match="built-in"):
        lm.reward_from_table(record["agent"]["reward"])
    assert "own_checks" not in sys.modules
    capsys.readouterr()
    main(["eval", "run", "--config", "run.toml", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["returns"] == list(map(len, report["completions"]))


def noted(completions, completion_ids, trainer_state, log_metric, log_extra):
    log_metric("step", trainer_state.global_step)
    log_extra("tokens", list(map(len, completion_ids)))
    return [None, *[0.1] * (len(completions) - 1)]


def test_a_stopped_run_is_evaluated_and_every_completion_is_written(model, capsys):
    config = tiny_rlhf(
        model,
        reward=[vowels, noted],
        iterations=9,
        eval_prompts=PROMPTS[:3],
        callbacks=[lambda progress: progress.iteration == 2],
        save_completions=True,
        quiet=False,
    )
    result = jaxppo.train(config)
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("  KL ", "  length ", "\neval     return"))
    lines = list(map(json.loads, (result.run_dir / "completions.jsonl").read_text().splitlines()))
    phases = [(1, "train")] * 8 + [(2, "train")] * 8 + [(2, "eval")] * 3
    assert [(x["iteration"], x["phase"]) for x in lines] == phases
    for line in lines:
        (own,), other = vowels([], [line["completion"]]), line["reward"]["noted"]
        assert line["reward"]["vowels"] == own
        assert line["return"] == pytest.approx(own + (other or 0))
        assert line["columns"]["tokens"] == line["length"]
    assert [x["reward"]["noted"] for x in lines[:2]] == [None, 0.1]
    assert result.history["eval/return"][-1] == pytest.approx(
        np.mean([x["return"] for x in lines[-3:]])
    )
    assert result.history["episode/logged/step"].tolist() == [0, 4]
    assert "completions" not in (result.run_dir / "metrics.jsonl").read_text()
    assert_trees_close(jaxppo.load(result.run_dir, "best").params, result.agent.params)


def test_the_log_drops_what_will_be_made_again_and_keeps_a_users_file(tmp_path):
    path, line = tmp_path / "completions.jsonl", '{"phase": "train"}'
    path.write_text("mine\n")
    log = CompletionLog(path, 0)
    log.write(1, 1, [])
    assert path.read_text() == "mine\n"
    with pytest.warns(UserWarning, match="kept-1"):
        log.write(1, 1, [line])
    log.write(2, 2, [line])
    path.write_text(path.read_text() + '{"ste')
    CompletionLog(path, 1).write(3, 2, [line])
    assert [json.loads(x)["steps"] for x in path.read_text().splitlines()] == [1, 3]
