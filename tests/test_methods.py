"""A method's heads, weights, state and hooks, in runs, resumes and sweeps."""

import dataclasses
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from host_envs import HostCounter
from probes import Counter, assert_same_run, assert_trees_close, differ, tiny
from rlhf_runs import tiny_rlhf
from tiny_models import write_model

import jaxppo
from jaxppo import masked, networks
from jaxppo.losses import Term
from jaxppo.run import compilation

pytestmark = pytest.mark.filterwarnings("ignore:.*every reward has been")


@dataclasses.dataclass
class Bonus(jaxppo.Method):
    """Adds to every reward, counts the rewards that it saw, and learns their size."""

    amount: float = 2.0

    def init_params(self, key, batch):
        return jnp.zeros(())

    def init_state(self, key, batch):
        return jnp.zeros(len(batch.mask))

    def terms(self):
        return {self.name: Term(lambda now, batch: (self.params - self.amount) ** 2)}

    def after_rollout(self, iteration):
        batch = iteration.batch
        total = self.state + batch.reward.sum(1)
        batch = batch.replace(reward=batch.reward + self.amount)
        return iteration.replace(batch=batch, state=total).log(total=total.sum(), own=self.params)


@dataclasses.dataclass(frozen=True)
class Phase(jaxppo.Method):
    """Every other iteration, fits a head to the constant 3."""

    def heads(self):
        return {"three": networks.Head(on="actor")}

    def before_update(self, iteration):
        return iteration.log(reward=masked.mean(iteration.batch.reward, iteration.batch.mask))

    def after_update(self, iteration):
        terms = {"error": Term(lambda now, _: (now.extras["three"] - 3) ** 2)}
        fit = lambda it: it.descend(it.batch, terms, epochs=30, minibatches=1)  # noqa: E731
        return iteration.when(iteration.number % 2 == 1, fit)


def both(**fields):
    methods = {"bonus": Bonus(), "phase": Phase()}
    return tiny(**{"methods": methods, "normalize_rewards": False, "learning_rate": 0.05} | fields)


@pytest.mark.parametrize("fields", [{"env": Counter(), "devices": 2}, {"env": HostCounter}])
def test_two_methods_combine_and_resume(fields):
    config, places = both(**fields), []
    look = [lambda now: places.append(now.state.methods["bonus"].sharding.shard_shape((4,)))]
    whole = jaxppo.train(config.replace(callbacks=look))
    history = whole.history
    assert places[0] == (4 // config.devices,)
    assert history["bonus/total"].tolist() == [64, 128, 192, 256]
    assert history["phase/reward"].tolist() == [3] * 4
    assert history["coefficient/methods.bonus.amount"].tolist() == [2] * 4
    assert history["bonus/own"][1] == pytest.approx(4 * 0.05, rel=0.05)  # Four steps of Adam.
    np.testing.assert_array_equal(history["phase/gradient_steps"], [np.nan, 30, np.nan, 30])
    assert history["phase/loss/error"][3] < history["phase/loss/error"][1] / 3

    jaxppo.train(config.replace(run_dir="run", total_steps=192))
    resumed = jaxppo.train(config.replace(run_dir="run"))
    if config.env is HostCounter:  # Its envs start again.
        assert resumed.history["bonus/total"].tolist() == [64, 128, 192, 256]
        assert resumed.history["bonus/own"][3] == history["bonus/own"][3]
    else:
        assert_same_run(resumed, whole, 0)
    assert_trees_close(jaxppo.load("run").params, resumed.agent.params)


def test_a_methods_fields_are_swept_in_one_program(monkeypatch):
    monkeypatch.setattr(compilation, "main_program", None)
    result = jaxppo.sweep(both(env=Counter()), {"methods.bonus.amount": [0, 5], "seed": [0]})
    assert [member.history["phase/reward"][-1] for member in result] == [1, 6]
    assert differ(result[0].agent.params, result[1].agent.params)
    # Each member's weight heads for its own amount, by four steps of Adam.
    own = [member.history["bonus/own"][1] for member in result]
    assert own == pytest.approx([0, 4 * 0.05], rel=0.05)


def test_init_from_passes_between_runs_with_and_without_methods():
    plain = jaxppo.train(tiny(total_steps=64))
    frozen = {"learning_rate": 0.0, "total_steps": 64, "normalize_rewards": True}
    extended = jaxppo.train(both(init_from=plain.run_dir, **frozen))
    assert "three" in extended.agent.params["actor"]["heads"]
    back = jaxppo.train(tiny(init_from=extended.run_dir, **frozen))
    assert_trees_close(back.agent.params, plain.agent.params)


def test_a_language_model_takes_a_method_and_a_scheduled_kl(tmp_path):
    model = write_model(tmp_path / "model", "llama", num_hidden_layers=1)
    config = tiny_rlhf(model, methods={"bonus": Bonus()}, kl_coef=lambda step: step / 100)
    result = jaxppo.train(config)
    np.testing.assert_allclose(result.history["rollout/kl_coef"], [0, 0.04])
    assert result.history["bonus/own"][1] == pytest.approx(4 * 0.01, rel=0.05)
    assert_trees_close(jaxppo.load(result.run_dir).params, result.agent.params)


def method(**members):
    return {"mine": type("Mine", (jaxppo.Method,), {"init_state": lambda *_: 0} | members)()}


def test_a_state_that_turns_nan_is_kept_as_it_was_and_named():
    def spoil(self, iteration):
        new = jnp.where(iteration.number == 1, jnp.nan, self.state + 1)
        return iteration.replace(state=new).log(state=self.state)

    with pytest.warns(
        jaxppo.TrainingWarning, match=r"state/mine.after_update, which therefore stays"
    ):
        result = jaxppo.train(tiny(methods=method(init_state=lambda *_: 0.0, after_update=spoil)))
    assert result.history["mine/state"].tolist() == [0, 1, 1, 2]


def count_in_python(self, iteration):
    self.calls = 1
    return iteration


@dataclasses.dataclass
class Derived(jaxppo.Method):
    half_life: "float | None" = 1.0

    def __post_init__(self):
        self.decay = 0.5 ** (1 / self.half_life)


def add_extra(_, iteration):
    return iteration.replace(batch=iteration.batch.replace(extras={"scale": jnp.ones(())}))


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"actor": Bonus()}, "the name 'actor'"),
        ({"bonus": Bonus}, "must be an instance"),
        ([Bonus()], "must be a dict"),
        (method(after_rollouts=abs), "Did you mean 'after_rollout'"),
        (method(heads={"cost": networks.Head()}), r"def heads\(self\)"),
        (method(after_update=lambda *_: None), "after_update returned NoneType"),
        (method(after_update=count_in_python), "sets self.calls, but runs only once"),
        (method(after_update=lambda _, it: it.replace(state=0.5)), "Start a float as 0.0"),
        (method(after_update=lambda _, it: it.log(all=it.batch.reward)), "give one number"),
        (method(before_update=add_extra), r"extras\['scale'\] has the shape \(\)"),
        (method(init_params=lambda *_: jnp.bfloat16(0)), "weights must be float32"),
        ({"first": Phase(), "second": Phase()}, "the head 'three', and so has another"),
        ({"derived": Derived()}, "Make decay a @property"),
        (method(after_rollout=lambda _, it: it.batch.advantage), "only from before_update on"),
        (method(terms=lambda _: {"bare": abs}), "must give losses.Term"),
        (method(terms=lambda _: {"bonus": Term(abs)}) | {"bonus": Bonus()}, "both have the term"),
    ],
)
def test_a_mistake_in_a_method_is_named_and_leaves_no_files(methods, message):
    with pytest.raises((ValueError, TypeError, AttributeError), match=message):
        jaxppo.train(tiny(methods=methods))
    assert not os.listdir()


def test_a_method_reads_and_replaces_weights_and_coefficients():
    def go_back(self, iteration):
        halved = {"clip": iteration.coefficients["clip"] / 2}
        return iteration.replace(params=self.state, coefficients=iteration.coefficients | halved)

    methods = method(init_state=lambda self, *_: self.policy_params, after_update=go_back)
    with tiny(methods=methods, gamma=optax.constant_schedule(0.9)).build() as task:
        first = task.init(jax.random.key(0))
        state, metrics = task.iterate(first)
    assert metrics["update/gradient_steps"] == 4
    assert_trees_close(state.params, first.params)
    assert state.coefficients["clip"] == np.float32(0.1)
    assert np.isnan(state.coefficients["gamma"])  # It still follows its schedule.


def test_a_late_reward_and_a_coefficient_out_of_range_warn():
    def late(_, iteration):
        batch = iteration.batch.replace(reward=-iteration.batch.reward)
        return iteration.replace(batch=batch, coefficients={"gamma": 3.0})

    with pytest.warns(jaxppo.TrainingWarning) as caught:
        jaxppo.train(tiny(methods=method(before_update=late), total_steps=64))
    said = " ".join(str(x.message) for x in caught)
    assert "Change rewards in after_rollout" in said
    assert "a method has set gamma to 3, but it should be from 0 to 1" in said
