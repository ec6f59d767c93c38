"""What a language model learns at default settings: its end token, and steps of the full rate."""

import dataclasses
import json
import shutil
from pathlib import Path

import chex
import fused_kernel
import jax
import numpy as np
import padded
import pytest
from rlhf_runs import tiny_rlhf
from safetensors.numpy import load_file, save_file
from stage_runs import disturbed, tiny_stage
from stored_runs import FOLDER, KINDS
from tiny_models import STOP_ID, load, write_model

import jaxppo
from jaxppo import lm
from jaxppo._devices import sharding
from jaxppo.lm.data import TokenizationSettings, Tokenizer
from jaxppo.lm.models import head, read_architecture, token_rows
from jaxppo.lm.models.generation import generate
from jaxppo.lm.stages.report import Report, pass_rate_metrics

ROWS = [{"prompt": "a", "completion": "b"}] * 4


def chance_of_the_end(folder):
    model, params = load(folder)
    tokens = np.array(Tokenizer(folder).ids_of(["ab"]))
    hidden = jax.jit(padded.hidden_states, static_argnums=0)(model, params, tokens, tokens >= 0)
    return jax.nn.softmax(head.logits(model, params, hidden[0, -1]))[STOP_ID]


@pytest.mark.parametrize("tied", [True, False])
def test_lora_teaches_an_end_token_whose_row_nine_others_share(tied):
    base = write_model("base", num_hidden_layers=1, tie_word_embeddings=tied, vocab_size=42)
    tensors = load_file(base / "model.safetensors")
    table = tensors["model.embed_tokens.weight" if tied else "lm_head.weight"]
    table[-9:] = table[STOP_ID]
    save_file(tensors, base / "model.safetensors")
    config = tiny_stage("sft", base, data=ROWS, lora=lm.LoRA(), passes=60, learning_rate=0.02)
    jaxppo.train(config.replace(run_dir="run"))
    agent = jaxppo.load("run")
    assert agent.generate(["ab"] * 8, 4, seed=0) == [""] * 8
    for folder in ("run", agent.save_pretrained("merged"), agent.save_adapter("adapter")):
        assert chance_of_the_end(folder) > 0.99  # Without its row, it cannot pass 0.1.


@pytest.mark.parametrize(("path", "shards"), [("cpu", 1), ("fused", 2)])
def test_trained_rows_act_and_learn_as_rows_of_the_tables(model, path, shards):
    architecture, base = load(model)
    tokens = [0, 4, 9]
    architecture = dataclasses.replace(architecture, trained_tokens=tuple(tokens))
    rows = disturbed(token_rows.init_rows(architecture), 0.5)[token_rows.ROWS]
    mesh = sharding.make_mesh(shards, shards)
    base, rows = jax.device_put((base, rows), sharding.by_parameter((base, rows), mesh))
    ids, mask = np.array([[4, 9, 1], [2, 4, 4]]), np.ones((2, 3), bool)

    def beside(rows):
        return base | {token_rows.ROWS: rows}

    def merged(rows):
        return base | {name: base[name].at[np.array(tokens)].add(x) for name, x in rows.items()}

    def measures(attach, rows):
        def loss(rows):
            hidden = padded.hidden_states(architecture, attach(rows), ids, mask).reshape(6, -1)
            targets, counts = np.array([9, 0, 3, 4, 4, 7]), np.full(shards, 6 // shards)
            scores = head.log_prob_and_entropy(
                architecture, attach(rows), hidden, targets, counts, 0.7
            )
            return (scores[0] + 0.3 * scores[1]).sum()

        key = jax.random.key(0)
        decoded = generate(architecture, attach(rows), ids, mask, key, max_new_tokens=4)[0]
        return jax.jit(jax.value_and_grad(loss))(rows), decoded

    with fused_kernel.on(path):
        chex.assert_trees_all_close(measures(beside, rows), measures(merged, rows), atol=1e-4)


def test_a_run_takes_on_adapters_that_had_no_rows(model):
    plain = lm.LoRA(2, added_tokens=False)
    first = jaxppo.train(tiny_stage("sft", model, data=ROWS, lora=plain, run_dir="first"))
    config = tiny_stage("sft", model, data=ROWS, lora=lm.LoRA(2), learning_rate=0.0)
    with pytest.warns(jaxppo.TrainingWarning, match="added_tokens"):
        actor = jaxppo.train(config.replace(init_from="first")).agent.params["actor"]
    chex.assert_trees_all_equal(actor["layers"], first.agent.params["actor"]["layers"])
    assert not any(x.any() for x in actor[token_rows.ROWS].values())


def first_step(task):
    """Of a gradient of 1e-6, as a share of the rate."""
    adam, gradient = task.learner.optimizer, {"x": np.float32([1e-6])}
    return -adam.update(gradient, adam.init(gradient), gradient)[0]["x"].item()


def test_adams_epsilon_is_trls_but_a_stored_run_keeps_its_own(model):
    for config in (tiny_rlhf(model), *(tiny_stage(x, model) for x in lm.STAGES)):
        with config.build() as task:
            assert first_step(task) == pytest.approx(1 / 1.01, rel=1e-3)
    with jaxppo.Config(env="CartPole-v1", total_steps=10_000).build() as task:
        assert first_step(task) == pytest.approx(1 / 11, rel=1e-3)
    shutil.unpack_archive(FOLDER / "format-1/lora.zip")
    with KINDS["lora"](3).build() as task:
        assert first_step(task) == pytest.approx(1 / 11, rel=1e-3)
        assert not task.policy.model.trained_tokens


def test_a_run_that_began_earlier_keeps_a_tied_head_under_an_adapter():
    base = write_model("base", num_hidden_layers=1, tie_word_embeddings=True)
    config = {"peft_type": "LORA", "modules_to_save": ["embed_tokens"]}
    (base / "adapter_config.json").write_text(json.dumps(config))
    table = {"base_model.model.model.embed_tokens.weight": np.ones((33, 16), "f")}
    save_file(table, base / "adapter_model.safetensors")
    assert not read_architecture(TokenizationSettings().open(base)).tied_head
    model, params = load(TokenizationSettings(edition=1).open(base))
    assert model.tied_head and (params["embedding"] == 1).all()


def test_an_adapter_that_peft_would_score_elsewhere_is_refused():
    base = write_model("base", num_hidden_layers=1, pad_token_id=None)
    jaxppo.train(tiny_stage("reward", base, lora=lm.LoRA(2), run_dir="run", passes=0.1))
    record = json.loads(Path("run/run.json").read_text())
    record["agent"]["reading"]["edition"] = 1  # Such a run took EOS for the pad token.
    Path("run/run.json").write_text(json.dumps(record))
    with pytest.raises(ValueError, match="pad_token_id=0, but PEFT would take None"):
        jaxppo.load("run").save_adapter("out")
    assert not Path("out/adapter_config.json").exists()


def test_an_adapter_whose_base_has_changed_is_refused():
    base = write_model("base", num_hidden_layers=1, pad_token_id=None)
    agent = jaxppo.train(tiny_stage("reward", base, lora=lm.LoRA(2), passes=0.1)).agent
    write_model(base, num_hidden_layers=1, pad_token_id=None, seed=1)
    with pytest.raises(ValueError, match="not those that the run started from"):
        agent.save_adapter("out")


def test_completions_that_are_all_cut_get_a_warning(model):
    with tiny_rlhf(model, iterations=9).build() as task:
        warned = []
        checks = task.hooks.reporting.checks(task, task.config, lambda _, text: warned.append(text))
    for iteration, cut in enumerate([8, 8, 7, 8, 8, 8], 1):
        assert not warned
        for check in checks:
            check(iteration, {"episode/count": 8, "episode/unfinished": cut})
    assert len(warned) == 1 and "cut at max_new_tokens (5)" in warned[0]


def report_of(**parts):
    parts = {name: np.float32(x) for name, x in parts.items()}
    none, texts = np.zeros(4, bool), ["a"] * 4
    return Report(texts, texts, sum(parts.values()), parts, none, none, none, none, none)


@pytest.mark.parametrize(
    ("right", "rate"),
    [([0, 1, 0, 0], 0.25), ([0, 2, 2, 0], 0.5), ([-1, 1, 1, 1], 0.75), ([0, 0.1, 1, 0], 0.25)],
)
def test_each_reward_that_passes_or_fails_has_its_pass_rate(right, rate):
    report = report_of(form=[0.5, 0.5, 0, 0.5], right=right, tone=[0.1, 0.2, 0.3, 0.6])
    logged = pass_rate_metrics(report)
    assert (logged["eval/pass_at_1/form"], logged["eval/pass_at_1/right"]) == (0.75, rate)
    for shown in ("form: pass@1 0.750", f"right: pass@1 {rate:.3f}", "tone: mean 0.300"):
        assert shown in logged["eval/passing"] and shown in str(report)


def test_partial_credit_alone_is_no_pass():
    assert not pass_rate_metrics(report_of(score=[0, 0.1, 0.1, 0]))
