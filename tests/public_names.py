"""Lists what users may rely on. `python tests/public_names.py` adds new names to the record."""

import inspect
from pathlib import Path

import jaxppo

RECORD = Path(__file__).with_suffix(".txt")
# These come from `train`, `load` and the like, and users do not construct them.
RESULTS = {"Agent", "Comparison", "Dialogue", "LanguageAgent", "Measures", "Member", "Progress"}
RESULTS |= {"Report", "Result", "Scores", "SummaryRow", "SweepResult", "RewardAgent"}
RESULTS |= {"Iteration", "PythonCollector", "Task", "Team", "TrainState"}
# Their docstrings say that they are for jaxppo's own use.
INTERNAL = {"Task.support", "Iteration.learner", "Iteration.learner_state", "Iteration.frozen"}


def public_names():
    """Returns each name, with its arguments or fields: the positional ones in order, then `*`."""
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
        path: [] if is_result or getattr(value, "_is_protocol", False) else _arguments(make)[1:]
    }
    for base in value.__mro__:
        if base.__module__.startswith("jaxppo"):
            fields = inspect.get_annotations(base)
            for name in [*vars(base), *fields]:
                hidden = name.startswith("_") or f"{base.__name__}.{name}" in INTERNAL
                if not hidden and name not in found[path]:
                    found.setdefault(f"{path}.{name}", _arguments(getattr(value, name, None)))
    return found


def _arguments(function):
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return []
    parameters = inspect.signature(function).parameters.values()
    parameters = [p for p in parameters if not (p.kind is p.KEYWORD_ONLY and p.name[0] == "_")]
    keywords = sorted(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
    positional = [p.name for p in parameters if p.name not in keywords]
    return positional + ["*", *keywords] * bool(keywords)


if __name__ == "__main__":
    names = recorded_names() | public_names()
    RECORD.write_text("".join(f"{' '.join([name, *names[name]])}\n" for name in sorted(names)))
