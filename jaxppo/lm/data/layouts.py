"""The one reader of rows: it finds a row's layout, and from that its prompt and answers."""

from typing import Any, Literal

from jaxppo.lm.data import chats, column_checks, pairs
from jaxppo.lm.data import row_parts as parts
from jaxppo.lm.data.chats import Chat, Prompt
from jaxppo.lm.data.columns import Row, UnclearColumns, is_blank, sole_prompt
from jaxppo.lm.data.row_parts import Example
from jaxppo.lm.data.tables import column_key

Wanted = Literal["prompt", "answer", "pair"]

WITHOUT_PROMPT = ("text", "OpenAI chats", "ShareGPT")
_FLAGS = {"true": True, "false": False}  # A table holds them as text.
_NEEDED = {
    "prompt": "'prompt', messages, conversations, instruction, text, or chosen and rejected",
    "answer": "messages, conversations, prompt and completion, instruction and output, or text",
    "pair": "chosen and rejected",
}


def read_row(
    row: Row, wanted: Wanted, *, tools_make_a_chat: bool = True, checked: bool = True
) -> Example:
    """Reads a row, and refuses it if a column that matters would be dropped.

    Args:
        wanted: a pair gives its chosen as the answer. For a prompt, `answers` are those that
            were taken off the end of a chat.
        tools_make_a_chat: a text prompt with tools becomes a chat, as one with a system message.
        checked: False for the rows of `first_edition`, which have no other columns left.
    """
    column_checks.refuse_media(row)
    if wanted == "prompt" and checked:
        _ignore_sources_of_prompt(row)
    example = _pair(row, checked) if wanted == "pair" else _single(row, wanted, checked)
    if checked and tools_make_a_chat and isinstance(example.prompt, str) and _tools(row):
        example = _as_chat(example)
    if isinstance(example.prompt, Chat):
        _add_arguments(example.prompt, row)
    for part in (example.prompt, *example.answers):
        chats.check_text(part if isinstance(part, str) else chats.as_text(part))
    if checked:
        column_checks.refuse_quoted_flags(chats.arguments_of(example.prompt))
        if wanted != "prompt" or isinstance(example.prompt, Chat):
            column_checks.refuse_unread_tools(row)
        if isinstance(example.prompt, Chat) and example.prompt[-1:] == [chats.user("")]:
            return example._replace(prompt=Chat())  # A system message alone asks nothing.
        _check_unread_columns(row, example, wanted)
    if wanted == "prompt" and example.layout in WITHOUT_PROMPT and example.answers:
        return _split_last_answer(example, row)
    return example


def _check_unread_columns(row: Row, example: Example, wanted: Wanted) -> None:
    # RLHF names its prompt's column alone, and the others are the reward's.
    if not (row.named and row.adds_unnamed):
        whole = example.answers if example.layout in WITHOUT_PROMPT else ()
        asked = [x if isinstance(x, str) else parts.without_answer(x) for x in whole]
        column_checks.refuse_unread_prompts(row, [example.prompt, *asked], example.answers)
    if not row.named and row.was_read("instruction"):
        column_checks.refuse_unread_material(row, example.prompt)
    if wanted != "prompt":
        column_checks.refuse_labels_and_weights(row, example.layout == "text")
    if wanted == "answer":
        column_checks.refuse_unread_answers(row, [example.prompt, *example.answers])


def plain_prompt(row: dict[Any, Any]) -> tuple[Prompt, str] | None:
    """Returns the prompt and its column for the commonest rows: a fast path for `read_row`."""
    if not (found := sole_prompt(tuple(row))):
        return None
    prompt, key = row[found[0]], column_key(found[0])
    if isinstance(prompt, list) and prompt and all(map(chats.is_plain_message, prompt)):
        if prompt[-1]["role"] != "user" or not prompt[-1]["content"].strip():
            return None
        chat = parts.read_messages(key, prompt)
        chats.check_text(chats.as_text(chat))
        column_checks.refuse_quoted_flags(chat.arguments)
        return chat, key
    if key != "prompt" or not isinstance(prompt, str) or not prompt.strip():
        return None
    for name in (found[0], *found[1]):
        if not isinstance(row[name], str | int) or chats.is_chat_as_text(row[name]):
            return None
    chats.check_text(prompt)
    return str(prompt), key


def _ignore_sources_of_prompt(row: Row) -> None:
    """Ignores the columns that a `prompt` for RLHF was made of. They stay for the reward."""
    if not (row.filled("prompt") and row.filled("messages", "instruction", "input")):
        return
    prompt, answer = row.peek("prompt"), row.peek("completion")
    held = column_checks.TextIndex([prompt])
    is_chat = parts.is_chat(prompt) and any(
        x["role"] == "user" for x in parts.read_messages("prompt", prompt)
    )
    if is_chat and not (isinstance(given := row.peek("input"), str) or parts.is_chat(given)):
        row.ignore("input")
    questions = [row.values[name] for name in row.filled("instruction")]
    # Some data sets call the whole example, with its answer, the `prompt`.
    if is_chat or (held.contains(questions) and not held.contains_answer(answer, strictly=True)):
        row.ignore("instruction")
    if not parts.is_chat(chat := row.peek("messages")) or column_checks.TextIndex([chat]).contains(
        prompt
    ):
        return
    if is_chat or held.contains(
        parts.without_answer(parts.read_messages(row.name("messages"), chat))
    ):
        row.ignore("messages")


def _single(row: Row, wanted: Wanted, checked: bool = True) -> Example:
    answered, chat = wanted != "prompt", parts.find_chat(row)
    if chat and (parts.ends_with_answer(chat) or not row.filled("completion", "chosen")):
        if answered and not any(message["role"] == "assistant" for message in chat):
            raise ValueError(
                f"{row.name('messages')!r} has no message by the assistant, so nothing to train on."
            )
        return Example(parts.chat_layout(row), Chat((), chat.arguments), (chat,))
    if not any(is_blank(row.values.get(x)) for x in ("prompt", "instruction", "output")):
        raise UnclearColumns("the row is ambiguous: it has a prompt, and instruction and output.")
    has_prompt = chat or row.filled("prompt", "instruction")
    if pairs.has_pair(row) and not (has_prompt and row.filled("completion")):
        layout, prompt, answers, _ = pairs.read_pair(row, chat, answered and checked)
        row.mark_unread("rejected")
        return Example(f"the chosen of {layout}" if answered else layout, prompt, answers[:1])
    # Beside half of another layout, `text` is more likely a label or an input than all there is.
    if answered and "text" in row and not row.filled("prompt", "completion", "instruction"):
        return Example("text", "", (row.text("text"),))
    found = parts.find_prompt(row, chat, or_text=not answered)
    if found and not answered:
        example, answer = parts.make_example(*found, []), row.peek("completion")
        return (
            _as_chat(example) if isinstance(found[1], str) and parts.is_reply(answer) else example
        )
    if found and "completion" in row:
        layout, prompt = found
        answer = row.take("completion")
        if layout == "prompt" and row.values.get("completion") == "":
            answer = ""  # An `answer` beside it is no stand-in.
        # An answer that looks like a chat may be JSON that the model is to write.
        if not (isinstance(answer, str) and (isinstance(prompt, str) or layout == "Alpaca")):
            answer = parts.text_or_messages(row.name("completion"), answer)
        return parts.make_example(
            layout if layout == "Alpaca" else "prompt and completion", prompt, [answer]
        )
    is_null = not answered and row.values.keys() & {"prompt", "messages", "text"}
    if not chat and ("messages" in row or is_null):
        return Example("chats", "", ("",))
    raise _unknown(row, wanted)


def _pair(row: Row, checked: bool) -> Example:
    chat = parts.find_chat(row)
    has_own_answer = not row.filled("chosen") and bool(chat or row.filled("completion"))
    if "rejected" not in row or not (has_own_answer or "chosen" in row):
        raise _unknown(row, "pair")
    if not has_own_answer or (chat and "chosen" in row and not parts.ends_with_answer(chat)):
        example = pairs.read_pair(row, chat, checked or has_own_answer)
    else:
        if (example := _single(row, "answer")).layout in WITHOUT_PROMPT:
            example = _split_last_answer(example, row)
        example = pairs.with_rejected(row, example)
    return example._replace(margin=pairs.read_margin(row.take("margin")))


def _as_chat(example: Example) -> Example:
    if not example.prompt:
        return example
    chat = parts.make_example(example.layout, [chats.user(str(example.prompt))], [*example.answers])
    return chat._replace(margin=example.margin)


def _split_last_answer(example: Example, row: Row) -> Example:
    """Splits a whole chat. A rejected answer stands for all after the user's last message."""
    chat = example.answers[0]
    assert isinstance(chat, list)
    end = len(parts.without_answer(chat))
    if end < len(chat) and row.filled("rejected") and not row.filled("chosen"):
        end = max((i + 1 for i, x in enumerate(chat) if x["role"] == "user"), default=end)
    if not end:
        raise ValueError("the chat has no prompt before the assistant's answer.")
    prompt = Chat(chat[:end], chats.arguments_of(example.prompt))
    prompt.plain = getattr(chat, "plain", None)
    return Example(example.layout, prompt, (chat[end:],) if chat[end:] else ())


def _tools(row: Row) -> list[Any] | None:
    """Returns the row's tools, or None unless they are schemas."""
    if not isinstance(tools := chats.parse_json(row.peek("tools")), list | tuple):
        return None
    if not chats.are_tools(tools := [chats.parse_json(tool) for tool in tools]):
        return None
    is_bare = row.name("tools") == "functions"  # As OpenAI had them before tools.
    return [{"type": "function", "function": x} for x in tools] if is_bare else tools


def _add_arguments(chat: Chat, row: Row) -> None:
    """Gives the chat its row's arguments for the template."""
    if (tools := _tools(row)) is not None:
        row.take("tools")
    row.read.update(switches := row.filled("switches"))
    chat.arguments |= {x: _FLAGS.get(column_key(row.values[x]), row.values[x]) for x in switches}
    given = row.take("chat_template_kwargs")
    chats.add_arguments(chat, {"tools": tools, "chat_template_kwargs": given})


def _unknown(row: Row, wanted: Wanted) -> ValueError:
    empty = [name for name, value in row.values.items() if value is None]
    found = f"the row has the columns {row.all}" + f", of which {empty} are null" * bool(empty)
    if "reward_model" in row.all and wanted != "prompt":
        return ValueError(
            f"{found}: verl's prompts, for RLHFConfig. This stage needs {_NEEDED[wanted]}."
        )
    return UnclearColumns(f"{found}, and needs {_NEEDED[wanted]}.")
