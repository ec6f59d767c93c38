"""Whole runs of tiny models, through `train`."""

import collections
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from probes import differ
from rlhf_runs import PROMPTS, tiny_rlhf, vowels
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny_models import load, write_model

import jaxppo
from jaxppo import lm


def assert_equal(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


@pytest.mark.parametrize(
    "fields",
    [
        {"devices": 2},
        {"algorithm": "grpo", "group_size": 4, "lora": lm.LoRA(rank=4)},
        {"algorithm": "rloo", "group_size": 4},
    ],
    ids=["ppo", "grpo", "rloo"],
)
def test_it_learns(model, fields):
    held_out = ["k", "lo", "me"]
    config = tiny_rlhf(model, iterations=30, batch_size=32, kl_coef=0.01, **fields)
    result = jaxppo.train(config.replace(eval_prompts=held_out, eval_samples=10))
    history = result.history
    assert history["episode/return"][0] < 0.3 < 0.6 < history["eval/return"][-1]
    assert history["eval/kl"][-1] > 1
    assert history["policy/initial_kl"].max() < 1e-8
    assert result.steps == round(32 * history["episode/length"].sum())


@pytest.mark.parametrize(("count", "passes"), [(10, "2 passes"), (3, "6.667 passes")])
def test_iterations_alone_decide_the_length(model, count, passes, capsys):
    batches = []

    def watch(prompts, completions, number):
        assert [PROMPTS[i] for i in number] == prompts
        batches.append(prompts)
        return number

    rows = [{"prompt": text, "number": i} for i, text in enumerate(PROMPTS[:count])]
    fields = {"prompts": [*rows, " "], "reward": watch, "batch_size": 4, "iterations": 5}
    assert jaxppo.train(tiny_rlhf(model, quiet=False, **fields)).iterations == 5
    assert [len(batch) for batch in batches] == [4] * 5
    shown = collections.Counter(prompt for batch in batches for prompt in batch)
    assert sorted(shown.values()) == ([2] * 10 if count == 10 else [6, 7, 7])
    assert f"{count}, in {passes}; 1 empty left out" in capsys.readouterr().out


@pytest.mark.parametrize("lora", [None, lm.LoRA(rank=2)])
def test_a_resumed_run_equals_an_uninterrupted_one(model, lora):
    adaptive = {"adaptive_kl_target": 1.0, "adaptive_kl_horizon": 16, "scale_scores": True}
    config = tiny_rlhf(model, iterations=4, lora=lora, **adaptive)
    whole = jaxppo.train(config.replace(run_dir="whole"))
    halted = config.replace(run_dir="parts", callbacks=[lambda progress: progress.iteration == 2])
    assert jaxppo.train(halted).iterations == 2
    resumed = jaxppo.train(halted)
    assert_equal(resumed.agent.params, whole.agent.params)
    for name in (name for name in whole.history if not name.startswith("time/")):
        assert_equal(resumed.history[name], whole.history[name])
    assert len(set(whole.history["rollout/kl_coef"])) == 4

    saved = Path("whole/checkpoints/latest/4/weights/_METADATA").read_text()
    assert "reference" not in saved
    assert ("actor.embedding" in saved) == (lora is None)


def test_a_run_resumes_only_on_the_same_prompts_and_weights(model):
    folder = shutil.copytree(model, "model")
    Path("first.txt").write_text("\n".join(PROMPTS))
    config = tiny_rlhf(folder, prompts="first.txt", run_dir="run")
    jaxppo.train(config)
    Path("first.txt").write_text("other")
    with pytest.raises(ValueError, match="content of prompts has changed"):
        jaxppo.train(config)
    assert jaxppo.train(config.replace(prompts=PROMPTS, iterations=3)).iterations == 3
    write_model(folder, "llama", num_hidden_layers=1, seed=1)
    with pytest.raises(ValueError, match="content of model has changed"):
        jaxppo.train(config.replace(prompts=PROMPTS))


def test_a_reward_model_may_move_and_be_batched_otherwise_but_not_change(model, judge):
    config = tiny_rlhf(model, reward={"tone": lm.RewardModel(judge)}, run_dir="run")
    jaxppo.train(config)
    moved = {"tone": lm.RewardModel(shutil.copytree(judge, "judge"), batch_size=4)}
    assert jaxppo.train(config.replace(reward=moved)).iterations == 2
    write_model("judge", "gpt2", labels=["score"], seed=2, n_layer=1)
    with pytest.raises(ValueError, match=r"content of reward\.tone has changed"):
        jaxppo.train(config.replace(reward=moved))


def test_during_warm_up_only_the_critic_learns(model):
    actors = []
    config = tiny_rlhf(model, critic="separate", critic_warmup=2, iterations=3)
    watch = [lambda progress: actors.append(progress.agent.params["actor"])]
    history = jaxppo.train(config.replace(callbacks=watch)).history
    assert_equal(actors[1], load(model)[1])
    assert differ(actors[1], actors[2])
    assert history["value/explained_variance"][0] == 0 != history["value/explained_variance"][1]


def test_a_bad_reward_names_the_prompt_and_loses_no_iteration(model):
    calls = []

    def flaky(prompts, completions):
        calls.append(prompts)
        return [*vowels(prompts, completions)[:-1], np.nan if len(calls) == 3 else 0]

    config = tiny_rlhf(model, reward=flaky, iterations=4, run_dir="run")
    with pytest.raises(ValueError, match="returned nan for the prompt") as error:
        jaxppo.train(config)
    assert repr(calls[-1][-1]) in str(error.value)
    assert jaxppo.train(config).iterations == 4
    assert len(calls) == 5 and calls[2] == calls[3]


def test_tensorboard_gets_numbers_and_samples_as_plain_text(model):
    config = tiny_rlhf(model, prompts=["<b>\x1b\nhi"], eval_prompts=["k"], eval_every=1)
    folder = jaxppo.train(config).run_dir
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    for name in ("return", "kl", "length", "unfinished", "reward/score"):
        assert len(events.Scalars(f"episode/{name}")) == len(events.Scalars(f"eval/{name}")) == 2
    text = events.Tensors("episode/samples/text_summary")[0].tensor_proto.string_val[0].decode()
    assert all(line.startswith("    ") for line in text.splitlines())
    assert r"<b>\x1b\nhi | " in text
    last = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
    assert "] k | " in last["eval/samples"]
