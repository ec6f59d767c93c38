import dataclasses
import os

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from host_envs import HostCounter
from probes import Counter, all_finite, assert_trees_close, tiny

import jaxppo
from jaxppo import losses, networks


@pytest.mark.parametrize(
    ("source", "value", "network"),
    [("observation", np.nan, networks.GRU(4)), ("reward", np.inf, networks.MLP((8,)))],
)
def test_one_bad_number_is_placed_and_teaches_nothing(source, value, network):
    made = []

    class Once(HostCounter):
        steps = 0

        def __init__(self):
            super().__init__(length=5)
            made.append(self)

        def step(self, action):
            observation, reward, *rest = super().step(action)
            self.steps += 1
            if self is made[2] and self.steps == 16 + 7:
                bad = {"observation": (observation * value, reward), "reward": (observation, value)}
                return *bad[source], *rest
            return observation, reward, *rest

    message = f"env's {source} was NaN or infinite in env 2, at step 7 of iteration 2"
    with pytest.warns(jaxppo.TrainingWarning, match=message):
        result = jaxppo.train(tiny(env=Once, network=network))
    weights = result.agent._weights
    assert all_finite(weights)
    assert weights.stats.samples == weights.return_moments.samples == 256 - 16
    assert np.isfinite(result.history[f"nonfinite/{source}"]).tolist() == [0, 1, 0, 0]
    assert result.history["update/gradient_steps"].tolist() == [4] * 4


@dataclasses.dataclass(frozen=True)
class Spoils(Counter):
    def step(self, state, action, key):
        step = super().step(state, action, key)
        return step._replace(reward=jnp.where(state[0] >= 32, jnp.nan, 1.0))


@pytest.mark.filterwarnings("ignore::jaxppo.TrainingWarning")
def test_lasting_nan_stops_the_run_and_keeps_the_last_good_weights():
    config = tiny(env=Spoils(length=1000), run_dir="run", total_steps=64 * 30)
    message = "5 iterations .* First, the env's reward .* env 0, at step 1 of iteration 3"
    with pytest.raises(RuntimeError, match=message):
        jaxppo.train(config)
    good = jaxppo.train(config.replace(run_dir=None, total_steps=128)).agent
    assert_trees_close(jaxppo.load("run")._weights, good._weights)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda now, _: jnp.log(-1 - now.entropy) * now.value, "the term loss/mine"),
        (lambda now, _: jnp.sqrt(0 * now.value), "the gradient"),
    ],
)
def test_skipped_updates_name_the_first_cause(function, cause):
    config = tiny(loss_terms={"mine": losses.Term(function)}, total_steps=64 * 9)
    with pytest.warns(jaxppo.TrainingWarning) as seen, pytest.raises(RuntimeError, match=cause):
        jaxppo.train(config)
    assert sum(warning.category is jaxppo.TrainingWarning for warning in seen) == 1


def test_weights_that_an_optimiser_spoils_are_never_saved():
    rate = optax.join_schedules([lambda _: 1e-3, lambda _: jnp.nan], [8])
    with pytest.raises(RuntimeError, match="iteration 3 the weights stopped being finite"):
        jaxppo.train(tiny(learning_rate=rate, run_dir="run", checkpoint_every=1))
    assert sorted(os.listdir("run/checkpoints/latest")) == ["1", "2"]
    assert all_finite(jaxppo.load("run").params)


def test_a_sweep_outlives_a_member_that_diverges():
    term = losses.Term(lambda now, _: 1e10 * now.value**2)
    config = tiny(loss_terms={"mine": term}, total_steps=64 * 9, checkpoint_every=1)
    with pytest.warns(jaxppo.TrainingWarning) as seen:
        members = jaxppo.sweep(config, {"loss_terms.mine.weight": [1e30, 0]}).members
    assert any("stopped after 5 iterations" in str(warning.message) for warning in seen)
    assert [member.iterations for member in members] == [5, 9]
