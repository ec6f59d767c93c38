"""Generated arithmetic for the presets: the problems, their checker, and a calculator.

Each pair of numbers belongs to one split, in either order and under any sign. So training never
draws a held-out problem, nor its mirror image.
"""

import itertools
import math
import operator
import re
import zlib
from collections.abc import Sequence
from typing import Any, Literal

Split = Literal["train", "validation", "test"]
Row = dict[str, Any]

_SHOWN = ((31, 45), (52, 17), (64, 28), (85, 39))
_NUMBER = re.compile(r"(?:-\s?)?\d{1,30}(?:,\d{3}(?!\d))*(?:\.\d+)?")
_EXPRESSION = re.compile(r"\s*(-?\d{1,30})\s*([-+*])\s*(-?\d{1,30})\s*")
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_QUESTIONS = ("What is {} * {}?", "Multiply {} by {}.", "What is {} times {}?")

TOOL_TEMPLATE = """
{%- if tools %}{{ '<|im_start|>system\\nYou may call these tools:' }}
    {%- for tool in tools %}{{ '\\n' + tool.function | tojson }}{% endfor %}
    {{- '<|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + message.content }}
    {%- for call in message.tool_calls or [] %}
        {{- '<call>' + call.function | tojson + '</call>' }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}
""".strip()
"""ChatML with tools, for SmolLM2, whose own template writes none."""


def differences(split: Split, count: int, low: int = 10, high: int = 100) -> list[Row]:
    """Subtraction with a negative number, as in `23 - (-45) =`, after four solved lines."""
    solved = "".join("{} = {}\n".format(*_difference(i, *pair)) for i, pair in enumerate(_SHOWN))
    pairs = itertools.cycle(_pairs(split, count, low, high))
    problems = (_difference(i, *next(pairs)) for i in range(count))
    return [{"prompt": f"{solved}{text} =", "answer": answer} for text, answer in problems]


def graded_differences(count: int) -> list[Row]:
    """For training. Small numbers, at which a model is sometimes right, give it a start."""
    return [row for high in (10, 30, 100) for row in differences("train", count // 3, 1, high)]


def products(split: Split, count: int) -> list[Row]:
    """Questions for the product of two three-digit numbers."""
    pairs = enumerate(_pairs(split, count, 100, 1000))
    return [{"prompt": [_question(i, a, b)], "answer": a * b} for i, (a, b) in pairs]


def worked_products(count: int) -> list[Row]:
    """Chats about numbers below 100. Every other one uses the calculator."""
    rows = []
    for index, (a, b) in enumerate(_pairs("train", count, 2, 100)):
        call = {"name": "calculator", "arguments": {"expression": f"{a} * {b}"}}
        asking = [
            {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
            {"role": "tool", "content": str(a * b)},
        ]
        answer = {"role": "assistant", "content": f"It is {a * b}."}
        chat = [_question(index, a, b), *asking * (index % 2), answer]
        rows.append({"messages": chat, "tools": [calculator]})
    return rows


def calculator(expression: str) -> int:
    """Works out a sum, difference or product.

    Args:
        expression: Such as 12 * 34.
    """
    if not (found := _EXPRESSION.fullmatch(expression)):
        raise ValueError("give two whole numbers, with +, - or * between them.")
    return _OPERATIONS[found[2]](int(found[1]), int(found[3]))


def exact_answer(completions: Sequence[str], answer: Sequence[int]) -> list[float]:
    """1 if the last number of a completion is the answer, else 0."""
    pairs = zip(completions, answer, strict=True)
    return [float(_last_number(text) == right) for text, right in pairs]


def _last_number(text: str) -> float | None:
    numbers = _NUMBER.findall(text)
    return float(re.sub(r"[,\s]", "", numbers[-1])) if numbers else None


def _question(index: int, a: int, b: int) -> Row:
    return {"role": "user", "content": _QUESTIONS[index % len(_QUESTIONS)].format(a, b)}


def _difference(index: int, a: int, b: int) -> tuple[str, int]:
    return (f"{a} - (-{b})", a + b) if index % 2 else (f"-{a} - {b}", -a - b)


def _pairs(split: Split, count: int, low: int, high: int) -> list[tuple[int, int]]:
    """The first of a fixed, scattered order of the pairs from `low` to below `high`."""
    size = high - low
    stride = next(n for n in itertools.count(int(size**2 * 0.382)) if math.gcd(n, size) == 1)
    places = (divmod(n * stride % size**2, size) for n in range(size**2))
    pairs = ((low + a, low + b) for a, b in places)
    return list(itertools.islice((x for x in pairs if _split_of(*x) == split), count))


def _split_of(a: int, b: int) -> Split:
    if {(a, b), (b, a)} & {*_SHOWN}:
        return "train"
    share = zlib.crc32(f"{min(a, b)} {max(a, b)}".encode()) % 10
    return "test" if share == 0 else "validation" if share == 1 else "train"
