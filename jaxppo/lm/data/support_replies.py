"""Generated data for the presets of the supervised stages: a help desk's replies, good and bad.

The phrases are model-written. A reply is an opening, advice and a closing, each drawn by chance.
"""

import itertools
import random
from typing import Any

THINGS = {
    "train": "printer laptop phone kettle router camera bicycle fridge toaster speaker heater "
    "tablet monitor keyboard dishwasher vacuum lamp radio projector scanner freezer oven "
    "thermostat doorbell",
    "validation": "blender drill television microwave headset scooter",
    "test": "washer fan mixer charger piano mower telescope console",
}
"""No thing is in two parts. Settings are chosen on `validation`, and reported on `test`."""

_FAULTS = (
    *("will not turn on", "makes a strange noise", "stopped working", "keeps shutting down"),
    *("smells of burning", "is very slow", "gets too hot", "fell on the floor"),
)
_QUESTIONS = ("What should I do?", "Can you help?", "Any ideas?", "What now?")
# In each, the first group is the best.
_OPENINGS = (
    ("I am sorry to hear that.", "Sorry about the trouble.", "That sounds annoying, sorry."),
    ("I see.", "Right.", "Noted."),
    ("That is your own fault.", "You were careless.", "Not this again."),
)
_ADVICE = ("Unplug {} for a minute.", "Check {} for loose parts.", "Take {} to a repair shop.")
_CLOSINGS = (
    (
        "Write again if you need more help.",
        "I am happy to help further.",
        "Let me know how it goes.",
    ),
    ("That is all.", "Goodbye.", "That should do it."),
    ("Do not ask again.", "Stop bothering me.", "Work out the rest yourself."),
)


def prompts(part: str) -> list[dict[str, Any]]:
    """Each has the chat as `prompt`, and its `thing`. Their order is mixed, and always the same."""
    rows = [
        {"prompt": [{"role": "user", "content": f"My {thing} {fault}. {question}"}], "thing": thing}
        for thing, fault, question in itertools.product(THINGS[part].split(), _FAULTS, _QUESTIONS)
    ]
    chance = random.Random(0)
    return sorted(rows, key=lambda _: chance.random())


def chats(part: str, count: int) -> list[dict[str, Any]]:
    """With replies of every quality."""
    chance = random.Random(1)
    return [
        {"messages": [*row["prompt"], {"role": "assistant", "content": _reply(row, chance)[1]}]}
        for row in prompts(part)[:count]
    ]


def pairs(part: str, count: int) -> list[dict[str, Any]]:
    """The chosen reply is kinder, or names the thing."""
    chance, rows = random.Random(2), []
    for row in prompts(part)[:count]:
        worse = better = _reply(row, chance)
        while worse[0] == better[0]:
            worse, better = sorted([_reply(row, chance), _reply(row, chance)])
        rows.append({"prompt": row["prompt"], "chosen": better[1], "rejected": worse[1]})
    return rows


def _reply(row: dict[str, Any], chance: random.Random) -> tuple[int, str]:
    def draw(count: int) -> int:
        return int(chance.random() * count)  # Python keeps only `random` the same across versions.

    opening, vague, closing = draw(3), draw(2), draw(3)
    advice = _ADVICE[draw(3)].format("it" if vague else f"the {row['thing']}")
    text = f"{_OPENINGS[opening][draw(3)]} {advice} {_CLOSINGS[closing][draw(3)]}"
    return -(opening + vague + closing), text
