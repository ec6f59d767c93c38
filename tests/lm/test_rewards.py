import dataclasses
import json

import jax
import numpy as np
import padded
import pytest
from tiny_models import load, write_model
from tiny_tokenizers import make_tokenizer

from jaxppo.lm import RewardModel, Weighted
from jaxppo.lm.data import Input, TokenizationSettings, Tokenizer
from jaxppo.lm.models import classify, pack_texts
from jaxppo.lm.rewards import Scorer, critic_architecture, load_critic

CHAT = [{"role": "user", "content": "the film"}]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return write_model(folder, "bert", labels=["bad", "good"], max_position_embeddings=512)


@pytest.fixture(scope="module")
def scoring_decoder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("scorer"), "llama", labels=["score"])


def logits_of(folder, ids):
    model, params = load(folder, head="score")
    return padded.logits_of_one_text(model, params, ids)


def length(prompts, completions):
    return [len(text) for text in completions]


def test_a_reward_model_is_plain_data_until_it_is_used(tmp_path):
    reward = RewardModel(tmp_path / "not yet there", label="good")
    assert RewardModel(**json.loads(json.dumps(dataclasses.asdict(reward)))) == reward


def test_text_is_scored_through_the_reward_models_own_vocabulary(encoder):
    bad, good = logits_of(encoder, [0, 4, 5, 6, 7, 2])  # [CLS] the film was good [SEP]
    mix = {"p": RewardModel(encoder, "good"), "logit": RewardModel(encoder, 0, output="logit")}
    scores = Scorer(mix)(["the fi", CHAT], ["lm was good", "was good"])
    np.testing.assert_allclose(scores.parts["p"], 1 / (1 + np.exp(bad - good)), atol=1e-5)
    np.testing.assert_allclose(scores.parts["logit"], bad, atol=1e-5)


def test_975_tokens_with_room_for_512_keep_their_end_and_are_counted(encoder):
    scorer = Scorer(RewardModel(encoder, "good", batch_size=1))
    prompts = ["a " * 463 + "b " * 508, "b " * 508, "b " * 508]
    scores = scorer(prompts, ["very good", "very good", "very bad"])
    assert scores.truncated.tolist() == [True, False, False]
    assert scores.total[0] == scores.total[1] != scores.total[2]


@pytest.mark.parametrize("family", ["bert", "roberta", "gpt2", "llama"])
def test_texts_that_share_a_row_score_as_they_do_alone(family, tmp_path):
    model, params = load(write_model(tmp_path, family, labels=["a", "b"]), head="score")
    random = np.random.default_rng(0)
    texts = [random.integers(12, size=n).tolist() for n in (1, 24, 3, 9, 2, 2, 2, 14, 0)]
    packed = pack_texts(model, [Input(ids, [0] * len(ids)) for ids in texts], 24)
    logits = np.asarray(classify(model, params, packed))
    assert len(logits) == 4 and set(packed.text.flat) == {-1, *range(9)}
    for index in (0, 1, 3, 4):
        row, place = np.argwhere(packed.text == index)[0]
        alone = padded.logits_of_one_text(model, params, texts[index])
        np.testing.assert_allclose(logits[row, place], alone, atol=1e-4)


def test_batching_changes_no_score(scoring_decoder):
    texts = ["a" * 12, "b", "cab cab cab", "ab", "c c"]
    together = Scorer(RewardModel(scoring_decoder, batch_size=2))(texts, ["."] * 5).total
    alone = Scorer(RewardModel(scoring_decoder, batch_size=1))
    np.testing.assert_allclose(together, [alone([t], ["."]).total[0] for t in texts], atol=1e-5)


def test_a_chat_is_scored_through_the_template_and_a_critic_starts_there(scoring_decoder, tiny):
    reward, tokenizer = RewardModel(scoring_decoder), Tokenizer(scoring_decoder)
    trunk = critic_architecture(reward, tokenizer, tiny("llama")[0])
    params, head = load_critic(reward)
    batch = tokenizer.encode_prompts(["user: the film<|endoftext|>assistant: ok"], 64)
    hidden = jax.jit(padded.hidden_states, static_argnums=0)(trunk, params, *batch[:2])
    np.testing.assert_allclose(Scorer(reward)([CHAT], ["ok"]).total, hidden[:, -1] @ head, 1e-4)


def test_models_that_cannot_serve_are_refused(encoder, scoring_decoder, tiny_folder, tiny):
    with pytest.raises(ValueError, match="sees later tokens"):
        critic_architecture(RewardModel(encoder, "good"), Tokenizer(encoder), tiny("llama")[0])
    with pytest.raises(ValueError, match="different vocabularies"):
        critic_architecture(RewardModel(scoring_decoder), Tokenizer(encoder), tiny("llama")[0])
    with pytest.raises(ValueError, match=r"lack score\.weight"):
        Scorer(RewardModel(tiny_folder("llama"), label=0))(["a"], ["b"])
    with pytest.raises(ValueError, match="at most 512"):
        Scorer(RewardModel(encoder, "good", max_length=513))
    for label in (None, "POSITIVE", 2):
        with pytest.raises(ValueError, match=r"has the labels \['bad', 'good'\]"):
            Scorer(RewardModel(encoder, label))


def test_a_mix_weights_its_parts_and_gives_each_the_columns_it_takes():
    def correct(prompts, completions, answer):
        return np.array(completions) == np.array(answer)

    def count_columns(prompts, completions, **columns):
        return [len(columns)] * len(prompts)

    columns = {"answer": ["4", "6"], "id": [1, 2]}
    mix = {"right": correct, "long": Weighted(length, -0.25), "n": Weighted(count_columns, 0)}
    scores = Scorer(mix, columns)(["2+2", "3+3"], ["4", "66"], columns)
    assert scores.total.tolist() == [0.75, -0.5]
    parts = {name: part.tolist() for name, part in scores.parts.items()}
    assert parts == {"right": [1, 0], "long": [1, 2], "n": [2, 2]}
    with pytest.raises(TypeError, match=r"columns are \['id'\].*'answer'"):
        Scorer(correct, ["id"])


def test_a_function_cannot_change_the_prompts():
    def appending(prompts, completions):
        prompts[0].append({"role": "assistant", "content": completions[0]})
        return [len(prompts[0])]

    assert [Scorer(appending)([CHAT], ["x"]).total[0] for _ in range(2)] == [2, 2]


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ([1.0, np.nan], "nan for the prompt 'second'"),
        (np.array([-np.inf, 1.0]), "-inf for the prompt 'first'"),
        ([1.0, 1e39], "prompt 'second'"),
        (["1", "2"], "'1' for the prompt 'first'"),
        (np.ones((2, 1)), r"\[1.0\] for the prompt 'first'"),
        ([1.0], "1 scores for 2 completions.*'first'"),
        (1.0, "1.0 for 2 completions"),
    ],
)
def test_bad_scores_name_the_prompt(returned, message):
    with pytest.raises(ValueError, match=message):
        Scorer(lambda prompts, completions: returned)(["first", "second"], ["a", "b"])


def test_what_is_no_reward_is_refused():
    with pytest.raises(TypeError, match=r"RewardModel\(name_or_folder\)"):
        Scorer("some/model")
    with pytest.raises(ValueError, match="at least one part"):
        Scorer({})
    with pytest.raises(ValueError, match="weight is nan"):
        Weighted(length, float("nan"))
    with pytest.raises(ValueError, match="output is 'logits'"):
        RewardModel("some/model", output="logits")


def test_a_decoder_scores_at_eos_unless_that_is_its_pad(tmp_path, scoring_decoder):
    folder = write_model(tmp_path, "llama", labels=["score"], pad_token_id=None)
    for source, ids in {folder: [2, 3, 0], scoring_decoder: [2, 3]}.items():
        score = Scorer(RewardModel(source, append_eos=True))(["a"], ["b"]).total
        np.testing.assert_allclose(score, logits_of(source, ids), atol=1e-5)
    assert abs(logits_of(folder, [2, 3, 0]) - logits_of(folder, [2, 3])) > 0.01


def test_a_pair_gives_an_encoder_its_token_types(tmp_path):
    tokenizer = make_tokenizer("wordpiece", bos=True, eos=True)
    marked = {"sbert_ce_default_activation_function": "torch.nn.Identity"}
    folder = write_model(tmp_path, "bert", labels=["score"], vocab_size=len(tokenizer), **marked)
    tokenizer.save_pretrained(folder)
    pair = tokenizer("the film", "was good", return_tensors="np")
    arrays = *load(folder, head="score"), pair.input_ids[0]
    score = Scorer(RewardModel(folder, text_pair=True))(["the film"], ["was good"]).total
    np.testing.assert_allclose(
        score, padded.logits_of_one_text(*arrays, pair.token_type_ids[0]), atol=1e-5
    )
    assert abs(score - padded.logits_of_one_text(*arrays)) > 1e-3
    assert Scorer(RewardModel(folder))(["the film"], ["was good"]).total == score
    earlier = Scorer(RewardModel(folder), tokenization=TokenizationSettings(edition=1))
    assert earlier(["the film"], ["was good"]).total != score


def test_tokens_beyond_a_reward_models_or_a_critics_embedding_are_refused(tmp_path, tiny, encoder):
    small = RewardModel(write_model(tmp_path, "llama", labels=["score"], vocab_size=10))
    with pytest.raises(ValueError, match=r"completion 'z' has the token 27.*only 10"):
        Scorer(small)(["a"], ["z"])
    with pytest.raises(ValueError, match=r"policy's 33 tokens.*only 10"):
        critic_architecture(small, Tokenizer(tmp_path), tiny("llama")[0])
    with pytest.raises(ValueError, match="no EOS token"):
        Scorer(RewardModel(encoder, "good", append_eos=True))
