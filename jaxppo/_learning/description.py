"""A config as JSON, and the differences between two of them."""

import dataclasses
import functools
import hashlib
import json
import math
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from jaxppo._common import code_details, is_url
from jaxppo._learning.run_settings import RunSettings

# Longer lists, such as prompts, are stored as a digest.
_MAX_ITEMS = 64
_SECRET = re.compile(
    r"(.*[_-])?(secret|passw(or)?d|authorization|cookie"
    r"|(api|access|auth|hf|private|secret)[_-]?(key|token))",
    re.IGNORECASE,
)
# Under any name: a bearer token, the keys of well-known services, and a URL that holds a login.
_LOOKS_SECRET = re.compile(
    r"Bearer \S+$|(sk-|ghp_)[\w-]{20,}$|hf_[A-Za-z0-9]{30,}$"
    r"|\w+://([^/@\s]*:[^/@\s]+@|\S*[?&]\w*(key|token|secret|password)=)"
)


def describe(value: Any, secrets: bool = False) -> Any:
    """Plain data stays as it is. Code is stored by name alone, and bulk data as a digest.

    What may be a secret goes only into digests.
    """
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, functools.partial):
        return describe(value.func)
    if hasattr(value, "__name__"):
        return {"callable": value.__name__}
    if isinstance(value, optax.GradientTransformation):
        return {"type": "optimizer"}
    if dataclasses.is_dataclass(value):
        parts = {
            name: getattr(value, x.name)
            for name, x in stored_fields(value, secrets).items()
            if not (x.metadata.get("stored_if_set") and getattr(value, x.name) == x.default)
        }
        return {"type": _type_name(value)} | describe(parts, secrets)
    if isinstance(value, Mapping):
        parts = {str(key): x for key, x in value.items()} if secrets else _without_secrets(value)
        return {name: describe(item, secrets) for name, item in parts.items()}
    if type(value) in (list, tuple):
        items = [describe(item, secrets or len(value) > _MAX_ITEMS) for item in value]
        if len(items) <= _MAX_ITEMS:
            return items
        return {"length": len(items), "sha256": _digest(json.dumps(items).encode())}
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return describe(jax.random.key_data(value))
    if hasattr(value, "__array__") and (array := np.asarray(value)).dtype != object:
        if array.ndim == 0:
            return describe(array.item())
        return {"shape": list(array.shape), "sha256": _digest(array.tobytes())}
    return {"type": _type_name(value)}


def differences(
    stored: Mapping[str, Any], config: RunSettings, also: Collection[str] = ()
) -> list[str]:
    """Lists the fields that a resumed run must keep, or that are in `also`, and that differ."""
    if stored["type"] != _type_name(config):
        return [f"the config was a {stored['type']}, and is now a {_type_name(config)}"]
    show = functools.partial(json.dumps, ensure_ascii=False)
    return [
        f"{name} was {show(before)}, and is now {show(describe(now))}"
        for name, before, now in _changed_fields(stored, config, also)
    ]


def _changed_fields(
    stored: Mapping[str, Any], value: Any, also: Collection[str]
) -> Iterator[tuple[str, Any, Any]]:
    kind: Any = type(value)
    counters = code_details.assigned_later(kind)
    for name, field in stored_fields(value).items():
        # A field that is newer than the run had its default there.
        default = field.default_factory() if callable(field.default_factory) else field.default
        before, now = stored.get(name, describe(default)), getattr(value, field.name)
        free = field.metadata.get("free_on_resume") and name not in also
        if not (free or field.name in counters or _same(before, now, also)):
            yield name, before, now


def _same(stored: Any, value: Any, also: Collection[str]) -> bool:
    if stored == describe(value):
        return True
    if is_url(stored) and isinstance(value, str):
        # A run may have taken a URL for a local path, which can now be named only another way.
        return Path(stored).absolute() == Path(value).absolute()
    if isinstance(stored, dict) and dataclasses.is_dataclass(value):
        same_type = stored.get("type") == _type_name(value)
        return same_type and not any(_changed_fields(stored, value, also))
    if isinstance(stored, dict) and isinstance(value, Mapping):
        before, now = _without_secrets(stored), _without_secrets(value)  # Older runs have them.
        return before.keys() == now.keys() and all(_same(before[n], now[n], also) for n in now)
    if isinstance(stored, list) and isinstance(value, list | tuple) and len(stored) == len(value):
        return all(_same(old, item, also) for old, item in zip(stored, value, strict=True))
    return False


def stored_fields(value: Any, secrets: bool = False) -> dict[str, dataclasses.Field]:
    """Leaves out what a class hides from `repr` or `==`, and secrets."""
    return {
        field.metadata.get("stored_as", field.name): field
        for field in dataclasses.fields(value)
        if (field.init and field.repr and field.compare) or "stored_as" in field.metadata
        if secrets or not _is_secret(field.name, getattr(value, field.name))
    }


def _without_secrets(table: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key): item for key, item in table.items() if not _is_secret(str(key), item)}


def _is_secret(name: str, value: Any) -> bool:
    return isinstance(value, str) and bool(_SECRET.fullmatch(name) or _LOOKS_SECRET.match(value))


def _type_name(value: Any) -> str:
    """jaxppo's own types go by their bare name, which no user's type can then be taken for."""
    kind = type(value)
    return kind.__name__ if kind.__module__.startswith("jaxppo.") else f"<{kind.__name__}>"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
