"""A flag for each field that can be typed, with dots for nested ones."""

import ast
import contextlib
import dataclasses
import itertools
import json
import re
import tomllib
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import tyro

from jaxppo._config.fields import Checked, typable_options
from jaxppo._config.overrides import (
    changed,
    has_fields,
    is_null,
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
# What people type most, in the order of the help.
_FIRST = (
    *("env", "env_kwargs", "model", "data", "prompts", "reward", "total_steps", "iterations"),
    *("run_dir", "seed", "num_envs", "workers", "learning_rate", "eval_every", "rollout_steps"),
)


class _Flag(NamedTuple):
    annotation: Any
    default: Any
    """`MISSING` if the present value cannot be typed, as a list of prompts cannot."""


def parse(base: Any, arguments: Sequence[str], program: str, description: str = "") -> Any:
    """Returns the dataclass `base`, changed by the flags."""
    changes, arguments = _tables(base, arguments)
    base, arguments = _with_chosen_networks(base, arguments)
    flags = dict(_flags_of(base))
    arguments, typed = _checked(arguments, flags, base)
    annotations = {path: flag.annotation for path, flag in flags.items()}
    parsed = tyro.cli(
        typing.TypedDict("Flags", annotations, total=False),  # type: ignore[operator]
        default={path: x for path, (_, x) in flags.items() if x is not dataclasses.MISSING},
        args=arguments,
        prog=program,
        description=description,
    )
    for name in {path.partition(".")[0] for path in typed if "." in path}:
        if name in typed:
            raise ValueError(f"--{name} is {parsed[name]}, so leave out the --{name}.* flags.")
        changes[name] = part_to_change(base.__dataclass_fields__[name], getattr(base, name))
    # A flag that repeats a preset's value makes it the user's, so it counts as a change too.
    return changed(base, changes | {path: parsed[path] for path in typed})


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
    found, rest = _taken(arguments, r"((?:critic[-_])?network(?:\.encoder)?)(?:\.type)?")
    chosen = {match[1].replace("-", "_"): name for match, name in found}
    if base.critic_network is None and any(re.match(r"--critic[-_]network\.", x) for x in rest):
        chosen.setdefault("critic_network", "MLP")
    for path, name in sorted(chosen.items()):
        if path == "critic_network" and is_null(name):
            base = changed(base, {path: None})
        elif type(value_at(base, path)).__name__.upper() != name.upper():
            base = changed(base, {path: from_table({"type": name.upper()})})
    return base, rest


def _flags_of(base: Any, prefix: str = "") -> Iterator[tuple[str, _Flag]]:
    """Yields the flags of a dataclass and of its parts, by dotted path."""
    if (name := type(base).__name__) in NETWORKS:
        text = tyro.conf.arg(help="The kind of network. Add --help after it for its own flags.")
        yield f"{prefix}type", _Flag(Annotated[Literal[tuple(NETWORKS)], text], name)
    for field in sorted(dataclasses.fields(base), key=_place):
        if not field.init or field.name.startswith("_"):
            continue
        path, value, part = prefix + field.name, getattr(base, field.name), optional_part(field)
        options = typable_options(field)
        if part and all(map(typable_options, dataclasses.fields(part))):
            if options:  # Such as `--lora None`, beside `--lora.rank`.
                yield path, _flag(field, options, value)
            yield from _flags_of(part_to_change(field, value), f"{path}.")
        elif has_fields(value):
            yield from _flags_of(value, f"{path}.")
        elif field.metadata.get("read") is from_table and value is None:  # For the help alone.
            yield path, _flag(field, [Literal[tuple(NETWORKS)], types.NoneType], value)
        elif field.type == Mapping[str, Any] and not prefix:
            advice = f"{_help(field)} Or set one: {_spelled(path)}.NAME VALUE."
            is_hidden = value and field.metadata.get("private")
            shown = "..." if is_hidden else json.dumps(value, default=repr)
            yield path, _Flag(Annotated[str, tyro.conf.arg(help=advice, metavar="JSON")], shown)
        elif set(options) - {types.NoneType}:
            yield path, _flag(field, options, value)


def _place(field: dataclasses.Field) -> int:
    return _FIRST.index(field.name) if field.name in _FIRST else len(_FIRST)


def _flag(field: dataclasses.Field, options: list[Any], value: Any) -> _Flag:
    words = [_METAVARS.get(x) or _choices(x) for x in options]
    is_plain = value is None or isinstance(value, int | float | str | tuple)
    text = tyro.conf.arg(
        help=_help(field),
        metavar="|".join(words) if all(words) else None,
        help_behavior_hint=None if is_plain else "(default: unchanged)",
    )
    kind = typing.Union[tuple(_FLAG_TYPES.get(x, x) for x in options)]  # type: ignore[valid-type]  # noqa: UP007
    return _Flag(Annotated[kind, text], value if is_plain else dataclasses.MISSING)


def _choices(option: Any) -> str:
    return "|".join(typing.get_args(option)) if typing.get_origin(option) is Literal else ""


def _help(field: dataclasses.Field) -> str:
    """Returns a field's help, without a last sentence that is for Python alone."""
    return field.metadata.get("help", "").partition(" In Python")[0]


def _spelled(path: str, negated: bool = False) -> str:
    owner, dot, name = path.replace("_", "-").rpartition(".")
    return f"--{owner}{dot}{'no-' * negated}{name}"


def _checked(
    arguments: Sequence[str], flags: Mapping[str, _Flag], base: Any
) -> tuple[list[str], list[str]]:
    """Refuses unknown flags. Returns the arguments as tyro takes them, and the paths they set."""
    switches = [path for path, flag in flags.items() if isinstance(flag.default, bool)]
    known = {_spelled(x): x for x in flags} | {_spelled(x, negated=True): x for x in switches}
    words, typed = list(arguments), []
    for index, word in enumerate(words):
        name, equals, value = word.partition("=")
        if not name.startswith("--") or name == "--help":
            continue
        if (flag := name.replace("_", "-")) not in known:
            if isinstance(base, Checked):
                base._explain_names([flag.removeprefix("--").replace("-", "_")])
            raise ValueError(f"There is no flag {flag}. {suggest(flag, known)}")
        typed.append(path := known[flag])
        # W&B's agents and Hydra's users write `--quiet=False` and `--quiet true`.
        value = (value if equals else "".join(words[index + 1 : index + 2])).lower()
        if path in switches and flag == _spelled(path) and value in ("true", "false"):
            words[index : index + (1 if equals else 2)] = [_spelled(path, value == "false")]
    return words, typed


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


def subjects(arguments: list[str], wanted: str) -> tuple[list[str], list[str]]:
    """Splits off all arguments before the first flag. There must be one, as for `subject`."""
    first, rest = subject(arguments, wanted)
    others = list(itertools.takewhile(lambda argument: not argument.startswith("-"), rest))
    return [first, *others], rest[len(others) :]
