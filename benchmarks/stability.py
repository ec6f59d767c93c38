"""Counts the runs that go non-finite or collapse under harsh settings.

python -m benchmarks.stability safe|bare full|corner [--widths 64 ...] [--runs FOLDER]

`bare` turns the safeguards off. Finished runs in FOLDER are not trained again.
"""

import argparse
import collections
import dataclasses
import warnings

import numpy as np

import jaxppo
from benchmarks.stress import STEPS, TASKS, Grid, verdict
from jaxppo import distributions, envs, losses
from tests.probes import Aim

HIGH = (3e-3, 1e-2)
GRIDS = {
    "full": [
        Grid(64, seeds=3),
        Grid(256, HIGH),
        Grid(1024, (1e-2,), bonuses=(0.0, 0.5), scales=(1.0,)),
    ],
    "corner": [
        Grid(64, HIGH, bonuses=(0.0, 0.5), scales=(1.0, 1e6)),
        Grid(256, HIGH, bonuses=(0.0, 0.5), scales=(1.0,)),
    ],
}
BARE = {"target_kl": None, "normalize_rewards": False, "normalize_observations": False}


@dataclasses.dataclass(frozen=True)
class Scaled:
    env: envs.Env
    scale: float

    observation_space = property(lambda self: self.env.observation_space)
    action_space = property(lambda self: self.env.action_space)

    def reset(self, key):
        return self.env.reset(key)

    def step(self, state, action, key):
        step = self.env.step(state, action, key)
        return step._replace(reward=step.reward * self.scale)


def verdicts(arm, task, grid, scale, folder):
    config = jaxppo.Config(
        env=Scaled(Aim() if task == "aim" else envs.Pendulum(), scale),
        total_steps=STEPS,
        network=jaxppo.networks.MLP((grid.width, grid.width)),
        run_dir=f"{folder}/{arm}-{task}-{grid.width}-{scale:g}",
        quiet=True,
        **TASKS[task] | (BARE if arm == "bare" else {}),
    )
    values = {"learning_rate": grid.rates, "entropy_coef": grid.bonuses, "seed": range(grid.seeds)}
    return [verdict_on(member, task, scale) for member in jaxppo.sweep(config, values)]


def verdict_on(member, task, scale):
    returns = member.history["episode/return"] / scale
    faulty = any(name.startswith("nonfinite/") for name in member.history)
    outcome = verdict(task, returns[np.isfinite(returns)], faulty)
    if outcome in ("non-finite", "collapsed"):
        print(f"  {outcome}: {task}, {member.config.network}, scale {scale:g}, {member.values}")
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arm", choices=["safe", "bare"])
    parser.add_argument("grid", choices=GRIDS)
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 256, 1024])
    parser.add_argument("--runs", default="runs/stability")
    flags = parser.parse_args()
    warnings.simplefilter("ignore", jaxppo.TrainingWarning)
    if flags.arm == "bare":
        # The clamps have no switch, because no real run should be without them.
        losses.MAX_LOG_RATIO = distributions.MAX_LOG_STD = np.inf
        distributions.MIN_LOG_STD = -np.inf
    total = collections.Counter()
    for grid in (grid for grid in GRIDS[flags.grid] if grid.width in flags.widths):
        for task in TASKS:
            counts = collections.Counter()
            for scale in grid.scales:
                counts.update(verdicts(flags.arm, task, grid, scale, flags.runs))
            print(f"{task}, width {grid.width}: {dict(counts)}", flush=True)
            total += counts
    print(f"all {total.total()} runs: {dict(total)}")


if __name__ == "__main__":
    main()
