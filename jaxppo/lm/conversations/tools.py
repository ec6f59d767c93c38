"""Runs the user's functions for a model's calls. A call is data: it chooses only among those."""

import enum
import functools
import inspect
import json
import typing
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from jaxppo._utils.cache_scope import uncached
from jaxppo._utils.functions import alternatives
from jaxppo._utils.messages import Once, printable
from jaxppo.lm.conversations import sqlite
from jaxppo.lm.conversations.calls import Call
from jaxppo.lm.conversations.time_limit import HeldTheGil, TimedOut, run_within
from jaxppo.lm.hub import model_files

Tool = Callable[..., Any]

_MAX_ERROR_LENGTH = 300
_MAX_CALLS_PER_REPLY = 16
_JSON_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
}


class ToolResult(NamedTuple):
    text: str
    counter: str | None = None
    """If the call went wrong, the name of the metric that counts it."""


def _schemas_of(tools: Sequence[Tool]) -> dict[str, dict[str, Any]]:
    """Returns the JSON schema that the chat template gets for each tool, by its name."""
    describe, schemas = model_files.import_transformers().utils.get_json_schema, {}
    for tool in tools:
        try:
            schema = describe(tool)
        except Exception as error:  # transformers has classes of its own for these.
            name = getattr(tool, "__name__", type(tool).__name__)
            # Of a partial or an object, the error may quote what the user gave it.
            cause = f" ({str(error).partition('. ')[0]})" if inspect.isfunction(tool) else ""
            raise ValueError(
                f"The tool {name!r} cannot be described to a model. Give a named function with "
                "type hints, and a docstring that has a line for each parameter under "
                f"'Args:'.{cause}"
            ) from None
        if (name := schema["function"]["name"]) in schemas:
            raise ValueError(f"Two tools are named {name!r}; give each a name of its own.")
        schemas[name] = schema
    return schemas


class Toolbox(NamedTuple):
    functions: Mapping[str, Tool]
    schemas: Mapping[str, Mapping[str, Any]]
    seconds: float
    warnings: Once
    refused: set[str]
    """The tools that SQLite may have refused for their thread."""
    in_caller: set[str]
    """The tools that have turned out to need the thread that called jaxppo."""

    @classmethod
    def of(cls, tools: Sequence[Tool], seconds: float) -> "Toolbox":
        schemas = _schemas_of(tools)
        return cls(dict(zip(schemas, tools, strict=True)), schemas, seconds, Once(), set(), set())

    def limited_to(self, offered: Sequence[Any]) -> "Toolbox":
        """Returns a toolbox with only the tools that one row lists."""
        names = [x.__name__ if callable(x) else x.get("function", x).get("name") for x in offered]
        if unknown := [name for name in names if name not in self.functions]:
            raise ValueError(
                f"A prompt offers the model the tool {unknown[0]!r}, but tools has only "
                f"{list(self.functions)}. Add a function of that name."
            )
        return self._replace(functions={name: self.functions[name] for name in names})

    def run(self, calls: Sequence[Call], closed: Future | None = None) -> list[ToolResult]:
        """Runs the calls in order, in threads, as a later call may rely on an earlier one.

        It stops at one that needs the caller's thread, or once `closed` is done.
        """
        results: list[ToolResult] = []
        for call in _within_call_limit(calls):
            if (closed and closed.done()) or not (outcome := self._run(call, closed=closed)):
                break
            results.append(outcome)
        return results

    def finish(self, calls: Sequence[Call], done: Sequence[ToolResult]) -> list[ToolResult]:
        """Runs the calls that `run` has left, in the caller's thread."""
        rest = _within_call_limit(calls)[len(done) :]
        return [*done, *(typing.cast(ToolResult, self._run(x, here=True)) for x in rest)]

    def _run(
        self, call: Call, here: bool = False, closed: Future | None = None
    ) -> ToolResult | None:
        if problem := call.problem or self._validate(call):
            return _error(problem, "malformed_calls")
        function = self.functions[call.name]
        may_move = not (here or inspect.iscoroutinefunction(function))
        if may_move and (call.name in self.in_caller or sqlite.holds_another_threads(function)):
            return None
        try:
            given = functools.partial(function, **_with_enum_members(function, call.arguments))
            result = uncached(run_within)(self.seconds, given, here=here, closed=closed)
            if here and call.name in self.refused:
                self.in_caller.add(call.name)
            return ToolResult(_encodable(result if isinstance(result, str) else _as_json(result)))
        except sqlite.WrongThread:
            self.in_caller.add(call.name)
            return None
        except TimedOut as error:
            if closed and closed.done():
                return None
            if isinstance(error, HeldTheGil):
                self.in_caller.add(call.name)
            kind, counter = "timeout", "timed_out_calls"
            problem = f"took over {self.seconds:g} seconds"
        except (Exception, SystemExit) as error:  # The model reads even of a tool's sys.exit.
            if may_move and sqlite.may_be_wrong_thread(error):
                self.refused.add(call.name)
                return None
            kind, counter = type(error).__name__, "failed_calls"
            problem = f"raised {kind}: {error}"[:_MAX_ERROR_LENGTH]
        self.warnings.warn(
            f"{call.name} {kind}",
            f"The tool {call.name!r} {printable(problem)}. The model reads that as its result, and "
            f"{counter} counts such calls.",
        )
        return _error(f"{call.name} {problem}", counter)

    def _validate(self, call: Call) -> str | None:
        if call.name not in self.functions:
            return f"there is no tool {call.name!r:.60}, only {', '.join(self.functions) or 'none'}"
        try:
            inspect.signature(self.functions[call.name]).bind(**call.arguments)
        except TypeError as error:
            return f"{call.name}: {error}"
        wanted = self.schemas[call.name]["function"]["parameters"]["properties"]
        for name, value in call.arguments.items():
            if not _matches_schema(value, schema := wanted.get(name, {})):
                kind = {key: x for key, x in schema.items() if key != "description"}
                return f"{call.name}: {name} must fit {json.dumps(kind)}"
        return None


def _within_call_limit(calls: Sequence[Call]) -> list[Call]:
    too_many = Call(problem=f"a reply may have {_MAX_CALLS_PER_REPLY} calls at most")
    return [x if n < _MAX_CALLS_PER_REPLY else too_many for n, x in enumerate(calls)]


def _with_enum_members(function: Tool, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces an enum's values, which are all that JSON has, by its members."""
    hints, given = typing.get_type_hints(function), dict(arguments)
    for name, value in arguments.items():
        kinds = [x for x in alternatives(hints.get(name)) if isinstance(x, enum.EnumType)]
        given[name] = next((x for kind in kinds for x in kind if x.value == value), value)  # type: ignore[var-annotated]
    return given


def _matches_schema(value: Any, schema: Mapping[str, Any]) -> bool:
    """Checks a value against a JSON schema. Python would multiply the text "12" all the same."""
    if value is None and schema.get("nullable"):
        return True
    if "anyOf" in schema:
        return any(_matches_schema(value, option) for option in schema["anyOf"])
    if "enum" in schema:
        return any(type(value) is type(option) and value == option for option in schema["enum"])
    names = schema.get("type", [])
    kinds = [_JSON_TYPES.get(x) for x in ([names] if isinstance(names, str) else names)]
    if names == "object" and "additionalProperties" not in schema:
        return True  # transformers says so of any type that it does not know.
    if kinds and not any(kind is None or type(value) in kind for kind in kinds):
        return False
    if isinstance(value, dict):
        return all(
            _matches_schema(x, schema.get("additionalProperties", {})) for x in value.values()
        )
    if isinstance(value, list):
        each = schema.get("prefixItems") or [schema.get("items", {})] * len(value)
        return len(each) == len(value) and all(map(_matches_schema, value, each))
    return True


def _as_json(result: Any) -> str:
    """Returns a result as JSON, or as it prints if JSON does not know its type."""
    result = result.tolist() if hasattr(result, "tolist") else result
    try:
        return json.dumps(result, ensure_ascii=False)
    except TypeError:
        return str(result)


def _error(text: str, counter: str) -> ToolResult:
    return ToolResult(_encodable(f"Error: {text[:_MAX_ERROR_LENGTH]}"), counter)


def _encodable(text: str) -> str:
    """Replaces lone surrogates, which JSON's escapes can spell and no tokenizer takes."""
    return text.encode(errors="replace").decode()
