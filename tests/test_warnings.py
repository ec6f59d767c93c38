"""A run that cannot learn says so, and advice fits the run's settings."""

import dataclasses
import math
import re
import types
import warnings

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from host_envs import HostCounter
from probes import Counter, tiny
from rlhf_runs import tiny_rlhf

import jaxppo
from jaxppo import losses, networks
from jaxppo._env_task import health as of_envs
from jaxppo.lm.stages import health as of_language
from jaxppo.run.health import Health

SOUND = {"update/weight_norm": 1, "update/gradient_steps": 1}


def said(rows=(), iterations=100, first=1, checks=of_envs.checks, **fields):
    config = jaxppo.Config(env="Pendulum-v1", **fields)
    if checks is of_language.checks:
        config = tiny_rlhf("model")
    hooks = types.SimpleNamespace(reporting=types.SimpleNamespace(checks=checks), replaced={})
    learner = types.SimpleNamespace(methods={})
    task = types.SimpleNamespace(iterations=iterations, hooks=hooks, learner=learner)
    with warnings.catch_warnings(record=True, action="always") as seen:
        health = Health(config, task)
        for iteration, row in enumerate(rows, first):
            health.check(iteration, SOUND | row)
    return [str(x.message) for x in seen if x.category is jaxppo.TrainingWarning]


ADAM = {"optimizer": optax.adam(0.1)}
BONUS = {"loss_terms": {"entropy": losses.Term(lambda now, _: -now.entropy)}}


@pytest.mark.parametrize(
    ("metric", "value", "fields", "advised", "not_advised"),
    [
        ("update/throttle", 0.06, {}, "learning_rate or epochs, or raise target_kl", "optimizer"),
        ("update/throttle", 0.06, ADAM | {"epochs": 1}, "optimizer", "learning_rate|epochs"),
        ("policy/initial_kl", 0.5, {}, "network", "dtype"),
        ("clamp/log_std_lower", 1, {}, "Raise entropy_coef", "initial"),
        ("clamp/log_std_lower", 1, {"initial_log_std": -5}, "Raise initial_log_std", "entropy"),
        ("clamp/log_std_upper", 1, {"entropy_coef": 0.5}, "Lower entropy_coef", "initial"),
        ("clamp/log_std_upper", 1, {}, "learning_rate.*squash_actions", "entropy"),
        ("clamp/log_std_upper", 1, {"squash_actions": True}, "learning_rate", "squash"),
        ("clamp/log_std_upper", 1, {"initial_log_std": 2}, "Lower initial_log_std", "entropy"),
        ("clamp/log_std_upper", 1, BONUS, "loss_terms", "entropy_coef"),
    ],
)
def test_a_sign_warns_once_with_advice_that_can_be_taken(
    metric, value, fields, advised, not_advised
):
    (message,) = said([{metric: value}] * 50, **fields)
    assert re.search(advised, message)
    assert not re.search(not_advised, message)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"learning_rate": lambda left: 3e-4 * left}, "grows without bound: from 0 to 0.48 "),
        ({"learning_rate": lambda left: 3e-4 * left**3}, "grows without bound"),
        ({"learning_rate": lambda left: 3e-4 * jnp.exp(5 * (left - 1))}, "grows without bound"),
        ({"critic_learning_rate": lambda x: 1e-5 + 3e-4 * x}, "critic_learning_rate grows"),
        ({"optimizer": optax.adam(lambda left: 3e-4 * left)}, "optimizer's steps grows"),
        ({"optimizer": optax.inject_hyperparams(optax.sgd)(lambda x: x / 9)}, "steps grows"),
        ({"learning_rate": lambda done: 3e-4 * (1 - done)}, "a negative rate climbs"),
        ({"optimizer": optax.sgd(-0.1)}, "a negative rate climbs"),
        ({"learning_rate": optax.linear_schedule(1e-3, 0, 100)}, "is 0 from gradient step 101"),
        ({"critic_warmup": 100}, "the policy never learns"),
    ],
)
def test_a_rate_that_cannot_teach_is_named_before_the_run(fields, message):
    (warning,) = said(**fields)
    assert message in warning


@pytest.mark.parametrize(
    "fields",
    [
        {"learning_rate": optax.linear_schedule(0, 1e-3, 10**6)},
        {"learning_rate": optax.linear_schedule(1e-3, 0, 1600)},
        {"learning_rate": optax.warmup_cosine_decay_schedule(0, 1e-3, 100, 1600)},
        {"learning_rate": lambda step: 1e-3 * (1 - step / 1600)},
        {"optimizer": optax.adamw(optax.cosine_decay_schedule(1e-3, 1600))},
        {"optimizer": optax.lbfgs()},
    ],
)
def test_usual_schedules_pass(fields):
    assert said(**fields) == []


def test_a_schedule_that_cannot_be_traced_is_refused_by_field():
    for schedule in (lambda x: 1e-3 if x > 0.5 else 1e-4, math.cos, lambda: 1e-3):
        with pytest.raises(ValueError, match="learning_rate must be a number, or a function"):
            said(learning_rate=schedule)


def test_the_rates_are_logged():
    config = tiny(learning_rate=lambda left: 3e-4 * left, critic_learning_rate=0.01)
    with pytest.warns(jaxppo.TrainingWarning, match="Stable-Baselines3"):
        history = jaxppo.train(config.replace(anneal_learning_rate=True)).history
    left = np.array([1, 0.75, 0.5, 0.25])
    np.testing.assert_allclose(history["update/learning_rate"], [0, 4, 8, 12] * left * 3e-4, 1e-6)
    np.testing.assert_allclose(history["update/critic_learning_rate"], left * 0.01, 1e-6)


def rollout(mean, std, total=math.nan, length=math.nan):
    rewards = {"rollout/reward_mean": mean, "rollout/reward_std": std}
    return rewards | {
        "episode/return": total,
        "episode/length": length,
        "episode/count": length > 0,
    }


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (lambda i: rollout(0, 0, 0, 20 + i), "every reward has been 0"),
        (lambda i: rollout(-1, 0, -200, 200), "every reward has been -1"),
        (lambda i: rollout(0.2, 0.4, 1, 5), "every episode has returned 1"),
        (lambda i: rollout(1, 0, 20 + i, 20 + i), None),  # CartPole.
        (lambda i: rollout(0.1, 0.3, 1, 10 + i), None),  # A maze that is always solved.
        (lambda i: rollout(0.01, 0.1, 1, 9) if i == 7 else rollout(0, 0, 0, 9), None),
    ],
)
def test_rewards_that_never_vary_are_named_once_and_early(row, cause):
    rows = list(map(row, range(100)))
    assert [x.split(", ")[:2] for x in said(rows)] == [["Up to iteration 10", cause]] * bool(cause)
    assert said(rows[5:], first=6) == []


def test_long_episodes_get_the_time_to_end():
    assert said([rollout(-1, 0)] * 20 + [rollout(-1, 0, -x, x) for x in range(2500, 2580)]) == []
    assert said([rollout(-1, 0)] * 100)[0].startswith("Up to iteration 30, every reward")


@dataclasses.dataclass(frozen=True)
class Tenths(Counter):
    reward: float = 0.1


@pytest.mark.parametrize("env", [Tenths(), lambda: HostCounter(reward=0.1)])
def test_a_run_with_flat_rewards_warns(env):
    with pytest.warns(jaxppo.TrainingWarning, match="iteration 3, every reward has been 0.1,"):
        history = jaxppo.train(tiny(env=env)).history
    assert history["rollout/reward_std"].tolist() == [0] * 4


def test_equal_scores_warn_only_when_they_last():
    equal, mixed = ({"rollout/equal_groups": x, "rollout/score_std": 0.3} for x in (1.0, 0.9))
    assert said([*[equal] * 4, mixed] * 20, checks=of_language.checks) == []
    (message,) = said([equal] * 100, checks=of_language.checks)
    assert "up to iteration 5, each group's completions have had equal scores" in message
    assert (
        "all completions" in said([{"rollout/score_std": 0.0}] * 2, 2, checks=of_language.checks)[0]
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tiny(rollout_steps=1e9), "rollout_steps is .* limit is 10,000,000"),
        (lambda: tiny(num_envs=10**7), "num_envs is 10000000, but the limit is 5,000,000"),
        (lambda: tiny(num_envs=10**6, rollout_steps=10**4), "num_envs x rollout_steps"),
        (lambda: tiny(env=HostCounter, num_envs=10**6), "num_envs is 1,000,000.*Python steps"),
        (lambda: tiny(epochs=10**7), "epochs is"),
        (lambda: tiny(epochs=10**5, num_envs=10**5), "epochs is 100,000, over 1,600,000 steps"),
        (lambda: tiny(eval_every=1, eval_episodes=1e9), "eval_episodes is"),
        (lambda: networks.MLP((100_000, 100_000)), "hidden is .* 10,000,000,000 weights"),
        (lambda: networks.MLP((10**9,)), "hidden is"),
        (lambda: networks.MLP((1,) * 10**5), "hidden has 100,000 layers"),
        (lambda: networks.CNN(convolutions=((10**5, 3, 1),) * 2), "convolutions is"),
        (lambda: networks.GRU(10**6), "size is"),
    ],
)
def test_a_size_past_its_limit_is_refused_by_field(make, message):
    with pytest.raises(ValueError, match=message):
        jaxppo.train(make())
