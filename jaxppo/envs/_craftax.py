"""Craftax's envs, which keep to gymnax's interface from before it told ends apart."""

import dataclasses
import functools
from typing import Any

import gymnasium
import jax

from jaxppo._config.fields import check_names
from jaxppo._python_envs import api_checks, like
from jaxppo._utils.messages import require, suggest
from jaxppo.envs._protocol import Step, scalars_in
from jaxppo.types import Array, Tree

_NAMES = [f"Craftax{x}-{y}-v1" for x in ("", "-Classic") for y in ("Symbolic", "Pixels")]


@dataclasses.dataclass(frozen=True)
class Craftax:
    env: Any
    params: Any

    @functools.cached_property
    def observation_space(self) -> gymnasium.Space:
        shape = self.env.observation_space(self.params).shape
        if len(shape) == 1:  # These leave their declared bounds.
            return like(jax.ShapeDtypeStruct(shape, "float32"))
        return gymnasium.spaces.Box(0, 1, jax.eval_shape(self.reset, jax.random.key(0))[1].shape)

    @property
    def action_space(self) -> gymnasium.Space:
        return gymnasium.spaces.Discrete(self.env.num_actions)

    def reset(self, key: Array) -> tuple[Tree, Tree]:
        observation, state = self.env.reset_env(key, self.params)
        return state, observation

    def step(self, state: Tree, action: Array, key: Array) -> Step:
        observation, state, reward, done, info = self.env.step_env(key, state, action, self.params)
        over = self.env.is_terminal(state.replace(timestep=0), self.params)
        scalars = scalars_in({name: x for name, x in info.items() if name != "discount"})
        return Step(state, observation, reward, over, done & ~over, scalars)


def is_craftax(env: Any) -> bool:
    base = "craftax.environment_base.environment_bases.Environment"
    return isinstance(env, api_checks.imported(f"{base}AutoReset", f"{base}NoAutoReset"))


def by_name(name: str, _: int, /, **params: Any) -> Craftax:
    if name not in _NAMES:
        raise ValueError(f"Craftax has no env {name!r}. {suggest(name, _NAMES)}")
    env = require("craftax.craftax_env", "craftax").make_craftax_env_from_name(name, False)
    check_names(type(env.default_params), params)
    return Craftax(env, env.default_params.replace(**params))
