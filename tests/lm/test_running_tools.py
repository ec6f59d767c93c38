"""Where a tool runs, how it is stopped, and how a response template reads its call."""

import asyncio
import concurrent.futures
import contextlib
import os
import re
import sqlite3
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from talking import STOP, TEMPLATE, divide, talking_config, write_talker

import jaxppo
from jaxppo.lm.conversations.calls import Call, Reply, call_reader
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


@pytest.mark.parametrize(
    "work",
    [
        spin,
        spin_in_the_loop,
        lambda: time.sleep(600),
        lambda: re.fullmatch("(a+)+b", "a" * 99),
        lambda: pow(9, 9**9),
        lambda: sqlite3.connect(":memory:").execute(ENDLESS_QUERY).fetchall(),
    ],
)
@pytest.mark.skipif(os.name != "posix", reason="It needs signals.")
def test_work_that_times_out_has_stopped(work):
    run_within(60, lambda: asyncio.sleep(0))
    threads = set(threading.enumerate())
    with pytest.raises(TimedOut):
        run_within(0.1, work)
    assert set(threading.enumerate()) <= threads
    assert run_within(60, lambda: asyncio.sleep(0, "free")) == "free"


def test_it_is_stopped_outside_the_main_thread_too():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert isinstance(pool.submit(run_within, 0.1, spin).exception(60), TimedOut)


@pytest.mark.skipif(os.name != "posix", reason="It needs a shell.")
def test_its_processes_are_killed_and_older_ones_are_not():
    def work():
        subprocess.run("sleep 600 & echo $! > pid; wait", shell=True, check=False)

    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as older:
        with pytest.raises(TimedOut):
            run_within(2, work)
        assert older.poll() is None
        older.communicate(b"\n")
    with contextlib.suppress(psutil.NoSuchProcess):
        sleeper = psutil.Process(int(Path("pid").read_text()))
        assert not psutil.wait_procs([sleeper], 2)[1] or sleeper.status() == psutil.STATUS_ZOMBIE


def test_async_tools_of_different_conversations_overlap(tmp_path):
    both_in = asyncio.Barrier(2)

    async def meet():
        """Waits for the other."""
        await both_in.wait()
        return "met"

    box, answers = Toolbox.of([meet], 60), []
    form = call_reader(Tokenizer(write_talker(tmp_path)), list(box.schemas.values()))
    for conversation in (Conversation(None, form) for _ in range(2)):
        conversation.tools = box
        answers.append(conversation.answer(Reply('<c>{"name": "meet"}</c>', [], []), False))
        conversation.close()
    assert [x.result().messages[0]["content"] for x in answers] == ["met"] * 2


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
    reader = call_reader(tokenizer, list(Toolbox.of([divide], 1).schemas.values()))
    ids = tokenizer.ids_of([f"so<c>divide:a=6;b=3;</c>{STOP}", f"u:go{STOP}a:"])
    assert reader.message(Reply("", *ids)) == (
        {"content": "so"},
        [Call("divide", {"a": 6, "b": 3})],
    )
