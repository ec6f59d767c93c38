"""What an env gives is checked alike in training, in evaluation and in `agent.act`."""

import dataclasses
import functools
import random
import sys
import types

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from host_envs import Gives, HostCounter, UsesGlobals
from probes import Counter, box, first_rollout, tiny

import jaxppo
from jaxppo.envs import Step, open_env
from jaxppo.task import Weights

pytestmark = pytest.mark.filterwarnings("ignore:.*every reward has been", "ignore:.*WARN")
BYTES = spaces.Box(0, 255, (2,), np.uint8)
NESTED = spaces.Dict({"arm": spaces.Tuple([box(2), spaces.Discrete(3)])})


def play(env, workers=0, steps=20):
    with open_env(env, 2, workers) as envs:
        envs.reset([1, 2])
        return [envs.step(np.zeros(2, int)) for _ in range(steps)]


def agent_for(space):
    with tiny(env=functools.partial(Gives, space, None)).build() as task:
        variables = task.new_variables(jax.random.key(0))
        moments = jaxppo.masked.Moments.empty()
        return task.hooks.make_agent(Weights(variables.params, variables.stats, moments))


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (BYTES, [0, 0.8], r"observation, at index \[1\], holds 0.8, which is no uint8"),
        (BYTES, [300, 40], r"at index \[0\], holds 300, which is no uint8"),
        (BYTES, [100, -1], "holds -1, which is no uint8"),
        (BYTES, [np.nan, 99], "holds nan, which is no uint8"),
        (spaces.Discrete(9), 0.5, "holds 0.5, which is no int32"),
        (spaces.Discrete(3), 2**32, r"holds 4.294967e\+09, which is no int32"),
        (spaces.MultiBinary(2), [0.5, 1], "holds 0.5, which is no int8"),
        (NESTED, {"arm": ([0], 1)}, r"observation\['arm'\]\[0\] has the shape \(1,\); give \(2,\)"),
        (NESTED, {"arm": ([0, 0],)}, r"observation\['arm'\] needs 2 parts"),
        (NESTED, {"leg": 0}, r"needs the keys \['arm'\], but is \['leg'\]"),
        (box(2), ["left", "up"], "holds 'left', which does not fit"),
    ],
)
def test_what_the_network_would_misread_is_refused_in_the_same_words(space, value, message):
    env, agent = functools.partial(Gives, space, value), agent_for(space)
    with pytest.raises(ValueError, match=message):
        agent.act(value)
    with pytest.raises(ValueError, match=f"In the env Gives, .*{message}"):
        jaxppo.evaluate(agent, env)
    with pytest.raises(ValueError, match=f"In the env Gives, .*{message}"):
        play(env)


@pytest.mark.parametrize("workers", [0, 2])
def test_scaled_pixels_in_a_box_of_bytes_stop_the_run_before_it_writes(workers, tmp_path):
    env = functools.partial(Gives, BYTES, [0.2, 0.8])
    with pytest.raises(ValueError, match=r"env Gives.*holds 0\.2, which is no uint8.*float32"):
        jaxppo.train(tiny(env=env, workers=workers))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (box(2), [0, 1.5], r"index \[1\], holds 1.5, which lies outside its Box's bounds, -1 to 1"),
        (spaces.MultiBinary(2), [2, 0], "holds 2, which lies outside MultiBinary"),
        (spaces.Dict({"a": box(1)}), {"a": [0], "goal": [1]}, r"lacks observation\['goal'\]"),
    ],
)
def test_what_is_only_unusual_warns_once(space, value, message):
    env, agent = functools.partial(Gives, space, value), agent_for(space)
    for use in (
        lambda: [agent.act(value) for _ in range(3)],
        lambda: jaxppo.evaluate(agent, env, 2),
        lambda: play(env),
    ):
        with pytest.warns(jaxppo.TrainingWarning, match=message) as seen:
            use()
        assert sum(x.category is jaxppo.TrainingWarning for x in seen) == 1


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (spaces.Discrete(3), 3, r"observation holds 3, which lies outside Discrete\(3\)"),
        (spaces.Discrete(3, start=1), 0, "holds 0, which lies outside"),
        (spaces.MultiDiscrete([2, 5]), [1, -1], r"at index \[1\], holds -1, which lies outside"),
        (NESTED, {"arm": ([0, 0], -1)}, r"observation\['arm'\]\[1\] holds -1"),
        (BYTES, [127.5, 3], "holds 127.5, which is no uint8"),
    ],
)
def test_training_warns_of_what_it_can_still_tell_apart_and_an_agent_refuses(space, value, message):
    with pytest.warns(jaxppo.TrainingWarning, match=f"{message}.*agent.act will refuse"):
        play(functools.partial(Gives, space, value))
    with pytest.raises(ValueError, match=message):
        agent_for(space).act(value)


@pytest.mark.filterwarnings("ignore::jaxppo.TrainingWarning")
def test_two_values_that_the_network_would_see_alike_are_refused():
    with pytest.raises(ValueError, match=r"Gives, the observation holds 4, which lies outside"):
        play(functools.partial(Gives, spaces.Discrete(3), lambda time: 2 + time))

    class Either(Shows):
        def reset(self, key):
            return 0, jax.random.choice(key, jnp.array([5, 7]))

    with pytest.raises(ValueError, match=r"Either, the observation holds [57], which lies outside"):
        jaxppo.train(tiny(env=Either(spaces.Discrete(2), 0), total_steps=64))


def test_a_vector_env_that_cannot_cast_is_explained():
    with pytest.raises(TypeError, match=r"could not be cast: .* give its space's dtype"):
        play(SyncVectorEnv([functools.partial(Gives, BYTES, [0.2, 0.8])] * 2))


def test_digits_that_float32_loses_are_named():
    clock = spaces.Box(0, np.inf, (2,), np.float64)
    with pytest.warns(jaxppo.TrainingWarning, match=r"index \[1\], holds 1700000000 and moves"):
        play(functools.partial(Gives, clock, lambda time: [1e6 * time, 1.7e9 + time]))


@pytest.mark.filterwarnings("error::jaxppo.TrainingWarning")
@pytest.mark.parametrize("mode", [None, *gymnasium.vector.AutoresetMode])
def test_a_placeholder_at_an_episodes_end_and_a_rounded_bound_pass(mode):
    space = spaces.Tuple([spaces.Discrete(3), box(1)])
    make = functools.partial(Gives, space, lambda time: (time, [1 + 1e-7]))
    if mode:
        make = SyncVectorEnv([make] * 2, autoreset_mode=mode)
    assert sum(outcome.terminated.sum() for _, outcome in play(make, steps=12)) >= 6


@dataclasses.dataclass(frozen=True)
class Shows:
    observation_space: spaces.Space = dataclasses.field(repr=False, hash=False)
    value: object = dataclasses.field(repr=False, hash=False)
    action_space = spaces.Discrete(2)

    def reset(self, key):
        return 0, self.value

    def step(self, state, action, key):
        return Step(state, self.value, action, True, False)


def test_a_jax_envs_observations_are_checked_too():
    env = Shows(NESTED, {"arm": (jnp.zeros(2), 3)})
    message = r"In the env Shows, the observation\['arm'\]\[1\] holds 3, which lies outside"
    with pytest.warns(jaxppo.TrainingWarning, match=message):
        jaxppo.evaluate(agent_for(NESTED), env)
    with pytest.raises(ValueError, match=r"\['arm'\]\[0\] has the shape \(3,\); give \(2,\)"):
        jaxppo.train(tiny(env=Shows(NESTED, {"arm": (jnp.zeros(3), 0)})))


def test_a_jax_env_warns_once_for_training_and_evaluation_and_logs_no_findings():
    with pytest.warns(jaxppo.TrainingWarning) as seen:
        result = jaxppo.train(tiny(env=Shows(BYTES, jnp.array([0, 0.8])), eval_every=1))
    (warning,) = (str(x.message) for x in seen if x.category is jaxppo.TrainingWarning)
    assert "Shows, the observation, at index [1], holds 0.8, which is no uint8" in warning
    assert not any("suspect" in name for name in result.history)
    with pytest.warns(jaxppo.TrainingWarning, match=r"index \[0\], holds NaN"):
        jaxppo.evaluate(result.agent, Shows(BYTES, jnp.array([jnp.nan, 1])))


def test_a_step_that_is_cast_to_its_resets_narrower_type_warns():
    class Widens(Shows):
        def step(self, state, action, key):
            return Step(state, jnp.array([300, 0]), action, False, False)

    with pytest.warns(jaxppo.TrainingWarning, match="as uint8, so its step's int32 is cast"):
        first_rollout(tiny(env=Widens(BYTES, jnp.zeros(2, jnp.uint8))))


def test_demonstrations_are_validated_alike():
    shown = jaxppo.Imitation(observations=[[0.2, 0.8]], actions=[1])
    with pytest.raises(ValueError, match=r"imitation.observations, .* 0.2, which is no uint8"):
        jaxppo.train(tiny(env=functools.partial(Gives, BYTES, [0, 0]), imitation=shown))


def test_a_dataclass_env_may_hold_a_key():
    @dataclasses.dataclass(frozen=True)
    class Keyed(Counter):
        key: object = None

    config = tiny(env=Keyed(key=jax.random.key(1)), run_dir="run")
    assert jaxppo.train(config).steps == jaxppo.train(config).steps == 256
    with pytest.raises(ValueError, match="other settings"):
        jaxppo.train(config.replace(env=Keyed(key=jax.random.key(2))))


def with_step(change):
    class Old(HostCounter):
        def step(self, action):
            return change(*super().step(action))

    return Old


class NoSeed(HostCounter):
    def reset(self):
        return self.count, {}


class NoInfo(HostCounter):
    def reset(self, *, seed=None, options=None):
        return self.count


FOUR = with_step(lambda x, reward, done, _, info: (x, reward, done, info))
OLD_WAYS = {
    "step returned 4 values.*Split the old Gym API's done": FOUR,
    r"take seed and options.*def reset\(self, \*, seed=None": NoSeed,
    r"reset must return \(observation, info\)": NoInfo,
}


@pytest.mark.parametrize("message", OLD_WAYS)
@pytest.mark.parametrize("way", ["plain", "wrapped", "vector", "workers"])
def test_an_env_for_the_old_gym_is_told_what_to_change(message, way):
    def wrapped():
        return gymnasium.wrappers.TimeLimit(OLD_WAYS[message](), 9)

    env = {"plain": OLD_WAYS[message], "vector": SyncVectorEnv([wrapped] * 2)}.get(way, wrapped)
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        play(env, workers=way == "workers")


def test_an_old_gym_env_in_an_async_vector_env_is_told_too():
    env = AsyncVectorEnv([FOUR] * 2, context="spawn")
    with pytest.raises(ValueError, match="step returned 4 values"):
        play(env)
    env.close(terminate=True)


@pytest.mark.parametrize("in_vector", [False, True])
def test_a_step_that_fails_is_not_repeated_and_keeps_its_error(in_vector):
    steps = []

    def make():
        counted = with_step(lambda *results: steps.append(results) or results)
        return gymnasium.wrappers.TransformReward(counted(), lambda _: int("none"))

    with pytest.raises(ValueError, match=r"^invalid literal"):
        play(SyncVectorEnv([make] * 2) if in_vector else make)
    assert len(steps) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, _, *rest: (x, None, *rest), "the reward is None, but must be one number"),
        (lambda x, _, *rest: (x, [1, 2], *rest), r"the reward is \[1, 2\]"),
        (lambda x, r, _, *rest: (x, r, {"a": False}, *rest), "terminated is {'a': False}"),
        (lambda x, r, done, *rest: (x, done, 0.5, *rest), "terminated is 0.5.*in that order"),
        (lambda *results: (*results[:4], None), "the info is None, not a dict"),
        (lambda *results: None, "step returned None"),
    ],
)
def test_a_wrong_result_of_step_is_named(change, message):
    with pytest.raises(ValueError, match=f"In the env Old, {message}"):
        play(with_step(change))


def test_numbers_and_flags_may_come_in_any_usual_form():
    env = with_step(lambda x, r, done, *_: [x, np.array([2]), np.array([int(done)]), None, {}])
    outcome = play(env, steps=3)[-1][1]
    assert [x.tolist() for x in outcome[1:4]] == [[2, 2], [True, True], [False, False]]


def test_a_mask_of_logits_is_refused():
    with pytest.raises(ValueError, match="action mask holds -inf"):
        agent_for(box(2)).act([0, 0], action_mask=[0, -np.inf])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x: (x, x, 1.0, False), "Odd.step gave 4 values"),
        (lambda x: (x, x, None, False, False), "Odd.step gave reward as None"),
        (lambda x: (x, x, 1.0, False, False, {"why": "fell"}), r"info\['why'\] as 'fell'"),
    ],
)
def test_a_wrong_result_of_a_jax_envs_step_is_named(step, message):
    class Odd(Counter):
        def step(self, state, action, key):
            return step(state)

    with pytest.raises(ValueError, match=message):
        first_rollout(tiny(env=Odd()))


@pytest.mark.parametrize(
    ("library", "message"),
    [
        ("sb3", "Stable-Baselines3 VecEnv.*Pass the function"),
        ("gym", "old gym package"),
        ("mine", "Derive it.* from gymnasium.Env"),
    ],
)
def test_another_librarys_env_is_told_apart(library, message, monkeypatch):
    bases = {
        "sb3": type("VecEnv", (), dict.fromkeys(("step_async", "step_wait", "env_method"))),
        "gym": type("Env", (), {}),
        "mine": object,
    }
    monkeypatch.setitem(sys.modules, "gym", types.ModuleType("gym"))
    sys.modules["gym"].Env = bases["gym"]
    members = {name: getattr(HostCounter, name) for name in ("step", "reset", "action_space")}
    kind = type("Theirs", (bases[library],), members | {"observation_space": box(1)})
    for env in (kind(), kind):
        with pytest.raises(ValueError, match=message):
            jaxppo.train(tiny(env=env))


def test_an_unknown_name_gets_the_advice_for_its_family(monkeypatch):
    def advice(name):
        with pytest.raises(ValueError, match="is not known") as caught:
            jaxppo.train(tiny(env=name))
        return str(caught.value)

    assert "package ale-py: install that" in advice("ALE/Zz-v5")
    assert "gymnax" not in advice("ALE/Zz-v5") + advice("gymnasium:CartPol-v1") + advice(
        "CartPole-v9"
    )
    monkeypatch.setitem(sys.modules, "ale_py", types.ModuleType("ale_py"))
    assert "install that" not in advice("ale_py:ALE/Zz-v5")


def test_an_env_that_draws_from_global_generators_repeats_in_workers():
    def draws():
        random.seed(5)
        np.random.seed(5)
        return play(UsesGlobals, workers=2, steps=2)[-1][0].observation

    first = draws()
    np.testing.assert_array_equal(first, draws())
    assert len(np.unique(first)) == first.size
