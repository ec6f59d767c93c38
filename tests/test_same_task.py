"""A resume notices another task by the plain data in a config's code, and by nothing else."""

import argparse
import dataclasses
import json
import time
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import optax
import pytest
from host_envs import HostCounter
from probes import Counter, tiny

import jaxppo
from jaxppo._python_envs.batch import EnvList
from jaxppo.run.sameness import changed_details, details_of

PENDULUM = partial(gymnasium.make, "Pendulum-v1")


def make(length=3, layout=None, api_key=None, **options):
    return HostCounter(length)


def closing_over(length):
    return lambda: HostCounter(length)


class Plain:
    """A JAX env that is no dataclass, and counts how often it is traced."""

    observation_space, action_space = Counter.observation_space, Counter.action_space

    def __init__(self, length=3, **attributes):
        self.length, self.traces = length, 0
        vars(self).update(attributes)

    def reset(self, key):
        self.traces += 1
        return Counter().reset(key)

    def step(self, *arguments):
        return Counter(self.length).step(*arguments)


class Settable(Plain):
    def set_length(self, length):
        self.length = length

    def label(self, state):
        state.length = self.length


@dataclasses.dataclass
class Flags:
    size: int = 3
    num_iterations: int = 1


def reading(**flags):
    args = argparse.Namespace(**flags)
    return lambda: HostCounter(args.size)


def reading_a_global(**flags):
    return eval("lambda: ARGS['size']", {"ARGS": flags})


@dataclasses.dataclass(frozen=True)
class Holder(Counter):
    inner: object = None


def vector(**options):
    return gymnasium.make_vec("Pendulum-v1", 4, vectorization_mode="sync", **options)


def stored(config):
    return json.loads(json.dumps({name: x.value for name, x in details_of(config).items()}))


def changes(before, now):
    """What refuses a resume, and what only warns."""
    return by_weight(stored(tiny(**before)), details_of(tiny(**now)))


def by_weight(before, now):
    return [
        changed_details(before, {name: x for name, x in now.items() if x.decisive == sure})
        for sure in (True, False)
    ]


@pytest.mark.parametrize(
    ("before", "now", "message"),
    [
        (partial(PENDULUM, g=2), partial(PENDULUM, g=9.8), "env.g was 2, and is now 9.8"),
        (PENDULUM, partial(PENDULUM, g=2), 'env.keys was [], and is now ["g"]'),
        (PENDULUM, partial(gymnasium.make, "MountainCarContinuous-v0"), "env.id has changed"),
        (partial(make), partial(make, 4), "env.length was 3, and is now 4"),
        (partial(make, 3, np.eye(2)), partial(make, 3, -np.eye(2)), "env.layout has changed"),
        (partial(make, 3, {"a": [1]}), partial(make, 3, {"a": [2]}), "env.layout.a.0 was 1"),
        (partial(make, key_reward=0.5), partial(make, key_reward=1.0), "env.key_reward was 0.5"),
        (partial(make, wind_dir=0), partial(make, wind_dir=90), "env.wind_dir was 0"),
        (partial(make, key_at=(1, 2)), partial(make, key_at=(1, 3)), "env.key_at.1 was 2"),
        (partial(make, seed=1, g=2), partial(make, seed=1, g=3), "env.g was 2"),
        (Settable(3), Settable(4), "env.length was 3, and is now 4"),
        (Plain(3), Plain(4), "env.length was 3, and is now 4"),
        (Holder(inner=Plain(3)), Holder(inner=Plain(4)), "env.inner.length was 3"),
        (vector(g=2), vector(g=3), "spec.g was 2, and is now 3"),
    ],
)
def test_another_task_is_refused(before, now, message):
    assert message in changes({"env": before}, {"env": now})[0]
    assert changes({"env": now}, {"env": now}) == ["", ""]


@pytest.mark.parametrize(
    ("field", "before", "now"),
    [
        ("learning_rate", optax.linear_schedule(1e-3, 0, 100), optax.linear_schedule(1e-3, 0, 200)),
        ("optimizer", optax.sgd(0.1), optax.sgd(0.2)),
        ("env", partial(make, data="/a/b.csv"), partial(make, data="/c/b.csv")),
        ("env", partial(make, seed=1), partial(make, seed=2)),
        ("env", partial(make, SimpleNamespace(total=1)), partial(make, SimpleNamespace(total=2))),
        ("env", closing_over(3), closing_over(4)),
        ("env", closing_over(True), closing_over(False)),
        ("env", lambda n=3: make(n), lambda n=4: make(n)),
        ("env", reading(size=3), reading(size=4)),
        ("env", reading_a_global(size=3), reading_a_global(size=4)),
        ("env", Plain(number=1), Plain(number=2)),
        ("env", partial(make, level=1), partial(make, level=2)),
        ("env", partial(make, fail_at=50), partial(make, fail_at=None)),
        ("env", partial(make, data_dir="/a"), partial(make, data_dir="/b")),
        ("env", partial(make, Flags()), partial(make, Flags(num_iterations=2))),
        ("env", partial(make, 3, {"steps": 1}), partial(make, 3, {"steps": 2})),
        ("env", partial(make, size=3, epochs=1), partial(make, size=3, epochs=2)),
        ("env", Plain(noise=0.123456789), Plain(noise=0.987654321)),
    ],
)
def test_what_may_be_another_task_only_warns(field, before, now):
    refusal, warning = changes({field: before}, {field: now})
    assert not refusal
    assert warning.startswith(f"{field}.")


@pytest.mark.parametrize(
    ("before", "now"),
    [
        (partial(make, 3), partial(make, length=3)),
        (reading(size=3, steps=1, note="a"), reading(size=3, steps=2, note="b")),
        (partial(make, tmp=Path("/a")), partial(make, tmp=Path("/b"))),
        (partial(make), partial(make, 3, render_mode="human", log_dir="/tmp/x", port=5000)),
        (partial(make, 3, None, "hunter"), partial(make, 3, None, "gatherer")),
        (partial(make, to="http://a:hunter@b/c"), partial(make, to="10.0.0.1:80")),
        (Plain(password="hunter", helper=object()), Plain(password="other", helper=object())),
        (Plain(traces=7, born=time.time()), Plain(born=time.time() + 60, new=1)),
    ],
)
def test_what_is_harmless_passes_and_no_secret_is_stored(before, now):
    assert changes({"env": before}, {"env": now}) == ["", ""]
    assert "hunter" not in str(stored(tiny(env=before)))


def test_a_run_with_another_argument_is_refused_until_the_entry_is_deleted():
    config = tiny(env=partial(PENDULUM, g=2), run_dir="run", total_steps=64)
    jaxppo.train(config)
    other = config.replace(env=partial(PENDULUM, g=10))
    with pytest.raises(ValueError, match=r"another task: env\.g was 2, and is now 10"):
        jaxppo.train(other)
    record = json.loads(Path("run/run.json").read_text())
    record["details"] = {n: x for n, x in record["details"].items() if not n.endswith(".g")}
    Path("run/run.json").write_text(json.dumps(record))
    assert jaxppo.train(other).iterations == 1


def test_an_argument_may_change_once_the_env_has_failed():
    class Brittle(HostCounter):
        def __init__(self, lasts):
            super().__init__()
            self.left = lasts

        def step(self, action):
            self.left -= 1
            if not self.left:
                raise ConnectionError
            return super().step(action)

    def run(lasts):
        return jaxppo.train(tiny(env=partial(Brittle, lasts), run_dir="run"))

    with pytest.raises(ConnectionError):
        run(40)
    with pytest.warns(jaxppo.TrainingWarning, match="resumes, though env.lasts was 40"):
        assert run(1000).iterations == 4
    with pytest.raises(ValueError, match="another task"):
        run(2000)


@pytest.mark.parametrize("workers", [0, 1])
def test_what_an_env_was_made_with_is_compared(workers):
    config = tiny(run_dir="run", total_steps=64, workers=workers)
    jaxppo.train(config.replace(env=lambda: gymnasium.make("Pendulum-v1", g=2)))
    with pytest.raises(ValueError, match=r"spec\.g was 2, and is now 9"):
        jaxppo.train(config.replace(env=lambda: gymnasium.make("Pendulum-v1", g=9)))


def test_a_host_envs_attributes_warn_unless_they_are_random_and_its_wrappers_refuse():
    def made(length, limit):
        def make():
            env = HostCounter(length)
            env.goal = np.random.default_rng().integers(10**5)
            return gymnasium.wrappers.TimeLimit(env, limit)

        return EnvList([make(), make()]).details

    before = {name: detail.value for name, detail in made(3, 10).items()}
    assert by_weight(before, made(4, 20)) == [
        "env.made.TimeLimit.max_episode_steps was 10, and is now 20",
        "env.made.unwrapped.length was 3, and is now 4",
    ]


def test_what_changes_during_a_run_never_blocks_it():
    def run(env, steps, callbacks=()):
        return jaxppo.train(tiny(env=env, run_dir="run", total_steps=steps, callbacks=callbacks))

    env = Plain(level=0)
    run(env, 64, [lambda _: setattr(env, "level", 1)])
    with warnings.catch_warnings(action="error", category=jaxppo.TrainingWarning):
        run(env, 128)
        assert run(Plain(level=0), 128).iterations == 2
