"""gymnax's envs, MinAtar among them."""

import dataclasses
import functools
from typing import Any

import gymnasium
import jax.numpy as jnp

from jaxppo._utils.messages import require, shown, suggest
from jaxppo.envs._protocol import Step, scalars_in
from jaxppo.types import Array, Tree

_BOOKKEEPING = ("discount", "final_observation", "terminated", "truncated")


@dataclasses.dataclass(frozen=True)
class Gymnax:
    """A gymnax env, wrapped or not, as a JAX env. `params=None` takes the env's defaults."""

    env: Any
    params: Any = None

    def __post_init__(self) -> None:
        if not is_gymnax(self.env):
            raise ValueError(
                f"env is {shown(self.env)}, but must be a gymnax env, as from gymnax.make."
            )
        if self.params is None:
            object.__setattr__(self, "params", self.env.default_params)

    @functools.cached_property
    def observation_space(self) -> gymnasium.Space:
        return _convert(self.env.observation_space(self.params))

    @functools.cached_property
    def action_space(self) -> gymnasium.Space:
        return _convert(self.env.action_space(self.params))

    def reset(self, key: Array) -> tuple[Tree, Tree]:
        observation, state = self.env.reset(key, self.params)
        return state, observation

    def step(self, state: Tree, action: Array, key: Array) -> Step:
        # Not step_env, which a wrapper would hand on to the env inside it, unwrapped.
        results = self.env.step(key, state, action, self.params)
        if len(results) != 6:
            raise ValueError(
                f"{type(self.env).__name__}.step gave {len(results)} values, not the 6 of gymnax "
                "1.0 and later, which tell a time limit from an ending. Upgrade gymnax or the env."
            )
        _, state, reward, terminated, truncated, info = results
        scalars = scalars_in({name: x for name, x in info.items() if name not in _BOOKKEEPING})
        ends = jnp.squeeze(terminated), jnp.squeeze(truncated)
        return Step(state, info["final_observation"], jnp.squeeze(reward), *ends, scalars)


def is_gymnax(env: Any) -> bool:
    return not isinstance(env, type) and all(
        hasattr(env, name) for name in ("default_params", "reset", "step")
    )


def by_name(name: str, _: int, /, **kwargs: Any) -> Gymnax:
    """Makes a registered env. `kwargs` holds its parameters, or else arguments of its class."""
    gymnax = require("gymnax", "gymnax")
    if name not in gymnax.registered_envs:
        raise ValueError(f"gymnax has no env {name!r}. {suggest(name, gymnax.registered_envs)}")
    known = {field.name for field in dataclasses.fields(gymnax.make(name)[1])} if kwargs else set()
    env, params = gymnax.make(name, **{k: x for k, x in kwargs.items() if k not in known})
    return Gymnax(env, dataclasses.replace(params, **{k: kwargs[k] for k in known & set(kwargs)}))


def _convert(space: Any) -> gymnasium.Space:
    return require("gymnax.environments.spaces", "gymnax").gymnax_space_to_gym_space(space)
