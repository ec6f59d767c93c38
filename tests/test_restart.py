"""What a JAX env keeps from one episode to the next. tests/extras has Playground's own wrapper."""

import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnasium import spaces
from probes import first_rollout, tiny

import jaxppo
from jaxppo._backends import backend
from jaxppo.envs import Brax, Step

PRESERVED = "AutoResetWrapper_preserve_info"


class Levels:
    """Episodes of two steps, each of which pays the level. It rises with each episode."""

    observation_space, action_space = spaces.Box(0, 99, (1,)), spaces.Discrete(2)
    rise = 1.0

    def reset(self, key):
        return (1.0, 0), jnp.ones(1)

    def restart(self, state, key):
        return (state[0] + self.rise, 0), state[0][None] + self.rise

    def step(self, state, action, key):
        return Step((state[0], state[1] + 1), state[0][None], state[0], state[1] == 1, False)


@struct.dataclass
class State:
    obs: Any
    reward: Any
    done: Any
    info: Any


class Curriculum:
    """The same in Playground's style. Its state is too large for a start at every step."""

    action_size = 1

    def reset(self, key):
        info = {PRESERVED: {"level": 1.0}, "time": 0, "bulk": jnp.zeros(100)}
        return State(jnp.zeros(1), 0.0, 0.0, info)

    def step(self, state, action):
        level, done = state.info[PRESERVED]["level"], state.info["time"] == 1
        info = state.info | {PRESERVED: {"level": level + done}, "time": state.info["time"] + 1}
        return State(state.obs, level, done.astype(float), info)


class Restarts(Curriculum):
    """The same by a `restart` of its own."""

    rise = 1.0

    def reset(self, key):
        return State(jnp.zeros(1), 0.0, 0.0, {"level": 1.0, "time": 0})

    def restart(self, state, key):
        return self.reset(key).replace(info={"level": state.info["level"] + self.rise, "time": 0})

    def step(self, state, action):
        info = state.info | {"time": state.info["time"] + 1}
        return State(state.obs, info["level"], (info["time"] == 2).astype(float), info)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(
    "env", [Levels(), Brax(Curriculum()), Restarts()], ids=["own", "Playground", "Brax"]
)
def test_a_level_rises_from_episode_to_episode(env, platform):
    with backend.assume(platform):
        rows = first_rollout(tiny(env=env, rollout_steps=40))[0]
    np.testing.assert_array_equal(rows.reward[0], np.arange(1, 21).repeat(2))


def test_a_staggered_truncation_restarts_too():
    rows = first_rollout(tiny(env=Levels(), stagger_steps=2))[0]
    assert rows.reward[0, :5].tolist() == [1, 2, 2, 3, 3]


@pytest.mark.parametrize(("env", "name"), [(Levels(), "rise"), (Restarts(), "env.rise")])
def test_a_callback_can_set_what_only_restart_reads(env, name):
    config = tiny(env=env, total_steps=128, callbacks=[lambda x: x.envs.set(name, 0.0)])
    assert jaxppo.train(config).history["episode/return"].tolist() == [9, 18]


def test_a_wrapper_that_a_restart_would_pass_by_is_refused():
    class Wrapper:
        def __init__(self, env):
            self.env = env

        def __getattr__(self, name):
            return getattr(self.env, name)

    with pytest.raises(ValueError, match="inside Wrapper has a restart, so that wrapper needs one"):
        Brax(Wrapper(Restarts()))


def test_an_older_run_goes_on_without_restarts():
    config = tiny(env=Brax(Curriculum()), total_steps=64, run_dir="run")
    jaxppo.train(config)
    assert jaxppo.train(config.replace(total_steps=128)).history["episode/return"][-1] == 25
    record = json.loads(Path("run/run.json").read_text())
    del record["agent"]["restarts"]
    Path("run/run.json").write_text(json.dumps(record))
    history = jaxppo.train(config.replace(total_steps=256)).history
    assert history["episode/return"][-1] == 2


def test_playground_for_pytorch_is_refused(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda _: "1.0.0")
    with pytest.raises(ImportError, match=r"Playground 1\.0\.0 .*playground>=0.2,<1.*env=vec_env"):
        first_rollout(tiny(env="playground:CartpoleBalance"))


def test_a_restart_of_another_form_is_named():
    class Odd(Levels):
        def restart(self, state, key):
            return jax.random.uniform(key)

    with pytest.raises(ValueError, match=r"Odd.restart must return \(state, observation\)"):
        first_rollout(tiny(env=Odd()))
