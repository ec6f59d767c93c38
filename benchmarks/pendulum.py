"""Whether Pendulum's gap to Stable-Baselines3 at equal settings is real, over many seeds.

python -m benchmarks.pendulum
"""

import dataclasses
import functools
import tempfile

import gymnasium
import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxppo
from benchmarks import curves, results, sides
from benchmarks.peers.ours import control
from benchmarks.tables import number, table
from jaxppo import losses, masked

WORK = curves.TASKS["pendulum"]
# Stable-Baselines3 gives its envs consecutive seeds, so runs with near seeds share most episodes.
OUR_SEEDS, THEIR_SEEDS = range(100, 2500, 100), range(100, 1500, 100)


class InTorques(jaxppo.envs.Pendulum):
    """Without bounds, the network's output is the torque itself, as in Stable-Baselines3."""

    action_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))

    def step(self, state, action, key):
        return super().step(state, jnp.clip(action, -2, 2), key)


def normalized_in_the_minibatch(now, batch):
    advantage = masked.normalize(batch.advantage, batch.mask)
    return losses.clipped_surrogate(now.log_prob, batch.log_prob, advantage)


VARIANTS = {
    "jaxppo": {},
    "jaxppo with those two details copied": {
        "env": InTorques(),
        "initial_log_std": 0.0,
        "normalize_advantages": False,
        "loss_terms": {"policy": losses.Term(normalized_in_the_minibatch)},
    },
}


def ours(fields):
    with tempfile.TemporaryDirectory() as folder:
        config = control(WORK).replace(run_dir=folder, quiet=True, **fields)
        histories = [member.history for member in jaxppo.sweep(config, {"seed": OUR_SEEDS})]
    return [np.average(x["episode/return"], weights=x["episode/count"]) for x in histories]


def theirs(work):
    total, count = np.sum(sides.run(sides.SB3, work)["returns"], axis=0)
    return total / count


def measure():
    works = [dataclasses.replace(WORK, seed=seed) for seed in THEIR_SEEDS]
    remembered = functools.partial(results.remembered, "pendulum")
    returns = {sides.SB3.name: [remembered(x, functools.partial(theirs, x)) for x in works]}
    for name, fields in VARIANTS.items():
        returns[name] = remembered(name, functools.partial(ours, fields))
    return {"machine": sides.machine(), "returns": returns}


def tables(record):
    rows, peer = [], record["returns"][sides.SB3.name]
    for name, returns in record["returns"].items():
        interval = stats.ttest_ind(returns, peer, equal_var=False).confidence_interval()
        difference = "" if returns is peer else " to ".join(map(number, interval))
        mean = f"{number(np.mean(returns))} ± {stats.sem(returns):.0f}"
        rows.append([name, len(returns), mean, difference])
    yield table(["", "Seeds", "Mean return over the run", "Difference, 95%"], rows)
    yield f"On {record['machine']['processor']}."


if __name__ == "__main__":
    results.deliver("pendulum", results.parser(__doc__).parse_args(), measure, tables)
