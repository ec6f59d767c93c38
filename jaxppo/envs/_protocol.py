"""The protocol of JAX envs, and functions that batch, check and modify any such env."""

import copy
import reprlib
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from jaxppo._python_envs import Range, api_checks, spaces
from jaxppo._utils.messages import TrainingWarning, suggest
from jaxppo.types import Array, Tree

THIS_STEP = "this_step/"
"""In `Step.info`, this before a name gives what a trajectory holds for it, and is not logged."""


class Step(NamedTuple):
    """The result of one action in one env."""

    state: Tree
    observation: Tree
    """The true next observation, also at an episode's end: the rollout does the resetting."""
    reward: Array | float
    terminated: Array | bool
    """The task is over, and nothing more can be earned."""
    truncated: Array | bool
    """The episode was cut short, as by a time limit."""
    info: Mapping[str, Array] | None = None
    """Scalars for `batch.info`. Those of an episode's last step are logged as `episode/<name>`."""


@runtime_checkable
class Env(Protocol):
    """One env as two pure functions. The rollout batches them with `vmap`.

    To keep something from one episode to the next, add `restart(state, key)`. It gets an episode's
    last state, and returns what `reset` does.
    """

    @property
    def observation_space(self) -> gymnasium.Space: ...

    @property
    def action_space(self) -> gymnasium.Space: ...

    def reset(self, key: Array) -> tuple[Tree, Tree]:
        """Returns a new episode's state, which is any pytree, and its first observation."""

    def step(self, state: Tree, action: Array, key: Array) -> Step:
        """Takes an action from `action_space`."""


def reset_batch(env: Env, keys: Array) -> tuple[Tree, Tree]:
    """Resets one env for each key."""

    def reset(key: Array) -> tuple[Tree, Tree]:
        return as_pair(env, "reset", env.reset(key))

    # Python numbers become arrays of a fixed type, which a loop's carry needs.
    return jax.tree.map(lambda x: jnp.asarray(x, x.dtype), jax.vmap(reset)(keys))


def restarts(env: Any) -> bool:
    """Says whether an open env starts its later episodes with a `restart` of its own."""
    return callable(getattr(env, "restart", None))


def restart_batch(env: Any, envs: Tree, ended: Array, keys: Array) -> tuple[Tree, Tree]:
    """Returns the states and observations `envs`, with the env's `restart` of those that ended."""

    def restart(old: Tree, has_ended: Array, key: Array) -> Tree:
        result = as_pair(env, "restart", env.restart(old[0], key))

        def select(x: Any, new: Any) -> Any:
            return x.where(has_ended, new) if is_warp_data(x) else jnp.where(has_ended, new, x)

        return jax.tree.map(select, old, result, is_leaf=is_warp_data)

    return typed_like(jax.vmap(restart)(envs, ended, keys), envs, "restart")


def as_pair(env: Any, method: str, result: Any) -> tuple[Tree, Tree]:
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise ValueError(f"{type(env).__name__}.{method} must return (state, observation).")
    return result[0], result[1]


def is_warp_data(node: Any) -> bool:
    """Says whether it is MJX's data under Warp, whose contact arrays serve all envs at once."""
    mjx_data: Any = api_checks.imported("mujoco.mjx.Data")
    return isinstance(node, mjx_data) and node.impl.value == "warp"


def warp_data_in(state: Tree) -> list[Any]:
    return list(filter(is_warp_data, jax.tree.leaves(state, is_warp_data)))


def step_batch(env: Env, state: Tree, action: Array, keys: Array) -> Step:
    """Steps a batch of envs, and gives the results uniform types."""
    step = jax.vmap(lambda *inputs: as_step(env, env.step(*inputs)))(state, action, keys)
    return Step(
        typed_like(step.state, state),
        step.observation,
        jnp.asarray(step.reward, jnp.float32),
        jnp.asarray(step.terminated, bool),
        jnp.asarray(step.truncated, bool),
        dict(step.info or {}),
    )


def as_step(env: Env, result: Any) -> Step:
    source = f"{type(env).__name__}.step gave"
    if not (isinstance(result, tuple | list) and len(result) in (5, 6)):
        found = f"{len(result)} values" if isinstance(result, tuple | list) else repr(result)
        raise ValueError(
            f"{source} {found}, but must give state, observation, reward, terminated and "
            "truncated, and may add info. See jaxppo.envs.Step."
        )
    step = Step(*result)
    if not isinstance(step.info, Mapping | None):
        raise ValueError(f"{source} an info that is no dict, but a {type(step.info).__name__}.")
    step = step._replace(info=flattened(step.info or {}))
    scalars = {name: getattr(step, name) for name in ("reward", "terminated", "truncated")}
    scalars |= {f"info[{name!r}]": x for name, x in (step.info or {}).items()}
    for name, x in scalars.items():
        if not isinstance(x, Array | np.ndarray | np.number | np.bool_ | int | float):
            raise ValueError(f"{source} {name} as {reprlib.repr(x)}, but it must be one number.")
        if shape := jnp.shape(x):
            raise ValueError(f"{source} {name} the shape {shape}, not ().")
    return step


def flattened(info: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Joins the names of nested dicts with `/`."""
    flat: dict[str, Any] = {}
    for name, x in info.items():
        path = f"{prefix}{name}"
        flat |= flattened(x, f"{path}/") if isinstance(x, Mapping) else {path: x}
    return flat


def scalars_in(info: Mapping[Any, Any]) -> dict[str, Any]:
    """Keeps the single numbers of another library's info."""

    def is_scalar(x: Any) -> bool:
        if getattr(x, "shape", None) != ():
            return isinstance(x, int | float)
        return any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.floating, jnp.integer, bool))

    return {name: x for name, x in flattened(info).items() if is_scalar(x)}


def logged_info(info: Mapping[str, Array]) -> dict[str, Array]:
    return {name: x for name, x in info.items() if not name.startswith(THIS_STEP)}


def trajectory_info(info: Mapping[str, Array]) -> dict[str, Array]:
    own = {
        name.removeprefix(THIS_STEP): x for name, x in info.items() if name.startswith(THIS_STEP)
    }
    return {name: x.astype(jnp.float32) for name, x in (logged_info(info) | own).items()}


def observed_like(stepped: Tree, started: Tree, env: Env) -> Tree:
    """Casts a step's observation as `typed_like` does, and reports a cast that may lose values."""
    typed = typed_like(stepped, started)

    def narrows(new: Array, old: Array) -> bool:
        return old.dtype.kind in "biu" and not np.can_cast(new.dtype, old.dtype)

    def check(name: str, leaf: Any, new: Array, old: Array) -> None:
        if not narrows(new, old):
            return
        cast = f"The env's reset gave the {name} as {old.dtype}, so its step's {new.dtype} is cast"
        limits = np.iinfo(old.dtype) if old.dtype.kind != "b" else None
        least, most = (limits.min, limits.max) if limits else (0, 1)
        allowed = Range.of(leaf)
        if (allowed.low <= least - 1).any() or (allowed.high >= most + 1).any():
            raise ValueError(f"{cast} to that, which cannot hold {leaf}. Give one type from both.")
        risk = f"A value outside {leaf} would go unseen: give one type from both."
        warnings.warn(f"{cast} to that. {risk}", TrainingWarning, stacklevel=1)

    if any(jax.tree.leaves(jax.tree.map(narrows, stepped, started))):
        spaces.map_parts(check, env.observation_space, stepped, started)
    return typed


def typed_like(stepped: Tree, started: Tree, source: str = "step") -> Tree:
    """Gives a step's state or observation the types of the reset's, as a loop's carry needs."""

    def convert(path: Tree, new: Array, old: Array) -> Array:
        loses = jnp.issubdtype(new.dtype, jnp.floating) > jnp.issubdtype(old.dtype, jnp.floating)
        if loses or new.shape != old.shape:
            where = f" at {jax.tree_util.keystr(path)}" if path else ""
            raise ValueError(
                f"The env's reset gave {old.dtype}{list(old.shape[1:])}{where}, but its {source} "
                f"gave {new.dtype}{list(new.shape[1:])}. Give the same from both, as 0.0 for 0."
            )
        return new if new.dtype == old.dtype else new.astype(old.dtype)

    new, old = map(jax.tree.structure, (stepped, started))
    if new != old:  # type: ignore[operator]
        raise ValueError(
            f"The env's reset gave a state or an observation of the form {old}, but its {source} "
            f"gave {new}. Give the same from both."
        )
    return jax.tree.map_with_path(convert, stepped, started)


def attribute_of(owner: Any, path: str) -> Any:
    """Reads an env's attribute by a dotted path, as in `params.gravity`."""
    for name in path.split("."):
        if not hasattr(owner, name):
            known = [x for x in dir(owner) if not x.startswith("_")]
            raise AttributeError(f"{type(owner).__name__} has no {name!r}. {suggest(name, known)}")
        owner = getattr(owner, name)
    return owner


def with_attributes(owner: Any, changes: Mapping[str, Any]) -> Any:
    """Returns a copy with new values at dotted paths. They may be traced, so no check runs."""
    for path, value in changes.items():
        name, _, rest = path.partition(".")
        old = attribute_of(owner, name)
        new = with_attributes(old, {rest: value}) if rest else value
        if isinstance(owner, tuple):
            owner = owner._replace(**{name: new})  # type: ignore[attr-defined]
        else:
            owner = copy.copy(owner)
            object.__setattr__(owner, name, new)
    return owner
