"""Runs the code that is meant for a GPU on this machine, and holds it to the CPU's code."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import Bulky, Glimpse, assert_same_run, assert_trees_close, first_rollout, tiny
from rlhf_runs import tiny_rlhf
from tiny_models import write_model

import jaxppo
from jaxppo import losses, networks, rollout
from jaxppo._backends import backend, packing
from jaxppo._devices import layout, sharding
from jaxppo.rollout import _restarts
from jaxppo.run import compilation


def on_both(function, *inputs):
    results = []
    for platform in ("gpu", "cpu"):
        with backend.assume(platform):
            results.append(function(*inputs))
    return results


def same_history(config):
    on_gpu, on_cpu = on_both(jaxppo.train, config)
    assert_same_run(on_gpu, on_cpu)
    return on_gpu.history


@pytest.fixture
def programs(monkeypatch):
    """Lists the spares of each program that a run compiles."""
    sizes, original = [], compilation.main_program

    def recording(task, state, guess):
        sizes.append(guess and guess.size)
        return original(task, state, guess)

    monkeypatch.setattr(compilation, "main_program", recording)
    return sizes


@pytest.mark.filterwarnings("ignore::jaxppo.TrainingWarning")
def test_early_stopping_and_skipped_steps_leave_the_same_weights():
    def sometimes_nan(now, batch):
        return now.value * jnp.where(batch.advantage.max() == batch.advantage[:8].max(), jnp.nan, 0)

    terms = {"sometimes_nan": losses.Term(sometimes_nan)}
    config = tiny(epochs=4, learning_rate=0.02, target_kl=0.003, loss_terms=terms)
    history = same_history(config.replace(total_steps=640, anneal_learning_rate=True))
    steps, skipped, braked = (
        history[f"update/{name}"] for name in ("gradient_steps", "skipped", "braked")
    )
    assert steps.any()
    assert skipped.any()
    assert set(braked) == {0, 1}
    assert (steps + skipped + braked < 8).any()


def test_memory_images_and_time_limits_on_two_devices(programs, monkeypatch):
    monkeypatch.setattr(packing, "_BOUND_BY_MEMORY", 0)  # As with large minibatches.
    network = networks.LSTM(4, networks.CNN((4,)))
    # Neither a multiple of the unrolled steps nor of the episodes' length.
    config = tiny(env=Glimpse(), network=network, rollout_steps=3, total_steps=36, devices=2)
    assert (same_history(config)["episode/length"] == 2).all()
    assert programs == [2, None]


def test_too_few_spares_change_nothing_but_the_program(programs):
    same_history(tiny(env=Bulky(), rollout_steps=11))
    first, *grown, on_cpu = programs
    assert (first, on_cpu) == (2, None)
    assert min(grown) > first


def test_spares_that_do_not_fit_give_way_to_resets_on_demand(programs, monkeypatch):
    monkeypatch.setattr(_restarts, "_BYTES_FOR_POOL", 4000)
    same_history(tiny(env=Bulky(), rollout_steps=11))
    assert programs == [2, None, None]


def test_a_sweeps_members_grow_their_spares_and_stop_on_their_own():
    config, grid = tiny(env=Bulky(), rollout_steps=11, run_dir="sweep"), {"seed": [0, 1]}
    with backend.assume("gpu"):
        ahead, behind = jaxppo.sweep(config.replace(total_steps=88), grid, folders=False)
        assert ahead.run_dir.is_dir()  # It goes on in its folder, beside a new and packed member.
        ahead, behind = jaxppo.sweep(config, {"seed": [0, 2]})
    assert ahead.iterations == behind.iterations == 6
    for member in (ahead, behind):
        assert_same_run(member, jaxppo.train(member.config.replace(run_dir=None)))


def test_a_language_model_learns_the_same(tmp_path):
    model = write_model(tmp_path / "policy", "llama", num_hidden_layers=1)
    same_history(tiny_rlhf(model, dtype="float32"))


@pytest.mark.parametrize("weights", [1 << 24, (1 << 24) + 1])
def test_only_a_large_model_keeps_its_branches(weights):
    rows, _, _, variables = first_rollout(tiny())
    own = sum(x.size for x in jax.tree.leaves(variables))
    frozen = jax.ShapeDtypeStruct((weights - own,), jnp.float32)
    with backend.assume("gpu"), tiny().build() as task:
        inputs = task.learner.init(variables, 4), rows, jax.random.key(0), frozen
        program = str(jax.make_jaxpr(task.learner.update)(*inputs))
    # On a GPU the branch around a step is a loop of one turn or none, within that over steps.
    assert "cond[" not in program
    assert program.count("while[") == 1 + (weights > 1 << 24)


@dataclasses.dataclass(frozen=True)
class CountingResets(Bulky):
    resets: list = dataclasses.field(default_factory=list)

    def reset(self, key):
        jax.debug.callback(self.resets.append, jax.random.key_data(key))
        return super().reset(key)


@pytest.mark.parametrize("end_rate", [0.01, 1.0])
def test_a_large_env_pays_for_few_resets_and_never_starts_alike(end_rate):
    env, rows, time = CountingResets(end_rate), 32, 16
    envs = rollout.reset(Bulky(), jax.random.key(0), rows)

    def act(observation, key):
        return jnp.zeros(rows, int), None

    _, steps = jax.device_get(rollout.scan(env, act, envs, jax.random.key(1), time))
    jax.effects_barrier()
    ended = steps.terminated | steps.truncated
    # Four at a time, which is an eighth of the rows.
    assert len(env.resets) == 4 * np.ceil(ended.sum(0) / 4).sum() > 0
    drawn, age = np.moveaxis(steps.observation, -1, 0)
    np.testing.assert_array_equal(age[:, 1:], np.where(ended, 0, age + 1)[:, :-1])
    assert len(np.unique(drawn)) == rows + ended[:, :-1].sum()


def test_spares_cost_a_few_resets_a_row_and_give_the_same_rollout():
    env = CountingResets(0.005)
    config = tiny(env=env, num_envs=32, rollout_steps=32)
    with backend.assume("gpu"), layout.tracing(sharding.make_mesh(1), reset_pool=2):
        rows, metrics, *_ = first_rollout(config)
    jax.effects_barrier()
    assert 0 < metrics["rollout/most_ends"] <= 2
    assert len(env.resets) == 32 * (1 + 2)
    assert_trees_close(rows, first_rollout(config)[0], atol=1e-5)


def test_members_on_one_device_share_the_room_for_spares(monkeypatch):
    monkeypatch.setattr(_restarts, "_BYTES_FOR_POOL", 1000)
    spares = _restarts.ResetPool(count=2, time=64, bytes_each=100, observation_bytes=200)
    assert [spares.grown(4, runs).count for runs in (1, 2, 5)] == [8, 7, 4]
    assert spares.grown(4, 10) is None


def test_a_dry_run_on_a_cpu_counts_a_gpus_reset_pool():
    on_gpu, on_cpu = on_both(jaxppo.dry_run, tiny(env=Bulky()))
    assert on_cpu == on_gpu
    assert on_cpu["reset pool"] > 0


def test_staggered_episodes_draw_the_same_spare_starts():
    same_history(tiny(env=Bulky(), stagger_steps=3, total_steps=128))
