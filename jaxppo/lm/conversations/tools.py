"""Runs the user's functions for a model's calls. A call is data: it chooses only among those."""

import concurrent.futures
import enum
import functools
import inspect
import json
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxppo._common import alternatives, background, shown
from jaxppo.lm.conversations.calls import Call
from jaxppo.lm.hub import model_files

Tool = Callable[..., Any]

_LONGEST_ERROR = 300
_MOST_CALLS_IN_A_REPLY = 16
_JSON_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
}


class Outcome(NamedTuple):
    text: str
    fault: str | None = None
    """The count that it adds to."""


def _schemas_of(tools: Sequence[Tool]) -> list[dict[str, Any]]:
    """What the chat template tells the model of each."""
    describe, schemas = model_files.import_transformers().utils.get_json_schema, {}
    for tool in tools:
        try:
            schema = describe(tool)
        except Exception as error:  # transformers has classes of its own for these.
            raise ValueError(
                f"The tool {shown(tool)} cannot be described to a "
                "model. Give a named function with type hints, and a docstring that has a line "
                f"for each parameter under 'Args:'. ({str(error).partition('. ')[0]})"
            ) from None
        if (name := schema["function"]["name"]) in schemas:
            raise ValueError(f"Two tools are named {name!r}; give each a name of its own.")
        schemas[name] = schema
    return list(schemas.values())


class Toolbox(NamedTuple):
    functions: Mapping[str, Tool]
    schemas: Mapping[str, Mapping[str, Any]]
    seconds: float

    @classmethod
    def of(cls, tools: Sequence[Tool], seconds: float) -> "Toolbox":
        schemas = {schema["function"]["name"]: schema for schema in _schemas_of(tools)}
        return cls(dict(zip(schemas, tools, strict=True)), schemas, seconds)

    def limited_to(self, offered: Sequence[Any]) -> "Toolbox":
        """For a row that lists its own tools."""
        names = [x.__name__ if callable(x) else x.get("function", x).get("name") for x in offered]
        if unknown := [name for name in names if name not in self.functions]:
            raise ValueError(
                f"A prompt offers the model the tool {unknown[0]!r}, but tools has only "
                f"{list(self.functions)}. Add a function of that name."
            )
        return self._replace(functions={name: self.functions[name] for name in names})

    def run(self, calls: Sequence[Call]) -> list[Outcome]:
        """In order, as a later call may rely on an earlier one."""
        too_many = Call(problem=f"a reply may have {_MOST_CALLS_IN_A_REPLY} calls at most")
        allowed = calls[:_MOST_CALLS_IN_A_REPLY]
        return list(map(self._run, [*allowed, *[too_many] * (len(calls) - len(allowed))]))

    def _run(self, call: Call) -> Outcome:
        if problem := call.problem or self._misfit(call):
            return _error(problem, "malformed_calls")
        function = functools.partial(_apply, self.functions[call.name], call.arguments)
        running = background.Worker().submit(function, last=True)
        concurrent.futures.wait([running], self.seconds)
        if running.cancel():
            return _error(f"{call.name} took over {self.seconds:g} seconds", "timed_out_calls")
        try:
            result = running.result()
            is_text = isinstance(result, str)
            return Outcome(_encodable(result if is_text else _as_json(result)))
        except BaseException as error:  # Even a tool's sys.exit is the model's news.
            return _error(f"{call.name} raised {type(error).__name__}: {error}", "failed_calls")

    def _misfit(self, call: Call) -> str | None:
        if call.name not in self.functions:
            return f"there is no tool {call.name!r:.60}, only {', '.join(self.functions) or 'none'}"
        try:
            inspect.signature(self.functions[call.name]).bind(**call.arguments)
        except TypeError as error:
            return f"{call.name}: {error}"
        wanted = self.schemas[call.name]["function"]["parameters"]["properties"]
        for name, value in call.arguments.items():
            if not _fits(value, schema := wanted.get(name, {})):
                kind = {key: x for key, x in schema.items() if key != "description"}
                return f"{call.name}: {name} must fit {json.dumps(kind)}"
        return None


def _apply(function: Tool, arguments: Mapping[str, Any]) -> Any:
    """JSON has an enum's values, and not its members."""
    hints, given = typing.get_type_hints(function), dict(arguments)
    for name, value in arguments.items():
        kinds = [x for x in alternatives(hints.get(name)) if isinstance(x, enum.EnumType)]
        given[name] = next((x for kind in kinds for x in kind if x.value == value), value)  # type: ignore[var-annotated]
    return function(**given)


def _fits(value: Any, schema: Mapping[str, Any]) -> bool:
    """Python would repeat the text "12", were it to multiply that."""
    if value is None and schema.get("nullable"):
        return True
    if "anyOf" in schema:
        return any(_fits(value, option) for option in schema["anyOf"])
    if "enum" in schema:
        return any(type(value) is type(option) and value == option for option in schema["enum"])
    names = schema.get("type", [])
    kinds = [_JSON_TYPES.get(x) for x in ([names] if isinstance(names, str) else names)]
    if names == "object" and "additionalProperties" not in schema:
        return True  # transformers says so of any type that it does not know.
    if kinds and not any(kind is None or type(value) in kind for kind in kinds):
        return False
    if isinstance(value, dict):
        return all(_fits(x, schema.get("additionalProperties", {})) for x in value.values())
    if isinstance(value, list):
        each = schema.get("prefixItems") or [schema.get("items", {})] * len(value)
        return len(each) == len(value) and all(map(_fits, value, each))
    return True


def _as_json(result: Any) -> str:
    """An object that JSON does not know, such as a Fraction, is as it prints."""
    result = result.tolist() if hasattr(result, "tolist") else result
    try:
        return json.dumps(result, ensure_ascii=False)
    except TypeError:
        return str(result)


def _error(text: str, fault: str) -> Outcome:
    return Outcome(_encodable(f"Error: {text[:_LONGEST_ERROR]}"), fault)


def _encodable(text: str) -> str:
    """JSON's escapes can spell half a character, which no tokenizer takes."""
    return text.encode(errors="replace").decode()
