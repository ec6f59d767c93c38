"""Template-based language generation. A turn has at most four acts, and values are truncated."""

from collections.abc import Mapping
from typing import Any

from jaxppo._utils.messages import counted, printable

_MAX_VALUE_LENGTH = 60
# For each slot: what it is called, and how a value is put. Any other is called by its own name.
_WORDS = {
    "pricerange": ("price range", "the {} price range"),
    "food": ("food", "{} food"),
    "area": ("area", "the {} area"),
    "type": ("type", "the type {}"),
    "stars": ("star rating", "{} stars"),
    "phone": ("phone number", "the phone number {}"),
    "people": ("number of people", "a party of {}"),
    "nights": ("number of nights", "a {}-night stay"),
    "day": ("day", "{}"),
    "time": ("time", "{}"),
    "departure": ("starting point", "a start from {}"),
    "destination": ("destination", "travel to {}"),
    "leaveAt": ("departure time", "departure from {} on"),
    "arriveBy": ("arrival time", "arrival by {}"),
}


def dialogue(goal: list[dict[str, Any]], turns: list[dict[str, Any]], failure: str | None) -> str:
    lines, domain = [("goal", _goal(subgoal)) for subgoal in goal], None
    for turn in turns:
        said = _user(turn["user"]) or ("Well?" if turn["domain"] == domain else "")
        if turn["domain"] != domain:
            article = "an" if turn["domain"][0].lower() in "aeiou" else "a"
            said = f"I {'also ' * bool(domain)}need {article} {turn['domain']}. {said}".strip()
            domain = turn["domain"]
        lines.append(("user", said))
        if turn["heard"] != turn["user"]:
            lines.append(("heard", f"[{_user(turn['heard']) or 'nothing'}]"))
        missed = f" [{turn['missed']} more not taken in]" * bool(turn["missed"])
        lines.append(("system", (" ".join(map(_system, turn["system"])) or "[silence]") + missed))
    lines.append(
        ("failure", failure) if failure else ("success", f"in {counted(len(turns), 'turn')}")
    )
    return "\n".join(f"{label:<8}{_one_line(text)}" for label, text in lines)


def _goal(subgoal: dict[str, Any]) -> str:
    first = subgoal["first_choice"] or {}
    tried = {slot: x for slot, x in first.items() if x != subgoal["constraints"][slot]}
    pieces = [
        _phrases(subgoal["constraints"]) + (f" (first choice: {_phrases(tried)})" if tried else ""),
        subgoal["requests"] and f"ask for {', '.join(map(_noun, subgoal['requests']))}",
        subgoal["booking"] and f"book {_phrases(subgoal['booking'])}",
    ]
    return f"{subgoal['domain']}: {'; '.join(filter(None, pieces)) or 'any'}"


def _user(acts: list[dict[str, Any]]) -> str:
    informs = {act["slot"]: act["value"] for act in acts if act["intent"] == "inform"}
    wanted = {slot: value for slot, value in informs.items() if value is not None}
    free = [_noun(slot) for slot in informs if slot not in wanted]
    asked = [_noun(act["slot"]) for act in acts if act["intent"] == "request"]
    sentences = [
        any(act["intent"] == "book" for act in acts) and "Please book it.",
        wanted and f"I would like {_phrases(wanted)}.",
        free and f"I don't mind about the {' or the '.join(free)}.",
        asked and f"Can you tell me the {' and the '.join(asked)}?",
    ]
    return " ".join(sentence for sentence in sentences if isinstance(sentence, str))


def _system(act: dict[str, Any]) -> str:
    match act["intent"]:
        case "offer":
            facts = ", ".join(f"{_noun(slot)}: {_truncate(x)}" for slot, x in act["values"].items())
            return f"How about {_truncate(act['name'])}" + (f" ({facts})?" if facts else "?")
        case "nooffer":
            return f"I found nothing with {_phrases(act['values'])}."
        case "book":
            return f"I have booked {_truncate(act['name'])}: {_phrases(act['values'])}."
        case "inform" if act["value"] is None:
            return f"Its {_noun(act['slot'])} is not listed."
        case "inform":
            return f"Its {_noun(act['slot'])} is {_truncate(act['value'])}."
        case "request":
            return f"What {_noun(act['slot'])} would you like?"
    return "Is there anything else?"


def _phrases(values: Mapping[str, str]) -> str:
    return ", ".join(_phrase(slot, _truncate(value)) for slot, value in values.items())


def _phrase(slot: str, value: str) -> str:
    if value in ("yes", "no"):
        return f"{'no ' * (value == 'no')}{_noun(slot)}"
    return _WORDS[slot][1].format(value) if slot in _WORDS else f"{slot} {value}"


def _noun(slot: str) -> str:
    return _WORDS[slot][0] if slot in _WORDS else slot


def _truncate(value: str) -> str:
    return value if len(value) <= _MAX_VALUE_LENGTH else f"{value[: _MAX_VALUE_LENGTH - 3]}..."


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))
