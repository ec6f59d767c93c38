"""A flag for each field that can be typed, with dots for nested ones."""

import ast
import contextlib
import dataclasses
import json
import re
import tomllib
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

import tyro

from jaxppo._config.fields import Checked, typable_options
from jaxppo._config.overrides import (
    changed,
    has_fields,
    optional_part,
    part_to_change,
    value_at,
    with_entry,
)
from jaxppo._utils.messages import suggest
from jaxppo.networks import BUILT_IN as NETWORKS
from jaxppo.networks import from_table

# Whole numbers may be typed as 1e6; the field's own check refuses 1.5.
_FLAG_TYPES = {int: int | float, types.NoneType: None}
_METAVARS = {int: "INT", float: "FLOAT", str: "TEXT", types.NoneType: "None"}
# An optional part has two entries among the flags: `--lora None`, and those like `--lora.rank`.
_PART = "_fields"
_UNCHANGED = "unchanged"
# What people type most, in the order of the help.
_FIRST = (
    *("env", "env_kwargs", "model", "data", "prompts", "reward", "total_steps", "iterations"),
    *("run_dir", "seed", "num_envs", "workers", "learning_rate", "eval_every", "rollout_steps"),
)


def parse(base: Any, arguments: Sequence[str], program: str, description: str = "") -> Any:
    """Returns the dataclass `base`, changed by the flags."""
    tables, arguments = _tables(base, arguments)
    base, arguments = _with_chosen_networks(base, arguments)
    flags = _flags_class(base, description)
    known = set(_names(flags()))
    arguments = list(_with_plain_switches(arguments, known))
    _refuse_unknown(arguments, known, base)
    parsed = tyro.cli(flags, args=list(arguments), prog=program)
    typed = {_path(argument) for argument in arguments if argument.startswith("--")}
    return changed(base, _changes(base, flags(), parsed, typed) | tables)


def typed_value(word: str) -> Any:
    """Reads a word as a number or a TOML value, or else returns it as it is."""
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    for read in (int, float, lambda x: tomllib.loads(f"value = {x}")["value"]):
        with contextlib.suppress(ValueError, RecursionError):
            return read(word)
    return word


def only(arguments: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """Returns the flags whose fields match, with their values. Each must take one value."""
    names = "|".join(pattern.replace("_", "[-_]") for pattern in patterns)
    return [f"{x[0]}={value}" for x, value in _taken(arguments, f"(?:{names})")[0]]


def _taken(arguments: Sequence[str], pattern: str) -> tuple[list[tuple[Any, str]], list[str]]:
    """Takes out the flags whose names match. Returns each match and its value, and the rest."""
    found, rest, words = [], [], iter(arguments)
    for word in words:
        flag, equals, value = word.partition("=")
        if not (match := re.fullmatch(f"--{pattern}", flag)):
            rest.append(word)
        elif equals or not (value := next(words, "--")).startswith("--"):
            found.append((match, value))
        else:
            raise ValueError(f"{flag} needs a value.")
    return found, rest


def _tables(base: Any, arguments: Sequence[str]) -> tuple[dict[str, Any], Sequence[str]]:
    """Takes out flags like `--env-kwargs.g 2`, and returns the fields that they change."""
    tables: dict[str, Any] = {}
    for name in (x.name for x in dataclasses.fields(base) if x.type == Mapping[str, Any]):
        found, arguments = _taken(arguments, name.replace("_", "[-_]") + r"(?:\.(.+))?")
        for match, text in found:
            table = dict(tables.get(name, getattr(base, name)))
            if match[1]:
                keys = match[1].replace("-", "_").split(".")
                tables[name] = with_entry(table, keys, _entry(match[0], text))
            else:
                tables[name] = table | _json_object(name, text)
    return tables, arguments


def _entry(flag: str, text: str) -> Any:
    """Reads a value as Python, JSON or TOML. Anything else is text, unless it has brackets."""
    if text == "None":
        return None
    if not text.lstrip().startswith(("[", "{", "(")):
        value = typed_value(text)
        return value if isinstance(value, int | float | str) else text  # Not a date.
    for read in (ast.literal_eval, json.loads, typed_value):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            if not isinstance(value := read(text), str):
                return value
    raise ValueError(
        f"{flag} starts with a bracket, but is no list, tuple or dict. Put quotes around the "
        """texts in it, or around all of it if it is a text: '"[a text]"'."""
    )


def _with_chosen_networks(base: Any, arguments: Sequence[str]) -> tuple[Any, Sequence[str]]:
    """Applies a network's type first, because that decides which other flags there are."""
    if not hasattr(base, "network"):
        return base, arguments
    found, rest = _taken(arguments, r"(network(?:\.encoder)?)(?:\.type)?")
    for path, name in sorted({match[1]: name for match, name in found}.items()):
        if type(value_at(base, path)).__name__ != name.upper():
            base = changed(base, {path: from_table({"type": name.upper()})})
    return base, rest


def _flags_class(base: Any, description: str = "") -> Any:
    fields: list[Any] = []
    if (name := type(base).__name__) in NETWORKS:
        text = tyro.conf.arg(help="The kind of network. Add --help after it for its own flags.")
        fields.append(
            ("type", Annotated[Literal[tuple(NETWORKS)], text], dataclasses.field(default=name))
        )
    for field in sorted(dataclasses.fields(base), key=_place):
        value = getattr(base, field.name)
        if not field.init or field.name.startswith("_"):
            continue
        part = optional_part(field)
        if part and all(map(typable_options, dataclasses.fields(part))):
            fields += _part_flags(field, value, part)
        elif has_fields(value):
            nested = _flags_class(value)
            fields.append((field.name, nested, dataclasses.field(default=nested())))
        elif field.type == Mapping[str, Any]:
            flag = f"--{field.name.replace('_', '-')}"
            text = tyro.conf.arg(
                help=f"{_help(field)} Or set one: {flag}.NAME VALUE.", metavar="JSON"
            )
            shown = (
                "..."
                if value and field.metadata.get("private")
                else json.dumps(value, default=repr)
            )
            fields.append((field.name, Annotated[str, text], dataclasses.field(default=shown)))
        elif isinstance(value, list) and str in typable_options(field):  # As of prompt files.
            fields.append(
                (field.name, _flag_type(field, ""), dataclasses.field(default=_UNCHANGED))
            )
        elif kind := _flag_type(field, value):
            fields.append((field.name, kind, dataclasses.field(default=value)))
    namespace = {"__doc__": description or " "}
    return dataclasses.make_dataclass("Flags", fields, frozen=True, namespace=namespace)


def _place(field: dataclasses.Field) -> int:
    return _FIRST.index(field.name) if field.name in _FIRST else len(_FIRST)


def _part_flags(field: dataclasses.Field, value: Any, part: Any) -> list[tuple]:
    nested = _flags_class(part_to_change(field, value))
    named = Annotated[nested, tyro.conf.arg(name=field.name)]  # type: ignore[valid-type]
    flags: list[tuple] = [(field.name + _PART, named, dataclasses.field(default=nested()))]
    if options := typable_options(field):
        if isinstance(value, part):
            options, value = [*options, Literal["unchanged"]], _UNCHANGED
        flags.append((field.name, _annotated(field, options), dataclasses.field(default=value)))
    return flags


def _flag_type(field: dataclasses.Field, value: Any) -> Any:
    options = typable_options(field)
    plain = value is None or isinstance(value, bool | int | float | str | tuple)
    if not plain or set(options) <= {types.NoneType}:
        return None
    return _annotated(field, options)


def _annotated(field: dataclasses.Field, options: list[Any]) -> Any:
    words = [_METAVARS.get(x) or _choices(x) for x in options]
    metavar = "|".join(words) if all(words) else None
    kind = typing.Union[tuple(_FLAG_TYPES.get(x, x) for x in options)]  # type: ignore[valid-type]  # noqa: UP007
    return Annotated[kind, tyro.conf.arg(help=_help(field), metavar=metavar)]


def _choices(option: Any) -> str:
    return "|".join(typing.get_args(option)) if typing.get_origin(option) is Literal else ""


def _help(field: dataclasses.Field) -> str:
    """Returns a field's help, without a last sentence that is for Python alone."""
    return field.metadata.get("help", "").partition(" In Python")[0]


def _names(flags: Any, prefix: str = "") -> Iterator[str]:
    for name, value in vars(flags).items():
        name = name.removesuffix(_PART).replace("_", "-")
        if dataclasses.is_dataclass(value):
            yield from _names(value, f"{prefix}{name}.")
        else:
            yield f"--{prefix}{name}"
            if isinstance(value, bool):
                yield f"--{prefix}no-{name}"


def _with_plain_switches(arguments: Sequence[str], known: set[str]) -> Iterator[str]:
    """Takes `--quiet=False` and `--quiet true`, as W&B's agents and Hydra's users spell them."""
    words = list(arguments)
    while words:
        flag, equals, value = (word := words.pop(0)).partition("=")
        owner, dot, name = flag.removeprefix("--").replace("_", "-").rpartition(".")
        opposite = f"--{owner}{dot}no-{name}"
        value = value if equals else next(iter(words), "")
        if flag.startswith("--") and opposite in known and value.lower() in ("true", "false"):
            words = words if equals else words[1:]
            word = flag if value.lower() == "true" else opposite
        yield word


def _refuse_unknown(arguments: Sequence[str], known: set[str], base: Any) -> None:
    for argument in arguments:
        flag = argument.partition("=")[0].replace("_", "-")
        if flag.startswith("--") and flag not in {*known, "--help"}:
            if isinstance(base, Checked):
                base._explain_names([_path(flag)])
            raise ValueError(f"There is no flag {flag}. {suggest(flag, known)}")


def _path(flag: str) -> str:
    return flag.partition("=")[0].removeprefix("--").replace("-", "_")


def _changes(base: Any, defaults: Any, parsed: Any, typed: set[str]) -> dict[str, Any]:
    """Returns the typed flags' values by dotted path, also those that change nothing."""
    changes: dict[str, Any] = {}
    for flag, value in vars(parsed).items():
        name, default = flag.removesuffix(_PART), getattr(defaults, flag)
        if name not in base.__dataclass_fields__:  # A network's type, which has been applied.
            continue
        field, old = base.__dataclass_fields__[name], getattr(base, name)
        if has_fields(value):
            inside = {path.partition(".")[2] for path in typed if path.startswith(f"{name}.")}
            if inside:
                changes[name] = part = part_to_change(field, old)
                inner = _changes(part, default, value, inside)
                changes |= {f"{name}.{path}": x for path, x in inner.items()}
        elif name in changes:
            if value != default:
                raise ValueError(f"--{name} is {value}, so leave out the --{name}.* flags.")
        elif typed & {name, f"no_{name}"}:
            if field.type == Mapping[str, Any]:  # A part's.
                value = old | _json_object(name, value)
            changes[name] = old if value == default == _UNCHANGED else value
    return changes


def _json_object(name: str, text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise ValueError(
        f"--{name.replace('_', '-')} must be a JSON object in single quotes, "
        """such as '{"name": false}'."""
    )


def subject(arguments: list[str], wanted: str) -> tuple[str, list[str]]:
    """Splits off the first argument. It is empty only if the flags ask for help."""
    if arguments and arguments[0] and not arguments[0].startswith("-"):
        return arguments[0], arguments[1:]
    if any(argument in ("-h", "--help") for argument in arguments):
        return "", ["--help"]
    raise ValueError(f"The first argument must be {wanted}.")
