"""Tells whether a resumed run still has its task, by what a config's fields do not show."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

from jaxppo._common import code_details
from jaxppo._learning import RunSettings, describe, stored_fields

# The rest is the method. Its closures often hold the budget, which a resume may raise.
_TASK_FIELDS = ("env", "reward", "tools")
_FOLLOW_FREE_FIELDS = {"anneal_over", "micro_batches", "shards"}
_SPACES = ("observation_space", "action_space")


def details_of(config: RunSettings) -> dict[str, code_details.Detail]:
    found: dict[str, code_details.Detail] = {}
    for path, code in _code_in("", config):
        of_task = path.partition(".")[0] in _TASK_FIELDS
        found |= code_details.details(
            path, code, code_details.Source.ARGUMENT if of_task else code_details.Source.NEARBY
        )
    return found


def details_of_parts(replaced: Mapping[str, Any]) -> dict[str, code_details.Detail]:
    """Of the parts that were put into a task after its config had built it."""
    found: dict[str, code_details.Detail] = {}
    for name, part in replaced.items():
        if name != "learner":
            found |= code_details.details(f"task.{name}", part, code_details.Source.RECORDED)
    if dataclasses.is_dataclass(learner := replaced.get("learner")):
        fields = stored_fields(learner).keys() - _FOLLOW_FREE_FIELDS
        found |= {
            f"task.learner.{x}": code_details.Detail(describe(getattr(learner, x)), True)
            for x in fields
        }
    return found


def changed_details(stored: Mapping[str, Any], now: Mapping[str, code_details.Detail]) -> str:
    """A detail that only one side has is no change: the code has been edited, or the run is old."""
    return "; ".join(
        _change(name, stored[name], detail.value)
        for name, detail in now.items()
        if name in stored and stored[name] != detail.value
    )


def changed_spaces(stored: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Takes two records of an agent."""
    groups = [[x[0] for x in own["roster"]["groups"]] for own in (stored, now) if "roster" in own]
    if len(groups) == 2 and groups[0] != groups[1] and max(map(len, groups)) > 1:
        return _change("the list of agents' groups", *groups)
    return "; ".join(
        next(_differences(name, stored[name], now[name]))
        for name in _SPACES
        if name in stored and name in now and stored[name] != json.loads(json.dumps(now[name]))
    )


def _differences(path: str, before: Any, now: Any) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(now, dict) and before.keys() == now.keys():
        if isinstance(before.get("spaces"), list) and before["type"] == now["type"] == "Dict":
            yield from _differences(path, dict(before["spaces"]), dict(now["spaces"]))
        for name in before:
            if before[name] != now[name]:
                yield from _differences(f"{path}.{name}", before[name], now[name])
    elif before != now:
        yield _change(path, before, now)


def _change(name: str, before: Any, now: Any) -> str:
    if isinstance(before, dict) or isinstance(now, dict):
        return f"{name} has changed"
    return f"{name} was {json.dumps(before):.100}, and is now {json.dumps(now):.100}"


def _code_in(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The parts of a config that `describe` stores by name alone."""
    parts: Mapping[Any, Any]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = stored_fields(value).values()
        parts = {f.name: getattr(value, f.name) for f in fields if not _is_free(f)}
    elif isinstance(value, Mapping):
        parts = value
    elif type(value) in (list, tuple):
        parts = dict(enumerate(value[:8]))  # Longer ones are data.
    else:
        if not (value is None or isinstance(value, int | float | str) or hasattr(value, "dtype")):
            yield path, value
        return
    for name, part in parts.items():
        yield from _code_in(f"{path}.{name}" if path else name, part)


def _is_free(field: dataclasses.Field) -> bool:
    return bool(field.metadata.get("free_on_resume"))
