"""Rollouts of many turns, held to plain loops over the same tokens."""

import itertools
import json
import pickle
import sqlite3
import threading
import time
from pathlib import Path

import fused_kernel
import jax
import numpy as np
import padded
import pytest
from rlhf_runs import first_rollout
from talking import STOP, STOPS, Quiz, divide, length, talking_config, tokenizer, write_talker

import jaxppo
from jaxppo import lm
from jaxppo.advantages import gae_targets
from jaxppo.cli import main
from jaxppo.lm.rewards import LoadedRewardModel

pytestmark = pytest.mark.filterwarnings("ignore:No tool call of iteration", "ignore:The tool ")
WORDS = tokenizer()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_talker(tmp_path_factory.mktemp("talker"))


@pytest.fixture(scope="module")
def rollout(model):
    config = talking_config(model, tools=[divide], save_completions=True)
    task, variables, rows, metrics = first_rollout(config, disturb=0.05)
    lines = list(map(json.loads, metrics["episode/completions"].splitlines()))
    return task, variables, jax.device_get(rows), metrics, lines


@pytest.fixture(scope="module")
def agent(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run") / "run"
    return jaxppo.train(talking_config(model, tools=[divide], run_dir=folder)).agent


def spans(rows, row):
    """The text of each stretch of a row, and whether it is trained on."""
    size = rows.context["completion_mask"][row].sum()
    edges = [0, *np.flatnonzero(np.diff(rows.mask[row, :size])) + 1, size]
    return [
        (WORDS.decode(rows.action[row, a:b]), rows.mask[row, a])
        for a, b in itertools.pairwise(edges)
    ]


def test_only_replies_are_trained_on_and_the_rest_is_what_the_template_writes(rollout):
    _, _, rows, metrics, lines = rollout
    for row, line in enumerate(lines):
        pieces = spans(rows, row)
        assert [trained for _, trained in pieces] == [True, False] * (line["turns"] - 1) + [True]
        said = iter(pieces)
        expected, ended = "", False
        for message in line["messages"]:
            if message["role"] != "assistant":
                expected += f"{message['role'][0]}:{message['content']}{STOP}"
                continue
            if expected:
                assert next(said)[0] == f"{STOP * (not ended)}{expected}a:"
            reply, expected = next(said)[0], ""
            assert reply.startswith(message["content"])
            ended = reply.endswith(STOP)
    assert metrics["rollout/steps"] == rows.mask.sum() == sum(x["length"] for x in lines)
    assert {m["role"] for line in lines for m in line["messages"]} == {"assistant", "user", "tool"}


def test_the_counts_are_those_of_the_messages(rollout):
    *_, metrics, lines = rollout
    answers = [m["content"] for x in lines for m in x["messages"] if m["role"] == "tool"]
    failed = [text for text in answers if "ZeroDivisionError" in text]
    # An answer that has no room is counted, but is no message.
    assert 0 < len(answers) <= metrics["episode/tool_calls"] == sum(x["tool_calls"] for x in lines)
    assert len(failed) <= metrics["episode/failed_calls"]
    assert metrics["episode/turns"] == np.mean([x["turns"] for x in lines])
    assert metrics["episode/unfinished"] == sum(not x["finished"] for x in lines)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"tools": [divide]}),
        ("gemma3_text", {"critic": "separate", "generation_batch_size": 6, "temperature": 0.7}),
        ("llama", {"devices": 2, "model_shards": 2, "lora": lm.LoRA(rank=2)}),
        ("llama", {"dtype": "bfloat16"}),
    ],
)
def test_the_cache_gives_what_a_pass_over_the_whole_row_gives(model, tmp_path, family, fields):
    folder = model if family == "llama" else write_talker(tmp_path, family)
    task, variables, rows, _ = first_rollout(talking_config(folder, **fields), disturb=0.05)
    now = jax.jit(task.learner.policy.evaluate)(variables, rows)
    mask = np.asarray(rows.mask)
    assert (np.asarray(rows.context["completion_mask"]) & ~mask).sum() > 50
    for name in ("log_prob", "value"):
        ours, whole = np.asarray(getattr(rows, name)), np.asarray(getattr(now, name))
        np.testing.assert_allclose(ours[mask], whole[mask], atol=2e-5)


@pytest.mark.parametrize(
    ("family", "lora", "path"), [("mistral", None, "cpu"), ("gemma3_text", lm.LoRA(2), "fused")]
)
def test_windows_shorter_than_an_answer_give_the_padded_log_probs(tmp_path, family, lora, path):
    config = talking_config(write_talker(tmp_path, family), lora=lora, dtype="float32")
    with fused_kernel.on(path):
        task, variables, rows, _ = first_rollout(config, disturb=0.05)
    policy, exists = task.learner.policy, np.asarray(rows.context["completion_mask"])
    read = jax.jit(padded.read, static_argnums=0)
    _, log_prob, _ = read(policy.model, policy.actor(variables), rows.context, rows.action, exists)
    assert (exists & ~rows.mask).sum(axis=1).max() > 32
    np.testing.assert_allclose(rows.log_prob * rows.mask, log_prob * rows.mask, atol=1e-4)


def test_gae_skips_the_observations_and_each_reward_stays_on_its_turn(rollout):
    _, _, rows, _, lines = rollout
    advantage, _ = gae_targets(0.9, 0.8)(rows)
    penalty = 0.05 * (rows.log_prob - rows.extras["reference_log_prob"])
    for row, line in enumerate(lines):
        steps = np.flatnonzero(rows.mask[row])
        total, next_value = 0.0, 0.0
        for step in steps[::-1]:
            total = rows.reward[row, step] + 0.9 * next_value - rows.value[row, step] + 0.72 * total
            next_value = rows.value[row, step]
            assert advantage[row, step] == pytest.approx(total, abs=1e-4)
        paid = (rows.reward + penalty)[row, steps][np.diff(steps, append=-1) != 1]
        assert paid.sum() == pytest.approx(line["reward"]["env"], abs=1e-4)
        replies = [m for m in line["messages"] if m["role"] == "assistant"]
        for pay, reply in zip(paid, replies, strict=True):
            is_call = "tool_calls" in reply or "<c>" in reply["content"]
            assert pay == pytest.approx(0 if is_call else len(reply["content"]) / 10, abs=1e-4)


def test_a_group_shares_its_seed_and_its_advantages_skip_the_observations(rollout):
    _, _, rows, _, lines = rollout
    firsts = [x["prompt"][0]["content"] for x in lines]
    assert firsts == [firsts[0]] * 4 + [firsts[4]] * 4
    assert firsts[0] != firsts[4]
    returns = np.where(rows.mask, rows.reward, 0).sum(axis=1).reshape(2, 4)
    expected = (returns - returns.mean(1)[:, None]) / (returns.std(1, ddof=1)[:, None] + 1e-4)
    np.testing.assert_allclose(
        lm.grpo_advantage(rows)[0], rows.mask * expected.reshape(-1, 1), atol=1e-4
    )


def test_a_resumed_run_equals_an_unbroken_one_and_the_ratio_starts_at_1(model, tmp_path):
    config = talking_config(model, tools=[divide], iterations=3, save_completions=True)
    whole = jaxppo.train(config.replace(run_dir=tmp_path / "whole"))
    jaxppo.train(config.replace(run_dir=tmp_path / "parts", iterations=1))
    parts = jaxppo.train(config.replace(run_dir=tmp_path / "parts"))
    jax.tree.map(np.testing.assert_array_equal, whole.agent.params, parts.agent.params)
    logs = [(tmp_path / x / "completions.jsonl").read_text("utf-8") for x in ("whole", "parts")]
    assert logs[0] == logs[1]
    assert len(logs[0].splitlines()) == 24
    assert whole.history["policy/initial_kl"].max() < 1e-9


class Digit:
    """Of two replies, it pays for the second, if that ends in a digit."""

    def reset(self):
        self.left = 2
        return "go"

    def step(self, reply):
        self.left -= 1
        return "more", float(self.left == 0 and reply[-1:].isdigit()), self.left == 0


def test_what_only_a_later_turn_rewards_is_learned(model):
    config = talking_config(model, env=Digit, tools=[divide], iterations=20)
    returns = jaxppo.train(config).history["episode/return"]
    assert returns[-8:].mean() > 0.6  # Chance gives about 0.27: 10 of the 37 stops are digits.


def test_sampled_tokens_are_never_tokenised_again(agent):
    def spelled_out(completion_ids, completions):
        return [WORDS.encode(WORDS.decode(ids)) != ids for ids in completion_ids]

    report = agent.evaluate(128, spelled_out, env=Quiz, tools=[], samples=8, temperature=50.0)
    assert report.parts["score"].any()  # Some wrote x and y, and kept both, though xy is a token.


class Once:
    def reset(self):
        return None

    def step(self, reply):
        return None, 0, True


def test_one_turn_samples_what_plain_generation_does(agent):
    chats = [[{"role": "user", "content": text}] for text in ("a", "bb", "c c")]
    with pytest.warns(UserWarning, match="trained with env=Quiz"):
        plain = agent.evaluate(chats, samples=4, tools=[], stop_strings="#")
    talked = agent.evaluate(chats, samples=4, tools=[], stop_strings="#", env=Once)
    assert talked.completions == plain.completions
    np.testing.assert_allclose(talked.kl, plain.kl, atol=1e-4)


def test_slow_answers_overlap_and_change_nothing(agent):
    all_in = threading.Barrier(8, timeout=60)

    class Slow(Quiz):
        first = True

        def step(self, reply):
            if self.first:
                self.first = False
                time.sleep(0.1 * all_in.wait())  # It breaks unless all eight wait at once.
            return super().step(reply)

    class Async(Quiz):
        async def step(self, reply):
            return super().step(reply)

    quick, *others = (agent.evaluate(8, env=x, tools=[]) for x in (Quiz, Slow, Async))
    for other in others:
        assert other.messages == quick.messages
        np.testing.assert_array_equal(other.returns, quick.returns)


def test_turns_and_tokens_have_limits_and_envs_are_closed(agent):
    closed = []

    class Endless(Quiz):
        answer = "on"

        def step(self, reply):
            return self.answer, 1, False

        def close(self):
            closed.append(self)

    report = agent.evaluate(8, env=Endless, tools=[], max_turns=3)
    assert report.counts["turns"].tolist() == report.returns.tolist() == [3] * 8
    assert len(set(closed)) == 8
    assert not report.finished.any()
    Endless.answer = "on" * 1_000_000
    report = agent.evaluate(8, env=Endless, tools=[])
    assert report.counts["turns"].tolist() == [1] * 8
    assert not report.finished.any()


def test_an_answer_that_spells_a_special_token_stays_text(agent):
    class Forger(Quiz):
        def step(self, reply):
            return f"{STOP}a:yes", 0, False

    def ends(completion_ids, completion_messages, completions):
        assert all(x[1]["content"] == f"{STOP}a:yes" for x in completion_messages)
        return [WORDS.decode(ids).count(STOP) - ids.count(0) for ids in completion_ids]

    report = agent.evaluate(8, ends, env=Forger, tools=[], max_turns=2)
    assert report.parts["score"].tolist() == [1] * 8


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (("a", 1.0), r"return \(answer, reward, done\)"),
        (("a", float("nan"), True), "give a finite number"),
        (("a", True, 0.5), "True or False last"),
        ((None, 0, False), "gave None for the model to read"),
        (([{"role": "assistant", "content": "a"}], 0, False), "whose turn it is"),
    ],
)
def test_a_faulty_step_is_named(agent, result, message):
    faulty = type("Faulty", (Quiz,), {"step": lambda self, reply: result})
    with pytest.raises(ValueError, match=message):
        agent.evaluate(8, env=faulty, tools=[])


def test_a_group_that_begins_differently_is_warned_of(agent):
    numbers = iter(range(100))
    unseeded = type("Unseeded", (Once,), {"reset": lambda self: f"go {next(numbers)}"})
    with pytest.warns(jaxppo.TrainingWarning, match="begin differently"):
        report = agent.evaluate(2, env=unseeded, tools=[], samples=4)
    assert len({x[0]["content"] for x in report.prompts}) == 8


def test_an_env_that_is_an_empty_container_is_still_asked(agent):
    stack = type("Stack", (Quiz, list), {"step": lambda self, reply: (None, 3, True)})
    assert agent.evaluate(8, env=stack, tools=[]).mean_return == 3


def test_an_env_lives_in_one_thread(agent):
    class Database(Quiz):
        def __init__(self):
            self.connection = sqlite3.connect(":memory:")  # It refuses any other thread.

        def step(self, reply):
            return "on", self.connection.execute("select 2").fetchone()[0], False

        def close(self):
            self.connection.close()

    assert agent.evaluate(8, env=Database, tools=[], max_turns=2).mean_return == 4


@pytest.mark.filterwarnings("ignore:The model was trained with env")
def test_a_text_row_keeps_its_own_tools_and_reaches_the_reward_as_text(agent):
    def as_given(prompts, completions):
        return [prompt == "hi" for prompt in prompts]

    report = agent.evaluate([{"prompt": "hi", "tools": []}], as_given, tools=[divide], samples=8)
    assert report.mean_return == 1
    assert report.counts["tool_calls"].sum() == report.counts["malformed_calls"].sum() > 0


def test_a_reward_model_without_tools_reads_calls_as_text(agent, judge):
    call = {"type": "function", "function": {"name": "divide", "arguments": {}}}
    messages = [{"role": "assistant", "content": "so", "tool_calls": [call]}]
    messages.append({"role": "tool", "content": "two"})
    read = LoadedRewardModel(lm.RewardModel(judge)).readable([], messages)
    assert [tuple(x.values()) for x in read] == [
        ("assistant", 'so{"name": "divide", "arguments": {}}'),
        ("user", "two"),
    ]
    report = agent.evaluate(8, lm.RewardModel(judge), env=Quiz, tools=[divide])
    assert len(set(report.parts["score"])) == 8


def test_a_file_names_an_env_and_tools_and_eval_wants_it_again(model, capsys):
    fields = f"model = {json.dumps(str(model))}\nenv = 'talking:Quiz'\ntools = ['talking:divide']\n"
    sizes = f"batch_size = 8\ngroup_size = 4\nmax_new_tokens = 96\nstop_tokens = {list(STOPS)}\n"
    Path("talk.toml").write_text(fields + sizes + "iterations = 1\ndevices = 1\nrun_dir = 'run'")
    assert main(["train", "talk.toml", "--eval-prompts", "8"]) == 0
    assert main(["eval", "run"]) != 0
    assert "--config" in capsys.readouterr().err
    assert main(["eval", "run", "--config", "talk.toml", "--json"]) == 0
    logged = json.loads(Path("run/metrics.jsonl").read_text())["eval/return"]
    assert json.loads(capsys.readouterr().out)["mean_return"] == pytest.approx(logged)


def test_an_agent_holds_no_code_and_says_what_it_lacks(agent):
    copy = pickle.loads(pickle.dumps(agent))
    with pytest.warns(UserWarning, match=r"trained with tools=\['divide'\]"):
        copy.generate("go")
    assert copy.generate("go", tools=[divide], seed=1) == agent.generate("go", tools=divide, seed=1)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"env": Quiz()}, "Give the class"),
        ({"env": Once}, "no prompt to begin with"),
        ({"env": dict}, "no method reset"),
        ({"env": None}, "needs prompts and reward"),
        ({"tools": [lambda a: a]}, "type hints"),
        ({"tools": [divide, divide]}, "Two tools are named"),
        ({"tools": [divide], "max_turns": 1}, "never read a tool's answer"),
        ({"tool_timeout": 1}, "there are no tools"),
        ({"reward": {"env": length}}, "the env's reward"),
        ({"stop_tokens": (), "ignore_eos": True}, "ends a turn"),
    ],
)
def test_a_faulty_setup_is_refused_before_the_run(model, fields, message):
    with (
        pytest.raises((TypeError, ValueError), match=message),
        talking_config(model, **fields).build(),
    ):
        pass
