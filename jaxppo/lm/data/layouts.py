"""The one reader of rows. Each stage takes its prompt, and any answers, from here."""

import itertools
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from jaxppo.lm.data import chats, leftovers
from jaxppo.lm.data.cells import ALIASES, Cells, UnclearColumns, UnusedColumn, is_blank, sole_prompt
from jaxppo.lm.data.chats import Chat, Message, Prompt
from jaxppo.lm.data.encoding import common_length
from jaxppo.lm.data.tables import column_key

Answer = str | list[Message]

WITHOUT_PROMPT = ("text", "OpenAI chats", "ShareGPT")
_SHAREGPT_ROLES = {
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bard", "bing", "model", "assistant"], "assistant"),
    **dict.fromkeys(["observation", "tool"], "tool"),
    "system": "system",
    "function_call": "assistant",
}
_HH_TURN = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")
_HH_ANSWER = "\n\nAssistant:"
_FLAGS = {"true": True, "false": False}  # A table holds them as text.
_NEEDED = {
    "prompt": "'prompt', messages, conversations, instruction, text, or chosen and rejected",
    "answer": "messages, conversations, prompt and completion, instruction and output, or text",
    "pair": "chosen and rejected",
}


class Example(NamedTuple):
    layout: str
    prompt: Prompt
    """What is read but not trained on. It may be empty."""
    answers: tuple[Answer, ...]
    """One, or the chosen and the rejected: text after text, and messages after a chat."""
    margin: float = 0.0


Wanted = Literal["prompt", "answer", "pair"]


def read_row(
    cells: Cells, wanted: Wanted, *, tools_make_a_chat: bool = True, checked: bool = True
) -> Example:
    """Reads a row, and refuses one of which a part that matters would be dropped.

    Args:
        wanted: a pair gives its chosen as the answer. For a prompt, `answers` are those that
            were taken off the end of a chat.
        tools_make_a_chat: as a system message does, of a prompt that is text.
        checked: if not, the row is known to be right as it is.
    """
    leftovers.refuse_media(cells)
    if wanted == "prompt" and checked:
        _set_aside_sources_of_the_prompt(cells)
    example = _pair(cells, checked) if wanted == "pair" else _single(cells, wanted, checked)
    if tools_make_a_chat and isinstance(example.prompt, str) and _tools(cells):
        example = _as_chat(example)
    if isinstance(example.prompt, Chat):
        _add_arguments(example.prompt, cells)
        leftovers.refuse_quoted_flags(example.prompt.arguments if checked else {})
    if checked and (wanted != "prompt" or isinstance(example.prompt, Chat)):
        leftovers.refuse_unread_tools(cells)
    parts = [example.prompt, *example.answers]
    for part in parts:
        chats.check_text(part if isinstance(part, str) else chats.as_text(part))
    is_whole = example.layout in WITHOUT_PROMPT
    if checked and isinstance(example.prompt, Chat) and example.prompt[-1:] == [_user("")]:
        return example._replace(prompt=Chat())  # A system message alone asks nothing.
    # RLHF names its prompt's column alone, and the others are the reward's.
    if checked and not (cells.named and cells.adds_unnamed):
        asked = [x if isinstance(x, str) else _unanswered(x) for x in parts[1:] if is_whole]
        leftovers.refuse_unread_prompts(cells, [example.prompt, *asked], example.answers)
    if checked and not cells.named and cells.was_read("instruction"):
        leftovers.refuse_unread_material(cells, example.prompt)
    if wanted == "prompt":
        return _last_answer_apart(example, cells) if is_whole and example.answers else example
    if checked:
        leftovers.refuse_marks(cells, example.layout == "text")
    if checked and wanted == "answer":
        leftovers.refuse_unread_answers(cells, parts)
    return example


def plain_prompt(row: dict[Any, Any]) -> str | None:
    """A short cut to what `read_row` makes of the commonest rows, whose prompt stays as it is."""
    if not (found := sole_prompt(tuple(row))) or type(prompt := row[found[0]]) is not str:
        return None
    for name in (found[0], *found[1]):
        if not isinstance(row[name], str | int) or chats.is_chat_as_text(row[name]):
            return None
    return prompt


def is_verl(row: Mapping[Any, Any]) -> bool:
    return isinstance(judge := row.get("reward_model"), Mapping) and "ground_truth" in judge


def _set_aside_sources_of_the_prompt(cells: Cells) -> None:
    """A `prompt` for RLHF is often made of other columns, which stay in the row for the reward."""
    if not (cells.filled("prompt") and cells.filled("messages", "instruction", "input")):
        return
    prompt, answer = cells.peek("prompt"), cells.peek("completion")
    held = leftovers.Texts([prompt])
    is_chat = _is_chat(prompt) and any(x["role"] == "user" for x in _messages("prompt", prompt))
    if is_chat and not (isinstance(given := cells.peek("input"), str) or _is_chat(given)):
        cells.set_aside("input")
    questions = [cells.values[name] for name in cells.filled("instruction")]
    # Some data sets call the whole example, with its answer, the `prompt`.
    if is_chat or (held.repeat(questions) and not held.have(answer, strictly=True)):
        cells.set_aside("instruction")
    if not _is_chat(chat := cells.peek("messages")) or leftovers.Texts([chat]).repeat(prompt):
        return
    if is_chat or held.repeat(_unanswered(_messages(cells.name("messages"), chat))):
        cells.set_aside("messages")


def _single(cells: Cells, wanted: Wanted, checked: bool = True) -> Example:
    answered, chat = wanted != "prompt", _chat(cells)
    if chat and (_ends_with_an_answer(chat) or not cells.filled("completion", "chosen")):
        if answered and not any(message["role"] == "assistant" for message in chat):
            raise ValueError(
                f"{cells.name('messages')!r} has no message by the assistant, so nothing to "
                "train on."
            )
        return Example(_chat_layout(cells), Chat((), chat.arguments), (chat,))
    if not any(is_blank(cells.values.get(x)) for x in ("prompt", "instruction", "output")):
        raise UnclearColumns("the row is ambiguous: it has a prompt, and instruction and output.")
    has_prompt = chat or cells.filled("prompt", "instruction")
    if _has_pair(cells) and not (has_prompt and cells.filled("completion")):
        layout, prompt, answers, _ = _chosen_and_rejected(cells, chat, answered and checked)
        cells.unread.add(cells.sources[cells.name("rejected")])
        return Example(f"the chosen of {layout}" if answered else layout, prompt, answers[:1])
    # Beside half of another layout, `text` is more likely a label or an input than all there is.
    if answered and "text" in cells and not cells.filled("prompt", "completion", "instruction"):
        return Example("text", "", (cells.text("text"),))
    found = _prompt(cells, chat, or_text=not answered)
    if found and not answered:
        example, answer = _joined(*found, []), cells.peek("completion")
        return _as_chat(example) if isinstance(found[1], str) and _is_reply(answer) else example
    if found and "completion" in cells:
        layout, prompt = found
        answer = cells.take("completion")
        if layout == "prompt" and cells.values.get("completion") == "":
            answer = ""  # An `answer` beside it is no stand-in.
        # An answer that looks like a chat may be JSON that the model is to write.
        if not (isinstance(answer, str) and (isinstance(prompt, str) or layout == "Alpaca")):
            answer = _text_or_messages(cells.name("completion"), answer)
        return _joined(layout if layout == "Alpaca" else "prompt and completion", prompt, [answer])
    is_null = not answered and cells.values.keys() & {"prompt", "messages", "text"}
    if not chat and ("messages" in cells or is_null):
        return Example("chats", "", ("",))
    raise _unknown(cells, wanted)


def _as_chat(example: Example) -> Example:
    if not example.prompt:
        return example
    chat = _joined(example.layout, [_user(str(example.prompt))], [*example.answers])
    return chat._replace(margin=example.margin)


def _is_chat(value: Any) -> bool:
    if isinstance(value, list | tuple) and value:
        return isinstance(value[0], Mapping) and bool(value[0].keys() & {"role", "from"})
    return chats.is_chat_as_text(value)


def _is_reply(value: Any) -> bool:
    """Other data for a reward may have a message's keys too, as a graph's edges have `from`."""
    if isinstance(value, str) or not _is_chat(value):
        return False
    speaker = column_key(value[0].get("role") or value[0].get("from"))
    return _SHAREGPT_ROLES.get(speaker) == "assistant"


def _is_whole_chat(value: Any) -> bool:
    return _is_chat(value) and _messages("chosen", value)[0]["role"] != "assistant"


def _has_pair(cells: Cells) -> bool:
    sides = [cells.peek("chosen"), cells.peek("rejected")]
    return any(sides) and all(isinstance(x, str | list | tuple | Mapping) for x in sides)


def _prompt(
    cells: Cells, chat: Chat, *, or_text: bool = False, or_input: bool = False
) -> tuple[str, Prompt] | None:
    """The layout, and all that the model reads before the answer."""
    if chat:
        return _chat_layout(cells), chat
    if cells.filled("prompt") or ("prompt" in cells and not cells.filled("instruction")):
        return "prompt", _with_context(cells, "prompt")
    if "instruction" in cells and not (cells.filled("text") and _text_leads(cells, or_text)):
        return "Alpaca", _alpaca_prompt(cells)
    if or_text and "text" in cells:
        return "prompt", _with_context(cells, "text")
    if or_input and cells.filled("input"):
        return "Alpaca", _alpaca_prompt(cells)
    return None


def _text_leads(cells: Cells, may_be_the_prompt: bool) -> bool:
    """Of a row that also has an instruction. Alpaca's `text` is the whole example, and does not."""
    if not cells.filled("instruction"):
        return True
    text, asked, given, *answers = map(
        cells.peek, ("text", "instruction", "input", "completion", "chosen")
    )
    if "input" in cells and not may_be_the_prompt:
        return False  # The row says what its input is.
    if leftovers.Texts([asked, given, *answers]).repeat(text):
        return False
    if leftovers.Texts([text]).repeat(asked):
        if not cells.filled("completion", "chosen"):
            return True
        if not may_be_the_prompt or any(leftovers.ends_with(text, x) for x in answers):
            return False
    raise UnclearColumns("the row is ambiguous: 'text' may be the prompt, or part of it.")


def _with_context(cells: Cells, meaning: str) -> Prompt:
    """Text gets its input. A system message or a history makes it a chat."""
    prompt = _text_or_messages(cells.name(meaning), cells.take(meaning))
    if not isinstance(prompt, str):
        return _with_system(cells, prompt)
    # Beside a prompt that is no question, `context` may be for a reward's eyes alone.
    is_question = cells.sources[meaning] in ALIASES["instruction"]
    if cells.filled("input") and _is_read(cells, "input", is_question):
        given = cells.text("input")
        if "input" in cells.named or not leftovers.has_input(prompt, given):
            prompt = "\n\n".join(filter(str.strip, [prompt, given]))
    chat = _with_system(cells, [*_history(cells), _user(prompt if prompt.strip() else "")])
    return chat if len(chat) > 1 else str(prompt)


def _is_read(cells: Cells, meaning: str, is_question: bool = True) -> bool:
    """Where the columns to read are named, another that adds to the prompt is refused."""
    name = cells.name(meaning)
    if name in cells.named:
        return True
    if cells.named and meaning == "input" and not isinstance(cells.peek(meaning), str):
        return False  # Beside a prompt that RLHF has named, such as a program's test cases.
    return cells.adds_unnamed and (name != "context" or is_question)


def _pair(cells: Cells, checked: bool) -> Example:
    chat = _chat(cells)
    if "rejected" in cells and not cells.filled("chosen") and (chat or cells.filled("completion")):
        example = _against_own_answer(cells, chat)
    elif "chosen" in cells and "rejected" in cells:
        example = _chosen_and_rejected(cells, chat, checked)
    else:
        raise _unknown(cells, "pair")
    return example._replace(margin=_margin(cells.take("margin")))


def _against_own_answer(cells: Cells, chat: Chat) -> Example:
    """As in ms-swift, the chosen is the answer that fine-tuning would learn."""
    if chat and "chosen" in cells and not _ends_with_an_answer(chat):
        return _chosen_and_rejected(cells, chat, True)
    example = _single(cells, "answer")
    if example.layout in WITHOUT_PROMPT:
        example = _last_answer_apart(example, cells)
    if not example.answers:
        raise ValueError("the chat does not end with an answer, so there is none to prefer.")
    prompt, chosen = example.prompt, example.answers[0]
    rejected = _text_or_messages(cells.name("rejected"), cells.take("rejected"))
    layout = f"pairs after {example.layout}"
    if isinstance(rejected, list) and rejected and rejected[0]["role"] != "assistant":
        whole = _with_system(cells, rejected)
        if whole[: len(prompt)] != prompt:
            raise ValueError("the chosen and the rejected must be the same chat up to an answer.")
        rejected = whole[len(prompt) :]
    return _joined(layout, prompt, [chosen, rejected])


def _chosen_and_rejected(cells: Cells, chat: Chat, checked: bool) -> Example:
    answers: Any = [_text_or_messages(cells.name(x), cells.take(x)) for x in ("chosen", "rejected")]
    chosen, rejected = answers
    if type(chosen) is not type(rejected):
        raise ValueError("one of 'chosen' and 'rejected' is text, and the other is messages.")
    are_texts = isinstance(chosen, str)
    if not are_texts and chosen and chosen[0]["role"] != "assistant":
        cells.mark_unread("messages")
        return _diverging_chats(cells, chosen, rejected)
    if are_texts and all(map(_HH_TURN.match, answers)):
        cells.mark_unread("messages")
        return _hh(cells, chosen, rejected)
    if _ends_with_an_answer(chat) and leftovers.Texts([chosen]).repeat(chat[-1]):
        chat = Chat(_unanswered(chat), chat.arguments)
    if found := _prompt(cells, chat, or_input=True):
        layout, prompt = found
        is_repeated = are_texts and isinstance(prompt, str) and " " in prompt.strip()
        is_repeated = is_repeated and all(x.startswith(prompt) for x in answers)
        if is_repeated and checked and not cells.named:
            raise UnclearColumns("the row is ambiguous: both answers begin with the whole prompt.")
        names = {"prompt": "pairs", "Alpaca": "Alpaca pairs"}
        return _joined(names.get(layout, f"pairs after {layout}"), prompt, answers)
    if cells.values.keys() & {"prompt", *ALIASES["instruction"]}:  # pandas reads a blank as null.
        return Example("pairs", "", ("", ""))
    if are_texts and (prompt := _common_words(chosen, rejected)):
        return Example("pairs of texts", prompt, tuple(x[len(prompt) :] for x in answers))
    raise UnclearColumns("'chosen' and 'rejected' have no prompt, and no prompt in common.")


def _last_answer_apart(example: Example, cells: Cells) -> Example:
    """Of a whole chat. A rejected answer stands for all that follows the user's last message."""
    chat = example.answers[0]
    assert isinstance(chat, list)
    end = len(_unanswered(chat))
    if end < len(chat) and cells.filled("rejected") and not cells.filled("chosen"):
        end = max((i + 1 for i, x in enumerate(chat) if x["role"] == "user"), default=end)
    if not end:
        raise ValueError("the chat has no prompt before the assistant's answer.")
    prompt = Chat(chat[:end], chats.arguments_of(example.prompt))
    prompt.plain = getattr(chat, "plain", None)
    return Example(example.layout, prompt, (chat[end:],) if chat[end:] else ())


def _unanswered(chat: list[Message]) -> list[Message]:
    end = len(chat)
    while end and chat[end - 1]["role"] == "assistant":
        end -= 1
    return chat[:end]


def _ends_with_an_answer(chat: list[Message]) -> bool:
    return bool(chat) and chat[-1]["role"] == "assistant"


def _joined(layout: str, prompt: Answer, answers: list[Answer]) -> Example:
    """If either side is messages, both are."""
    if all(isinstance(part, str) for part in (prompt, *answers)):
        return Example(layout, prompt, tuple(answers))
    if not isinstance(prompt, Chat):
        prompt = Chat([_user(prompt)] if isinstance(prompt, str) else prompt)
    if _ends_with_an_answer(prompt):
        raise ValueError("the prompt ends with the assistant's answer; end it before that message.")
    replies = [[_assistant(x)] if isinstance(x, str) else x for x in answers]
    if any(reply and reply[0]["role"] != "assistant" for reply in replies):
        raise ValueError("an answer's first message must be the assistant's.")
    return Example(layout, prompt, tuple(replies))


def _diverging_chats(cells: Cells, chosen: list[Message], rejected: list[Message]) -> Example:
    same = common_length(chosen, rejected)
    starts = [i for i, x in enumerate(chosen[: same + 1]) if x["role"] == "assistant"]
    starts = [i for i in starts if i < len(rejected) and rejected[i]["role"] == "assistant"]
    if not starts or (starts[-1] < same < min(len(chosen), len(rejected))):
        raise ValueError("'chosen' and 'rejected' must be the same chat up to an answer.")
    prompt = _with_system(cells, chosen[: starts[-1]])
    return Example("pairs of chats", prompt, (chosen[starts[-1] :], rejected[starts[-1] :]))


def _common_words(chosen: str, rejected: str) -> str:
    """The answers then begin with the space before the word in which they part."""
    common = chosen[: common_length(chosen, rejected)]
    return common[: max(map(common.rfind, " \n\t")) + 1].rstrip() or common.rstrip()


def _hh(cells: Cells, chosen: str, rejected: str) -> Example:
    common = chosen[: common_length(chosen, rejected)]
    if _HH_ANSWER not in common:
        raise ValueError("'chosen' and 'rejected' must be the same chat up to an 'Assistant:'.")
    # An answer may go on to spell out a further turn of the assistant's.
    asked = common.rfind("Human:", 0, common.rindex(_HH_ANSWER))
    end = common.index(_HH_ANSWER, max(asked, 0))
    pieces = _HH_TURN.split(chosen[:end])[1:]
    turns = itertools.groupby(zip(pieces[::2], pieces[1::2], strict=True), lambda turn: turn[0])
    prompt = Chat(
        {"role": _SHAREGPT_ROLES[who.lower()], "content": "\n\n".join(x.strip() for _, x in said)}
        for who, said in turns
    )
    end += len(_HH_ANSWER)
    with_system = _with_system(cells, prompt)
    opening = with_system[0]["content"] if len(with_system) > len(prompt) else ""
    with_system.plain = opening + chosen[:end]
    answers = tuple([_assistant(x[end:].strip())] for x in (chosen, rejected))
    return Example("HH", with_system, answers)


def _alpaca_prompt(cells: Cells) -> Chat:
    instruction = cells.text("instruction")
    given = cells.text("input") if _is_read(cells, "input") else ""
    asked = "\n\n".join(filter(str.strip, [instruction, given]))
    chat = _with_system(cells, [*_history(cells), _user(asked)])
    headings = {"user": "### Instruction:\n", "assistant": "### Response:\n"}
    sections = [headings.get(x["role"], "") + chats.as_text([x]) for x in chat[:-1]]
    sections += [headings["user"] + instruction, *[f"### Input:\n{given}"] * bool(given.strip())]
    chat.plain = "\n\n".join([*sections, headings["assistant"]])
    return chat


def _history(cells: Cells) -> list[Message]:
    if not (cells.filled("history") and _is_read(cells, "history")):
        return []
    if _is_chat(history := chats.from_cell(cells.take("history")) or []):
        return _messages("history", history)
    if not (isinstance(history, list | tuple) and all(map(_is_exchange, history))):
        raise UnusedColumn("history", f"is {history!r:.100}, but must be [question, answer] pairs.")
    return [x for asked, said in history for x in (_user(asked), _assistant(said))]


def _is_exchange(item: Any) -> bool:
    item = chats.plain(item)
    return isinstance(item, list | tuple) and [*map(type, item)] == [str, str]


def _chat(cells: Cells) -> Chat:
    """It is empty if the row has none. ColossalChat calls its chat `context`."""
    is_input = _is_chat(cells.peek("input")) and not cells.filled("prompt", "text")
    if not (cells.filled("messages") or is_input):
        return Chat()
    meaning = "messages" if cells.filled("messages") else "input"
    if not _is_chat(cells.peek(meaning)) and _is_whole_chat(cells.peek("chosen")):
        return Chat()  # The pair has its own prompt, so turns in another form are not needed.
    messages = _messages(cells.name(meaning), cells.take(meaning))
    return _with_system(cells, messages) if messages else Chat()


def _chat_layout(cells: Cells) -> str:
    first = chats.from_cell(chats.from_cell(cells.peek("messages") or cells.peek("input"))[0])
    return "ShareGPT" if first.get("from") else "OpenAI chats"


def _with_system(cells: Cells, messages: list[Message]) -> Chat:
    system = cells.text("system") if _is_read(cells, "system") else ""
    arguments = chats.arguments_of(messages)
    if not system.strip():
        return Chat(messages, arguments)
    if not messages or messages[0]["role"] != "system":
        return Chat([{"role": "system", "content": system}, *messages], arguments)
    if chats.as_text(messages[:1]).strip() != system.strip():
        raise UnusedColumn(cells.name("system"), "differs from the chat's own system message.")
    return Chat(messages, arguments)


def _tools(cells: Cells) -> list[Any] | None:
    """None unless they are schemas."""
    if "tools" not in cells:
        return None
    if not isinstance(tools := chats.from_cell(cells.peek("tools")), list | tuple):
        return None
    if not chats.are_tools(tools := [chats.from_cell(tool) for tool in tools]):
        return None
    is_bare = cells.name("tools") == "functions"  # As OpenAI had them before tools.
    return [{"type": "function", "function": x} for x in tools] if is_bare else tools


def _add_arguments(chat: Chat, cells: Cells) -> None:
    """Gives the chat its row's arguments for the template."""
    if (tools := _tools(cells)) is not None:
        cells.take("tools")
    cells.mark_read(switches := cells.filled("switches"))
    for name, value in ((x, cells.values[x]) for x in switches):
        chat.arguments[name] = _FLAGS.get(column_key(value), value)
    given = cells.take("chat_template_kwargs")
    chats.add_arguments(chat, {"tools": tools, "chat_template_kwargs": given})


def _text_or_messages(name: str, value: Any) -> Answer:
    if isinstance(value, str) and not chats.is_chat_as_text(value):
        return value
    if not isinstance(value, str | list | tuple | Mapping):
        raise ValueError(f"{name!r} is {value!r:.100}, but must be text or a list of messages.")
    return _messages(name, [value] if isinstance(value, Mapping) else value)


def _messages(name: str, value: Any) -> Chat:
    if (value := chats.from_cell(value)) is None:
        return Chat()
    if not isinstance(value, list | tuple):
        raise ValueError(
            f"{name!r} is {value!r:.100}, but must be a list of messages, or that as JSON text."
        )
    # pandas leaves each message as JSON text, where a Parquet file has it so.
    each = (chats.from_cell(x) if isinstance(x, str) and x[:1] == "{" else x for x in value)
    chat = Chat(map(chats.checked_message, map(_from_sharegpt, each)), chats.arguments_of(value))
    chat.plain = getattr(value, "plain", None)
    return chat


def _from_sharegpt(message: Any) -> Any:
    if not (isinstance(message, Mapping) and message.get("from") and not message.get("role")):
        return message
    speaker, said = column_key(message["from"]), message.get("value", message.get("content"))
    if speaker not in _SHAREGPT_ROLES:
        raise ValueError(f"a message is from {message['from']!r}; use one of {[*_SHAREGPT_ROLES]}.")
    others = {name: x for name, x in message.items() if name not in ("from", "value", "content")}
    if speaker == "function_call":
        calls = chats.from_cell(said)
        listed = calls if isinstance(calls, list) else [calls]
        wrapped = [{"type": "function", "function": x} for x in listed]
        return others | {"role": "assistant", "tool_calls": wrapped}
    return others | {"role": _SHAREGPT_ROLES[speaker], "content": said}


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def _assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}


def _margin(value: Any) -> float:
    number = chats.from_cell(value) or 0.0
    if isinstance(number, bool) or not isinstance(number, int | float) or not abs(number) < 1e30:
        raise ValueError(f"'margin' is {value!r:.100}, but must be a finite number.")
    return float(number)


def _unknown(cells: Cells, wanted: Wanted) -> ValueError:
    empty = [name for name, value in cells.values.items() if value is None]
    found = f"the row has the columns {cells.all}" + f", of which {empty} are null" * bool(empty)
    if "reward_model" in cells.all and wanted != "prompt":
        return ValueError(
            f"{found}: verl's prompts, for RLHFConfig. This stage needs {_NEEDED[wanted]}."
        )
    return UnclearColumns(f"{found}, and needs {_NEEDED[wanted]}.")
