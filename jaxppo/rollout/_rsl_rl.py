"""The collector for rsl_rl's `VecEnv`, whose tensors stay on their device."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxppo import masked
from jaxppo._backends import backend, compiler
from jaxppo._backends.quick_call import quick_call
from jaxppo._devices import processes, programs, sharding, shared_card
from jaxppo._python_envs import ObservationValidator, naming
from jaxppo.envs import EnvLog, Packed, RslRlEnvs, without_gradients
from jaxppo.networks import ActorCritic, blank
from jaxppo.rollout._actor import PackedVariables
from jaxppo.rollout._compiled import episode_metrics
from jaxppo.rollout._python import MetricMeans, env_seeds
from jaxppo.rollout._scan import Steps
from jaxppo.rollout._stagger import first_lengths
from jaxppo.rollout._trajectories import Choice, choose, draw_noise, make_trajectory
from jaxppo.types import Array, Metrics, Trajectory, Tree, Variables

_COUNTER = "common_step_counter"  # The curricula of Isaac Lab and mjlab follow it.
_INTERRUPTED = (
    "an evaluation has played in the training simulator, so training starts new episodes. If that "
    "happens often, it never sees an episode's later steps. Evaluate in a second simulator."
)


class _Acting(NamedTuple):
    """What each step's program updates in place."""

    time: Array
    memory: Tree
    choices: Choice
    """`[rows, time, ...]`."""


class _Episodes(NamedTuple):
    tally: Array
    """The return and length so far of each env's episode, `[rows, 2]`."""
    cut: Array
    """The steps left until a first episode is one that is not logged, or else infinity."""


class RslRlCollector:
    """A `Collector` that acts on the env's own device. Each rollout goes on from the last one.

    A simulator cannot be saved, so a resumed run starts new episodes. The state is the simulator's
    `common_step_counter`, which is -1 before the first rollout, or None if it has no such number.
    """

    traceable = False

    def __init__(
        self,
        envs: RslRlEnvs,
        validator: ObservationValidator,
        policy: ActorCritic,
        time: int,
        mesh: Mesh,
        *,
        stagger_steps: int = 0,
    ) -> None:
        self._envs, self._validator, self._policy, self._mesh = envs, validator, policy, mesh
        self._time, self._stagger_steps = time, stagger_steps
        self._rows = envs.count * processes.count()
        self._own = processes.own_share(self._rows)
        with naming(envs.name):
            self._device = envs.tensors.jax_device()
        platform, params = self._device.platform, jax.eval_shape(policy.init, jax.random.key(0))
        options = functools.partial(compiler.for_many_calls, params.params)

        def on_device(function: Any) -> Any:
            def assuming(*arguments: Tree) -> Tree:
                with backend.assume(platform):
                    return function(policy, *arguments)

            return assuming

        start = functools.partial(_start, time=time, rows=self._rows, own=self._own)
        for_acting = options(envs.count, on_host=platform == "cpu")
        self._start = programs.Shared(on_device(start), compiler_options=for_acting)
        self._act = quick_call(
            on_device(_act), for_acting, on_cpu=platform == "cpu", fetch=envs.tensors.on_host
        )
        # An accelerator rounds otherwise for a step's few rows than for a minibatch.
        rescore = platform != "cpu" or not backend.on_cpu()
        self._assemble = programs.Shared(
            functools.partial(_assemble, policy, rescore),
            compiler_options=options(envs.count * time),
        )
        self.restart()

    def restart(self) -> None:
        """Makes the next `collect` start new episodes, as a new collector's does."""
        self._latest: Packed | None = None
        self._means = MetricMeans(self._validator.warn)

    def init(self, variables: Variables, key: Array) -> Array | None:
        has_counter = isinstance(getattr(self._envs.simulator, _COUNTER, None), int)
        return jnp.int32(-1) if has_counter else None

    def collect(
        self, variables: Variables, state: Array | None, key: Array
    ) -> tuple[Array | None, Trajectory, Metrics]:
        """Steps the envs, and returns the state, the rollout and its metrics."""
        named = variables.coefficients.items()
        variables = variables.replace(coefficients={k: jnp.asarray(x) for k, x in named})
        weights, key = jax.device_put(sharding.local_copy((variables, key)), self._device)
        if self._latest and self._envs.is_interrupted:
            self._validator.warn("interrupted", _INTERRUPTED)
            self._latest = None
        is_first, log = self._latest is None, EnvLog(self._envs.tensors)
        with processes.sharing_failures():
            cut = self._begin(key, state) if is_first else None
            with without_gradients():
                played = self._play(weights, key, log)
        if is_first:
            fresh = _Episodes(np.zeros((self._envs.count, 2), np.float32), cut)  # type: ignore[arg-type]
            self._episodes = sharding.join_rows(fresh, self._mesh)
        played = sharding.join_rows(played, self._mesh)
        episodes, trajectory, metrics = self._assemble(variables, self._episodes, *played)
        self._episodes = jax.device_put(episodes, sharding.by_row(self._mesh))
        if state is not None:
            state = jnp.full_like(state, getattr(self._envs.simulator, _COUNTER))
        return state, trajectory, metrics | self._means.of("env", processes.gather(log.sums()))

    def _describe(self) -> str:
        is_elsewhere = self._device.platform != backend.platform()
        return f"on the {self._device.platform.upper()}, beside the env" * is_elsewhere

    def _begin(self, key: Array, counter: Array | None) -> np.ndarray:
        """Starts the first episodes, and returns their `_Episodes.cut`."""
        envs, seed = self._envs, env_seeds(key, self._rows)[self._own.start]
        if counter is not None and int(counter) >= 0:
            setattr(envs.simulator, _COUNTER, int(counter))
        # A needless reset would count as a failure in a terrain's curriculum.
        self._latest, under_way = envs.begin(seed, reset=bool(envs.under_way().any()))
        self._memory = jax.device_put(self._policy.blank_memory(envs.count), self._device)
        shared_card.warn_if_taken(self._device)
        cut = np.full(envs.count, np.inf)
        if self._stagger_steps and envs.has_clock:
            steps = min(self._stagger_steps, int(envs.max_episode_length.max()))
            # Shuffled, because an env's index also chooses its terrain.
            lengths = np.random.default_rng(seed).permutation(first_lengths(steps, envs.count))
            cut = envs.shorten(lengths)
        return np.where(under_way, 0, cut).astype(np.float32)

    def _play(self, variables: Variables, key: Array, log: EnvLog) -> Tree:
        """Returns the last four arguments of `_assemble`, for this process's envs."""
        envs, tensors, first_memory = self._envs, self._envs.tensors, self._memory
        acting, noise = self._start(variables, key, first_memory)
        packs: list[Any] = [self._latest]
        lasts, weights = [], PackedVariables.of(variables)
        for _ in range(self._time):
            acting, action = self._act(acting, weights, noise, packs[-1].map(tensors.to_jax))
            stepped = envs.advance(tensors.from_jax(action()))
            log.add(stepped.log)
            # Without an episode's last observation, the one before it stands in.
            lasts.append(stepped.final or packs[-1])
            packs.append(stepped.packed)
        self._latest, self._memory = packs[-1], acting.memory
        # Kept, because a card may not have read them yet.
        self._stacks = [
            jax.tree.map(lambda *steps: tensors.library.stack(steps, axis=1), *x)
            for x in (packs, lasts)
        ]
        return *jax.tree.map(tensors.to_jax, self._stacks), acting.choices, first_memory


def _start(
    policy: ActorCritic,
    variables: Variables,
    key: Array,
    memory: Tree,
    *,
    time: int,
    rows: int,
    own: slice,
) -> tuple[_Acting, Tree]:
    """Also returns the rollout's noise. It is drawn for all processes, so that none is shared."""
    noise = jax.tree.map(lambda x: x[:, own], draw_noise(policy, variables, key, time, rows))
    inputs = blank(policy.observation_space, own.stop - own.start), memory
    first = jax.tree.map(lambda x: x[0], noise)
    _, choice = jax.eval_shape(functools.partial(choose, policy), variables, *inputs, first)
    choices = jax.tree.map(lambda x: jnp.zeros((len(x), time, *x.shape[1:]), x.dtype), choice)
    return _Acting(jnp.int32(0), jax.tree.map(jnp.copy, memory), choices), noise


def _act(
    policy: ActorCritic, acting: _Acting, weights: PackedVariables, noise: Tree, packed: Packed
) -> tuple[_Acting, Array]:
    time, memory = acting.time, masked.zero_out(acting.memory, ~jnp.logical_or(*packed.ends))
    observation = packed.observation(policy.observation_space)
    action, choice = choose(
        policy, weights.unpacked(), observation, memory, jax.tree.map(lambda x: x[time], noise)
    )
    choices = jax.tree.map(
        lambda old, new: jax.lax.dynamic_update_index_in_dim(old, new, time, 1),
        acting.choices,
        choice,
    )
    return _Acting(time + 1, choice.memory, choices), action


def _assemble(
    policy: ActorCritic,
    rescore: bool,
    variables: Variables,
    episodes: _Episodes,
    packs: Packed,
    lasts: Packed,
    choices: Choice,
    first_memory: Tree,
) -> tuple[_Episodes, Trajectory, Metrics]:
    """`packs` has one more step than the rollout: the one before it.

    `lasts` has the observation from which each step bootstraps if it ends an episode.
    """
    space = policy.observation_space
    before, after = packs.map(lambda x: x[:, :-1]), packs.map(lambda x: x[:, 1:])
    ended = jnp.logical_or(*after.ends)
    following = jax.tree.map(functools.partial(jnp.where, ended[..., None]), lasts, after)
    observation, true_next = before.observation(space), following.observation(space)
    steps = Steps(
        observation, choices.action, after.reward, true_next, *after.ends, info={}, extras=choices
    )
    first_memory = masked.zero_out(first_memory, ~jnp.logical_or(*before.ends)[:, 0])
    trajectory, metrics = make_trajectory(
        policy, variables, steps, jnp.ones_like(ended), first_memory, rescore=rescore
    )
    time, cut = ended.shape[1], episodes.cut[:, None]
    is_cut = (steps.truncated & jnp.isfinite(cut)) | (jnp.arange(1, time + 1) >= cut)
    is_first = jnp.arange(time) == ended.argmax(1, keepdims=True)
    tally, logged = episode_metrics(steps, episodes.tally, is_first & is_cut)
    episodes = _Episodes(tally, jnp.where(ended.any(1), jnp.inf, episodes.cut - time))
    return episodes, trajectory, metrics | logged
