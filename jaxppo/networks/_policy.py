"""The policy for every env: trunks, an action head, a value head and the observation normaliser."""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxppo import _backend, masked
from jaxppo._control_flow import scan_in_groups
from jaxppo._host.spaces import to_json
from jaxppo.distributions import Distribution
from jaxppo.networks import _observations, _orthogonal
from jaxppo.networks._actions import HugeBounds, make_head
from jaxppo.networks._dense import dense
from jaxppo.networks._specs import CNN, MLP, Network, Recurrent
from jaxppo.networks._trunks import Trunk
from jaxppo.types import Array, Evaluation, Trajectory, Tree, Variables

MASK_KEY = "action_mask"
NO_CHOICE = "The action mask allows no action. Allow at least one, or end the episode."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Blueprint:
    """The fields of `Config` that shape the policy."""

    network: Network
    shared_trunk: bool
    normalize_observations: bool
    initial_log_std: float
    state_dependent_std: bool
    squash_actions: bool
    critic_only_keys: tuple[str, ...]


class Decision(NamedTuple):
    distribution: Distribution
    value: Array
    memory: Tree


class ActorCritic:
    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        blueprint: Blueprint,
        huge_bounds: bool = True,
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.blueprint = blueprint
        meant = HugeBounds.of(action_space, blueprint.squash_actions).meant
        self.huge_bounds = huge_bounds and bool(meant.any())
        self.independent_steps = not isinstance(blueprint.network, Recurrent)
        self.head = make_head(
            action_space,
            blueprint.initial_log_std,
            blueprint.state_dependent_std,
            blueprint.squash_actions,
            self.huge_bounds,
        )
        keys = list(observation_space) if isinstance(observation_space, spaces.Dict) else []
        self.observes_mask = MASK_KEY in keys
        hidden = set(blueprint.critic_only_keys)
        if hidden and not hidden < set(keys):
            raise ValueError(
                f"critic_only_keys is {blueprint.critic_only_keys}, but must name some, and not "
                f"all, of a Dict observation's keys. This observation's keys are {keys}."
            )
        example = jax.eval_shape(
            lambda: self._inputs(self._init_stats(), _observations.blank(observation_space, 1))
        )
        roles = ["actor"] if blueprint.shared_trunk else ["actor", "critic"]
        self._trunks = {role: Trunk(blueprint.network, example[role]) for role in roles}

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        """Equal policies share their compiled programs, as the agents of a sweep should."""
        return isinstance(other, ActorCritic) and self._identity == other._identity

    @functools.cached_property
    def _identity(self) -> object:
        network = self.blueprint.network
        if not isinstance(
            network.encoder if isinstance(network, Recurrent) else network, MLP | CNN
        ):
            return object()
        both = to_json(self.observation_space), to_json(self.action_space)
        return repr((both, self.blueprint, self.huge_bounds))

    def init(self, key: Array) -> Variables:
        # A small gain makes the first policy nearly the same in every state.
        heads = {"actor": (self.head.init(), 0.01), "critic": ({"bias": jnp.zeros(1, "f")}, 1.0)}
        params = {}
        kernel_key, *trunk_keys = jax.random.split(key, 3)
        for (role, (head, gain)), trunk_key in zip(heads.items(), trunk_keys, strict=True):
            shape = len(head["bias"]), self._trunks.get(role, self._trunks["actor"]).size
            trunk = self._trunks[role].init(trunk_key) if role in self._trunks else {}
            params[role] = trunk | {"head": head | {"kernel": _orthogonal.Orthogonal(shape, gain)}}
        return Variables(_orthogonal.draw(params, kernel_key), self._init_stats())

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
        if np.any(self.head.leaves_no_choice(mask), where=~np.array(excused)):
            raise ValueError(NO_CHOICE)

    def decide(
        self, variables: Variables, observation: Tree, memory: Tree, action_mask: Any = None
    ) -> Decision:
        """Takes one step for a batch. Under `jit`, what the caller ignores is not computed."""
        params, inputs = variables.params, self._inputs(variables.stats, observation)
        features, remembered = {}, {}
        for role, trunk in self._trunks.items():
            encoded = trunk.encode(params[role], inputs[role])
            remembered[role], features[role] = trunk.remember(
                params[role], memory and memory[role], encoded
            )
        outputs = self._heads(params, features, self.action_mask(observation, action_mask))
        return Decision(*outputs, memory and remembered)

    def act(
        self, variables: Variables, observation: Tree, memory: Tree, action_mask: Any, key: Any
    ) -> tuple[Array, Tree]:
        """Returns the env's actions, the likeliest if `key` is None, and the next memory."""
        distribution, _, memory = self.decide(variables, observation, memory, action_mask)
        action = distribution.mode() if key is None else distribution.sample(key)
        return self.head.to_env(action), memory

    def evaluate(self, variables: Variables, batch: Trajectory) -> Evaluation:
        params = variables.params
        observation, action, action_mask = jax.tree.map(
            lambda x: jax.lax.collapse(x, 0, 2),
            (batch.observation, batch.action, batch.extras.get(MASK_KEY)),
        )
        inputs = self._inputs(variables.stats, observation)
        features = {}
        for role, trunk in self._trunks.items():
            features[role] = trunk.encode(params[role], inputs[role])
            if not self.independent_steps:
                features[role] = self._replay(role, params[role], features[role], batch)
        distribution, value = self._heads(
            params, features, self.action_mask(observation, action_mask)
        )
        flat = Evaluation(
            distribution.log_prob(action),
            distribution.entropy(),
            value,
            {"distribution": distribution},
        )
        return jax.tree.map(lambda x: x.reshape(batch.mask.shape + x.shape[1:]), flat)

    def update_stats(self, stats: Tree, trajectory: Trajectory) -> Tree:
        return _observations.update_stats(
            self.observation_space, stats, trajectory.observation, trajectory.mask
        )

    def _flat_mask(self, mask: Tree) -> Any:
        if isinstance(mask, tuple):  # One for each choice of a MultiDiscrete.
            mask = mask[0].__array_namespace__().concat(mask, axis=1)
        self.head.check_mask(mask.shape[1:])
        return mask.reshape(len(mask), -1).astype(bool)

    def _init_stats(self) -> Tree:
        normalize = self.blueprint.normalize_observations
        return _observations.init_stats(self.observation_space, normalize)

    def _inputs(self, stats: Tree, observation: Tree) -> dict[str, Tree]:
        seen = everything = _observations.encode(self.observation_space, stats, observation)
        if hidden := self.blueprint.critic_only_keys:
            seen = {key: part for key, part in everything.items() if key not in hidden}
        return {"actor": seen, "critic": everything}

    def _replay(self, role: str, params: Tree, features: Array, batch: Trajectory) -> Array:
        """Runs the memory along each row, clearing it where the collector did."""

        def step(memory: Tree, inputs: tuple[Array, Array]) -> tuple[Tree, Array]:
            memory, output = self._trunks[role].remember(params, memory, inputs[0])
            return masked.zero_out(memory, inputs[1]), output

        continues = batch.mask & ~batch.terminated & ~batch.truncated
        by_time = features.reshape(*batch.mask.shape, -1).swapaxes(0, 1), continues.T
        _, outputs = scan_in_groups(step, batch.context[role], by_time, _backend.unroll())
        return jax.lax.collapse(outputs.swapaxes(0, 1), 0, 2)

    def _heads(
        self, params: Tree, features: dict[str, Array], action_mask: Any
    ) -> tuple[Distribution, Array]:
        actor, critic = params["actor"]["head"], params["critic"]["head"]
        outputs = dense(features["actor"], actor["kernel"].T, actor["bias"])
        value = dense(features.get("critic", features["actor"]), critic["kernel"].T, critic["bias"])
        return self.head.distribution(actor, outputs, action_mask), value[:, 0]
