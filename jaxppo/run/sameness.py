"""Tells how a run differs from the one that its folder holds, or from another process's."""

import dataclasses
import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxppo._config.description import (
    MOST_ITEMS,
    change,
    describe,
    differences,
    is_built_in,
    is_passed_on,
)
from jaxppo._config.overrides import is_within
from jaxppo._config.run_settings import RunSettings
from jaxppo._devices import processes, sharding
from jaxppo._store import declarations, migrations
from jaxppo._store.declarations import Entry, Keywords
from jaxppo._store.digests import salted
from jaxppo._utils.messages import printable
from jaxppo.task import Task

_FOLLOW_THE_CONFIG = {"anneal_over", "micro_batches", "shards", "coefficients"}
_SPACES = ("observation_space", "action_space")
_MOST_SHOWN = 10
_FREE_BUT_SHARED = (
    *("total_steps", "iterations", "micro_batches", "model_shards", "remat"),
    *("generation_batch_size", "micro_batch_tokens", "eval_every", "eval_samples", "model"),
    "passes",
)


class Differences(NamedTuple):
    """Each is a sentence, by the dotted path that it is about."""

    refused: dict[str, str]
    coefficients: dict[str, str]
    """A resume takes these."""
    doubtful: dict[str, str]
    """In what was not declared, but is within the code's reach."""


def declared_in(config: RunSettings) -> dict[str, Entry]:
    """The entries of a config's code, and of what it passes on to code."""
    found: dict[str, Entry] = {}
    for path, code in _code_in("", config):
        found |= declarations.entries_of(path, code)
    return found


def declared_by_task(task: Task) -> dict[str, Entry]:
    """Of the open env, and of the parts that were put in after the config had built the task."""
    found, parts = dict(task.hooks.storage.declared), dict(task.hooks.replaced)
    if dataclasses.is_dataclass(learner := parts.get("learner")):
        fields = declarations.compared_fields(learner).keys() - _FOLLOW_THE_CONFIG - {"policy"}
        parts["learner"] = type(learner)  # First, so that a field's value replaces its default.
        parts |= {f"learner.{name}": getattr(learner, name) for name in sorted(fields)}
    for name, part in parts.items():
        named = Keywords(part) if isinstance(part, Mapping) else part
        # The config is compared by itself, and knows which of its fields may change.
        found |= declarations.entries_of(f"task.{name}", named, without=task.hooks.built)
    return found


def compare(
    record: Mapping[str, Any],
    config: RunSettings,
    declared: Mapping[str, Entry],
    kept: Collection[str] = (),
) -> Differences:
    """Takes an upgraded record. The coefficients in `kept` must not change either."""
    stored, changing = record["config"], record.get("changing", ())
    numbers = getattr(config, "coefficients", {})
    before = {path: _at(stored, path) for path in numbers if path not in kept}
    free = {path for path, value in before.items() if value is not None}
    found = Differences(differences(stored, config, without=free), {}, {})
    for path in free:
        if before[path] != salted(now := describe(numbers[path]), record["salt"]):
            found.coefficients[path] = change(path, before[path], now)
    for name, entry in declared.items():
        if entry.value == declarations.UNREADABLE:
            found.doubtful[name] = f"{name} cannot be read, and may have changed"
        # An entry that only one side has follows from another's change, or from a new release.
        elif name in record["declared"] and name not in changing:
            old = record["declared"][name]
            if not migrations.is_same_entry(record, name, entry):
                if path := next((x for x in free if is_within(name, x)), None):
                    found.coefficients.setdefault(path, change(name, old, entry.value))
                elif not any(is_within(name, x) for x in found.refused):
                    kind = found.refused if entry.declared else found.doubtful
                    kind[name] = change(name, old, entry.value)
    return found


def has_same_value(record: Mapping[str, Any], config: RunSettings, path: str) -> bool:
    """Whether a run and a config agree at a dotted path, whatever else differs."""
    now = _at(salted(describe(config), record["salt"]), path)
    declared = {name: x for name, x in declared_in(config).items() if is_within(name, path)}
    changed = compare(record, config, declared, kept=[path]).refused
    # An older run lacks some texts, and a new release may add fields.
    is_table = isinstance(now, dict) and "type" in now
    before = _at(record["config"], path)
    same = before == now or (
        is_table and path.partition(".")[0] not in changed and _at(before, "type") == now["type"]
    )
    return same and not any(is_within(name, path) for name in changed)


def check_same_everywhere(config: RunSettings) -> None:
    """Refuses processes that disagree: they would wait for ever, or mix different updates."""
    if processes.count() > 1:
        sharding.check_equal_processes(jax.devices())  # Without it, nothing can be gathered.
        first = processes.gather(salted(describe(config), ""))[0]
        with processes.sharing_failures():
            changed = differences(first, config, also=_FREE_BUT_SHARED)
            if changed:
                raise ValueError(f"This process's config is not process 0's: {listed(changed)}.")


def changed_content(stored: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """Takes two records of an agent, which tell what only shows once the env or data is open."""
    # A config may only name its data, so a task stores `digests` of what it read.
    found = {
        name: f"it had other data: the content of {name} has changed"
        for name, digest in stored.get("digests", {}).items()
        if now.get("digests", {}).get(name) != digest
    }
    old, new = stored.get("replaced", {}), now.get("replaced", {})
    if old.keys() != new.keys() or not all(migrations.is_same_name(old[x], new[x]) for x in old):
        found["task"] = (
            f"its task had other parts: those replaced were {old or 'none'}, "
            f"and are now {new or 'none'}"
        )
    return found | (
        {"spaces": f"its env had other spaces: {text}"}
        if (text := changed_spaces(stored, now))
        else {}
    )


def changed_spaces(stored: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Takes two records of an agent."""
    groups = [[x[0] for x in own["roster"]["groups"]] for own in (stored, now) if "roster" in own]
    if len(groups) == 2 and groups[0] != groups[1] and max(map(len, groups)) > 1:
        return change("the list of agents' groups", *groups)
    return "; ".join(
        next(_differences(name, stored[name], now[name]))
        for name in _SPACES
        if name in stored and name in now and stored[name] != json.loads(json.dumps(now[name]))
    )


def listed(sentences: Mapping[str, str]) -> str:
    first, more = list(sentences.values())[:_MOST_SHOWN], len(sentences) - _MOST_SHOWN
    return printable("; ".join(first + [f"and {more:,} more"] * (more > 0)))


def _differences(path: str, before: Any, now: Any) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(now, dict) and before.keys() == now.keys():
        if isinstance(before.get("spaces"), list) and before["type"] == now["type"] == "Dict":
            yield from _differences(path, dict(before["spaces"]), dict(now["spaces"]))
        for name in before:
            if before[name] != now[name]:
                yield from _differences(f"{path}.{name}", before[name], now[name])
    elif before != now:
        is_table = isinstance(before, dict) or isinstance(now, dict)
        yield f"{path} has changed" if is_table else change(path, before, now)


def _at(stored: Any, path: str) -> Any:
    """None if there is nothing. A term's name may have dots of its own."""
    for name, part in stored.items() if isinstance(stored, dict) else ():
        if is_within(path, name):
            return part if path == name else _at(part, path.removeprefix(f"{name}."))
    return None


def _code_in(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The parts of a config that `differences` compares by name alone, or not at all."""
    parts: dict[Any, Any] = {}
    if is_built_in(value) or isinstance(value, RunSettings):
        for name, field in declarations.compared_fields(value).items():
            part = getattr(value, field.name)
            if field.metadata.get("free_on_resume"):
                continue
            if not is_passed_on(value, field):
                parts[name] = part
            else:
                names_arguments = field.metadata.get("private") is True
                yield f"{path}.{name}".lstrip("."), Keywords(part) if names_arguments else part
    elif isinstance(value, Mapping):
        parts = dict(value)
    elif type(value) in (list, tuple):
        parts = dict(enumerate(value)) if len(value) <= MOST_ITEMS else {}
    elif not isinstance(value, int | float | str | np.generic | np.ndarray | jax.Array | None):
        yield path, value
    for name, part in parts.items():
        yield from _code_in(f"{path}.{name}".lstrip("."), part)
