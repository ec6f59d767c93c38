"""MuJoCo Playground's envs, and any other in Brax's style."""

import contextlib
import copy
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxppo._config.fields import POSITIVE, Checked, setting
from jaxppo._devices import programs
from jaxppo._python_envs import like
from jaxppo._utils.cache_scope import once_per_call
from jaxppo._utils.messages import require, shown, suggest
from jaxppo.envs._protocol import THIS_STEP, Step, scalars_in, warp_data_in
from jaxppo.envs._traced import TracedOnce
from jaxppo.types import Array, Tree

_DEFAULT_EPISODE_LENGTH = 1000  # As in Brax.
# The rollout does these wrappers' work. Their auto-reset would replay one start for ever, and
# lose each episode's last observation. They are known by name, because many projects hold copies.
_REPLACED = ("AutoResetWrapper", "BraxAutoResetWrapper", "EpisodeWrapper", "VmapWrapper")
# What Playground's auto-reset carries from one episode's `info` to the next.
_PRESERVED, _DONE_COUNT = "AutoResetWrapper_preserve_info", "AutoResetWrapper_done_count"
_MOST_NAMED = 4
_named: dict[Any, "Brax"] = {}
"""The envs that were last asked for by name, with their traces, the latest last."""


class BraxState(NamedTuple):
    inner: Any
    time: Array
    totals: dict[str, Array]
    """The env's metrics, summed over the episode so far."""


@dataclasses.dataclass(frozen=True)
class Brax(Checked):
    """An env with `action_size`, `reset(key)` and `step(state, action)`, as a JAX env.

    Its state must have `obs`, `reward` and `done`. Actions lie between -1 and 1.
    """

    env: Any = setting(dataclasses.MISSING, "One env, without batching or auto-reset.")
    episode_length: int | None = setting(
        None, "The time limit, in calls of the env's step. None: its own, else 1000.", POSITIVE
    )
    action_repeat: int | None = setting(
        None, "Calls of the env's step for each action. None: its own, else 1.", POSITIVE
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not is_brax(self.env):
            raise ValueError(
                f"env is {shown(self.env)}, but must have action_size, reset and step."
            )
        config = getattr(self.env, "_config", None)  # Playground offers no public way to it.
        for name, default in (("episode_length", _DEFAULT_EPISODE_LENGTH), ("action_repeat", 1)):
            own = getattr(self.env, name, getattr(config, name, default))
            object.__setattr__(self, name, getattr(self, name) or own)
        while type(self.env).__name__ in _REPLACED:
            object.__setattr__(self, "env", self.env.env)
        for name in _wrapper_names(self.env):
            if name.endswith(_REPLACED):
                raise ValueError(
                    f"env holds a {name}, but jaxppo batches and resets envs itself. "
                    "Pass the env without it."
                )

    @functools.cached_property
    def observation_space(self) -> spaces.Space:
        return like(self._physics.shapes.obs)

    @functools.cached_property
    def action_space(self) -> spaces.Space:
        return spaces.Box(-1, 1, (self.env.action_size,), np.float32)

    def reset(self, key: Array) -> tuple[BraxState, Tree]:
        # These envs are written for keys of the older kind, a pair of numbers.
        inner = self._physics.reset(jax.random.bits(key, (2,), jnp.uint32))
        inner = jax.tree.map(_as_type, inner, self._physics.shapes)
        totals = {name: jnp.zeros((), jnp.float32) for name in _scalar_metrics(inner)}
        return BraxState(inner, jnp.zeros((), jnp.int32), totals), inner.obs

    @functools.cached_property
    def restart(self) -> Callable[[BraxState, Array], tuple[BraxState, Tree]] | None:
        """The env's `restart`: None unless it keeps a curriculum in `info` or runs under Warp."""
        warp_data = warp_data_in(self._physics.shapes)
        if warp_data and not hasattr(warp_data[0], "where"):
            raise ValueError(
                "This mujoco-mjx lacks Data.where, which resets an env under Warp. Upgrade it, or "
                'load the env with config_overrides={"impl": "jax"}.'
            )
        info = getattr(self._physics.shapes, "info", None) or {}
        # A reset pool, or a reset of a few rows, needs every array to have rows. Warp's do not.
        return self._restart if warp_data or _PRESERVED in info or _DONE_COUNT in info else None

    def _restart(self, state: BraxState, key: Array) -> tuple[BraxState, Tree]:
        new, observation = self.reset(key)
        old = getattr(state.inner, "info", None) or {}
        kept = {_PRESERVED: old[_PRESERVED]} if _PRESERVED in old else {}
        kept |= {_DONE_COUNT: old[_DONE_COUNT] + 1} if _DONE_COUNT in old else {}
        if kept:
            new = new._replace(inner=new.inner.replace(info=new.inner.info | kept))
        return new, observation

    def step(self, state: BraxState, action: Array, key: Array) -> Step:
        def substep(state: BraxState, _: None) -> tuple[BraxState, Tree]:
            physics = self._physics
            inner = jax.tree.map(_as_type, physics.step(state.inner, action), physics.shapes)
            metrics = _scalar_metrics(inner)
            totals = jax.tree.map(jnp.add, state.totals, metrics)
            gains = inner.reward, metrics
            return BraxState(inner, state.time + 1, totals), (gains, inner.done != 0)

        state, (gains, done) = jax.lax.scan(substep, state, length=self.action_repeat)
        before_end = jnp.cumsum(done) - done == 0
        reward, metrics = jax.tree.map(lambda x: jnp.sum(x, where=before_end), gains)
        # Logs want the episode's totals, and a loss term the step's own numbers.
        own = scalars_in(getattr(state.inner, "info", None) or {}) | metrics
        info = state.totals | {f"{THIS_STEP}{name}": x for name, x in own.items()}
        out_of_time = state.time >= cast(int, self.episode_length)
        return Step(state, state.inner.obs, reward, done.any(), out_of_time, info)

    @property
    def _physics(self) -> "_Physics":
        """A user's env may read anything, so each run traces it anew. A name declares all."""
        own = self._own_physics
        if own.env is not self.env:  # It is a copy, with other attributes.
            own = vars(self)["_own_physics"] = _Physics(self.env)
        return own if own.is_named else once_per_call(_Physics, self.env) or own

    @functools.cached_property
    def _own_physics(self) -> "_Physics":
        return _Physics(self.env)


class _Physics:
    """An env's functions under `jit`, where a step that edits its state's dicts edits copies."""

    is_named = False

    def __init__(self, env: Any) -> None:
        self.env = env
        # Not inlined, so JAX keeps their batched forms, and lowers each once in a program.
        self.reset = TracedOnce(_precise(env.reset), inline=False)
        self.step = TracedOnce(_precise(env.step), inline=False)

    @functools.cached_property
    def shapes(self) -> Any:
        """The state's types after a step: a reset may write 0 where a float belongs."""
        start = self.reset.eval_shape(jax.ShapeDtypeStruct((2,), jnp.uint32))
        # A rollout's floats are never weakly typed, and this trace is to serve it too.
        start = jax.tree.map(_as_strong_float, start)
        action = jax.ShapeDtypeStruct((self.env.action_size,), jnp.float32)
        return self.step.eval_shape(start, action)


def is_brax(env: Any) -> bool:
    return not isinstance(env, type) and all(
        hasattr(env, name) for name in ("action_size", "reset", "step")
    )


def by_name(name: str, _: int, /, **overrides: Any) -> Brax:
    with contextlib.suppress(metadata.PackageNotFoundError):
        if not (version := metadata.version("playground")).startswith("0."):
            raise ImportError(
                f"Playground {version} is written for PyTorch, and jaxppo needs its JAX envs. "
                "Install 'playground<1'."
            )
    registry = require("mujoco_playground", "playground").registry
    if name not in registry.ALL_ENVS:
        raise ValueError(f"Playground has no env {name!r}. {suggest(name, registry.ALL_ENVS)}")
    try:
        declared = json.dumps(overrides, sort_keys=True)
    except TypeError:  # Objects and arrays may change unseen.
        return _load(registry, name, overrides)
    key = name, declared, programs.trace_context()
    _named[key] = env = _named.pop(key, None) or _load(registry, name, copy.deepcopy(overrides))
    env._own_physics.is_named = True
    if len(_named) > _MOST_NAMED:
        del _named[next(iter(_named))]
    return env


def _load(registry: Any, name: str, overrides: dict[str, Any]) -> Brax:
    # Playground's default, Warp, is built for NVIDIA GPUs. MJX's own physics runs anywhere.
    return Brax(registry.load(name, config_overrides={"impl": "jax"} | overrides))


def _precise(physics: Callable[..., Any]) -> Callable[..., Any]:
    """Runs physics at full precision: GPUs from Ampere on round a product's inputs to 10 bits."""

    def precise(*arguments: Any) -> Any:
        with jax.default_matmul_precision(jax.default_matmul_precision.value or "highest"):
            return physics(*arguments)

    return precise


def _wrapper_names(env: Any) -> Iterator[str]:
    while hasattr(env, "env"):
        yield type(env).__name__
        env = env.env


def _as_type(x: Array, old: Any) -> Array:
    return x if x.dtype == old.dtype else x.astype(old.dtype)


def _as_strong_float(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x


def _scalar_metrics(inner: Any) -> dict[str, Array]:
    return {name: x for name, x in getattr(inner, "metrics", {}).items() if x.shape == ()}
