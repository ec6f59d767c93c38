"""Where a tool runs, how it is stopped, and how a response template reads its call."""

import asyncio
import concurrent.futures
import contextlib
import functools
import os
import re
import select
import sqlite3
import subprocess
import sys
import threading
import time

import pytest
from talking import STOP, TEMPLATE, divide, talking_config, write_talker

import jaxppo
from jaxppo.lm.conversations.calls import Call, Reply, make_call_parser
from jaxppo.lm.conversations.conversation import Conversation
from jaxppo.lm.conversations.time_limit import TimedOut, run_within
from jaxppo.lm.conversations.tools import Toolbox
from jaxppo.lm.data import Tokenizer

ENDLESS_QUERY = "with recursive n(x) as (select 1 union all select x from n) select count(*) from n"


@pytest.fixture
def database():
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        yield connection


@pytest.mark.filterwarnings("ignore:No tool call of iteration")
def test_a_tool_can_use_a_connection_that_the_users_thread_made(tmp_path, database):
    database.execute("create table calls (a)")

    def query(a: int, b: int):
        database.execute("insert into calls values (?)", [a])

    query.__name__, query.__doc__ = "divide", divide.__doc__
    config = talking_config(write_talker(tmp_path), tools=[query], iterations=1)
    history = jaxppo.train(config).history
    calls = history["episode/tool_calls"][0] - history["episode/malformed_calls"][0]
    assert database.execute("select count(*) from calls").fetchone()[0] == calls > 0
    assert history["episode/failed_calls"][0] == 0


def answers(tmp_path, tool, count=1):
    """What that many conversations read, which call the tool at once."""
    box = Toolbox.of([tool], 60)
    form = make_call_parser(Tokenizer(write_talker(tmp_path)), list(box.schemas.values()))
    reply, futures = Reply(f'<c>{{"name": "{tool.__name__}"}}</c>', [], []), []
    with contextlib.ExitStack() as closing:
        for conversation in (Conversation(None, form) for _ in range(count)):
            closing.callback(conversation.close)
            conversation.tools = box
            futures.append(conversation.answer(reply, False))
        results = [x.result() for x in futures]
        return [(x() if callable(x) else x).messages[0]["content"] for x in results]


def test_a_tool_that_catches_the_refusal_gets_its_connection(tmp_path, database):
    def first(query):
        return database.execute(query).fetchone()[0]

    def ask():
        """Asks."""
        try:
            return first("select 7")
        except sqlite3.Error as error:
            return f"Error: {error}"

    assert answers(tmp_path, ask, 2) == ["7", "7"]


def test_a_tool_that_holds_a_connection_has_each_side_effect_once(tmp_path, database):
    sent, cursor = [], database.cursor()

    def ask():
        """Asks."""
        sent.append("mail")
        return cursor.execute("select 7").fetchone()[0]

    assert answers(tmp_path, ask, 3) == ["7"] * 3
    assert sent == ["mail"] * 3


def test_a_call_ends_at_its_first_use_of_another_threads_connection(tmp_path, database):
    class Hidden:
        cursor = database.cursor()

    ends = []

    def ask():
        """Asks."""
        with contextlib.suppress(Exception):
            Hidden.cursor.execute("select 7")
        ends.append(threading.current_thread())
        return Hidden.cursor.fetchone()[0]

    assert answers(tmp_path, ask, 2) == ["7", "7"]
    assert ends == [threading.current_thread()] * 2


def test_a_refused_call_is_repeated_and_its_tool_stays_in_the_callers_thread(database):
    class Hidden:
        execute = staticmethod(functools.partial(database.execute))  # No profile hook sees it.

    def ask():
        """Asks."""
        try:
            return Hidden.execute("select 7").fetchone()[0]
        except sqlite3.Error as error:
            raise RuntimeError from error

    box, calls = Toolbox.of([ask], 60), [Call("ask", {})]
    assert box.finish(calls, box.run(calls)) == [("7", None)]
    assert box.in_caller == {"ask"}


def test_plain_tools_of_different_conversations_overlap(tmp_path):
    both_in = threading.Barrier(2, timeout=30)
    shared = sqlite3.connect(":memory:", check_same_thread=False)

    def meet():
        """Waits for the other."""
        both_in.wait()
        return "met" if shared else ""

    with contextlib.closing(shared):
        assert answers(tmp_path, meet, 2) == ["met"] * 2


def test_a_failing_tool_is_named_once_with_its_error():
    with pytest.warns(jaxppo.TrainingWarning) as caught:
        Toolbox.of([divide], 60).run([Call("divide", {"a": 1, "b": 0})] * 3)
    (warning,) = caught
    assert re.match("The tool 'divide' raised ZeroDivisionError: .* by zero", str(warning.message))


def spin():
    while True:
        with contextlib.suppress(Exception):
            sum(range(100))


async def spin_in_the_loop():
    spin()


def query_by_name():
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        connection.execute(ENDLESS_QUERY)


def query_unnamed():
    sqlite3.connect(":memory:").execute(ENDLESS_QUERY).fetchall()


@pytest.mark.parametrize(
    ("work", "here"),
    [
        *((x, here) for x in (spin, query_by_name, query_unnamed) for here in (False, True)),
        (spin_in_the_loop, False),
        (lambda: time.sleep(600), True),
        (lambda: re.fullmatch("(a+)+b", "a" * 99), True),
        (lambda: pow(9, 9**9), True),
    ],
)
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.skipif(os.name != "posix", reason="It needs signals.")
def test_work_that_times_out_has_stopped(work, here):
    run_within(60, lambda: asyncio.sleep(0))
    threads = set(threading.enumerate())
    with pytest.raises(TimedOut):
        run_within(0.1, work, here=here)
    for thread in set(threading.enumerate()) - threads:
        thread.join(30)
        assert not thread.is_alive()
    assert run_within(60, lambda: asyncio.sleep(0, "free")) == "free"
    assert sys.getprofile() is None


def test_it_is_stopped_outside_the_main_thread_too():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert isinstance(pool.submit(run_within, 0.1, spin, here=True).exception(60), TimedOut)


@pytest.mark.filterwarnings("ignore:The tool ")
def test_a_tool_that_overran_with_the_gil_moves_to_the_callers_thread():
    def hog():
        """Lets no other thread run."""
        while time.thread_time() < 1:
            pass

    box, interval = Toolbox.of([hog], 0.1), sys.getswitchinterval()
    sys.setswitchinterval(60)
    try:
        (outcome,) = box.run([Call("hog", {})])
    finally:
        sys.setswitchinterval(interval)
    assert (outcome.counter, box.in_caller) == ("timed_out_calls", {"hog"})


def test_a_call_is_stopped_when_its_conversation_closes():
    closed, threads = concurrent.futures.Future(), []

    def work():
        """Never ends."""
        threads.append(threading.current_thread())
        closed.set_result(None)
        spin()

    assert Toolbox.of([work], 600).run([Call("work", {})] * 2, closed) == []
    (thread,) = threads
    thread.join(30)
    assert not thread.is_alive()


@pytest.mark.parametrize("here", [False, True])
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells who started a process.")
def test_its_processes_are_killed_and_those_of_others_are_not(here):
    began, (read, write) = threading.Event(), os.pipe()

    def work():
        began.set()
        subprocess.run("sleep 600 & wait", shell=True, check=False, stdout=write)

    def other():
        began.wait(30)
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
            timed_out.wait(30)
            return process.poll()

    timed_out = threading.Event()
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as older,
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        beside = pool.submit(run_within, 60, other)
        with pytest.raises(TimedOut):
            run_within(1, work, here=here)
        timed_out.set()
        assert (older.poll(), beside.result()) == (None, None)
    os.close(write)
    assert select.select([read], [], [], 30)[0]  # The pipe ends with the last that holds it.
    os.close(read)


def test_async_tools_of_different_conversations_overlap(tmp_path):
    both_in = asyncio.Barrier(2)

    async def meet():
        """Waits for the other."""
        await both_in.wait()
        return "met"

    assert answers(tmp_path, meet, 2) == ["met"] * 2


def test_a_response_template_reads_calls_that_are_no_json(tmp_path):
    written = "{{ call.function.name }}:{% for k, v in call.function.arguments.items() %}"
    text = TEMPLATE.replace(
        "{{ call.function | tojson }}", written + "{{ k }}={{ v }};{% endfor %}"
    )
    tokenizer = Tokenizer(write_talker(tmp_path), chat_template=text)
    if not hasattr(tokenizer.pretrained, "get_response_parser"):
        pytest.skip("This transformers has no response templates.")
    calls = {
        "open_pattern": r"<c>(?P<name>\w+):",
        "close": "</c>",
        "repeats": True,
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"(?P<key>\w+)=(?P<value>\w+);"},
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    }
    fields = {"tool_calls": calls, "content": {"close": STOP, "content": "text"}}
    tokenizer.pretrained.response_template = {"start_anchor": "a:", "fields": fields}
    reader = make_call_parser(tokenizer, list(Toolbox.of([divide], 1).schemas.values()))
    ids = tokenizer.ids_of([f"so<c>divide:a=6;b=3;</c>{STOP}", f"u:go{STOP}a:"])
    assert reader.message(Reply("", *ids)) == (
        {"content": "so"},
        [Call("divide", {"a": 6, "b": 3})],
    )
