import collections
import dataclasses
import os
import re
import subprocess
import sys

import gymnasium
import jax
import numpy as np
import optax
import pytest
from jax.interpreters import partial_eval
from probes import tiny

import jaxppo
from jaxppo import Config, losses, networks

# Another value for each field that shapes the learning.
CHANGES = {
    "env": "Acrobot-v1",
    "num_envs": 8,
    "rollout_steps": 8,
    "epochs": 3,
    "minibatches": 4,
    "micro_batches": 2,
    "learning_rate": optax.linear_schedule(1e-3, 0, 10),
    "critic_learning_rate": 0.1,
    "anneal_learning_rate": True,
    "optimizer": optax.sgd(0.1),
    "max_grad_norm": None,
    "target_kl": None,
    "critic_warmup": 1,
    "gamma": 0.5,
    "gae_lambda": 0.5,
    "advantage": lambda rows: (rows.reward, rows.reward),
    "normalize_advantages": False,
    "clip": 0.1,
    "dual_clip": 2.0,
    "value_clip": 0.1,
    "value_coef": 0.1,
    "entropy_coef": 0.1,
    "loss_terms": {"value": None},
    "normalize_observations": False,
    "observation_clip": 5.0,
    "normalize_rewards": False,
    "network": networks.MLP((8,), "relu"),
    "critic_network": networks.MLP((8,), "relu"),
    "dtype": "bfloat16",
    "shared_trunk": True,
    "state_dependent_std": True,
    "squash_actions": True,
    "seed": 1,
    "env_kwargs": {"max_steps": 5},
    "stagger_steps": 5,
    "desired_kl": 0.01,
    "heads": {"cost": networks.Head()},
    "methods": {"idle": type("Counting", (jaxppo.Method,), {"init_state": lambda *_: 0})()},
}
# These act on the runner or need another env, and each has a test of its effect elsewhere.
ELSEWHERE = {
    *("total_steps", "init_from", "devices", "workers", "run_dir", "checkpoint_every", "quiet"),
    *("eval_every", "eval_env", "eval_episodes", "callbacks", "critic_only_keys", "imitation"),
    *("model_shards", "coordinator", "num_processes", "process_id", "wandb_project"),
    *("keep_every", "agent_groups", "central_critic", "accept_changes", "async_rollouts"),
    *("unnormalized_keys", "scale_actions", "initial_log_std"),
}


def program(config):
    """A first iteration, less any work that is not used, as text and constants."""
    with config.build() as task:

        def run():
            return task.iterate(task.init(jax.random.key(config.seed)))

        traced = jax.make_jaxpr(run)()
    used, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals))
    text = re.sub("0x[0-9a-f]+", "", used.pretty_print(use_color=False))
    return text, [np.asarray(x).tobytes() for x in traced.consts]


@pytest.fixture(scope="module")
def baseline():
    first, second = (program(tiny(env="Pendulum-v1")) for _ in range(2))
    assert first == second
    return first


def test_every_field_is_covered():
    assert {field.name for field in dataclasses.fields(Config)} == CHANGES.keys() | ELSEWHERE


@pytest.mark.parametrize("name", CHANGES)
def test_every_field_changes_the_run(name, baseline):
    changed = program(tiny(env="Pendulum-v1").replace(**{name: CHANGES[name]})) != baseline
    assert changed


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"learning_rte": 1}, "no field 'learning_rte'. Did you mean 'learning_rate'"),
        ({"gamma": 1.5}, "gamma is 1.5, but must be from 0 to 1"),
        ({"clip": float("nan")}, "clip is nan, but must be a finite number"),
        ({"epochs": 1.5}, "epochs is 1.5, but must be a whole number"),
        ({"epochs": True}, "epochs is True"),
        ({"total_steps": 0}, "total_steps is 0, but must be above 0"),
        ({"learning_rate": "3e-4"}, "learning_rate is '3e-4'"),
        ({"normalize_rewards": "no"}, "True or False"),
        ({"minibatches": 5}, "64 steps.*minibatches=5"),
        ({"optimizer": optax.adam}, "optimizer is .*GradientTransformation"),
        ({"optimizer": optax.sgd(1), "learning_rate": 1}, "learning_rate.*no effect"),
        ({"loss_terms": {"mine": len}}, r"losses.Term\("),
        ({"loss_terms": {"valeu": None}}, "removes 'valeu'"),
        ({"loss_terms": {"value": losses.Term(len)}, "value_coef": 1}, "value_coef.*no effect"),
        ({"eval_episodes": 3}, "eval_episodes.*eval_every is None"),
        ({"network": (64, 64)}, "network is"),
        ({"env": None}, "env is None"),
        ({"env": gymnasium.make("CartPole-v1")}, "single Gymnasium env"),
        ({"env": gymnasium.make_vec("CartPole-v1", 2)}, "num_envs is 4.*has 2"),
        ({"env": gymnasium.make_vec("CartPole-v1", 4), "eval_every": 1}, "eval_env"),
        ({"env": "CartPol-v1"}, "Did you mean: `CartPole`"),
        ({"env": lambda: 3}, "returned a int"),
        ({"workers": 2}, "workers is 2, but CartPole-v1 does not run in workers"),
        ({"initial_log_std": -1}, "initial_log_std.*not a Box"),
        pytest.param(
            {"num_envs": 6, "devices": None},
            "num_envs is 6.*4 devices",
            marks=pytest.mark.four_cpus,
        ),
        pytest.param({"devices": 5}, "devices is 5, but JAX sees 4", marks=pytest.mark.four_cpus),
        ({"total_steps": 1e15}, "limit is 2,147,483,647"),
        ({"init_from": "nowhere"}, "nowhere is not a jaxppo run"),
        ({"loss_terms": {"mine": losses.Term(lambda now, _: now.value[0])}}, "'mine' returned"),
    ],
)
def test_mistakes_are_named_and_leave_nothing_behind(fields, message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        jaxppo.train(tiny(run_dir="run", **fields))
    assert not os.listdir()


def test_numbers_may_come_in_any_form():
    config = tiny(total_steps=1e6, seed=np.int64(3), gamma=1, network=networks.MLP([4, 4]))
    assert config == tiny(total_steps=1_000_000, seed=3, gamma=1.0, network=networks.MLP((4, 4)))
    assert type(config.total_steps) is type(config.seed) is int


def test_importing_leaves_jax_alone():
    script = """
import sys, jaxppo._python_envs.worker_pool
assert "jax" not in sys.modules
import jax
before = dict(jax.config.values)
from jaxppo import *
assert all(jax.config.values[name] == value for name, value in before.items())
assert not jax._src.xla_bridge.backends_are_initialized()
assert not {"torch", "transformers"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_any_sequence_is_a_list_and_an_error_names_a_class_where_it_can_be_imported():
    assert networks.MLP(collections.UserList([32, 32])).hidden == (32, 32)
    with pytest.raises(ValueError, match=r"must be a jaxppo\.networks\.MLP"):
        tiny(network=3)


@pytest.mark.parametrize(
    ("theirs", "ours"), [("beta", "kl_coef"), ("num_generations", "group_size")]
)
def test_a_field_of_trl_gets_ours_as_its_hint(theirs, ours):
    with pytest.raises(TypeError, match=f"Did you mean '{ours}'"):
        jaxppo.lm.RLHFConfig(model="m", **{theirs: 1})
