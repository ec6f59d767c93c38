"""What comes out of a run: the agent, `load`, `jaxppo eval` and `jaxppo export`."""

import contextlib
import copy
import json
import pickle
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from rlhf_runs import tiny_rlhf, vowels
from tiny_models import load, write_model

import jaxppo
from jaxppo import lm
from jaxppo.cli import main
from jaxppo.lm.data.tokenizer import Tokenizer
from jaxppo.lm.models.generation import generate

TEXTS = ["k", "the end", "me"]


@pytest.fixture(scope="module")
def run(model, judge, tmp_path_factory):
    """A LoRA run, all of whose paths were relative to a folder that the tests are not in."""
    with contextlib.chdir(tmp_path_factory.mktemp("elsewhere")):
        Path("held_out.txt").write_text("\n".join(TEXTS))
        config = tiny_rlhf(
            shutil.copytree(model, "model"),
            reward=lm.RewardModel(shutil.copytree(judge, "judge")),
            lora=lm.LoRA(rank=2),
            learning_rate=0.03,
            eval_prompts="held_out.txt",
            eval_samples=2,
            run_dir=Path("run").absolute(),
        )
        return jaxppo.train(config)


def greedy(folder):
    tokenizer, options = Tokenizer(folder), {"max_new_tokens": 5, "temperature": 0.0}
    stops, prompts = tokenizer.stop_tokens([".", ",", ":"]), tokenizer.encode_prompts(TEXTS, 8)
    out, _ = generate(*load(folder), *prompts[:2], jax.random.key(0), stop_tokens=stops, **options)
    return tokenizer.decode(out.tokens, out.mask, stop_tokens=stops)


def test_trained_loaded_and_exported_agents_agree(run, model, capsys):
    texts = run.agent.generate(TEXTS, temperature=0)
    assert jaxppo.load(run.run_dir).generate(TEXTS, temperature=0) == texts
    assert main(["export", str(run.run_dir), "out"]) == 0
    assert capsys.readouterr().out == "exported to out\n"
    assert greedy("out") == texts != greedy(model)
    assert run.agent.reference.generate(TEXTS, temperature=0) == greedy(model)


def test_generate_takes_one_prompt_or_many(run):
    agent, chat = run.agent, [{"role": "user", "content": "hi"}]
    assert agent.generate("k", temperature=0) == agent.generate(TEXTS, temperature=0)[0]
    assert [agent.generate(chat, seed=1)] == agent.generate([chat], seed=1)
    assert agent.generate([]) == []
    many = agent.generate(["k"] * 11, seed=1)
    assert len(many) == 11 and many == agent.generate(["k"] * 11, seed=1)
    assert agent.generate(["k"] * 11) != agent.generate(["k"] * 11)
    with pytest.warns(UserWarning, match="1 of the prompts kept only their last 123 tokens"):
        agent.generate("a" * 200)
    for arguments, message in {
        (("a", ""),): "index 1: the prompt is empty",
        ("a", 0): "max_new_tokens is 0",
        ("a", 128): "128 positions",
        ("a", 1, -1): "temperature is -1",
        ("a", 1, float("inf")): "temperature is inf",
    }.items():
        with pytest.raises(ValueError, match=message):
            agent.generate(*arguments)


def test_eval_repeats_the_runs_own_evaluation(run, capsys):
    assert main(["eval", str(run.run_dir), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["prompts"] == [text for text in TEXTS for _ in range(2)]
    assert report["mean_return"] == pytest.approx(run.history["eval/return"][-1], abs=1e-5)
    assert report["mean_kl"] == pytest.approx(run.history["eval/kl"][-1], abs=1e-4)
    assert main(["eval", str(run.run_dir), "--checkpoint", "reference"]) == 0
    assert "KL 0.00, length" in capsys.readouterr().out.replace("-0.00", "0.00")


def test_a_whole_model_with_a_reward_in_python(model, capsys):
    trained = jaxppo.train(tiny_rlhf(model, run_dir="run")).agent
    agent = jaxppo.load("run")
    jax.tree.map(np.testing.assert_array_equal, agent.params, trained.params)
    report = agent.evaluate(TEXTS, vowels, samples=2)
    assert report.returns.tolist() == pytest.approx(vowels(None, report.completions))
    assert abs(report.mean_kl) > 0.01

    assert main(["eval", "run"]) == 1
    assert "--prompts" in capsys.readouterr().err
    Path("few.txt").write_text("\n".join(TEXTS))
    assert main(["eval", "run", "--prompts", "few.txt"]) == 0
    printed = capsys.readouterr()
    assert printed.out.startswith("KL ") and "Python code" in printed.err


def test_an_agent_keeps_its_prompt_column_and_refuses_another_reference(model):
    rows = [{"q": "go", "text": "not this"}]
    jaxppo.train(tiny_rlhf(model, prompts=rows, prompt_column="q", run_dir="run"))
    assert jaxppo.load("run").evaluate(rows).prompts == ["go"]
    other = jaxppo.load("run", model=write_model("other", num_hidden_layers=1, seed=1))
    with pytest.raises(ValueError, match="not those that the run started from"):
        other.evaluate(rows)


def test_an_export_replaces_only_an_export(run, judge):
    assert run.agent.save_pretrained("out") == run.agent.save_pretrained("out")
    with pytest.raises(ValueError, match="jaxppo did not export"):
        run.agent.save_pretrained(shutil.copytree(judge, "judge"))


def test_a_model_that_moved_can_be_named_but_no_other(run, model):
    record = Path(shutil.copytree(run.run_dir, "copy"), "run.json")
    record.write_text(record.read_text().replace("elsewhere", "gone"))
    with pytest.raises(FileNotFoundError, match=r"load\(\.\.\., model=\.\.\.\)"):
        jaxppo.load("copy")
    moved = jaxppo.load("copy", model=model)
    assert moved.generate(TEXTS, temperature=0) == run.agent.generate(TEXTS, temperature=0)
    with pytest.raises(ValueError, match="not those that the run started from"):
        jaxppo.load("copy", model=write_model("other", num_hidden_layers=1, seed=1))


def test_an_envs_policy_has_no_adapter_to_export(capsys):
    Path("run").mkdir()
    record = {"format_version": 1, "config": {"type": "Config"}, "agent": {"kind": "control"}}
    Path("run/run.json").write_text(json.dumps(record))
    assert main(["export", "run", "--adapter"]) == 1
    assert "no language model's" in capsys.readouterr().err


def test_a_copy_of_the_agent_writes_alike(run):
    expected = run.agent.generate(TEXTS, temperature=0)
    for twin in (pickle.loads(pickle.dumps(run.agent)), copy.deepcopy(run.agent)):
        assert twin.generate(TEXTS, temperature=0) == expected
