"""The policy for every env: trunks, an action head, a value head and the observation normaliser."""

import copy
import dataclasses
import functools
import math
import operator
import zlib
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxppo._backends.dense import dense
from jaxppo._python_envs import DICT_MASK, MASK_KEY, check_supported
from jaxppo.distributions import Distribution
from jaxppo.networks import _agent_heads, _observations, _orthogonal
from jaxppo.networks._actions import HugeBounds, make_head
from jaxppo.networks._settings import Head, PolicySettings, has_memory, refuse_unused_options
from jaxppo.networks._specs import MLP, DType, Network
from jaxppo.networks._trunks import Trunk, unroll
from jaxppo.networks.normalizer import MAX_STANDARD_DEVIATIONS
from jaxppo.types import Array, Evaluation, Replaceable, Trajectory, Tree, Variables, pytree

EMPTY_MASK_MESSAGE = "The action mask allows no action. Allow at least one, or end the episode."


@pytree
class Decision(Replaceable):
    """A policy's outputs for a batch of observations. Every array is `[rows, ...]`."""

    distribution: Distribution
    value: Array
    memory: Tree = None
    """To pass with the next observation; None for a feed-forward network."""
    extras: dict[str, Tree] = dataclasses.field(default_factory=dict)
    """The extra heads' outputs, by name."""


class ActorCritic:
    """A policy for an env's spaces. It holds no weights, and its methods are pure.

    `Config` explains the arguments. Without `huge_bounds`, no bound of an action counts if it is a
    million or more. `value_gain` scales the first weights of the critic's output layer. To change
    what the policy does, in acting and in learning alike, override `read_out`. Compiled programs
    keep what they saw of a policy, so do not change one in place.
    """

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        *,
        network: Network = MLP(),  # noqa: B008 (it is frozen)
        critic_network: Network | None = None,
        shared_trunk: bool = False,
        normalize_observations: bool = True,
        observation_clip: float = MAX_STANDARD_DEVIATIONS,
        unnormalized_keys: Sequence[str] = (),
        initial_log_std: float | Sequence[float] = 0.0,
        state_dependent_std: bool = False,
        squash_actions: bool = False,
        scale_actions: bool = True,
        critic_only_keys: Sequence[str] = (),
        heads: Mapping[str, Head] = MappingProxyType({}),
        huge_bounds: bool = True,
        dtype: DType = "float32",
        value_gain: float = 1.0,
    ) -> None:
        check_supported(observation_space, action_space)
        self.observation_space, self.action_space = observation_space, action_space
        literal = HugeBounds.of(action_space, bool(squash_actions)).literal
        self.huge_bounds = huge_bounds and scale_actions and bool(literal.any())
        self._settings = settings = PolicySettings(
            network=network,
            critic_network=critic_network,
            shared_trunk=shared_trunk,
            normalize_observations=normalize_observations,
            observation_clip=observation_clip,
            unnormalized_keys=unnormalized_keys,  # type: ignore[arg-type]
            initial_log_std=initial_log_std,  # type: ignore[arg-type]
            state_dependent_std=state_dependent_std,
            squash_actions=squash_actions,
            scale_actions=scale_actions,
            critic_only_keys=critic_only_keys,  # type: ignore[arg-type]
            heads=heads,
            huge_bounds=self.huge_bounds,
            dtype=dtype,
            value_gain=value_gain,
        )
        refuse_unused_options(settings, action_space)
        self.action_head = make_head(
            action_space,
            initial_log_std,
            state_dependent_std,
            squash_actions,
            self.huge_bounds,
            scale_actions,
        )
        keys = list(observation_space) if isinstance(observation_space, spaces.Dict) else []
        self.observes_mask = MASK_KEY in keys
        if critic_only_keys and not set(critic_only_keys) < set(keys):
            raise ValueError(
                f"critic_only_keys is {critic_only_keys}, but must name some, and not "
                f"all, of a Dict observation's keys. This observation's keys are {keys}."
            )
        if not set(unnormalized_keys) <= set(keys):
            raise ValueError(
                f"unnormalized_keys is {unnormalized_keys}, but must name keys of a Dict "
                f"observation. This observation's keys are {keys}."
            )
        self._trunks = self._make_trunks()

    @property
    def independent_steps(self) -> bool:
        """False if the actor or the critic has a memory."""
        return not has_memory(self._settings)

    @property
    def settings(self) -> dict[str, Any]:
        """The keyword arguments that build this policy again, or a subclass like it."""
        return vars(self._settings) | {"heads": dict(self._settings.heads)}

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "_trunks"}  # Closures.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._trunks = self._make_trunks()

    def init(self, key: Array) -> Variables:
        """Returns new `params`, under "actor" and "critic", and empty observation statistics."""
        # A small gain makes the first policy nearly the same in every state.
        heads = {
            "actor": (self.action_head.init(), 0.01),
            "critic": ({"bias": jnp.zeros(1, jnp.float32)}, self._settings.value_gain),
        }
        params = {}
        kernel_key, *trunk_keys = jax.random.split(key, 3)
        for (role, (head, gain)), trunk_key in zip(heads.items(), trunk_keys, strict=True):
            trunk = self._trunks[role].init(trunk_key) if role in self._trunks else {}
            params[role] = trunk | {"head": self._with_kernel(role, head, gain)}
        params = _orthogonal.draw(params, kernel_key)
        for name, extra in self._settings.heads.items():
            bias = jnp.zeros(math.prod(extra.shape), jnp.float32)
            # Keyed by name, so that adding a head changes no other weight.
            own_key = jax.random.fold_in(kernel_key, np.uint32(zlib.crc32(name.encode())))
            layer = _orthogonal.draw(self._with_kernel(extra.on, {"bias": bias}, 1.0), own_key)
            params[extra.on].setdefault("heads", {})[name] = layer
        return Variables(params, self._init_stats())

    def blank_memory(self, rows: int) -> Tree:
        """Returns the memory at an episode's start, or None for a feed-forward network."""
        if self.independent_steps:
            return None
        return {role: trunk.blank_memory(rows) for role, trunk in self._trunks.items()}

    def action_mask(self, observation: Tree, given: Any) -> Any:
        """Returns the mask in force for a batch, `[rows, mask_size]`, or None."""
        observed = observation[MASK_KEY] if self.observes_mask else None
        masks = [self._flat_mask(mask) for mask in (observed, given) if mask is not None]
        return functools.reduce(operator.and_, masks) if masks else None

    def check_choice(self, observation: Tree, given: Any, excused: Any = False) -> None:
        """Refuses, outside `jit`, a mask that allows no action in a row that is not excused."""
        if given is None and not self.observes_mask:
            return
        mask = self.action_mask(observation, given)
        if np.any(self.action_head.allows_no_action(mask), where=~np.array(excused)):
            raise ValueError(EMPTY_MASK_MESSAGE)

    def decide(
        self, variables: Variables, observation: Tree, memory: Tree = None, action_mask: Any = None
    ) -> Decision:
        """Takes one step for a batch of raw observations. `memory=None` starts an episode.

        Under `jit`, what the caller ignores is not computed.
        """
        params, inputs = variables.params, self._inputs(variables.stats, observation)
        if memory is None:
            memory = self.blank_memory(jax.tree.leaves(inputs)[0].shape[0])
        features, next_memory = {}, {}
        for role, trunk in self._trunks.items():
            next_memory[role], features[role] = trunk.step(
                params[role], memory and memory[role], inputs[role]
            )
        decision = self._apply_heads(variables, features, observation, action_mask)
        return decision.replace(memory=memory and next_memory)

    def read_out(
        self, variables: Variables, features: dict[str, Array], observation: Tree, action_mask: Any
    ) -> Decision:
        """Applies the heads. Acting and learning both pass through here, so override this.

        Args:
            variables: the weights, with any that an overriding `init` added.
            features: the trunks' outputs, `[rows, n]`, under "actor" and "critic".
            observation: the raw batch.
            action_mask: the mask in force, `[rows, size]`, or None.

        Treat each row on its own: rows are envs when acting, and shuffled steps when learning.
        """
        params = variables.params
        actor = params["actor"]["head"]
        outputs = _linear(actor, features["actor"])
        value = _linear(params["critic"]["head"], features["critic"])
        extras = {
            name: _linear(params[x.on]["heads"][name], features[x.on]).reshape(-1, *x.shape)
            for name, x in self._settings.heads.items()
        }
        distribution = self.action_head.distribution(actor, outputs, action_mask)
        return Decision(distribution, value[:, 0], extras=extras)

    def to_env(self, action: Tree) -> Tree:
        """Maps a batch of the distribution's actions into the action space."""
        return self.action_head.to_env(action)

    def act(
        self,
        variables: Variables,
        observation: Tree,
        memory: Tree = None,
        action_mask: Any = None,
        key: Array | None = None,
    ) -> tuple[Tree, Tree]:
        """Returns the env's actions, the likeliest if `key` is None, and the next memory."""
        decision = self.decide(variables, observation, memory, action_mask)
        distribution = decision.distribution
        action = distribution.mode() if key is None else distribution.sample(key)
        return self.to_env(action), decision.memory

    def evaluate(self, variables: Variables, batch: Trajectory) -> Evaluation:
        """Scores the batch's actions. `extras` has "distribution", and the extra heads."""
        observation, action, action_mask = jax.tree.map(
            lambda x: jax.lax.collapse(x, 0, 2),
            (batch.observation, batch.action, batch.extras.get(MASK_KEY)),
        )
        inputs = self._inputs(variables.stats, observation)
        continues = batch.mask & ~batch.terminated & ~batch.truncated
        features = unroll(self._trunks, variables.params, batch.context, inputs, continues)
        decision = self._apply_heads(variables, features, observation, action_mask)
        distribution = decision.distribution
        flat = Evaluation(
            distribution.log_prob(action),
            distribution.entropy(),
            decision.value,
            decision.extras | {"distribution": distribution},
        )
        return jax.tree.map(lambda x: x.reshape(batch.mask.shape + x.shape[1:]), flat)

    def update_stats(self, stats: Tree, trajectory: Trajectory) -> Tree:
        """Folds a rollout's observations into the normaliser's statistics."""
        return _observations.update_stats(
            self.observation_space, stats, trajectory.observation, trajectory.mask
        )

    def _make_trunks(self) -> dict[str, Trunk]:
        example = jax.eval_shape(
            lambda: self._inputs(self._init_stats(), _observations.blank(self.observation_space, 1))
        )
        actor, critic = self._settings.network, self._settings.critic_network
        networks = {"actor": actor}
        if not self._settings.shared_trunk:
            networks["critic"] = actor if critic is None else critic
        return {role: Trunk(x, example[role], self._settings.dtype) for role, x in networks.items()}

    def _with_kernel(self, role: str, layer: dict[str, Tree], gain: float) -> dict[str, Tree]:
        shape = len(layer["bias"]), self._trunks.get(role, self._trunks["actor"]).size
        return layer | {"kernel": _orthogonal.Orthogonal(shape, gain)}

    def _flat_mask(self, mask: Tree) -> Any:
        if any(isinstance(x, Mapping) for x in jax.tree.leaves(mask, lambda x: hasattr(x, "keys"))):
            raise ValueError(f"In the observation or action_mask, {DICT_MASK}")
        if isinstance(mask, tuple):  # One for each choice of a MultiDiscrete, or part of a Tuple.
            parts = [x.reshape(x.shape[0], -1) for x in jax.tree.leaves(mask)]
            is_numpy = all(isinstance(x, np.ndarray) for x in parts)
            mask = (np if is_numpy else jnp).concatenate(parts, axis=1)
        self.action_head.check_mask(mask.shape[1:])
        return mask.reshape(mask.shape[0], -1).astype(bool)

    def _init_stats(self) -> Tree:
        normalize, raw = self._settings.normalize_observations, self._settings.unnormalized_keys
        return _observations.init_stats(self.observation_space, normalize, raw)

    def _inputs(self, stats: Tree, observation: Tree) -> dict[str, Tree]:
        clip = self._settings.observation_clip
        actor = critic = _observations.encode(self.observation_space, stats, observation, clip)
        if privileged := self._settings.critic_only_keys:
            actor = {key: part for key, part in critic.items() if key not in privileged}
        return {"actor": actor, "critic": critic}

    def _apply_heads(
        self, variables: Variables, features: dict[str, Array], observation: Tree, given_mask: Any
    ) -> Decision:
        features = {"critic": features["actor"]} | features
        mask = self.action_mask(observation, given_mask)
        return self.read_out(variables, features, observation, mask)


def in_float32(policy: ActorCritic) -> ActorCritic:
    """Returns a copy that computes in float32, from the same weights."""
    twin = copy.copy(policy)
    twin._settings = dataclasses.replace(policy._settings, dtype="float32")
    twin._trunks = twin._make_trunks()
    return twin


def _linear(layer: Tree, features: Array) -> Array:
    outputs = dense(features, layer["kernel"].T, layer["bias"])
    if _agent_heads.PER_AGENT in layer:
        outputs += _agent_heads.outputs(layer, features)
    return outputs
