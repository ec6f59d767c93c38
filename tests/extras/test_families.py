"""Atari, MiniGrid, Craftax and pgx by name, each against its own package."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import tiny

import jaxppo
from jaxppo import envs, networks
from jaxppo.cli import main
from jaxppo.envs import open_env


def test_atari_gives_stacked_frames_and_the_games_own_score(optimised):
    with open_env("atari:space_invaders", 2, kwargs={"noop_max": 0}) as batch:
        view = batch.reset([0, 1])
        rewards = {x for _ in range(200) for x in batch.step(np.ones(2, int))[1].reward.tolist()}
    assert (view.observation.shape, view.observation.dtype) == ((2, 4, 84, 84), np.uint8)
    assert max(rewards) >= 5
    flags = "--total-steps 16 --num-envs 2 --rollout-steps 8 --epochs 1 --minibatches 1 --devices 1"
    assert main(f"train atari:Pong --network cnn --run-dir run {flags}".split()) == 0
    assert jaxppo.load("run").act(view.observation).shape == (2,)


def test_ales_own_names_need_no_import():
    with open_env("ALE/Pong-v5", 1, kwargs={"obs_type": "ram"}) as batch:
        assert batch.reset([0]).observation.shape == (1, 128)


def test_minigrids_planes_hold_its_codes_and_missions_differ():
    import minigrid  # noqa: F401

    plain = gymnasium.make("MiniGrid-Fetch-5x5-N2-v0")
    wrapped, missions = envs.MiniGrid(gymnasium.make(plain.spec)), set()
    for seed in range(8):
        given, seen = plain.reset(seed=seed)[0], wrapped.reset(seed=seed)[0]
        codes = [x.argmax(-1) for x in np.split(seen["image"], [11, 17], axis=-1)]
        np.testing.assert_array_equal(np.stack(codes, -1), given["image"])
        missions.add((given["mission"], seen["mission"].tobytes()))
    assert len(missions) == len(dict(missions)) == len({bag for _, bag in missions}) > 1


def test_minigrid_is_learned_by_name(optimised):
    name = "MiniGrid-Empty-5x5-v0"
    config = jaxppo.Config(env=name, total_steps=12_288, rollout_steps=32, devices=1, quiet=True)
    result = jaxppo.train(config.replace(learning_rate=1e-3, network=networks.MLP((32,))))
    agent = jaxppo.load(result.run_dir)
    # Chance gives about 0.2.
    assert jaxppo.evaluate(agent, name, episodes=20, deterministic=False).mean_return > 0.6


def test_craftax_trains_and_its_time_limit_truncates():
    def truncations(rows):
        return rows.reward, jnp.where(rows.terminated, jnp.nan, rows.truncated)

    name = "craftax:Craftax-Classic-Symbolic-v1"
    config = tiny(env=name, env_kwargs={"max_timesteps": 4}, advantage=truncations, total_steps=64)
    history = jaxppo.train(config).history
    assert history["episode/length"].tolist() == [4]
    assert np.isfinite(history["loss/value"]).all()  # No end was a termination.


def first_free(observation, key):
    return observation["action_mask"].argmax()


def test_pgxs_opponent_moves_between_the_policys_turns():
    import pgx

    env, key = envs.Pgx(pgx.make("tic_tac_toe"), first_free), jax.random.key(0)
    states, seen = jax.vmap(env.reset)(jax.random.split(key, 16))
    second = seen["action_mask"][:, 0] == 0
    assert 0 < second.sum() < 16
    play, rewards = jax.jit(jax.vmap(env.step, (0, None, None))), []
    for cell in (8, 7, 6):  # The bottom row. Whoever starts completes a row first.
        states, _, reward, *_ = play(states, jnp.int32(cell), key)
        rewards.append(reward)
    assert np.transpose(rewards).tolist() == [[0, -1, 0] if x else [0, 0, 1] for x in second]


def test_pgx_is_learned_by_name(optimised):
    config = jaxppo.Config(env="pgx:tic_tac_toe", total_steps=30_000, num_envs=64, devices=1)
    agent = jaxppo.train(config.replace(rollout_steps=16, learning_rate=3e-3, quiet=True)).agent
    assert jaxppo.evaluate(agent, config.env, episodes=200).mean_return > 0.5  # Chance gives 0.


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("atari:Pnog", "pong"),
        ("craftax:Craftax-Symbolic", "Craftax-Symbolic-v1"),
        ("pgx:tictactoe", "tic_tac_toe"),
        ("jaxmarl:MPE_simple_spread", "MPE_simple_spread_v3"),
    ],
)
def test_a_misspelt_name_gets_a_hint(name, hint):
    with pytest.raises(ValueError, match=f"has no .*{hint}"):
        jaxppo.dry_run(jaxppo.Config(env=name))
