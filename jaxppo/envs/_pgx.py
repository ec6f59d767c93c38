"""pgx's games, in which the policy is one of the players."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp

from jaxppo._python_envs import MASK_KEY, api_checks, like
from jaxppo._utils.messages import require, shown, suggest
from jaxppo.envs._protocol import Step
from jaxppo.types import Array, Tree


@dataclasses.dataclass(frozen=True)
class Pgx:
    """A pgx game as a JAX env, in which a step lasts until the policy's next turn.

    Each game draws the policy's player at random. `opponent(observation, key)` moves for all
    others, and sees the game as the policy would. It is traced. None: a random legal move.
    """

    env: Any
    opponent: Callable[[dict[str, Array], Array], Array] | None = None

    def __post_init__(self) -> None:
        if not is_pgx(self.env):
            raise ValueError(f"env is {shown(self.env)}, but must be a game, as from pgx.make.")
        if self.opponent is not None and not (callable(self.opponent) and self._opponent_text):
            raise ValueError(
                f"opponent is {shown(self.opponent)}, but must be a function of an observation "
                "and a key, and the game must have several players."
            )

    @property
    def _opponent_text(self) -> str:
        """Names the opponent for the run's plan. It is empty for a game of one player."""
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
        def new_game(key: Array) -> Tree:
            key, game_key, player_key, moves_key = jax.random.split(key, 4)
            player = jax.random.randint(player_key, (), 0, self.env.num_players)
            return key, self._until_turn(self.env.init(game_key), player, moves_key)[0], player

        start = new_game(key)
        if self.env.num_players > 1:  # The others may end a game before the policy has moved.
            start = jax.lax.while_loop(lambda x: _is_over(x[1]), lambda x: new_game(x[0]), start)
        return start[1:], _observe(start[1])

    def step(self, state: Tree, action: Array, key: Array) -> Step:
        (game, player), (key, moves_key) = state, jax.random.split(key)
        game = self.env.step(game, action, key)
        after, later = self._until_turn(game, player, moves_key)
        reward = game.rewards[player] + later
        return Step((after, player), _observe(after), reward, after.terminated, after.truncated)

    def _until_turn(self, game: Any, player: Array, key: Array) -> tuple[Any, Array]:
        """Plays the others' moves, and returns the game and what the player earns meanwhile."""

        def move(carry: Tree) -> Tree:
            game, earned, key = carry
            key, choice_key, step_key = jax.random.split(key, 3)
            action = (self.opponent or _random_move)(_observe(game), choice_key)
            game = self.env.step(game, action, step_key)
            return game, earned + game.rewards[player], key

        def waits(carry: Tree) -> Array:
            return (carry[0].current_player != player) & ~_is_over(carry[0])

        start = game, jnp.float32(0), key
        return (jax.lax.while_loop(waits, move, start) if self.env.num_players > 1 else start)[:2]


def is_pgx(env: Any) -> bool:
    return isinstance(env, api_checks.imported("pgx.core.Env"))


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
