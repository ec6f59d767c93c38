"""Plays a policy against every test goal, and keeps all that happened."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxppo._env_task import Agent
from jaxppo.dialogue._dynamics import DialogueState
from jaxppo.dialogue._goals import TEST_GOALS
from jaxppo.dialogue._simulator import Simulator
from jaxppo.types import Array, Tree


class PlayedDialogues(NamedTuple):
    turns: Tree
    """A `Turn` of `[dialogues, time, ...]`; what lies past a dialogue's length means nothing."""
    prompts: Tree
    """The `UserTurn` before each of those turns."""
    lengths: np.ndarray


def play(policy: Any, simulator: Simulator, deterministic: bool, seed: int) -> PlayedDialogues:
    """Plays every test goal. The user's randomness is the seed's alone, so policies are paired."""
    choose, user_seed = _batched_policy(policy, simulator, deterministic, seed), np.uint32(seed)
    state, observation, prompt = _begin(simulator, user_seed)
    active, lengths = np.ones(TEST_GOALS, bool), np.zeros(TEST_GOALS, int)
    history, memory = [], None
    for time in range(1, simulator.max_turns + 1):
        actions, memory = choose(jax.device_get(observation), memory, active)
        actions = _checked(actions, TEST_GOALS, simulator)
        state, observation, turn, reply = _turn(simulator, state, actions, user_seed, time)
        history.append((turn, prompt))
        lengths += active
        prompt, active = reply, active & ~np.asarray(turn.ended)
        if not active.any():
            break
    turns, prompts = jax.tree.map(lambda *xs: np.stack(xs, axis=1), *history)
    return PlayedDialogues(turns, prompts, lengths)


def _keys(seed: Array, time: Array | int) -> Array:
    return jax.random.split(jax.random.fold_in(jax.random.key(seed), time), TEST_GOALS)


@functools.partial(jax.jit, static_argnums=0)
def _begin(simulator: Simulator, seed: Array) -> Tree:
    dynamics = simulator._dynamics
    state, prompt = jax.vmap(dynamics.begin)(dynamics.goals.test, _keys(seed, 0))
    return state, jax.vmap(dynamics.observe)(state), prompt


@functools.partial(jax.jit, static_argnums=0)
def _turn(
    simulator: Simulator, state: DialogueState, actions: Array, seed: Array, time: Array
) -> Tree:
    dynamics = simulator._dynamics
    state, turn, reply = jax.vmap(dynamics.turn)(state, actions, _keys(seed, time))
    return state, jax.vmap(dynamics.observe)(state), turn, reply


def _batched_policy(
    policy: Any, simulator: Simulator, deterministic: bool, seed: int
) -> Callable[[Tree, Tree, np.ndarray], tuple[Any, Tree]]:
    """Returns a function from observations, memory and the active mask to actions and memory."""
    if isinstance(policy, Agent):
        random = np.random.default_rng(seed)
        return lambda observation, memory, _: policy.step(
            observation, memory, deterministic, seed=int(random.integers(2**63))
        )
    if hasattr(policy, "act"):
        return lambda observation, *_: (policy.act(observation), None)

    def one_by_one(observation: Tree, _: None, active: np.ndarray) -> tuple[np.ndarray, None]:
        actions = np.zeros((TEST_GOALS, len(simulator.acts)), bool)
        for row in np.flatnonzero(active):
            action = policy({name: part[row].copy() for name, part in observation.items()})
            actions[row] = _checked(action, None, simulator)
        return actions, None

    return one_by_one


def _checked(given: Any, rows: int | None, simulator: Simulator) -> np.ndarray:
    shape = (len(simulator.acts),) if rows is None else (rows, len(simulator.acts))
    try:
        actions = np.asarray(given)
    except ValueError:
        actions = np.zeros(())
    if actions.shape != shape or not ((actions == 0) | (actions == 1)).all():
        found = f"the shape {actions.shape}" if actions.shape != shape else "other numbers"
        raise ValueError(
            f"The policy must return 0s and 1s in the shape {shape}, but gave {found}: "
            f"{given!r:.80}. Simulator.encode makes an action from a list of acts."
        )
    return actions.astype(bool)
