"""Coefficients are data: schedules, callbacks that change a run, and the rate that follows a KL."""

import dataclasses

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from probes import assert_same_run, box, first_rollout, tiny

import jaxppo
from jaxppo._update.kl_control import adaptive_rate
from jaxppo.envs import Step
from jaxppo.losses import Term
from jaxppo.run import compilation

VALUES = {
    **{"learning_rate": 0.01, "critic_learning_rate": 0.02, "max_grad_norm": 0.3},
    **{"target_kl": 0.5, "gamma": 0.9, "gae_lambda": 0.8, "clip": 0.1, "dual_clip": 1.01},
    **{"value_clip": 0.01, "value_coef": 0.2, "entropy_coef": 0.3},
}


def size(now, batch):
    return now.value**2


@dataclasses.dataclass(frozen=True)
class Paying:
    """Each episode is one step, which pays `wage`."""

    wage: float = 1.0
    size: int = 1
    unread: float = 0.0
    observation_space, action_space = box(1), gymnasium.spaces.Discrete(2)

    def reset(self, key):
        return 0, jnp.zeros(self.size)

    def step(self, state, action, key):
        return Step(state, jnp.zeros(1), self.wage, True, False)


class HostPaying(gymnasium.Env):
    observation_space, action_space, wage, bonus = (
        Paying.observation_space,
        Paying.action_space,
        1,
        0,
    )

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, "f"), {}

    def step(self, action):
        return np.zeros(1, "f"), self.wage + self.bonus, True, False, {}

    def add(self, amounts):
        assert type(amounts) is tuple
        self.bonus += sum(amounts)


@pytest.fixture
def compilations(monkeypatch):
    calls, original = [], compilation.main_program
    monkeypatch.setattr(compilation, "main_program", lambda *x: calls.append(x) or original(*x))
    return calls


def test_a_schedule_a_callback_and_a_number_give_the_same_run(compilations):
    """Each run has the first values for one iteration, and then the others."""

    def step_up(first, second):
        return lambda step: jnp.where(step < 4, first, second)

    def set_all(progress):
        for name, value in VALUES.items():
            progress.set_coefficient(name, value)
        progress.set_coefficient("loss_terms.size.weight", 2.0)
        assert progress.coefficients["clip"] == pytest.approx(0.1)

    first = {name: 1.1 * value for name, value in VALUES.items()}
    schedules = {name: step_up(first[name], VALUES[name]) for name in VALUES}
    scheduled = jaxppo.train(tiny(loss_terms={"size": Term(size, step_up(0, 2))}, **schedules))
    called = jaxppo.train(tiny(loss_terms={"size": Term(size, 0)}, callbacks=[set_all], **first))
    assert_same_run(called, scheduled, 1e-5)
    assert len(compilations) == 2
    for name, value in VALUES.items():
        np.testing.assert_allclose(called.history[f"coefficient/{name}"][:2], [first[name], value])
    assert called.history["coefficient/loss_terms.size.weight"].tolist() == [0, 2, 2, 2]


def test_every_coefficient_in_the_state_moves_the_weights():
    with tiny(**VALUES, loss_terms={"size": Term(size)}).build() as task:
        state = task.init(jax.random.key(0))
        assert set(state.coefficients) == {*VALUES, "loss_terms.size.weight"}
        usual = task.iterate(state)[0].params
        for name, value in state.coefficients.items():
            # A tighter value_clip would clip the same steps.
            other = {"target_kl": 1e-9, "dual_clip": 3, "value_clip": 3}.get(name, value / 50)
            after = task.iterate(state.with_coefficients({name: other}))[0].params
            assert optax.tree.norm(optax.tree.sub(after, usual)) > 0, name


def test_a_callbacks_metrics_and_coefficients_survive_a_resume():
    def change(progress):
        progress.log({"mine/square": progress.iteration**2}, nothing=np.nan)
        if progress.iteration in (1, 3):
            progress.set_coefficient("entropy_coef", 0.5 if progress.iteration == 1 else None)

    config = tiny(entropy_coef=lambda step: step / 100, callbacks=[change])
    whole = jaxppo.train(config)
    jaxppo.train(config.replace(run_dir="run", callbacks=[change, lambda x: x.iteration == 2]))
    assert_same_run(jaxppo.train(config.replace(run_dir="run")), whole, 0)
    np.testing.assert_allclose(whole.history["coefficient/entropy_coef"], [0, 0.5, 0.5, 0.12])
    assert whole.history["mine/square"].tolist() == [1, 4, 9, 16]
    assert "nothing" not in whole.history


@pytest.mark.parametrize(
    "fields",
    [{"env": Paying(), "devices": 2}, {"env": HostPaying}, {"env": HostPaying, "workers": 2}],
)
@pytest.mark.filterwarnings("ignore::jaxppo.TrainingWarning")
def test_a_callback_changes_the_envs_and_a_resume_keeps_that(fields, compilations):
    on_host = fields["env"] is HostPaying

    def raise_wage(progress):
        progress.envs.set("wage", 2 * progress.envs.get("wage")[0])
        if on_host:
            progress.envs.call("add", (50, 50))

    config = tiny(run_dir="run", callbacks=[raise_wage], total_steps=192, **fields)
    jaxppo.train(config)
    assert len(compilations) == (1 if on_host else 2)
    history = jaxppo.train(config.replace(total_steps=320, callbacks=[])).history
    bonus = np.array([0, 100, 200, 300, 300]) * on_host
    np.testing.assert_allclose(history["episode/return"], bonus + np.array([1, 2, 4, 8, 8]))


@pytest.mark.filterwarnings("ignore::jaxppo.TrainingWarning")
def test_a_callbacks_mistakes_are_named_and_change_nothing():
    mistakes = {
        "Did you mean 'entropy_coef'": lambda x: x.set_coefficient("entropy", 0.1),
        "no coefficient 'dual_clip'": lambda x: x.set_coefficient("dual_clip", 2),
        "gamma is 2, but must be from 0 to 1": lambda x: x.set_coefficient("gamma", 2),
        "clip is nan": lambda x: x.set_coefficient("clip", np.nan),
        "'loss/total' is taken": lambda x: x.log({"loss/total": 1}),
        "must be one number": lambda x: x.log(two=[1, 2]),
        "Did you mean 'wage'": lambda x: x.envs.set("wages", 1),
        "size cannot change in a compiled run": lambda x: x.envs.set("size", 2),
        "Neither reset nor step reads": lambda x: x.envs.set("unread", 2),
        "only numbers": lambda x: x.envs.set("wage", "high"),
        "must be plain data": lambda x: x.envs.set("wage", len),
        "A JAX env is pure": lambda x: x.envs.call("step"),
    }
    kept = []

    def try_all(progress):
        kept.append(progress)
        for message, mistake in mistakes.items():
            with pytest.raises((ValueError, TypeError, AttributeError), match=message):
                mistake(progress)

    jaxppo.train(tiny(env=Paying(), run_dir="run", total_steps=64, callbacks=[try_all]))
    with pytest.raises(RuntimeError, match="callback that has ended"):
        kept[0].set_coefficient("clip", 0.1)


@pytest.mark.parametrize("desired", [1e-5, 3e-3, 10.0])
def test_the_rate_follows_the_kl_as_a_plain_loop_of_rsl_rls_rule_does(desired):
    config = tiny(env="Pendulum-v1", epochs=8, minibatches=1, learning_rate=3e-3, target_kl=None)
    config = config.replace(normalize_rewards=False, max_grad_norm=None, desired_kl=desired)
    trajectory, _, policy, variables = first_rollout(config)
    with config.build() as task:
        learner = task.learner
    after, _ = jax.jit(learner.update)(learner.init(variables, 4), trajectory, jax.random.key(0))

    batch, adam, rate = learner.prepare(trajectory), optax.adam(1.0, eps=1e-5), 3e-3
    moments, gradient = adam.init(variables.params), jax.jit(learner.gradient)
    for step in range(8):
        new = jax.jit(policy.evaluate)(variables, batch).extras["distribution"]
        kl = batch.extras["distribution"].kl(new).mean()
        if step and kl > 2 * desired:
            rate = max(rate / 1.5, 1e-5)
        elif step and kl < desired / 2:
            rate = min(rate * 1.5, 1e-2)
        updates, moments = adam.update(gradient(variables, batch)[0], moments)
        variables = variables.replace(params=optax.tree.add_scale(variables.params, rate, updates))
    assert after.coefficients["learning_rate"] == pytest.approx(rate)
    assert optax.tree.norm(optax.tree.sub(after.params, variables.params)) < 1e-4


def test_a_steered_rate_waits_for_the_critic_and_is_not_raised_to_its_floor():
    history = jaxppo.train(tiny(desired_kl=0.01, critic_warmup=2)).history
    rates = history["update/critic_learning_rate"]
    np.testing.assert_allclose(rates, [3e-4, 3e-4, 3e-4, 3e-4 * 1.5**3], rtol=1e-6)
    assert adaptive_rate(1e-6, kl=1.0, desired_kl=0.01) == pytest.approx(1e-6)


def test_a_steered_rate_survives_a_resume_and_suits_a_preset():
    config = tiny(desired_kl=0.01)
    whole = jaxppo.train(config)
    jaxppo.train(config.replace(run_dir="run", total_steps=128))
    assert_same_run(jaxppo.train(config.replace(run_dir="run")), whole, 0)
    assert whole.history["update/learning_rate"][1] == pytest.approx(3e-4 * 1.5**3)
    assert not jaxppo.presets.cartpole.replace(desired_kl=0.01).anneal_learning_rate


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"desired_kl": 0.01, "learning_rate": abs}, "learning_rate must be a number"),
        ({"desired_kl": 0.01, "optimizer": optax.sgd(1)}, "desired_kl.*no effect"),
        ({"desired_kl": 0.01, "epochs": 1, "minibatches": 1}, "two gradient steps"),
        ({"clip": lambda step: 0.2 if step else 0.1}, "clip must be a number, or a function"),
        ({"entropy_coef": lambda step: 1 / step}, "entropy_coef is inf at gradient step 0"),
        ({"loss_terms": {"size": Term(size, "big")}}, "no coefficient 'big'"),
        ({"loss_terms": {"size": Term(size, [1, 2])}}, "has the weight"),
    ],
)
def test_a_bad_coefficient_is_named(fields, message):
    with pytest.raises(ValueError, match=message):
        jaxppo.train(tiny(**fields))
