import collections
import csv
import json

import numpy as np
import pytest

from jaxppo.lm.data import load_prompts, stream_indices

CHAT = [{"role": "user", "content": "Hi"}]
ROWS = [{"prompt": 'Café, "au" lait', "id": "007"}, {"prompt": "NA", "id": "1.50"}]


def load_file(folder, name, content, **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_prompts(folder / name, **options)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.json", json.dumps(ROWS, indent=2)),
        ("p.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS))),
        ("p.csv", 'prompt,id\n"Café, ""au"" lait",007\nNA,1.50\n'),
        ("P.CSV", '\ufeff\r\n"id"; Prompt ;\r\n007; "Café, ""au"" lait";\r\n;;\r\n1.50;NA ;'),
        ("p.tsv", 'text\tid\nCafé, "au" lait\t007\nNA\t1.50\n'),
    ],
)
def test_every_format_gives_the_same_prompts_and_text_stays_text(tmp_path, name, content):
    loaded = load_file(tmp_path, name, content)
    assert loaded.prompts == ['Café, "au" lait', "NA"]
    assert loaded.columns == {"id": ["007", "1.50"]}
    assert loaded.fingerprint == load_prompts(ROWS).fingerprint


def test_a_text_file_has_a_prompt_a_line_and_empty_ones_are_counted(tmp_path):
    loaded = load_file(tmp_path, "p.txt", "one \r\n\r\n  \r\n# two\u2028still two")
    assert (loaded.prompts, loaded.skipped_empty) == (["one", "# two\u2028still two"], 2)


def test_rows_may_be_text_chats_or_columns_in_any_sequence():
    typed = [{"content": "Hi", "role": "User "}]
    rows = ["a ", typed, {"messages": CHAT, "x": 1}, {"prompt": None, "x": 2}, [], "b"]
    loaded = load_prompts(collections.UserList(rows))
    assert (loaded.prompts, loaded.skipped_empty) == (["a ", CHAT, CHAT, "b"], 2)
    assert loaded.columns == {"x": [None, None, 1, None]}
    batch = loaded.take(np.array([2, 0]))
    assert (batch.prompts, batch.columns) == ([CHAT, "a "], {"x": [1, None]})
    assert load_prompts([{"Question": "q", "text": "t"}], "question").columns == {"text": ["t"]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.jsonl", '"a"\n\n{"prompt": "b",}\n', "line 3: invalid JSON"),
        ("p.jsonl", '"a"\n{"ask": "b"}\n', r"line 2: .*\['ask'\].*'prompt'"),
        ("p.jsonl", '[{"role": 1, "content": "a"}]', "line 1: .*no chat message"),
        ("p.csv", "messages\n[{...}]", "line 2: 'messages' is .* must be a list"),
        ("p.jsonl", '{"prompt": 7}', "line 1: 'prompt' is 7"),
        ("p.jsonl", '{"messages": [{"from": "human"}]}', "line 1: .* no chat message"),
        ("p.jsonl", '[{"role": "assistant", "content": "a"}]', "line 1: .*assistant's answer"),
        ("p.jsonl", '"cut \\ud83d"', "line 1: .*half of a character"),
        ("p.jsonl", '{"prompt": "a", "completions": 1}', "line 1: rename the column"),
        ("p.json", '\n[\n "a",\n {\n "prompt": "b"},\n\n 5]', "line 7: the prompt is 5"),
        ("p.json", '"a"\n"b"', r"line 2: .*\.jsonl"),
        ("p.json", '{"train": []}', "line 1: the file must hold one list"),
        ("p.csv", 'prompt,id\n"two\nlines",1\nwell, then,2\n', "line 4: 3 cells"),
        ("p.csv", "id,prompt\n1,a\n2,Dear Sir,\n", "line 3: the ',' after the prompt"),
        ("p.csv", "prompt,\nwell, then\n", "line 2: text after the last named column"),
        ("p.csv", "prompt,id\na\n", "line 2: 1 cells"),
        ("p.csv", "prompt\nwell, then\n", "line 2: 2 cells"),
        ("p.csv", 'prompt\na\n"never closed\nb\n', "line 3: .*double quote"),
        ("p.csv", "The film was\nIt is\n", "line 1: .*header.*The film was"),
        ("p.csv", "prompt,id,id\na,1,2\n", "line 1: .*twice"),
        ("p.txt", "Café".encode("cp1252"), "Save it as UTF-8"),
        ("p.txt", "text".encode("utf-16-le"), "line 1: .*UTF-8"),
        ("p.txt", "\n", r"no prompt \(1 empty\)"),
        ("p.xlsx", "", r"\.txt, \.jsonl"),
    ],
)
def test_a_malformed_file_is_named_with_its_line(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        load_file(tmp_path, name, content)


def test_what_is_no_sequence_of_rows_is_refused():
    with pytest.raises(FileNotFoundError, match="or a list of rows"):
        load_prompts("The film was " * 100)
    with pytest.raises(ValueError, match="no prompt"):
        load_prompts([])
    with pytest.raises(ValueError, match="index 1: the prompt is 3"):
        load_prompts(["a", 3])
    for source in (None, {"train": ["a"]}, {"a"}, iter(["a"])):
        with pytest.raises(TypeError, match="sequence"):
            load_prompts(source)


def test_the_fingerprint_follows_text_order_and_columns():
    variants = [["a", "b"], ["b", "a"], ["ab"], *([{"text": "a", "x": x}, "b"] for x in (1, "1"))]
    assert len({load_prompts(rows).fingerprint for rows in variants}) == 5
    first, second = ([{"text": "a", "x": np.arange(3), "y": object()}] for _ in range(2))
    assert load_prompts(first).fingerprint == load_prompts(second).fingerprint


def test_five_batches_of_four_show_ten_prompts_once_in_each_of_two_passes():
    drawn = np.concatenate([stream_indices(0, 4 * i, 4, 10) for i in range(5)]).tolist()
    assert sorted(drawn[:10]) == sorted(drawn[10:]) == list(range(10))
    assert drawn[:10] != drawn[10:]
    assert stream_indices(0, 7, 13, 10).tolist() == drawn[7:]
    assert stream_indices(1, 0, 20, 10).tolist() != drawn


def test_three_prompts_fill_batches_of_four_and_none_is_an_error():
    drawn = np.concatenate([stream_indices(0, 3 * 2**40 + 4 * i, 4, 3) for i in range(3)])
    assert np.sort(drawn.reshape(4, 3)).tolist() == [[0, 1, 2]] * 4
    with pytest.raises(ValueError, match="0 prompts"):
        stream_indices(0, 0, 4, 0)


def test_a_list_of_files_is_read_in_order_and_other_lists_stay_prompts(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "one", "id": 1}')
    (tmp_path / "b c.txt").write_text("two")
    for files in (["a.jsonl", "b c.txt"], (tmp_path / "a.jsonl", tmp_path / "b c.txt")):
        loaded = load_prompts(files)
        assert (loaded.prompts, loaded.columns) == (["one", "two"], {"id": [1, None]})
    with pytest.raises(FileNotFoundError, match=r"no file 'typo\.jsonl'"):
        load_prompts(["typo.jsonl"])
    (tmp_path / "a.arrow").touch()
    with pytest.raises(ValueError, match=r"a\.arrow: the name must end in"):
        load_prompts(["a.arrow"])
    for prompt in ("Open notes.txt", "请解释package.json"):
        with pytest.raises(FileNotFoundError, match="goes into a row"):
            load_prompts([prompt])
        assert load_prompts([prompt], edition=1).prompts == [prompt]
    for options in ({"keep_rows": True}, {"legacy": True}):
        assert load_prompts(["c.jsonl"], **options).prompts == ["c.jsonl"]
    with pytest.raises(ValueError, match=r"index 1: 'a\.jsonl' names a file"):
        load_prompts(["one", "a.jsonl"])


def test_the_prompt_is_in_the_first_column_that_the_row_fills():
    rows = [{"prompt": x, "messages": CHAT} for x in (None, "", "a")]
    rows += [{"prompt": None, "text": "b"}, {"prompt": "", "text": "not a prompt"}]
    assert load_prompts(rows, edition=1).prompts == [CHAT, CHAT, "a", "b"]
    with pytest.raises(ValueError, match=r"index 2: .*'prompt' would be left out.*prompt_column"):
        load_prompts(rows)
    loaded = load_prompts(rows[:2] + rows[3:])
    assert (loaded.prompts, loaded.skipped_empty) == ([CHAT, CHAT, "b"], 1)
    assert loaded.prompt_columns == ("messages", "text")
    assert load_prompts(rows, legacy=True).prompts == ["a"]
    from_pandas = [{"prompt": np.nan, "messages": np.array(CHAT)}, {"prompt": np.nan, "text": "b"}]
    assert load_prompts(from_pandas).prompts == [CHAT, "b"]


def test_a_rows_template_arguments_come_as_data_sets_keep_them():
    tools, call = [{"name": "f"}], {"role": "assistant", "content": None, "tool_calls": [{}]}
    chat = [*CHAT, call, {"role": "tool", "content": "4"}]
    row = {
        "messages": chat,
        "tools": json.dumps(tools),
        "chat_template_kwargs": {"a": 1, "b": None},
    }
    loaded = load_prompts([row, {"messages": CHAT, "tools": np.nan, "chat_template_kwargs": ""}])
    assert loaded.prompts == [chat, CHAT] and loaded.columns["tools"][0] == row["tools"]
    assert [x.arguments for x in loaded.prompts] == [{"a": 1, "tools": tools}, {}]
    with pytest.raises(ValueError, match=r"index 0: 'tools' is .* a list of JSON schemas"):
        load_prompts([{"messages": CHAT, "tools": ["search"]}])
    for arguments, message in [("no", "must be a dict"), ({"tokenize": True}, "sets 'tokenize'")]:
        with pytest.raises(ValueError, match=f"index 0: chat_template_kwargs.*{message}"):
            load_prompts([{"messages": CHAT, "chat_template_kwargs": arguments}])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("p.csv", 'prompt\r\nDear Sir,\r\n"Dear Madam,"\r\n', ["Dear Sir,", "Dear Madam,"]),
        ("p.csv", "prompt,\nDear Sir,\n", ["Dear Sir"]),
        ("p.csv", 'prompt\n"two\nlines"\n', ["two\nlines"]),
        ("p.tsv", 'id\tprompt\n1\t"two\nlines"\n2\t5" long\n', ["two\nlines", '5" long']),
        pytest.param("p.csv", "prompt\n" + "a" * 200_000, ["a" * 200_000], id="long"),
    ],
)
def test_cells_keep_their_text(tmp_path, name, content, prompts):
    assert load_file(tmp_path, name, content).prompts == prompts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.tsv", 'prompt\n"a\nb\nc"\n', "line 2: a double quote opens"),
        ("p.csv", 'prompt,id\n"a,1\nb,2\nc",3\n', "line 2: a double quote opens"),
    ],
)
def test_a_row_that_can_be_read_in_two_ways_gets_a_warning(tmp_path, name, content, message):
    with pytest.warns(UserWarning, match=f"{name}, {message}"):
        load_file(tmp_path, name, content)


def test_quoted_code_that_is_indented_with_tabs_is_one_cell(tmp_path):
    code = "def f():\n\treturn 1"
    with (tmp_path / "p.tsv").open("w", newline="") as file:
        csv.writer(file, "excel-tab").writerows([["id", "prompt"], [1, code]])
    with pytest.warns(UserWarning, match="a double quote opens"):
        assert load_prompts(tmp_path / "p.tsv").prompts == [code]


def test_stray_quotes_merge_no_rows_but_in_a_run_that_began_so(tmp_path):
    content = 'prompt\tid\n"Hello\t1\nthere\t2\nbye"\t3\n'
    with pytest.raises(ValueError, match=r"p\.tsv, line 2: a double quote opens"):
        load_file(tmp_path, "p.tsv", content)
    assert load_file(tmp_path, "p.tsv", content, legacy=True).columns == {"id": ["3"]}


@pytest.mark.parametrize("depth", [101, 500, 100_000])
@pytest.mark.parametrize("name", ["p.json", "p.jsonl"])
def test_deep_json_is_refused_with_its_file(tmp_path, name, depth):
    with pytest.raises(ValueError, match=f"{name}, line 1: .*more than 100 deep"):
        load_file(tmp_path, name, "[" * depth + "]" * depth)
