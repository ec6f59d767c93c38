"""The collector for envs that Python steps."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxppo._backends import compiler
from jaxppo._backends.quick_call import quick_call
from jaxppo._devices import processes, programs, sharding
from jaxppo._python_envs import (
    MOST_NAMES,
    Episode,
    EpisodeTracker,
    ObservationValidator,
    Outcome,
    PolicyInput,
    PythonEnvs,
    as_actions,
    columns,
    faults,
)
from jaxppo.networks import ActorCritic
from jaxppo.rollout._absent_agents import AbsentAgents
from jaxppo.rollout._info import InfoGatherer
from jaxppo.rollout._scan import Steps
from jaxppo.rollout._stagger import first_lengths
from jaxppo.rollout._trajectories import choose, draw_noise, make_trajectory
from jaxppo.types import Array, Metrics, Trajectory, Variables

_SMALL_BYTES = 8192
_MANY_NAMES = f"info has had over {MOST_NAMES} names, and the rest are not logged."


def env_seeds(key: Array, count: int) -> list[int]:
    """Returns unrelated seeds: with `seed + index`, runs 0 and 1 would share all envs but one."""
    sequence = np.random.SeedSequence(np.asarray(jax.random.key_data(key)).tolist())
    return (sequence.generate_state(count) >> 2).tolist()


def check_choice(policy: ActorCritic, envs: PythonEnvs, view: PolicyInput) -> None:
    """Refuses a mask that allows no action in a row that acts, and names a team's agent."""
    try:
        policy.check_choice(*view, envs.resetting)
    except ValueError:
        if not envs.agent_spec or (mask := policy.action_mask(*view)) is None:
            raise
        stuck = policy.action_head.allows_no_action(mask) & np.logical_not(envs.resetting)
        if not stuck.any():
            raise
        agent = envs.agent_spec.agents[stuck.argmax() % envs.num_agents]
        clause = (
            f"the action mask of {agent!r} allows no action. Allow at least one, such as an action "
            "that does nothing."
        )
        raise ValueError(faults.sentence(envs.name, clause)) from None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _PackedVariables:
    """Variables as a short, flat list: each array and container of a `jit` call slows it."""

    arrays: list[Array]
    scalars: np.ndarray
    structure: Any = dataclasses.field(metadata={"static": True})
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    """Those of the coefficients in `scalars`."""

    @classmethod
    def of(cls, variables: Variables) -> "_PackedVariables":
        others = dict(variables.coefficients)
        names = tuple(name for name, x in others.items() if x.shape == () and x.dtype == np.float32)
        scalars = np.array([float(others.pop(name)) for name in names], np.float32)
        arrays, structure = jax.tree.flatten(variables.replace(coefficients=others))
        return cls(arrays, scalars, structure, names)

    def choose(self, policy: ActorCritic, *inputs: Any) -> Any:
        variables = self.structure.unflatten(self.arrays)
        named = variables.coefficients | dict(zip(self.names, self.scalars, strict=True))
        return choose(policy, variables.replace(coefficients=named), *inputs)


class PythonCollector:
    """A `Collector` for envs that Python steps. Each rollout goes on where the last one stopped.

    Such an env cannot be saved, so this has no state to save: a resumed run resets its envs.
    """

    traceable = False

    def __init__(
        self,
        envs: PythonEnvs,
        validator: ObservationValidator,
        policy: ActorCritic,
        time: int,
        mesh: Mesh,
        *,
        stagger_steps: int = 0,
    ) -> None:
        self._stagger_steps = stagger_steps
        self._envs, self._validator, self._policy, self._mesh = envs, validator, policy, mesh
        self.restart()
        self._rows = envs.count * processes.count()
        params = jax.eval_shape(lambda: policy.init(jax.random.key(0)).params)
        options = compiler.for_many_calls(params, envs.count * time)
        jit = functools.partial(programs.Shared, compiler_options=options)
        self._noise = jit(functools.partial(draw_noise, policy, time=time, rows=self._rows))
        self._to_trajectory = jit(functools.partial(_assemble, policy))
        options = compiler.for_many_calls(params, envs.count)
        self._choose = quick_call(lambda packed, *inputs: packed.choose(policy, *inputs), options)

    def restart(self) -> None:
        """Makes the next `collect` reset the envs, as a new collector's does."""
        self._view: PolicyInput | None = None
        self._memory = jax.device_get(self._policy.blank_memory(self._envs.count))
        self._episodes, self._logged_names = EpisodeTracker(self._envs.count), set[str]()
        self._gatherer = InfoGatherer(self._mesh, self._validator.warn)
        self._absent = AbsentAgents(self._envs.count) if self._envs.agent_spec else None

    def init(self, variables: Variables, key: Array) -> None:
        return None

    def collect(
        self, variables: Variables, state: None, key: Array
    ) -> tuple[None, Trajectory, Metrics]:
        """Steps the envs, and returns no state, the rollout and its metrics."""
        first_memory, named = self._memory, variables.coefficients.items()
        variables = variables.replace(coefficients={k: jnp.asarray(x) for k, x in named})
        # One device acts: a batch this small is not worth sending to several at every step.
        local = sharding.local_copy((variables, key))
        with processes.sharing_failures(), self._envs.stepping():
            stacked, infos, episodes = self._play(*local)
        (views, choices, outcomes), first_memory = sharding.join_rows(
            (stacked, first_memory), self._mesh
        )
        steps = Steps(
            observation=views.observation,
            action=choices.action,
            reward=outcomes.reward,
            next_observation=outcomes.next_observation,
            terminated=outcomes.terminated,
            truncated=outcomes.truncated,
            info={},
            extras=choices,
        )
        trajectory, metrics = self._to_trajectory(
            variables, steps, outcomes.mask, first_memory, views.action_mask
        )
        info = self._gatherer.info(infos, stacked[2].mask)
        trajectory = trajectory.replace(info=info, next_observation=steps.next_observation)
        counted = processes.gather((int((~stacked[2].mask).sum()), _sums(episodes)))
        idle = "rollout/absent_steps" if self._envs.agent_spec else "rollout/reset_steps"
        metrics |= {idle: sum(count for count, _ in counted)}
        return None, trajectory, metrics | self._episode_metrics([sums for _, sums in counted])

    def _episode_metrics(self, sums: list[dict[str, list[float]]]) -> Metrics:
        metrics: Metrics = {"episode/return": np.nan, "episode/length": np.nan}
        for name in dict.fromkeys(name for part in sums for name in part):
            if name in self._logged_names or len(self._logged_names) < MOST_NAMES:
                self._logged_names.add(name)
                total, count = np.sum([part[name] for part in sums if name in part], axis=0)
                metrics[f"episode/{name}"] = total / count
            else:
                self._validator.warn("many names", _MANY_NAMES)
        return metrics | {"episode/count": sum(part.get("length", [0, 0])[1] for part in sums)}

    def _start(self, key: Array, own: slice) -> PolicyInput:
        view, agents = self._envs.reset(env_seeds(key, self._rows)[own]), self._envs.num_agents
        if self._stagger_steps:
            lengths = first_lengths(self._stagger_steps, self._rows // agents)
            self._envs.stagger(lengths.repeat(agents)[own].tolist())
        return view

    def _play(self, local: Variables, key: Array) -> Any:
        """Steps this process's envs. Seeds and noise are drawn for all, so that none are shared."""
        envs, own = self._envs, processes.own_share(self._rows)
        view = self._view or self._start(key, own)
        envs.gather_info(self._gatherer.start_rollout())
        records, infos, episodes, packed = [], [], [], _PackedVariables.of(local)
        draws, structure = jax.tree.flatten(self._noise(local, key))
        for parts in zip(*(np.asarray(x)[:, own] for x in draws), strict=True):
            noise = structure.unflatten(parts)  # type: ignore[attr-defined]
            check_choice(self._policy, envs, view)
            action, choice = self._choose(
                packed, view.observation, self._memory, noise, view.action_mask
            )
            after, outcome = envs.step(as_actions(envs.action_space, action))
            episodes += self._episodes.add(outcome)
            if self._absent:
                choice, outcome, after, self._memory = self._absent.complete_steps(
                    view, self._memory, choice, outcome, after, envs.resetting
                )
            elif choice.memory is not None:
                continues = outcome.mask & ~outcome.terminated & ~outcome.truncated
                self._memory = jax.tree.map(
                    lambda x, keep=continues: np.where(keep[:, None], x, 0), choice.memory
                )
            records.append((view, choice, outcome[:5]))
            infos.append(outcome.info)
            view = after
        self._view = view
        views, choices, outcomes = jax.tree.map(_by_row, *records)
        steps = views, choices, Outcome(*outcomes)
        if self._absent:
            return *self._absent.close_gaps(steps, infos), episodes
        return steps, infos, episodes


def _assemble(*arguments: Any) -> tuple[Trajectory, Metrics]:
    """Makes a trajectory without its next observations, which a program would copy to return."""
    trajectory, metrics = make_trajectory(*arguments)
    return trajectory.replace(next_observation=None), metrics


def _by_row(*steps: np.ndarray) -> np.ndarray:
    """Stacks as `np.stack(steps, axis=1)` does, which is slow for many small arrays."""
    if steps[0].nbytes > _SMALL_BYTES:
        return np.stack(steps, axis=1)
    return np.ascontiguousarray(np.array(steps).swapaxes(0, 1))


def _sums(episodes: list[Episode]) -> dict[str, list[float]]:
    """Returns each metric's sum, and the number of episodes that have it."""
    if not episodes:
        return {}
    _, returns, lengths, infos = zip(*episodes, strict=True)
    own = {"return": [sum(returns), len(episodes)], "length": [sum(lengths), len(episodes)]}
    given = {name: x[~np.isnan(x)] for name, x in columns(infos).items() if name not in own}
    return own | {name: [float(x.sum()), len(x)] for name, x in given.items()}
