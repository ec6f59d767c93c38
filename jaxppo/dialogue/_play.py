"""Plays a policy against every test goal, and keeps all that happened."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxppo._env_task import Agent
from jaxppo._python_envs import Outcome, PythonEnvs, View, transitions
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
    dialogues = _TestDialogues(simulator)
    choose = _batched_policy(policy, simulator, deterministic, seed)

    def act(view: View, memory: Tree, _: np.ndarray) -> tuple[np.ndarray, Tree]:
        actions, memory = choose(view.observation, memory, dialogues.active)
        return _checked(actions, TEST_GOALS, simulator), memory

    lengths = np.zeros(TEST_GOALS, int)
    played = transitions(dialogues, act, simulator.action_space, [seed] * TEST_GOALS)
    for transition in itertools.islice(played, simulator.max_turns):
        lengths += transition.outcome.mask
        if not dialogues.active.any():
            break
    turns, prompts = jax.tree.map(lambda *xs: np.stack(xs, axis=1), *dialogues.history)
    return PlayedDialogues(turns, prompts, lengths)


class _TestDialogues(PythonEnvs):
    """One dialogue for each test goal. One that has ended is masked out, and never starts again."""

    count = TEST_GOALS

    def __init__(self, simulator: Simulator) -> None:
        self._simulator = simulator

    def reset(self, seeds: Sequence[int]) -> View:
        self._seed, self.active = np.uint32(seeds[0]), np.ones(TEST_GOALS, bool)
        self.history: list[Tree] = []
        self._state, observation, self._prompt = _begin(self._simulator, self._seed)
        return View(jax.device_get(observation), None)

    def step(self, actions: np.ndarray) -> tuple[View, Outcome]:
        self._state, observation, turn, reply = _turn(
            self._simulator, self._state, actions.astype(bool), self._seed, len(self.history) + 1
        )
        self.history.append((turn, self._prompt))
        observation, reward, ended = jax.device_get((observation, turn.reward, turn.ended))
        outcome = Outcome(observation, reward, ended, np.zeros_like(ended), self.active)
        self._prompt, self.active = reply, self.active & ~ended
        return View(observation, None), outcome

    def close(self) -> None:
        """Does nothing, since a simulator holds no resources."""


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
