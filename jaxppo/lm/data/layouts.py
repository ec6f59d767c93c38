"""The layouts in which people keep chats, answers and preferences, each read as an `Example`."""

import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxppo.lm.data import chats
from jaxppo.lm.data.cells import ALWAYS_READ, COLUMNS, Cells, UnclearColumns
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
_OF_A_PROMPT = (
    *("prompt", "messages", "conversations", "instruction", "question"),
    *("system", "history", "input", "context"),
)
_OF_AN_ANSWER = ("completion", "response", "output", "chosen")


class Example(NamedTuple):
    layout: str
    prompt: Prompt
    """What is read but not trained on. It may be empty."""
    answers: tuple[Answer, ...]
    """One, or the chosen and the rejected: text after text, and messages after a chat."""
    margin: float = 0.0


def read_example(row: Any, columns: Mapping[str, str], pair: bool) -> tuple[Example, set[str]]:
    """Also returns the columns that it did not read. Without `pair`, a pair gives its chosen."""
    if not isinstance(row, Mapping):
        row = {"text" if isinstance(row, str) else "messages": row}
    cells = Cells(row, columns)
    example = _pair(cells) if pair else _single(cells)
    if isinstance(example.prompt, Chat):
        arguments = {name: cells.take(name) for name in ALWAYS_READ}
        if chats.add_arguments(example.prompt, arguments):
            raise ValueError(
                f"'tools' is {arguments['tools']!r:.100}, but must be a list of JSON schemas."
            )
    parts = example.prompt, *example.answers
    read = "\n".join(x if isinstance(x, str) else chats.as_text(x) for x in parts)
    chats.check_text(read)
    if cells.unread and not columns:
        if not pair and _is_unwanted(cells.peek("label"), example.layout):
            raise UnclearColumns(
                "'label' is false, which marks an answer that is not to be learned."
            )
        plain = getattr(example.prompt, "plain", None) or ""
        cells.refuse_unread(_OF_A_PROMPT + _OF_AN_ANSWER * (not pair), read + plain)
    return example, cells.unread


def read_prompt(row: Mapping[Any, Any], of_pair: bool) -> tuple[str, Prompt] | None:
    """The layout and the prompt, without its answer, of a row that has no column for a prompt."""
    cells = Cells(row)
    if of_pair:
        return _pair(cells)[:2]
    if "conversations" in cells:
        chat = _whole_chat(cells, "conversations")
        while _ends_with_an_answer(chat):
            chat.pop()
        return _chat_layout(cells, "conversations"), chat
    if "instruction" in cells.all and "instruction" in cells:
        return "Alpaca", _alpaca_prompt(cells)
    if "chosen" in cells and "rejected" in cells:
        return _pair(cells)[:2]
    return None


def has_chat_answers(row: Mapping[Any, Any]) -> bool:
    chosen = row.get("chosen")
    return chosen is not None and (not isinstance(chosen, str | float) or bool(row.get("system")))


def is_verl(row: Mapping[Any, Any]) -> bool:
    return isinstance(judge := row.get("reward_model"), Mapping) and "ground_truth" in judge


def _is_unwanted(label: Any, layout: str) -> bool:
    """A table holds false as text. Beside a whole text, that is more likely the name of a class."""
    is_spelled = isinstance(label, str) and label.strip().casefold() == "false"
    return label is False or (is_spelled and layout != "text")


def _single(cells: Cells) -> Example:
    fitting: dict[str, Callable[[], Example]] = {}
    for name in ("messages", "conversations"):
        if cells.peek(name) and not _is_prompt_of_pair(cells, name):
            fitting[name] = lambda name=name: _chat(cells, name)  # type: ignore[misc]
    if "instruction" in cells and "output" in cells:
        fitting["instruction and output"] = lambda: _alpaca(cells)
    if "prompt" in cells and "completion" in cells:
        fitting["prompt and completion"] = lambda: _completion(cells)
    if len(fitting) > 1:
        raise UnclearColumns(f"the row is ambiguous: it has {', and '.join(fitting)}.")
    if fitting:
        return fitting.popitem()[1]()
    if "chosen" in cells:
        example = _pair(cells)
        cells.unread.add("rejected")
        return Example(f"the chosen of {example.layout}", example.prompt, example.answers[:1])
    # Beside half of another layout, `text` is more likely a label or an input than all there is.
    if "text" in cells and not any(x in cells for x in ("prompt", "completion", "instruction")):
        return Example("text", "", (cells.text("text"),))
    if "messages" in cells or "conversations" in cells:
        return Example("chats", "", ("",))
    raise _unknown(
        cells, "messages, conversations, prompt and completion, instruction and output, or text"
    )


def _is_prompt_of_pair(cells: Cells, name: str) -> bool:
    return "chosen" in cells and not _ends_with_an_answer(_messages(name, cells.peek(name)))


def _ends_with_an_answer(chat: list[Message]) -> bool:
    return bool(chat) and chat[-1]["role"] == "assistant"


def _chat(cells: Cells, name: str) -> Example:
    chat = _whole_chat(cells, name)
    if not any(message["role"] == "assistant" for message in chat):
        raise ValueError(f"{name!r} has no message by the assistant, so nothing to train on.")
    return Example(_chat_layout(cells, name), Chat(), (chat,))


def _alpaca(cells: Cells) -> Example:
    return Example("Alpaca", _alpaca_prompt(cells), ([_assistant(cells.text("output"))],))


def _completion(cells: Cells) -> Example:
    prompt, answer = _prompt(cells), cells.take("completion")
    # After plain text, an answer that looks like a chat is JSON that the model is to write.
    if not (isinstance(answer, str) and isinstance(prompt, str)):
        answer = _text_or_messages("completion", answer)
    return _joined("prompt and completion", prompt, [answer])


def _prompt(cells: Cells) -> Prompt:
    """A system message makes text a chat."""
    prompt = _text_or_messages("prompt", cells.take("prompt"))
    if isinstance(prompt, str) and not cells.text("system").strip():
        return prompt
    return _with_system(cells, [_user(prompt)] if isinstance(prompt, str) else prompt)


def _pair(cells: Cells) -> Example:
    if not ("chosen" in cells and "rejected" in cells):
        raise _unknown(cells, "chosen and rejected")
    answers: Any = [_text_or_messages(name, cells.take(name)) for name in ("chosen", "rejected")]
    chosen, rejected = answers
    if type(chosen) is not type(rejected):
        raise ValueError("one of 'chosen' and 'rejected' is text, and the other is messages.")
    are_texts = isinstance(chosen, str)
    if not are_texts and chosen and chosen[0]["role"] != "assistant":
        example = _diverging_chats(cells, chosen, rejected)
    elif are_texts and all(map(_HH_TURN.match, answers)):
        example = _hh(chosen, rejected)
    elif found := _prompt_of_pair(cells):
        layout, prompt = found
        is_repeated = are_texts and isinstance(prompt, str) and " " in prompt.strip()
        if is_repeated and all(x.startswith(prompt) for x in answers) and not cells.are_chosen:
            raise UnclearColumns("the row is ambiguous: both answers begin with the whole prompt.")
        example = _joined(layout, prompt, answers)
    elif are_texts and (prompt := _common_words(chosen, rejected)):
        example = Example("pairs of texts", prompt, tuple(x[len(prompt) :] for x in answers))
    elif "prompt" in cells.blank:
        example = Example("pairs", "", ("", ""))
    else:
        raise UnclearColumns("'chosen' and 'rejected' have no prompt, and no prompt in common.")
    return example._replace(margin=_margin(cells.take("margin")))


def _prompt_of_pair(cells: Cells) -> tuple[str, Prompt] | None:
    if "prompt" in cells:
        return "pairs", _prompt(cells)
    # ColossalChat calls its chat `context`.
    for name in ("messages", "conversations", *["input"] * isinstance(cells.peek("input"), list)):
        if name in cells:
            return f"pairs after {_chat_layout(cells, name)}", _whole_chat(cells, name)
    if "instruction" in cells or "input" in cells:
        return "Alpaca pairs", _alpaca_prompt(cells)
    return None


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


def _hh(chosen: str, rejected: str) -> Example:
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
    prompt.plain = chosen[:end]
    return Example("HH", prompt, tuple([_assistant(x[end:].strip())] for x in (chosen, rejected)))


def _alpaca_prompt(cells: Cells) -> Chat:
    history = chats.from_cell(cells.take("history")) or []
    if not (isinstance(history, list) and all(map(_is_exchange, history))):
        raise ValueError(f"'history' is {history!r:.100}, but must be [question, answer] pairs.")
    instruction, given = cells.text("instruction"), cells.text("input")
    asked = "\n\n".join(filter(str.strip, [instruction, given]))
    turns = zip(itertools.cycle(["user", "assistant"]), [*itertools.chain(*history), asked])
    chat = _with_system(cells, [{"role": role, "content": text} for role, text in turns])
    headings = {"system": "", "user": "### Instruction:\n", "assistant": "### Response:\n"}
    sections = [headings[x["role"]] + x["content"] for x in chat[:-1]]
    sections += [headings["user"] + instruction, *[f"### Input:\n{given}"] * bool(given.strip())]
    chat.plain = "\n\n".join([*sections, headings["assistant"]])
    return chat


def _is_exchange(item: Any) -> bool:
    item = chats.plain(item)
    return isinstance(item, list | tuple) and [*map(type, item)] == [str, str]


def _whole_chat(cells: Cells, name: str) -> Chat:
    return _with_system(cells, _messages(name, cells.take(name)))


def _chat_layout(cells: Cells, name: str) -> str:
    first = (chats.from_cell(cells.peek(name)) or [{}])[0]
    return "ShareGPT" if first.get("from") else "OpenAI chats"


def _with_system(cells: Cells, messages: list[Message]) -> Chat:
    system = cells.text("system")
    if not system.strip() or {"role": "system", "content": system} in messages[:1]:
        return Chat(messages)
    if messages and messages[0]["role"] == "system":
        raise ValueError("the row has a system message, and another in the column 'system'.")
    return Chat([{"role": "system", "content": system}, *messages])


def _text_or_messages(name: str, value: Any) -> Answer:
    if isinstance(value, str) and not chats.is_chat_as_text(value):
        return value
    if isinstance(value, int | float):
        raise ValueError(f"{name!r} is {value!r:.100}, but must be text or a list of messages.")
    return _messages(name, [value] if isinstance(value, Mapping) else value)


def _messages(name: str, value: Any) -> list[Message]:
    if (value := chats.from_cell(value)) is None:
        return []
    if not isinstance(value, list | tuple):
        raise ValueError(
            f"{name!r} is {value!r:.100}, but must be a list of messages, or that as JSON text."
        )
    return [chats.checked_message(_from_sharegpt(message)) for message in value]


def _from_sharegpt(message: Any) -> Any:
    if not (isinstance(message, Mapping) and message.get("from") and not message.get("role")):
        return message
    speaker, said = column_key(message["from"]), message.get("value", message.get("content"))
    if speaker not in _SHAREGPT_ROLES:
        raise ValueError(f"a message is from {message['from']!r}; use one of {[*_SHAREGPT_ROLES]}.")
    if speaker == "function_call":
        calls = chats.from_cell(said)
        listed = calls if isinstance(calls, list) else [calls]
        return {
            "role": "assistant",
            "tool_calls": [{"type": "function", "function": x} for x in listed],
            **({"weight": 0} if message.get("weight") == 0 else {}),
        }
    others = {name: x for name, x in message.items() if name not in ("from", "value")}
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


def _unknown(cells: Cells, wanted: str) -> ValueError:
    empty = [name for name in cells.all if name in COLUMNS and name not in cells]
    found = f"the row has the columns {cells.all}" + f", of which {empty} are null" * bool(empty)
    if is_verl({"reward_model": cells.peek("reward_model")}):
        return ValueError(f"{found}: verl's prompts, for RLHFConfig. This stage needs {wanted}.")
    return UnclearColumns(f"{found}, and needs {wanted}.")
