"""What a term sees, and the shapes that it may return."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from probes import assert_trees_close, first_rollout, tiny
from rlhf_runs import tiny_rlhf
from test_learner import KEY, Bigram, generate, make
from tiny_models import write_model

import jaxppo
from jaxppo import losses
from jaxppo.losses import Term


@pytest.mark.parametrize("micro_batches", [1, 4])
def test_terms_for_each_row_and_in_all_do_not_depend_on_the_split(micro_batches):
    variables = Bigram().init(KEY)
    rows = generate(variables, KEY)
    rows = rows.replace(mask=rows.mask.at[:3].set(False))
    terms = {
        "length": Term(lambda now, batch: batch.mask.sum(1) * now.params["critic"].sum() + 1, 2.0),
        "decay": Term(lambda now, _: optax.tree.norm(now.params["actor"], squared=True), 0.5),
    }
    learner = make(terms=terms, micro_batches=micro_batches)
    gradient, metrics = jax.jit(learner.gradient)(variables, learner.prepare(rows))
    mean_length, square = rows.mask.sum() / 29, (variables.params["actor"] ** 2).sum()
    expected = {"actor": variables.params["actor"], "critic": np.full(4, 2 * mean_length)}
    assert_trees_close(gradient, expected, rtol=1e-5)
    assert metrics["loss/length"] == pytest.approx(1)
    assert metrics["loss/total"] == pytest.approx(2 + 0.5 * square)


def test_a_term_runs_the_policy_on_other_inputs_and_is_differentiated_through_it():
    trajectory, _, policy, variables = first_rollout(tiny())

    def mirrored(batch):
        return batch.replace(observation=-batch.observation)

    term = Term(lambda now, batch: now.on(mirrored(batch)).value ** 2)
    learner = make(policy=policy, terms={"mirrored": term})
    expected = jax.grad(
        lambda params: jnp.mean(
            policy.evaluate(variables.replace(params=params), mirrored(trajectory)).value ** 2
        )
    )(variables.params)
    ours = learner.gradient(variables, learner.prepare(trajectory))[0]
    assert_trees_close(ours, expected, atol=1e-6)


def test_terms_see_the_step_the_old_distribution_and_the_weights():
    terms = {
        "step": Term(lambda now, _: now.step, 0.0),
        "kl": Term(lambda now, old: old.extras["distribution"].kl(now.extras["distribution"]), 0.0),
        "rows": Term(lambda now, _: len(now.params["critic"]["head"]["kernel"].T), 0.0),
        # Its gradient is NaN, and with a weight of 0 must do no harm.
        "root": Term(
            lambda now, _: jnp.sqrt(0 * now.value + 0 * now.params["critic"]["head"]["bias"]), 0
        ),
    }
    history = jaxppo.train(tiny(loss_terms=terms, learning_rate=0.01, callbacks=[print])).history
    assert history["loss/step"].tolist() == [1.5, 5.5, 9.5, 13.5]
    assert history["loss/rows"].tolist() == [8] * 4
    assert history["update/gradient_steps"].tolist() == [4] * 4
    np.testing.assert_allclose(history["loss/kl"], history["policy/kl"], rtol=0.5)
    assert history["loss/kl"].min() > 0


@pytest.mark.parametrize(
    "fields",
    [{}, {"callbacks": [print]}, {"callbacks": [print], "env": "gymnasium:CartPole-v1"}],
)
def test_a_term_that_is_only_logged_needs_no_gradient(fields):
    def doublings(now, _):
        return jax.lax.while_loop(lambda x: x < 100, lambda x: 2 * x, 1 + 0 * now.value.sum())

    config = tiny(loss_terms={"doubled": Term(doublings, 0.0)}, total_steps=64, **fields)
    history = jaxppo.train(config).history
    assert (history["loss/doubled"], history["coefficient/loss_terms.doubled.weight"]) == (128, 0)


def copied_terms():
    """PPO's terms, as a user would write them."""

    def policy(now, batch):
        clip = now.value_of("clip")
        return losses.clipped_surrogate(now.log_prob, batch.log_prob, batch.advantage, clip)

    return {
        "policy": Term(policy, per_step=True),
        "value": Term(
            lambda now, x: (now.value - x.value_target) ** 2, "value_coef", per_step=True
        ),
        "entropy": Term(lambda now, _: -now.entropy, "entropy_coef", per_step=True),
    }


@pytest.fixture(params=["control", "language model"])
def task_and_shapes(request, tmp_path):
    config = tiny(num_envs=1024, minibatches=1)  # Large enough for a CPU to split.
    if request.param != "control":
        config = tiny_rlhf(write_model(tmp_path / "model", "gpt2", n_layer=1))
    with config.build() as task:
        state = task.init(KEY)
        yield task, state, task.collect(state)[1]


def lowered(task, state, rollout, **fields):
    task = task.replace(learner=task.learner.replace(**fields))
    return jax.jit(task.learn).lower(state, rollout).as_text()


def test_a_users_copy_of_our_terms_gives_our_program(task_and_shapes):
    ours = lowered(*task_and_shapes)
    assert lowered(*task_and_shapes, terms=copied_terms()) == ours
    undeclared = {name: Term(x.function, x.weight) for name, x in copied_terms().items()}
    assert lowered(*task_and_shapes, terms=undeclared) != ours

    wrong = {
        "cannot read the weights": lambda now, batch: now.on(batch).value,
        "cannot read the weight": lambda now, _: now.value * optax.tree.norm(now.params),
        "if per_step is False": lambda now, _: now.value.mean(),
    }
    for message, function in wrong.items():
        with pytest.raises((TypeError, ValueError), match=message):
            lowered(*task_and_shapes, terms={"x": Term(function, per_step=True)})


def test_a_term_that_declares_nothing_sees_the_whole_minibatch():
    ours, rows = losses.ppo_terms()["policy"].function, set()

    def wrapped(now, batch):
        rows.add(len(batch.mask))
        return ours(now, batch)

    config = tiny(num_envs=1024, minibatches=1, loss_terms={"policy": Term(wrapped)})
    with config.build() as task:
        jax.eval_shape(lambda: task.iterate(task.init(KEY)))
    assert rows == {1024 * 16}


def test_a_per_step_term_of_weight_0_cannot_spoil_the_gradient():
    root = Term(lambda now, _: jnp.sqrt(0 * now.value), 0.0, per_step=True)
    history = jaxppo.train(tiny(loss_terms={"root": root})).history
    assert history["update/gradient_steps"].tolist() == [4] * 4
