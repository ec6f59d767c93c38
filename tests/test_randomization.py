"""Domain randomisation in Brax's style. tests/extras has Playground's own envs and wrappers."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import assert_same_run, first_rollout, tiny

import jaxppo
from jaxppo._backends import backend
from jaxppo.envs import Brax


class Model(NamedTuple):
    mass: Any
    gravity: Any


class State(NamedTuple):
    obs: Any
    reward: Any = 0.0
    done: Any = 0.0


class Scales:
    """Shows the mass that its reset saw, and pays the weight that its step sees."""

    action_size, episode_length = 1, 3

    def __init__(self, bulk=1):
        self.sys, self._bulk = Model(jnp.ones(1), jnp.float32(1)), bulk
        self._pay = self.weigh  # Playground's envs hold bound methods too.

    def weigh(self):
        return self.sys.mass[0] * self.sys.gravity

    def reset(self, rng):
        return State(self.sys.mass.repeat(self._bulk))

    def step(self, state, action):
        return State(state.obs, self._pay())


def randomize(model, rng, most=3.0):
    mass = jax.vmap(lambda key: jax.random.uniform(key, (1,), float, 2, most))(rng)
    return Model(mass, 10 * model.gravity), Model(0, None)


@pytest.mark.parametrize(
    ("platform", "bulk", "devices"), [("cpu", 1, 2), ("cpu", 99, 1), ("gpu", 99, 1)]
)
def test_each_episode_of_each_env_has_a_world_of_its_own(platform, bulk, devices):
    env = Scales(bulk)
    with backend.assume(platform):
        config = tiny(env=Brax(env, randomization_fn=randomize), rollout_steps=12, devices=devices)
        rows = first_rollout(config)[0]
    masses = rows.observation[..., 0].reshape(-1, 3)
    assert (masses == masses[:, :1]).all()
    by_env = masses[:, 0].reshape(4, 4)
    assert (len(np.unique(by_env[:, 0])), len(np.unique(by_env[:, 1:]))) == (4, 12)
    assert 2 <= masses.min() < masses.max() <= 3
    np.testing.assert_allclose(rows.reward, 10 * rows.observation[..., 0], rtol=1e-6)
    assert env.weigh() == 1


def test_a_sweeps_members_and_an_evaluation_draw_their_own_worlds():
    config = tiny(env=Brax(Scales(), randomization_fn=randomize), total_steps=128, eval_every=1)
    first, second = jaxppo.sweep(config, {"seed": [0, 1]})
    assert first.history["episode/return"][0] != second.history["episode/return"][0]
    assert_same_run(second, jaxppo.train(config.replace(seed=1)))
    assert len({*first.history["eval/return"], *second.history["eval/return"]}) == 1
    returns = jaxppo.evaluate(first.agent, config.env, episodes=8).returns
    assert len(np.unique(returns)) == 8
    assert 60 <= returns.min() < returns.max() <= 90


def test_a_resume_keeps_the_worlds_and_refuses_another_function():
    def config(function, **fields):
        return tiny(env=Brax(Scales(), randomization_fn=function), **fields)

    def another(model, rng, most):
        return randomize(model, rng, most + 1)

    function = functools.partial(randomize, most=4.0)
    jaxppo.train(config(function, total_steps=64, run_dir="run"))  # It ends within an episode.
    for other in (
        functools.partial(randomize, most=5.0),
        functools.partial(another, most=4.0),
        None,
    ):
        with pytest.raises(ValueError, match="randomization_fn"):
            jaxppo.train(config(other, run_dir="run"))
    resumed = jaxppo.train(config(function, run_dir="run"))
    assert_same_run(resumed, jaxppo.train(config(function)), tolerance=0)


def test_the_keys_are_passed_as_brax_passes_them():
    def with_option_first(model, most, rng):
        return randomize(model, rng, most)

    for function in (
        functools.partial(with_option_first, most=2.0),
        lambda m, k: randomize(m, k, 2),
    ):
        assert Brax(Scales(), randomization_fn=function).reset(jax.random.key(0))[1] == 2


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, rng: randomize(m, rng)[0]._asdict(), r"must give \(model, in_axes\)"),
        (lambda m, rng: (m, None), "nothing is random"),
        (lambda m, rng: (randomize(m, rng)[0], None), "mass an axis that in_axes lacks"),
        (lambda m, rng: (randomize(m, rng)[0], 0), r"gravity the shape \(\)"),
        (lambda m, rng: randomize(m, rng[:1].repeat(7, 0)), "an entry for each key"),
        (
            lambda m, rng: (Model(jnp.linspace(1, 2, len(rng))[:, None], 1.0), Model(0, None)),
            "does not draw mass from each world's own key",
        ),
    ],
)
def test_a_function_that_would_not_randomise_is_refused(function, message):
    with pytest.raises(ValueError, match=message):
        Brax(Scales(), randomization_fn=function)


def test_an_env_that_would_not_see_its_world_is_refused():
    class KeepsACopy(Scales):
        def reset(self, rng):
            return State(jnp.ones(1))

        def weigh(self):
            return 1.0

    with pytest.raises(ValueError, match="mass, but the env's step does not read that"):
        first_rollout(tiny(env=Brax(KeepsACopy(), randomization_fn=randomize)))
    del (env := Scales()).sys
    with pytest.raises(ValueError, match="Scales has no attribute _mjx_model"):
        Brax(env, randomization_fn=randomize)
