"""What keeps a GPU's numbers right, as far as a CPU can show it."""

import contextlib
import re
import tomllib
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest

from jaxppo import rollout
from jaxppo.envs import Brax

ROOT = Path(__file__).parents[1]


class State(NamedTuple):
    obs: jax.Array
    reward: float = 0.0
    done: float = 0.0


class Spin:
    """Its products are of width 3, and the policy's of width 5."""

    action_size = 1

    def reset(self, key):
        return State(jnp.eye(3) @ jax.random.normal(key, (3,)))

    def step(self, state, action):
        return State(jnp.eye(3) @ state.obs)


@pytest.mark.parametrize(
    ("setting", "physics", "policy"), [(None, "HIGHEST", "DEFAULT"), ("high", "HIGH", "HIGH")]
)
def test_only_the_physics_gets_the_highest_precision(setting, physics, policy):
    def act(observation, key):
        return (observation @ jnp.ones((3, 5)))[:, :1], None

    def play(key):
        env = Brax(Spin())
        return rollout.scan(env, act, rollout.reset(env, key, 2), key, 2)

    with jax.default_matmul_precision(setting) if setting else contextlib.nullcontext():
        text = jax.jit(play).lower(jax.random.key(0)).as_text()
    found = re.findall(r"dot_general.*precision = \[(\w+).*-> tensor<(.*)>", text)
    assert {precision for precision, shape in found if "5" not in shape} == {physics}
    assert {precision for precision, shape in found if "5" in shape} == {policy}


def test_xla_knows_the_documented_flag_for_determinism():
    page = (ROOT / "docs" / "runs.md").read_text(encoding="utf-8")
    (flag,) = re.findall(r"XLA_FLAGS=--(\w+)=true", page)
    program = jax.jit(jnp.negative).lower(1.0)
    assert program.compile({flag: True})(1.0) == -1
    with pytest.raises(jax.errors.JaxRuntimeError, match="No such compile option"):
        program.compile({f"{flag}s": True})


def test_the_documented_cuda_extras_are_jaxs_own():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    page = (ROOT / "docs" / "devices.md").read_text(encoding="utf-8")
    documented = dict(re.findall(r'"\.\[(cuda\w*)\]".*\(CUDA (\d+)\)', page))
    assert sorted(documented.values()) == ["12", "13"]
    for extra, version in documented.items():
        assert project["optional-dependencies"][extra] == [f"jax[cuda{version}]"]
