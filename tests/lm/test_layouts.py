"""Data as people have it, from files to the tokens that are trained on."""

import gzip
import json
from pathlib import Path

import pandas
import pyarrow.parquet
import pytest
from marked_rows import (
    BOTH_ANSWERS,
    CALL,
    CALLS,
    HH,
    LAST_ANSWER,
    OPENAI,
    SHAREGPT,
    TEMPLATE,
    TURNS,
    load,
)
from stage_runs import assistant, user
from tiny_models import STOP, write_model
from tiny_tokenizers import make_tokenizer

from jaxppo.lm.conversations import ConversationEnv
from jaxppo.lm.data import Tokenizer, load_prompts


@pytest.mark.parametrize(
    ("row", "layout", "expected"),
    [
        ("the film", "text", "t[he film$]"),
        ({"Text": "ab" + STOP, "id": 3}, "text", "a[b$]"),
        ({"prompt": "a", "completion": " b"}, "prompt and completion", "a[ b$]"),
        ({"prompt": OPENAI[:3], "completion": "so"}, "prompt and completion", LAST_ANSWER),
        ({"prompt": "hi", "completion": OPENAI[1:]}, "prompt and completion", BOTH_ANSWERS),
        (OPENAI, "OpenAI chats", BOTH_ANSWERS),
        (
            {"system": "be", "prompt": "a", "response": "b"},
            "prompt and completion",
            "s:be$ u:a$ a:[b$]",
        ),
        ([{"from": who, "content": text} for who, text in TURNS], "ShareGPT", BOTH_ANSWERS),
        (
            [user("a"), assistant("so ") | {"function_call": CALL["function"]}],
            "OpenAI chats",
            "u:a$ a:[so call add x:b$]",
        ),
        ({"messages": [*OPENAI, user("bye")], "prompt": "hi"}, "OpenAI chats", BOTH_ANSWERS),
        ({"messages": json.dumps(OPENAI), "completion": None}, "OpenAI chats", BOTH_ANSWERS),
        ([OPENAI[0], OPENAI[1] | {"weight": 0}, *OPENAI[2:]], "OpenAI chats", LAST_ANSWER),
        (
            [user([{"type": "text", "text": "h"}, {"type": "text", "text": "i"}]), assistant("a")],
            "OpenAI chats",
            "u:hi$ a:[a$]",
        ),
        (
            {
                "messages": [
                    user("hi"),
                    assistant(None) | {"tool_calls": [CALL]},
                    {"role": "tool", "content": "c"},
                    assistant("c!"),
                ],
                "tools": [{"name": "add"}],
            },
            "OpenAI chats",
            "has add.u:hi$ a:[call add x:b$] t:c$ a:[c!$]",
        ),
        ({"conversations": SHAREGPT, "system": "be"}, "ShareGPT", f"s:be$ {BOTH_ANSWERS}"),
        (
            {
                "conversations": [
                    SHAREGPT[0],
                    {"from": "function_call", "value": json.dumps(CALL["function"])},
                ]
            },
            "ShareGPT",
            "u:hi$ a:[call add x:b$]",
        ),
        (
            {
                "instruction": "why?",
                "input": "",
                "output": "so",
                "history": [["hi", "yes"]],
                "text": "x",
            },
            "Alpaca",
            LAST_ANSWER,
        ),
        ({"chosen": HH + "so", "rejected": HH + "no"}, "the chosen of HH", LAST_ANSWER),
    ],
)
def test_each_layout_trains_on_the_answers_alone(model, row, layout, expected):
    examples, texts = load(model, [row])
    assert (examples.layouts, texts) == ({layout: 1}, [expected])


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": OPENAI[:3], "chosen": "so", "rejected": "no"},
        {"prompt": "hi", "chosen": OPENAI, "rejected": [*OPENAI[:3], assistant("no")]},
        {"chosen": HH + "so", "rejected": HH + "no", "prompt": HH},
        {"context": SHAREGPT[:3], "chosen": SHAREGPT[3:], "rejected": [assistant("no")]},
        {"input": "why?", "history": [["hi", "yes"]], "chosen": "so", "rejected": "no"},
        {
            "conversations": SHAREGPT[:3],
            "chosen": SHAREGPT[3],
            "rejected": {"from": "gpt", "value": "no"},
        },
        {"question": "why?", "history": [["hi", "yes"]], "chosen": "so", "rejected": "no"},
    ],
)
def test_each_layout_of_pairs(model, row):
    examples, texts = load(model, [row | {"margin": "2"}], pairs=True)
    assert texts == [LAST_ANSWER, LAST_ANSWER.replace("so", "no")]
    assert examples.margins.tolist() == [2]


def test_texts_part_at_a_word_and_hh_stays_text_without_a_template(model, tmp_path):
    row = {"chosen": "it was bold", "rejected": "it was bad"}
    assert load(model, [row], pairs=True)[1] == ["it was[ bold$]", "it was[ bad$]"]
    plain = write_model(tmp_path / "plain", chat=False)
    texts = load(plain, [{"chosen": HH + "so", "rejected": HH + "no"}], None, pairs=True)[1]
    assert texts[1].endswith("why?ssistant:[ no$]")  # The tokenizer has no capitals or newlines.
    with pytest.raises(ValueError, match=r"index 0: .* no chat template.*chat_template="):
        load(plain, [OPENAI], None)


@pytest.mark.parametrize(
    ("row", "pairs", "message"),
    [
        ({"messages": OPENAI, "prompt": "a", "completion": "b"}, False, "ambiguous.*columns="),
        ({"prompt": "a", "completion": None, "text": "a"}, False, r"\['completion'\] are null"),
        ({"prompt": "a", "completion": 0}, False, "'completion' is 0, but must be text"),
        ({"messages": OPENAI, "tools": ["add"]}, False, r"'tools' is \['add'\], but must be"),
        ({"messages": OPENAI, "completion": "aim"}, False, "'completion' would be left out"),
        ({"prompt": "a", "completion": "b", "label": False}, False, "'label' is False"),
        ({"prompt": "it is", "chosen": "it is a", "rejected": "it is b"}, True, "whole prompt"),
        (
            {"prompt": "other", "chosen": OPENAI[:2], "rejected": OPENAI[::3]},
            True,
            "'prompt' would",
        ),
        ({"q": "a", "a": "b"}, False, r"has the columns \['q', 'a'\]"),
        ({"prompt": OPENAI[:1], "reward_model": {"ground_truth": "4"}}, False, "verl"),
        (OPENAI[:1], False, "no message by the assistant"),
        ([user([{"type": "image_url"}]), assistant("a")], False, "only text is read"),
        ({"conversations": [{"from": "bot", "value": "a"}]}, False, "from 'bot'"),
        (
            [user("a"), assistant("") | {"tool_calls": [{"name": "f", "arguments": "{"}]}],
            False,
            "JSON",
        ),
        ({"prompt": "a", "completion": "\ud800"}, False, "half of a character"),
        ({"prompt": "a", "chosen": "b"}, True, "needs chosen and rejected"),
        ({"prompt": "a", "chosen": "b", "rejected": OPENAI[1:2]}, True, "is text, and the other"),
        ({"chosen": "yes", "rejected": "no", "ask": "?"}, True, "no prompt in common"),
        ({"chosen": OPENAI, "rejected": [*OPENAI[:2], user("x"), OPENAI[3]]}, True, "same chat"),
        ({"prompt": "a", "chosen": "b", "rejected": "c", "margin": "high"}, True, "'margin'"),
    ],
)
def test_a_bad_row_is_named_with_its_file_and_line(model, row, pairs, message):
    good = {"prompt": "a", "chosen": "b", "rejected": "c"}
    Path("rows.jsonl").write_text(f"{json.dumps(good)}\n\n{json.dumps(row)}\n")
    with pytest.raises(ValueError, match=f"rows.jsonl, line 3: .*{message}"):
        load(model, "rows.jsonl", pairs=pairs)


def test_a_rejected_answer_is_refused_in_a_table_too(model):
    rows = {"prompt": ["a", "a"], "completion": ["b", "c"], "label": [True, False]}
    pandas.DataFrame(rows).to_csv("a.csv", index=False)
    with pytest.raises(ValueError, match="line 3: 'label' is 'False'"):
        load(model, "a.csv")
    Path("claims.csv").write_text("text,label\nab,false\n")
    assert load(model, "claims.csv")[1] == ["a[b$]"]


def test_a_sharegpt_call_of_weight_0_is_not_trained_on(model):
    call = {"from": "function_call", "value": json.dumps(CALL["function"]), "weight": 0}
    chat = [SHAREGPT[0], call, {"from": "observation", "value": "c"}, SHAREGPT[3]]
    assert load(model, [chat])[1] == ["u:hi$ a:call add x:b$ t:c$ a:[so$]"]


def test_columns_renames_and_settles_an_ambiguous_row(model):
    row = {"Q": "a", "reply": "b", "messages": OPENAI}
    examples, texts = load(model, [row], columns={"prompt": "q", "completion": "reply"})
    assert (texts, examples.unread_columns) == (["a[b$]"], ["messages"])


@pytest.mark.parametrize("header", ["id,prompt,completion", "id, prompt, completion"])
def test_a_table_keeps_the_space_that_parts_prompt_and_completion(model, header):
    Path("a.csv").write_text(f'{header}\n1,it is, good. \n2,"so,"," bad"\n3,,none\n')
    assert load(model, "a.csv")[1] == ["it is[ good.$]", "so,[ bad$]"]


def test_a_long_chat_is_rendered_only_as_far_as_it_fits(model, monkeypatch):
    render, calls = Tokenizer.render, []
    monkeypatch.setattr(Tokenizer, "render", lambda *given: calls.append(1) or render(*given))
    with pytest.warns(UserWarning, match="1 rows are longer"):
        assert load(model, [OPENAI * 500], max_length=15)[1] == ["u:hi$ a:[yes$] u:"]
    assert len(calls) < 10


def test_what_is_truncated_or_left_out_is_counted(model):
    rows = [("a", "b"), ("a", "b" * 900), ("a" * 9, "b"), ("a", " "), (" ", "b")]
    with pytest.warns(UserWarning, match="1 rows are longer than max_length.* 1 more are left"):
        examples, texts = load(
            model, [{"prompt": a, "completion": b} for a, b in rows], max_length=4
        )
    assert texts == ["a[b$]", "a[bbb]"]  # A cut answer gets no end token.
    assert examples.left_out == {"empty": 2, "with no room for an answer": 1}
    with pytest.raises(ValueError, match=r"nothing to train on \(1 with equal answers"):
        load(model, [{"prompt": "a", "chosen": "b", "rejected": "b"}], pairs=True)


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        # It drops an earlier turn's reasoning.
        (
            "{{ message.content if loop.last else message.content.split('!')[-1] }}" + STOP,
            ["u:q$a:[hm!x$]", "u:q$a:x$u:r$a:[y$]"],
        ),
        # It puts the system message into the last message, if that is the user's.
        (
            "{{ 'be.' * (loop.last and message.role == 'user') }}{{ message.content }}" + STOP,
            ["u:be.q$a:[hm!x$]", "u:q$a:hm!x$u:be.r$a:[y$]"],
        ),
        # It writes no end token.
        ("{{ message.content }}", ["u:qa:[hm!x$]", "u:qa:hm!xu:ra:[y$]"]),
    ],
)
def test_an_answer_is_trained_in_the_context_that_generation_gives_it(model, turn, expected):
    template = TEMPLATE.replace("{{ message.content }}" + CALLS + STOP + " ", turn)
    examples, texts = load(
        model, [[user("q"), assistant("hm!x"), user("r"), assistant("y")]], template
    )
    assert (texts, examples.split) == (expected, 1)


def test_a_template_may_not_drop_an_answers_part_or_a_message_or_the_tools(model):
    with pytest.raises(ValueError, match="leaves out the call of the tool 'add'"):
        load(model, [[user("a"), assistant("i add") | {"tool_calls": [CALL]}]], None)
    with pytest.raises(ValueError, match="leaves out the tools"):
        load(model, [{"messages": OPENAI, "tools": [{"name": "add"}]}], None)
    without = TEMPLATE.replace("in messages", "in messages if message.role != 'developer'")
    with pytest.raises(ValueError, match="leaves out text of a message whose role is 'developer'"):
        load(model, [[{"role": "developer", "content": "be"}, *OPENAI]], without)


def test_a_prompt_keeps_its_own_tokens_where_one_would_span_the_seam(tmp_path):
    folder = write_model(tmp_path / "model")
    make_tokenizer("byte-level", True, False).save_pretrained(folder)
    tokenizer = Tokenizer(folder)
    tokens, trained = load(folder, [{"prompt": "the fi", "completion": "lm"}])[0].sequence(0)
    assert tokens[~trained].tolist() == tokenizer.encode_prompt("the fi", 99).ids
    assert tokenizer.spell(tokens[trained][:-1]) == "lm"


def test_every_container_gives_the_same_examples(model):
    calling = [
        user("a"),
        assistant(None) | {"tool_calls": [{"function": {"name": "f", "arguments": {"x": "b"}}}]},
    ]
    calling[1]["tool_calls"].append({"function": {"name": "g", "arguments": {"y": "c"}}})
    rows = [{"messages": OPENAI}, {"messages": calling}, {"prompt": "a,", "completion": " b"}]
    frame, lines = pandas.DataFrame(rows), [json.dumps(row) + "\n" for row in rows]
    frame.to_parquet("all.parquet")
    frame.assign(messages=[*map(json.dumps, (OPENAI, calling)), None]).to_csv(
        "all.csv.gz", index=False
    )
    Path("all.JSONL.gz").write_bytes(gzip.compress("".join(lines).encode("utf-8-sig")))
    for number, line in enumerate(lines):
        Path(f"part-{number}.jsonl").write_text(line)
    expected = load(model, rows)[0].fingerprint
    for given in (
        *("all.parquet", "all.csv.gz", "all.JSONL.gz", "part-*.jsonl", frame),
        ["part-0.jsonl", "part-[12].jsonl"],
        *(pandas.read_parquet("all.parquet"), pyarrow.parquet.read_table("all.parquet")),
    ):
        assert load(model, given)[0].fingerprint == expected, given


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", b"PAR1", "cannot be read as Parquet"),
        ("a.jsonl.gz", gzip.compress(b'"ab"\n' * 99)[:-9], "not a whole gzip file"),
        ("a.jsonl.gz", b'"ab"\n', "not a whole gzip file"),
    ],
)
def test_a_damaged_file_is_named(model, name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name} .*{message}"):
        load(model, name)
    with pytest.raises(FileNotFoundError, match=r"no file 'b\*"):
        load(model, [name.replace("a.", "b*.")])


@pytest.mark.parametrize(
    ("row", "layout"),
    [
        ({"conversations": SHAREGPT}, "ShareGPT"),
        (
            {
                "instruction": "why?",
                "history": [["hi", "yes"]],
                "output": "so",
                "text": "why? so</s>",
            },
            "Alpaca",
        ),
        ({"chosen": HH + "so", "rejected": HH + "no"}, "HH"),
        ({"prompt": OPENAI[:3], "reward_model": {"ground_truth": "4", "style": "rule"}}, "verl"),
    ],
)
def test_prompts_for_rl_leave_the_answer_out(row, layout):
    pandas.DataFrame([row]).to_parquet("a.parquet")
    prompts = load_prompts("a.parquet")
    assert (prompts.layouts, prompts.prompts) == ((layout,), [OPENAI[:3]])
    assert prompts.columns.get("ground_truth") == (["4"] if layout == "verl" else None)


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"instruction": "why?", "output": "so"}, "### Instruction:\nwhy?\n\n### Response:\n"),
        ({"chosen": HH + "so", "rejected": HH + "no"}, HH.rstrip()),
    ],
)
def test_without_a_template_rl_reads_the_text_that_fine_tuning_does(tmp_path, row, text):
    tokenizer, rows = Tokenizer(write_model(tmp_path, chat=False)), load_prompts([row])
    assert tokenizer.encode_prompt(rows.prompts[0], 99).ids == tokenizer.pretrained.encode(text)
    assert ConversationEnv(tokenizer, object, (), 2, 1).first_messages(rows, 0) == text


def test_rl_takes_the_prompt_of_a_pair_of_chats_unless_a_column_is_named():
    rows = [{"prompt": "hi", "chosen": OPENAI[:2], "rejected": OPENAI[::3]}]
    assert load_prompts(rows, "prompt").prompts == ["hi"]
    assert load_prompts(rows).prompts == load_prompts(rows, "chosen").prompts == [OPENAI[:1]]
