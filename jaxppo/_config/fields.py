"""Dataclass fields that carry their own help text and limits, and the checks that hold them."""

import copy
import dataclasses
import functools
import math
import numbers
import os
import sys
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeVar

from jaxppo._utils.functions import alternatives
from jaxppo._utils.messages import shown, suggest

_Checked = TypeVar("_Checked", bound="Checked")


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
    private: bool | Callable[[Any, Any], bool] = False,
    read: Callable[[Any, Any], Any] | None = None,
) -> Any:
    """Declares a field.

    `most` is the limit of a size. `free_on_resume` says that a resumed run may change the field.
    `private` keeps its texts out of a run's record, because they go to a user's code. It is True
    for a dict of arguments, or a function of the config and the value.
    `read` makes its value from what a TOML file gives and from its present value.
    """
    metadata = {
        "help": help,
        "limit": limit,
        "most": most,
        "free_on_resume": free_on_resume,
        "private": private,
        "read": read,
    }
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def with_default(base: Any, name: str, default: Any) -> Any:
    """Declares again a field that `base` has, with another default."""
    return dataclasses.field(default=default, metadata=base.__dataclass_fields__[name].metadata)


class Checked:
    """A base for frozen dataclasses, which holds each field to its annotation and its limit."""

    __dataclass_fields__: typing.ClassVar[dict[str, Any]]

    # These are no fields, so that they take no part in `==`, `repr` or a run's record.
    _from_preset: typing.ClassVar[frozenset[str]] = frozenset()
    """The fields whose values a preset chose, and not the user."""
    _set_aside: typing.ClassVar[Mapping[str, Any]] = {}
    """The preset's values for those of them that have no effect, and hold their defaults."""
    _displaced: typing.ClassVar[Mapping[str, Any]] = {}
    """What the fields that `inherit` has set held before."""
    _being_made: typing.ClassVar[bool] = False

    def __new__(cls, *_: Any, **fields: Any) -> Self:
        check_names(cls, fields)
        return super().__new__(cls)

    @classmethod
    def _explain_names(cls, names: Iterable[str]) -> None:
        """Lets a class refuse, in its own words, names that are no fields but are often tried."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            given = getattr(self, field.name)
            value = (_checked_plain if type(given) in _PLAIN else _checked)(field, given)
            object.__setattr__(self, field.name, value)

    def replace(self, **changes: Any) -> Self:
        """Returns a checked copy with some fields changed.

        Unlike `dataclasses.replace`, it remembers which values a preset chose, and resets those
        that the changes leave without effect.
        """
        if not self._from_preset:
            return dataclasses.replace(self, **changes)
        fields = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.init}
        check_names(type(self), changes)
        new: Any = object.__new__(type(self))
        vars(new).update(_from_preset=self._from_preset.difference(changes), _being_made=True)
        vars(new)["_displaced"] = {k: x for k, x in self._displaced.items() if k not in changes}
        new.__init__(**{**fields, **self._set_aside, **changes})
        del vars(new)["_being_made"]
        return new


def _checked(field: dataclasses.Field, given: Any) -> Any:
    try:
        value = _conform(given, field.type)
    except TypeError:
        raise ValueError(
            f"{field.name} is {_shown(field, given)}, but must be {_wording(field.type)}."
        ) from None
    limit, most = field.metadata.get("limit"), field.metadata.get("most")
    for number in value if isinstance(value, tuple) else [value]:
        if limit and isinstance(number, int | float) and not limit.holds(number):
            raise ValueError(f"{field.name} is {given!r}, but must be {limit.wording}.")
        if most and isinstance(number, int) and number > most:
            raise ValueError(f"{field.name} is {given!r}, but the limit is {most:,}.")
    return value


# A sweep makes thousands of configs that have nearly the same values.
_checked_plain = functools.lru_cache(4096, typed=True)(_checked)
_PLAIN = {types.NoneType, bool, int, float}


def check_names(kind: Any, names: Iterable[str]) -> None:
    """Refuses names that are no fields of a dataclass."""
    names, known = list(names), [field.name for field in dataclasses.fields(kind)]
    if issubclass(kind, Checked):
        kind._explain_names(names)
    for name in names:
        if name not in known:
            raise TypeError(f"{kind.__name__} has no field {name!r}. {suggest(name, known)}")


def refuse_unused(config: _Checked, reason: str, *names: str) -> _Checked:
    """Refuses fields that would have no effect, or gives them their defaults if a preset set them.

    A finished config never changes, so a caller outside `__post_init__` gets those in a copy.
    """
    if config._from_preset and not config._being_made:
        config = copy.copy(config)
    for name in names:
        value = getattr(config, name)
        if value != _default(config, name) and not set_aside(config, name):
            text = _shown(config.__dataclass_fields__[name], value)
            raise ValueError(f"{name} is {text}, but would have no effect: {reason}.")
    return config


def set_aside(config: Checked, name: str) -> bool:
    """Resets a field in place if a preset chose its value, and returns whether it did."""
    if name not in config._from_preset:
        return False
    aside = {name: getattr(config, name), **config._set_aside}
    vars(config).update({"_set_aside": aside, name: _default(config, name)})
    return True


def as_preset(config: _Checked) -> _Checked:
    """Notes in a config, and in its parts, that the user chose none of their values."""
    values = {f.name: getattr(config, f.name) for f in dataclasses.fields(config) if f.init}
    chosen = {name: x for name, x in values.items() if x is not _default(config, name)}
    vars(config)["_from_preset"] = frozenset(chosen)
    for value in chosen.values():
        if isinstance(value, Checked):
            as_preset(value)
    return config


def inherit(config: Checked, values: Mapping[str, Any]) -> None:
    """Sets, in place, those of the fields that the user has left to their defaults or to a preset.

    They then count as a preset's, and `disinherited` undoes it.
    """
    taken = {
        name: x
        for name, x in values.items()
        if (now := getattr(config, name)) != x
        and (name in config._from_preset or now == _default(config, name))
    }
    if taken:
        displaced = {name: getattr(config, name) for name in taken} | dict(config._displaced)
        from_preset = config._from_preset.union(taken)
        vars(config).update(taken, _displaced=displaced, _from_preset=from_preset)


def disinherited(config: _Checked) -> _Checked:
    """Returns an unchecked copy with the values that `inherit` displaced."""
    config, before = copy.copy(config), config._displaced
    defaults = {name for name, x in before.items() if x == _default(config, name)}
    aside = {name: x for name, x in config._set_aside.items() if name not in before}
    vars(config).update(before, _displaced={}, _set_aside=aside)
    vars(config)["_from_preset"] = config._from_preset - defaults
    return config


def chosen_by_preset(config: Checked) -> dict[str, Any]:
    """Returns the fields that hold a preset's value, and none of the user's."""
    names = config._from_preset.difference(config._set_aside)
    return {name: value for name, value in vars(config).items() if name in names}


def _shown(field: dataclasses.Field, value: Any) -> str:
    if field.metadata.get("private") is True:
        return f"a {type(value).__name__}"
    return shown(value)


def default_of(field: dataclasses.Field) -> Any:
    """Returns a field's default, or `dataclasses.MISSING`."""
    return field.default_factory() if callable(field.default_factory) else field.default


def _default(config: Checked, name: str) -> Any:
    return default_of(config.__dataclass_fields__[name])


def typable_options(field: dataclasses.Field) -> list[Any]:
    """Returns those of a field's types whose values can be typed on a command line."""
    return [option for option in alternatives(field.type) if _is_typable(option)]


def _is_typable(option: Any) -> bool:
    if typing.get_origin(option) is tuple:
        return set(alternatives(typing.get_args(option)[0])) <= {int, float, str}
    return typing.get_origin(option) is Literal or option in (int, float, bool, str, types.NoneType)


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
            is_list = isinstance(value, Sequence) and not isinstance(value, str | bytes)
            if is_list or (arguments[0] is float and getattr(value, "ndim", None) == 1):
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
            words.append(plain.get(kind) or f"a {_public_name(kind)}")
    return " or ".join(dict.fromkeys(words))


def _public_name(kind: type) -> str:
    """Returns the shortest dotted name under which a class can be imported."""
    parts = kind.__module__.split(".")
    homes = (".".join(parts[:end]) for end in range(1, len(parts) + 1))
    home = next((x for x in homes if hasattr(sys.modules.get(x), kind.__name__)), kind.__module__)
    return f"{home}.{kind.__name__}"
