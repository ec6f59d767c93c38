import dataclasses
import os
from pathlib import Path

import pytest
from rlhf_runs import tiny_rlhf
from tiny_models import write_model

import jaxppo
from jaxppo import lm, presets
from jaxppo._config.ppo_settings import PPOSettings
from jaxppo._config.settings import Settings
from jaxppo.cli._flags import parse
from jaxppo.cli._sources import find_config
from jaxppo.lm.data.example_tasks import one_short_sentence

BASE = {"adaptive_kl_target": 1.0, "group_size": 2}
CHANGES = {
    "batch_size": 16,
    "group_size": 4,
    "generation_batch_size": 4,
    "max_prompt_tokens": 3,
    "max_new_tokens": 3,
    "temperature": 0.5,
    "stop_tokens": "a",
    "ignore_eos": True,
    "algorithm": "rloo",
    "critic": "separate",
    "kl_coef": 1.0,
    "kl_estimator": "k2",
    "adaptive_kl_target": 2.0,
    "adaptive_kl_horizon": 100,
    "unfinished_penalty": 1.0,
    "center_scores": True,
    "scale_scores": True,
    "score_clip": 1.0,
    "lora": lm.LoRA(),
    "dtype": "bfloat16",
    "remat": True,
    "micro_batch_tokens": 16,
    "normalize_advantages": False,
    "prompt_column": "other",
    "stop_strings": "ab",
    "drop_unfinished": True,
}
IN_TRAINING_TESTS = {
    "supervised_data",
    "supervised_coef",
    "model",
    "prompts",
    "reward",
    "iterations",
    "eval_prompts",
    "eval_samples",
}
IN_TRAINING_TESTS |= {"revision", "chat_template_kwargs", "save_completions"}
IN_TRAINING_TESTS |= {"clip_high", "ratio", "average", "redraws"}
IN_TRAINING_TESTS |= {"env", "tools", "max_turns", "tool_timeout"}
IN_TRAINING_TESTS |= {"eval_temperature", "eval_top_k", "eval_top_p"}


def pieces(config):
    """All that a rollout and an update are made from."""
    with config.build() as task:
        collector = task.collector
        sampling = vars(collector.sampler) | {"tokenizer": None}
        rest = vars(collector) | {"sampler": sampling, "scorer": None}
        return rest, task.learner.normalize_advantages


def test_every_field_changes_the_run(model):
    own = {f.name for f in dataclasses.fields(lm.RLHFConfig)} - {
        *Settings.__dataclass_fields__,
        *PPOSettings.__dataclass_fields__,
    }
    assert own <= CHANGES.keys() | IN_TRAINING_TESTS
    config = tiny_rlhf(model, prompts=[{"prompt": "a", "other": "b"}], **BASE)
    baseline = pieces(config)
    assert pieces(config) == baseline
    assert [n for n, x in CHANGES.items() if pieces(config.replace(**{n: x})) == baseline] == []


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"top_k": 50}, "top_k is not supported.*temperature"),
        ({"top_p": 0.9}, "top_p is not supported"),
        ({"ppo_epochs": 4}, "Did you mean 'epochs'"),
        ({"temperature": 0}, "temperature is 0, but must be above 0"),
        ({"prompts": []}, "prompts holds no prompt"),
        ({"prompts": None}, "needs prompts"),
        ({"prompts": "The film was"}, "no file 'The film was'"),
        ({"eval_prompts": ["a", 3]}, "eval_prompts, index 1"),
        ({"eval_every": 2}, "eval_every.*eval_prompts is None"),
        ({"reward": "some/model"}, r"RewardModel\(name_or_folder\)"),
        (
            {"reward": one_short_sentence, "prompts": [{"prompt": "a", "topic": "b"}]}
            | {"eval_prompts": ["a"]},
            "eval_prompts' columns are .*'topic'",
        ),
        ({"batch_size": 6, "devices": 4}, "batch_size is 6.*4 devices"),
        ({"generation_batch_size": 2, "devices": 4}, "generation_batch_size is 2.*4 devices"),
        ({"generation_batch_size": 9}, "only batch_size=8"),
        ({"minibatches": 3}, "8 completions.*minibatches=3"),
        ({"group_size": 3}, "multiple of group_size=3"),
        ({"algorithm": "grpo"}, "group_size is 1"),
        ({"advantage": lm.rloo_advantage}, "group_size is 1"),
        ({"algorithm": "rloo", "group_size": 2, "value_coef": 1}, "value_coef.*rloo has no critic"),
        ({"algorithm": "grpo", "group_size": 2, "kl_estimator": "k1"}, "Use 'k2' or 'k3'"),
        ({"kl_coef": 0, "adaptive_kl_target": 1}, "adaptive_kl_target.*kl_coef is 0"),
        ({"adaptive_kl_target": 1, "adaptive_kl_horizon": 4}, "at least batch_size=8"),
        ({"ignore_eos": True, "stop_tokens": (), "unfinished_penalty": 1}, "no token stops"),
        ({"stop_tokens": "the end"}, "exactly one token"),
        ({"max_new_tokens": 128}, "max_new_tokens is 128.*128 positions"),
        ({"max_prompt_tokens": 124}, "max_prompt_tokens is 124"),
        ({"critic": "own"}, "'shared' or 'separate'"),
    ],
)
def test_mistakes_are_named_and_leave_nothing_behind(model, fields, message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        jaxppo.train(tiny_rlhf(model, run_dir="run", **fields))
    assert not os.listdir()


def test_a_token_that_the_model_lacks_is_refused(tmp_path):
    small = write_model(tmp_path / "small", "llama", vocab_size=10)
    with pytest.raises(ValueError, match=r"'z' has the token 27.*only 10"):
        jaxppo.train(tiny_rlhf(small, prompts=["z"]))


@pytest.mark.parametrize(
    ("preset", "flags", "changes"),
    [
        ("sentiment", "", {}),
        ("sentiment", "--lora.rank 16", {"lora": lm.LoRA(16)}),
        ("sentiment", "--critic.model m", {"critic": lm.RewardModel("m")}),
        ("sentiment", "--critic separate --remat", {"critic": "separate", "remat": True}),
        ("sentiment", "--prompts p --stop-tokens . 1", {"prompts": "p", "stop_tokens": (".", "1")}),
        ("smollm2", "--lora None", {"lora": None}),
        ("smollm2", "--lora.targets key up", {"lora": lm.LoRA(targets=("key", "up"))}),
        ("smollm2", "--reward.model m --reward.label=1", {"reward": lm.RewardModel("m", "1")}),
    ],
)
def test_flags_reach_their_fields(preset, flags, changes):
    config = getattr(presets, preset)
    assert parse(config, flags.split(), "jaxppo") == config.replace(**changes)


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--lora None --lora.rank 2", "leave out the --lora"), ("--reward.label a", "model is empty")],
)
def test_flags_that_do_not_fit_together_are_refused(flags, message):
    with pytest.raises(ValueError, match=message):
        parse(presets.smollm2, flags.split(), "jaxppo")


def from_toml(text):
    Path("run.toml").write_text(text)
    return find_config("run.toml")


def test_toml_files():
    start = 'model = "m"\nprompts = ["a"]\n'
    mixed = """critic = {model = "c"}
        max-new-tokens = 3
        lora = {}
        [reward.tone]
        model = "r"
        max-length = 9
        [reward.short]
        function = "one_short_sentence"
        weight = 0.5"""
    assert from_toml(start + mixed) == lm.RLHFConfig(
        model="m",
        prompts=["a"],
        max_new_tokens=3,
        critic=lm.RewardModel("c"),
        lora=lm.LoRA(),
        reward={
            "tone": lm.RewardModel("r", max_length=9),
            "short": lm.Weighted(one_short_sentence, 0.5),
        },
    )
    negative = from_toml('preset = "sentiment"\nreward.label = "NEGATIVE"').reward
    assert negative == presets.sentiment.reward.replace(label="NEGATIVE")
    assert from_toml('preset = "smollm2"\nlora = "none"').lora is None
    for rest, message in {
        "": "set reward too",
        'reward = "r"': "a model as reward = ",
        'reward = {modle = "r"}': "Did you mean 'model'",
        'reward = {function = "os.system"}': "the built-in ones are",
        'reward = {model = "r"}\nlora = {rnak = 2}': "Did you mean 'rank'",
    }.items():
        with pytest.raises(ValueError, match=message):
            from_toml(start + rest)


@pytest.mark.parametrize(
    "text",
    ["a = " + "[" * n + "]" * n for n in (101, 5000)]
    + ["a = " + "{a = " * 5000 + "1" + "}" * 5000, "a." * 400_000 + "a = 1"],
    ids=["list", "deeper", "table", "key"],
)
def test_deep_toml_is_refused_with_its_file(text):
    with pytest.raises(ValueError, match=r"run\.toml: .*more than 100 deep"):
        from_toml(text)


def test_template_arguments_come_from_a_file_and_a_flag():
    config = from_toml('preset = "smollm2"\nchat_template_kwargs = {enable_thinking = false}')
    flagged = parse(config, ["--chat-template-kwargs", '{"a": [1]}'], "jaxppo")
    assert flagged.chat_template_kwargs == {"enable_thinking": False, "a": [1]}
    with pytest.raises(ValueError, match="must be a JSON object"):
        parse(config, ["--chat-template-kwargs", "a=1"], "jaxppo")
    with pytest.raises(ValueError, match="must be JSON data"):
        config.replace(chat_template_kwargs={"tools": [print]})
    with pytest.raises(ValueError, match="sets 'add_generation_prompt'"):
        config.replace(chat_template_kwargs={"add_generation_prompt": False})


def test_absurd_sizes_are_refused_by_field_with_their_limit(model):
    names = ["batch_size", "group_size", "generation_batch_size", "eval_samples", "iterations"]
    for name in [*names, "max_new_tokens", "max_prompt_tokens"]:
        with pytest.raises(ValueError, match=rf"{name} is .*the limit is [\d,]+"):
            presets.smollm2.replace(**{name: 1e10})
    with pytest.raises(ValueError, match=r"rank is 100000, .*16,384"):
        lm.LoRA(100_000)
    with pytest.raises(ValueError, match=r"batch_size .* max_new_tokens .*2,147,483,647"):
        presets.smollm2.replace(batch_size=100_000, max_new_tokens=100_000)
    with pytest.raises(ValueError, match=r"eval_samples is 100,000.*16,777,216"):
        jaxppo.train(tiny_rlhf(model, eval_prompts=["a"] * 1000, eval_samples=100_000))
