"""Random rows in several scripts become the tokens, and the text, that transformers gives."""

import itertools
import random
import re

import pytest
from tiny_tokenizers import (
    BOS,
    END,
    EOS,
    KINDS,
    SPECIAL,
    byte_fallback_text,
    make_tokenizer,
    random_text,
)

from jaxppo.lm.data.prompts import load_prompts
from jaxppo.lm.data.tokenization_settings import TokenizationSettings
from jaxppo.lm.data.tokenizer import Tokenizer
from jaxppo.lm.hub.model_files import import_transformers

TOOLS = [{"type": "function", "function": {"name": "film"}}]
ROOM = 10_000


class Case:
    def __init__(self, folder, kind, bos, eos):
        make_tokenizer(kind, bos, eos).save_pretrained(folder)
        self.folder, self.kind, self.bos, self.eos = folder, kind, bos, eos
        self.ours = Tokenizer(folder)
        auto = import_transformers().AutoTokenizer
        self.theirs = auto.from_pretrained(folder, truncation_side="left")
        ids = self.theirs.encode("the")
        assert (ids[0] == BOS, ids[-1] == EOS) == (bos, eos)

    def text(self, ids):
        return self.theirs.decode(ids, clean_up_tokenization_spaces=False)

    def bare(self, text):
        return self.theirs.encode(text, add_special_tokens=False)

    def scored(self, prompt, completion, limit=ROOM, pair=False, eos=False):
        return self.ours.encode_scored(prompt, completion, limit, pair=pair, eos=eos)


@pytest.fixture(
    scope="module",
    params=list(itertools.product(KINDS, [False, True], [False, True])),
    ids=lambda x: x[0] + "-bos" * x[1] + "-eos" * x[2],
)
def case(request, tmp_path_factory):
    return Case(tmp_path_factory.mktemp("tokenizer"), *request.param)


def draws(count=30):
    return map(random.Random, range(count))


def random_chat(rng):
    roles = ["system", "user", "assistant", "user"][rng.randrange(2) : rng.choice([2, 4])]
    return [{"role": role, "content": random_text(rng, 4)} for role in roles]


def test_a_prompt_has_the_tokenizers_opening_and_no_closing(case):
    for rng in draws():
        text, limit = random_text(rng), rng.randint(2, 40)
        ids = case.theirs.encode(text, truncation=True, max_length=limit + case.eos)
        encoded = case.ours.encode_prompt(text, limit)
        assert encoded.ids == ids[: len(ids) - case.eos]
        assert encoded.truncated == (len(case.bare(text)) + case.bos > limit)


def test_a_chat_and_its_rendered_text_have_one_bos_also_when_truncated(case):
    for rng in draws():
        chat, limit = random_chat(rng), rng.choice([2, 9, ROOM])
        options = {"add_generation_prompt": True, "return_dict": False}
        first, *rest = case.theirs.apply_chat_template(chat, **options)
        rendered = case.theirs.apply_chat_template(chat, tokenize=False, **options)
        assert first == BOS
        for prompt in (chat, rendered):
            assert case.ours.encode_prompt(prompt, limit).ids == [BOS, *rest[1 - limit :]]


def test_the_configs_and_the_rows_arguments_reach_policy_and_reward_model(case):
    for rng in draws(8):
        chat, answer = random_chat(rng), random_text(rng)
        choices = [{}, {"enable_thinking": False}, {"enable_thinking": True}]
        config, own, tools = rng.choice(choices), rng.choice(choices), rng.choice([None, TOOLS])
        row = {"messages": chat, "chat_template_kwargs": own, "tools": tools}
        (prompt,) = load_prompts([row]).prompts
        ours = Tokenizer(case.folder, tokenization=TokenizationSettings(config))
        options = config | own | {"tools": tools, "return_dict": False}
        expected = case.theirs.apply_chat_template(chat, add_generation_prompt=True, **options)
        assert ours.encode_prompt(prompt, ROOM).ids == expected
        whole = [*chat, {"role": "assistant", "content": answer}]
        first, *rest = case.theirs.apply_chat_template(whole, **options)
        for limit in (5, ROOM):
            scored = ours.encode_scored(prompt, answer, limit, pair=False, eos=False)
            assert scored.ids == [first, *rest[1 - limit :]]


def test_a_reward_model_reads_one_text_with_all_that_its_tokenizer_adds_once(case):
    for rng in draws():
        prompt, completion, limit = random_text(rng), random_text(rng), rng.randint(4, 80)
        expected = case.theirs.encode(prompt + completion, truncation=True, max_length=limit)
        assert case.scored(prompt, completion, limit).ids == expected
        whole = case.theirs.encode(prompt + completion)
        assert case.scored(prompt, completion, eos=True).ids == whole + [EOS] * (not case.eos)
        spelled = case.bare(f"<s>{prompt}{completion}</s>")
        assert case.scored(f"<s>{prompt}", f"{completion}</s>", eos=True).ids == spelled
        ended = case.scored(prompt, completion, limit, eos=True).ids
        assert len(ended) <= limit and ended[-2:] == [case.bare(prompt + completion)[-1], EOS]


def test_a_pair_has_its_types_and_loses_the_start_of_its_longer_text(case):
    for rng in draws():
        prompt, completion = random_text(rng), rng.choice(["", random_text(rng)])
        limit = rng.randint(6, 60)
        expected = case.theirs([prompt], [completion], truncation=True, max_length=limit)
        encoded = case.scored(prompt, completion, limit, pair=True)
        assert [encoded.ids] == expected["input_ids"]
        assert [encoded.types] == expected.get("token_type_ids", [[0] * len(encoded.ids)])


def test_a_completion_is_what_its_tokens_add_to_the_prompts_text(case):
    for rng in draws(60):
        prompt = random_text(rng) + rng.choice(["", "", "<|end|>"])
        parts = [random_text(rng, 3), rng.choice(["", *SPECIAL[3:]]), random_text(rng, 3)]
        written = "".join(rng.sample(parts, 3)) + "."
        ids = case.bare("<s>" + written)[1:]
        batch, stop = case.ours.encode_prompts([prompt], ROOM), rng.choice([[], [EOS], [END]])
        before = batch.tokens[batch.mask].tolist()
        tokens, mask = [[*ids, *stop, 9]], [[1] * len(ids + stop) + [0]]
        (text,) = case.ours.decode(tokens, mask, batch, (EOS, END))
        assert case.text(before) + text == case.text(before + ids)
        assert text == written or case.kind == "wordpiece"  # That kind keeps no white space.


def test_any_tokens_at_all_decode_as_transformers_decodes_them(case):
    batch = case.ours.encode_prompts(["the 🙂"], ROOM)
    for rng in draws():
        ids = rng.choices(range(len(case.theirs) + 3), k=8)  # A model may pad its vocabulary.
        (text,) = case.ours.decode([ids], [[1] * 8], batch)
        if case.kind == "byte-fallback":
            assert text == byte_fallback_text(case.theirs, ids)
        else:
            assert "<s>" + text == case.text([BOS, *ids])


def test_a_completion_that_ends_within_a_character_keeps_its_whole_ones(case):
    if case.kind == "wordpiece":
        pytest.skip("Its tokens are whole characters.")
    batch, written = case.ours.encode_prompts(["the"], ROOM), "ภาพ🙂영화"
    ids, data = case.bare("<s>" + written)[1:], written.encode()
    assert len(ids) == len(data)
    for start, end in itertools.combinations(range(len(ids) + 1), 2):
        (text,) = case.ours.decode([ids[start:end]], [[1] * (end - start)], batch)
        expected = data[start:end].decode(errors="replace")
        assert re.sub("\ufffd+", "?", text) == re.sub("\ufffd+", "?", expected)


def test_a_long_text_has_the_same_end_as_if_it_were_tokenised_whole(case):
    rng = random.Random(0)
    words = "".join(random_text(rng) for _ in range(1000))
    for text in (f"<s>{words}", "<s>" + "a" * 30_001, f"<s>{words}{' ' * 25_000}the film"):
        first, *rest = case.bare(text)
        assert case.ours.encode_prompt(text, 8).ids == [first, *rest[-7:]]


def test_runs_that_stored_no_tokenization_settings_get_all_that_a_tokenizer_adds(case):
    old = Tokenizer(case.folder, tokenization=TokenizationSettings.from_record({}))
    for rng in draws(10):
        text, chat, limit = "<s>" + random_text(rng), random_chat(rng), rng.choice([5, ROOM])
        expected = case.theirs.encode(text, truncation=True, max_length=limit)
        assert old.encode_prompt(text, limit).ids == expected
        (prompt,) = load_prompts([{"messages": chat, "tools": TOOLS}]).prompts
        ids = case.theirs.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        assert old.encode_prompt(prompt, limit).ids == ids[-limit:]
        plain = case.theirs.decode(ids, skip_special_tokens=True)
        assert old.decode([ids], [[1] * len(ids)]) == [plain]
