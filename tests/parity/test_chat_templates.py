"""Generated chats against TRL, over every template that it ships.

docs/migrating.md lists the differences that these tests allow.
"""

import contextlib
import json
import zlib

import pytest
from parity.generated_chats import WORD, random_row, schema, tokenizer_for
from trl import chat_template_utils as trl_templates
from trl.data_utils import _tokenize, common_prefix_length

from jaxppo.lm.conversations.calls import Call, Reply, ResponseParser, call_id, make_call_parser
from jaxppo.lm.conversations.observations import ObservationEncoder
from jaxppo.lm.data import LossMasker, Tokenizer, chats, for_language_model, load_examples

PATHS = sorted(trl_templates._CHAT_TEMPLATES_DIR.glob("*.jinja"))
ROWS = 4
ROOM = 99_999
TOOLS = [schema("w1x"), schema("w9x")]
ANSWER = {"role": "assistant", "content": "w4x"}
USER = {"role": "user", "content": "a"}


def opened(path, folder):
    """TRL's tokenizer, and ours."""
    theirs = tokenizer_for(path.read_text(encoding="utf-8"))
    with contextlib.suppress(ValueError):  # TRL has none for some.
        trl_templates.add_response_schema(theirs)
    theirs.save_pretrained(folder)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return theirs, Tokenizer(folder)


def loaded(tokenizer, row, pairs=False):
    """Each sequence's tokens and trained spans."""
    encode = for_language_model(LossMasker(tokenizer, ROOM), tokenizer)
    examples = load_examples([row], "data", encode, pairs=pairs, columns={})
    sequences = map(examples.sequence, range(len(examples) * examples.sides))
    return [(ids.tolist(), spans(trained)) for ids, trained in sequences]


def spans(mask):
    padded = [False, *map(bool, mask), False]
    edges = [n for n in range(len(mask) + 1) if padded[n] != padded[n + 1]]
    return list(zip(edges[::2], edges[1::2], strict=True))


def words(value):
    return set(WORD.findall(value if isinstance(value, str) else json.dumps(value)))


def trl_ids(theirs, messages, tools, **options):
    """None if TRL fails."""
    try:
        return _tokenize(theirs, messages, tools=tools, **options)["input_ids"]
    except Exception:
        return None


def trl_turns(theirs, messages, tools):
    """For each answer as a completion: TRL's tokens, and where its loss begins.

    None if TRL fails, or its template drops a word of the tools, the others' texts or the answer.
    """
    turns = []
    for number in (n for n, x in enumerate(messages) if x["role"] == "assistant"):
        prompt = trl_ids(theirs, messages[:number], tools, add_generation_prompt=True)
        whole = trl_ids(theirs, messages[: number + 1], tools)
        others = [x["content"] for x in messages[:number] if x["role"] != "assistant"]
        if not (prompt and whole) or words([tools, others, messages[number]]) - words(
            theirs.decode(whole)
        ):
            return None
        start = common_prefix_length(prompt, whole)
        if start < common_prefix_length(prompt, trl_ids(theirs, messages[:number], tools)):
            # The answer has changed its context, and TRL would train on that too.
            if not (answer := last_answer(theirs, prompt, whole)):
                return None
            whole, start = prompt + answer, len(prompt)
        turns.append((whole, start))
    return turns


def last_answer(theirs, prompt, whole):
    """What follows the prompt's last word and the opening after it."""
    before, after = theirs.decode(prompt), theirs.decode(whole)
    opening = before[[*WORD.finditer(before)][-1].start() :]
    _, found, answer = after.rpartition(opening)
    return found and theirs.encode(answer, add_special_tokens=False)


def with_results_as_text(messages):
    return [
        x | {"content": json.dumps(x["content"])} if isinstance(x.get("content"), dict) else x
        for x in messages
    ]


def answer_of(theirs, whole, start):
    """The tokens up to the end of the answer's turn, which get EOS if they have no such end."""
    special, end = set(theirs.all_special_ids), len(whole)
    special |= {n for n, token in theirs.added_tokens_decoder.items() if token.special}
    if theirs.decode(whole).endswith("<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"):
        end = whole.index(theirs.convert_tokens_to_ids("<|eot_id|>"), start) + 1
    while not theirs.decode(whole[end - 1]).strip():
        end -= 1
    return whole[:end] if whole[end - 1] in special else [*whole, theirs.eos_token_id]


def compare(theirs, ours, row):
    """Returns whether TRL could judge the row."""
    messages, tools = row["messages"], row.get("tools")
    turns = trl_turns(theirs, messages, tools)
    if turns is None and (turns := trl_turns(theirs, with_results_as_text(messages), tools)):
        messages = with_results_as_text(messages)
    if turns is None:
        check_that_nothing_is_lost(ours, row)
        return False

    sequences = loaded(ours, row)
    found = [(ids[:end], start) for ids, parts in sequences for start, end in parts]
    expected = [(answer_of(theirs, whole, start), start) for whole, start in turns]
    assert [(theirs.decode(x[:n]), theirs.decode(x[n:])) for x, n in found] == [
        (theirs.decode(x[:n]), theirs.decode(x[n:])) for x, n in expected
    ]
    assert found == expected

    prompt = chats.Chat(row["messages"][:-1], {"tools": tools})
    assert ours.encode_prompt(prompt, ROOM).ids == trl_ids(
        theirs, messages[:-1], tools, add_generation_prompt=True
    )
    scored = ours.encode_scored(prompt, messages[-1:], ROOM, pair=False, eos=False)
    assert scored.ids == trl_ids(theirs, messages, tools)

    is_one_text = len(sequences) == 1 and turns[-1][0] == scored.ids
    if is_one_text and trl_templates.has_generation_markers(theirs.chat_template):
        check_against_marks(theirs, messages, tools, *sequences[0])
    return True


def check_against_marks(theirs, messages, tools, ids, our_spans):
    """`assistant_only_loss`. Some templates' marks disagree with their own generation prompt."""
    marked = _tokenize(theirs, messages, tools=tools, return_assistant_tokens_mask=True)
    their_spans = spans(marked["assistant_masks"])
    assert len(our_spans) == len(their_spans)
    answers = [x for x in messages if x["role"] == "assistant"]
    for answer, (start, end), (first, last) in zip(answers, our_spans, their_spans, strict=True):
        assert marked["input_ids"][:end] == ids[:end]
        assert end <= last
        assert not theirs.decode(marked["input_ids"][end:last]).strip()
        said = (answer.get("content") or "").rpartition("</think>")[2]
        opening = theirs.decode(ids[min(start, first) : max(start, first)])
        assert words(opening) <= words(answer) - words([said, answer.get("tool_calls")])


def check_that_nothing_is_lost(ours, row):
    try:
        sequences = loaded(ours, row)
    except ValueError as error:
        assert "leaves out" in str(error) or "refuses" in str(error)
        return
    answers = [x for x in row["messages"] if x["role"] == "assistant"]
    trained = [ours.spell(ids[start:end]) for ids, parts in sequences for start, end in parts]
    assert list(map(words, trained)) == list(map(words, answers))
    assert words(row) == words([ours.spell(ids) for ids, _ in sequences])


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_tokens_and_trained_spans_equal_trls(path, tmp_path):
    theirs, ours = opened(path, tmp_path)
    first = zlib.crc32(path.stem.encode()) * ROWS
    judged = [compare(theirs, ours, random_row(seed)) for seed in range(first, first + ROWS)]
    judged.append(compare(theirs, ours, {"messages": [USER, ANSWER]}))
    assert any(judged) or "image" in theirs.chat_template  # Those need TRL's processor.
    check_a_pair(theirs, ours)
    if theirs.response_template and trl_turns(theirs, [USER, *exchange()[1], ANSWER], TOOLS):
        check_a_tool_loop(theirs, ours)


def exchange():
    call = Call("w1x", {"city": "w2x", "days": 3})
    return call, [
        {"role": "assistant", "content": "", "tool_calls": [call.as_tool_call(0)]},
        {"role": "tool", "name": "w1x", "tool_call_id": call_id(0), "content": "w3x"},
    ]


def check_a_pair(theirs, ours):
    """TRL's DPO reads a call, its result and an answer as one text. So do we, less the result."""
    chosen, tools = [*exchange()[1], ANSWER], TOOLS
    if not (turns := trl_turns(theirs, [USER, *chosen], tools)):
        return
    row = {"prompt": [USER], "chosen": chosen, "rejected": chosen[2:], "tools": tools}
    ids, parts = loaded(ours, row, pairs=True)[0]
    assert ids == answer_of(theirs, *turns[-1])
    assert [words(ours.spell(ids[a:b])) for a, b in parts] == [{"w1x", "w2x"}, {"w4x"}]


def check_a_tool_loop(theirs, ours):
    """A call is read as TRL reads it, and its result gets the tokens that the template writes."""
    (call, (calling, result)), tools = exchange(), TOOLS
    prompt = trl_ids(theirs, [USER], tools, add_generation_prompt=True)
    whole = trl_ids(theirs, [USER, calling], tools)
    start = common_prefix_length(prompt, whole)
    ids = answer_of(theirs, whole, start)[start:]
    parsed = trl_templates.parse_response(theirs, ids, prompt[:start], tools)
    reader = make_call_parser(ours, tools)
    assert isinstance(reader, ResponseParser)
    said, calls = reader.message(Reply("", ids, prompt[:start]))
    assert calls == [Call(**x["function"]) for x in parsed["tool_calls"]] == [call]
    assert said["content"] == parsed["content"].removesuffix(theirs.eos_token) or not words(said)

    gap = ObservationEncoder(ours, True).between(
        chats.Chat([USER], {"tools": tools}), ids[-1], [result], ROOM, calling
    )
    after = trl_ids(theirs, [USER, calling, result], tools, add_generation_prompt=True)
    assert "w3x" in theirs.decode(gap)
    assert theirs.decode(after[-len(gap) :]) == theirs.decode(gap)
