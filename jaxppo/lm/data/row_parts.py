"""Builds a prompt, a chat and its answers from a row's columns, for every layout."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxppo.lm.data import chats, column_checks
from jaxppo.lm.data.chats import Chat, Message, Prompt, assistant, user
from jaxppo.lm.data.columns import ALIASES, Row, UnclearColumns, UnusedColumn
from jaxppo.lm.data.tables import column_key

Answer = str | list[Message]

SHAREGPT_ROLES = {
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bard", "bing", "model", "assistant"], "assistant"),
    **dict.fromkeys(["observation", "tool"], "tool"),
    "system": "system",
    "function_call": "assistant",
}


class Example(NamedTuple):
    layout: str
    prompt: Prompt
    """What is read but not trained on. It may be empty."""
    answers: tuple[Answer, ...]
    """One, or the chosen and the rejected: text after text, and messages after a chat."""
    margin: float = 0.0


def make_example(layout: str, prompt: Answer, answers: list[Answer]) -> Example:
    """Joins a prompt and its answers. If one of them is messages, all become messages."""
    if all(isinstance(part, str) for part in (prompt, *answers)):
        return Example(layout, prompt, tuple(answers))
    prompt = Chat([user(prompt)] if isinstance(prompt, str) else prompt)
    if ends_with_answer(prompt):
        raise ValueError("the prompt ends with the assistant's answer; end it before that message.")
    replies = [[assistant(x)] if isinstance(x, str) else x for x in answers]
    if any(reply and reply[0]["role"] != "assistant" for reply in replies):
        raise ValueError("an answer's first message must be the assistant's.")
    return Example(layout, prompt, tuple(replies))


def find_prompt(
    row: Row, chat: Chat, *, or_text: bool = False, or_input: bool = False
) -> tuple[str, Prompt] | None:
    """Returns the layout, and all that the model reads before the answer."""
    if chat:
        return chat_layout(row), chat
    if row.filled("prompt") or ("prompt" in row and not row.filled("instruction")):
        return "prompt", _with_context(row, "prompt")
    if "instruction" in row and not (row.filled("text") and _text_is_prompt(row, or_text)):
        return "Alpaca", _alpaca_prompt(row)
    if or_text and "text" in row:
        return "prompt", _with_context(row, "text")
    if or_input and row.filled("input"):
        return "Alpaca", _alpaca_prompt(row)
    return None


def _text_is_prompt(row: Row, may_be_the_prompt: bool) -> bool:
    """Chooses between `text` and an instruction. Alpaca's `text` is the whole example."""
    if not row.filled("instruction"):
        return True
    text, asked, given, *answers = map(
        row.peek, ("text", "instruction", "input", "completion", "chosen")
    )
    if "input" in row and not may_be_the_prompt:
        return False  # The row says what its input is.
    if column_checks.TextIndex([asked, given, *answers]).contains(text):
        return False
    if column_checks.TextIndex([text]).contains(asked):
        if not row.filled("completion", "chosen"):
            return True
        if not may_be_the_prompt or any(column_checks.ends_with(text, x) for x in answers):
            return False
    raise UnclearColumns("the row is ambiguous: 'text' may be the prompt, or part of it.")


def _with_context(row: Row, field: str) -> Prompt:
    """Returns the prompt with its input. A system message or a history makes it a chat."""
    prompt = text_or_messages(row.name(field), row.take(field))
    if not isinstance(prompt, str):
        return with_system(row, prompt)
    # Beside a prompt that is no question, `context` may be for a reward's eyes alone.
    is_question = row.sources[field] in ALIASES["instruction"]
    if row.filled("input") and _is_read(row, "input", is_question):
        given = row.text("input")
        if "input" in row.named or not column_checks.has_input(prompt, given):
            prompt = "\n\n".join(filter(str.strip, [prompt, given]))
    chat = with_system(row, [*_history(row), user(prompt if prompt.strip() else "")])
    return chat if len(chat) > 1 else str(prompt)


def _is_read(row: Row, field: str, is_question: bool = True) -> bool:
    """Returns whether a field adds to the prompt. If columns are named, only those do."""
    name = row.name(field)
    if name in row.named:
        return True
    if row.named and field == "input" and not isinstance(row.peek(field), str):
        return False  # Beside a prompt that RLHF has named, such as a program's test cases.
    return row.adds_unnamed and (name != "context" or is_question)


def _alpaca_prompt(row: Row) -> Chat:
    instruction = row.text("instruction")
    given = row.text("input") if _is_read(row, "input") else ""
    asked = "\n\n".join(filter(str.strip, [instruction, given]))
    chat = with_system(row, [*_history(row), user(asked)])
    headings = {"user": "### Instruction:\n", "assistant": "### Response:\n"}
    sections = [headings.get(x["role"], "") + chats.as_text([x]) for x in chat[:-1]]
    sections += [headings["user"] + instruction, *[f"### Input:\n{given}"] * bool(given.strip())]
    chat.plain = "\n\n".join([*sections, headings["assistant"]])
    return chat


def _history(row: Row) -> list[Message]:
    if not (row.filled("history") and _is_read(row, "history")):
        return []
    if is_chat(history := chats.parse_json(row.take("history")) or []):
        return read_messages("history", history)
    if not (isinstance(history, list | tuple) and all(map(_is_history_pair, history))):
        raise UnusedColumn("history", f"is {history!r:.100}, but must be [question, answer] pairs.")
    return [x for asked, content in history for x in (user(asked), assistant(content))]


def _is_history_pair(item: Any) -> bool:
    item = chats.plain(item)
    return isinstance(item, list | tuple) and [*map(type, item)] == [str, str]


def find_chat(row: Row) -> Chat:
    """Returns the row's chat, or an empty one. ColossalChat calls its chat `context`."""
    is_input = is_chat(row.peek("input")) and not row.filled("prompt", "text")
    if not (row.filled("messages") or is_input):
        return Chat()
    field = "messages" if row.filled("messages") else "input"
    if not is_chat(row.peek(field)) and _is_whole_chat(row.peek("chosen")):
        return Chat()  # The pair has its own prompt, so turns in another form are not needed.
    messages = read_messages(row.name(field), row.take(field))
    return with_system(row, messages) if messages else Chat()


def chat_layout(row: Row) -> str:
    first = chats.parse_json(chats.parse_json(row.peek("messages") or row.peek("input"))[0])
    return "ShareGPT" if first.get("from") else "OpenAI chats"


def with_system(row: Row, messages: list[Message]) -> Chat:
    system = row.text("system") if _is_read(row, "system") else ""
    chat = Chat(messages)
    if system.strip() and not (chat and chat[0]["role"] == "system"):
        return Chat([{"role": "system", "content": system}, *chat], chat.arguments)
    if system.strip() not in ("", chats.as_text(chat[:1]).strip()):
        raise UnusedColumn(row.name("system"), "differs from the chat's own system message.")
    return chat


def is_chat(value: Any) -> bool:
    if isinstance(value, list | tuple) and value:
        return isinstance(value[0], Mapping) and bool(value[0].keys() & {"role", "from"})
    return chats.is_chat_as_text(value)


def _is_whole_chat(value: Any) -> bool:
    return is_chat(value) and read_messages("chosen", value)[0]["role"] != "assistant"


def is_reply(value: Any) -> bool:
    """Returns whether it is the assistant's messages. A graph's edges have `from` too."""
    if isinstance(value, str) or not is_chat(value):
        return False
    speaker = column_key(value[0].get("role") or value[0].get("from"))
    return SHAREGPT_ROLES.get(speaker) == "assistant"


def without_answer(chat: list[Message]) -> list[Message]:
    end = len(chat)
    while end and chat[end - 1]["role"] == "assistant":
        end -= 1
    return chat[:end]


def ends_with_answer(chat: list[Message]) -> bool:
    return bool(chat) and chat[-1]["role"] == "assistant"


def text_or_messages(name: str, value: Any) -> Answer:
    if isinstance(value, str) and not chats.is_chat_as_text(value):
        return value
    if not isinstance(value, str | list | tuple | Mapping):
        raise ValueError(f"{name!r} is {value!r:.100}, but must be text or a list of messages.")
    return read_messages(name, [value] if isinstance(value, Mapping) else value)


def read_messages(name: str, value: Any) -> Chat:
    if (value := chats.parse_json(value)) is None:
        return Chat()
    if not isinstance(value, list | tuple):
        raise ValueError(
            f"{name!r} is {value!r:.100}, but must be a list of messages, or that as JSON text."
        )
    # pandas leaves each message as JSON text, where a Parquet file has it so.
    each = (chats.parse_json(x) if isinstance(x, str) and x[:1] == "{" else x for x in value)
    chat = Chat(map(chats.checked_message, map(_from_sharegpt, each)), chats.arguments_of(value))
    chat.plain = getattr(value, "plain", None)
    return chat


def _from_sharegpt(message: Any) -> Any:
    if not (isinstance(message, Mapping) and message.get("from") and not message.get("role")):
        return message
    speaker, content = column_key(message["from"]), message.get("value", message.get("content"))
    if speaker not in SHAREGPT_ROLES:
        raise ValueError(f"a message is from {message['from']!r}; use one of {[*SHAREGPT_ROLES]}.")
    others = {name: x for name, x in message.items() if name not in ("from", "value", "content")}
    if speaker == "function_call":
        calls = chats.parse_json(content)
        listed = calls if isinstance(calls, list) else [calls]
        wrapped = [{"type": "function", "function": x} for x in listed]
        return others | {"role": "assistant", "tool_calls": wrapped}
    return others | {"role": SHAREGPT_ROLES[speaker], "content": content}
