"""Dataclass fields that carry their own help text and limits, and the checks that hold them."""

import dataclasses
import difflib
import math
import numbers
import os
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, Self


class Limit(NamedTuple):
    wording: str
    holds: Callable[[Any], bool]


POSITIVE = Limit("above 0", lambda x: x > 0)
NON_NEGATIVE = Limit("0 or more", lambda x: x >= 0)
FRACTION = Limit("from 0 to 1", lambda x: 0 <= x <= 1)


def setting(
    default: Any,
    help: str,
    limit: Limit | None = None,
    *,
    most: int | None = None,
    free_on_resume: bool = False,
) -> Any:
    """Declares a field.

    `most` is the limit of a size. `free_on_resume` says that a resumed run may change the field.
    """
    metadata = {"help": help, "limit": limit, "most": most, "free_on_resume": free_on_resume}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def with_default(base: Any, name: str, default: Any) -> Any:
    """Declares again a field that `base` has, with another default."""
    return dataclasses.field(default=default, metadata=base.__dataclass_fields__[name].metadata)


def suggest(name: str, known: Iterable[str]) -> str:
    known = sorted(known)
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.4)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(known)}."


class Checked:
    """A base for frozen dataclasses, which holds each field to its annotation and its limit."""

    __dataclass_fields__: typing.ClassVar[dict[str, Any]]

    def __new__(cls, *_: Any, **fields: Any) -> Self:
        cls._check_names(fields)
        return super().__new__(cls)

    @classmethod
    def _check_names(cls, names: Iterable[str]) -> None:
        known = [field.name for field in dataclasses.fields(cls)]
        for name in names:
            if name not in known:
                raise TypeError(f"{cls.__name__} has no field {name!r}. {suggest(name, known)}")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            given = getattr(self, field.name)
            try:
                value = _conform(given, field.type)
            except TypeError:
                raise ValueError(
                    f"{field.name} is {given!r}, but must be {_wording(field.type)}."
                ) from None
            limit, most = field.metadata.get("limit"), field.metadata.get("most")
            for number in value if isinstance(value, tuple) else [value]:
                if limit and isinstance(number, int | float) and not limit.holds(number):
                    raise ValueError(f"{field.name} is {given!r}, but must be {limit.wording}.")
                if most and isinstance(number, int) and number > most:
                    raise ValueError(f"{field.name} is {given!r}, but the limit is {most:,}.")
            object.__setattr__(self, field.name, value)

    def replace(self, **changes: Any) -> Self:
        """Returns a checked copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    def _refuse_unused(self, reason: str, *names: str) -> None:
        """Refuses fields that were changed but would have no effect."""
        for name in names:
            value = getattr(self, name)
            if value != self.__dataclass_fields__[name].default:
                raise ValueError(f"{name} is {value!r}, but would have no effect: {reason}.")


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """Returns the members of a union, or the one type."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def _conform(value: Any, annotation: Any) -> Any:
    """Returns the value as its annotation's plain type, such as 1e6 as an int."""
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        value = value.item()
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    for option in alternatives(annotation):
        kind, arguments = typing.get_origin(option) or option, typing.get_args(option)
        if kind in (int, float):
            if is_number and math.isfinite(value) and (kind is float or value == int(value)):
                return kind(value)
        elif kind is Literal:
            if isinstance(value, str) and value in arguments:
                return value
        elif kind is tuple:
            if isinstance(value, list | tuple):
                return tuple(_conform(item, arguments[0]) for item in value)
        elif kind is Mapping:
            if isinstance(value, Mapping):
                return dict(value)
        elif kind is os.PathLike:
            if isinstance(value, os.PathLike):
                return os.fspath(value)
        elif kind is Any or isinstance(value, kind):
            return value
    raise TypeError


def _wording(annotation: Any) -> str:
    plain = {
        int: "a whole number",
        float: "a finite number",
        bool: "True or False",
        str: "text",
        Callable: "a function",
        Mapping: "a dict",
        os.PathLike: "a path",
        types.NoneType: "None",
    }
    words: list[str] = []
    for option in alternatives(annotation):
        kind, arguments = typing.get_origin(option) or option, typing.get_args(option)
        if kind is Literal:
            words += map(repr, arguments)
        elif kind is tuple:
            words.append(f"a list, each item {_wording(arguments[0])}")
        else:
            words.append(plain.get(kind) or f"a {kind.__module__.split('.')[0]}.{kind.__name__}")
    return " or ".join(words)
