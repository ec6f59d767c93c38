"""Seeded chats in which every text is a word of its own, and a tokenizer for any template."""

import itertools
import json
import random
import re

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WORD = re.compile(r"w\d+x")
_CONTROL = re.compile(
    r"<[|｜][\w▁:|]+>|<[|｜][\w▁]+｜>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|</s>"  # noqa: RUF001
)
_PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where."},
        "days": {"type": "integer", "description": "How long."},
    },
    "required": ["city"],
}


def schema(name):
    function = {"name": name, "description": "Looks it up.", "parameters": _PARAMETERS}
    return {"type": "function", "function": function}


def tokenizer_for(template):
    """It has a token for each byte, and for each control token that the template spells."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({x: n for n, x in enumerate(alphabet)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    end = "</assistant>" if "</assistant>" in template else "</s>"
    inner.add_special_tokens(sorted({"<s>", end, *_CONTROL.findall(template)}))
    inner.add_tokens(["<think>", "</think>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token=end, chat_template=template
    )


def random_row(seed):
    """A row of `messages`, and maybe `tools`. The seed's last bits choose what it has."""
    rng, numbers = random.Random(seed), itertools.count()
    has_tools, has_reasoning = seed & 1, seed & 2

    def word():
        return f"w{next(numbers)}x"

    def text():
        return " ".join(word() + rng.choice(["", ".", " é", ' "q"']) for _ in range(2))

    def answer(**keys):
        message = {"role": "assistant", **keys}
        if has_reasoning and rng.random() < 0.8:
            if reasoning == "content":
                said = message.get("content") or ""
                return message | {"content": f"<think>\n{text()}\n</think>\n\n{said}"}
            message[reasoning] = text()
        return message

    def exchange():
        calls, results = [], []
        for _ in range(rng.choice([1, 1, 1, 2])):
            name, key = rng.choice(names), f"call{next(numbers):05}"
            function = {"name": name, "arguments": {"city": word(), "days": 3}}
            calls.append({"type": "function", "id": key, "function": function})
            result = rng.choice([text(), json.dumps({"sky": word()}), {"sky": word()}])
            results.append({"role": "tool", "name": name, "tool_call_id": key, "content": result})
        content = rng.choice([{}, {"content": None}, {"content": ""}, {"content": text()}])
        return [answer(tool_calls=calls, **content), *results]

    reasoning = rng.choice(["reasoning_content", "thinking", "reasoning", "content"])
    names, messages = [word(), word()], [{"role": "system", "content": text()}] * rng.randrange(2)
    for _ in range(rng.choice([1, 1, 2, 3, 6])):
        messages.append({"role": "user", "content": text()})
        for _ in range(rng.choice([0, 1, 1, 2]) * has_tools):
            messages += exchange()
        messages.append(answer(content=text()))
    tools = list(map(schema, [*names, word()]))
    return {"messages": messages} | ({"tools": tools} if has_tools else {})
