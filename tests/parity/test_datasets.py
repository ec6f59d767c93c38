"""What `datasets` holds and writes is read as the rows that it was given."""

import datasets
from stage_runs import assistant, user

from jaxppo.lm.data import load_prompts


def test_mixed_values_arrive_as_they_were():
    def row(name, arguments, answer):
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        chat = [user("a"), assistant("") | {"tool_calls": [call]}, {"role": "tool", "content": "c"}]
        schema = {"name": name, "parameters": {x: {"type": "any"} for x in arguments}}
        return {"messages": chat, "tools": [schema], "answer": answer}

    rows = [row("add", {"x": 5}, "x"), row("find", {"x": "five", "y": [1]}, [7])]
    data = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    data.to_parquet("rows.parquet")
    for given in (data, "rows.parquet", data.data.table):
        loaded = load_prompts(given)
        assert loaded.prompts == [x["messages"] for x in rows]
        assert [x.arguments["tools"] for x in loaded.prompts] == [x["tools"] for x in rows]
        assert loaded.columns["answer"] == ["x", [7]]


def test_a_datasets_padding_reaches_no_template():
    tools = [[{"name": "f", "parameters": {name: "any"}}] for name in "xy"]
    data = datasets.Dataset.from_list([{"prompt": [user("a")], "tools": x} for x in tools])
    assert [x.arguments["tools"] for x in load_prompts(data).prompts] == tools
