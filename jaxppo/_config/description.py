"""A config as JSON, and the differences between two of them."""

import dataclasses
import functools
import json
import math
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from jaxppo._config.fields import default_of
from jaxppo._config.run_settings import RunSettings
from jaxppo._store import declarations
from jaxppo._store.digests import Digest, holds_digest, salted
from jaxppo._store.sources import is_exported
from jaxppo._utils.files import is_url

# Longer lists, such as prompts, are stored as a digest.
MOST_ITEMS = 64


def describe(value: Any, private: bool = False) -> Any:
    """Returns a value as JSON: plain data as it is, code by its name, and bulk data as a digest.

    `private` is for what goes to a user's code. There each text and dict becomes a `Digest`.
    """
    if private and isinstance(value, str | os.PathLike):
        return Digest.of(str(value))
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, functools.partial):
        return describe(value.func)
    # A Mapping may offer its keys as attributes, and a proxy answers to any name.
    if not isinstance(value, Mapping) and isinstance(getattr(value, "__name__", None), str):
        return {"callable": value.__name__}
    if isinstance(value, optax.GradientTransformation):
        return {"type": "optimizer"}
    if dataclasses.is_dataclass(value):
        return {"type": _type_name(value)} | {
            name: _describe_field(value, x)
            for name, x in declarations.compared_fields(value).items()
        }
    if isinstance(value, Mapping):
        if private:
            return declarations.digest_of(value)
        return {str(key): describe(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        if len(value) <= MOST_ITEMS:
            return [describe(item, private) for item in value]
        if private:
            return declarations.digest_of(value)
        text = json.dumps([describe(item) for item in value], default=lambda x: x.sha256)
        return {"length": len(value), "sha256": Digest.of(text).sha256}
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return describe(jax.random.key_data(value))
    if hasattr(type(value), "__array__") and (array := np.asarray(value)).dtype != object:
        if array.ndim == 0:
            return describe(array.item(), private)
        if private and array.dtype.kind in "SU":
            return Digest.of(array.tobytes())
        return {"shape": list(array.shape), "sha256": Digest.of(array.tobytes()).sha256}
    return {"type": _type_name(value)}


def is_built_in(value: Any) -> bool:
    """Returns whether it is a dataclass of jaxppo's API, whose fields say what may be stored."""
    return dataclasses.is_dataclass(value) and is_exported(type(value))


def is_passed_on(owner: Any, field: dataclasses.Field) -> bool:
    """Returns whether a field goes to a user's code or env, as those of their own classes do."""
    if not _is_setting(field):
        return not is_built_in(owner)
    private = field.metadata["private"]
    return private(owner, getattr(owner, field.name)) if callable(private) else private


def _is_setting(field: dataclasses.Field) -> bool:
    """Returns whether `setting` declared it. A user's field may have other metadata."""
    return "free_on_resume" in field.metadata


def _describe_field(owner: Any, field: dataclasses.Field) -> Any:
    value = getattr(owner, field.name)
    if _is_setting(field) and field.metadata["private"] is True:  # Its keys name arguments.
        return {str(name): describe(x, private=True) for name, x in value.items()}
    if _is_setting(field) and field.metadata["limit"] and isinstance(value, tuple):
        return list(value)  # However many numbers there are, a loaded agent needs them.
    return describe(value, is_passed_on(owner, field))


def differences(
    stored: Mapping[str, Any],
    config: RunSettings,
    also: Collection[str] = (),
    without: Collection[str] = (),
) -> dict[str, str]:
    """Says how each field differs that a resumed run must keep, or that is in `also`.

    It leaves out the dotted paths in `without`, and what goes to a user's code.
    """
    if stored["type"] != _type_name(config):
        return {"type": f"the config was a {stored['type']}, and is now a {_type_name(config)}"}
    return {
        name: change(name, before, describe(now))
        for name, before, now in _Comparison(also, without).changed_fields("", stored, config)
    }


def change(name: str, before: Any, now: Any) -> str:
    """Words one change, without the values if they hold a user's text."""
    if holds_digest([before, now := salted(now, "")]):
        return f"{name} has changed"
    before, now = (json.dumps(x, ensure_ascii=False) for x in (before, now))
    return f"{name} was {before:.300}, and is now {now:.300}"


@dataclasses.dataclass(frozen=True)
class _Comparison:
    also: Collection[str]
    without: Collection[str]

    def changed_fields(
        self, prefix: str, stored: Mapping[str, Any], value: Any
    ) -> Iterator[tuple[str, Any, Any]]:
        for name, field in declarations.compared_fields(value).items():
            free = field.metadata.get("free_on_resume") and name not in self.also
            if not (free or is_passed_on(value, field)):
                # A field that is newer than the run had its default there.
                before = stored[name] if name in stored else describe(default_of(field))
                now = getattr(value, field.name)
                if not self._same(prefix + name, before, now):
                    yield name, before, now

    def _same(self, path: str, stored: Any, value: Any) -> bool:
        if path in self.without or stored == describe(value):
            return True
        if isinstance(value, functools.partial):  # Its arguments are compared as declarations.
            return self._same(path, stored, value.func)
        if is_url(stored) and isinstance(value, str):
            # A run may have taken a URL for a local path, which can now be named only another way.
            return Path(stored).absolute() == Path(value).absolute()
        if isinstance(stored, dict) and dataclasses.is_dataclass(value):
            same_type = stored.get("type") == _type_name(value)
            return same_type and not any(self.changed_fields(f"{path}.", stored, value))
        if isinstance(stored, list) and isinstance(value, list | tuple):
            stored, value = dict(enumerate(stored)), dict(enumerate(value))
        if not (isinstance(stored, dict) and isinstance(value, Mapping)):
            return False
        before, now = ({str(key): x for key, x in table.items()} for table in (stored, value))
        return before.keys() == now.keys() and all(
            self._same(f"{path}.{name}", before[name], now[name]) for name in now
        )


def _type_name(value: Any) -> str:
    """Returns the stored name. Brackets keep a user's type from being taken for one of the API."""
    kind = type(value)
    return kind.__name__ if is_exported(kind) else f"<{kind.__name__}>"
