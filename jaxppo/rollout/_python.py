"""The collector for envs that Python steps."""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxppo._backends import compiler
from jaxppo._devices import processes, programs, sharding
from jaxppo._python_envs import (
    MOST_NAMES,
    Columns,
    EnvFault,
    EnvGroup,
    Episode,
    ObservationValidator,
    PythonEnvs,
    columns,
    faults,
    infos,
)
from jaxppo.networks import ActorCritic
from jaxppo.rollout._actor import Actor, PackedVariables, coefficients_read, placement_for
from jaxppo.rollout._frames import FrameStore
from jaxppo.rollout._info import InfoGatherer
from jaxppo.rollout._player import Player, Recording
from jaxppo.rollout._scan import Steps
from jaxppo.rollout._stagger import first_lengths
from jaxppo.rollout._trajectories import make_trajectory
from jaxppo.types import Array, Metrics, Trajectory, Tree, Variables

_MANY_NAMES = f"info has had over {MOST_NAMES} names, and the rest are not logged."


def env_seeds(key: Array, count: int) -> list[int]:
    """Returns unrelated seeds: with `seed + index`, runs 0 and 1 would share all envs but one."""
    sequence = np.random.SeedSequence(np.asarray(jax.random.key_data(key)).tolist())
    return (sequence.generate_state(count) >> 2).tolist()


class MetricMeans:
    """Averages the numbers that envs report, under a limited number of names."""

    def __init__(self, warn: Callable[[str, str], None]) -> None:
        self._warn, self._names = warn, set[str]()

    def of(self, prefix: str, sums: list[dict[str, list[float]]]) -> Metrics:
        """Takes each process's totals and counts."""
        means: Metrics = {}
        for name in dict.fromkeys(name for part in sums for name in part):
            if name in self._names or len(self._names) < MOST_NAMES:
                self._names.add(name)
                total, count = np.sum([part[name] for part in sums if name in part], axis=0)
                means[f"{prefix}/{name}"] = total / count
            else:
                self._warn("many names", _MANY_NAMES)
        return means


class BehaviorPolicy(NamedTuple):
    """What plays the next rollout, if that lags. Checkpoints hold these names."""

    params: dict[str, Tree]
    stats: Tree
    coefficients: dict[str, Array]
    """Only those that acting reads, so that a resumed run is free to have others."""
    key: Array


class PythonCollector:
    """A `Collector` for envs that Python steps. Each rollout goes on where the last one stopped.

    Such an env cannot be saved, so a resumed run resets its envs. The state is None, unless the
    config has `async_rollouts`: a rollout is then played with the variables and the key of the call
    before, which the state holds.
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
        lags: bool = False,
    ) -> None:
        self._stagger_steps, self._lags = stagger_steps, lags
        self._envs, self._validator, self._policy, self._mesh = envs, validator, policy, mesh
        self._rows = envs.count * processes.count()
        self._placement = placement = placement_for(policy, envs.count)
        self._actor = Actor(policy, placement, time, self._rows, envs.count)
        halves = envs.halves() if placement.on_accelerator else None
        self._groups = halves or [EnvGroup(envs, np.arange(envs.count))]
        self._order = np.argsort(np.concatenate([rows for _, rows in self._groups]))
        self._frames = None
        # A team's steps are moved afterwards, and one of several devices has no room for all.
        if placement.on_accelerator and not envs.agent_spec and len(mesh.local_devices) == 1:
            self._frames = FrameStore(mesh, time, self._order)
        params = jax.eval_shape(lambda: policy.init(jax.random.key(0)).params)
        self._to_trajectory = programs.Shared(
            functools.partial(_assemble, policy, lags=lags, rescore=placement.has_accelerator),
            compiler_options=compiler.for_many_calls(params, envs.count * time),
        )
        self.restart()

    def restart(self) -> None:
        """Makes the next `collect` reset the envs, as a new collector's does."""
        self._players = [Player(envs, rows, self._policy) for envs, rows in self._groups]
        self._means = MetricMeans(self._validator.warn)
        self._gatherer = InfoGatherer(self._mesh, self._validator.warn)
        self._next: tuple[Variables, Array] | None = None
        self._ahead: list[Recording] | None = None
        self._envs.failure = None

    def init(self, variables: Variables, key: Array) -> BehaviorPolicy | None:
        if not self._lags:
            return None
        return _behavior(variables, coefficients_read(self._policy, variables), key)

    def collect(
        self, variables: Variables, state: BehaviorPolicy | None, key: Array
    ) -> tuple[BehaviorPolicy | None, Trajectory, Metrics]:
        """Steps the envs, and returns the next state, the rollout and its metrics."""
        named = variables.coefficients.items()
        variables = variables.replace(coefficients={k: jnp.asarray(x) for k, x in named})
        acting = variables, key
        if self._lags:
            assert state, "With async_rollouts, collect needs the state from init or its last call."
            held = {**variables.coefficients, **state.coefficients}
            acting = Variables(state.params, state.stats, variables.frozen, held), state.key
            state, self._next = _behavior(variables, state.coefficients, key), (variables, key)
        recordings, self._ahead = self._ahead, None
        loaded = None if recordings or self._envs.failure else self._actor.load(*acting)
        with processes.sharing_failures():
            self._envs.check_alive()
            recordings = self._play(*loaded) if loaded else recordings
        assert recordings
        return state, *self._trajectory(variables, recordings)

    def _collect_ahead(self, start_update: Callable[[], Future[Any]]) -> Future[Any]:
        """Plays the next `collect`'s rollout now. An env's error is left for that call to raise."""
        upcoming, self._next = self._next, None
        if not upcoming:
            raise ValueError(
                "async_rollouts is True, but would have no effect: the collector that replaces the "
                "task's own does not call that one's collect."
            )
        loaded = self._actor.load(*upcoming)  # First, or it would wait for the update.
        update = start_update()
        try:
            self._ahead = self._play(*loaded)
        except (Exception, SystemExit) as error:
            self._envs.failure = error
        return update

    def _describe(self) -> str:
        """Says who acts, for a run's plan. It is empty if there was no choice."""
        placement, notes = self._placement, []
        if placement.host:
            notes.append("on the host's CPU")
        elif placement.on_accelerator:
            groups = "two groups of envs in turn" if len(self._groups) > 1 else "all envs at once"
            notes.append(f"on the {placement.platform.upper()}, for {groups}")
        if self._lags:
            when = "in turns with" if placement.on_accelerator else "during"
            notes.append(f"{when} the update, with the weights from before it")
        return ", ".join(notes)

    def _play(self, weights: PackedVariables, key: Array, noise: Tree) -> list[Recording]:
        """Steps this process's envs. Seeds and noise are drawn for all, so that none are shared."""
        players, own = self._players, processes.own_share(self._rows)
        noise, names = jax.tree.map(lambda x: x[:, own], noise), self._gatherer.start_rollout()
        with self._envs.stepping():
            if players[-1].view is None:
                self._reset(key, own)
            recordings, turns = [], []
            for player in players:
                player.envs.gather_info(names)
                frames = self._frames.blank(player.view.observation) if self._frames else None
                recordings.append(Recording(player.memory, frames))
                turns.append(player.play(self._actor, weights, noise, recordings[-1]))
            for _ in itertools.zip_longest(*turns):
                pass
        return recordings

    def _reset(self, key: Array, own: slice) -> None:
        seeds, agents = np.array(env_seeds(key, self._rows)[own]), self._envs.num_agents
        views = [envs.reset(seeds[rows].tolist()) for envs, rows in self._groups]
        if len({view.action_mask is None for view in views}) > 1:
            with faults.naming(self._envs.name):
                raise EnvFault(faults.MISSING_MASK)
        for player, view in zip(self._players, views, strict=True):
            if self._stagger_steps:
                lengths = first_lengths(self._stagger_steps, self._rows // agents)
                player.envs.stagger(lengths.repeat(agents)[own][player.rows].tolist())
            player.view = view

    def _trajectory(
        self, variables: Variables, recordings: list[Recording]
    ) -> tuple[Trajectory, Metrics]:
        stacked, first_memory = self._joined([(x.steps, x.first_memory) for x in recordings])
        mask, kept = stacked[2].mask, None
        if self._frames:
            frames = [vars(x).pop("frames") for x in recordings]
            kept = self._frames.observations(frames, [end for x in recordings for end in x.ends])
        (views, choices, outcomes), first_memory, kept = sharding.join_rows(
            (stacked, first_memory, kept), self._mesh
        )
        observation, next_observation = kept or (views.observation, outcomes.next_observation)
        steps = Steps(
            observation=observation,
            action=choices.action,
            reward=outcomes.reward,
            next_observation=next_observation,
            terminated=outcomes.terminated,
            truncated=outcomes.truncated,
            info={},
            extras=choices,
        )
        trajectory, metrics = self._to_trajectory(
            variables, steps, outcomes.mask, first_memory, views.action_mask
        )
        trajectory = trajectory.replace(
            observation=observation,
            next_observation=next_observation,
            info=self._gatherer.info(self._infos(recordings), mask),
        )
        episodes = [episode for x in recordings for episode in x.episodes]
        counted = processes.gather((int((~mask).sum()), _sums(episodes)))
        idle = "rollout/absent_steps" if self._envs.agent_spec else "rollout/reset_steps"
        metrics |= {idle: sum(count for count, _ in counted)}
        return trajectory, metrics | self._episode_metrics([sums for _, sums in counted])

    def _joined(self, groups: Sequence[Tree]) -> Tree:
        """Puts the groups' rows in the order of the envs."""
        if len(groups) == 1:
            return groups[0]
        return jax.tree.map(lambda *xs: np.concatenate(xs)[self._order], *groups)

    def _infos(self, recordings: list[Recording]) -> Sequence[Columns]:
        if len(recordings) == 1:
            return recordings[0].infos
        sizes = [len(rows) for _, rows in self._groups]
        steps = (infos.joined(x, sizes) for x in zip(*(x.infos for x in recordings), strict=True))
        return [{name: x[self._order] for name, x in step.items()} for step in steps]

    def _episode_metrics(self, sums: list[dict[str, list[float]]]) -> Metrics:
        metrics: Metrics = {"episode/return": np.nan, "episode/length": np.nan}
        metrics |= self._means.of("episode", sums)
        return metrics | {"episode/count": sum(part.get("length", [0, 0])[1] for part in sums)}


def _behavior(variables: Variables, coefficients: Collection[str], key: Array) -> BehaviorPolicy:
    named = {name: jnp.asarray(variables.coefficients[name]) for name in coefficients}
    return BehaviorPolicy(variables.params, variables.stats, named, key)


def _assemble(*arguments: Any, **options: Any) -> tuple[Trajectory, Metrics]:
    """Makes a trajectory without its observations, which a program would copy to return."""
    trajectory, metrics = make_trajectory(*arguments, **options)
    return trajectory.replace(observation=None, next_observation=None), metrics


def _sums(episodes: list[Episode]) -> dict[str, list[float]]:
    """Returns each metric's sum, and the number of episodes that have it."""
    if not episodes:
        return {}
    _, returns, lengths, infos = zip(*episodes, strict=True)
    own = {"return": [sum(returns), len(episodes)], "length": [sum(lengths), len(episodes)]}
    given = {name: x[~np.isnan(x)] for name, x in columns(infos).items() if name not in own}
    return own | {name: [float(x.sum()), len(x)] for name, x in given.items()}
