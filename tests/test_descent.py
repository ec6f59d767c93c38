"""The descent alone, on least squares, against a plain loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxppo.descent import Descent, Move

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(16, 3)).astype(np.float32)
ROWS = {"x": X, "y": X @ np.float32([1, -2, 3])}
SGD = optax.sgd(0.1)


def squares(w, rows, step):
    return ((rows["x"] @ w - rows["y"]) ** 2).sum() / len(step.minibatch["y"]), {}


def run(rows=ROWS, loss=squares, steer=None, carry=None, **fields):
    w = jnp.zeros(3)
    descent = Descent(optimizer=SGD, **fields)
    return descent.run(loss, w, SGD.init(w), rows, KEY, first_step=10, steer=steer, carry=carry)


@pytest.mark.parametrize("micro_batches", [1, 4])
def test_it_equals_a_plain_loop_with_clipping(micro_batches):
    w, losses = np.zeros(3), []
    for _ in range(5):
        error = X @ w - ROWS["y"]
        gradient = 2 * X.T @ error / 16
        w -= 0.1 * gradient * min(1, 5 / np.linalg.norm(gradient))
        losses.append(np.mean(error**2))
    outcome = run(epochs=5, micro_batches=micro_batches, max_grad_norm=5.0)
    np.testing.assert_allclose(outcome.params, w, rtol=1e-5)
    assert outcome.metrics["loss/total"] == pytest.approx(np.mean(losses), rel=1e-5)
    assert outcome.first_metrics["loss/total"] == pytest.approx(losses[0], rel=1e-5)


def test_steering_skips_stops_and_carries():
    def steer(step, metrics):
        return Move(skip=step.number == 11, stop=step.number == 14, carry=step.carry + 1)

    outcome = run(epochs=2, minibatches=4, steer=steer, carry=jnp.int32(0))
    counts = [outcome.metrics[f"update/{name}"] for name in ("gradient_steps", "skipped", "braked")]
    assert (counts, outcome.carry) == ([3, 1, 1], 5)


def test_only_the_minibatch_with_a_nan_is_skipped():
    outcome = run(ROWS | {"y": np.where(np.arange(16) == 5, np.nan, ROWS["y"])}, minibatches=4)
    assert (outcome.metrics["update/gradient_steps"], outcome.metrics["nonfinite/gradient"]) == (
        3,
        1,
    )
    assert np.mean((X @ outcome.params - ROWS["y"]) ** 2) < 0.7 * np.mean(ROWS["y"] ** 2)


def test_rows_that_do_not_divide_are_refused():
    with pytest.raises(ValueError, match="16 rows cannot be split equally for minibatches=3"):
        run(minibatches=3)
    with pytest.raises(ValueError, match="same number of rows"):
        run(ROWS | {"y": ROWS["y"][:8]})
