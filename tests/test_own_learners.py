"""A user's learner, by the protocol or as a subclass, gets what the built-in one does."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from probes import tiny

import jaxppo
from jaxppo import networks
from jaxppo.learner import Learner, LearnerState
from jaxppo.types import Variables


class Reinforce:
    def __init__(self, policy, scale=1.0):
        self.policy, self.optimizer, self.scale = policy, optax.sgd(0.01), scale

    def init(self, variables, rows):
        return LearnerState.first(variables, self.optimizer, rows)

    def variables(self, state, frozen=None):
        return state.variables(frozen)

    def update(self, state, rows, key, frozen=None):
        def loss(params):
            now = self.policy.evaluate(state.variables().replace(params=params), rows)
            return -self.scale * (now.log_prob * rows.reward).mean()

        updates, _ = self.optimizer.update(jax.grad(loss)(state.params), state.optimizer)
        params = optax.apply_updates(state.params, updates)
        return state.replace(params=params, iteration=state.iteration + 1), {}


def test_it_is_estimated_planned_and_compared_on_a_resume(capsys):
    with tiny(run_dir="run", total_steps=64, quiet=False).build() as plain:
        task = plain.replace(learner=Reinforce(plain.policy))
        assert sum(jaxppo.dry_run(task).values()) > 0
        jaxppo.train(task)
        assert "64 steps, 1 iteration\n" in capsys.readouterr().out
        with pytest.raises(ValueError, match=r"task.learner.scale was 1.0, and is now -5.0"):
            jaxppo.train(plain.replace(learner=Reinforce(plain.policy, -5.0)))
        spaces = plain.policy.observation_space, plain.policy.action_space
        with pytest.raises(ValueError, match="Replace the policy first"):
            task.replace(policy=networks.ActorCritic(*spaces))


def test_its_weights_are_not_saved_once_they_are_nan(tmp_path):
    with tiny(run_dir="run").build() as task, pytest.raises(RuntimeError, match="not saved"):
        jaxppo.train(task.replace(learner=Reinforce(task.policy, np.nan)))
    assert not list(tmp_path.glob("run/checkpoints/*/*"))


def test_a_resume_compares_a_subclasses_field_and_not_its_default():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Scaled(Learner):
        scale: float = 1.0

    with tiny(run_dir="run", total_steps=64).build() as task:
        jaxppo.train(task.replace(learner=Scaled(**vars(task.learner))))
        with pytest.raises(ValueError, match=r"task.learner.scale was 1.0, and is now 2.0"):
            jaxppo.train(task.replace(learner=Scaled(**vars(task.learner), scale=2.0)))


def test_a_wrapper_resumes_with_what_the_config_lets_change():
    class Passing:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(vars(self)["inner"], name)

    for steps in (64, 128):
        with tiny(run_dir="run", total_steps=steps, anneal_learning_rate=True).build() as task:
            assert jaxppo.train(task.replace(learner=Passing(task.learner))).steps == steps


def test_an_update_keeps_what_a_subclasses_constructor_set():
    class Constant(Learner):
        def __init__(self, target=1.0, **fields):
            super().__init__(**fields)
            object.__setattr__(self, "target", target)

        def prepare(self, trajectory):
            batch = super().prepare(trajectory)
            return batch.replace(value_target=batch.value + self.target)

    with tiny(epochs=1, minibatches=1).build() as task:
        task = task.replace(learner=Constant(0.0, **vars(task.learner)))
        _, metrics = task.iterate(task.init(jax.random.key(0)))
    assert metrics["loss/value"] == pytest.approx(0, abs=1e-10)


def test_a_loss_that_drops_the_steps_context_is_refused():
    class Forgetful(Learner):
        def loss(self, variables, batch, count=None):
            return super().loss(Variables(variables.params, variables.stats), batch)

    with tiny().build() as task, pytest.raises(ValueError, match=r"variables\.replace"):
        jaxppo.train(task.replace(learner=Forgetful(**vars(task.learner))))
