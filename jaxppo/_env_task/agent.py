"""A trained policy, for use outside training."""

import contextlib
import functools
import importlib
import os
import pickle
from collections.abc import Callable, Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from jaxppo._devices import programs, sharding
from jaxppo._python_envs import (
    EnvFault,
    ObservationValidator,
    PythonEnvs,
    naming,
    shown,
    spaces,
    stack_masks,
)
from jaxppo._utils.messages import Once
from jaxppo.networks import ActorCritic, blank, keys_for_acting
from jaxppo.task import Weights
from jaxppo.types import Array, Tree, Variables

__all__ = ["Agent"]

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _not_traceable(method: _Method) -> _Method:
    """Points a caller under `jit`, `vmap` or `grad` to the pure methods."""

    @functools.wraps(method)
    def explained(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except jax.errors.TracerArrayConversionError as error:
            raise TypeError(
                "An agent's act, step and value check their inputs with NumPy, and cannot be "
                "traced. Under jit, vmap or grad, use `action, memory = agent.apply(agent.params, "
                "observation)`, or `agent.policy.decide(agent.variables, observations)`."
            ) from error

    return cast(_Method, explained)


class Agent:
    """Takes raw observations, one or a batch, and gives actions that the env accepts.

    It comes from `train`, `load` or `from_sb3`, and holds the run's normalisers.
    """

    _env_settings: Mapping[str, Any] = {"env": None}
    """What `save` stores of the env that it trained in, as `stored.env_settings` gives it."""

    def __init__(
        self, policy: ActorCritic, weights: Weights, env: Any = None, masked: bool = False
    ) -> None:
        self._policy = policy
        # Whether it trained with masks from outside the observation.
        self._masked, self._once = masked, Once()
        self._validators: dict[frozenset[str], ObservationValidator] = {}
        # What it trained in, if known: a JAX env, or the JSON that its run stores for the env.
        self._env = env
        # A copy, because training goes on to overwrite its own arrays.
        self._weights = jax.device_put(sharding.to_host(weights))
        self._random = np.random.default_rng()
        self._compiled_for: dict[Hashable, ActorCritic] = {}
        blank_memory = jax.eval_shape(lambda: policy.blank_memory(1))
        self._memory_structure: Any = jax.tree.structure(blank_memory)

    def _on_device(self, device: jax.Device) -> Self:
        """Returns this agent with a copy of its weights on another device."""
        moved = object.__new__(type(self))
        weights = jax.device_put(jax.device_get(self._weights), device)
        vars(moved).update(vars(self), _weights=weights, _compiled_for={})
        return moved

    def _compared_weights(self) -> Any:
        """Returns the weights, which a resume compares if a config holds this agent."""
        return dict(enumerate(jax.tree.leaves(self._weights)))

    def __getstate__(self) -> dict[str, Any]:
        env = None
        with contextlib.suppress(Exception):  # An agent needs no env to act.
            env = pickle.dumps(self._env)
        weights = jax.device_get(self._weights)
        state = {"policy": self._policy, "weights": weights, "env": env, "masked": self._masked}
        return state | {"env_settings": self._env_settings}

    def __setstate__(self, state: dict[str, Any]) -> None:
        env = None
        with contextlib.suppress(Exception):  # Its code may not exist in this process.
            env = pickle.loads(state["env"])
        # This gives a copy its own random stream, so that workers do not all sample alike.
        Agent.__init__(self, state["policy"], state["weights"], env, state["masked"])
        self._env_settings = state.get("env_settings", self._env_settings)

    @property
    def policy(self) -> ActorCritic:
        """The network, whose pure methods take `variables`."""
        return self._policy

    @property
    def variables(self) -> Variables:
        """`params`, and the observation normaliser's statistics."""
        return Variables(self._weights.params, self._weights.stats)

    @property
    def observation_space(self) -> gymnasium.Space:
        return self._policy.observation_space

    @property
    def action_space(self) -> gymnasium.Space:
        return self._policy.action_space

    @property
    def params(self) -> dict[str, Tree]:
        """The network's parameters, under `"actor"` and `"critic"`."""
        return self._weights.params

    def act(
        self,
        observation: Any,
        deterministic: bool = True,
        action_mask: Any = None,
        *,
        seed: int | None = None,
    ) -> Any:
        """Returns the likeliest action, or a sample, which `seed` makes repeatable.

        `action_mask` is true for the actions that are allowed. An agent that trained with masks
        from outside its observation needs it.
        """
        if not self._policy.independent_steps:
            raise ValueError(
                "This agent has a memory. Use `action, memory = agent.step(observation, memory)`, "
                "with memory=None at each episode's start."
            )
        return self.step(observation, None, deterministic, action_mask, seed=seed)[0]

    @_not_traceable
    def step(
        self,
        observation: Any,
        memory: Tree = None,
        deterministic: bool = True,
        action_mask: Any = None,
        *,
        restart: Any = None,
        seed: int | None = None,
    ) -> tuple[Any, Tree]:
        """Like `act`, and also returns the memory to pass with the next observation.

        `memory=None` starts an episode. In a batch, `restart` is true for rows that start one.
        """
        observation, action_mask = self._policy_inputs(observation, action_mask)
        observation, rows, single = self._as_batch(observation, self._optional_keys)
        mask = None
        if action_mask is not None:
            mask = stack_masks([action_mask] if single else action_mask)
            if len(mask) != rows:
                raise ValueError(f"There are {rows} observations, but {len(mask)} action masks.")
        self._policy.check_choice(observation, mask)
        stream = self._random if seed is None else np.random.default_rng(seed)
        memory, random = self._memory(memory, rows, restart), None if deterministic else stream
        action, memory = self._act_on_batch(observation, memory, mask, random)
        action = spaces.as_actions(self.action_space, action)
        return spaces.map_leaves(_first, self.action_space, action) if single else action, memory

    def apply(
        self,
        params: dict[str, Tree],
        observation: Any,
        memory: Tree = None,
        *,
        action_mask: Any = None,
        key: Array | None = None,
    ) -> tuple[Tree, Tree]:
        """The pure form of `step`, for `jit`, `vmap` and `grad`. It checks shapes, but no values.

        Args:
            params: `agent.params`, or others like them.
            observation: raw; one or a batch.
            memory: from the call before. None starts an episode.
            action_mask: true for the actions that are allowed.
            key: samples an action. None gives the likeliest.

        Returns:
            The env's action, as JAX arrays, and the next memory, which is None without one.
        """
        observation, action_mask = self._policy_inputs(observation, action_mask)
        observation, rows, single = self._as_batch(observation, self._optional_keys, pure=True)
        if action_mask is not None:
            masks = jax.tree.map(jnp.asarray, action_mask, is_leaf=lambda x: isinstance(x, list))
            action_mask = jax.tree.map(lambda x: x[None], masks) if single else masks
            if any(x.shape[:1] != (rows,) for x in jax.tree.leaves(action_mask)):
                shapes = jax.tree.map(jnp.shape, masks)
                raise ValueError(f"There are {rows} observations, but action_mask is {shapes}.")
        variables, memory = self.variables.replace(params=params), self._memory(memory, rows)
        action, memory = _apply(self._policy, variables, observation, memory, action_mask, key)
        return jax.tree.map(lambda x: x[0], action) if single else action, memory

    @_not_traceable
    def value(self, observation: Any, memory: Tree = None) -> Any:
        """Returns the critic's estimate of the discounted return, in the env's own reward units."""
        observation, rows, single = self._as_batch(observation)
        value = np.array(self._run(_value, observation, self._memory(memory, rows)))
        return value[0] if single else value

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Stores the agent for `load`, `init_from` and the command line, and returns the folder.

        It replaces nothing: a folder that holds a run or a saved agent is refused.
        """
        # That module knows each kind of agent, and so cannot be imported before they exist.
        return importlib.import_module("jaxppo._env_task.saved").save(self, folder)

    def _stored_entries(self) -> dict[str, Any]:
        """Returns what a saved agent's record needs besides the policy and its spaces."""
        return {"masked": self._masked}

    def _policy_inputs(self, observation: Any, mask: Any) -> tuple[Any, Any]:
        """Converts a user's observation and action mask to the form that the policy takes."""
        self._check_masked(mask, "Pass it as action_mask=. All True allows every action.")
        return observation, mask

    @functools.cached_property
    def _optional_keys(self) -> set[str]:
        """The critic-only keys on which no action depends."""
        keys = set(self._policy.settings["critic_only_keys"])
        return keys and keys - keys_for_acting(self._policy, self.variables, self._masked)

    def _check_masked(self, mask: Any, advice: str) -> None:
        if self._masked and mask is None:
            raise ValueError(
                "This agent trained with action masks, and has none now. It has not learned to "
                f"avoid what they forbade. {advice}"
            )

    def _act_on_batch(
        self, observation: Tree, memory: Tree, mask: Any, random: np.random.Generator | None
    ) -> tuple[Tree, Tree]:
        """Acts on validated observations: greedily, unless `random` is given."""
        bits = None if random is None else random.integers(2**32, size=2, dtype=np.uint32)
        return self._run(_act, observation, memory, mask, bits)

    def _run(self, function: Any, *inputs: Tree) -> Any:
        """Calls `_act` or `_value` with the first policy that lowered to the same program.

        `jit` knows a policy by its identity, and would compile again for each loaded agent.
        A `programs.Shared` would not, but takes longer to call.
        """
        leaves, structure = jax.tree.flatten(inputs)
        call = function, structure, *[(x.shape, x.dtype) for x in leaves]
        if call not in self._compiled_for:
            traced = function.trace(self._policy, self._weights, *inputs)
            digest = programs.digest_of(traced, traced.lower())
            types = traced.in_tree, traced.out_tree, *traced.jaxpr.in_avals
            key = digest and (digest, function, types, programs.trace_context())
            self._compiled_for[call] = programs.cached(key, lambda: self._policy)
        return function(self._compiled_for[call], self._weights, *inputs)

    def _memory(self, memory: Tree, rows: int, restart: Any = None) -> Tree:
        """Checks a user's recurrent state, and clears the rows that start an episode."""
        if memory is None:
            return self._policy.blank_memory(rows)
        if self._memory_structure != jax.tree.structure(memory):
            raise ValueError("memory must be None, or what this agent's `step` returned.")
        if (remembered := jax.tree.leaves(memory)[0].shape[0]) != rows:
            raise ValueError(f"The memory has {remembered} rows, but the observation has {rows}.")
        if restart is None:
            return memory
        if np.size(restart) != rows:
            raise ValueError(f"There are {rows} observations, but restart has {np.size(restart)}.")
        return jax.tree.map(lambda x: _where_rows(restart, np.zeros((), x.dtype), x), memory)

    def _as_batch(
        self, observation: Any, optional: Iterable[str] = (), pure: bool = False
    ) -> tuple[Tree, int, bool]:
        """Returns the validated batch, its size, and whether a single observation was given."""
        space: Any = self._policy.observation_space
        is_dict = hasattr(observation, "keys")
        absent = {key: space[key] for key in optional if is_dict and key not in observation}
        for key in self._policy.settings["critic_only_keys"] if is_dict else ():
            if key not in observation and key not in absent:
                raise ValueError(
                    f"The observation lacks {key!r}. It is meant for the critic alone, but the "
                    "result depends on it: a value does, and so do the actions of a policy whose "
                    "read_out reads it or the critic's features."
                )
        validator = self._validator(frozenset(absent))
        batches: set[tuple[int, ...]] = set()
        as_rows = functools.partial(_as_rows, jnp if pure else np, batches)
        with naming(None):
            arrays = spaces.map_parts(as_rows, validator.space, observation)
            if len(batches) > 1:
                raise ValueError(f"The observation's parts have different batch sizes: {batches}.")
            arrays = arrays if pure else validator.validate(arrays)
        validator.unknown(spaces.unknown_keys(validator.space, observation))
        batch = batches.pop()
        rows = batch[0] if batch else 1
        if absent:
            blanks = {key: blank(part) for key, part in absent.items()}
            spread = (jnp if pure else np).broadcast_to
            arrays |= jax.tree.map(lambda x: spread(x, (rows, *x.shape)), blanks)
        return arrays, rows, not batch

    def _validator(self, absent: frozenset[str]) -> ObservationValidator:
        if absent not in self._validators:
            space: Any = self._policy.observation_space
            if absent:
                space = gymnasium.spaces.Dict({k: s for k, s in space.items() if k not in absent})
            self._validators[absent] = ObservationValidator(space, None, self._once, strict=True)
        return self._validators[absent]


def training_env(agent: Agent) -> Any:
    """Returns the JAX env that it trained in, the JSON that its run stores for it, or None."""
    return agent._env


def acting_inputs(agent: Agent) -> tuple[gymnasium.Space, bool]:
    """Returns the observation space that acting needs, and whether it also needs an action mask."""
    space: Any = agent.observation_space
    if isinstance(space, gymnasium.spaces.Dict):
        optional = agent._optional_keys
        space = gymnasium.spaces.Dict([(k, x) for k, x in space.items() if k not in optional])
    return space, agent._masked


def keep_inactive_memory(envs: PythonEnvs, before: Tree, after: Tree) -> Tree:
    """Restores the memory of a team's inactive agents, which have acted on blank rows."""
    if not (envs.agent_spec and np.any(envs.resetting)):
        return after
    return jax.tree.map(functools.partial(_where_rows, envs.resetting), before, after)


def _where_rows(chosen: Any, yes: Any, no: Any) -> np.ndarray:
    return np.where(np.reshape(chosen, (-1, *[1] * (no.ndim - 1))), yes, no)


def _first(leaf: gymnasium.Space, actions: np.ndarray) -> Any:
    return actions[0] if isinstance(leaf, gymnasium.spaces.Discrete) else actions[0, ...]


def _as_rows(numpy: Any, batches: set[tuple[int, ...]], name: str, leaf: Any, given: Any) -> Any:
    """Returns a part of the observation as a batch, and adds its own batch shape to `batches`."""
    try:
        x = numpy.asarray(given)
    except ValueError:
        raise EnvFault(f"the {name} is {shown(given)}, which does not fit {leaf}.") from None
    if leaf.shape not in (x.shape, x.shape[1:]):
        raise EnvFault(
            f"the {name} has the shape {x.shape}; give {leaf.shape}, or a batch of those."
        )
    if x.shape != leaf.shape and x.shape[0] == 0:
        raise EnvFault(f"the {name} is an empty batch.")
    batches.add(x.shape[: x.ndim - len(leaf.shape)])
    return x[None] if x.shape == leaf.shape else x


@functools.partial(jax.jit, static_argnums=0)
def _act(
    policy: ActorCritic, weights: Weights, observation: Tree, memory: Tree, mask: Any, bits: Any
) -> tuple[Array, Tree]:
    key = None if bits is None else jax.random.wrap_key_data(bits, impl="threefry2x32")
    return policy.act(Variables(weights.params, weights.stats), observation, memory, mask, key)


@functools.partial(jax.jit, static_argnums=0)
def _apply(policy: ActorCritic, *inputs: Any) -> tuple[Tree, Tree]:
    return policy.act(*inputs)


@functools.partial(jax.jit, static_argnums=0)
def _value(policy: ActorCritic, weights: Weights, observation: Tree, memory: Tree) -> Array:
    value = policy.decide(Variables(weights.params, weights.stats), observation, memory).value
    return value * weights.return_moments.magnitude()
