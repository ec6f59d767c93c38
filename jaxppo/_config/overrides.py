"""Changes the nested fields of a config. Grids, flags and tables all come down to `changed`."""

import collections
import contextlib
import dataclasses
import types
from collections.abc import Mapping, Sequence
from typing import Any

from jaxppo._config.fields import Checked, check_names, default_of
from jaxppo._utils.functions import alternatives
from jaxppo._utils.messages import shown, suggest


def changed(base: Any, changes: Mapping[str, Any]) -> Any:
    """Returns a copy with changes by dotted path, which leads through dataclasses and mappings.

    They are applied all at once, as one may be valid only with another.
    """
    fields, nested = dict[str, Any](), collections.defaultdict[str, dict[str, Any]](dict)
    for path, value in changes.items():
        name, dot, rest = path.partition(".")
        _part(base, name)
        if dot and _takes_any_name(base, name) and "." not in rest:
            fields[name] = {**fields.get(name, _part(base, name)), rest: value}
        elif dot:
            nested[name][rest] = value
        else:
            fields[name] = value
    for name, inner in nested.items():
        fields[name] = changed(fields.get(name, _part(base, name)), inner)
    if isinstance(base, Checked):  # Only its own method remembers what a preset chose.
        return base.replace(**fields)
    return {**base, **fields} if isinstance(base, Mapping) else dataclasses.replace(base, **fields)


def _takes_any_name(base: Any, name: str) -> bool:
    return has_fields(base) and base.__dataclass_fields__[name].type == Mapping[str, Any]


def is_within(path: str, outer: str) -> bool:
    return path == outer or path.startswith(f"{outer}.")


def value_at(base: Any, path: str) -> Any:
    for name in path.split("."):
        base = _part(base, name)
    return base


def changed_by_table(base: Any, table: Mapping[str, Any]) -> Any:
    """Applies a nested dict to a dataclass. Its keys may have dots, and - for _, as flags do."""
    plain = {str(key): x for key, x in table.items() if "." not in str(key)}
    values = {key.replace("-", "_"): value for key, value in plain.items()}
    if len(values) < len(plain):
        twice = next(n for n in values if sum(key.replace("-", "_") == n for key in plain) > 1)
        raise ValueError(f"{twice} is set twice, once with - and once with _.")
    for path in (key for key in table if "." in str(key)):
        name, *keys = str(path).split(".")
        old = getattr(base, name := name.replace("-", "_"), None)
        outer = values.get(name, old if isinstance(old, Mapping) else {})
        if isinstance(outer, str):  # Such as a network's type.
            outer = read_value(base, name, outer)
        if not (isinstance(outer, Mapping) or has_fields(outer)):
            raise ValueError(f"{path} is set, but {name} is set to a value that has no fields.")
        values[name] = with_entry(outer, keys, table[path])
    check_names(type(base), values)
    for name, value in values.items():
        try:
            values[name] = read_value(base, name, value)
        except (ValueError, TypeError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{name}: {error}") from error.__cause__
    return changed(base, values)


def with_entry(table: Any, keys: Sequence[str], value: Any) -> Any:
    """Returns a copy of nested dicts with one value set. It adds the dicts that are missing."""
    if not keys:
        return value
    if has_fields(table):
        return changed_by_table(table, {".".join(keys): value})
    table = dict(table) if isinstance(table, Mapping) else {}
    return table | {keys[0]: with_entry(table.get(keys[0]), keys[1:], value)}


def read_value(owner: Any, name: str, value: Any) -> Any:
    """Returns what plain data, as TOML has it, stands for in one of `owner`'s fields."""
    if isinstance(owner, Mapping):  # A grid may add an argument to an env's.
        return read_part(owner.get(name), value)
    old, field = _part(owner, name), owner.__dataclass_fields__[name]
    items = value if isinstance(value, list) else [value]
    if not any(isinstance(x, str | int | float | list | dict) for x in items):
        return value  # None, or objects that Python has made already.
    options = alternatives(field.type)
    if is_null(value) and (types.NoneType in options or field.default is None):
        return None
    if read := field.metadata.get("read"):
        return read(value, old)
    if isinstance(value, str) and str not in options and (int in options or float in options):
        with contextlib.suppress(ValueError):  # To YAML 1.1, and so to W&B, 1e-4 is a text.
            return float(value)
    return read_part(part_to_change(field, old), value)


def is_null(value: Any) -> bool:
    """Returns whether it is the text that stands for None, which TOML lacks."""
    return isinstance(value, str) and value in ("None", "none")


def read_part(old: Any, value: Any) -> Any:
    """Applies a table to a dataclass. Any other value replaces it."""
    return changed_by_table(old, value) if isinstance(value, dict) and has_fields(old) else value


def has_fields(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def optional_part(field: dataclasses.Field) -> Any:
    """Returns the class of settings that a field may hold or not, such as LoRA; or else None."""
    options = alternatives(field.type)
    parts = [x for x in options if isinstance(x, type) and issubclass(x, Checked)]
    return parts[0] if len(parts) == 1 < len(options) else None


def part_to_change(field: dataclasses.Field, value: Any) -> Any:
    """Returns the field's value, or the defaults of an optional part that it does not hold."""
    part = optional_part(field)
    return value if part is None or isinstance(value, part) else unchecked(part)


def unchecked(kind: Any) -> Any:
    """Returns a dataclass with its defaults, and "" where there is none. A change checks it."""
    blank = object.__new__(kind)
    for field in dataclasses.fields(kind):
        default = default_of(field)
        object.__setattr__(blank, field.name, "" if default is dataclasses.MISSING else default)
    return blank


def _part(base: Any, name: str) -> Any:
    if isinstance(base, Mapping):
        parts = base
    elif has_fields(base):
        parts = {f.name: getattr(base, f.name) for f in dataclasses.fields(base) if f.init}
    else:
        what = "A text" if isinstance(base, str) else shown(base)
        raise ValueError(f"{what} has no fields, so {name!r} cannot be set in it.")
    if name not in parts:
        advice = suggest(name, parts) if parts else "It is empty."
        raise ValueError(f"The {type(base).__name__} has no field {name!r}. {advice}")
    return parts[name]
