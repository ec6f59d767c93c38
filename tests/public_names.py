"""Lists what users may rely on. `python tests/public_names.py` adds new names to the record."""

import dataclasses
import inspect
import itertools
import json
import sys
from collections.abc import Mapping
from pathlib import Path

import jaxppo

RECORD = Path(__file__).with_suffix(".txt")
# These come from `train`, `load` and the like, and users do not construct them.
RESULTS = {"Agent", "Comparison", "Dialogue", "LanguageAgent", "Measures", "Member", "Progress"}
RESULTS |= {"Report", "Result", "Scores", "SummaryRow", "SweepResult", "RewardAgent"}
RESULTS |= {"Iteration", "PythonCollector", "Task", "Team", "TrainState"}
# Their docstrings say that they are for jaxppo's own use.
INTERNAL = {"Task.hooks", "Iteration.learner", "Iteration.learner_state", "Iteration.frozen"}


def public_names():
    """Returns each name, with its arguments and their defaults: the positional ones, then `*`."""
    found = {}
    for name in jaxppo.__all__:
        value = getattr(jaxppo, name)
        members = value.__all__ if inspect.ismodule(value) else []
        for path, member in [(name, value), *((f"{name}.{n}", getattr(value, n)) for n in members)]:
            found |= _describe(path, member)
    return found


def recorded_names():
    lines = RECORD.read_text().splitlines() if RECORD.exists() else []
    return {name: arguments for name, *arguments in map(str.split, lines)}


def _describe(path, value):
    if not (inspect.isclass(value) and value.__module__.startswith("jaxppo")):
        return {path: _arguments(value)}
    is_result = value.__name__ in RESULTS
    make = value.__new__ if issubclass(value, tuple) else value.__init__
    found = {
        path: []
        if is_result or getattr(value, "_is_protocol", False)
        else _arguments(make, value)[1:]
    }
    for base in value.__mro__:
        if base.__module__.startswith("jaxppo"):
            fields = inspect.get_annotations(base)
            for name in [*vars(base), *fields]:
                hidden = name.startswith("_") or f"{base.__name__}.{name}" in INTERNAL
                if not hidden and name not in map(name_of, found[path]):
                    found.setdefault(f"{path}.{name}", _arguments(getattr(value, name, None)))
    return found


def _arguments(function, owner=None):
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return []
    fields = getattr(owner, "__dataclass_fields__", {})
    keywords, positional = [], []
    for name, parameter in inspect.signature(function).parameters.items():
        default, is_keyword = parameter.default, parameter.kind is parameter.KEYWORD_ONLY
        if name in fields and callable(fields[name].default_factory):
            default = fields[name].default_factory()
        if not (is_keyword and name[0] == "_"):
            text = name if default is parameter.empty else f"{name}={_spelled(default)}"
            (keywords if is_keyword else positional).append(text)
    return positional + ["*", *sorted(keywords, key=name_of)] * bool(keywords)


def _spelled(value):
    """Without spaces, addresses, or the fields that a default's own class may gain."""
    if inspect.isroutine(value) or inspect.isclass(value):
        return value.__name__
    if dataclasses.is_dataclass(value):
        own = [x for x in dataclasses.fields(value) if getattr(value, x.name) != x.default]
        parts = (f"{x.name}={_spelled(getattr(value, x.name))}" for x in own)
        return f"{type(value).__name__}({','.join(parts)})"
    value = dict(value) if isinstance(value, Mapping) else value
    return json.dumps(value, separators=(",", ":"), default=repr).replace(" ", r"\u0020")


def name_of(argument):
    return argument.partition("=")[0]


def broken_promises(before, now):
    """Lists the names that a program written for `before` could no longer use in the same way."""

    def positional(arguments):
        return [name_of(x) for x in itertools.takewhile(lambda x: x != "*", arguments)]

    def is_kept(old, new):
        # An argument may gain a default, and a new one needs one.
        return (
            all(x in new or x in map(name_of, new) for x in old if x != "*")
            and all("=" in x or x in map(name_of, old) for x in new if x != "*")
            and positional(new)[: len(positional(old))] == positional(old)
        )

    return [name for name, old in before.items() if name not in now or not is_kept(old, now[name])]


if __name__ == "__main__":
    names = public_names()
    if broken := broken_promises(recorded_names(), names):
        sys.exit(f"These have changed or gone: {', '.join(broken)}.")
    RECORD.write_text("".join(f"{' '.join([name, *names[name]])}\n" for name in sorted(names)))
