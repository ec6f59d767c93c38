import numpy as np
from scipy import stats

from jaxppo._tools.sweeps import iqm_and_interval


def test_a_worked_example_ignores_its_extremes_and_gaps():
    scores = np.array([[1, 5.0], [2, np.nan], [4, np.nan], [1000, np.nan]])
    iqm, low, high = iqm_and_interval(scores)
    assert iqm.tolist() == [3, 5]
    assert low[0] < 3 < high[0]
    assert np.isnan([low[1], high[1]]).all()


def test_it_agrees_with_scipy():
    scores = np.random.default_rng(0).standard_t(2, 21)
    ours = iqm_and_interval(scores, 0.9)

    def trimmed(x, axis=0):
        return stats.trim_mean(x, 0.25, axis)

    theirs = stats.bootstrap(
        [scores], trimmed, confidence_level=0.9, method="percentile", random_state=0
    )
    np.testing.assert_allclose(ours[0], trimmed(scores))
    np.testing.assert_allclose(ours[1:], theirs.confidence_interval, atol=0.1 * np.ptp(ours))
    assert ours == iqm_and_interval(scores[::-1], 0.9)
