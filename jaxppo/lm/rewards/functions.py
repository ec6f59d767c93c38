"""Matches a reward function's parameters to its inputs, and keeps what it logs."""

import functools
import inspect
import json
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

_INPUTS = ("prompts", "completions")
OPTIONAL_INPUTS = (
    "completion_ids",
    "completion_messages",
    "trainer_state",
    "log_metric",
    "log_extra",
)
"""A function gets these only if it names them, and if no column has the name."""


class Call(NamedTuple):
    """Names what each argument gets: "prompts", "completions" or a column."""

    positional: Sequence[str]
    keywords: Mapping[str, str]

    def __call__(self, function: Callable[..., Any], values: Callable[[str], Any]) -> Any:
        keywords = {parameter: values(name) for parameter, name in self.keywords.items()}
        return function(*map(values, self.positional), **keywords)


def plan_call(
    function: Callable[..., Any],
    title: str,
    columns: Collection[str],
    origin: str,
    known_columns: Collection[str] = (),
) -> Call:
    """Decides what each parameter gets: by name where names match, and else by position.

    A parameter named like one of `known_columns`, which other prompts have, gets only that column.
    """
    signature = inspect.signature(function)
    parameters = signature.parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    wanted = {column: column for column in columns if takes_all or column in parameters}
    wanted |= {x: x for x in OPTIONAL_INPUTS if x in parameters and x not in known_columns}
    in_order = [p for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    first_two = [p.name for p in in_order[:2] if p.name not in {*wanted, *known_columns}]

    gets = {name: name for name in _INPUTS if name in parameters}
    gets |= {name[:-1]: name for name in _INPUTS if name not in gets and name[:-1] in first_two}
    free = [x for x in first_two if x not in gets and parameters[x].default is signature.empty]
    places = dict(zip((p.name for p in in_order), _INPUTS, strict=False))
    if len(free) == 2 or gets.items() <= places.items():
        usual = Call(_INPUTS, wanted)
        if not _binding_error(signature, usual):
            return usual

    missing = [name for name in _INPUTS if name not in gets.values()]
    if takes_all and not (free and missing == ["completions"]):
        gets |= {name: name for name in missing}
    elif free and len(missing) == 1:
        if missing == ["prompts"] and places[free[0]] != "prompts":
            raise TypeError(
                f"{title} asks for {free[0]!r}, but the {origin} have no such column, only "
                f"{list(columns)}. If it wants the prompts, name it 'prompts'."
            )
        gets[free[0]] = missing[0]
    # By position where that is possible, because a decorator may call them something else.
    positional = []
    for parameter in in_order:
        if parameter.name not in gets:
            break
        positional.append(gets.pop(parameter.name))
    call = Call(positional, gets | wanted)
    problem = _binding_error(signature, call)
    if not problem and "completions" not in (*positional, *gets.values()):
        problem = "it has no parameter for the completions"
    if problem:
        raise TypeError(
            f"{title} must take (prompts, completions, **columns), where the {origin}' columns "
            f"are {list(columns)}: {problem}."
        )
    return call


def name_of(function: Any) -> str:
    if isinstance(function, functools.partial):
        return name_of(function.func)
    return getattr(function, "__name__", type(function).__name__)


def _binding_error(signature: inspect.Signature, call: Call) -> str | None:
    try:
        signature.bind(*call.positional, **call.keywords)
    except TypeError as error:
        return str(error)
    return None


class RewardLog:
    """What reward functions log besides their scores, as JSON data for processes to exchange."""

    def __init__(self, rows: int) -> None:
        self.metrics: dict[str, list[float]] = {}
        self.extras: list[dict[str, Any]] = [{} for _ in range(rows)]

    def log_metric(self, name: str, value: Any) -> None:
        number = value.item() if hasattr(value, "item") else value
        if not isinstance(number, numbers.Real):
            raise ValueError(f"log_metric got {value!r:.100} for {name!r}; give a number.")
        self.metrics.setdefault(str(name), []).append(float(number))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        if len(values) != len(self.extras):
            raise ValueError(
                f"log_extra got {len(values)} values of {column!r} for {len(self.extras)} "
                "completions; give one for each."
            )
        for extras, value in zip(self.extras, as_json_data(list(values)), strict=True):
            extras[str(column)] = value


def as_json_data(value: Any) -> Any:
    """Converts to JSON data. Unknown types become text, and numbers that are not finite None."""
    text = json.dumps(
        value, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x), skipkeys=True
    )
    return json.loads(text, parse_constant=lambda _: None)
