"""Return against steps and against wall time, beside Stable-Baselines3 with the same settings.

python -m benchmarks.curves [TASK ...]
"""

import dataclasses
import sys

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from benchmarks import results, sides
from benchmarks.tables import number, table
from benchmarks.workloads import Control

LONG_ROLLOUTS = {"envs": 8, "rollout_steps": 256, "epochs": 10}
TASKS = {
    "cartpole": Control("CartPole-v1", envs=8, iterations=100, learning_rate=1e-3),
    "acrobot": Control("Acrobot-v1", envs=8, iterations=100, learning_rate=1e-3),
    "pendulum": Control(
        "Pendulum-v1", iterations=50, minibatches=8, learning_rate=1e-3, gamma=0.9, **LONG_ROLLOUTS
    ),
    "halfcheetah": Control(
        "HalfCheetah-v5",
        **LONG_ROLLOUTS,
        **{"iterations": 150, "minibatches": 16, "learning_rate": 5e-4},
        **{"gamma": 0.98, "gae_lambda": 0.92, "initial_log_std": -1.0},
    ),
}
POINTS = 25


def one_run(side, work):
    """Returns the mean return, and the time at its end, for each of `POINTS` bins."""
    report = sides.run(side, work)
    sums, counts = np.reshape(report["returns"], (POINTS, -1, 2)).sum(1).T
    # A bin in which no episode ended lies between its neighbours.
    ended = np.flatnonzero(counts)
    returns = np.interp(range(POINTS), ended, sums[ended] / counts[ended])
    print(f"{work.env}, seed {work.seed}, {side.name}: {number(returns[-1])}", file=sys.stderr)
    seconds = np.reshape(report["ends"], (POINTS, -1))[:, -1]
    return {"returns": returns.tolist(), "seconds": seconds.tolist()}


def measure(names):
    tasks = []
    for name in names:
        runs = {sides.OURS.name: [], sides.SB3.name: []}
        # Stable-Baselines3 gives its envs consecutive seeds, so near seeds share most episodes.
        for seed in range(0, 300 if name == "halfcheetah" else 500, 100):
            for side in (sides.OURS, sides.SB3):
                runs[side.name].append(one_run(side, dataclasses.replace(TASKS[name], seed=seed)))
        steps = TASKS[name].iterations * TASKS[name].steps
        tasks.append({"work": dataclasses.asdict(TASKS[name]), "steps": steps, "runs": runs})
    return {"machine": sides.machine(), "tasks": tasks}


def column(runs, name):
    return np.array([run[name] for run in runs])


def margin(samples):
    return stats.t.ppf(0.975, len(samples) - 1) * stats.sem(samples)


def tables(record):
    rows = []
    for task in record["tasks"]:
        means = [column(runs, "returns").mean(1) for runs in task["runs"].values()]
        low, high = stats.ttest_ind(*means, equal_var=False).confidence_interval()
        last = [
            " / ".join(number(column(runs, name)[:, -1].mean()) for runs in task["runs"].values())
            for name in ("returns", "seconds")
        ]
        both = " / ".join(number(x.mean()) for x in means)
        difference = f"{number(low)} to {number(high)}"
        rows.append([task["work"]["env"], len(means[0]), both, difference, *last])
    header = ["Task", "Seeds", "Mean return over the run", "Difference, 95%", "Last return"]
    yield table([*header, "Seconds"], rows)
    yield f"On {results.hardware(record['machine'])}."


def chart(record):
    tasks = record["tasks"]
    figure = Figure(figsize=(3 * len(tasks), 5.4), layout="constrained")
    grid = figure.subplots(2, len(tasks), sharey="col", squeeze=False)
    for task, (by_steps, by_time) in zip(tasks, grid.T, strict=True):
        steps = np.linspace(0, task["steps"] / 1000, POINTS + 1)[1:]
        for side, runs in task["runs"].items():
            returns, colour = column(runs, "returns"), results.COLOURS[side]
            mean, width = returns.mean(0), margin(returns)
            for axes, x in ((by_steps, steps), (by_time, column(runs, "seconds").mean(0))):
                axes.plot(x, mean, color=colour, label=side)
                axes.fill_between(x, mean - width, mean + width, color=colour, alpha=0.2, lw=0)
        by_steps.set(title=task["work"]["env"], xlabel="thousand steps", xlim=0)
        by_time.set(xlabel="seconds since the launch", xlim=0)
    for axes in grid[:, 0]:
        axes.set_ylabel("return in training")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return figure


if __name__ == "__main__":
    flags = results.flags_with_names(__doc__, "TASK", TASKS)
    results.deliver("curves", flags, lambda: measure(flags.names), tables, chart)
