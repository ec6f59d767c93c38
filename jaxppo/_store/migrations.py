"""Brings the `run.json` of an older format up to date."""

from collections.abc import Iterator, Mapping
from typing import Any

from jaxppo._store import declarations
from jaxppo._store.digests import Digest, salted


def upgraded(record: Mapping[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 hold texts that went to a user's code, which this turns into digests."""
    if "salt" in record:
        return dict(record)
    config, agent = dict(record["config"]), record["agent"]
    declared = {
        name: x
        for name, x in record.get("details", {}).items()
        if not (name.startswith("task.learner.") and isinstance(x, str | list | dict))
    }
    if "env_kwargs" in config or "num_envs" in config:
        # What seemed secret was left out, and its argument was then listed as inexact.
        given, inexact = config.get("env_kwargs", {}), agent.get("inexact_env_kwargs", ())
        declared["env_kwargs.names"] = Digest.of(" ".join(sorted({*given, *inexact})))
        for name, value in given.items():
            declared |= _entries(f"env_kwargs.{name}", value, is_whole=name not in inexact)
        config["env_kwargs"] = {name: _hidden(value) for name, value in given.items()}
    config = _with_users_classes_hidden("", config, declared)
    return dict(record) | salted({"config": config, "declared": declared, "salt": ""}, "")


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
    """What can be compared. A dict that may have lost a secret cannot."""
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
