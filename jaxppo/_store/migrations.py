"""All that older runs need. `RunFolder.read` upgrades a record here, so others see one format.

To give older records an entry that they lack, write a function that sets it in place, and add it to
`_FILL_DEFAULTS`. It gets records of every format and kind, and must keep an entry that exists.
If you rename a class or function whose name a run may have stored, add it to `_RENAMED`.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxppo._store import declarations
from jaxppo._store.digests import Digest, salted

OBSOLETE_ENTRIES = ("details", "failed")
"""A resume drops these from the file."""

# A run stores the names of the parts that `task.replace` put in, and of what those hold.
_RENAMED = {
    "Cloner": "BehaviorCloningLearner",
    "Feed": "SupervisedCollector",
    "Fitter": "SupervisedLearner",
    "Shaping": "RewardShaping",
}


def upgraded(record: dict[str, Any]) -> dict[str, Any]:
    """Brings a `run.json` up to date in place and returns it. `format_version` stays as it is."""
    if "salt" not in record:
        _digest_texts(record)
    for fill in _FILL_DEFAULTS:
        fill(record)
    return record


def _fill_layer_norm(record: dict[str, Any]) -> None:
    for table in _dicts_in(record["config"]):
        if table.get("type") in ("MLP", "CNN") and "hidden" in table:
            table.setdefault("layer_norm", False)


def _fill_language_model(record: dict[str, Any]) -> None:
    config, agent = record["config"], record["agent"]
    if agent["kind"] in ("rlhf", "sft", "reward", "dpo"):
        agent.setdefault("dtype", config["dtype"])
        agent.setdefault("trained_tokens", None)
    if agent["kind"] == "rlhf":
        agent.setdefault("adam_epsilon", 1e-5)


def _fill_control(record: dict[str, Any]) -> None:
    if record["agent"]["kind"] == "control":
        record["config"].setdefault("dtype", "float32")
        record["config"].setdefault("critic_network", None)


_FILL_DEFAULTS: tuple[Callable[[dict[str, Any]], None], ...] = (
    _fill_layer_norm,
    _fill_language_model,
    _fill_control,
)


def _dicts_in(stored: Any) -> Iterator[dict[str, Any]]:
    if isinstance(stored, dict):
        yield stored
        stored = list(stored.values())
    for item in stored if isinstance(stored, list) else ():
        yield from _dicts_in(item)


def env_kwargs_of(record: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the env's stored arguments, with the texts that formats 1 and 2 kept."""
    return record.get("plain_env_kwargs", record["config"].get("env_kwargs", {}))


def is_same_entry(record: Mapping[str, Any], name: str, entry: declarations.Entry) -> bool:
    """Returns whether a record's declared entry agrees with today's, whichever release wrote it."""
    stored, salt = record["declared"][name], record["salt"]
    same = [entry.value, declarations.UNREADABLE]
    if not salt and entry.unsalted_value is not None:
        same.append(entry.unsalted_value)
    return stored in salted(same, salt) or is_same_name(stored, entry.value)


def is_same_name(stored: Any, name: Any) -> bool:
    """Returns whether a stored name is this one, or the one that it had in an older release.

    Records are not rewritten for this, because a user's class may still have the old name.
    """
    return isinstance(stored, str) and name in (stored, _RENAMED.get(stored, stored))


def _digest_texts(record: dict[str, Any]) -> None:
    """Turns into digests the texts for a user's code, which formats 1 and 2 hold in the clear."""
    config, agent = dict(record["config"]), record["agent"]
    declared = {
        name: x
        for name, x in record.get("details", {}).items()
        if not (name.startswith("task.learner.") and isinstance(x, str | list | dict))
    }
    if "env_kwargs" in config or "num_envs" in config:
        # What seemed secret was left out, and its argument was then listed as inexact.
        given, inexact = config.get("env_kwargs", {}), agent.get("inexact_env_kwargs", ())
        record["plain_env_kwargs"] = given  # For `jaxppo eval`. It is never written.
        declared["env_kwargs.names"] = Digest.of(" ".join(sorted({*given, *inexact})))
        for name, value in given.items():
            declared |= _entries(f"env_kwargs.{name}", value, is_whole=name not in inexact)
        config["env_kwargs"] = {name: _hidden(value) for name, value in given.items()}
    config = _with_users_classes_hidden("", config, declared)
    record |= salted({"config": config, "declared": declared, "salt": ""}, "")


def _with_users_classes_hidden(path: str, stored: Any, declared: dict[str, Any]) -> Any:
    if isinstance(stored, list):
        return list(_with_users_classes_hidden(path, dict(enumerate(stored)), declared).values())
    if not isinstance(stored, dict):
        return stored
    if path and str(stored.get("type")).startswith("<"):
        declared |= _entries(path, stored, is_whole=False)
        return _hidden(stored)
    return {
        name: _with_users_classes_hidden(f"{path}.{name}".lstrip("."), x, declared)
        for name, x in stored.items()
    }


def _hidden(stored: Any) -> Any:
    match stored:
        case {"type": str(kind), **fields} if kind.startswith("<"):
            return {"type": kind} | {name: _hidden(x) for name, x in fields.items()}
        case {"callable": _} | {"sha256": _} | "inf" | "-inf" | "nan":
            return stored
        case dict():
            return declarations.digest_of(stored)
        case list():
            return [_hidden(x) for x in stored]
    return Digest.of(stored) if isinstance(stored, str) else stored


def _entries(path: str, stored: Any, is_whole: bool) -> Iterator[tuple[str, Any]]:
    """Yields the entries of a stored value, except for a dict that may have lost a secret."""
    match stored:
        case {"shape": _, "sha256": str(digest)}:
            yield f"{path}.values", Digest(digest)
        case {"type": str(kind), **fields} if not is_whole:
            for name, part in fields.items() if kind.startswith("<") else ():
                yield from _entries(f"{path}.{name}", part, is_whole)
        case list() if not is_whole:
            yield f"{path}.length", len(stored)
            for index, part in enumerate(stored):
                yield from _entries(f"{path}.{index}", part, is_whole)
        case "inf" | "-inf" | "nan":
            yield path, stored
        case _ if is_whole or not isinstance(stored, dict):
            yield from ((n, x.value) for n, x in declarations.entries_of(path, stored).items())
