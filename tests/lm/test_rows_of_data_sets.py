"""Rows as well-known data sets, and the scripts that prepare them, write them."""

import dataclasses
import types

import pytest
from marked_rows import load
from stage_runs import assistant, user
from tiny_models import STOP

from jaxppo.lm.data import Tokenizer, load_prompts
from jaxppo.lm.stages.plan_lines import marked_line

SYSTEM = {"role": "system", "content": "be"}
ASKED, FINISHED = [SYSTEM, user("why?")], [user("why?"), assistant("so")]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ASKED, "problem": "why?", "solution": "so", "messages": FINISHED},
        {"prompt": "user: why? assistant:", "messages": FINISHED},
        {"prompt": ASKED, "instruction": "why?", "input": "", "output": "so"},
        {"prompt": "do: sort\non: c a\nso:", "instruction": "sort", "input": "c a", "output": "b"},
        {"prompt": ASKED, "question": "how come?", "query": "select a"},
        {"prompt": ASKED, "input": ["a b", "c d"], "output": ["e", "f"]},
        {"prompt": [user("sort c a for me")], "input": "c a"},
        {"prompt": "a", "label": 0, "weight": 2, "reasoning": "r", "solution": "s", "choices": [1]},
    ],
)
def test_the_columns_that_a_prompt_was_made_of_go_to_the_reward(row):
    loaded = load_prompts([row])
    assert loaded.prompts == [row["prompt"]]
    assert loaded.columns == {name: [x] for name, x in row.items() if name != "prompt"}


def test_a_prompt_that_is_the_whole_example_is_refused():
    with pytest.raises(ValueError, match="ambiguous"):
        load_prompts([{"prompt": "do: sort\nso: b", "instruction": "sort", "output": "b"}])


def test_data_beside_a_named_prompt_is_the_rewards():
    row = {"question": "why?", "context": {"title": ["t"]}}
    with pytest.raises(ValueError, match=r"'context' is .* only for the reward"):
        load_prompts([row])
    assert load_prompts([row], "question").prompts == ["why?"]


@pytest.mark.parametrize(
    "prompt", ["word: cat\nin french:", "put 'cat' in french:", "in french: cat."]
)
def test_an_input_that_the_prompt_sets_off_is_not_added_again(prompt):
    assert load_prompts([{"prompt": prompt, "input": "cat"}]).prompts == [prompt]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("choices", x) for x in (["so", "no"], [4, 5], {"text": ["so"], "label": ["A"]})],
        *[("options", {"A": "so"}), ("passage", "it was"), ("article", "it"), ("text", "it was")],
    ],
)
def test_what_a_question_is_about_is_never_dropped(model, name, value):
    row = {"question": "why?", "answer": "so", name: value}
    for read in (load_prompts, lambda rows: load(model, rows)):
        with pytest.raises(ValueError, match=f"'{name}' (would be left out|may be the prompt)"):
            read([row])
    assert load(model, [row], columns={name: None})[1] == ["u:why?$ a:[so$]"]


def test_choices_that_the_question_lists_may_stay(model):
    row = {"question": "so or no?", "choices": ["so", "no"], "answer": "so"}
    assert load(model, [row])[1] == ["u:so or no?$ a:[so$]"]


def test_a_text_that_holds_the_question_is_not_taken_for_the_whole_example():
    row = {"text": "it is so. read this, and say why?", "question": "why?"}
    assert load_prompts([row]).prompts == [row["text"]]
    with pytest.raises(ValueError, match="'text' may be the prompt"):
        load_prompts([row | {"answer": "so"}])


def test_whole_chats_need_no_other_form_of_the_conversation(model):
    row = {"chosen": FINISHED, "rejected": [user("why?"), assistant("no")]}
    row["conversation"] = [{"input": "why?", "output": "so"}]
    assert load(model, [row], pairs=True)[1] == ["u:why?$ a:[so$]", "u:why?$ a:[no$]"]


@pytest.mark.parametrize(
    "prompt", ["a", " ", '[{"role": "user", "content": "a"}]', [user("a")], [user(" ")]]
)
@pytest.mark.parametrize("answer", ["b", 4, None, [assistant("b")]])
def test_the_fast_path_for_plain_prompts_changes_nothing(prompt, answer):
    rows = [{"Prompt": prompt, "answer": answer, "id": 1}, {"Prompt": "c", "answer": 1, "id": 2}]
    quick, slow = load_prompts(rows), load_prompts(list(map(types.MappingProxyType, rows)))
    assert dataclasses.astuple(quick) == dataclasses.astuple(slow)


@pytest.mark.parametrize("chat", [[user("a")], FINISHED, [*FINISHED, user("b")]])
def test_the_fast_path_for_plain_chats_changes_nothing(chat):
    row = {"messages": chat, "answer": "c"}
    quick, slow = load_prompts([row]), load_prompts([types.MappingProxyType(row)])
    assert dataclasses.astuple(quick) == dataclasses.astuple(slow)


def test_the_plans_example_spells_each_token_a_few_times(model):
    examples, _ = load(model, [FINISHED * 30], max_length=999)
    tokenizer, spelt = Tokenizer(model), []
    spell = tokenizer.spell
    tokenizer.spell = lambda ids: spelt.extend(ids) or spell(ids)
    assert f"a:[[so{STOP}]] u:why?" in marked_line(examples, 0, tokenizer)
    assert len(spelt) <= 3 * len(examples.tokens)


@pytest.mark.parametrize("answer", [4, [1, 2], [{"from": "a", "to": "b"}], [{"role": "cook"}]])
def test_an_answer_that_is_data_does_not_change_the_prompt(answer):
    row = {"prompt": "say why?", "instruction": "why?", "output": answer}
    assert load_prompts([row]).prompts == ["say why?"]
    with pytest.raises(ValueError, match="'text' may be the prompt"):
        load_prompts([{"text": "say why?", "question": "why?", "answer": answer}])


@pytest.mark.parametrize("label", [False, "False"])
def test_a_message_with_a_false_label_is_not_trained_on(model, label):
    chat = [user("a"), assistant("no") | {"label": label}, user("a"), assistant("so")]
    assert load(model, [chat])[1] == ["u:a$ a:no$ u:a$ a:[so$]"]
