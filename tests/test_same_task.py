"""A resume compares what was declared, and no name is special."""

import argparse
import collections
import dataclasses
import hashlib
import http
import json
import re
import runpy
import sys
import warnings
from functools import partial
from pathlib import Path

import gymnasium
import jax
import numpy as np
import optax
import pytest
from host_envs import HostCounter
from probes import Counter, tiny

import jaxppo
from jaxppo import lm, losses, networks
from jaxppo._config.description import describe
from jaxppo._store.digests import Digest, salted
from jaxppo._store.folder import RunFolder
from jaxppo._store.migrations import upgraded
from jaxppo.run.sameness import compare, declared_in

PENDULUM = partial(gymnasium.make, "Pendulum-v1")


def make(length=3, layout=None, **options):
    return HostCounter(length)


def closing_over(length):
    return lambda: HostCounter(length)


def reading(**flags):
    args = argparse.Namespace(**flags)
    return lambda: HostCounter(args.size)


def score(completions, **options):
    return [0.0] * len(completions)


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


@dataclasses.dataclass(frozen=True)
class Holder(Counter):
    inner: object = None
    hidden: str = dataclasses.field(default="", compare=False)


@dataclasses.dataclass(frozen=True)
class Distil(jaxppo.Method):
    teacher: object = None


class Scaled(gymnasium.RewardWrapper):
    def __init__(self, env, scale):
        super().__init__(env)
        self.scale = scale


class Flags(dict):
    __getattr__ = dict.__getitem__


def vector(**options):
    return gymnasium.make_vec("Pendulum-v1", 4, vectorization_mode="sync", **options)


def found(before, now, renamed=()):
    """`renamed` is a name of today, and the one that an older release had for it."""
    declared = {name: x.value for name, x in declared_in(before).items()}
    record = salted({"config": describe(before), "declared": declared, "salt": "s"}, "s")
    text = json.dumps(record)
    text = text.replace(*map(json.dumps, renamed)) if renamed else text
    return compare(json.loads(text), now, declared_in(now))


def refusals(before, now):
    assert found(now, now) == ({}, {}, {})
    return "; ".join(found(before, now).refused.values())


@pytest.mark.parametrize(
    ("before", "now", "message"),
    [
        (partial(PENDULUM, g=2), partial(PENDULUM, g=9.8), "env.g was 2, and is now 9.8"),
        (PENDULUM, partial(PENDULUM, g=2), "env.names has changed"),
        (PENDULUM, partial(gymnasium.make, "MountainCarContinuous-v0"), "env.id has changed"),
        (partial(make), partial(make, 4), "env.length was 3, and is now 4"),
        (partial(make, 3, np.eye(2)), partial(make, 3, -np.eye(2)), "env.layout has changed"),
        (partial(make, 3, {"a": [1]}), partial(make, 3, {"a": [2]}), "env.layout has changed"),
        (partial(make, 3, {"a": 1}), partial(make, 3, {"b": 1}), "env.layout has changed"),
        (partial(make, 3, {"a"}), partial(make, 3, {"b"}), "env.layout has changed"),
        (partial(make, 3, [0] * 99), partial(make, 3, [0] * 98 + [1]), "env.layout has changed"),
        (partial(make, 3, re.compile("a")), partial(make, 3, re.compile("b")), "env.layout"),
        (partial(make, 3, Path("a")), partial(make, 3, Path("b")), "env.layout has changed"),
        (partial(make, 3, None), partial(make, 3, [1]), "env.layout"),
        (partial(make, 3, np.sin), partial(make, 3, np.cos), "env.layout"),
        (partial(make, 3, abs), partial(make, 3, len), "env.layout"),
        (partial(make, seed=1), partial(make, seed=2), "env.seed was 1"),
        (closing_over(3), closing_over(4), "env.length was 3, and is now 4"),
        (partial(lambda source: 1, 0), partial(lambda source: 2, 0), "env.source_code has"),
        (lambda: make(3), lambda: make(4), "env.source has changed"),
        (Plain(3), Plain(4), "env.length was 3, and is now 4"),
        (Holder(inner=Plain(3)), Holder(inner=Plain(4)), "env.inner.length was 3"),
        (vector(g=2), vector(g=3), "spec.g was 2, and is now 3"),
    ],
)
def test_another_env_is_refused_by_name(before, now, message):
    assert message in refusals(tiny(env=before), tiny(env=now))


@pytest.mark.parametrize(
    ("name", "before", "now"),
    [
        ("answer_key", "gold", "silver"),
        ("judge_model", "org/small", "org/large"),
        ("port", 8000, 8001),
        ("device", "cpu", "cuda"),
        ("url", "http://a/b", "http://a/c"),
    ],
)
def test_no_argument_of_a_reward_is_special(name, before, now):
    rewards = (partial(score, **{name: x}) for x in (before, now))
    configs = [lm.RLHFConfig(model="m", prompts=["a"], reward={"r": x}) for x in rewards]
    assert refusals(*configs).startswith(f"reward.r.{name} ")


@pytest.mark.parametrize(
    "argument",
    [
        lambda x: [0] * 20_001 + [x],
        lambda x: {str(i): x * (i == 1) for i in range(20_001)},
        lambda x: np.append(np.zeros(2**22 + 1, np.int8), np.int8(x)),
        lambda x: np.array([str(x), None]),
        lambda x: collections.deque([x]),
        lambda x: Flags(a=x),
        lambda x: collections.UserDict(a=[0] * 20_001 + [np.float32(x)]),
        jax.random.key,
    ],
)
def test_every_item_of_an_argument_counts(argument):
    configs = [tiny(env=make, env_kwargs={"a": argument(x)}) for x in (1, 2)]
    assert refusals(*configs).startswith("env_kwargs.a")


def test_a_large_argument_hides_no_other():
    rows = [[b""] * 30] * 7_000
    configs = [tiny(env=partial(make, 3, rows, port=x)) for x in (1, 2)]
    assert list(found(*configs).refused) == ["env.port"]


def test_wrappers_and_their_arguments_are_compared():
    def config(wrap):
        return tiny(env=gymnasium.vector.SyncVectorEnv([lambda: wrap(PENDULUM())] * 4))

    bare, one, two = map(config, (lambda x: x, partial(Scaled, scale=1), partial(Scaled, scale=2)))
    assert "layers has changed" in refusals(bare, one)
    assert "Scaled.scale was 1, and is now 2" in refusals(one, two)


def test_an_object_with_a_dtype_is_compared_like_any_other():
    envs = [Plain(length, dtype=np.dtype("float32")) for length in (3, 4)]
    assert "length was 3, and is now 4" in refusals(*(tiny(env=x) for x in envs))


def test_another_optimiser_is_refused():
    assert refusals(tiny(optimizer=optax.sgd(0.1)), tiny(optimizer=optax.sgd(0.2)))
    assert refusals(tiny(optimizer=optax.adam(0.1)), tiny(optimizer=optax.lion(0.1)))


@pytest.mark.parametrize(
    ("before", "now"),
    [
        (partial(make, 3), partial(make, length=3)),
        (partial(make, 3, {"a": 1, "b": 2}), partial(make, 3, {"b": 2, "a": 1})),
        (reading(size=3, steps=1), reading(size=3, steps=2)),
        (Holder(hidden="a"), Holder(hidden="b")),
        (Plain(helper=object()), Plain(helper=object())),
    ],
)
def test_the_same_declaration_passes(before, now):
    assert found(tiny(env=before), tiny(env=now)) == ({}, {}, {})


@pytest.mark.parametrize(
    ("before", "now"),
    [
        (reading(size=3), reading(size=4)),
        (Plain(noise=1), Plain(noise=2)),
        (Plain(answers={"a": 1}), Plain(answers={"a": 2})),
    ],
)
def test_what_code_only_has_within_reach_warns(before, now):
    refused, _, doubtful = found(tiny(env=before), tiny(env=now))
    assert (len(refused), len(doubtful)) == (0, 1)


SCRIPT = """
from jaxppo import lm

def unrelated(): return 1
c = unrelated
def size(text): return len(text)

class Judge:
    def __call__(self, completions):
        return [size(c) * 2 for c in completions]  # A comment.

budget, rewards = 10, [lambda completions: [len(c) for c in completions], lambda completions: [0]]
config = lm.RLHFConfig(model="m", prompts=["a"], reward=dict(a=rewards[0], b=Judge()))
"""


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("[len(c)", "[-len(c)", ["reward.a.source"]),
        ("* 2", "* 3", ["reward.b.methods.__call__.source"]),
        ("len(text)", "-len(text)", ["reward.b.methods.__call__.size.source"]),
        ("A comment.", "Another.\n\n", []),
        ("[size(c) * 2", "[\n size( c )*2", []),
        ("return 1", "return 2", []),
        ("= 10,", "= 20,", []),
        ("[0]]", "[1]]", []),
    ],
)
def test_a_functions_source_counts_and_its_comments_and_neighbours_do_not(old, new, changed):
    Path("before.py").write_text(SCRIPT)
    Path("now.py").write_text(SCRIPT.replace(old, new))
    configs = [runpy.run_path(file)["config"] for file in ("before.py", "now.py")]
    assert list(found(*configs).refused) == changed


HELPED = """
import dataclasses, functools, jax, helpers
from jaxppo import lm

TABLE = {"a": lambda x: x + 10}

class Base:
    def score(self): return 20

@dataclasses.dataclass
class Judge(Base):
    port: int = dataclasses.field(default=30, compare=False)

    @functools.partial(jax.jit, static_argnums=0)
    def compiled(self): return 50

    @functools.cached_property
    def kept(self): return 60

    def score(self): return super().score()

    def __call__(self, completions): return helpers.size(TABLE[completions])

config = lm.RLHFConfig(model="m", prompts=["a"], reward=Judge())
"""


@pytest.mark.parametrize(
    ("number", "refused", "doubtful"),
    [(10, 0, 1), (20, 1, 0), (30, 0, 0), (50, 1, 0), (60, 1, 0), (70, 1, 0)],
)
def test_source_counts_behind_decorators_and_in_a_users_modules(
    number, refused, doubtful, monkeypatch
):
    records = []
    for name, new in (("before", str(number)), ("now", "0")):
        Path(f"{name}.py").write_text(HELPED.replace(str(number), new))
        helper = Path(f"{name}_helper.py").absolute()
        helper.write_text("def size(x): return 70".replace(str(number), new))
        monkeypatch.setitem(sys.modules, "helpers", module := type(sys)("helpers"))
        vars(module).update(runpy.run_path(str(helper)))
        records.append(runpy.run_path(str(Path(f"{name}.py").absolute()))["config"])
    changes = found(*records)
    assert (len(changes.refused), len(changes.doubtful)) == (refused, doubtful)


def test_code_without_a_source_says_that_it_is_not_compared():
    config = tiny(env=eval("lambda: None", {}))
    assert list(found(config, config).doubtful) == ["env.source"]


def test_an_older_run_resumes_with_arguments_that_it_stored_another_way():
    """The record holds what format 2 wrote for them."""
    kwargs = {"rate": np.float32(0.1), "status": http.HTTPStatus.OK}
    config = tiny(env=partial(make, b"a"), env_kwargs=kwargs)
    stored = describe(config) | {"env_kwargs": {"rate": 0.10000000149011612, "status": 200}}
    details = {"env.length": {"digest": hashlib.sha256(b"b'a'").hexdigest()[:6]}}
    agent = {"kind": "control", "inexact_env_kwargs": list(kwargs)}
    record = upgraded({"config": stored, "agent": agent, "details": details})
    assert not compare(record, config, declared_in(config)).refused
    other = config.replace(env_kwargs=kwargs | {"rate": np.float32(0.2)})
    assert list(compare(record, other, declared_in(other)).refused) == ["env_kwargs.rate"]


def test_only_a_listed_renaming_is_taken():
    def with_term(function):
        return tiny(loss_terms={"extra": losses.Term(function)})

    private = with_term(jaxppo.presets.convlab.loss_terms["floor"].function)
    assert found(private, private, ("_below_floor", "_older")).refused
    terms = {name: with_term(x.function) for name, x in losses.ppo_terms().items()}
    assert refusals(terms["value"], terms["entropy"])
    assert refusals(with_term(score), private)
    for before, now in [
        (jaxppo.envs.CartPole, jaxppo.envs.Pendulum),
        (losses.k1, losses.k3),
        (lm.arithmetic.exact_answer, lm.example_tasks.one_short_sentence),
        (Plain, RunFolder),
        (Digest, RunFolder),
    ]:
        assert "env.layout was" in refusals(*(tiny(env=partial(make, 3, x)) for x in (before, now)))
    new, old = (
        tiny(env=partial(make, 3, type(name, (), {}))) for name in ("SupervisedLearner", "Fitter")
    )
    assert not refusals(old, new)
    assert refusals(new, old)


def test_a_field_can_declare_that_it_is_not_stored():
    hint = dataclasses.field(default=False, metadata={"stored_as": None})
    kind = dataclasses.make_dataclass(
        "Hinted", [("hint", bool, hint)], bases=(Counter,), frozen=True
    )
    assert kind() != kind(hint=True)
    assert not refusals(tiny(env=kind()), tiny(env=kind(hint=True)))


def test_a_field_that_is_newer_than_the_run_had_its_default():
    config = tiny(network=networks.GRU(8))
    record = {"config": describe(config), "declared": {}, "salt": ""}
    del record["config"]["loss_terms"], record["config"]["network"]["encoder"]["activation"]
    assert not compare(record, config, {}).refused
    other = config.replace(network=networks.GRU(8, networks.MLP((64,), "relu")))
    assert list(compare(record, other, {}).refused) == ["network"]


def test_another_teacher_is_refused_and_the_same_one_loaded_again_is_not():
    runs = [jaxppo.train(tiny(total_steps=64, seed=seed)) for seed in (0, 1)]
    teachers = runs[0].agent, jaxppo.load(runs[0].run_dir), runs[1].agent
    first, same, other = (tiny(methods={"distil": Distil(x)}) for x in teachers)
    assert not refusals(first, same)
    assert refusals(first, other) == "methods.distil.teacher.weights has changed"


def test_a_change_is_refused_after_a_failure_too_until_it_is_accepted():
    class Brittle(HostCounter):
        def __init__(self, lasts):
            super().__init__()
            self.left = lasts

        def step(self, action):
            self.left -= 1
            if not self.left:
                raise ConnectionError
            return super().step(action)

    config = tiny(env=partial(Brittle, 40), run_dir="run")
    with pytest.raises(ConnectionError):
        jaxppo.train(config)
    mended = config.replace(env=partial(Brittle, 1000))
    with pytest.raises(ValueError, match=r"env\.lasts was 40, and is now 1000.*accept_changes"):
        jaxppo.train(mended)
    assert jaxppo.train(mended.replace(accept_changes=True)).iterations == 4
    assert jaxppo.train(mended.replace(total_steps=320)).iterations == 5
    (change,) = json.loads(Path("run/run.json").read_text())["changes"]
    assert change == {"iteration": 2, "changed": ["env.lasts was 40, and is now 1000"]}


def test_a_new_coefficient_is_taken_and_logged_even_over_a_callbacks(capsys):
    def lower(progress):
        progress.set_coefficient("learning_rate", 1e-6)

    def term(weight):
        return {"mine": losses.Term(lambda now, batch: now.entropy, weight)}

    config = tiny(run_dir="run", total_steps=64, learning_rate=1e-3, loss_terms=term(0.5))
    jaxppo.train(config.replace(callbacks=[lower]))
    config = config.replace(total_steps=128, learning_rate=1e-4, loss_terms=term(0.25))
    history = jaxppo.train(config.replace(quiet=False)).history
    assert history["coefficient/learning_rate"] == pytest.approx([1e-3, 1e-4])
    assert history["coefficient/loss_terms.mine.weight"] == pytest.approx([0.5, 0.25])
    assert "learning_rate was 0.001, and is now 0.0001" in capsys.readouterr().out
    with pytest.raises(ValueError, match=r"learning_rate was 0\.0001"):  # It has finished.
        jaxppo.train(config.replace(learning_rate=0.1))
    with pytest.raises(ValueError, match=r"target_kl was 0\.6, and is now null"):
        jaxppo.train(config.replace(target_kl=None))


def test_a_longer_schedule_is_taken():
    configs = [tiny(learning_rate=optax.linear_schedule(1e-3, 0, n)) for n in (100, 200)]
    refused, taken, _ = found(*configs)
    assert not refused
    assert taken == {"learning_rate": "learning_rate.transition_steps was 100, and is now 200"}


@pytest.mark.parametrize("workers", [0, 1])
def test_what_an_env_was_made_with_is_compared(workers):
    args = argparse.Namespace(g=2)
    config = tiny(run_dir="run", total_steps=64, workers=workers)
    config = config.replace(env=lambda: gymnasium.make("Pendulum-v1", g=args.g))
    jaxppo.train(config)
    args.g = 9
    with pytest.raises(ValueError, match=r"spec\.g was 2, and is now 9"):
        jaxppo.train(config)


def test_a_scripts_env_is_the_same_in_a_worker():
    class Local(HostCounter):
        def __init__(self):
            super().__init__()

    config = tiny(env=Local, run_dir="run", total_steps=64, workers=0)
    jaxppo.train(config)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*resumes, though")
        assert jaxppo.train(config.replace(workers=1)).iterations == 1


def test_what_changes_during_a_run_never_blocks_it():
    def run(env, steps, callbacks=()):
        return jaxppo.train(tiny(env=env, run_dir="run", total_steps=steps, callbacks=callbacks))

    env = Plain(level=0)
    run(env, 64, [lambda _: setattr(env, "level", 1)])
    with warnings.catch_warnings(action="error", category=jaxppo.TrainingWarning):
        run(env, 128)
        assert run(Plain(level=0), 128).iterations == 2


def test_a_schedule_put_before_the_others_leaves_each_member_its_own():
    def rates(*values):
        grid = {"learning_rate": [optax.linear_schedule(x, x, 10) for x in values]}
        result = jaxppo.sweep(tiny(run_dir="sweep", total_steps=64), grid)
        return {m.run_dir.name: m.history["coefficient/learning_rate"][0] for m in result}

    first, then = rates(1e-4, 1e-3), rates(1e-7, 1e-4, 1e-3)
    assert list(then.values()) == pytest.approx([1e-7, 1e-4, 1e-3])
    assert first.items() < then.items()


def test_a_named_value_of_a_grid_cannot_change():
    config = tiny(run_dir="sweep", total_steps=64)
    jaxppo.sweep(config, {"learning_rate": {"low": 1e-4}})
    with pytest.raises(ValueError, match=r"learning_rate was 0\.0001"):
        jaxppo.sweep(config, {"learning_rate": {"low": 1e-5}})
