"""`batch.info`, from every kind of env."""

import contextlib
import functools
from typing import NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from host_envs import Costly, HostCounter
from probes import Counter, first_rollout, tiny

import jaxppo
from jaxppo._python_envs.infos import InfoReader
from jaxppo.envs import Brax, open_env

SOURCES = {
    "factory": lambda: (Costly, 2),
    "workers": lambda: (Costly, 2, 2),
    "list": lambda: (gymnasium.wrappers.vector.DictInfoToList(SyncVectorEnv([Costly] * 2)), 2),
    **{
        mode.value: lambda mode=mode: (SyncVectorEnv([Costly] * 2, autoreset_mode=mode), 2)
        for mode in AutoresetMode
    },
}


@pytest.mark.parametrize("source", SOURCES)
def test_envs_give_each_steps_own_numbers(source):
    with open_env(*SOURCES[source]()) as envs:
        for names in (None, {"cost", "arm/moved", "won"}, {"cost"}, set()):
            envs.gather_info(names)
            envs.reset([0, 1])
            outcomes = [envs.step(np.array([0, 1]))[1] for _ in range(5)]
            assert not any(x.info for x in outcomes if not x.mask.any())
            for time, outcome in enumerate(x for x in outcomes if x.mask.all()):
                expected = {"cost": [time % 3 + 1] * 2, "arm/moved": [0, 1]}
                expected |= {"won": [1, 1]} if time == 2 else {}
                assert {name: x.tolist() for name, x in outcome.info.items()} == {
                    name: x for name, x in expected.items() if names is None or name in names
                }


def test_a_vector_envs_absent_rows_are_not_zeros():
    infos = {"a": np.array([0.0, 2, 3]), "_a": np.array([False, True, True]), "b": np.ones((3, 2))}
    found = InfoReader(None).of_vector(infos, np.array([True, True, False]))
    np.testing.assert_equal(found, {"a": [np.nan, 2, np.nan]})


@contextlib.contextmanager
def rollouts(env):
    with tiny(env=env, rollout_steps=12).build() as task:
        key = jax.random.key(0)
        collect = functools.partial(task.collector.collect, task.new_variables(key), None, key)
        yield task.collector, lambda: collect()[1]


@pytest.fixture(scope="module")
def costly():
    with rollouts(Costly) as opened:
        yield opened


@pytest.fixture
def collect(costly):
    costly[0].restart()
    return costly[1]


def test_what_a_trace_read_is_gathered_and_nothing_compiles_again(collect):
    traces = []

    @jax.jit
    def cost(rows):
        traces.append(None)
        return rows.info["cost"]

    for _ in range(3):
        rows = collect()
        assert cost(rows).dtype == np.float32
        assert cost(rows).tolist() == [[1, 2, 3] * 4] * 4
    assert len(traces) == 1
    np.testing.assert_array_equal(rows.next_observation[..., 0], rows.info["cost"])
    for read in (lambda: rows.info["arm/moved"], lambda: rows.info.get("x"), rows.info.items):
        with pytest.raises(ValueError, match="no longer gathered"):
            list(read())


def test_an_unknown_name_is_refused_with_those_that_were_given(collect):
    info = collect().info
    with pytest.raises(KeyError, match=r"given arm/moved, cost, won\. Did you mean 'cost'"):
        info["costs"]
    with pytest.raises(ValueError, match="counts as 0"):
        info.get("won", 1.0)


def test_a_missing_name_counts_as_zero_with_one_warning(collect):
    read = jax.jit(lambda rows: (rows.info["won"][0], rows.info.get("late", 0.0)[0]))
    with pytest.warns(jaxppo.TrainingWarning, match="missing") as caught:
        first, second = (jax.tree.map(np.asarray, read(collect())) for _ in range(2))
    assert [str(x.message).split("'")[1] for x in caught] == ["won", "late"]
    np.testing.assert_array_equal(first, [[0, 0, 1] * 4, [0] * 12])
    np.testing.assert_array_equal(second, [[0, 0, 1] * 4, [7] * 12])


def test_a_restarted_collector_repeats_its_first_rollout():
    with rollouts("gymnasium:CartPole-v1") as (collector, collect):
        first, second = collect(), collect()
        collector.restart()
        np.testing.assert_array_equal(collect().observation, first.observation)
    assert (first.observation != second.observation).any()


def test_names_are_limited():
    class Chatty(HostCounter):
        def step(self, action):
            return *super().step(action)[:4], {f"n{i}": i for i in range(300)}

    with rollouts(Chatty) as (_, collect), pytest.warns(jaxppo.TrainingWarning, match="256"):
        info = collect().info
    assert len(info) == 256
    assert (info["n255"] == 255).all()
    with pytest.raises(KeyError, match="first 256 names"):
        info.get("n256")


def test_a_jax_envs_info_is_flattened():
    class Nested(Counter):
        def step(self, state, action, key):
            step = jaxppo.envs.Step(*super().step(state, action, key))
            return step._replace(info={"arm": {"moved": action == 1}})

    rows, *_ = first_rollout(tiny(env=Nested()))
    np.testing.assert_array_equal(rows.info["arm/moved"], rows.action.astype("f"), strict=True)
    with pytest.raises(KeyError, match="Did you mean 'arm/moved'"):
        rows.info["moved"]


class BraxState(NamedTuple):
    obs: jax.Array
    metrics: dict
    info: dict
    reward: float = 0.0
    done: float = 0.0


class BraxCounter:
    action_size = 1

    def reset(self, key):
        return BraxState(jnp.zeros(1), {"cost": 0.0}, {"count": 0.0, "rng": key})

    def step(self, state, action):
        count = state.obs[0] + 1
        return BraxState(count[None], {"cost": count}, state.info | {"count": count})


def test_brax_gives_terms_each_steps_metrics_and_logs_their_totals():
    env = Brax(BraxCounter(), episode_length=4, action_repeat=2)
    rows, metrics, *_ = first_rollout(tiny(env=env))
    assert {name: x[0, :4].tolist() for name, x in rows.info.items()} == {
        "cost": [1 + 2, 3 + 4] * 2,
        "count": [2, 4] * 2,
    }
    assert metrics["episode/cost"] == 10
    assert not any("this_step" in name for name in metrics)


def cost_term(evaluation, batch):
    return batch.info["cost"]


def test_a_term_reads_it_in_every_iteration():
    terms = {"cost": jaxppo.losses.Term(cost_term, 1.0)}
    result = jaxppo.train(tiny(env=Costly, rollout_steps=12, loss_terms=terms, devices=2))
    assert len(result.history["loss/cost"]) > 2
    np.testing.assert_allclose(result.history["loss/cost"], 2, rtol=1e-6)
