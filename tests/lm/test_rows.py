"""Every stage reads a row alike, and honours or refuses each column that has a usual meaning."""

import json
import math
from pathlib import Path

import jax
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from marked_rows import CALL, HH, OPENAI, SHAREGPT, TEMPLATE, load
from rlhf_runs import tiny_rlhf
from stage_runs import PAIRS, assistant, first_batch, tiny_stage, user
from tiny_models import STOP, write_model

import jaxppo
from jaxppo import lm
from jaxppo.lm.data import Tokenizer, column_checks, load_examples, load_prompts, stream_indices
from jaxppo.lm.stages.supervised import health

SYSTEM = {"role": "system", "content": "be"}
ANSWERS = {"completion": "so"}, {"chosen": "so", "rejected": "no"}
EARLIER = "u:hi$ a:yes$ u:why?$ a:"


def prompt_text(model, data, **options):
    tokenizer = Tokenizer(model, chat_template=TEMPLATE)
    (prompt,) = load_prompts(data, **options).prompts
    return tokenizer.spell(tokenizer.encode_prompt(prompt, 99).ids).replace(STOP, "$")


def as_file(row, name):
    flat = {key: x if isinstance(x, str) else json.dumps(x) for key, x in row.items()}
    pandas.DataFrame([flat]).to_csv(name, index=False, sep="," if name.endswith("csv") else "\t")
    return name


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"system": "be", "prompt": "why?"}, "s:be$ u:why?$ a:"),
        ({"System_Prompt": "be", "question": "why?", "id": "7"}, "s:be$ u:why?$ a:"),
        ({"system": "be", "messages": OPENAI[:3]}, f"s:be$ {EARLIER}"),
        ({"system": "be", "prompt": [SYSTEM, *OPENAI[:3]]}, f"s:be$ {EARLIER}"),
        ({"system": "", "prompt": OPENAI[:3], "images": []}, EARLIER),
        ({"conversations": SHAREGPT[:3], "prompt": "hi"}, EARLIER),
        ({"prompt": "why?", "history": [["hi", "yes"]]}, EARLIER),
        ({"query": "why?", "history": OPENAI[:2]}, EARLIER),
        # The tokenizer has no newline.
        ({"prompt": "sort these:", "input": "o s"}, "sort these:o s"),
        ({"prompt": "sort a list:", "input": "a"}, "sort a list:a"),
        ({"prompt": "sort: o s.", "input": "o s"}, "sort: o s."),
        ({"instruction": "who?", "context": "me", "category": "qa"}, "u:who?me$ a:"),
        ({"prompt": [user("say: why? now")], "question": "why?"}, "u:say: why? now$ a:"),
        ({"prompt": "why?", "tools": [{"name": "add"}]}, "has add.u:why?$ a:"),
    ],
)
def test_every_stage_reads_the_same_prompt(model, row, expected):
    for give in (lambda x: [x], lambda x: as_file(x, "a.csv"), lambda x: as_file(x, "a.txt")):
        assert load(model, give(row | ANSWERS[0]))[1] == [f"{expected}[so$]"]
        assert load(model, give(row | ANSWERS[1]), pairs=True)[1][1] == f"{expected}[no$]"
        for answer in ({}, *ANSWERS):
            assert prompt_text(model, give(row | answer)) == expected


@pytest.mark.parametrize(
    "row",
    [
        {"messages": OPENAI, "rejected_response": "no"},
        {"messages": OPENAI, "rejected_messages": [*OPENAI[:3], assistant("no")]},
        {"query": "why?", "history": [["hi", "yes"]], "response": "so", "rejected_response": "no"},
        {"prompt": OPENAI[:3], "chosen_response": "so", "rejected_response": "no"},
        {
            "input": {"messages": OPENAI[:3], "parallel_tool_calls": True},
            "preferred_output": [assistant("so")],
            "non_preferred_output": [assistant("no")],
        },
        {
            "prompt": "hi",
            "chosen": OPENAI,
            "rejected": [*OPENAI[:3], assistant("no")],
            "messages": OPENAI,
            "score_chosen": 8.5,
        },
        {"prompt": HH, "chosen": HH + "so", "rejected": HH + "no"},
    ],
)
def test_other_trainers_pairs(model, row):
    assert load(model, [row], pairs=True)[1] == [f"{EARLIER}[so$]", f"{EARLIER}[no$]"]
    assert load(model, [row])[1][0].endswith("u:why?$ a:[so$]")
    assert prompt_text(model, [row]) == EARLIER


def test_a_rejected_response_stands_for_all_after_the_users_last_message(model):
    chat = [user("a"), assistant("") | {"tool_calls": [CALL]}, {"role": "tool", "content": "c"}]
    row = {"messages": [*chat, assistant("so")], "rejected_response": "no"}
    expected = ["u:a$ a:[call add x:b$] t:c$ a:[so$]", "u:a$ a:[no$]"]
    assert load(model, [row], pairs=True)[1] == expected
    assert prompt_text(model, [row]) == "u:a$ a:"


def test_an_input_is_read_though_its_words_are_in_the_answer(model):
    for given in ("c a b", "a b c"):
        row = {"prompt": "sort these:", "input": given, "completion": " a b c"}
        assert load(model, [row])[1] == [f"sort these:{given}[ a b c$]"]
        assert load_prompts([row]).prompts == [f"sort these:\n\n{given}"]
    with pytest.raises(ValueError, match="'input' would be left out"):
        load(model, [{"messages": [user("sort"), assistant("a b")], "input": "a b"}])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("label", x) for x in (0, "0", -1, "-1", 0.0, "0.0", False, "FALSE", "no", "bad")],
        *[("kto_tag", False), ("train", "false"), ("loss", 0), ("labels", [-100, 4])],
        *[("weight", 0), ("weight", "0.5"), ("sample_weight", 2), ("completion_mask", [0, 1])],
        *[("images", ["a.png"]), ("image", {"path": "a.png"}), ("audios", '["a.wav"]')],
    ],
)
def test_a_label_or_weight_is_refused_by_name_unless_it_is_declared_to_mean_nothing(
    model, name, value
):
    row = {"prompt": "a", "completion": "b", name: value}
    for columns in ({}, {"prompt": "prompt", "completion": "completion"}):
        with pytest.raises(ValueError, match=f"index 0: '{name}' is .*\"{name}\": None"):
            load(model, [row], columns=columns)
    with pytest.raises(ValueError, match=f"'{name}' is"):
        load(model, [{"prompt": "a", name: value} | ANSWERS[1]], pairs=True)
    assert load(model, [row], columns={name: None})[1] == ["a[b$]"]


def test_labels_and_weights_that_change_nothing_pass(model):
    marks = [{"label": x} for x in (1, "1", True, "sport", "")] + [{"weight": "1.0"}]
    rows = [{"prompt": "a", "completion": "b"} | x for x in marks] + [{"text": "ab", "label": 0}]
    assert load(model, rows)[1] == ["a[b$]"] * len(rows)


@pytest.mark.parametrize(
    ("row", "columns", "message"),
    [
        ({"question": "a", "response": "so b", "answer": "b"}, {}, "'response' or 'answer'"),
        ({"problem": "a", "solution": "so b", "answer": "b"}, {}, "'answer' or 'solution'"),
        ({"question": "a", "reasoning": "hm", "answer": "b"}, {}, "'reasoning' would be left"),
        ({"instruction": "a", "question": "c", "output": "b"}, {}, "'question' would be left"),
        ({"prompt": "a", "context": "c", "completion": "b"}, {}, "'context' would be left"),
        ({"text": "ab", "system": "be"}, {}, "'system' would be left"),
        ({"text": "ab", "tools": [{"name": "f"}]}, {}, "'tools' would be left"),
        ({"q": "a", "a": "b", "system": "be"}, {"prompt": "q", "completion": "a"}, "'system' wou"),
    ],
)
def test_what_cannot_be_placed_is_refused_by_name(model, row, columns, message):
    with pytest.raises(ValueError, match=message):
        load(model, [row], columns=columns)


@pytest.mark.parametrize("blank", ["", " ", None])
def test_a_pair_with_a_blank_prompt_is_left_out(model, blank):
    rows = [{"prompt": x, "chosen": "it was good", "rejected": "it was bad"} for x in (blank, "a")]
    assert load(model, rows, pairs=True)[0].left_out == {"empty": 1}
    assert load_prompts(rows).prompts == ["a"]


def test_a_reward_gets_the_other_columns_and_the_answer_that_was_taken_off():
    row = {"system": "be", "question": "a", "response": "so 4", "answer": 4, "label": 0}
    loaded = load_prompts([row])
    assert loaded.prompts == [[SYSTEM, user("a")]]
    assert loaded.columns == {name: [x] for name, x in row.items()}
    assert load_prompts([row], "question").prompts == loaded.prompts
    loaded = load_prompts([{"messages": OPENAI}])
    assert (loaded.prompts, loaded.columns) == ([OPENAI[:3]], {"messages": [OPENAI]})
    with pytest.raises(ValueError, match="ends with the assistant's answer"):
        load_prompts([OPENAI], keep_rows=True)
    with pytest.raises(ValueError, match="'images' is filled"):
        load_prompts([{"prompt": "a", "images": ["a.png"]}])
    row = {"prompt": OPENAI[:1], "enable_thinking": "False", "functions": [{"name": "f"}]}
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert load_prompts([row]).prompts[0].arguments == {"enable_thinking": False, "tools": tools}


def test_a_run_of_the_first_edition_reads_what_it_did(model):
    chat = json.dumps(OPENAI[:1])
    rows = [{"system": "be", "prompt": "a", "input": "c"}, {"prompt": chat}]
    rows.append({"system": "be", "messages": OPENAI[:1]})
    assert load_prompts(rows, edition=1).prompts == ["a", chat, OPENAI[:1]]
    rows = [{"prompt": "a", "input": "b", "response": "b", "answer": "c", "label": 0}]
    encode = lm.data.for_language_model(lm.data.LossMasker(t := Tokenizer(model), 99), t)
    examples = load_examples(rows, "data", encode, pairs=False, columns={}, edition=1)
    assert t.spell(examples.tokens) == "ab" + STOP


@pytest.mark.skipif(not hasattr(pyarrow, "json_"), reason="needs pyarrow 19")
def test_values_that_arrow_holds_as_json_arrive_as_they_were(model):
    call = {"function": {"name": "add", "arguments": {"x": 5, "y": None}}}
    chat = [user("a"), assistant("") | {"tool_calls": [call]}, {"role": "tool", "content": "c"}]
    tools, text = [{"name": "add"}], pyarrow.json_()

    def column(values):
        return pyarrow.array(list(map(json.dumps, values)), text)

    nested = pyarrow.StructArray.from_arrays([column([5])], ["ground_truth"])
    table = pyarrow.table(
        {
            "messages": pyarrow.ListArray.from_arrays([0, 3], column(chat)),
            "tools": column([tools]),
            "answer": column(["x"]),
            "extra": nested,
        }
    )
    pyarrow.parquet.write_table(table, "a.parquet")
    for given in ("a.parquet", table, table.to_pandas(types_mapper=pandas.ArrowDtype)):
        loaded = load_prompts(given)
        assert (loaded.prompts, loaded.prompts[0].arguments) == ([chat], {"tools": tools})
        assert (loaded.columns["answer"], loaded.columns["extra"]) == (["x"], [{"ground_truth": 5}])
        assert load(model, given)[1] == ["has add.u:a$ a:call add x: y:one$ t:c$ a:[x$]"]


def test_a_files_name_is_never_trained_on(model):
    with pytest.raises(FileNotFoundError, match=r"no file 'my data\.jsonl'"):
        load(model, ["my data.jsonl"])
    Path("data").mkdir()
    Path("data/a.jsonl").write_text('"ab"')
    Path("data/b").write_text('"ab"')
    for names in (["data/a.jsonl", "b.jsnol"], ["data/b"]):
        with pytest.raises(ValueError, match=r"index 0: .* names a file"):
            load(model, names)
    assert load(model, [{"text": "a.txt"}])[1] == ["a[.txt$]"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", 'Prompt\tanswer\r\n"a, b"\tc\r\n'),
        ("a.csv", "\ufeffsep=;\r\nprompt;answer\r\na, b;c\r\n"),
        ("a.csv", '"sep=|"\nprompt|answer\na, b|c\n'),
    ],
)
def test_tables_as_excel_saves_them(model, name, content):
    Path(name).write_bytes(content.encode())
    loaded = load_prompts(name)
    assert (loaded.prompts, loaded.columns) == (["a, b"], {"answer": ["c"]})
    assert load(model, name)[1] == ["a, b[c$]"]


def test_a_tables_spaces_are_read_alike_in_every_stage(model):
    Path("a.csv").write_text("prompt,answer\nit is , so\n")
    loaded = load_prompts("a.csv")
    assert (loaded.prompts, loaded.columns) == (["it is "], {"answer": ["so"]})
    assert load(model, "a.csv")[1] == ["it is [ so$]"]
    Path("a.csv").write_text("system, prompt, answer\nbe, a, so\n")
    assert load(model, "a.csv")[1] == ["s:be$ u:a$ a:[so$]"]


def test_a_text_file_is_a_table_only_if_it_looks_like_one():
    Path("a.txt").write_text("Frage\tAntwort\na\tb\n")
    with pytest.raises(ValueError, match="line 1: tabs divide"):
        load_prompts("a.txt")
    Path("a.txt").write_text("Text, or sound?\na\tb\n")
    assert load_prompts("a.txt").prompts == ["Text, or sound?", "a\tb"]


def test_a_repeated_context_is_searched_for_once():
    class Counted(str):
        passed = 0

        def find(self, part, start=0):
            Counted.passed += (place := super().find(part, start)) - start
            return place

    passages = [f"passage number {n} of the context." for n in range(500)]
    texts = column_checks.TextIndex([" ".join(passages)])
    texts._whole = Counted(texts._whole)
    assert texts.contains(passages, strictly=True) and texts.contains("\n".join(passages))
    assert Counted.passed <= len(texts._whole)


def test_dpo_takes_a_rows_margin(model):
    data = [PAIRS[0] | {"margin": 2}, PAIRS[1]]
    losses = jaxppo.train(tiny_stage("dpo", model, data=data)).history["loss/total"]
    assert losses[0] == pytest.approx((math.log1p(math.exp(2)) + math.log(2)) / 2, abs=1e-4)
    config = tiny_stage("dpo", model, data=data, loss=lambda chosen, rejected, beta: beta)
    with pytest.raises(ValueError, match="have a 'margin', but loss takes none"):
        jaxppo.dry_run(config)
    with config.replace(columns={"margin": None}).build() as task:
        assert not first_batch(task)[1].context["margin"].any()


def test_nothing_is_truncated_while_the_model_has_room(tmp_path):
    folder = write_model(tmp_path / "long", num_hidden_layers=1, max_position_embeddings=4096)
    with tiny_rlhf(folder, prompts=[[SYSTEM, user("a" * 700)]]).build() as task:
        encoded, _ = task.collector.sampler.encode(task.collector.prompts.prompts)
        assert encoded.mask.sum() == len("system: be$user: $assistant:") + 700
    for stage in ("sft", "dpo", "reward"):
        for size, padded in ((1500, 1504), (9, 16)):
            row = {"prompt": "a" * size, "chosen": "b", "rejected": "c"}
            with tiny_stage(stage, folder, data=[row]).build() as task:
                assert (task.collector.examples.cut, task.collector.length) == (0, padded)
    stored = {
        "dtype": "float32",
        "trained_tokens": None,
        "reading": lm.data.TokenizationSettings(edition=1).to_record()["reading"],
    }
    with (
        pytest.warns(UserWarning, match="1 rows are longer"),
        tiny_stage("sft", folder, data=["a" * 1500])._open(stored) as task,
    ):
        assert task.collector.length == 1024


def test_a_chat_that_is_too_long_is_left_out_and_never_truncated(model):
    chats, seen = [[user(x)] for x in ("a", "b" * 200, "c")], []

    def watch(prompts, completions):
        seen.extend(prompts)
        return [0.0] * len(prompts)

    config = tiny_rlhf(model, prompts=chats, eval_prompts=chats, reward=watch, iterations=1)
    with pytest.warns(UserWarning, match="prompts: 1 chats are longer than the 123 tokens"):
        agent = jaxppo.train(config).agent
    assert sorted(x[0]["content"] for x in seen) == [*"aaaaaccccc"]
    with pytest.warns(UserWarning, match="left out"):
        assert agent.evaluate(chats).prompts == chats[::2]
    with pytest.raises(ValueError, match="would lose its system message"):
        agent.generate(chats[1])
    with pytest.raises(ValueError, match="That leaves no prompt"):
        jaxppo.dry_run(config.replace(prompts=chats[1:2]))
    rows = [{"prompt": x, "chosen": "b", "rejected": "c"} for x in chats]
    with (
        pytest.warns(UserWarning, match="1 more are left out"),
        tiny_stage("reward", model, data=rows).build() as task,
    ):
        assert len(task.collector.examples) == 2


def test_leaving_prompts_out_keeps_the_order_of_the_others():
    expected = [x for x in stream_indices(0, 0, 20, 10) if x not in (3, 4)]
    assert stream_indices(0, 0, 16, 10, frozenset({3, 4})).tolist() == expected


def test_rlhf_stops_where_the_template_ends_a_turn(tmp_path):
    folder = write_model(tmp_path / "model", num_hidden_layers=1, vocab_size=34)
    tokenizer = Tokenizer(folder).pretrained
    tokenizer.add_special_tokens({"additional_special_tokens": ["<over>"]})
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<over> {% endfor %}"
    tokenizer.save_pretrained(folder)
    config = tiny_rlhf(folder, prompts=[[user("a")]], stop_tokens=())
    for fields, expected in (({}, (0, 33)), ({"ignore_eos": True}, ())):
        with config.replace(**fields).build() as task:
            assert task.collector.sampler.stop_tokens == expected


@pytest.mark.parametrize(
    ("losses", "warned"),
    [([6.5, 440], True), ([2, 2, 7, 8, 8], True), ([0.5, 3, 0.4, 3, 3, 0.2], False)],
)
def test_a_rising_loss_gets_a_warning(model, losses, warned):
    config, said = tiny_stage("sft", model), []
    with config.build() as task:
        (check,) = health.checks(task, config, lambda _, message: said.append(message))
        assert task.hooks.reporting.checks is health.checks
    for iteration, loss in enumerate(losses, 1):
        check(iteration, {"loss/total": jax.numpy.float32(loss)})
    assert [f"to {losses[-1]} in" in x and "learning_rate" in x for x in said] == [True] * warned
