"""Reward models against PyTorch transformers."""

import numpy as np
import peft
import pytest
import torch
import transformers
from tiny_models import letter_tokenizer, tiny_config, word_tokenizer
from tiny_tokenizers import END, make_tokenizer

from jaxppo.lm import RewardModel
from jaxppo.lm.models.families import DECODERS, ENCODERS
from jaxppo.lm.rewards import Scorer

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PROMPTS = ["the film was", "a", "the film was very bad and " * 150]
COMPLETIONS = [" very good.", " bad film", "good."]


def write_with_torch(folder, family, labels, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**tiny_config(family, labels, **settings))
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    (letter_tokenizer() if family in DECODERS else word_tokenizer()).save_pretrained(folder)
    return folder


def torch_logits(source, max_length):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, truncation_side="left")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source)
    texts = map(str.__add__, PROMPTS, COMPLETIONS)
    rows = [tokenizer.encode(text, truncation=True, max_length=max_length) for text in texts]
    return torch.cat([model(torch.tensor([row])).logits.detach() for row in rows])


@pytest.mark.parametrize("family", DECODERS | ENCODERS)
def test_tiny_classifiers(tmp_path, family):
    source = write_with_torch(tmp_path, family, ["x", "y", "z"])
    expected = torch_logits(source, 126 if family == "roberta" else 128)
    mix = {"p": RewardModel(source, "y"), "logit": RewardModel(source, "z", output="logit")}
    scores = Scorer(mix)(PROMPTS, COMPLETIONS)
    np.testing.assert_allclose(scores.parts["p"], expected.softmax(1)[:, 1], atol=1e-5)
    np.testing.assert_allclose(scores.parts["logit"], expected[:, 2], atol=1e-4)
    assert scores.truncated.tolist() == [False, False, True]


def test_multi_label_probabilities_are_sigmoids(tmp_path):
    kind = "multi_label_classification"
    source = write_with_torch(tmp_path, "roberta", ["x", "y"], problem_type=kind)
    scores = Scorer(RewardModel(source, "y"))(PROMPTS, COMPLETIONS)
    np.testing.assert_allclose(scores.total, torch_logits(source, 126).sigmoid()[:, 1], atol=1e-5)


def test_a_chat_whose_template_ends_with_the_pad_token(tmp_path):
    source = write_with_torch(tmp_path, "qwen3", ["score"])
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]
    ids = transformers.AutoTokenizer.from_pretrained(source).apply_chat_template(chat)["input_ids"]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source)
    score = Scorer(RewardModel(source))([chat[:1]], ["hello"]).total[0]
    assert score == pytest.approx(model(torch.tensor([ids])).logits.item(), abs=1e-4)


def test_sst2():
    scores = Scorer(RewardModel(SST2, "POSITIVE", output="logit", batch_size=2))
    np.testing.assert_allclose(
        scores(PROMPTS, COMPLETIONS).total, torch_logits(SST2, 512)[:, 1], atol=1e-4
    )


@pytest.mark.parametrize("family", ENCODERS)
def test_pairs_and_a_pad_token_within_the_text(tmp_path, family):
    tokenizer = make_tokenizer("wordpiece" if family == "bert" else "byte-level", True, True)
    source = write_with_torch(tmp_path, family, ["s"], vocab_size=len(tokenizer), pad_token_id=END)
    tokenizer.save_pretrained(source)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source)
    pair = "the film", "was<|end|> good"
    score = Scorer(RewardModel(source, text_pair=True))(pair[:1], pair[1:]).total[0]
    expected = model(**tokenizer(*pair, return_tensors="pt")).logits.item()
    assert score == pytest.approx(expected, abs=1e-4)


def test_a_real_cross_encoder():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    pairs = ["How many people live in Berlin?"] * 2, ["Berlin has 3.5 million people.", "No."]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        *pairs, padding=True, return_tensors="pt"
    )
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(name)(**inputs)
    scores = Scorer(RewardModel(name, text_pair=True))(*pairs).total
    np.testing.assert_allclose(scores, expected.logits.detach()[:, 0], atol=1e-4)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"use_rslora": True}),
        ("llama", {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}}),
        ("bert", {"bias": "all"}),
        ("distilbert", {"bias": "lora_only"}),
        ("roberta", {}),
    ],
)
def test_a_peft_adapter_beside_the_weights_and_a_score_at_eos(tmp_path, family, settings):
    source = write_with_torch(tmp_path, family, ["score"], pad_token_id=1)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(source)
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules="all-linear", **settings)
    model = peft.get_peft_model(base, config).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * parameter.requires_grad * torch.randn_like(parameter)
    model.save_pretrained(source)
    eos = family in DECODERS
    ids = transformers.AutoTokenizer.from_pretrained(source).encode("the film") + [0] * eos
    score = Scorer(RewardModel(source, append_eos=eos))(["the"], [" film"]).total[0]
    assert score == pytest.approx(model(torch.tensor([ids])).logits.item(), abs=1e-4)
