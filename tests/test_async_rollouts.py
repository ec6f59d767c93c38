"""Collecting while learning: each rollout is played by the policy of one iteration before."""

import threading

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from probes import assert_same_run, assert_trees_close, tiny

import jaxppo
from jaxppo import losses, networks
from jaxppo._backends import backend
from jaxppo.run import compilation


class Clock(gymnasium.Env):
    """An episode is as long as a rollout, and has no randomness, so a resume loses nothing."""

    observation_space = spaces.Box(-9, 9, (2,))
    action_space = spaces.Box(-1, 1, (1,))
    steps, fails_at, on_step = 0, None, staticmethod(lambda steps: None)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.time, self.steps = self.time + 1, self.steps + 1
        self.on_step(self.steps)
        if self.steps == self.fails_at:
            raise OSError("the simulator is gone")
        seen = np.array([self.time, action[0]], np.float32)
        return seen, -abs(float(action[0]) - 0.5), False, self.time == 4, {"time": self.time}


CONFIG = tiny(env=Clock, rollout_steps=4, total_steps=80, learning_rate=0.02, async_rollouts=True)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return jaxppo.train(CONFIG.replace(run_dir=tmp_path_factory.mktemp("whole")))


def test_the_older_policy_acts_and_the_current_one_gives_the_values(whole):
    with CONFIG.build() as task:
        state = task.init(jax.random.key(CONFIG.seed))
        older = state.learner.variables()
        for iteration in range(task.iterations):
            current = state.learner.variables()
            state, rows, _ = task.collect(state)
            acted, now = (task.policy.evaluate(x, rows) for x in (older, current))
            assert_trees_close(rows.log_prob, acted.log_prob, 1e-5)
            assert_trees_close(rows.value, now.value, 1e-5)
            assert (abs(now.log_prob - acted.log_prob).max() > 1e-3) == (iteration > 0)
            state, older = jax.jit(task.learn)(state, rows)[0], current
    # This loop overlaps nothing.
    assert_trees_close(state.params, whole.agent.params, 1e-4)
    assert (
        whole.history["policy/initial_kl"].max() < 1e-9 < whole.history["policy/lag_kl"][1:].min()
    )


def test_the_loss_is_clipped_around_the_current_policy_and_weighted_to_the_older():
    config = CONFIG.replace(epochs=1, minibatches=1, normalize_advantages=False)
    ones = config.replace(advantage=lambda rows: (jnp.ones(rows.mask.shape), rows.value))
    with ones.build() as task:
        state, rows, _ = task.collect(task.init(jax.random.key(0)))
        rows = rows.replace(log_prob=rows.log_prob - jnp.log(jnp.array([0.5, 1, 1.5, 40])))
        _, metrics = jax.jit(task.learn)(state, rows)
    # The last weight is cut to 2. Clipping around the older policy would give 0.975.
    assert metrics["loss/policy"] == pytest.approx(-(0.5 + 1 + 1.5 + 2) / 4, abs=1e-5)
    assert metrics["policy/clip_fraction"] == 0


def test_stops_evaluations_and_checkpoints_change_nothing(whole, monkeypatch):
    monkeypatch.setattr(compilation, "_MAX_BYTES_TO_COPY", 0)  # As for a large network.
    config = CONFIG.replace(run_dir="run", checkpoint_every=1)
    jaxppo.train(config.replace(total_steps=32))
    jaxppo.train(config.replace(callbacks=[lambda run: run.iteration == 3], eval_every=1))
    resumed = jaxppo.train(config)
    for name in [x for x in resumed.history if x.startswith("eval/")]:
        del resumed.history[name]
    assert_same_run(resumed, whole, 0)


def test_a_coefficient_that_acting_reads_lags_with_the_weights():
    class Steered(networks.ActorCritic):
        def read_out(self, variables, features, *rest):
            shift = 100 * variables.coefficients.get("entropy_coef", 0.0)
            return super().read_out(variables, {k: x + shift for k, x in features.items()}, *rest)

    def train(folder, stop):
        def steer(run):
            run.set_coefficient("entropy_coef", 0.01 * run.iteration)
            return run.iteration == stop

        with CONFIG.replace(run_dir=folder, callbacks=[steer]).build() as task:
            own = task.policy
            policy = Steered(own.observation_space, own.action_space, **own.settings)
            return jaxppo.train(task.replace(policy=policy))

    train("stopped", 2)
    assert_same_run(train("stopped", None), train("whole", None), 0)


def test_envs_step_during_the_update_and_no_rollout_is_wasted(monkeypatch):
    """The first update cannot end before the second rollout has, and each waits for the other."""
    updating, played, steps = threading.Event(), threading.Event(), []

    def on_step(count):
        assert count != 5 or updating.wait(60)
        if count == 8:
            played.set()

    def hold():
        updating.set()
        steps.append(played.wait(60))

    def held(now, batch):
        jax.debug.callback(hold)
        return batch.info["time"] * 0.0

    monkeypatch.setattr(Clock, "on_step", staticmethod(on_step))
    counts = []
    jaxppo.train(
        CONFIG.replace(
            total_steps=48,
            loss_terms={"held": losses.Term(held)},
            callbacks=[lambda run: counts.append(run.envs.get("steps")[0])],
        )
    )
    assert set(steps) == {True}
    assert counts == [8, 12, 12]


@pytest.mark.parametrize("callbacks", [[], [lambda run: not run.envs.get("time")]])
def test_an_envs_error_keeps_the_update_that_ran_beside_it(callbacks, monkeypatch, whole):
    config = CONFIG.replace(run_dir="run", callbacks=callbacks, accept_changes=True)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="simulator is gone"):
        patch.setattr(Clock, "fails_at", 10)  # In the third rollout.
        jaxppo.train(config)
    seen = []
    resumed = jaxppo.train(config.replace(callbacks=[lambda run: seen.append(run.iteration)]))
    assert seen == [3, 4, 5]
    assert_same_run(resumed, whole, 0)


def test_a_method_can_keep_the_batch_of_any_hook():
    class Keeper(jaxppo.Method):
        def init_state(self, key, batch):
            return batch.extras

        def before_update(self, iteration):
            return iteration.replace(state=iteration.batch.extras)

        after_update = before_update

    with CONFIG.replace(methods={"keeper": Keeper()}).build() as task:
        state, rows, _ = task.collect(task.init(jax.random.key(0)))
        kept = jax.eval_shape(task.learn, state, rows)[0].methods["keeper"]
    assert kept["behavior_log_prob"].shape == rows.log_prob.shape


def test_a_recurrent_policy_lags_on_the_host():
    config = CONFIG.replace(network=networks.GRU(4), minibatches=1, total_steps=48)
    with backend.assume("gpu"):
        history = jaxppo.train(config.replace(desired_kl=0.01)).history
    assert history["policy/initial_kl"].max() < 1e-9 < history["policy/lag_kl"][1:].min()


def test_a_run_cannot_turn_it_off_and_is_told_what_to_do(whole):
    config = CONFIG.replace(run_dir=whole.run_dir, async_rollouts=False, accept_changes=True)
    with pytest.raises(ValueError, match=r"async_rollouts=True, which cannot change.*init_from"):
        jaxppo.train(config)


def test_it_is_refused_where_it_cannot_apply():
    with pytest.raises(ValueError, match=r"async_rollouts is True.*a JAX env is compiled"):
        jaxppo.train(tiny(async_rollouts=True))
