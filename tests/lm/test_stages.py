"""Fine-tuning, reward models and DPO, held to plain padded rows and to worked numbers."""

import json
import math
from pathlib import Path

import chex
import fused_kernel
import jax
import jax.numpy as jnp
import numpy as np
import padded
import pytest
from rlhf_runs import first_rollout, tiny_rlhf
from stage_runs import CHATS, PAIRS, first_batch, tiny_stage
from tiny_models import load, write_model

import jaxppo
from jaxppo import lm
from jaxppo.cli import main
from jaxppo.lm.data import Input
from jaxppo.lm.models import classify, pack_texts


def test_the_losses_worked_numbers():
    assert lm.bradley_terry_loss(math.log(3), 0.0) == pytest.approx(-math.log(3 / 4))
    assert lm.bradley_terry_loss(3.0, 1.0, margin=2.0) == pytest.approx(math.log(2))
    chosen, rejected = lm.Likelihoods(-1.0, -3.0), lm.Likelihoods(-5.0, -4.0)
    assert lm.dpo_loss(chosen, rejected, 0.5) == pytest.approx(math.log1p(math.exp(-1.5)))
    assert np.isfinite(jax.grad(lm.bradley_terry_loss)(-1e4, 0.0))


def ipo(chosen, rejected, beta, margin=0.0):
    lead = chosen.log_ratio / chosen.length - rejected.log_ratio / rejected.length
    return (lead - margin - 0.5 / beta) ** 2


def plain_loss(stage, policy, variables, rows):
    """Every row whole. The last example is padding."""
    model, params, context = policy.model, policy.actor(variables), rows.context
    inputs = context, rows.action, context["completion_mask"]
    if stage == "reward":
        whole = np.concatenate([context["tokens"], rows.action], axis=1)
        texts = [whole[i, : rows.mask[i].argmax() + 1].tolist() for i in range(14)]
        each = [pack_texts(model, [Input(x, [0] * len(x))], 64) for x in texts]
        scores = classify(model, params, jax.tree.map(lambda *x: np.concatenate(x), *each))[:, 0, 0]
        return jnp.log1p(
            jnp.exp(0.5 + context["margin"][:14:2] - scores[::2] + scores[1::2])
        ).mean()
    log_prob = padded.read(model, params, *inputs)[1] * rows.mask
    if stage == "sft":
        return -log_prob.sum() / rows.mask.sum()
    reference = padded.read(model, variables.frozen["reference"], *inputs)[1] * rows.mask
    ratios = (log_prob - reference).sum(axis=1)[:14] / rows.mask.sum(axis=1)[:14]
    return ((ratios[::2] - ratios[1::2] - context["margin"][:14:2] - 5) ** 2).mean()


@pytest.mark.parametrize(
    ("stage", "family", "fields", "path"),
    [
        ("sft", "gemma3_text", {"devices": 2}, "cpu"),
        ("dpo", "phi3", {"loss": ipo, "lora": lm.LoRA(2), "devices": 2, "model_shards": 2}, "cpu"),
        ("reward", "gpt_neox", {"margin": 0.5}, "cpu"),
        (
            "reward",
            "roberta",
            {"margin": 0.5, "lora": lm.LoRA(2), "remat": True, "devices": 2},
            "cpu",
        ),
        ("reward", "roberta", {"margin": 0.5, "dtype": "float32"}, "gpu"),
        ("reward", "roberta", {"margin": 0.5, "dtype": "float32", "lora": lm.LoRA(2)}, "fused"),
    ],
)
def test_loss_and_gradient_in_parts_equal_those_of_plain_rows(
    tmp_path, stage, family, fields, path
):
    folder = write_model(tmp_path / "model", family, labels=["a", "b"] * (family == "roberta"))
    data = [*CHATS, CHATS[0]] if stage == "sft" else [*PAIRS, PAIRS[2] | {"margin": 2}]
    config = tiny_stage(stage, folder, data=data, batch_size=8, micro_batch_tokens=1, **fields)
    with fused_kernel.on(path), config.build() as task:
        variables, rows = first_batch(task)
        gradient, metrics = jax.jit(task.learner.gradient)(variables, rows)
    variables, rows = jax.device_get((variables, rows))
    loss, expected = jax.jit(
        jax.value_and_grad(
            lambda x: plain_loss(stage, task.policy, variables.replace(params=x), rows)
        )
    )(variables.params)
    assert metrics["loss/total"] == pytest.approx(float(loss), rel=1e-4)
    chex.assert_trees_all_close(jax.device_get(gradient), expected, rtol=2e-3, atol=2e-4)


def test_long_rows_attend_by_blocks_within_a_window(tmp_path):
    folder = write_model(
        tmp_path / "m", "gemma3_text", max_position_embeddings=512, sliding_window=90
    )
    random = np.random.default_rng(0)
    texts = ["".join(random.choice(list("abcdef"), n)) for n in (200, 9, 60, 130)]
    data = [{"prompt": "the film " * 8 + x[:5], "completion": x} for x in texts]
    with tiny_stage("sft", folder, data=data, micro_batch_tokens=1).build() as task:
        variables, rows = first_batch(task)
        gradient, _ = jax.jit(task.learner.gradient)(variables, rows)
    expected = jax.jit(
        jax.grad(lambda x: plain_loss("sft", task.policy, variables.replace(params=x), rows))
    )
    chex.assert_trees_all_close(gradient, expected(variables.params), rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("stage", ["sft", "reward", "dpo"])
def test_a_run_does_what_its_plan_says_learns_and_resumes_exactly(model, stage, capsys):
    config = tiny_stage(
        stage, model, passes=2.5, eval_every=1, eval_data=CHATS if stage == "sft" else PAIRS
    )
    whole = jaxppo.train(config.replace(quiet=False))
    assert f"{whole.steps} steps, 2.667 passes, 5 iterations" in capsys.readouterr().out
    assert whole.history["train/passes"] * 6 == pytest.approx([4, 6, 10, 12, 16])
    assert (
        whole.history["steps"][1]
        == whole.history["eval/count"][0] * (2 if stage == "reward" else 1)
        or stage == "dpo"
    )
    losses = whole.history["eval/loss"]
    assert losses[-1] < 0.8 * losses[0]
    if stage != "sft":
        slack = 1e-4 if stage == "dpo" else 0.1  # A new head is small, but not 0.
        assert whole.history["loss/total"][0] == pytest.approx(math.log(2), abs=slack)
        assert whole.history["eval/accuracy"][-1] == 1

    jaxppo.train(config.replace(passes=1, run_dir="run"))
    resumed = jaxppo.train(config.replace(run_dir="run"))
    chex.assert_trees_all_equal(resumed.agent.params, whole.agent.params)
    chex.assert_trees_all_equal(jaxppo.load("run").params, whole.agent.params)
    assert max(int(x.name) for x in Path("run/checkpoints/best").iterdir()) == losses.argmin() + 1
    assert main(["eval", "run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(losses[-1], rel=1e-4)
    with pytest.raises(ValueError, match="content of data has changed"):
        jaxppo.train(config.replace(run_dir="run", data=config.data[1:]))


def test_a_run_is_a_model_and_a_later_run_keeps_the_weights_that_it_began_with(model):
    first = tiny_stage("sft", model, run_dir="sft")
    start = jaxppo.train(first).agent.params["actor"]
    second = tiny_stage("dpo", "sft", lora=lm.LoRA(2), run_dir="dpo")
    before = jaxppo.train(second).agent.save_pretrained("before")
    jaxppo.train(first.replace(passes=3, checkpoint_every=1))
    assert not Path("sft/checkpoints/latest/2").exists()

    chex.assert_trees_all_equal(jaxppo.load("dpo").reference.params["actor"], start)
    chex.assert_trees_all_close(load("dpo")[1], load(before)[1], atol=1e-6)
    longer = jaxppo.train(second.replace(passes=2))
    assert longer.iterations == 4
    assert longer.history["loss/total"][-1] < 0.9 * math.log(2)  # The reference's is log 2.
    adapter = jaxppo.load("dpo").save_adapter("adapter")
    chex.assert_trees_all_equal(load(adapter / "base")[1], start)
    chex.assert_trees_all_close(load(adapter)[1], load("dpo")[1], atol=1e-6)
    with pytest.raises(FileNotFoundError, match=r"no checkpoint '3'.*\[2, 5, 6\]"):
        jaxppo.dry_run(second.replace(revision="3", run_dir=None))
    Path("sft").rename("moved")
    chex.assert_trees_all_equal(jaxppo.load("dpo", model="moved").reference.params["actor"], start)


@pytest.mark.filterwarnings("ignore:.*longer than max_length")
def test_a_reward_run_is_read_at_the_token_where_it_was_trained(tmp_path):
    folder = write_model(tmp_path / "model", num_hidden_layers=1)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"pad_token": "?"}))
    result = jaxppo.train(
        tiny_stage("reward", folder, eval_data=PAIRS, lora=lm.LoRA(2), max_length=30)
    )
    prompts, chosen = [x["prompt"] for x in PAIRS], [x["chosen"] for x in PAIRS]
    scores = result.agent.score(prompts, chosen)
    assert scores.mean() == pytest.approx(result.history["eval/chosen"][-1], abs=1e-5)
    assert result.history["eval/loss"][-1] < 0.9 * result.history["loss/total"][0]
    for place in (
        result.run_dir,
        result.agent.save_pretrained("out"),
        result.agent.save_adapter("lora"),
    ):
        found = lm.rewards.Scorer(lm.RewardModel(place))(prompts, chosen).total
        np.testing.assert_allclose(found, scores, atol=1e-5)

    judge = lm.RewardModel(result.run_dir)
    with tiny_rlhf(folder, reward=judge, critic=judge).build() as task:
        critic = task.new_variables(jax.random.key(0)).params["critic"]
    merged = load("out", head="score")[1]
    chex.assert_trees_all_close(critic["head"]["kernel"], merged.pop("score")["kernel"][0])
    chex.assert_trees_all_close(critic["trunk"], merged, atol=1e-6)
    with pytest.raises(ValueError, match=r"ForSequenceClassification.*not supported in this role"):
        jaxppo.dry_run(tiny_stage("sft", result.run_dir))


def test_a_chat_template_and_its_end_token_pass_to_later_stages_and_exports(tmp_path, capsys):
    folder = write_model(tmp_path / "model", num_hidden_layers=1, chat=False, vocab_size=34)
    tokenizer = lm.data.Tokenizer(folder).pretrained
    tokenizer.add_special_tokens({"additional_special_tokens": ["<over>"]})
    tokenizer.save_pretrained(folder)
    Path("chat.jinja").write_text("{% for m in messages %}{{ m.content }}<over> {% endfor %}")
    result = jaxppo.train(tiny_stage("sft", folder, chat_template="chat.jinja"))
    Path("chat.jinja").unlink()
    for place in (result.run_dir, jaxppo.load(result.run_dir).save_pretrained("out")):
        with tiny_rlhf(place, prompts=[CHATS[0]["messages"][:1]], stop_tokens=()).build() as task:
            assert task.collector.sampler.stop_tokens == (0, 33)
            assert "'hi<over> '" in task.hooks.reporting.overview["example"]


def test_the_supervised_term_in_ppo_is_the_fine_tuning_loss(model):
    config = tiny_rlhf(model, supervised_data=CHATS[:4], supervised_coef=0.5, temperature=0.7)
    task, variables, rollout, _ = first_rollout(config, disturb=0.05)
    batch, without = (
        task.learner.prepare(rollout),
        config.replace(supervised_data=None, supervised_coef=1.0),
    )
    gradient, metrics = jax.jit(task.learner.gradient)(variables, batch)
    with without.build() as plain:
        rest = jax.jit(plain.learner.gradient)(variables, batch)[0]["actor"]
    with tiny_stage("sft", model, data=CHATS[:4]).build() as tuning:
        rows = first_batch(tuning)[1]
    loss, expected = jax.jit(
        jax.value_and_grad(
            lambda x: plain_loss("sft", tuning.policy, variables.replace(params=x), rows)
        )
    )(variables.params)
    assert metrics["loss/supervised"] == pytest.approx(float(loss), rel=1e-4)
    added = jax.tree.map(lambda a, b: (a - b) / 0.5, gradient["actor"], rest)
    chex.assert_trees_all_close(added, expected["actor"], atol=1e-4)


def test_a_toml_file_flags_a_sweep_and_its_plot(model, capsys):
    Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in PAIRS))
    fields = {
        "stage": "dpo",
        "model": str(model),
        "data": "pairs.jsonl",
        "eval_data": "pair?.jsonl",
    }
    Path("a.toml").write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in fields.items()))
    flags = ["a.toml", "--batch-size", "4", "--devices", "1", "--learning-rate", "1e-2"]
    assert main(["train", *flags, "--dry-run", "--lora.rank", "2"]) == 0
    assert "LoRA of rank 2" in capsys.readouterr().out
    assert main(["sweep", *flags, "--grid", "beta=0.01,0.5", "--run-dir", "sweep"]) == 0
    summary = json.loads(Path("sweep/summary.json").read_text())
    timid, bold = summary["rows"]
    assert (summary["metric"], bold["unfinished"]) == ("eval/loss", 0)
    assert bold["mean"] < timid["mean"] < math.log(2)
    assert b"Held-out accuracy" in jaxppo.plot("sweep", format="svg")[0].read_bytes()
    Path("a.toml").write_text('model = "m"\ndata = "d"')
    assert main(["train", "a.toml"]) == 1
    assert 'stage = "sft"' in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"epochs": 2}, "passes sets the length"),
        ({"passes": 0}, "passes is 0"),
        ({"max_length": 129}, "only 128 positions"),
        ({"columns": {"question": "prompt"}}, "from our names to the data's"),
        ({"eval_every": 2}, "eval_data is None"),
        ({"batch_size": 3, "devices": 2}, "among 2 devices"),
        ({"loss": lambda chosen, rejected, beta: jnp.zeros(2)}, "one number for a pair"),
    ],
)
def test_mistakes_are_named_and_leave_nothing_behind(model, fields, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxppo.train(tiny_stage("dpo", model, **fields))
    assert not Path("runs").exists()
