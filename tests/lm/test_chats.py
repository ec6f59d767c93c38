"""Messages on their way to a template: their keys, roles and results, and long chats."""

import pytest
from stage_runs import assistant, user
from tiny_tokenizers import make_tokenizer
from tokenizers import AddedToken

from jaxppo.lm.conversations import ConversationEnv
from jaxppo.lm.data import LossMasker, Prompts, TokenizationSettings, Tokenizer, chats

END = "<|end|>"
CALLS = "{% for c in m.tool_calls or [] %}({{ c.function.name }} ARGUMENTS){% endfor %}"
CALL = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
CALLING = assistant(None) | {"tool_calls": [CALL]}
FIRST_EDITION = TokenizationSettings(edition=1)


def template(body="{{ m.content }}", opening="", arguments="{{ c.function.arguments | tojson }}"):
    calls = CALLS.replace("ARGUMENTS", arguments)
    return (
        "{% for m in messages %}{{ m.role[0] }}:" + body + calls + END + "\n{% endfor %}"
        "{% if add_generation_prompt %}a:" + opening + "{% endif %}"
    )


PLAIN = template()
THINKS_LAST = template(
    "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}{{ m.content if m.content is string }}"
)
STRIPS_THOUGHTS = template("{{ m.content.split('</think>')[-1] }}", "<think>\n")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    words = make_tokenizer("byte-level", template=PLAIN)
    words.add_tokens([AddedToken("<|label|>", special=True)])
    words.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return folder


def rows(folder, answer, text=PLAIN, prompt=None, tokenization=None, room=99_999, **options):
    """Each row's text, with what is trained on in brackets."""
    tokenizer = Tokenizer(folder, tokenization=tokenization, chat_template=text)
    marker = LossMasker(tokenizer, room)
    if not isinstance(answer, str):
        prompt, answer = chats.Chat(prompt or ()), list(map(chats.checked_message, answer))
    turns = marker.turns(prompt, answer, **options)
    ids = iter(tokenizer.ids_of([text for turn in turns for text in turn[:2]]))
    shown = []
    for tokens, trained, _ in marker.marked(turns, ids):
        pieces = zip(map(tokenizer.spell, zip(tokens)), trained, strict=True)
        row = "".join(f"⟦{x}⟧" if mark else x for x, mark in pieces).replace("⟧⟦", "")
        shown.append(row.replace(END + "\n", "$").replace(END, "$").replace("⟧\n", "⟧"))
    return shown


@pytest.mark.parametrize(
    "keys",
    [
        *({key: 0} for key in ("loss", "weight", "loss_mask", "step_loss_mask", "loss_weight")),
        *({"weight": x} for x in ("0", "0.0", 0.0, False)),
        *({key: False} for key in ("train", "training", "trainable", "loss")),
        *({"train": "False"}, {"masked": True}, {"loss_scale": 0, "train": None}),
    ],
    ids=str,
)
def test_a_masked_answer_is_only_read(folder, keys):
    chat = [user("q") | keys, assistant("bad") | keys, user("r"), assistant("ok") | {"weight": "1"}]
    assert rows(folder, chat) == ["u:q$a:bad$u:r$a:⟦ok$⟧"]


@pytest.mark.parametrize(
    ("asked", "answered", "message"),
    [
        ({}, {"weight": 0.5}, "'weight' is 0.5"),
        ({}, {"loss": "no"}, "'loss' is 'no'"),
        ({}, {"weight": 1, "train": False}, "its 'train' says not to"),
        ({"train": True}, {}, "'train' asks to train on a message whose role is 'user'"),
        ({}, {"train_detail": [{"train": False}]}, "'train_detail'"),
        ({}, {"content": [{"type": "text", "text": "a", "train": False}]}, "part has 'train'"),
        *(({}, {key: "hm"}, f"an answer's '{key}'") for key in chats.REASONING_KEYS),
        ({}, {"refusal": "no"}, "a message's 'refusal'"),
        ({"images": ["a.png"]}, {}, "a message's 'images'"),
        ({"role": "usr"}, {}, "the role 'usr'"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(folder, asked, answered, message):
    with pytest.raises(ValueError, match=message):
        rows(folder, [user("q") | asked, assistant("a") | answered])


def test_a_stored_run_reads_as_it_did(folder):
    chat = [user("q"), assistant("a") | {"loss": 0, "thinking": "hm"}]
    assert rows(folder, chat, tokenization=FIRST_EDITION) == ["u:q$a:⟦a$⟧"]
    assert rows(folder, "b</s>\n", prompt="a", tokenization=FIRST_EDITION) == ["a⟦b</s>\n</s>⟧"]


@pytest.mark.parametrize("key", chats.REASONING_KEYS)
def test_reasoning_reaches_the_template_under_any_name(folder, key):
    chat = [user("q"), assistant("a") | {"reasoning_content": ""} | {key: "hm"}]
    assert rows(folder, chat, THINKS_LAST) == ["u:q$a:⟦<think>hm</think>a$⟧"]


@pytest.mark.parametrize(
    "answer",
    [
        assistant("<think>\nhm\n</think>\n\nso"),
        assistant("hm\n</think>\n\nso"),
        assistant("so") | {"thinking": "hm"},
    ],
)
def test_reasoning_that_a_template_strips_is_trained_as_it_is_generated(folder, answer):
    expected = "u:q$a:<think>\n⟦hm\n</think>\n\nso$⟧"
    assert rows(folder, [user("q"), answer], STRIPS_THOUGHTS) == [expected]


def test_a_special_token_stays_whole_where_the_answer_parts_from_its_opening(folder):
    text = template("{{ '</think>' * (m.role == 'assistant') }}{{ m.content }}", "<think>")
    assert rows(folder, [user("q"), assistant("so")], text) == ["u:q$a:⟦</think>so$⟧"]


def test_an_opening_that_follows_every_chat_is_not_trained_on(folder):
    text = PLAIN.replace("if add_generation_prompt", "if true")
    assert rows(folder, [user("q"), assistant("so")], text) == ["u:q$a:⟦so$⟧"]


@pytest.mark.parametrize(
    ("text", "written"),
    [
        (PLAIN, "{'degrees': 18}"),
        (
            template("{{ m.content | tojson if m.role == 'tool' else m.content }}"),
            '{"degrees": 18}',
        ),
        (template("{{ m.content if m.content is string }}"), '{"degrees": 18}'),
        (template("{{ '' + m.content }}"), '{"degrees": 18}'),
    ],
)
def test_a_result_that_is_data_goes_as_it_is_or_else_as_json(folder, text, written):
    chat = [user("q"), CALLING, {"role": "tool", "content": {"degrees": 18}}, assistant("so")]
    assert rows(folder, chat, text) == [f'u:q$a:⟦(f {{"a": 1}})$⟧t:{written}$a:⟦so$⟧']


@pytest.mark.parametrize("given", [{"a": 1}, '{"a": 1}'])
@pytest.mark.parametrize("written", ["{{ X | tojson }}", "{{ '' + X }}"])
def test_arguments_go_in_the_form_that_the_template_writes(folder, given, written):
    calling = CALLING | {"tool_calls": [{"function": {"name": "f", "arguments": given}}]}
    text = template(arguments=written.replace("X", "c.function.arguments"))
    assert rows(folder, [user("q"), calling], text) == ['u:q$a:⟦(f {"a": 1})$⟧']


def test_a_role_may_have_its_models_own_name(folder):
    roles = "user", "model", "ipython", "note", "assistant"
    text = template("{{ '!' if m.role == 'note' }}{{ m.content }}")
    chat = [{"role": role, "content": "x"} for role in roles]
    assert rows(folder, chat, text) == ["u:x$a:⟦x$⟧i:x$n:!x$a:⟦x$⟧"]


def test_a_prompt_is_refused_if_the_template_drops_part_of_it(folder):
    text = PLAIN.replace("in messages", "in messages if m.role != 'system'")
    tokenizer = Tokenizer(folder, chat_template=text)
    with pytest.raises(ValueError, match="role is 'system'"):  # Though its text is there.
        tokenizer.encode_prompt([{"role": "system", "content": "q"}, user("q")], 99)
    with pytest.raises(ValueError, match="leaves out the tools"):
        tokenizer.encode_prompt(chats.Chat([user("add")], {"tools": [{"name": "add"}]}), 99)


def test_a_side_of_a_pair_stays_one_row_where_the_template_rewrites_its_call(folder):
    side = [CALLING, {"role": "tool", "content": "r"}, assistant("so")]
    assert rows(folder, side, THINKS_LAST, [user("q")], in_one_row=True) == [
        'u:q$a:⟦(f {"a": 1})$⟧t:r$a:⟦<think></think>so$⟧'
    ]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [(f"b{END}\n", "a⟦b$⟧"), ("b</s> \n", "a⟦b</s>⟧"), ("<|label|>", "a⟦<|label|></s>⟧")],
)
def test_a_rendered_answer_gets_no_second_end_token(folder, answer, expected):
    assert rows(folder, answer, prompt="a") == [expected]


def numbered(turns):
    """Every seventh answer is masked."""
    answers = (assistant(f"a{n}") | {"loss": n % 7 > 0} for n in range(turns))
    return [x for n, answer in enumerate(answers) for x in (user(f"q{n}"), answer)]


def test_ten_times_the_turns_render_ten_times_the_messages(folder, monkeypatch):
    render, sizes = Tokenizer.render, []

    def counting(self, chat, *others):
        sizes.append(len(chat))
        return render(self, chat, *others)

    monkeypatch.setattr(Tokenizer, "render", counting)
    totals = []
    for turns in (30, 300):
        pieces = [f"u:q{n}$a:" + (f"⟦a{n}$⟧" if n % 7 else f"a{n}$") for n in range(turns)]
        assert rows(folder, numbered(turns)) == ["".join(pieces)]
        totals.append(sum(sizes))
        sizes.clear()
    assert totals[1] < 12 * totals[0]


def test_a_long_chat_is_right_where_a_turn_depends_on_its_place(folder):
    (row,) = rows(folder, numbered(7), template("{{ m.content }}{{ loop.index }}"))
    assert row.endswith("u:q511$a:⟦a512$⟧u:q613$a:⟦a614$⟧")
    assert len(rows(folder, numbered(7), THINKS_LAST)) == 6


SYSTEM = {"role": "system", "content": "be"}


@pytest.mark.parametrize(
    ("prompt", "first", "tokenization", "expected"),
    [
        ([SYSTEM, user("play. ")], "go", None, [SYSTEM, user("play. go")]),
        ("play. ", "go", None, [user("play. go")]),
        ([SYSTEM], "go", None, [SYSTEM, user("go")]),
        ([SYSTEM, user("play")], [user("go")], None, [SYSTEM, user("go")]),
        ("", "go", None, [user("go")]),
        ([SYSTEM, user("play")], "go", FIRST_EDITION, [user("go")]),
    ],
)
def test_an_envs_first_text_is_appended_to_the_prompt(
    folder, prompt, first, tokenization, expected
):
    env = ConversationEnv(Tokenizer(folder, tokenization=tokenization), object, (), 2, 1)
    assert env.first_messages(Prompts([prompt], {}), 0, first) == expected
