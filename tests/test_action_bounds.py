"""Large bounds of actions count where they are meant, and stored runs keep their action scale."""

import dataclasses
import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from probes import box, tiny

import jaxppo
from jaxppo.envs import Step
from jaxppo.networks import MLP, ActorCritic


@dataclasses.dataclass(frozen=True)
class Invest:
    low: float = 0
    high: float = 1e6
    observation_space = box(1)

    @property
    def action_space(self):
        return spaces.Box(self.low, self.high, (1,))

    def reset(self, key):
        return 0, jnp.zeros(1)

    def step(self, state, action, key):
        return Step(state, jnp.zeros(1), -abs(action[0] - 700_000), True, False)


@pytest.mark.parametrize(
    ("low", "high", "squash", "middle", "edge"),
    [
        (0, 999_999, False, 499_999.5, 999_999),
        (0, 1e6, False, 5e5, 1e6),
        (-1e9, 0, False, -5e8, 0),
        (1e12, 3e12, False, 2e12, 3e12),
        (-1e6, 1e6, True, 0, 1e6 * np.tanh(1)),
        (-1e6, 1e6, False, 0, 1),
        (0, 1e20, False, 0, 1),
        (-3e38, 3e38, False, 0, 1),
        (0, np.inf, False, 0, 1),
    ],
)
def test_which_bounds_set_the_scale(low, high, squash, middle, edge):
    policy = ActorCritic(
        box(1), spaces.Box(low, high, (1,)), network=MLP(()), squash_actions=squash
    )
    np.testing.assert_allclose(policy.to_env(jnp.array([[0.0], [1.0]]))[:, 0], [middle, edge], 1e-6)


def test_an_amount_up_to_a_million_is_learned():
    with pytest.warns(jaxppo.TrainingWarning, match="taken as meant.*np.inf"):
        result = jaxppo.train(tiny(env=Invest(), total_steps=12_800, learning_rate=3e-3))
    assert jaxppo.load(result.run_dir).act([0]) == pytest.approx(700_000, rel=0.05)


def test_bounds_that_are_taken_for_infinity_are_named():
    with (
        pytest.warns(
            jaxppo.TrainingWarning, match="Invest, the action space .* taken to mean none"
        ),
        tiny(env=Invest(-1e7, 1e7)).build(),
    ):
        pass


def test_a_run_that_was_stored_with_unscaled_actions_keeps_them():
    config = tiny(env=Invest(), run_dir="run")
    jaxppo.train(config)
    record = json.loads(Path("run/run.json").read_text())
    del record["agent"]["huge_bounds"]
    Path("run/run.json").write_text(json.dumps(record))
    assert jaxppo.load("run").act([0]) < 5
    with pytest.warns(jaxppo.TrainingWarning, match="taken to mean none"):
        assert jaxppo.train(config.replace(total_steps=320)).agent.act([0]) < 5
    assert jaxppo.load("run").act([0]) < 5
