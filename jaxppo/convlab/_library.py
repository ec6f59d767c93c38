"""Imports ConvLab-2, and makes its components run on today's Python and at a useful speed."""

import contextlib
import copy
import functools
import importlib
import io
import logging
import os
import random
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

_AGENDA = "policy.rule.multiwoz.policy_agenda_multiwoz"
_INDEXED = ("attraction", "hotel", "restaurant", "train")
_UNSET = ("", "not mentioned", "dontcare")
# These leave most records in, and have many values, so they are applied to what the others leave.
_TIMES = ("arriveBy", "leaveAt")
_MOST_CACHED = 200_000


def module(name: str) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of its syntax, and of a slow fuzzywuzzy.
            return importlib.import_module(f"convlab2.{name}")
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This needs ConvLab-2 and what it imports, and {error.name} is not installed. Put a "
            "clone of github.com/thu-coai/ConvLab-2 on PYTHONPATH, as docs/convlab.md says."
        ) from None


def data_folder() -> Path:
    return Path(module("policy").__file__).parents[2] / "data" / "multiwoz"


class _Random:
    """The `random` module, with a `sample` that takes a dict's keys, as it did before 3.11."""

    def __getattr__(self, name: str) -> Any:
        return getattr(random, name)

    def sample(self, population: Iterable[Any], k: int) -> list[Any]:
        return random.sample(list(population), k)


def _open_but_no_log(path: Any, *options: Any) -> Any:
    return Path(os.devnull if str(path).endswith(".log") else path).open(*options)


def _patch_modules() -> None:
    """Changes ConvLab's modules in this process, but none of their results."""
    agenda, cached = module(_AGENDA), functools.lru_cache(_MOST_CACHED)
    tracker, spelling = module("dst.rule.multiwoz.dst"), module("dst.rule.multiwoz.dst_util")
    agenda.random = _Random()
    # They would litter the working folder, and warn of each odd act that a learner tries.
    tracker.open = spelling.open = _open_but_no_log
    agenda.logging = logging.Logger("convlab2", logging.ERROR)
    # These match the same few words against the same lists, again and again.
    user = agenda.UserPolicyAgendaMultiWoz
    user._normalize_value = staticmethod(cached(user._normalize_value))
    spelling.minDistance = cached(spelling.minDistance)


class CachedDatabase:
    """Gives what ConvLab's `Database.query` gives, by having it apply one constraint at a time.

    Its queries take nearly all of a dialogue's time. Callers must not edit the records.
    """

    def __init__(self, database: Any) -> None:
        self._database, self.dbs = database, database.dbs
        self._found = functools.lru_cache(_MOST_CACHED)(self._search)

    def query(
        self, domain: str, constraints: Any, *, soft_contraints: Collection[Any] = ()
    ) -> list[dict[str, Any]]:
        if domain not in _INDEXED:  # A taxi is drawn at random.
            return self._database.query(domain, constraints, soft_contraints=soft_contraints)
        hard = sorted((key in _TIMES, key, x) for key, x in constraints if x not in _UNSET)
        tests = [(False, *x[1:]) for x in hard] + [(True, *x) for x in soft_contraints]
        return list(self._found(domain, tuple(tests)))

    def _search(self, domain: str, tests: tuple[tuple[bool, str, str], ...]) -> list[Any]:
        if not tests:
            return self._database.query(domain, [])
        records, (is_soft, *test) = self._found(domain, tests[:-1]), tests[-1]
        narrowed = copy.copy(self._database)
        narrowed.dbs = {domain: [_Record(self.dbs[domain][int(x["Ref"])]) for x in records]}
        hard, soft = ([], [test]) if is_soft else ([test], [])
        # `Ref` is a record's place in the list that was searched.
        return [records[int(x["Ref"])] for x in narrowed.query(domain, hard, soft_contraints=soft)]


class _Record(dict[str, Any]):
    """A record that is free to copy: a query copies each match, and only its index is needed."""

    def __deepcopy__(self, _: Any) -> dict[str, Any]:
        return {}


@functools.cache
def database() -> CachedDatabase:
    return CachedDatabase(module("util.multiwoz.dbquery").Database())


@functools.cache
def _originals() -> dict[str, Any]:
    """Makes ConvLab's components, once in a process, because each reads the database."""
    _patch_modules()
    vocabularies = (str(data_folder() / f"{x}_da_voc.txt") for x in ("sys", "usr"))
    rule = module("policy.rule.multiwoz").RulePolicy
    with contextlib.redirect_stdout(io.StringIO()):
        parts = {
            "vector": module("policy.vector.vector_multiwoz").MultiWozVector(*vocabularies),
            "tracker": module("dst.rule.multiwoz").RuleDST(),
            "user": rule(character="usr").policy,
            "rule": rule(character="sys").policy,
            "evaluator": module("evaluator.multiwoz_eval").MultiWozEvaluator(),
        }
    parts["vector"].db = parts["rule"].db = parts["user"].goal_generator.db = database()
    parts["evaluator"].database = database()
    return parts


def new(component: str) -> Any:
    """Returns a component that shares its data with the others, and starts its own sessions."""
    return copy.copy(_originals()[component])
