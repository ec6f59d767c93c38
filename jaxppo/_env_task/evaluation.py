"""Scores a policy over whole episodes."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxppo import masked
from jaxppo._config.fields import NON_NEGATIVE, POSITIVE, Checked, setting
from jaxppo._devices import programs
from jaxppo._env_task.agent import Agent
from jaxppo._env_task.team import grouping_of
from jaxppo._python_envs import (
    Actor,
    AgentGrouping,
    Episode,
    ObservationValidator,
    PythonEnvs,
    Tally,
    View,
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
    agent_spec_of,
    logged_info,
    observed_like,
    open_env,
    reset_batch,
    step_batch,
    validator_for,
)
from jaxppo.networks import NO_CHOICE, ActorCritic
from jaxppo.rollout import SteppedJaxEnvs, check_choice, env_seeds
from jaxppo.rollout import observation_checks as _suspects
from jaxppo.types import Array, Tree, Variables

_HOST_ROWS = 16
_COMPILED_ROWS = 1024
_ROUNDING = 1e-5
_MASK_IN_ENV = "Evaluate it in an env that gives masks."
MOST_EPISODES = 10_000_000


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
    episodes: int = setting(10, "How many episodes to play.", POSITIVE, most=MOST_EPISODES)
    seed: int = setting(0, "Seeds the envs and any sampling.", NON_NEGATIVE)
    deterministic: bool = setting(True, "Take the likeliest action, not a sample.")
    max_steps: int = setting(100_000, "Cut an episode short after this many steps.", POSITIVE)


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
) -> Iterator[Callable[[Agent], Scores]]:
    """Gives a function that scores agents of one policy, and compiles only once."""
    count = min(settings.episodes, _HOST_ROWS)
    with open_env(env, count, once=once, kwargs=kwargs, grouping=grouping) as opened:
        check_same_spaces(policy, opened)
        validator = validator_for(env, opened, once)
        _check_same_bounds(policy, opened, validator)
        if isinstance(opened, PythonEnvs):
            play = functools.partial(score_on_host, opened, settings)
        elif agent_spec_of(opened):
            stepped = SteppedJaxEnvs(opened, min(settings.episodes, _COMPILED_ROWS))
            play = functools.partial(score_on_host, stepped, settings)
        else:
            unseeded = settings.replace(seed=0)
            compiled = programs.Shared(
                functools.partial(_play, policy, opened, validator, unseeded),
                depends_on=("evaluation", policy, opened, unseeded),
            )
            play = functools.partial(_score_compiled, compiled, validator, settings)
        yield lambda agent: _reviewed(play(agent), validator, settings)


def _reviewed(
    scores: Scores, validator: ObservationValidator, settings: EvaluationSettings
) -> Scores:
    if not np.isfinite(scores.returns).all():
        validator.warn("evaluation's reward", "a reward was NaN or infinite, and so is the score.")
    # Whoever sets max_steps expects the cut.
    if settings.max_steps == EvaluationSettings.max_steps and not scores.finished.all():
        validator.warn(
            "evaluation cut",
            f"{np.sum(~scores.finished)} of {settings.episodes} episodes had not ended after "
            f"{settings.max_steps:,} steps, and evaluation cut them there. Their returns are only "
            "those so far. Give the env a time limit.",
        )
    return scores


def _check_same_bounds(
    policy: ActorCritic, env: Env | PythonEnvs, validator: ObservationValidator
) -> None:
    ours, theirs = policy.action_space, env.action_space

    def compare(leaf: Any, other: Any) -> None:
        if hasattr(leaf, "low") and not np.allclose([leaf.low, leaf.high], [other.low, other.high]):
            clause = f"the action space is {theirs}, but the agent acts in {ours}."
            room = _ROUNDING * (1 + np.minimum(abs(leaf.low), abs(leaf.high)).clip(0, 1e30))
            if (leaf.low + room < other.low).any() or (leaf.high - room > other.high).any():
                advice = "The env would get actions outside its space: rescale or clip them in it."
                raise ValueError(faults.sentence(validator.env, f"{clause} {advice}"))
            validator.warn("action bounds", clause)

    spaces.map_leaves(compare, ours, spaces.map_leaves(lambda leaf: leaf, theirs))


def check_same_spaces(policy: ActorCritic, env: Env | PythonEnvs) -> None:
    def layout(space: Any) -> Any:
        return spaces.map_leaves(
            lambda leaf: leaf.shape if hasattr(leaf, "low") else str(leaf).split(", dtype")[0],
            space,
        )

    for name in ("observation_space", "action_space"):
        ours, theirs = getattr(policy, name), getattr(env, name)
        if layout(ours) != layout(theirs):
            raise ValueError(f"The agent's {name} is {ours}, but the env's is {theirs}.")


def _score_compiled(
    play: Callable[..., Tree],
    validator: ObservationValidator,
    settings: EvaluationSettings,
    agent: Agent,
) -> Scores:
    variables, key, chunks = agent.variables, jax.random.key(settings.seed), []
    agent._check_masked(None, _MASK_IN_ENV)
    for index in range(-(-settings.episodes // _COMPILED_ROWS)):
        *results, stuck, observation_checks = jax.device_get(play(variables, key, index))
        _suspects.report(validator, observation_checks)
        chunks.append((*results, stuck))
    *results, stuck = jax.tree.map(lambda *xs: np.concatenate(xs)[: settings.episodes], *chunks)
    if stuck.any():
        raise ValueError(NO_CHOICE)
    return Scores(*results)


def _play(
    policy: ActorCritic,
    env: Env,
    validator: ObservationValidator,
    settings: EvaluationSettings,
    variables: Variables,
    key: Array,
    chunk: Array,
) -> Tree:
    """Plays one episode in each of a batch of envs."""
    rows = min(settings.episodes, _COMPILED_ROWS)
    reset_key, key = jax.random.split(jax.random.fold_in(key, chunk))
    state, observation = reset_batch(env, jax.random.split(reset_key, rows))
    _suspects.check_layout(validator, observation)
    look = functools.partial(_suspects.out_of_bounds, validator.space, finite=True)

    def advance(state: Tree, observation: Tree, memory: Tree, time: Array) -> Tree:
        keys = jax.random.split(jax.random.fold_in(key, time), rows + 1)
        act_key = None if settings.deterministic else keys[-1]
        action, memory = policy.act(variables, observation, memory, None, act_key)
        return step_batch(env, state, action, keys[:-1]), memory

    def one_step(carry: Tree) -> Tree:
        (state, observation, memory, time), so_far = carry
        returns, lengths, finished, info, stuck, observation_checks = so_far
        mask = policy.action_mask(observation, None)
        if mask is not None:
            stuck |= policy.action_head.leaves_no_choice(mask) & ~finished
        step, memory = advance(state, observation, memory, time)
        shown = observed_like(step.observation, observation, env)
        return (step.state, shown, memory, time + 1), (
            returns + jnp.where(finished, 0, step.reward),
            lengths + ~finished,
            finished | step.terminated | step.truncated,
            {name: jnp.where(finished, x, step.info[name]) for name, x in info.items()},
            stuck,
            _suspects.first_of(observation_checks, look(observation, ~finished)),
        )

    playing = state, observation, policy.blank_memory(rows), jnp.zeros((), jnp.int32)
    zeros, no = jnp.zeros(rows, jnp.float32), jnp.zeros(rows, bool)
    info = dict.fromkeys(logged_info(jax.eval_shape(advance, *playing)[0].info), zeros)
    return jax.lax.while_loop(
        lambda carry: (carry[0][3] < min(settings.max_steps, 2**31 - 1)) & ~carry[1][2].all(),
        one_step,
        (playing, (zeros, zeros.astype(jnp.int32), no, info, no, look(observation, no))),
    )[1]


def score_on_host(
    envs: PythonEnvs,
    settings: EvaluationSettings,
    agent: Agent,
    watch: Callable[[View], None] | None = None,
) -> Scores:
    """Plays in rounds. In each, every env starts afresh and only its first episode counts.

    `watch` gets each view in which the agent acts, before the envs move on.
    """
    all_rows = settings.episodes * envs.seats
    seeds = env_seeds(jax.random.key(settings.seed), all_rows + envs.count)
    act = _actor(agent, envs, settings, watch)
    episodes: list[Episode] = []
    finished: list[bool] = []
    for first in range(0, all_rows, envs.count):
        rows, tally = range(0, min(envs.count, all_rows - first), envs.seats), Tally(envs.count)
        played = transitions(envs, act, agent.action_space, seeds[first : first + envs.count])
        ended: dict[int, Episode] = {}
        for _, transition in zip(range(settings.max_steps), played, strict=False):
            ended = {x.row: x for x in tally.add(transition.outcome) if x.row in rows} | ended
            if len(ended) == len(rows):
                break
        cut = {row: Episode(row, *tally.so_far(row, envs.seats), {}) for row in rows}
        episodes += (cut | ended).values()
        finished += [row in ended for row in rows]
    _, returns, lengths, infos = zip(*episodes, strict=True)
    return Scores(np.array(returns), np.array(lengths), np.array(finished), columns(infos))


def _actor(
    agent: Agent,
    envs: PythonEnvs,
    settings: EvaluationSettings,
    watch: Callable[[View], None] | None,
) -> Actor:
    """Unlike `agent.step`, it names the env in errors, and excuses the rows that are resetting."""
    policy, variables = agent.policy, Variables(agent._weights.params, agent._weights.stats)
    random = None if settings.deterministic else np.random.default_rng(settings.seed)
    # The env has been held to its own space. The agent's may have another type.
    validator = ObservationValidator(policy.observation_space, envs.name or None, None, strict=True)

    def act(view: View, memory: Tree, ended: np.ndarray) -> tuple[Tree, Tree]:
        if not (envs.agent_spec and envs.agent_spec.masked):  # Those rows hold their masks.
            agent._check_masked(view.action_mask, _MASK_IN_ENV)
        check_choice(policy, envs, view)
        with naming(validator.env):
            observation = validator.validate(
                spaces.as_arrays(validator.space, view.observation), envs.resetting
            )
        if watch:
            watch(view)
        if memory is None:
            memory = policy.blank_memory(envs.count)
        elif ended.any():
            memory = masked.zero_out(memory, jnp.asarray(~ended))
        bits = None if random is None else random.integers(2**32, size=2, dtype=np.uint32)
        action, after = _act(policy, variables, observation, memory, view.action_mask, bits)
        if envs.agent_spec and np.any(absent := envs.resetting):  # They keep their memory.
            after = jax.tree.map(
                functools.partial(jnp.where, np.reshape(absent, (-1, 1))), memory, after
            )
        return action, after

    return act


@functools.partial(jax.jit, static_argnums=0)
def _act(
    policy: ActorCritic, variables: Variables, observation: Tree, memory: Tree, mask: Any, bits: Any
) -> tuple[Tree, Tree]:
    key = None if bits is None else jax.random.wrap_key_data(bits, impl="threefry2x32")
    return policy.act(variables, observation, memory, mask, key)
