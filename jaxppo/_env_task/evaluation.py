"""Scores a policy over whole episodes."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box

from jaxppo._backends import backend
from jaxppo._config.fields import NON_NEGATIVE, POSITIVE, Checked, setting
from jaxppo._devices import programs
from jaxppo._devices.entry_point import entry_point
from jaxppo._env_task.agent import Agent, keep_inactive_memory
from jaxppo._env_task.team import grouping_of
from jaxppo._python_envs import (
    Actor,
    AgentGrouping,
    Episode,
    EpisodeTracker,
    ObservationValidator,
    PolicyInput,
    PythonEnvs,
    columns,
    faults,
    naming,
    spaces,
    transitions,
)
from jaxppo._utils.messages import Once
from jaxppo.envs import (
    Env,
    EnvLike,
    RslRlEnvs,
    agent_spec_of,
    logged_info,
    observed_like,
    open_env,
    reset_batch,
    step_batch,
    traced,
    validator_for,
)
from jaxppo.networks import EMPTY_MASK_MESSAGE, ActorCritic
from jaxppo.rollout import (
    SteppedJaxEnvs,
    check_choice,
    env_seeds,
    observation_checks,
    placement_for,
)
from jaxppo.types import Array, Tree, Variables

_HOST_ROWS = 16
_COMPILED_ROWS = 1024
_ROUNDING = 1e-5
_MASK_IN_ENV = "Evaluate it in an env that gives masks."
_IMAGE_LAYOUT = (
    " An agent from from_sb3 takes images as the env in PPO.load(path, env) gives them, and with "
    "their channels first if the model has no env."
)
MAX_EPISODES = 10_000_000


@dataclasses.dataclass(frozen=True)
class Scores:
    """The result of `evaluate`. Each array has an entry for each episode."""

    returns: np.ndarray
    lengths: np.ndarray
    finished: np.ndarray
    """False where `max_steps` cut the episode short."""
    info: dict[str, np.ndarray]
    """The numbers in `info` on each episode's last step, or NaN where an episode lacks one."""

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    @property
    def std_return(self) -> float:
        return float(np.std(self.returns))

    @property
    def mean_length(self) -> float:
        return float(np.mean(self.lengths))


@dataclasses.dataclass(frozen=True)
class EvaluationSettings(Checked):
    episodes: int = setting(10, "How many episodes to play.", POSITIVE, most=MAX_EPISODES)
    seed: int = setting(0, "Seeds the envs and any sampling.", NON_NEGATIVE)
    deterministic: bool = setting(True, "Take the likeliest action, not a sample.")
    max_steps: int = setting(100_000, "Cut an episode short after this many steps.", POSITIVE)


@entry_point()
def evaluate(
    agent: Agent,
    env: EnvLike,
    episodes: int = EvaluationSettings.episodes,
    *,
    seed: int = EvaluationSettings.seed,
    deterministic: bool = EvaluationSettings.deterministic,
    max_steps: int = EvaluationSettings.max_steps,
    env_kwargs: Mapping[str, Any] = MappingProxyType({}),
) -> Scores:
    """Plays exactly `episodes` episodes in `env`, which takes the forms that `Config.env` does.

    Each parallel env plays a fixed share, so short episodes are not over-counted. An episode is
    cut short after `max_steps` steps. With many agents, its return is the mean of theirs.
    """
    if not isinstance(agent, Agent):
        raise TypeError(
            f"evaluate takes an Agent, not a {type(agent).__name__}: use result.agent or "
            "jaxppo.load(run_dir). A language model has its own agent.evaluate(prompts)."
        )
    settings = EvaluationSettings(episodes, seed, deterministic, max_steps)
    with open_evaluator(
        agent.policy, env, settings, Once(), env_kwargs, grouping_of(agent)
    ) as score:
        return score(agent)


@contextlib.contextmanager
def open_evaluator(
    policy: ActorCritic,
    env: EnvLike,
    settings: EvaluationSettings,
    once: Once,
    kwargs: Mapping[str, Any],
    grouping: AgentGrouping,
    made: Env | None = None,
) -> Iterator[Callable[[Agent], Scores]]:
    """Yields a function that scores agents of one policy, and compiles only once.

    `made` is the JAX env that `env` has given already. Using it saves tracing another.
    """
    count = min(settings.episodes, _HOST_ROWS)
    opening = open_env(env, count, once=once, kwargs=kwargs, grouping=grouping)
    with opening if made is None else contextlib.nullcontext(made) as opened:
        if isinstance(opened, RslRlEnvs):
            opened.observe_as(policy.observation_space)
        check_same_spaces(policy, opened)
        validator = validator_for(env, opened, once)
        _check_same_bounds(policy, opened, validator)
        if isinstance(opened, PythonEnvs):
            play: Any = functools.partial(score_on_host, opened, settings)
            if isinstance(opened, RslRlEnvs):  # Or its seed would also be the training env's.
                play = opened.tensors.keeping_generators()(play)
        elif agent_spec_of(opened):
            stepped = SteppedJaxEnvs(opened, min(settings.episodes, _COMPILED_ROWS))
            play = functools.partial(score_on_host, stepped, settings)
        else:
            rollout = functools.partial(_play, policy, opened, validator, settings)
            play = functools.partial(_score_compiled, programs.Shared(rollout), validator, settings)
        yield lambda agent: _warn_if_unreliable(play(agent), validator, settings)


def _warn_if_unreliable(
    scores: Scores, validator: ObservationValidator, settings: EvaluationSettings
) -> Scores:
    if not np.isfinite(scores.returns).all():
        validator.warn("evaluation's reward", "a reward was NaN or infinite, and so is the score.")
    # Whoever sets max_steps expects the truncation.
    if settings.max_steps == EvaluationSettings.max_steps and not scores.finished.all():
        validator.warn(
            "evaluation truncated",
            f"{np.sum(~scores.finished)} of {settings.episodes} episodes had not ended after "
            f"{settings.max_steps:,} steps, and evaluation cut them there. Their returns are only "
            "those so far. Give the env a time limit.",
        )
    return scores


def _check_same_bounds(
    policy: ActorCritic, env: Env | PythonEnvs, validator: ObservationValidator
) -> None:
    """Refuses action bounds that are wider than the env's, and warns of narrower ones."""
    ours, theirs = policy.action_space, env.action_space

    def compare(leaf: Any, other: Any) -> None:
        if not isinstance(leaf, Box) or np.allclose([leaf.low, leaf.high], [other.low, other.high]):
            return
        clause = f"the action space is {theirs}, but the agent acts in {ours}."
        room = _ROUNDING * (1 + np.minimum(abs(leaf.low), abs(leaf.high)).clip(0, 1e30))
        if (leaf.low + room < other.low).any() or (leaf.high - room > other.high).any():
            advice = "The env would get actions outside its space: rescale or clip them in it."
            raise ValueError(faults.sentence(validator.env, f"{clause} {advice}"))
        validator.warn("action bounds", clause)

    spaces.map_leaves(compare, ours, spaces.map_leaves(lambda leaf: leaf, theirs))


def check_same_spaces(policy: ActorCritic, env: Env | PythonEnvs) -> None:
    """Refuses an env whose spaces differ from the policy's in more than dtypes and Box bounds."""
    for name in ("observation_space", "action_space"):
        check_same_space(name, getattr(policy, name), getattr(env, name))


def check_same_space(name: str, agents: Any, envs: Any) -> None:
    def layout(leaf: Any) -> Any:
        return leaf.shape if isinstance(leaf, Box) else spaces.to_json(leaf) | {"dtype": None}

    if spaces.map_leaves(layout, agents) != spaces.map_leaves(layout, envs):
        pairs = zip(spaces.leaves(agents), spaces.leaves(envs), strict=False)
        transposed = any(
            x.shape != y.shape and sorted(x.shape) == sorted(y.shape) for x, y in pairs
        )
        advice = _IMAGE_LAYOUT * transposed
        raise ValueError(f"The agent's {name} is {agents}, but the env's is {envs}.{advice}")


def _score_compiled(
    play: Callable[..., Tree],
    validator: ObservationValidator,
    settings: EvaluationSettings,
    agent: Agent,
) -> Scores:
    variables, key, chunks = agent.variables, jax.random.key(settings.seed), []
    agent._check_masked(None, _MASK_IN_ENV)
    for index in range(-(-settings.episodes // _COMPILED_ROWS)):
        totals = jax.device_get(play(variables, key, index))
        observation_checks.report(validator, totals.invalid_observations)
        chunks.append(totals._replace(invalid_observations=None))
    totals = jax.tree.map(lambda *xs: np.concatenate(xs)[: settings.episodes], *chunks)
    if totals.had_empty_mask.any():
        raise ValueError(EMPTY_MASK_MESSAGE)
    return Scores(totals.returns, totals.lengths, totals.finished, totals.info)


class _Totals(NamedTuple):
    """What compiled evaluation accumulates for each env. The first four are those of `Scores`."""

    returns: Array
    lengths: Array
    finished: Array
    info: dict[str, Array]
    had_empty_mask: Array
    invalid_observations: Tree


def _play(
    policy: ActorCritic,
    env: Env,
    validator: ObservationValidator,
    settings: EvaluationSettings,
    variables: Variables,
    key: Array,
    chunk: Array,
) -> _Totals:
    """Plays one episode in each of a batch of envs."""
    env, rows = traced(env), min(settings.episodes, _COMPILED_ROWS)
    reset_key, key = jax.random.split(jax.random.fold_in(key, chunk))
    state, observation = reset_batch(env, jax.random.split(reset_key, rows))
    observation_checks.check_layout(validator, observation)
    find_invalid = functools.partial(observation_checks.out_of_bounds, validator.space, finite=True)

    def advance(state: Tree, observation: Tree, memory: Tree, time: Array) -> Tree:
        keys = jax.random.split(jax.random.fold_in(key, time), rows + 1)
        act_key = None if settings.deterministic else keys[-1]
        action, memory = policy.act(variables, observation, memory, None, act_key)
        return step_batch(env, state, action, keys[:-1]), memory

    def is_running(carry: Tree) -> Array:
        (*_, time), totals = carry
        return (time < min(settings.max_steps, 2**31 - 1)) & ~totals.finished.all()

    def one_step(carry: Tree) -> Tree:
        (state, observation, memory, time), totals = carry
        returns, lengths, finished, info, had_empty_mask, invalid = totals
        mask = policy.action_mask(observation, None)
        if mask is not None:
            had_empty_mask |= policy.action_head.allows_no_action(mask) & ~finished
        step, memory = advance(state, observation, memory, time)
        next_observation = observed_like(step.observation, observation, env)
        return (step.state, next_observation, memory, time + 1), _Totals(
            returns + jnp.where(finished, 0, step.reward),
            lengths + ~finished,
            finished | step.terminated | step.truncated,
            {name: jnp.where(finished, x, step.info[name]) for name, x in info.items()},
            had_empty_mask,
            observation_checks.first_of(invalid, find_invalid(observation, ~finished)),
        )

    start = state, observation, policy.blank_memory(rows), jnp.zeros((), jnp.int32)
    zeros, no = jnp.zeros(rows, jnp.float32), jnp.zeros(rows, bool)
    info = dict.fromkeys(logged_info(jax.eval_shape(advance, *start)[0].info), zeros)
    totals = _Totals(zeros, zeros.astype(jnp.int32), no, info, no, find_invalid(observation, no))
    return jax.lax.while_loop(is_running, one_step, (start, totals))[1]


def score_on_host(
    envs: PythonEnvs,
    settings: EvaluationSettings,
    agent: Agent,
    watch: Callable[[PolicyInput], None] | None = None,
) -> Scores:
    """Scores an agent in envs that Python steps. In each round, every env plays one new episode.

    `watch` gets each view in which the agent acts, before the envs move on.
    """
    all_rows = settings.episodes * envs.num_agents
    seeds = env_seeds(jax.random.key(settings.seed), all_rows + envs.count)
    act = _actor(agent, envs, settings, watch)
    episodes: list[Episode] = []
    finished: list[bool] = []
    for first in range(0, all_rows, envs.count):
        rows = range(0, min(envs.count, all_rows - first), envs.num_agents)
        tracker = EpisodeTracker(envs.count)
        played = transitions(envs, act, agent.action_space, seeds[first : first + envs.count])
        ended: dict[int, Episode] = {}
        for _, transition in zip(range(settings.max_steps), played, strict=False):
            ended = {x.row: x for x in tracker.add(transition.outcome) if x.row in rows} | ended
            if len(ended) == len(rows):
                break
        truncated = {row: Episode(row, *tracker.so_far(row, envs.num_agents), {}) for row in rows}
        episodes += (truncated | ended).values()
        finished += [row in ended for row in rows]
    _, returns, lengths, infos = zip(*episodes, strict=True)
    return Scores(np.array(returns), np.array(lengths), np.array(finished), columns(infos))


def _actor(
    agent: Agent,
    envs: PythonEnvs,
    settings: EvaluationSettings,
    watch: Callable[[PolicyInput], None] | None,
) -> Actor:
    """Returns a form of `agent.step` that names the env in errors and skips resetting rows."""
    policy = agent.policy
    if host := placement_for(policy, envs.count).host:
        agent = agent._on_device(host)
    random = None if settings.deterministic else np.random.default_rng(settings.seed)
    # Observations were validated against the env's space. The agent's may have another dtype.
    validator = ObservationValidator(policy.observation_space, envs.name or None, None, strict=True)

    def act(view: PolicyInput, memory: Tree, ended: np.ndarray) -> tuple[Tree, Tree]:
        if not (envs.agent_spec and envs.agent_spec.masked):  # Those rows hold their masks.
            agent._check_masked(view.action_mask, _MASK_IN_ENV)
        check_choice(policy, envs, view)
        with naming(validator.env):
            observation = validator.validate(
                spaces.as_arrays(validator.space, view.observation), envs.resetting
            )
        if watch:
            watch(view)
        with _on_host(host) if host else contextlib.nullcontext():
            memory = agent._memory(memory, envs.count, ended if ended.any() else None)
            action, after = agent._act_on_batch(observation, memory, view.action_mask, random)
        return action, keep_inactive_memory(envs, memory, after)

    return act


@contextlib.contextmanager
def _on_host(host: jax.Device) -> Iterator[None]:
    with backend.assume("cpu"), jax.default_device(host):
        yield
