"""pgx's games, in which the policy has one seat."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp

from jaxppo._python_envs import MASK_KEY, like
from jaxppo._utils.messages import require, shown, suggest
from jaxppo.envs._protocol import Step
from jaxppo.types import Array, Tree


@dataclasses.dataclass(frozen=True)
class Pgx:
    """A pgx game as a JAX env. The policy gets a random seat, and a step lasts until its next turn.

    `opponent(observation, key)` moves for all other seats, and sees them as the policy sees its
    own. It is traced. None: a random legal move.
    """

    env: Any
    opponent: Callable[[dict[str, Array], Array], Array] | None = None

    def __post_init__(self) -> None:
        if not is_pgx(self.env):
            raise ValueError(f"env is {shown(self.env)}, but must be a game, as from pgx.make.")
        if self.opponent is not None and not (callable(self.opponent) and self._rival):
            raise ValueError(
                f"opponent is {shown(self.opponent)}, but must be a function of an observation "
                "and a key, and the game must have several players."
            )

    @property
    def _rival(self) -> str:
        """For the run's plan."""
        name = "random moves" if self.opponent is None else "your opponent"
        return f", against {name}" * (self.env.num_players > 1)

    @functools.cached_property
    def observation_space(self) -> gymnasium.Space:
        board = like(jax.eval_shape(self.env.init, jax.random.key(0)).observation)
        mask = gymnasium.spaces.MultiBinary(self.env.num_actions)
        return gymnasium.spaces.Dict({"observation": board, MASK_KEY: mask})

    @functools.cached_property
    def action_space(self) -> gymnasium.Space:
        return gymnasium.spaces.Discrete(self.env.num_actions)

    def reset(self, key: Array) -> tuple[Tree, Tree]:
        def deal(key: Array) -> Tree:
            key, game_key, seat_key, moves_key = jax.random.split(key, 4)
            seat = jax.random.randint(seat_key, (), 0, self.env.num_players)
            return key, self._until_turn(self.env.init(game_key), seat, moves_key)[0], seat

        start = deal(key)
        if self._rival:  # The others may end a game before the policy has moved.
            start = jax.lax.while_loop(lambda x: _is_over(x[1]), lambda x: deal(x[0]), start)
        return start[1:], _observe(start[1])

    def step(self, state: Tree, action: Array, key: Array) -> Step:
        (game, seat), (key, moves_key) = state, jax.random.split(key)
        game = self.env.step(game, action, key)
        after, later = self._until_turn(game, seat, moves_key)
        reward = game.rewards[seat] + later
        return Step((after, seat), _observe(after), reward, after.terminated, after.truncated)

    def _until_turn(self, game: Any, seat: Array, key: Array) -> tuple[Any, Array]:
        """Also returns what the seat earns meanwhile."""

        def move(carry: Tree) -> Tree:
            game, earned, key = carry
            key, choice_key, step_key = jax.random.split(key, 3)
            action = (self.opponent or _random_move)(_observe(game), choice_key)
            game = self.env.step(game, action, step_key)
            return game, earned + game.rewards[seat], key

        def waits(carry: Tree) -> Array:
            return (carry[0].current_player != seat) & ~_is_over(carry[0])

        start = game, jnp.float32(0), key
        return (jax.lax.while_loop(waits, move, start) if self._rival else start)[:2]


def is_pgx(env: Any) -> bool:
    return any((x.__module__, x.__name__) == ("pgx.core", "Env") for x in type(env).__mro__)


def by_name(name: str, _: int, /, **fields: Any) -> Pgx:
    pgx = require("pgx", "pgx")
    if name not in pgx.available_envs():
        raise ValueError(f"pgx has no game {name!r}. {suggest(name, pgx.available_envs())}")
    return Pgx(pgx.make(name), **fields)


def _is_over(game: Any) -> Array:
    return game.terminated | game.truncated


def _observe(game: Any) -> dict[str, Array]:
    board = game.observation
    board = board.astype(jnp.uint8 if board.dtype in (bool, jnp.uint8) else jnp.float32)
    return {"observation": board, MASK_KEY: game.legal_action_mask.astype(jnp.int8)}


def _random_move(observation: dict[str, Array], key: Array) -> Array:
    return jax.random.categorical(key, jnp.where(observation[MASK_KEY], 0.0, -jnp.inf))
