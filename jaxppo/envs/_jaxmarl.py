"""JaxMARL's envs, as JAX envs whose observations and actions have an axis of agents."""

import contextlib
import dataclasses
import functools
import io
from collections.abc import Mapping
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from jaxppo._python_envs import AgentGrouping, MultiAgentSpec, api_checks, like, spaces
from jaxppo._utils.messages import require, suggest
from jaxppo.envs._protocol import THIS_STEP, Step, flattened, scalars_in
from jaxppo.types import Array, Tree

_STATE = "world_state"
_BASE = "jaxmarl.environments.multi_agent_env.MultiAgentEnv"
_WRAPPERS = "jaxmarl.wrappers.baselines.JaxMARLWrapper", "jaxmarl.wrappers.gymnax.GymnaxToJaxMARL"


@dataclasses.dataclass(frozen=True)
class JaxMARL:
    """A JaxMARL env as a JAX env, whose spaces are those of one agent's row.

    `Step.reward` is the agents' mean, and `info` has each one's own.
    An agent that is done keeps its row until the episode ends, because JaxMARL goes on paying it.
    """

    env: Any
    grouping: AgentGrouping = dataclasses.field(default=AgentGrouping(), repr=False)

    @functools.cached_property
    def agent_spec(self) -> MultiAgentSpec:
        observations, state = jax.eval_shape(self.env.reset, jax.random.key(0))
        if not isinstance(observations, Mapping) or set(self.env.agents) - observations.keys():
            raise ValueError(
                f"JaxMARL's {type(self.env).__name__} does not give its observations as a dict by "
                "agent, and jaxppo needs that. Wrap it so that it does."
            )
        agents = {
            name: (_observation_space(observations[name]), _convert(self.env.action_space(name)))
            for name in self.env.agents
        }

        def state_space() -> gymnasium.Space:
            return like(jax.eval_shape(self._global_state, observations))

        return MultiAgentSpec.of(agents, self.grouping, state_space, self._has_masks(state, agents))

    def _has_masks(self, state: Tree, agents: Mapping[str, Any]) -> bool:
        try:
            masks = jax.eval_shape(self._masks, state)
        except NotImplementedError:
            return False
        for name, (_, space) in agents.items() if masks is not None else ():
            if (size := spaces.mask_size(space)) and name in masks and masks[name].size != size:
                if self._masks_forbid_nothing(state):
                    return False
                raise ValueError(
                    f"JaxMARL's {type(self.env).__name__} gives {name} an action mask of "
                    f"{masks[name].size} entries, but {space} needs {size}."
                )
        return masks is not None

    def _masks_forbid_nothing(self, state: Tree) -> bool:
        """Says whether the masks are constants that allow everything, as JaxNav's are."""
        masks: list[Any] = []

        def look(state: Tree) -> None:
            with jax.ensure_compile_time_eval():
                masks.extend(jax.tree.leaves(self._masks(state)))

        jax.eval_shape(look, state)
        return all(not isinstance(x, jax.core.Tracer) and np.asarray(x).all() for x in masks)

    @property
    def observation_space(self) -> gymnasium.Space:
        return self.agent_spec.observation_space

    @property
    def action_space(self) -> gymnasium.Space:
        return self.agent_spec.action_space

    def reset(self, key: Array) -> tuple[Tree, Tree]:
        observations, state = self.env.reset(key)
        return (state, jnp.zeros(len(self.env.agents))), self._rows(observations, state)

    def step(self, state: Tree, action: Tree, key: Array) -> Step:
        (state, returns), agents = state, list(enumerate(self.env.agents))
        actions = {
            name: self.agent_spec.action(agent, jax.tree.map(lambda x, i=agent: x[i], action))
            for agent, name in agents
        }
        # The plain `step` only adds a reset. Any other, such as a wrapper's, must not be skipped.
        base: Any = api_checks.imported(_BASE)[0]
        step = self.env.step_env if type(self.env).step is base.step else self.env.step
        observations, after, rewards, dones, info = step(key, state, actions)
        each = jnp.stack([jnp.squeeze(rewards[name]) for _, name in agents]).astype(jnp.float32)
        info = self._scalars(info) | {reward_of(agent): each[agent] for agent, _ in agents}
        info |= self.agent_spec.group_returns(returns + each, True)
        # Some give their state other types or shapes after a step than after a reset.
        after = jax.tree.map(
            lambda x, old: x.astype(old.dtype).reshape(old.shape), *_arrays(after, state)
        )
        rows, over = self._rows(observations, after), jnp.squeeze(dones["__all__"])
        return Step((after, returns + each), rows, each.mean(), over, False, info)

    def _rows(self, observations: Mapping[str, Tree], state: Tree) -> Tree:
        agent_spec = self.agent_spec
        whole = None if agent_spec.state_space is None else self._global_state(observations)
        masks = self._masks(state) if agent_spec.masked else {}
        rows = [
            agent_spec.row(agent, observations[name], whole, masks.get(name))
            for agent, name in enumerate(self.env.agents)
        ]
        return spaces.map_leaves(_stack, agent_spec.observation_space, *rows)

    def _masks(self, state: Tree) -> Mapping[str, Array]:
        """Returns each agent's action mask. Hanabi has a method of its own for them."""
        return getattr(self.env, "get_legal_moves", self.env.get_avail_actions)(_inner(state))

    def _global_state(self, observations: Mapping[str, Tree]) -> Array:
        if _STATE in observations:
            return observations[_STATE]
        parts = jax.tree.leaves([observations[name] for name in self.env.agents])
        return jnp.concatenate([jnp.ravel(x) for x in parts], dtype=jnp.float32)

    def _scalars(self, info: Any) -> dict[str, Array]:
        """Returns the scalars in `info`. A number for each agent becomes their mean."""
        given = flattened(info) if isinstance(info, Mapping) else {}
        by_agent = (len(self.env.agents),)
        return scalars_in(
            {k: x.mean() if getattr(x, "shape", None) == by_agent else x for k, x in given.items()}
        )


def agent_spec_of(env: Any) -> MultiAgentSpec | None:
    """Returns the agents of an open env of any kind, or None if it has a single agent."""
    agent_spec = getattr(env, "agent_spec", None)
    return agent_spec if isinstance(agent_spec, MultiAgentSpec) else None


def reward_of(agent: int) -> str:
    """Returns the name in `Step.info` of one agent's reward."""
    return f"{THIS_STEP}reward of agent {agent}"


def is_jaxmarl(env: Any) -> bool:
    return isinstance(env, api_checks.imported(_BASE, *_WRAPPERS))


def by_name(name: str, _: int, /, **kwargs: Any) -> JaxMARL:
    with contextlib.redirect_stdout(io.StringIO()):  # It reports on its optional parts.
        jaxmarl = require("jaxmarl", "jaxmarl")
    if name not in jaxmarl.registered_envs:
        raise ValueError(f"JaxMARL has no env {name!r}. {suggest(name, jaxmarl.registered_envs)}")
    return JaxMARL(jaxmarl.make(name, **kwargs))


def _arrays(*trees: Tree) -> Tree:
    return jax.tree.map(jnp.asarray, trees)


def _inner(state: Tree) -> Tree:
    """Unwraps a state, which wrappers fail to do when they hand `get_avail_actions` on."""
    return _inner(state.env_state) if hasattr(state, "env_state") else state


def _stack(leaf: Any, *rows: Array) -> Array:
    dtype = spaces.storage_dtype(leaf)
    return jnp.stack([jnp.asarray(x, dtype).reshape(leaf.shape) for x in rows])


def _observation_space(example: Tree) -> gymnasium.Space:
    """Derives a space from an observation: declared ones often have wrong shapes and bounds."""
    return like(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, np.float32), example))


def _convert(space: Any) -> gymnasium.Space:
    kinds = gymnasium.spaces
    if isinstance(space, gymnasium.Space):
        return space
    if hasattr(space, "n"):
        return kinds.Discrete(int(space.n))
    if hasattr(space, "num_categories"):
        return kinds.MultiDiscrete(np.asarray(space.num_categories))
    if not hasattr(space, "spaces"):
        low, high = (np.full(space.shape, x, np.float32) for x in (space.low, space.high))
        return kinds.Box(low, high)
    if isinstance(space.spaces, Mapping):
        return kinds.Dict({key: _convert(part) for key, part in space.spaces.items()})
    return kinds.Tuple(map(_convert, space.spaces))
