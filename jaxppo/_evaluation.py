"""Scores a policy over whole episodes."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxppo._fields import NON_NEGATIVE, POSITIVE, Checked, setting
from jaxppo._host import spaces
from jaxppo._host.batch import HostEnvs
from jaxppo.agent import Agent
from jaxppo.envs._open import EnvLike, open_env
from jaxppo.envs._protocol import Env, reset_batch, step_batch, typed_like
from jaxppo.networks._policy import NO_CHOICE, ActorCritic
from jaxppo.rollout._host import env_seeds
from jaxppo.types import Array, Tree, Variables

_HOST_ROWS = 16
_COMPILED_ROWS = 1024


@dataclasses.dataclass(frozen=True)
class Scores:
    """The result of `evaluate`. Each array has an entry for each episode."""

    returns: np.ndarray
    lengths: np.ndarray
    finished: np.ndarray
    """False where `max_steps` cut the episode short."""
    info: dict[str, np.ndarray]
    """A JAX env's `info` on each episode's last step."""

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
class Trial(Checked):
    episodes: int = setting(10, "How many episodes to play.", POSITIVE)
    seed: int = setting(0, "Seeds the envs and any sampling.", NON_NEGATIVE)
    deterministic: bool = setting(True, "Take the likeliest action, not a sample.")
    max_steps: int = setting(100_000, "Cut an episode short after this many steps.", POSITIVE)


def evaluate(
    agent: Agent,
    env: EnvLike,
    episodes: int = Trial.episodes,
    *,
    seed: int = Trial.seed,
    deterministic: bool = Trial.deterministic,
    max_steps: int = Trial.max_steps,
) -> Scores:
    """Plays exactly `episodes` episodes in `env`, which takes the forms that `Config.env` does.

    Each parallel env plays a fixed share, so short episodes are not over-counted. An episode is
    cut short after `max_steps` steps.
    """
    if not isinstance(agent, Agent):
        raise TypeError(
            f"evaluate takes an Agent, not a {type(agent).__name__}: use result.agent or "
            "jaxppo.load(run_dir). A language model has its own agent.evaluate(prompts)."
        )
    trial = Trial(episodes, seed, deterministic, max_steps)
    with open_evaluator(agent._policy, env, trial) as score:
        return score(agent)


@contextlib.contextmanager
def open_evaluator(
    policy: ActorCritic, env: EnvLike, trial: Trial
) -> Iterator[Callable[[Agent], Scores]]:
    """Gives a function that scores agents of one policy, and compiles only once."""
    with open_env(env, min(trial.episodes, _HOST_ROWS)) as opened:
        check_same_spaces(policy, opened)
        if isinstance(opened, HostEnvs):
            yield functools.partial(_score_on_host, opened, trial)
        else:
            play = jax.jit(functools.partial(_play, policy, opened, trial))
            yield functools.partial(_score_compiled, play, trial)


def check_same_spaces(policy: ActorCritic, env: Env | HostEnvs) -> None:
    def layout(space: Any) -> Any:
        return spaces.map_leaves(
            lambda leaf: leaf.shape if hasattr(leaf, "low") else str(leaf).split(", dtype")[0],
            space,
        )

    for name in ("observation_space", "action_space"):
        ours, theirs = getattr(policy, name), getattr(env, name)
        if layout(ours) != layout(theirs):
            raise ValueError(f"The agent's {name} is {ours}, but the env's is {theirs}.")


def _score_compiled(play: Callable[..., Tree], trial: Trial, agent: Agent) -> Scores:
    variables = Variables(agent._weights.params, agent._weights.stats)
    chunks = [play(variables, i) for i in range(-(-trial.episodes // _COMPILED_ROWS))]
    *results, stuck = jax.tree.map(lambda *xs: np.concatenate(xs)[: trial.episodes], *chunks)
    if stuck.any():
        raise ValueError(NO_CHOICE)
    return Scores(*results)


def _play(policy: ActorCritic, env: Env, trial: Trial, variables: Variables, chunk: Array) -> Tree:
    """Plays one episode in each of a batch of envs."""
    rows = min(trial.episodes, _COMPILED_ROWS)
    reset_key, key = jax.random.split(jax.random.fold_in(jax.random.key(trial.seed), chunk))
    state, observation = reset_batch(env, jax.random.split(reset_key, rows))

    def advance(state: Tree, observation: Tree, memory: Tree, time: Array) -> Tree:
        keys = jax.random.split(jax.random.fold_in(key, time), rows + 1)
        act_key = None if trial.deterministic else keys[-1]
        action, memory = policy.act(variables, observation, memory, None, act_key)
        return step_batch(env, state, action, keys[:-1]), memory

    def one_step(carry: Tree) -> Tree:
        (state, observation, memory, time), (returns, lengths, finished, info, stuck) = carry
        mask = policy.action_mask(observation, None)
        if mask is not None:
            stuck |= policy.head.leaves_no_choice(mask) & ~finished
        step, memory = advance(state, observation, memory, time)
        shown = typed_like(step.observation, observation)
        return (step.state, shown, memory, time + 1), (
            returns + jnp.where(finished, 0, step.reward),
            lengths + ~finished,
            finished | step.terminated | step.truncated,
            {name: jnp.where(finished, x, step.info[name]) for name, x in info.items()},
            stuck,
        )

    playing = state, observation, policy.blank_memory(rows), jnp.zeros((), jnp.int32)
    zeros, no = jnp.zeros(rows, jnp.float32), jnp.zeros(rows, bool)
    info = dict.fromkeys(jax.eval_shape(advance, *playing)[0].info, zeros)
    return jax.lax.while_loop(
        lambda carry: (carry[0][3] < trial.max_steps) & ~carry[1][2].all(),
        one_step,
        (playing, (zeros, zeros.astype(jnp.int32), no, info, no)),
    )[1]


def _score_on_host(envs: HostEnvs, trial: Trial, agent: Agent) -> Scores:
    """Plays in rounds. In each, every env starts afresh and only its first episode counts."""
    seeds = iter(env_seeds(jax.random.key(trial.seed), trial.episodes + envs.count))
    policy, sampling = agent._policy, None
    if not trial.deterministic:
        sampling = np.random.default_rng(trial.seed)
    returns, lengths = np.zeros(trial.episodes), np.zeros(trial.episodes, int)
    finished = np.zeros(trial.episodes, bool)
    for first in range(0, trial.episodes, envs.count):
        ours = slice(first, first + envs.count)
        rows = len(returns[ours])
        view = envs.reset([next(seeds) for _ in range(envs.count)])
        memory = policy.blank_memory(envs.count)
        for _ in range(trial.max_steps):
            policy.check_choice(*view, envs.resetting)
            observation = agent._as_batch(view.observation)[0]
            action, memory = agent._choose(observation, memory, view.action_mask, sampling)
            view, outcome = envs.step(action)
            returns[ours] += np.where(finished[ours], 0, outcome.reward[:rows])
            lengths[ours] += ~finished[ours]
            finished[ours] |= (outcome.terminated | outcome.truncated)[:rows]
            if finished[ours].all():
                break
    return Scores(returns, lengths, finished, {})
