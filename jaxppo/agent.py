"""A trained policy, for use outside training."""

import functools
from collections.abc import Iterable
from typing import Any

import gymnasium
import jax
import numpy as np

from jaxppo import _sharding
from jaxppo._host import spaces
from jaxppo._host.door import Door
from jaxppo._host.faults import EnvFault, named, shown
from jaxppo._host.readers import stack_masks
from jaxppo._task import Weights
from jaxppo._warn import Once
from jaxppo.networks._observations import blank
from jaxppo.networks._policy import MASK_KEY, ActorCritic
from jaxppo.types import Array, Tree, Variables

__all__ = ["Agent"]


class Agent:
    """Takes raw observations, one or a batch, and gives actions that the env accepts.

    It comes from `train` or `load`, and holds the run's normalisers.
    """

    def __init__(
        self, policy: ActorCritic, weights: Weights, env: Any = None, masked: bool = False
    ) -> None:
        self._policy = policy
        # Whether it trained with masks from outside the observation.
        self._masked, self._once = masked, Once()
        self._doors: dict[frozenset[str], Door] = {}
        # What it trained in, if known: a JAX env, or the JSON that its run stores for the env.
        self._env = env
        # A copy, because training goes on to overwrite its own arrays.
        self._weights = jax.device_put(_sharding.to_host(weights))
        self._random = np.random.default_rng()
        blank_memory = jax.eval_shape(lambda: policy.blank_memory(1))
        self._memory_structure: Any = jax.tree.structure(blank_memory)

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

        `action_mask` is true for the actions that are allowed.
        """
        if not self._policy.independent_steps:
            raise ValueError(
                "This agent has a memory. Use `action, memory = agent.step(observation, memory)`, "
                "with memory=None at each episode's start."
            )
        return self.step(observation, None, deterministic, action_mask, seed=seed)[0]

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
        optional = set(self._policy.settings["critic_only_keys"]) - {MASK_KEY}
        observation, rows, single = self._as_batch(observation, optional)
        mask = None
        if action_mask is not None:
            mask = stack_masks([action_mask] if single else action_mask)
            if len(mask) != rows:
                raise ValueError(f"There are {rows} observations, but {len(mask)} action masks.")
        self._policy.check_choice(observation, mask)
        self._check_masked(mask, "act", "Pass it as action_mask=.")
        random = self._random if seed is None else np.random.default_rng(seed)
        memory = self._memory(memory, rows, restart)
        action, memory = self._choose(observation, memory, mask, None if deterministic else random)
        if single:
            discrete = isinstance(self.action_space, gymnasium.spaces.Discrete)
            action = action[0] if discrete else action[0, ...]
        return action, memory

    def value(self, observation: Any, memory: Tree = None) -> Any:
        """Returns the critic's estimate of the discounted return, in the env's own reward units."""
        observation, rows, single = self._as_batch(observation)
        value = np.array(
            _value(self._policy, self._weights, observation, self._memory(memory, rows))
        )
        return value[0] if single else value

    def _check_masked(self, mask: Any, kind: str, advice: str) -> None:
        if self._masked and mask is None:
            self._once.warn(
                f"no mask in {kind}",
                "This agent trained with action masks, and has none now. It has not learned to "
                f"avoid what they forbade, and may choose it. {advice}",
            )

    def _choose(
        self, observation: Tree, memory: Tree, mask: Any, random: np.random.Generator | None
    ) -> tuple[np.ndarray, Tree]:
        """Acts on a batch that has been checked: greedily, unless `random` is given."""
        bits = None if random is None else random.integers(2**32, size=2, dtype=np.uint32)
        action, memory = _act(self._policy, self._weights, observation, memory, mask, bits)
        return spaces.as_actions(self.action_space, action), memory

    def _memory(self, memory: Tree, rows: int, restart: Any = None) -> Tree:
        if memory is None:
            return self._policy.blank_memory(rows)
        if self._memory_structure != jax.tree.structure(memory):
            raise ValueError("memory must be None, or what this agent's `step` returned.")
        if (remembered := len(jax.tree.leaves(memory)[0])) != rows:
            raise ValueError(f"The memory has {remembered} rows, but the observation has {rows}.")
        if restart is None:
            return memory
        if np.size(restart) != rows:
            raise ValueError(f"There are {rows} observations, but restart has {np.size(restart)}.")
        return jax.tree.map(lambda x: np.where(np.reshape(restart, (rows, 1)), 0, x), memory)

    def _as_batch(self, observation: Any, optional: Iterable[str] = ()) -> tuple[Tree, int, bool]:
        space: Any = self.observation_space
        is_dict = hasattr(observation, "keys")
        absent = {key: space[key] for key in optional if is_dict and key not in observation}
        door = self._door(frozenset(absent))
        batches: set[tuple[int, ...]] = set()
        try:
            arrays = spaces.map_parts(functools.partial(_as_rows, batches), door.space, observation)
            if len(batches) > 1:
                raise ValueError(f"The observation's parts have different batch sizes: {batches}.")
            arrays = door.admit(arrays)
        except EnvFault as fault:
            raise named(None, fault) from None
        door.unknown(spaces.unknown_keys(door.space, observation))
        batch = batches.pop()
        rows = batch[0] if batch else 1
        if absent:
            arrays |= {key: blank(part, rows) for key, part in absent.items()}
        return arrays, rows, not batch

    def _door(self, absent: frozenset[str]) -> Door:
        if absent not in self._doors:
            space: Any = self.observation_space
            if absent:
                space = gymnasium.spaces.Dict({k: s for k, s in space.items() if k not in absent})
            self._doors[absent] = Door(space, None, self._once, strict=True)
        return self._doors[absent]


def _as_rows(batches: set[tuple[int, ...]], name: str, leaf: Any, given: Any) -> np.ndarray:
    """Returns a part of the observation as a batch, and adds its own batch shape to `batches`."""
    try:
        x = np.asarray(given)
    except ValueError:
        raise EnvFault(f"the {name} is {shown(given)}, which does not fit {leaf}.") from None
    if leaf.shape not in (x.shape, x.shape[1:]):
        raise EnvFault(
            f"the {name} has the shape {x.shape}; give {leaf.shape}, or a batch of those."
        )
    if not len(x[None] if x.shape == leaf.shape else x):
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
def _value(policy: ActorCritic, weights: Weights, observation: Tree, memory: Tree) -> Array:
    value = policy.decide(Variables(weights.params, weights.stats), observation, memory).value
    return value * weights.return_moments.magnitude()
