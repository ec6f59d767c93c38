"""Counts the runs that go non-finite or collapse, with policies and points that tuned nothing.

python -m benchmarks.stress_grid [POLICY ...]
"""

import collections
import dataclasses
import functools
import tempfile
import warnings

import jax
import jax.numpy as jnp
from gymnasium import spaces

import jaxppo
from benchmarks import results, sides
from benchmarks.stability import Scaled, verdict_on
from benchmarks.stress import STEPS
from benchmarks.tables import table
from jaxppo import envs
from jaxppo.networks import CNN, GRU, MLP
from tests.probes import Aim, Glimpse

POINTS = {
    "learning_rate": (7e-4, 5e-3, 1.5e-2),
    "entropy_coef": (0.005, 0.2),
    "seed": range(50, 54),
}
SCALES = 0.02, 3e4
LONG = {"num_envs": 12, "rollout_steps": 80, "minibatches": 6, "epochs": 8, "gamma": 0.95}
SHORT = {"num_envs": 24, "rollout_steps": 20, "minibatches": 3, "epochs": 8}
VERDICTS = "non-finite", "collapsed", "never learned"


@dataclasses.dataclass(frozen=True)
class Bits:
    """One step, which pays the share of twelve bits that the action copies."""

    observation_space = action_space = spaces.MultiBinary(12)

    def reset(self, key):
        bits = jax.random.bernoulli(key, shape=(12,)).astype(jnp.int8)
        return bits, bits

    def step(self, state, action, key):
        return envs.Step(state, state, jnp.mean(action == state), True, False)


ENVS = {"cartpole": envs.CartPole(), "acrobot": envs.Acrobot(), "pendulum": envs.Pendulum()}
ENVS |= {"aim": Aim(), "recall": envs.Recall(delay=4), "glimpse": Glimpse(), "bits": Bits()}
POLICIES = {
    "categorical": ("cartpole", LONG | {"network": MLP((96, 96), "relu"), "gamma": 0.98}),
    "shared-trunk": ("acrobot", LONG | {"network": MLP((96, 96), "elu"), "shared_trunk": True}),
    "squashed": ("pendulum", LONG | {"network": MLP((48, 48), "silu"), "squash_actions": True}),
    "layer-norm": ("pendulum", LONG | {"network": MLP((96, 96), "silu", layer_norm=True)}),
    "learned-std": ("aim", SHORT | {"network": MLP((96, 96), "gelu"), "state_dependent_std": True}),
    "bernoulli": ("bits", SHORT | {"network": MLP((48, 48), "relu")}),
    "recurrent": ("recall", SHORT | {"network": GRU(24, MLP((24,)))}),
    "convolutional": ("glimpse", SHORT | {"network": CNN((32,), convolutions=((8, 3, 2),))}),
}


def verdicts(task, fields, scale):
    with tempfile.TemporaryDirectory() as folder:
        env = Scaled(ENVS[task], scale)
        config = jaxppo.Config(env=env, total_steps=STEPS, run_dir=folder, quiet=True, **fields)
        return [verdict_on(member, task, scale) for member in jaxppo.sweep(config, POINTS)]


def measure(names):
    counts = {name: collections.Counter() for name in names}
    for name in names:
        for scale in SCALES:
            work = *POLICIES[name], scale
            part = functools.partial(verdicts, *work)
            counts[name].update(results.remembered("stress", (work, POINTS), part))
    return {"machine": sides.machine(), "counts": counts}


def tables(record):
    counts = {name: collections.Counter(x) for name, x in record["counts"].items()}
    counts["all"] = sum(counts.values(), collections.Counter())
    rows = [
        [name, POLICIES.get(name, [""])[0], x.total(), *(x[kind] for kind in VERDICTS)]
        for name, x in counts.items()
    ]
    yield table(["Policy", "Task", "Runs", *map(str.capitalize, VERDICTS)], rows, labels=2)
    yield f"On {record['machine']['processor']}."


if __name__ == "__main__":
    warnings.simplefilter("ignore", jaxppo.TrainingWarning)
    flags = results.flags_with_names(__doc__, "POLICY", POLICIES)
    results.deliver("stress", flags, lambda: measure(flags.names), tables)
