"""MuJoCo Playground's envs, and any other in Brax's style."""

import contextlib
import copy
import dataclasses
import functools
import json
from collections.abc import Callable
from importlib import metadata
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxppo._config.fields import POSITIVE, Checked, setting
from jaxppo._devices import programs
from jaxppo._python_envs import api_checks, like
from jaxppo._utils.cache_scope import once_per_call
from jaxppo._utils.messages import require, shown, suggest
from jaxppo.envs._protocol import THIS_STEP, Step, is_warp_data, restarts, scalars_in, warp_data_in
from jaxppo.envs._randomization import Randomizer, World
from jaxppo.envs._traced import TracedOnce
from jaxppo.types import Array, Tree

_DEFAULT_EPISODE_LENGTH = 1000  # As in Brax.
# The rollout does these wrappers' work. Their auto-reset would replay one start for ever, and
# lose each episode's last observation. They are known by name, because many projects hold copies.
_REPLACED = ("AutoResetWrapper", "BraxAutoResetWrapper", "EpisodeWrapper", "VmapWrapper")
_RANDOMIZING = "DomainRandomizationVmapWrapper"
# What Playground's auto-reset carries from one episode's `info` to the next.
_PRESERVED, _DONE_COUNT = "AutoResetWrapper_preserve_info", "AutoResetWrapper_done_count"
_RNG = jax.ShapeDtypeStruct((2,), jnp.uint32)
_MOST_NAMED = 4
_named: dict[Any, "Brax"] = {}
"""The envs that were last asked for by name, with their traces, the latest last."""


class BraxState(NamedTuple):
    inner: Any
    time: Array
    totals: dict[str, Array]
    """The env's metrics, summed over the episode so far."""
    world: World | None = None
    """The fields of the model that `randomization_fn` drew for this episode."""


@dataclasses.dataclass(frozen=True)
class Brax(Checked):
    """An env with `action_size`, `reset(key)` and `step(state, action)`, as a JAX env.

    Its state must have `obs`, `reward` and `done`. Actions lie between -1 and 1. If it has
    `restart(state, key)`, that starts each episode after the first.
    """

    env: Any = setting(dataclasses.MISSING, "One env, without batching or auto-reset.")
    episode_length: int | None = setting(
        None, "The time limit, in calls of the env's step. None: its own, else 1000.", POSITIVE
    )
    action_repeat: int | None = setting(
        None, "Calls of the env's step for each action. None: its own, else 1.", POSITIVE
    )
    randomization_fn: Callable[..., Any] | None = setting(
        None, "Playground's or Brax's `f(model, rng) -> model, in_axes`. Each episode draws anew."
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
        _check_wrappers(self.env)
        if self.randomization_fn:
            Randomizer.of(self.env, self.randomization_fn).check()

    def __copy__(self) -> "Brax":
        """A copy's `restart` must see the attributes that a callback sets on that copy."""
        new = object.__new__(type(self))
        vars(new).update(
            vars(self), **{"restart": new._restart} if vars(self).get("restart") else {}
        )
        return new

    @functools.cached_property
    def observation_space(self) -> spaces.Space:
        return like(self._physics.shapes.obs)

    @functools.cached_property
    def action_space(self) -> spaces.Space:
        return spaces.Box(-1, 1, (self.env.action_size,), np.float32)

    def reset(self, key: Array) -> tuple[BraxState, Tree]:
        return self._start(self._physics.reset, key)

    def _start(self, start: TracedOnce, key: Array, *last: Any) -> tuple[BraxState, Tree]:
        physics = self._physics
        world = physics.draw(_as_rng(jax.random.fold_in(key, 1))) if self.randomization_fn else None
        inner = jax.tree.map(_as_type, start(world, *last, _as_rng(key)), physics.shapes)
        totals = {name: jnp.zeros((), jnp.float32) for name in _scalar_metrics(inner)}
        return BraxState(inner, jnp.zeros((), jnp.int32), totals, world), inner.obs

    @functools.cached_property
    def restart(self) -> Callable[[BraxState, Array], tuple[BraxState, Tree]] | None:
        """The env's `restart`: None unless it has one, keeps a curriculum, or runs under Warp."""
        warp_data = warp_data_in(self._physics.shapes)
        if warp_data and not hasattr(warp_data[0], "where"):
            raise ValueError(
                "This mujoco-mjx lacks Data.where, which resets an env under Warp. Upgrade it, or "
                'load the env with config_overrides={"impl": "jax"}.'
            )
        info = getattr(self._physics.shapes, "info", None) or {}
        # A reset pool, or a reset of a few rows, needs every array to have rows. Warp's do not.
        keeps = restarts(self.env) or _PRESERVED in info or _DONE_COUNT in info
        return self._restart if warp_data or keeps else None

    def _restart(self, state: BraxState, key: Array) -> tuple[BraxState, Tree]:
        if restarts(self.env):
            return self._start(self._physics.restart, key, state.inner)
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
            inner = physics.step(world, state.inner, action)
            inner = jax.tree.map(_as_type, inner, physics.shapes)
            metrics = _scalar_metrics(inner)
            totals = jax.tree.map(jnp.add, state.totals, metrics)
            gains = inner.reward, metrics
            return BraxState(inner, state.time + 1, totals), (gains, inner.done != 0)

        world, state = state.world, state._replace(world=None)  # The loop need not carry it.
        state, (gains, done) = jax.lax.scan(substep, state, length=self.action_repeat)
        state = state._replace(world=world)
        before_end = jnp.cumsum(done) - done == 0
        reward, metrics = jax.tree.map(lambda x: jnp.sum(x, where=before_end), gains)
        # Logs want the episode's totals, and a loss term the step's own numbers.
        own = scalars_in(getattr(state.inner, "info", None) or {}) | metrics
        info = state.totals | {f"{THIS_STEP}{name}": x for name, x in own.items()}
        out_of_time = state.time >= cast(int, self.episode_length)
        return Step(state, state.inner.obs, reward, done.any(), out_of_time, info)

    def _to_draw(self, states: BraxState) -> Any:
        """Returns the first env of a batch as the env's `render` takes it, on the host."""

        def without_workspace(x: Any) -> Any:  # Warp's is large, and has no rows.
            return x.replace(_impl=None) if is_warp_data(x) else x

        # Brax draws the physics' state, and Playground the whole.
        drawn = getattr(states.inner, "pipeline_state", states.inner)
        drawn = jax.device_get(jax.tree.map(without_workspace, drawn, is_leaf=is_warp_data))
        return jax.tree.map(lambda x: x[0], drawn)

    @property
    def _physics(self) -> "_Physics":
        """A user's env may read anything, so each run traces it anew. A name declares all."""
        own = self._own_physics
        # A copy may have other attributes.
        if own.env is not self.env or own.randomization_fn is not self.randomization_fn:
            own = vars(self)["_own_physics"] = _Physics(self.env, self.randomization_fn)
        return own if own.is_named else once_per_call(_Physics.anew, own) or own

    @functools.cached_property
    def _own_physics(self) -> "_Physics":
        return _Physics(self.env, self.randomization_fn)


class _Physics:
    """An env's functions under `jit`, where a step that edits its state's dicts edits copies.

    Each takes a world first, which is None without randomisation.
    """

    is_named = False

    def __init__(self, env: Any, randomization_fn: Callable[..., Any] | None) -> None:
        self.env, self.randomization_fn = env, randomization_fn
        self._randomizer = Randomizer.of(env, randomization_fn) if randomization_fn else None
        # Not inlined, so JAX keeps their batched forms, and lowers each once in a program.
        self.reset, self.restart, self.step = (
            TracedOnce(functools.partial(self._call, name), inline=False)
            for name in ("reset", "restart", "step")
        )

    def anew(self) -> "_Physics":
        return _Physics(self.env, self.randomization_fn)

    def draw(self, rng: Array) -> World | None:
        return self._randomizer.draw(rng) if self._randomizer else None

    def _call(self, method: str, world: World, *arguments: Any) -> Any:
        # GPUs from Ampere on would round a product's inputs to 10 bits.
        precision = jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")
        in_world = self._randomizer.applied(world) if self._randomizer else contextlib.nullcontext()
        try:
            with precision, in_world:
                return getattr(self.env, method)(*arguments)
        except KeyError as error:
            if error.args == (_DONE_COUNT,):
                error.add_note("jaxppo counts episodes there if the env's own reset sets it to 0.")
            raise

    @functools.cached_property
    def shapes(self) -> Any:
        """The state's types after a step: a reset may write 0 where a float belongs."""
        world = jax.eval_shape(self.draw, _RNG)
        start = self.reset.eval_shape(world, _RNG)
        # A rollout's floats are never weakly typed, and this trace is to serve it too.
        start = jax.tree.map(_as_strong_float, start)
        action = jax.ShapeDtypeStruct((self.env.action_size,), jnp.float32)
        calls: list[Any] = [(self.step, start, action)]
        # MuJoCo's reset reads the model too, which says nothing of the physics that step runs.
        if not _holds_mujoco_data(start):
            calls.append((self.reset, _RNG))
        if world and not any(function.reads_first(world, *rest) for function, *rest in calls):
            raise ValueError(
                f"randomization_fn changes the model's {', '.join(world)}, but the env's step "
                "does not read that. It must take the model from the env at each call, and not "
                "from a copy or through a jax.jit of its own."
            )
        return self.step.eval_shape(world, start, action)


def is_brax(env: Any) -> bool:
    return not isinstance(env, type) and all(
        hasattr(env, name) for name in ("action_size", "reset", "step")
    )


def by_name(name: str, _: int, /, **overrides: Any) -> Brax:
    with contextlib.suppress(metadata.PackageNotFoundError):
        if not (version := metadata.version("playground")).startswith("0."):
            raise ImportError(
                f"Playground {version} is written for PyTorch, and a 'playground:' name needs the "
                "JAX envs of 0.2. Either run pip install 'playground>=0.2,<1', or make the task's "
                "rsl_rl VecEnv as Playground's own rsl_rl training script does, and pass that: "
                "jaxppo.Config(env=vec_env)."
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
    overrides = {"impl": "jax"} | overrides
    function = overrides.pop("randomization_fn", None)
    own = overrides.pop("domain_randomization", False)
    if not isinstance(own, bool) or (own and function):
        raise ValueError(
            "domain_randomization must be True or False, and False with randomization_fn."
        )
    if not (function is None or callable(function)):  # A stored run must not name code to run.
        raise ValueError(
            "randomization_fn must be a function. On the command line, name the env "
            "module:make, where make returns jaxppo.envs.Brax(env, randomization_fn=f)."
        )
    if own and not (function := registry.get_domain_randomizer(name)):
        raise ValueError(
            f"domain_randomization is True, but Playground has no randomiser for {name}. Pass "
            "your own, as env_kwargs={'randomization_fn': f}."
        )
    return Brax(registry.load(name, config_overrides=overrides), randomization_fn=function)


def _check_wrappers(env: Any) -> None:
    wrappers = []
    while hasattr(env, "env"):
        wrappers.append(type(env))
        env = env.env
    if any(base.__name__.endswith(_RANDOMIZING) for kind in wrappers for base in kind.__mro__):
        raise ValueError(
            f"env holds a {_RANDOMIZING}, but jaxppo batches envs itself. Pass the env inside it "
            "and the function, with no rng bound: jaxppo.envs.Brax(env, randomization_fn=f)."
        )
    for kind in wrappers:
        if kind.__name__.endswith(_REPLACED):
            raise ValueError(
                f"env holds a {kind.__name__}, but jaxppo batches and resets envs itself. "
                "Pass the env without it."
            )
    has_restart = restarts(env)
    for kind in reversed(wrappers):
        if has_restart and not restarts(kind):  # It would hand on the inner one, or hide it.
            raise ValueError(
                f"The env inside {kind.__name__} has a restart, so that wrapper needs one too, "
                "which does for later episodes what its reset does for the first."
            )
        has_restart = restarts(kind)


def _holds_mujoco_data(state: Tree) -> bool:
    data = api_checks.imported("mujoco.mjx.Data")
    return any(isinstance(x, data) for x in jax.tree.leaves(state, lambda x: isinstance(x, data)))


def _as_rng(key: Array) -> Array:
    """These envs are written for keys of the older kind, a pair of numbers."""
    return jax.random.bits(key, (2,), jnp.uint32)


def _as_type(x: Array, old: Any) -> Array:
    return x if x.dtype == old.dtype else x.astype(old.dtype)


def _as_strong_float(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x


def _scalar_metrics(inner: Any) -> dict[str, Array]:
    return {name: x for name, x in getattr(inner, "metrics", {}).items() if x.shape == ()}
