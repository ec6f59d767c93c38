"""Whole runs on envs whose values and best actions are known."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from probes import Counter, Sign, aim_config, all_finite, assert_trees_close, tiny

import jaxppo
from jaxppo import losses
from jaxppo._backends import backend

PROBE = {"total_steps": 20_000, "learning_rate": 0.01, "anneal_learning_rate": True, "gamma": 0.5}


@pytest.mark.parametrize("normalize", [False, True])
def test_values_are_discounted_sums_in_the_envs_units(normalize):
    agent = jaxppo.train(tiny(env=Counter(3, 2.0), normalize_rewards=normalize, **PROBE)).agent
    np.testing.assert_allclose(agent.value([[0], [1], [2]]), [3.5, 3, 2], atol=0.05)


def test_a_time_limit_is_not_an_ending():
    class Endless(Counter):
        def step(self, state, action, key):
            return super().step(state, action, key)._replace(observation=jnp.zeros(1))

    agent = jaxppo.train(tiny(env=Endless(2, truncates=True), **PROBE)).agent
    assert agent.value([0]) == pytest.approx(1 / (1 - 0.5), abs=0.05)


def test_the_best_action_is_found_and_the_normaliser_is_saved():
    result = jaxppo.train(tiny(env=Sign(offset=1000.0), **PROBE))
    for agent in (result.agent, jaxppo.load(result.run_dir)):
        assert agent.act([[999], [1001]]).tolist() == [0, 1]
        np.testing.assert_allclose(agent.value([[999], [1001]]), 1, atol=0.05)


@pytest.mark.filterwarnings("ignore::jaxppo.TrainingWarning")
def test_a_high_rate_does_not_collapse(optimised):
    history = jaxppo.train(aim_config(256, learning_rate=3e-3, devices=1, quiet=True)).history
    assert history["update/braked"].any()
    assert history["episode/return"][-1] > -0.6


def test_a_large_entropy_bonus_stays_finite_and_is_named(optimised):
    config = aim_config(64, learning_rate=1e-2, entropy_coef=0.5, devices=1, quiet=True)
    with pytest.warns(jaxppo.TrainingWarning) as caught:
        result = jaxppo.train(config)
    assert (
        sum("upper bound" in str(w.message) and "entropy_coef" in str(w.message) for w in caught)
        == 1
    )
    assert all_finite((result.agent.params, result.history))
    assert result.history["update/skipped"].sum() == 0
    assert result.history["policy/log_std"][-1] == pytest.approx(2, abs=0.1)


def test_nan_rewards_reach_no_weight():
    with pytest.warns(jaxppo.TrainingWarning, match="reward was NaN or infinite"):
        result = jaxppo.train(tiny(env=Counter(reward=np.nan)))
    assert all_finite(result.agent._weights)
    assert result.history["update/skipped"].tolist() == [4] * 4


@pytest.mark.parametrize("env", ["Pendulum-v1", "gymnasium:Pendulum-v1"])
@pytest.mark.four_cpus
def test_four_devices_take_the_same_steps_as_one(env):
    # Plain SGD without clipping, which hides no error in the gradient's scale.
    config = tiny(env=env, optimizer=optax.sgd(0.05), max_grad_norm=None, minibatches=1)
    one, four = (jaxppo.train(config.replace(devices=n)) for n in (1, None))
    assert_trees_close(four.agent.params, one.agent.params, atol=1e-5)
    norms = [result.history["update/gradient_norm"] for result in (one, four)]
    np.testing.assert_allclose(*norms, rtol=1e-4)


def test_terms_are_added_replaced_and_removed_by_name():
    terms = {
        "policy": losses.Term(lambda now, batch: -now.log_prob * (batch.action == 0)),
        "constant": losses.Term(lambda now, batch: jnp.full(batch.mask.shape, 3.0), weight=0.5),
        "value": None,
    }
    result = jaxppo.train(tiny(env=Sign(), loss_terms=terms, **PROBE))
    history = result.history
    assert result.agent.act([[-1], [1]]).tolist() == [0, 0]
    assert "loss/value" not in history
    np.testing.assert_allclose(history["loss/total"], history["loss/policy"] + 1.5, rtol=1e-5)


def test_a_large_rollout_is_taken_in_parts_with_the_same_result(monkeypatch):
    config = tiny(env="Pendulum-v1", optimizer=optax.sgd(0.05), max_grad_norm=None, num_envs=6)
    with backend.assume("cpu"):
        whole = jaxppo.train(config)
        monkeypatch.setattr(backend, "_STEPS_IN_CACHE", 20)
        assert (backend.parts_for_cache(48), backend.parts_for_cache(6, 16)) == (3, 6)
        parts = jaxppo.train(config)
    assert_trees_close(parts.agent.params, whole.agent.params, atol=1e-5)
    for name in ("update/gradient_norm", "loss/total", "value/explained_variance"):
        np.testing.assert_allclose(parts.history[name], whole.history[name], rtol=1e-3, atol=1e-5)
