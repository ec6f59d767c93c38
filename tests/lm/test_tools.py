"""Reading a model's calls, and running the functions that they name."""

import asyncio
import enum
import sys
import threading
from fractions import Fraction
from typing import Literal

import pytest
from talking import TEMPLATE, divide, write_talker
from tiny_models import CHAT_TEMPLATE

from jaxppo.lm.conversations.calls import Call, JsonCallParser, make_call_parser
from jaxppo.lm.conversations.tools import Toolbox
from jaxppo.lm.data import Tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:The tool ")
TAGGED, BARE = JsonCallParser("<c>", "</c>", "arguments"), JsonCallParser("", "", "parameters")
LISTED = JsonCallParser("[CALLS]", "", "arguments")
ONE = '{"name": "f", "arguments": {"a": "</c><c>"}}'
READ = Call("f", {"a": "</c><c>"})


@pytest.mark.parametrize(
    ("form", "reply", "text", "calls"),
    [
        (TAGGED, "no call", "no call", []),
        (TAGGED, f"so <c>\n{ONE}\n</c> and <c>{ONE}", "so ", [READ, READ]),
        (TAGGED, f"<think><c>{ONE}</c></think>no", f"<think><c>{ONE}</c></think>no", []),
        (TAGGED, '<c>{"name": "f", "arguments": "{\\"a\\": 1}"}</c>', "", [Call("f", {"a": 1})]),
        (TAGGED, '<c>{"name": "f"}</c>', "", [Call("f", {})]),
        (LISTED, f"[CALLS] [{ONE}, {ONE}]", "", [READ, READ]),
        (BARE, '<|python_tag|>{"name": "f", "parameters": {}}', "", [Call("f", {})]),
        (BARE, '{"answer": 4}', '{"answer": 4}', []),
    ],
)
def test_calls_are_read(form, reply, text, calls):
    assert form.read(reply) == (text, calls)


@pytest.mark.parametrize(
    "body",
    [
        *("", "f(1)", "[]", "7", '{"name": 1}', '{"name": "f", "arguments": [1]}', "[" * 100_000),
        *('{"name": "f"}}', '{"name": "f", "arguments": {"a": NaN}}', "{'name': 'f'}"),
    ],
    ids=lambda body: body[:20],
)
def test_a_malformed_call_is_told_the_form(body):
    (call,) = TAGGED.read(f"<c>{body}</c>")[1]
    assert '<c>{"name": "...", "arguments": {...}}</c>' in call.problem


def test_the_form_comes_from_the_template_and_one_without_tools_is_refused(tmp_path):
    folder, schemas = write_talker(tmp_path), list(Toolbox.of([divide], 1).schemas.values())
    assert make_call_parser(Tokenizer(folder), schemas) == TAGGED
    with pytest.raises(ValueError, match="has no tools"):
        make_call_parser(Tokenizer(folder, chat_template=CHAT_TEMPLATE), schemas)
    other = TEMPLATE.replace("call.function | tojson", "call.function.name")
    with pytest.raises(ValueError, match="as a JSON object"):
        make_call_parser(Tokenizer(folder, chat_template=other), schemas)


def act(
    how: Literal["hang", "exit", "third", "table", "half", "timeout"], n: list[int] | None = None
):
    """Acts.

    Args:
        how: In which way.
        n: Unused.
    """
    if how == "hang":
        RELEASE.wait(60)
    if how == "exit":
        sys.exit(3)
    if how == "timeout":
        raise TimeoutError("its own")
    return {"third": Fraction(1, 3), "table": {"é": [1]}, "half": "a\ud800"}.get(how)


async def nap(seconds: float):
    """Sleeps.

    Args:
        seconds: For how long.
    """
    try:
        await asyncio.sleep(seconds)
    except asyncio.CancelledError:
        CANCELLED.set()
        raise
    return "rested"


RELEASE, CANCELLED = threading.Event(), threading.Event()


@pytest.mark.parametrize(
    ("name", "arguments", "text", "counter"),
    [
        ("divide", {"a": 6, "b": 3}, "2", None),
        ("nap", {"seconds": 0}, "rested", None),
        ("act", {"how": "third", "n": None}, "1/3", None),
        ("act", {"how": "table", "n": [1]}, '{"é": [1]}', None),
        ("act", {"how": "half"}, "a?", None),
        ("divide", {"a": 6, "b": 0}, "Error: divide raised ZeroDivisionError", "failed_calls"),
        ("act", {"how": "exit"}, "Error: act raised SystemExit: 3", "failed_calls"),
        ("act", {"how": "timeout"}, "Error: act raised TimeoutError", "failed_calls"),
        ("eval", {"a": "1"}, "Error: there is no tool 'eval', only divide", "malformed_calls"),
        ("divide", {"a": 6}, "Error: divide: missing a required argument", "malformed_calls"),
        ("divide", {"a": "6", "b": 2}, "Error: divide: a must fit", "malformed_calls"),
        ("divide", {"a": True, "b": 2}, "Error: divide: a must fit", "malformed_calls"),
        ("act", {"how": "other"}, "Error: act: how must fit", "malformed_calls"),
        ("act", {"how": "table", "n": ["1"]}, "Error: act: n must fit", "malformed_calls"),
    ],
)
def test_each_outcome_is_text(name, arguments, text, counter):
    (outcome,) = Toolbox.of([divide, act, nap], 60).run([Call(name, arguments)])
    assert (outcome.text[: len(text)], outcome.counter) == (text, counter)


class Side(enum.Enum):
    LEFT = "left"


def typed(
    table: dict[str, int] | None = None,
    pair: tuple[int, str] | None = None,
    either: list[int] | str = "",
    one: Literal[1, 2] = 1,
    side: Side = Side.LEFT,
):
    """Takes many types.

    Args:
        table: A.
        pair: B.
        either: C.
        one: D.
        side: E.
    """
    return side.name


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("table", {"a": 1}, {"a": "1"}),
        ("pair", [1, "a"], [1, "a", 2]),
        ("either", [1], 5.5),
        ("one", 2, True),
        ("side", "left", "LEFT"),
    ],
)
def test_values_must_fit_their_hints(name, good, bad):
    first, second = Toolbox.of([typed], 60).run([Call("typed", {name: x}) for x in (good, bad)])
    assert (first.text, second.counter) == ("LEFT", "malformed_calls")


def test_a_slow_call_is_stopped_and_an_async_one_is_cancelled():
    outcomes = Toolbox.of([act, nap], 0.2).run(
        [Call("act", {"how": "hang"}), Call("nap", {"seconds": 60})]
    )
    RELEASE.set()
    assert [x.counter for x in outcomes] == ["timed_out_calls"] * 2
    assert outcomes[0].text == "Error: act took over 0.2 seconds"
    assert CANCELLED.wait(30)


def test_a_reply_has_a_limit_of_calls_and_a_row_may_offer_fewer_tools():
    box = Toolbox.of([divide, act], 60)
    faults = [x.counter for x in box.run([Call("divide", {"a": 1, "b": 1})] * 18)]
    assert faults == [None] * 16 + ["malformed_calls"] * 2
    assert list(box.limited_to([box.schemas["act"]]).functions) == ["act"]
    with pytest.raises(ValueError, match="the tool 'other'"):
        box.limited_to([{"name": "other"}])
