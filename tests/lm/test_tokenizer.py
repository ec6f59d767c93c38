import pytest
import tokenizers
from tiny_models import STOP, write_config, write_model

from jaxppo.lm.data import Tokenizer, bucket
from jaxppo.lm.hub import model_files as hub

CHAT = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def tokenizer(tiny_folder):
    return Tokenizer(tiny_folder("llama"))


def test_few_buckets_cover_all_lengths_with_little_waste():
    assert sorted({bucket(n) for n in range(257)}) == [8, 16, 24, 32, 48, 64, 96, 128, 192, 256]
    assert all(n <= bucket(n) <= max(n + 7, 1.5 * n) for n in range(1, 5000))


def test_prompts_are_padded_on_the_left_and_long_ones_keep_their_end(tokenizer):
    batch = tokenizer.encode_prompts(["ab", f"a{STOP}", "abcdef"], max_length=4)
    assert batch.tokens.tolist() == [[0, 0, 2, 3], [0, 0, 2, 0], [4, 5, 6, 7]]
    assert batch.mask.astype(int).tolist() == [[0, 0, 1, 1], [0, 0, 1, 1], [1, 1, 1, 1]]
    assert batch.truncated.tolist() == [False, False, True]
    assert tokenizer.encode_prompts(["a" * 9], max_length=100).tokens.shape == (1, 16)


def test_chats_go_through_the_template(tokenizer, tmp_path):
    batch = tokenizer.encode_prompts([CHAT], 64)
    assert tokenizer.pretrained.decode(batch.tokens[batch.mask]) == f"user: hi{STOP}assistant:"
    with pytest.raises(ValueError, match="no chat template"):
        Tokenizer(write_model(tmp_path, "gpt2", chat=False)).encode_prompts([CHAT], 64)


def test_decoding_follows_the_mask_and_leaves_the_text_as_sampled(tokenizer):
    assert tokenizer.decode([[1, 2, 1, 28, 0, 3]], [[1, 1, 1, 1, 1, 0]], None, [0]) == [" a ."]


def test_a_sentencepiece_completion_keeps_its_first_space(tmp_path):
    pieces = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁so": 0, "▁good": 1}, "▁so"))
    pieces.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    pieces.decoder = tokenizers.decoders.Metaspace()
    hub.import_transformers().PreTrainedTokenizerFast(tokenizer_object=pieces).save_pretrained(
        tmp_path
    )
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.decode([[1]], [[True]], tokenizer.encode_prompts(["so"], 8)) == [" good"]


def test_stop_tokens_join_the_models_own(tokenizer):
    assert tokenizer.stop_tokens() == (0,)
    assert tokenizer.stop_tokens([".", 5]) == (0, 5, 28)
    with pytest.raises(ValueError, match=r"'ab' is \[2, 3\]"):
        tokenizer.stop_tokens(["ab"])


def test_an_empty_prompt_and_a_missing_tokenizer_are_errors(tokenizer, tmp_path):
    with pytest.raises(ValueError, match="no tokens"):
        tokenizer.encode_prompts([""], 8)
    with pytest.raises(FileNotFoundError, match=r"no tokenizer\.json"):
        Tokenizer(write_config(tmp_path, "gpt2"))
