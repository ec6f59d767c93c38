"""The collector for JAX envs."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxppo._devices import layout, sharding
from jaxppo._python_envs import ObservationValidator
from jaxppo._update.named_coefficients import OF_ENV
from jaxppo._utils.messages import Once
from jaxppo.advantages import running_returns
from jaxppo.envs import Env, logged_info, traced, trajectory_info, warp_data_in, with_attributes
from jaxppo.networks import ActorCritic
from jaxppo.rollout import observation_checks
from jaxppo.rollout._agent_axis import AgentAxis
from jaxppo.rollout._info import Info
from jaxppo.rollout._scan import Envs, Steps, reset, scan_with_memory
from jaxppo.rollout._stagger import STAGGERED, Staggered, first_lengths
from jaxppo.rollout._trajectories import Choice, choose, draw_noise, make_trajectory
from jaxppo.types import Array, Metrics, Trajectory, Tree, Variables

MOST_ENDS = "rollout/most_ends"


class JaxCollectorState(NamedTuple):
    envs: Envs
    memory: Tree
    tally: Array
    """The return and length so far of each env's episode, `[rows, 2]`."""


@dataclasses.dataclass(frozen=True)
class JaxCollector:
    """A `Collector` that plays `time` steps in each of `rows` copies of a JAX env. It is pure.

    A coefficient named `env.NAME` stands in for the env's attribute of that name. An env with many
    agents gives the trajectory a row for each. `Config` explains `stagger_steps`.
    """

    env: Env
    policy: ActorCritic
    rows: int
    time: int
    stagger_steps: int = dataclasses.field(default=0, kw_only=True)
    _validator: ObservationValidator | None = dataclasses.field(
        default=None, kw_only=True, repr=False, compare=False
    )

    traceable = True

    def init(self, variables: Variables, key: Array) -> JaxCollectorState:
        tally = jnp.zeros((self.rows, 2), jnp.float32)
        envs, axis = reset(traced(self.env), key, self.rows), AgentAxis.of(self.env)
        if self.stagger_steps:
            left = jnp.asarray(first_lengths(self.stagger_steps, self.rows), jnp.int32)
            envs = envs._replace(state=(envs.state, left))
        memory = axis.to_envs(self.policy.blank_memory(self.rows * axis.count))
        state = JaxCollectorState(envs, memory, tally)
        validator = self._validator or ObservationValidator(
            self.env.observation_space, type(self.env).__name__, Once()
        )
        observation_checks.check_layout(validator, axis.to_rows(envs.observation))
        mesh = layout.current().mesh
        if mesh and mesh.size > 1 and warp_data_in(envs):
            raise ValueError(
                "The env runs under Warp, whose contacts cannot be split among devices. Set "
                'devices=1, or load the env with config_overrides={"impl": "jax"}.'
            )
        return sharding.split_rows(state, mesh) if mesh else state

    def collect(
        self, variables: Variables, state: JaxCollectorState, key: Array
    ) -> tuple[JaxCollectorState, Trajectory, Metrics]:
        # With a reset pool, a rollout is invalid if `MOST_ENDS` is above the pool's size.
        (mesh, pool_size), axis = layout.current(), AgentAxis.of(self.env)
        # Drawn for all envs at once, so that no two share a stream, on whichever devices.
        keys = jax.random.split(key, self.time * self.rows * 2 + 1)
        noise = draw_noise(self.policy, variables, keys[-1], self.time, self.rows * axis.count)
        keys = keys[:-1].reshape(self.time, self.rows, 2)
        scan = functools.partial(self._scan, pool_size)
        if mesh and mesh.size > 1:
            # Each device steps its own envs, and waits for no other until the rollout is over.
            rows, time_rows = PartitionSpec(sharding.ROWS), PartitionSpec(None, sharding.ROWS)
            specs = PartitionSpec(), rows, time_rows, time_rows
            scan = jax.shard_map(scan, mesh=mesh, in_specs=specs, out_specs=rows, check_vma=False)
        envs, memory, by_env = scan(variables, state, noise, keys)
        staggered = by_env.info.pop(STAGGERED, None)
        steps, first_memory = axis.rows_of(by_env), axis.to_rows(state.memory)
        mask = jnp.ones_like(steps.terminated)
        trajectory, metrics = make_trajectory(self.policy, variables, steps, mask, first_memory)
        trajectory = trajectory.replace(info=Info(trajectory_info(steps.info)))
        tally, episodes = episode_metrics(by_env, state.tally, staggered)
        space = self.env.observation_space
        metrics |= episodes | observation_checks.out_of_bounds(space, steps.observation, mask)
        if pool_size:
            metrics[MOST_ENDS] = (steps.terminated | steps.truncated).sum(1).max()
        return JaxCollectorState(envs, memory, tally), trajectory, metrics

    def _scan(
        self,
        pool_size: int | None,
        variables: Variables,
        state: JaxCollectorState,
        noise: Array,
        keys: Array,
    ) -> tuple[Envs, Tree, Steps]:
        def act(observation: Tree, memory: Tree, noise: Array) -> tuple[Array, Choice, Tree]:
            observation, memory = axis.to_rows((observation, memory))
            chosen = choose(self.policy, variables, observation, memory, noise)
            action, choice = axis.to_envs(chosen)
            return action, choice, choice.memory

        named, axis = variables.coefficients.items(), AgentAxis.of(self.env)
        changes = {name.removeprefix(OF_ENV): x for name, x in named if name.startswith(OF_ENV)}
        env: Any = with_attributes(self.env, changes) if changes else traced(self.env)
        env = Staggered(env) if self.stagger_steps else env
        return scan_with_memory(env, act, state.envs, state.memory, noise, keys, pool_size)


def episode_metrics(steps: Steps, tally: Array, staggered: Array | None) -> tuple[Array, Metrics]:
    ended = steps.terminated | steps.truncated
    gains = jnp.stack([steps.reward, jnp.ones_like(steps.reward)], 1)
    sums, tally = running_returns(gains, jnp.stack([ended, ended], 1), tally)
    ended = ended if staggered is None else ended & ~staggered
    at_end = logged_info(steps.info) | {"return": sums[:, 0], "length": sums[:, 1]}
    metrics = {f"episode/{k}": x.astype(jnp.float32).mean(where=ended) for k, x in at_end.items()}
    return tally, metrics | {"episode/count": ended.sum()}
