"""Worked numbers for token rewards, score scaling, the adaptive coefficient, GRPO and RLOO."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxppo import advantages, lm
from jaxppo.lm.models.sampler import Completions
from jaxppo.lm.stages.collector import RLHFCollectorState, completions_to_trajectory
from jaxppo.lm.stages.shaping import RewardShaping


def trajectory(shaping, lengths, scores, finished=True, groups=0, log_prob=-1.0, value=0.0):
    mask = np.arange(5) < np.array(lengths)[:, None]
    finished, groups = (np.broadcast_to(x, len(mask)) for x in (finished, groups))
    full = [np.broadcast_to(np.float32(x), mask.shape) for x in (log_prob, -2.0, value)]
    done = Completions(np.zeros(mask.shape, np.int32), mask, finished, *full)
    kl = (log_prob + 2) * np.float32(lengths)
    state = RLHFCollectorState(np.int32(0), shaping.init())
    return jax.device_get(
        completions_to_trajectory(shaping, state, {}, done, np.float32(scores), kl, groups)
    )


def test_the_score_lands_on_the_stop_token():
    _, rows = trajectory(RewardShaping(), [3], [1])
    assert rows.reward.tolist() == [[0, 0, 1, 0, 0]]
    assert rows.mask.tolist() == [[1, 1, 1, 0, 0]]


@pytest.mark.parametrize(("estimator", "kl"), [("k1", 1), ("k2", 0.5), ("k3", np.exp(-1))])
def test_each_token_is_penalised_for_its_kl(estimator, kl):
    _, rows = trajectory(RewardShaping(kl_coef=0.1, kl_estimator=estimator), [3], [1])
    assert_allclose(rows.reward, [[-0.1 * kl, -0.1 * kl, 1 - 0.1 * kl, 0, 0]], rtol=1e-6)


def test_an_unfinished_completion_is_scored_as_it_stands_less_the_penalty():
    shaping, values = RewardShaping(unfinished_penalty=0.25), [1, 2, 3, 4, 5]
    _, rows = trajectory(shaping, [5, 5], [1, 1], finished=[False, True], value=values)
    assert rows.mask.all()
    advantage, target = advantages.gae_targets(1.0, 1.0)(rows)
    assert_allclose(target, [[0.75] * 5, [1] * 5])
    assert_allclose(advantage[1], 1 - np.array(values))


@pytest.mark.parametrize(
    ("settings", "raw", "expected"),
    [
        ({"center_scores": True}, [2, 6], [-2, 2]),
        ({"scale_scores": True}, [2, 6], [1, 3]),
        ({"center_scores": True, "scale_scores": True}, [2, 6], [-1, 1]),
        ({"scale_scores": True, "score_clip": 2.0}, [-2, -6], [-1, -2]),
        ({"scale_scores": True}, [0.1, 0.1], [0.1, 0.1]),
        ({"scale_scores": True}, [0, 0], [0, 0]),
    ],
)
def test_scores_are_centred_scaled_and_clipped(settings, raw, expected):
    _, rows = trajectory(RewardShaping(**settings), [1, 1], raw)
    assert_allclose(rows.reward[:, 0], expected, rtol=1e-5)


def test_the_scores_statistics_run_on():
    shaping, finished = RewardShaping(center_scores=True), np.ones(2, bool)
    scores = jax.jit(shaping.scores)
    state, _ = scores(shaping.init(), np.float32([0, 2]), finished)
    assert_allclose(scores(state, np.float32([4, 6]), finished)[1], [1, 3])


@pytest.mark.parametrize(("log_prob", "factor"), [(0.0, 1.02), (-0.9, 1.01), (-2.0, 0.98)])
def test_the_coefficient_moves_towards_the_target_after_the_rollout(log_prob, factor):
    shaping = RewardShaping(kl_coef=0.1, adaptive_kl_target=4.0, adaptive_kl_horizon=20)
    state, rows = trajectory(shaping, [4, 4], [0, 0], log_prob=log_prob)
    assert state.shaping.kl_coef == pytest.approx(0.1 * factor)
    assert rows.reward[0, 0] == pytest.approx(-0.1 * (log_prob + 2))


def test_grpo_and_rloo_compare_within_a_group():
    lengths, groups = [1, 2, 3, 4, 5, 1], [0, 0, 0, 1, 1, 1]
    _, rows = trajectory(RewardShaping(), lengths, [1, 2, 6, 700.1, 700.1, 700.1], groups=groups)
    grpo, rloo = (jax.jit(f)(rows)[0] for f in (lm.grpo_advantage, lm.rloo_advantage))
    assert_allclose(grpo, np.array([-2, -1, 3, 0, 0, 0])[:, None] / 7**0.5 * rows.mask, rtol=1e-4)
    assert_allclose(rloo, np.array([-3, -1.5, 4.5, 0, 0, 0])[:, None] * rows.mask, rtol=1e-6)
