"""Top-k, top-p, stop strings and pass@k, against plain loops."""

import dataclasses
import itertools
import json

import jax
import numpy as np
import pytest
from rlhf_runs import PROMPTS, tiny_rlhf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import jaxppo
from jaxppo import lm
from jaxppo.cli import main
from jaxppo.lm.data.decoding import Decoding
from jaxppo.lm.hub import model_files
from jaxppo.lm.models.token_sampling import StopStrings, TopKTopP, sample


@pytest.mark.parametrize(("k", "p"), [(1, None), (7, None), (None, 0.6), (20, 0.9), (999, 1.0)])
def test_top_k_and_top_p_keep_what_sorting_does(k, p):
    weights = np.exp(np.random.default_rng(0).normal(0, 3, (5, 300))).astype("f")
    weights /= weights.max(axis=1, keepdims=True)
    for row, kept in zip(weights, TopKTopP(k, p)(weights), strict=True):
        order = np.argsort(-row)[:k]
        before = np.cumsum(row[order], dtype=float) - row[order]
        expected = order if p in (None, 1) else order[before < p * row[order].sum()]
        assert set(np.flatnonzero(kept)) == set(expected)


def test_top_p_samples_in_proportion_and_scores_by_the_whole_softmax():
    chances = np.array([0.1, 0.5, 0.15, 0.25])
    logits, keys = np.log(np.tile(chances, (4000, 1))), jax.random.split(jax.random.key(0), 4000)
    tokens, log_prob = sample(logits.astype("f"), keys, TopKTopP(top_p=0.7))
    np.testing.assert_allclose(np.bincount(tokens) / 4000, [0, 2 / 3, 0, 1 / 3], atol=0.025)
    np.testing.assert_allclose(log_prob, np.log(chances[tokens]), atol=1e-6)


@pytest.mark.parametrize("strings", [["aab"], ["abab", "bb"], ["é", "ca"], ["abc", "b"]])
def test_the_automaton_finds_what_a_search_does(strings):
    spellings = [b"a", b"b", b"c", b"ab", b"ba", b"aabc", b"", b"\xc3", b"\xa9a"]
    automaton, tokens = (
        StopStrings.of(strings, spellings),
        np.random.default_rng(0).integers(9, size=(300, 6)),
    )
    state = np.zeros(300, np.int32)
    for time in range(6):
        state, stopped = automaton.after(state, tokens[:, time])
        texts = [b"".join(spellings[x] for x in row[: time + 1]) for row in tokens]
        assert stopped.tolist() == [any(x.encode() in text for x in strings) for text in texts]


def test_half_a_character_is_spelled_as_its_bytes():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({x: n for n, x in enumerate(alphabet)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    pretrained = model_files.import_transformers().PreTrainedTokenizerFast(tokenizer_object=inner)
    spellings, text = Decoding(pretrained).spellings(258), "é 答\n🙂"
    assert b"".join(spellings[x] for x in pretrained.encode(text)) == text.encode()
    assert spellings[256:] == [b"", b""]


def pass_at(k, right):
    blank = dict.fromkeys(field.name for field in dataclasses.fields(lm.Report))
    scores = {"returns": right.ravel().astype("f"), "samples": right.shape[1]}
    return lm.Report(**blank | scores).pass_at(k)


def test_pass_at_k_is_the_share_of_subsets_that_hold_a_right_one():
    right = np.random.default_rng(0).random((30, 6)) < 0.25
    for k in (1, 2, 6):
        subsets = [any(x) for row in right for x in itertools.combinations(row, k)]
        assert pass_at(k, right).estimate == pytest.approx(np.mean(subsets))
    # Newcombe's (1998) worked example of Wilson's interval: 81 of 263.
    assert pass_at(1, np.arange(263)[:, None] < 81)[1:] == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert pass_at(1, np.zeros((20, 1), bool)) == pytest.approx((0, 0, 0.1611), abs=1e-4)


def has_a(completions):
    return ["a" in text for text in completions]


@pytest.fixture(scope="module")
def result(model, tmp_path_factory):
    config = tiny_rlhf(
        model,
        reward=has_a,
        stop_tokens=(),
        stop_strings=["e", "ab", "oo"],
        max_new_tokens=24,
        generation_batch_size=4,
        eval_prompts=PROMPTS,
        eval_samples=4,
        eval_temperature=2.0,
        eval_top_k=20,
        eval_top_p=0.9,
        run_dir=tmp_path_factory.mktemp("run") / "run",
    )
    return jaxppo.train(config)


def test_a_stop_string_ends_the_same_sample_early_also_in_a_loaded_agent(result):
    agent = jaxppo.load(result.run_dir)
    whole = agent.generate(PROMPTS * 3, seed=1, stop_strings=[])
    ends = [min(x.index(s) + len(s) if s in x else 99 for s in ("e", "ab", "oo")) for x in whole]
    assert agent.generate(PROMPTS * 3, seed=1) == [x[:n] for x, n in zip(whole, ends, strict=True)]
    assert min(ends) < 10


def test_evaluation_logs_pass_at_k_and_the_command_repeats_it(result, capsys):
    main(["eval", str(result.run_dir), "--json"])
    right = np.reshape(has_a(json.loads(capsys.readouterr().out)["completions"]), (10, 4))
    logged = {name: x[-1] for name, x in result.history.items()}
    assert logged["eval/pass_at_1"] == pytest.approx(right.mean())
    assert logged["eval/pass_at_4"] == pytest.approx(right.any(axis=1).mean())
    assert logged["eval/pass_at_4_low"] <= logged["eval/pass_at_4"] <= logged["eval/pass_at_4_high"]


def test_a_typed_backslash_is_pointed_out():
    with pytest.warns(UserWarning, match="not a new line"):
        tiny_rlhf("model", stop_strings=[r"\n"])


def test_the_likeliest_token_alone_is_greedy(result):
    greedy = result.agent.generate(PROMPTS, temperature=0)
    assert result.agent.generate(PROMPTS, top_k=1) == greedy


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_p": 0}, "above 0"),
        ({"stop_strings": [""]}, "empty"),
        ({"stop_strings": "a" * 257}, "256"),
    ],
)
def test_bad_sampling_is_refused(result, options, message):
    with pytest.raises(ValueError, match=message):
        result.agent.generate("a", **options)
