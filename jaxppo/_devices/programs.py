"""Compiled programs that outlive a run, so that the next run of the same shapes compiles nothing.

`jax.jit` knows a function by its identity, and every run makes new closures. Here each run
traces its functions again, since they may read anything, and a program's key is its lowered text.
"""

import collections
import contextlib
import gc
import hashlib
import itertools
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.interpreters import partial_eval

from jaxppo._devices import compilation_cache
from jaxppo.types import Tree

_MOST_CACHED = 64
_Cached = TypeVar("_Cached")
_cache: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
_traces = itertools.count()


class _Program(NamedTuple):
    compiled: jax.stages.Compiled
    out_tree: Any
    """Its caller's. A program that was compiled for another may name the same arrays otherwise."""

    def __call__(self, *arguments: Tree) -> Tree:
        inputs, _ = jax.tree.unflatten(self.compiled.in_tree, jax.tree.leaves(arguments))
        return self.out_tree.unflatten(jax.tree.leaves(self.compiled(*inputs)))


class Shared:
    """Like `jax.jit(function, **options)`, but it cannot be called under `jit` or `vmap`."""

    def __init__(self, function: Callable[..., Tree], **options: Any) -> None:
        self._jit, self._options = jax.jit(function, **options), _hashable(options)
        self._own: dict[Hashable, _Program] = {}
        self._ahead: dict[Hashable, Future[_Program]] = {}
        self.lower = self._jit.lower

    def __call__(self, *arguments: Tree) -> Tree:
        return self.program_for(*arguments)(*arguments)

    def program_for(self, *arguments: Tree) -> _Program:
        """Compiles, unless it has. Shapes with shardings can stand for the arrays."""
        kinds = _kinds(arguments)
        if kinds not in self._own:
            ahead = self._ahead.pop(kinds, None)
            self._own[kinds] = ahead.result() if ahead else self._traced(arguments, kinds)()
        return self._own[kinds]

    def compile_ahead(self, *arguments: Tree) -> None:
        """Traces now, and compiles in another thread, for a later call with such arguments."""
        kinds = _kinds(arguments)
        # Processes share the tuning of kernels, and so must compile in one order.
        if kinds not in self._own and kinds not in self._ahead and jax.process_count() == 1:
            thread = ThreadPoolExecutor(1)
            self._ahead[kinds] = thread.submit(self._traced(arguments, kinds))
            thread.shutdown(wait=False)

    def _traced(self, arguments: Tree, kinds: tuple[Any, Any]) -> Callable[[], _Program]:
        """Returns what is left to do: to find the program, or to compile it."""
        with _without_garbage_collection():
            traced = self._jit.trace(*arguments)
            lowered = traced.lower()
        digest = digest_of(traced, lowered)
        key = digest and (digest, self._options, kinds[1], trace_context())
        compile_or_load = compilation_cache.enabled()(lowered.compile)  # In any thread.
        return lambda: _Program(cached(key, compile_or_load), lowered.out_tree)


def digest_of(traced: jax.stages.Traced, lowered: jax.stages.Lowered) -> Hashable | None:
    """None if the text lacks a part of the program: a callback, a constant or a mutable array."""
    text, jaxpr = lowered.as_text(), traced.jaxpr.jaxpr
    has_refs = any(isinstance(x, jax.Ref) for x in traced.jaxpr.consts)
    if has_refs or jaxpr.effects or "_callback" in text or "jax.const" in text:
        return None
    # The text leaves out the arguments that are not read, and does not say which they are.
    _, read = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return hashlib.sha256(text.encode()).digest(), tuple(read)


def cached(key: Hashable | None, make: Callable[[], _Cached]) -> _Cached:
    """Returns what was lately made for an equal key. With no key it keeps nothing."""
    if not key:
        return make()
    _cache[key] = value = _cache.pop(key, None) or make()
    if len(_cache) > _MOST_CACHED:
        _cache.popitem(last=False)
    return value


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Tracing makes many objects and little garbage, and a fifth of its time went to looking."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@jax.jit
def _count_traces() -> np.ndarray:
    return np.zeros((0, next(_traces)))


def trace_context() -> int:
    """Changes whenever JAX would trace anew: with its settings, and after `jax.clear_caches`."""
    return _count_traces.eval_shape().shape[1]


def _kinds(arguments: Tree) -> tuple[Any, Any]:
    leaves, structure = jax.tree.flatten(arguments)
    return structure, tuple(map(_type_and_place, leaves))


def _type_and_place(x: Any) -> Hashable:
    place = getattr(x, "sharding", None) if getattr(x, "committed", True) else None
    aval = jax.typeof(x)
    return aval.shape, aval.dtype, aval.weak_type, place


def _hashable(tree: Tree) -> Hashable:
    leaves, structure = jax.tree.flatten(tree)
    return tuple(leaves), structure
