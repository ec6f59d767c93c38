"""A tiny RLHF run. Tests that keep its shapes share its compiled programs."""

import jax
import numpy as np

from jaxppo import lm
from jaxppo._store.stack import restacked, stand_in, unstacked
from jaxppo.run import start

PROMPTS = ["a", "bb", "cab", "d d", "the film", "f", "go", "hi", "is it", "j."]
VOWELS = set("aeiou")


def vowels(prompts, completions):
    return [sum(letter in VOWELS for letter in text) / 5 for text in completions]


def tiny_rlhf(model, **fields):
    defaults = {
        "prompts": PROMPTS,
        "reward": vowels,
        "iterations": 2,
        "batch_size": 8,
        "max_new_tokens": 5,
        "stop_tokens": (".", ",", ":"),
        "learning_rate": 1e-2,
        "target_kl": None,
        "devices": 1,
        "quiet": True,
    }
    return lm.RLHFConfig(model=model, **defaults | fields)


def first_rollout(config, disturb=0.0):
    """The task, its variables, and one rollout with its metrics. `disturb` stands for training."""
    with config.build() as task:
        state, frozen, *_ = start.begin(config, start.Starter(task), {})
        random, params = np.random.default_rng(0), state.learner.params
        noise = jax.tree.map(
            lambda x: random.normal(0, disturb, x.shape).astype("f"), unstacked(params, stand_in)
        )
        params = jax.tree.map(
            lambda x, change: jax.device_put(np.asarray(x) + change, x.sharding),
            *(params, restacked(params, noise)),
        )
        variables = state.learner.variables(frozen).replace(params=params)
        _, rows, metrics = task.collector.collect(variables, state.collector, state.key)
        return task, variables, rows, metrics
