"""Runs a JAX env's Python once in a run, however many programs hold the env."""

import sys
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from jaxppo._devices import layout
from jaxppo._utils.cache_scope import once_per_call
from jaxppo.envs._protocol import Env, as_pair, as_step, restarts, warp_data_in
from jaxppo.types import Tree


class TracedOnce:
    """A function under `jit`, which is not traced again when its arrays move onto a mesh."""

    def __init__(self, function: Callable[..., Tree], *, inline: bool) -> None:
        self._function = function
        self._trace = jax.make_jaxpr(function, return_shape=True)  # JAX caches its results.
        self._jit = jax.jit(self._replay, inline=inline)

    def __call__(self, *arguments: Tree) -> Tree:
        with layout.tracing(None):  # JAX traces anew for each layout, and no env reads that.
            return self._jit(*arguments)

    def eval_shape(self, *arguments: Tree) -> Tree:
        with layout.tracing(None):
            return self._trace(*jax.tree.map(_without_mesh, arguments))[1]

    def reads_first(self, *arguments: Tree) -> bool:
        """Says whether the function uses any array of its first argument."""
        with layout.tracing(None):
            jaxpr = self._trace(*jax.tree.map(_without_mesh, arguments))[0].jaxpr
        used = {id(x) for step in jaxpr.eqns for x in step.invars} | set(map(id, jaxpr.outvars))
        return any(id(x) in used for x in jaxpr.invars[: len(jax.tree.leaves(arguments[0]))])

    def _replay(self, *arguments: Tree) -> Tree:
        # Under `shard_map` or explicit sharding, the trace depends on the mesh.
        config: Any = jax.config
        if config.jax_disable_jit or not jax.sharding.get_abstract_mesh().empty:
            return self._function(*arguments)
        jaxpr, shapes = self._trace(*jax.tree.map(_without_mesh, arguments))
        results = jaxpr_as_fun(jaxpr)(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _without_mesh(x: Any) -> jax.ShapeDtypeStruct:
    aval = jax.typeof(x)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


class _TracedEnv:
    def __init__(self, env: Any) -> None:
        def checked(method: str) -> TracedOnce:
            def call(*arguments: Tree) -> Tree:
                result = getattr(env, method)(*arguments)
                return as_step(env, result) if method == "step" else as_pair(env, method, result)

            return TracedOnce(call, inline=True)

        self._env, self.reset, self.step = env, checked("reset"), checked("step")
        self.restart = checked("restart") if restarts(env) else None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)


def traced(env: Env) -> Any:
    """Returns the env with its functions traced once in this call of `train` or the like.

    The next call traces them again, because they may read anything.
    """
    return once_per_call(_TracedEnv, env) or env


def runs_under_warp(env: Env) -> bool:
    """Says whether an env's state holds Warp's data, which takes only one `vmap`."""
    if "mujoco.mjx" not in sys.modules:
        return False
    return bool(warp_data_in(jax.eval_shape(lambda: traced(env).reset(jax.random.key(0)))))
