"""A flag for each field that can be typed, with dots for nested ones."""

import contextlib
import dataclasses
import json
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

import tyro

from jaxppo._fields import Checked, alternatives, suggest

# Whole numbers may be typed as 1e6; the field's own check refuses 1.5.
_FLAG_TYPES = {int: int | float, float: float, bool: bool, str: str, types.NoneType: None}
_METAVARS = {int: "INT", float: "FLOAT", types.NoneType: "None"}
# An optional part has two entries among the flags: `--lora None`, and those like `--lora.rank`.
_PART = "_fields"
_UNCHANGED = "unchanged"


def parse(base: Any, arguments: Sequence[str], program: str, description: str = "") -> Any:
    """Returns the dataclass `base`, changed by the flags."""
    flags = _flags_class(base, description)
    _refuse_unknown(arguments, set(_names(flags())))
    parsed = tyro.cli(flags, args=list(arguments), prog=program)
    return _apply(base, flags(), parsed, [word.replace("-", "_") for word in arguments])


def optional_part(field: dataclasses.Field) -> Any:
    """The class of typable settings that a field may hold or not, such as LoRA; or else None."""
    options = alternatives(field.type)
    parts = [x for x in options if isinstance(x, type) and issubclass(x, Checked)]
    if len(parts) == 1 < len(options) and all(map(_typable_options, dataclasses.fields(parts[0]))):
        return parts[0]
    return None


def blank(part: Any) -> Any:
    """An unchecked part with its defaults, and "" where it has none. `replace` checks it."""
    unchecked = object.__new__(part)
    for field in dataclasses.fields(part):
        default = "" if field.default is dataclasses.MISSING else field.default
        object.__setattr__(unchecked, field.name, default)
    return unchecked


def _flags_class(base: Any, description: str = "") -> Any:
    fields = []
    for field in dataclasses.fields(base):
        value = getattr(base, field.name)
        if not field.init or field.name.startswith("_"):
            continue
        if part := optional_part(field):
            fields += _part_flags(field, value, part)
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            nested = _flags_class(value)
            fields.append((field.name, nested, dataclasses.field(default=nested())))
        elif field.type == Mapping[str, Any]:
            text = tyro.conf.arg(help=field.metadata.get("help"), metavar="JSON")
            shown = json.dumps(value, default=repr)
            fields.append((field.name, Annotated[str, text], dataclasses.field(default=shown)))
        elif isinstance(value, list) and str in _typable_options(field):  # As of prompt files.
            fields.append(
                (field.name, _flag_type(field, ""), dataclasses.field(default=_UNCHANGED))
            )
        elif kind := _flag_type(field, value):
            fields.append((field.name, kind, dataclasses.field(default=value)))
    namespace = {"__doc__": description or " "}
    return dataclasses.make_dataclass("Flags", fields, frozen=True, namespace=namespace)


def _part_flags(field: dataclasses.Field, value: Any, part: Any) -> list[tuple]:
    nested = _flags_class(value if isinstance(value, part) else blank(part))
    named = Annotated[nested, tyro.conf.arg(name=field.name)]  # type: ignore[valid-type]
    flags: list[tuple] = [(field.name + _PART, named, dataclasses.field(default=nested()))]
    if options := _typable_options(field):
        if isinstance(value, part):
            options, value = [*options, Literal["unchanged"]], _UNCHANGED
        flags.append((field.name, _annotated(field, options), dataclasses.field(default=value)))
    return flags


def _typable(option: Any) -> Any:
    if typing.get_origin(option) is tuple:
        items = alternatives(typing.get_args(option)[0])
        return option if set(items) <= {int, float, str} else False
    return option if typing.get_origin(option) is Literal else _FLAG_TYPES.get(option, False)


def _typable_options(field: dataclasses.Field) -> list[Any]:
    return [option for option in alternatives(field.type) if _typable(option) is not False]


def _flag_type(field: dataclasses.Field, value: Any) -> Any:
    options = _typable_options(field)
    plain = value is None or isinstance(value, bool | int | float | str | tuple)
    if not plain or set(options) <= {types.NoneType}:
        return None
    return _annotated(field, options)


def _annotated(field: dataclasses.Field, options: list[Any]) -> Any:
    metavar = (
        "|".join(map(_METAVARS.__getitem__, options)) if set(options) <= set(_METAVARS) else None
    )
    kind = typing.Union[tuple(map(_typable, options))]  # type: ignore[valid-type]  # noqa: UP007
    return Annotated[kind, tyro.conf.arg(help=field.metadata.get("help"), metavar=metavar)]


def _names(flags: Any, prefix: str = "") -> Iterator[str]:
    for name, value in vars(flags).items():
        name = name.removesuffix(_PART).replace("_", "-")
        if dataclasses.is_dataclass(value):
            yield from _names(value, f"{prefix}{name}.")
        else:
            yield f"--{prefix}{name}"
            if isinstance(value, bool):
                yield f"--{prefix}no-{name}"


def _refuse_unknown(arguments: Sequence[str], known: set[str]) -> None:
    for argument in arguments:
        flag = argument.partition("=")[0].replace("_", "-")
        if flag.startswith("--") and flag not in {*known, "--help"}:
            raise ValueError(f"There is no flag {flag}. {suggest(flag, known)}")


def _apply(base: Any, defaults: Any, parsed: Any, words: Sequence[str] = ()) -> Any:
    changes = {}
    for name, value in vars(parsed).items():
        default, field = getattr(defaults, name), name.removesuffix(_PART)
        if field != name:
            # Even a flag that gives the default, as in `--lora.rank 16`, asks for the part.
            if any(word.startswith(f"__{field}.") for word in words):
                part, old = optional_part(base.__dataclass_fields__[field]), getattr(base, field)
                changes[field] = _apply(
                    old if isinstance(old, part) else blank(part), default, value
                )
        elif value != default:
            if name in changes:
                raise ValueError(f"--{name} is {value}, so leave out the --{name}.* flags.")
            if base.__dataclass_fields__[name].type == Mapping[str, Any]:
                value = getattr(base, name) | _json_object(name, value)
            nested = dataclasses.is_dataclass(value)
            changes[name] = _apply(getattr(base, name), default, value) if nested else value
    return dataclasses.replace(base, **changes)


def _json_object(name: str, text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise ValueError(
        f"--{name.replace('_', '-')} is {text!r:.100}, but must be a JSON object in single quotes, "
        """such as '{"name": false}'."""
    )


def subject(arguments: list[str], wanted: str) -> tuple[str, list[str]]:
    """Splits off the first argument. It is empty only if the flags ask for help."""
    if arguments and arguments[0] and not arguments[0].startswith("-"):
        return arguments[0], arguments[1:]
    if any(argument in ("-h", "--help") for argument in arguments):
        return "", ["--help"]
    raise ValueError(f"The first argument must be {wanted}.")
