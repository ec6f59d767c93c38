"""What `train` shows and returns, also with a learner of a user's."""

import dataclasses
import pickle
import re
import shutil

import jax
import numpy as np
import optax
import pytest
from probes import Counter, tiny

import jaxppo
from jaxppo.learner import LearnerState
from jaxppo.run import results

# Of four rollouts of 16 steps, only the third sees episodes end, each with a return of 80.
ENV = Counter(length=40, reward=2.0)


def test_it_is_that_of_the_latest_episodes_also_of_a_finished_run(capsys):
    config = tiny(env=ENV, run_dir="run", quiet=False)
    result = jaxppo.train(config)
    assert np.isnan(result.history["episode/return"][-1])
    assert "256 steps  return 80 " in capsys.readouterr().out
    assert result.final_return == jaxppo.train(config).final_return == 80


def test_a_member_has_its_own_also_when_the_sweep_is_finished():
    grid = {"env": {"once": Counter(40), "twice": ENV}, "seed": [0, 1]}
    for _ in range(2):
        result = jaxppo.sweep(tiny(env=ENV, run_dir="sweep"), grid)
        assert [member.final_return for member in result] == [40, 40, 80, 80]


@pytest.mark.filterwarnings("ignore::jaxppo.TrainingWarning")
def test_there_is_none_before_an_episode_has_ended():
    assert jaxppo.train(tiny(env=ENV, total_steps=64)).final_return is None


class Counting(jaxppo.Method):
    def init_state(self, key, batch):
        return 0.0

    def after_update(self, iteration):
        return iteration.replace(state=self.state + iteration.batch.mask.sum())


@pytest.mark.parametrize("is_large", [False, True])
def test_the_last_state_also_of_a_finished_run(is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr(results, "_MAX_BYTES_TO_HOLD", 0)
    callbacks = [lambda progress: progress.set_coefficient("clip", 0.5)]
    config = tiny(methods={"seen": Counting()}, run_dir="run", callbacks=callbacks)
    for result in (jaxppo.train(config), jaxppo.train(config)):
        assert result.state.methods["seen"] == result.steps
        assert result.state.coefficients["clip"] == 0.5
        jax.tree.map(np.testing.assert_array_equal, result.state.params, result.agent.params)
    with pytest.raises(ValueError, match="Call train again"):
        pickle.loads(pickle.dumps(result)).state  # noqa: B018
    unread = jaxppo.train(config)
    shutil.rmtree("run")
    if is_large:
        with pytest.raises(FileNotFoundError, match="no longer has its checkpoint"):
            unread.state  # noqa: B018
    else:
        assert unread.state.learner.iteration == unread.iterations


def test_the_progress_line_shows_length_and_kl(capsys):
    result = jaxppo.train(tiny(quiet=False, total_steps=1024))
    line = re.search(r"100% .* return (\S+)  length (\S+)  KL (\S+) ", capsys.readouterr().out)
    # CartPole pays 1 a step.
    assert float(line[1]) == float(line[2]) == pytest.approx(result.final_return, rel=1e-3)
    assert float(line[3]) == pytest.approx(result.history["policy/kl"][-1], rel=0.05)


@dataclasses.dataclass(frozen=True)
class Shrinking:
    """A learner with no more than the protocol asks for."""

    policy: jaxppo.types.Policy
    optimizer: optax.GradientTransformation

    def init(self, variables, rows):
        return LearnerState.first(variables, self.optimizer, rows)

    def variables(self, state, frozen=None):
        return state.variables(frozen)

    def update(self, state, trajectory, key, frozen=None):
        params = optax.tree.scale(0.5, state.params)
        after = state.replace(params=params, iteration=state.iteration + 1)
        return after, {"norm": optax.tree.norm(params)}


def test_a_learner_of_ones_own_trains_and_resumes():
    for steps in (1, 2):
        config = tiny(run_dir="run", quiet=False)
        with config.replace(total_steps=steps * config.total_steps).build() as task:
            result = jaxppo.train(task.replace(learner=Shrinking(task.policy, optax.identity())))
    norms = result.history["norm"]
    np.testing.assert_allclose(norms, norms[0] * 0.5 ** np.arange(8), rtol=1e-5)
