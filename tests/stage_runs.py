"""Tiny runs of the supervised stages. Tests that keep their shapes share compiled programs."""

import jax
import numpy as np

from jaxppo import lm


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


CHATS = [
    {"messages": [user("hi" * n), assistant("yes"), *[user("ok"), assistant("no" * n)] * (n % 2)]}
    for n in range(1, 7)
]
PAIRS = [
    {"prompt": "the film was" + " very" * (n % 4), "chosen": " good.", "rejected": " bad" * n}
    for n in range(1, 7)
]
_SHARED = {"batch_size": 4, "learning_rate": 1e-2, "devices": 1, "quiet": True}


def tiny_stage(stage, model, **fields):
    data = {"data": CHATS if stage == "sft" else PAIRS}
    return lm.STAGES[stage](model=model, **_SHARED | data | fields)


def disturbed(params, scale=0.1):
    """Stands for training: new heads and adapters start at 0, which hides faults."""
    random = np.random.default_rng(0)
    return jax.tree.map(
        lambda x: jax.device_put(
            np.asarray(x) + random.normal(0, scale, x.shape).astype("f"), x.sharding
        ),
        params,
    )


def first_batch(task):
    """Disturbed variables, and the first batch."""
    state = task.init(jax.random.key(0))
    state = state.replace(learner=state.learner.replace(params=disturbed(state.params)))
    return task.learner.variables(state.learner, state.frozen), task.collect(state)[1]
