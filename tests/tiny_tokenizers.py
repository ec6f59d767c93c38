"""Small tokenizers of the three common kinds, which learn their pieces from a few words."""

import random
import re

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from jaxppo.lm.hub.model_files import import_transformers

KINDS = ("byte-level", "byte-fallback", "wordpiece")
SPECIAL = ["<unk>", "<s>", "</s>", "<|end|>", "<think>", "</think>"]
UNK, BOS, EOS, END, THINK, END_THINK = range(6)
COMMON = ["the", "film", "was", "good", "café", "фильм", "хорош", "映画", "فيلم", "12", "."]
RARE = ["良い", "फ़िल्म", "영화", "ภาพยนตร์", "🙂", "e\u0301", "Ωμέγα"]
"""A byte-fallback tokenizer has to spell these in bytes."""
TEMPLATE = (
    "{{ bos_token }}{% if tools %}tools {{ tools | tojson }}<|end|>{% endif %}"
    "{% for message in messages %}{{ message.role }} {{ message.content or message.tool_calls }}"
    "<|end|>{% endfor %}{% if enable_thinking is false %}<think></think>{% endif %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)


def random_text(rng: random.Random, most_words=12):
    words = rng.choices(COMMON + RARE, k=rng.randint(1, most_words))
    return "".join(rng.choice(["", " ", " ", " ", "  ", "\n"]) + word for word in words)


def make_tokenizer(kind, bos=False, eos=False, template=TEMPLATE):
    tokenizer = dict(zip(KINDS, (_byte_level, _byte_fallback, _wordpiece), strict=True))[kind]()
    start, end = "<s> " * bos, " </s>" * eos
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{start}$A{end}",
        pair=f"{start}$A{end} $B:1{' </s>:1' * eos}",
        special_tokens=[("<s>", BOS), ("</s>", EOS)],
    )
    tokenizer.add_special_tokens(SPECIAL)
    return import_transformers().PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=template,
        model_input_names=["input_ids", "attention_mask", *["token_type_ids"] * (kind == KINDS[2])],
    )


def byte_fallback_text(tokenizer, ids):
    """Worked out by hand, because for a stray byte transformers replaces its neighbours too."""
    pieces = filter(None, tokenizer.convert_ids_to_tokens(ids))
    data = b"".join(
        bytes.fromhex(x[3:5]) if x.startswith("<0x") else x.replace("▁", " ").encode()
        for x in pieces
    )
    return re.sub("[\udc80-\udcff]", "\ufffd", data.decode(errors="surrogateescape"))


def _numbered(pieces):
    return {piece: index for index, piece in enumerate(dict.fromkeys([*SPECIAL, *pieces]))}


def _bpe(alphabet, words, **options):
    merges = [(word[:i], word[i]) for word in words for i in range(1, len(word))]
    vocabulary = _numbered([*alphabet, *map("".join, merges)])
    return Tokenizer(models.BPE(vocabulary, list(dict.fromkeys(merges)), **options))


def _byte_level():
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    # The merges stop short of a word's last byte, so that tokens end within characters.
    words = [splitter.pre_tokenize_str(f" {word}")[0][0][:-1] for word in COMMON]
    tokenizer = _bpe(sorted(splitter.alphabet()), [*words, "aa"])
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    return tokenizer


def _byte_fallback():
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"".join(COMMON)]
    tokenizer = _bpe(alphabet, [*(f"▁{word}" for word in COMMON), "aa"], byte_fallback=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


def _wordpiece():
    letters = sorted({*"".join(COMMON + RARE), *"abcdefghijklmnopqrstuvwxyz"})
    vocabulary = _numbered([*COMMON, *letters, *(f"##{letter}" for letter in letters)])
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="<unk>"))
    tokenizer.normalizer = normalizers.BertNormalizer(strip_accents=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer
